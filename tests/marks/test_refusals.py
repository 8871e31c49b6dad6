"""What cannot be used is refused, in words that name the cause."""

import pyarrow as pa
import pytest
from marks.logs import QUICK, T0, table, world_of

import deeptimestream as dts

ROWS = {
    "user_id": list("abab"),
    "item_id": list("xxyy"),
    "timestamp": [T0 + n for n in range(4)],
    "event": ["shown", "click", "shown", "view"],
    "a": [0, 1, 0, 1],
    "never": [0, 0, 0, 0],
    "w": [1, 2, -1, 1],
    "text": list("pqrs"),
    "empty": [None] * 4,
}
TYPED = {"event_col": "event", "target": "click"}
LABELLED = {"label_col": "a"}
PRICES = {"item_id": ["x", "y"], "price": [1.5, 2.5]}
RAGGED = {"item_id": ["x", "y"], "title": [[0.5, 1.5], [0.5, 1.5, 2.5]]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (TYPED | {"target": "buy"}, "--target buy never occurs.*'click'"),
        (TYPED | {"impression": "imp"}, "--impression imp never occurs"),
        (TYPED | {"impression": "Click"}, "a name of its own"),
        (TYPED | {"keep_if": "event != click"}, "never occurs"),
        (TYPED | {"attribution_window": "1h"}, "Add --impression"),
        (TYPED | {"impression": "shown", "attribution_window": "soon"}, "Give seconds"),
        (TYPED | {"impression": "shown", "attribution_window": -1}, "Give seconds"),
        (TYPED | {"position_col": "a"}, "needs a log of impressions"),
        (TYPED | {"context": ["event"]}, "give the label away"),
        (TYPED | {"outcome": "event"}, "another role"),
        (TYPED | LABELLED, "only one of"),
        (TYPED | {"no_label": True}, "only one of"),
        ({"event_col": "event"}, "needs the type to predict"),
        ({"target": "click"}, "Add --event-col"),
        ({"impression": "shown"}, "Add --event-col"),
        ({"label_col": ["a", "never"]}, "never is 0 in every row"),
        ({"label_col": ["a", "a"]}, "a name of its own"),
        (LABELLED | {"weight_col": "w"}, "'-1' is not a weight"),
        (LABELLED | {"weight_col": "text"}, "'p' is not a weight"),
        (LABELLED | {"weight_col": "never"}, "0 in every row"),
        (LABELLED | {"weight_col": "a"}, "two roles"),
        (LABELLED | {"position_col": "empty"}, "empty in every row"),
        (LABELLED | {"outcome": "empty"}, "empty in every row"),
        (LABELLED | {"outcome": "text"}, "'p' is not a number"),
        (LABELLED | {"outcome": "w", "context": ["w"]}, "give the label away"),
        (LABELLED | {"outcome": "w", "item_columns": ["w"]}, "no unused column"),
        (LABELLED | {"no_user": True, "user_col": "user_id"}, "--no-user"),
        (LABELLED | {"no_user": True, "user_columns": ["text"]}, "--no-user"),
        (LABELLED | {"items": PRICES | {"valid_from": ["1/9/2026", "2/9/2026"]}}, "--date-order"),
        (LABELLED | {"items": PRICES | {"valid_from": [46266, 46287]}}, "day numbers or seconds"),
        (LABELLED | {"items": RAGGED}, "unequal length, such as 2 and 3"),
        (LABELLED | {"items": RAGGED | {"valid_from": [T0, T0]}}, "unequal length"),
        (LABELLED | {"items": RAGGED | {"title": ["[0.5, 1.5]", "[0.5]"]}}, "unequal length"),
        (LABELLED | {"items": RAGGED | {"title": ["[0.5 ... 1.5]", "[1.5 ... 0.5]"]}}, "in full"),
        (LABELLED | {"items": RAGGED | {"title": [[0.5, 1], [float("nan"), 1]]}}, "finite"),
        (LABELLED | {"items": RAGGED | {"item_id": ["x", "x"]}}, "valid_from"),
        (
            LABELLED | {"items": RAGGED | {"valid_from": [T0, T0]}, "item_columns": ["valid_from"]},
            "dates the rows",
        ),
    ],
)
def test_options_that_cannot_hold(options, cause):
    with pytest.raises(dts.InputError, match=cause):
        dts.read_events(pa.table(ROWS), **options)


@pytest.mark.parametrize(
    ("kind", "options", "settings", "cause"),
    [
        ("shop", {}, {"history": "shown"}, "needs a log of impressions"),
        ("shop", {}, {"protocol": "paper"}, "one type of event"),
        ("ads", {}, {"history": "shown"}, "down-sampled"),
        ("ads", {"weight_col": None, "no_user": True}, {"history": "shown"}, "no histories"),
        ("ads", {"attribution_window": "30d"}, {}, "--attribution-window"),
    ],
)
def test_settings_that_a_log_cannot_serve(kind, options, settings, cause):
    world = world_of(kind)
    log = dts.read_events(table(world.old), **world.options | options)
    with pytest.raises(dts.InputError, match=cause):
        dts.train(log, **QUICK | settings)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"event": "share"}, "'share' is not one of the model's event types: click, buy, shown"),
        ({"event": None}, "missing|empty"),
        ({"w": -2}, "is not a weight"),
        ({"amount": "lots"}, "is not a number"),
        ({"title": [0.5, 1.5]}, "2 and 4|has 2 entries"),
    ],
)
def test_later_events_are_refused_alike_in_a_file_and_live(ads, fault, cause):
    rows = [ads.new[0] | fault]
    with pytest.raises(dts.InputError, match=cause):
        ads.model.with_events(table(rows))
    with dts.LiveScorer(ads.model) as scorer:
        with pytest.raises(dts.InputError, match=cause):
            scorer.add([ads.new[1], *rows])
        assert scorer.stored == 0


def test_a_newer_table_of_no_use_is_refused(ads):
    with pytest.raises(dts.InputError, match="none of the model's item attributes"):
        ads.model.read(table(ads.new), items=[{"item_id": "i1", "cost": 2}])
    with pytest.raises(dts.InputError, match="none of the model's user attributes"):
        ads.model.read(table(ads.new), users=[{"user_id": "u1", "age": 20}])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": ["buy"]}, "targets"),
        ({"weight_col": "price", "item_columns": None}, "marks"),
    ],
)
def test_a_log_that_was_read_otherwise_is_refused(options, cause):
    shop = world_of("shop")
    log = dts.read_events(table(shop.new), **shop.options | options)
    with pytest.raises(dts.InputError, match=cause):
        shop.model.with_events(log)
