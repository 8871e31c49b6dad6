"""An option for each field of `Settings`, and `--config` for keeping them in a file."""

import functools
import tomllib
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from deeptimestream.errors import InputError
from deeptimestream.settings import Settings

Command = Callable[..., None]
Device = Annotated[
    str,
    typer.Option(help="Where to compute: cpu, cuda, cuda:N, or auto for a GPU if there is one."),
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The most cores to use; by default, all that it may."),
]
_PANEL = "Settings"


def _parameter(name: str, kind: Any, option: Any) -> Parameter:
    annotation = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _setting(name: str) -> Parameter:
    field = Settings.model_fields[name]
    default = False if field.default is None else str(field.default).lower()
    option = typer.Option(help=field.description, show_default=default, rich_help_panel=_PANEL)
    kind = {"feedback_delay": str, "counts": list[str]}.get(name, field.annotation)
    return _parameter(name, kind, option)


def takes_settings(*excluded: str) -> Callable[[Command], Command]:
    """Replace a command's parameter `settings` by options. It gets a dict of those given."""
    names = [name for name in Settings.model_fields if name not in excluded]
    config = typer.Option(
        help="A TOML file of settings; options override it.", rich_help_panel=_PANEL
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(config: Path | None = None, **arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) is not None}
            settings = (_read_config(config) if config else {}) | given
            Settings.of(**settings)  # a mistake should not wait for the log to be read
            command(settings=settings, **arguments)

        declared = [
            each for each in signature(command).parameters.values() if each.name != "settings"
        ]
        parameters = [*declared, _parameter("config", Path, config), *map(_setting, names)]
        wrapper.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}.") from None
    return {key.replace("-", "_"): value for key, value in values.items()}
