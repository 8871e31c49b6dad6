import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from training.processes import run

import deeptimestream as dts

QUICK = {"base": "dnn", "epochs": 2, "refit": False, "progress": False}


def events(**options):
    table = dts.simulate(users=80, items=120, events=3_000, **options).table()
    return table[:2_000], table[2_000:]


def same_weights(ours, theirs):
    ours, theirs = ours.network.state_dict(), theirs.network.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.fixture(scope="module", params=[False, True], ids=["clicks", "impressions"])
def days(request):
    old, new = events(impressions=request.param)
    return dts.train(old, **QUICK), old, new


def test_the_old_model_is_measured_first_and_left_as_it_was(days):
    model, _, new = days
    expected = model.evaluate(new)
    updated = dts.update(model, new, progress=False)
    assert updated.metrics["update"]["before"] == pytest.approx(expected, abs=1e-5)
    assert model.evaluate(new) == expected
    assert updated.record.learned_until == updated.newest_event > model.newest_event
    assert updated.network.span == model.network.span


def test_new_items_get_rows_of_their_own_and_old_rows_stay_in_place(days):
    model, old, new = days
    updated = dts.update(model, new, progress=False)
    before, after = (
        m.vocabularies["item_id"].fields[0].values.to_pylist() for m in (model, updated)
    )
    assert after[: len(before)] == before
    assert set(after) == {*old["item_id"].to_pylist(), *new["item_id"].to_pylist()} > set(before)
    assert (
        len(updated.network.embeddings.tables["item_id"].weight[1 + len(before) :].unique(dim=0))
        > 1
    )


def test_overlapping_files_count_once(days, tmp_path):
    model, old, new = days
    model.save(tmp_path / "model")
    pq.write_table(pa.concat_tables([old[-300:], new[:600]]), tmp_path / "a.parquet")
    pq.write_table(new[400:], tmp_path / "b.parquet")
    files = sorted(tmp_path.glob("*.parquet"))
    output = run("update", tmp_path / "model", *files, "--out", tmp_path / "model", "--json").stdout
    done, updated = json.loads(output)["update"], dts.load(tmp_path / "model")
    assert (done["new_events"], done["repeated_events"], len(updated.log)) == (1_000, 500, 3_000)
    assert same_weights(updated, dts.update(model, new, progress=False))

    again = dts.update(updated, files, progress=False)
    assert again.metrics["update"] == {"new_events": 0, "repeated_events": 1_500, "before": None}
    assert same_weights(again, updated)


def test_a_late_click_replaces_its_impression_and_is_learned():
    old, _ = events(impressions=True)
    model = dts.train(old, **QUICK | {"refit": True})
    click = old.filter(pc.field("label") == 0)[:1].drop_columns("label")
    updated = dts.update(model, click.append_column("label", [[1]]), progress=False)
    assert (len(updated.log), updated.log.label.sum()) == (len(old), model.log.label.sum() + 1)
    assert not same_weights(updated, model)


@pytest.mark.parametrize("settings", [{}, {"split": "last"}, {"protocol": "paper"}])
def test_a_refit_is_halfway_to_an_update_with_nothing_new(settings):
    old, _ = events()
    tested, refitted = (dts.train(old, **QUICK | settings | {"refit": r}) for r in (False, True))
    updated = dts.update(tested, old[:0], progress=False)
    first, halfway, last = (
        m.network.base.head.layers[0].weight for m in (tested, refitted, updated)
    )
    assert not torch.equal(first, last)
    torch.testing.assert_close(halfway, (first + last) / 2)


def test_a_change_of_taste_is_learned():
    random = np.random.default_rng(0)

    def day(number, liked):
        item = random.integers(20, size=2_000)
        columns = {"user_id": random.integers(50, size=2_000), "item_id": item}
        times = 1_800_000_000 + 86_400 * number + 40 * np.arange(2_000)
        return columns | {"timestamp": times, "label": np.isin(item, liked).astype(int)}

    model = dts.train(day(0, [0, 1, 2]), dynamics="none", **QUICK)
    updated = dts.update(model, day(1, [0, 1, 2, 3, 4, 5, 6, 7]), progress=False)
    tomorrow = day(2, [0, 1, 2, 3, 4, 5, 6, 7])
    assert updated.evaluate(tomorrow)["auc"] > 0.99 > 0.9 > model.evaluate(tomorrow)["auc"]


def test_the_learning_rate_is_the_models_own_unless_one_is_given(days):
    model, _, new = days
    default, own, lower = (
        dts.update(model, new[:200], learning_rate=rate, progress=False)
        for rate in (None, model.settings.learning_rate, 0.001)
    )
    assert same_weights(default, own)
    assert not same_weights(default, lower)


def test_the_index_of_an_update_gives_the_scores_of_a_fresh_one(days):
    model, _, new = days
    updated = dts.update(model, new[:200], progress=False)
    assert "dataset" in vars(updated)
    np.testing.assert_array_equal(updated.predict(new), updated.predict(new, events=new[:0]))


def test_an_update_that_diverges_is_refused(days):
    model, _, new = days
    with pytest.raises(dts.InputError, match="diverged"):
        dts.update(model, new, learning_rate=1, progress=False)
