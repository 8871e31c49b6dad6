"""Where a request is scored: on every core if it comes alone, and else on one of them."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from deeptimestream.ops.cpu.launch import taking_turns
from deeptimestream.ops.threads import set_own_threads

Task = Callable[[], Any]

_CROWDED_SECONDS = 0.1  # after two requests overlap, more are expected


class Cores:
    """The kernels run without the interpreter's lock, so threads can share one scorer."""

    def __init__(self, count: int) -> None:
        self._count, self._running, self._turn = count, 0, threading.Lock()
        self._crowded_until = 0.0
        self._one_each = _pool(count, "score", 1)
        self._alone, self._long = _pool(1, "alone", count), _pool(1, "long", count)

    @property
    def room(self) -> int:
        """For brief requests at a time. With one spare, no core waits for the event loop."""
        return self._count + (self._count > 1)

    async def brief(self, tasks: list[Task]) -> list[Any]:
        if self._count == 1:
            return [task() for task in tasks]  # on the event loop: a thread would cost more
        now = time.monotonic()
        if self._running:
            self._crowded_until = now + _CROWDED_SECONDS
        pool = self._one_each if now < self._crowded_until else self._alone
        return await self._run(pool, list(map(taking_turns(self._turn), tasks)))

    async def long(self, tasks: list[Task]) -> list[Any]:
        return await self._run(self._long, tasks)

    async def _run(self, pool: ThreadPoolExecutor, tasks: list[Task]) -> list[Any]:
        self._running += 1
        try:
            return [await asyncio.wrap_future(pool.submit(task)) for task in tasks]
        finally:
            self._running -= 1


def _pool(size: int, name: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, name, set_own_threads, (threads,))
