"""From int64 microseconds [n] to each mode's factor [n, modes]. `table` is `Modes.table`."""

import math

from torch import Tensor

from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.units import WEEK


def decay(table: Tensor, age: Tensor) -> Tensor:
    # Clamped as floats: ONNX Runtime before 1.32 clips large integers wrongly.
    return (table[0] * age.to(table.dtype).relu()[:, None]).clamp(min=-EXP_LIMIT).exp()


def wave(table: Tensor, time: Tensor) -> Tensor:
    weeks = (time % WEEK).to(table.dtype)[:, None] / WEEK
    return (2 * math.pi * (table[1] * weeks - table[2])).cos()
