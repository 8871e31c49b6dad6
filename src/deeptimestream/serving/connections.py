"""The limits on a connection that uvicorn has no setting for, added to its httptools protocol."""

import asyncio
import sys
from collections import OrderedDict
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from deeptimestream.serving.limits import Limits
from deeptimestream.serving.middleware import refusal

MOST_CONNECTIONS = 4096


def room_for_connections() -> int:
    """Raise the limit on open files if it is low. Connections get half, and the state the rest."""
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(hard, 2 * MOST_CONNECTIONS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    return files // 2


def limited_protocol(limits: Limits, room: int) -> type[asyncio.Protocol]:
    """For one server's `http` setting. Past `room` connections, a new one replaces an idle one."""

    class Connection(HttpToolsProtocol):
        _header_bytes = 0  # since the parser last gave anything to the app, so trailers count too
        _cutoff: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(oldest_first) >= room and (
                idle := next((each for each in oldest_first if each._waits_for_client), None)
            ):
                idle._drop()
            oldest_first[self] = None
            self._start_cutoff()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            oldest_first.pop(self, None)
            self._cancel_cutoff()

        def data_received(self, data: bytes) -> None:
            # httptools keeps a header to itself until it ends, so it is fed no more than may fit.
            while data and not self.transport.is_closing():
                fits = limits.header_bytes - self._header_bytes
                part, data = data[:fits], data[fits:]
                self._header_bytes += len(part)
                super().data_received(part)
                if self._header_bytes >= limits.header_bytes:
                    self._refuse_headers()
            # Any byte stops uvicorn's keep-alive timer, and only a response starts it again.
            if not (self._answering or self.timeout_keep_alive_task):
                self._start_cutoff()

        def on_headers_complete(self) -> None:
            super().on_headers_complete()
            self._header_bytes = 0
            self._cancel_cutoff()
            oldest_first.move_to_end(self)

        def on_body(self, body: bytes) -> None:
            super().on_body(body)
            self._header_bytes = 0

        def on_message_complete(self) -> None:
            super().on_message_complete()
            self._header_bytes = 0
            if not self._answering:  # it was refused before its body had ended
                self._cancel_cutoff()
                self.timeout_keep_alive_task = self.loop.call_later(
                    self.timeout_keep_alive, self.timeout_keep_alive_handler
                )

        @property
        def _answering(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        @property
        def _waits_for_client(self) -> bool:
            return not self._answering or self.cycle.more_body or self.flow.write_paused

        def _start_cutoff(self) -> None:
            self._cutoff = self._cutoff or self.loop.call_later(limits.wait_seconds, self._drop)

        def _cancel_cutoff(self) -> None:
            if self._cutoff:
                self._cutoff.cancel()
                self._cutoff = None

        def _drop(self) -> None:
            oldest_first.pop(self, None)
            self.transport.abort()

        def _refuse_headers(self) -> None:
            if not (self._answering or self.transport.is_closing()):
                answer = refusal(431, f"The headers' bytes passed {limits.named('header_bytes')}.")
                fields = b"".join(b"%b: %b\r\n" % field for field in answer.raw_headers)
                head = STATUS_LINE[431] + fields + b"connection: close\r\n\r\n"
                self.transport.write(head + answer.body)
            self.transport.close()

    oldest_first: OrderedDict[Connection, None] = OrderedDict()
    return Connection
