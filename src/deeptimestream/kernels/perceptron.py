"""Linear layers with Dice between them, a tile of rows at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.arrays import Array
from deeptimestream.kernels.launch import array, floats, run, split_rows, summed, zeros
from deeptimestream.kernels.matmul import multiply
from deeptimestream.kernels.simd import LANES, accumulate, kernel, load, sigmoid, splat, store

TILE = 120  # rows: a multiple of every block height
ALPHA, SCALE, SHIFT = range(3)
_NOTHING = zeros(0, 0)


class FusedPerceptron(torch.autograd.Function):
    """Takes the input, then each layer's weight, bias and Dice: [alpha, scale, shift] or None.

    Returns the output, then each Dice's input. Of a Dice, only alpha gets a gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        arrays = [_NOTHING if parameter is None else array(parameter) for parameter in parameters]
        weights, biases, dice = arrays[0::3], arrays[1::3], arrays[2::3]
        linear = [floats(len(x), len(bias)) for bias in biases]
        inputs = [array(x), *(floats(*before.shape) for before in linear[:-1]), linear[-1]]
        transposed = [np.ascontiguousarray(weight.T) for weight in weights]

        def work(rows: slice) -> None:
            for i, (weight, bias) in enumerate(zip(transposed, biases, strict=True)):
                outputs = linear[i][rows], inputs[i + 1][rows]
                _forward(inputs[i][rows], weight, bias[None], dice[i], *outputs)

        ctx.cost = sum(weight.size for weight in weights)
        run(work, split_rows(len(x), ctx.cost))
        ctx.arrays = weights, dice, inputs[:-1], [*linear[:-1], _NOTHING]
        *hidden, output = map(torch.from_numpy, linear)
        ctx.mark_non_differentiable(*hidden)
        ctx.set_materialize_grads(False)
        return output, *hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        weights, dice, inputs, linear = ctx.arrays
        flowing = [*(floats(*x.shape) for x in inputs), array(gradient)]
        if not ctx.needs_input_grad[0]:
            flowing[0] = _NOTHING

        def work(rows: slice) -> list[Array]:
            gradients: list[Array] = []
            for i in reversed(range(len(weights))):
                own = [zeros(*weights[i].shape), zeros(1, len(weights[i])), zeros(*dice[i].shape)]
                saved = inputs[i][rows], weights[i], dice[i], linear[i][rows]
                _backward(*saved, flowing[i + 1][rows], flowing[i][rows], *own)
                gradients[:0] = own[0], own[1][0], own[2]
            return gradients

        gradients = summed(run(work, split_rows(len(gradient), 2 * ctx.cost)))
        d_x = torch.from_numpy(flowing[0]) if ctx.needs_input_grad[0] else None
        return d_x, *gradients[:-1], None


@kernel
def _forward(x: Array, weight: Array, bias: Array, dice: Array, linear: Array, out: Array) -> None:
    for top in range(0, len(x), TILE):
        end = min(top + TILE, len(x))
        multiply(linear[top:end], x[top:end], weight, bias)
        for column in range(0, dice.shape[1], LANES):
            alpha = load(dice, ALPHA, column)
            scale, shift = load(dice, SCALE, column), load(dice, SHIFT, column)
            for row in range(top, end):
                z = load(linear, row, column)
                store(out, row, column, z * (alpha + (1 - alpha) * sigmoid(z * scale + shift)))


@kernel
def _backward(
    x: Array,
    weight: Array,
    dice: Array,
    linear: Array,
    d_out: Array,  # overwritten, if there is a Dice
    d_x: Array,
    d_weight: Array,
    d_bias: Array,
    d_dice: Array,
) -> None:
    for top in range(0, len(x), TILE):
        end = min(top + TILE, len(x))
        for column in range(0, dice.shape[1], LANES):
            alpha, d_alpha = load(dice, ALPHA, column), splat(0)
            scale, shift = load(dice, SCALE, column), load(dice, SHIFT, column)
            for row in range(top, end):
                z, d = load(linear, row, column), load(d_out, row, column)
                on = sigmoid(z * scale + shift)
                off_z = (1 - on) * z
                d_alpha += d * off_z
                store(d_out, row, column, d * (alpha + (1 - alpha) * on * (1 + off_z * scale)))
            accumulate(d_dice, ALPHA, column, d_alpha)
        for column in range(0, d_bias.shape[1], LANES):
            total = splat(0)
            for row in range(top, end):
                total += load(d_out, row, column)
            accumulate(d_bias, 0, column, total)
        d_linear = d_out[top:end]
        multiply(d_weight, d_linear.T, x[top:end], d_weight)
        if len(d_x):
            multiply(d_x[top:end], d_linear, weight, None)
