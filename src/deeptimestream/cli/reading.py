"""The options that every command reading a log shares, and `dts inspect` and `dts datasets`."""

import functools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deeptimestream.cli.output import note, show, show_json
from deeptimestream.log.schema import DateOrder, DecimalMark, TimeUnit
from deeptimestream.settings import Settings

if TYPE_CHECKING:
    from deeptimestream.log.event_log import EventLog

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def _option(name: str, kind: Any, metavar: str | None, text: str, default: Any = None) -> Parameter:
    flag = "--" + name.replace("_", "-")
    option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Reading the log")
    annotation = Annotated[kind, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_Names = list[str] | None  # repeated, or separated by commas
_WHOLE = ("label_col", "target")  # only repeated, as the names may hold commas
_EVENTS = Parameter(
    "events",
    Parameter.POSITIONAL_OR_KEYWORD,
    annotation=Annotated[
        list[Path],
        typer.Argument(help="Event files, a folder of them, or a public data set's folder."),
    ],
)
_OPTIONS = (
    _option("items", Path | None, "FILE", "Table of item attributes."),
    _option("users", Path | None, "FILE", "Table of user attributes."),
    _option("context", _Names, "COLUMNS", "Event columns that are known before the click."),
    _option("user_col", str | None, "COLUMN", "The user id column, if it is not recognised."),
    _option("item_col", str | None, "COLUMN", "The item id column, if it is not recognised."),
    _option("time_col", str | None, "COLUMN", "The time column, if it is not recognised."),
    _option("no_user", bool, None, "Treat every row as anonymous.", default=False),
    _option(
        "label_col", _Names, "COLUMN", "A 0/1 label to predict. Repeat it, the main one first."
    ),
    _option("no_label", bool, None, "Treat every row as a click.", default=False),
    _option("click_if", str | None, "TEST", "Which rows are clicks, as in 'rating >= 4'."),
    _option("keep_if", str | None, "TEST", "Which rows to keep, as in 'event in (view, click)'."),
    _option("event_col", str | None, "COLUMN", "The type of each event, such as view or buy."),
    _option("target", _Names, "TYPE", "An event type to predict. Repeat it, the main one first."),
    _option("impression", str | None, "TYPE", "The event type of what was shown."),
    _option(
        "attribution_window",
        str | None,
        "TIME",
        "How long after an impression a target still labels it; by default, 1h.",
    ),
    _option("outcome", _Names, "COLUMNS", "Numbers known only after their row, as watch time is."),
    _option("weight_col", str | None, "COLUMN", "How many rows each one stands for."),
    _option("position_col", str | None, "COLUMN", "Where the item was shown."),
    _option(
        "request_col", str | None, "COLUMN", "Rows shown together; by default, by user and time."
    ),
    _option("timezone", str, "ZONE", "Time zone of times that have no offset.", default="UTC"),
    _option("date_order", DateOrder | None, None, "How to read 01/02/2027."),
    _option(
        "time_unit",
        TimeUnit | None,
        "UNIT",
        "Unit of numeric times: s, ms, us, ns, spreadsheet-days, or a form such as yymmddhh.",
    ),
    _option("decimal", DecimalMark | None, None, "The decimal mark, where 1,234 is ambiguous."),
    _option(
        "item_columns",
        _Names,
        "COLUMNS",
        "Use only these item attributes, from --items or the events.",
    ),
    _option(
        "user_columns",
        _Names,
        "COLUMNS",
        "Use only these user attributes, from --users or the events.",
    ),
    _option("categorical", _Names, "COLUMNS", "Features to read as categories."),
    _option("numeric", _Names, "COLUMNS", "Features to read as numbers."),
    _option("multi", _Names, "COLUMNS", "Features with several values in a cell."),
    _option("memory_limit", str | None, "SIZE", "Work on disk past this much memory, as in 2GB."),
)


@dataclass(frozen=True)
class Reader:
    """Reads the log that the command line names. Keywords, such as `folder`, are passed on."""

    events: list[Path]
    options: dict[str, Any]  # those that the user gave, as keywords of `read_events`

    @property
    def inputs(self) -> list[Path]:
        return [*self.events, *(v for v in self.options.values() if isinstance(v, Path))]

    def __call__(self, **more: Any) -> "EventLog":
        from deeptimestream.reading import read_events

        return read_events(self.events, **(self.options | more))


def reads_events(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's parameter `read: Reader` by EVENTS and the options for reading."""

    @functools.wraps(command)
    def wrapper(events: list[Path], **arguments: Any) -> None:
        given = {
            option.name: _split(value)
            if isinstance(value, list) and option.name not in _WHOLE
            else value
            for option in _OPTIONS
            if (value := arguments.pop(option.name)) != option.default
        }
        command(read=Reader(events, given), **arguments)

    declared = signature(command).parameters.values()
    kept = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in declared if each.name != "read"]
    parameters = [_EVENTS, *kept, *_OPTIONS]
    wrapper.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _format_lines(lines: Iterable[tuple[str, str]]) -> str:
    """Headings and their texts, in two columns."""
    return "\n".join(f"{heading:<18} {text}" for heading, text in lines)


def note_understood(log: "EventLog", settings: dict[str, Any]) -> None:
    """Print the short form of `dts inspect` to standard error, for these settings."""
    from deeptimestream.reading import describe
    from deeptimestream.sampling.splits import time_cuts

    chosen = Settings.of(**settings)
    split = chosen.has_test_period and time_cuts(log, chosen)
    note(_format_lines(describe(log, short=True, split=split).lines()))


@reads_events
def inspect(read: Reader, as_json: JsonFlag = False) -> None:
    """Show how a log is read: the role of each column, its counts and its time span."""
    from deeptimestream.evaluation.leaks import find_leak
    from deeptimestream.reading import describe

    description = describe(log := read(), memory_limit=read.options.get("memory_limit"))
    description.leak = find_leak(log)
    if as_json:
        show_json(description, indent=2)
    else:
        show(_format_lines(description.lines()))


def datasets(
    name: Annotated[str | None, typer.Argument(help="The data set to download.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Download to this folder, not to the cache.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the public data sets, or download one and print its folder."""
    from dataclasses import asdict

    from deeptimestream.reading.downloads import DATASETS, download
    from deeptimestream.storage.outputs import locked

    if name:
        with locked(out) if out else nullcontext():
            folder = download(name, out)
        if as_json:
            show_json({"name": name, "folder": str(folder)})
        else:
            show(folder)
    elif as_json:
        show_json([{"name": n, **asdict(each)} for n, each in DATASETS.items()], indent=2)
    else:
        for each, dataset in DATASETS.items():
            by_hand = f"\n{'':<25}{dataset.by_hand}" if dataset.by_hand else ""
            show(f"{each:<25}{dataset.summary} ({dataset.terms}){by_hand}")


def _split(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]
