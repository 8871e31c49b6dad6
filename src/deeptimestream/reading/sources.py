"""From what the user passed (paths, folders, tables in memory) to sheets."""

import lzma
import os
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from deeptimestream.errors import InputError
from deeptimestream.reading import cells
from deeptimestream.reading.delimited import delimited_sheet
from deeptimestream.reading.records import json_records, record_sheet, spreadsheet_sheet
from deeptimestream.reading.sheet import BATCH_ROWS, Sheet, unreadable
from deeptimestream.reading.text import plain_name

# A path, several paths, a folder, a pandas, Polars or Arrow table, a dict of columns, or records.
Source = Any

_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_TABLES = (".csv", ".tsv", *_PARQUET, *_JSON_LINES, *_SPREADSHEETS)


def paths_of(source: Source) -> list[Path]:
    """The source's paths, or none if it is a table in memory."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, list | tuple) and all(isinstance(p, str | os.PathLike) for p in source):
        return [Path(path).expanduser() for path in source]
    return []


def open_tables(
    events: Source, users: Source | None, items: Source | None, known: Collection[str]
) -> dict[str, list[Sheet]]:
    sources = {"event": events, "user": users, "item": items}
    return {
        part: [] if source is None else open_sheets(source, f"the {part}s table", known)
        for part, source in sources.items()
    }


def open_sheets(source: Source, name: str, known: Collection[str]) -> list[Sheet]:
    """`name` stands for a table in memory in messages, and `known` helps to find a header."""
    if not (paths := paths_of(source)):
        return [_memory_sheet(source, name)]
    files = [(file, path) for path in paths for file in _files(path)]
    if len({file.resolve() for file, _ in files}) < len(files):
        raise InputError(f"A file is given twice for {name}. Give each once.")
    return [_file_sheet(file, root, known) for file, root in files]


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and plain_name(file).endswith(_TABLES)
        and not any(part.startswith(("_", ".")) for part in file.relative_to(path).parts)
    )
    if not files:
        raise InputError(f"{path} holds no CSV, Parquet, JSON Lines or xlsx file. Name the files.")
    return files


def _file_sheet(path: Path, root: Path, known: Collection[str]) -> Sheet:
    name = plain_name(path)
    try:
        if name.endswith(_PARQUET):
            return parquet_sheet(path, _partition_values(path.relative_to(root)))
        if name.endswith(_JSON_LINES):
            return record_sheet(str(path), lambda: json_records(path))
        if name.endswith(_SPREADSHEETS):
            return spreadsheet_sheet(path, known)
        return delimited_sheet(path, known)
    except (
        pa.ArrowException,
        OSError,
        EOFError,
        UnicodeError,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise unreadable(str(path), error) from None


def _partition_values(path: Path) -> dict[str, str | None]:
    """The columns that Spark and Hive keep in folder names, as in `day=2027-01-02/`."""
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part)
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in pairs
    }


def parquet_sheet(path: Path, partition: Mapping[str, str | None]) -> Sheet:
    stored = pq.read_schema(path).names
    constants = {name: value for name, value in partition.items() if name not in stored}

    def scan(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # Spark's INT96 times overflow as nanoseconds.
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="us", pre_buffer=False) as file:
            for batch in file.iter_batches(BATCH_ROWS, columns=[c for c in wanted if c in stored]):
                for name, value in constants.items():
                    repeated = pa.repeat(pa.scalar(value, pa.string()), len(batch))
                    batch = batch.append_column(name, repeated)
                yield batch

    return Sheet(str(path), [*stored, *constants], scan)


def _memory_sheet(source: Source, name: str) -> Sheet:
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        return record_sheet(name, lambda: source)
    if hasattr(source, "reset_index") and any(source.index.names):  # pandas, keyed by its index
        source = source.reset_index(drop=set(source.index.names) <= set(source.columns))
    try:
        if hasattr(source, "items"):  # a dict or pandas, whose columns may mix types
            pairs = [(str(header), _array(column)) for header, column in source.items()]
            table = pa.table([array for _, array in pairs], [header for header, _ in pairs])
        else:
            table = pa.table(source)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {name} from this {type(source).__name__}: {error}. Pass paths, a pandas, "
            "Polars or Arrow table, a dict of equally long columns or a list of dicts."
        ) from None
    return table_sheet(name, table)


def table_sheet(name: str, table: pa.Table) -> Sheet:
    return Sheet(name, table.column_names, lambda _: iter(table.to_batches(BATCH_ROWS)))


def _array(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(map(cells.text, column), pa.string())
