"""A real GPU must agree with the CPU. `tests/device` and `tests/ops` use one too, if they can."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from tiny import clubs, logits, outputs_and_gradients, random_model, training_step, world

import deeptimestream as dts
from deeptimestream.nn.bases import BASES
from deeptimestream.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
every_base = pytest.mark.parametrize("base", BASES)
both_streams = pytest.mark.parametrize("dynamics", ["jump", "neural"])
both_logs = pytest.mark.parametrize("rich", [False, True], ids=["clicks", "impressions"])


def twins(base, dynamics, rich):
    model = random_model(world(rich).log, base=base, dynamics=dynamics)
    network = copy.deepcopy(model.network).to("cuda")
    return model, dts.Model(network, model.vocabularies, model.log, model.record)


@contextmanager
def no_synchronisation():
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_base
@both_streams
@both_logs
def test_scores_match_the_cpus(base, dynamics, rich):
    (here, there), made = twins(base, dynamics, rich), world(rich)
    rows = [made.row(e["user_id"], e["item_id"], e["timestamp"]) for e in made.events]
    stranger = made.row("stranger", "unheard of", rows[0]["timestamp"])  # alone: no events at all
    for own in (rows, [stranger]):
        np.testing.assert_allclose(logits(there, own), logits(here, own), rtol=1e-4, atol=1e-4)


@every_base
@both_streams
@both_logs
def test_gradients_match_the_cpus(base, dynamics, rich):
    here, there = twins(base, dynamics, rich)
    step = training_step(here)
    found, expected = (outputs_and_gradients(model.network, step) for model in (there, here))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@every_base
@both_streams
@both_logs
def test_a_training_step_never_waits_for_the_gpu(base, dynamics, rich):
    _, model = twins(base, dynamics, rich)
    step, trainer = training_step(model), Trainer(model.network, steps_an_epoch=4, batch_size=128)
    first = trainer.step(step)  # sets up the optimiser's state
    with no_synchronisation():
        losses = [trainer.step(step) for _ in range(4)]  # enough to fold into the average too
    assert losses[-1].is_cuda
    assert torch.stack(losses).isfinite().all()
    assert losses[-1] != first


@every_base
@both_streams
def test_training_finds_the_planted_signal_and_the_model_loads_on_the_cpu(base, dynamics, tmp_path):
    run = {"base": base, "epochs": 4, "device": "cuda", "progress": False}
    model = dts.train(clubs(), dynamics=dynamics, **run)
    assert model.network.device.type == "cuda"
    assert model.metrics["test"]["gauc"] > 0.7
    model.save(tmp_path / "model")
    rows = model.test_predictions.select(["user_id", "item_id", "timestamp"])
    for device in ("cpu", "cuda"):
        loaded = dts.load(tmp_path / "model", device)
        assert loaded.network.device.type == device
        np.testing.assert_allclose(loaded.predict(rows), model.test_predictions["score"], atol=1e-4)
