"""The embedding rows of each user or item, as of any time."""

import copy

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.features.counter import NEVER
from deeptimestream.features.ids import UNKNOWN, Ids
from deeptimestream.features.vocabulary import Bags, Vocabulary
from deeptimestream.log.attributes import Versions
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, Growing, frozen, offsets_of
from deeptimestream.storage.arrow import plain

# A change is a node in a list that goes back in time. Each node also points further back, as in
# Myers' random-access stack, so that adding one takes constant time, and a search logarithmic.
_SINCE, _SLOT, _PREVIOUS, _JUMP, _DEPTH = range(_WIDTH := 5)
_NO_CHANGE = 0  # the node at which every list ends


class Attributes:
    """A slot holds one set of values, and slot 0 none. One thread may write while others read.

    A `tick` is a time as in `log.attributes`. With None, a read gives the latest values.
    """

    def __init__(self, vocabulary: Vocabulary, table: pa.Table, grouping: str | None = None):
        """`table` has the undated values of each code. `grouping` names the category."""
        self.vocabulary, self.grouping = vocabulary, grouping
        names = categories_in(table, grouping).drop_null().unique() if grouping else []
        self.categories = Ids(pa.array(names, pa.string()))
        self._offsets, self._rows, self._weights = map(
            Growing, vocabulary.encode(vocabulary.missing(1))
        )
        self._category = Growing(np.full(1, UNKNOWN, dtype=np.int32))  # by slot
        self._undated = Growing(np.append(np.int32(0), self._store(table)))  # by code + 1
        self._newest = Growing(np.zeros(len(table) + 1, dtype=np.int32))  # nodes, likewise
        self._nodes = Growing(np.array([-NEVER, *[0] * (_WIDTH - 1)]))

    def __deepcopy__(self, memo: object) -> "Attributes":
        twin = copy.copy(self)
        for name, part in vars(self).items():
            if isinstance(part, Growing | Ids):
                setattr(twin, name, copy.deepcopy(part))
        return twin

    @property
    def is_dated(self) -> bool:
        """Whether any value depends on the time."""
        return len(self._nodes.values) > _WIDTH

    def add_unknown(self, size: int) -> None:
        for column in self._undated, self._newest:
            column.extend(np.zeros(size, dtype=np.int32))

    def put(self, codes: Array, table: pa.Table) -> None:
        """Set the undated values."""
        self._undated.put(codes + 1, self._store(table))

    def change(self, codes: Array, since: Array, versions: Versions | None) -> None:
        """Replace the changes of the distinct `codes` from the ticks `since` on. Both ascend."""
        nodes = self._nodes.values.reshape(-1, _WIDTH)
        newest = _find(nodes, self._newest.values[codes + 1], frozen(since - 1, np.int64))
        if versions is not None:
            first, added = len(nodes), np.zeros((len(versions.code), _WIDTH), dtype=np.int64)
            added[:, _SINCE], added[:, _SLOT] = versions.since, self._store(versions.values)
            self._nodes.extend(added.ravel())
            owner = np.searchsorted(codes, versions.code)
            _link(self._nodes.values.reshape(-1, _WIDTH), first, owner, newest)
        self._newest.put(codes + 1, newest)  # last, so that a reader finds whole lists

    def slots(self, codes: Array, tick: Array | None = None) -> Array:
        undated = self._undated.values[codes + 1]
        if not self.is_dated:
            return undated
        node = self._newest.values[codes + 1]
        nodes = self._nodes.values.reshape(-1, _WIDTH)
        node = node if tick is None else _find(nodes, node, frozen(tick, np.int64))
        return np.where(node == _NO_CHANGE, undated, nodes[node, _SLOT])

    def take(self, codes: Array, tick: Array | None = None) -> Bags:
        slots = self.slots(codes, tick)
        return self._bags.take(slots)

    def category(self, codes: Array, tick: Array | None = None) -> Array:
        slots = self.slots(codes, tick)
        return self._category.values[slots]

    def as_columns(self) -> tuple[Bags, Array, Array, Array, Array, Array]:
        """Each slot's bag and category. By code + 1, the undated slot and the offsets of the
        changes. Then each change's tick and slot, oldest first."""
        nodes, newest = self._nodes.values.reshape(-1, _WIDTH), self._newest.values
        offsets = offsets_of(nodes[newest, _DEPTH])
        found, owner = np.empty(offsets[-1], dtype=np.int64), np.flatnonzero(newest)
        node = newest[owner]
        while len(node):
            found[offsets[owner] + nodes[node, _DEPTH] - 1] = node
            node = nodes[node, _PREVIOUS]
            owner, node = owner[node != _NO_CHANGE], node[node != _NO_CHANGE]
        changes = offsets, nodes[found, _SINCE], nodes[found, _SLOT].astype(np.int32)
        return self._bags, self._category.values, self._undated.values, *changes

    def _store(self, table: pa.Table) -> Array:
        bags, first = self.vocabulary.encode(table), len(self._offsets.values) - 1
        self._offsets.extend(bags.offsets[1:] + len(self._rows.values))
        self._rows.extend(bags.rows)
        self._weights.extend(bags.weights)
        self._bags = Bags(self._offsets.values, self._rows.values, self._weights.values)
        if self.grouping:
            names = categories_in(table, self.grouping)
            self.categories.add(names.drop_null().unique())
            self._category.extend(self.categories.find(names))
        return np.arange(first, first + len(table), dtype=np.int32)


def categories_in(table: pa.Table, grouping: str) -> pa.Array:
    column = plain(table[grouping])
    if pa.types.is_list(column.type):  # of several, the first
        return pc.list_element(pc.list_slice(column, 0, 1, return_fixed_size_list=True), 0)
    return column


@kernel
def _find(nodes: Array, newest: Array, tick: Array) -> Array:
    """In each list, the last change that is known at its tick."""
    found = np.empty_like(newest)
    for row, node in enumerate(newest):
        while node != _NO_CHANGE and nodes[node, _SINCE] > tick[row]:
            far = nodes[node, _JUMP]
            node = far if nodes[far, _SINCE] > tick[row] else nodes[node, _PREVIOUS]
        found[row] = node
    return found


@kernel
def _link(nodes: Array, first: int, owner: Array, newest: Array) -> None:
    for node in range(first, len(nodes)):
        previous = newest[owner[node - first]]
        far = nodes[previous, _JUMP]
        further, depth = nodes[far, _JUMP], nodes[:, _DEPTH]
        is_even = depth[previous] - depth[far] == depth[far] - depth[further]
        nodes[node, _PREVIOUS], nodes[node, _JUMP] = previous, further if is_even else previous
        depth[node], newest[owner[node - first]] = depth[previous] + 1, node
