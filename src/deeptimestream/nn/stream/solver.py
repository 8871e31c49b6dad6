"""A differentiable Runge-Kutta solver that is run once and read at any number of times."""

from collections.abc import Callable

import torch
from torch import Tensor

from deeptimestream.ops.functional import pool
from deeptimestream.ops.history import EqualWindows

Field = Callable[[Tensor, Tensor], Tensor]  # f(z [P, D], t []) -> dz/dt [P, D]

STEPS = 8


def solve(
    f: Field,
    initial: Tensor,  # [P, D] states at time 0
    profile: Tensor,  # [N] rows of `initial`
    time: Tensor,  # [N]
    steps: int = STEPS,
    end: float = 1.0,
) -> Tensor:  # [N, D]
    """Solve dz/dt = f(z, t) from each initial state, and read trajectory `profile` at `time`.

    Classic RK4 runs on an even grid over [0, end], and cubic Hermite interpolation fills the gaps,
    so the error falls with the fourth power of `steps`. The grid ignores the times asked for: no
    row affects another, and `f` is called `4 * steps + 1` times whatever their number. Outside
    [0, end] the state stays at the nearer end.
    """
    if steps < 1 or end <= 0:
        raise ValueError(f"`steps` and `end` must be positive, not {steps} and {end}.")
    step = end / steps
    knots = _integrate(f, initial, steps, step)
    position = (time / step).clamp(0, steps)
    cell = position.long().clamp(0, steps - 1)
    along = (position - cell).to(knots.dtype).unsqueeze(1)

    table, first = knots.flatten(0, 2), 2 * (profile * (steps + 1) + cell)
    left = 1 - along
    blend = along * along * (3 - 2 * along)
    bulge = step * along * left
    weights = torch.cat([1 - blend, bulge * left, blend, -bulge * along], dim=1)
    # The four rows around each time are a window.
    rows = first.shape[0]
    four, each = torch.full_like(first, 4), torch.arange(rows, device=first.device)
    return pool(table, EqualWindows(first, four, each, 4, 4 * rows, 4 * rows), weights.flatten())


def _integrate(f: Field, z: Tensor, steps: int, step: float) -> Tensor:  # [P, steps + 1, 2, D]
    """The state and its slope at each point of the grid."""
    clock = (torch.arange(2 * steps + 1, dtype=z.dtype, device=z.device) * (step / 2)).unbind()
    k1 = f(z, clock[0])
    knots = [z, k1]
    for middle, stop in zip(clock[1::2], clock[2::2], strict=True):
        k2 = f(z.add(k1, alpha=step / 2), middle)
        k3 = f(z.add(k2, alpha=step / 2), middle)
        k4 = f(z.add(k3, alpha=step), stop)
        z = z.add(k1 + k4, alpha=step / 6).add(k2 + k3, alpha=step / 3)
        k1 = f(z, stop)
        knots += [z, k1]
    return torch.stack(knots, dim=1).unflatten(1, (steps + 1, 2))
