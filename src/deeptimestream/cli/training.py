"""`dts train`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from deeptimestream.cli.output import format_metrics, note
from deeptimestream.cli.reading import JsonFlag, Reader, format_lines, reads_events
from deeptimestream.cli.settings import Device, takes_settings
from deeptimestream.folders import check_replaceable
from deeptimestream.units import format_time


@reads_events
@takes_settings()
def train(
    read: Reader,
    settings: dict[str, Any],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model folder to write.")],
    init_from: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Start from this trained model.")
    ] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="After testing, learn from the newest events too.")
    ] = False,
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Train a model on a log, and test it on the newest events."""
    from deeptimestream.model_folder import MARKER
    from deeptimestream.reading import describe
    from deeptimestream.training.train import train

    check_replaceable(out, MARKER)
    started = time.perf_counter()
    log = read()
    reading_seconds = time.perf_counter() - started
    note(format_lines(describe(log, short=True).lines()))
    model = train(log, init_from=init_from, refit=refit, device=device, **settings)
    model.metrics["train"]["prepare_seconds"] += reading_seconds
    model.save(out)

    results = {part: model.metrics[part] for part in ("valid", "test")}
    labelled = model.schema.labelled
    print(json.dumps(model.metrics, indent=2) if as_json else format_metrics(results, labelled))
    note(
        f"Saved to {out}. It has learned from events up to {format_time(model.record.learned_until)}."
    )
    if not refit:
        note("The validation and test events were held out; --refit learns from them too.")
