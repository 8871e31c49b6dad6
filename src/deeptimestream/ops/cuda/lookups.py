"""Reads of a log's index: searches, decaying counts and item-to-item streams."""

import triton
import triton.language as tl
from torch import Tensor

from deeptimestream.ops.cuda.tiles import decay, load_tile, side, store_tile, wave
from deeptimestream.ops.parameters import CounterColumns, PairTables, Sources

_SEARCHES, _COUNTS, _CANDIDATES, _VISITS, _TILE = 128, 32, 16, 32, 16


def bisect(values: Tensor, wanted: Tensor, low: Tensor, high: Tensor) -> Tensor:
    found, size = low.new_empty(low.shape), low.numel()
    tensors = map(Tensor.contiguous, (values, wanted, low, high))
    _bisect[triton.cdiv(size, _SEARCHES),](*tensors, found, size, _SEARCHES)
    return found


def counter_sums(counter: CounterColumns, low: Tensor, high: Tensor, now: Tensor) -> Tensor:
    size, modes, (*columns, stride) = len(low), counter.table.shape[1], counter
    sums, wanted = counter.table.new_empty(size, modes), map(Tensor.contiguous, (low, high, now))
    grid = (triton.cdiv(size, _COUNTS),)
    _counter_sums[grid](*columns, *wanted, sums, size, stride, modes, _COUNTS, _TILE)
    return sums


def pair_sums(
    near: Sources, tables: PairTables, now: Tensor, query: Tensor, item: Tensor
) -> Tensor:
    size, sources, (places, features) = len(item), near.source.shape[1], tables.by_place.shape
    sums, tensors = tables.rates.new_empty(size, features), (*near, *tables, now, query, item)
    _pair_sums[triton.cdiv(size, _CANDIDATES),](
        *(*map(Tensor.contiguous, tensors), sums, size, len(near.item), sources, places // 2),
        *(features, _CANDIDATES, _VISITS, side(sources), _TILE),
        num_warps=1,
        num_stages=1,
    )
    return sums


@triton.jit(do_not_specialize=["size"])
def _bisect(
    values: tl.tensor,
    wanted: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    found: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(wanted + at, at < size, 0)
    left, right = tl.load(low + at, at < size, 0), tl.load(high + at, at < size, 0)
    longest = tl.max(right - left, 0)
    while longest > 0:
        middle, is_open = (left + right) >> 1, left < right
        is_below = tl.load(values + middle, is_open, 0) < value
        left = tl.where(is_open & is_below, middle + 1, left)
        right = tl.where(is_open & ~is_below, middle, right)
        longest = longest >> 1
    tl.store(found + at, left, at < size)


@triton.jit(do_not_specialize=["size"])
def _counter_sums(
    time: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    checkpoints: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    now: tl.tensor,
    sums: tl.tensor,
    size: tl.tensor,
    STRIDE: tl.constexpr,
    MODES: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at, mode = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, TILE)
    first, event = tl.load(low + at, at < size, 0), tl.load(high + at, at < size, 0) - 1
    until, rates = tl.load(now + at, at < size, 0), tl.load(table + mode, mode < MODES, 0.0)
    state = tl.zeros((BLOCK, TILE), tl.float32)
    while tl.max(event - first, 0) >= 0:  # newest first, until a checkpoint stands for the rest
        is_left = event >= first
        then = tl.load(time + event, is_left, 0)
        is_saved = is_left & (event % STRIDE == STRIDE - 1) & (until >= then)
        share = (is_left & ~is_saved).to(tl.float32)
        if weight is not None:
            share *= tl.load(weight + event, is_left, 0.0)
        jump = load_tile(checkpoints, event // STRIDE, is_saved, mode, MODES)
        jump += wave(table, then, mode, MODES) * share[:, None]
        state += decay(rates, until - then) * jump
        event = tl.where(is_saved, first, event) - 1
    store_tile(sums, at, at < size, mode, MODES, state)


@triton.jit
def _neighbours(
    user: tl.tensor,
    item: tl.tensor,
    time: tl.tensor,
    events: tl.tensor,
    at: tl.tensor,
    step: tl.tensor,
    is_visit: tl.tensor,
    before: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The item `step` places from each visit, or -1 if there is none to see, and its time."""
    other = at + step
    is_pair = is_visit & (other >= 0) & (other < events) & (step != 0)
    then = tl.load(time + other, is_pair, 0)
    is_own = tl.load(user + other, is_pair, 0) == tl.load(user + at, is_pair, 0)
    return tl.load(item + other, is_pair & is_own & (then < before), -1), then


@triton.jit(do_not_specialize=["size", "events"])
def _pair_sums(
    user: tl.tensor,
    item: tl.tensor,
    time: tl.tensor,
    visit: tl.tensor,
    source: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    before: tl.tensor,
    by_source: tl.tensor,
    by_visits: tl.tensor,
    by_place: tl.tensor,
    by_overlap: tl.tensor,
    rates: tl.tensor,
    now: tl.tensor,
    query_of: tl.tensor,
    candidates: tl.tensor,
    sums: tl.tensor,
    size: tl.tensor,
    events: tl.tensor,
    SOURCES: tl.constexpr,
    REACH: tl.constexpr,
    FEATURES: tl.constexpr,
    CANDIDATES: tl.constexpr,
    VISITS: tl.constexpr,
    SOURCES_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes some candidates, and goes through the visits of each of their queries."""
    row, feature = tl.program_id(0) * CANDIDATES + tl.arange(0, CANDIDATES), tl.arange(0, TILE)
    query_of_row = tl.load(query_of + tl.minimum(row, size - 1)).to(tl.int32)
    candidate, is_feature = tl.load(candidates + row, row < size, -2), feature < FEATURES
    rate, back = tl.load(rates + feature, is_feature, 0.0), tl.arange(0, SOURCES_TILE)
    total = tl.zeros((CANDIDATES, TILE), tl.float32)
    for query in range(tl.min(query_of_row, 0), tl.max(query_of_row, 0) + 1):
        wanted = tl.where((query_of_row == query) & (candidate >= 0), candidate, -2).to(tl.int32)
        until, hidden_from = tl.load(now + query), tl.load(before + query)
        sources = tl.load(source + query * SOURCES + back, back < SOURCES, -1).to(tl.int32)
        for number in range(SOURCES):
            own = tl.load(source + query * SOURCES + number)
            first = tl.load(low + query * SOURCES + number)
            visits = (tl.load(high + query * SOURCES + number) - first).to(tl.int32)
            weight = tl.load(by_source + number * FEATURES + feature, is_feature, 0.0)
            weight *= tl.load(by_visits + visits * FEATURES + feature, is_feature, 0.0)
            for top in range(0, visits, VISITS):
                lane = top + tl.arange(0, VISITS)
                is_visit = lane < visits
                at = tl.load(visit + first + lane, is_visit, 0).to(tl.int64)
                overlap = tl.zeros((VISITS,), tl.int32)
                for place in range(2 * REACH + 1):
                    other, _then = _neighbours(
                        user, item, time, events, at, place - REACH, is_visit, hidden_from
                    )
                    is_source = tl.max((other[:, None] == sources[None, :]).to(tl.int32), 1)
                    overlap += tl.where((other >= 0) & (other != own), is_source, 0)
                by_visit = (
                    load_tile(by_overlap, overlap, is_visit, feature, FEATURES) * weight[None, :]
                )
                visited = tl.load(time + at, is_visit, 0)
                for place in range(2 * REACH + 1):
                    other, then = _neighbours(
                        user, item, time, events, at, place - REACH, is_visit, hidden_from
                    )
                    is_hit = (wanted[:, None] == other[None, :]).to(tl.float32)
                    if tl.max(is_hit) > 0:
                        pair = (
                            decay(rate, until - tl.where(place > REACH, then, visited)) * by_visit
                        )
                        pair *= tl.load(by_place + place * FEATURES + feature, is_feature, 0.0)[
                            None, :
                        ]
                        total += tl.dot(is_hit, pair, input_precision="tf32x3")
    store_tile(sums, row, row < size, feature, FEATURES, total)
