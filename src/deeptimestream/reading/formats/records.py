"""Tables that arrive a row at a time: JSON Lines and spreadsheets."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic_core import from_json
from python_calamine import CalamineWorkbook

from deeptimestream.errors import InputError
from deeptimestream.reading.formats import text
from deeptimestream.reading.formats.header import column_names, find_header
from deeptimestream.reading.formats.sheet import BATCH_BYTES, Sheet
from deeptimestream.reading.formats.workbook import refuse_oversized
from deeptimestream.reading.limits import MAX_COLUMNS, MAX_PREAMBLE_LINES
from deeptimestream.reading.parsing import cells

Record = Mapping[str, Any]
_BATCH_RECORDS = 1 << 15


def record_sheet(
    name: str, records: Callable[[], Iterable[Record]], columns: Sequence[str] | None = None
) -> Sheet:
    def scan(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        rows = ([cells.text(record.get(column)) for column in wanted] for record in records())
        while chunk := _next_batch(rows):
            arrays = [pa.array(column, pa.string()) for column in zip(*chunk, strict=True)]
            yield pa.record_batch(arrays, names=wanted)

    return Sheet(name, columns or _all_keys(name, records()), scan)


def json_records(path: Path, parse: Callable[[str], Any] = from_json) -> Iterator[Record]:
    for number, line in enumerate(text.lines(path), 1):
        if not line.strip():
            continue
        try:
            record = parse(line)
        except (ValueError, SyntaxError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, line {number:,}: {cells.quoted(line)} is not a JSON object. "
                "JSON Lines has one whole object on each line."
            )
        yield record


def spreadsheet_sheet(path: Path, known: Collection[str]) -> Sheet:
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        refuse_oversized(path)
    with CalamineWorkbook.from_path(path) as book:
        tabs = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in book.sheet_names
        }
    filled = {name: rows for name, rows in tabs.items() if rows}
    if len(filled) > 1:
        raise InputError(
            f"{path} has several sheets: {', '.join(filled)}. Save the one to read as its own file."
        )
    rows = next(iter(filled.values()), [])
    top = [[cells.text(cell) or "" for cell in row] for row in rows[:MAX_PREAMBLE_LINES]]
    at = find_header(str(path), top, known)
    columns = column_names(top[at])
    body = [row for row in rows[at + 1 :] if any(map(cells.text, row))]
    return record_sheet(
        str(path), lambda: (dict(zip(columns, row, strict=True)) for row in body), columns
    )


def _next_batch(rows: Iterator[list[str | None]]) -> list[list[str | None]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(map(len, filter(None, row)))
        if len(batch) == _BATCH_RECORDS or size > BATCH_BYTES:
            break
    return batch


def _all_keys(name: str, records: Iterable[Record]) -> list[str]:
    keys: dict[str, object] = {}
    for record in records:
        keys |= record
        if len(keys) > MAX_COLUMNS:
            break
    if not keys:
        raise InputError(f"{name} is empty. It needs at least one row.")
    return list(keys)
