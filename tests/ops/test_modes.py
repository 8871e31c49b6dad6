"""Time scales other than the default ones."""

import math

import pytest
import torch

from deeptimestream import InputError
from deeptimestream.nn.batch import Timing
from deeptimestream.nn.inputs import Inputs
from deeptimestream.nn.stream.match import DecayedHistoryMatch
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.ops.modes import Modes
from deeptimestream.units import DAY, HOUR


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_click_two_hours_old(dtype):
    match = DecayedHistoryMatch(Modes((HOUR, math.inf), (DAY,), 4 * HOUR)).to(dtype)
    zero, click, time = torch.tensor([0]), torch.ones(1, 1, dtype=dtype), torch.tensor([2 * HOUR])
    windows, timing = JaggedHistory.of(zero, zero + 1, zero), Timing(zero, None, time, None, time)
    found, recency = match(Inputs(click, 3 * click, None, None, windows, timing))
    rhythm = [math.exp(-0.5) * wave(2 * math.pi / 12) for wave in (math.cos, math.sin)]
    assert (found[0] / 3).tolist() == pytest.approx([math.exp(-2), 1, *rhythm], abs=1e-5)
    assert float(recency) == pytest.approx((math.exp(-2) + 1) / 2, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_scales": (HOUR,) * 11}, "17 modes do not fit in the 16 lanes"),
        ({"time_scales": ()}, "at least one"),
        ({"rhythm_memory": 0}, "positive"),
        ({"periods": (5 * HOUR,)}, "divide a week"),
    ],
)
def test_modes_that_cannot_be_computed_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Modes(**options)
