"""A process for each core takes the step that one process would take on the same shares."""

import copy
import os
import signal
import sys

import numpy as np
import pytest
import torch
from device.stand_in import model_of, sampler_of
from tiny import clubs
from torch.testing import assert_close

import deeptimestream as dts
from deeptimestream.features.counter import Counter
from deeptimestream.ops import threads
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.training.distributed.gradients import running_statistics
from deeptimestream.training.steps.workers import WorkerSteps
from deeptimestream.training.trainer import Trainer

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="workers are forked"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="earlier tests have run autograd"),
]
RUN = {"base": "dnn", "batch_size": 768, "epochs": 2, "threads": 3, "progress": False}


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    """The children of each set of workers, on a machine with cores for them."""
    found, enter = [], WorkerSteps.__enter__

    def noted(workers):
        found.append(enter(workers)._forks._children)
        return workers

    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(WorkerSteps, "__enter__", noted)
    return found


def weights_of(model):
    return model.network.state_dict()


@pytest.mark.parametrize(("name", "count"), [("clicks", 2), ("ads", 3), ("crosses", 40)])
def test_steps_are_those_of_the_shares_means(name, count):
    sampler = sampler_of(model := model_of(name), batch_size=300)
    ours, theirs = (Trainer(copy.deepcopy(model.network), 9, 300) for _ in range(2))
    rounds = sampler.epoch(1)[:3]
    with WorkerSteps(ours, sampler, count) as workers:
        for number, (loss, samples) in enumerate(workers.gradients(rounds, 0, 7)):
            shares = [runs for runs in sampler.shares(rounds[number], count) if len(runs)]
            steps = [sampler.step(runs, 7 + number) for runs in shares]
            assert samples == sum(len(step.label) for step in steps)
            twins, expected = [copy.deepcopy(theirs) for _ in steps], 0
            for twin, step in zip(twins, steps, strict=True):
                part = len(step.label) / samples
                expected += part * twin.backward(step)
                for total, own in zip(
                    theirs.network.parameters(), twin.network.parameters(), strict=True
                ):
                    total.grad = (
                        own.grad * part if total.grad is None else total.grad + own.grad * part
                    )
            parts = [len(step.label) / samples for step in steps]
            for kept, *own in zip(
                *(running_statistics(t.network) for t in (theirs, *twins)), strict=True
            ):
                kept.copy_(sum(map(torch.mul, own, parts)))
            assert_close(loss, expected)
            dense = [[p.grad for p in t.network.dense_parameters()] for t in (ours, theirs)]
            assert_close(*dense, rtol=1e-3, atol=1e-5)
            for mine, other in zip(*dense, strict=True):  # Adam would blow rounding errors up
                other.copy_(mine)
            ours.update(), theirs.update()
            assert_close(weights_of(ours), weights_of(theirs), rtol=1e-3, atol=1e-4)


def test_a_run_learns_repeats_itself_and_leaves_no_process(forked):
    first, second = (dts.train(clubs(), **RUN) for _ in range(2))
    assert list(map(len, forked)) == [3] * 4  # each run trains, and then refits
    assert first.metrics["test"]["gauc"] > 0.75
    assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)
    for child in np.ravel(forked):
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    whole, update = dts.train(clubs(), refit=False, **RUN), Trainer.update

    def interrupted(trainer):
        update(trainer)
        if trainer.steps == 5:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "update", interrupted)
        dts.train(clubs(), refit=False, run_folder=tmp_path, **RUN)
    resumed = dts.train(clubs(), refit=False, run_folder=tmp_path, resume=True, **RUN)
    assert resumed.metrics["train"]["resumed_at_step"] == 6
    assert resumed.metrics["train"]["samples"] == whole.metrics["train"]["samples"]
    assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ChildProcessError, "Lower --threads"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_workers_fault_stops_the_run(fault, error, message, monkeypatch):
    step = BatchSampler.step
    monkeypatch.setattr(
        BatchSampler, "step", lambda s, runs, n: fault() if n == 3 else step(s, runs, n)
    )
    before = torch.get_num_threads()
    with pytest.raises(error, match=message):
        dts.train(clubs(), **RUN)
    assert torch.get_num_threads() == before


def test_children_that_cannot_run_autograd_leave_the_work_to_the_parent(monkeypatch):
    parent, backward = os.getpid(), torch.Tensor.backward

    def as_beside_a_gpu(tensor):
        if os.getpid() != parent:
            raise RuntimeError("Unable to handle autograd's threading in combination with fork")
        backward(tensor)

    monkeypatch.setattr(torch.Tensor, "backward", as_beside_a_gpu)
    assert dts.train(clubs(), **RUN).metrics["test"]["gauc"] > 0.75


@pytest.mark.parametrize("change", [{"threads": 1}, {"batch_size": 200}])
def test_one_thread_or_a_small_batch_forks_nothing(change, forked):
    dts.train(clubs(), **RUN | {"epochs": 1} | change)
    assert not forked


def test_no_worker_builds_an_index_of_its_own(monkeypatch):
    parent, build = os.getpid(), Counter.__init__

    def in_the_parent(*arguments):
        assert os.getpid() == parent
        build(*arguments)

    monkeypatch.setattr(Counter, "__init__", in_the_parent)
    assert dts.train(clubs(), **RUN).record.held_out_from is None  # it was refitted
