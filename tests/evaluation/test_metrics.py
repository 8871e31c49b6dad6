import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import calibration as sklearn_calibration
from sklearn import metrics as sklearn_metrics

from deeptimestream.evaluation import metrics

# Few users and few distinct scores, so that ties and users with one class are common.
row = st.tuples(st.integers(-1, 3), st.integers(0, 1), st.sampled_from([0, 0.1, 0.5, 0.75, 1]))
tables = st.lists(row, min_size=1, max_size=40).map(
    lambda rows: [np.array(column) for column in zip(*rows, strict=True)]
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


def calibrated_rows(size, seed=0):
    rng = np.random.default_rng(seed)
    score = rng.random(size)
    return rng.integers(size // 10, size=size), (rng.random(size) < score).astype(np.int8), score


@seeded
@given(tables)
def test_auc_equals_scikit_learn_with_ties(table):
    _, label, score = table
    expected = sklearn_metrics.roc_auc_score(label, score) if np.ptp(label) else None
    assert metrics.auc(label, score) == pytest.approx(expected)


@seeded
@given(tables)
def test_gauc_weights_each_users_auc_by_impressions(table):
    user, label, score = table
    groups = [user == one for one in set(user) if np.ptp(label[user == one])]
    aucs = [sklearn_metrics.roc_auc_score(label[rows], score[rows]) for rows in groups]
    expected = np.average(aucs, weights=[rows.sum() for rows in groups]) if groups else None
    assert metrics.gauc(user, label, score) == pytest.approx(expected)


@seeded
@given(tables)
def test_gauc_ignores_row_order_user_names_and_each_users_scale(table):
    user, label, score = table
    changed = user.astype(str)[::-1], label[::-1], (score * 2.0**user + user)[::-1]
    assert metrics.gauc(*changed) == pytest.approx(metrics.gauc(user, label, score))


def test_log_loss_equals_scikit_learn():
    _, label, score = calibrated_rows(1000)
    assert metrics.log_loss(label, score) == pytest.approx(sklearn_metrics.log_loss(label, score))


def test_a_certain_mistake_has_a_finite_log_loss():
    assert metrics.log_loss([0, 1], np.float32([1, 0])) == pytest.approx(15.94, abs=0.01)


def test_calibration_is_predicted_over_actual_clicks():
    assert metrics.calibration([1, 0, 0, 0], [0.9, 0.5, 0.4, 0.2]) == pytest.approx(2)


def test_calibration_curve_equals_scikit_learn():
    _, label, score = calibrated_rows(1000)
    rate, mean = sklearn_calibration.calibration_curve(label, score, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(metrics.calibration_curve(label, score), [mean, rate, [100] * 10])


def test_calibration_curve_has_no_empty_bins():
    curve = metrics.calibration_curve([1, 0, 0, 0], [0.5] * 4)
    np.testing.assert_allclose(curve, [[0.5], [0.25], [4]])
    assert len(metrics.calibration_curve([], []).rows) == 0


def test_rela_impr_reproduces_the_papers_table():
    assert metrics.rela_impr(0.8508, 0.7880) == pytest.approx(7.97, abs=0.005)
    assert metrics.rela_impr(None, 0.7880) is metrics.rela_impr(0.8508, None) is None


def test_summary_is_json_with_null_for_what_is_undefined():
    undefined = dict.fromkeys(["gauc", "auc", "log_loss", "calibration"])
    assert metrics.summarise([], [], []) == undefined | dict.fromkeys(
        ["rows", "clicks", "gauc_users", "clicks_left_out"], 0
    )
    summary = json.loads(json.dumps(metrics.summarise([1, 2], [0, 1], [0.5, 0.5])))
    expected = {"gauc": None, "auc": 0.5, "log_loss": np.log(2), "calibration": 1, "rows": 2}
    assert summary == pytest.approx(expected | {"clicks": 1, "gauc_users": 0, "clicks_left_out": 0})


@pytest.mark.parametrize(
    ("label", "score", "cause"),
    [([0, 1], [0.1, np.nan], "NaN"), ([0, 2], [0.1, 0.2], "0 or 1"), ([0, 1], [0.1], "shape")],
)
def test_rows_that_cannot_be_measured_are_refused(label, score, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.summarise([1, 1], label, score)


def test_bootstrap_finds_a_real_gain_over_the_mean_of_seeds():
    user, label, score = calibrated_rows(2000)
    noisy = [score + np.random.default_rng(seed).normal(size=len(score)) for seed in range(3)]
    interval = metrics.paired_bootstrap(user, label, [score], noisy, seed=1)
    rival = np.mean([metrics.gauc(user, label, one) for one in noisy])
    assert interval.difference == pytest.approx(metrics.gauc(user, label, score) - rival)
    assert 0 < interval.low < interval.difference < interval.high
    assert interval == metrics.paired_bootstrap(user, label, [score], noisy, seed=1)


def test_bootstrap_is_paired():
    user, label, score = calibrated_rows(200)
    assert metrics.paired_bootstrap(user, label, [score], [score / 2]) == (0, 0, 0)


def test_bootstrap_interval_is_as_wide_as_the_binomials():
    users = 2500  # half gain 1 and half lose 1, so the standard error is 1 / 50
    user, label = np.repeat(np.arange(users), 2), np.tile([0, 1], users)
    score = label ^ (user % 2)
    interval = metrics.paired_bootstrap(user, label, [score], [1 - score])
    assert interval == pytest.approx((0, -1.96 / 50, 1.96 / 50), abs=0.004)


def test_bootstrap_is_undefined_when_no_user_has_both_classes():
    assert metrics.paired_bootstrap([1, 2], [0, 1], [[0.1, 0.2]], [[0.2, 0.1]]) is None
