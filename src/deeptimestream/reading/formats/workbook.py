"""Refuses an oversized xlsx file before loading, which takes memory for every cell spanned."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from deeptimestream.errors import InputError
from deeptimestream.reading.limits import MAX_EMPTY_CELLS, MAX_WORKBOOK_BYTES

_EMPTY_PER_FILLED = 10  # cells, allowed even past MAX_EMPTY_CELLS
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,3})(\d{1,10})[^<>]*(?<!/)>""")


def refuse_oversized(path: Path) -> None:
    with zipfile.ZipFile(path) as book:
        if sum(part.file_size for part in book.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{path} unpacks to more than {MAX_WORKBOOK_BYTES >> 20} MiB, the limit for a "
                "spreadsheet. Save it as CSV."
            )
        for name in book.namelist():
            with book.open(name) as part:
                _refuse_stray_cells(path, part)


def _refuse_stray_cells(path: Path, part: IO[bytes]) -> None:
    filled, last_row, columns = 0, 0, {b"A"}
    for chunk in _whole_tags(part):
        if found := _FILLED_CELL.findall(chunk):
            letters, rows = zip(*found, strict=True)
            filled, last_row = filled + len(found), max(last_row, *map(int, rows))
            columns.update(letters)
    last_column = max(columns, key=_column_number)
    empty = last_row * _column_number(last_column) - filled
    if empty > max(MAX_EMPTY_CELLS, _EMPTY_PER_FILLED * filled):
        raise InputError(
            f"{path} has {filled:,} filled cells, but they reach column {last_column.decode()} and "
            f"row {last_row:,}, past the limit on empty cells. Delete the stray cells outside the "
            "table, or save it as CSV."
        )


def _whole_tags(part: IO[bytes]) -> Iterator[bytes]:
    while chunk := part.read(1 << 20):
        rest = bytearray()
        while len(rest) < 1_000 and not rest.endswith(b">") and (byte := part.read(1)):
            rest += byte
        yield chunk + rest


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[::-1]))
