"""The state of `jump`, in closed form.

Each mode of `kernels.modes` holds a vector. A click adds its embedding to all of them, and between
clicks they decay and rotate, so the state is a weighted sum of the history.
"""

import math

import torch
from torch import Tensor, nn

from deeptimestream.kernels.checks import (
    TIME,
    expect,
    expect_history,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.kernels.modes import DECAYS, MODES, PHASE, RATE, TURNS_A_WEEK
from deeptimestream.kernels.resonance import fused_resonance
from deeptimestream.kernels.simd import EXP_LIMIT
from deeptimestream.nn.inputs import Inputs
from deeptimestream.nn.stream.interface import Timing
from deeptimestream.units import WEEK


class Resonance(nn.Module):
    modes: Tensor
    recency: Tensor

    def __init__(self) -> None:
        super().__init__()
        modes = torch.stack([torch.tensor(row).float() for row in (RATE, TURNS_A_WEEK, PHASE)])
        self.register_buffer("modes", modes, persistent=False)
        self.register_buffer("recency", (torch.arange(MODES) < DECAYS) / DECAYS, persistent=False)

    def forward(self, inputs: Inputs, timing: Timing) -> tuple[Tensor, Tensor]:
        """Each candidate's product with each mode, and each pair's mean weight in the decays.

        Neither has a gradient: embeddings that may chase the first soon learn the training set by
        heart, so they learn from the guide loss instead.
        """
        events, target, windows = inputs.history.detach(), inputs.target.detach(), inputs.windows
        event_time, time, now = timing.event_time, timing.time, timing.now
        if not is_traced():
            count, size = expect("events", events, (None, None), events)
            expect_history(windows, events)
            expect("target", target, (windows.moment.shape[0], size), events)
            expect("event_time", event_time, (count,), events, TIME)
            expect("time", time, windows.start.shape, events, TIME)
            expect("now", now, windows.start.shape, events, TIME)
        if fusable(events):
            times = timing.event_time, timing.time, timing.now
            return fused_resonance(
                events, target, *times, self.recency, windows.moment, *windows.layout
            )
        window, event = windows.pairs
        then = timing.event_time[event]
        age = (timing.now[window] - then).clamp(min=0).to(events.dtype)[:, None]
        weeks = ((timing.time[window] - then) % WEEK).to(events.dtype)[:, None] / WEEK
        rate, turns, phase = self.modes
        response = (-rate * age).clamp(min=-EXP_LIMIT).exp()
        response = response * (2 * math.pi * (turns * weeks - phase)).cos()
        response = response * windows.length[window].to(events.dtype).rsqrt()[:, None]
        state = windows.sum(response[:, :, None] * events[event][:, None])  # [moments, modes, size]
        return (state[windows.moment] * target[:, None]).sum(2), (response * self.recency).sum(1)
