"""A figure that cannot be trusted is never given as if it could."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import deeptimestream as dts
from deeptimestream.errors import StaleCountsWarning
from deeptimestream.evaluation.leaks import find_leak
from deeptimestream.evaluation.staleness import FrozenTest
from deeptimestream.evaluation.tables import left_out_note, metrics_table
from deeptimestream.sampling.splits import TEST

T0 = 1_790_000_000
QUICK = {"base": "dnn", "epochs": 1, "refit": False, "progress": False}


def noise(size=4_000, rate=0.15, users=80, items=60, seed=0):
    random = np.random.default_rng(seed)
    columns = {
        "user_id": random.integers(users, size=size),
        "item_id": random.integers(items, size=size),
        "timestamp": T0 + np.sort(random.choice(10**6, size, replace=False)),
        "label": (random.random(size) < rate).astype(int),
    }
    return pd.DataFrame(columns)


def delayed(rows, least, most):
    delay = np.random.default_rng(1).integers(least, most + 1, len(rows))
    return rows.assign(timestamp=rows.timestamp + delay)


def second_rows(rows, least, most, share=1.0):
    moved = rows[rows.label == 1].sample(frac=share, random_state=0)
    return pd.concat([rows.assign(label=rows.label.mask(rows.index.isin(moved.index), 0)),
                      delayed(moved, least, most)])  # fmt: skip


def resent(rows, least, most, share=0.3):
    return pd.concat([rows, delayed(rows.sample(frac=share, random_state=0), least, most)])


LEAKS = {
    "clicks seconds after their views": (second_rows(noise(), 1, 30), "second rows"),
    "hours after": (second_rows(noise(), 3_600, 30_000), "second rows"),
    "a third of them": (second_rows(noise(), 1, 30, share=0.3), "second rows"),
    "among real repeats": (second_rows(noise(users=8, items=10), 1, 900), "second rows"),
    "with views lost, and others shown again": (
        resent(second_rows(noise(), 1, 30).query("label == 1 or index % 6 > 0"), 2, 30, 0.05),
        "second rows",
    ),
    "sent four times": (pd.concat(delayed(noise(), s, s) for s in range(4)), "resent"),
    "clicks sent four times": (
        pd.concat(delayed(noise(), s, s) for s in range(4)).drop(columns="label"),
        "resent",
    ),
    "resent a second later": (resent(noise(), 1, 1), "resent"),
    "a tenth, minutes later": (resent(noise(), 60, 500, share=0.1), "resent"),
    "clicks retried after a minute, with no other repeat": (
        resent(noise(users=3_000, items=4_000), 60, 60).drop(columns="label"),
        "resent",
    ),
    "clicks resent": (resent(noise(), 1, 1).drop(columns="label"), "resent"),
    "clicks retried after 30 s": (resent(noise(), 30, 30).drop(columns="label"), "resent"),
}


@pytest.mark.parametrize(("rows", "cause"), LEAKS.values(), ids=LEAKS)
def test_a_log_that_reveals_its_labels_is_refused_with_the_cause(rows, cause):
    with pytest.raises(dts.InputError, match=f"{cause}.*event_id"):
        dts.train(rows, **QUICK)


def test_so_it_is_by_compare_evaluate_and_update(tmp_path):
    model = dts.train(noise(), **QUICK)
    rows = delayed(second_rows(noise(), 1, 30), 10**6, 10**6)
    for job in (
        lambda: dts.compare(rows, tmp_path, progress=False),
        lambda: model.evaluate(rows),
        lambda: dts.update(model, rows),
    ):
        with pytest.raises(dts.InputError, match="second rows"):
            job()
    assert model.evaluate(rows, leak_check=False)["rows"] > 0
    assert len(dts.update(model, rows, leak_check=False, progress=False).log) > len(model.log)
    assert dts.train(rows, leak_check=False, **QUICK).metrics["test"]["rows"] > 0


def test_with_an_event_id_second_rows_are_joined_and_coin_flips_score_at_chance():
    rows = noise(12_000)
    model = dts.train(second_rows(rows.assign(event_id=rows.index), 1, 30), **QUICK)
    assert (len(model.log), model.log.label.sum()) == (len(rows), rows.label.sum())
    assert model.metrics["test"]["auc"] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("outcome", [lambda y: y, lambda y: y * 60 + np.arange(len(y)) % 50 / 9])
def test_context_that_follows_from_the_click_is_refused(outcome):
    rows = noise()
    log = dts.read_events(rows.assign(watched=outcome(rows.label)), context=["watched"])
    with pytest.raises(dts.InputError, match="--context watched gives the label away"):
        dts.train(log, **QUICK)


@pytest.mark.parametrize("seed", range(3))
def test_honest_repeats_and_strong_signals_pass(seed):
    rows = noise(seed=seed)
    again = delayed(rows.sample(frac=0.4, random_state=0), 5, 600)
    dense = noise(users=5, items=6, seed=seed)
    honest = [
        pd.concat([rows, again.assign(label=again.label.to_numpy()[::-1])]),  # pages shown again
        pd.concat([rows, again]).drop(columns="label"),  # users who come back to an item
        dense,
        dense.drop(columns="label"),
        dense.assign(label=(dense.item_id + dense.user_id) % 2),  # a taste that never wavers
        dts.simulate(seed=seed, events=8_000, impressions=True).table(),
    ]
    assert [find_leak(dts.read_events(each)) for each in honest] == [None] * len(honest)


@pytest.mark.parametrize(
    ("part", "rows"), [("validation", slice(3_200, 3_599)), ("test", slice(3_600, None))]
)
@pytest.mark.parametrize("label", [0, 1])
def test_a_period_with_too_few_clicks_or_non_clicks_is_refused(part, rows, label):
    log = noise()
    log.loc[rows, "label"] = label
    with pytest.raises(dts.InputError, match=f"{part} part of this log has 0 (non-)?clicks"):
        dts.train(log, **QUICK)


def test_evaluate_refuses_a_handful_of_events_and_update_learns_them_with_no_figure():
    model, few = dts.train(noise(), **QUICK), delayed(noise(6), 10**6, 10**6)
    with pytest.raises(dts.InputError, match="too few"):
        model.evaluate(few)
    done = dts.update(model, few, progress=False).metrics
    assert (done["update"]["new_events"], done["update"]["before"]) == (6, None)
    assert done["test"] == model.metrics["test"]


def test_figures_come_with_their_counts():
    rows = noise(users=2_000).drop(columns="label")
    model = dts.train(rows, **QUICK)
    test, scored = model.metrics["test"], model.test_predictions.to_pandas()
    first_clicks = (~rows.user_id.duplicated())[3_600:].sum()
    assert test["clicks_left_out"] == first_clicks == 400 - test["clicks"] > 0
    assert (test["clicks"], test["gauc_users"]) == (scored.label.sum(), scored.user_id.nunique())
    assert metrics_table({"test": test}, False).rows[0][-2:] == [
        str(test["clicks"]),
        str(test["gauc_users"]),
    ]
    assert left_out_note("test", test).startswith(f"{first_clicks} of the 400 clicks")


@pytest.fixture(scope="module")
def trending():
    world = dts.simulate(users=300, items=400, events=20_000, item_skew=1.0, trends=0.5)
    return dts.train(world.table(), base="dnn", epochs=4, refit=False, progress=False)


def test_frozen_figures_draw_clicks_and_negatives_from_one_catalogue(trending):
    dataset, since = trending.dataset, trending.record.held_out_from
    live, frozen = FrozenTest.of(dataset, dataset.events(TEST), since)
    assert (dataset.first_seen[dataset.held_out(TEST).rows.item] >= since).any()
    assert (dataset.first_seen[frozen.rows.item] < since).all()
    assert np.array_equal(live.rows.item, frozen.rows.item)


def test_an_item_that_never_occurred_scores_like_one_that_has_barely_been_clicked(trending):
    log, at = trending.log, trending.newest_event // 10**6 + 1
    clicks, beaten, ratios = np.bincount(log.item, minlength=len(log.item_ids)), [], []
    for user in log.user_ids.to_pylist()[:20]:
        rows = {"item_id": [*log.item_ids.to_pylist(), "never seen"]}
        rows |= {"user_id": [user] * len(rows["item_id"]), "timestamp": [at] * len(rows["item_id"])}
        *scores, unseen = trending.predict(rows)
        beaten.append(np.mean(np.array(scores) < unseen))
        ratios.append(unseen / np.mean(scores, where=clicks <= np.quantile(clicks, 0.2)))
    assert np.mean(beaten) < 0.7
    assert 1 / 3 < np.median(ratios) < 3


def test_predict_says_how_stale_the_counts_are_and_what_to_pass():
    model, tomorrow = dts.train(noise(), **QUICK), delayed(noise(seed=1), 10**6, 10**6)
    with pytest.warns(StaleCountsWarning, match="up to 12 days before.*--events"):
        model.predict(tomorrow)
    with warnings.catch_warnings(action="error", category=StaleCountsWarning):
        model.predict(tomorrow, events=tomorrow)
        model.predict(noise())


def test_rank_takes_one_user_in_any_spelling_and_refuses_the_rest():
    model = dts.train(noise(), **QUICK)
    for user in 7.0, "7.0", " 7", np.int64(7), np.float32(7):
        assert model.rank(user) == model.rank("7") != model.rank("nobody")
    assert model.rank(None) == model.rank("") == model.rank("nobody")  # anonymous
    for user in [7], pd.Series([7]), np.array([7]), pa.array([7]), 2.0**60, True:
        with pytest.raises(dts.InputError, match="user"):
            model.rank(user)
