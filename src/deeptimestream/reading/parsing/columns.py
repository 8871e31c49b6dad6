"""Whole Arrow columns: as text, as ids, and through a function of one cell."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.reading.limits import MAX_ID_LENGTH
from deeptimestream.reading.parsing import cells

# Printable ASCII that is neither a float nor a list, which `cells.identifier` leaves as it is.
_PLAIN_ID = r"^(?:[\w-]+|[\d-]*[!-*/:-DF-Z_a-df-z][!-~]*)$"
_EMPTY = "the cell is empty. Fill it in or remove the row"
_NO_IDS = pa.array(sorted(cells.NO_IDS))


class BadCellError(ValueError):
    """A cell that cannot be read. Whoever knows its file and column makes it an InputError."""

    def __init__(self, row: int, value: object, reason: object) -> None:
        super().__init__(f"{cells.quoted(value)} {reason}" if value is not None else str(reason))
        self.row, self.reason = row, reason


def as_text(column: pa.Array) -> pa.Array:
    """`cells.text` for a column of any type."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices)
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array(map(cells.text, column.to_pylist()), pa.string())
    if "binary" in str(column.type):
        return map_cells(column, cells.text, pa.string())
    if pa.types.is_decimal(column.type):
        return pc.replace_substring_regex(column.cast(pa.string()), cells.DECIMAL_PADDING, r"\1\2")
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        shortest = pc.if_else(pc.is_nan(column), None, column.cast(pa.string()))
        return pc.coalesce(_exact_digits(column), shortest)
    trimmed = pc.utf8_trim_whitespace(column.cast(pa.string()))
    empty = pc.equal(trimmed, "")
    return pc.if_else(empty, None, trimmed) if empty.true_count else trimmed


def as_number_text(column: pa.Array) -> pa.Array:
    """`cells.number_text` for a column of any type."""
    if not (pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)):
        return as_text(column)
    return pc.replace_substring_regex(as_text(column), cells.THREE_DECIMALS, r"\10")


def as_feature(column: pa.Array) -> pa.Array:
    """`as_text`, but lists of floats stay numbers: as text, vectors are slow and very large."""
    if pa.types.is_floating(getattr(column.type, "value_type", pa.null())) and not (
        pa.types.is_dictionary(column.type)
    ):
        return column.cast(pa.list_(pa.float32()))
    return as_text(column)


def as_ids(column: pa.Array) -> pa.Array:
    """`cells.identifier` for a column of any type. Plain ids never pass through Python."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    if column.null_count:
        refuse(column, column.is_null(), cells.NoIdError(_EMPTY))
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_nested(column.type):
        raise BadCellError(0, column[0].as_py(), "is not one id. Give each id a row of its own")
    if pa.types.is_floating(column.type):
        width = np.dtype(f"f{column.type.byte_width}").type
        column = column.cast(pa.float64())
        ids = _exact_digits(column, cells.exact_below(width))
        return fill_in(ids, column, lambda number: cells.identifier(width(number)))
    if pa.types.is_decimal(column.type):
        column = as_text(column)
    is_text = column.type in (pa.string(), pa.large_string())
    ids = _plain_ids(column) if is_text else pa.nulls(len(column), pa.string())
    return fill_in(ids, column, cells.identifier)


def as_optional_ids(column: pa.Array, missing: str | None) -> pa.Array:
    """`as_ids`, with `missing` for empty cells and placeholders."""
    if pa.types.is_integer(column.type):
        return column.cast(pa.string()).fill_null(pa.scalar(missing, pa.string()))
    texts = as_text(column)
    has_id = pc.and_not(texts.is_valid(), pc.is_in(texts, _NO_IDS))
    return where_given(column, has_id, as_ids).fill_null(pa.scalar(missing, pa.string()))


def where_given(
    column: pa.Array, is_given: pa.Array, read: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """`read` for the cells that the mask marks, and null for the others."""
    if not is_given.false_count:
        return read(column)
    try:
        given = read(column.filter(is_given))
    except BadCellError as error:
        error.row = int(np.flatnonzero(is_given)[error.row])
        raise
    return pc.replace_with_mask(pa.nulls(len(column), given.type), is_given, given)


def _plain_ids(texts: pa.Array) -> pa.Array:
    """The cells that are ids as they stand, and null for the others."""
    plain = pc.ascii_is_decimal(texts)
    if plain.false_count:
        plain = pc.and_not(pc.match_substring_regex(texts, _PLAIN_ID), pc.is_in(texts, _NO_IDS))
    plain = pc.and_(plain, pc.less_equal(pc.binary_length(texts), MAX_ID_LENGTH))
    return (pc.if_else(plain, texts, None) if plain.false_count else texts).cast(pa.string())


def _exact_digits(floats: pa.Array, below: int = 2**53) -> pa.Array:
    """The whole numbers as integers would be written, and null for the others."""
    floats = floats.cast(pa.float64())
    whole = pc.and_(pc.equal(pc.floor(floats), floats), pc.less(pc.abs(floats), float(below)))
    return pc.if_else(whole, floats, None).cast(pa.int64(), safe=False).cast(pa.string())


def as_labels(column: pa.Array) -> pa.Array:
    return map_cells(required(as_text(column)), cells.label, pa.int8())


def required(column: pa.Array) -> pa.Array:
    if column.null_count:
        refuse(column, column.is_null(), _EMPTY)
    return column


def refuse(column: pa.Array, bad: pa.Array, reason: object) -> None:
    if bad.true_count:
        row = pc.index(bad, True).as_py()
        raise BadCellError(row, column[row].as_py(), reason)


def fill_in(done: pa.Array, column: pa.Array, read: Callable[[Any], object]) -> pa.Array:
    """Where a vectorised reading of `column` left nulls in `done`, read its cells one by one."""
    if not done.null_count:
        return done
    return pc.coalesce(done, map_cells(pc.if_else(done.is_null(), column, None), read, done.type))


def map_cells(column: pa.Array, read: Callable[[Any], object], to: pa.DataType) -> pa.Array:
    """Read each distinct cell once. Nulls stay null."""
    encoded = column.dictionary_encode()
    results = []
    for code, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            results.append(read(cell))
        except ValueError as error:
            raise BadCellError(pc.index(encoded.indices, code).as_py(), cell, error) from None
    return pa.array(results, to).take(encoded.indices)
