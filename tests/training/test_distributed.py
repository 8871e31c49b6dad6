import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from training.processes import SMALL, free_port, scores, start, wait_for_checkpoint, write_log

import deeptimestream as dts
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.start import spec_for

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    process = start(
        *("train", write_log(folder / "events"), "--out", folder / "model", *SMALL, "--json"),
        launcher=[*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"],
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return folder, json.loads(output)  # which fails if both have printed


def test_two_processes_share_the_samples_and_agree_on_the_weights(together):
    folder, metrics = together
    model = dts.load(folder / "model")
    alone = dts.train(folder / "events", progress=False, **model.settings.model_dump())
    assert metrics["train"]["samples"] == alone.metrics["train"]["samples"]
    assert metrics["test"]["gauc"] == pytest.approx(alone.metrics["test"]["gauc"], abs=0.03)
    # Half of the saved scores are the second process's, and the weights are the first's.
    tested = pq.read_table(folder / "model" / "test_predictions.parquet")
    assert model.predict(tested) == pytest.approx(scores(folder / "model"), abs=1e-5)
    assert model.evaluate(folder / "events") == pytest.approx(metrics["test"], abs=1e-5)


def test_gradients_are_summed_with_an_idle_process_and_no_thread_is_left():
    torchrun = [sys.executable, *TORCHRUN, "--nproc-per-node=3", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*torchrun, Path(__file__).with_name("three_ranks.py")], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("summed") == done.stdout.count("joined") == 3


@pytest.mark.parametrize("processes", [2, 3, 8])
def test_a_round_is_dealt_out_whole_and_evenly(processes):
    log = dts.simulate(users=400, items=60, events=8_000, user_skew=1.5).log
    dataset = Dataset(log, dts.Settings(batch_size=1024))
    sampler = BatchSampler(
        dataset, dataset.settings, spec_for(dataset, dataset.settings), dataset.events(TRAIN)
    )
    dealt, spreads = [], []
    for runs in sampler.epoch(1, processes):
        shares = sampler.shares(runs, processes)
        samples = [len(sampler.step(share, 0).label) for share in shares]
        dealt += shares
        spreads.append(np.ptp(samples) / np.mean(samples))
    assert sorted(np.concatenate(dealt)) == sorted(np.concatenate(sampler.epoch(1)))
    assert np.mean(spreads) < 0.1


@pytest.fixture
def join(monkeypatch):
    """`ProcessGroup.join` as the second of two processes, on a machine with mock GPUs."""

    def join(device, gpus=2, **environment):
        launch = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        for name, value in (launch | environment).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        return str(ProcessGroup.join(device).device)

    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("deeptimestream.training.distributed.group.atexit", mock.Mock())
    monkeypatch.setattr(
        "deeptimestream.training.distributed.group.dist", mock.Mock(is_initialized=bool)
    )
    return join


def test_each_process_takes_its_own_gpu(join):
    assert join("cuda", gpus=1) == "cuda:0"
    assert join("cuda:1") == "cuda:1"
    assert join("cpu", LOCAL_WORLD_SIZE="2") == "cpu"
    assert join("cuda", LOCAL_RANK="1") == join("cuda:1", LOCAL_RANK="1") == "cuda:1"
    assert join("cuda:1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1") == "cuda:1"


@pytest.mark.parametrize(
    ("device", "environment", "cause"),
    [
        ("cuda", {}, "LOCAL_RANK is not set"),
        ("cuda:0", {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "one GPU"),
        ("cpu", {"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ("cpu", {"RANK": "first"}, "whole number"),
        ("cpu", {"RANK": "2"}, "less than WORLD_SIZE"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(join, device, environment, cause):
    with pytest.raises(dts.InputError, match=cause):
        join(device, **environment)


def test_a_lost_worker_stops_the_run_which_resumes_with_no_shared_disk(together, tmp_path):
    folder, outs = together[0], [tmp_path / node / "model" for node in "ab"]

    def start_both(*options):
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [
            start("train", folder / "events", "--out", out, *SMALL, *options, RANK=rank, **group)
            for rank, out in zip("01", outs, strict=True)
        ]

    leader, worker = start_both("--checkpoint-every", 5)
    wait_for_checkpoint(leader, outs[0])
    worker.kill()
    worker.communicate()
    assert "was lost" in leader.communicate()[1]
    assert leader.returncode == 2

    leader, worker = start_both("--resume", "--json")
    assert json.loads(leader.communicate()[0])["train"]["resumed_at_step"] > 0
    assert worker.communicate()[0] == ""
    assert worker.returncode == 0
    assert scores(outs[0]) == scores(folder / "model")
    assert not list(outs[1].parent.iterdir())
