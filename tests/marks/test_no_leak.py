"""A row sees what was known before it, and nothing else."""

import numpy as np
import pytest
from marks.logs import (
    CUT,
    DAY,
    ITEMS,
    KEY,
    QUICK,
    T0,
    assert_same,
    shuffled,
    table,
    visits,
    world_of,
)

import deeptimestream as dts
from deeptimestream.features.entities import Entities, fit_vocabularies
from deeptimestream.log.attributes import BEFORE, ticks
from deeptimestream.units import SECOND

OTHER = {
    "event": "Buy",
    "w": 50,
    "slot": 0,
    "amount": 999.0,
    "watch": 9.0,
    "price": 99.0,
    "category": "c0",
    "tier": "t0",
    "played": True,
    "liked": True,
    "label": 1,
}


def test_nothing_from_a_rows_own_moment_on_reaches_it(world):
    # With one label, a click with an impression's id is dated by that impression.
    new = [row | {"event_id": None} for row in world.new] if "label" in world.new[0] else world.new
    for row in new[40::160]:
        time = row["timestamp"]
        before = [each for each in new if each["timestamp"] < time]
        changed = [each | {n: OTHER[n] for n in OTHER if n in each} for each in new[len(before) :]]
        asked = [world.candidate(row) | {"item_id": f"i{n}"} for n in range(ITEMS + 3)]
        expected = world.predict(table(before), asked)
        assert_same(world.predict(table(new), asked), expected)
        assert_same(world.predict(table(before + changed), asked), expected)
    later = [each | {"timestamp": time + 3600} for each in asked]
    assert (
        abs(world.predict(table(before + changed), later) - world.predict(table(new), later)).max()
        > 1e-4
    )


def test_the_scores_that_were_tested_are_those_of_predict(world):
    """An impression sees the values on its own row, and none of its outcomes."""
    tested = world.trained.test_predictions.to_pylist()
    rows = {(r["user_id"] or "", r["item_id"], r["timestamp"]): r for r in world.old[::-1]}
    asked = [{name: row[name] for name in KEY} for row in tested]
    if world.model.schema.labelled:
        asked = [rows[r["user_id"], r["item_id"], r["timestamp"].timestamp()] for r in tested]
    assert_same(world.trained.predict(table(asked)), [row["score"] for row in tested])


def with_table(model, events, items):
    return model.with_events(model.read(table(events), items=table(items)))


def test_a_newer_table_holds_from_the_end_of_the_log(ads):
    items = [{"item_id": f"i{n}", "title": [1.0, 2, 3, n]} for n in range(ITEMS)]
    newer = with_table(ads.model, ads.new, items)
    assert_same(ads.predict(None, model=newer), ads.expected)
    later = [row | {"timestamp": ads.new[-1]["timestamp"] + 1} for row in ads.candidates[:4]]
    own = [row | items[int(row["item_id"][1:])] for row in later]
    assert_same(ads.predict(None, later, newer), ads.predict(table(ads.new), own))


def test_an_items_first_value_does_not_reach_the_old_log(ads):
    """Two items of the newer events are not in the table."""
    model = ads.model.with_events(table(ads.new))
    described = {"item_id": f"i{ITEMS + 1}", "title": [1.0, 2, 3, 4]}
    asked = [ads.candidate(row) for row in ads.new if row["item_id"] == described["item_id"]]
    newer, expected = with_table(model, ads.new[-1:], [described]), ads.predict(None, asked, model)
    assert_same(ads.predict(None, asked, newer), expected)
    later = [asked[0] | {"timestamp": ads.new[-1]["timestamp"] + 1}]
    assert_same(ads.predict(None, later, newer), ads.predict(None, [later[0] | described], model))


def test_the_newest_of_two_tables_wins_with_no_event_between_them(ads):
    model, asked = ads.model, ads.candidates[0] | {"item_id": "i1", "timestamp": CUT}
    for price in 12.5, 8.5, 9.5:
        rows = [{"item_id": "i1", "price": price}]
        model = model.with_events(model.read(table(ads.old)[:0], items=rows))
        assert_same(ads.predict(None, [asked], model), ads.predict(None, [asked | rows[0]]))


def test_a_dated_table_reaches_no_earlier_row(ads):
    since = CUT + DAY
    items = [
        {"item_id": f"i{n}", "valid_from": since, "title": [9.0, 9, 9, n]} for n in range(ITEMS)
    ]
    moved = abs(ads.predict(None, model=with_table(ads.model, ads.new, items)) - ads.expected)
    is_later = np.array([row["timestamp"] >= since for row in ads.candidates])
    assert moved[~is_later].max() < 1e-6 < np.median(moved[is_later])


@pytest.mark.parametrize("seed", range(3))
def test_values_are_those_last_stated_before_any_time(seed):
    """Of values stated at one moment, the greatest holds."""
    random = np.random.default_rng(seed)

    def stated(size, time):
        columns = random.integers(3, size=size), random.integers(40, size=size)
        prices = random.choice([9.5, 9.5, 9.5, 10.5, 8.5, None], size)
        rows = zip(*columns, prices, strict=True)
        return [{"item_id": f"i{n}", time: T0 + 7 * int(t), "price": p} for n, t, p in rows]

    events = [row | {"user_id": f"u{n}"} for n, row in enumerate(stated(150, "timestamp"))]
    dated = {(row["item_id"], row["valid_from"]): row for row in stated(12, "valid_from")}
    log = dts.read_events(table(events), items=table(list(dated.values())), item_columns=["price"])
    known = [(row["item_id"], row["timestamp"] + 0.5, row["price"]) for row in events]
    known += [(*key, row["price"]) for key, row in dated.items()]

    asked = [(n, T0 + t) for n in range(3) for t in range(-1, 290)]
    expected = [
        max(((t, p) for i, t, p in known if i == f"i{n}" and t <= time and p), default=(0, None))[1]
        for n, time in asked
    ]
    vocabularies = fit_vocabularies(log, np.ones(len(log), dtype=bool))
    item, time = np.array(asked).T
    found = (
        Entities(log, vocabularies).bags["item_attributes"].take(item, ticks(time * SECOND, BEFORE))
    )
    wanted = vocabularies["item_attributes"].encode(table([{"price": p} for p in expected]))
    assert list(map(list, found)) == list(map(list, wanted))


@pytest.mark.parametrize(
    ("kind", "own"),
    [("ads", {"price": 8.5, "category": "c1", "title": [1.0, 2, 3, 4]}), ("feed", {"tier": "t1"})],
)
def test_a_value_on_a_candidate_holds_for_that_row_alone(kind, own):
    world = world_of(kind)
    plain = world.candidates[:4]
    given = [row | own for row in plain]
    order = shuffled(range(8))
    together = world.predict(None, [(plain + given)[n] for n in order])[np.argsort(order)]
    assert_same(together, np.vstack([world.predict(None, plain), world.predict(None, given)]))
    assert abs(together[:4] - together[4:]).max() > 1e-4
    if kind == "ads":
        with dts.LiveScorer(world.model) as scorer:
            assert_same(world.live(scorer, plain + given), together)


@pytest.mark.parametrize("options", [{"outcome": "rating"}, {"click_if": "rating >= 4"}])
def test_a_label_or_outcome_never_passes_for_an_attribute_of_that_name(options):
    random = np.random.default_rng(0)
    rows = [
        row | {"label": int(random.integers(2)), "rating": int(random.integers(1, 6))}
        for row in visits(random, 400)
    ]
    items = [{"item_id": f"i{n}", "rating": 1.5 + n % 4} for n in range(ITEMS)]
    log = dts.read_events(table(rows[:-50]), items=items, **options)
    model = dts.train(log, **QUICK | {"base": "dnn", "epochs": 0})
    asked = table(rows[-50:])
    assert_same(model.predict(asked), model.predict(asked.select(KEY)))
    assert not model.read(asked).changes
