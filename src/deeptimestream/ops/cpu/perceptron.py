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
from deeptimestream.ops.cpu.matmul import multiply, transposed
from deeptimestream.ops.cpu.simd import (
    LANES,
    accumulate,
    kernel,
    load,
    prefetch_rows,
    sigmoid,
    splat,
    store,
)
from deeptimestream.ops.parameters import Gate, Layer
from deeptimestream.storage.arrays import Array

TILE = 120  # rows: a multiple of every block height
ALPHA, SCALE, SHIFT = range(3)  # the rows of a Dice, where the last two standardise
MEAN = 1  # among those of its gradient
_NOTHING = zeros(0, 0)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return apply(_Perceptron, x, [], False, weight, bias)[0]


def perceptron(
    x: Tensor, layers: Sequence[Layer], gates: Sequence[Gate], adapting: bool
) -> tuple[Tensor, list[Tensor]]:
    parameters = [*layers[0]]
    for gate, layer in zip(gates, layers[1:], strict=True):
        parameters += gate[0], *layer
    output, *hidden = apply(_Perceptron, x, gates, adapting, *parameters)
    return output, hidden


class _Perceptron(torch.autograd.Function):
    """Takes the input, the gates, then every weight, bias and alpha in turn.

    Returns the output, then each Dice's input. A Dice's output is never stored: the layer after it
    works it out for each tile. If `adapting`, the gradient of a mean is shared out among the rows,
    as if it were the batch's own.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Sequence[Gate], adapting: bool, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases = ([array(each) for each in parameters[first::3]] for first in (0, 1))
        # Copies, since the running figures move on before the backward pass.
        dice = [_NOTHING, *(_standardising(*map(array, gate)) for gate in gates)]
        flow = [array(x), *(floats(x.shape[0], len(bias)) for bias in biases)]
        layers = list(zip(flow, dice, weights, biases, flow[1:], strict=False))

        def work(rows: slice) -> None:
            for layer in layers:
                _forward(*layer, rows.start, rows.stop)

        run(work, split_rows(x.shape[0], sum(weight.size for weight in weights)))
        *hidden, output = map(torch.from_numpy, flow[1:])
        ctx.adapting, ctx.dice = adapting, dice
        ctx.save_for_backward(x, *hidden, *parameters)
        ctx.mark_non_differentiable(*hidden)
        ctx.set_materialize_grads(False)
        return output, *hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        """Each round goes back through one linear layer, and the Dice before it."""
        tensors, depth = ctx.saved_tensors, len(ctx.dice)
        inputs, weights = map(array, tensors[:depth]), map(array, tensors[depth::3])
        d_out, share = array(gradient), _NOTHING
        gradients: list[Tensor] = []
        for x, dice, weight in reversed(list(zip(inputs, ctx.dice, weights, strict=True))):
            d_x = floats(*x.shape) if len(dice) or ctx.needs_input_grad[0] else _NOTHING
            work = partial(_backward_rows, x, dice, weight, share, d_out, d_x)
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
    x: Array, dice: Array, weight: Array, share: Array, d_out: Array, d_x: Array, rows: slice
) -> list[Array]:
    sums = [zeros(*weight.shape), zeros(1, len(weight)), zeros(*dice.shape)]
    _backward(x[rows], dice, weight, share, d_out[rows], d_x[rows], *sums)
    return sums


@kernel
def _standardising(alpha: Array, mean: Array, variance: Array) -> Array:
    dice = np.empty((3, len(alpha)), dtype=np.float32)
    for column in range(len(alpha)):
        scale = 1 / np.sqrt(variance[column] + np.float32(DICE_EPSILON))
        dice[ALPHA, column], dice[SCALE, column] = alpha[column], scale
        dice[SHIFT, column] = -mean[column] * scale
    return dice


@kernel
def _activate(x: Array, dice: Array, out: Array, openings: Array) -> None:
    """Dice, and how far its gate is open, unless `openings` is empty."""
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            z, alpha = load(x, row, column), load(dice, ALPHA, column)
            on = sigmoid(z * load(dice, SCALE, column) + load(dice, SHIFT, column))
            store(out, row, column, z * (alpha + (1 - alpha) * on))
            if len(openings):
                store(openings, row, column, on)


@kernel
def _forward(
    x: Array, dice: Array, weight: Array, bias: Array, out: Array, low: int, high: int
) -> None:
    weight_t, activated = transposed(weight), np.empty((TILE, dice.shape[1]), dtype=np.float32)
    for top in range(low, high, TILE):
        end = min(top + TILE, high)
        tile = x[top:end]
        prefetch_rows(x, top, end)
        prefetch_rows(out, top, end)
        if len(dice):
            _activate(tile, dice, activated, activated[:0])
            tile = activated[: end - top]
        multiply(out[top:end], tile, weight_t, bias[None])


@kernel
def _backward(
    x: Array,  # the input of the Dice, if there is one
    dice: Array,
    weight: Array,
    share: Array,  # to add to every row of `d_out`, in place
    d_out: Array,
    d_x: Array,
    d_weight: Array,
    d_bias: Array,
    d_dice: Array,
) -> None:
    activated = np.empty((TILE, dice.shape[1]), dtype=np.float32)
    openings = np.empty_like(activated)
    for top in range(0, len(x), TILE):
        end = min(top + TILE, len(x))
        tile = x[top:end]
        prefetch_rows(x, top, end)
        prefetch_rows(d_out, top, end)
        for column in range(0, d_bias.shape[1], LANES):
            total = splat(0)
            for row in range(top, end):
                if len(share):
                    accumulate(d_out, row, column, load(share, 0, column))
                total += load(d_out, row, column)
            accumulate(d_bias, 0, column, total)
        if len(dice):
            _activate(tile, dice, activated, openings)
            tile = activated[: end - top]
        multiply(d_weight, d_out[top:end].T, tile, d_weight)
        if len(d_x):
            prefetch_rows(d_x, top, end)
            multiply(d_x[top:end], d_out[top:end], weight, None)
        for column in range(0, dice.shape[1], LANES):
            alpha, scale = load(dice, ALPHA, column), load(dice, SCALE, column)
            d_alpha, d_mean = splat(0), splat(0)
            for row in range(top, end):
                d, on = load(d_x, row, column), load(openings, row - top, column)
                d_off = d * (1 - on) * load(x, row, column)
                through_gate = d_off * (1 - alpha) * on * scale
                d_alpha += d_off
                d_mean -= through_gate
                store(d_x, row, column, d * (alpha + (1 - alpha) * on) + through_gate)
            accumulate(d_dice, ALPHA, column, d_alpha)
            accumulate(d_dice, MEAN, column, d_mean)
