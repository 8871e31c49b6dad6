"""Run options, as against the model's settings: processes, checkpoints and curves."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from deeptimestream.errors import InputError
from deeptimestream.evaluation.record import CURVES
from deeptimestream.terminal import printable
from deeptimestream.training.checkpoints import Checkpoints
from deeptimestream.training.curves import Curves, check_tensorboard
from deeptimestream.training.distributed.group import ProcessGroup

Folder = str | PathLike[str]


@dataclass(frozen=True)
class RunContext:
    """A run's processes, checkpoints and curves. The default is one process and no files."""

    group: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoints: Checkpoints | None = None
    curves: Curves = field(default_factory=Curves)

    @classmethod
    def of(
        cls,
        device: str = "cpu",
        run_folder: Folder | None = None,
        resume: bool = False,
        checkpoint_every: int | None = None,
        tensorboard: Folder | None = None,
    ) -> "RunContext":
        if run_folder is None and (resume or checkpoint_every):
            raise InputError("Checkpoints need a place. Give a run_folder.")
        if tensorboard:
            check_tensorboard()
        group, folder = ProcessGroup.join(device), Path(run_folder) if run_folder else None
        curves = Curves(folder and folder / CURVES, Path(tensorboard) if tensorboard else None)
        checkpoints = Checkpoints(folder, group, resume, checkpoint_every) if folder else None
        return cls(group, checkpoints, curves if group.is_main else Curves())


class _SafeConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text, keep="\n\t"), **options)


def progress_bars(shown: bool) -> Progress:
    return Progress(console=_SafeConsole(stderr=True), transient=True, disable=not shown)
