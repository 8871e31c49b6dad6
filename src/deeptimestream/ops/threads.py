"""How many threads do the work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import wraps
from numbers import Integral
from typing import ParamSpec, TypeVar

import pyarrow as pa
import torch

from deeptimestream.errors import InputError
from deeptimestream.storage.cores import usable_cores

Arguments = ParamSpec("Arguments")
Job = TypeVar("Job")
Result = TypeVar("Result")


def thread_count(most: int | None) -> int:
    """By default PyTorch's own. Threads beyond the usable cores would only wait for each other."""
    if most is not None and (isinstance(most, bool) or not isinstance(most, Integral) or most < 1):
        raise InputError(f"threads = {most!r}: give a whole number, 1 or more.")
    return min(int(most or torch.get_num_threads()), usable_cores())


def set_own_threads(count: int) -> None:
    """For the operations that this thread starts. Threads that begin later inherit it."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def using_threads(most: int | None) -> Iterator[None]:
    """At most so many, for PyTorch and the kernels, and if it is given for reading tables too."""
    count, before, for_tables = thread_count(most), torch.get_num_threads(), pa.cpu_count()
    set_own_threads(count)
    if most:
        pa.set_cpu_count(count)
    try:
        yield
    finally:
        set_own_threads(before)
        if most:
            pa.set_cpu_count(for_tables)


def takes_threads(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs `function` under `using_threads`, with its keyword `threads`."""

    @wraps(function)
    def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with using_threads(kwargs.get("threads")):  # type: ignore[arg-type]
            return function(*args, **kwargs)

    return limited


def on_every_thread(work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """Each thread takes whole jobs, so that none waits for the others after every operation."""
    threads = torch.get_num_threads()
    if threads == 1 or len(jobs) < 2:
        return list(map(work, jobs))
    context = copy_context()
    try:
        with ThreadPoolExecutor(threads, initializer=set_own_threads, initargs=(1,)) as pool:
            return list(pool.map(lambda job: context.copy().run(work, job), jobs))
    finally:
        torch.set_num_threads(threads)
