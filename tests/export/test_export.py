"""Exports, scored by the example and compared with `Model.predict`."""

import json
import runpy
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
import pytest
import torch
from typer.testing import CliRunner

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.exporting import graph
from deeptimestream.network import Network
from deeptimestream.nn.custom import CustomModules
from deeptimestream.settings import Base, Dynamics, Fusion
from deeptimestream.units import DAY, SECOND

EXAMPLE = Path(__file__).parents[2] / "examples" / "score_onnx.py"
Scorer = runpy.run_path(str(EXAMPLE))["Scorer"]

END = 1_800_000_000
PROFILES = {
    f"user{n}": {"age": 20.5 + n, "likes": ["a", f"b{n % 3}"], "town": "xy"[n % 2]}
    for n in range(12)
}
CONTEXT = {"device": "phone", "volume": 3.3}
QUICK = [
    ("dnn", "none", "add", False),
    ("wide-deep", "simple", "concat", True),
    ("pnn", "fixed-step", "add", False),
    ("din", "jump", "add", True),
    ("dien", "neural", "concat", True),
]
ALL = list(product(get_args(Base), get_args(Dynamics)))
SLOW = [
    pytest.param(*pair, get_args(Fusion)[n // 2 % 2], bool(n % 2), marks=pytest.mark.slow)
    for n, pair in enumerate(ALL)
    if pair not in [case[:2] for case in QUICK]
]


@cache
def events():
    """Made-up events on the hour, so that some are tied."""
    random = np.random.default_rng(0)
    keys = sorted({tuple(row) for row in random.integers([12, 30, 200], size=(900, 3)).tolist()})
    return [
        {"user_id": f"user{user}", "item_id": f"i{item}", "timestamp": END - 3600 * hours}
        | {"category": f"c{item % 4}", "label": int(random.random() < 0.5)}
        | {"device": ["phone", "desk"][hours % 2], "volume": random.random() * 9}
        for user, item, hours in keys
    ]


@cache
def trained(rich):
    """A rich log has impressions, profiles, context and categories; a bare one has none."""
    table = pa.Table.from_pylist(events())
    users = pa.Table.from_pylist([{"user_id": user} | row for user, row in PROFILES.items()])
    if rich:
        log = dts.read_events(table, users=users, context=list(CONTEXT))
    else:
        log = dts.read_events(table.select(["user_id", "item_id", "timestamp"]))
    return dts.train(log, base="dnn", dynamics="none", epochs=0, progress=False)


def random_model(rich, own_base=None, **changes):
    """Random weights, so that every input moves the score."""
    model = trained(rich)
    settings = dts.Settings.of(max_history=12, **changes)
    torch.manual_seed(0)
    network = Network(
        settings, model.schema, model.vocabularies, model.network.span, CustomModules(own_base)
    )
    for weight in network.parameters():
        weight.data += torch.randn_like(weight) * 0.05
    for table in network.tables.values():
        table.weight.data *= 4
    return dts.Model(network.eval(), model.vocabularies, model.log, model.record)


def assert_example_agrees(model, folder, log=None):
    scorer, rich = Scorer(folder), model.schema.labelled
    items, context = [f"i{n}" for n in range(30)] + ["new"], CONTEXT if rich else {}
    settled = model.newest_event // SECOND + int(model.settings.feedback_delay)
    for user, time in product(["user0", "user7", "nobody"], [settled + 1, END + 9 * DAY // SECOND]):
        own = [
            (row["timestamp"], row["item_id"], row["label"] if rich else 1)
            for row in log or events()
            if row["user_id"] == user
        ]
        rows = [{"user_id": user, "item_id": item, "timestamp": time} | context for item in items]
        expected = model.predict(pa.Table.from_pylist(rows))
        scores = scorer.score(items, time, own, PROFILES.get(user), context)
        assert np.ptp(expected) > 2e-3
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("base", "dynamics", "fusion", "rich"), QUICK + SLOW)
def test_the_example_scores_as_predict_does(base, dynamics, fusion, rich, tmp_path):
    model = random_model(rich, base=base, dynamics=dynamics, fusion=fusion, feedback_delay="2h")
    assert dts.export(model, tmp_path / "out")["largest_difference"] < 1e-4
    assert_example_agrees(model, tmp_path / "out")


class MaxPool(torch.nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.head = torch.nn.Linear(2 * sizes.item + sizes.side, 1)

    def forward(self, history, mask, target, side):
        return self.head(torch.cat([(history * mask[..., None]).amax(1), target, side], dim=1))


def test_a_base_of_ones_own_exports(tmp_path):
    model = random_model(False, MaxPool, base="own", item_stream=False, fusion="concat")
    dts.export(model, tmp_path / "out")
    assert_example_agrees(model, tmp_path / "out")


class Branching(MaxPool):
    def forward(self, history, mask, target, side):
        return super().forward(history, mask, target if mask.any() else -target, side)


def test_a_base_that_cannot_be_traced_is_named(tmp_path):
    with pytest.raises(dts.InputError, match="Branching cannot be exported"):
        dts.export(random_model(False, Branching, base="own", dynamics="none"), tmp_path / "out")


def test_the_command_writes_a_folder_without_users_that_needs_no_torch(tmp_path):
    model, out, newer = random_model(False, base="dnn"), tmp_path / "out", tmp_path / "newer.csv"
    model.save(tmp_path / "model")
    newer.write_text(f"user_id,item_id,timestamp\nuser0,i1,{END + 50}\n")
    command = ["export", tmp_path / "model", "--out", out, "--events", newer, "--json"]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    assert json.loads(result.stdout)["newest_event"] == (END + 50) * SECOND
    log = [*events(), {"user_id": "user0", "item_id": "i1", "timestamp": END + 50}]
    assert_example_agrees(model.with_events(newer), out, log)
    for file in out.iterdir():
        assert b"user7" not in file.read_bytes()
        assert graph.__file__.encode() not in file.read_bytes()

    alone = "import runpy, sys; sys.modules.update(torch=None, deeptimestream=None, onnx=None);"
    script = f"{alone} runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    assert len(subprocess.check_output([sys.executable, "-c", script, out]).splitlines()) == 5


def test_a_graph_that_differs_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(graph.EqualWindows, "sum", lambda _, values: 2 * values.sum(0)[None])
    with pytest.raises(dts.InputError, match="is off by"):
        dts.export(random_model(False, base="dnn", dynamics="none"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dts.InputError, match="not ours to replace"):
        dts.export(trained(False), tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(dts.InputError, match=r'needs packages.*pip install "\.\[onnx\]"'):
        dts.export(trained(False), tmp_path / "out")
