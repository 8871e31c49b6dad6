import copy
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import is_mapped
from training.processes import run, write_log

import deeptimestream as dts
from deeptimestream.features import counter, vocabulary
from deeptimestream.reading import sources
from deeptimestream.reading.formats import parquet
from deeptimestream.sampling import sampler
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST, TRAIN
from deeptimestream.storage import disk, index
from deeptimestream.storage.arrays import save_array
from deeptimestream.training.start import spec_for

QUICK = {"base": "dnn", "epochs": 1, "progress": False}


def test_a_sort_on_disk_is_the_stable_sort(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    keys = random.integers(9, size=50_000, dtype=np.int32), random.integers(-99, 99, 50_000) << 50
    monkeypatch.setattr(disk, "_SORT_BYTES", 10**6)
    monkeypatch.delattr(disk, "stable_order")
    with disk.scratch(tmp_path / "out", "200MB"):
        order = disk.store_for(50_000).order(*keys)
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
        measured = model.evaluate(table[1_000:])
        return model.test_predictions, updated.predict(table[-50:]), measured, updated.log

    expected = train_and_update()
    monkeypatch.setattr(disk, "LARGE", 10)
    monkeypatch.setattr(disk, "BLOCK", 333)
    monkeypatch.setattr(vocabulary, "_FIT_ROWS", 333)
    tested, predicted, measured, log = train_and_update()
    assert tested.drop_columns("score") == expected[0].drop_columns("score")
    assert tested["score"].to_numpy() == pytest.approx(expected[0]["score"].to_numpy(), abs=1e-6)
    assert predicted == pytest.approx(expected[1], abs=1e-6)
    assert measured == pytest.approx(expected[2], abs=1e-5)
    assert is_mapped(log.time)


def forbid_indexing(monkeypatch):
    monkeypatch.delattr(disk.DiskStore, "order")
    monkeypatch.delattr(counter, "_fill_checkpoints")


@pytest.mark.parametrize("impressions", [False, True])
def test_a_prepared_log_and_its_model_are_indexed_once(tmp_path, monkeypatch, impressions):
    world = dts.simulate(users=60, items=40, events=2_000, impressions=impressions)
    events, prepared, rows = tmp_path / "events", tmp_path / "prepared", world.table()[-50:]
    world.write_parquet(events)
    run("prepare", events, "--out", prepared)
    expected = dts.train(events, **QUICK)
    scores = expected.predict(rows)

    forbid_indexing(monkeypatch)
    model = dts.train(prepared, **QUICK)
    assert model.test_predictions == expected.test_predictions
    model.save(tmp_path / "model")
    loaded = dts.load(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")  # as an update in place does to a model that is in use
    assert np.array_equal(loaded.predict(rows), scores)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    run("prepare", write_log(folder / "events"), "--out", folder / "prepared")
    return folder / "events", folder / "prepared"


@pytest.mark.parametrize("settings", [{"protocol": "paper"}, {"split": "last"}])
def test_the_index_of_a_default_run_misleads_no_other(prepared, settings):
    from_files, from_index = (dts.train(log, **QUICK | settings) for log in prepared)
    assert from_index.test_predictions == from_files.test_predictions


def test_a_changed_log_leaves_its_index_behind(prepared):
    log = dts.read_events(prepared[1])
    assert log.index
    assert not replace(log, time=log.time[::-1]).index


def test_options_for_reading_are_refused_for_a_prepared_log(prepared):
    with pytest.raises(dts.InputError, match="Give --no-label to `dts prepare`"):
        dts.read_events(prepared[1], no_label=True)
    with pytest.raises(dts.InputError, match="the other files"):
        dts.read_events(prepared)


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + b"?", lambda data: data[:200]])
def test_a_damaged_index_is_refused_and_can_be_deleted(prepared, tmp_path, damage):
    twin = shutil.copytree(prepared[1], tmp_path / "copy")
    column = twin / "log" / "index" / "0-1.npy"
    column.write_bytes(damage(column.read_bytes()))
    with pytest.raises(dts.InputError, match="index is damaged"):
        dts.train(twin, **QUICK)
    shutil.rmtree(column.parent)
    assert (
        dts.train(twin, **QUICK).metrics["test"] == dts.train(prepared[1], **QUICK).metrics["test"]
    )


def test_an_index_that_another_model_left_behind_is_passed_over(prepared, tmp_path):
    dts.train(prepared[1], **QUICK).save(tmp_path / "deployed")
    other = dts.train(dts.simulate(users=120, items=60, events=4_000, seed=1).log, **QUICK)
    other.save(tmp_path / "other")
    shutil.copytree(tmp_path / "other", tmp_path / "deployed", dirs_exist_ok=True)
    assert dts.load(tmp_path / "deployed").rank("u1") == other.rank("u1")


def test_a_loaded_model_can_be_copied_and_reads_its_predictions_when_asked(prepared, tmp_path):
    model = dts.train(prepared[1], **QUICK)
    model.save(tmp_path / "model")
    loaded = dts.load(tmp_path / "model")
    for twin in copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)):
        assert twin.rank("u1") == model.rank("u1")
        assert twin.test_predictions == model.test_predictions

    with (tmp_path / "model" / "test_predictions.parquet").open("r+b") as file:
        file.write(b"?" * 400)
    with pytest.raises(dts.InputError, match="parquet is damaged"):
        dts.load(tmp_path / "model").save(tmp_path / "again")


def test_an_index_of_another_format_is_passed_over(prepared, monkeypatch):
    monkeypatch.setattr(index, "FORMAT", index.FORMAT + 1)
    assert not dts.read_events(prepared[1]).index


def test_large_files_are_read_on_disk(prepared, monkeypatch):
    model = dts.train(prepared[0], **QUICK)
    assert not is_mapped(model.log.time)
    monkeypatch.setattr(sources, "LARGE_BYTES", 0)
    for log in dts.read_events(prepared[0]), model.read(prepared[0]):
        assert is_mapped(log.time)
        assert np.array_equal(log.time, model.log.time)


def test_an_epoch_reads_a_window_of_the_log_at_a_time_however_few_its_events(monkeypatch):
    monkeypatch.setattr(sampler, "WINDOW", 5_000)
    monkeypatch.setattr(sampler, "BLOCKS_A_WINDOW", 5)
    log = dts.simulate(users=2_000, items=40, events=50_000).log
    dataset = Dataset(log, dts.Settings())
    for part in TRAIN, TEST:  # most events, and a few of each user's
        made = sampler.BatchSampler(
            dataset, dataset.settings, spec_for(dataset, dataset.settings), dataset.events(part)
        )
        order = np.concatenate(made.epoch(1))
        assert sorted(order) == list(range(len(order)))
        pages = np.unique(made.events[made.starts[order[: len(order) // 10]]] // 100)
        assert len(pages) < 0.2 * len(log) / 100
        assert np.ptp(pages) > 0.3 * len(log) / 100


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named():
    with pytest.raises(OSError, match="No space left"):
        save_array(Path("/dev/full"), np.zeros(100_000))


def test_blocks_that_would_not_fit_the_first_ones_type_are_refused():
    with pytest.raises(TypeError, match="int32"):
        disk.DiskStore().join([[np.zeros(3, np.int32)], [np.zeros(3, np.int64)]])


def test_a_few_values_are_found_among_many():
    random = np.random.default_rng(0)
    known = random.permutation(20_000).astype(str).tolist()
    values = [None, *random.integers(25_000, size=300).astype(str).tolist()]
    places = {name: place for place, name in enumerate(known)}
    found = vocabulary.positions_in(pa.array(known), pa.array(values))
    assert found.dtype == np.int32
    assert found.tolist() == [places.get(value, -1) for value in values]


def test_a_large_file_of_candidates_is_scored_in_blocks(tmp_path, monkeypatch):
    table = dts.simulate(users=60, items=40, events=1_000).table()
    model, rows = dts.train(table, **QUICK), table.take(np.random.default_rng(0).permutation(900))
    model.save(tmp_path / "model")
    expected = model.predict(rows)
    monkeypatch.setattr(sources, "LARGE_BYTES", 0)
    monkeypatch.setattr(disk, "LARGE", 0)
    monkeypatch.setattr(disk, "BLOCK", 333)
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
    assert scored["score"].to_numpy() == pytest.approx(expected, abs=1e-6)

    items = pa.array([*rows["item_id"].to_pylist()[:-1], None])
    pq.write_table(rows.set_column(1, "item_id", items), tmp_path / "in.parquet")
    with pytest.raises(dts.InputError, match=r"in\.parquet, row 900"):
        run(*command)
    assert pq.read_table(tmp_path / "o.parquet") == scored


def test_a_memory_limit_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(dts.InputError, match="such as 2GB"):
        run("train", "events.csv", "--out", tmp_path / "model", "--memory-limit", "lots")
    assert not list(tmp_path.iterdir())
