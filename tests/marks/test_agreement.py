"""However events arrive, `predict`, the live scorer, HTTP, the export and `update` agree."""

import asyncio
import shutil

import httpx
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from marks.logs import CUT, DAY, QUICK, assert_same, item_values, shuffled, table, world_of
from training.processes import run

import deeptimestream as dts
from deeptimestream.serving import segments
from deeptimestream.serving.app import create_app


def resent(world):
    """The newer events and some of the old, many of them twice, in no order.

    A live scorer cannot tell an anonymous row with no id from another visitor's.
    """
    rows = world.old[-60:] + world.new
    return shuffled(rows + [row for row in rows[::2] if row["user_id"] or row.get("event_id")])


def send(scorer, rows, size=50):
    receipts = [scorer.add(rows[low : low + size]) for low in range(0, len(rows), size)]
    scorer.settle()
    return receipts


def test_files_may_overlap_and_come_in_any_order(world, tmp_path):
    rows, files = world.old[-60:] + world.new, [tmp_path / "a.parquet", tmp_path / "b.csv"]
    pq.write_table(table(shuffled(rows[150:])), files[0])
    pyarrow.csv.write_csv(table(shuffled(rows[:250])), files[1])
    assert_same(world.predict(files), world.expected)
    in_turn = world.model.with_events(files[1]).with_events(files[0])
    assert_same(world.predict(None, model=in_turn), world.expected)
    assert abs(world.predict(None) - world.expected).max() > 1e-3


def test_a_live_scorer_agrees_over_restarts_and_so_does_its_export(world, tmp_path):
    rows, state = resent(world), tmp_path / "state"
    for part in rows[:200], rows[200:]:
        with dts.LiveScorer(world.model, state) as scorer:
            send(scorer, part)
            scores = world.live(scorer)
    assert_same(scores, world.expected)
    for _ in "from the snapshot", "from the journal":
        with dts.LiveScorer(world.model, state) as scorer:
            assert_same(world.live(scorer), world.expected)
            stored = scorer.stored
            send(scorer, [row for row in rows if row["user_id"]], size=1000)
            assert scorer.stored == stored
        shutil.rmtree(state / "snapshot")
    for file in tmp_path / "events.csv", tmp_path / "events.parquet":
        run("events", state, "--out", file)
        assert_same(world.predict(file), world.expected)


def test_late_clicks_agree_when_indexed_in_the_background(monkeypatch):
    world = world_of("late_clicks")
    monkeypatch.setattr(segments, "INLINE_MERGE_ROWS", 16)
    monkeypatch.setattr(segments, "TINY_ROWS", 4)
    with dts.LiveScorer(world.model) as scorer:
        send(scorer, resent(world), size=20)
        assert_same(world.live(scorer), world.expected)


@pytest.mark.parametrize("event_id", [None, "last"])
def test_a_late_click_brings_its_weight_and_outcome_to_a_logged_impression(event_id, tmp_path):
    world = world_of("late_clicks")
    shown = {"user_id": "u1", "item_id": "i1", "timestamp": CUT, "event_id": event_id}
    click = shown | {"label": 1, "w": 1, "watch": 0.9}
    model = world.model.with_events([shown | {"label": 0, "w": 40, "watch": 0, "slot": 2}])
    asked = [world.candidate(shown | {"timestamp": CUT + 60})]
    joined = click | ({"slot": 2} if event_id else {})
    expected = world.predict([joined], asked)
    assert_same(world.predict([click], asked, model), expected)
    for sent in [click], []:  # and then after a restart
        with dts.LiveScorer(model, tmp_path) as scorer:
            send(scorer, sent)
            assert_same(world.live(scorer, asked), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_the_price_on_a_late_click_holds_from_the_click(order):
    world = world_of("late_clicks")
    shown = {"user_id": "u1", "item_id": "i1", "timestamp": CUT, "event_id": "last", "label": 0}
    rows = [shown | {"price": 7.5}, shown | {"timestamp": CUT + 60, "label": 1, "price": 11.5}]
    asked = [world.candidate(shown | {"timestamp": CUT + time}) for time in (30, 90)]
    own = [each | {"price": row["price"]} for each, row in zip(asked, rows, strict=True)]
    expected = world.predict(rows, own)
    with dts.LiveScorer(world.model) as scorer:
        send(scorer, rows[::order], size=1)
        assert_same(world.live(scorer, asked), expected)
        assert_same(world.predict(scorer.events(), asked), expected)


def test_an_impression_keeps_its_position_when_its_click_has_none():
    world = world_of("late_clicks")
    log = world.read([row for row in world.old if row["event_id"]][:-20])
    assert not np.isnan(log.mark("position")).any()
    assert np.array_equal(log.mark("weight"), np.where(log.label, 1, 5))


def test_a_state_counts_nothing_twice_under_an_updated_model(world, tmp_path):
    half = len(world.new) // 2
    with dts.LiveScorer(world.model, tmp_path) as scorer:
        send(scorer, world.new[:half])
        updated = dts.update(world.model, scorer.events(), progress=False)
        send(scorer, shuffled(world.new[half:]))
    direct = dts.update(world.model, table(world.new[:half]), progress=False)
    assert updated.metrics["update"]["new_events"] == direct.metrics["update"]["new_events"]
    assert updated.metrics["update"]["before"] == pytest.approx(direct.metrics["update"]["before"])
    expected = world.predict(table(world.new[half:]), model=updated)
    with dts.LiveScorer(updated, tmp_path) as scorer:
        assert_same(world.live(scorer), expected)


def test_a_history_in_the_request_stands_for_the_users_events(world):
    def history(user):
        return shuffled([row for row in world.rows if row["user_id"] == user]) if user else []

    with dts.LiveScorer(world.model) as scorer:
        send(scorer, world.new)
        assert_same(world.live(scorer, history=history), world.expected)


def test_values_that_tie_agree_in_any_order():
    world = world_of("shop")
    stated = [(0, 10.5), (0, 9.5), (10, 9.5), (20, 9.5), (30, 10.5), (40, 9.5), (40, 10.5)]
    rows = [
        {"user_id": f"u{n}", "item_id": "i1", "timestamp": CUT + t, "event": "view", "price": price}
        for n, (t, price) in enumerate(stated)
    ]
    asked = [world.candidate(rows[0]) | {"timestamp": CUT + t} for t in range(5, 50, 10)]
    prices = [10.5, 9.5, 9.5, 10.5, 10.5]
    expected = world.predict(rows, [a | {"price": p} for a, p in zip(asked, prices, strict=True)])
    assert_same(world.predict(rows, asked), expected)
    for order in rows, rows[::-1], shuffled(rows):
        with dts.LiveScorer(world.model) as scorer:
            send(scorer, order, size=1)
            assert_same(world.live(scorer, asked), expected)


def test_http_scores_each_objective_with_context_for_each_candidate(ads):
    async def talk(app):
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:
            return [await client.post(f"/v1/{path}", json=body) for path, body in requests]

    time = ads.new[-1]["timestamp"]
    items = [{"item_id": "i1", "bid": 0.1}, {"item_id": "i1", "bid": 0.9, "price": 9.5}, "i2", "x"]
    ask = {"timestamp": time, "context": {"bid": 0.5}}
    requests = [
        ("events", {"events": resent(ads)}),
        ("score", ask | {"user_id": "u1", "items": items}),
        ("score", ask | {"user_id": None, "items": items, "target": "buy"}),
        ("rank", ask | {"user_id": "u1", "target": "buy", "top": 3}),
        ("score", ask | {"user_id": "u1", "items": items, "target": "cart"}),
    ]
    with dts.LiveScorer(ads.model) as scorer:
        _, *scored, ranked, refused = asyncio.run(talk(create_app(scorer)))
    for user, target, response in zip(["u1", None], ["click", "buy"], scored, strict=True):
        rows = [{"item_id": item} if isinstance(item, str) else item for item in items]
        rows = [{"user_id": user, "timestamp": time, "bid": 0.5} | row for row in rows]
        found = response.json()
        assert list(found) == ["scores", "score_click", "score_buy"]
        assert found["scores"] == found[f"score_{target}"]
        assert_same(
            np.transpose([found["score_click"], found["score_buy"]]),
            ads.predict(table(ads.new), rows),
        )
    best = ads.model.with_events(table(ads.new)).rank("u1", time, 3, {"bid": 0.5}, "buy")
    assert ranked.json()["items"] == [item for item, _ in best]
    assert refused.status_code == 422
    assert "no target 'cart'" in refused.text


def test_an_export_is_read_back_when_a_label_is_an_outcome_too():
    world = world_of("feed")
    log = dts.read_events(table(world.old), label_col=["played", "liked"], outcome="liked")
    model = dts.train(log, base="dnn", epochs=0, progress=False)
    with dts.LiveScorer(model) as scorer:
        scorer.add(world.new)
        exported = scorer.events()
    assert_same(world.predict(exported, model=model), world.predict(table(world.new), model=model))


@pytest.mark.parametrize("form", ["ids", "daily clock"])
@pytest.mark.parametrize("kind", ["ads", "shop"])
def test_typed_events_with_ids_or_copies_agree(kind, form):
    """An impression shares its id with its click. Under a daily clock, copies all count."""
    world = world_of(kind)
    if form == "ids":
        rows = [
            row | {"event_id": f"{row['user_id']} {row['item_id']} {row.get('bid', n)}"}
            for n, row in enumerate(world.rows)
        ]
    else:
        rows = [row | {"timestamp": row["timestamp"] // DAY * DAY} for row in world.rows]
        rows = [row | item_values(row) for row in rows]
    old = [row for row in rows if row["timestamp"] < CUT]
    model = dts.train(world.read(old), base="dnn", leak_check=False, **QUICK)
    assert model.schema.count_copies == (form == "daily clock")
    overlapping = shuffled([row for row in rows if row["timestamp"] > CUT - 2 * DAY])
    expected = world.predict(table(rows[len(old) :]), model=model)
    assert_same(world.predict(table(overlapping), model=model), expected)
    with dts.LiveScorer(model) as scorer:
        send(scorer, overlapping)
        assert_same(world.live(scorer), expected)
        assert_same(world.predict(scorer.events(), model=model), expected)
