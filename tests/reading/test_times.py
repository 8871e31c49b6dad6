from datetime import UTC, date, datetime

import pandas as pd
import pytest
from reading.helpers import HEADER, T0, events

from deeptimestream.data.schema import Schema
from deeptimestream.errors import InputError
from deeptimestream.reading import parse_time, read_events, read_more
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
