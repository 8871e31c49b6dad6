"""Feature columns: which kind each is, and its cells typed as that kind."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.data.schema import Decimal, Kind
from deeptimestream.errors import InputError
from deeptimestream.reading import cells
from deeptimestream.reading.columns import BadCellError, map_cells
from deeptimestream.reading.names import words

FEW_VALUES = 32
_CODES = {"id", "code", "zip", "zipcode", "postcode", "type", "category", "onehot"}
_AMOUNTS = {"age", "price", "count", "num", "duration", "length", "amount", "days", "year"}
_LISTS = {"tag", "tags", "genres", "categories", "keywords", "topics", "interests"}
_PROSE = {"title", "name", "url", "description", "email"}


def infer_kind(name: str, sample: list[str]) -> Kind:
    """The kind of a column, from its name and a sample of its distinct cells."""
    named = words(name)
    sample = [cell for cell in sample if cell.lower() not in cells.MISSING]
    if name == "category":
        return "categorical"
    lists = sum(_is_list(cell, bool(named & _LISTS)) for cell in sample)
    if lists > (0 if named & _LISTS else 0.05 * len(sample)):  # prose has the odd "|" too
        return "multi"
    numbers = [cell for cell in sample if cells.readings(cell)]
    if not numbers or named & _CODES or len(numbers) < 0.9 * len(sample):
        return "categorical"
    whole = {cells.category(cell) for cell in numbers}
    if named & _AMOUNTS or not all(re.fullmatch(r"-?\d+", cell) for cell in whole):
        return "numeric"
    padded = any(re.match(r"0\d", cell) for cell in whole)
    return "categorical" if padded or len(whole) <= FEW_VALUES else "numeric"


def is_free_text(name: str, kind: Kind, column: pa.Array) -> bool:
    """Whether nearly every row has a value of its own, from which nothing can be learned."""
    filled = len(column) - column.null_count
    suspect = words(name) & _PROSE or (kind == "categorical" and filled >= 20)
    if not suspect or kind == "numeric" or name == "category":
        return False
    return pc.count_distinct(column).as_py() >= 0.9 * filled


def decimal_mark(sample: Iterable[str]) -> Decimal | None:
    """The mark shown by cells that are numbers in only one way, if they agree."""
    marks = {next(iter(found)) for cell in sample if len(found := cells.readings(cell)) == 1}
    return "comma" if marks == {"comma"} else "point" if marks == {"point"} else None


def typed(column: pa.Array, kind: Kind, decimal: Decimal | None, where: str) -> pa.Array:
    """A text column as its kind."""
    if kind == "numeric" and decimal != "comma":
        with suppress(pa.ArrowInvalid):
            numbers = column.cast(pa.float64())
            if not pc.is_finite(numbers).false_count:
                return numbers
    read = partial(cells.number, decimal=decimal) if kind == "numeric" else cells.READERS[kind]
    try:
        return map_cells(column, read, cells.ARROW_TYPES[kind])  # type: ignore[arg-type]
    except BadCellError as error:
        raise InputError(f"{where}: {error}.") from None


def _is_list(cell: str, named_as_list: bool) -> bool:
    if cell[0] + cell[-1] == "[]" or "|" in cell:
        return True
    if named_as_list:
        return bool(re.search("[,;]", cell))
    return bool(re.fullmatch(r"\d+([,;]\d+)+", cell)) and not cells.readings(cell)
