"""Dense layers."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from deeptimestream.errors import InputError
from deeptimestream.kernels.checks import (
    expect,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.kernels.perceptron import EPSILON, FusedPerceptron


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if not is_traced():
        outputs, width = expect("weight", weight, (None, None), weight)
        expect("bias", bias, (outputs,), weight)
        expect("x", x, (None, width), weight)
    if fusable(x):
        return FusedPerceptron.apply(x, [], False, weight, bias)[0]
    return nn.functional.linear(x, weight, bias)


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
        x = x[:: max(len(x) // self.SAMPLE, 1)].to(self.mean.dtype)
        self.mean.lerp_(x.mean(0), self.MOMENTUM)
        self.variance.lerp_((x - self.mean).square_().mean(0), self.MOMENTUM)

    def forward(self, x: Tensor, adapting: bool) -> Tensor:
        scale, mean = (self.variance + EPSILON).rsqrt(), self.mean
        if adapting:
            batch_mean = x.mean(0)
            mean = mean + (batch_mean - batch_mean.detach())
            self.observe(x)
        on = torch.addcmul(-mean * scale, x, scale).sigmoid()
        return x * torch.addcmul(self.alpha, on, 1 - self.alpha)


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
        layers: list[Any] = [(each.weight, each.bias) for each in self.layers]
        gates: list[Any] = [(each.alpha, each.mean, each.variance) for each in self.activations]
        if not is_traced():
            if len(layers) != len(gates) + 1:
                raise InputError(
                    f"{len(layers)} layers cannot have {len(gates)} Dice between them."
                )
            first = layers[0][0]
            _, width = expect("weight", first, (None, None), first)
            expect("x", x, (None, width), first)
            for (weight, bias), gate in zip_longest(layers, gates, fillvalue=()):
                width, _ = expect("weight", weight, (None, width), first)
                for vector in (bias, *gate):
                    expect("a bias or a Dice", vector, (width,), first)
        if fusable(x):
            return self._fused(x, adapting)
        for layer, activation in zip(self.layers, self.activations, strict=False):
            x = activation(layer(x), adapting)
        return self.layers[-1](x)

    def _fused(self, x: Tensor, adapting: bool) -> Tensor:
        dice: list[Any] = list(self.activations)
        parameters: list[Tensor] = [*self.layers[0].parameters()]
        for each, layer in zip(dice, self.layers[1:], strict=True):
            parameters += each.alpha, layer.weight, layer.bias
        statistics = [(each.mean, each.variance) for each in dice]
        output, *hidden = FusedPerceptron.apply(x, statistics, adapting, *parameters)
        if adapting:
            for each, seen in zip(dice, hidden, strict=True):
                each.observe(seen)
        return output
