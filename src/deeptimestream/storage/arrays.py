"""Array plumbing that the indexes share."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

Array = NDArray[Any]

_SMALL_SORT = 512  # rows, below which `np.lexsort` is as fast


def digest(*arrays: Array | pa.Array) -> str:
    """A hash of the arrays' types, shapes and values."""
    hasher = hashlib.sha256()
    for array in arrays:
        if isinstance(array, pa.Array):
            array = np.frombuffer(pa.record_batch({"": array}).serialize(), np.uint8)
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:32]


def save_array(path: Path, array: Array) -> None:
    """As `np.save`, whose error on a full disk does not say what is wrong."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.data)


def stable_order(*keys: Array) -> Array:
    """`np.lexsort` with the most significant key first, several times faster.

    NumPy sorts plain integers with vector instructions, so positions ride in the keys' low bits.
    """
    size = len(keys[0])
    if size < _SMALL_SORT:
        return np.lexsort(keys[::-1])
    low_bits = size.bit_length()
    positions: Array = np.arange(size, dtype=np.int32 if low_bits < 32 else np.int64)
    order = positions
    for key in reversed(keys):
        if order is positions and (key[1:] >= key[:-1]).all():
            continue
        least = int(key.min())
        for shift in range(0, (int(key.max()) - least).bit_length(), 64 - low_bits):
            packed = np.subtract(key[order], least, dtype=np.int64).view(np.uint64)
            packed >>= shift
            packed <<= low_bits
            np.bitwise_or(packed, positions, out=packed, dtype=np.uint64, casting="unsafe")
            packed.sort()
            packed &= (1 << low_bits) - 1
            order = order[packed.view(np.int64)]
    return order


def changes(*columns: Array) -> Array:
    """True at each row that differs from the row before it, and at the first."""
    changed = np.zeros(len(columns[0]), dtype=bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def frozen(array: Array, dtype: Any) -> Array:
    """A read-only view. Numba compiles anew for writable arrays, and mapped files are not."""
    view = np.ascontiguousarray(array, dtype=dtype).view()
    view.setflags(write=False)
    return view


class Growing:
    """An array that is appended to in amortised constant time. It never writes to `initial`."""

    def __init__(self, initial: Array) -> None:
        self._initial = self._buffer = self.values = initial

    def __deepcopy__(self, memo: object) -> "Growing":
        return Growing(self.values)

    def put(self, index: Array, values: Array) -> None:
        """Overwrite in place, which copies that were taken of this array will see."""
        if self._buffer is self._initial:
            self._buffer = self.values = self._initial.copy()
        self.values[index] = values

    def extend(self, more: Array) -> None:
        size, needed = len(self.values), len(self.values) + len(more)
        if needed == size:
            return
        if needed > len(self._buffer):
            self._buffer = np.empty(2 * needed, dtype=self.values.dtype)
            self._buffer[:size] = self.values
        self._buffer[size:needed] = more
        self.values = self._buffer[:needed]
