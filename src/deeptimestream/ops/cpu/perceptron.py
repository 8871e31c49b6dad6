"""Linear layers with Dice between them, a tile of rows at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.constants import DICE_EPSILON
from deeptimestream.ops.cpu.autograd import apply
from deeptimestream.ops.cpu.buffers import floats, zeros
from deeptimestream.ops.cpu.launch import array, run, split_rows, summed
from deeptimestream.ops.cpu.matmul import multiply
from deeptimestream.ops.cpu.simd import (
    LANES,
    Lanes,
    accumulate,
    inline,
    kernel,
    load,
    sigmoid,
    splat,
    sqrt,
    store,
)
from deeptimestream.ops.parameters import Gate, Layer
from deeptimestream.storage.arrays import Array

TILE = 120  # rows: a multiple of every block height
ALPHA, MEAN, VARIANCE = range(3)
_NOTHING = zeros(0, 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return apply(_Perceptron, x, [], False, weight, bias)[0]


def perceptron(
    x: Tensor, layers: Sequence[Layer], gates: Sequence[Gate], adapting: bool
) -> tuple[Tensor, list[Tensor]]:
    parameters = [*layers[0]]
    for gate, layer in zip(gates, layers[1:], strict=True):
        parameters += gate[0], *layer
    output, *hidden = apply(_Perceptron, x, [gate[1:] for gate in gates], adapting, *parameters)
    return output, hidden


class _Perceptron(torch.autograd.Function):
    """Takes the input, each Dice's mean and variance, then every weight, bias and alpha in turn.

    Returns the output, then each Dice's input. If `adapting`, the gradient of a mean is shared out
    among the rows, as if it were the batch's own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        statistics: list[tuple[Tensor, Tensor]],
        adapting: bool,
        *parameters: Tensor,
    ) -> tuple[Tensor, ...]:
        arrays = [array(parameter) for parameter in parameters]
        weights, biases, alphas = arrays[0::3], arrays[1::3], arrays[2::3]
        # Copies, since the running figures move on before the backward pass.
        dice = [
            np.array([a, *map(array, each)]) for a, each in zip(alphas, statistics, strict=True)
        ]
        inputs = [array(x), *(floats(len(x), len(bias)) for bias in biases)]
        affine = [*(floats(*after.shape) for after in inputs[1:-1]), inputs[-1]]
        transposed = [np.ascontiguousarray(weight.T) for weight in weights]

        def work(rows: slice) -> None:
            for i, gate in enumerate([*dice, _NOTHING]):
                outputs = affine[i][rows], inputs[i + 1][rows]
                _forward(inputs[i][rows], transposed[i], biases[i][None], gate, *outputs)

        run(work, split_rows(len(x), sum(weight.size for weight in weights)))
        *hidden, output = map(torch.from_numpy, affine)
        ctx.adapting, ctx.dice = adapting, dice
        ctx.save_for_backward(x, *map(torch.from_numpy, inputs[1:-1]), *hidden, *parameters)
        ctx.mark_non_differentiable(*hidden)
        ctx.set_materialize_grads(False)
        return output, *hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        """Each round goes back through one linear layer, and the Dice before it."""
        tensors, depth = ctx.saved_tensors, len(ctx.dice) + 1
        inputs, affine = tensors[:depth], tensors[depth : 2 * depth - 1]
        layers = zip(
            map(array, inputs),
            map(array, tensors[2 * depth - 1 :: 3]),
            [_NOTHING, *ctx.dice],
            [_NOTHING, *map(array, affine)],
            strict=True,
        )
        d_out, share = array(gradient), _NOTHING
        gradients: list[Tensor] = []
        for layer in reversed(list(layers)):
            x, weight, dice, _affine = layer
            d_x = floats(*x.shape) if len(dice) or ctx.needs_input_grad[0] else _NOTHING
            work = partial(_backward_rows, layer, share, d_out, d_x)
            d_weight, d_bias, d_dice = summed(run(work, split_rows(len(x), 2 * weight.size)))
            gradients[:0] = d_weight, d_bias[0]
            d_out = d_x
            if len(dice):
                gradients.insert(0, d_dice[ALPHA])
                if ctx.adapting:
                    share = d_dice.numpy()[None, MEAN] / np.float32(max(len(x), 1))
        d_input = torch.from_numpy(d_out) if ctx.needs_input_grad[0] else None
        return d_input, None, None, *gradients


def _backward_rows(
    layer: tuple[Array, ...], share: Array, d_out: Array, d_x: Array, rows: slice
) -> list[Array]:
    x, weight, dice, affine = layer
    sums = [zeros(*weight.shape), zeros(1, len(weight)), zeros(*dice.shape)]
    _backward(x[rows], weight, dice, affine[rows], share, d_out[rows], d_x[rows], *sums)
    return sums


@inline
def _gate(dice: Array, column: int) -> tuple[Lanes, Lanes, Lanes]:
    """Alpha, and the scale and shift that standardise."""
    scale = 1 / sqrt(load(dice, VARIANCE, column) + DICE_EPSILON)
    return load(dice, ALPHA, column), scale, 0 - load(dice, MEAN, column) * scale


@kernel
def _forward(x: Array, weight: Array, bias: Array, dice: Array, affine: Array, out: Array) -> None:
    for top in range(0, len(x), TILE):
        end = min(top + TILE, len(x))
        multiply(affine[top:end], x[top:end], weight, bias)
        for column in range(0, dice.shape[1], LANES):
            alpha, scale, shift = _gate(dice, column)
            for row in range(top, end):
                z = load(affine, row, column)
                store(out, row, column, z * (alpha + (1 - alpha) * sigmoid(z * scale + shift)))


@kernel
def _backward(
    x: Array,
    weight: Array,
    dice: Array,  # that made `x`
    affine: Array,  # its input
    share: Array,  # to add to every row of `d_out`, in place
    d_out: Array,
    d_x: Array,  # or if there is a Dice, the gradient of its input
    d_weight: Array,
    d_bias: Array,
    d_dice: Array,
) -> None:
    for top in range(0, len(x), TILE):
        end = min(top + TILE, len(x))
        for column in range(0, d_bias.shape[1], LANES):
            total = splat(0)
            for row in range(top, end):
                if len(share):
                    accumulate(d_out, row, column, load(share, 0, column))
                total += load(d_out, row, column)
            accumulate(d_bias, 0, column, total)
        multiply(d_weight, d_out[top:end].T, x[top:end], d_weight)
        if len(d_x):
            multiply(d_x[top:end], d_out[top:end], weight, None)
        for column in range(0, dice.shape[1], LANES):
            alpha, scale, shift = _gate(dice, column)
            d_alpha, d_mean = splat(0), splat(0)
            for row in range(top, end):
                z, d = load(affine, row, column), load(d_x, row, column)
                on = sigmoid(z * scale + shift)
                d_off = d * (1 - on) * z
                through_gate = d_off * (1 - alpha) * on * scale
                d_alpha += d_off
                d_mean -= through_gate
                store(d_x, row, column, d * (alpha + (1 - alpha) * on) + through_gate)
            accumulate(d_dice, ALPHA, column, d_alpha)
            accumulate(d_dice, MEAN, column, d_mean)
