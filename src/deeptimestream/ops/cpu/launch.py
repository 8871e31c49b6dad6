"""How the kernels' work is shared among PyTorch's threads, before and after a fork."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor

from deeptimestream.ops.cpu.caching import keep_on_disk
from deeptimestream.storage.arrays import Array

Result = TypeVar("Result")

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_CALLBACK_COST = 5_000_000  # in multiply-adds
_SOFT_PAUSE = 1  # OpenMP's `omp_pause_soft`
_pool = threading.Lock()
_this_thread = threading.local()


def array(tensor: Tensor) -> Array:
    return tensor.contiguous().numpy(force=True)


def _parts(work: float) -> int:
    """Shares start one at a time, as each needs the interpreter. Past this many, that wins."""
    return max(min(torch.get_num_threads(), int((work / _CALLBACK_COST) ** 0.5)), 1)


def split_rows(rows: int, cost: int) -> list[slice]:
    """Even shares, where a row takes `cost` multiply-adds."""
    parts = _parts(rows * cost)
    return [slice(rows * part // parts, rows * (part + 1) // parts) for part in range(parts)]


def split_windows(start: Array, length: Array, cost: int, apart: bool) -> list[slice]:
    """Shares of about as many pairs. If `apart`, no event is in two of them, so each may write."""
    parts = _parts((int(length.sum()) + len(length)) * cost) if len(length) > 1 else 1
    if parts == 1:
        return [slice(0, len(length))]
    work = np.cumsum(length + 1)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, parts) // parts)
    if apart:
        ended, begins = np.maximum.accumulate(start + length), np.minimum.accumulate(start[::-1])
        allowed = np.append(np.flatnonzero(ended[:-1] <= begins[::-1][1:]) + 1, len(length))
        cuts = allowed[np.searchsorted(allowed, cuts)]
    return [
        slice(*ends) for ends in pairwise([0, *cuts.tolist(), len(length)]) if ends[0] < ends[1]
    ]


def run(work: Callable[[slice], Result], shares: list[slice]) -> list[Result]:
    """`work` on every share at once.

    PyTorch's OpenMP threads spin between operations, so a second pool would fight them for the
    cores. Numba's parallel loop runs on those same threads; it only calls back into `work`.
    """
    if (turn := getattr(_this_thread, "turn", None)) is None:
        return _run(work, shares)
    turn.release()
    try:
        return _run(work, shares)
    finally:
        turn.acquire()


@contextmanager
def taking_turns(turn: "threading.Lock") -> Iterator[None]:
    """Hold `turn`, except while a kernel runs.

    Each small call into NumPy or PyTorch gives up the interpreter. Threads that took it from each
    other every time would together be slower than one.
    """
    with turn:
        _this_thread.turn = turn
        try:
            yield
        finally:
            _this_thread.turn = None


def _run(work: Callable[[slice], Result], shares: list[slice]) -> list[Result]:
    if len(shares) == 1 or not _pool.acquire(blocking=False):
        return [work(share) for share in shares]
    results: list[Any] = [None] * len(shares)

    def callback(part: int) -> None:
        try:
            results[part] = work(shares[part])
        except BaseException as error:  # it cannot pass through C
            results[part] = error

    try:
        threads = torch.get_num_threads()
        if getattr(_this_thread, "threads", None) != threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
            _this_thread.threads = threads
        _fan_out(_CALLBACK(callback), len(shares))
    finally:
        _pool.release()
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def summed(results: list[list[Array]]) -> list[Tensor]:
    """Each share's gradients for the weights, added up in a fixed order."""
    return [torch.from_numpy(sum(shares[1:], shares[0])) for shares in zip(*results, strict=True)]


@keep_on_disk
@numba.njit(parallel=True, nogil=True)
def _fan_out(callback: Any, parts: int) -> None:
    for part in numba.prange(parts):
        callback(np.int64(part))


def _before_fork() -> None:
    global_compiler_lock.acquire()  # a child could never finish another thread's compilation
    # GNU OpenMP would wait in the child for threads that are not there. Parked, it starts afresh.
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


def _in_child() -> None:
    """One thread, as in PyTorch's own workers. Numba's pool would end a child that used it."""
    global _pool
    global_compiler_lock.release()
    torch.set_num_threads(1)
    _pool = threading.Lock()
    with suppress(ValueError):  # the pool has not been started
        numba.threading_layer()
        _pool.acquire()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_parent=global_compiler_lock.release, after_in_child=_in_child
    )
