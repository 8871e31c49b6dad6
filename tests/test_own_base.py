"""Training, saving and loading with modules of one's own."""

import numpy as np
import pytest
import torch
from torch import nn

import deeptimestream as dts


class MeanPool(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.head = dts.nn.Perceptron([2 * sizes.item + sizes.side, 32, 1])

    def forward(self, history, mask, target, side):
        interest = history.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        return self.head(interest * target, target, side)


class TwoLogits(MeanPool):
    def forward(self, *inputs):
        return super().forward(*inputs).repeat(1, 2)


class Wider(MeanPool):
    def __init__(self, sizes):
        super().__init__(sizes._replace(side=9))


class Swirl(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.mix = nn.Linear(size, size)

    def forward(self, z, t):
        return self.mix(z).tanh() * torch.cos(6 * t)


@pytest.fixture(scope="module")
def events():
    return dts.simulate(100, 60, events=5_000).table()


def train(events, **options):
    return dts.train(
        events, **{"epochs": 2, "max_history": 20, "refit": False, "progress": False} | options
    )


@pytest.fixture(scope="module")
def model(events):
    return train(events, base=MeanPool, dynamics="neural", f=Swirl, epochs=1)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("own") / "model")
    return path


def test_an_own_base_learns_and_gains_from_the_stream(events):
    alone = train(events, base=MeanPool, dynamics="none")
    timed = train(events, init_from=alone)
    assert isinstance(timed.network.base.module, MeanPool)
    assert timed.metrics["test"]["gauc"] > max(alone.metrics["test"]["gauc"] + 0.03, 0.65)


def test_it_loads_again_given_the_classes(events, model, folder):
    loaded, rows = dts.load(folder, base=MeanPool, f=Swirl), events.slice(0, 200)
    assert any(isinstance(module, Swirl) for module in loaded.network.modules())
    np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows))
    assert loaded.rank("a newcomer") == model.rank("a newcomer")


@pytest.mark.parametrize("given", [{}, {"base": MeanPool}])
def test_loading_without_them_says_what_to_pass(folder, given):
    with pytest.raises(dts.InputError, match=r"dts.load\(.*, base=MeanPool, f=Swirl\)"):
        dts.load(folder, **given)


def test_another_class_is_not_taken_for_damage(folder):
    with pytest.raises(dts.InputError, match="do not fit Wider"):
        dts.load(folder, base=Wider, f=Swirl)


def test_a_start_from_another_class_is_refused(events, model):
    with pytest.raises(dts.InputError, match="not trained with Wider"):
        train(events, init_from=model, base=Wider)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": MeanPool(dts.nn.Sizes(1, 1, 0))}, "an instance of MeanPool"),
        ({"base": TwoLogits}, "one logit for each candidate"),
        ({"base": "own"}, "given in Python"),
        ({"f": Swirl}, "dynamics='neural'"),
    ],
)
def test_mistakes_are_named(events, options, message):
    with pytest.raises(dts.InputError, match=message):
        train(events, **options)
