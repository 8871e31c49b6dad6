"""What the commands that train share: their options, and the folders that they work in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from deeptimestream.cli.output import note
from deeptimestream.errors import InputError
from deeptimestream.storage.folders import RUN_INSIDE, check_replaceable

_PANEL = "Running"
Out = Annotated[Path, typer.Option(metavar="MODEL", help="The model folder to write.")]
Resume = Annotated[
    bool,
    typer.Option(
        "--resume", help="Resume from the last checkpoint, if there is one.", rich_help_panel=_PANEL
    ),
]
CheckpointEvery = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="STEPS",
        help="Steps between checkpoints; by default, spaced to cost 2% of the time.",
        rich_help_panel=_PANEL,
    ),
]
TensorBoard = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write curves for TensorBoard.", rich_help_panel=_PANEL),
]


@dataclass(frozen=True)
class CommandContext:
    is_main: bool  # under torchrun, one process prints and writes
    scratch: Path
    run_folder: Path


@contextmanager
def working_on(
    out: Path, inputs: list[Path], tensorboard: Path | None, resume: bool, memory_limit: str | None
) -> Iterator[CommandContext]:
    """Lock `out`. The run folder is kept only if the block fails and leaves a checkpoint."""
    from deeptimestream.evaluation.record import CURVES
    from deeptimestream.model.folder import MARKER
    from deeptimestream.storage.disk import scratch
    from deeptimestream.training.checkpoints import checkpoints_in, remove_checkpoints
    from deeptimestream.training.distributed.group import launched_rank

    check_replaceable(out, MARKER, inputs)
    filled = out / "log" if (out / MARKER).exists() else out
    if tensorboard and tensorboard.resolve().is_relative_to(filled.resolve()):
        raise InputError(f"--tensorboard lies in {filled}, which the model needs. Put it beside.")
    rank, folder = launched_rank() or 0, _run_folder(out.resolve())
    with scratch(out, memory_limit, rank) as scratch_folder:
        context = CommandContext(rank == 0, scratch_folder, folder)
        if not context.is_main:
            yield context
            return
        if checkpoints_in(folder) and not resume:
            note(f"Starting afresh. To use the checkpoint in {folder}, stop now and add --resume.")
        try:
            if out.exists():  # the model may be private, so keep the checkpoints private
                folder.mkdir(exist_ok=True)
                folder.chmod(0o700)
            yield context
            remove_checkpoints(folder)
        except (KeyboardInterrupt, OSError):
            if checkpoints_in(folder):
                note(f"Stopped. The same command with --resume carries on from {folder}.")
            raise
        finally:
            if not checkpoints_in(folder):
                with suppress(OSError):
                    (folder / CURVES).unlink(missing_ok=True)
                    folder.rmdir()


def _run_folder(out: Path) -> Path:
    """The folder for checkpoints: beside `out`, or inside it if its parent cannot be used."""
    beside, inside = Path(f"{out}.run"), out / RUN_INSIDE
    if beside.exists() or not out.exists():
        return beside
    stands_alone = out.is_mount() or out == Path.cwd() or not os.access(out.parent, os.W_OK)
    return inside if stands_alone or inside.exists() else beside
