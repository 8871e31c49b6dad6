"""Exports of logs with types, objectives, weights, positions, outcomes, vectors and changes."""

import json
import random

import numpy as np
import onnxruntime
import pytest
from export.runtimes import on_the_oldest_onnxruntime
from export.test_export import END, EXAMPLE, Scorer
from tiny import random_model

import deeptimestream as dts
from deeptimestream.exporting import counts, graph
from deeptimestream.units import SECOND

ITEMS = [f"i{n}" for n in range(15)] + ["new"]


def vectors(names, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=4).tolist() for name in names}


PROFILES = {
    user: {"taste": taste, "town": f"t{n % 2}"}
    for n, (user, taste) in enumerate(vectors(["u0", "u1", "u2", "u3"], 0).items())
}
USERS = [{"user_id": user} | profile for user, profile in PROFILES.items()]


def rows(rng, users=("", "u0", "u1", "u2", "u3", "u4")):
    """On the hour, so that some are tied. Prices and categories change every few days."""
    keys = {(rng.randrange(300), rng.choice(users), rng.randrange(14)) for _ in range(900)}
    return [
        {"user_id": user, "item_id": f"i{item}", "timestamp": END - 3600 * hours - (hours > 0)}
        | {"price": item + hours // 70 + 0.5, "category": f"c{(item + hours // 100) % 3}"}
        for hours, user, item in sorted(keys)
    ]


def ads(rng):
    """Down-sampled impressions in positions, and the clicks and purchases that follow."""
    events = []
    for row in rows(rng):
        row |= {"bid": rng.random(), "tags": rng.sample("abc", rng.randint(1, 3))}
        row |= {"pos": None, "w": None, "amount": None}
        is_clicked = rng.random() < 0.4
        events.append(row | {"event": "imp", "pos": rng.randrange(4), "w": 1 if is_clicked else 5})
        if is_clicked:
            events.append(row | {"event": "click"})
        if is_clicked and rng.random() < 0.5:
            events.append(row | {"event": "Buy", "amount": rng.choice([0.5, 3, 20, 99])})
    looks = [{"item_id": i, "look": look} for i, look in vectors(ITEMS[:-1], 1).items()]
    options = {"event_col": "event", "target": ["click", "buy"], "impression": "imp"}
    options |= {"outcome": ["amount"], "position_col": "pos", "weight_col": "w"}
    options |= {"context": ["bid", "tags"], "users": USERS, "items": looks}
    return events, options, {"base": "dcn"}, lambda row: row["event"]


def feed(rng):
    """Two labels and a watch time on each row."""
    events = [
        row | {"a": rng.randrange(2), "b": rng.randrange(2), "watch": rng.choice([None, 1, 4, 9])}
        for row in rows(rng)
    ]
    options = {"label_col": ["a", "b"], "outcome": ["watch"], "users": USERS}
    settings = {"base": "din", "history": "shown", "dynamics": "none"}
    return events, options, settings, lambda row: (row["a"], row["b"])


def skips(rng):
    """One label, with what was skipped in the history."""
    events = [row | {"label": rng.randrange(2), "watch": rng.random()} for row in rows(rng)]
    options = {"outcome": ["watch"], "item_columns": ["price", "category"]}
    return events, options, {"base": "dnn", "history": "shown"}, lambda row: row["label"]


def visits(rng):
    """A shop's typed events, with no impressions and no user."""
    events = [row | {"event": rng.choice(["view", "cart", "buy"])} for row in rows(rng, [""])]
    options = {"event_col": "event", "target": ["buy"], "item_columns": ["price"]}
    return events, options, {"base": "dnn"}, lambda row: row["event"]


def made(kind):
    events, options, settings, what = kind(random.Random(0))
    log = dts.read_events(events, **options)
    return random_model(log, max_history=12, feedback_delay="10m", **settings), events, what


@pytest.fixture(scope="module", params=[ads, feed, skips, visits])
def exported(request, tmp_path_factory):
    (model, events, what), folder = made(request.param), tmp_path_factory.mktemp("export") / "out"
    dts.export(model, folder)
    return model, events, what, folder


@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])
def test_the_example_scores_every_objective_as_predict_does(exported, oldest):
    model, events, what, folder = exported
    times = [END + 601, END + 3 * 86_400]
    if not model.spec.counters:  # with no snapshot, earlier times and versions can be scored
        times += [END - 3600 * 69 - 1, END - 3600 * 69, END - 3600 * 290]
    contexts = [
        {"bid": n / 16, "tags": list("abc"[: 1 + n % 3])} if model.schema.context else {}
        for n in range(len(ITEMS))
    ]
    targets = [None, *model.schema.objectives * (len(model.schema.objectives) > 1)]
    requests, expected = [], []
    for user in "u1", "u4", "":
        own = [(e["timestamp"], e["item_id"], what(e), e) for e in events if e["user_id"] == user]
        for time in times:
            candidates = [
                {"user_id": user, "item_id": item, "timestamp": time} | context
                for item, context in zip(ITEMS, contexts, strict=True)
            ]
            for target in targets:
                expected.append(model.predict(candidates, target=target))
                request = ITEMS, time, own if user else [], PROFILES.get(user), contexts, target
                requests.append(request)
    if oldest:
        script = f"run = runpy.run_path({str(EXAMPLE)!r})['Scorer']({str(folder)!r}).score"
        scores = on_the_oldest_onnxruntime(script, requests)
    else:
        scorer = Scorer(folder)
        scores = [scorer.score(*request) for request in requests]
    assert np.ptp(expected, axis=1).min() > 2e-3
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


def test_the_description_names_the_outputs_and_the_codes(exported):
    model, events, _, folder = exported
    about, session = Scorer(folder).about, onnxruntime.InferenceSession(folder / "model.onnx")
    each = {("click", "buy"): ["score_click", "score_buy"], ("a", "b"): ["score_a", "score_b"]}
    outputs = ["score", *each.get(model.schema.objectives, [])]
    assert [output.name for output in session.get_outputs()] == about["outputs"] == outputs
    assert [given.name for given in session.get_inputs()] == list(about["inputs"])
    assert tuple(about["marks"]["types"]) == model.schema.types
    versions = json.loads((folder / "vocabularies.json").read_text())["versions"]
    stated = {(e["item_id"], e["timestamp"] * SECOND + 1) for e in events}
    assert versions and set(map(tuple, versions)) <= stated


def test_the_check_notices_a_graph_that_leaves_out_the_weights(tmp_path, monkeypatch):
    class Unweighted(counts.CounterFeatures):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            del self.factors[:]

    monkeypatch.setattr(graph, "CounterFeatures", Unweighted)
    with pytest.raises(dts.InputError, match="is off by"):
        dts.export(made(skips)[0], tmp_path / "out")
