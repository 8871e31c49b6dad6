"""`FeatureStore.counts` for one user, in operations that ONNX has. The export checks the two agree.

A state is a row of the modes' sums, the minutes since the last and the first event, and whether
there is any. Users' states come from the events in a request, and items' from a snapshot.
"""

import math

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.count_features import RHYTHM_MASS, SCALE
from deeptimestream.features.counter import NEVER, NO_SUBKEY, Reading
from deeptimestream.features.store import SILENCES, FeatureStore
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.ops.reference.modes import decay, wave
from deeptimestream.storage.arrays import Array
from deeptimestream.units import DAY, MINUTE

MODES, DECAYS = DEFAULT_MODES.count, DEFAULT_MODES.decays
STATE = MODES + 3
_TABLE, _SCALE, _SILENCES = (
    torch.tensor(row).float() for row in (DEFAULT_MODES.table, SCALE[0], SILENCES)
)


def snapshot(feature_store: FeatureStore) -> dict[str, Array]:
    """Items' states once the feed has ended. The last row stands for every new item."""
    watermark = feature_store.watermark(np.array([NEVER]))
    if not feature_store.settings.item_stream:
        return {"pulse": watermark}
    (segment,), items = feature_store.for_items, np.arange(len(feature_store.entities.items) + 1)
    now, states = watermark.repeat(len(items)), []
    for timelines in (segment.clicks, segment.shown):
        if timelines is not None:
            reading = Reading.empty(len(items))
            timelines.by_item.read(items, NO_SUBKEY, np.full(len(items), NEVER), now, reading)
            seen = reading.first != NEVER
            ages = [(now - np.where(seen, t, now)).clip(0) for t in (reading.last, reading.first)]
            states.append(np.column_stack([reading.sums, *np.divide(ages, MINUTE), seen]))
    return {"pulse": watermark, "item_counts": np.stack(states, axis=1).astype(np.float32)}


def state(counted: Tensor, event_time: Tensor, now: Tensor) -> Tensor:
    """[queries, STATE], where `counted` [queries, events] marks each query's events."""
    age = (now - event_time).float().relu()
    sums = counted.float() @ (decay(_TABLE, now - event_time) * wave(_TABLE, event_time))
    since_last = torch.where(counted, age, age.amax(0)).amin(1)
    since_first = torch.where(counted, age, 0).amax(1)
    seen = counted.float().amax(1)
    return torch.cat(
        [sums, torch.stack([seen * since_last / MINUTE, since_first / MINUTE, seen], dim=1)], dim=1
    )


def features(states: Tensor, time: Tensor) -> Tensor:
    """What `write_features` makes of a reading."""
    sums, ages, seen = states.split([MODES, 2, 1], dim=1)
    turned = (sums * wave(_TABLE, time))[:, DECAYS:]
    rhythms = (turned[:, ::2] + turned[:, 1::2]) * 2 / (2 + sums[:, RHYTHM_MASS, None])
    return torch.cat([sums[:, :DECAYS].log1p(), rhythms, ages.log1p(), seen], dim=1) * _SCALE


def clock_features(time: Tensor, watermark: Tensor) -> Tensor:
    silence = (time - watermark).float()[:, None] / MINUTE
    hour = (time % DAY).float()[:, None] * (2 * math.pi / DAY)
    return torch.cat([silence / (silence + _SILENCES), hour.cos(), hour.sin()], dim=1)
