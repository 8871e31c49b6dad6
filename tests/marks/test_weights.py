"""Weights in counts and in metrics."""

import numpy as np
import pytest
from marks.logs import CUT, ITEMS
from sklearn.metrics import log_loss, roc_auc_score

from deeptimestream.evaluation import metrics
from deeptimestream.features.counter import Counter, Groups, Reading
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.units import DAY, SECOND

SCALES = np.array(DEFAULT_MODES.time_scales)


def decayed(weight, age):
    return np.asarray(weight, float) @ np.exp(-np.asarray(age, float)[:, None] / SCALES)


@pytest.mark.parametrize("size", [1, 16, 500])
def test_a_weighted_counter_is_a_direct_sum(size):
    random = np.random.default_rng(size)
    key, time = random.integers(3, size=size), random.integers(30, size=size) * DAY
    order = np.lexsort([time, key])
    key, time, weight = key[order], time[order], random.choice([0, 0.25, 1, 40], size)
    asked, now = random.integers(4, size=50), random.integers(32, size=50) * DAY
    reading = Reading.empty(50)
    Counter(Groups.of(key), time, weight=weight).read([asked], now, now, reading)
    for sums, wanted, at in zip(reading.sums, asked, now, strict=True):
        counted = (key == wanted) & (time < at)
        expected = decayed(weight[counted], at - time[counted])
        np.testing.assert_allclose(sums[: len(SCALES)], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("event", ["click", "buy"])
def test_a_models_counts_of_a_type_go_by_the_rows_weights(ads, event):
    model, store = ads.model, ads.model.feature_store
    counter = next(c for c in model.spec.counters if (c.keys, c.type) == (("item",), event))
    items, now = [f"i{n}" for n in range(ITEMS)], np.full(ITEMS, CUT * SECOND)
    reading = store.read(counter, [store.entities.items.find(items)], now, now)
    for item, sums in zip(items, reading.sums * model.spec.marks.units["clicks"], strict=True):
        rows = [r for r in ads.old if (r["item_id"], r["event"].lower()) == (item, event)]
        expected = decayed([r["w"] for r in rows], [(CUT - r["timestamp"]) * SECOND for r in rows])
        np.testing.assert_allclose(sums[: len(SCALES)], expected, rtol=1e-4, atol=1e-5)


def reference(user, label, score, weight):
    users = [user == each for each in set(user)]
    users = [rows for rows in users if len(set(label[rows & (weight > 0)])) == 2]
    aucs = [roc_auc_score(label[rows], score[rows], sample_weight=weight[rows]) for rows in users]
    return {
        "auc": roc_auc_score(label, score, sample_weight=weight),
        "gauc": np.average(aucs, weights=[weight[rows].sum() for rows in users]),
        "log_loss": log_loss(label, score, sample_weight=weight),
        "calibration": (score @ weight) / (label @ weight),
    }


@pytest.mark.parametrize("seed", range(4))
def test_weighted_metrics_are_scikit_learns_and_those_of_repeated_rows(seed):
    random = np.random.default_rng(seed)
    rows = (
        random.integers(20, size=150),
        random.integers(2, size=150),
        random.integers(1, 9, 150) / 9,
    )
    copies = random.integers(4, size=150)
    repeated = metrics.summarise(*(column.repeat(copies) for column in rows))
    for weight in random.random(150) * copies, copies:
        found, expected = metrics.summarise(*rows, weight=weight), reference(*rows, weight)
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert {name: repeated[name] for name in expected} == pytest.approx(expected)


def test_a_models_metrics_are_weighted_for_each_objective(ads):
    tested = {
        n: c.to_numpy()
        for n, c in zip(
            ads.trained.test_predictions.column_names,
            ads.trained.test_predictions.columns,
            strict=True,
        )
    }
    # Each anonymous row is a visitor of its own.
    user = np.where(
        tested["user_id"] == "", np.arange(len(tested["label"])).astype(str), tested["user_id"]
    )
    for name, section in ("click", ""), ("buy", "buy/"):
        expected = reference(
            user, tested[f"label_{name}"], tested[f"score_{name}"], tested["weight"]
        )
        found = {figure: ads.trained.metrics["test"][section + figure] for figure in expected}
        assert found == pytest.approx(expected)
