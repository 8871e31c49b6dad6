"""From feature values to embedding rows.

Every kind of value becomes a weighted bag of rows: one row for a category, several for a list, and
for a number the two quantiles around it. A vector has a row for each of its principal components,
weighted by its coordinate, which makes a linear projection.
The first row of each field stands for unknown or missing.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.attributes import ARROW_TYPES
from deeptimestream.log.schema import Kind
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, changes, frozen, offsets_of, ranges, stable_order
from deeptimestream.storage.arrow import plain, positions_in
from deeptimestream.storage.columns import ColumnStore

QUANTILES = 9
COMPONENTS = 32  # the most that a vector keeps
_FIT_VECTORS = 20_000
_FIT_ROWS = 1 << 22  # looked at together, and the most that quantiles are taken from


class Bags(NamedTuple):
    """Bag `i` holds the rows and weights from `offsets[i]` to `offsets[i + 1]`."""

    offsets: Array
    rows: Array
    weights: Array

    @classmethod
    def of_blocks(cls, blocks: Iterable["Bags"], store: ColumnStore) -> "Bags":
        def end_to_end() -> Iterator[Bags]:
            tokens = 0
            for number, (offsets, rows, weights) in enumerate(blocks):
                yield cls(offsets[min(number, 1) :] + tokens, rows, weights)
                tokens += len(rows)

        return cls(*store.join(end_to_end()))

    def take(self, index: Array) -> "Bags":
        offsets, rows, weights = self
        columns = frozen(offsets, np.int64), frozen(rows, np.int32), frozen(weights, np.float32)
        return Bags(*_take(*columns, frozen(index, np.int64)))


@kernel
def _take(offsets: Array, rows: Array, weights: Array, index: Array) -> tuple[Array, Array, Array]:
    ends = np.zeros(len(index) + 1, dtype=np.int64)
    for place, bag in enumerate(index):
        if not 0 <= bag < len(offsets) - 1:
            raise IndexError("There is no such bag.")
        ends[place + 1] = ends[place] + offsets[bag + 1] - offsets[bag]
    own_rows, own_weights = np.empty(ends[-1], np.int32), np.empty(ends[-1], np.float32)
    for place, bag in enumerate(index):
        for token in range(ends[place], ends[place + 1]):
            source = np.uint64(token - ends[place] + offsets[bag])
            own_rows[token], own_weights[token] = rows[source], weights[source]
    return ends, own_rows, own_weights


@dataclass(frozen=True)
class FieldVocabulary:
    name: str
    kind: Kind
    values: pa.Array  # the known values, the quantiles of a number, or `_components`

    @classmethod
    def fit(cls, name: str, kind: Kind, column: pa.ChunkedArray, rows: Array) -> "FieldVocabulary":
        if kind == "vector":
            return cls(name, kind, _components(plain(column), rows))
        starts, found = range(0, max(len(rows), 1), _FIT_ROWS), []
        for block in (slice(start, start + _FIT_ROWS) for start in starts):
            cells = plain(column[block].filter(rows[block]))
            cells = (cells.flatten() if kind == "multi" else cells).drop_null()
            found.append(cells[:: len(starts)] if kind == "numeric" else cells.unique())
        values = pa.chunked_array(found)
        if kind != "numeric":
            return cls(name, kind, values.unique().sort().cast(pa.string()))
        levels = np.linspace(0, 1, QUANTILES)
        knots = np.quantile(values, levels, method="nearest") if len(values) else np.zeros(1)
        return cls(name, kind, pa.array(np.unique(knots)))

    def joined(self, other: "FieldVocabulary") -> "FieldVocabulary":
        """Known values keep their places, new ones follow, and numbers keep their scale."""
        if self.kind in ("numeric", "vector"):
            return self
        return FieldVocabulary(
            self.name, self.kind, pa.concat_arrays([self.values, other.values]).unique()
        )

    def encode(self, column: pa.Array) -> tuple[Array, Array, Array]:
        """For each token: the cell that it belongs to, its row within this field, its weight."""
        cells = np.arange(len(column))
        if self.kind == "categorical":
            return cells, positions_in(self.values, column) + 1, np.ones(len(cells))
        if self.kind == "multi":
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            owners, empty = np.repeat(cells, lengths), cells[lengths == 0]
            rows = np.append(positions_in(self.values, column.flatten()) + 1, np.zeros_like(empty))
            owners = np.append(owners, empty)
            return owners, rows, 1 / np.maximum(lengths, 1)[owners]
        if self.kind == "vector":
            return self._encode_vectors(column)
        numbers = column.to_numpy(zero_copy_only=False)
        place = np.interp(numbers, self.values, np.arange(1, len(self.values) + 1))
        place[np.isnan(numbers)] = 0
        rows, above = np.append(np.floor(place), np.ceil(place)), place % 1
        return np.tile(cells, 2), rows.astype(np.int64), np.append(1 - above, above)

    def _encode_vectors(self, column: pa.Array) -> tuple[Array, Array, Array]:
        size, given = len(self.values), np.array(column.is_valid())
        projection = self.values.flatten().to_numpy().reshape(size, -1).astype(np.float32)
        vectors = column.flatten().to_numpy().reshape(-1, projection.shape[1] - 1)
        weights = vectors @ projection[:, :-1].T + projection[:, -1]
        missing = np.flatnonzero(~given)
        return (
            np.append(np.flatnonzero(given).repeat(size), missing),
            np.append(np.tile(np.arange(1, size + 1), len(vectors)), np.zeros_like(missing)),
            np.append(weights, np.ones(len(missing))),
        )


def _components(column: pa.Array, rows: Array) -> pa.Array:
    """For each principal component, its weights and then its bias. Results are about 1 long."""
    known = np.flatnonzero(rows & np.array(column.is_valid()))
    known = known if len(known) > 1 else np.flatnonzero(column.is_valid())
    some = column.take(known[:: max(len(known) // _FIT_VECTORS, 1)])
    if not len(some):
        raise InputError("A column of vectors has no vector. Fill it in, or leave it out.")
    vectors = some.flatten().to_numpy().reshape(len(some), -1).astype(np.float64)
    centred = vectors - (mean := vectors.mean(axis=0))
    axes = np.linalg.eigh(centred.T @ centred)[1].T[::-1][:COMPONENTS]
    axes = axes / (np.sqrt(np.square(centred @ axes.T).sum(axis=1).mean()) or 1)
    return pa.array(np.column_stack([axes, -axes @ mean]).tolist(), pa.list_(pa.float64()))


class Vocabulary:
    """The fields that share one embedding table."""

    def __init__(self, fields: list[FieldVocabulary]) -> None:
        self.fields = fields
        self.starts = offsets_of(np.array([len(field.values) + 1 for field in fields], dtype=int))

    @classmethod
    def fit(cls, table: pa.Table, kinds: Mapping[str, Kind], rows: Array) -> "Vocabulary":
        """Learn from the rows that the mask `rows` marks."""
        return cls(
            [FieldVocabulary.fit(name, kind, table[name], rows) for name, kind in kinds.items()]
        )

    def __deepcopy__(self, memo: object) -> "Vocabulary":
        return self  # it never changes

    def __len__(self) -> int:
        return int(self.starts[-1])

    def joined(self, other: "Vocabulary") -> "Vocabulary":
        theirs = {field.name: field for field in other.fields}
        return Vocabulary([field.joined(theirs[field.name]) for field in self.fields])

    def rows_in(self, smaller: "Vocabulary") -> Array:
        """For each row, the row that stood for its value before `smaller` was joined to more."""
        field = np.repeat(np.arange(len(self.fields)), np.diff(self.starts))
        place = np.arange(len(self)) - self.starts[field]
        return smaller.starts[field] + np.where(place < np.diff(smaller.starts)[field], place, 0)

    def missing(self, size: int) -> pa.Table:
        """A table in which nothing is known."""
        return pa.table({f.name: pa.nulls(size, ARROW_TYPES[f.kind]) for f in self.fields})

    def encode(self, table: pa.Table) -> Bags:
        tokens = []
        for field, start in zip(self.fields, self.starts, strict=False):
            cells, rows, weights = field.encode(plain(table[field.name]))
            tokens.append((cells, (rows + start).astype(np.int32), weights.astype(np.float32)))
        cells, rows, weights = map(np.concatenate, zip(*tokens, strict=True))
        order = stable_order(cells)
        offsets = offsets_of(np.bincount(cells, minlength=len(table)))
        return Bags(offsets, rows[order], weights[order] / np.float32(len(self.fields) ** 0.5))

    def encode_all(self, table: pa.Table, store: ColumnStore) -> Bags:
        """`encode` for a table as long as a log."""
        return Bags.of_blocks((self.encode(table[b]) for b in store.blocks(len(table))), store)

    def overlaid(self, bags: Bags, others: Bags, replaced: Array) -> Bags:
        """`bags`, with the fields that `replaced` [bags, fields] marks taken from `others`."""
        ours, theirs = self.by_field(bags).offsets, self.by_field(others).offsets + len(bags.rows)
        starts = np.where(replaced.ravel(), theirs[:-1], ours[:-1])
        lengths = np.where(replaced.ravel(), np.diff(theirs), np.diff(ours))
        tokens, offsets = ranges(starts, lengths), offsets_of(lengths)[:: len(self.fields)]
        rows, weights = (
            np.append(*pair)[tokens] for pair in zip(bags[1:], others[1:], strict=True)
        )
        return Bags(offsets.copy(), rows, weights)

    def by_field(self, bags: Bags) -> Bags:
        """A bag for each field of each bag, weighted as if that field were the only one."""
        if len(self.fields) == 1:
            return bags
        firsts = np.flatnonzero(changes(self.field_of(bags.rows)))  # every field has a token
        weights = bags.weights * np.float32(len(self.fields) ** 0.5)
        return Bags(np.append(firsts, len(bags.rows)), bags.rows, weights)

    def codes(self, bags: Bags) -> Array:
        """[bags, fields]: the place of each field's first value among its own, or -1."""
        rows = bags.rows[self.by_field(bags).offsets[:-1]].reshape(-1, len(self.fields))
        return (rows - self.starts[:-1] - 1).astype(np.int32)

    def field_of(self, rows: Array) -> Array:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def place_of(self, name: str) -> int:
        return [field.name for field in self.fields].index(name)

    def quantiles(self) -> Array:
        """[rows, 1]: from -1 to 1 along the rows of each numeric field, and otherwise 0."""
        levels = np.zeros((len(self), 1), dtype=np.float32)
        for field, start in zip(self.fields, self.starts, strict=False):
            if field.kind == "numeric":
                levels[start + 1 :, 0][: len(field.values)] = np.linspace(-1, 1, len(field.values))
        return levels

    def vector_rows(self) -> list[slice]:
        """The rows of each vector field's components."""
        ends = zip(self.fields, self.starts[:-1] + 1, self.starts[1:], strict=True)
        return [slice(low, high) for field, low, high in ends if field.kind == "vector"]

    def drop_ids(self, bags: Bags, share: float, random: np.random.Generator) -> None:
        """Make some tokens unknown, in place. That is how the unknown rows get trained."""
        chosen = np.flatnonzero(random.random(len(bags.rows), dtype=np.float32) < share)
        for vector in self.vector_rows():  # a component is no id
            chosen = chosen[(bags.rows[chosen] < vector.start) | (bags.rows[chosen] >= vector.stop)]
        bags.rows[chosen] = self.starts[self.field_of(bags.rows[chosen])]
