"""A counter is one line of the spec, and every way of scoring follows it."""

import json
import math

import numpy as np
import pytest
import torch
from export import test_export
from oracle import Oracle
from serving.worlds import World, assert_same
from tiny import T0, logits, random_model, world

import deeptimestream as dts
from deeptimestream.features import spec
from deeptimestream.features.spec import CounterSpec
from deeptimestream.ops.modes import Modes
from deeptimestream.units import DAY, HOUR, SECOND

MORE = (
    CounterSpec(("item", "context")),
    CounterSpec(("user", "context")),
    CounterSpec(("user", "item:tags")),
    CounterSpec(("category",), modes=Modes((HOUR, 3 * DAY, math.inf), (DAY,), 3 * DAY), strays=1),
    CounterSpec(("item", "user:age"), modes=Modes((DAY,), ())),
)


@pytest.fixture
def more_counters(monkeypatch):
    monkeypatch.setattr(spec, "COUNTERS", tuple(dict.fromkeys(spec.COUNTERS + MORE)))


def rows_of(made):
    times = T0 + 9 * DAY, T0 + 20 * DAY + SECOND
    return [made.row(f"u{n}", f"i{2 * n + 1}", time) for n in range(13) for time in times]


@pytest.mark.usefixtures("more_counters")
def test_counters_are_those_whose_keys_the_log_has():
    bare, rich = (random_model(world(rich).log).spec.counters for rich in (False, True))
    assert [counter.keys for counter in bare] == [("user",), ("user", "item"), ("item",)]
    assert [c.events for c in rich if c.keys == ("item", "context:device")] == [
        "clicks",
        "impressions",
    ]


@pytest.mark.parametrize("fields", ["summed", "separate"])
def test_a_model_scores_by_the_spec_that_was_saved_with_it(fields, tmp_path, monkeypatch):
    made = world(rich=True)
    with monkeypatch.context() as patch:
        patch.setattr(spec, "COUNTERS", MORE)
        trained = dts.train(made.log, fields=fields, epochs=2, progress=False)
    trained.save(tmp_path)
    json.loads((tmp_path / "dts-model.json").read_text(), parse_constant=pytest.fail)
    model = dts.load(tmp_path)
    assert model.spec == trained.spec
    assert len(model.spec.counters) == 2 * len(MORE)
    newer = [made.click("u1", "i1", T0 + 20 * DAY), made.row("u1", "i2", T0 + 20 * DAY, label=0)]
    assert dts.update(model, newer, progress=False).spec == model.spec
    expected = list(map(Oracle(model, made).logit, rows_of(made)))
    np.testing.assert_allclose(logits(model, rows_of(made)), expected, atol=1e-4)


@pytest.mark.usefixtures("more_counters")
def test_scores_equal_a_plain_computation_from_the_raw_events():
    made = world(rich=True)
    model = random_model(made.log, feedback_delay="1h")
    expected = list(map(Oracle(model, made).logit, rows_of(made)))
    np.testing.assert_allclose(logits(model, rows_of(made)), expected, atol=1e-4)


@pytest.mark.usefixtures("more_counters")
def test_the_server_agrees_with_predict_when_keys_come_late_and_after_a_restart(tmp_path):
    live = World(impressions=True)
    bare = [{k: v for k, v in row.items() if k not in ("age", "tags")} for row in live.live[:400]]
    expected = live.predicted(live.model, bare + live.live[400:])
    for events in bare, live.live[400:], []:
        with dts.LiveScorer(live.model, tmp_path) as scorer:
            scorer.add(events)
            scorer.settle()
            scores = live.scored(scorer)
        if events is not bare:
            assert_same(scores, expected)


@pytest.mark.usefixtures("more_counters")
def test_the_export_agrees_with_predict(tmp_path):
    model = test_export.random_model(rich=True, base="dnn")
    assert "event_context" in dts.export(model, tmp_path)["inputs"]
    test_export.assert_example_agrees(model, tmp_path)


def test_a_base_of_ones_own_can_ask_for_each_field_the_numbers_and_the_ages():
    made, given = world(rich=True), {}

    class Curious(torch.nn.Module):
        needs = dts.nn.Needs(separate_fields=True)

        def __init__(self, sizes):
            super().__init__()
            self.head, given["sizes"] = torch.nn.Linear(sizes.item, 1), sizes

        def forward(self, history, mask, target, side, age, dense):
            given.update(age=age[mask], dense=dense)
            return self.head(target)

    model = dts.train(made.log, base=Curious, embedding_size=5, epochs=0, progress=False)
    row = made.row("u1", "i2", T0 + 20 * DAY)
    logits(model, [row])
    assert given["sizes"] == (5, 4 * 5, 3 * 5, 2, 1, 100)
    clicks = sorted(e["timestamp"] for e in made.events if e["user_id"] == "u1" and e["label"])
    assert given["age"].tolist() == pytest.approx([(row["timestamp"] - t) / SECOND for t in clicks])
    assert given["dense"][0].tolist() == pytest.approx(Oracle(model, made).dense(row), abs=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"keys": ()},
        {"keys": ("item", "user")},
        {"keys": ("user",), "strays": 1},
        {"keys": ("item",), "modes": Modes((HOUR,) * 14, ())},
        {"keys": ("item",), "modes": Modes((HOUR,), (DAY,), DAY)},
    ],
)
def test_a_counter_that_cannot_be_kept_is_refused(fields):
    with pytest.raises(dts.InputError, match="counter"):
        CounterSpec(**fields)
