"""One counter's features, on a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deeptimestream.features.count_features import AGE_FEATURES, feature_scales
from deeptimestream.features.counter import EVENTS_A_STRAY, STRIDE, Counter
from deeptimestream.features.device.columns import DeviceGroups, Uploads
from deeptimestream.features.spec import CounterSpec
from deeptimestream.features.tensor_counts import count_features
from deeptimestream.ops.lookups import bisect, counter_sums
from deeptimestream.ops.parameters import CounterColumns
from deeptimestream.units import MINUTE


class DeviceCounter:
    def __init__(self, spec: CounterSpec, counter: Counter, floor: int, upload: Uploads) -> None:
        self.spec, self._floor, device = spec, floor, upload.device
        self._groups = DeviceGroups(counter.groups, device)
        self._subkey = upload(counter.subkey) if spec.keys[1:] else None
        self._columns = CounterColumns(
            upload(counter.time),
            upload(counter.weight) if len(counter.weight) else None,
            torch.tensor(spec.modes.table, device=device),
            upload(counter.checkpoints),
            STRIDE,
        )
        self._scales = torch.tensor(feature_scales(spec.modes), device=device)
        self._scales[:, -AGE_FEATURES:] *= spec.ages

    def features(self, keys: Sequence[Tensor], before: Tensor, now: Tensor, time: Tensor) -> Tensor:
        """As `Counter.read`, and then `write_features`."""
        spec, times, (low, high) = self.spec, self._columns.time, self._groups.find(keys[0])
        if self._subkey is not None:
            low = bisect(self._subkey, keys[1], low, high)
            high = torch.where(keys[1] < 0, low, bisect(self._subkey, keys[1] + 1, low, high))
        high = bisect(times, before, low, high)
        sums = counter_sums(self._columns, low, high, now)
        if not spec.is_personal:
            low = bisect(times, torch.full_like(before, self._floor), low, high)
        seen, last = (high > low)[:, None], torch.maximum(high - 1, low)
        first = low + ((last - low) // EVENTS_A_STRAY).clamp(max=spec.strays)
        ages = (now[:, None] - times[torch.stack([last, first], dim=1)]).float().relu() / MINUTE
        found = count_features(spec.modes, self._columns.table, sums, ages, seen.float(), time)
        return found * (self._scales * seen)
