"""Dense layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from deeptimestream.ops.functional import dice, perceptron
from deeptimestream.ops.parameters import Gate

_SCATTER = 0x4F1BBCDD  # its multiples by cubes fall as if at random


class Dice(nn.Module):
    """DIN's activation: a PReLU whose kink is smooth, and sits at the mean of its input.

    The mean and spread are running figures in training too, so no row depends on its batch mates.
    The gradient still allows for the mean following the input. Otherwise training pushes the input
    for ever towards a kink that moves away, and at last diverges.
    """

    MOMENTUM = 0.1
    SAMPLE = 128  # rows of a batch that are looked at

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        if len(x) >= 2 * self.SAMPLE:  # an even stride could meet only clicks, or only negatives
            spread = torch.arange(self.SAMPLE, device=x.device) ** 3 * _SCATTER % 2**31
            x = x.index_select(0, spread * len(x) >> 31)
        x = x.to(self.mean.dtype)
        self.mean.lerp_(x.mean(0), self.MOMENTUM)
        self.variance.lerp_((x - self.mean).square_().mean(0), self.MOMENTUM)

    @property
    def gate(self) -> Gate:
        return self.alpha, self.mean, self.variance

    def forward(self, x: Tensor, adapting: bool) -> Tensor:
        output = dice(x, self.gate, adapting)
        if adapting:
            self.observe(x)
        return output


class Perceptron(nn.Module):
    """Linear layers with Dice between them. The input is given as the parts to concatenate.

    Unless it is `adaptive`, Dice stays at mean 0 and variance 1, and calls leave no trace.
    """

    def __init__(self, sizes: Sequence[int], adaptive: bool = True) -> None:
        super().__init__()
        self.adaptive = adaptive
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.activations = nn.ModuleList(Dice(size) for size in sizes[1:-1])

    def start_at_zero(self) -> None:
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, *parts: Tensor) -> Tensor:
        x = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        adapting = self.adaptive and self.training
        linears: list[Any] = list(self.layers)
        activations: list[Any] = list(self.activations)
        layers = [(each.weight, each.bias) for each in linears]
        output, hidden = perceptron(x, layers, [each.gate for each in activations], adapting)
        if adapting and len(x):
            for each, seen in zip(activations, hidden, strict=True):
                each.observe(seen)
        return output
