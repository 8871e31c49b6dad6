"""A shift of each objective's logits that makes predicted clicks add up to actual ones."""

from typing import Any

import torch
from torch import Tensor, nn


class Calibration(nn.Module):
    """It is fitted after training, and training never sees it."""

    shift: Tensor  # [objectives]

    def __init__(self, objectives: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(objectives))
        self.register_load_state_dict_pre_hook(_zero_in_format_1)

    def forward(self, logits: Tensor) -> Tensor:
        return logits if self.training else logits + self.shift


def _zero_in_format_1(module: Calibration, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.setdefault(f"{prefix}shift", torch.zeros_like(module.shift))
