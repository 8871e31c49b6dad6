"""Each fused kernel against its plain form in float64: outputs and every gradient."""

import copy

import numba
import numpy as np
import pytest
import torch
from tiny import outputs_and_gradients, random_model, training_step, world

from deeptimestream.kernels import launch, simd
from deeptimestream.kernels.adagrad import EPSILON, MOST_DECAY
from deeptimestream.nn.attention import Attention
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.embeddings import Table, embed
from deeptimestream.nn.inputs import Inputs
from deeptimestream.nn.losses import sampled_softmax_loss
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.pooling import pool
from deeptimestream.nn.recurrent import Recurrence
from deeptimestream.nn.stream.interface import Timing
from deeptimestream.nn.stream.resonance import Resonance
from deeptimestream.nn.stream.stream import DYNAMICS
from deeptimestream.nn.windows import Windows
from deeptimestream.training.optimisers import RowAdagrad
from deeptimestream.units import YEAR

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


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("longest", [0, 70])
def test_resonance(size, longest):
    windows, events = random_windows(longest=longest)
    event_time = 57 * YEAR + (torch.rand(events) * 27).exp().long().cumsum(0)
    time = event_time[windows.start + windows.length]
    now = time - (torch.rand(len(time)) * 28).exp().long()  # at times before the newest events
    timing = Timing(event_time, None, time, None, now)
    history, target = torch.randn(events, size), torch.randn(len(windows.moment), size)
    fused = Resonance()(Inputs(history, target, None, windows), timing)
    plain = Resonance().double()(Inputs(history.double(), target.double(), None, windows), timing)
    torch.testing.assert_close(fused, plain, rtol=0, atol=2e-4, check_dtype=False)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("rows", "negatives"), [(0, 16), (1, 16), (25, 48), (100, 256)])
@pytest.mark.parametrize("sharpness", [1, 10])
def test_softmax_loss(size, rows, negatives, sharpness):
    parts = (
        sharpness * torch.randn(rows, size),
        torch.randn(rows, size),
        torch.randn(negatives, size),
    )

    def loss(_, *parts):
        return sampled_softmax_loss(*parts) * torch.ones(2)  # the direction starts with sin 0

    assert_fused_matches_plain(torch.nn.Module(), loss, *parts)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "plain"])
def test_adagrad_moves_each_used_row_once_by_its_whole_gradient(size, dtype):
    table, rate = Table(30, size).to(dtype), 0.1
    weight, squares = table.weight.detach().double().clone(), torch.zeros(30).double()
    for tokens, decay in ((40, 0.0), (1, 0.5), (3000, 2.0), (40, 1e4)):
        rows, values = torch.randint(25, (tokens,)), torch.randn(tokens, size).to(dtype)
        embed([table], [(torch.arange(tokens + 1), rows, torch.ones(tokens))]).backward(values)
        RowAdagrad([table], rate).step(decay)
        for row in rows.unique():
            gradient = values[rows == row].double().sum(0)
            squares[row] += gradient.square().mean()
            step = rate / (squares[row] + EPSILON).sqrt()
            weight[row] = weight[row] * (1 - min(step * decay, MOST_DECAY)) - step * gradient
        assert table.weight.grad is None
        torch.testing.assert_close(table.weight.double(), weight, rtol=0, atol=1e-5)
        torch.testing.assert_close(table.squares.double(), squares, rtol=1e-3, atol=1e-5)


@numba.njit
def vector_functions(x, out):
    for column in range(0, x.shape[1], simd.LANES):
        simd.store(out, 0, column, simd.exp(simd.load(x, 0, column)))
        simd.store(out, 1, column, simd.log(simd.load(x, 1, column)))
        simd.store(out, 2, column, simd.cos_turns(simd.load(x, 2, column)))


def test_the_vector_exp_log_and_cos_are_numpys():
    even = np.linspace(-1, 1, 10_001)
    x = np.array([100 * even, 10 ** (12 * even), 20 * even], dtype=np.float32)
    out = np.zeros((4, len(even)), dtype=np.float32)
    vector_functions(x, out)
    x = x.astype(np.float64)
    np.testing.assert_allclose(out[0], np.exp(x[0].clip(-simd.EXP_LIMIT, simd.EXP_LIMIT)), 5e-6)
    np.testing.assert_allclose(out[1], np.log(x[1]), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(out[2], np.cos(2 * np.pi * x[2]), atol=2e-6)
    assert not out[3].any()  # nothing is stored past the end of a row


@pytest.mark.parametrize("dynamics", [*DYNAMICS, "none"])
@pytest.mark.parametrize("base", BASES)
def test_a_whole_networks_gradients(base, dynamics):
    model = random_model(world(rich=True).log, base=base, dynamics=dynamics)
    step, twin = training_step(model), copy.deepcopy(model.network)
    fused = outputs_and_gradients(model.network, step)
    with launch.plain_forms():
        plain = outputs_and_gradients(twin, step)
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=2e-5)
    assert [name for name, _ in twin.named_parameters() if not plain[name].any()] == []
