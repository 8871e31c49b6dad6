import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
from serving.worlds import assert_same
from typer.testing import CliRunner

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.serving.server import bind


@contextmanager
def running(folder, *options, files=None):
    """A server process, a client of it, and what it said while starting."""
    command = [sys.executable, "-m", "deeptimestream", "serve", "model", "--port", "0", *options]
    if files:
        command = ["sh", "-c", f'ulimit -n {files} && exec "$@"', "sh", *command]
    environment = os.environ | {"TMPDIR": str(folder), "DTS_TOKEN": "secret"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            pending = ""
            while not (url := re.search(r"http://\S+", pending)):
                line = process.stderr.readline()
                assert line, pending
                pending += line
            headers = {"authorization": "Bearer secret"}
            with httpx.Client(base_url=url[0], headers=headers, trust_env=False) as client:
                yield process, client, pending
        finally:
            process.kill()


def test_acknowledged_events_survive_a_kill(impressions, tmp_path):
    world, acknowledged = impressions, set()
    world.model.save(tmp_path / "model")
    batches = [world.live[low : low + 10] for low in range(0, len(world.live), 10)]

    with running(tmp_path) as (process, client, pending):

        def send(batch):
            with suppress(httpx.TransportError):
                client.post("/v1/events", json={"events": batch}).raise_for_status()
                acknowledged.update(event["event_id"] for event in batch)
                if len(acknowledged) >= 300:
                    process.kill()

        assert client.get("/healthz").json()["durable"] is False
        with ThreadPoolExecutor(4) as senders:
            list(senders.map(send, batches))
        assert process.wait() == -signal.SIGKILL

    state, log = re.search(r"events go to (\S+),", pending)[1], str(tmp_path / "log.parquet")
    with running(tmp_path, "--state", state) as (process, client, _):
        assert CliRunner().invoke(app, ["events", state, "--out", log]).exit_code == 0
        kept = pq.read_table(log)["event_id"].to_pylist()
        assert acknowledged <= set(kept)
        with pytest.raises(dts.InputError, match="in use"):
            dts.LiveScorer(world.model, state)

        assert client.post("/v1/events", json={"events": world.live}).json()["repeated"] == len(
            kept
        )
        ask = {"items": world.items, "context": world.context}
        answers = [
            client.post("/v1/score", json=ask | {"user_id": user, "timestamp": time}).json()
            for user, time in world.questions
        ]
        scores = np.concatenate([answer["scores"] for answer in answers])
        assert_same(scores, world.predicted(world.model, world.live))

        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")
    assert any(Path(state, "snapshot").iterdir())


def test_more_silent_connections_than_files_leave_the_server_working(impressions, tmp_path):
    impressions.model.save(tmp_path / "model")
    with (
        running(tmp_path, "--max-wait-seconds", "60", files=128) as (process, client, _),
        ExitStack() as silent,
    ):
        for _ in range(400):
            silent.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
        assert client.get("/healthz").status_code == 200
        assert client.post("/v1/events", json={"events": impressions.live}).status_code == 200
        process.terminate()
        assert process.wait() == 0


def test_an_address_beyond_loopback_needs_a_token():
    with pytest.raises(dts.InputError, match="needs a token"):
        bind("0.0.0.0", 0, None)
    with pytest.raises(dts.InputError, match="printable ASCII"):
        bind("127.0.0.1", 0, " ")


def test_a_port_in_use_is_explained():
    with bind("127.0.0.1", 0, None) as first:
        first.listen()
        with pytest.raises(dts.InputError, match="Choose another"):
            bind("127.0.0.1", first.getsockname()[1], None)
