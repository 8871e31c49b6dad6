"""Array plumbing that the indexes share."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeptimestream.kernels.simd import inline

Array = NDArray[Any]
Keep = Callable[[Array], Array]  # where a finished column goes to live: memory, or a mapped file
LARGE = 5_000_000  # events


def in_memory(array: Array) -> Array:
    return array


def on_disk(array: Array) -> Array:
    """The same values in a mapped temporary file, which the system may page out."""
    if not array.size:
        return array
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        return np.asarray(np.memmap(file, array.dtype, "c", shape=array.shape))


def keeper_for(events: int) -> Keep:
    return on_disk if events > LARGE else in_memory


def stable_order(*keys: Array) -> Array:
    """`np.lexsort` with the most significant key first, several times faster.

    NumPy sorts plain integers with vector instructions, so positions ride in the keys' low bits.
    """
    size = len(keys[0])
    if size < 2048:
        return np.lexsort(keys[::-1])
    low_bits = size.bit_length()
    order = positions = np.arange(size, dtype=np.int32 if low_bits < 32 else np.int64)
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
    view.flags.writeable = False
    return view


@inline
def bisect(values: Array, value: int, low: int, high: int) -> int:
    """The first position in `values[low:high]` that is not below `value`."""
    size = high - low
    while size > 1:  # written so that it compiles without branches
        half = size >> 1
        low += half * (values[low + half - 1] < value)
        size -= half
    return low + (size == 1 and values[low] < value)


class Growing:
    """An array that is appended to in amortised constant time. It never writes to its seed."""

    def __init__(self, seed: Array) -> None:
        self._buffer = self.values = seed

    def __deepcopy__(self, memo: object) -> "Growing":
        return Growing(self.values)

    def extend(self, more: Array) -> None:
        size, needed = len(self.values), len(self.values) + len(more)
        if needed == size:
            return
        if needed > len(self._buffer):
            self._buffer = np.empty(2 * needed, dtype=self.values.dtype)
            self._buffer[:size] = self.values
        self._buffer[size:needed] = more
        self.values = self._buffer[:needed]
