import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.comparison import compare as comparing
from deeptimestream.comparison.results import Comparison, recommend

GRID = {"bases": "dnn", "dynamics": "jump", "seeds": 2, "epochs": 1, "progress": False}
WORLD = dts.simulate(users=100, items=60, events=3_000)


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "events.parquet"
    pq.write_table(WORLD.table(), path)
    return path


@pytest.fixture(scope="module")
def log(events):
    return dts.read_events(events)


@pytest.fixture(scope="module")
def finished(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("comparison")
    return dts.compare(log, out, **GRID), out


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "copy")


def test_time_is_measured_against_the_base_alone_on_the_same_rows(finished):
    found, out = finished
    alone, timed = found.results
    assert (alone.name, timed.name) == ("dnn alone", "dnn + jump")
    everyone = [*found.results, *found.references]
    assert len({each.test["rows"] for each in everyone}) == 1
    assert len({part["rows"] for each in everyone for part in (each.live, each.frozen)}) == 1

    assert timed.test["gauc"] == pytest.approx(np.mean(timed.gauc_by_seed))
    assert timed.rela_impr == pytest.approx(100 * (timed.test["gauc"] / alone.test["gauc"] - 1))
    assert timed.interval["difference"] == pytest.approx(timed.test["gauc"] - alone.test["gauc"])
    assert 0 < timed.interval["low"] < timed.interval["difference"] < timed.interval["high"]
    assert timed.frozen["log_loss"] > timed.live["log_loss"]
    assert [each.test["log_loss"] is None for each in found.references] == [1, 1, 0, 1, 1]
    assert found.recommendation.dynamics == "jump"

    assert Comparison.model_validate_json((out / "results.json").read_bytes()) == found
    report = (out / "report.html").read_text(encoding="utf-8")
    assert all(f"<td>{each.frozen['auc']:.4f}</td>" in report for each in everyone)


def test_a_run_is_the_model_that_train_makes(finished, log):
    model = dts.train(log, base="dnn", seed=1, epochs=1, progress=False)
    assert finished[0].results[1].gauc_by_seed[1] == model.metrics["test"]["gauc"]


def test_the_recommendation_follows_validation_and_not_test(finished):
    alone, timed = finished[0].results
    references = finished[0].references
    swapped = [
        alone.model_copy(update={"valid": timed.valid}),
        timed.model_copy(update={"valid": alone.valid}),
    ]
    for labelled in (False, True):
        advice = recommend(swapped, references, dts.Settings(), labelled)
        assert advice.dynamics == "none" and "Time did not help" in advice.text
    assert "no model beat" in recommend([alone], references, dts.Settings(), False).text


def test_an_interrupted_comparison_carries_on(finished, log, tmp_path, monkeypatch):
    trained, train_on = [], comparing.train_on

    def interrupted_once(dataset, settings, *rest):
        trained.append((settings.dynamics, settings.seed))
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train_on(dataset, settings, *rest)

    monkeypatch.setattr(comparing, "train_on", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        dts.compare(log, tmp_path, **GRID)
    found = dts.compare(log, tmp_path, **GRID)
    assert trained == [("none", 0), ("none", 1), ("jump", 0), ("jump", 0), ("jump", 1)]
    assert [each.test for each in found.results] == [each.test for each in finished[0].results]


def test_changed_settings_or_data_are_refused(log, copied):
    before = (copied / "results.json").read_bytes()
    with pytest.raises(dts.InputError, match="epochs = 1, not 2"):
        dts.compare(log, copied, **GRID | {"epochs": 2})
    regrouped = pa.table({"category": log.item_attributes["category"][::-1]})
    for other in (replace(log, time=log.time + 1), replace(log, item_attributes=regrouped)):
        with pytest.raises(dts.InputError, match="other data"):
            dts.compare(other, copied, **GRID)
    assert (copied / "results.json").read_bytes() == before


def test_a_damaged_run_is_named(log, copied):
    (copied / "runs" / "dnn_jump_seed1" / "test_scores.npy").write_bytes(b"")
    with pytest.raises(dts.InputError, match="dnn_jump_seed1 is damaged"):
        dts.compare(log, copied, **GRID)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"bases": ["din", "dein"]}, "'dein'"),
        ({"bases": []}, "at least one base"),
        ({"base": "din"}, "bases="),
        ({"seeds": 0}, "at least 1"),
        ({}, "not ours to replace"),
    ],
)
def test_mistakes_are_refused_before_any_work(mistake, message, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dts.InputError, match=message):
        dts.compare("never-read.csv", tmp_path, **GRID | mistake)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "line",
    [
        "EVENTS --bases din dien --dynamics simple jump",
        "EVENTS --bases din,dien --dynamics=simple jump",
        "--dynamics none simple, jump --bases din --bases dien EVENTS",
    ],
)
def test_lists_can_be_spelled_in_several_ways(line, events, tmp_path, monkeypatch):
    planned = []

    def plan_only(log, out, bases, dynamics, **_):
        planned.extend((s.base, s.dynamics) for s in comparing.plan_runs(bases, dynamics, 1, {}))
        raise KeyboardInterrupt

    monkeypatch.setattr(comparing, "compare", plan_only)
    words = [str(events) if word == "EVENTS" else word for word in line.split()]
    CliRunner().invoke(app, ["compare", *words, "--out", str(tmp_path / "out")])
    assert planned == [(b, d) for b in ("din", "dien") for d in ("none", "simple", "jump")]


def test_the_command_prints_a_table_or_json(finished, events, copied):
    options = ["--bases", "dnn", "--dynamics", "jump", "--seeds", "2", "--epochs", "1"]
    command = ["compare", str(events), "--out", str(copied), *options]
    printed = CliRunner().invoke(app, command).stdout
    assert str(finished[0].table()) in printed
    assert "RelaImpr is the paper's" in " ".join(printed.split())
    printed = CliRunner().invoke(app, [*command, "--json"]).stdout
    assert json.loads(printed) == json.loads((finished[1] / "results.json").read_bytes())
