"""Names as users have them, in any script and with any punctuation."""

import numpy as np
import pandas as pd
import pytest

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.reading import describe

TARGETS = ["购买/完成", "a, b"]


def events(size=1_500):
    random = np.random.default_rng(0)
    columns = {"user_id": random.integers(30, size=size), "item_id": random.integers(20, size=size)}
    return pd.DataFrame(columns | {"timestamp": 1_790_000_000 + 600 * np.arange(size)}), random


def test_such_names_pass_through_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows, random = events()
    rows["événement"] = random.choice([*TARGETS, "achète"], len(rows))
    rows["Gerät"] = random.choice(["Händy", "PC"], len(rows))
    rows[:1_200].to_csv("old.csv", index=False)
    rows[1_200:].to_csv("new.csv", index=False)
    pd.DataFrame({"item_id": range(20), "Größe": ["S", "M"] * 10}).to_csv("items.csv", index=False)
    options = ["--items", "items.csv", "--context", "Gerät", "--event-col", "événement"]
    options += [word for name in TARGETS for word in ("--target", name)]
    for command in (
        ["train", "old.csv", *options, "--epochs", "1", "--out", "model"],
        ["update", "model", "new.csv", "--out", "model"],
        ["predict", "model", "new.csv", "--out", "scores.csv"],
    ):
        assert not app(command, standalone_mode=False)
    assert "test, a, b" in capsys.readouterr().out
    scores = pd.read_csv("scores.csv")
    for name in TARGETS:
        expected = dts.load("model").predict("new.csv", target=name)
        assert scores[f"score_{name}"].to_numpy() == pytest.approx(expected)


def test_anonymous_impressions_of_one_moment_are_no_user_in_gauc():
    rows, random = events()
    rows = rows.assign(user_id=None, timestamp=rows.timestamp // 3600 * 3600)
    log = dts.read_events(rows.assign(label=random.integers(2, size=len(rows))))
    test = dts.train(log, epochs=1, progress=False).metrics["test"]
    assert (test["gauc"], test["gauc_users"]) == (None, 0)
    assert "--user-col" in dict(describe(log).lines())["Anonymous"]


def test_targets_that_label_nothing_are_counted():
    rows = events()[0].assign(event="shown")
    clicks = rows[:10].assign(event="click", timestamp=rows.timestamp[:10] + [5, 90] * 5)
    options = {"event_col": "event", "impression": "shown", "attribution_window": "1m"}
    log = dts.read_events(pd.concat([rows, clicks]), target="click", **options)
    assert dict(describe(log).lines())["Unattributed"].startswith("click 5,")
