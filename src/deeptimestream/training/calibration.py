"""Fitting `Calibration` on the validation rows, the newest that the weights have not learned."""

import numpy as np
import torch

from deeptimestream.evaluation.held_out import HeldOut, Score
from deeptimestream.evaluation.metrics import EPSILON
from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.nn.network import Network
from deeptimestream.storage.arrays import Array

PRIOR_CLICKS = 100  # of no shift, so that few clicks move it little
_ROWS = 2_000_000
_NEWTON_STEPS = 12


def calibrate(network: Network, valid: HeldOut, score: Score) -> None:
    """For a log of impressions. `score` uses `network`."""
    rows = sample_rows(len(valid.samples.label), _ROWS)
    network.calibration.shift.zero_()
    scores = score(valid.samples.rows.take(rows)).clip(EPSILON, 1 - EPSILON)
    weight = np.ones(len(rows)) if valid.samples.weight is None else valid.samples.weight[rows]
    shifts = [
        _shift(np.log(score / (1 - score)), samples.label[rows], weight)
        for score, samples in zip(scores.T, valid.by_objective, strict=True)
    ]
    network.calibration.shift.copy_(torch.tensor(shifts))


def _shift(logits: Array, label: Array, weight: Array) -> float:
    shift, clicks = 0.0, int(np.count_nonzero(label))
    for _ in range(_NEWTON_STEPS if weight.any() else 0):
        rate = 1 / (1 + np.exp(-logits - shift))
        shift += np.clip(weight @ (label - rate) / (weight @ (rate * (1 - rate))), -1, 1)
    return shift * clicks / (clicks + PRIOR_CLICKS)
