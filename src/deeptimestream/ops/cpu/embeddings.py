"""Weighted bags of embedding rows, from several tables side by side."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cpu.autograd import apply
from deeptimestream.ops.cpu.buffers import floats
from deeptimestream.ops.cpu.launch import array, run, split_rows
from deeptimestream.ops.cpu.simd import LANES, kernel, load, splat, store
from deeptimestream.storage.arrays import Array

_COST = 2000  # of a bag, in multiply-adds: it waits for memory


def embedding_bags(tables: Sequence[Tensor], bags: Sequence[Sequence[Tensor]]) -> Tensor:
    columns = [(offsets, rows, weights.float()) for offsets, rows, weights in bags]
    return apply(_Bags, columns, *tables)


class _Bags(torch.autograd.Function):
    """Takes the offsets, rows and weights for each table, then the tables."""

    @staticmethod
    def forward(ctx: Any, bags: Sequence[Sequence[Tensor]], *tables: Tensor) -> Tensor:
        weights, tokens = [array(t) for t in tables], [[array(part) for part in b] for b in bags]
        out = floats(len(tokens[0][0]) - 1, sum(weight.shape[1] for weight in weights))

        def work(s: slice) -> None:
            left = 0
            for weight, (offsets, rows, scale) in zip(weights, tokens, strict=True):
                _gather(weight, offsets[s.start : s.stop + 1], rows, scale, out[s], left)
                left += weight.shape[1]

        run(work, split_rows(len(out), _COST))
        ctx.save_for_backward(*tables, *chain.from_iterable(bags))
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_out, left, gradients = array(gradient), 0, []
        tensors, tables = ctx.saved_tensors, len(ctx.needs_input_grad) - 1
        for number, weight in enumerate(tensors[:tables]):
            offsets, rows, scale = tensors[tables + 3 * number :][:3]
            values = floats(len(rows), weight.shape[1])
            _spread(d_out, left, array(offsets), array(scale), values)
            parts = rows.long()[None], torch.from_numpy(values), weight.shape
            gradients.append(torch.sparse_coo_tensor(*parts, check_invariants=False))
            left += weight.shape[1]
        return None, *gradients


@kernel
def _gather(
    weight: Array, offsets: Array, rows: Array, scale: Array, out: Array, left: int
) -> None:
    """It may spill zeros to the right, so tables go from left to right."""
    for bag in range(len(out)):
        for column in range(0, weight.shape[1], LANES):
            summed = splat(0)
            for token in range(offsets[bag], offsets[bag + 1]):
                summed += load(weight, rows[token], column) * scale[token]
            store(out, bag, left + column, summed)


@kernel
def _spread(d_out: Array, left: int, offsets: Array, scale: Array, values: Array) -> None:
    for bag in range(len(d_out)):
        for token in range(offsets[bag], offsets[bag + 1]):
            for column in range(0, values.shape[1], LANES):
                store(values, token, column, load(d_out, bag, left + column) * scale[token])
