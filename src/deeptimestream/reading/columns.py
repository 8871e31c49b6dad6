"""Whole Arrow columns: as text, as ids, and through a function of one cell."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.reading import cells


class BadCellError(ValueError):
    """A cell that cannot be read. Whoever knows its file and column makes it an InputError."""

    def __init__(self, row: int, value: object, reason: object) -> None:
        super().__init__(f"{cells.quoted(value)} {reason}" if value is not None else str(reason))
        self.row = row


def as_text(column: pa.Array) -> pa.Array:
    """`cells.text` for a column of any type."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary).take(column.indices)
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array(map(cells.text, column.to_pylist()), pa.string())
    if pa.types.is_floating(column.type):
        exact = 2**53 if column.type == pa.float64() else 2**24
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less_equal(pc.abs(column), exact))
        digits = pc.if_else(whole, column, None).cast(pa.int64(), safe=False).cast(pa.string())
        return pc.coalesce(digits, pc.if_else(pc.is_nan(column), None, column.cast(pa.string())))
    trimmed = pc.utf8_trim_whitespace(column.cast(pa.string()))
    empty = pc.equal(trimmed, "")
    return pc.if_else(empty, None, trimmed) if empty.true_count else trimmed


def as_ids(column: pa.Array) -> pa.Array:
    ids = required(as_text(column))
    if ids[0].as_py().endswith(".0") and not pc.match_substring_regex(ids, r"^\d+\.0$").false_count:
        return pc.utf8_slice_codeunits(ids, 0, -2)  # integers, saved by way of floats
    # 1.23457E+15 is what a spreadsheet or a float makes of many different ids.
    if pc.match_substring(ids, "+").true_count:
        rounded = pc.match_substring_regex(ids, r"^\d([.,]\d+)?[eE]\+\d+$")
        refuse(ids, rounded, "is an id that has lost digits. Export the ids again, as text")
    return ids


def as_labels(column: pa.Array) -> pa.Array:
    return map_cells(required(as_text(column)), cells.label, pa.int8())


def required(column: pa.Array) -> pa.Array:
    if column.null_count:
        refuse(column, column.is_null(), "the cell is empty. Fill it in or remove the row")
    return column


def refuse(column: pa.Array, bad: pa.Array, reason: str) -> None:
    if bad.true_count:
        row = pc.index(bad, True).as_py()
        raise BadCellError(row, column[row].as_py(), reason)


def map_cells(column: pa.Array, read: Callable[[str], object], to: pa.DataType) -> pa.Array:
    """Read each distinct cell of a text column once. Nulls stay null."""
    encoded = column.dictionary_encode()
    results = []
    for cell in encoded.dictionary.to_pylist():
        try:
            results.append(read(cell))
        except ValueError as error:
            raise BadCellError(pc.index(column, cell).as_py(), cell, error) from None
    return pa.array(results, to).take(encoded.indices)
