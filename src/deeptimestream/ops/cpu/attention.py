"""DIN's attention, a tile of pairs at a time. No layer's output ever leaves the cache.

The backward pass works the first layer out again, which is quicker than fetching it from memory.
Of the second it needs only which units were on, and that is kept as bits.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cpu.autograd import apply, saved
from deeptimestream.ops.cpu.buffers import floats, zeros
from deeptimestream.ops.cpu.launch import array, run, split_windows, summed
from deeptimestream.ops.cpu.matmul import multiply, transposed
from deeptimestream.ops.cpu.simd import (
    LANES,
    WIDE,
    accumulate,
    exp,
    if_above,
    in_lanes,
    inline,
    kernel,
    load,
    load_whole,
    positive_lanes,
    splat,
    store,
    store_whole,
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
        network = transposed(on_product), transposed(second), bias[None], third
        weights = floats(int(length.sum()))
        ctx.on = np.empty((len(weights), -(-len(second) // LANES)), dtype=np.uint16)

        def work(s: slice) -> None:
            windows = query[s], from_query[s], start[s], length[s], offset[s]
            _forward(*windows, keys, from_key, *network, weights, ctx.on)

        run(work, split_windows(start, length, on_product.size + second.size, apart=False))
        output = torch.from_numpy(weights)
        ctx.save_for_backward(*tensors, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, on_product, second, bias, third, start, length, offset, weights = saved(ctx)
        query, from_query, keys, from_key = inputs
        network = transposed(on_product), on_product, third.T * second
        d_query, d_from_query, d_keys, d_from_key = d_inputs = [zeros(*x.shape) for x in inputs]
        d_weights = array(gradient)

        def work(s: slice) -> list[Array]:
            sums = [zeros(*x.shape) for x in (network[0], second, third)]
            _backward(
                *(query[s], from_query[s], start[s], length[s], offset[s], keys, from_key),
                *(*network, weights, ctx.on, d_weights),
                *(d_query[s], d_from_query[s], d_keys, d_from_key, *sums),
            )
            return sums

        shares = split_windows(start, length, 3 * (on_product.size + second.size), apart=True)
        d_product, by_input, by_unit = summed(run(work, shares))
        # The sums leave out `third`, so that its own gradient follows from them.
        second_, bias_, third_ = map(torch.from_numpy, (second, bias, third))
        d_third = (by_input * second_).sum(1) + by_unit * bias_
        d_network = d_product.T, by_input * third_.T, (by_unit * third_)[0], d_third
        return *map(torch.from_numpy, d_inputs), *d_network, None, None, None


@kernel
def _scratch(length: Array, width: int) -> Array:
    """For a tile, with each row on cache lines of its own and with zeros past its end."""
    rows, stride = TILE, -(-width // WIDE) * WIDE
    for size in length:
        rows = max(rows, TILE + size)
    spare = np.zeros(rows * stride + WIDE, dtype=np.float32)
    first = -np.int64(spare.ctypes.data // 4) % WIDE
    return spare[first : first + rows * stride].reshape(rows, stride)


@inline
def _tile_end(length: Array, window: int) -> tuple[int, int]:
    pairs = 0
    while window < len(length) and pairs < TILE:
        window, pairs = window + 1, pairs + length[window]
    return window, pairs


@kernel
def _first_layer(
    query: Array,
    from_query: Array,
    start: Array,
    length: Array,
    keys: Array,
    from_key: Array,
    on_product: Array,
    products: Array,
    layer: Array,
    low: int,
    high: int,
) -> None:
    pairs = 0
    for window in range(low, high):
        first, size = start[window], length[window]
        for column in range(0, keys.shape[1], LANES):
            q = load(query, window, column)
            for i in range(size):
                store_whole(products, pairs + i, column, q * load(keys, first + i, column))
        pairs += size
    multiply(layer, products[:pairs, : keys.shape[1]], on_product, None)
    pairs = 0
    for window in range(low, high):
        first, size = start[window], length[window]
        for column in range(0, from_key.shape[1], LANES):
            q = load(from_query, window, column)
            for i in range(size):
                z = load_whole(layer, pairs + i, column) + q + load(from_key, first + i, column)
                store_whole(layer, pairs + i, column, if_above(z, 0, z, 0))
        pairs += size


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
    weights: Array,
    on: Array,
) -> None:
    products, first_layer = _scratch(length, keys.shape[1]), _scratch(length, len(second))
    second_layer, low = _scratch(length, third.shape[1]), 0
    while low < len(start):
        high, pairs = _tile_end(length, low)
        _first_layer(
            query, from_query, start, length, keys, from_key, on_product, products, first_layer,
            low, high,
        )  # fmt: skip
        multiply(second_layer, first_layer[:pairs, : len(second)], second, bias)
        for pair in range(pairs):
            logit, place = splat(0), np.uint64(offset[low] + pair)
            for part in range(on.shape[1]):
                z = load_whole(second_layer, pair, part * LANES)
                logit += if_above(z, 0, z, 0) * load(third, 0, part * LANES)
                on[place, part] = positive_lanes(z)
            weights[place] = total(logit)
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
    on_product: Array,
    second: Array,  # each row times its unit's weight in the third layer
    weights: Array,
    on: Array,
    d_weights: Array,
    d_query: Array,
    d_from_query: Array,
    d_keys: Array,
    d_from_key: Array,
    d_on_product_t: Array,
    by_input: Array,  # for each second unit, where it is on: Σ d_logit × the first layer
    by_unit: Array,  # and Σ d_logit
) -> None:
    size, (second_size, first_size) = keys.shape[1], second.shape
    products, d_second_layer = _scratch(length, size), _scratch(length, second_size)
    first_layer, d_first_layer = _scratch(length, first_size), _scratch(length, first_size)
    d_logits, low = np.empty(len(products), dtype=np.float32), 0
    while low < len(start):
        high, pairs = _tile_end(length, low)
        _first_layer(
            query, from_query, start, length, keys, from_key, on_product_t, products, first_layer,
            low, high,
        )  # fmt: skip
        for window in range(low, high):
            expected = np.float32(0)
            for pair in range(offset[window], offset[window] + length[window]):
                expected += weights[pair] * d_weights[pair]
            for pair in range(offset[window], offset[window] + length[window]):
                d_logits[pair - offset[low]] = weights[pair] * (d_weights[pair] - expected)

        for part in range(on.shape[1]):
            d_shift = splat(0)
            for pair in range(pairs):
                d = in_lanes(on[np.uint64(offset[low] + pair), part], splat(d_logits[pair]))
                d_shift += d
                store_whole(d_second_layer, pair, part * LANES, d)
            accumulate(by_unit, 0, part * LANES, d_shift)
        d_second = d_second_layer[:pairs, :second_size]
        multiply(by_input, d_second.T, first_layer[:pairs, :first_size], by_input)
        multiply(d_first_layer, d_second, second, None)

        for window in range(low, high):
            first, pair = start[window], offset[window] - offset[low]
            for column in range(0, first_size, LANES):
                d_own = splat(0)
                for i in range(length[window]):
                    z = load_whole(first_layer, pair + i, column)
                    d = if_above(z, 0, load_whole(d_first_layer, pair + i, column), 0)
                    store_whole(d_first_layer, pair + i, column, d)
                    accumulate(d_from_key, first + i, column, d)
                    d_own += d
                store(d_from_query, window, column, d_own)
        d_first = d_first_layer[:pairs, :first_size]
        multiply(d_on_product_t, products[:pairs, :size].T, d_first, d_on_product_t)
        multiply(products, d_first, on_product, None)  # which become their own gradient

        for window in range(low, high):
            first, pair = start[window], offset[window] - offset[low]
            for column in range(0, size, LANES):
                q, d_own = load(query, window, column), splat(0)
                for i in range(length[window]):
                    d = load_whole(products, pair + i, column)
                    accumulate(d_keys, first + i, column, d * q)
                    d_own += d * load(keys, first + i, column)
                store(d_query, window, column, d_own)
        low = high
