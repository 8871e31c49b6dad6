"""Each fused kernel against its plain form in float64: outputs and every gradient."""

import copy

import pytest
import torch

from deeptimestream.kernels import launch
from deeptimestream.nn.attention import Attention
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.pooling import pool
from deeptimestream.nn.recurrent import Recurrence
from deeptimestream.nn.windows import Windows

SIZES = [1, 18, 36, 70]


@pytest.fixture(autouse=True, params=["one share", "three shares"])
def shares(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(launch, "_parts", lambda work: 1 if request.param == "one share" else 3)


def random_windows(moments=40, longest=70):
    """Overlapping windows with gaps between runs, some empty, and the size of their table."""
    length = torch.randint(longest + 1, (moments,)) * (torch.rand(moments) > 0.15)
    start = (torch.randint(3, (moments,)) + (torch.rand(moments) < 0.2) * longest).cumsum(0)
    moment = torch.arange(moments).repeat_interleave(torch.randint(1, 4, (moments,)))
    return Windows.of(start, length, moment), int((start + length).max()) + 1


def assert_fused_matches_plain(module, call, *inputs):
    results = []
    for dtype in (torch.float32, torch.float64):  # only float32 is fused
        twin = copy.deepcopy(module).to(dtype)
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        output = call(twin, *leaves)
        direction = torch.arange(output.numel()).sin().view_as(output).to(dtype)
        (output * direction).sum().backward()
        gradients = [x.grad for x in (*leaves, *twin.parameters())]
        results.append([output, *gradients, *twin.buffers()])
    for fused, plain in zip(*results, strict=True):
        scale = max(float(plain.detach().abs().max()), 1) if plain.numel() else 1
        torch.testing.assert_close(fused.double(), plain.double(), rtol=0, atol=3e-5 * scale)


@pytest.mark.parametrize("rows", [1, 7, 333])
@pytest.mark.parametrize("sizes", [[5, 3], [108, 200, 80, 1], [17, 72, 36]])
def test_perceptron(rows, sizes):
    perceptron = Perceptron(sizes)
    for dice in perceptron.activations:
        dice.alpha.data.normal_()
        dice.mean.normal_()
        dice.variance.uniform_(0.1, 2)
    assert_fused_matches_plain(perceptron, lambda p, x: p(x), torch.randn(rows, sizes[0]))


@pytest.mark.parametrize("size", SIZES)
def test_pooling(size):
    windows, events = random_windows()
    values, weights = torch.randn(events, size), torch.randn(windows.moment_pairs)
    nothing = torch.nn.Module()
    assert_fused_matches_plain(nothing, lambda _, v: pool(v, windows), values)
    assert_fused_matches_plain(nothing, lambda _, v, w: pool(v, windows, w), values, weights)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("longest", [0, 3, 70])
def test_attention(size, longest):
    windows, events = random_windows(longest=longest)
    query, keys = torch.randn(len(windows.moment), size), torch.randn(events, size)
    own = windows.by_candidate
    assert_fused_matches_plain(Attention(size), lambda a, q, k: a(q, k, own), query, keys)


@pytest.mark.parametrize("size", SIZES)
def test_gru_and_augru(size):
    windows, events = random_windows(longest=20)
    values, attention = torch.randn(events, size), torch.rand(windows.moment_pairs)
    cell = Recurrence(size)
    assert_fused_matches_plain(cell, lambda c, v: c.states(v, windows), values)
    assert_fused_matches_plain(cell, lambda c, v, a: c.final(v, windows, a), values, attention)


def test_gru_is_pytorchs():
    cell, theirs, values = Recurrence(6), torch.nn.GRU(6, 6), torch.randn(9, 6)
    # PyTorch's update gate is the share of the old state, and DIEN's that of the new.
    sign = torch.tensor([1.0, -1.0, 1.0]).repeat_interleave(6)
    for layer, name in ((cell.from_input, "ih"), (cell.from_state, "hh")):
        getattr(theirs, f"weight_{name}_l0").data = layer.weight.data * sign[:, None]
        getattr(theirs, f"bias_{name}_l0").data = layer.bias.data * sign
    windows = Windows.of(torch.tensor([0]), torch.tensor([9]), torch.tensor([0]))
    torch.testing.assert_close(cell.states(values, windows), theirs(values)[0])


def test_an_error_on_another_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        launch.run(lambda share: 1 / (share.start - 1), [slice(0, 1), slice(1, 2)])
