"""The state of `jump`, in closed form.

Each of the `Modes` holds a vector. A click adds its embedding to all of them, and between
clicks they decay and rotate, so the state is a weighted sum of the history.
"""

import torch
from torch import Tensor, nn

from deeptimestream.nn.inputs import Inputs
from deeptimestream.ops.functional import decayed_history_match
from deeptimestream.ops.modes import DEFAULT_MODES, Modes


class DecayedHistoryMatch(nn.Module):
    table: Tensor
    recency: Tensor

    def __init__(self, modes: Modes = DEFAULT_MODES) -> None:
        super().__init__()
        recency = (torch.arange(modes.count) < modes.decays) / modes.decays
        self.register_buffer(
            "table", torch.tensor(modes.table, dtype=recency.dtype), persistent=False
        )
        self.register_buffer("recency", recency, persistent=False)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each candidate's product with each mode, and each pair's mean weight in the decays.

        Neither has a gradient: embeddings that may chase the first soon learn the training set by
        heart, so they learn from the guide loss instead.
        """
        times = inputs.timing.event_time, inputs.timing.time, inputs.timing.now
        return decayed_history_match(
            inputs.history, inputs.target, inputs.windows, *times, self.table, self.recency
        )
