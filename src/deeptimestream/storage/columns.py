"""The interface for building long columns, and its form that keeps them in memory."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from deeptimestream.storage.arrays import Array, stable_order


class ColumnStore:
    """Builds columns with a row for each event, in memory. `DiskStore` builds them on disk."""

    def blocks(self, size: int) -> list[slice]:
        """Slices that cover `size` rows: at least one, so that an empty column gets its type."""
        return [slice(0, size)]

    def blocks_of_groups(self, key: Array) -> list[slice]:
        """`blocks` of a sorted column, moved so that equal keys stay together."""
        starts = [block.start for block in self.blocks(len(key))[1:]]
        cuts = sorted({0, *np.searchsorted(key, key[starts]).tolist()})
        return [slice(*ends) for ends in pairwise([*cuts, len(key)])]

    def join(self, blocks: Iterable[Sequence[Array]]) -> list[Array]:
        """Whole columns, from a piece of each in every block."""
        return [p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*blocks, strict=True)]

    def table(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
        return pa.Table.from_batches(batches, schema)

    def order(self, *keys: Array) -> Array:
        return stable_order(*keys)

    def zeros(self, rows: int, dtype: DTypeLike, *width: int) -> Array:
        """A column to be written in any order."""
        sizes = (block.stop - block.start for block in self.blocks(rows))
        return self.join([np.zeros((size, *width), dtype)] for size in sizes)[0]

    def indexed(self, name: str, build: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        """`build()`, unless the log's `Index` has these columns already."""
        return build()

    def under(self, name: str) -> "ColumnStore":
        """This store, with `name` put before the names that `indexed` is given."""
        return self

    def map(self, function: Callable[..., Array], *columns: Array) -> Array:
        """`function(*columns)`, for a function that treats each row on its own."""
        blocks = self.blocks(len(columns[0]))
        return self.join([function(*(column[b] for column in columns))] for b in blocks)[0]

    def copy(self, column: Array) -> Array:
        return self.map(np.copy, column)

    def take(self, column: Array, index: Array) -> Array:
        return self.map(column.__getitem__, index)

    def where(self, test: Callable[..., Array], *columns: Array) -> Array:
        """The positions of the rows for which `test(*columns)` holds."""
        return self.join(
            [block.start + np.flatnonzero(test(*(column[block] for column in columns)))]
            for block in self.blocks(len(columns[0]))
        )[0]


in_memory = ColumnStore()
