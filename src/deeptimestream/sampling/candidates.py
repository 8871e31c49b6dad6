"""Rows to score, and their labels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.attributes import BEFORE
from deeptimestream.storage.arrays import Array


class Candidates(NamedTuple):
    """Neighbours with the same user and time form one query, and share their work."""

    user: Array  # any negative code is an unknown user
    item: Array
    time: Array
    context: Bags | None = None
    as_of: Array | None = None  # see `Queries`
    tie: Array | None = None
    phase: int = BEFORE

    def take(self, index: Array) -> "Candidates":
        return Candidates(*_take(self, index))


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
