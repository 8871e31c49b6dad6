"""DIN's attention, a tile of pairs at a time. No layer's output ever leaves the cache.

The backward pass works the tile out again, which is quicker than fetching it from memory.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cpu.autograd import apply, saved
from deeptimestream.ops.cpu.buffers import floats, zeros
from deeptimestream.ops.cpu.launch import array, run, split_windows, summed
from deeptimestream.ops.cpu.matmul import multiply
from deeptimestream.ops.cpu.simd import (
    LANES,
    accumulate,
    exp,
    if_above,
    inline,
    kernel,
    load,
    splat,
    store,
    total,
)
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.storage.arrays import Array

TILE = 48  # windows are added to a tile until it has this many pairs


def attention(
    query: Tensor,
    from_query: Tensor,
    keys: Tensor,
    from_key: Tensor,
    on_product: Tensor,
    second: Tensor,
    bias: Tensor,
    third: Tensor,
    history: JaggedHistory,
) -> Tensor:
    network = on_product, second, bias, third
    return apply(_Attention, query, from_query, keys, from_key, *network, *history.layout)


class _Attention(torch.autograd.Function):
    """softmax(third · relu(second · relu(on_product · (q k) + from_query + from_key) + bias))."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        query, from_query, keys, from_key, on_product, second, bias, third, *windows = map(
            array, tensors
        )
        start, length, offset = windows
        network = on_product.T.copy(), second.T.copy(), bias[None], third
        weights = floats(int(length.sum()))

        def work(s: slice) -> None:
            windows = query[s], from_query[s], start[s], length[s], offset[s]
            _forward(
                *windows, keys, from_key, *network, *_scratch(length, on_product, second), weights
            )

        run(work, split_windows(start, length, on_product.size + second.size, apart=False))
        output = torch.from_numpy(weights)
        ctx.save_for_backward(*tensors, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, on_product, second, bias, third, start, length, offset, weights = saved(ctx)
        query, from_query, keys, from_key = inputs
        network = on_product.T.copy(), second.T.copy(), bias[None], third
        d_query, d_from_query, d_keys, d_from_key = d_inputs = [zeros(*x.shape) for x in inputs]
        d_weights = array(gradient)

        def work(s: slice) -> list[Array]:
            d_network = [zeros(*x.shape) for x in (network[0], second, *network[2:])]
            scratch = _scratch(length, on_product, second)
            _backward(
                *(query[s], from_query[s], start[s], length[s], offset[s], keys, from_key),
                *(*network, on_product, second, *scratch, np.empty_like(scratch[1])),
                *(weights, d_weights, d_query[s], d_from_query[s], d_keys, d_from_key, *d_network),
            )
            return d_network

        shares = split_windows(start, length, 3 * (on_product.size + second.size), apart=True)
        d_product, d_second, d_bias, d_third = summed(run(work, shares))
        d_network = d_product.T, d_second, d_bias[0], d_third
        return *map(torch.from_numpy, d_inputs), *d_network, None, None, None


def _scratch(length: Array, on_product: Array, second: Array) -> list[Array]:
    """A tile of products and of each hidden layer, with every row on its own cache lines."""
    rows, widths = TILE + int(length.max(initial=0)), (*on_product.shape[::-1], len(second))
    # Zeroed, because the lanes past a row's end are read too.
    return [
        torch.zeros(rows, -(-width // LANES) * LANES, dtype=torch.float32, device="cpu").numpy()
        for width in widths
    ]


@inline
def _tile_end(length: Array, window: int) -> tuple[int, int]:
    pairs = 0
    while window < len(length) and pairs < TILE:
        window, pairs = window + 1, pairs + length[window]
    return window, pairs


@kernel
def _hidden_layers(
    query: Array,
    from_query: Array,
    start: Array,
    length: Array,
    keys: Array,
    from_key: Array,
    on_product: Array,
    second: Array,
    bias: Array,
    products: Array,
    first_layer: Array,
    second_layer: Array,
    low: int,
    high: int,
) -> None:
    """The first layer after its ReLU, and the second before."""
    pairs = 0
    for window in range(low, high):
        first, size = start[window], length[window]
        for column in range(0, keys.shape[1], LANES):
            q = load(query, window, column)
            for i in range(size):
                store(products, pairs + i, column, q * load(keys, first + i, column))
        pairs += size
    multiply(first_layer, products[:pairs, : keys.shape[1]], on_product, None)
    pairs = 0
    for window in range(low, high):
        first, size = start[window], length[window]
        for column in range(0, from_key.shape[1], LANES):
            q = load(from_query, window, column)
            for i in range(size):
                z = load(first_layer, pairs + i, column) + q + load(from_key, first + i, column)
                store(first_layer, pairs + i, column, if_above(z, 0, z, 0))
        pairs += size
    multiply(second_layer, first_layer[:pairs, : from_key.shape[1]], second, bias)


@kernel
def _forward(
    query: Array,
    from_query: Array,
    start: Array,
    length: Array,
    offset: Array,
    keys: Array,
    from_key: Array,
    on_product: Array,
    second: Array,
    bias: Array,
    third: Array,
    products: Array,
    first_layer: Array,
    second_layer: Array,
    weights: Array,
) -> None:
    low = 0
    while low < len(start):
        high, pairs = _tile_end(length, low)
        _hidden_layers(
            query, from_query, start, length, keys, from_key, on_product, second, bias,
            products, first_layer, second_layer, low, high,
        )  # fmt: skip
        for pair in range(pairs):
            logit = splat(0)
            for column in range(0, third.shape[1], LANES):
                z = load(second_layer, pair, column)
                logit += if_above(z, 0, z, 0) * load(third, 0, column)
            weights[offset[low] + pair] = total(logit)
        low = high
    for window in range(len(start)):
        _softmax(weights[None, offset[window] : offset[window] + length[window]])


@inline
def _softmax(row: Array) -> None:
    peak, mass = np.float32(-np.inf), splat(0)
    for i in range(row.shape[1]):
        peak = max(peak, row[0, i])
    for column in range(0, row.shape[1], LANES):
        store(row, 0, column, exp(load(row, 0, column) - peak))
        mass += load(row, 0, column)
    scale = 1 / total(mass)
    for column in range(0, row.shape[1], LANES):
        store(row, 0, column, load(row, 0, column) * scale)


@kernel
def _backward(
    query: Array,
    from_query: Array,
    start: Array,
    length: Array,
    offset: Array,
    keys: Array,
    from_key: Array,
    on_product_t: Array,
    second_t: Array,
    bias: Array,
    third: Array,
    on_product: Array,
    second: Array,
    products: Array,
    first_layer: Array,
    second_layer: Array,
    d_first_layer: Array,
    weights: Array,
    d_weights: Array,
    d_query: Array,
    d_from_query: Array,
    d_keys: Array,
    d_from_key: Array,
    d_on_product_t: Array,
    d_second: Array,
    d_bias: Array,
    d_third: Array,
) -> None:
    size, first_size, second_size = keys.shape[1], from_key.shape[1], third.shape[1]
    d_logits = np.empty(len(products), dtype=np.float32)
    low = 0
    while low < len(start):
        high, pairs = _tile_end(length, low)
        _hidden_layers(
            query, from_query, start, length, keys, from_key, on_product_t, second_t, bias,
            products, first_layer, second_layer, low, high,
        )  # fmt: skip
        for window in range(low, high):
            expected = np.float32(0)
            for pair in range(offset[window], offset[window] + length[window]):
                expected += weights[pair] * d_weights[pair]
            for pair in range(offset[window], offset[window] + length[window]):
                d_logits[pair - offset[low]] = weights[pair] * (d_weights[pair] - expected)

        for column in range(0, second_size, LANES):  # second_layer becomes its own gradient
            weight, d_weight, d_shift = load(third, 0, column), splat(0), splat(0)
            for pair in range(pairs):
                z = load(second_layer, pair, column)
                d_weight += if_above(z, 0, z, 0) * d_logits[pair]
                d = if_above(z, 0, weight * d_logits[pair], 0)
                d_shift += d
                store(second_layer, pair, column, d)
            accumulate(d_third, 0, column, d_weight)
            accumulate(d_bias, 0, column, d_shift)
        d_second_layer = second_layer[:pairs, :second_size]
        multiply(d_second, d_second_layer.T, first_layer[:pairs, :first_size], d_second)
        multiply(d_first_layer, d_second_layer, second, None)

        for window in range(low, high):
            first, pair = start[window], offset[window] - offset[low]
            for column in range(0, first_size, LANES):
                d_own = splat(0)
                for i in range(length[window]):
                    z = load(first_layer, pair + i, column)
                    d = if_above(z, 0, load(d_first_layer, pair + i, column), 0)
                    store(d_first_layer, pair + i, column, d)
                    accumulate(d_from_key, first + i, column, d)
                    d_own += d
                store(d_from_query, window, column, d_own)
        d_first = d_first_layer[:pairs, :first_size]
        multiply(d_on_product_t, products[:pairs, :size].T, d_first, d_on_product_t)
        multiply(products, d_first, on_product, None)  # and products theirs

        for window in range(low, high):
            first, pair = start[window], offset[window] - offset[low]
            for column in range(0, size, LANES):
                q, d_own = load(query, window, column), splat(0)
                for i in range(length[window]):
                    d = load(products, pair + i, column)
                    accumulate(d_keys, first + i, column, d * q)
                    d_own += d * load(keys, first + i, column)
                store(d_query, window, column, d_own)
        low = high
