"""Columns on a device."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from deeptimestream.features.counter import Groups
from deeptimestream.storage.arrays import Array

_uploads: WeakKeyDictionary[object, dict[object, tuple[Array, Tensor]]] = WeakKeyDictionary()


class NotResidentError(Exception):
    """This log is better read on the host. The message says why."""


def column(array: Array, device: torch.device) -> Tensor:
    """With a spare last row of zeros, so that the end of an empty slice may be looked at."""
    given = torch.tensor(array, device=device)
    return torch.cat([given, given.new_zeros(1, *given.shape[1:])])


class Uploads:
    """Each array is copied once, and stays on the device for as long as its `owner` lives."""

    def __init__(self, owner: object, device: torch.device) -> None:
        self.device, self._known = device, _uploads.setdefault(owner, {})

    def __bool__(self) -> bool:
        return bool(self._known)

    def __call__(self, array: Array) -> Tensor:
        key = array.ctypes.data, array.shape, array.strides, array.dtype, self.device
        if key not in self._known:
            with torch.inference_mode(False):  # scoring may be the first to ask, and training next
                self._known[key] = array, column(array, self.device)
        return self._known[key][1]


class DeviceGroups:
    """As `Groups`."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._keys = torch.tensor(np.append(groups.keys, np.iinfo(np.int64).max), device=device)
        self._offsets = torch.tensor(np.append(groups.offsets, groups.offsets[-1]), device=device)

    def find(self, key: Tensor) -> tuple[Tensor, Tensor]:
        slot = torch.searchsorted(self._keys, key.long().contiguous())
        return self._offsets[slot], self._offsets[slot + (self._keys[slot] == key)]
