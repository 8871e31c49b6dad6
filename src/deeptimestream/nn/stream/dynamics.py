"""The paper's two forms of dz/dt = f(z, t).

Each maps `initial` [P, D], `profile` [N] (rows of `initial`) and `time` [N] to states [N, D].
Time is scaled to [0, 1]. Beyond that range the state stays put, since neither form is bounded.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from deeptimestream.nn.stream.solver import STEPS, Field, solve


class Simple(nn.Module):
    """The simple form, f = α, whose solution is z(t) = z(0) + αt."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(size).uniform_(-1, 1))

    def forward(self, initial: Tensor, profile: Tensor, time: Tensor) -> Tensor:
        elapsed = time.clamp(0, 1).to(initial.dtype).unsqueeze(1)
        return embedding(profile, initial) + elapsed * self.alpha


class Neural(nn.Module):
    """The complex form, solved by Runge-Kutta. `f(z, t)` is the paper's network, or one's own."""

    def __init__(self, size: int, f: Field | None = None, steps: int = STEPS) -> None:
        super().__init__()
        self.f = SigmoidField(size) if f is None else f
        self.steps = steps

    def forward(self, initial: Tensor, profile: Tensor, time: Tensor) -> Tensor:
        return solve(self.f, initial, profile, time, self.steps)


class SigmoidField(nn.Module):
    """f(z) = σ(w2 σ(w1 z + b1) + b2)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(size, size)
        self.output = nn.Linear(size, size)

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        return self.output(self.hidden(z).sigmoid()).sigmoid()
