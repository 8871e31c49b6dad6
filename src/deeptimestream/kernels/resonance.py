"""The state that clicks kick, and how each candidate resonates with it."""

import numpy as np
import torch
from torch import Tensor

from deeptimestream.arrays import Array
from deeptimestream.kernels.buffers import floats
from deeptimestream.kernels.launch import array, run, split_windows
from deeptimestream.kernels.matmul import multiply
from deeptimestream.kernels.modes import MODES, decay, wave
from deeptimestream.kernels.simd import kernel, load, store, total

_COST = 2000  # of a pair, in multiply-adds


def fused_resonance(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    events, target, event_time, time, now, recency, moment, start, length, offset = map(
        array, tensors
    )
    first = np.searchsorted(moment, np.arange(len(start) + 1))
    match, weights = floats(len(target), MODES), floats(int(length.sum()))

    def work(s: slice) -> None:
        own = time[s], now[s], first[s.start : s.stop + 1], start[s], length[s], offset[s]
        response = floats(int(length.max(initial=0)), MODES)
        _resonate(events, target, event_time, recency[None], *own, response, match, weights)

    run(work, split_windows(start, length, _COST, apart=False))
    return torch.from_numpy(match), torch.from_numpy(weights)


@kernel
def _resonate(
    events: Array,
    target: Array,
    event_time: Array,
    recency: Array,
    time: Array,
    now: Array,
    first: Array,
    start: Array,
    length: Array,
    offset: Array,
    response: Array,
    match: Array,
    weights: Array,
) -> None:
    state = np.empty((events.shape[1], MODES), dtype=np.float32)
    for moment in range(len(start)):
        low, size = start[moment], length[moment]
        scale = 1 / np.sqrt(np.float32(max(size, 1)))
        for i in range(size):
            then = event_time[low + i]
            modes = decay(now[moment] - then) * wave(time[moment] - then) * scale
            store(response, i, 0, modes)
            weights[offset[moment] + i] = total(modes * load(recency, 0, 0))
        multiply(state, events[low : low + size].T, response, None)
        candidates = slice(first[moment], first[moment + 1])
        multiply(match[candidates], target[candidates], state, None)
