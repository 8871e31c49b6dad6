import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import deeptimestream as dts
from deeptimestream import disk
from deeptimestream.data.merge import merge_with_news
from deeptimestream.reading import read_more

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


def test_of_overlapping_files_the_last_counts_whether_named_or_in_a_folder(random, tmp_path):
    files, paths = (
        [crowded(random, 40) for _ in range(3)],
        [tmp_path / f"{n}.parquet" for n in "abc"],
    )
    for rows, path in zip(files, paths, strict=True):
        pq.write_table(table(rows), path)
    schema = dts.read_events(paths, context="tab").schema
    for source in tmp_path, paths, [paths[0], *paths]:
        assert rows_of(read_more(source, schema, overlapping=True)) == last_word(files)
    assert len(read_more(tmp_path, schema)) == 120


def test_the_parts_of_one_spark_job_do_not_replace_one_another(random, tmp_path):
    jobs = [[crowded(random, 30) for _ in range(2)] for _ in JOBS]
    for job, parts in zip(JOBS, jobs, strict=True):
        for number, rows in enumerate(parts):
            pq.write_table(table(rows), tmp_path / f"part-{number:05}-{job}-c000.snappy.parquet")
    log = read_more(tmp_path, dts.read_events(tmp_path, context="tab").schema, overlapping=True)
    assert rows_of(log) == last_word([first + second for first, second in jobs])
