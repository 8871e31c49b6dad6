"""The modes of the event-driven state.

Each mode obeys dz/dt = (-1/τ + iω) z and jumps by one at an event, so the state at any time is a
sum over past events of exp(-age/τ) cos(ω age - phase). Sixteen modes fill one vector.
"""

import numpy as np

from deeptimestream.kernels.simd import Lanes, cos_turns, exp, inline, load
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND, WEEK, YEAR

TIME_SCALES = (
    *(30 * SECOND, 10 * MINUTE, HOUR, 6 * HOUR, 36 * HOUR),
    *(7 * DAY, 30 * DAY, 120 * DAY, 2 * YEAR, np.inf),
)
PERIODS = (DAY, DAY // 2, WEEK)  # each has a cosine mode and a sine mode
RHYTHM_MEMORY = 120 * DAY

DECAYS = len(TIME_SCALES)
MODES = DECAYS + 2 * len(PERIODS)

RATE = 1 / np.array([*TIME_SCALES, *[RHYTHM_MEMORY] * 2 * len(PERIODS)])  # per microsecond
TURNS_A_WEEK = np.array([0] * DECAYS + [WEEK // period for period in PERIODS for _ in range(2)])
PHASE = np.array([0] * DECAYS + [0, 0.25] * len(PERIODS))  # in turns

_TABLE = np.array([-RATE, TURNS_A_WEEK, PHASE], dtype=np.float32)


@inline
def decay(age: int) -> Lanes:
    return exp(load(_TABLE, 0, 0) * max(age, 0))


@inline
def wave(time: int) -> Lanes:
    return cos_turns(load(_TABLE, 1, 0) * (time % WEEK * (1 / WEEK)) - load(_TABLE, 2, 0))
