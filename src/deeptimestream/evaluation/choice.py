"""Which validation figure chooses among epochs, and among models."""

from collections.abc import Sequence

import numpy as np

from deeptimestream.evaluation.record import (
    SHORTLIST_NDCG,
    WITH_POSITION,
    Metrics,
    sections,
)
from deeptimestream.settings import Settings


def deciding_metric(settings: Settings, labelled: bool, among: Sequence[Metrics] = ()) -> str:
    """The figure that these settings aim at, if all of `among` have it.

    On impressions that is log loss: GAUC compares rows from different times, and so punishes a
    model for following a user's click rate. Each epoch has only a shortlist's NDCG.
    """
    if labelled:
        *better, plain = *["request_auc"] * settings.slate, "log_loss"
    else:
        *better, plain = *["ndcg_at_10", SHORTLIST_NDCG] * settings.ranks_catalogue, "auc"
    return next((name for name in better if all(m.get(name) is not None for m in among)), plain)


def signed(metrics: Metrics, name: str) -> float:
    """The figure, such that more is better."""
    if (value := metrics.get(name)) is None:
        return -np.inf
    return -value if name == "log_loss" else value


def merit(metrics: Metrics, name: str) -> float:
    """`signed` over all the objectives, which count by relative change.

    Positions count too. Without them, a model that takes a good place for a good item would win.
    """
    parts = sections(metrics)
    placed = [each for section, each in parts.items() if section.endswith(WITH_POSITION)]
    values = [_value(each, name) for each in placed or parts.values()]
    if values[0] is None:
        return -np.inf
    mean = np.log([max(value, 1e-12) for value in values if value is not None]).mean()
    return signed({name: float(mean)}, name)


def _value(metrics: Metrics, name: str) -> float | None:
    """A click is on top if it beats its shortlist, and the many other items, as AUC measures."""
    if (value := metrics.get(name)) is None or name != SHORTLIST_NDCG:
        return value
    return float(value / (1 - metrics["auc"] + 1 / metrics["clicks"]))
