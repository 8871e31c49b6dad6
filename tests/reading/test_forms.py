"""Any log, written in any form, reads back the same."""

import bz2
import gzip
import json
import lzma
import random
import zipfile
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from reading.helpers import HEADER, T0, csv_text, events, items_of, rows_of
from tiny import is_mapped

from deeptimestream.errors import InputError
from deeptimestream.reading import read_candidates, read_events
from deeptimestream.reading.passthrough import rows_as_given

IDS = ["007", "7", "Søren", "Zoë €", "a,b;c", 'say "hi"', "NA", "-5", "16777217", "x|y", "1e3"]
TIMES = [
    lambda t: int(t.timestamp()),
    lambda t: int(t.timestamp()) * 10**3,
    lambda t: int(t.timestamp()) * 10**6,
    lambda t: str(int(t.timestamp()) * 10**9),
    lambda t: f"{t.timestamp():.3f}",
    lambda t: t.isoformat(),
    lambda t: t.astimezone(timezone(timedelta(hours=5.5))).isoformat(),
    *(
        lambda t, form=form: t.strftime(form)
        for form in [
            "%Y-%m-%d %H:%M:%S",
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y/%m/%d %H:%M:%S",
            "%d/%m/%Y %H:%M:%S",
            "%m/%d/%y %I:%M:%S %p",
            "%d.%m.%Y %H:%M:%S",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%Y%m%d%H%M%S",
        ]
    ),
]
LABELS = [(0, 1), (False, True), ("no", "Yes"), ("FALSE", "TRUE"), ("0.0", "1.0")]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def save(rng, stem, header, rows):
    """Write a table in a form chosen at random."""
    respell = rng.choice([str, str.upper, lambda name: f" {name.replace('_', ' ').title()} "])
    order = rng.sample(range(len(header)), len(header))
    header, *rows = [[row[i] for i in order] for row in [list(map(respell, header)), *rows]]
    form = rng.choice([".csv"] * 5 + [".jsonl", ".parquet", ".xlsx"])
    above = rng.choice([[], [["Export of 1 February"], []], [["Report", "user activity"]]])
    if form == ".parquet":
        path = stem.with_suffix(form)
        pq.write_table(
            pa.Table.from_pylist([dict(zip(header, r, strict=True)) for r in rows]), path
        )
        return path
    if form == ".xlsx":
        with xlsxwriter.Workbook(path := stem.with_suffix(form)) as book:
            tab = book.add_worksheet()
            for number, row in enumerate([*above, header, [], *rows]):
                tab.write_row(number, 0, row)
        return path
    if form == ".jsonl":
        records = (dict(zip(header, row, strict=True)) for row in rows)
        text = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    else:
        mark = rng.choice(".,")
        rows = [[str(c).replace(".", mark) if type(c) is float else c for c in r] for r in rows]
        rows.insert(rng.randrange(len(rows)), rng.choice([[], [""] * len(header), [" "]]))
        text = csv_text(
            [*above, header, *rows],
            delimiter=rng.choice(",;\t|"),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([0, 1]),
        )
    ending = rng.choice(list(COMPRESSORS))
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    path = stem.with_name(stem.name + form + ending)
    path.write_bytes(COMPRESSORS[ending](text.encode(encoding)))
    return path


@pytest.mark.parametrize("seed", range(60))
def test_any_form_reads_back_the_same(seed, tmp_path):
    rng = random.Random(seed)
    truth = [
        (
            rng.choice(IDS),
            rng.choice(IDS),
            (T0 + rng.randrange(60 * 86_400)) * 10**6,
            rng.randrange(2),
            rng.randrange(10**5) / 100,
        )
        for _ in range(40)
    ]
    items = {
        item: {"category": rng.choice(["Café", "Toys"]), "price": i + 0.25, "tags": ["a", str(i)]}
        for i, item in enumerate(IDS)
    }
    spell, labels = rng.choice(TIMES), rng.choice(LABELS)
    header = ["user_id", "item_id", "timestamp", "label", "bid"]
    rows = [
        [user, item, spell(datetime.fromtimestamp(time // 10**6, UTC)), labels[label], bid]
        for user, item, time, label, bid in truth
    ]
    files = [
        save(rng, tmp_path / "a", header, rows[:25]),
        save(rng, tmp_path / "b", header, rows[25:]),
    ]
    side = [[item, a["category"], a["price"], "|".join(a["tags"])] for item, a in items.items()]
    side = save(rng, tmp_path / "items", ["item_id", "category", "price", "tags"], side)

    log = read_events(files, items=side, context=["bid"])
    given, candidates = rows_as_given(files, log.schema), read_candidates(files, log.schema)

    assert rows_of(log) == truth
    assert items_of(log) == items
    assert log.item_ids.to_pylist() == sorted(IDS, key=str.encode)
    assert rows_of(candidates) == [(*row[:3], row[4]) for row in truth]
    assert given.shape == (40, 5)


@pytest.mark.parametrize(
    "convert",
    [
        pa.table,
        pd.DataFrame,
        pl.DataFrame,
        lambda table: pd.DataFrame(table).set_index("user_id"),
        lambda table: pd.DataFrame(table).astype({"user_id": "category", "item_id": float}),
        lambda table: pl.DataFrame(table).cast({"user_id": pl.Categorical}),
        lambda table: pa.table(table).to_pylist(),
        lambda table: {name: np.array(column) for name, column in table.items()},
        lambda table: table | {"item_id": [1, "2", 16_777_217.0]},
    ],
)
def test_tables_in_memory(convert):
    log = read_events(convert(events(item_id=[1, 2, 16_777_217], click=[True, False, True])))
    assert rows_of(log) == [
        ("u0", "1", T0 * 10**6, 1),
        ("u1", "2", (T0 + 1) * 10**6, 0),
        ("u0", "16777217", (T0 + 2) * 10**6, 1),
    ]


def test_an_id_is_the_same_as_an_integer_a_float_and_text(write, tmp_path):
    pq.write_table(pa.table(events(user_id=[7])), tmp_path / "a.parquet")
    floats = write(f"{HEADER}\n7.0,j,{T0}\n", "floats.csv")
    text = write(f"{HEADER}\n7,i,{T0}\n007,i,{T0}\n")
    log = read_events([tmp_path / "a.parquet", floats, text])
    assert [row[0] for row in rows_of(log)] == ["7", "7", "7", "007"]


def test_a_folder_as_spark_writes_it(write, tmp_path):
    for part, (device, time) in enumerate([("a%20b", T0), ("__HIVE_DEFAULT_PARTITION__", T0 + 1)]):
        path = write(b"", f"log/day={part}/device={device}/part-0.snappy.parquet")
        table = pa.table(events(timestamp=pa.array([time], pa.timestamp("s"))))
        pq.write_table(table, path, use_deprecated_int96_timestamps=True)
    write(b"", "log/_SUCCESS")
    write(b"junk", "log/_temporary/part-0.parquet")
    log = read_events(tmp_path / "log", context=["device"], no_label=True)
    assert [row[2:] for row in rows_of(log)] == [(T0 * 10**6, "a b"), ((T0 + 1) * 10**6, None)]


def test_a_folder_holds_the_same_log_as_memory(tmp_path):
    rng = np.random.default_rng(0)
    n = 300_000  # more than one batch
    table = {
        "user": rng.integers(5_000, size=n),
        "item": rng.integers(50_000, size=n),
        "time": T0 + rng.integers(10**6, size=n),
        "label": rng.integers(2, size=n),
        "tab": rng.integers(3, size=n),
    }
    log = read_events(table, context="tab", folder=tmp_path, memory_limit="200MB")

    assert all(is_mapped(a) for a in (log.user, log.item, log.time, log.label))
    read = [log.user_ids.take(log.user), log.item_ids.take(log.item), log.context["tab"]]
    for name, column in zip(["user", "item", "tab"], read, strict=True):
        np.testing.assert_array_equal(column.cast(pa.int64()), table[name])
    np.testing.assert_array_equal(log.time, table["time"] * 10**6)
    np.testing.assert_array_equal(log.label, table["label"])
    assert not list(tmp_path.iterdir())


def test_names_are_never_sql_or_patterns(write):
    odd = "x\"); DROP TABLE events; --'"
    path = write(csv_text([[odd, "item", "ts", "row"], ["u", "i", T0, "a"]]), "it's [*].csv")
    write(f"{HEADER}\nother,i,{T0}\n", "it's *.csv")
    assert rows_of(read_events(path, user_col=odd, context=["row"])) == [
        ("u", "i", T0 * 10**6, "a")
    ]


@pytest.mark.parametrize("header", ["user;item;ts;Price, net", 'user,item,ts,"Price; net"'])
def test_a_name_may_hold_another_delimiter(header, write):
    path = write(f"{header}\n" + header[4].join(["u", "i", str(T0), "2.5"]))
    assert read_events(path, context=["price_net"]).context.to_pylist() == [{"price_net": 2.5}]


def test_decimal_columns_read_as_their_numbers():
    def decimals(*numbers):
        return pa.array(map(Decimal, numbers), pa.decimal128(38, 9))

    table = events(user_id=decimals(0, 10), label=decimals(0, 1), timestamp=decimals(T0, T0))
    log = read_events(table | {"price": decimals(0, "2.5")}, context=["price"])
    assert rows_of(log) == [("0", "i0", T0 * 10**6, 0, 0), ("10", "i1", T0 * 10**6, 1, 2.5)]


@pytest.mark.parametrize("levels", [["user_id"], ["user_id", "item_id"], ["item_id", "user_id"]])
def test_an_index_may_repeat_a_column(levels):
    frame = pd.DataFrame(events()).set_index(levels, drop=False).drop(columns=levels[1:])
    assert rows_of(read_events(frame)) == rows_of(read_events(events()))


def test_polars_columns_can_be_filtered(tmp_path):
    table = events(event=["view", "buy"], tags=[["a"], ["b"]], more=[{"a": "b"}] * 2)
    frame = pl.DataFrame(table)
    pq.write_table(pa.table(frame), tmp_path / "a.parquet")
    for source in frame, frame.cast({"item_id": pl.Categorical}), tmp_path / "a.parquet":
        log = read_events(source, keep_if="event = view", context=["tags", "more"])
        assert rows_of(log) == [("u0", "i0", T0 * 10**6, ["a"], '{"a": "b"}')]


@pytest.mark.parametrize("name", ["events.csv.zip", "archive.zip"])
def test_a_zip_of_one_file(name, tmp_path):
    with zipfile.ZipFile(path := tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("events.csv", f"{HEADER}\nu,i,{T0}\n")
        archive.writestr("__MACOSX/._events.csv", "")
        archive.extract("events.csv", tmp_path)
    assert rows_of(read_events(path)) == rows_of(read_events(tmp_path)) == [("u", "i", T0 * 10**6)]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("items.csv", "")
    with pytest.raises(InputError, match=r"archive of 2 files\. Unpack"):
        read_events(path)


def test_a_wide_header_is_read_whole(write):
    names = [f"{'a long name ' * 8}{n}" for n in range(1_900)]
    path = write(csv_text([["A", "title"], [*names, *HEADER.split(",")], [*names, "u", "i", T0]]))
    assert rows_of(read_events(path, no_label=True)) == [("u", "i", T0 * 10**6)]
