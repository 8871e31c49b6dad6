"""`dts compare`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from deeptimestream.cli.output import note, show, show_json
from deeptimestream.cli.reading import JsonFlag, Reader, note_understood, reads_events
from deeptimestream.cli.settings import Device, Threads, takes_settings
from deeptimestream.evaluation.tables import NOT_CLICK_RATES
from deeptimestream.settings import BASE_CLASSES, Dynamics

_CHOICES = {"--bases": tuple(BASE_CLASSES), "--dynamics": get_args(Dynamics)}


class SpacedLists(TyperCommand):
    """Reads `--bases din dien` as `--bases din --bases dien`. A file's name ends the list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in _CHOICES and spelled[-1] != option:
                if word in _CHOICES[option] or not (Path(word).suffix or Path(word).exists()):
                    spelled.append(option)
                else:
                    option = ""
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def _several(option: str, default: str, more: str = "") -> Any:
    text = f"Any of {', '.join(_CHOICES[option])}.{more}"
    return typer.Option(metavar="NAME...", help=text, show_default=default)


@reads_events
@takes_settings("base", "dynamics")
def compare(
    read: Reader,
    settings: dict[str, Any],
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder to write. Finished runs in it are reused."),
    ],
    bases: Annotated[list[str] | None, _several("--bases", "din")] = None,
    dynamics: Annotated[
        list[str] | None, _several("--dynamics", "neural jump", " none is always included.")
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Seeds to train each model with.")
    ] = 3,
    device: Device = "auto",
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Find out whether time helps on a log, and which model to use."""
    from deeptimestream.comparison.compare import (
        BASES,
        DYNAMICS,
        common_settings,
        compare,
        plan_runs,
    )
    from deeptimestream.comparison.folder import RESULTS, ComparisonFolder
    from deeptimestream.comparison.results import KEY
    from deeptimestream.ops.threads import using_threads
    from deeptimestream.reports.page import REPORT
    from deeptimestream.storage.disk import scratch

    # A --config file made for `dts train` may name a base and dynamics.
    configured = settings.pop("base", BASES), settings.pop("dynamics", DYNAMICS)
    bases, dynamics = bases or configured[0], dynamics or configured[1]
    # A mistake should not wait for the log to be read.
    ComparisonFolder(out, common_settings(plan_runs(bases, dynamics, seeds, settings)))
    with using_threads(threads), scratch(out, read.options.get("memory_limit")) as folder:
        log = read(folder=folder)
        note_understood(log, settings)
        found = compare(
            log, out, bases=bases, dynamics=dynamics, seeds=seeds, device=device, **settings
        )
    if as_json:
        show_json(found, indent=2)
    else:
        key = KEY if log.schema.labelled else f"{KEY} {NOT_CLICK_RATES}"
        paragraphs = (
            textwrap.fill(text, 100)
            for text in (f"{found.counts()} {key}", found.recommendation.text)
        )
        tables = map(str, filter(None, [found.ranking_table(), found.table()]))
        show("\n\n".join([*tables, *paragraphs]))
    note(f"Wrote {out / RESULTS} and {out / REPORT}.")
