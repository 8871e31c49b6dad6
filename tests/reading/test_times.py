import random
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading.helpers import HEADER, T0, events

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Schema
from deeptimestream.reading import parse_time, read_events, read_more
from deeptimestream.reading.parsing.columns import BadCellError
from deeptimestream.reading.parsing.compact_times import FORMS
from deeptimestream.reading.parsing.times import read_times
from deeptimestream.units import DAY, HOUR, SECOND

NEW_YEAR = T0 * SECOND


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (T0, NEW_YEAR),
        (T0 + 0.25, NEW_YEAR + 250_000),
        (f"{T0}.1234567", NEW_YEAR + 123_456),
        (T0 * 1000 + 1, NEW_YEAR + 1000),
        (NEW_YEAR + 1, NEW_YEAR + 1),
        (NEW_YEAR * 1000 + 1999, NEW_YEAR + 1),
        (5, 5 * SECOND),
        (20270101, NEW_YEAR - HOUR),
        ("2027-01-01", NEW_YEAR - HOUR),
        ("2027-01-01 01:00", NEW_YEAR),
        ("2027-01-01T00:00:00.000001Z", NEW_YEAR + 1),
        ("2027-01-01 02:00:00+02:00", NEW_YEAR),
        ("2027-01-01 00:00:00 UTC", NEW_YEAR),
        ("Fri Jan 01 2027 02:00:00 GMT+0200", NEW_YEAR),
        ("January 1, 2027 1:00 am", NEW_YEAR),
        ("02.01.2027 01:00", NEW_YEAR + DAY),
        (datetime(2027, 1, 1, 1), NEW_YEAR),
        (datetime(2027, 1, 1, tzinfo=UTC), NEW_YEAR),
        (date(2027, 1, 1), NEW_YEAR - HOUR),
        ("2027-03-28 02:30", pd.Timestamp("2027-03-28 01:30Z").value // 1000),  # skipped hour
        ("2027-10-31 02:30", pd.Timestamp("2027-10-31 00:30Z").value // 1000),  # repeated hour
    ],
)
def test_files_and_single_values_agree(value, expected):
    log = read_events(events(timestamp=[value]), timezone="Europe/Paris")
    assert log.time[0] == parse_time(value, Schema(timezone="Europe/Paris")) == expected


@pytest.mark.parametrize(
    "value",
    ["soon", "12:30", "March 2027", "2027-02-30", "2027-01-01 10:00 CST", "0001-01-01", True],
)
def test_what_is_not_a_whole_moment_is_refused(value):
    with pytest.raises(InputError, match=r"row 2, column 'timestamp'.* is not a time"):
        read_events(events(timestamp=["2027-01-01", value]))
    with pytest.raises(InputError, match="is not a time"):
        parse_time(value, Schema())


def test_day_and_month_are_never_guessed():
    table = events(timestamp=["01/02/2027", "03/02/2027"])
    with pytest.raises(InputError, match=r"'01/02/2027'.*--date-order"):
        read_events(table)
    assert read_events(table, date_order="day-first").time[0] == NEW_YEAR + 31 * DAY
    assert read_events(table, date_order="month-first").time[0] == NEW_YEAR + DAY


def test_a_date_in_another_file_settles_the_order_and_the_schema_keeps_it(write):
    files = [write(f"{HEADER}\nu,i,{day}/02/2027\n", f"{day}.csv") for day in ("01", "13")]
    log = read_events(files)
    assert log.time[0] == read_more(files[0], log.schema).time[0] == NEW_YEAR + 31 * DAY


@pytest.mark.parametrize("more", [[], ["01/02/2027"]])
def test_mixed_date_orders_are_refused(more):
    with pytest.raises(InputError, match="'02/13/2027' is not a day-first date"):
        read_events(events(timestamp=["13/02/2027", "02/13/2027", *more]))


def test_the_order_of_rows_does_not_settle_the_order_of_dates():
    dates = ["01.02.2027", "01.13.2027"]
    for rows in dates, dates[::-1]:
        assert read_events(events(timestamp=rows)).time.min() == NEW_YEAR + DAY


def test_an_evident_order_is_kept_for_later_files():
    schema = read_events(events(timestamp=["13/02/2027"])).schema
    assert parse_time("01/02/2027", schema) == NEW_YEAR + 31 * DAY


def test_spreadsheet_day_numbers_need_their_unit():
    table = events(timestamp=[46388.5])
    with pytest.raises(InputError, match="--time-unit"):
        read_events(table)
    assert read_events(table, time_unit="spreadsheet-days").time[0] == NEW_YEAR + 12 * HOUR


def test_a_clock_from_zero_is_never_taken_for_dates():
    log = read_events(events(timestamp=[0.5, 20270101]))
    assert log.time[1] == parse_time(20270101, log.schema) == 20270101 * SECOND


def test_python_values_of_mixed_types_are_each_read_as_they_are():
    moments = [datetime(2027, 1, 1, tzinfo=UTC), datetime(2027, 1, 1, 1), T0]
    for values in moments, moments[:2]:
        log = read_events(events(timestamp=values), timezone="Europe/Paris")
        assert set(log.time) == {NEW_YEAR}


def spelled(form, moment):
    codes = ["%y", "%m", "%d", "%H", "%M", "%S"][: len(form.replace("yyyy", "yy")) // 2]
    pattern = "".join(codes).replace("%y", "%Y" if form.startswith("yyyy") else "%y")
    cell = moment.strftime(pattern)
    return int(cell), int(datetime.strptime(cell, pattern).replace(tzinfo=UTC).timestamp()) * SECOND


@pytest.mark.parametrize("year", [2014, 2020, 2026])
@pytest.mark.parametrize("form", FORMS)
def test_a_compact_form_is_settled_for_the_whole_log(form, year, write):
    moments = [datetime(year, 1, 1) + timedelta(hours=31 * n, seconds=61 * n) for n in range(30)]
    numbers, expected = zip(*(spelled(form, moment) for moment in moments), strict=True)
    files = [
        write(
            HEADER + "".join(f"\nu{place},i{n},{number}" for n, number in enumerate(part)),
            f"{place}.csv",
        )
        for place, part in enumerate([[0], numbers[1:2], numbers])
    ]
    # Before 2020, these cannot be told from Unix times.
    like_unix = form == "yymmddhhmm" and year < 2020
    log = read_events(files, time_unit=form if like_unix else None)
    schema = Schema.model_validate_json(log.schema.model_dump_json())
    assert log.time.tolist() == [0, expected[1], *expected]
    assert [parse_time(number, schema) for number in numbers] == list(expected)
    assert read_more(files[1], schema).time[0] == expected[1]
    assert parse_time(T0 * 1000, schema) == parse_time("2027-01-01", schema) == NEW_YEAR


def test_strays_leave_unix_times_alone():
    seconds = [T0 + n for n in range(9)] + [0, -2_134_949_234, 2_122_867_355, 2026092114, 26092114]
    log = read_events(events(timestamp=seconds))
    assert log.time.tolist() == [second * SECOND for second in seconds]
    assert log.schema.time_unit is None


def test_a_clock_from_zero_holds_in_every_file(write):
    parts = [[20270101, 20270231], [5, 4_000_000, 9_000_000, T0]]
    files = [
        write(HEADER + "".join(f"\nu,i,{n}" for n in part), f"{part[0]}.csv") for part in parts
    ]
    log = read_events(files)
    assert (log.time // SECOND).tolist() == parts[0] + parts[1]
    assert (read_more(files[0], log.schema).time // SECOND).tolist() == parts[0]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([26092100 + n for n in range(9)] + [T0] * 20, "9 of 29 .*--time-unit yymmddhh"),
        ([26092114, 26092115, 26093114], "row 3.* not a time as yymmddhh"),
        ([46388.5] * 9 + [0], "--time-unit spreadsheet-days"),
        (np.array([T0], np.float32), "lost digits"),
        ([200101, 200102], "--time-unit yyyymm or yymmdd"),
        (["1.79876E+12"], "lost digits"),
        ([timedelta(seconds=5)], "not a time"),
        (pd.period_range("2027", periods=1, freq="Q"), "to_timestamp"),
    ],
)
def test_numbers_that_need_a_word_from_the_user(times, message):
    with pytest.raises(InputError, match=message):
        read_events(events(timestamp=times))


def test_later_files_cannot_bring_a_new_compact_form():
    with pytest.raises(InputError, match="look like yymmddhh"):
        read_more(events(timestamp=[26092114]), read_events(events()).schema)


@pytest.mark.parametrize("unit", [None, "s", "ms", "ns", "spreadsheet-days", "yymmddhh"])
def test_a_column_of_times_is_read_as_each_of_its_cells(unit):
    rng = random.Random(0)
    schema = Schema(timezone="Europe/Paris", time_unit=unit, date_order="day-first")
    whole = [0, -5, -T0, 46388, 20270101, 20270231, 26092114, 2026092114, 20270101120000]
    whole += [T0 * 10**n for n in (0, 1, 3, 6, 9)]
    fractions = [T0 + 0.25, 0.5, -0.5, T0 * 1000 + 0.5, 20270101.0]
    moments = [datetime(year, 7, 1, 2, 30) for year in (1902, 2027, 2037, 2040, 2250)]
    moments += [datetime(2027, 3, 28, 2, 30), datetime(2027, 10, 31, 2, 30)]
    texts = [*map(str, whole + fractions + moments), "0x10", "2027-01-01T00:00Z", "1/2/27"]
    for _ in range(300):
        pool = rng.choice([whole, fractions, moments, list(map(str, moments)), texts, texts])
        expected = {}
        for value in rng.choices(pool, k=4):
            try:
                expected[value] = parse_time(value, schema)
            except InputError:
                with pytest.raises(BadCellError):
                    read_times(pa.array([*expected, value]), schema)
        if expected:
            assert read_times(pa.array(expected), schema).to_pylist() == list(expected.values())


@pytest.mark.parametrize("frequency", ["h", "15min", "D", "M", "Y"])
def test_a_pandas_period_is_its_start(frequency, tmp_path):
    periods = pd.period_range("2027-01-01", periods=3, freq=frequency)
    frame = pd.DataFrame(events(timestamp=periods))
    frame.to_parquet(tmp_path / "a.parquet")
    for source in frame, frame.set_index("timestamp"), tmp_path / "a.parquet":
        assert read_events(source).time.tolist() == [p.start_time.value // 1000 for p in periods]


def test_a_period_is_known_without_pandas():
    described = {"ARROW:extension:name": "pandas.period"}
    described["ARROW:extension:metadata"] = '{"freq": "h"}'
    field = pa.field("timestamp", pa.int64(), metadata=described)
    table = pa.table(events(1)).set_column(2, field, [[T0 // 3600]])
    assert read_events(table).time[0] == NEW_YEAR


def test_spark_times_are_utc_in_any_zone(tmp_path):
    table = pa.table(events(timestamp=[datetime(2027, 1, 1)]))
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert read_events(tmp_path / "a.parquet", timezone="Asia/Tokyo").time[0] == NEW_YEAR
