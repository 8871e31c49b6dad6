"""As `sampling.negatives` and `sampling.hard_negatives`, on a device, for [clicks, draws]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from deeptimestream.features.counter import NEVER
from deeptimestream.features.device.columns import DeviceGroups, column
from deeptimestream.features.device.store import DeviceQueries, DeviceStore
from deeptimestream.ops.lookups import bisect
from deeptimestream.ops.parameters import Sources
from deeptimestream.sampling.device.noise import Noise
from deeptimestream.sampling.hard_negatives import NOTHING, OWN_EVENTS, TREND, HardNegatives
from deeptimestream.sampling.negatives import Negatives

TRIES = 16  # for each draw. A click for which all are ruled out sits this step out

Offsets = Callable[[Tensor, Tensor | None], Tensor]  # as `Proposal.offsets`, for [clicks, items]


class DeviceNegatives:
    def __init__(self, negatives: Negatives, part: int, store: DeviceStore) -> None:
        self._store, self._host = store, negatives
        pool = negatives.pool(part)
        self._pool, self._pool_time, self._pool_user = map(store.upload, pool)
        self._taken, self._first_seen = map(store.upload, (negatives.taken, negatives.first_seen))

    def draw(self, user: Tensor, item: Tensor, time: Tensor, count: int, noise: Noise) -> Tensor:
        """`NOTHING` where no item was found. An anonymous `user` is negative."""
        clicks, host, before = self._store.clicks, self._host, time
        if host.is_paper:
            before = torch.full_like(time, NEVER)
            taken = clicks.windows(user, before)
        else:
            taken = clicks.windows(user, time)[1], clicks.windows(user, time + 1)[1]
        low, size = 0 * time, torch.searchsorted(self._pool_time[:-1], before)
        if host.is_concurrent:
            low, size = size, (len(self._pool) - 1 - size).clamp(max=host.concurrent_clicks)
        user, item, before, low, size, first, end = (
            each[:, None, None] for each in (user, item, before, low, size, *taken)
        )
        choice = low + noise.below("uniform", size, len(time), count, TRIES)
        tried = self._pool[choice]
        place = bisect(self._taken, tried, first, end)
        is_free = (size > 0) & (tried != item) & ((place == end) | (self._taken[place] != tried))
        if host.is_concurrent:
            is_free &= (self._pool_user[choice] != user) & (self._first_seen[tried] < before)
        found, attempt = is_free.int().max(dim=2, keepdim=True)
        return tried.gather(2, attempt).long().masked_fill(found == 0, NOTHING)[:, :, 0]


class DeviceHardNegatives:
    def __init__(self, source: HardNegatives, store: DeviceStore) -> None:
        self._store, self._draws, device = store, source.draws, store.device
        self._shares = torch.tensor(source.shares, device=device)
        self._trend_groups = DeviceGroups(source.trend_groups, device)
        columns = source.trend_item, source.trend_time, source.trend_places, source.first_seen
        self._trend_item, self._trend_time, self._trend_places, self._first_seen = (
            column(each, device) for each in columns
        )

    def draw(
        self,
        queries: DeviceQueries,
        logged_time: Tensor,
        near: Sources | None,
        uniform: Tensor,
        noise: Noise,
    ) -> tuple[Tensor, Offsets]:
        """In place of the `uniform` draws, an item or `NOTHING`."""
        store, trending = self._store, math.ceil(TREND * (len(self._trend_time) - 1))
        end, catalogue = (
            torch.searchsorted(times[:-1], logged_time)[:, None]
            for times in (self._trend_time, self._first_seen)
        )
        start = (end - trending).clamp(min=0)
        own = store.clicks.windows(
            store.user_of(queries.user), store.visible_before(True, queries), OWN_EVENTS
        )
        low, high = (each[:, None] for each in own)
        shares = (
            torch.cat([end > 0, high > low, (high > low) & (near is not None)], 1) * self._shares
        )
        sources = [
            self._trend_item[start + noise.below("trending", end - start, *uniform.shape)].long(),
            store.clicks.item[low + noise.below("own", high - low, *uniform.shape)].long(),
            uniform if near is None else self._paired(near, noise("paired", 3, *uniform.shape)),
            uniform,
        ]
        which = (noise("source", *uniform.shape, 1) >= shares.cumsum(1)[:, None]).sum(
            2, keepdim=True
        )

        def offsets(item: Tensor, pair_sums: Tensor | None) -> Tensor:
            first, last = self._trend_groups.find(item)
            last = bisect(self._trend_places, end, first, last)
            trends = last - bisect(self._trend_places, start, first, last)
            event = low + torch.arange(OWN_EVENTS, device=item.device)
            owned = store.clicks.item[torch.minimum(event, high)].masked_fill(event >= high, -1)
            repeats = (owned[:, None] == item[:, :, None]).sum(2)
            chance = shares[:, :1] * trends / (end - start).clamp(min=1)
            chance += shares[:, 1:2] * repeats / (high - low).clamp(min=1)
            if near is not None and pair_sums is not None:
                places = len(store.pair_tables.by_place) - 1
                chance += (
                    shares[:, 2:]
                    * pair_sums[:, 0].view_as(item)
                    / (places * self._total(near).clamp(min=1))
                )
            over_uniform = 1 - shares.sum(1, keepdim=True) + chance * catalogue
            return -(self._draws * over_uniform).log().float()

        return torch.stack(sources, dim=2).gather(2, which)[:, :, 0], offsets

    def _paired(self, near: Sources, draws: Tensor) -> Tensor:
        """As `Neighbourhoods.draw`."""
        tables, total = self._store.pair_tables, self._total(near)
        back = torch.searchsorted(tables.by_source[:, 0].double().cumsum(0), draws[0] * total)
        low, high = (
            each.gather(1, back.clamp(max=each.shape[1] - 1)) for each in (near.low, near.high)
        )
        at, reach = (
            near.visit[low + (draws[1] * (high - low)).long()].long(),
            len(tables.by_place) // 2,
        )
        step = (draws[2] * 2 * reach).long() - reach
        other = at + step + (step >= 0)
        inside = other.clamp(0, len(near.item) - 1)
        is_pair = (high > low) & (other == inside) & (near.user[inside] == near.user[at])
        is_pair &= near.time[inside] < near.before[:, None]
        return near.item[inside].long().masked_fill(~is_pair, NOTHING)

    def _total(self, near: Sources) -> Tensor:
        return ((near.source >= 0) * self._store.pair_tables.by_source[:, 0].double()).sum(
            1, keepdim=True
        )
