"""What users stored with a release opens whole, and scores as it did. See `make.py`."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from stored.make import MODELS, RESUMED, SMALL

import deeptimestream as dts
from deeptimestream.log.files import migrated_ids
from examples.score_onnx import Scorer


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / request.param.name)


def expected(stored, name):
    return json.loads((stored / "expected.json").read_text())[name]


def rows(stored, name):
    return pyarrow.csv.read_csv(stored / "inputs" / name).to_pylist()


def expected_live(stored, name):
    """Format 1 leaked the category on a new item's live events to rows from before them."""
    wanted = expected(stored, name)
    if stored.name != "format1":
        return wanted["live"]
    candidates, live = (rows(stored, f"{wanted['inputs']}/{n}.csv") for n in ("candidates", "live"))
    first = min(row["timestamp"] for row in live if row["item_id"] == "new item")
    leaked = [row["item_id"] == "new item" and row["timestamp"] <= first for row in candidates]
    assert sum(leaked) == 3
    return np.where(leaked, wanted["scores"], wanted["live"])


def assert_same(scores, wanted):
    np.testing.assert_allclose(scores, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_scores_as_it_did_and_can_be_saved_and_updated(stored, name, monkeypatch):
    monkeypatch.setattr("deeptimestream.reports.model_report.model_report", lambda *_: "")
    folder, wanted = stored / "models" / name, expected(stored, name)
    inputs, model = stored / "inputs" / wanted["inputs"], dts.load(folder)
    candidates, live = inputs / "candidates.csv", inputs / "live.csv"
    assert model.metrics == json.loads((folder / "metrics.json").read_text())
    assert len(model.test_predictions) == model.metrics["test"]["rows"]
    assert_same(model.predict(candidates), wanted["scores"])
    assert_same(model.predict(candidates, live), expected_live(stored, name))
    model.save(folder)
    assert_same(dts.load(folder).predict(candidates), wanted["scores"])
    updated = dts.update(folder, live, progress=False)
    assert len(updated.log) == len(model.log) + updated.metrics["update"]["new_events"] >= 1_000


def test_a_prepared_log_holds_the_events_of_its_model_and_trains_like_them(stored):
    log, same = dts.read_events(stored / "prepared"), dts.load(stored / "models/clicks").log
    for name in ("user_ids", "item_ids", "user", "item", "time"):
        np.testing.assert_array_equal(getattr(log, name), getattr(same, name))
    assert log.item_attributes == same.item_attributes
    assert dts.train(log, **SMALL).metrics["test"] == dts.train(same, **SMALL).metrics["test"]


def test_a_checkpoint_resumes_from_the_files_that_it_was_trained_on(stored):
    inputs, unstopped = stored / "inputs/impressions", expected(stored, "checkpoint")
    tables = {name: inputs / f"{name}.csv" for name in ("items", "users")}
    log = dts.read_events(inputs / "events.csv", context=["device"], **tables)
    resumed = dts.train(log, run_folder=stored / "checkpoint", resume=True, **RESUMED).metrics
    assert resumed["train"]["resumed_at_step"] > 0
    assert resumed["train"]["epochs"] == unstopped["train"]["epochs"]
    assert resumed["test"]["log_loss"] == pytest.approx(unstopped["test"]["log_loss"], abs=0.01)


@pytest.mark.parametrize("snapshot", [True, False])
def test_a_servers_state_keeps_its_events_and_their_ids(stored, snapshot):
    if not snapshot:
        shutil.rmtree(stored / "state/snapshot")
    live = rows(stored, "impressions/live.csv")
    with dts.LiveScorer(dts.load(stored / "models/impressions"), stored / "state") as scorer:
        scores = [
            scorer.score(r["user_id"], [r["item_id"]], r["timestamp"], {"device": r["device"]})[0]
            for r in rows(stored, "impressions/candidates.csv")
        ]
        assert_same(scores, expected_live(stored, "impressions"))
        assert scorer.events()["label"].to_pylist() == [row["label"] for row in live]
        assert scorer.add(live).repeated == len(live)


def test_an_export_scores_with_todays_example(stored):
    scorer, events = Scorer(stored / "export"), rows(stored, "impressions/events.csv")
    profiles = {row.pop("user_id"): row for row in rows(stored, "impressions/users.csv")}
    candidates = rows(stored, "impressions/candidates.csv")
    later = len(candidates) // 2  # a snapshot cannot be wound back
    scores = [
        scorer.score(
            [row["item_id"]],
            row["timestamp"],
            [(e["timestamp"], e["item_id"], e["label"]) for e in own],
            profiles.get(row["user_id"]),
            {"device": row["device"]},
        )[0]
        for row in candidates[later:]
        for own in [[event for event in events if event["user_id"] == row["user_id"]]]
    ]
    np.testing.assert_allclose(scores, expected(stored, "impressions")["scores"][later:], atol=1e-4)


def test_copies_that_format_1_counted_still_count_in_a_states_export(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "format1", tmp_path / "stored")
    model = dts.load(stored / "models/impressions")
    time = model.newest_event + 10**6
    with closing(sqlite3.connect(stored / "state/events.sqlite")) as db, db:
        insert = "INSERT INTO events VALUES (NULL, 'u1', 'i1', ?, 1, NULL, '{}', 0)"
        db.executemany(insert, [[time]] * 4)
    with dts.LiveScorer(model, stored / "state") as scorer:
        row = {"user_id": "u1", "item_id": "i1", "timestamp": time + 1, "device": "phone"}
        live = scorer.score("u1", ["i1"], time + 1, {"device": "phone"})
        assert_same(model.predict([row], scorer.events()), live)
        assert np.count_nonzero(model.read(scorer.events()).time == time) == 4


def test_ids_of_format_1_are_spelled_as_they_are_now_read():
    old = pa.array(["7.0", "96.00", "e\u0301", "8.0", "8", "1.50"])
    assert migrated_ids(old).to_pylist() == ["7", "96", "\u00e9", "8.0", "8", "1.50"]


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("format*/shop")))
def test_typed_events_and_their_marks_open_in_a_model_and_a_state(folder, tmp_path):
    stored = shutil.copytree(folder, tmp_path / "shop")
    wanted = pyarrow.csv.read_csv(stored / "scores.csv").to_pylist()
    with dts.LiveScorer(dts.load(stored / "model"), stored / "state") as scorer:
        for row in wanted:
            scores = scorer.score_all(row["user_id"], [row["item_id"]], row["timestamp"])
            assert_same([*scores["click"], *scores["buy"]], [row["score_click"], row["score_buy"]])
