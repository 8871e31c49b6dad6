"""Curves to watch while a run goes on: a CSV file, and TensorBoard's events."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deeptimestream.errors import missing_extra
from deeptimestream.evaluation.record import Epoch, curves_csv


def check_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise missing_extra("--tensorboard", "tensorboard") from None
    return SummaryWriter


class Curves:
    def __init__(self, csv: Path | None = None, tensorboard: Path | None = None) -> None:
        self._csv, self._tensorboard = csv, tensorboard
        self._writer: Any = None

    def begin(self, earlier: Iterable[Epoch], step: int) -> None:
        """Points from after `step`, which a stopped run may have left, are dropped."""
        if self._csv:
            self._csv.parent.mkdir(parents=True, exist_ok=True)
            self._csv.write_text(curves_csv(map(Epoch.figures, earlier)))
        if self._tensorboard:
            self._writer = check_tensorboard()(self._tensorboard, purge_step=step and step + 1)

    def add(self, figures: dict[str, float | None], step: int) -> None:
        if self._csv:
            with self._csv.open("a") as file:
                file.write(curves_csv([figures], header=False))
        if self._writer:
            for name, value in figures.items():
                if value is not None and "_" in name:
                    self._writer.add_scalar(name.replace("_", "/", 1), value, step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
