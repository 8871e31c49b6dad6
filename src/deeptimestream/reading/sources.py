"""From what the user passed (paths, folders, tables in memory) to sheets."""

import os
from collections.abc import Collection
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from deeptimestream.errors import InputError
from deeptimestream.reading.formats.delimited import delimited_sheet
from deeptimestream.reading.formats.memory import memory_sheet
from deeptimestream.reading.formats.parquet import parquet_sheet, partition_values
from deeptimestream.reading.formats.records import json_records, record_sheet, spreadsheet_sheet
from deeptimestream.reading.formats.sheet import Sheet, reporting_damage
from deeptimestream.reading.formats.text import plain_name, zipped_name
from deeptimestream.reading.layouts import layout_of, public_files
from deeptimestream.storage.disk import on_disk

# A path, several paths, a folder, a pandas, Polars or Arrow table, a dict of columns, or records.
Source = Any

LARGE_BYTES = 32 << 20

_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z")
_TABLES = (".csv", ".tsv", *_PARQUET, *_JSON_LINES, *_SPREADSHEETS)


def open_tables(
    events: Source, users: Source | None, items: Source | None, known: Collection[str]
) -> dict[str, list[Sheet]]:
    """The sheets for "event", "user" and "item". A public data set's folder brings all three."""
    sources = {"event": events, "user": users, "item": items}
    if len(paths := paths_of(events)) == 1 and paths[0].is_dir():
        public = public_files(paths[0], _visible_files(paths[0]))
        sources |= {p: files for p, files in public.items() if p == "event" or sources[p] is None}
    return {
        part: []
        if source is None and part != "event"
        else open_sheets(source, f"the {part}s table", known)
        for part, source in sources.items()
    }


def open_sheets(source: Source, name: str, known: Collection[str]) -> list[Sheet]:
    """`name` stands for a table in memory in messages, and `known` helps to find a header."""
    if not (paths := paths_of(source)):
        return [memory_sheet(source, name)]
    files = [(file, path) for path in paths for file in _table_files(path)]
    if len({file.resolve() for file, _ in files}) < len(files):
        raise InputError(f"A file is given twice for {name}. Give each once.")
    return [_file_sheet(file, root, known) for file, root in files]


def folder_for(source: Source) -> Path | None:
    """Where to work through files that memory may not hold."""
    files = (file for path in paths_of(source) for file in (path, *path.rglob("*")))
    size = sum(file.stat().st_size for file in files if file.is_file())
    return (on_disk().folder or Path(gettempdir())) if size > LARGE_BYTES else None


def paths_of(source: Source) -> list[Path]:
    """The source's paths, or none if it is a table in memory."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, list | tuple) and all(isinstance(p, str | os.PathLike) for p in source):
        return [Path(path).expanduser() for path in source]
    return []


def _visible_files(folder: Path) -> list[Path]:
    """Without markers and checksums such as Spark's `_SUCCESS` and `.part-0.crc`.

    An archive is left out if it has been unpacked beside itself.
    """
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file()
        and not (file.suffix.lower() == ".zip" and file.with_suffix("").exists())
        and not any(part[0] in "_." and "=" not in part for part in file.relative_to(folder).parts)
    )


def _table_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
    if files := [file for file in _visible_files(path) if plain_name(file).endswith(_TABLES)]:
        return files
    raise InputError(f"{path} holds no CSV, Parquet, JSON Lines or xlsx file. Name the files.")


def _file_sheet(path: Path, root: Path, known: Collection[str]) -> Sheet:
    name = plain_name(path)
    with reporting_damage(path):
        if is_zip := path.suffix.lower() == ".zip":
            name = zipped_name(path).lower()
        if name.endswith(_ARCHIVES) or (is_zip and name.endswith((*_PARQUET, *_SPREADSHEETS))):
            raise InputError(f"{path} is an archive. Unpack it, and name the folder or the files.")
        if layout := layout_of(path):
            return layout.open(path)
        if name.endswith(_PARQUET):
            return parquet_sheet(path, partition_values(path.relative_to(root)))
        if name.endswith(_JSON_LINES):
            return record_sheet(str(path), lambda: json_records(path))
        if name.endswith(_SPREADSHEETS):
            return spreadsheet_sheet(path, known)
        return delimited_sheet(path, known)
