"""What every base and every dynamics must do. A new entry in either table inherits all of it."""

import copy
import random
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from oracle import Oracle
from tiny import LIMIT, T0, World, event, logits, random_model, table, world

import deeptimestream as dts
from deeptimestream.features.counter import Counter, Groups, Reading
from deeptimestream.model.folder import Parts, write_parts
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.embeddings import EmbeddingTable
from deeptimestream.nn.stream.stream import DYNAMICS
from deeptimestream.ops.dispatch import reference_forms
from deeptimestream.ops.functional import embedding_bags
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.scoring.scores import score_rows
from deeptimestream.units import DAY, HOUR, SECOND, YEAR

CUT = T0 + 12 * DAY


@cache
def model_of(base, dynamics, rich):
    fusion = "concat" if rich else "add"
    return random_model(world(rich).log, base=base, dynamics=dynamics, fusion=fusion)


@pytest.fixture(
    params=list(product(BASES, [*DYNAMICS, "none"], [False, True])),
    ids=lambda p: f"{p[0]}-{p[1]}-{'impressions' if p[2] else 'clicks'}",
)
def case(request):
    return model_of(*request.param), world(request.param[2])


@cache
def candidates(made):
    """Rows at events' own times, and then the awkward ones."""
    rng = random.Random(1)
    rows = [(e["user_id"], e["item_id"], e["timestamp"]) for e in rng.sample(made.events, 10)]
    rows += [(user, f"i{rng.randrange(30)}", time) for user, _, time in rows[:3]]
    rows += [
        ("u1", "i1", T0 - DAY),  # before the log
        ("once", "i2", T0 + HOUR),  # a history of 0
        ("once", "i2", T0 + HOUR + 1),  # of 1
        ("u2", "i3", T0 + 20 * DAY),  # over the limit, and an item with no category
        ("u0", "i29", T0 + 20 * DAY),  # an item and a category that training never met
        ("u2", "unheard of", CUT),
        ("stranger", "i4", CUT),
        ("u3", "i5", T0 + YEAR),
    ]
    return [made.row(*row) for row in rows]


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=5e-5)


def assert_matches_oracle(model, made, rows):
    expected = list(map(Oracle(model, made).logit, rows))
    assert np.std(expected) > 0.01
    assert_same(logits(model, rows), expected)
    with reference_forms():
        assert_same(logits(model, rows), expected)


def test_scores_equal_a_plain_computation_from_the_raw_events(case):
    model, made = case
    assert_matches_oracle(model, made, candidates(made))


@pytest.mark.parametrize("rich", [False, True])
@pytest.mark.parametrize(
    "settings", [{"item_stream": False}, {"feedback_delay": "2d"}, {"max_history": 100}], ids=str
)
def test_so_they_do_under_other_settings(settings, rich):
    made = world(rich)
    assert_matches_oracle(random_model(made.log, **settings), made, candidates(made))


def test_a_score_does_not_depend_on_its_batch_mates(case):
    model, _ = case
    data = model.dataset
    rows = Candidates(
        data.user, data.item, data.time, data.context and data.context.take(data.order)
    )
    together = score_rows(model.network, model.feature_store, rows)
    shuffled = np.random.default_rng(0).permutation(len(together))
    for index in (shuffled, shuffled[:1], shuffled[1:3], np.sort(shuffled[:30])):
        assert_same(
            score_rows(model.network, model.feature_store, rows.take(index)), together[index]
        )


@cache
def pasts_and_futures(made):
    """Logs that agree before `CUT`: one that ends there, and one that is busy from then on."""
    past = [e for e in made.events if e["timestamp"] < CUT]
    busy = [made.click(f"u{u}", f"i{i}", CUT + lag) for u, i, lag in product(*[range(6)] * 3)]
    return [World(events, made.items, made.users).log for events in (past, past + busy)]


def test_nothing_from_a_rows_own_moment_or_later_reaches_its_score(case):
    model, made = case
    rows = [made.row(f"u{n}", f"i{n}", time) for time in (CUT, CUT + 1) for n in range(6)]
    quiet, busy = (
        logits(dts.Model(model.network, model.vocabularies, log, model.record), rows)
        for log in pasts_and_futures(made)
    )
    assert_same(busy[:6], quiet[:6])
    assert np.abs(busy[6:] - quiet[6:]).max() > 1e-3  # a microsecond later, they count


def test_saving_and_loading_change_nothing(case, tmp_path):
    model, made = case
    write_parts(Parts(model.network, model.vocabularies, model.log, model.record, None), tmp_path)
    loaded = dts.load(tmp_path)
    assert loaded.settings == model.settings
    np.testing.assert_array_equal(logits(loaded, candidates(made)), logits(model, candidates(made)))


@pytest.mark.parametrize("dynamics", [*DYNAMICS, "none"])
def test_events_one_second_apart_in_2027_keep_their_order(dynamics):
    made, start = world(), T0 + 30 * DAY
    items = {"forth": ["i1", "i2", "i3"], "back": ["i3", "i2", "i1"]}
    more = [event(u, i, start + n * SECOND) for u in items for n, i in enumerate(items[u])]
    made = World(made.events + more)
    model = random_model(made.log, base="dien", dynamics=dynamics)
    rows = [event(user, "i4", start + n * SECOND) for n in range(4) for user in items]
    assert_matches_oracle(model, made, rows)
    forth, back = logits(model, rows)[-2:]
    assert abs(forth - back) > 1e-4


def test_ids_that_float32_cannot_tell_apart_stay_distinct():
    def renamed(row):
        return row | {"item_id": 2**24 + int(row["item_id"][1:])}

    made = World([renamed(row) for row in world().events])
    ranking = random_model(made.log).rank("u1", top=100)
    assert {item for item, _ in ranking} == {str(row["item_id"]) for row in made.events}
    assert len({score for _, score in ranking}) == len(ranking)


def test_codes_above_2_to_the_24_stay_distinct():
    codes, embeddings = np.array([2**24, 2**24 + 1], dtype=np.int32), EmbeddingTable(1, 1)
    embeddings.weight.data = torch.empty(2**24 + 2, 1)
    embeddings.weight.data[-2:, 0] = torch.tensor([1.0, 2.0])
    found = embedding_bags(
        [embeddings.weight], [(torch.arange(3), torch.from_numpy(codes), torch.ones(2))]
    )
    assert found.flatten().tolist() == [1, 2]
    reading, later = Reading.empty(2), np.array([9, 9])
    Counter(Groups.of(codes), np.array([5, 7])).read([codes], later, later, reading)
    assert reading.last.tolist() == [5, 7]


@pytest.mark.parametrize("rich", [False, True])
def test_a_click_is_unknown_until_the_feedback_delay_has_passed(rich):
    made, end = world(rich), T0 + 20 * DAY
    model = random_model(made.log, feedback_delay="1h")
    clicks = [made.click(f"u{u}", f"i{i}", end) for u in range(10) for i in range(10)]
    passed_over = [click | {"label": 0} for click in clicks] if rich else None
    rows = [made.row("u1", "i1", end + lag) for lag in (1, HOUR, HOUR + 1)]
    with_clicks, without = logits(model, rows, clicks), logits(model, rows, passed_over)
    assert_same(with_clicks[:2], without[:2])
    assert abs(with_clicks[2] - without[2]) > 1e-3


def test_clicks_beyond_the_limit_are_forgotten_by_a_base_model():
    made, model = world(), model_of("dnn", "none", False)
    recent = [event(u, f"i{n}", T0 + YEAR + n) for u in ("u1", "u2", "new") for n in range(LIMIT)]
    rows = [made.row(user, "i7", T0 + 2 * YEAR) for user in ("u1", "u2", "new")]
    scores = logits(model, rows, recent)
    assert_same(scores[1:], scores[:-1])


def test_newcomers_bring_their_attributes_for_one_call_only():
    made, model = copy.copy(world(True)), model_of("din", "jump", True)
    row = made.row("u1", "newcomer", CUT)
    unknown = logits(model, [row])
    for category in ("c1", "never met"):
        made.items = made.items | {"newcomer": {"category": category}}
        expected = Oracle(model, made).logit(row)
        assert_same(logits(model, [row | {"category": category}]), [expected])
    np.testing.assert_array_equal(logits(model, [row]), unknown)


def test_rank_is_predict_over_the_catalogue_of_that_moment():
    made, model = world(), model_of("din", "jump", False)
    items = sorted({e["item_id"] for e in made.events if e["timestamp"] < CUT})
    scores = model.predict(table([made.row("u1", item, CUT) for item in items]))
    ranking = model.rank("u1", at=CUT / SECOND, top=100)
    assert [item for item, _ in ranking] == [items[place] for place in np.argsort(-scores)]
    assert_same([score for _, score in ranking], np.sort(scores)[::-1])
    assert model.rank("u1", at=CUT / SECOND, top=3) == ranking[:3]
    assert model.rank("u1", at="2020-01-01") == []
