"""Item-to-item streams, against a plain computation, live, and for leaks."""

import random
from dataclasses import replace

import numpy as np
import pytest
from oracle import pair_features
from serving import worlds
from tiny import T0, World, chains, event, logits, random_model

import deeptimestream as dts
from deeptimestream.features.pairs import PairSpec
from deeptimestream.features.timelines import EventColumns
from deeptimestream.sampling.batches import read_features
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.serving.segments import Arrivals, index
from deeptimestream.units import DAY, HOUR

NARROW = PairSpec(sources=3, visits=4, reach=2)  # so that every limit is met


def crowded(seed):
    """Few items and many ties, with some anonymous clicks."""
    rng, users = random.Random(seed), ["", *"abcdefghi"]
    rows = {(rng.choice(users), f"i{rng.randrange(9)}", rng.randrange(25)) for _ in range(260)}
    return World([event(user, item, T0 + 7 * HOUR * step) for user, item, step in sorted(rows)])


def questions(made):
    log = made.log
    grid = np.indices((len(log.user_ids), 4, len(log.item_ids) + 2)).reshape(3, -1)
    user, moment, item = grid[0], grid[1], grid[2] % len(log.item_ids)  # some items twice
    return Candidates(user, item, T0 + 7 * HOUR * np.array([1, 9, 17, 40])[moment])


def read(store, rows):
    return read_features(store, rows).counts.candidate[:, -store.spec.pairs.width :]


@pytest.mark.parametrize("spec", [NARROW, PairSpec()], ids=["narrow", "default"])
@pytest.mark.parametrize("seed", range(3))
def test_features_equal_a_plain_computation(seed, spec):
    made, delay = crowded(seed), seed * 8 * HOUR
    store, rows = random_model(made.log, max_history=30).feature_store, questions(made)
    store = replace(store, spec=store.spec.changed(pairs=spec, feedback_delay=delay))
    users, items = made.log.user_ids.to_pylist(), made.log.item_ids.to_pylist()
    expected = [
        pair_features(
            spec,
            [each for each in made.events if each["timestamp"] < time - delay],
            event(users[user], items[item], time),
            now,
            history=30,
        )
        for user, item, time, now in zip(*rows[:3], store.watermark(rows.time - delay), strict=True)
    ]
    assert np.count_nonzero(expected, axis=0).all()
    np.testing.assert_allclose(read(store, rows), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_events_count_alike_however_they_are_dealt_among_segments(seed):
    made = crowded(seed)
    store, rows = random_model(made.log).feature_store, questions(made)
    whole = replace(store, spec=store.spec.changed(pairs=NARROW))
    events = EventColumns(made.log.user, made.log.item, made.log.time)
    dealt = np.random.default_rng(seed).choice(4, len(made.log), p=[0.6, 0.3, 0.1, 0])
    parts = [
        index([Arrivals(events.take(dealt == n), None)], store.entities, whole.spec)
        for n in range(4)
    ]
    split = replace(whole, personal=parts, shared=parts)
    np.testing.assert_allclose(read(split, rows), read(whole, rows), atol=1e-5)


def test_the_server_breaks_ties_among_new_users_as_predict_does(monkeypatch, tmp_path):
    monkeypatch.setattr("deeptimestream.nn.network.PairSpec", lambda: NARROW)
    monkeypatch.setattr("deeptimestream.serving.segments.TINY_ROWS", 16)
    live = worlds.World(impressions=False)
    live.live = [row | {"timestamp": row["timestamp"] // 86_400 * 86_400} for row in live.live]
    live.live = list({(r["user_id"], r["item_id"], r["timestamp"]): r for r in live.live}.values())
    expected, shuffled = live.predicted(live.model, live.live), live.shuffled()
    with dts.LiveScorer(live.model, tmp_path) as scorer:
        for start in range(0, len(shuffled), 90):
            scorer.add(shuffled[start : start + 90])
            scorer.score("nobody", ["never-met"])  # which makes a segment of them
        scorer.settle()
        worlds.assert_same(live.scored(scorer), expected)
    with dts.LiveScorer(live.model, tmp_path) as restarted:
        worlds.assert_same(live.scored(restarted), expected)


def test_a_pair_counts_only_once_its_later_event_is_in_the_past():
    model, time = random_model(crowded(0).log), T0 + 20 * DAY
    before = [event("a", "x", time), event("z", "x", time), event("y", "w", time)]
    rows = [event("a", "w", time + HOUR + lag) for lag in (0, 1)]
    follows, unrelated = (
        logits(model, rows, [*before, event(user, "w", time + HOUR)]) for user in ("z", "y")
    )
    assert follows[0] == unrelated[0]
    assert abs(follows[1] - unrelated[1]) > 1e-3


def test_a_log_with_no_pattern_is_ranked_at_chance():
    """A table of pairs from the whole log would know each click from its neighbours."""
    rng = random.Random(0)
    noise = [row | {"item_id": f"i{rng.randrange(300)}"} for row in chains().events]
    test = dts.train(World(noise).log, base="dnn", epochs=3, progress=False).metrics["test"]
    assert test["recall_at_10"] < 2 * 10 / 300
    assert test["gauc"] == pytest.approx(0.5, abs=0.08)


def test_what_follows_what_is_learned_from_pairs():
    with_pairs, without = (
        dts.train(chains().log, base="dnn", epochs=2, item_pairs=pairs, refit=False, progress=False)
        for pairs in (True, False)
    )
    assert with_pairs.metrics["test"]["mrr"] > 0.8 > without.metrics["test"]["mrr"] + 0.2
