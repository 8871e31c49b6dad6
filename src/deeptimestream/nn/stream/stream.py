"""A stream's output, fused into the base model's inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deeptimestream.errors import InputError
from deeptimestream.nn.inputs import Inputs, Needs
from deeptimestream.nn.stream.dynamics import Neural, Simple
from deeptimestream.nn.stream.jump import Jump
from deeptimestream.nn.stream.solver import Field
from deeptimestream.nn.stream.trajectory import FixedStep, Trajectory
from deeptimestream.ops.modes import DEFAULT_MODES, Modes


class Shape(NamedTuple):
    size: int  # of an item's embedding, and of the latent state
    profile: int
    span: tuple[int, int]  # the first and last time of the training period
    max_history: int
    counts: tuple[int, int]  # features for each query, and for each candidate
    f: Field | None = None  # in place of the paper's network
    modes: Modes = DEFAULT_MODES


class Dynamics(NamedTuple):
    build: Callable[[Shape], nn.Module]  # a module from `Inputs` to `Decoded`
    needs: Needs = Needs()
    takes_f: bool = False
    takes_span: bool = False


DYNAMICS = {
    "jump": Dynamics(lambda s: Jump(s.size, *s.counts, s.modes), Needs(counts=True)),
    "neural": Dynamics(
        lambda s: Trajectory(Neural(s.size, s.f), s.size, s.profile, s.span),
        takes_f=True,
        takes_span=True,
    ),
    "simple": Dynamics(
        lambda s: Trajectory(Simple(s.size), s.size, s.profile, s.span), takes_span=True
    ),
    "fixed-step": Dynamics(
        lambda s: FixedStep(Neural(s.size, s.f), s.size, s.profile, (0, s.max_history)),
        Needs(separate_histories=True),  # an event's state depends on its place in the window
        takes_f=True,
    ),
}


def check_takes_f(dynamics: str) -> None:
    if dynamics not in DYNAMICS or not DYNAMICS[dynamics].takes_f:
        raise InputError(f"The {dynamics} dynamics has no `f` to replace. Add dynamics='neural'.")


class Add(nn.Module):
    def forward(self, embedding: Tensor, decoded: Tensor) -> Tensor:
        return embedding + decoded


class Concatenate(nn.Module):
    """Side by side, then projected back to size. It starts out as addition."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.projection = nn.Parameter(torch.eye(size).repeat(2, 1))

    def forward(self, embedding: Tensor, decoded: Tensor) -> Tensor:
        return torch.cat([embedding, decoded], dim=1) @ self.projection


class Stream(nn.Module):
    def __init__(self, dynamics: nn.Module, size: int, fusion: str) -> None:
        super().__init__()
        self.dynamics = dynamics
        self.fuse = Add() if fusion == "add" else Concatenate(size)

    def forward(self, inputs: Inputs) -> tuple[Inputs, Tensor | float]:
        """Inputs of the same shapes that now carry time, and the guide loss."""
        history, target, guide_loss = self.dynamics(inputs)
        history = inputs.history if history is None else self.fuse(inputs.history, history)
        return inputs._replace(history=history, target=self.fuse(inputs.target, target)), guide_loss
