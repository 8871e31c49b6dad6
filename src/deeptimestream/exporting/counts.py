"""The features of `FeatureStore.counts`, in operations that ONNX has. The export checks the two.

A state is a row of the modes' sums, the minutes since the last and the first event, and whether
there is any. A user's states come from the events in a request, and the others from a snapshot.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deeptimestream.features.count_features import (
    AGE_FEATURES,
    feature_scales,
)
from deeptimestream.features.counter import NEVER, STATE_WIDTH
from deeptimestream.features.spec import CounterSpec
from deeptimestream.features.tensor_counts import count_features
from deeptimestream.model.model import Model
from deeptimestream.nn.marks import PiecewiseLinear
from deeptimestream.ops.reference.modes import decay, wave
from deeptimestream.storage.arrays import Array
from deeptimestream.units import MINUTE

STATE = STATE_WIDTH + AGE_FEATURES
_PAIR = 2**32  # two codes make one number


def item_counters(model: Model) -> list[CounterSpec]:
    """The counters whose states a caller passes in, so that it may keep them fresh."""
    return [counter for counter in model.spec.counters if counter.keys == ("item",)]


def snapshot(model: Model) -> dict[str, Array]:
    """The watermark, and items' states at the end of the log. The last row is for new items."""
    if not model.spec.counters:
        return {}
    saved, items = {"pulse": watermark_of(model)}, np.arange(len(model.log.item_ids) + 1)
    if counters := item_counters(model):
        saved["item_counts"] = np.stack([_states(model, c, [items]) for c in counters], axis=1)
    return saved


def watermark_of(model: Model) -> Array:
    return model.feature_store.watermark(np.array([model.newest_event + 1]))


def _states(model: Model, counter: CounterSpec, keys: Sequence[Array]) -> Array:
    now, end = (
        watermark_of(model).repeat(len(keys[0])),
        np.full(len(keys[0]), model.newest_event + 1),
    )
    reading = model.feature_store.read(counter, keys, end, now)
    seen = reading.first != NEVER
    ages = [(now - np.where(seen, t, now)).clip(0) / MINUTE for t in (reading.last, reading.first)]
    return np.column_stack([reading.sums * seen[:, None], *ages, seen]).astype(np.float32)


class CounterFeatures(nn.Module):
    """One counter's features. It stores any states that a request does not supply."""

    table: Tensor
    scales: Tensor
    keys: Tensor
    states: Tensor

    def __init__(self, model: Model, counter: CounterSpec) -> None:
        super().__init__()
        self.spec, modes = counter, counter.modes
        self.register_buffer("table", torch.tensor(modes.table))
        self.register_buffer("scales", torch.tensor(feature_scales(modes)))
        if not counter.ages:
            self.scales[:, -AGE_FEATURES:] = 0
        marks = model.spec.marks
        self.type_code = None if counter.type is None else marks.types.index(counter.type)
        factors = counter.factors if counter.is_personal else ()  # a snapshot is weighted already
        self.factors = nn.ModuleList(PiecewiseLinear(factor, marks.names) for factor in factors)
        if not counter.is_personal and counter not in item_counters(model):
            events = model.dataset.segment.of_type(counter.events)
            keys = events.counter(counter).distinct_keys()
            packed = _packed([torch.tensor(each).long() for each in keys])
            last = np.zeros((1, STATE), dtype=np.float32)  # for keys with no event
            self.register_buffer("keys", torch.cat([packed, torch.tensor([NEVER])]))
            self.register_buffer(
                "states", torch.tensor(np.vstack([_states(model, counter, keys), last]))
            )

    def look_up(self, keys: Sequence[Tensor]) -> Tensor:
        """The states of these codes, by binary search: ONNX has no operator for it."""
        wanted, size = _packed(keys), self.keys.shape[0]
        place, spare = torch.zeros_like(wanted), size - 1
        while size > 1:
            half = size // 2
            place = torch.where(self.keys[place + (half - 1)] < wanted, place + half, place)
            size -= half
        return self.states[torch.where(self.keys[place] == wanted, place, spare)]

    def count(
        self, counted: Tensor, event_time: Tensor, marks: Tensor | None, now: Tensor
    ) -> Tensor:
        """The states [queries, STATE] over the events that `counted` [queries, events] marks."""
        age = (now - event_time).float().relu()
        jumps = decay(self.table, now - event_time) * wave(self.table, event_time)
        if marks is not None and self.type_code is not None:
            counted = counted & (marks[:, 0] == self.type_code)
        for factor in self.factors:  # as `Timelines._subset`: what counts for nothing has no age
            weight = factor(marks)
            counted, jumps = counted & (weight > 0), jumps * weight[:, None]
        sums = counted.float() @ jumps
        since_last = torch.where(counted, age, age.amax(0)).amin(1)
        since_first = torch.where(counted, age, 0).amax(1)
        seen = counted.float().amax(1)
        rest = torch.stack([seen * since_last / MINUTE, since_first / MINUTE, seen], dim=1)
        return torch.cat([pad(sums, (0, STATE_WIDTH - self.spec.modes.count)), rest], dim=1)

    def forward(self, states: Tensor, time: Tensor) -> Tensor:
        """What `write_features` makes of a reading."""
        sums, ages, seen = states.split([STATE_WIDTH, 2, 1], dim=1)
        return count_features(self.spec.modes, self.table, sums, ages, seen, time) * self.scales


def _packed(keys: Sequence[Tensor]) -> Tensor:
    """One or two codes as one sortable number. An unknown code, -1, matches no stored key."""
    return keys[0] if len(keys) == 1 else keys[0] * _PAIR + keys[1]
