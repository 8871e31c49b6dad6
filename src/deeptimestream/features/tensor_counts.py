"""`count_features` on tensors, for a GPU and for the export."""

import math

import torch
from torch import Tensor

from deeptimestream.features.count_features import RHYTHM_PRIOR, SILENCES, rhythm_mode
from deeptimestream.ops.modes import Modes
from deeptimestream.ops.reference.modes import wave
from deeptimestream.units import DAY, MINUTE


def count_features(
    modes: Modes, table: Tensor, sums: Tensor, ages: Tensor, seen: Tensor, time: Tensor
) -> Tensor:
    """Before `feature_scales`. `ages` is the minutes since the last event, and since the first."""
    turned = (sums[:, : modes.count] * wave(table, time))[:, modes.decays :]
    share = RHYTHM_PRIOR / (RHYTHM_PRIOR + sums[:, rhythm_mode(modes), None])
    rhythms = (turned[:, ::2] + turned[:, 1::2]) * share
    return torch.cat([sums[:, : modes.decays].log1p(), rhythms, ages.log1p(), seen], dim=1)


def clock_features(time: Tensor, watermark: Tensor) -> Tensor:
    silence = (time - watermark).float()[:, None] / MINUTE
    hour = (time % DAY).float()[:, None] * (2 * math.pi / DAY)
    silences = [silence / (silence + half) for half in SILENCES]
    return torch.cat([*silences, hour.cos(), hour.sin()], dim=1)
