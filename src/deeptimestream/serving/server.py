"""The server process: its address, its state folder, its start and its end."""

import gc
import ipaddress
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from deeptimestream.errors import InputError
from deeptimestream.model.model import Model
from deeptimestream.serving.app import create_app
from deeptimestream.serving.connections import limited_protocol, room_for_connections
from deeptimestream.serving.limits import Limits
from deeptimestream.serving.scorer import LiveScorer

SHUTDOWN_SECONDS = 20  # for the requests in flight
Note = Callable[[str], None]


def bind(host: str, port: int, token: str | None) -> socket.socket:
    """Claim the address. Connections are refused until `serve` is ready for them."""
    if token is not None and not (token.isascii() and token.isprintable() and token.strip()):
        raise InputError("The token must be printable ASCII, such as `openssl rand -hex 32` gives.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"Other machines can reach {host}, so it needs a token. Set DTS_TOKEN to a secret, "
                "or leave out --host."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port."
        ) from None
    return listener


def serve(
    model: Model,
    listener: socket.socket,
    state: Path | None,
    token: str | None,
    limits: Limits,
    note: Note,
    threads: int = 1,
) -> None:
    """Answer until SIGINT or SIGTERM, then finish the requests in flight and save a snapshot."""
    for stop in signal.SIGINT, signal.SIGTERM:  # uvicorn raises them again once it has stopped
        signal.signal(stop, lambda *_: sys.exit(0))
    with _temporary(model, note) if state is None else LiveScorer(model, state) as scorer:
        app = create_app(scorer, token and token.strip(), limits, state is not None, threads)
        config = configure(app, limits, room_for_connections())
        config.load()
        gc.collect()
        gc.freeze()  # or each full collection would walk all of PyTorch, in someone's request
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        note(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        uvicorn.Server(config).run([listener])


def configure(app: ASGIApp, limits: Limits, connections: int) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=limited_protocol(limits, connections),
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=limits.idle_seconds,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )


@contextmanager
def _temporary(model: Model, note: Note) -> Iterator[LiveScorer]:
    """A scorer in a fresh state folder, which is removed only if no event came."""
    folder = Path(tempfile.mkdtemp(prefix="dts-state-"))
    note(f"No --state, so events go to {folder}, and a restart will not read them by itself.")
    scorer = LiveScorer(model, folder)
    try:
        yield scorer
    finally:
        scorer.close()
        if scorer.stored:
            note(f"{scorer.stored:,} events are kept. To carry on from them: --state {folder}")
        else:
            shutil.rmtree(folder)
