"""Histories without padding: windows on one table of events."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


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

    @cached_property
    def offset(self) -> Tensor:
        """Where each window's pairs begin."""
        return self.length.cumsum(0) - self.length

    @cached_property
    def pairs(self) -> tuple[Tensor, Tensor]:
        """The window and the event of each pair, window by window and oldest first."""
        window = torch.repeat_interleave(self.length, output_size=self.moment_pairs)
        place = torch.arange(self.moment_pairs, device=window.device)
        return window, place + (self.start - self.offset)[window]

    @cached_property
    def by_candidate(self) -> "Windows":
        """The same windows, repeated so that each candidate has its own."""
        own = torch.arange(self.moment.shape[0], device=self.moment.device)
        start, length, pairs = (
            self.start[self.moment],
            self.length[self.moment],
            self.candidate_pairs,
        )
        return type(self)(start, length, own, self.longest, pairs, pairs)

    @cached_property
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
