"""The sampled softmax loss, with its gradients worked out while each tile of logits is at hand."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.arrays import Array
from deeptimestream.kernels.buffers import floats, zeros
from deeptimestream.kernels.launch import array, run, split_rows, summed
from deeptimestream.kernels.matmul import multiply
from deeptimestream.kernels.pooling import dot
from deeptimestream.kernels.simd import (
    LANES,
    exp,
    if_above,
    kernel,
    largest,
    load,
    splat,
    store,
    total,
)

TILE = 24  # rows


class FusedSoftmaxLoss(torch.autograd.Function):
    """The sum over the rows. The number of negatives is a multiple of 16."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        vector, positive, noise = map(array, tensors)
        noise_t, d_vector, d_positive = noise.T.copy(), floats(*vector.shape), floats(*vector.shape)

        def work(s: slice) -> list[Array]:
            own = [zeros(1), zeros(*noise_t.shape)]
            _loss(vector[s], positive[s], noise, noise_t, d_vector[s], d_positive[s], *own)
            return own

        loss, d_noise_t = summed(run(work, split_rows(len(vector), 3 * noise.size)))
        gradients = torch.from_numpy(d_vector), torch.from_numpy(d_positive), d_noise_t.T
        ctx.save_for_backward(*gradients, *tensors)
        return loss[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(each * gradient for each in ctx.saved_tensors[:3])


@kernel
def _loss(
    vector: Array,
    positive: Array,
    noise: Array,
    noise_t: Array,
    d_vector: Array,
    d_positive: Array,
    loss: Array,
    d_noise_t: Array,
) -> None:
    logits, summed_loss = np.empty((TILE, len(noise)), dtype=np.float32), 0.0
    for top in range(0, len(vector), TILE):
        end = min(top + TILE, len(vector))
        multiply(logits, vector[top:end], noise_t, None)
        for row in range(top, end):  # logits become their own gradient
            right = dot(vector, row, positive, row)
            peaks, masses = splat(right), splat(0)
            for column in range(0, len(noise), LANES):
                z = load(logits, row - top, column)
                peaks = if_above(z, peaks, z, peaks)
            peak = largest(peaks)
            for column in range(0, len(noise), LANES):
                odds = exp(load(logits, row - top, column) - peak)
                store(logits, row - top, column, odds)
                masses += odds
            wrong = total(masses)
            mass = wrong + np.exp(right - peak)
            summed_loss += np.log(mass) + peak - right
            for column in range(0, len(noise), LANES):
                store(logits, row - top, column, load(logits, row - top, column) * (1 / mass))
            for column in range(0, vector.shape[1], LANES):
                store(d_vector, row, column, load(positive, row, column) * (-wrong / mass))
                store(d_positive, row, column, load(vector, row, column) * (-wrong / mass))
        multiply(d_vector[top:end], logits[: end - top], noise, d_vector[top:end])
        multiply(d_noise_t, vector[top:end].T, logits, d_noise_t)
    loss[0] = summed_loss
