import math

import pytest
import torch
from torch.testing import assert_close
from torchdiffeq import odeint

from deeptimestream.nn.stream.dynamics import Neural, SigmoidField, Simple
from deeptimestream.nn.stream.solver import solve

each_dynamics = pytest.mark.parametrize("dynamics", [Simple, Neural])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def queries(size=6, rows=50, dtype=torch.float32):
    initial = torch.randn(3, size, dtype=dtype)
    return initial, torch.randint(3, (rows,)), torch.rand(rows, dtype=dtype)


def wave(z, t):
    """Depends on both the state and the time. Its solution is z(0) exp(sin 2t)."""
    return 2 * torch.cos(2 * t) * z


def wave_solution(initial, profile, time):
    return initial[profile] * torch.sin(2 * time).exp().unsqueeze(1)


@pytest.mark.parametrize("end", [1.0, 2.5])
def test_solution_equals_the_closed_form(end):
    initial, profile, time = queries()
    time[:2] = torch.tensor([0, 1])
    states = solve(wave, initial, profile, time * end, steps=48, end=end)
    assert_close(states, wave_solution(initial, profile, time * end), atol=1e-4, rtol=0)


def test_error_falls_with_the_fourth_power_of_the_steps():
    query = queries(rows=1000, dtype=torch.float64)
    coarse, fine = ((solve(wave, *query, n) - wave_solution(*query)).abs().max() for n in (16, 32))
    assert math.log2(coarse / fine) == pytest.approx(4, abs=0.2)


def test_default_grid_is_within_1e_4_of_torchdiffeq_with_large_weights():
    f = SigmoidField(36)
    for weight in f.parameters():
        torch.nn.init.normal_(weight, std=0.5)  # five times their initial size
    initial, profile, time = queries(size=36)
    time = torch.cat([torch.zeros(1), time[1:].sort().values])
    states = Neural(36, f)(initial, profile, time)
    f.double()
    exact = odeint(lambda t, z: f(z, t), initial.double(), time.double(), rtol=1e-9, atol=1e-9)
    assert_close(states, exact[torch.arange(len(time)), profile].float(), atol=1e-4, rtol=0)


def test_simple_form_solves_a_constant_field():
    simple, query = Simple(6), queries()
    assert_close(simple(*query), solve(lambda z, t: simple.alpha.expand_as(z), *query))


def test_a_users_own_field_is_solved_and_trained():
    class Decay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = torch.nn.Parameter(torch.tensor(0.5))

        def forward(self, z, t):
            return -self.rate * z

    neural = Neural(6, Decay())
    initial, profile, time = queries()
    (rate,) = neural.parameters()
    states, exact = neural(initial, profile, time), initial[profile] * (-rate * time).exp()[:, None]
    assert_close(states, exact)
    assert_close(*(torch.autograd.grad(z.square().mean(), rate) for z in (states, exact)))


@each_dynamics
def test_gradients_equal_finite_differences(dynamics):
    module = dynamics(2).double()
    names, weights = zip(*module.named_parameters(), strict=True)
    initial, profile, time = queries(size=2, rows=4, dtype=torch.float64)

    def states(initial, time, *weights):
        named = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(module, named, (initial, profile, time))

    inputs = (initial.requires_grad_(), time.requires_grad_(), *weights)
    assert torch.autograd.gradcheck(states, inputs)


@each_dynamics
def test_a_state_does_not_depend_on_other_rows(dynamics):
    module = dynamics(6)
    initial, profile, time = queries(rows=8)
    only = torch.tensor([0])
    alone = [module(initial[p, None], only, t[None]) for p, t in zip(profile, time, strict=True)]
    assert_close(module(initial, profile, time), torch.cat(alone))


@each_dynamics
def test_the_state_stays_put_outside_the_clock(dynamics):
    module = dynamics(6)
    initial, profile, _ = queries(rows=2)
    outside = module(initial, profile, torch.tensor([-5.0, 1e6]))
    assert_close(outside, module(initial, profile, torch.tensor([0.0, 1.0])))


@each_dynamics
def test_no_times_give_no_states(dynamics):
    assert dynamics(6)(*queries(rows=0)).shape == (0, 6)


@each_dynamics
def test_no_value_is_read_back_to_the_host(dynamics):
    query = [tensor.to("meta") for tensor in queries()]  # meta tensors have no values to read
    assert dynamics(6).to("meta")(*query).shape == (50, 6)


def test_an_empty_grid_is_refused():
    with pytest.raises(ValueError, match="must be positive"):
        solve(wave, *queries(), steps=0)
