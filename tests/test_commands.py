"""The command line, from a file of events to scores."""

import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from tiny import T0, random_model, world

import deeptimestream as dts
from deeptimestream.cli import main
from deeptimestream.log.files import load_log
from deeptimestream.model.folder import FORMAT, MARKER
from deeptimestream.storage.outputs import locked
from deeptimestream.units import DAY, SECOND

HEADER = "user_id,item_id,timestamp"
LATER = (T0 + 21 * DAY) // SECOND
TRAIN = "train events.csv --epochs 1 --no-refit"


class Result(NamedTuple):
    code: int
    out: str
    err: str


def run(line, *more):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["dts", *line.split(), *more]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return Result(stopped.value.code, out.getvalue(), err.getvalue())


def succeed(line, *more):
    result = run(line, *more)
    assert result.code == 0, result.err
    return result


def assert_refused(line, cause):
    code, out, err = run(line)
    assert (code, out) == (2, "")
    assert err.count("Error") == 1
    assert cause in err[err.index("Error") :]


def write(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    rows = (f"{e['user_id']},{e['item_id']},{e['timestamp'] // SECOND}" for e in world().events)
    write(folder / "events.csv", HEADER, *rows)
    write(folder / "rows.csv", HEADER, f"u2,i1,{LATER}", f"007,7,{LATER}", f"u1,i2,{LATER - 9}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, succeed(f"{TRAIN} --out model --json")


@pytest.fixture(autouse=True)
def own_copy(first_run, tmp_path, monkeypatch):
    shutil.copytree(first_run[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("deeptimestream.reports.model_report.model_report", lambda *_: "")


def test_train_writes_the_model_folder_and_nothing_else(first_run):
    metrics = json.loads(Path("model/metrics.json").read_text())
    assert json.loads(first_run[1].out) == metrics
    assert set(metrics["test"]) >= {"gauc", "auc", "log_loss", "rows"}
    assert set(metrics["train"]) >= {"samples", "seconds", "prepare_seconds", "resumed_at_step"}
    predictions = pq.read_table("model/test_predictions.parquet")
    assert predictions.column_names == ["user_id", "item_id", "timestamp", "label", "score"]
    assert len(predictions) == metrics["test"]["rows"]
    assert f"{metrics['test']['gauc']:.4f}" in Path("model/report.html").read_text(encoding="utf-8")
    assert "learned from events up to 2027-01-" in first_run[1].err
    assert sorted(path.name for path in Path().iterdir()) == ["events.csv", "model", "rows.csv"]


def test_the_dates_of_the_split_are_shown_where_they_apply(first_run):
    split = json.loads(succeed("inspect events.csv --json").out)["split"]
    valid_from, test_from = (datetime.fromisoformat(split[f"{p}_from"]) for p in ("valid", "test"))
    record = dts.load("model").record
    assert record.learned_until < valid_from.timestamp() * SECOND < record.held_out_from
    assert record.held_out_from == test_from.timestamp() * SECOND
    assert f"test from {test_from:%Y-%m-%d %H:%M}" in first_run[1].err
    assert "test from" not in succeed(f"{TRAIN} --out other --split last").err


def test_the_demo_replaces_its_own_files_and_no_others(monkeypatch):
    small = partial(dts.simulate, users=30, items=40, events=600)
    monkeypatch.setattr("deeptimestream.simulation.simulator.simulate", small)
    write("simulated_events.csv", "mine")
    before = contents(".")
    assert_refused("demo --out .", "simulated_events.csv")
    assert contents(".") == before
    Path("simulated_events.csv").unlink()
    assert_refused("demo --out .", MARKER)

    assert "Time adds" in succeed("demo").out
    results = json.loads(succeed("demo --json").out)
    again = json.loads(succeed("evaluate demo/model demo/simulated_events.csv --json").out)
    assert again == pytest.approx(results["DIN + time stream"])
    succeed(f"{TRAIN} --out demo/model")
    assert_refused("demo", MARKER)


def test_evaluate_repeats_the_test_metrics(first_run):
    expected = json.loads(first_run[1].out)["test"]
    assert json.loads(succeed("evaluate model events.csv --json").out) == pytest.approx(expected)
    table = succeed("evaluate model events.csv").out
    assert f"{expected['gauc']:.4f}" in table
    assert "not click rates" in table


@pytest.mark.parametrize(
    ("name", "read"), [("out.csv", pyarrow.csv.read_csv), ("out.parquet", pq.read_table)]
)
def test_predict_writes_the_same_rows_in_the_same_order_with_a_score(name, read):
    assert json.loads(succeed(f"predict model rows.csv --out {name} --json").out)["rows"] == 3
    written = read(name).to_pydict()
    assert list(written) == [*HEADER.split(","), "score"]
    assert (written["user_id"], written["item_id"]) == (["u2", "007", "u1"], ["i1", "7", "i2"])
    np.testing.assert_allclose(written["score"], dts.load("model").predict("rows.csv"))


def test_newer_events_reach_only_the_rows_that_come_after_them():
    write("newer.csv", HEADER, f"u2,i1,{LATER - 5}", f"u1,i2,{LATER - 9}")
    succeed("predict model rows.csv --out new.parquet --events newer.csv")
    old, new = dts.load("model").predict("rows.csv"), pq.read_table("new.parquet")["score"]
    assert new[0].as_py() != pytest.approx(old[0])
    assert new[2].as_py() == pytest.approx(old[2])


def test_rank_prints_the_best_items():
    expected = dts.load("model").rank("u1", at="2027-01-22 21:00", top=3)
    found = json.loads(succeed("rank model --user u1 --top 3 --json --at", "2027-01-22 21:00").out)
    assert list(zip(found["items"], found["scores"], strict=True)) == expected
    stranger = succeed("rank model --user nobody")
    assert len(stranger.out.splitlines()) == 10
    assert "unknown user" in stranger.err


def test_context_is_named_in_any_letter_case_and_spacing():
    model = random_model(world(rich=True).log)
    ranking = model.rank("u1", context={"device": "tv"})
    assert model.rank("u1", context={" Device": "tv"}) == ranking != model.rank("u1")


def test_options_win_over_the_config_file():
    write("run.toml", 'base = "pnn"', "max-history = 7", "seed = 3", 'feedback_delay = "5m"')
    succeed(f"{TRAIN} --out other --config run.toml --seed 4 --no-item-stream")
    chosen = {"base": "pnn", "max_history": 7, "feedback_delay": 300, "item_stream": False}
    assert dts.load("other").settings == dts.Settings(epochs=1, seed=4, **chosen)


def test_init_from_takes_a_base_models_folder():
    alone = succeed(f"{TRAIN} --out alone --base dnn --dynamics none --json")
    wrapped = succeed("train events.csv --out wrapped --init-from alone --epochs 0 --json")
    assert json.loads(wrapped.out)["test"] == pytest.approx(json.loads(alone.out)["test"])
    assert dts.load("wrapped").settings.dynamics == "jump"


def test_python_m_is_the_same_command():
    command = [sys.executable, "-m", "deeptimestream", "train", "events.csv", "--out", "other"]
    done = subprocess.run([*command, "--epochs", "-1"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: epochs = -1")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "empty"),
        (["user_id,timestamp", f"u1,{LATER}"], "item"),
        ([f"{HEADER},label", f"u1,i1,{LATER},1", f"u1,i2,{LATER},maybe"], "maybe"),
        ([HEADER, f"u1,i1,{LATER}", "u1,i2,soon"], "soon"),
        ([HEADER, *(f"u{n},i{n},{LATER + n}" for n in range(50))], "more events"),
    ],
)
def test_a_bad_log_is_refused_and_the_old_model_stays_whole(lines, cause):
    write("bad.csv", *lines)
    before = contents(".")
    assert_refused("train bad.csv --out model", cause)
    assert contents(".") == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train absent.csv --out other", "absent.csv"),
        (f"{TRAIN} --out other --base mlp", "mlp"),
        (f"{TRAIN} --out other --max-history 0", "max_history"),
        (f"{TRAIN} --out other --feedback-delay soon", "feedback_delay"),
        (f"{TRAIN} --out other --device tpu", "tpu"),
        (f"{TRAIN} --out other --protocol paper --negatives concurrent", "--negatives"),
        (f"{TRAIN} --out other --config absent.toml", "absent.toml"),
        (f"{TRAIN} --out other --config events.csv", "TOML"),
        (f"{TRAIN} --out other --init-from absent", "not a model folder"),
        (f"{TRAIN} --out other --init-from model --base dnn", "--base"),
        (f"{TRAIN} --out other --init-from model --dynamics neural", "jump"),
        (f"{TRAIN} --out model --learning-rate 1e30", "finite"),
        (f"{TRAIN} --out events.csv", "not ours to replace"),
        (f"{TRAIN} --out .", "not ours to replace"),
        (f"{TRAIN} --out model/log", "not ours to replace"),
        (f"{TRAIN} --out events.csv/model", "Cannot write"),
        ("demo --out events.csv", "Cannot write"),
        ("evaluate absent events.csv", "not a model folder"),
        ("evaluate model absent.csv", "absent.csv"),
        ("predict model absent.csv --out out.csv", "absent.csv"),
        ("predict model rows.csv --out out.txt", ".parquet"),
        ("predict model rows.csv --out rows.csv", "an input"),
        ("predict model rows.csv --events events.csv --out ./events.csv", "an input"),
        ("predict model rows.csv --events . --out events.csv", "an input"),
        ("predict model rows.csv --out model/curves.csv", "among the files"),
        ("predict model rows.csv --out model/log/new.parquet", "among the files"),
        ("update model model/test_predictions.parquet --out model", "an input"),
        (f"{TRAIN} --items model/log/items.parquet --out model", "an input"),
        (f"{TRAIN} --out model/log/inner", "among the files"),
        (f"{TRAIN} --out other --tensorboard other/board", "--tensorboard"),
        ("export model --out model/log/onnx", "among the files"),
        ("rank model --user u1 --at soon", "soon"),
        ("rank model --user u1 --context device=tv", "device"),
        ("rank model --user u1 --context device", "NAME=VALUE"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_and_changes_no_file(line, cause):
    before = contents(".")
    assert_refused(line, cause)
    assert contents(".") == before


@pytest.mark.parametrize("key", ["epocs", "cls", "device"])
def test_an_unknown_key_in_the_config_file_is_refused(key):
    write("run.toml", f"{key} = 1")
    assert_refused(f"{TRAIN} --out other --config run.toml", repr(key))


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("deeptimestream.exporting.folder.find_spec", lambda _: None)
    assert_refused("export model --out exported", 'pip install ".[onnx]"')


def test_a_full_disk_leaves_the_old_model_whole(monkeypatch):
    before = contents("model")
    monkeypatch.setattr(
        "deeptimestream.model.folder.save_log", mock.Mock(side_effect=OSError("full"))
    )
    assert_refused(f"{TRAIN} --out model --seed 1", "full")
    assert contents("model") == before
    assert list(Path().glob(".*")) == []


def test_a_new_model_replaces_the_old_and_keeps_the_users_notes():
    write("model/notes.txt", "mine")
    succeed(f"{TRAIN} --out model --seed 1")
    assert dts.load("model").settings.seed == 1
    assert Path("model/notes.txt").read_text() == "mine\n"


def test_a_model_never_inherits_the_test_predictions_of_the_one_it_replaces():
    model = dts.load("model")
    model.test_predictions = None
    model.save("model")
    assert dts.load("model").test_predictions is None


@pytest.mark.parametrize("damage", ["cut short", "missing"])
@pytest.mark.parametrize(
    "name",
    [MARKER, "weights.safetensors", "vocabularies.parquet", "log/item.npy", "log/schema.json"],
)
def test_a_damaged_model_folder_is_refused(name, damage):
    file = Path("model", name)
    file.write_bytes(file.read_bytes()[:-9])
    if damage == "missing":
        file.unlink()
    assert_refused("rank model --user u1", "damaged" if Path("model", MARKER).exists() else MARKER)


def test_a_model_folder_of_a_newer_format_asks_for_an_upgrade():
    write(Path("model", MARKER), json.dumps({"format": FORMAT + 1, "layout": "unheard of"}))
    assert_refused("rank model --user u1", "Upgrade")


def modes(folder):
    return {path: path.stat().st_mode & 0o777 for path in (Path(folder), *Path(folder).rglob("*"))}


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_a_new_model_follows_the_umask(umask):
    before = os.umask(umask)
    try:
        dts.load("model").save("other")
    finally:
        os.umask(before)
    for path, mode in modes("other").items():
        assert mode == (0o777 if path.is_dir() else 0o666) & ~umask


def test_a_private_model_and_private_scores_stay_private():
    write("scores.csv", "old")
    subprocess.run(["chmod", "-R", "go-rwx", "model", "scores.csv"], check=True)
    before = modes(".")
    succeed("update model rows.csv --out model")
    succeed("predict model rows.csv --out scores.csv")
    assert modes(".") == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("target", ["rows.csv", "model/vocabularies.parquet"])
def test_an_input_is_known_under_any_name(link, target):
    link(target, "link.csv")
    before = contents(".")
    assert_refused("predict model rows.csv --out link.csv", "Choose another")
    assert contents(".") == before


def test_scores_may_be_kept_beside_a_models_files_and_written_through_a_link():
    Path("link.csv").symlink_to("model/scores")
    succeed("predict model rows.csv --out link.csv")
    succeed("predict model rows.csv --out link.csv")
    assert Path("link.csv").is_symlink()
    assert len(Path("model/scores").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    "line",
    [
        "update model absent.csv --out model",
        "train absent.csv --out new",
        "prepare absent.csv --out new",
        "compare absent.csv --out new",
        "export absent --out new",
        "datasets absent --out new",
        "predict absent absent.csv --out new.csv",
        "events absent --out new.csv",
    ],
)
def test_a_second_writer_is_refused_before_it_reads_anything(line):
    with locked(Path(line.split()[-1])), ThreadPoolExecutor() as other:
        other.submit(assert_refused, line, "in use").result()


def test_a_save_never_undoes_another_writers_update():
    write("theirs.csv", HEADER, f"u3,i3,{LATER}")
    loaded = dts.load("model")
    ours = dts.update(loaded, "rows.csv", progress=False)
    succeed("update model theirs.csv --out model")
    Path("link").symlink_to("model")
    for stale in (loaded, loaded.with_events("rows.csv"), ours):
        with pytest.raises(dts.InputError, match="replaced since"):
            stale.save("link")
    ours.save("elsewhere")

    model = dts.load("model")
    for _ in range(2):
        model = dts.update(model, "rows.csv", progress=False)
        model.save("model")
    assert len(dts.load("model").log) == len(loaded.log) + 4
    assert "versions" not in Path("model", MARKER).read_text()


def test_a_load_that_a_save_overtakes_gives_the_new_model(monkeypatch):
    newer = dts.load("model").with_events("rows.csv")

    def save_first(*arguments):
        monkeypatch.setattr("deeptimestream.model.folder.load_log", load_log)
        log = load_log(*arguments)
        newer.save("model")
        return log

    monkeypatch.setattr("deeptimestream.model.folder.load_log", save_first)
    assert len(dts.load("model").log) == len(newer.log)


def test_the_working_directory_can_be_the_output(monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    succeed("train ../events.csv --epochs 1 --out .")
    succeed("update . ../rows.csv --out .")
    assert sorted(path.name for path in Path().iterdir()) == sorted(
        path.name for path in Path("../model").iterdir()
    )


def test_a_mount_point_in_a_read_only_folder_can_be_the_output():
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    Path("root/out").mkdir(parents=True)
    mounts = "mount --bind root root; mount -o remount,ro,bind root; mount --bind model root/out"
    update = f"{sys.executable} -m deeptimestream update root/out rows.csv --out root/out"
    subprocess.run([*private, "sh", "-ec", f"{mounts}; {update}"], check=True)
    assert dts.load("model").metrics["update"]["new_events"] == 3


def test_control_characters_are_spelled_out_and_json_stays_exact():
    odd = "\x1b[31mx\x07\x9b2J\u202e"
    text = Path("events.csv").read_text().replace(",i1,", f',"i{odd}\ni",')
    Path("odd.csv").write_text(text, encoding="utf-8")
    Path("wide.csv").write_text(f"{HEADER},a{odd}\nu,i,{LATER},1\n", encoding="utf-8")
    Path("bad.csv").write_text(f"user_id,a{odd}\nu,i\n", encoding="utf-8")
    random_model(dts.read_events("odd.csv")).save("odd")
    rank = "rank odd --user u1 --top 99"
    for line in (rank, "inspect wide.csv", "inspect wide.csv --json", "inspect bad.csv"):
        _, out, err = run(line)
        assert not set(out + err) & set("\x1b\x07\x9b\u202e")
        assert "[31mx" in out + err
    items = json.loads(succeed(f"{rank} --json").out)["items"]
    assert f"i{odd}\ni" in items
    assert len(succeed(rank).out.splitlines()) == len(items)
