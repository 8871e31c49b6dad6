"""Counts and the clock, put on scales that a network can use."""

from functools import cache

import numpy as np

from deeptimestream.errors import InputError
from deeptimestream.features.counter import NEVER, Reading, first_times
from deeptimestream.ops.cpu.modes import wave
from deeptimestream.ops.cpu.simd import WIDE, if_above, kernel, load_wide, log, store
from deeptimestream.ops.modes import Modes
from deeptimestream.storage.arrays import Array, frozen
from deeptimestream.units import DAY, MINUTE

CLOCK_FEATURES = 4
AGE_FEATURES = 3  # the last of a counter's
SILENCES = (120, 2 * 24 * 60)  # minutes, at which each feature of the feed's silence is a half
RHYTHM_PRIOR = 2  # events of no rhythm, which keep one event from looking like a habit
_RADIANS = 2 * np.pi / DAY
_COUNT_SCALE, _AGE_SCALE = 1 / 2, 1 / 5  # bring the logs of counts and of minutes near 1


def feature_count(modes: Modes) -> int:
    """One for each time scale and each period, two ages, and whether there is any event."""
    return modes.decays + len(modes.periods) + AGE_FEATURES


def check_modes(modes: Modes) -> None:
    if feature_count(modes) > WIDE:
        raise InputError(
            f"A counter has at most {WIDE - AGE_FEATURES} time scales and periods together."
        )
    if modes.periods and modes.rhythm_memory not in modes.time_scales:
        raise InputError("A counter's rhythm memory must be one of its time scales.")


def rhythm_mode(modes: Modes) -> int:
    """The decaying mode that counts the events which the periodic modes remember."""
    return modes.time_scales.index(modes.rhythm_memory) if modes.periods else 0


def feature_scales(modes: Modes) -> Array:
    scales = [_COUNT_SCALE] * modes.decays + [1] * len(modes.periods) + [_AGE_SCALE] * 2 + [1]
    return frozen(np.array([scales]), np.float32)


def write_features(
    reading: Reading, modes: Modes, now: Array, time: Array, out: Array, column: int
) -> None:
    """Fill `feature_count` columns of the zeroed `out`. Fill its columns from left to right.

    They are the log of each decaying count; for each period, how far the events agree with the
    phase of `time`; the log of the ages of the last and first event; and whether there is any.
    """
    times = frozen(now, np.int64), frozen(time, np.int64)
    _write(*reading, *times, *_layout(modes), out, column)


@cache
def _layout(modes: Modes) -> tuple[Array, Array, int, int, int]:
    return modes.table, feature_scales(modes), modes.decays, len(modes.periods), rhythm_mode(modes)


@kernel
def write_clock(time: Array, watermark: Array, out: Array) -> None:
    """The last columns: how long the feed has been silent, on two scales, and the time of day."""
    for query in range(len(time)):
        silence, hour = (time[query] - watermark[query]) / MINUTE, time[query] % DAY * _RADIANS
        # Bounded, so that a year of silence looks like the longest that training has seen.
        out[query, -4] = silence / (silence + SILENCES[0])
        out[query, -3] = silence / (silence + SILENCES[1])
        out[query, -2], out[query, -1] = np.cos(hour), np.sin(hour)


@kernel
def _write(
    sums: Array,
    events: Array,
    oldest: Array,
    last: Array,
    now: Array,
    time: Array,
    table: Array,
    scales: Array,
    decays: int,
    periods: int,
    rhythm: int,
    out: Array,
    column: int,
) -> None:
    # Several passes, because a vector load stalls on scalar stores that have only just been made.
    turned, ages, first = np.empty_like(sums), decays + periods, first_times(oldest, events)
    for query in range(len(now)):
        if first[query] != NEVER:
            store(turned, query, 0, load_wide(sums, query, 0) * wave(table, time[query]))
    for query in range(len(now)):
        if first[query] != NEVER:
            sums[query, ages] = max(now[query] - last[query], 0) * (1 / MINUTE)
            sums[query, ages + 1] = max(now[query] - first[query], 0) * (1 / MINUTE)
    for query in range(len(now)):
        if first[query] != NEVER:
            counts = load_wide(sums, query, 0)  # a periodic mode may be negative, and has no log
            store(
                out,
                query,
                column,
                log(1 + if_above(counts, 0, counts, 0)) * load_wide(scales, 0, 0),
            )
            share = RHYTHM_PRIOR / (RHYTHM_PRIOR + sums[query, rhythm])
            for period in range(periods):
                mode = decays + 2 * period
                agreement = turned[query, mode] + turned[query, mode + 1]
                out[query, column + decays + period] = agreement * share
            out[query, column + ages + 2] = 1
