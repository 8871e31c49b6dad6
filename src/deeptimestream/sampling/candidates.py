"""Rows to score, and their labels."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.store import Queries
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.attributes import BEFORE
from deeptimestream.log.event_keys import NO_KEY
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, changes, frozen, stable_order


class Candidates(NamedTuple):
    """Neighbours with the same user and time form one query, and share their work."""

    user: Array  # any negative code is an unknown user
    item: Array
    time: Array
    context: Bags | None = None
    as_of: Array | None = None  # see `Queries`
    tie: Array | None = None
    phase: int = BEFORE
    request: Array | None = None  # keys; a row with none is in the request of its user and time

    def take(self, index: Array) -> "Candidates":
        return Candidates(*_take(self, index))

    def queries(self) -> tuple[Queries, Array]:
        """The queries, and the number of each row's."""
        as_of = self.time if self.as_of is None else self.as_of
        columns = self.user, self.time, as_of, self.time if self.tie is None else self.tie
        first, query = _stretches(*(frozen(column, np.int64) for column in columns))
        user = np.maximum(self.user[first], UNKNOWN)
        tie = 0 if self.tie is None else self.tie[first]
        return Queries(user, self.time[first], as_of[first], tie, self.phase), query

    def requests(self) -> Array:
        """For each row, the first row of its request. Rows are in order of user and time."""
        first = np.maximum.accumulate(np.arange(len(self.user)) * changes(self.user, self.time))
        if self.request is None:
            return first
        has_key = self.request != NO_KEY
        key = np.where(has_key, self.request, first)
        order = stable_order(has_key.view(np.int8), key)
        is_first = changes(has_key[order], key[order])
        first[order] = order[is_first][np.cumsum(is_first) - 1]
        return first

    def with_request_keys(self) -> "Candidates":
        """The same requests, which now stay as they are whatever becomes of the users' codes."""
        return self._replace(request=1 + self.requests())

    def blocks(self, starts: Sequence[int], whole_requests: bool) -> list[slice]:
        """Slices from these rows on, or from a little before them to keep requests whole."""
        if whole_requests and len(self.user):
            reaches_back_to = np.minimum.accumulate(self.requests()[::-1])[::-1]
            cuts = np.flatnonzero(reaches_back_to == np.arange(len(self.user)))
            starts = np.unique(cuts[np.searchsorted(cuts, starts, side="right") - 1]).tolist()
        return [slice(*ends) for ends in pairwise([*starts, len(self.user)])]


@kernel
def _stretches(user: Array, time: Array, as_of: Array, tie: Array) -> tuple[Array, Array]:
    """The first row of each stretch of equal rows, and the stretch of each row."""
    first, stretch, count = np.empty_like(user), np.empty_like(user), 0
    for row in range(len(user)):
        first[count], last = row, max(row - 1, 0)
        is_new = (row == 0) | (user[row] != user[last]) | (time[row] != time[last])
        count += is_new | (as_of[row] != as_of[last]) | (tie[row] != tie[last])
        stretch[row] = count - 1
    return first[:count], stretch


class Samples(NamedTuple):
    rows: Candidates
    label: Array  # of the main objective, or whether a row is the one that others were drawn for
    weight: Array | None = None
    position: Array | None = None  # -1 if it is unknown
    bits: Array | None = None  # the event's `Labels.bits`, if there are several objectives

    def take(self, index: Array) -> "Samples":
        return Samples(*_take(self, index))


def _take(columns: tuple[Any, ...], index: Array) -> Iterator[Any]:
    return (c if c is None or isinstance(c, int) else c.take(index) for c in columns)
