"""CSV and its relatives. Every cell is read as text, and every row must fit the header."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from deeptimestream.errors import InputError
from deeptimestream.reading.formats import text
from deeptimestream.reading.formats.header import column_names, find_header
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.formats.writing import unguard
from deeptimestream.reading.limits import MAX_COLUMNS, MAX_LINE_BYTES, MAX_PREAMBLE_LINES
from deeptimestream.reading.parsing.cells import quoted
from deeptimestream.reading.parsing.columns import as_text

_DELIMITERS = "\t;|,"  # the comma is the likeliest to be part of a name
_SNIFFED = 100_000  # characters of the header
_LONGEST_NAME = 1_000


def delimited_sheet(path: Path, known: Collection[str]) -> Sheet:
    encoding = text.encoding_of(path)
    top = islice(text.lines(path, encoding), MAX_PREAMBLE_LINES)
    at = find_header(str(path), list(map(_possible_names, top)), known)
    line = next(islice(text.lines(path, encoding), at, None))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        unquoted = re.sub('"[^"]*"', "name", line)[:_SNIFFED]
        delimiter = sniffer.sniff(unquoted, _DELIMITERS).delimiter
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        raise InputError(
            f"{path} starts with {quoted(line)}, which is not a header of columns separated "
            "by commas, semicolons, tabs or pipes."
        ) from None
    return headless_sheet(path, column_names(header), delimiter, encoding, skip=at + 1)


def _possible_names(line: str) -> list[str]:
    """The line's cells, whichever delimiter it has."""
    anywhere = str.maketrans(_DELIMITERS, "\n" * len(_DELIMITERS), "\"'")
    return [cell[:_LONGEST_NAME] for cell in line.translate(anywhere).split("\n", MAX_COLUMNS)]


def headless_sheet(
    path: Path, columns: Sequence[str], delimiter: str, encoding: str = "utf-8", skip: int = 0
) -> Sheet:
    def scan(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in _parse(path, columns, delimiter, encoding, skip):
            _refuse_swallowed_rows(path, batch, delimiter)
            batch = without_blank_rows(batch)
            yield pa.record_batch({name: unguard(batch[name]) for name in wanted})

    return Sheet(str(path), columns, scan)


def without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not as_text(batch.column(0)).null_count:
        return batch
    return batch.filter(reduce(pc.or_, (as_text(column).is_valid() for column in batch.columns)))


def _parse(
    path: Path, columns: Sequence[str], delimiter: str, encoding: str, skip: int
) -> Iterator[pa.RecordBatch]:
    misfits = []

    def on_misfit(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f'{_DELIMITERS} "\x1a'):
            return "skip"
        misfits.append(row)
        return "error"

    try:
        with text.open_bytes(path) as file:
            yield from pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    column_names=columns,
                    skip_rows=skip,
                    encoding=encoding,
                    block_size=MAX_LINE_BYTES,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_misfit
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
            )
    except pa.ArrowInvalid as error:
        if misfits:
            row = misfits[0]
            raise InputError(
                f"{path}, line {row.number:,}: {quoted(row.text)} has {row.actual_columns} cells "
                f"for {row.expected_columns} columns. Correct or remove the line, and put quotes "
                f"around any value that holds {delimiter!r}."
            ) from None
        if "straddl" in str(error):
            raise text.too_long(path) from None
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise


def _refuse_swallowed_rows(path: Path, batch: pa.RecordBatch, delimiter: str) -> None:
    """A stray quote in the last column makes one cell of the rows below, and still fits."""
    last = batch.columns[-1]
    for cell in last.filter(pc.match_substring(last, "\n")).to_pylist():
        first, *rest = cell.strip("\r\n").splitlines() or [""]
        if rest and all(line.count(delimiter) == batch.num_columns - 1 for line in rest):
            raise InputError(
                f"{path}: the quote before {quoted(first)} is not closed on its line, and takes "
                "in the rows below. Close it or remove it."
            )
