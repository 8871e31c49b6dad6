"""Keeping the processes of one machine, and gloo's threads, out of each other's way on Linux."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


def take_own_cores(place: int, processes: int) -> None:
    """If the processes' threads just fill the cores, hold this one to its share of them."""
    if sys.platform == "linux":
        cores, threads = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
        if len(cores) == processes * threads:
            os.sched_setaffinity(0, cores[place * threads : (place + 1) * threads])


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start in this block never push another off its core when they wake.

    Gloo's event loop spins while a sender holds a lock. If it has displaced that very sender, a
    message takes a whole tick of the scheduler: ten times as long.
    """
    usual = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    if usual:
        _schedule(os.SCHED_BATCH)
    try:
        yield
    finally:
        if usual:
            _schedule(os.SCHED_OTHER)


def _schedule(policy: int) -> None:
    with suppress(OSError):  # some containers forbid it, and it is only for speed
        os.sched_setscheduler(0, policy, os.sched_param(0))
