import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import deeptimestream as dts
from deeptimestream import disk
from deeptimestream.data.merge import merge_with_news

NAMES = ["user_id", "item_id", "timestamp", "label", "tab"]
JOBS = "3f2b8c1e-5d4a-4e6f-9a7b-0c1d2e3f4a5b", "9e8d7c6b-1a2b-4c3d-8e4f-5a6b7c8d9e0f"


def crowded(random, size):
    """Rows with so few users, items and times that many repeat."""
    columns = random.integers([4, 4, 6, 2, 99], size=(size, 5)).tolist()
    return [(str(u), str(i), 1_800_000_000 + t, label, f"t{c}") for u, i, t, label, c in columns]


def table(rows):
    return pa.table(list(map(list, zip(*rows, strict=True))), NAMES)


def rows_of(log):
    ids = log.user_ids.take(log.user).to_pylist(), log.item_ids.take(log.item).to_pylist()
    columns = *ids, (log.time // 10**6).tolist(), log.label.tolist(), log.context["tab"].to_pylist()
    return list(zip(*columns, strict=True))


def last_word(files):
    later = [{row[:3] for rows in files[n + 1 :] for row in rows} for n in range(len(files))]
    return [
        row for rows, keys in zip(files, later, strict=True) for row in rows if row[:3] not in keys
    ]


@pytest.fixture(params=["in memory", "in blocks"])
def random(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(disk, "LARGE", 0)
        monkeypatch.setattr(disk, "BLOCK", 7)
    return np.random.default_rng(0)


def test_new_events_replace_old_ones_and_are_news_unless_the_label_was_known(random):
    for _ in range(5):
        old, new = crowded(random, 80), crowded(random, 40)
        merged, news = merge_with_news(
            *(dts.read_events(table(r), context="tab") for r in (old, new))
        )
        assert rows_of(merged) == last_word([old, new])
        known = {row[:4] for row in old}
        assert news[-len(new) :].tolist() == [row[:4] not in known for row in new]
        assert not news[: -len(new)].any()


def counted_once(files):
    """Each key's rows from the last file with a click on it, or else from the last with it."""
    speaker = {row[:3]: n for n, rows in enumerate(files) for row in rows}
    speaker |= {row[:3]: n for n, rows in enumerate(files) for row in rows if row[3]}
    return [row for n, rows in enumerate(files) for row in rows if speaker[row[:3]] == n]


@pytest.fixture(scope="module")
def model():
    rows = table(crowded(np.random.default_rng(1), 200))
    rows = rows.set_column(2, "timestamp", [1_700_000_000 + np.arange(200)])
    return dts.train(dts.read_events(rows, context="tab"), base="dnn", epochs=0, progress=False)


def test_overlapping_files_count_once_whether_named_or_in_a_folder(model, random, tmp_path):
    files, folder = [crowded(random, 40) for _ in range(3)], tmp_path / "files"
    folder.mkdir()
    paths = [folder / f"{name}.parquet" for name in "abc"]
    for rows, path in zip(files, paths, strict=True):
        pq.write_table(table(rows), path)
    dts.prepare(dts.read_events(paths[0], context="tab"), tmp_path / "prepared")
    for source in folder, paths, [paths[0], *paths], [tmp_path / "prepared", *paths[1:]]:
        assert rows_of(model.read(source, overlapping=True)) == counted_once(files)
    log = model.read(folder, overlapping=True)
    assert len(log) + log.schema.repeated_rows == len(model.read(folder)) == 120


def test_the_parts_of_one_spark_job_do_not_replace_one_another(model, random, tmp_path):
    jobs = [[crowded(random, 30) for _ in range(2)] for _ in JOBS]
    for job, parts in zip(JOBS, jobs, strict=True):
        for number, rows in enumerate(parts):
            pq.write_table(table(rows), tmp_path / f"part-{number:05}-{job}-c000.snappy.parquet")
    expected = counted_once([first + second for first, second in jobs])
    assert rows_of(model.read(tmp_path, overlapping=True)) == expected


@pytest.mark.parametrize("names", [None, "part-{i}.parquet"])
def test_the_partitions_of_one_table_do_not_replace_one_another(model, random, tmp_path, names):
    rows = crowded(random, 60)
    pq.write_to_dataset(table(rows), tmp_path, partition_cols=["tab"], basename_template=names)
    assert sorted(rows_of(model.read(tmp_path, overlapping=True))) == sorted(rows)
