"""Histories without padding: windows on one table of events."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


class _cached(Generic[Value]):
    """`functools.cached_property` without the lock of Python 3.11, which a fork can leave held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.compute.__name__] = self.compute(instance)
        return value


@dataclass(frozen=True)
class Windows:
    """Moment `m` sees `length[m]` events from `start[m]`. Candidate `c` belongs to `moment[c]`.

    A pair is one event of one window. The plain sizes spare a GPU from reporting them to the host.
    """

    start: Tensor  # [moments]
    length: Tensor  # [moments]
    moment: Tensor  # [candidates], ascending
    longest: int
    moment_pairs: int
    candidate_pairs: int

    @classmethod
    def of(cls, start: Tensor, length: Tensor, moment: Tensor) -> "Windows":
        longest = int(length.max()) if len(length) else 0
        return cls(start, length, moment, longest, int(length.sum()), int(length[moment].sum()))

    @_cached
    def offset(self) -> Tensor:
        """Where each window's pairs begin."""
        return self.length.cumsum(0) - self.length

    @_cached
    def pairs(self) -> tuple[Tensor, Tensor]:
        """The window and the event of each pair, window by window and oldest first."""
        window = torch.repeat_interleave(self.length, output_size=self.moment_pairs)
        place = torch.arange(self.moment_pairs, device=window.device)
        return window, place + (self.start - self.offset)[window]

    @_cached
    def by_candidate(self) -> "Windows":
        """The same windows, repeated so that each candidate has its own."""
        own = torch.arange(self.moment.shape[0], device=self.moment.device)
        start, length, pairs = (
            self.start.index_select(0, self.moment),
            self.length.index_select(0, self.moment),
            self.candidate_pairs,
        )
        return type(self)(start, length, own, self.longest, pairs, pairs)

    @_cached
    def packed(self) -> "Windows":
        """The same windows, on a table that has a row for each pair."""
        return replace(self, start=self.offset)

    @property
    def layout(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.start, self.length, self.offset

    def sum(self, values: Tensor) -> Tensor:
        """[pairs, ...] to [moments, ...]."""
        zeros = values.new_zeros(self.length.shape[0], *values.shape[1:])
        return zeros.index_add(0, self.pairs[0], values)

    def padded(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """[moments, longest, ...] rows of `table`, zero after each window's end, and their mask."""
        place = torch.arange(self.longest, device=table.device)
        mask = place < self.length[:, None]
        rows = torch.where(mask, self.start[:, None] + place + 1, 0)
        table = torch.cat([table.new_zeros(1, *table.shape[1:]), table])
        return table.index_select(0, rows.flatten()).unflatten(0, rows.shape), mask
