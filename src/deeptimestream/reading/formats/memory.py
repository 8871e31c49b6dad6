"""Tables in memory: pandas, Polars, Arrow, dicts of columns and lists of dicts."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.reading.formats.sheet import BATCH_ROWS, Sheet
from deeptimestream.reading.parsing import cells


def memory_sheet(source: Any, name: str) -> Sheet:
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        headers = dict.fromkeys(header for row in source for header in row)
        source = {header: [row.get(header) for row in source] for header in headers}
    try:
        if hasattr(source, "reset_index"):  # pandas, which may be keyed by its index
            levels = [level for level in source.index.names if level and level not in source]
            source = source.reset_index(levels) if levels else source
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
    if not table.num_columns:
        raise InputError(f"There is nothing in {name}. It needs at least one row.")
    return Sheet(name, table.column_names, lambda _: iter(table.to_batches(BATCH_ROWS)))


def _array(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, str | bytes):
        raise TypeError(f"{column!r} is one value, not a column")
    # Arrow would take 1798761600 beside a datetime for microseconds, and a naive time for UTC.
    objects = column if getattr(column, "dtype", object) == np.dtype(object) else ()
    forms = {(type(v), getattr(v, "tzinfo", None) is None) for v in objects if v is not None}
    if len(forms) <= 1:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(column, from_pandas=True)
    return pa.array(map(cells.text, column), pa.string())
