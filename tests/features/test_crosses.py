"""`--counts`, and what a log of ever new items gets by default."""

import random

import numpy as np
import pytest
from oracle import Oracle
from tiny import T0, World, event, logits, random_model, table, world
from typer.testing import CliRunner

import deeptimestream as dts
from deeptimestream.cli import app
from deeptimestream.units import DAY, MINUTE

QUICK = {"base": "dnn", "epochs": 3, "refit": False, "progress": False}


def added(model):
    usual = random_model(model.log, counts="none").spec.counters
    return list(dict.fromkeys(each.keys for each in model.spec.counters if each not in usual))


def test_named_counters_are_read_as_a_plain_computation_reads_them():
    made = world(rich=True)
    model = random_model(made.log, counts=["Device + user_id", "item:price", "city+item", "user"])
    assert added(model) == [("user", "context:device"), ("item:price",), ("item", "user:city")]
    rows = [made.row(f"u{n}", f"i{2 * n}", T0 + 15 * DAY) for n in range(13)]
    np.testing.assert_allclose(
        logits(model, rows), list(map(Oracle(model, made).logit, rows)), atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"counts": "brand"}, "'brand', which the model does not read. It has: user, item"),
        ({"counts": "user+"}, "'', which the model"),
        ({"counts": "user+item+device"}, "3 keys"),
        ({"counts": "city", "dynamics": "neural"}, "only --dynamics jump"),
        ({"counts": "item+device", "item_stream": False}, "needs the key user"),
    ],
)
def test_counts_that_cannot_be_kept_are_refused(settings, message):
    with pytest.raises(dts.InputError, match=message):
        dts.train(world(rich=True).log, **QUICK | settings)


def test_a_count_by_user_and_context_finds_where_each_user_clicks():
    rng, rows = random.Random(0), []
    for step in range(8_000):
        user, place = rng.randrange(100), rng.randrange(2)
        label = int(rng.random() < (0.7 if (user + place) % 2 else 0.1))
        rows.append(
            event(f"u{user}", f"i{step % 20}", T0 + step * MINUTE, place="ab"[place], label=label)
        )
    log = dts.read_events(table(rows), context=["place"])
    without, crossed = (dts.train(log, counts=counts, **QUICK) for counts in ("auto", "user+place"))
    assert crossed.metrics["test"]["auc"] > 0.75 > 0.6 > without.metrics["test"]["auc"]


def test_news_is_counted_by_author_and_a_steady_catalogue_is_not():
    rng, rows = random.Random(0), []
    for step in range(3_000):
        story = step // 20 + rng.randrange(3)
        more = {
            "device": "ab"[step % 2],
            "author": f"a{story % 9}",
            "category": f"c{story % 2}",
            "label": int(rng.random() < 0.3),
        }
        rows.append(event(f"u{rng.randrange(30)}", f"s{story}", T0 + step * MINUTE, **more))
    log = dts.read_events(table(rows), context=["device"], item_columns=["author", "category"])
    model = dts.train(log, **QUICK)
    assert added(model) == [("item:author",), ("user", "item:author")]
    steady = random_model(World([row | {"item_id": row["author"]} for row in rows]).log)
    assert not added(steady)


def test_the_option_adds_up_and_passes_to_a_model_that_starts_from_this_one(tmp_path):
    table(world(rich=True).events).to_pandas().to_csv(
        events := tmp_path / "events.csv", index=False
    )
    options = "--context device --counts user+device --counts item+device --test-from 2027-01-15"
    command = ["train", str(events), "--out", str(tmp_path / "model"), *options.split()]
    assert CliRunner().invoke(app, [*command, "--epochs=0"]).exit_code == 0
    model = dts.train(events, init_from=tmp_path / "model", epochs=0, progress=False)
    assert added(model) == [("user", "context:device"), ("item", "context:device")]
    assert model.record.held_out_from == dts.load(tmp_path / "model").record.held_out_from > T0
