"""Measures of a click model, exact with tied scores. Every array holds one value for each row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deeptimestream.storage.columns import in_memory
from deeptimestream.storage.disk import on_disk

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

EPSILON = float(np.finfo(np.float32).eps)  # a float32 sigmoid rounds to exactly 0 or 1


class CalibrationCurve(NamedTuple):
    score: Floats  # mean score in each bin, rising
    rate: Floats  # share of the bin's rows that were clicked
    rows: Counts


class Interval(NamedTuple):
    difference: float
    low: float
    high: float


def auc(label: ArrayLike, score: ArrayLike) -> float | None:
    """The chance that a positive outscores a negative, a tie counting half. None with one class."""
    clicked, score = _checked(label, score)
    positive, negative = score[clicked], score[~clicked]
    positive.sort()
    negative.sort()
    if not (len(positive) and len(negative)):
        return None
    below = np.searchsorted(negative, positive, "left").sum()
    not_above = np.searchsorted(negative, positive, "right").sum()
    return float((below + not_above) / (2 * len(positive) * len(negative)))


def gauc(user: ArrayLike, label: ArrayLike, score: ArrayLike) -> float | None:
    """Each user's AUC, weighted by their impressions. Users with one class are left out."""
    return _weighted(*_auc_by_user(user, label, score))


def _weighted(aucs: Floats, rows: Counts) -> float | None:
    return float(np.average(aucs, weights=rows)) if len(rows) else None


def log_loss(label: ArrayLike, score: ArrayLike) -> float | None:
    """Mean cross-entropy of probabilities, in nats. A certain mistake costs about 16."""
    clicked, score = _checked(label, score)
    total = sum(
        np.log(np.where(clicked[b], score[b], 1 - score[b]).clip(EPSILON, 1 - EPSILON)).sum()
        for b in on_disk().blocks(len(score))
    )
    return float(-total / len(score)) if len(score) else None


def calibration(label: ArrayLike, score: ArrayLike) -> float | None:
    """Predicted clicks over actual clicks: above 1, the model overpredicts."""
    clicked, score = _checked(label, score)
    return float(score.sum() / clicked.sum()) if clicked.any() else None


def calibration_curve(label: ArrayLike, score: ArrayLike, bins: int = 10) -> CalibrationCurve:
    """Click rate against mean score, in bins of equal size. Tied scores share a bin."""
    clicked, score = _checked(label, score)
    edges = np.quantile(score, np.arange(1, bins) / bins) if len(score) else np.empty(0)
    _, index, rows = np.unique(edges.searchsorted(score), return_inverse=True, return_counts=True)
    return CalibrationCurve(
        np.bincount(index, score) / rows, np.bincount(index, clicked) / rows, rows
    )


def rela_impr(measured: float | None, base: float | None) -> float | None:
    """The paper's RelaImpr, in percent. Unlike the DIN paper's, it does not subtract 0.5 first."""
    return (measured / base - 1) * 100 if measured is not None and base else None


def summarise(
    user: ArrayLike, label: ArrayLike, score: ArrayLike, all_clicks: int = 0
) -> dict[str, float | None]:
    """Every headline metric and the counts behind it, ready for JSON. An undefined one is None.

    `all_clicks` is how many the period has, if some of them are not among the rows.
    """
    aucs, rows = _auc_by_user(user, label, score)
    size, clicks = len(np.asarray(label)), int(np.count_nonzero(label))
    return {
        "gauc": _weighted(aucs, rows),
        "auc": auc(label, score),
        "log_loss": log_loss(label, score),
        "calibration": calibration(label, score),
        "rows": size,
        "clicks": clicks,
        "gauc_users": len(rows),
        "clicks_left_out": max(all_clicks - clicks, 0),
    }


def deciding_metric(labelled: bool) -> tuple[str, int]:
    """The validation metric that chooses among models, and the sign that makes more of it better.

    On impressions, GAUC compares rows from different times, and so punishes a model for following
    a user's click rate. With sampled negatives, only the order means anything.
    """
    return ("log_loss", -1) if labelled else ("auc", 1)


def paired_bootstrap(
    user: ArrayLike,
    label: ArrayLike,
    scores_a: Sequence[ArrayLike],
    scores_b: Sequence[ArrayLike],
    seed: int = 0,
    resamples: int = 1000,
) -> Interval | None:
    """GAUC of `a` minus GAUC of `b`, with a 95% interval from resampling users.

    Each side holds a score array for each training seed, and a user's AUC is its mean over them.
    The interval is thus about the choice of users, and not about the choice of seeds.
    """
    a, b = ([_auc_by_user(user, label, score) for score in side] for side in (scores_a, scores_b))
    rows = a[0][1]
    if not len(rows):
        return None
    gain = np.mean([aucs for aucs, _ in a], axis=0) - np.mean([aucs for aucs, _ in b], axis=0)
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(rows), size=len(rows)) for _ in range(resamples))
    means = [np.average(gain[draw], weights=rows[draw]) for draw in draws]
    low, high = np.quantile(means, [0.025, 0.975])
    return Interval(float(np.average(gain, weights=rows)), float(low), float(high))


def _auc_by_user(user: ArrayLike, label: ArrayLike, score: ArrayLike) -> tuple[Floats, Counts]:
    """The AUC and the number of rows of each user who has both classes, in order of user."""
    user, (clicked, score) = np.asarray(user), _checked(label, score)
    if (user[1:] < user[:-1]).any():
        order = user.argsort()
        user, clicked, score = user[order], clicked[order], score[order]
    blocks = on_disk().blocks_of_groups(user)
    aucs, rows = in_memory.join(_auc_in_block(user[b], clicked[b], score[b]) for b in blocks)
    return aucs, rows


def _auc_in_block(user: Counts, clicked: NDArray[np.bool_], score: Floats) -> tuple[Floats, Counts]:
    _, user, rows = np.unique(user, return_inverse=True, return_counts=True)
    levels, level = np.unique(score, return_inverse=True)

    # One integer orders rows by user, then score, so one sort ranks every user's rows at once.
    key = user * len(levels) + level
    positive, negative = np.sort(key[clicked]), np.sort(key[~clicked])
    positives = np.bincount(user[clicked], minlength=len(rows))
    negatives = rows - positives
    owner = np.repeat(np.arange(len(rows)), positives)
    beaten = (
        negative.searchsorted(positive, "left") + negative.searchsorted(positive, "right")
    ) / 2
    beaten -= (negatives.cumsum() - negatives)[owner]  # the negatives of earlier users

    wins, pairs = np.bincount(owner, beaten, minlength=len(rows)), positives * negatives
    both = pairs > 0
    return wins[both] / pairs[both], rows[both]


def _checked(label: ArrayLike, score: ArrayLike) -> tuple[NDArray[np.bool_], Floats]:
    label, score = np.asarray(label), np.asarray(score, np.float64)
    if label.shape != score.shape:
        raise ValueError(f"Labels have shape {label.shape}, but scores have shape {score.shape}.")
    if np.isnan(score).any():
        raise ValueError("Some scores are NaN, so the rows cannot be ranked.")
    clicked = label == 1
    if not (clicked | (label == 0)).all():
        raise ValueError("Labels must be 0 or 1.")
    return clicked, score
