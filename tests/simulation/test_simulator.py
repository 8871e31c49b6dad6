import numpy as np
import pyarrow.parquet as pq
import pytest

from deeptimestream.errors import InputError
from deeptimestream.evaluation.metrics import auc, calibration_curve, gauc
from deeptimestream.simulation import simulator
from deeptimestream.simulation.simulator import END, simulate
from deeptimestream.units import DAY, HOUR

each_kind = pytest.mark.parametrize("impressions", [False, True])


def only(**planted):
    return simulate(users=200, events=20_000, **{"rhythm": 0, "drift": 0, "trends": 0, **planted})


def same_topic_rate(simulation, related):
    """How often two events of one user share a topic, among pairs whose gap is `related`."""
    log = simulation.log
    order = np.argsort(log.user, kind="stable")
    first, second = np.hstack([[order[:-apart], order[apart:]] for apart in range(1, 90, 4)])
    pairs = (log.user[first] == log.user[second]) & related(log.time[second] - log.time[first])
    topic = simulation.catalogue.topic[log.item]
    return (topic[first] == topic[second])[pairs].mean()


def rhythm_in(simulation):
    same_hour = same_topic_rate(simulation, lambda gap: gap % DAY < HOUR)
    return same_hour - same_topic_rate(simulation, lambda gap: (gap + DAY // 2) % DAY < HOUR)


def drift_in(simulation):
    soon = same_topic_rate(simulation, lambda gap: gap < 7 * DAY)
    return soon - same_topic_rate(simulation, lambda gap: gap > 30 * DAY)


def trends_in(simulation):
    """How much closer in time an item's events are than any two events."""
    log = simulation.log
    rows = np.bincount(log.item).clip(1)
    peak = np.bincount(log.item, log.time) / rows
    return 1 - (log.time - peak[log.item]).var() / log.time.var()


@pytest.mark.parametrize("planted", ["rhythm", "drift", "trends", None])
def test_the_events_show_the_planted_signal_and_no_other(planted):
    simulation = only(**{planted: 1} if planted else {})
    for name, measure in {"rhythm": rhythm_in, "drift": drift_in, "trends": trends_in}.items():
        strength = measure(simulation)
        assert strength > 0.3 if name == planted else abs(strength) < 0.05, name


def test_users_have_time_zones_of_their_own():
    simulation = only(rhythm=1)
    log, people = simulation.log, simulation.people
    by_day = simulation.catalogue.topic[log.item] == people.day_topic[log.user]
    local_hour = (log.time + people.utc_offset[log.user]) % DAY / HOUR
    assert auc(by_day, -abs(local_hour - 12)) > 0.97
    assert auc(by_day, -abs(log.time % DAY / HOUR - 12)) == pytest.approx(0.5, abs=0.06)


def test_items_are_born_then_rise_and_fade():
    simulation = only(trends=1)
    log, catalogue = simulation.log, simulation.catalogue
    age = log.time - catalogue.release[log.item]
    assert age.min() >= 0
    clicks = np.bincount(age // catalogue.stage)
    assert clicks[0] < clicks[1] > clicks[2] > clicks[3] > clicks[4] > clicks[5]


def test_the_clock_is_worth_over_a_tenth_of_gauc_on_day_and_night_topics():
    simulation = simulate(users=200, events=5000, drift=0, trends=0)
    log = simulation.log
    user, time = np.tile(log.user, 2), np.tile(log.time, 2)
    item = np.append(log.item, np.random.default_rng(0).integers(len(log.item_ids), size=len(log)))
    label = np.repeat([1, 0], len(log))
    true = gauc(user, label, simulation.probability(user, item, time))
    blind = gauc(user, label, simulation.time_blind_probability(user, item))
    assert (true, blind) == pytest.approx((0.87, 0.745), abs=0.015)


@each_kind
def test_with_nothing_planted_every_item_is_as_likely_as_any_other(impressions):
    simulation = only(items=401, impressions=impressions)
    log = simulation.log
    expected = 1 / 11 if impressions else 1 / 401
    np.testing.assert_allclose(simulation.probability(log.user, log.item, log.time), expected)
    counts = np.bincount(log.item, log.label)
    assert counts.var() / counts.mean() == pytest.approx(1, abs=0.25)  # Poisson noise alone


@pytest.mark.parametrize("time", [0, END - 30 * DAY, END + 365 * DAY])
def test_a_users_choices_sum_to_one_at_any_time(time):
    chances = simulate(item_skew=1).probability(np.arange(5)[:, None], np.arange(400), time)
    np.testing.assert_allclose(chances.sum(axis=1), 1)


def test_clicks_follow_the_true_probabilities():
    simulation = simulate(users=5, items=20, events=10_000, item_skew=1)
    log = simulation.log
    chances = simulation.probability(log.user[:, None], np.arange(20), log.time[:, None])
    curve = calibration_curve((log.item[:, None] == np.arange(20)).ravel(), chances.ravel(), 40)
    np.testing.assert_allclose(curve.rate, curve.score, atol=0.015)


def test_labels_follow_the_true_probabilities():
    simulation = simulate(impressions=True)
    log = simulation.log
    chances = simulation.probability(log.user, log.item, log.time)
    curve = calibration_curve(log.label, chances)
    np.testing.assert_allclose(curve.rate, curve.score, atol=0.02)
    assert gauc(log.user, log.label, chances) > 0.8


def test_time_blind_probability_is_the_mean_over_time():
    simulation, items = simulate(items=20), np.arange(20)
    time = END - np.random.default_rng(0).integers(60 * DAY, size=(5000, 1))
    mean = simulation.probability(7, items, time).mean(axis=0)
    np.testing.assert_allclose(simulation.time_blind_probability(7, items), mean, atol=0.015)


def test_skew_gives_long_tails_and_keeps_the_totals():
    log = only(min_events=5, user_skew=1.1, item_skew=1).log
    by_user, by_item = np.bincount(log.user), np.bincount(log.item)
    assert (len(by_user), by_user.sum()) == (200, 20_000)
    assert by_user.min() >= 5
    assert by_user.max() > 5 * np.median(by_user)
    assert by_item.max() > 5 * np.median(by_item)


@each_kind
def test_log_table_and_files_hold_the_same_events(impressions, tmp_path, monkeypatch):
    monkeypatch.setattr(simulator, "CHUNK", 400)
    simulation = simulate(users=30, categories=12, events=1000, impressions=impressions)
    log, table = simulation.log, simulation.table()
    assert log.user_ids.to_pylist() == sorted(f"u{number}" for number in range(30))
    assert table["user_id"].to_pylist() == log.user_ids.take(log.user).to_pylist()
    assert table["item_id"].to_pylist() == log.item_ids.take(log.item).to_pylist()
    assert table["category"].equals(log.item_attributes["category"].take(log.item))
    assert ("label" in table.column_names) == (log.label is not None) == impressions
    assert (log.context.num_rows, log.user_attributes.num_rows) == (1000, 30)
    assert str(table["timestamp"][-1]).startswith("2026-12-30")

    assert len(simulation.write_parquet(tmp_path)) == 3
    assert pq.read_table(tmp_path).sort_by("timestamp").equals(table)
    with pytest.raises(InputError, match="already holds"):
        simulation.write_parquet(tmp_path)


def test_the_seed_decides_the_log():
    first, again, other = (simulate(events=2000, seed=seed).table() for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"items": 3}, "categories"),
        ({"events": 10}, "at least 1000 events"),
        ({"days": 0}, "positive"),
        ({"drift": -1}, "negative"),
    ],
)
def test_an_impossible_world_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        simulate(**options)
