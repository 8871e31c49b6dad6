"""Reads of a log's index. Each column has a spare last row, so any place may be looked at.

Unlike the kernels, the sums ask the device how long their loops are.
"""

import torch
from torch import Tensor

from deeptimestream.ops.parameters import CounterColumns, PairTables, Sources
from deeptimestream.ops.reference.modes import decay, wave


def bisect(values: Tensor, wanted: Tensor, low: Tensor, high: Tensor) -> Tensor:
    for _ in range(len(values).bit_length()):
        middle = (low + high) // 2
        is_below = (values[middle] < wanted) & (low < high)
        low, high = torch.where(is_below, middle + 1, low), torch.where(is_below, high, middle)
    return low


def counter_sums(counter: CounterColumns, low: Tensor, high: Tensor, now: Tensor) -> Tensor:
    time, weight, table, checkpoints, stride = counter
    past = bisect(time, now + 1, low, high)
    saved = past // stride * stride - 1
    has_saved, saved = saved >= low, saved.clamp(min=0)
    sums = checkpoints[saved // stride] * decay(table, now - time[saved]) * has_saved[:, None]
    first = torch.where(has_saved, saved + 1, low)
    for step in range(int((high - first).max()) if len(low) else 0):
        event = torch.minimum(first + step, high)
        share = (event < high) * (1 if weight is None else weight[event])
        sums += decay(table, now - time[event]) * wave(table, time[event]) * share[:, None]
    return sums


def pair_sums(
    near: Sources, tables: PairTables, now: Tensor, query: Tensor, item: Tensor
) -> Tensor:
    reach, features = len(tables.by_place) // 2, tables.rates.shape[1]
    step = torch.arange(-reach, reach + 1, device=item.device)
    sums = tables.rates.new_zeros(len(item), features)
    for back, by_source in enumerate(tables.by_source):
        source, low, high = (each[:, back, None] for each in (near.source, near.low, near.high))
        if not len(number := torch.arange(int((high - low).max()), device=item.device)):
            continue
        at = near.visit[torch.minimum(low + number, high)].long()[..., None]
        other = (at + step).clamp(0, len(near.item) - 1)  # [queries, visits, places]
        is_pair = (low + number < high)[..., None] & (other == at + step) & (step != 0)
        is_pair &= (near.user[other] == near.user[at]) & (
            near.time[other] < near.before[:, None, None]
        )
        neighbour = near.item[other]
        is_source = (neighbour[..., None] == near.source[:, None, None]).any(3)
        overlap = (is_pair & is_source & (neighbour != source[..., None])).sum(2)
        by_visit = by_source * tables.by_visits[high - low] * tables.by_overlap[overlap]
        age = now[:, None, None] - near.time[torch.maximum(at, other)]
        pairs = decay(tables.rates, age.flatten()).view(*age.shape, features) * tables.by_place
        is_hit = (is_pair[query] & (neighbour[query] == item[:, None, None])).float()
        sums += torch.einsum("cvp,cvpf->cf", is_hit, (pairs * by_visit[:, :, None])[query])
    return sums
