"""Splits, vocabularies, and which rows are positives and negatives."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from tiny import T0, World, event, world

from deeptimestream import InputError, Settings
from deeptimestream.sampling.batches import read_features
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.negatives import CONCURRENT_SHARE
from deeptimestream.sampling.splits import TEST, TRAIN, VALID
from deeptimestream.training.start import spec_for
from deeptimestream.units import SECOND

PROTOCOLS = [{}, {"split": "last"}, {"negatives": "concurrent"}, {"protocol": "paper"}]


def dataset_of(made, **settings):
    return Dataset(made.log, Settings.of(**settings))


def named(data, rows):
    users, items = data.log.user_ids.take(rows.user), data.log.item_ids.take(rows.item)
    return list(zip(users.to_pylist(), items.to_pylist(), rows.time.tolist(), strict=True))


def triples(made):
    return [(e["user_id"], e["item_id"], e["timestamp"]) for e in made.events]


def earliest(made, column):
    return {e[column]: e["timestamp"] for e in sorted(made.events, key=lambda e: -e["timestamp"])}


def draws(data, part, count):
    """Each positive of a part, with the items drawn against it."""
    rows, label, *_ = data.samples(data.events(part), part, count)
    assert label.tolist() == ([1] + [0] * count) * (len(label) // (count + 1)) != []
    rows = named(data, rows)
    for low in range(0, len(rows), count + 1):
        (user, item, time), *negatives = rows[low : low + count + 1]
        assert {(u, t) for u, _, t in negatives} == {(user, time)}
        yield (user, item, time), [item for _, item, _ in negatives]


def test_the_oldest_80_percent_train_and_tied_events_stay_together():
    data = dataset_of(world(size=2000))
    train, valid, test = (data.time[data.part == part] for part in (TRAIN, VALID, TEST))
    assert train.max() < valid.min() <= valid.max() < test.min()
    shares = np.array([len(train), len(valid), len(test)]) / len(data.time)
    np.testing.assert_allclose(shares, [0.8, 0.1, 0.1], atol=0.005)


def test_under_the_last_split_each_users_last_moment_tests():
    data = dataset_of(world(), split="last")
    for user in np.unique(data.user):
        time, part = data.time[data.user == user], data.part[data.user == user]
        np.testing.assert_array_equal(part == TEST, time == time.max())
        assert (np.diff(part) >= 0).all()
        assert len(set(time[part == VALID])) <= 1
    assert (data.part == VALID).any()


def test_vocabularies_and_scales_come_from_the_training_period():
    made = world(rich=True)
    cut = sorted(e["timestamp"] for e in made.events)[int(0.8 * len(made.events))]
    events = [e | {"device": "watch"} if e["timestamp"] >= cut else e for e in made.events]
    events.append(made.click("late", "i1", cut))
    users = made.users | {"late": {"city": "newtown", "age": 120.0}}
    data = dataset_of(World(events, made.items, users))
    known = {f.name: f.values.to_pylist() for v in data.vocabularies.values() for f in v.fields}
    items = {e["item_id"] for e in events if e["timestamp"] < cut}
    prices = [made.items[item]["price"] for item in items]
    assert set(known["id"]) == items
    assert known["category"] == ["c0", "c1", "c2", "c3"]
    assert known["device"] == ["desk", "phone", "tv"]
    assert known["city"] == ["town0", "town1", "town2"]
    assert (known["price"][0], known["price"][-1]) == (min(prices), max(prices))
    assert known["age"][-1] < 120


def test_every_impression_is_a_sample_with_its_own_label():
    made = world(rich=True)
    data, found = dataset_of(made), {}
    for part in (TRAIN, VALID, TEST):
        rows, label, *_ = data.held_out(part)
        found |= dict(zip(named(data, rows), label.tolist(), strict=True))
    assert found == dict(zip(triples(made), [e["label"] for e in made.events], strict=True))


def test_a_click_is_a_positive_if_its_user_and_its_item_have_a_past():
    made = world()
    data, joined, first_seen = (
        dataset_of(made),
        earliest(made, "user_id"),
        earliest(made, "item_id"),
    )
    found = [positive for part in (TRAIN, VALID, TEST) for positive, _ in draws(data, part, 1)]
    assert sorted(found) == sorted(
        (user, item, time)
        for user, item, time in triples(made)
        if time > max(joined[user], first_seen[item])
    )


@pytest.mark.parametrize("part", [TRAIN, TEST])
def test_uniform_negatives_cover_that_moments_catalogue_evenly_but_for_what_was_clicked(part):
    made = world()
    first_seen, clicks = earliest(made, "item_id"), set(triples(made))
    for (user, _, time), drawn in draws(dataset_of(made), part, 3000):
        allowed = {
            item
            for item in first_seen
            if first_seen[item] < time and (user, item, time) not in clicks
        }
        counts, even = Counter(drawn), len(drawn) / len(allowed)
        assert set(counts) == allowed
        assert all(abs(count - even) < 6 * even**0.5 for count in counts.values())


@pytest.mark.parametrize("part", [TRAIN, VALID, TEST])
def test_concurrent_negatives_are_what_others_clicked_just_then(part):
    made = world(size=2000)
    data = dataset_of(made, negatives="concurrent")
    first_seen, clicks = earliest(made, "item_id"), set(triples(made))
    end, reach = data.time[data.part == part].max(), math.ceil(CONCURRENT_SHARE * len(clicks))
    pool = sorted((time, user, item) for user, item, time in clicks if time <= end)
    times = [time for time, _, _ in pool]
    for (user, _, time), drawn in draws(data, part, 200):
        low = times.index(time)
        assert set(drawn) == {
            item
            for _, other, item in pool[low : low + reach]
            if other != user and first_seen[item] < time and (user, item, time) not in clicks
        }


def test_the_papers_protocol_tests_each_users_last_row_against_items_never_clicked():
    made, own = world(), defaultdict(list)
    for user, item, time in sorted(triples(made), key=lambda row: row[2]):
        own[user].append((user, item, time))
    found = dict(draws(dataset_of(made, protocol="paper"), TEST, 500))
    assert set(found) == {rows[-1] for rows in own.values() if len(rows) > 1}
    for (user, _, _), drawn in found.items():
        assert set(drawn) == set(earliest(made, "item_id")) - {item for _, item, _ in own[user]}


def test_only_the_papers_protocol_lets_a_basket_see_itself_in_file_order():
    basket = [event("u", "z", T0), *(event("u", item, T0 + SECOND) for item in "cab")]
    made = World([event("other", item, T0 - SECOND) for item in "abcxyz"] + basket)
    for settings, expected in (({"protocol": "paper"}, 3), ({"split": "last"}, 1)):
        data = dataset_of(made, **settings)
        rows, label, *_ = data.samples(data.events(TEST), TEST)
        rows = rows.take(np.flatnonzero(label & (rows.user == 1)))
        assert read_features(
            data.feature_store(spec_for(data, data.settings)), rows
        ).length.tolist() == [expected]
        assert [item for _, item, _ in named(data, rows)] == list("b" if expected == 3 else "abc")


def test_under_the_papers_protocol_item_streams_stay_strictly_earlier():
    basket = [event("u", item, T0) for item in "abc"]
    counts = []
    for time in (T0, T0 + SECOND):
        others = [event("v", "x", T0 - SECOND), event("v", "c", time), event("v", "y", T0 + SECOND)]
        data = dataset_of(World(basket + others), protocol="paper")
        rows = data.samples(data.events(TEST), TEST).rows.take(np.array([0]))
        assert named(data, rows) == [("u", "c", T0)]
        counts.append(
            read_features(data.feature_store(spec_for(data, data.settings)), rows).counts.candidate
        )
    np.testing.assert_array_equal(counts, np.zeros_like(counts))


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=str)
def test_test_negatives_do_not_depend_on_the_model_or_its_seed(protocol):
    other = {"seed": 7, "base": "dien", "dynamics": "none", "train_negatives": 4, "max_history": 2}
    one, two = dataset_of(world(), **protocol), dataset_of(world(), **protocol, **other)
    two.samples(two.events(TRAIN), TRAIN, 4, seed=7)
    assert named(one, one.held_out(TEST).rows) == named(two, two.held_out(TEST).rows)


@pytest.mark.parametrize("protocol", PROTOCOLS[:3], ids=str)
def test_the_order_of_the_file_does_not_matter(protocol):
    one, two = (dataset_of(World(world().events[::step]), **protocol) for step in (1, -1))
    assert named(one, one.held_out(TEST).rows) == named(two, two.held_out(TEST).rows)


@pytest.mark.parametrize("protocol", PROTOCOLS[2:], ids=str)
def test_impressions_refuse_sampled_negatives(protocol):
    with pytest.raises(InputError, match="has labels"):
        dataset_of(world(rich=True), **protocol)
