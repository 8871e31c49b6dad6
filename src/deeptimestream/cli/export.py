"""`dts export`."""

from pathlib import Path
from typing import Annotated

import typer

from deeptimestream.cli.models import ModelFolder, NewerEvents
from deeptimestream.cli.output import note, show_json
from deeptimestream.cli.reading import JsonFlag


def export(
    folder: ModelFolder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    events: NewerEvents = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model as ONNX, and check in onnxruntime that its scores are the same."""
    from deeptimestream.exporting import folder as exported
    from deeptimestream.model.model import load
    from deeptimestream.storage.disk import scratch
    from deeptimestream.storage.folders import check_replaceable

    check_replaceable(out, exported.MARKER)
    with scratch(out):
        model = load(folder)
        description = exported.export(model.with_events(events) if events else model, out)
    if as_json:
        show_json({"out": str(out), **description})
    note(f"Wrote {out}. Its scores are the model's to {description['largest_difference']:.0e}.")
