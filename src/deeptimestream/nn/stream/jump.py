"""The learned half of `jump`: from the event-driven state and the counts to the target."""

import torch
from torch import Tensor, nn

from deeptimestream.nn.batch import Timing
from deeptimestream.nn.inputs import Decoded, Inputs
from deeptimestream.nn.losses import SoftmaxGuide
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.stream.match import DecayedHistoryMatch
from deeptimestream.nn.stream.whitening import Whitening
from deeptimestream.ops.functional import pool
from deeptimestream.ops.modes import DEFAULT_MODES, Modes


class Jump(nn.Module):
    """φ reads the state as it bears on one candidate, so it shifts the target alone."""

    def __init__(
        self,
        size: int,
        query_counts: int = 0,
        candidate_counts: int = 0,
        modes: Modes = DEFAULT_MODES,
    ) -> None:
        super().__init__()
        counts = query_counts + candidate_counts
        self.match = DecayedHistoryMatch(modes)
        self.whitening = Whitening(counts) if counts else None
        self.decoder = Perceptron([modes.count + counts, 2 * size, size], adaptive=False)
        self.decoder.start_at_zero()  # the safe start
        self.guide = SoftmaxGuide()

    def forward(self, inputs: Inputs) -> Decoded:
        match, recency = self.match(inputs)
        if self.whitening is None:
            decoded = self.decoder(match)
        else:
            counts = all_counts(inputs.timing, inputs.windows.query)
            decoded = self.decoder(match, self.whitening(counts))
        if inputs.auxiliary is None:
            return Decoded(None, decoded)
        state = pool(inputs.history, inputs.windows, recency)
        return Decoded(None, decoded, self.guide(state, inputs))


def all_counts(timing: Timing, query: Tensor) -> Tensor:
    """[candidates, features]."""
    parts = [] if timing.query_counts is None else [timing.query_counts.index_select(0, query)]
    return torch.cat(
        parts + ([] if timing.candidate_counts is None else [timing.candidate_counts]), 1
    )
