"""Feature columns: which kind each is, and its cells typed as that kind."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.schema import DecimalMark, Kind
from deeptimestream.reading.limits import MAX_VECTOR_SIZE
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.columns import BadCellError, as_text, map_cells
from deeptimestream.reading.parsing.names import words

FEW_VALUES = 32
_MIN_LISTS = 0.05  # share of the cells, for a multi-valued column: prose has the odd "|" too
_NEARLY_ALL = 0.9
_RARELY_REPEATED = 3  # rows for each number, below which numbers are amounts
_MIN_SMOOTHNESS = 0.4  # autocorrelation of the log counts of neighbouring amounts
_VECTOR_SAMPLE = 200  # cells
_MIN_FREE_TEXT_ROWS = 20
_CODES = {"id", "code", "zip", "zipcode", "postcode", "type", "category", "onehot"}
_AMOUNTS = {"age", "price", "count", "num", "duration", "length", "amount", "days", "year"}
# These decide only for many whole numbers, and a measure outweighs a thing: `device_width`.
_MEASURES = set(
    """width height weight size depth area volume distance score rank position index total sum
    number cnt qty quantity stock cost fee bid budget revenue sales spend income salary balance
    discount value points rating rate percent pct views clicks likes plays visits orders purchases
    reviews votes comments shares followers fans friends pages words population mileage time
    timestamp ts date since runtime tenure ms sec seconds minute minutes hours day week weeks
    months years cents km kg cm""".split()  # noqa: SIM905
)
_THINGS = set(
    """device os browser platform model version carrier network ip app site domain channel source
    medium campaign advertiser publisher creative ad adgroup slot placement brand seller shop store
    merchant vendor supplier author artist album genre tag topic class group segment cluster cat
    cate subcategory department country region state province city district location geo postal
    language locale occupation color colour sku key hash""".split()  # noqa: SIM905
)
_LISTS = {"tag", "tags", "genres", "categories", "keywords", "topics", "interests"}
_PROSE = {"title", "name", "url", "description", "email"}
_FLOAT = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|nan|NaN|null"


def infer_kind(name: str, sample: list[str], counts: Callable[[], np.ndarray]) -> Kind:
    """The kind of a column, from its name and a sample of its distinct cells.

    `counts` gives the rows that hold each number, in the numbers' order. A ValueError says why
    the column needs an option.
    """
    named = words(name)
    sample = [cell for cell in sample if cell.lower() not in cells.MISSING]
    if name == "category":
        return "categorical"
    if _are_vectors(sample):
        return "vector"
    lists = sum(_is_list(cell, bool(named & _LISTS)) for cell in sample)
    if lists > (0 if named & _LISTS else _MIN_LISTS * len(sample)):
        return "multi"
    numbers = [cell for cell in sample if cells.readings(cell)]
    if not numbers or named & _CODES or len(numbers) < len(sample) / 2:
        return "categorical"
    # A numeric column's other cells are refused when it is typed, which names --categorical.
    whole = {cells.category(cell) for cell in numbers}
    if named & _AMOUNTS:
        return "numeric"
    is_thing = named & _THINGS and not named & _MEASURES
    is_mixed = len(numbers) < _NEARLY_ALL * len(sample)
    if not all(re.fullmatch(r"-?\d+", cell) for cell in whole):
        return "categorical" if is_thing and is_mixed else "numeric"
    padded = any(re.match(r"0\d", cell) for cell in whole)
    if is_thing or is_mixed or padded or len(whole) <= FEW_VALUES:
        return "categorical"
    if named & _MEASURES or _spread_like_amounts(counts()):
        return "numeric"
    raise ValueError(
        "holds whole numbers that could be amounts or codes. "
        f"Pass --numeric {name} or --categorical {name}"
    )


def _spread_like_amounts(counts: np.ndarray) -> bool:
    """Amounts seldom repeat, or are about as common as their neighbours along a curve."""
    if counts.sum() < _RARELY_REPEATED * len(counts):
        return True
    shape = np.log(counts) - np.log(counts).mean()
    return bool(shape[1:] @ shape[:-1] > _MIN_SMOOTHNESS * (shape @ shape) + 1e-9)


def _are_vectors(sample: list[str]) -> bool:
    """Lists of numbers with fractions, or of one length and written as floats."""
    sample = [cell for cell in sample[:_VECTOR_SAMPLE] if cell != "[]"]
    lists = [entries for cell in sample if (entries := _listed_numbers(cell))]
    if len(lists) <= len(sample) / 2:
        return False
    floats = [float(entry) for entries in lists for entry in entries if re.search("[.eE]", entry)]
    one_length = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    return any(number % 1 for number in floats) or (one_length and bool(floats))


def kind_of_floats(lists: pa.Array) -> Kind:
    """Whole numbers in lists of several lengths are tags that have passed through floats."""
    is_ragged = len(pc.list_value_length(lists).drop_null().unique()) > 1
    return "multi" if is_ragged and not (np.asarray(lists.flatten()) % 1).any() else "vector"


def _listed_numbers(cell: str) -> list[str]:
    bracketed = cell[0] + cell[-1] in ("[]", "()", "{}")
    entries = [entry for entry in cells.vector_entries(cell) if entry != "..."]  # refused later
    # Two bare numbers are more often a place or a range.
    is_list = bracketed or "|" in cell or (len(entries) > 2 and not cells.readings(cell))
    return entries if is_list and all(re.fullmatch(_FLOAT, entry) for entry in entries) else []


def is_free_text(name: str, kind: Kind, column: pa.Array) -> bool:
    """Whether nearly every row has a value of its own, from which nothing can be learned."""
    filled = len(column) - column.null_count
    suspect = words(name) & _PROSE or (kind == "categorical" and filled >= _MIN_FREE_TEXT_ROWS)
    if not suspect or kind in ("numeric", "vector") or name == "category":
        return False
    return pc.count_distinct(column).as_py() >= _NEARLY_ALL * filled


def decimal_mark(sample: Iterable[str]) -> DecimalMark | None:
    """The mark shown by cells that are numbers in only one way, if they agree."""
    marks = {next(iter(found)) for cell in sample if len(found := cells.readings(cell)) == 1}
    return "comma" if marks == {"comma"} else "point" if marks == {"point"} else None


def typed(column: pa.Array, kind: Kind, decimal: DecimalMark | None, where: str) -> pa.Array:
    """A column of text, or of lists of floats, as its kind."""
    if pa.types.is_list(column.type):
        if kind == "vector" and _are_whole_vectors(column):
            return column
        column = as_text(column)
    if kind == "numeric" and (numbers := plain_numbers(column, decimal)) is not None:
        return numbers
    read = partial(cells.number, decimal=decimal) if kind == "numeric" else cells.READERS[kind]
    try:
        return map_cells(column, read, cells.ARROW_TYPES[kind])  # type: ignore[arg-type]
    except BadCellError as error:
        raise InputError(f"{where}: {error}.") from None


def plain_numbers(texts: pa.Array, decimal: DecimalMark | None) -> pa.Array | None:
    """The quick way, or None if the cells must be read one by one."""
    if decimal != "comma":
        with suppress(pa.ArrowInvalid):
            if not pc.is_finite(numbers := texts.cast(pa.float64())).false_count:
                return numbers
    return None


def _are_whole_vectors(column: pa.Array) -> bool:
    entries, sizes = column.flatten(), pc.list_value_length(column).drop_null().to_numpy()
    is_finite = not (entries.null_count or pc.is_finite(entries).false_count)
    return is_finite and bool(((sizes > 0) & (sizes <= MAX_VECTOR_SIZE)).all())


def vector_size(column: pa.Array, known: int | None, where: str) -> int | None:
    """The one length of a column's vectors, which must be `known` if that is given."""
    sizes = {*pc.list_value_length(column).drop_null().unique().to_pylist(), *filter(None, [known])}
    if len(sizes) > 1:
        raise InputError(
            f"{where} has vectors of unequal length, such as {min(sizes)} and {max(sizes)}. Make "
            "them all with one encoder. If they are tags, train with --multi for this column."
        )
    return next(iter(sizes), None)


def _is_list(cell: str, named_as_list: bool) -> bool:
    if cell[0] + cell[-1] == "[]" or "|" in cell:
        return True
    if named_as_list:
        return bool(re.search("[,;]", cell))
    return bool(re.fullmatch(r"\d+([,;]\d+)+", cell)) and not cells.readings(cell)
