"""Time `dts serve` over HTTP on loopback, and the live scorer inside Python.

Usage: python benchmarks/serving.py [--base din] [--dynamics jump] [--quick]

The model has initial weights, which cost as much to run as trained ones. Every user has a full
history of 100 clicks. The clients share the machine's cores with the server.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

import deeptimestream as dts
from deeptimestream.serving.journal import stored_events
from deeptimestream.simulation.simulator import LONG_HISTORIES
from deeptimestream.storage.cores import usable_cores
from deeptimestream.units import SECOND

CLIENTS = 32
Call = Callable[..., Awaitable[tuple[int, bytes]]]


class Traffic:
    """Requests and events from the log's users, on a clock that ticks a millisecond an event."""

    def __init__(self, model: dts.Model) -> None:
        self.users, self.items = model.log.user_ids.to_pylist(), model.log.item_ids.to_pylist()
        self.now, self.ids, self.random = model.newest_event / SECOND + 1, count(), random.Random(0)

    def question(self, candidates: int, history: bool = False) -> dict[str, Any]:
        user, items = self.random.choice(self.users), self.random.choices(self.items, k=candidates)
        question = {"user_id": user, "items": items, "timestamp": self.now + 1}
        if history:
            question["history"] = [
                {"item_id": item, "timestamp": self.now - 600 * age}
                for age, item in enumerate(self.random.choices(self.items, k=100))
            ]
        return question

    def events(self, size: int) -> list[dict[str, Any]]:
        self.now += size / 1000
        return [
            {
                "user_id": self.random.choice(self.users),
                "item_id": self.random.choice(self.items),
                "timestamp": self.now - self.random.random(),
                "event_id": next(self.ids),
            }
            for _ in range(size)
        ]


def report(name: str, figure: str) -> None:
    print(f"{name:<54}{figure}", flush=True)


def latencies(seconds: list[float]) -> str:
    median, p99 = np.percentile(seconds, [50, 99]) * 1e3
    return f"median {median:.2f} ms, p99 {p99:.2f} ms"


def in_python(model: dts.Model, folder: Path, seconds: float, event_counts: list[int]) -> None:
    def median(make: Callable[[], Any], use: Callable[[Any], Any]) -> float:
        taken, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            argument, started = make(), time.perf_counter()
            use(argument)
            taken.append(time.perf_counter() - started)
        return statistics.median(taken)

    def score(question: dict[str, Any]) -> None:
        scorer.score(*(question[name] for name in ("user_id", "items", "timestamp")))

    def after_an_event() -> dict[str, Any]:
        scorer.add(traffic.events(1))
        return traffic.question(50)

    traffic = Traffic(model)
    with dts.LiveScorer(model) as scorer:
        for size in 50, 500:
            taken = median(lambda size=size: traffic.question(size), score)
            report(f"Python: {size} candidates", f"{taken * 1e3:.2f} ms")
        taken = median(lambda: traffic.events(1), scorer.add)
        report("Python: one event, no state folder", f"{taken * 1e6:.0f} µs")
        taken = median(after_an_event, score)
        report("Python: 50 candidates, just after an event", f"{taken * 1e3:.2f} ms")

    for event_count in event_counts:
        with dts.LiveScorer(model, folder / "piles") as scorer:
            taken, before = 0.0, scorer.stored
            while scorer.stored < event_count:
                events, started = traffic.events(1000), time.perf_counter()
                scorer.add(events)
                taken += time.perf_counter() - started
        started = time.perf_counter()
        with dts.LiveScorer(model, folder / "piles") as scorer:
            restart = time.perf_counter() - started
            scoring = median(lambda: traffic.question(50), score)
        report(
            f"Python: up to {event_count:,} events on disk, 1,000 a call",
            f"{taken / (event_count - before) * 1e6:.1f} µs an event, "
            f"restart {restart * 1e3:.0f} ms, then 50 candidates {scoring * 1e3:.2f} ms",
        )


@contextmanager
def server(folder: Path, threads: int) -> Iterator[int]:
    """A `dts serve` process. Yields its port."""
    options = ["--port", "0", "--state", "state", "--threads", str(threads)]
    with subprocess.Popen(
        [sys.executable, "-m", "deeptimestream", "serve", "model", *options],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name != "DTS_TOKEN"},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            for line in process.stderr:
                if found := re.search(r"http://\S+:(\d+)", line):
                    yield int(found[1])
                    break
                print(line, end="", file=sys.stderr)
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


@asynccontextmanager
async def connection(port: int) -> AsyncIterator[Call]:
    """Bare HTTP/1.1 with keep-alive: a full client would take more of the cores than the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def call(path: str, payload: object = None) -> tuple[int, bytes]:
        method, body = ("GET", "") if payload is None else ("POST", json.dumps(payload))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        answer = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"content-length: (\d+)", answer)[1])
        return int(answer[9:12]), await reader.readexactly(length)

    try:
        yield call
    finally:
        writer.close()


async def load(
    port: int, clients: int, seconds: float, request: Callable[[], tuple[str, object]]
) -> tuple[list[float], Counter[int], int]:
    """Each request's latency, the count of each status, and the events that were acknowledged."""
    taken, statuses, receipts, end = [], Counter(), [], time.perf_counter() + seconds

    async def client() -> None:
        async with connection(port) as call:
            while time.perf_counter() < end:
                (path, payload), started = request(), time.perf_counter()
                status, body = await call(path, payload)
                taken.append(time.perf_counter() - started)
                statuses[status] += 1
                if path == "/v1/events" and status == 200:
                    receipts.append(json.loads(body)["accepted"])

    await asyncio.gather(*(client() for _ in range(clients)))
    return taken, statuses, sum(receipts)


async def watch(port: int, seconds: float) -> tuple[list[float], list[float]]:
    """The latencies of /healthz, and the server's resident megabytes, where the system tells."""
    taken, memory, end = [], [], time.perf_counter() + seconds
    async with connection(port) as call:
        while (started := time.perf_counter()) < end:
            await call("/healthz")
            taken.append(time.perf_counter() - started)
            _, metrics = await call("/metrics")
            found = re.search(rb"\nprocess_resident_memory_bytes (\S+)", metrics)
            memory.append(float(found[1]) / 1e6 if found else np.nan)
            await asyncio.sleep(0.25)
    return taken, memory


async def over_http(port: int, traffic: Traffic, seconds: float, mixed_seconds: float) -> int:
    for name, clients, question in (
        ("500 candidates", 1, lambda: traffic.question(500)),
        ("500 candidates, 8 clients", 8, lambda: traffic.question(500)),
        ("500 candidates, the caller's history", 1, lambda: traffic.question(500, history=True)),
        ("50 candidates", 1, lambda: traffic.question(50)),
        ("50 candidates, 8 clients", 8, lambda: traffic.question(50)),
    ):
        taken, statuses, _ = await load(
            port, clients, seconds, lambda q=question: ("/v1/score", q())
        )
        assert set(statuses) == {200}, statuses
        report(f"HTTP: {name}", f"{latencies(taken)}, {len(taken) / seconds:,.0f} requests/s")

    def mixed() -> tuple[str, object]:
        if traffic.random.random() < 0.5:
            return "/v1/events", {"events": traffic.events(10)}
        return "/v1/score", traffic.question(50)

    (taken, statuses, acknowledged), (health, memory) = await asyncio.gather(
        load(port, CLIENTS, mixed_seconds, mixed), watch(port, mixed_seconds)
    )
    report(
        f"HTTP: {CLIENTS} clients, half sending 10 events, {mixed_seconds:g} s",
        f"{latencies(taken)}, {len(taken) / mixed_seconds:,.0f} requests/s",
    )
    report("  statuses", str(dict(statuses)))
    report("  /healthz", latencies(health))
    quarters = np.quantile(np.arange(len(memory)), np.linspace(0, 1, 5)).astype(int)
    report("  resident MB, at each quarter", ", ".join(f"{memory[at]:.0f}" for at in quarters))
    return acknowledged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="din")
    parser.add_argument("--dynamics", default="jump")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="as for dts serve")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement over HTTP")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    size, seconds, mixed_seconds, event_counts = (
        LONG_HISTORIES,
        options.seconds,
        6 * options.seconds,
        [10**5, 10**6],
    )
    if options.quick:
        size = size | {"users": 100, "items": 2_000, "events": 20_000}
        seconds, mixed_seconds, event_counts = 0.5, 3.0, [10_000, 60_000]
    log = dts.simulate(**size).log
    model = dts.train(
        log, base=options.base, dynamics=options.dynamics, epochs=0, refit=False, progress=False
    )
    print(f"{options.base}, {options.dynamics}: {len(log):,} events, {len(log.item_ids):,} items")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save(folder / "model")
        with server(folder, options.threads) as port:
            acknowledged = asyncio.run(over_http(port, Traffic(model), seconds, mixed_seconds))
        stored = len(stored_events(folder / "state"))
        report("  events acknowledged, and on disk", f"{acknowledged:,}, {stored:,}")
        in_python(model, folder, seconds / 5, event_counts)


if __name__ == "__main__":
    main()
