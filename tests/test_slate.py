"""Requests: `--request-col`, and `--slate`."""

import random
from functools import cache

import numpy as np
import pytest
from tiny import T0, event, random_model, table

import deeptimestream as dts
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.units import MINUTE, SECOND
from examples.score_onnx import Scorer

QUICK = {"base": "dnn", "epochs": 4, "refit": False, "progress": False}


@cache
def pages(anonymous=False):
    """Two lists at each moment. In each, the click is on the best item that it has."""
    rng, rows = random.Random(0), []
    for number in range(2_400):
        moment, low = number // 2, rng.randrange(14) + 20 * (number % 2)
        user = "" if anonymous else f"u{moment % 40}"
        shown = rng.sample(range(low, low + 6), rng.randrange(2, 6))
        more = {"page": f"p{number}"}
        rows += [
            event(user, f"i{item}", T0 + moment * MINUTE, label=int(item == max(shown)), **more)
            for item in shown
        ]
    return rows


def read(rows, **options):
    return dts.read_events(table(rows), request_col="page", **options)


@cache
def trained(slate, anonymous=False):
    return dts.train(read(pages(anonymous)), slate=slate, **QUICK)


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_slate_learns_that_an_item_wins_only_against_worse_ones(anonymous):
    alone, together = (trained(slate, anonymous).metrics["test"] for slate in (False, True))
    assert together["log_loss"] < 0.7 * alone["log_loss"]
    assert together["request_auc"] > 0.9
    assert together["requests"] == pytest.approx(240, abs=8)


def test_by_default_a_request_is_one_user_and_time():
    test = dts.train(table(pages()), **QUICK | {"epochs": 0}).metrics["test"]
    assert test["requests"] == pytest.approx(120, abs=4)


@pytest.mark.parametrize("anonymous", [False, True])
def test_predict_repeats_the_test_in_any_order_and_in_any_batches(anonymous, monkeypatch, tmp_path):
    trained(True, anonymous).save(tmp_path)
    model = dts.load(tmp_path)
    rows = [row for row in pages(anonymous) if row["timestamp"] >= model.record.held_out_from]
    random.Random(0).shuffle(rows)
    monkeypatch.setattr("deeptimestream.scoring.scores.BATCH", 5)
    monkeypatch.setattr("deeptimestream.storage.disk.BLOCK", 101)
    monkeypatch.setattr("deeptimestream.storage.disk.LARGE", 10)
    scored = table(rows).append_column("score", [model.predict(table(rows))])
    keys = [(name, "ascending") for name in ("timestamp", "item_id")]
    ours, tested = (each.sort_by(keys)["score"] for each in (scored, model.test_predictions))
    np.testing.assert_allclose(ours, tested, atol=1e-5)
    assert model.evaluate(table(pages(anonymous))) == pytest.approx(model.metrics["test"], abs=1e-4)


def test_a_score_depends_on_its_request_and_on_no_other_row(tmp_path):
    model = random_model(read(pages()), slate=True, base="dnn")
    time, items = model.newest_event + SECOND, ["i3", "i25", "new"]
    rows = [event("stranger", item, time) for item in items]
    alone = model.predict(table(rows))
    beside = [*rows, event("another stranger", "i4", time), event("stranger", "i4", time + 1)]
    np.testing.assert_allclose(model.predict(table(beside))[:3], alone, atol=1e-6)
    assert np.abs(model.predict(table(rows[:2])) - alone[:2]).min() > 1e-4

    with dts.LiveScorer(model) as scorer:
        np.testing.assert_allclose(
            scorer.score("stranger", items, time // SECOND), alone, atol=1e-5
        )
        assert scorer.add([pages()[-1] | {"timestamp": time // SECOND}]).ignored == ["page"]
    dts.export(model, tmp_path)
    np.testing.assert_allclose(Scorer(tmp_path).score(items, time // SECOND, []), alone, atol=1e-4)


def test_no_step_of_training_splits_or_joins_requests():
    model = trained(True)
    dataset, events = model.dataset, model.dataset.events(TRAIN)
    sampler = BatchSampler(dataset, model.settings, model.spec, events)
    for number, runs in enumerate(sampler.epoch(1)):
        step = sampler.step(runs, number)
        clicks = np.bincount(step.batch.slate, step.label[:, 0])
        assert (clicks[step.batch.slate.unique()] == 1).all()


def test_an_update_keeps_the_requests_of_old_and_new_events():
    old = dts.train(read(pages()[:6_000]), slate=True, **QUICK | {"epochs": 1, "refit": True})
    updated = dts.update(old, table(pages()[6_000:]), progress=False)
    np.testing.assert_array_equal(updated.log.request_key, read(pages()).request_key)


@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize("later_file", [False, True])
def test_a_click_that_replaces_its_impression_stays_in_its_request(ids, later_file):
    rows = [row | ({"event_id": f"e{n}"} if ids else {}) for n, row in enumerate(pages()[:900])]
    shown = [row | {"label": 0} for row in rows]
    clicks = [row | {"page": None} for row in rows if row["label"]]
    if later_file:
        model = random_model(read(shown[:400] + rows[400:]))
        log = model.with_events(table(clicks).drop("page")).log
    else:
        log = read(clicks + shown)
    assert log.label.sum() == len(clicks)
    assert sorted(log.request_key) == sorted(read(rows).request_key)


def test_what_a_slate_cannot_do_is_refused():
    model, rows = trained(True), pages()
    spread = [row | {"timestamp": row["timestamp"] + n * SECOND} for n, row in enumerate(rows)]
    weighted = read([row | {"w": 2 - row["label"]} for row in rows], weight_col="w")
    for call, message in [
        (
            lambda: trained(True, True).predict(table(pages(True)).drop("page")),
            "neither a user nor a page",
        ),
        (lambda: read([*rows, rows[0] | {"page": "other"}]), "under two values of page"),
        (lambda: model.rank("u1"), "a catalogue is no such list"),
        (lambda: model.predict(table(spread)), "One page has rows at different times"),
        (lambda: dts.train(read(spread), slate=True), "One page has rows at different times"),
        (lambda: dts.train(table(spread), slate=True), "no request with more than one row"),
        (lambda: dts.train(weighted, slate=True), "gives its labels away"),
        (lambda: dts.train(dts.simulate(20, 20, events=500).log, slate=True), "only clicks"),
        (lambda: read(rows, no_label=True), "--request-col groups impressions"),
    ]:
        with pytest.raises(dts.InputError, match=message):
            call()
