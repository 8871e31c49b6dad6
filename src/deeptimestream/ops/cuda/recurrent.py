"""GRU and AUGRU. A program takes a few windows through all their steps, with the state on chip.

Errors add up along a window, so states take TensorFloat-32 in training. Gradients take bfloat16.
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
    side,
    store_tile,
)
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.reference import recurrent as reference

_WINDOWS = 16  # the fewest rows that the tensor cores take


def gru(inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory) -> Tensor:
    if weight.shape[1] > WIDEST:
        return reference.gru(inputs, weight, bias, history)
    return _recur(history, None, inputs, weight, bias)


def augru(
    inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory, attention: Tensor
) -> Tensor:
    if weight.shape[1] > WIDEST:
        return reference.augru(inputs, weight, bias, history, attention)
    return _recur(history, attention.contiguous(), inputs, weight, bias)


def _recur(history: JaggedHistory, attention: Tensor | None, *tensors: Tensor) -> Tensor:
    options = history.query_pairs, torch.is_grad_enabled(), attention
    return _Recurrence.apply(*options, *map(Tensor.contiguous, tensors), *layout_of(history))


class _Recurrence(torch.autograd.Function):
    """With no attention, the state after each pair. With it, the state after each window."""

    @staticmethod
    def forward(
        ctx: Any, pairs: int, learns: bool, attention: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        weight, windows, size = tensors[1], len(tensors[3]), tensors[1].shape[1]
        out = weight.new_zeros(pairs if attention is None else windows, size)
        before = weight.new_zeros(pairs, size) if learns else None
        _launch(_forward, ["tf32" if learns else EXACT], attention, *tensors, before, out)
        ctx.save_for_backward(attention, *tensors, before)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        attention, inputs, *_, before = saved = ctx.saved_tensors
        d_attention = None if attention is None else torch.zeros_like(attention)
        d_inputs, d_hidden = (
            torch.zeros_like(inputs),
            before.new_zeros(len(before), inputs.shape[1]),
        )
        _launch(
            _backward,
            ["tf32", "bf16"],
            *saved,
            gradient.contiguous(),
            d_attention,
            d_inputs,
            d_hidden,
        )
        gradients = d_attention, d_inputs, d_hidden.T @ before, d_hidden.sum(0)
        return None, None, *gradients, None, None, None


def _launch(kernel: Any, precisions: list[str], *tensors: Any) -> None:
    windows, size = len(tensors[4]), tensors[2].shape[1]
    constants = size, side(size), _WINDOWS, *(precision_on(tensors[2], p) for p in precisions)
    kernel[triton.cdiv(windows, _WINDOWS),](*tensors, windows, *constants, num_stages=1)


@triton.jit
def _gate_weights(
    weight: tl.tensor, bias: tl.tensor, unit: tl.tensor, GATE: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    layer = load_tile(weight, GATE * SIZE + unit, unit < SIZE, unit, SIZE)
    return layer, tl.load(bias + GATE * SIZE + unit, unit < SIZE, 0.0)[None, :]


@triton.jit
def _gates(
    inputs: tl.tensor,
    event: tl.tensor,
    live: tl.tensor,
    unit: tl.tensor,
    state: tl.tensor,
    w_reset: tl.tensor,
    b_reset: tl.tensor,
    w_update: tl.tensor,
    b_update: tl.tensor,
    w_recall: tl.tensor,
    b_recall: tl.tensor,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`inputs` is read as three rows, a gate each, for every event."""
    reset = load_tile(inputs, 3 * event, live, unit, SIZE) + b_reset
    reset = tl.sigmoid(reset + dot(state, tl.trans(w_reset), PRECISION))
    update = load_tile(inputs, 3 * event + 1, live, unit, SIZE) + b_update
    update = tl.sigmoid(update + dot(state, tl.trans(w_update), PRECISION))
    recalled = dot(state, tl.trans(w_recall), PRECISION) + b_recall
    proposal = load_tile(inputs, 3 * event + 2, live, unit, SIZE) + reset * recalled
    return reset, update, recalled, 2 * tl.sigmoid(2 * proposal) - 1


@triton.jit
def _pace(attention: tl.tensor, pair: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The factor of the update gate. It is zero for a window that has ended."""
    pace = live.to(tl.float32)
    if attention is not None:
        pace = tl.load(attention + pair, live, 0.0)
    return pace[:, None]


@triton.jit(do_not_specialize=["windows"])
def _forward(
    attention: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    before: tl.tensor,
    out: tl.tensor,
    windows: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    WINDOWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    window, unit = tl.program_id(0) * WINDOWS + tl.arange(0, WINDOWS), tl.arange(0, TILE)
    size = tl.load(length + window, window < windows, 0).to(tl.int32)
    event = tl.load(start + window, window < windows, 0)
    pair = tl.load(offset + window, window < windows, 0)
    w_reset, b_reset = _gate_weights(weight, bias, unit, 0, SIZE)
    w_update, b_update = _gate_weights(weight, bias, unit, 1, SIZE)
    w_recall, b_recall = _gate_weights(weight, bias, unit, 2, SIZE)
    state = tl.zeros((WINDOWS, TILE), tl.float32)
    for step in range(tl.max(size, 0)):
        live = step < size
        if before is not None:
            store_tile(before, pair + step, live, unit, SIZE, state)
        _reset, update, _recalled, proposal = _gates(
            inputs, event + step, live, unit, state,
            w_reset, b_reset, w_update, b_update, w_recall, b_recall, SIZE, PRECISION,
        )  # fmt: skip
        state += _pace(attention, pair + step, live) * update * (proposal - state)
        if attention is None:
            store_tile(out, pair + step, live, unit, SIZE, state)
    if attention is not None:
        store_tile(out, window, window < windows, unit, SIZE, state)


@triton.jit(do_not_specialize=["windows"])
def _backward(
    attention: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    before: tl.tensor,
    d_out: tl.tensor,
    d_attention: tl.tensor,
    d_inputs: tl.tensor,
    d_hidden: tl.tensor,
    windows: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    WINDOWS: tl.constexpr,
    PRECISION: tl.constexpr,
    BACK_PRECISION: tl.constexpr,
) -> None:
    window, unit = tl.program_id(0) * WINDOWS + tl.arange(0, WINDOWS), tl.arange(0, TILE)
    size = tl.load(length + window, window < windows, 0).to(tl.int32)
    first_event = tl.load(start + window, window < windows, 0)
    first_pair = tl.load(offset + window, window < windows, 0)
    w_reset, b_reset = _gate_weights(weight, bias, unit, 0, SIZE)
    w_update, b_update = _gate_weights(weight, bias, unit, 1, SIZE)
    w_recall, b_recall = _gate_weights(weight, bias, unit, 2, SIZE)
    d_state, longest = tl.zeros((WINDOWS, TILE), tl.float32), tl.max(size, 0)
    if attention is not None:
        d_state = load_tile(d_out, window, window < windows, unit, SIZE)
    for back in range(longest):
        step = longest - 1 - back
        live, event, pair = step < size, first_event + step, first_pair + step
        state = load_tile(before, pair, live, unit, SIZE)
        reset, update, recalled, proposal = _gates(
            inputs, event, live, unit, state,
            w_reset, b_reset, w_update, b_update, w_recall, b_recall, SIZE, PRECISION,
        )  # fmt: skip
        if attention is None:
            d_state += load_tile(d_out, pair, live, unit, SIZE)
        pace, moved = _pace(attention, pair, live), d_state * update * (proposal - state)
        if attention is not None:
            tl.store(d_attention + pair, tl.sum(moved, 1), live)
        d_update = moved * pace * (1 - update)
        d_proposal = d_state * pace * update * (1 - proposal * proposal)
        d_reset, d_recalled = d_proposal * recalled * reset * (1 - reset), d_proposal * reset
        add_tile(d_inputs, 3 * event, live, unit, SIZE, d_reset)
        add_tile(d_inputs, 3 * event + 1, live, unit, SIZE, d_update)
        add_tile(d_inputs, 3 * event + 2, live, unit, SIZE, d_proposal)
        store_tile(d_hidden, 3 * pair, live, unit, SIZE, d_reset)
        store_tile(d_hidden, 3 * pair + 1, live, unit, SIZE, d_update)
        store_tile(d_hidden, 3 * pair + 2, live, unit, SIZE, d_recalled)
        d_state -= d_state * pace * update
        d_state += dot(d_reset, w_reset, BACK_PRECISION)
        d_state += dot(d_update, w_update, BACK_PRECISION)
        d_state += dot(d_recalled, w_recall, BACK_PRECISION)
