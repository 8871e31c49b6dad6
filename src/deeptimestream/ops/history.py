"""Histories without padding: windows on one table of events."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deeptimestream.storage.lazy import lazy


@dataclass(frozen=True)
class JaggedHistory:
    """Query `q` sees `length[q]` events from `start[q]`. Candidate `c` belongs to `query[c]`.

    A query is one user at one time, its window is the events that it sees, and a pair is one event
    of one window. The plain sizes spare a GPU from reporting them to the host.
    """

    start: Tensor  # [queries]
    length: Tensor  # [queries]
    query: Tensor  # [candidates], ascending
    longest: int
    query_pairs: int
    candidate_pairs: int

    @classmethod
    def of(cls, start: Tensor, length: Tensor, query: Tensor) -> "JaggedHistory":
        longest = int(length.max()) if len(length) else 0
        return cls(start, length, query, longest, int(length.sum()), int(length[query].sum()))

    @lazy
    def offset(self) -> Tensor:
        """Where each window's pairs begin."""
        return self.length.cumsum(0) - self.length

    @lazy
    def pairs(self) -> tuple[Tensor, Tensor]:
        """The window and the event of each pair, window by window and oldest first."""
        window = torch.repeat_interleave(self.length, output_size=self.query_pairs)
        place = torch.arange(self.query_pairs, device=window.device)
        return window, place + (self.start - self.offset)[window]

    @lazy
    def by_candidate(self) -> "JaggedHistory":
        """The same windows, repeated so that each candidate has its own."""
        start, length = (column.index_select(0, self.query) for column in (self.start, self.length))
        query, pairs = torch.arange(start.shape[0], device=start.device), self.candidate_pairs
        return type(self)(start, length, query, self.longest, pairs, pairs)

    @lazy
    def packed(self) -> "JaggedHistory":
        """The same windows, on a table that has a row for each pair."""
        return replace(self, start=self.offset)

    @property
    def layout(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.start, self.length, self.offset

    def without_spares(self, values: Tensor, fill: float) -> Tensor:
        """[pairs, ...], with `fill` for any pair that is in no window."""
        return values

    def sum(self, values: Tensor) -> Tensor:
        """[pairs, ...] to [queries, ...]."""
        zeros = values.new_zeros(self.length.shape[0], *values.shape[1:])
        return zeros.index_add(0, self.pairs[0], self.without_spares(values, 0))

    def padded(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """[queries, longest, ...] rows of `table`, zero after each window's end, and their mask."""
        place = torch.arange(self.longest, device=table.device)
        mask = place < self.length[:, None]
        rows = torch.where(mask, self.start[:, None] + place + 1, 0)
        table = torch.cat([table.new_zeros(1, *table.shape[1:]), table])
        return table.index_select(0, rows.flatten()).unflatten(0, rows.shape), mask


class FixedCapacity(JaggedHistory):
    """The three sizes are upper bounds, so that every batch of a run can have the same shapes.

    There is at least one spare event and one spare pair. Spare pairs come last, and count for
    nothing. The CPU kernels need exact sizes, and refuse this.
    """

    @lazy
    def pairs(self) -> tuple[Tensor, Tensor]:
        place = torch.arange(self.query_pairs, device=self.start.device)
        window = torch.searchsorted(self.offset, place, right=True) - 1
        return window, self.start[window] + self.without_spares(place - self.offset[window], 0)

    @lazy
    def _is_real(self) -> Tensor:
        return torch.arange(self.query_pairs, device=self.start.device) < self.length.sum()

    def without_spares(self, values: Tensor, fill: float) -> Tensor:
        return torch.where(self._is_real.view(-1, *[1] * (values.dim() - 1)), values, fill)


class EqualWindows(JaggedHistory):
    """Windows of one length, so that no shape depends on a tensor's values."""

    @lazy
    def pairs(self) -> tuple[Tensor, Tensor]:
        event = self.start[:, None] + torch.arange(self.longest, device=self.start.device)
        window = torch.arange(event.shape[0], device=event.device)[:, None].expand_as(event)
        return window.flatten(), event.flatten()

    def sum(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (self.length.shape[0], self.longest)).sum(1)
