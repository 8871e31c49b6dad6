"""The commands and ways of training, on a log that has everything."""

import json
import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from marks.logs import CUT, QUICK, assert_same, item_table, table, world_of
from torch import nn
from training.processes import free_port, run, scores, start

import deeptimestream as dts
from deeptimestream.storage import disk
from deeptimestream.training.checkpoints import Checkpoints

READING = (
    "--event-col=event --target=click --target=buy --impression=shown --outcome=amount "
    "--weight-col=w --position-col=slot --context=bid"
)
SMALL = ["--base=din", "--epochs=1", "--no-refit"]


def answer(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ads = tmp_path_factory.mktemp("ads"), world_of("ads")
    for name in "old", "new", "candidates":
        pyarrow.csv.write_csv(table(getattr(ads, name)), folder / f"{name}.csv")
    pq.write_table(table(item_table()), folder / "items.parquet")
    run("train", *log_in(folder), *SMALL, "--out", folder / "model")
    return folder


def log_in(folder):
    return folder / "old.csv", "--items", folder / "items.parquet", *READING.split()


def test_inspect_counts_what_the_file_holds(ads, folder):
    found, shown = answer("inspect", *log_in(folder)), [r for r in ads.old if r["event"] == "shown"]
    events = [row["event"].lower() for row in ads.old]
    assert found["types"] == {name: events.count(name) for name in set(events)}
    assert found["anonymous"] == sum(row["user_id"] is None for row in ads.old)
    end = ads.old[-1]["timestamp"]
    assert found["open_impressions"] == sum(row["timestamp"] > end - 3600 for row in shown)
    assert found["changing"].keys() == {"price", "category"}
    assert found["leak"] is None
    text = run("inspect", *log_in(folder)).stdout
    for words in "by weight", "within 1 h", "Anonymous", "Still open", "vector: title", "amount":
        assert words in text


def test_inspect_suggests_the_options_for_a_column_of_types(folder):
    text = run("inspect", folder / "old.csv").stdout
    assert "--event-col event --target click --impression shown" in text


def test_files_a_prepared_log_and_python_train_the_same_model(ads, folder, tmp_path):
    assert answer("prepare", *log_in(folder), "--out", tmp_path / "log")["events"] == len(ads.old)
    model = dts.train(tmp_path / "log", base="din", **QUICK)
    assert_same(model.test_predictions["score"], scores(folder / "model"))
    assert_same(ads.trained.test_predictions["score"], scores(folder / "model"))


def test_evaluate_repeats_the_test_and_foretells_the_update(folder, tmp_path):
    model = folder / "model"
    tested = json.loads((model / "metrics.json").read_text())["test"]
    assert {"auc", "buy/auc", "with_position/auc"} <= tested.keys()
    assert answer("evaluate", model, folder / "old.csv") == pytest.approx(tested, abs=1e-6)
    assert "buy" in run("evaluate", model, folder / "new.csv", "--frozen").stdout
    update = answer("update", model, folder / "new.csv", "--out", tmp_path / "new")["update"]
    assert (update["new_events"], update["repeated_events"]) == (len(world_of("ads").new), 0)
    again = answer("update", tmp_path / "new", folder / "new.csv", "--out", tmp_path / "again")
    assert again["update"] == {
        "new_events": 0,
        "repeated_events": update["new_events"],
        "before": None,
    }


def test_predict_and_rank_give_each_objective(ads, folder, tmp_path):
    model, out = folder / "model", tmp_path / "scores.parquet"
    run("predict", model, folder / "candidates.csv", "--events", folder / "new.csv", "--out", out)
    written, expected = pq.read_table(out), ads.predict(table(ads.new), model=dts.load(model))
    assert written.column_names == [*ads.fields, "score", "score_click", "score_buy"]
    assert_same(np.column_stack(written.columns[-3:]), expected[:, [0, 0, 1]])

    best = answer("rank", model, "--user=u1", f"--at={CUT}", "--target=buy", "--context=bid=0.5")
    rows = [{"user_id": "u1", "item_id": i, "timestamp": CUT, "bid": 0.5} for i in best["items"]]
    assert_same(best["scores"], sorted(dts.load(model).predict(rows, target="buy"), reverse=True))


@pytest.mark.parametrize("kind", ["ads", "shop"])
def test_compare_tests_on_the_rows_of_train(kind, tmp_path):
    world = world_of(kind)
    options = {"bases": world.settings["base"], "dynamics": "jump", "seeds": 1, "epochs": 1}
    results = dts.compare(world.read(world.old), tmp_path, progress=False, **options).results
    assert results[-1].test["auc"] == pytest.approx(world.trained.metrics["test"]["auc"], abs=1e-4)


def test_a_saved_model_has_its_report_and_its_scores(world, tmp_path, recwarn):
    world.model.save(tmp_path / "model")
    assert not [each for each in recwarn if each.category is RuntimeWarning]
    assert_same(world.predict(table(world.new), model=dts.load(tmp_path / "model")), world.expected)


def test_init_from_starts_with_the_same_scores(world):
    options = {"init_from": world.model, "epochs": 0, "refit": False, "progress": False}
    started = dts.train(table(world.rows), **options)
    assert_same(world.predict(None, model=started), world.expected)


def test_a_log_read_on_its_own_takes_the_models_codes(ads):
    """It lacks a position, so its own codes differ."""
    rows = [row for row in ads.new if row.get("slot") != 0]
    log = dts.read_events(
        table(rows), **ads.options | {"items": None, "item_columns": ["price", "category"]}
    )
    last = [row | {"timestamp": ads.new[-1]["timestamp"] + 1} for row in ads.candidates[:4]]
    assert np.array_equal(
        ads.model.read(log).marks, ads.model.read(table(rows)).marks, equal_nan=True
    )
    assert_same(ads.predict(log, last), ads.predict(table(rows), last))


def test_split_last_tests_each_users_last_sample(world):
    model = dts.train(
        world.read(world.old),
        split="last",
        leak_check=False,
        **QUICK | world.settings | {"refit": True},
    )
    tested = model.test_predictions.to_pylist()
    assert (
        len({(row["user_id"], row["timestamp"]) for row in tested})
        == len({row["user_id"] for row in tested})
        > 15
    )
    assert model.learned_until == model.newest_event


class Pool(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.head = nn.Linear(sizes.item, 1)

    def forward(self, history, mask, target, side):
        return self.head(history.sum(1) + target)


def test_a_base_of_ones_own_gets_a_head_for_each_objective(ads):
    model = dts.train(ads.read(ads.old), base=Pool, **QUICK)
    click, buy = ads.predict(None, model=model).T
    assert click.mean() > buy.mean()


def test_a_stopped_run_resumes_to_the_same_scores(ads, tmp_path, monkeypatch):
    def save_and_stop(checkpoints, state):
        monkeypatch.undo()
        checkpoints.save(state)
        raise KeyboardInterrupt

    log = ads.read(ads.old)
    options = QUICK | ads.settings | {"run_folder": tmp_path, "checkpoint_every": 3, "resume": True}
    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        dts.train(log, **options)
    resumed = dts.train(log, **options)
    assert resumed.metrics["train"]["resumed_at_step"] > 0
    assert resumed.test_predictions == ads.trained.test_predictions


def test_working_in_blocks_on_disk_changes_nothing(world, tmp_path, monkeypatch):
    def updated(model):
        return world.predict(None, model=dts.update(model, table(world.new), progress=False))

    tested, expected = world.trained.metrics["test"], updated(world.trained)
    monkeypatch.setattr(disk, "LARGE", 10)
    monkeypatch.setattr(disk, "BLOCK", 333)
    log = dts.read_events(table(world.old), folder=tmp_path, **world.options)
    dts.prepare(log, tmp_path / "log")
    model = dts.train(tmp_path / "log", **QUICK | world.settings)
    shutil.rmtree(tmp_path / "log")
    assert model.metrics["test"] == pytest.approx(tested, abs=1e-5)
    assert_same(updated(model), expected)


def test_two_processes_train_and_test_on_the_same_rows(folder, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    process = start(
        *("train", *log_in(folder), *SMALL, "--out", tmp_path / "model", "--json"),
        launcher=[*torchrun, f"--master-port={free_port()}"],
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    together, alone = json.loads(output), dts.load(folder / "model").metrics
    assert together["train"]["samples"] == alone["train"]["samples"]
    measured = dts.load(tmp_path / "model").evaluate(folder / "old.csv")
    assert measured == pytest.approx(together["test"], abs=1e-5)


@pytest.mark.parametrize("kind", ["ads", "shop"])
def test_a_log_with_no_users_trains_and_serves(kind):
    world = world_of(kind)
    old, new, asked = (
        table(rows).drop_columns("user_id") for rows in (world.old, world.new, world.candidates)
    )
    model = dts.train(dts.read_events(old, no_user=True, **world.options), base="dnn", **QUICK)
    with dts.LiveScorer(model) as scorer:
        scorer.add(new.to_pylist())
        assert_same(world.live(scorer)[:, 0], model.predict(asked, new))
        assert_same(model.predict(asked, scorer.events()), model.predict(asked, new))
