"""Measures of a click model, exact with tied scores. Every array holds one value for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deeptimestream.storage.arrays import changes, offsets_of
from deeptimestream.storage.columns import in_memory
from deeptimestream.storage.disk import on_disk

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]
Weights = NDArray[Any] | None  # how many rows each stands for

EPSILON = float(np.finfo(np.float32).eps)  # a float32 sigmoid rounds to exactly 0 or 1
TOP = 10  # places, in NDCG and recall


class CalibrationCurve(NamedTuple):
    score: Floats  # mean score in each bin, rising
    rate: Floats  # share of the bin's rows that were clicked
    rows: Counts


class Interval(NamedTuple):
    difference: float
    low: float
    high: float


def auc(label: ArrayLike, score: ArrayLike, weight: Weights = None) -> float | None:
    """The chance that a positive outscores a negative, a tie counting half. None with one class."""
    clicked, score = _checked(label, score)
    positive, negative = (_Sorted.of(score, rows, weight) for rows in (clicked, ~clicked))
    pairs = positive.total * negative.total
    return float(positive.weighted(negative.below(positive.keys)).sum() / pairs) if pairs else None


def gauc(
    user: ArrayLike, label: ArrayLike, score: ArrayLike, weight: Weights = None
) -> float | None:
    """Each user's AUC, weighted by their impressions. Users with one class are left out."""
    return _weighted(*_auc_by_user(user, label, score, weight))


def _weighted(aucs: Floats, rows: Floats) -> float | None:
    return float(np.average(aucs, weights=rows)) if len(rows) else None


def _sum(values: NDArray[Any], weight: Weights, rows: slice = slice(None)) -> float:
    return float((values if weight is None else values * weight[rows]).sum(dtype=np.float64))


def log_loss(label: ArrayLike, score: ArrayLike, weight: Weights = None) -> float | None:
    """Mean cross-entropy of probabilities, in nats. A certain mistake costs about 16."""
    clicked, score = _checked(label, score)
    total, rows = 0.0, len(score) if weight is None else _sum(weight, None)
    for b in on_disk().blocks(len(score)):
        likelihood = np.where(clicked[b], score[b], 1 - score[b]).clip(EPSILON, 1 - EPSILON)
        total -= _sum(np.log(likelihood), weight, b)
    return total / rows if rows else None


def calibration(label: ArrayLike, score: ArrayLike, weight: Weights = None) -> float | None:
    """Predicted clicks over actual clicks: above 1, the model overpredicts."""
    clicked, score = _checked(label, score)
    return _sum(score, weight) / clicks if (clicks := _sum(clicked, weight)) else None


def calibration_curve(
    label: ArrayLike, score: ArrayLike, bins: int = 10, weight: Weights = None
) -> CalibrationCurve:
    """Click rate against mean score, in bins of equal size. Tied scores share a bin."""
    clicked, score = _checked(label, score)
    if weight is not None:
        clicked, score, weight = clicked[weight > 0], score[weight > 0], weight[weight > 0]
    edges = np.quantile(score, np.arange(1, bins) / bins) if len(score) else np.empty(0)
    _, index, rows = np.unique(edges.searchsorted(score), return_inverse=True, return_counts=True)
    weight = np.ones(len(score)) if weight is None else weight
    means = (np.bincount(index, x * weight) / np.bincount(index, weight) for x in (score, clicked))
    return CalibrationCurve(next(means), next(means), rows)


def rela_impr(measured: float | None, base: float | None) -> float | None:
    """The paper's RelaImpr, in percent. Unlike the DIN paper's, it does not subtract 0.5 first."""
    return (measured / base - 1) * 100 if measured is not None and base else None


def summarise(
    user: ArrayLike, label: ArrayLike, score: ArrayLike, all_clicks: int = 0, weight: Weights = None
) -> dict[str, float | None]:
    """Every headline metric and the counts behind it, ready for JSON. An undefined one is None.

    `all_clicks` is how many the period has, if some of them are not among the rows.
    """
    aucs, rows = _auc_by_user(user, label, score, weight)
    size, clicks = len(np.asarray(label)), int(np.count_nonzero(label))
    return {
        "gauc": _weighted(aucs, rows),
        "auc": auc(label, score, weight),
        "log_loss": log_loss(label, score, weight),
        "calibration": calibration(label, score, weight),
        "rows": size,
        "clicks": clicks,
        "gauc_users": len(rows),
        "clicks_left_out": max(all_clicks - clicks, 0),
    }


def rank_metrics(above: Counts, tied: Counts, weight: Weights = None) -> dict[str, float | None]:
    """Of clicks that `above` items outscore and `tied` others equal, ties falling at random."""
    place = 1 + np.arange((above + tied).max(initial=0) + 1)
    gains = {"ndcg_at_10": _discount(place), "recall_at_10": place <= TOP, "mrr": 1 / place}
    return {name: _mean(_over_ties(gain, above, tied + 1), weight) for name, gain in gains.items()}


def request_metrics(
    request: Counts, label: ArrayLike, score: ArrayLike, weight: Weights = None
) -> dict[str, float | None]:
    """AUC, NDCG@10 and MRR within each request that has both classes, ties falling at random.

    AUC is weighted by the requests' rows. MRR is that of a request's clicks, on average. The last
    two go by places, which a down-sampled log does not have, and are None with weights.
    """
    aucs, rows = _auc_by_user(request, label, score, weight)
    metrics = {"request_auc": _weighted(aucs, rows), "request_ndcg": None, "request_mrr": None}
    if weight is None and len(rows):
        clicked, score = _checked(label, score)
        order = np.lexsort([-score, request])
        request, clicked, score = request[order], clicked[order], score[order]
        number, tie = (np.cumsum(changes(*keys)) - 1 for keys in ([request], [request, score]))
        sizes, ties, clicks = np.bincount(number), np.bincount(tie), np.bincount(number, clicked)
        above = offsets_of(ties)[tie] - offsets_of(sizes)[number]
        place, both = 1 + np.arange(sizes.max()), (clicks > 0) & (clicks < sizes)
        best = np.append(0, np.cumsum(_discount(place)))[clicks.astype(np.int64)]
        for name, gain, most in ("ndcg", _discount(place), best), ("mrr", 1 / place, clicks):
            gains = np.bincount(number, clicked * _over_ties(gain, above, ties[tie]))
            metrics[f"request_{name}"] = float(np.mean(gains[both] / most[both]))
    return metrics | {"requests": len(rows)}


def _discount(place: Counts) -> Floats:
    return (place <= TOP) / np.log2(1 + place)


def _over_ties(by_place: NDArray[Any], above: Counts, size: Counts) -> Floats:
    """The mean over the `size` places that follow the first `above`."""
    running = np.append(0, np.cumsum(by_place))
    return (running[above + size] - running[above]) / size


def _mean(values: Floats, weight: Weights) -> float | None:
    total = len(values) if weight is None else _sum(weight, None)
    return _sum(values, weight) / total if total else None


def paired_bootstrap(
    user: ArrayLike,
    label: ArrayLike,
    scores_a: Sequence[ArrayLike],
    scores_b: Sequence[ArrayLike],
    seed: int = 0,
    resamples: int = 1000,
    weight: Weights = None,
) -> Interval | None:
    """GAUC of `a` minus GAUC of `b`, with a 95% interval from resampling users.

    Each side holds a score array for each training seed, and a user's AUC is its mean over them.
    The interval is thus about the choice of users, and not about the choice of seeds.
    """
    a, b = (
        [_auc_by_user(user, label, score, weight) for score in side]
        for side in (scores_a, scores_b)
    )
    rows = a[0][1]
    if not len(rows):
        return None
    gain = np.mean([aucs for aucs, _ in a], axis=0) - np.mean([aucs for aucs, _ in b], axis=0)
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(rows), size=len(rows)) for _ in range(resamples))
    means = [np.average(gain[draw], weights=rows[draw]) for draw in draws]
    low, high = np.quantile(means, [0.025, 0.975])
    return Interval(float(np.average(gain, weights=rows)), float(low), float(high))


class _Sorted(NamedTuple):
    """Some rows' keys in order, with their weights."""

    keys: NDArray[Any]
    weight: Weights

    @classmethod
    def of(cls, keys: NDArray[Any], rows: NDArray[np.bool_], weight: Weights) -> "_Sorted":
        keys = keys[rows]
        if weight is None:
            keys.sort()
            return cls(keys, None)
        return cls(keys[order := keys.argsort()], weight[rows][order].astype(np.float64))

    @property
    def total(self) -> float:
        return len(self.keys) if self.weight is None else self.weight.sum()

    def weighted(self, values: Floats) -> Floats:
        return values if self.weight is None else values * self.weight

    def below(self, keys: NDArray[Any]) -> Floats:
        """The weight below each of `keys`, and half of that which ties with it."""
        low, high = self.keys.searchsorted(keys, "left"), self.keys.searchsorted(keys, "right")
        if self.weight is None:
            return (low + high) / 2
        running = np.append(0, self.weight.cumsum())
        return (running[low] + running[high]) / 2


def _auc_by_user(
    user: ArrayLike, label: ArrayLike, score: ArrayLike, weight: Weights = None
) -> tuple[Floats, Floats]:
    """The AUC and the rows of each user who has both classes, in order of user."""
    user, (clicked, score) = np.asarray(user), _checked(label, score)
    if (user[1:] < user[:-1]).any():
        order = user.argsort()
        user, clicked, score = user[order], clicked[order], score[order]
        weight = None if weight is None else weight[order]
    aucs, rows = in_memory.join(
        _auc_in_block(user[b], clicked[b], score[b], None if weight is None else weight[b])
        for b in on_disk().blocks_of_groups(user)
    )
    return aucs, rows


def _auc_in_block(
    user: Counts, clicked: NDArray[np.bool_], score: Floats, weight: Weights
) -> tuple[Floats, Floats]:
    users, user = np.unique(user, return_inverse=True)
    levels, level = np.unique(score, return_inverse=True)

    # One integer orders rows by user, then score, so one sort ranks every user's rows at once.
    key, width = user * len(levels) + level, max(len(levels), 1)
    positive, negative = (_Sorted.of(key, rows, weight) for rows in (clicked, ~clicked))
    positives, negatives = (
        np.bincount(each.keys // width, each.weight, len(users)) for each in (positive, negative)
    )
    owner = positive.keys // width
    earlier = negatives.cumsum() - negatives  # the negatives of earlier users
    beaten = positive.weighted(negative.below(positive.keys) - earlier[owner])

    wins, pairs = np.bincount(owner, beaten, minlength=len(users)), positives * negatives
    both = pairs > 0
    return wins[both] / pairs[both], (positives + negatives)[both].astype(np.float64)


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
