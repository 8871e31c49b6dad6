"""Which impression a click labels, and when that label may be used."""

from collections import Counter

import numpy as np
import pytest
from marks.logs import CUT, DAY, HOUR, QUICK, T0, table, visits

import deeptimestream as dts
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST, TRAIN, VALID
from deeptimestream.training import update as updating
from deeptimestream.units import SECOND

TYPED = {"event_col": "event", "target": ["click"], "impression": "shown"}
TARGETS = ["click", "buy"]


def labels_by_rule(rows, target, window):
    """How many impressions of each user, item and time the target labels."""
    shown = [row for row in rows if row["event"] == "shown"]
    left, labelled = [row for row in rows if row["event"] == target], []

    def take(click, by_id):
        earlier = [
            row
            for row in shown
            if (row["user_id"], row["item_id"]) == (click["user_id"], click["item_id"])
            and 0 <= click["timestamp"] - row["timestamp"] <= window
            and (not by_id or row["event_id"] == click["event_id"] is not None)
        ]
        if click["user_id"] is not None:  # an anonymous click may be any of those visitors'
            newest = max((row["timestamp"] for row in earlier), default=None)
            earlier = [row for row in earlier if row["timestamp"] == newest]
        free = [row for row in earlier if not any(row is each for each in labelled)]
        labelled.extend(sorted(free, key=lambda row: row["timestamp"])[-1:])
        return bool(free)

    for by_id in True, False:
        left = [c for c in sorted(left, key=lambda c: c["timestamp"]) if not take(c, by_id)]
    return Counter((row["user_id"] or "", row["item_id"], row["timestamp"]) for row in labelled)


def labels_in(log, objective):
    rows = np.flatnonzero(log.labels.of(objective))
    users, items = log.user_ids.take(log.user[rows]), log.item_ids.take(log.item[rows])
    return Counter(zip(users.to_pylist(), items.to_pylist(), log.time[rows] // SECOND, strict=True))


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("clock", ["fine", "coarse", "ids"])
def test_a_target_labels_the_latest_impression_in_its_window(clock, steps):
    random, tick, rows = np.random.default_rng(steps), DAY if clock == "coarse" else 7, {}
    for number in range(400):
        user, item = [None, "a", "b"][random.integers(3)], f"i{random.integers(2)}"
        time = T0 + tick * int(random.integers(25))
        event = str(random.choice(["shown", "shown", "click", "buy", "cart"]))
        row = {"user_id": user, "item_id": item, "timestamp": time, "event": event}
        id_ = f"e{random.integers(12)}{user}{item}" if clock == "ids" else None
        copy = number if user is None or clock == "coarse" else None
        rows[(id_, event) if id_ else (*row.values(), copy)] = row | {"event_id": id_}
    rows = list(rows.values())
    options = TYPED | {"target": TARGETS, "attribution_window": steps * tick}
    log = dts.read_events(table(rows), **options)
    assert len(log) == len(rows)
    for number, target in enumerate(TARGETS):
        assert labels_in(log, number) == labels_by_rule(rows, target, steps * tick) != Counter()


def test_no_label_is_open_and_none_comes_from_the_test_period(ads):
    window = 9 * HOUR
    log = dts.read_events(table(ads.old), **ads.options, attribution_window=window)
    dataset = Dataset(log, dts.Settings())
    times = {part: dataset.time[dataset.events(part)] // SECOND for part in (TRAIN, VALID, TEST)}
    test_from, end = times[TEST].min(), ads.old[-1]["timestamp"]
    shown = [row["timestamp"] for row in ads.old if row["event"] == "shown"]
    assert sorted(times[TEST]) == [time for time in shown if test_from <= time <= end - window]
    learned = sorted([*times[TRAIN], *times[VALID]])
    assert learned == [time for time in shown if time + window < test_from]


@pytest.mark.parametrize("refit", [False, True])
def test_an_update_learns_the_impressions_that_were_open(ads, monkeypatch, refit):
    taught, sampler = {}, updating.BatchSampler

    def watched(dataset, settings, spec, events):
        for event in events:
            user = dataset.log.user_ids[dataset.user[event]].as_py()
            taught[user, dataset.time[event] // SECOND] = dataset.label[event]
        return sampler(dataset, settings, spec, events)

    monkeypatch.setattr(updating, "BatchSampler", watched)
    shown = {"item_id": "i1", "timestamp": CUT - 1, "event": "shown", "bid": 0.5}
    old = [*ads.old, shown | {"user_id": "buyer"}, shown | {"user_id": "browser"}]
    model = dts.train(ads.read(old), **QUICK | {"refit": refit, "base": "dnn", "epochs": 0})
    assert max((time for _, time in taught), default=0) <= CUT - 1 - HOUR

    click = shown | {"user_id": "buyer", "timestamp": CUT + 60, "event": "click"}
    dts.update(model, table([click, *ads.new]), progress=False)
    assert (taught["buyer", CUT - 1], taught["browser", CUT - 1]) == (1, 0)
    assert max(time for _, time in taught) <= ads.new[-1]["timestamp"] - HOUR


@pytest.mark.parametrize("form", ["second rows", "outcome", "outcome of a click's own row"])
def test_coin_flips_score_at_chance(form):
    random, rows = np.random.default_rng(0), []
    for row in visits(random, 4000):
        label = int(random.random() < 0.5)
        if form == "outcome":
            rows.append(row | {"label": label, "paid": label})
            continue
        click = {"event": "click", "timestamp": row["timestamp"] + int(random.choice([0, 5]))}
        rows += [row | {"event": "shown"}, *[row | click | {"paid": 1}] * label]
    options = ({} if form == "outcome" else TYPED) | {"outcome": ["paid"] * ("outcome" in form)}
    model = dts.train(dts.read_events(table(rows), **options), base="dnn", **QUICK)
    assert model.metrics["test"]["auc"] == pytest.approx(0.5, abs=0.08)
