"""The bias of the place in which an item was shown. Training adds it, and scoring leaves it out."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deeptimestream.features.marks import Positions


class PositionBias(nn.Module):
    """Biases are relative to a place that gets the average exposure."""

    shares: Tensor  # [positions, 1]

    def __init__(self, positions: Positions, objectives: int) -> None:
        super().__init__()
        self.register_buffer("shares", torch.tensor(positions.shares)[:, None], persistent=False)
        exposure = torch.tensor(positions.exposure.values)[:, None]
        self.bias = nn.Parameter(exposure.log().repeat(1, objectives))

    def forward(self, position: Tensor) -> Tensor:
        """[candidates, objectives]. A position of -1 is unknown, and has no bias."""
        average = (self.shares * self.bias.exp()).sum(0).log()
        return pad(self.bias - average, (0, 0, 0, 1))[position]
