"""A reading of counts, put on scales that a network can use."""

import numpy as np

from deeptimestream.features.counter import NEVER, TABLE, Reading
from deeptimestream.ops.cpu.modes import wave
from deeptimestream.ops.cpu.simd import kernel, load, log, store
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.units import MINUTE

FEATURES, DECAYS = DEFAULT_MODES.count, DEFAULT_MODES.decays
RHYTHMS = len(DEFAULT_MODES.periods)
SINCE_LAST, SINCE_FIRST, SEEN = range(DECAYS + RHYTHMS, FEATURES)
RHYTHM_MASS = DEFAULT_MODES.time_scales.index(DEFAULT_MODES.rhythm_memory)
SCALE = np.array([[1 / 2] * DECAYS + [1] * RHYTHMS + [1 / 5, 1 / 5, 1]], dtype=np.float32)


def write_features(reading: Reading, now: Array, time: Array, out: Array, column: int) -> None:
    """Fill 16 columns of the zeroed `out`.

    They are the log of each decaying count; for each period, how far the events agree with the
    phase of `time`; the log of the ages of the last and first event; and whether there is any.
    """
    times = frozen(now, np.int64), frozen(time, np.int64)
    _write(reading.sums, reading.first, reading.last, *times, out, column)


@kernel
def _write(
    sums: Array, first: Array, last: Array, now: Array, time: Array, out: Array, column: int
) -> None:
    # Several passes, because a vector load stalls on scalar stores that have only just been made.
    for query in range(len(now)):
        if first[query] != NEVER:
            store(out, query, column, load(sums, query, 0) * wave(TABLE, time[query]))
    for query in range(len(now)):
        if first[query] != NEVER:
            sums[query, SINCE_LAST] = max(now[query] - last[query], 0) * (1 / MINUTE)
            sums[query, SINCE_FIRST] = max(now[query] - first[query], 0) * (1 / MINUTE)
    for query in range(len(now)):
        if first[query] != NEVER:
            turned = column + DECAYS
            day = out[query, turned] + out[query, turned + 1]
            half_day = out[query, turned + 2] + out[query, turned + 3]
            week = out[query, turned + 4] + out[query, turned + 5]
            store(out, query, column, log(1 + load(sums, query, 0)) * load(SCALE, 0, 0))
            share = 2 / (2 + sums[query, RHYTHM_MASS])
            out[query, turned] = day * share
            out[query, turned + 1] = half_day * share
            out[query, turned + 2] = week * share
            out[query, column + SEEN] = 1
