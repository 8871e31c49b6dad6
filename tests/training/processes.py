"""Running `dts` in this process and in others."""

import os
import socket
import subprocess
import sys
import time

import pyarrow.parquet as pq
from typer.testing import CliRunner

import deeptimestream as dts
from deeptimestream.cli import app

SMALL = ["--base=dnn", "--epochs=2", "--train-negatives=1", "--batch-size=91", "--no-refit"]


def write_log(folder):
    dts.simulate(users=120, items=60, events=4_000).write_parquet(folder)
    return folder


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def start(*arguments, launcher=(), **environment):
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "deeptimestream", *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def wait_for_checkpoint(process, out):
    while not list(out.parent.glob(f"{out.name}.run/checkpoint-*")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def scores(model):
    return pq.read_table(model / "test_predictions.parquet")["score"].to_pylist()
