"""The commands for a running system: `dts serve` and `dts events`."""

from pathlib import Path
from typing import Annotated

import typer

from deeptimestream.cli.models import ModelFolder
from deeptimestream.cli.output import note, show_json
from deeptimestream.cli.reading import JsonFlag
from deeptimestream.cli.settings import Device, Threads
from deeptimestream.errors import missing_extra
from deeptimestream.serving.limits import Limits


def _limit(meaning: str, least: float = 1) -> typer.models.OptionInfo:
    return typer.Option(min=least, metavar="N", help=meaning, rich_help_panel="Limits")


def serve(
    folder: ModelFolder,
    host: Annotated[
        str, typer.Option(help="Address to listen on. Any but loopback needs --token.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on; 0 picks a free one.")
    ] = 8000,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder that keeps events across restarts."),
    ] = None,
    token: Annotated[
        str | None,
        typer.Option(envvar="DTS_TOKEN", help="The bearer token that callers must send."),
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
    max_body_bytes: Annotated[int, _limit("Size of a request's body.")] = Limits.body_bytes,
    max_candidates: Annotated[
        int, _limit("Items to score or return in one request.")
    ] = Limits.candidates,
    max_history: Annotated[
        int, _limit("Events in the history sent with a request.")
    ] = Limits.history,
    max_events: Annotated[int, _limit("Events posted in one request.")] = Limits.events,
    max_waiting: Annotated[int, _limit("Requests waiting in each queue.")] = Limits.waiting,
    max_wait_seconds: Annotated[
        float, _limit("Time for a request to wait in a queue, or to arrive.", 0.001)
    ] = Limits.wait_seconds,
    max_header_bytes: Annotated[int, _limit("Size of a request's headers.")] = Limits.header_bytes,
    max_idle_seconds: Annotated[
        int, _limit("Time that an idle connection stays open.")
    ] = Limits.idle_seconds,
) -> None:
    """Serve a model over HTTP: score requests, and accept live events."""
    from deeptimestream.model.model import load
    from deeptimestream.ops.threads import set_own_threads, thread_count

    try:
        from deeptimestream.serving import server
    except ModuleNotFoundError:
        raise missing_extra("Serving", "serve") from None

    threads = thread_count(threads)
    set_own_threads(1)  # for the event loop; scoring has threads of its own
    limits = Limits(
        max_body_bytes,
        max_candidates,
        max_history,
        max_events,
        max_waiting,
        max_wait_seconds,
        max_header_bytes,
        max_idle_seconds,
    )
    with server.bind(host, port, token) as listener:
        server.serve(load(folder, device), listener, state, token, limits, note, threads)


def events(
    state: Annotated[Path, typer.Argument(help="The --state folder of a server.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv or .parquet file to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a server's events as a log, for `dts update`. The server may be running."""
    from deeptimestream.reading.formats.writing import check_table_output, write_table
    from deeptimestream.serving.journal import stored_events
    from deeptimestream.storage.outputs import locked

    check_table_output(out, [state])
    with locked(out):
        table = stored_events(state)
        write_table(table, out)
    if as_json:
        show_json({"rows": len(table), "out": str(out)})
    note(f"Wrote {len(table):,} events to {out}.")
