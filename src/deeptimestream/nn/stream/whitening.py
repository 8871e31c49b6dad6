"""Counts at neighbouring time scales are nearly equal, and what matters is how they differ."""

import torch
from torch import Tensor, nn

from deeptimestream.ops.functional import linear

FLOOR = 0.01  # directions with less variance are damped, not blown up


class Whitening(nn.Module):
    """A fixed linear map that decorrelates its input. Until it is fitted, it is the identity."""

    weight: Tensor
    bias: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.eye(size))
        self.register_buffer("bias", torch.zeros(size))

    @torch.no_grad()
    def fit(self, sample: Tensor) -> None:
        mean = sample.double().mean(0)
        centred = sample - mean
        variance, axes = torch.linalg.eigh(centred.T @ centred / len(sample))
        variance = variance.clamp(min=0)
        weight = axes * (variance.sqrt() / (variance + FLOOR)) @ axes.T
        self.weight.copy_(weight)
        self.bias.copy_(-weight @ mean)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # small differences of large numbers
            return linear(x, self.weight, self.bias)
