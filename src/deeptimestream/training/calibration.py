"""Fitting `Calibration`, so that predicted clicks add up to actual ones on the newest rows."""

import numpy as np
import torch

from deeptimestream.evaluation.held_out import HeldOut, Score
from deeptimestream.evaluation.metrics import EPSILON
from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.nn.network import Network
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for

PRIOR_CLICKS = 100  # of no shift, so that few clicks move it little
_ROWS = 2_000_000
_NEWTON_STEPS = 12


def calibrate(network: Network, held_out: HeldOut, scores: Array) -> Array:
    """Move the shift to fit these `scores` of impressions, and return them as they now are.

    Few clicks move it little.
    """
    rows, weight = sample_rows(len(scores), _ROWS), held_out.samples.weight
    weight = np.ones(len(rows)) if weight is None else weight[rows]
    some = scores[rows].clip(EPSILON, 1 - EPSILON)
    objectives = zip(np.log(some / (1 - some)).T, held_out.by_objective, strict=True)
    shifts = np.array([_shift(z, each.label[rows], weight) for z, each in objectives], np.float32)
    network.calibration.shift.add_(torch.tensor(shifts, device=network.device))
    odds = np.exp(shifts.astype(float))
    return store_for(len(scores)).map(lambda p: p * odds / (1 - p + p * odds), scores)


def recalibrate(network: Network, learned: HeldOut, score: Score, known_items: int) -> None:
    """On rows that `network` has just learned. It had `known_items` id embeddings before.

    A few steps leave the mean score well off. The items that were new to those rows are scored as
    unknown, since as many of the next rows' will be.
    """
    table = network.embeddings.tables["item_id"].weight.data
    learned_rows = table[known_items:].clone()
    table[known_items:] = table[0]
    calibrate(network, learned, learned.scores(score))
    table[known_items:] = learned_rows


def _shift(logits: Array, label: Array, weight: Array) -> float:
    shift, clicks = 0.0, int(np.count_nonzero(label))
    for _ in range(_NEWTON_STEPS if weight.any() else 0):
        rate = 1 / (1 + np.exp(-logits - shift))
        shift += np.clip(weight @ (label - rate) / (weight @ (rate * (1 - rate))), -1, 1)
    return shift * clicks / (clicks + PRIOR_CLICKS)
