"""Exports, scored by the example and compared with `Model.predict`."""

import json
import runpy
import subprocess
import sys
from functools import cache
from itertools import product, starmap
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import pyarrow as pa
import pytest
import torch
from export.runtimes import FAULTY, on_the_oldest_onnxruntime
from typer.testing import CliRunner

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.exporting import graph
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.custom import CustomModules
from deeptimestream.nn.network import Network
from deeptimestream.settings import Dynamics, Fusion
from deeptimestream.training.start import spec_for
from deeptimestream.units import SECOND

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
    ("dcn", "jump", "add", True),
    ("transformer", "jump", "add", False),
    ("own", "jump", "concat", False),
]
ALL = list(product(BASES, get_args(Dynamics)))
SLOW = [
    pytest.param((*pair, get_args(Fusion)[n // 2 % 2], bool(n % 2)), marks=pytest.mark.slow)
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
        settings,
        spec_for(model.dataset, settings),
        model.vocabularies,
        model.network.span,
        CustomModules(own_base),
    )
    for weight in network.parameters():
        weight.data += torch.randn_like(weight) * 0.05
    for table in network.embeddings.tables.values():
        table.weight.data *= 4
    return dts.Model(network.eval(), model.vocabularies, model.log, model.record)


def assert_example_agrees(model, folder, log=None, oldest=False):
    rich, requests, expected = model.schema.labelled, [], []
    items, context = [f"i{n}" for n in range(30)] + ["new"], CONTEXT if rich else {}
    settled = model.newest_event // SECOND + int(model.settings.feedback_delay)
    # 3,000 s is between 2^31 and 2^32 microseconds.
    times = [settled + 1, settled + 3000, END + 9 * 86_400]
    for user, time in product(["user0", "user7", "nobody", events()[-1]["user_id"]], times):
        own = [
            (
                row["timestamp"],
                row["item_id"],
                row["label"] if rich else 1,
                {name: row[name] for name in context},
            )
            for row in log or events()
            if row["user_id"] == user
        ]
        rows = [{"user_id": user, "item_id": item, "timestamp": time} | context for item in items]
        expected.append(model.predict(pa.Table.from_pylist(rows)))
        requests.append((items, time, own, PROFILES.get(user), context))
    if oldest:
        script = f"scorer = runpy.run_path({str(EXAMPLE)!r})['Scorer']({str(folder)!r})"
        scores = on_the_oldest_onnxruntime(f"{script}; run = scorer.score", requests)
    else:
        scores = list(starmap(Scorer(folder).score, requests))
    assert np.ptp(expected, axis=1).min() > 2e-3
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


class MaxPool(torch.nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.head = torch.nn.Linear(2 * sizes.item + sizes.side, 1)

    def forward(self, history, mask, target, side):
        return self.head(torch.cat([(history * mask[..., None]).amax(1), target, side], dim=1))


class LargeIntegers(MaxPool):
    def forward(self, history, mask, target, side):
        large = (mask.sum(1, keepdim=True) * torch.arange(3) << 29).clamp(min=1).amax(1)
        return super().forward(history, mask, target, side) + large[:, None] / 2**33


@pytest.fixture(scope="module", params=QUICK + SLOW, ids=lambda case: "-".join(map(str, case)))
def exported(request, tmp_path_factory):
    base, dynamics, fusion, rich = request.param
    settings = {"base": base, "dynamics": dynamics, "fusion": fusion, "feedback_delay": "10m"}
    if base == "own":
        settings |= {"own_base": LargeIntegers, "item_stream": False}
    model, folder = random_model(rich, **settings), tmp_path_factory.mktemp("export") / "out"
    assert dts.export(model, folder)["largest_difference"] < 1e-4
    return model, folder


@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])
def test_the_example_scores_as_predict_does(exported, oldest):
    assert_example_agrees(*exported, oldest=oldest)


def test_a_graph_has_only_what_onnxruntime_1_22_gets_right(exported):
    def int64_operators(graph):
        types = {
            each.name: each.type.tensor_type.elem_type
            for each in (*graph.value_info, *graph.output)
        }
        for node in graph.node:
            if node.op_type in FAULTY and types[node.output[0]] == onnx.TensorProto.INT64:
                yield node.op_type
            for attribute in node.attribute:
                yield from int64_operators(attribute.g)

    proto = onnx.shape_inference.infer_shapes(onnx.load(exported[1] / "model.onnx"))
    assert not list(int64_operators(proto.graph)) and not proto.functions
    assert [(each.domain, each.version) for each in proto.opset_import] == [("", 20)]
    assert proto.ir_version <= 10


def test_a_plain_log_keeps_the_inputs_and_the_output_of_format_1(exported):
    first = Scorer(Path(__file__).parents[1] / "stored/format1/export").about["inputs"]
    scorer = Scorer(exported[1])
    assert {given.name for given in scorer.session.get_inputs()} <= first.keys()
    assert [output.name for output in scorer.session.get_outputs()] == ["score"]
    assert scorer.vocabularies["versions"] == []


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
