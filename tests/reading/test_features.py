import random

import numpy as np
import pytest
from reading.helpers import T0, changes_of, events, items_of, users_of

from deeptimestream.errors import InputError
from deeptimestream.reading import feature_table, read_events


def test_kinds_come_from_names_and_values():
    n = range(100)
    items = {
        "Item ID": [f"i{i}" for i in n],
        "Title": [f"Film {i}" for i in n],
        "authorId": [i // 2 for i in n],
        "size": [i % 3 for i in n],
        "age": [i % 3 for i in n],
        "weight": list(n),
        "rating": [i % 3 / 2 for i in n],
        "band": ["(0,10]", "[100,1k)"] * 50,
        "tag": ["39", "39,68"] * 50,
        "cast": [["a", "b"], []] * 50,
        "blank": [None] * 100,
    }
    schema = read_events(events(), items=items).schema
    assert schema.item_attributes == {
        **dict.fromkeys(["author_id", "size", "band"], "categorical"),
        **dict.fromkeys(["age", "weight", "rating"], "numeric"),
        **dict.fromkeys(["tag", "cast"], "multi"),
    }
    assert schema.ignored["items"] == ["title", "blank"]

    chosen = read_events(events(), items=items, item_columns=["title", "Size"], numeric=["size"])
    assert chosen.schema.item_attributes == {"size": "numeric", "title": "categorical"}


def test_ids_come_from_both_tables_and_gaps_are_null():
    log = read_events(events(), users={"uid": ["u1", "new"], "age": ["n/a", "30"]})
    assert users_of(log) == {"new": {"age": 30}, "u0": {"age": None}, "u1": {"age": None}}
    assert (log.context.num_rows, log.item_attributes.num_rows) == (4, 4)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["1.234", "2,5"], {}),
        (["1,234", "2.5"], {}),
        (["$1,234.00", "$2.50"], {}),
        (["1 234", "2,50 €"], {}),
        (["1234", "2,500"], {"decimal": "comma"}),
    ],
)
def test_a_column_has_one_decimal_mark(cells, options):
    log = read_events(events(price=cells), context=["price"], **options)
    assert log.context["price"].to_pylist() == [1234, 2.5]


@pytest.mark.parametrize("seed", range(3))
def test_the_category_is_the_tables_or_else_that_of_the_events(seed):
    rows = [
        ("a", 0, None),
        ("a", 1, "x"),
        ("a", 2, " x"),
        ("b", 0, None),
        ("c", 0, 1),
        ("c", 1, 2),
    ]
    random.Random(seed).shuffle(rows)
    table = [{"user": "u", "item": i, "ts": T0 + t, "cate_id": c} for i, t, c in rows]
    log = read_events(table, items={"id": ["c"], "Category": ["listed"]})
    assert [row["category"] for row in items_of(log).values()] == [None, None, "listed"]
    assert changes_of(log, "item:category") == [("a", 1, "x"), ("a", 2, "x")]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("stars >= 4.5", [0, 1, 0, 0]),
        ("stars=4", [1, 0, 0, 0]),
        ("Event Type == Click", [0, 1, 0, 0]),
        ("event_type != view", [0, 1, 1, 1]),
        ("event_type in (click, 'add to cart')", [0, 1, 1, 0]),
        ("event_type NOT IN click,view", [0, 0, 1, 1]),
        ("stars < 2 or stars > 3 and event_type = view", [1, 0, 0, 1]),
        ("timestamp < '2027-01-01 00:00:02'", [1, 1, 0, 0]),
    ],
)
def test_conditions_label_and_filter(condition, expected):
    table = events(stars=[4, "4,5", None, 1], event_type=["view", "click", "add to cart", None])
    assert read_events(table, click_if=condition).label.tolist() == expected
    kept = read_events(table, keep_if=condition)
    assert (kept.time // 10**6 - T0).tolist() == np.flatnonzero(expected).tolist()
    assert kept.schema.filtered_rows == expected.count(0)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("categorical", [1, 1.0, "1", " 1.0", np.int8(1)], "1"),
        ("categorical", [True, "TRUE"], "true"),
        ("categorical", ["Caf\u00e9", "Cafe\u0301"], "Café"),
        ("categorical", [None, "", float("nan")], None),
        ("numeric", [2.5, "2.5", "2,5"], 2.5),
        ("multi", [["a", 1.0], "a|1", "a, 1", "['a' '1']", '["a", 1]'], ["a", "1"]),
        ("multi", [[], ""], None),
    ],
)
def test_live_values_are_typed_as_files_are(kind, values, expected):
    live = feature_table([{"X": value} for value in values], {"x": kind})
    assert live["x"].to_pylist() == [expected] * len(values)
    assert live.equals(read_events(events(x=values), context=["x"], **{kind: ["x"]}).context)


def test_live_values_may_be_absent_but_not_wrong():
    assert feature_table([{}], {"price": "numeric"}).to_pylist() == [{"price": None}]
    assert feature_table([{}, {}], {}).num_rows == 2
    with pytest.raises(InputError, match="price: 'inf' is not a finite number"):
        feature_table([{"price": float("inf")}], {"price": "numeric"})


def kind_of(name, values, **options):
    log = read_events(events(**{name: values}), context=[name], **options)
    return log.schema.context[name]


def test_many_whole_numbers_are_codes_or_amounts_by_name_or_spread():
    rng = np.random.default_rng(0)
    even = rng.integers(100, size=3_000)
    jagged = rng.choice(100, 3_000, p=rng.dirichlet(np.ones(100)))
    for name in "device", "os", "channel", "app", "City":
        assert kind_of(name.lower(), even) == "categorical"
    for name in "device_width", "app_count", "weight":
        assert kind_of(name, even) == "numeric"
    for amounts in rng.normal(100, 20, 3_000), rng.lognormal(3, 1, 3_000), rng.random(99) * 1e6:
        assert kind_of("c14", amounts.astype(int)) == "numeric"
    for codes in even, jagged, np.arange(3_000) % 50:
        with pytest.raises(InputError, match="--numeric c14 or --categorical c14"):
            kind_of("c14", codes)
    assert kind_of("c14", even, numeric=["c14"]) == "numeric"


@pytest.mark.parametrize(
    ("odd", "expected"), [("\uff11\uff12\uff0e\uff15", 12.5), ("#DIV/0!", None)]
)
def test_an_odd_number_leaves_a_short_column_numeric(odd, expected):
    log = read_events(events(price=["1.5", "2", "3.25", odd]), context=["price"])
    assert log.context["price"].to_pylist() == [1.5, 2, 3.25, expected]


@pytest.mark.parametrize("name", ["price", "x"])
def test_a_word_among_a_few_amounts_stops_the_command(name):
    with pytest.raises(InputError, match=r"'call us' is not a .*--categorical"):
        kind_of(name, ["1.5", "2", "3.25", "call us"])
    assert kind_of("size", ["38", "40", "XL"]) == "categorical"


@pytest.mark.parametrize(
    ("vector", "expected"),
    [
        ([0.25, -1.5], [0.25, -1.5]),
        (np.array([1, 0], np.float32), [1, 0]),
        ("[0.25, 1e-3]", [0.25, 0.001]),
        ("[ 0.25 -1.  ]", [0.25, -1]),
        ("{0.25,1}", [0.25, 1]),
        ("0.25|1.5", [0.25, 1.5]),
        ("0.25,1.5,2", [0.25, 1.5, 2]),
        ("0.25 1.5 2", [0.25, 1.5, 2]),
    ],
)
def test_a_vector_is_not_taken_for_tags(vector, expected):
    items = {"id": ["i0", "i1"], "look": [vector] * 2, "size": [1, 2]}
    log = read_events(events(), items=items)
    assert log.schema.item_attributes["look"] == "vector"
    assert items_of(log)["i0"]["look"] == pytest.approx(expected)
    assert items_of(read_events(events(), items=items, item_columns=["size"]))["i0"] == {
        "size": "1"
    }


@pytest.mark.parametrize("codes", [[[3, 7], [1, 2]], [[3.0, 7.0], [1.0]], ["3|7", "1|2"]])
def test_lists_of_whole_numbers_are_tags(codes):
    log = read_events(events(), items={"id": ["i0", "i1"], "x": codes})
    assert items_of(log)["i0"] == {"x": ["3", "7"]}
