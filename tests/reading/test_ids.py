"""An id means the same in any type, batch or file, or is refused."""

import json
import random
import re
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.helpers import HEADER, T0, events, items_of, rows_of

from deeptimestream.errors import InputError
from deeptimestream.reading import read_events
from deeptimestream.reading.limits import MAX_ID_LENGTH
from deeptimestream.reading.parsing.cells import NO_IDS, identifier, plain_identifiers
from deeptimestream.reading.parsing.columns import BadCellError, as_ids
from deeptimestream.reading.sources import open_sheets

KEY = "f47ac10b-58cc-4372-a567-0e02b2c3d479"
KEPT = ["007", "NA", "Nan", "Null", "1e3", "1.10", "1.000", "a.0", "true", "9" * 30, "a b", "{A-1}"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7, 7.0, "7.0", " 7 ", "7,00", np.int8(7), np.float32(7), Decimal("7.000"), b"7"], "7"),
        (["-1.0", -1.0], "-1"),
        ([2.0**53 - 1, 2**53 - 1], "9007199254740991"),
        (["Caf\u00e9", "Cafe\u0301", "Cafe\u0301".encode()], "Caf\u00e9"),
        ([UUID(KEY), UUID(KEY).bytes, KEY], KEY),
        ([b"\xff\x00"], "ff00"),
        *(([each], each) for each in KEPT),
    ],
)
def test_spellings_of_one_id(values, expected):
    for value in values:
        assert identifier(value) == expected
        assert rows_of(read_events(events(user_id=[value, "x"])))[0][0] == expected
        assert rows_of(read_events(events(user_id=[value])))[0][0] == expected


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([np.float32(2**24), 2.0**53, "9007199254740994.0", "1.23E+15", "1.2e18"], "lost digits"),
        ([None, np.nan, "", " ", "NULL", "\\N", "nan", "None", "<NA>", "undefined"], "missing id"),
        ([[7], (7,), {}, pd.Series([7]), np.array([7]), True, np.True_, pd.NA], "not one id"),
        (["[7, 8]", '["a"]', '{"id": 7}'], "not one id"),
        (["a\0", "\ud800"], "NUL or half"),
        (["x" * (MAX_ID_LENGTH + 1), "1" * (MAX_ID_LENGTH + 1)], "limit"),
    ],
)
def test_what_is_not_an_id(values, cause):
    for value in values:
        with pytest.raises(ValueError, match=cause):
            identifier(value)


def random_column(rng):
    pieces = ["", " ", "\x1f", "\n", "\0", "0", "7", "12", "-", "+", ".", ",", "e", "E", ".0"]
    pieces += ["[7]", "a", "@", "e\u0301", "\u0667", "NULL", "nan", "\\N", "9" * 17, "x" * 999]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3)]
    numbers = [rng.choice([0, -1, 7, 7.5, 2**24, 2**53, 1e20, np.nan, np.inf]) for _ in range(3)]
    return rng.choice(
        [
            *[pa.array(texts)] * 5,
            pa.array(texts, pa.large_string()).dictionary_encode(),
            pa.array(texts).cast(pa.binary()),
            pa.array([rng.randbytes(16) for _ in range(3)], pa.uuid()),
            pa.array(np.array(numbers, rng.choice([np.float32, np.float64]))),
            pa.array([rng.choice([0, 2**64 - 1, None]) for _ in range(3)], pa.uint64()),
            pa.array(map(Decimal, ["0", "10", "7.50", "9" * 25]), pa.decimal128(38, 9)),
            pa.array([True]),
            pa.array([[7]]),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_column_of_ids_is_read_as_each_of_its_cells(seed):
    rng = random.Random(seed)
    for column in (random_column(rng) for _ in range(500)):
        values = column.to_numpy() if column.type == pa.float32() else column.to_pylist()
        expected = {}
        for row, value in enumerate(values):
            try:
                expected[row] = identifier(value)
            except ValueError:
                with pytest.raises(BadCellError):
                    as_ids(column.take([*expected, row]))
        if expected:
            assert as_ids(column.take(list(expected))).to_pylist() == list(expected.values())


def test_an_id_does_not_depend_on_its_neighbours(write):
    path = write(f"{HEADER}\n7.0,1.0,{T0}\n-1.0,1,{T0}\nguest,1,{T0}\n7,1,{T0}\n")
    log = read_events(path, items={"item_id": [1.0], "category": ["x"]})
    assert [row[0] for row in rows_of(log)] == ["7", "-1", "guest", "7"]
    assert items_of(log) == {"1": {"category": "x"}}


@pytest.mark.parametrize("kind", [pa.binary(), pa.binary(16), pa.uuid()])
def test_binary_uuids_join_with_their_text(kind, tmp_path):
    table = pa.table(events(item_id=pa.array([UUID(KEY).bytes], kind)))
    pq.write_table(table, path := tmp_path / "a.parquet")
    log = read_events(path, items={"id": [KEY], "category": ["x"]}, keep_if=f"item_id = {KEY}")
    assert items_of(log) == {KEY: {"category": "x"}}


def test_float32_ids_that_have_merged_are_refused():
    with pytest.raises(InputError, match=r"row 2, column 'user_id'.*lost digits"):
        read_events(events(user_id=np.array([7, 123_456_789], np.float32)))


MISSING = ["NULL", "\\N", "<NA>", "undefined", "nan", ""]


@pytest.mark.parametrize("missing", MISSING)
def test_a_row_with_a_missing_user_id_is_anonymous(missing, write):
    log = read_events(write(f"Customer ID,item,ts\nNan,i,{T0}\n{missing},i,{T0}\n"))
    assert log.user_ids.take(log.user).to_pylist() == ["Nan", ""]
    assert log.user[1] == log.anonymous


@pytest.mark.parametrize("missing", MISSING)
def test_the_refusal_of_a_missing_item_id_names_a_filter_that_works(missing, write):
    path = write(f"user,Product ID,ts\nu,Nan,{T0}\nu,{missing},{T0}\n")
    with pytest.raises(InputError, match="row 2") as refusal:
        read_events(path)
    log = read_events(path, keep_if=re.search('--keep-if "(.*)"', str(refusal.value))[1])
    assert log.item_ids.to_pylist() == ["Nan"]


def test_long_ids_are_refused(write):
    line = json.dumps({"user": "x" * 6_000, "item": 1, "ts": T0})
    with pytest.raises(InputError, match=r"row 1, .*limit of 1,000 characters"):
        read_events(write("\n".join([line] * 5), "a.jsonl"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_batch_of_huge_cells_is_short(name, write, monkeypatch):
    for module in ("records", "parquet"):
        monkeypatch.setattr(f"deeptimestream.reading.formats.{module}.BATCH_BYTES", 10_000)
    rows = [{"user": str(n) * 6_000} for n in range(10)]
    path = write("\n".join(map(json.dumps, rows)), name)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    assert len(next(open_sheets(path, "events", ())[0].batches(["user"])).batch) <= 2


@given(
    st.lists(
        st.text("07aeEN/-_:.+,[ é", max_size=5)
        | st.integers()
        | st.sampled_from([*sorted(NO_IDS), True, 7.0]),
        max_size=4,
    )
)
@settings(max_examples=1000, derandomize=True, deadline=None)
def test_a_list_of_plain_ids_is_read_as_each_would_be(values):
    assert plain_identifiers(["sku-7", 7, "a/b_c"]) == ["sku-7", "7", "a/b_c"]
    if (found := plain_identifiers(values)) is not None:
        assert found == list(map(identifier, values))
