"""Store what users keep, from simulated data, with the scores that it gives.

    python tests/stored/make.py tests/stored/formatN

Run it once, at the release that introduces format N. `format1` is from commit 66961b3.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv

import deeptimestream as dts
from deeptimestream.training.checkpoints import Checkpoints

LOGGED, LIVE = 900, 100
SMALL = {"embedding_size": 4, "max_history": 12, "epochs": 2, "refit": False, "progress": False}
MODELS = {
    "clicks": ("clicks", {}),
    "impressions": ("impressions", {"feedback_delay": "5m"}),
    "dnn": ("clicks", {"base": "dnn", "dynamics": "none", "protocol": "paper", "refit": True}),
    "pnn": ("impressions", {"base": "pnn", "dynamics": "neural", "fusion": "concat"}),
    "wide-deep": ("impressions", {"base": "wide-deep", "item_stream": False}),
    "dien": ("clicks", {"base": "dien", "dynamics": "fixed-step"}),
}
RESUMED = {"base": "dnn", **SMALL}


def write(rows, path):
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path)


def write_inputs(kind, folder):
    """The log, the live events that follow it, and candidates."""
    folder.mkdir(parents=True)
    impressions, random = kind == "impressions", np.random.default_rng(0)
    rows = dts.simulate(25, 30, events=LOGGED + LIVE, days=10, impressions=impressions).table()
    rows = [row | {"timestamp": int(row["timestamp"].timestamp())} for row in rows.to_pylist()]
    for number, row in enumerate(rows):
        if impressions:
            row["label"] |= int(random.random() < 0.2)
            row["device"] = str(random.choice(["phone", "desk", "tv"]))
        if number >= LOGGED and row["item_id"] == "i7":
            row["item_id"] = "new item"
    write(rows[:LOGGED] + rows[:5], folder / "events.csv")  # some rows twice
    write([row | {"event_id": f"e{n}"} for n, row in enumerate(rows[LOGGED:])], folder / "live.csv")
    context = {"device": "desk"} if impressions else {}
    candidates = [
        {"user_id": user, "item_id": item, "timestamp": time, **context}
        for time in (rows[LOGGED // 2]["timestamp"], rows[-1]["timestamp"] + 600)
        for user in (rows[0]["user_id"], rows[-1]["user_id"], "stranger")
        for item in ("i1", "i2", "i11", "i20", "new item", "never seen")
    ]
    write(candidates, folder / "candidates.csv")
    if not impressions:
        return dts.read_events(folder / "events.csv")
    items = [
        {"item_id": f"i{n}", "tags": f"a{n % 3}|b{n % 5}", "price": n + 0.5} for n in range(30)
    ]
    users = [{"user_id": f"u{n}", "age": 20 + n, "city": f"town{n % 3}"} for n in range(25)]
    write(items, folder / "items.csv")
    write(users, folder / "users.csv")
    tables = {name: folder / f"{name}.csv" for name in ("items", "users")}
    return dts.read_events(folder / "events.csv", context=["device"], **tables)


def interrupted(log, folder):
    """A run that stops in its second epoch."""
    save = Checkpoints.save

    def save_and_stop(self, state):
        save(self, state)
        if state.best is not None and state.position.rounds:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop):
        try:
            dts.train(log, run_folder=folder, checkpoint_every=3, **RESUMED)
        except KeyboardInterrupt:
            return dts.train(log, **RESUMED)


def write_shop(out):
    """A model and a server's state with every kind of mark, and their scores."""
    base = dts.simulate(25, 30, events=LOGGED + LIVE, days=15, impressions=True)
    planted = {"position_bias": 0.3, "keep_negatives": 0.5, "price_effect": 1, "vector_size": 3}
    shop = dts.Shop(base, funnel=True, outcomes=True, anonymous=0.1, **planted)
    older, newer = shop.table()[:-LIVE], shop.table()[-LIVE:]
    model = dts.train(dts.read_events(older, items=shop.items(), **shop.options), **SMALL)
    model.save(out / "model")
    (out / "model/report.html").unlink()
    with dts.LiveScorer(model, out / "state") as scorer:
        scorer.add(newer.to_pylist())
    rows = newer.select(["user_id", "item_id", "timestamp"])[-20:]
    scores = {f"score_{name}": each for name, each in model.predict_all(rows, newer).items()}
    pyarrow.csv.write_csv(pa.table(rows.to_pydict() | scores), out / "scores.csv")


def main(out):
    write_shop(out / "shop")
    logs = {kind: write_inputs(kind, out / "inputs" / kind) for kind in ("clicks", "impressions")}
    expected = {}
    for name, (kind, settings) in MODELS.items():
        inputs, model = out / "inputs" / kind, dts.train(logs[kind], **SMALL | settings)
        model.save(out / "models" / name)
        (out / "models" / name / "report.html").unlink()  # large, and never read back
        expected[name] = {
            "inputs": kind,
            "scores": model.predict(inputs / "candidates.csv").tolist(),
            "live": model.predict(inputs / "candidates.csv", inputs / "live.csv").tolist(),
        }

    dts.prepare(logs["clicks"], out / "prepared")
    indexed = dts.train(dts.read_events(out / "prepared"), **SMALL)
    assert indexed.metrics["test"] == dts.load(out / "models/clicks").metrics["test"]
    expected["checkpoint"] = interrupted(logs["impressions"], out / "checkpoint").metrics
    dts.export(out / "models/impressions", out / "export")

    live = pyarrow.csv.read_csv(out / "inputs/impressions/live.csv").to_pylist()
    with dts.LiveScorer(dts.load(out / "models/impressions"), out / "state") as scorer:
        scorer.add([row | {"label": 0} for row in live])
        scorer.add([row | {"timestamp": row["timestamp"] + 20} for row in live if row["label"]])
    (out / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    main(Path(sys.argv[1]))
