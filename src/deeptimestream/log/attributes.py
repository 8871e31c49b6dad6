"""Attributes that change: each value that a row stated, and from when it is known.

Times here are ticks, which order what happens within one microsecond. So an impression can see the
price on its own row, while no other row of that moment does.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.storage.arrays import Array, changes, stable_order
from deeptimestream.storage.arrow import plain, positions_in

# What a query at a time sees, what an impression at that time sees, and all that its rows state.
BEFORE, SHOWN, AFTER = range(3)
ARROW_TYPES = {
    "categorical": pa.string(),
    "numeric": pa.float64(),
    "multi": pa.list_(pa.string()),
    "vector": pa.list_(pa.float32()),
}
_TOLERANCE = 1e-6  # relative: a number may have passed through float32


def ticks(time: Array, phase: Array | int) -> Array:
    return AFTER * time + phase


class Statements(NamedTuple):
    """Values of one attribute, each of one user or item."""

    code: Array
    since: Array  # ticks
    value: pa.Array  # never null

    def take(self, index: Array) -> "Statements":
        return Statements(self.code[index], self.since[index], self.value.take(index))

    @classmethod
    def of(cls, parts: Sequence["Statements"]) -> "Statements":
        """Sorted by code and time. Of a run of equal values, only the first and the last stay."""
        codes, since, values = zip(*parts, strict=True)
        all_ = cls(np.concatenate(codes), np.concatenate(since), pa.concat_arrays(values))
        all_ = all_.take(stable_order(all_.code, all_.since))
        if not changes(all_.code, all_.since).all():  # by value, so that no order of rows matters
            rank = pc.rank(_sortable(all_.value), tiebreaker="dense").to_numpy().astype(np.int64)
            all_ = all_.take(stable_order(all_.code, all_.since, rank))
            all_ = all_.take(np.flatnonzero(np.roll(changes(all_.code, all_.since), -1)))
        starts = all_.starts_of_runs()
        return all_.take(np.flatnonzero(starts | np.roll(starts, -1)))

    def without(self, others: "Statements") -> "Statements":
        """Without those that tie with `others`, which have one for each code, in order."""
        place = np.minimum(np.searchsorted(others.code, self.code), len(others.code) - 1)
        is_tied = (others.code[place] == self.code) & (others.since[place] == self.since)
        return self.take(np.flatnonzero(~is_tied))

    def starts_of_runs(self) -> Array:
        return changes(self.code) | changed_values(self.value)

    def effective(self, undated: pa.Array) -> "Statements":
        """Those that change a value. `undated` has a row for each code."""
        is_first, matters = changes(self.code), self.starts_of_runs()
        first = self.take(np.flatnonzero(is_first))
        matters[is_first] = differ(first.value, undated.take(first.code))
        return self.take(np.flatnonzero(matters))

    def latest(self, undated: pa.Array) -> pa.Array:
        """The last value of each code, or else its row of `undated`."""
        last = np.full(len(undated), -1)
        np.maximum.at(last, self.code, np.arange(len(self.code)))
        return pc.coalesce(self.value.take(pa.array(last, mask=last < 0)), undated)


Changes = Mapping[str, Statements]  # by feature, as in "item:price"


class Versions(NamedTuple):
    """All the attributes of a user or item after each change, by code and time."""

    code: Array
    since: Array
    values: pa.Table


def versions_of(owner: str, undated: pa.Table, stated: Changes) -> Versions | None:
    """None if no value ever changes. `undated` has a row for each code."""
    names = [name for name in undated.column_names if f"{owner}:{name}" in stated]
    parts = {name: stated[f"{owner}:{name}"].effective(plain(undated[name])) for name in names}
    if not any(len(part.code) for part in parts.values()):
        return None
    code, since = (np.concatenate(each) for each in list(zip(*parts.values(), strict=True))[:2])
    order = stable_order(code, since)
    code, since, start = code[order], since[order], 0
    last = np.flatnonzero(np.roll(changes(code, since), -1))
    values = {name: plain(undated[name]).take(code[last]) for name in undated.column_names}
    for name, part in parts.items():
        is_its = (start <= order) & (order < start + len(part.code))
        row = np.maximum.accumulate(np.where(is_its, order - start, -1))[last]
        is_stated = np.append(part.code, -1)[row] == code[last]
        values[name] = pc.coalesce(part.value.take(pa.array(row, mask=~is_stated)), values[name])
        start += len(part.code)
    return Versions(code[last], since[last], pa.table(values))


def differ(one: pa.Array, other: pa.Array) -> Array:
    """For each row, whether two typed values differ. Null equals only null."""
    found = np.asarray(one.is_valid()) != np.asarray(other.is_valid())
    if is_vector := _is_vector(one):  # they may not have been checked yet
        found |= differ(one.value_lengths(), other.value_lengths())
    both = np.flatnonzero(~found & np.asarray(one.is_valid()))
    one, other = one.take(both), other.take(both)
    if is_vector:
        unlike = one.value_parent_indices().filter(differ(one.flatten(), other.flatten()))
        found[both[unlike]] = True
    elif pa.types.is_floating(one.type):
        found[both] = ~np.isclose(one, other, _TOLERANCE, 0)
    elif len(both):
        found[both] = pc.not_equal(_sortable(one), _sortable(other))
    return found


def changed_values(column: pa.Array) -> Array:
    """True at each row that differs from the row before it, and at the first."""
    return np.append(True, differ(column[1:], column[:-1]))[: len(column)]


def _is_vector(column: pa.Array) -> bool:
    return pa.types.is_list(column.type) and pa.types.is_floating(column.type.value_type)


def _sortable(column: pa.Array) -> pa.Array:
    if not pa.types.is_list(column.type):
        return column
    return pc.binary_join(column.cast(pa.list_(pa.string())), "\0")


def looked_up(ids: pa.Array, known_ids: pa.Array, column: pa.ChunkedArray) -> pa.Array:
    """The cell of `column`, which has a row for each of `known_ids`, for each of `ids`."""
    rows = positions_in(known_ids, ids)
    return plain(column).take(pa.array(rows, mask=rows < 0))
