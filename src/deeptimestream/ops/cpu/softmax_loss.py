"""The sampled softmax loss, with its gradients worked out while each tile of logits is at hand."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cpu.autograd import apply
from deeptimestream.ops.cpu.buffers import floats, zeros
from deeptimestream.ops.cpu.launch import array, run, split_rows, summed
from deeptimestream.ops.cpu.matmul import multiply
from deeptimestream.ops.cpu.simd import (
    LANES,
    dot,
    exp,
    if_above,
    kernel,
    largest,
    load,
    splat,
    store,
    total,
)
from deeptimestream.storage.arrays import Array

TILE = 24  # rows


def sampled_softmax_loss(vector: Tensor, positive: Tensor, negatives: Tensor) -> Tensor:
    return apply(_SoftmaxLoss, vector, positive, negatives)


class _SoftmaxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        vector, positive, negatives = map(array, tensors)
        negatives_t, d_vector, d_positive = (
            negatives.T.copy(),
            floats(*vector.shape),
            floats(*vector.shape),
        )

        def work(s: slice) -> list[Array]:
            sums = [zeros(1), zeros(*negatives_t.shape)]
            _loss(vector[s], positive[s], negatives, negatives_t, d_vector[s], d_positive[s], *sums)
            return sums

        loss, d_negatives_t = summed(run(work, split_rows(len(vector), 3 * negatives.size)))
        gradients = torch.from_numpy(d_vector), torch.from_numpy(d_positive), d_negatives_t.T
        ctx.save_for_backward(*gradients, *tensors)
        return loss[0].clone()  # autograd forbids `*=` on a view that is made here

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(each * gradient for each in ctx.saved_tensors[:3])


@kernel
def _loss(
    vector: Array,
    positive: Array,
    negatives: Array,
    negatives_t: Array,
    d_vector: Array,
    d_positive: Array,
    loss: Array,
    d_negatives_t: Array,
) -> None:
    # Whole vectors are read from `padded`, where the lanes past the last negative never win.
    padded = np.full((TILE, -(-len(negatives) // LANES) * LANES), -np.inf, dtype=np.float32)
    logits, summed_loss = padded[:, : len(negatives)], 0.0
    for top in range(0, len(vector), TILE):
        end = min(top + TILE, len(vector))
        multiply(logits, vector[top:end], negatives_t, None)
        for row in range(top, end):  # logits become their sums gradient
            right = dot(vector, row, positive, row)
            peaks, masses = splat(right), splat(0)
            for column in range(0, len(negatives), LANES):
                z = load(padded, row - top, column)
                peaks = if_above(z, peaks, z, peaks)
            peak = largest(peaks)
            for column in range(0, len(negatives), LANES):
                odds = exp(load(padded, row - top, column) - peak)
                store(logits, row - top, column, odds)
                masses += odds
            wrong = total(masses)
            mass = wrong + np.exp(right - peak)
            summed_loss += np.log(mass) + peak - right
            for column in range(0, len(negatives), LANES):
                store(logits, row - top, column, load(logits, row - top, column) * (1 / mass))
            for column in range(0, vector.shape[1], LANES):
                store(d_vector, row, column, load(positive, row, column) * (-wrong / mass))
                store(d_positive, row, column, load(vector, row, column) * (-wrong / mass))
        multiply(d_vector[top:end], logits[: end - top], negatives, d_vector[top:end])
        multiply(d_negatives_t, vector[top:end].T, logits, d_negatives_t)
    loss[0] = summed_loss
