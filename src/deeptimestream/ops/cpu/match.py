"""Each candidate's product with its decayed history, a window at a time."""

import numpy as np
import torch
from torch import Tensor

from deeptimestream.ops.cpu.buffers import floats
from deeptimestream.ops.cpu.launch import array, run, split_windows
from deeptimestream.ops.cpu.matmul import multiply
from deeptimestream.ops.cpu.modes import decay, wave
from deeptimestream.ops.cpu.simd import kernel, load_wide, store, total
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.storage.arrays import Array

_COST = 2000  # of a pair, in multiply-adds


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
    start, length, offset = map(array, history.layout)
    first = np.searchsorted(array(history.query), np.arange(len(start) + 1))
    shared = *map(array, (events, target, event_time, table)), array(mixture)[None]
    by_query, modes = [array(time), array(now), start, length, offset], len(mixture)
    match, weights = floats(len(target), modes), floats(history.query_pairs)

    def work(s: slice) -> None:
        queries = first[s.start : s.stop + 1], *(column[s] for column in by_query)
        _match(*shared, *queries, floats(history.longest, modes), match, weights)

    run(work, split_windows(start, length, _COST, apart=False))
    return torch.from_numpy(match), torch.from_numpy(weights)


@kernel
def _match(
    events: Array,
    target: Array,
    event_time: Array,
    table: Array,
    mixture: Array,
    first: Array,
    time: Array,
    now: Array,
    start: Array,
    length: Array,
    offset: Array,
    response: Array,
    match: Array,
    weights: Array,
) -> None:
    state = np.empty((events.shape[1], table.shape[1]), dtype=np.float32)
    for query in range(len(start)):
        low, size = start[query], length[query]
        scale = 1 / np.sqrt(np.float32(max(size, 1)))
        for i in range(size):
            then = event_time[low + i]
            modes = decay(table, now[query] - then) * wave(table, time[query] - then) * scale
            store(response, i, 0, modes)
            weights[offset[query] + i] = total(modes * load_wide(mixture, 0, 0))
        multiply(state, events[low : low + size].T, response, None)
        candidates = slice(first[query], first[query + 1])
        multiply(match[candidates], target[candidates], state, None)
