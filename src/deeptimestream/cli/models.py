"""The commands that use a trained model: `dts evaluate`, `dts predict` and `dts rank`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from deeptimestream.cli.output import format_metrics, note, show, show_json
from deeptimestream.cli.reading import JsonFlag
from deeptimestream.cli.settings import Device, Threads
from deeptimestream.errors import InputError, SlowPathWarning, StaleCountsWarning
from deeptimestream.terminal import printable

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder.")]
NewItems = Annotated[
    Path | None, typer.Option(metavar="FILE", help="New or changed item attributes.")
]
NewUsers = Annotated[
    Path | None, typer.Option(metavar="FILE", help="New or changed user attributes.")
]
LeakCheck = Annotated[bool, typer.Option(help="Stop if the events reveal their own labels.")]
NewerEvents = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Newer events, to add to histories and counts."),
]


def evaluate(
    folder: ModelFolder,
    events: Annotated[list[Path], typer.Argument(help="The training log, or newer events.")],
    items: NewItems = None,
    users: NewUsers = None,
    frozen: Annotated[
        bool, typer.Option("--frozen", help="Do not add these events to counts and histories.")
    ] = False,
    leak_check: LeakCheck = True,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a model's metrics on the given events, leaving out those it was trained on."""
    from deeptimestream.model.model import load

    model = load(folder, device, threads=threads)
    metrics = model.evaluate(model.read(events, items=items, users=users), frozen, leak_check)
    table = format_metrics({"test, frozen" if frozen else "test": metrics}, model.schema.labelled)
    if as_json:
        show_json(metrics, indent=2)
    else:
        show(table)


def predict(
    folder: ModelFolder,
    candidates: Annotated[
        Path, typer.Argument(help="A table of user, item, time and any context.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv or .parquet file to write.")],
    events: NewerEvents = None,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Score candidates. Each row sees only the events before its own time."""
    from deeptimestream.model.model import load
    from deeptimestream.reading import write_table
    from deeptimestream.reading.formats.writing import check_table_output
    from deeptimestream.reading.passthrough import rows_as_given, with_scores
    from deeptimestream.storage.disk import scratch

    check_table_output(out, [folder, candidates, *(events or ())])
    with scratch(out):
        model = load(folder, device, threads=threads)
        with warnings.catch_warnings(record=True, action="always") as caught:
            scores = model.predict_all(candidates, events or None)
        write_table(table := with_scores(rows_as_given(candidates, model.schema), scores), out)
    if as_json:
        show_json({"rows": len(table), "out": str(out)})
    note(f"Wrote {len(table):,} scores to {out}.")
    for warning in caught:
        if warning.category in (StaleCountsWarning, SlowPathWarning):
            note(str(warning.message))


def rank(
    folder: ModelFolder,
    user: Annotated[str, typer.Option(metavar="ID", help="The user to rank for.")],
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When to rank; by default, just after the newest event."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many items to print.")] = 10,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A context value of the request; may be repeated."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The objective to rank by; by default, the main one."),
    ] = None,
    events: NewerEvents = None,
    device: Device = "cpu",
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the whole catalogue for one user at one time."""
    from deeptimestream.model.model import load
    from deeptimestream.reading.description import find_strays
    from deeptimestream.reading.live import as_user
    from deeptimestream.units import format_time

    if any("=" not in entry for entry in context or ()):
        raise InputError("Write --context as NAME=VALUE, once for each column.")
    model = load(folder, device, threads=threads)
    if events:
        model = model.with_events(events)
    if at is None and (strays := find_strays(model.log)) and strays.late:
        note(
            f"Ranking at {format_time(model.newest_event)}: {strays.late:,} later events are "
            "too few and too far ahead to trust. Pass --at to rank after them."
        )
    if model.feature_store.entities.users.code_of(as_user(user, "--user")) < 0:
        note(f"User {user!r} is not in the log, so this is the ranking for an unknown user.")
    values = dict(entry.split("=", 1) for entry in context or ())
    ranking = model.rank(user, at, top, values, target)
    items, scores = [item for item, _ in ranking], [score for _, score in ranking]
    if as_json:
        show_json({"items": items, "scores": scores})
    else:
        show("\n".join(f"{printable(item)}\t{score:.6f}" for item, score in ranking))
