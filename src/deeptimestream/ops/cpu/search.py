"""Binary search in slices of a sorted column."""

import numpy as np

from deeptimestream.ops.cpu.simd import inline, kernel
from deeptimestream.storage.arrays import Array, frozen

_ABREAST = 32


@inline
def bisect(values: Array, value: int, low: int, high: int) -> int:
    """The first position in `values[low:high]` that is not below `value`."""
    size = high - low
    while size > 1:  # written so that it compiles without branches
        half = size >> 1
        low += half * (values[low + half - 1] < value)
        size -= half
    return low + (size == 1 and values[low] < value)


def search_sorted(values: Array, wanted: Array) -> Array:
    """`np.searchsorted` for int64, several times faster on a column that outgrows the cache."""
    low = np.zeros(len(wanted), dtype=np.int64)
    return bisect_each(frozen(values, np.int64), frozen(wanted, np.int64), low, low + len(values))


@kernel
def bisect_each(values: Array, wanted: Array, low: Array, high: Array) -> Array:
    """`bisect` for many queries. They advance abreast, so their cache misses overlap."""
    found, size = np.empty_like(low), np.empty_like(low)
    waiting = np.empty(_ABREAST, dtype=np.uint32)
    for first in range(0, len(low), _ABREAST):
        count = 0
        for query in range(first, min(first + _ABREAST, len(low))):
            found[query], size[query], waiting[count] = low[query], high[query] - low[query], query
            count += size[query] > 0
        while count:
            count, searching = 0, count
            for slot in range(searching):
                query = waiting[slot]
                half = (size[query] + 1) >> 1
                found[query] += half * (values[np.uint64(found[query] + half - 1)] < wanted[query])
                size[query] -= half
                waiting[count] = query
                count += size[query] > 0
    return found
