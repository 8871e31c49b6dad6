"""Clients that misbehave, against a loopback server with small limits and a trivial app."""

import asyncio
import http.client
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
import uvicorn
from prometheus_client import CollectorRegistry
from starlette.responses import Response

from deeptimestream.serving.limits import Limits
from deeptimestream.serving.middleware import RequestGuard
from deeptimestream.serving.server import bind, configure

GET = b"GET /healthz HTTP/1.1\r\n\r\n"
POST = b"POST /healthz HTTP/1.1\r\n"
UNAUTHORISED = b"POST /v1/score HTTP/1.1\r\ncontent-length: 1000\r\n\r\n"


@contextmanager
def serving(room=100, app=Response(b"ok"), **changes):  # noqa: B008
    """A function that opens a connection and sends some bytes."""
    limits = Limits(**changes)
    config = configure(RequestGuard(app, "secret", limits, CollectorRegistry()), limits, room)
    config.lifespan = "off"
    server = uvicorn.Server(config)
    with bind("127.0.0.1", 0, None) as listener:
        listener.listen()
        address, thread = (
            listener.getsockname(),
            threading.Thread(target=server.run, args=[[listener]]),
        )
        thread.start()
        try:
            with ExitStack() as clients:

                def connect(data=b""):
                    client = clients.enter_context(socket.create_connection(address, timeout=10))
                    client.sendall(data)
                    return client

                assert answer(connect(GET))[0] == 200
                yield connect
        finally:
            server.should_exit = True
            thread.join()


def answer(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def is_closed(client):
    with suppress(ConnectionError):
        return client.recv(1) == b""
    return True


def test_headers_are_taken_up_to_the_limit_and_bodies_do_not_count():
    def request(size):
        return (POST + b"content-length: 5000\r\nx: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    with serving(header_bytes=1000) as connect:
        client = connect()
        for _ in range(3):
            client.sendall(request(1000) + b"b" * 5000)
            assert answer(client) == (200, b"ok")
        client.sendall(request(1001))
        status, body = answer(client)
        assert status == 431 and b"1,000 (--max-header-bytes)" in body and is_closed(client)


def test_what_never_ends_is_cut_off_at_the_limit():
    chunked = POST + b"transfer-encoding: chunked\r\n\r\n"
    with serving(header_bytes=1000, wait_seconds=60) as connect:
        for start, more in [
            (b"GET /", b"a"),
            (b"", b"\r\n"),
            (POST + b"x: ", b"a"),
            (POST, b"x: a\r\n"),
            (chunked + b"1;", b"a"),
            (chunked + b"0\r\n", b"trailer: a\r\n"),
        ]:
            client = connect(start + more * 3000)
            with suppress(ConnectionError):
                assert answer(client)[0] == 431
            assert is_closed(client)


def test_silent_and_dribbling_clients_are_dropped():
    with serving(wait_seconds=0.2) as connect:
        assert is_closed(connect())
        for first, start, more in [
            (b"", POST + b"x: ", b"a"),
            (GET, POST + b"x: ", b"a"),
            (GET, b"", b"\r\n"),
            (UNAUTHORISED, b"", b"a"),
        ]:
            client = connect(first)
            if first:
                answer(client)
            client.sendall(start)
            with pytest.raises(ConnectionError):
                for _ in range(500):
                    client.sendall(more)
                    time.sleep(0.02)


def test_a_connection_is_kept_alive_between_requests_until_its_own_limit():
    assert configure(None, Limits(), 1).timeout_keep_alive > 60
    with serving(wait_seconds=0.3, idle_seconds=2) as connect:
        served, refused = connect(GET), connect(UNAUTHORISED)
        assert (answer(served)[0], answer(refused)[0]) == (200, 401)
        refused.sendall(b"a" * 1000)
        time.sleep(0.6)
        for client in served, refused:
            client.sendall(GET)
            assert answer(client)[0] == 200
        assert is_closed(served) and is_closed(refused)


@pytest.mark.parametrize("sent", [b"", POST, POST + b"content-length: 9\r\n\r\n"])
def test_stalled_connections_make_way_and_one_being_answered_does_not(sent):
    started, release = threading.Event(), threading.Event()

    async def app(scope, receive, send):
        if scope["query_string"]:
            started.set()
            await asyncio.to_thread(release.wait, 10)
        await Response()(scope, receive, send)

    with serving(4, app, wait_seconds=60) as connect:
        slow = connect(b"GET /healthz?slow HTTP/1.1\r\n\r\n")
        started.wait(10)
        stalled = [connect(sent) for _ in range(20)]
        assert answer(connect(GET))[0] == 200
        assert all(map(is_closed, stalled[:10]))
        release.set()
        assert answer(slow)[0] == 200
