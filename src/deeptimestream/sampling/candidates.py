"""Rows to score, and their labels."""

from typing import NamedTuple

from deeptimestream.features.vocabulary import Bags
from deeptimestream.storage.arrays import Array


class Candidates(NamedTuple):
    """Neighbours with the same user and time form one query, and share their work."""

    user: Array
    item: Array
    time: Array
    context: Bags | None = None
    as_of: Array | None = None  # see `Queries`
    tie: Array | None = None

    def take(self, index: Array) -> "Candidates":
        return Candidates(*(None if c is None else c.take(index) for c in self))  # type: ignore[arg-type]


class Samples(NamedTuple):
    rows: Candidates
    label: Array
