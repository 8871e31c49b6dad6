import re
import threading
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from serving.worlds import assert_same, table

import deeptimestream as dts
from deeptimestream.nn.bases import BASES
from deeptimestream.serving import segments
from deeptimestream.settings import Dynamics


def feed(scorer, events, size=37):
    """Add events in batches, with a request after each, which makes a segment of it."""
    for low in range(0, len(events), size):
        scorer.add(events[low : low + size])
        scorer.score("nobody", ["never-met"])


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


@pytest.mark.parametrize("dynamics", get_args(Dynamics))
@pytest.mark.parametrize("base", BASES)
def test_scores_equal_predict(impressions, base, dynamics):
    model = impressions.model_with(base=base, dynamics=dynamics)
    with dts.LiveScorer(model) as scorer:
        before = impressions.scored(scorer)
        feed(scorer, impressions.shuffled(), 300)
        after = impressions.scored(scorer)
    assert_same(after, impressions.predicted(model, impressions.live))
    assert np.abs(after - before).max() > 1e-3


@pytest.mark.parametrize("changes", [{}, {"feedback_delay": 7200.0}, {"item_stream": False}])
def test_order_and_repeats_make_no_difference(world, changes):
    model = world.model_with(**changes)
    with dts.LiveScorer(model) as scorer:
        feed(scorer, world.shuffled()[:500] + world.shuffled(1))
        assert scorer.stored == len(world.live)
        assert_same(world.scored(scorer), world.predicted(model, world.live))


def test_merges_on_other_threads_lose_nothing(world, monkeypatch):
    monkeypatch.setattr(segments, "TINY_ROWS", 4)
    monkeypatch.setattr(segments, "INLINE_MERGE_ROWS", 32)
    with dts.LiveScorer(world.model) as scorer:
        events = world.shuffled()
        senders = [threading.Thread(target=feed, args=(scorer, events[n::3], 9)) for n in range(3)]
        for sender in senders:
            sender.start()
        for sender in senders:
            sender.join()
        assert_same(world.scored(scorer), world.predicted(world.model, world.live))
        scorer.settle()
        assert len(scorer._segments.live()) <= 5


def test_a_click_upgrades_its_impression_at_the_impressions_time(impressions):
    clicked = [row | {"timestamp": row["timestamp"] + 30} for row in impressions.live]
    clicked = [row for row in clicked if row["label"]]
    with dts.LiveScorer(impressions.model) as scorer:
        feed(scorer, [row | {"label": 0} for row in impressions.live], 300)
        assert scorer.add(clicked + clicked) == (0, len(clicked), len(clicked), [], 0)
        assert scorer.add(impressions.live).repeated == len(impressions.live)
        expected = impressions.predicted(impressions.model, impressions.live)
        assert_same(impressions.scored(scorer), expected)
        assert_same(impressions.predicted(impressions.model, scorer.events()), expected)


def test_events_that_the_log_holds_count_once(world):
    with dts.LiveScorer(world.model) as scorer:
        scorer.add(world.logged[-300:])
        assert_same(world.scored(scorer), world.predicted(world.model))


@pytest.mark.parametrize("quick", [8_192, 32])
def test_attributes_that_come_late_apply_to_earlier_events(world, quick, monkeypatch):
    monkeypatch.setattr(segments, "INLINE_MERGE_ROWS", quick)
    bare = [without(row, "category", "age", "tags") for row in world.live[:500]]
    with dts.LiveScorer(world.model) as scorer:
        feed(scorer, bare + world.live[:499:-1])
        scorer.settle()
        assert_same(world.scored(scorer), world.predicted(world.model, bare + world.live[500:]))


def test_a_logged_item_can_get_its_category_later(clicks, tmp_path):
    item, trained = clicks.logged[-1]["item_id"], clicks.model
    rows = [without(row, "category") if row["item_id"] == item else row for row in clicks.logged]
    log = dts.read_events(table(rows))
    model = dts.Model(trained.network, trained.vocabularies, log, trained.record)
    events = [clicks.logged[-1] | {"timestamp": clicks.end}]
    untouched = clicks.predicted(model)
    for sent in events, []:  # live, then from the snapshot
        with dts.LiveScorer(model, tmp_path) as scorer:
            scorer.add(sent)
            assert_same(clicks.scored(scorer), clicks.predicted(model, events))
    assert_same(clicks.predicted(model), untouched)


def test_a_callers_history_stands_in_for_stored_events(world):
    model = world.model_with(item_stream=False, item_pairs=False)  # they lack the caller's events
    others = [row for row in world.live if row["user_id"] not in world.users]
    others = [row for row in others if not row["item_id"].startswith("new-")]
    others += [others[0] | {"timestamp": world.end + 59, "event_id": n} for n in range(64)]
    names = "category", "tags"
    attributes = {row["item_id"]: {n: row[n] for n in names if n in row} for row in world.live}
    items = [{"item_id": item} | attributes.get(item, {}) for item in world.items]
    with dts.LiveScorer(model) as scorer, dts.LiveScorer(model) as informed:
        scorer.add(others)
        informed.add(others + world.shuffled())
        for user in world.users:
            history = [row for row in world.logged + world.live if row["user_id"] == user][::-1]
            profile = {"age": history[0]["age"]} if history and world.context else None
            question = world.end + 60, world.context
            assert_same(
                scorer.score(user, items, *question, history, profile),
                informed.score(user, world.items, *question),
            )


def test_an_empty_history_makes_a_newcomer_of_anyone(clicks):
    with dts.LiveScorer(clicks.model) as scorer:
        forgotten = scorer.score(clicks.logged[0]["user_id"], clicks.items, history=[])
        assert_same(forgotten, scorer.score("nobody", clicks.items))


def test_candidates_attributes_count_for_one_request_only(clicks):
    user, items = clicks.logged[0]["user_id"], [{"item_id": "x", "category": "news"}, "y"]
    rows = [{"user_id": user, "timestamp": clicks.end, "item_id": item} for item in "xy"]
    with dts.LiveScorer(clicks.model) as scorer:
        known = scorer.known_items
        scores = scorer.score(user, items, clicks.end)
        assert_same(scores, clicks.model.predict(table([rows[0] | items[0], rows[1]])))
        assert_same(scorer.score(user, ["x"], clicks.end), scores[1])
        assert scorer.known_items == known
        assert abs(scores[0] - scores[1]) > 1e-3


def test_rank_equals_the_models(world):
    user, time = world.questions[0]
    expected = world.model.with_events(table(world.live)).rank(user, time, 1000, world.context)
    with dts.LiveScorer(world.model) as scorer:
        scorer.add(world.shuffled())
        ranked = dict(scorer.rank(user, time, 1000, world.context))
        assert scorer.rank(user, "2001-01-01") == []
    assert ranked.keys() == dict(expected).keys()
    assert_same([ranked[item] for item, _ in expected], [score for _, score in expected])


def test_events_from_the_future_spoil_nothing(world, monkeypatch):
    monkeypatch.setattr("deeptimestream.reading.live.clock", lambda: world.end * 10**6)
    user, event = world.live[0]["user_id"], world.live[0] | {"item_id": "tomorrows"}
    with dts.LiveScorer(world.model) as scorer:
        before = dict(scorer.rank(user, top=1000))
        for distant in "3000-01-01", "2100-01-01":
            with pytest.raises(dts.InputError, match=r"events\[1\]"):
                scorer.add([world.live[1], event | {"timestamp": distant}])
        assert scorer.stored == 0
        scorer.add([event | {"timestamp": world.end + 200 * 86400}])
        assert dict(scorer.rank(user, top=1000)) == pytest.approx(before, abs=1e-6)


def test_labels_must_suit_the_model(clicks, impressions):
    with dts.LiveScorer(impressions.model) as scorer:
        with pytest.raises(dts.InputError, match="has no label"):
            scorer.add([without(impressions.live[0], "label")])
        assert scorer.add([impressions.live[0] | {"colour": 1}]).ignored == ["colour"]
    with dts.LiveScorer(clicks.model) as scorer, pytest.raises(dts.InputError, match="label is 0"):
        scorer.add([clicks.live[0] | {"label": 0}])


def test_the_manuals_example_runs(clicks, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    clicks.model.save(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, {})
    assert "accepted=1" in capsys.readouterr().out
