import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from training.processes import run, write_log

import deeptimestream as dts
from deeptimestream import candidates, disk
from deeptimestream.data import vocabulary
from deeptimestream.reading import parquet

QUICK = {"base": "dnn", "epochs": 1, "progress": False}


def test_a_sort_on_disk_is_the_stable_sort(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    keys = random.integers(9, size=50_000, dtype=np.int32), random.integers(-99, 99, 50_000) << 50
    monkeypatch.setattr(disk, "_SORT_BYTES", 10**6)
    monkeypatch.delattr(disk, "stable_order")
    with disk.scratch(tmp_path / "out", "200MB"):
        order = disk.keeper_for(50_000).order(*keys)
    assert np.array_equal(order, np.lexsort(keys[::-1]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("impressions", "settings"),
    [(True, {}), (False, {"protocol": "paper"}), (False, {"negatives": "concurrent"})],
)
def test_working_in_blocks_on_disk_changes_nothing(tmp_path, monkeypatch, impressions, settings):
    table = dts.simulate(users=60, items=40, events=2_000, impressions=impressions).table()
    table = table.append_column("tags", [[["a", "b", "c"][: n % 4] for n in range(2_000)]])

    def train_and_update():
        model = dts.train(dts.read_events(table[:1_500], context=["tags"]), **QUICK | settings)
        model.save(tmp_path / "model")
        updated = dts.update(tmp_path / "model", table[1_400:], progress=False)
        return model.test_predictions, updated.predict(table[-50:]), updated.log

    expected = train_and_update()
    monkeypatch.setattr(disk, "LARGE", 10)
    monkeypatch.setattr(disk, "BLOCK", 333)
    monkeypatch.setattr(vocabulary, "_FIT_ROWS", 333)
    tested, predicted, log = train_and_update()
    assert tested.drop_columns("score") == expected[0].drop_columns("score")
    assert tested["score"].to_numpy() == pytest.approx(expected[0]["score"].to_numpy(), abs=1e-6)
    assert predicted == pytest.approx(expected[1], abs=1e-6)
    assert disk._is_mapped(log.time)


def test_a_prepared_log_trains_the_same_model_and_sorts_nothing(tmp_path, monkeypatch):
    events, prepared = write_log(tmp_path / "events"), tmp_path / "prepared"
    run("prepare", events, "--out", prepared)
    expected = dts.train(events, **QUICK).test_predictions
    monkeypatch.delattr(disk, "stable_order")
    assert dts.train(prepared, **QUICK).test_predictions == expected

    with pytest.raises(dts.InputError, match="Give --no-label to `dts prepare`"):
        dts.read_events(prepared, no_label=True)
    with pytest.raises(dts.InputError, match="the other files"):
        dts.read_events([events, prepared])
    next(prepared.glob("orders/*")).write_bytes(b"")
    with pytest.raises(dts.InputError, match="damaged"):
        dts.read_events(prepared)


def test_a_large_file_of_candidates_is_scored_in_blocks(tmp_path, monkeypatch):
    table = dts.simulate(users=60, items=40, events=1_000).table()
    model, rows = dts.train(table, **QUICK), table.take(np.random.default_rng(0).permutation(900))
    model.save(tmp_path / "model")
    monkeypatch.setattr(candidates, "WHOLE_UP_TO", 0)
    monkeypatch.setattr(parquet, "BATCH_ROWS", 400)
    command = (
        "predict",
        tmp_path / "model",
        tmp_path / "in.parquet",
        "--out",
        tmp_path / "o.parquet",
    )
    pq.write_table(rows, tmp_path / "in.parquet")
    run(*command)
    scored = pq.read_table(tmp_path / "o.parquet")
    assert scored.drop_columns("score") == rows
    assert scored["score"].to_numpy() == pytest.approx(model.predict(rows), abs=1e-6)

    users = pa.array([*rows["user_id"].to_pylist()[:-1], None])
    pq.write_table(rows.set_column(0, "user_id", users), tmp_path / "in.parquet")
    with pytest.raises(dts.InputError, match=r"in\.parquet, after row 800: .* row 100"):
        run(*command)
    assert pq.read_table(tmp_path / "o.parquet") == scored


def test_a_memory_limit_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(dts.InputError, match="such as 2GB"):
        run("train", "events.csv", "--out", tmp_path / "model", "--memory-limit", "lots")
    assert not list(tmp_path.iterdir())
