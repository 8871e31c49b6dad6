"""The features of `features.pairs`, in operations that ONNX has. The export checks the two."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deeptimestream.features.pairs import PairSpec, PairWeights
from deeptimestream.model.model import Model
from deeptimestream.storage.arrays import offsets_of, ranges

_EMPTY = -1  # a place outside a timeline


class PairFeatures(nn.Module):
    """It stores the neighbours of each item's newest visits, as of the end of the log."""

    offsets: Tensor  # [items + 2], of each item's visits, and of none for a new item
    neighbours: Tensor  # [visits + 1, places]; the last row is empty
    ages: Tensor  # [visits + 1, places], of each pair at the watermark

    def __init__(self, model: Model, spec: PairSpec, watermark: int) -> None:
        super().__init__()
        clicks, end = model.dataset.segment.clicks, model.newest_event + 1
        self.spec, self.items = spec, len(model.log.item_ids)
        items = np.arange(self.items + 1)
        low, high = clicks.visits.newest(items, np.full(len(items), end), spec.visits)
        at = clicks.visits.position[ranges(low, high - low)][:, None]
        other = at + np.arange(-spec.reach, spec.reach + 1)
        inside = other.clip(0, len(clicks) - 1)
        is_pair = (other == inside) & (other != at) & (clicks.user[inside] == clicks.user[at])
        is_pair &= clicks.time[inside] < end
        neighbours = np.where(is_pair, clicks.item[inside], _EMPTY).astype(np.int32)
        ages = (watermark - clicks.time[np.maximum(at, inside)]).clip(0).astype(np.float32)
        self.register_buffer("offsets", torch.tensor(offsets_of(high - low)))
        for name, table in ("neighbours", neighbours), ("ages", ages):
            padded = np.pad(table, [(0, 1), (0, 0)], constant_values=_EMPTY)
            self.register_buffer(name, torch.tensor(padded))
        self.weights: Any = PairWeights._make(map(torch.tensor, spec.weights))

    def forward(self, history: Tensor, item: Tensor) -> Tensor:
        """Both hold items' own codes. A new item has a code of its own, above the others."""
        spec, weights = self.spec, self.weights
        blanks = history.new_full((spec.sources,), _EMPTY)
        newest_first = history.shape[0] + torch.arange(spec.sources - 1, -1, -1)
        source = torch.cat([blanks, history])[newest_first]
        known = torch.where((source == _EMPTY) | (source > self.items), self.items, source)
        low, visits = self.offsets[known], self.offsets[known + 1] - self.offsets[known]
        number = torch.arange(spec.visits)
        row = torch.where(number < visits[:, None], low[:, None] + number, len(self.ages) - 1)
        neighbour = self.neighbours[row].long()  # [sources, visits, places]

        is_source = (neighbour[..., None] == source).any(3) & (neighbour != _EMPTY)
        overlap = (is_source & (neighbour != source[:, None, None])).long().sum(2)
        by_visit = (weights.by_source * weights.by_visits[visits])[:, None] * weights.by_overlap[
            overlap
        ]
        decayed = (self.ages[row].relu()[..., None] * weights.rates).exp()
        pairs = (by_visit[:, :, None] * weights.by_place * decayed).flatten(0, 2)

        # Each item's row among the sums: a candidate's that has it, or else row 0, which is spare.
        place = 1 + torch.arange(item.shape[0])
        code = 1 + torch.where(item > self.items, self.items, item)
        slot = place.new_zeros(self.items + 2).scatter(0, code, place)
        sums = pairs.new_zeros(item.shape[0] + 1, pairs.shape[1])
        target = slot[1 + neighbour.flatten()][:, None].expand_as(pairs)
        sums = sums.scatter_add(0, target, pairs)[slot[code]]
        repeats = (item[:, None] == source).float() @ weights.repeats
        return (torch.cat([sums, repeats], dim=1) * spec.scale).log1p()
