"""What a log keeps of each `event_id`, so that later rows can still be joined to their events.

A key is a 64-bit hash of the id, the user and the item. It is stored, so it must never change.
A request's key is the hash of its id and its user.
"""

import numpy as np
import pyarrow as pa

from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array, frozen

NO_KEY = 0  # of an event with no id
_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_END_OF_TEXT = np.uint64(0xFF)  # a byte that UTF-8 never has


def event_keys(event_id: pa.Array, *others: pa.Array) -> Array:
    """FNV-1a of each row's texts."""
    keys = np.full(len(event_id), _FNV_BASIS)
    for column in event_id, *others:
        texts = column.cast(pa.large_string()).fill_null("")
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, np.int64)[texts.offset :]
        _absorb(keys, frozen(ends, np.int64), frozen(np.frombuffer(data, np.uint8), np.uint8))
    return np.where(event_id.is_valid(), keys.view(np.int64), NO_KEY)


@kernel
def _absorb(keys: Array, offsets: Array, data: Array) -> None:
    for row in range(len(keys)):
        key = keys[row]
        for byte in data[offsets[row] : offsets[row + 1]]:
            key = (key ^ np.uint64(byte)) * _FNV_PRIME
        keys[row] = (key ^ _END_OF_TEXT) * _FNV_PRIME
