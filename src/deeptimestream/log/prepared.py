"""A log that has been read, numbered and indexed once, for any number of runs."""

import json
from collections.abc import Sequence
from pathlib import Path

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.files import load_log, save_index, save_log
from deeptimestream.storage.folders import checksums, is_marked, reading, verify

FORMAT = 2
MARKER = "dts-prepared.json"


def save_prepared(log: EventLog, folder: Path) -> None:
    save_log(log, folder / "log")
    saved = checksums(folder)
    (folder / MARKER).write_text(json.dumps({"format": FORMAT, "checksums": saved}, indent=2))
    save_index(log, folder / "log", saved)


def open_prepared(source: object, options: Sequence[str] = ()) -> EventLog | None:
    """The log in a prepared folder, or None for another source. Reading `options` are refused."""
    sources = source if isinstance(source, list | tuple) else [source]
    paths = (Path(path).expanduser() for path in sources if isinstance(path, str | Path))
    folder = next((path for path in paths if is_marked(path, MARKER)), None)
    if folder is None:
        return None
    if len(sources) > 1 or options:
        extra = f"--{options[0].replace('_', '-')}" if options else "the other files"
        raise InputError(f"{folder} has been read already. Give {extra} to `dts prepare` instead.")
    with reading(folder, MARKER, FORMAT, "prepared log", "prepare it anew") as manifest:
        verify(folder, manifest["checksums"])
        return load_log(folder / "log", manifest["checksums"])
