"""Every mode at once, a lane each, for use inside other kernels. `table` is `Modes.table`."""

from deeptimestream.ops.cpu.simd import Lanes, cos_turns, exp, inline, load_wide
from deeptimestream.storage.arrays import Array
from deeptimestream.units import WEEK


@inline
def decay(table: Array, age: int) -> Lanes:
    return exp(load_wide(table, 0, 0) * max(age, 0))


@inline
def wave(table: Array, time: int) -> Lanes:
    return cos_turns(load_wide(table, 1, 0) * (time % WEEK * (1 / WEEK)) - load_wide(table, 2, 0))
