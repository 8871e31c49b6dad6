"""DIN's attention. A program keeps the weights on the chip, and takes window after window.

No layer's output reaches memory: the backward pass works each tile out again. Training multiplies
in bfloat16 and adds in float32. Scoring is nearly as exact as on the CPU.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from deeptimestream.ops.cuda.tiles import (
    EXACT,
    WIDEST,
    add_tile,
    dot,
    layout_of,
    load_tile,
    precision_on,
    processors,
    side,
)
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.reference.attention import attention as reference

_LONG = 24  # pairs in the average window, from which tiles are taller; any more would spill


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
    tensors = query, from_query, keys, from_key, on_product, second, bias, third
    if max(keys.shape[1], len(second), second.shape[1] / 2) > WIDEST:
        return reference(*tensors, history)
    options = history.query_pairs, precision_on(keys, "bf16" if torch.is_grad_enabled() else EXACT)
    return _Attention.apply(*options, *map(Tensor.contiguous, tensors), *layout_of(history))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: int, precision: str, *tensors: Tensor) -> Tensor:
        query, second, (_, length, offset) = tensors[0], tensors[5], tensors[8:]
        windows, sizes = len(query), (query.shape[1], *second.shape[::-1])
        ctx.constants = *sizes, *map(side, sizes), 32 if pairs > _LONG * windows else 16, precision
        logits, weights = query.new_empty(pairs), query.new_zeros(pairs)
        programs = min(windows, 4 * processors(query.device))
        _forward[programs,](*tensors, logits, windows, *ctx.constants, num_warps=4, num_stages=1)
        _softmax[windows,](logits, length, offset, weights, 128, num_warps=1)
        ctx.save_for_backward(*tensors, weights)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, weights = ctx.saved_tensors
        gradients, windows = [torch.zeros_like(each) for each in tensors[:8]], len(tensors[0])
        programs = min(windows, processors(weights.device))
        _backward[programs,](
            *(*tensors, weights, gradient.contiguous(), *gradients, windows, *ctx.constants),
            num_warps=8,
            num_stages=1,
        )
        return None, None, *gradients, None, None, None


@triton.jit
def _layer(
    weight: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(weight, outputs, outputs < OUTPUTS, inputs, INPUTS)
    if PRECISION == "bf16":
        tile = tile.to(tl.bfloat16)
    return tile


@triton.jit
def _hidden_layers(
    product: tl.tensor,
    z: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    b2: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """After their ReLUs. `z` is the query's and the keys' own shares of the first."""
    h1 = tl.maximum(dot(product, tl.trans(w1), PRECISION) + z, 0.0)
    return h1, tl.maximum(dot(h1, tl.trans(w2), PRECISION) + b2[None, :], 0.0)


@triton.jit(do_not_specialize=["windows"])
def _forward(
    query: tl.tensor,
    from_query: tl.tensor,
    keys: tl.tensor,
    from_key: tl.tensor,
    on_product: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
    third: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    logits: tl.tensor,
    windows: tl.tensor,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    FIRST_TILE: tl.constexpr,
    SECOND_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    d, h, g = tl.arange(0, SIZE_TILE), tl.arange(0, FIRST_TILE), tl.arange(0, SECOND_TILE)
    w1 = _layer(on_product, h, d, FIRST, SIZE, PRECISION)
    w2 = _layer(second, g, h, SECOND, FIRST, PRECISION)
    b2, w3 = tl.load(bias + g, g < SECOND, 0.0), tl.load(third + g, g < SECOND, 0.0)
    for window in range(tl.program_id(0), windows, tl.num_programs(0)):
        first, size = tl.load(start + window), tl.load(length + window).to(tl.int32)
        q = tl.load(query + window * SIZE + d, d < SIZE, 0.0)[None, :]
        own = tl.load(from_query + window * FIRST + h, h < FIRST, 0.0)[None, :]
        for top in range(0, size, ROWS):
            row = top + tl.arange(0, ROWS)
            product = load_tile(keys, first + row, row < size, d, SIZE) * q
            z = load_tile(from_key, first + row, row < size, h, FIRST) + own
            _h1, h2 = _hidden_layers(product, z, w1, w2, b2, PRECISION)
            pair = tl.load(offset + window) + row
            tl.store(logits + pair, tl.sum(h2 * w3[None, :], 1), row < size)


@triton.jit
def _softmax(
    logits: tl.tensor, length: tl.tensor, offset: tl.tensor, weights: tl.tensor, ROWS: tl.constexpr
) -> None:
    window, lane = tl.program_id(0), tl.arange(0, ROWS)
    size, pair = tl.load(length + window).to(tl.int32), tl.load(offset + window) + lane
    peaks, masses = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    for top in range(0, size, ROWS):
        peaks = tl.maximum(peaks, tl.load(logits + pair + top, top + lane < size, -1e30))
    peak = tl.max(peaks, 0)
    for top in range(0, size, ROWS):
        masses += tl.exp(tl.load(logits + pair + top, top + lane < size, -1e30) - peak)
    mass = tl.sum(masses, 0)
    for top in range(0, size, ROWS):
        odds = tl.exp(tl.load(logits + pair + top, top + lane < size, -1e30) - peak)
        tl.store(weights + pair + top, odds / mass, top + lane < size)


@triton.jit(do_not_specialize=["windows"])
def _backward(
    query: tl.tensor,
    from_query: tl.tensor,
    keys: tl.tensor,
    from_key: tl.tensor,
    on_product: tl.tensor,
    second: tl.tensor,
    bias: tl.tensor,
    third: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    weights: tl.tensor,
    d_weights: tl.tensor,
    d_query: tl.tensor,
    d_from_query: tl.tensor,
    d_keys: tl.tensor,
    d_from_key: tl.tensor,
    d_on_product: tl.tensor,
    d_second: tl.tensor,
    d_bias: tl.tensor,
    d_third: tl.tensor,
    windows: tl.tensor,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    FIRST_TILE: tl.constexpr,
    SECOND_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    d, h, g = tl.arange(0, SIZE_TILE), tl.arange(0, FIRST_TILE), tl.arange(0, SECOND_TILE)
    w1 = _layer(on_product, h, d, FIRST, SIZE, PRECISION)
    w2 = _layer(second, g, h, SECOND, FIRST, PRECISION)
    b2, w3 = tl.load(bias + g, g < SECOND, 0.0), tl.load(third + g, g < SECOND, 0.0)
    d_w1 = tl.zeros((FIRST_TILE, SIZE_TILE), tl.float32)
    d_w2 = tl.zeros((SECOND_TILE, FIRST_TILE), tl.float32)
    d_b2, d_w3 = tl.zeros((SECOND_TILE,), tl.float32), tl.zeros((SECOND_TILE,), tl.float32)
    for window in range(tl.program_id(0), windows, tl.num_programs(0)):
        first, size = tl.load(start + window), tl.load(length + window).to(tl.int32)
        lane, pairs = tl.arange(0, ROWS), tl.load(offset + window)
        q = tl.load(query + window * SIZE + d, d < SIZE, 0.0)[None, :]
        own = tl.load(from_query + window * FIRST + h, h < FIRST, 0.0)[None, :]
        pulls = tl.zeros((ROWS,), tl.float32)
        for top in range(0, size, ROWS):
            weight = tl.load(weights + pairs + top + lane, top + lane < size, 0.0)
            pulls += weight * tl.load(d_weights + pairs + top + lane, top + lane < size, 0.0)
        expected = tl.sum(pulls, 0)
        d_q, d_own = tl.zeros((SIZE_TILE,), tl.float32), tl.zeros((FIRST_TILE,), tl.float32)
        for top in range(0, size, ROWS):
            row = top + lane
            k = load_tile(keys, first + row, row < size, d, SIZE)
            z = load_tile(from_key, first + row, row < size, h, FIRST) + own
            h1, h2 = _hidden_layers(k * q, z, w1, w2, b2, PRECISION)
            pull = tl.load(d_weights + pairs + row, row < size, 0.0) - expected
            d_logit = (tl.load(weights + pairs + row, row < size, 0.0) * pull)[:, None]
            d_w3 += tl.sum(h2 * d_logit, 0)
            d_h2 = tl.where(h2 > 0, d_logit * w3[None, :], 0.0)
            d_b2 += tl.sum(d_h2, 0)
            d_w2 += dot(tl.trans(d_h2), h1, PRECISION)
            d_h1 = tl.where(h1 > 0, dot(d_h2, w2, PRECISION), 0.0)
            add_tile(d_from_key, first + row, row < size, h, FIRST, d_h1)
            d_own += tl.sum(d_h1, 0)
            d_w1 += dot(tl.trans(d_h1), k * q, PRECISION)
            d_product = dot(d_h1, w1, PRECISION)
            add_tile(d_keys, first + row, row < size, d, SIZE, d_product * q)
            d_q += tl.sum(d_product * k, 0)
        tl.store(d_query + window * SIZE + d, d_q, d < SIZE)
        tl.store(d_from_query + window * FIRST + h, d_own, h < FIRST)
    add_tile(d_on_product, h, h < FIRST, d, SIZE, d_w1)
    add_tile(d_second, g, g < SECOND, h, FIRST, d_w2)
    tl.atomic_add(d_bias + g, d_b2, g < SECOND, sem="relaxed")
    tl.atomic_add(d_third + g, d_w3, g < SECOND, sem="relaxed")
