"""How many threads work, and that their number changes no score."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from tiny import logits, random_model, world

import deeptimestream as dts
from deeptimestream.ops import threads
from deeptimestream.scoring import scores


@pytest.fixture(autouse=True)
def four_usable_cores(monkeypatch):
    """Of a machine with six, as under a container's quota."""
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("most", "expected"), [(None, 4), (3, 3), (np.int64(1), 1), (64, 4)])
def test_threads_keep_within_the_quota_and_are_put_back(most, expected):
    for_tables = pa.cpu_count()
    with threads.using_threads(most):
        assert torch.get_num_threads() == expected
        assert pa.cpu_count() == (expected if most else for_tables)
    assert (torch.get_num_threads(), pa.cpu_count()) == (6, for_tables)


@pytest.mark.parametrize("most", [0, -1, 1.5, "2", True])
def test_what_is_no_number_of_threads_is_refused(most):
    for call in lambda: dts.train(world().log, threads=most), lambda: dts.load("x", threads=most):
        with pytest.raises(dts.InputError, match="threads = "):
            call()


def test_jobs_get_one_thread_each_and_come_back_in_order():
    found = threads.on_every_thread(lambda job: (job, torch.get_num_threads()), range(20))
    assert found == [(job, 1) for job in range(20)]
    assert torch.get_num_threads() == 6


@pytest.mark.parametrize("base", ["din", "dien", "transformer"])
def test_blocks_on_several_threads_score_as_one_block_does(base, monkeypatch):
    model, rows = random_model(world(rich=True).log, base=base), world(rich=True).events
    expected = logits(model, rows)
    monkeypatch.setattr(scores, "BATCH", 7)
    np.testing.assert_allclose(logits(model, rows), expected, atol=1e-5)


def test_a_loaded_model_keeps_to_its_threads(tmp_path, monkeypatch):
    dts.train(world().log, epochs=0, progress=False).save(tmp_path / "model")
    model, seen, score = dts.load(tmp_path / "model", threads=2), set(), scores._logits
    monkeypatch.setattr(
        scores, "_logits", lambda *a: seen.add(torch.get_num_threads()) or score(*a)
    )
    model.rank("u1")
    logits(model.with_events(model.log), world().events)
    assert seen == {2}
    with dts.LiveScorer(model) as scorer:
        seen.clear()
        scorer.score("u1", ["i1"])
    assert seen == {2}
