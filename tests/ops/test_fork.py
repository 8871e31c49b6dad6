"""A forked child scores as its parent does, whatever the parent's threads have done or hold."""

import multiprocessing
import sys
import threading
import time

import numba
import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from tiny import T0, logits, outputs_and_gradients, random_model, training_step, world

import deeptimestream as dts
from deeptimestream.ops.cpu import buffers, launch
from deeptimestream.units import SECOND

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(launch, "_CALLBACK_COST", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def in_child(work):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(work()))
    child.start()
    writer.close()
    try:
        assert reader.poll(60), "the child hangs"
        return reader.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("child_threads", [None, 2])
def test_a_child_scores_and_learns_after_its_parent_has(child_threads):
    model, rows = random_model(world().log, base="din"), world().events

    def work(threads=None):
        if threads:
            torch.set_num_threads(threads)
        torch.ones(1 << 20).exp()  # large enough for PyTorch's own threads
        learner = random_model(world().log, base="din")
        loss = outputs_and_gradients(learner.network, training_step(learner))["loss"]
        return logits(model, rows), float(loss)

    scores, loss = work()
    for found in (in_child(lambda: work(child_threads)), work()):
        np.testing.assert_array_equal(found[0], scores)
        assert found[1] == pytest.approx(loss, rel=1e-5)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("name", ["buffers", "pool", "compiler"])
def test_a_child_needs_no_lock_that_another_thread_held(name):
    lock = {"buffers": buffers._lock, "pool": launch._pool, "compiler": global_compiler_lock}[name]
    taken = threading.Event()

    def hold():
        with lock:
            taken.set()
            time.sleep(0.2)

    def work():
        starts = launch.run(lambda share: share.start, [slice(0, 1), slice(1, 2)])
        return buffers.floats(1 << 20).size, starts, numba.njit(lambda: 7)()

    holder = threading.Thread(target=hold)
    holder.start()
    taken.wait()
    assert in_child(work) == (1 << 20, [0, 1], 7)
    holder.join()


def test_a_child_may_score_but_not_write_to_its_parents_events(tmp_path):
    model, click = random_model(world().log), world().click("u1", "i1", T0 // SECOND)

    def add_and_close(scorer):
        with scorer:
            try:
                return scorer.add([click]).accepted
            except dts.InputError as error:
                return str(error), float(scorer.score("u1", ["i1"], T0 // SECOND)[0])

    with dts.LiveScorer(model) as fresh, dts.LiveScorer(model, tmp_path) as durable:
        assert in_child(lambda: add_and_close(fresh)) == 1
        message, score = in_child(lambda: add_and_close(durable))
        assert "after the fork" in message
        assert score == durable.score("u1", ["i1"], T0 // SECOND)[0]
        assert durable.add([click]).accepted == 1
