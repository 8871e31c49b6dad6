"""Working memory for the kernels.

The C allocator hands large blocks back to the system, and a step then spends as long faulting them
in again as it does computing. So they are kept here, and reused when their last view has gone.
"""

import math
import os
import sys
import threading
import weakref
from collections import defaultdict

import numpy as np
import torch

from deeptimestream.storage.arrays import Array

_LARGE = 1 << 15  # floats
_LINE = 16
_MOST_IDLE = 1 << 27

_idle: defaultdict[int, list[Array]] = defaultdict(list)
_idle_floats = 0
_lock = threading.RLock()  # a collection of garbage may release a block at any query
if sys.platform != "win32":  # a child must not inherit the lock from a thread that it lacks
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def floats(*shape: int) -> Array:
    """Uninitialised."""
    global _idle_floats
    size = math.prod(shape)
    if size < _LARGE:
        return np.empty(shape, dtype=np.float32)
    capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
    with _lock:
        if _idle[capacity]:
            block, _idle_floats = _idle[capacity].pop(), _idle_floats - capacity
        else:  # NumPy asks for huge pages, but does not align to the cache line
            block = np.empty(capacity + _LINE, dtype=np.float32)
            block = block[-block.ctypes.data // 4 % _LINE :][:capacity]
    # By way of a memoryview, so that views of the result keep it alive, and not just the block.
    lent = np.frombuffer(block.data, dtype=np.float32, count=size)
    weakref.finalize(lent, _release, block).atexit = False
    return lent.reshape(shape)


def zeros(*shape: int) -> Array:
    array = floats(*shape)
    if array.size < _LARGE:
        array.fill(0)
    else:
        torch.from_numpy(array).zero_()  # on every thread
    return array


def _release(block: Array) -> None:
    global _idle_floats
    with _lock:
        if _idle_floats + len(block) <= _MOST_IDLE:
            _idle[len(block)].append(block)
            _idle_floats += len(block)
