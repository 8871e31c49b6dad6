"""Files as people save them give the log that clean ones do."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from marks.logs import T0, assert_same, table

import deeptimestream as dts

EVENTS = {
    "user_id": ["a", None, "b", "a"],
    "item_id": ["x", "x", "y", "y"],
    "timestamp": [T0 + n for n in range(4)],
    "event": ["shown", "shown", "shown", "click"],
    "w": [2.5, 1.125, None, 1.0],
    "slot": [1, 2, 1, None],
    "amount": [None, 0.5, None, 12.375],
    "liked": [False, None, False, True],
}
OPTIONS = {"event_col": "event", "target": "click", "impression": "shown", "weight_col": "w"}
OPTIONS |= {"position_col": "slot", "outcome": ["amount", "liked"]}
MARKS = [
    [1, 2.5, 0, np.nan, 0],
    [1, 1.125, 1, 0.5, np.nan],
    [1, 1, 0, np.nan, 0],
    [0, 1, np.nan, 12.375, 1],
]
VECTORS = np.array([[0.5, -1.25, 3], [1e-5, 0, 0.125]])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("plain.csv", lambda frame, path: frame.to_csv(path)),
        ("null.csv", lambda frame, path: frame.to_csv(path, na_rep="NULL", index=False)),
        ("mysql.tsv", lambda frame, path: frame.to_csv(path, sep="\t", na_rep="\\N", index=False)),
        ("commas.csv", lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False)),
        (
            "upper.csv",
            lambda frame, path: frame.assign(event=frame.event.str.upper() + " ").to_csv(path),
        ),
        ("lines.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        (
            "typed.parquet",
            lambda frame, path: frame.astype({"event": "category", "w": "float32"}).to_parquet(
                path
            ),
        ),
        ("book.xlsx", lambda frame, path: frame.to_excel(path, index=False)),
    ],
)
def test_typed_events(tmp_path, name, save):
    save(pd.DataFrame(EVENTS), tmp_path / name)
    log = dts.read_events(tmp_path / name, **OPTIONS)
    assert log.user_ids.take(log.user).to_pylist() == ["a", "", "b", "a"]
    assert (log.schema.types, log.schema.positions) == (("click", "shown"), ("1", "2"))
    np.testing.assert_array_equal(log.marks, MARKS)


@pytest.mark.parametrize("form", ["frame", "csv", "records"])
@pytest.mark.parametrize(
    "cell",
    [
        np.ndarray.tolist,
        np.array,
        np.float32,
        list,
        lambda v: list(np.float32(v)),
        tuple,
        lambda v: " ".join(map(str, v)),
    ],
)
def test_vectors_in_cells(tmp_path, cell, form):
    frame = pd.DataFrame({"item_id": ["x", "y", "z"], "title": [*map(cell, VECTORS), None]})
    frame.to_csv(tmp_path / "items.csv")
    items = {"frame": frame, "csv": tmp_path / "items.csv", "records": frame.to_dict("records")}
    log = dts.read_events(EVENTS, items=items[form], **OPTIONS)
    assert log.item_attributes["title"].to_pylist() == [*np.float32(VECTORS).tolist(), None]


@pytest.mark.parametrize("kind", [pa.list_(pa.float32(), 3), pa.large_list(pa.float64())])
def test_vectors_in_parquet(tmp_path, kind):
    items = pa.table({"item_id": ["x", "y"], "title": pa.array(VECTORS.tolist(), kind)})
    pq.write_table(items, tmp_path / "items.parquet")
    log = dts.read_events(EVENTS, items=tmp_path / "items.parquet", **OPTIONS)
    assert log.item_attributes["title"].to_pylist() == np.float32(VECTORS).tolist()


def test_a_warehouses_history_table_tells_nothing_of_later_rows():
    change = datetime.fromtimestamp(T0 + 1, UTC).isoformat()
    items = {
        "item_id": ["x", "x"],
        "price": [1.5, 2.5],
        "valid_from": [None, change],
        "valid_to": [change, None],
        "is_current": [False, True],
    }
    log = dts.read_events(EVENTS, items=items, **OPTIONS)
    assert log.schema.item_attributes == {"price": "numeric"}
    assert log.schema.ignored["items"] == ["valid_to", "is_current"]
    assert log.changes["item:price"].value.to_pylist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("dates", "options"),
    [
        (["01/09/2026", "22/09/2026"], {}),
        (["9/1/2026", "9/22/2026"], {}),
        (["01.09.2026", "22.09.2026"], {}),
        ([20260901, 20260922], {}),
        ([46266, 46287], {"time_unit": "spreadsheet-days"}),
    ],
)
def test_dates_of_a_side_table(dates, options):
    def since(dates, **options):
        items = {"item_id": ["x", "x"], "price": [1.5, 2.5], "valid_from": dates}
        events = EVENTS | {"timestamp": [f"2026-09-2{n}" for n in range(4)]}
        return dts.read_events(events, items=items, **OPTIONS | options).changes["item:price"].since

    assert list(since(dates, **options)) == list(since(["2026-09-01", "2026-09-22"]))


def test_a_column_may_filter_rows_and_give_an_attribute():
    events = EVENTS | {"price": [1.5, 0, 2.5, 2.5]}
    log = dts.read_events(events, keep_if="price > 0", item_columns=["price"], **OPTIONS)
    assert (len(log), log.changes["item:price"].value.to_pylist()) == (3, [1.5, 2.5, 2.5])


def test_a_file_with_no_newer_events_changes_nothing(world, tmp_path):
    empty = tmp_path / "events.csv"
    empty.write_text(",".join(table(world.new).column_names) + "\n")
    assert_same(world.predict(empty), world.predict(None))
    with dts.LiveScorer(world.model) as scorer:
        assert_same(world.predict(scorer.events()), world.predict(None))
    assert dts.update(world.model, empty, progress=False).metrics["update"]["new_events"] == 0
    assert world.model.predict(empty).shape == (0,)
