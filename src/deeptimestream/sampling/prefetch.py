"""Batches are made on several threads, since most of that work does not hold the interpreter."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 8
_AHEAD = 4  # results for each thread


def prefetch(
    make: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device
) -> Iterator[Result]:
    """`map(make, jobs)`, run beside a GPU's work, or in turns with a CPU's: it needs every core."""
    threads, jobs = min(torch.get_num_threads(), _MOST_THREADS), iter(jobs)
    yield from map(make, islice(jobs, 1))  # alone, since the first builds the lazy indexes
    if threads == 1 and device.type == "cpu":
        yield from map(make, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        if device.type == "cpu":
            while results := list(pool.map(make, islice(jobs, _AHEAD * threads))):
                yield from results
        waiting = deque(pool.submit(make, job) for job in islice(jobs, 2 * threads))
        while waiting:
            waiting.extend(pool.submit(make, job) for job in islice(jobs, 1))
            yield waiting.popleft().result()
