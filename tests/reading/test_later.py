"""Newer events, candidates and written scores."""

import csv

import pyarrow as pa
import pytest
from reading.helpers import T0, changes_of, events, items_of, rows_of, users_of

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Schema
from deeptimestream.reading import read_candidates, read_events, read_more, write_table
from deeptimestream.reading.passthrough import rows_as_given

TRAINING = {"who": ["a", "b", "bot"], "item": [1, 2, 2], "ts": [T0] * 3, "stars": [1, 5, 5]}


@pytest.fixture(scope="module")
def schema():
    log = read_events(
        TRAINING | {"tab": [1, 2, 2]},
        user_col="who",
        click_if="stars > 3",
        keep_if="who != bot",
        context=["tab"],
        items={"item": [1], "price": [0.5], "category": ["x"]},
        users={"who": ["a"], "age": [30]},
    )
    return Schema.model_validate_json(log.schema.model_dump_json())


def test_newer_events_follow_the_training_rules(schema):
    log = read_more(TRAINING | {"tab": [1.0, 9, 9]}, schema)
    assert rows_of(log) == [("a", "1", T0 * 10**6, 0, "1"), ("b", "2", T0 * 10**6, 1, "9")]
    assert items_of(log)["1"] == {"category": None, "price": None}
    assert log.item_attributes.schema.field("price").type == pa.float64()


def test_standard_names_and_attributes_in_rows_or_tables(schema):
    table = events(label=[1], tab=[1], age=[41], category=["new"])
    log = read_more(table, schema, items={"item_id": ["i0"], "price": [3], "other": [1]})
    assert log.label.tolist() == [1]
    assert items_of(log) == {"i0": {"category": None, "price": 3}}
    assert users_of(log) == {"u0": {"age": None}}
    assert changes_of(log, "item:category") == [("i0", 0, "new")]
    assert changes_of(log, "user:age") == [("u0", 0, 41)]


def test_labels_must_match_the_kind_of_model(schema):
    with pytest.raises(InputError, match="trained on impressions"):
        read_more(events(tab=[1]), schema)
    with pytest.raises(InputError, match="trained on clicks alone"):
        read_more(events(label=[1, 0]), Schema())
    assert read_more(events(label=[1, 1]), Schema()).label is None


def given_and_read(source, schema):
    return rows_as_given(source, schema), read_candidates(source, schema)


def test_candidates_come_back_as_given_and_unfiltered(schema, write):
    path = write("Who;Item;TS;tab;price;note\nbot;007;1 Jan 2027;1;2,5; x\n")
    given, log = given_and_read(path, schema)
    assert list(given.to_pylist()[0].values()) == ["bot", "007", "1 Jan 2027", "1", "2,5", " x"]
    assert rows_of(log) == [("bot", "007", T0 * 10**6, "1", 2.5)]
    assert log.context.column_names == ["tab", "item:price"]


def test_candidates_need_their_context_but_no_rows(schema, write):
    with pytest.raises(InputError, match="no column 'tab'"):
        read_candidates(events(), schema)
    given, log = given_and_read(write("user_id,item_id,timestamp,tab\n"), schema)
    assert (given.shape, len(log), log.context.column_names) == ((0, 4), 0, ["tab"])


IDS = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "'=x", "'-5", "-5", "'plain", "007", 'a"b,c']


@pytest.mark.parametrize("name", ["scores.csv", "scores.tsv.gz", "scores.parquet"])
def test_written_ids_read_back_the_same(name, tmp_path):
    write_table(pa.table(events(user_id=IDS, tags=[["=a"]] * len(IDS))), tmp_path / name)
    given, log = given_and_read(tmp_path / name, Schema(item_attributes={"tags": "multi"}))
    assert given["user_id"].to_pylist() == [row[0] for row in rows_of(log)] == IDS
    assert log.context["item:tags"].to_pylist() == [["=a"]] * len(IDS)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_only_formulas_are_guarded(tmp_path):
    write_table(pa.table({"=id": pa.array(IDS).dictionary_encode()}), tmp_path / "a.csv")
    cells = [row[0] for row in csv.reader((tmp_path / "a.csv").read_text().splitlines())]
    assert cells == ["'=id", *(f"'{each}" for each in IDS[:6]), *IDS[6:]]


@pytest.mark.parametrize("rows", [0, len(IDS)])
def test_a_csv_file_is_the_same_in_any_number_of_batches(rows, tmp_path, monkeypatch):
    table = pa.table({"id": IDS, "place": range(len(IDS))})[:rows]
    write_table(table, tmp_path / "whole.csv")
    monkeypatch.setattr("deeptimestream.reading.formats.writing.BATCH_ROWS", 2)
    write_table(table, tmp_path / "batched.csv")
    text = (tmp_path / "batched.csv").read_text()
    assert text == (tmp_path / "whole.csv").read_text()
    assert len(text.splitlines()) == 1 + rows


def test_a_failed_write_leaves_the_old_file(write, tmp_path, monkeypatch):
    def full_disk(file, schema, write_options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = write("old")
    monkeypatch.setattr("pyarrow.csv.CSVWriter", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_table(pa.table(events()), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_candidates_in_memory_keep_their_types():
    rows = [{"user_id": 7, "item_id": "007", "timestamp": T0}]
    assert rows_as_given(rows, Schema()).to_pylist() == rows
