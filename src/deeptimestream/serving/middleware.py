"""What every HTTP request passes first: the token, the limits on its body, and the metrics."""

import asyncio
import hmac
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deeptimestream.serving.limits import Limits, RefusalError

_OPEN = frozenset({"/healthz", "/docs", "/openapi.json"})
_MEASURED = frozenset({"/v1/score", "/v1/rank", "/v1/events", "/healthz", "/metrics"})
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def refusal(status: int, message: str) -> JSONResponse:
    detail = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"detail": detail}, status, _HEADERS.get(status))


class RequestGuard:
    def __init__(
        self, app: ASGIApp, token: str | None, limits: Limits, metrics: CollectorRegistry
    ) -> None:
        self._app, self._token, self._limits = app, token, limits
        self._requests = Counter("dts_requests", "Requests.", ["route", "status"], registry=metrics)
        self._seconds = Histogram(
            "dts_request_seconds", "Time to answer.", ["route"], buckets=_BUCKETS, registry=metrics
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        try:
            request = Request(scope, receive)
            if scope["path"] not in _OPEN:
                self._authorise(request.headers)
            body = await self._body(request)
            await self._app(scope, replay, note_status)
        except RefusalError as error:
            await refusal(error.status, str(error))(scope, receive, note_status)
        except ClientDisconnect:
            status = 499
        finally:
            route = scope["path"] if scope["path"] in _MEASURED else "other"
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.perf_counter() - started)

    def _authorise(self, headers: Headers) -> None:
        if self._token is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode())
        if not (matches and scheme.lower() == "bearer"):
            raise RefusalError(401, "Send the server's token, as 'Authorization: Bearer TOKEN'.")

    async def _body(self, request: Request) -> bytes:
        if request.method != "POST":
            return b""
        limits, body = self._limits, bytearray()
        limits.check("body_bytes", int(request.headers.get("content-length", 0)), "bytes")
        try:
            async with asyncio.timeout(limits.wait_seconds):
                async for chunk in request.stream():
                    body += chunk
                    limits.check("body_bytes", len(body), "bytes")
        except TimeoutError:
            message = f"The seconds taken to send the body passed {limits.named('wait_seconds')}."
            raise RefusalError(408, message) from None
        return bytes(body)
