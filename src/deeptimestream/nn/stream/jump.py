"""The learned half of `jump`: from the event-driven state and the counts to the target."""

import torch
from torch import Tensor, nn

from deeptimestream.kernels.modes import MODES
from deeptimestream.nn.inputs import Inputs
from deeptimestream.nn.losses import SoftmaxGuide
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.pooling import pool
from deeptimestream.nn.stream.interface import Decoded, Timing
from deeptimestream.nn.stream.resonance import Resonance
from deeptimestream.nn.stream.whitening import Whitening


class Jump(nn.Module):
    """φ reads the state as it bears on one candidate, so it shifts the target alone."""

    def __init__(self, size: int, moment_counts: int = 0, candidate_counts: int = 0) -> None:
        super().__init__()
        counts = moment_counts + candidate_counts
        self.resonance = Resonance()
        self.whitening = Whitening(counts) if counts else None
        self.decoder = Perceptron([MODES + counts, 2 * size, size], adaptive=False)
        self.decoder.start_at_zero()  # the safe start
        self.guide = SoftmaxGuide()

    def forward(self, inputs: Inputs, timing: Timing) -> Decoded:
        match, recency = self.resonance(inputs, timing)
        if self.whitening is None:
            decoded = self.decoder(match)
        else:
            counts = all_counts(timing, inputs.windows.moment)
            decoded = self.decoder(match, self.whitening(counts))
        if inputs.lessons is None:
            return Decoded(None, decoded)
        state = pool(inputs.history, inputs.windows, recency)
        return Decoded(None, decoded, self.guide(state, inputs))


def all_counts(timing: Timing, moment: Tensor) -> Tensor:
    """[candidates, features]."""
    parts = [] if timing.moment_counts is None else [timing.moment_counts.index_select(0, moment)]
    return torch.cat(
        parts + ([] if timing.candidate_counts is None else [timing.candidate_counts]), 1
    )
