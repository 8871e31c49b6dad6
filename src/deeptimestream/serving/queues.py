"""Queues of bounded length and bounded wait, between the event loop and the work."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from deeptimestream.serving.limits import Limits, RefusalError

Job = TypeVar("Job")
Answer = TypeVar("Answer")


@dataclass(eq=False)
class _Waiter(Generic[Job, Answer]):
    job: Job
    result: asyncio.Future[Answer]


class BoundedQueue(Generic[Job, Answer]):
    """Passes up to `group` jobs to each of `workers` calls of `work`. None refused was started."""

    def __init__(
        self,
        work: Callable[[list[Job]], Awaitable[list[Answer]]],
        limits: Limits,
        group: int = 1,
        workers: int = 1,
    ) -> None:
        self._work, self._limits, self._group = work, limits, group
        self._waiting: deque[_Waiter[Job, Answer]] = deque()
        self._workers: list[asyncio.Task[None]] = []
        self._most_workers = workers

    def __len__(self) -> int:
        return len(self._waiting)

    async def submit(self, job: Job) -> Answer:
        if len(self) >= self._limits.waiting:
            limit = self._limits.named("waiting")
            raise RefusalError(503, f"Waiting requests are at {limit}. Try again shortly.")
        loop = asyncio.get_running_loop()
        waiter = _Waiter(job, loop.create_future())
        self._waiting.append(waiter)
        self._workers = [worker for worker in self._workers if not worker.done()]
        if len(self._workers) < self._most_workers:
            self._workers.append(loop.create_task(self._drain()))
        timer = loop.call_later(self._limits.wait_seconds, self._expire, waiter)
        try:
            return await asyncio.shield(waiter.result)
        finally:
            timer.cancel()

    def _expire(self, waiter: _Waiter[Job, Answer]) -> None:
        if waiter in self._waiting:
            self._waiting.remove(waiter)
            limit = self._limits.named("wait_seconds")
            message = f"The seconds spent waiting passed {limit}. Try again shortly."
            waiter.result.set_exception(RefusalError(503, message))

    async def _drain(self) -> None:
        while self._waiting:
            group = [self._waiting.popleft() for _ in range(min(self._group, len(self)))]
            try:
                results = await self._work([waiter.job for waiter in group])
            except Exception as error:
                for waiter in group:
                    waiter.result.set_exception(error)
            else:
                for waiter, result in zip(group, results, strict=True):
                    waiter.result.set_result(result)
            await asyncio.sleep(0)  # the loop answers and accepts between jobs
