"""The time scales of the event-driven state."""

from dataclasses import dataclass

import numpy as np

from deeptimestream.errors import InputError
from deeptimestream.ops.cpu.simd import WIDE
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.lazy import lazy
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND, WEEK, YEAR


@dataclass(frozen=True)
class Modes:
    """A decaying mode for each time scale, then a cosine and a sine mode for each period.

    Each obeys dz/dt = (-1/τ + iω) z and jumps by one at an event, so the state at any time is a sum
    over past events of exp(-age/τ) cos(ω age - phase). Times are in microseconds.
    """

    time_scales: tuple[float, ...] = (
        *(30 * SECOND, 10 * MINUTE, HOUR, 6 * HOUR, 36 * HOUR),
        *(7 * DAY, 30 * DAY, 120 * DAY, 2 * YEAR, np.inf),
    )
    periods: tuple[int, ...] = (DAY, DAY // 2, WEEK)
    rhythm_memory: float = 120 * DAY  # τ of the periodic modes

    def __post_init__(self) -> None:
        check_mode_count(self.count)
        if not self.time_scales or not all(t > 0 for t in (*self.time_scales, self.rhythm_memory)):
            raise InputError("Give at least one time scale, and make every time scale positive.")
        if not all(period > 0 and WEEK % period == 0 for period in self.periods):
            raise InputError(f"Every period must divide a week, and {self.periods} do not.")

    @property
    def decays(self) -> int:
        return len(self.time_scales)

    @property
    def count(self) -> int:
        return self.decays + 2 * len(self.periods)

    @lazy
    def rates(self) -> Array:
        """1/τ for each mode, in float64."""
        return 1 / np.array([*self.time_scales, *[self.rhythm_memory] * 2 * len(self.periods)])

    @lazy
    def table(self) -> Array:
        """[3, modes] in float32, for `decay` and `wave`: -1/τ, turns a week, and phase in turns."""
        turns = [0] * self.decays + [WEEK // period for period in self.periods for _ in range(2)]
        phase = [0] * self.decays + [0, 0.25] * len(self.periods)
        return np.array([-self.rates, turns, phase], dtype=np.float32)


def check_mode_count(count: int) -> None:
    if count > WIDE:
        raise InputError(
            f"{count} modes do not fit in the {WIDE} lanes of a vector. Use fewer time scales "
            "or periods: a period takes two."
        )


DEFAULT_MODES = Modes()
