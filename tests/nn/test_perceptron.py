"""The public perceptron, given what it cannot use."""

import pytest
import torch

import deeptimestream as dts
from deeptimestream.nn import Dice


@pytest.mark.parametrize("shape", [(4, 8), (4, 12), (10,), (2, 4, 10)])
def test_a_wrong_shape_is_refused(shape):
    with pytest.raises(dts.InputError, match=r"Give the shape \[any, 10\]"):
        dts.nn.Perceptron([10, 64, 1])(torch.ones(shape))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_a_wrong_type_is_refused(dtype):
    with pytest.raises(dts.InputError, match=r"Give torch\.float32"):
        dts.nn.Perceptron([10, 64, 1])(torch.ones(4, 10, dtype=dtype))


@pytest.mark.parametrize("name", ["x", "layers.0.weight", "layers.1.weight", "activations.0.alpha"])
def test_a_change_in_place_before_backward_raises(name):
    perceptron, x = dts.nn.Perceptron([10, 64, 1]), torch.ones(4, 10, requires_grad=True)
    loss = perceptron(x).sum()
    (x if name == "x" else perceptron.get_parameter(name)).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_two_batches_may_share_one_backward_pass():
    perceptron, batches = dts.nn.Perceptron([10, 64, 1]), torch.randn(2, 4, 10)
    sum(perceptron(x).sum() for x in batches).backward()  # though Dice's mean moved in between
    assert perceptron.layers[1].bias.grad == 8


@pytest.mark.parametrize("width", [2, 5, 16])
def test_dice_sees_clicks_and_negatives_in_their_shares(width):
    for rows in range(256, 70_000, 997):
        dice = Dice(1)
        dice.observe((torch.arange(rows) % width == 0).float()[:, None])
        assert dice.mean.item() / Dice.MOMENTUM == pytest.approx(1 / width, abs=0.16)
