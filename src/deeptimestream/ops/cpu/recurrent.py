"""GRU and AUGRU, on a few windows at a time, longest first, so that no step is spent on padding."""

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
    Lanes,
    accumulate,
    inline,
    kernel,
    load,
    prefetch,
    sigmoid,
    splat,
    store,
    total,
)
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.storage.arrays import Array

TILE = 24  # windows that step together
RESET, UPDATE, PROPOSAL = range(3)
_ONE = np.float32(1)


def gru(inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory) -> Tensor:
    return apply(_Recurrence, None, inputs, weight, bias, *history.layout)


def augru(
    inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory, attention: Tensor
) -> Tensor:
    return apply(_Recurrence, attention, inputs, weight, bias, *history.layout)


class _Recurrence(torch.autograd.Function):
    """With no attention, the state after each pair. With it, the state after each window."""

    @staticmethod
    def forward(ctx: Any, attention: Tensor | None, *tensors: Tensor) -> Tensor:
        tensors = tensors[0].new_empty(0) if attention is None else attention, *tensors
        scale, inputs, weight, bias, start, length, offset = map(array, tensors)
        size = weight.shape[1]
        every_state = attention is None or any(ctx.needs_input_grad)
        states, final = floats(int(length.sum()) * every_state, size), zeros(len(start), size)
        shared = (
            inputs.reshape(-1, size),
            scale,
            transposed(weight),
            bias[None],
            start,
            length,
            offset,
        )
        shares = split_windows(start, length, 2 * weight.size, apart=False)
        run(lambda s: _forward(_longest_first(length, s), *shared, states, final), shares)
        by_pair, ctx.attends = torch.from_numpy(states), attention is not None
        ctx.save_for_backward(*tensors, by_pair)
        return torch.from_numpy(final) if ctx.attends else by_pair

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scale, inputs, weight, bias, start, length, offset, states = saved(ctx)
        inputs, bias = inputs.reshape(-1, weight.shape[1]), bias[None]
        shared = inputs, scale, transposed(weight), bias, start, length, offset
        d_out, d_inputs, d_scale = array(gradient), zeros(*inputs.shape), floats(len(scale))

        def work(s: slice) -> list[Array]:
            sums = [zeros(*weight.shape), zeros(*bias.shape)]
            gradients = d_out, d_inputs, d_scale, *sums
            _backward(_longest_first(length, s), *shared, weight, states, ctx.attends, *gradients)
            return sums

        d_weight, d_bias = summed(
            run(work, split_windows(start, length, 5 * weight.size, apart=True))
        )
        d_attention = torch.from_numpy(d_scale) if ctx.attends else None
        d_events = torch.from_numpy(d_inputs).view(-1, len(weight))
        return d_attention, d_events, d_weight, d_bias[0], None, None, None


def _longest_first(length: Array, share: slice) -> Array:
    return share.start + np.argsort(-length[share], kind="stable")


@inline
def _gates(inputs: Array, event: int, hidden: Array, row: int, column: int) -> tuple[Lanes, ...]:
    """Both tables have three rows, a gate each, for every event or window."""
    event, row = 3 * event, 3 * row
    reset = sigmoid(load(inputs, event + RESET, column) + load(hidden, row + RESET, column))
    update = sigmoid(load(inputs, event + UPDATE, column) + load(hidden, row + UPDATE, column))
    recalled = load(hidden, row + PROPOSAL, column)
    proposal = 2 * sigmoid(2 * (load(inputs, event + PROPOSAL, column) + reset * recalled)) - 1
    return reset, update, recalled, proposal


@inline
def _prefetch_gates(table: Array, event: int, column: int) -> None:
    for gate in range(3):
        prefetch(table, 3 * event + gate, column)


@inline
def _still_running(windows: Array, length: Array, step: int) -> int:
    count = len(windows)
    while length[windows[count - 1]] <= step:
        count -= 1
    return count


@kernel
def _forward(
    order: Array,
    inputs: Array,
    scale: Array,
    weight_t: Array,
    bias: Array,
    start: Array,
    length: Array,
    offset: Array,
    states: Array,
    final: Array,
) -> None:
    size = inputs.shape[1]
    hidden = np.empty((TILE, 3 * size), dtype=np.float32)
    hidden_gates = hidden.reshape(3 * TILE, size)
    for top in range(0, len(order), TILE):
        windows, state = order[top : top + TILE], np.zeros((TILE, size), dtype=np.float32)
        for step in range(length[windows[0]]):
            running = _still_running(windows, length, step)
            multiply(hidden, state[:running], weight_t, bias)
            for column in range(0, size, LANES):
                for row in range(running):
                    window = windows[row]
                    pair = offset[window] + step
                    _prefetch_gates(inputs, start[window] + step + 1, column)
                    prefetch(states, pair + 1, column)
                    _, update, _, proposal = _gates(
                        inputs, start[window] + step, hidden_gates, row, column
                    )
                    old = load(state, row, column)
                    new = old + (scale[pair] if len(scale) else _ONE) * update * (proposal - old)
                    store(state, row, column, new)
                    if len(states):
                        store(states, pair, column, new)
        for row in range(len(windows)):
            for column in range(0, size, LANES):
                store(final, windows[row], column, load(state, row, column))


@kernel
def _backward(
    order: Array,
    inputs: Array,
    scale: Array,
    weight_t: Array,
    bias: Array,
    start: Array,
    length: Array,
    offset: Array,
    weight: Array,
    states: Array,
    attends: bool,
    d_out: Array,
    d_inputs: Array,
    d_scale: Array,
    d_weight: Array,
    d_bias: Array,
) -> None:
    size = inputs.shape[1]
    hidden = np.empty((TILE, 3 * size), dtype=np.float32)
    hidden_gates, state = hidden.reshape(3 * TILE, size), np.empty((TILE, size), dtype=np.float32)
    d_attention = np.empty((TILE, LANES), dtype=np.float32)
    for top in range(0, len(order), TILE):
        windows, d_state = order[top : top + TILE], np.zeros((TILE, size), dtype=np.float32)
        for row in range(len(windows) if attends else 0):
            for column in range(0, size, LANES):
                store(d_state, row, column, load(d_out, windows[row], column))
        for step in range(length[windows[0]] - 1, -1, -1):
            running = _still_running(windows, length, step)
            for row in range(running):
                for column in range(0, size, LANES):
                    before = (
                        load(states, offset[windows[row]] + step - 1, column) if step else splat(0)
                    )
                    store(state, row, column, before)
            multiply(hidden, state[:running], weight_t, bias)
            # Columns go outside: a load that overlaps a masked store just before it would stall.
            for column in range(0, size, LANES):  # `hidden` becomes its own gradient
                for row in range(running):
                    pair, event = offset[windows[row]] + step, start[windows[row]] + step
                    _prefetch_gates(inputs, event - 1, column)
                    _prefetch_gates(d_inputs, event - 1, column)
                    prefetch(states, pair - 2, column)
                    reset, update, recalled, proposal = _gates(
                        inputs, event, hidden_gates, row, column
                    )
                    attention, d = scale[pair] if attends else _ONE, load(d_state, row, column)
                    if not attends:
                        prefetch(d_out, pair - 1, column)
                        d += load(d_out, pair, column)
                    moved = d * update * (proposal - load(state, row, column))
                    d_update = moved * attention * (1 - update)
                    d_proposal = d * attention * update * (1 - proposal * proposal)
                    d_reset = d_proposal * recalled * reset * (1 - reset)
                    store(
                        d_attention, row, 0, moved + load(d_attention, row, 0) if column else moved
                    )
                    store(d_state, row, column, d - d * attention * update)
                    store(hidden_gates, 3 * row + RESET, column, d_reset)
                    store(hidden_gates, 3 * row + UPDATE, column, d_update)
                    store(hidden_gates, 3 * row + PROPOSAL, column, d_proposal * reset)
                    accumulate(d_inputs, 3 * event + RESET, column, d_reset)
                    accumulate(d_inputs, 3 * event + UPDATE, column, d_update)
                    accumulate(d_inputs, 3 * event + PROPOSAL, column, d_proposal)
            for row in range(running if attends else 0):
                d_scale[offset[windows[row]] + step] = total(load(d_attention, row, 0))
            for column in range(0, 3 * size, LANES):
                d_shift = splat(0)
                for row in range(running):
                    d_shift += load(hidden, row, column)
                accumulate(d_bias, 0, column, d_shift)
            multiply(d_weight, hidden[:running].T, state[:running], d_weight)
            multiply(d_state, hidden[:running], weight, d_state)
