"""The learned half of `jump`: a linear ODE that each click kicks with its embedding."""

import math, os

import torch
from torch import Tensor, nn

from deeptimestream.counters.modes import DECAYS, MODES, PHASE, RATE, TURNS_A_WEEK
from deeptimestream.nn.bases.interface import Inputs
from deeptimestream.nn.losses import sampled_softmax_loss
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.stream.interface import Decoded, Timing
from deeptimestream.units import WEEK

X = lambda k, d: type(d)(os.environ.get(k, d))
HEADS = X("HEADS", 4)


class Jump(nn.Module):
    modes: Tensor

    def __init__(self, size: int, moment_counts: int = 0, candidate_counts: int = 0) -> None:
        super().__init__()
        modes = torch.stack([torch.tensor(row).float() for row in (RATE, TURNS_A_WEEK, PHASE)])
        self.register_buffer("modes", modes, persistent=False)
        mix = torch.zeros(MODES, HEADS)
        mix[5:DECAYS, 0] = 0.2
        for h, k in list(zip(range(1, HEADS), (DECAYS, 3, 6))):
            mix[k, h] = 1
        self.mix = nn.Parameter(mix)
        hid = [int(h) for h in X("HID", "72").split(",")]
        self.decoder = Perceptron(
            [HEADS + moment_counts + candidate_counts + X("PROD", 0) * size, *hid, size]
        )
        self.decoder.start_at_zero()

    def state(self, inputs, timing) -> Tensor:
        windows = inputs.windows
        window, event = windows.pairs
        then = timing.event_time[event]
        age = (timing.now[window] - then).clamp(min=0).float()[:, None]
        week = ((timing.time[window] - then) % WEEK).float()[:, None] / WEEK
        rate, turns, phase = self.modes
        response = (-rate * age).clamp(min=-30).exp() * (2 * math.pi * (turns * week - phase)).cos()
        weights = response @ self.mix
        h = inputs.history
        state = windows.sum(weights[:, :, None] * h.index_select(0, event)[:, None])
        return state * windows.length.clamp(min=1).pow(-X("POW", 0.5))[:, None, None]

    def forward(self, inputs: Inputs, timing: Timing) -> Decoded:
        moment = inputs.windows.moment
        state = self.state(inputs, timing).index_select(0, moment)
        match = (state * inputs.target[:, None]).sum(2)
        if X("DETACH", 0):
            match = match.detach()
        parts = [match * X("MS", 1.0)]
        if X("PROD", 0):
            parts.append(state[:, 0] * inputs.target)
        if timing.moment_counts is not None:
            parts.append(timing.moment_counts.index_select(0, moment))
        if timing.candidate_counts is not None:
            parts.append(timing.candidate_counts)
        decoded = self.decoder(*parts) * X("OS", 1.0)
        if (lessons := inputs.lessons) is None:
            return Decoded(None, decoded)
        vector = state[:, 0].index_select(0, lessons.clicked)
        positive = inputs.target.index_select(0, lessons.clicked)
        return Decoded(
            None, decoded, sampled_softmax_loss(vector * X("TEMP", 1.0), positive, lessons.noise)
        )
