"""An event means the same by every way in: training, `--events`, `update` and the server."""

import csv
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from reading.helpers import T0 as READ_T0
from reading.helpers import changes_of, items_of
from tiny import random_model

import deeptimestream as dts
from deeptimestream.log.event_keys import event_keys
from deeptimestream.reading import write_table
from deeptimestream.serving.journal import stored_events
from deeptimestream.units import SECOND

T0, CUT, END = 1_790_000_000, 1_790_500_000, 1_791_000_000
QUICK = {"base": "dnn", "epochs": 1, "refit": False, "progress": False}


@dataclass
class Dialect:
    """One way to write events down, and the options that read it."""

    options: dict = field(default_factory=dict)
    labelled: bool = True
    names: tuple = ("user_id", "item_id", "timestamp")
    has_ids: bool = False

    def row(self, user, item, time, label, number, rng):
        if zone := self.options.get("timezone"):
            time = f"{datetime.fromtimestamp(time, ZoneInfo(zone)):%d/%m/%Y %H:%M:%S}"
        user = rng.choice([str(user), f"{user}.0", f" {user}"])
        row = dict(zip(self.names, (user, f"i{item}", time), strict=True))
        row |= {"category": f"c{item % 3}"} | ({"event_id": f"e{number}"} if self.has_ids else {})
        if "context" in self.options:
            row["bid"] = ["1.234", "0,5", "2.000,25"][item % 3]
        if "keep_if" in self.options:
            row["event"] = "buy"
        if "rating" in self.options.get("click_if", ""):
            return row | {"rating": rng.choice([4, 5] if label else [1, 3])}
        if "click_if" in self.options:
            return row | {"label": 2 if label else rng.choice([0, 1])}
        return row | ({self.options.get("label_col", "label"): label} if self.labelled else {})


DIALECTS = {
    "impressions": Dialect(),
    "clicks": Dialect(labelled=False),
    "late clicks by id": Dialect(has_ids=True),
    "keep-if": Dialect({"keep_if": f"event = buy and timestamp > {T0}"}, labelled=False),
    "click-if": Dialect({"click_if": "rating >= 4"}),
    "click-if on the label": Dialect({"click_if": "label = 2"}),
    "decimal commas": Dialect({"context": ["bid"], "numeric": ["bid"]}),
    "own names, local times": Dialect(
        {"user_col": "who", "item_col": "what", "time_col": "when", "label_col": "won"}
        | {"timezone": "Asia/Tokyo", "date_order": "day-first"},
        names=("who", "what", "when"),
    ),
}


def truth(dialect, rng):
    """The label of each user, item and time."""
    times = rng.sample(range(T0 + 1, END), 200)
    keys = sorted({(rng.randrange(8), rng.randrange(12), rng.choice(times)) for _ in range(500)})
    return {key: int(not dialect.labelled or rng.random() < 0.4) for key in keys}


def messy(events, dialect, rng):
    """Rows in no order, with resends, clicks apart from their impressions, and rows to filter."""
    rows = []
    for (user, item, time), label in events.items():
        number, copies = f"{user}-{item}-{time}", [(time, label)] * rng.choice([1, 1, 2])
        if label and dialect.labelled and rng.random() < 0.5:
            copies = [(time, 0), *[(time + dialect.has_ids * rng.randrange(60), 1)] * 2]
        rows += [dialect.row(user, item, *copy, number, rng) for copy in copies]
        if "keep_if" in dialect.options:
            rows.append(dialect.row(user, item, time + 1, 1, "", rng) | {"event": "view"})
    return rng.sample(rows, len(rows))


def split(rows, parts, rng):
    cuts = [0, *sorted(rng.sample(range(1, len(rows)), parts - 1)), len(rows)]
    return [rows[cuts[n] : cuts[n + 1]] for n in range(parts)]


def files(rows, folder, rng):
    folder.mkdir()
    for number, part in enumerate(split(rows, 3, rng)):
        with (folder / f"{number}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(part[0]))
            writer.writeheader()
            writer.writerows(part)
    return folder


def events_of(log):
    label = [1] * len(log) if log.label is None else log.label.tolist()
    users, items = log.user_ids.take(log.user).to_pylist(), log.item_ids.take(log.item).to_pylist()
    keys = zip(map(int, users), (int(i[1:]) for i in items), log.time // SECOND, strict=True)
    return Counter(zip(keys, label, strict=True))


def questions(dialect):
    context = {"bid": "1.234"} if "context" in dialect.options else {}
    return [(user, time, context) for user in range(8) for time in (CUT + 200_000, END)]


def predicted(model, dialect, events=None):
    rows = [
        {"user_id": user, "item_id": f"i{item}", "timestamp": time, **context}
        for user, time, context in questions(dialect)
        for item in range(12)
    ]
    return model.predict(rows, events)


def served(scorer, dialect):
    items = [f"i{item}" for item in range(12)]
    return np.concatenate(
        [scorer.score(u, items, t, context) for u, t, context in questions(dialect)]
    )


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_every_way_in_agrees_whatever_the_order_resending_and_splitting(dialect, seed, tmp_path):
    rng = random.Random(seed)
    events = truth(dialect, rng)
    old = {key: label for key, label in events.items() if key[2] < CUT}
    # The newer rows overlap the old, and resend some logged clicks as non-clicks.
    new = {key: label for key, label in events.items() if key[2] >= CUT - 100_000}
    new |= {k: 0 for k in rng.sample([k for k in new if k in old], 20) if dialect.labelled}
    rows = messy(new, dialect, rng)
    newer, expected = files(rows, tmp_path / "new", rng), Counter(events.items())
    older = files(messy(old, dialect, rng), tmp_path / "old", rng)

    everything = dts.read_events([older, newer], **dialect.options)
    assert events_of(everything) == expected
    model = random_model(dts.read_events(older, **dialect.options))
    model.record.metrics["train"] = {"batch_size": 128}
    assert events_of(model.with_events(newer).log) == expected
    assert events_of(dts.update(model, newer, progress=False).log) == expected

    scores = predicted(
        dts.Model(model.network, model.vocabularies, everything, model.record), dialect
    )
    np.testing.assert_allclose(predicted(model, dialect, newer), scores, atol=1e-5)
    for part in split(rows, 2, rng):  # with a restart in between
        with dts.LiveScorer(model, tmp_path / "state") as scorer:
            for request in split(part, 8, rng):
                assert scorer.add(request).ignored == []
                scorer.score(0, ["i0"])
    write_table(stored_events(tmp_path / "state"), tmp_path / "exported.csv")
    updated = model.with_events(tmp_path / "exported.csv")
    assert events_of(updated.log) == expected
    for each in model, updated:
        with dts.LiveScorer(each, tmp_path / "state") as scorer:
            np.testing.assert_allclose(served(scorer, dialect), scores, atol=1e-5)


def test_on_a_clock_of_whole_days_copies_count_and_a_resent_file_does_not(tmp_path):
    rng, dialect = random.Random(0), Dialect()
    days = range(T0 // 86_400 * 86_400, END, 86_400)
    events = [
        ((rng.randrange(8), rng.randrange(12), day), rng.randrange(2))
        for day in days
        for _ in range(90)
    ]
    rows = [dialect.row(*key, label, n, rng) for n, (key, label) in enumerate(events)]
    model = random_model(dts.read_events(rows[:500]))
    assert events_of(model.log) == Counter(events[:500])
    newer = rows[450:]  # from the start of the day on which the log was cut
    updated = model.with_events(newer).with_events(newer)
    assert events_of(updated.log) == Counter(events)
    with dts.LiveScorer(model) as scorer:
        for request in split(newer, 9, rng):
            scorer.add(request)
        np.testing.assert_allclose(served(scorer, dialect), predicted(updated, dialect), atol=1e-5)


@pytest.fixture(scope="module")
def shop():
    rng, dialect = random.Random(0), Dialect()
    rows = [dialect.row(*key, label, 0, rng) for key, label in truth(dialect, rng).items()]
    prices = ["1.234", "0,5", None] + ["9,99"] * 9
    items = [{"item_id": f"i{n}", "price": p, "brand": f"b{n % 2}"} for n, p in enumerate(prices)]
    users = [{"user_id": n, "city": f"town{n % 2}"} for n in range(8)]
    return dts.train(dts.read_events(rows, items=items, users=users), **QUICK), rows


def later(item="i1", **more):
    return {"user_id": 1, "item_id": item, "timestamp": END, "label": 1} | more


def test_text_is_read_with_the_decimal_mark_of_training_and_a_number_is_a_number(shop):
    model, _ = shop
    prices = ["1.234", 1234, 1.234, "1,234"]
    with dts.LiveScorer(model) as scorer:
        live = [scorer.score(1, [{"item_id": "new", "price": p}], END)[0] for p in prices]
    assert live == pytest.approx([model.predict([later("new", price=p)])[0] for p in prices])
    assert live[0] == live[1] != live[2] == live[3]


def test_the_server_counts_what_keep_if_leaves_out():
    dialect, rng = DIALECTS["keep-if"], random.Random(0)
    rows = messy(truth(dialect, rng), dialect, rng)
    with dts.LiveScorer(random_model(dts.read_events(rows, **dialect.options))) as scorer:
        receipt = scorer.add([later(event="view"), later(event="Buy"), later("i2")])
        assert (receipt.accepted, receipt.filtered, len(scorer.events())) == (2, 1, 2)


def test_an_event_id_that_comes_again_for_another_user_or_item_is_refused(shop):
    model, rows = shop
    first, second = later(event_id="e", label=0), later("i2", event_id="e")
    with dts.LiveScorer(model) as scorer:
        scorer.add([first])
        outcomes = scorer.commit([scorer.reader.event_batch(d) for d in ([second], [later("i3")])])
        assert "event_id 'e' is used for" in str(outcomes[0])
        assert outcomes[1].accepted == 1  # though it shared the commit
        assert scorer.events()["label"].to_pylist() == [0, 1]
    for read in model.with_events, lambda more: dts.read_events(rows + more):
        with pytest.raises(dts.InputError, match="event_id 'e' is used for"):
            read([first, second])


def test_a_column_named_event_id_that_identifies_no_event_is_listed_as_ignored(shop):
    rows = [row | {"event_id": number % 97} for number, row in enumerate(shop[1])]
    log = dts.read_events(rows)
    assert (len(log), log.schema.ignored["events"]) == (len(rows), ["event_id"])
    assert len(random_model(log).with_events(rows).log) == len(rows)


@pytest.mark.parametrize("change", [{"price": 3}, {"category": "other"}, {"city": "elsewhere"}])
def test_a_changed_attribute_holds_from_its_time_by_every_way_in(shop, change):
    model, of_user = random_model(shop[0].log), "city" in change
    row, times = later(label=0, **change), [END, END + 1]
    rows = [later(timestamp=time) for time in times]
    unchanged, expected = model.predict(rows, [later(label=0)]), model.predict(rows, [row])
    assert expected[0] == pytest.approx(unchanged[0], abs=1e-6)
    assert abs(expected[1] - unchanged[1]) > 1e-4
    assert model.with_events([row]).predict(rows) == pytest.approx(expected)

    on_its_row = model.predict([row, later()])
    assert on_its_row[1] == pytest.approx(unchanged[0], abs=1e-6) != on_its_row[0]
    item, profile = ("i1", change) if of_user else ({"item_id": "i1"} | change, None)
    with dts.LiveScorer(model) as scorer:
        assert scorer.score(1, [item], END, None, None, profile) == pytest.approx(on_its_row[:1])
        assert scorer.score(1, ["i1"], END) == pytest.approx(on_its_row[1:])
        scorer.add([row])
        assert [scorer.score(1, ["i1"], t)[0] for t in times] == pytest.approx(expected, abs=1e-5)


def test_each_row_of_a_newcomer_has_its_own_value_and_a_known_value_may_be_repeated(shop):
    model = random_model(shop[0].log)
    twice = [later("new", price=1), later("new", price=2000, timestamp=END + 1)]
    alone = [model.predict([row])[0] for row in twice]
    assert model.predict(twice) == pytest.approx(alone, abs=1e-6)
    after, price = later("new", timestamp=END + 2), {"item_id": "i2", "price": 1}
    expected = model.predict([after | {"price": 2000}, after, after | {"price": 1}], twice)
    assert expected[0] == pytest.approx(expected[1], abs=1e-6) != expected[2]
    with dts.LiveScorer(model) as scorer:
        lacked = scorer.score(1, [price, "i2"], END)  # the side table has no price for it
        with pytest.raises(dts.InputError, match="no item attribute 'prize'"):
            scorer.score(1, [{"item_id": "new", "prize": 1}])
        same = scorer.score(1, [{"item_id": "i1", "price": 0.5, "Brand": "b1"}, "i1"], END)
        scorer.add(twice)
        assert scorer.score(1, ["new"], END + 2)[0] == pytest.approx(expected[1], abs=1e-5)
    assert same[0] == pytest.approx(same[1], abs=1e-6)
    assert same[0] == pytest.approx(model.predict([later(price="0,50")])[0], abs=1e-6)
    assert lacked[0] == pytest.approx(model.predict([later() | price])[0], abs=1e-6) != lacked[1]


def test_a_category_may_change_within_a_training_log(shop):
    log = dts.read_events([*shop[1], later(category="other")])
    assert items_of(log)["i1"] == {"category": "c1"}
    assert changes_of(log, "item:category")[-1] == ("i1", END - READ_T0, "other")


def test_init_from_keeps_the_attributes_of_its_model(shop):
    model, rows = shop
    bare = pa.Table.from_pylist(rows).drop_columns("category")
    for source in bare, dts.read_events(bare):
        log = dts.train(source, init_from=model, **QUICK).log
        assert log.item_attributes.to_pydict() == model.log.item_attributes.to_pydict()
        assert log.user_attributes == model.log.user_attributes


def test_events_that_a_model_was_only_shown_are_learned_by_an_update(tmp_path):
    table = dts.simulate(users=40, items=30, events=1_500).table()
    model, new = dts.train(table[:1_000], **QUICK | {"refit": True}), table[1_000:]
    model.with_events(new).save(tmp_path / "shown")
    direct = dts.update(model, new, progress=False)
    for events in new, new[:0]:
        updated = dts.update(tmp_path / "shown", events, progress=False)
        assert updated.metrics["update"]["before"] == direct.metrics["update"]["before"]
        np.testing.assert_array_equal(updated.predict(new), direct.predict(new))
    assert dts.load(tmp_path / "shown").evaluate(new) == model.evaluate(new)


def test_distinct_event_ids_are_distinct_events_even_at_one_time(shop):
    model, rows = shop[0], [later(event_id="a"), later(event_id="b", label=0), later(label=0)]
    updated = model.with_events(rows + rows)
    assert updated.log.label[len(model.log) :].tolist() == [1, 0]
    with dts.LiveScorer(model) as scorer:
        assert [scorer.add([row]).accepted for row in rows + rows] == [1, 1, 0, 0, 0, 0]
        assert scorer.score(1, ["i1"], END + 1) == pytest.approx(
            updated.predict([later(timestamp=END + 1)])
        )


def test_the_key_of_an_event_id_is_fnv_1a_and_so_never_changes():
    def fnv(*texts):
        key = 0xCBF29CE484222325
        for byte in b"".join(text.encode() + b"\xff" for text in texts):
            key = (key ^ byte) * 0x100000001B3 % 2**64
        return key

    columns = [pa.array(c)[1:] for c in (["", "é1", None], ["", "u", "u"], ["", "i", "i"])]
    assert event_keys(*columns).view(np.uint64).tolist() == [fnv("é1", "u", "i"), 0]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("clock", [1, 86_400])
def test_a_saved_model_joins_later_rows_to_its_events_by_id(labelled, clock, tmp_path):
    rng, dialect = random.Random(clock), Dialect(has_ids=True, labelled=labelled)
    events = [((u, i, t // clock * clock), y) for (u, i, t), y in truth(dialect, rng).items()]
    first = [dialect.row(*key, 0, n, rng) for n, (key, _) in enumerate(events)]
    second = [dialect.row(u, i, t + 20, y, n, rng) for n, ((u, i, t), y) in enumerate(events)]
    again = events[:40]  # other events, with the user, item and time of logged ones
    second += [dialect.row(*key, label, f"x{n}", rng) for n, (key, label) in enumerate(again)]
    first[:200] = [dialect.row(*key, label, n, rng) for n, (key, label) in enumerate(events[:200])]
    dts.train(dts.read_events(first), **QUICK).save(tmp_path / "model")
    model = dts.load(tmp_path / "model")

    updated = model.with_events(second).with_events(second)
    assert events_of(updated.log) == events_of(dts.read_events(first + second))
    assert events_of(updated.log) == Counter(events + again)
    for each in model, updated:
        with dts.LiveScorer(each, tmp_path / "state") as scorer:
            scorer.add(rng.sample(second, len(second)))
            found = served(scorer, dialect)
        np.testing.assert_allclose(found, predicted(updated, dialect), atol=1e-5)


def test_an_event_id_that_training_ignored_is_ignored_by_the_server(shop):
    rows = [row | {"event_id": number % 97} for number, row in enumerate(shop[1])]
    model, page = random_model(dts.read_events(rows)), [later(i, event_id=1) for i in ("i1", "i2")]
    with dts.LiveScorer(model) as scorer:
        assert scorer.add(page) == (2, 0, 0, ["event_id"], 0)
    assert len(model.with_events([*page, *rows]).log) == len(rows) + 2


def test_a_history_may_have_the_standard_names_whatever_the_log_had(shop):
    rows = [{"uid": row["user_id"]} | row for row in shop[1]]
    model = random_model(dts.read_events(pa.Table.from_pylist(rows).drop_columns("user_id")))
    with dts.LiveScorer(model) as scorer:
        scores = [
            scorer.score(1, ["i1"], END + 1, history=[later("i1") | {"user_id": 1}]),
            scorer.score(1, ["i1"], END + 1, history=[{"uid": 1, **dict([*later().items()][1:])}]),
        ]
    assert scores[0] == scores[1]


def test_a_table_that_overruled_the_events_in_training_goes_on_doing_so(shop):
    rows, items = shop[1], [{"item_id": f"i{n}", "category": f"tidy{n % 2}"} for n in range(12)]
    model, row = dts.train(dts.read_events(rows, items=items), **QUICK), later(category="c1")
    expected = model.predict([later(timestamp=END + 1)], [later()])
    assert model.predict([row | {"timestamp": END + 1}], [row]) == expected
    with dts.LiveScorer(model) as scorer:
        assert scorer.score(1, ["i1"], END + 1, history=[row]) > 0
        scorer.add([row])
        assert scorer.score(1, ["i1"], END + 1) == pytest.approx(expected)
    log = dts.train(rows, init_from=model, **QUICK).log
    assert log.item_attributes.to_pydict() == model.log.item_attributes.to_pydict()
