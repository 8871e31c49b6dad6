"""`dts prepare`, `dts train` and `dts update`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deeptimestream.cli.models import LeakCheck, ModelFolder, NewItems, NewUsers
from deeptimestream.cli.output import format_metrics, note, show, show_json
from deeptimestream.cli.reading import JsonFlag, Reader, note_understood, reads_events
from deeptimestream.cli.running import CheckpointEvery, Out, Resume, TensorBoard, working_on
from deeptimestream.cli.settings import Device, Threads, takes_settings
from deeptimestream.storage.folders import check_replaceable
from deeptimestream.units import format_time

if TYPE_CHECKING:
    from deeptimestream.model.model import Model


@reads_events
def prepare(
    read: Reader,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Read and index a large log once. `train` and `compare` take the folder in its place."""
    from deeptimestream.log.prepared import MARKER
    from deeptimestream.storage.disk import scratch
    from deeptimestream.training.prepare import prepare

    check_replaceable(out, MARKER, read.inputs)
    with scratch(out, read.options.get("memory_limit")) as folder:
        log = read(folder=folder)
        note_understood(log, {})
        prepare(log, out)
    if as_json:
        show_json({"events": int(log.labels.is_row.sum()), "out": str(out)})
    note(f"Prepared in {out}. Train on it with `dts train {out} --out MODEL`.")


@reads_events
@takes_settings()
def train(
    read: Reader,
    settings: dict[str, Any],
    out: Out,
    init_from: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Start from this trained model.")
    ] = None,
    refit: Annotated[
        bool | None,
        typer.Option(help="After testing, learn the held-out events too.", show_default="refit"),
    ] = None,
    resume: Resume = False,
    checkpoint_every: CheckpointEvery = None,
    tensorboard: TensorBoard = None,
    device: Device = "auto",
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on a log, and test it on the newest events."""
    from deeptimestream.model.model import load
    from deeptimestream.ops.threads import using_threads
    from deeptimestream.training.train import train

    limit = read.options.get("memory_limit")
    with (
        using_threads(threads),
        working_on(out, read.inputs, tensorboard, resume, limit) as context,
    ):
        started = time.perf_counter()
        base = None if init_from is None else load(init_from)
        tables = {name: read.options.get(name) for name in ("items", "users")}
        if base and read.options.keys() <= {*tables, "memory_limit"}:  # read as its own log was
            log = base.read(read.events, **tables)
        else:
            log = read(folder=context.scratch)
        reading_seconds = time.perf_counter() - started
        if context.is_main:
            note_understood(log, settings)
        model = train(
            log,
            init_from=base,
            refit=refit,
            device=device,
            run_folder=context.run_folder,
            resume=resume,
            checkpoint_every=checkpoint_every,
            tensorboard=tensorboard,
            **settings,
        )
        if not context.is_main:
            return
        model.metrics["train"]["prepare_seconds"] += reading_seconds
        model.save(out)
    _report(model, {part: model.metrics[part] for part in ("valid", "test")}, out, as_json)
    if model.record.held_out_from is not None:
        note("The validation and test events were held out; --refit learns them too.")


def update(
    folder: ModelFolder,
    events: Annotated[
        list[Path], typer.Argument(help="New events. Repeats of known ones count once.")
    ],
    out: Out,
    items: NewItems = None,
    users: NewUsers = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(help="Learning rate of the dense layers; by default, as in training."),
    ] = None,
    leak_check: LeakCheck = True,
    resume: Resume = False,
    checkpoint_every: CheckpointEvery = None,
    tensorboard: TensorBoard = None,
    memory_limit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Work on disk past this much memory, as in 2GB."),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a model on new events, then train it further on them."""
    from deeptimestream.ops.threads import using_threads
    from deeptimestream.reading import describe
    from deeptimestream.training.update import update

    inputs = [*events, *filter(None, [items, users])]
    with (
        using_threads(threads),
        working_on(out, inputs, tensorboard, resume, memory_limit) as context,
    ):
        model = update(
            folder,
            events,
            items=items,
            users=users,
            learning_rate=learning_rate,
            leak_check=leak_check,
            device=device,
            run_folder=context.run_folder,
            resume=resume,
            checkpoint_every=checkpoint_every,
            tensorboard=tensorboard,
        )
        if not context.is_main:
            return
        model.save(out)
    done = model.metrics["update"]
    note(f"{done['new_events']:,} events were new, and {done['repeated_events']:,} already known.")
    if done["new_events"] and not done["before"]:
        note("They hold too few clicks to measure the old model by.")
    for heading, line in describe(model.log, short=True, split=False).lines():
        if heading in ("Wrong clocks", "Still open"):
            note(f"{line}.")
    _report(model, {"before the update": done["before"]} if done["before"] else {}, out, as_json)


def _report(model: "Model", results: dict[str, Any], out: Path, as_json: bool) -> None:
    if as_json:
        show_json(model.metrics, indent=2)
    elif results:
        show(format_metrics(results, model.schema.labelled))
    until = format_time(model.learned_until)
    note(f"Saved to {out}. It has learned from events up to {until}.")
