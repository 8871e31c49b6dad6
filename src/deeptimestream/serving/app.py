"""The HTTP routes: a thin layer over a `LiveScorer`."""

import asyncio
import logging
import sqlite3
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json

from deeptimestream.errors import InputError
from deeptimestream.reading.live import EventBatch
from deeptimestream.reading.passthrough import score_columns
from deeptimestream.serving import messages
from deeptimestream.serving.cores import Cores, Task
from deeptimestream.serving.limits import Limits, RefusalError
from deeptimestream.serving.middleware import RequestGuard, refusal
from deeptimestream.serving.queues import BoundedQueue
from deeptimestream.serving.scorer import LiveScorer, Receipt
from deeptimestream.units import SECOND

# Work past these sizes has a queue of its own, so that it holds up no brief request.
BRIEF_PAIRS = 100_000  # of a candidate and a click in its history
BRIEF_RECORDS = 500
COMMIT_GROUP = 64  # requests that may share one write to the disk

logger = logging.getLogger(__name__)


def create_app(
    scorer: LiveScorer,
    token: str | None = None,
    limits: Limits = Limits(),  # noqa: B008
    durable: bool = True,
    threads: int = 1,
) -> FastAPI:
    """The ASGI app. /healthz reports `durable`: whether events survive a restart.

    Requests are scored on up to `threads` cores.
    """
    refused: dict[int | str, Any] = {code: {"model": messages.Refusal} for code in ("4XX", 503)}
    app = FastAPI(
        title="Deep Time-Stream",
        version=version("deep-time-stream"),
        redoc_url=None,
        responses=refused,
        exception_handlers={InputError: _bad_input, RequestValidationError: _bad_shape},
    )

    async def commit(batches: list[EventBatch]) -> list[Receipt | InputError]:
        try:
            return await asyncio.to_thread(scorer.commit, batches)
        except sqlite3.Error as error:
            logger.error("Cannot store events: %s", error)
            raise RefusalError(503, f"Cannot store events ({error}). Send them again.") from error

    cores = Cores(threads)
    brief, long = BoundedQueue(cores.brief, limits, 1, cores.room), BoundedQueue(cores.long, limits)
    reading = BoundedQueue(_on_a_thread, limits)
    writing = BoundedQueue(commit, limits, COMMIT_GROUP)
    metrics = _metrics(scorer, {"brief": brief, "long": long, "read": reading, "write": writing})
    taken = prometheus.Counter("dts_events", "Events received.", ["outcome"], registry=metrics)
    app.add_middleware(RequestGuard, token=token, limits=limits, metrics=metrics)

    def queue_for(candidates: int, history: list[Any] | None) -> BoundedQueue[Task, Any]:
        records, pairs = len(history or ()), candidates * scorer.model.settings.max_history
        limits.check("history", records, "events of history")
        return brief if pairs <= BRIEF_PAIRS and records <= BRIEF_RECORDS else long

    @app.post("/v1/score", response_model=messages.Scores)
    async def score(request: messages.ScoreRequest) -> Response:
        """Score items for one user, from the events strictly before `timestamp`."""
        limits.check("candidates", len(request.items), "candidates")
        objective = scorer.model.schema.objectives[scorer.model.objective(request.target)]
        scores = await queue_for(len(request.items), request.history).submit(
            lambda: scorer.score_all(
                request.user_id,
                request.items,
                request.timestamp,
                request.context,
                request.history,
                request.profile,
            )
        )
        each = {name: c for name, c in score_columns(scores).items() if name != "score"}
        return _json({n: c.tolist() for n, c in ({"scores": scores[objective]} | each).items()})

    @app.post("/v1/rank", response_model=messages.Ranking)
    async def rank(request: messages.RankRequest) -> Response:
        """The best items among all those with an event before `timestamp`."""
        limits.check("candidates", request.top, "top items")
        best = await queue_for(scorer.known_items, request.history).submit(
            lambda: scorer.rank(
                request.user_id,
                request.timestamp,
                request.top,
                request.context,
                request.history,
                request.profile,
                request.target,
            )
        )
        return _json({"items": [item for item, _ in best], "scores": [value for _, value in best]})

    @app.post("/v1/events", response_model=messages.Acknowledgement)
    async def events(request: messages.EventsRequest) -> Response:
        """Take all the events or none. Once acknowledged, they are on disk and in every score."""
        limits.check("events", len(request.events), "events")
        if len(request.events) <= BRIEF_RECORDS:
            batch = scorer.reader.event_batch(request.events)
        else:
            batch = await reading.submit(lambda: scorer.reader.event_batch(request.events))
        if isinstance(answer := await writing.submit(batch), InputError):
            raise answer
        receipt = answer._asdict()
        for outcome in "accepted", "upgraded", "repeated", "filtered":
            taken.labels(outcome).inc(receipt[outcome])
        return _json(receipt)

    @app.get("/healthz")
    async def health() -> messages.Health:
        """The time of the newest event trained on, and of the newest event received."""
        return {
            "status": "ok",
            "training_cutoff": _iso(scorer.model.learned_until),
            "newest_event": _iso(scorer.newest_event),
            "stored_events": scorer.stored,
            "durable": durable,
        }

    @app.get("/metrics", response_class=Response)
    async def measurements() -> Response:
        """In the text format of Prometheus."""
        text = prometheus.generate_latest(metrics)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


async def _on_a_thread(jobs: list[Task]) -> list[Any]:
    return [await asyncio.to_thread(job) for job in jobs]


def _metrics(
    scorer: LiveScorer, queues: dict[str, BoundedQueue[Any, Any]]
) -> prometheus.CollectorRegistry:
    metrics = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=metrics)
    waiting = prometheus.Gauge("dts_waiting_requests", "Queued.", ["queue"], registry=metrics)
    for name, queue in queues.items():
        waiting.labels(name).set_function(queue.__len__)
    for name, meaning, read in (
        ("stored_events", "Events and late clicks in the state.", lambda: scorer.stored),
        ("newest_event_timestamp_seconds", "Unix time.", lambda: scorer.newest_event / SECOND),
    ):
        prometheus.Gauge(f"dts_{name}", meaning, registry=metrics).set_function(read)
    return metrics


async def _bad_input(request: Request, error: InputError) -> Response:
    return refusal(422, str(error))


async def _bad_shape(request: Request, error: RequestValidationError) -> Response:
    if isinstance(error.body, bytes):
        return refusal(415, "Send JSON, with the header 'Content-Type: application/json'.")
    first = error.errors()[0]
    return refusal(422, f"{'.'.join(map(str, first['loc']))[:100]}: {first['msg']}.")


def _json(content: object) -> Response:
    return Response(to_json(content), media_type="application/json")


def _iso(time: int) -> str:
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time)).isoformat()
