"""Each window's decayed state, a program for each. PyTorch multiplies it with the candidates."""

import triton
import triton.language as tl
from torch import Tensor

from deeptimestream.ops.cuda.tiles import (
    WIDEST,
    decay,
    layout_of,
    load_tile,
    side,
    store_tile,
    wave,
)
from deeptimestream.ops.history import JaggedHistory

_ROWS, _MODES = 16, 16


def decayed_history_match(
    events: Tensor,
    target: Tensor,
    history: JaggedHistory,
    event_time: Tensor,
    time: Tensor,
    now: Tensor,
    table: Tensor,
    mixture: Tensor,
) -> tuple[Tensor, Tensor]:
    queries, modes, size = len(time), len(mixture), events.shape[1]
    state, weights = events.new_empty(queries, modes, size), events.new_zeros(history.query_pairs)
    tensors = map(Tensor.contiguous, (events, event_time, time, now, table, mixture))
    columns = min(side(size), WIDEST)
    _states[queries, triton.cdiv(size, columns)](
        *tensors,
        *layout_of(history),
        state,
        weights,
        size,
        modes,
        _ROWS,
        columns,
        _MODES,
        num_warps=2,
    )
    return (state.index_select(0, history.query) * target[:, None]).sum(2), weights


@triton.jit
def _states(
    events: tl.tensor,
    event_time: tl.tensor,
    time: tl.tensor,
    now: tl.tensor,
    table: tl.tensor,
    mixture: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    SIZE: tl.constexpr,
    MODES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODES_TILE: tl.constexpr,
) -> None:
    query, mode = tl.program_id(0), tl.arange(0, MODES_TILE)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, size = tl.load(start + query), tl.load(length + query).to(tl.int32)
    rates, shares = (
        tl.load(table + mode, mode < MODES, 0.0),
        tl.load(mixture + mode, mode < MODES, 0.0),
    )
    scale = tl.rsqrt(tl.maximum(size, 1).to(tl.float32))
    state = tl.zeros((MODES_TILE, COLUMNS), tl.float32)
    for top in range(0, size, ROWS):
        row = top + tl.arange(0, ROWS)
        then = tl.load(event_time + first + row, row < size, 0)
        response = decay(rates, tl.load(now + query) - then) * scale
        response *= wave(table, tl.load(time + query) - then, mode, MODES)
        tile = load_tile(events, first + row, row < size, column, SIZE)
        state += tl.dot(tl.trans(response), tile, input_precision="tf32x3")
        pair = tl.load(offset + query) + row
        tl.store(weights + pair, tl.sum(response * shares[None, :], 1), row < size)
    store_tile(states, query * MODES + mode, mode < MODES, column, SIZE, state)
