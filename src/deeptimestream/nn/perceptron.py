"""Dense layers."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from deeptimestream.kernels.launch import fusable
from deeptimestream.kernels.perceptron import FusedPerceptron


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if fusable(x):
        return FusedPerceptron.apply(x, weight, bias, None)[0]
    return nn.functional.linear(x, weight, bias)


class Dice(nn.Module):
    """DIN's activation: a PReLU whose kink is smooth, and sits at the mean of its input.

    The mean and spread are running figures in training too, so no row depends on its batch mates.
    """

    MOMENTUM = 0.1
    SAMPLE = 256  # rows of a batch that are looked at

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def gate(self) -> tuple[Tensor, Tensor]:
        """The scale and shift that standardise the input."""
        scale = (self.variance + 1e-3).rsqrt()
        return scale, -self.mean * scale

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        x = x[:: max(len(x) // self.SAMPLE, 1)].to(self.mean.dtype)
        self.mean.lerp_(x.mean(0), self.MOMENTUM)
        self.variance.lerp_((x - self.mean).square().mean(0), self.MOMENTUM)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.gate()
        if self.training:
            self.observe(x)
        on = torch.addcmul(shift, x, scale).sigmoid()
        return x * torch.addcmul(self.alpha, on, 1 - self.alpha)


class Perceptron(nn.Module):
    """Linear layers with Dice between them. The input is given as the parts to concatenate."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.activations = nn.ModuleList(Dice(size) for size in sizes[1:-1])

    def start_at_zero(self) -> None:
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, *parts: Tensor) -> Tensor:
        x = torch.cat(parts, dim=1)
        if fusable(x):
            return self._fused(x)
        for layer, activation in zip(self.layers, self.activations, strict=False):
            x = activation(layer(x))
        return self.layers[-1](x)

    def _fused(self, x: Tensor) -> Tensor:
        dice: list[Any] = list(self.activations)
        gates = [*(torch.stack([each.alpha, *each.gate()]) for each in dice), None]
        layers = [
            (each.weight, each.bias, gate) for each, gate in zip(self.layers, gates, strict=True)
        ]
        output, *hidden = FusedPerceptron.apply(x, *chain.from_iterable(layers))
        if self.training:
            for each, seen in zip(dice, hidden, strict=True):
                each.observe(seen)
        return output
