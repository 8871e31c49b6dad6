"""Lookups in Arrow columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.storage.arrays import Array

_FEW = 4096  # known values


def positions_in(known: pa.Array, values: pa.Array) -> Array:
    """Where each value is among the distinct `known`, or -1."""
    if len(known) > _FEW + 4 * len(values):  # a pass over them is far cheaper than a hash table
        present = np.flatnonzero(pc.is_in(known, value_set=values))
        return np.append(present, -1).astype(np.int32)[positions_in(known.take(present), values)]
    return pc.index_in(values, value_set=known).fill_null(-1).to_numpy()


def plain(column: pa.ChunkedArray) -> pa.Array:
    """One chunk, with no dictionary encoding."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.combine_chunks()
