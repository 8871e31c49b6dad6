"""The bias of the place in which an item was shown. Training adds it, and scoring leaves it out."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deeptimestream.features.marks import Positions

_NEWTON_STEPS = 4


class PositionBias(nn.Module):
    """Biases are relative to the one place in which all impressions would get as many clicks."""

    impressions: Tensor  # [positions, 1]
    rates: Tensor  # [positions, objectives]

    def __init__(self, positions: Positions) -> None:
        super().__init__()
        shown, clicks = (
            torch.tensor(positions.impressions)[:, None],
            torch.tensor(positions.clicks).T,
        )
        self.register_buffer("impressions", shown + 1e-6, persistent=False)
        self.register_buffer("rates", (clicks + 0.5) / (shown + 1), persistent=False)
        exposure = torch.tensor(positions.exposure.values)[:, None]
        self.bias = nn.Parameter(exposure.log().expand_as(clicks).contiguous())

    def forward(self, position: Tensor) -> Tensor:
        """[candidates, objectives]. A position of -1 is unknown, and has no bias."""
        return pad(self.bias - self._reference(), (0, 0, 0, 1))[position]

    @torch.no_grad()
    def _reference(self) -> Tensor:
        unbiased, clicks = self.rates.logit() - self.bias, (self.impressions * self.rates).sum(0)
        reference = (self.impressions * self.rates * self.bias).sum(0) / clicks
        for _ in range(_NEWTON_STEPS):
            rates = (unbiased + reference).sigmoid()
            expected = self.impressions * rates
            reference += ((clicks - expected.sum(0)) / (expected * (1 - rates)).sum(0)).clamp(-1, 1)
        return reference
