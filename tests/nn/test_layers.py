"""Layers against computations of their own, and whole networks on both back ends."""

import copy

import pytest
import torch
from tiny import outputs_and_gradients, random_model, training_step, world

from deeptimestream.nn.bases import BASES
from deeptimestream.nn.embeddings import EmbeddingTable
from deeptimestream.nn.recurrent import Recurrence
from deeptimestream.nn.stream.stream import DYNAMICS
from deeptimestream.ops.constants import ADAGRAD_EPSILON, MOST_DECAY
from deeptimestream.ops.cpu import launch
from deeptimestream.ops.dispatch import reference_forms
from deeptimestream.ops.functional import embedding_bags
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.training.optimisers import RowAdagrad

SIZES = [1, 18, 36, 70]


@pytest.fixture(autouse=True, params=["one share", "three shares"])
def shares(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(launch, "_parts", lambda work: 1 if request.param == "one share" else 3)


def test_gru_is_pytorchs():
    cell, theirs, values = Recurrence(6), torch.nn.GRU(6, 6), torch.randn(9, 6)
    # PyTorch's update gate is the share of the old state, and DIEN's that of the new.
    sign = torch.tensor([1.0, -1.0, 1.0]).repeat_interleave(6)
    for layer, name in ((cell.from_input, "ih"), (cell.from_state, "hh")):
        getattr(theirs, f"weight_{name}_l0").data = layer.weight.data * sign[:, None]
        getattr(theirs, f"bias_{name}_l0").data = layer.bias.data * sign
    windows = JaggedHistory.of(torch.tensor([0]), torch.tensor([9]), torch.tensor([0]))
    torch.testing.assert_close(cell.states(values, windows), theirs(values)[0])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "plain"])
def test_adagrad_moves_each_used_row_once_by_its_whole_gradient(size, dtype):
    table, rate = EmbeddingTable(30, size).to(dtype), 0.1
    weight, squares = table.weight.detach().double().clone(), torch.zeros(30).double()
    for tokens, decay in ((40, 0.0), (1, 0.5), (3000, 2.0), (40, 1e4)):
        rows, values = torch.randint(25, (tokens,)), torch.randn(tokens, size).to(dtype)
        embedding_bags(
            [table.weight], [(torch.arange(tokens + 1), rows, torch.ones(tokens))]
        ).backward(values)
        RowAdagrad([table], rate, decay).step()
        for row in rows.unique():
            gradient = values[rows == row].double().sum(0)
            squares[row] += gradient.square().mean()
            step = rate / (squares[row] + ADAGRAD_EPSILON).sqrt()
            weight[row] = weight[row] * (1 - min(step * decay, MOST_DECAY)) - step * gradient
        assert table.weight.grad is None
        torch.testing.assert_close(table.weight.double(), weight, rtol=0, atol=1e-5)
        torch.testing.assert_close(table.squares.double(), squares, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dynamics", [*DYNAMICS, "none"])
@pytest.mark.parametrize("base", BASES)
def test_a_whole_networks_gradients(base, dynamics):
    model = random_model(world(rich=True).log, base=base, dynamics=dynamics)
    step, twin = training_step(model), copy.deepcopy(model.network)
    fused = outputs_and_gradients(model.network, step)
    with reference_forms():
        plain = outputs_and_gradients(twin, step)
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=2e-5)
    assert [name for name, _ in twin.named_parameters() if not plain[name].any()] == []
