"""The bias of the place in which an item was shown. Training adds it, and scoring leaves it out."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deeptimestream.features.marks import Positions

# A bias learns far faster than the rest of the network. At full pace it would take the credit for
# the items that are usually shown in its place.
PACE = 0.03


class PositionBias(nn.Module):
    """Biases are relative to a place that gets the average exposure."""

    shares: Tensor  # [positions, 1]
    fitted: Tensor  # [positions, 1], from the counts of each item in each position

    def __init__(self, positions: Positions, objectives: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.tensor(positions.shares)[:, None], persistent=False)
        exposure = torch.tensor(positions.exposure.values)[:, None]
        self.register_buffer("fitted", exposure.log(), persistent=False)
        self.correction = nn.Parameter(torch.zeros(len(exposure), objectives))

    def forward(self, position: Tensor) -> Tensor:
        """[candidates, objectives]. A position of -1 is unknown, and has no bias."""
        bias = self.fitted + PACE * self.correction
        average = (self.shares * bias.exp()).sum(0).log()
        return pad(bias - average, (0, 0, 1, 0)).index_select(0, position + 1)
