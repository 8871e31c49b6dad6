"""Linear layers and Dice."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from deeptimestream.ops.constants import DICE_EPSILON
from deeptimestream.ops.parameters import Gate, Layer

linear = torch.nn.functional.linear


def dice(x: Tensor, gate: Gate, adapting: bool) -> Tensor:
    alpha, mean, variance = gate
    if adapting:
        batch_mean = x.mean(0)
        mean = mean + (batch_mean - batch_mean.detach())
    scale = (variance + DICE_EPSILON).rsqrt()
    on = torch.addcmul(-mean * scale, x, scale).sigmoid()
    return x * torch.addcmul(alpha, on, 1 - alpha)


def perceptron(
    x: Tensor,
    layers: Sequence[Layer],
    gates: Sequence[Gate],
    adapting: bool,
    activate: Callable[[Tensor, Gate, bool], Tensor] = dice,
) -> tuple[Tensor, list[Tensor]]:
    x, hidden = linear(x, *layers[0]), []
    for gate, layer in zip(gates, layers[1:], strict=True):
        hidden.append(x.detach())
        x = linear(activate(x, gate, adapting), *layer)
    return x, hidden
