import json

import pyarrow.parquet as pq
import pytest
from training.processes import SMALL, free_port, scores, start, wait_for_checkpoint, write_log

import deeptimestream as dts
from deeptimestream.data.splits import TRAIN
from deeptimestream.training.plan import Plan


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    process = start(
        *("train", write_log(folder / "events"), "--out", folder / "model", *SMALL, "--json"),
        launcher=[*torchrun, f"--master-port={free_port()}"],
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return folder, json.loads(output)  # which fails if both have printed


def test_two_processes_share_the_samples_and_agree_on_the_weights(together):
    folder, metrics = together
    model = dts.load(folder / "model")
    assert Plan(model.dataset, model.settings, model.dataset.events(TRAIN)).steps % 2, "is uneven"
    alone = dts.train(folder / "events", progress=False, **model.settings.model_dump())
    assert metrics["train"]["samples"] == alone.metrics["train"]["samples"]
    assert metrics["test"]["gauc"] == pytest.approx(alone.metrics["test"]["gauc"], abs=0.03)
    # Half of the saved scores are the second process's, and the weights are the first's.
    tested = pq.read_table(folder / "model" / "test_predictions.parquet")
    assert model.predict(tested) == pytest.approx(scores(folder / "model"), abs=1e-5)
    assert model.evaluate(folder / "events") == pytest.approx(metrics["test"], abs=1e-5)


def test_a_lost_worker_stops_the_run_which_resumes_with_no_shared_disk(together, tmp_path):
    folder, outs = together[0], [tmp_path / node / "model" for node in "ab"]

    def start_both(*options):
        team = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [
            start("train", folder / "events", "--out", out, *SMALL, *options, RANK=rank, **team)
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
