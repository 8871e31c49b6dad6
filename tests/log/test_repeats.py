from collections import Counter
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import deeptimestream as dts
from deeptimestream.log.merge import merge_logs
from deeptimestream.storage import disk

NAMES = ["user_id", "item_id", "timestamp", "label", "tab"]
JOBS = "3f2b8c1e-5d4a-4e6f-9a7b-0c1d2e3f4a5b", "9e8d7c6b-1a2b-4c3d-8e4f-5a6b7c8d9e0f"


def crowded(random, size, step):
    """Rows with so few users, items and times that many repeat."""
    columns = random.integers([4, 4, 10, 2, 99], size=(size, 5)).tolist()
    return [
        (str(u), str(i), 1_800_000_000 + t * step, label, f"t{c}") for u, i, t, label, c in columns
    ]


def table(rows):
    return pa.table(list(map(list, zip(*rows, strict=True))), NAMES)


def rows_of(log):
    ids = log.user_ids.take(log.user).to_pylist(), log.item_ids.take(log.item).to_pylist()
    columns = *ids, (log.time // 10**6).tolist(), log.label.tolist(), log.context["tab"].to_pylist()
    return list(zip(*columns, strict=True))


def counted_once(files, count_copies):
    """Each key's labels: the most rows and the most clicks that any one file gives it."""
    files = files if count_copies else [[row] for rows in files for row in rows]
    shown, clicks = Counter(), Counter()
    for rows in files:
        shown |= Counter(row[:3] for row in rows)
        clicks |= Counter(row[:3] for row in rows if row[3])
    return sorted((*key, int(n < clicks[key])) for key in shown for n in range(shown[key]))


def events_of(log):
    return sorted(row[:4] for row in rows_of(log))


@pytest.fixture(params=["in memory", "in blocks"])
def random(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(disk, "LARGE", 0)
        monkeypatch.setattr(disk, "BLOCK", 7)
    return np.random.default_rng(0)


@pytest.mark.parametrize("step", [1, 3600], ids=["seconds", "hours"])
def test_a_merge_keeps_the_old_events_adds_the_new_and_loses_no_click(random, step):
    for _ in range(5):
        files = crowded(random, 80, step), crowded(random, 40, step)
        old, new = (dts.read_events(table(rows), context="tab") for rows in files)
        merged = merge_logs(old, new)
        assert events_of(merged.log) == counted_once(files, step > 1)
        assert set(rows_of(merged.log)) <= {*files[0], *files[1]}  # each with its own context
        added = Counter(events_of(merged.log)) - Counter(events_of(old))
        assert Counter(row[:4] for row in rows_of(merged.log)[merged.kept.sum() :]) == added
        given = [row[:3] for row in compress(rows_of(merged.log), merged.given)]
        assert set(given) == {row[:3] for row in files[1]}


@pytest.fixture(scope="module")
def model():
    """Of a log in whole hours with identical rows, so that copies count."""
    rows = table(crowded(np.random.default_rng(1), 400, 3600))
    return dts.train(dts.read_events(rows, context="tab"), base="dnn", epochs=0, progress=False)


def test_overlapping_files_count_once_whether_named_or_in_a_folder(model, random, tmp_path):
    files, folder = [crowded(random, 40, 3600) for _ in range(3)], tmp_path / "files"
    folder.mkdir()
    paths = [folder / f"{name}.parquet" for name in "abc"]
    for rows, path in zip(files, paths, strict=True):
        pq.write_table(table(rows), path)
    dts.prepare(dts.read_events(paths[0], context="tab"), tmp_path / "prepared")
    for source in folder, paths, [paths[0], *paths], [tmp_path / "prepared", *paths[1:]]:
        assert events_of(model.read(source)) == counted_once(files, True)
    log = model.read(folder)
    assert len(log) + log.schema.repeated_rows == 120
    assert events_of(dts.read_events(folder, context="tab")) == events_of(log)


def test_the_parts_of_one_spark_job_are_one_file(model, random, tmp_path):
    jobs = [[crowded(random, 30, 3600) for _ in range(2)] for _ in JOBS]
    for job, parts in zip(JOBS, jobs, strict=True):
        for number, rows in enumerate(parts):
            pq.write_table(table(rows), tmp_path / f"part-{number:05}-{job}-c000.snappy.parquet")
    expected = counted_once([first + second for first, second in jobs], True)
    assert events_of(model.read(tmp_path)) == expected


@pytest.mark.parametrize("names", [None, "part-{i}.parquet"])
def test_so_are_the_partitions_of_one_table(model, random, tmp_path, names):
    rows = crowded(random, 60, 3600)
    pq.write_to_dataset(table(rows), tmp_path, partition_cols=["tab"], basename_template=names)
    assert sorted(rows_of(model.read(tmp_path))) == sorted(rows)
