import csv
import json
import resource
import shutil
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training.processes import SMALL, run, scores, start, wait_for_checkpoint, write_log

import deeptimestream as dts
from deeptimestream.sampling import sampler
from deeptimestream.training import loop
from deeptimestream.training.checkpoints import Checkpoints

LOG = dts.simulate(users=60, items=40, events=1_500).log
QUICK = {"base": "dnn", "epochs": 2, "refit": False, "progress": False}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in the other processes: the number of threads changes how sums are rounded."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def unstopped(tmp_path_factory, one_thread):
    folder = tmp_path_factory.mktemp("unstopped")
    run("train", write_log(folder / "events"), "--out", folder / "model", *SMALL, "--resume")
    return folder


def fill_disk(process):
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        pytest.param(lambda process: process.kill(), -signal.SIGKILL, id="kill -9"),
        pytest.param(lambda process: process.send_signal(signal.SIGINT), 130, id="Ctrl-C"),
        pytest.param(lambda process: process.terminate(), -signal.SIGTERM, id="SIGTERM"),
        pytest.param(
            fill_disk,
            2,
            id="full disk",
            marks=pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux"),
        ),
    ],
)
def test_a_stopped_run_spares_the_old_model_and_resumes_exactly(unstopped, tmp_path, stop, status):
    out = shutil.copytree(unstopped / "model", tmp_path / "model")
    command = "train", unstopped / "events", "--out", out, *SMALL
    # A shell that runs the tests in the background has Ctrl-C ignored, which children inherit.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(*command, "--checkpoint-every", 7)
    signal.signal(signal.SIGINT, handler)
    wait_for_checkpoint(process, out)
    stop(process)
    errors = process.communicate()[1]
    assert process.returncode == status
    assert "Traceback" not in errors
    assert status == -signal.SIGKILL or "--resume" in errors
    assert status == -signal.SIGKILL or not list(tmp_path.rglob(".*"))
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.glob("*.run/checkpoint-*"))
    old = dts.load(out).metrics["train"]
    assert old["resumed_at_step"] == 0

    resumed = json.loads(run(*command, "--resume", "--json").stdout)["train"]
    assert resumed["resumed_at_step"] > 0
    assert resumed["samples"] == old["samples"]
    assert scores(out) == scores(unstopped / "model")
    assert list(tmp_path.iterdir()) == [out]
    assert not list(out.glob(".*"))


def stop_after(monkeypatch, checkpoints):
    save, left = Checkpoints.save, iter(range(checkpoints - 1))

    def save_and_count(self, state):
        save(self, state)
        if next(left, None) is None:
            monkeypatch.setattr(Checkpoints, "save", save)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_count)


@pytest.mark.parametrize("checkpoints", [2, 4, 6, 7])
def test_every_stage_resumes_to_the_same_weights(tmp_path, monkeypatch, checkpoints):
    options = QUICK | {"base": "din", "refit": True}
    expected = dts.train(LOG, **options)
    options |= {"run_folder": tmp_path, "checkpoint_every": 8, "resume": True}
    stop_after(monkeypatch, checkpoints)
    with pytest.raises(KeyboardInterrupt):
        dts.train(LOG, **options)
    resumed = dts.train(LOG, **options)
    assert resumed.metrics["test"] == expected.metrics["test"]
    assert [e.loss for e in resumed.record.curve] == [e.loss for e in expected.record.curve]
    torch.testing.assert_close(
        resumed.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0
    )


def test_work_that_is_done_is_not_repeated(tmp_path, monkeypatch):
    first = dts.train(LOG, run_folder=tmp_path, **QUICK)
    monkeypatch.delattr(loop._Loop, "run_epoch")
    again = dts.train(LOG, run_folder=tmp_path, resume=True, **QUICK)
    assert again.metrics["test"] == first.metrics["test"]


def test_resuming_refuses_another_run_or_a_damaged_checkpoint(tmp_path):
    options = QUICK | {"run_folder": tmp_path, "resume": True}
    dts.train(LOG, **options)
    with pytest.raises(dts.InputError, match="had seed = 0, and this one has 1"):
        dts.train(LOG, seed=1, **options)
    other = dts.simulate(users=60, items=40, events=1_500).log
    other.item[700] = (other.item[700] + 1) % 40
    with pytest.raises(dts.InputError, match="other data"):
        dts.train(other, **options)
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(dts.InputError, match="damaged"):
        dts.train(LOG, **options)
    assert dts.train(LOG, **options | {"resume": False}).metrics["train"]["resumed_at_step"] == 0


def test_a_zeroed_page_in_a_checkpoint_is_noticed(tmp_path):
    dts.train(LOG, run_folder=tmp_path, **QUICK)
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    with checkpoint.open("r+b") as file:
        file.seek(-8192, 2)
        file.write(bytes(4096))
    with pytest.raises(dts.InputError, match="damaged"):
        dts.train(LOG, run_folder=tmp_path, resume=True, **QUICK)


def test_another_devices_plan_is_refused_and_naming_the_batch_size_resumes(tmp_path, monkeypatch):
    expected = dts.train(LOG, **QUICK).metrics
    options = QUICK | {"run_folder": tmp_path, "checkpoint_every": 8, "resume": True}
    stop_after(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        dts.train(LOG, **options)
    monkeypatch.setattr(sampler.BatchSampler, "_default_batch_size", lambda *_: 300)
    size = expected["train"]["batch_size"]
    with pytest.raises(dts.InputError, match=f"had batch_size = {size}, and this one has 300"):
        dts.train(LOG, **options)
    resumed = dts.train(LOG, batch_size=size, **options).metrics
    assert (resumed["train"]["resumed_at_step"], resumed["test"]) == (8, expected["test"])


def test_a_setting_that_a_checkpoint_lacks_had_its_default(tmp_path):
    dts.train(LOG, run_folder=tmp_path, **QUICK)
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    with safe_open(checkpoint, "pt") as file:
        notes = file.metadata()
    identity = json.loads(notes["identity"])
    del identity[0]["patience"]
    save_file(load_file(checkpoint), checkpoint, notes | {"identity": json.dumps(identity)})
    options = QUICK | {"run_folder": tmp_path, "resume": True}
    with pytest.raises(dts.InputError, match="had patience = 3, and this one has 4"):
        dts.train(LOG, patience=4, **options)
    assert dts.train(LOG, **options).metrics["train"]["resumed_at_step"] > 0


def test_curves_grow_within_epochs_and_a_resumed_run_repeats_no_point(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECK_EVERY", 5)
    options = QUICK | {
        "train_negatives": 1,
        "run_folder": tmp_path,
        "tensorboard": tmp_path / "board",
        "resume": True,
    }
    stop_after(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        dts.train(LOG, checkpoint_every=11, **options)
    so_far = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    assert 0 < float(so_far[0]["epoch"]) < 1 < float(so_far[-1]["epoch"])

    model = dts.train(LOG, **options)
    model.save(tmp_path / "model")
    expected = [epoch.valid["gauc"] for epoch in model.record.curve]
    for file in (tmp_path / "curves.csv", tmp_path / "model" / "curves.csv"):
        rows = csv.DictReader(file.read_text().splitlines())
        assert [float(row["valid_gauc"]) for row in rows if row["valid_gauc"]] == expected
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [point.value for point in board.Scalars("valid/gauc")] == pytest.approx(expected)
