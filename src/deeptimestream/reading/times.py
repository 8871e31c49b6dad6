"""Times in any usual spelling, as microseconds since 1970 UTC."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from deeptimestream.data.schema import DateOrder, Schema, TimeUnit
from deeptimestream.errors import InputError
from deeptimestream.reading import cells
from deeptimestream.reading.columns import as_text, map_cells, required
from deeptimestream.units import DAY, SECOND, YEAR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST, _LATEST = -70 * YEAR, 230 * YEAR  # outside these lie placeholders and wrong units
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "spreadsheet-days": 1000 * DAY}
_UNITS: tuple[TimeUnit, ...] = ("s", "ms", "us", "ns")
_UNIT_BOUNDS: tuple[int, ...] = (10**11, 10**14, 10**17)  # March 1973 in the next unit
_SPREADSHEET_EPOCH = -25_569 * DAY

_NUMBER = re.compile(r"[-+]?\d{1,30}([.,]\d+)?([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"\d{1,3}([,.\s'])\d{3}(\1\d{3})+")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?")
_DAY_AND_MONTH = re.compile(r"(?:[A-Za-z]+,? )?(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b")
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 2)
_UNREADABLE = "is not a time. Use Unix time or ISO text such as 2027-01-31 21:00:00"


class DateOrderNeededError(Exception):
    """A date such as 01/02/2027, the argument, was met before the schema had a date order."""


def zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"Unknown time zone {name!r}. Give --timezone a name such as Europe/Paris or UTC."
        ) from None


def parse_time(value: str | int | float | datetime, schema: Schema) -> int:
    """One time, read as the cells of the schema's files are."""
    cell = cells.text(value) or ""
    if schema.date_order is None and (order := _evident_order(cell)):
        schema = schema.model_copy(update={"date_order": order})
    try:
        return _moment(cell, schema)
    except ValueError as error:
        raise InputError(f"{cells.quoted(cell)} {error}.") from None
    except DateOrderNeededError:
        raise InputError(
            f"{cell!r} could be day-first or month-first. Write it as year-month-day."
        ) from None


def read_times(column: pa.Array, schema: Schema) -> pa.Array:
    """`parse_time` for a column. Unix and ISO times never pass through Python."""
    if not (pa.types.is_temporal(column.type) or pa.types.is_integer(column.type)):
        column = as_text(column)
    required(column)
    if schema.time_unit is None and _counts_seconds_from_zero(column):
        schema = schema.model_copy(update={"time_unit": "s"})
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        times = _read_at_once(column, schema)
        if times is not None and times.min() > _EARLIEST and times.max() < _LATEST:
            return pa.array(times)
    return map_cells(as_text(column), lambda cell: _moment(cell, schema), pa.int64())


def settle_date_order(texts: Iterable[pa.Array], example: str) -> DateOrder:
    """The order shown by the first date that can be read only one way."""
    for column in texts:
        for cell in column.drop_null().unique().to_pylist():
            if order := _evident_order(cell):
                return order
    raise InputError(
        f"Dates such as {example!r} could be day-first or month-first. Write them as "
        "year-month-day, or train with --date-order day-first or --date-order month-first."
    )


def _counts_seconds_from_zero(column: pa.Array) -> bool:
    """Such a clock passes through numbers like 20270131, which are then not dates."""

    def all_match(part: pa.Array, pattern: str) -> bool:
        return not pc.match_substring_regex(as_text(part), f"^{pattern}$").false_count

    small = r"\d{1,8}([.,]\d+)?"
    is_small = all_match(column[:1], small) and all_match(column, small)
    return is_small and not all_match(column, _COMPACT.pattern)


def _read_at_once(column: pa.Array, schema: Schema) -> np.ndarray | None:
    """The times, if the column is all of one common form."""
    if pa.types.is_string(column.type):
        first = column[0].as_py()
        if re.fullmatch(r"\d{9,10}\.\d+", first) and schema.time_unit in (None, "s"):
            nanoseconds = pc.multiply(column.cast(pa.decimal128(19, 9)), Decimal(10**9))
            return nanoseconds.cast(pa.int64()).to_numpy() // 1000
        offset = re.search(r"(Z|:\d\d(\.\d+)?[-+][\d:]+)$", first)
        iso = pa.timestamp("ns", "UTC" if offset else None)
        column = column.cast(pa.int64() if first.isdigit() else iso)
    if pa.types.is_integer(column.type):
        return _from_integers(column.cast(pa.int64()).to_numpy(), schema.time_unit)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("us"))
    if not pa.types.is_timestamp(column.type):
        return None
    if column.type.tz is None and zone(schema.timezone) is not UTC:
        column = pc.assume_timezone(column, schema.timezone, ambiguous="earliest")
    return _from_integers(column.cast(pa.int64()).to_numpy(), column.type.unit)


def _from_integers(numbers: np.ndarray, unit: TimeUnit | None) -> np.ndarray | None:
    low, high = int(numbers.min()), int(numbers.max())
    if unit is None and _unit_of(low) == _unit_of(high) and not _COMPACT.fullmatch(str(high)):
        unit = _unit_of(high)
    if unit is None or unit not in _UNITS or max(high, -low) * _NANOSECONDS[unit] >= 2**63:
        return None
    return numbers * _NANOSECONDS[unit] // 1000


def _unit_of(number: int | Decimal) -> TimeUnit:
    return _UNITS[sum(abs(int(number)) >= bound for bound in _UNIT_BOUNDS)]


def _moment(cell: str, schema: Schema) -> int:
    if _GROUPED.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    if _NUMBER.fullmatch(cell) and (schema.time_unit or not _COMPACT.fullmatch(cell)):
        time = _from_number(Decimal(cell.replace(",", ".")), schema)
    else:
        time = _from_calendar(_calendar(cell, schema.date_order), schema)
    if not _EARLIEST < time < _LATEST:
        raise ValueError("is not a time between 1900 and 2200. Correct it, or pass --time-unit")
    return time


def _from_number(number: Decimal, schema: Schema) -> int:
    unit = schema.time_unit or _unit_of(number)
    time = int(number * _NANOSECONDS[unit]) // 1000
    if unit != "spreadsheet-days" or abs(number) > 10**6:
        return time
    local = _EPOCH + timedelta(seconds=round((time + _SPREADSHEET_EPOCH) / SECOND))
    return _from_calendar(local.replace(tzinfo=None), schema)


def _from_calendar(moment: datetime, schema: Schema) -> int:
    aware = moment if moment.tzinfo else moment.replace(tzinfo=zone(schema.timezone))
    return (aware - _EPOCH) // timedelta(microseconds=1)


def _calendar(cell: str, order: DateOrder | None) -> datetime:
    if date := _DAY_AND_MONTH.match(cell):
        if order is None and int(date[1]) != int(date[3]):
            raise DateOrderNeededError(cell)
        day, month = (date[1], date[3]) if order == "day-first" else (date[3], date[1])
        if int(month) > 12:
            raise ValueError(f"is not a {order} date. Write all dates one way, or see --date-order")
        year = date[4] if len(date[4]) == 4 else datetime.strptime(date[4], "%y").year
        cell = f"{year}-{month:0>2}-{day:0>2}{cell[date.end() :]}"
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    # dateutil reads GMT+2 as POSIX does, and makes up whatever part of a date is missing.
    cell = re.sub(r"(UTC|GMT) ?(?=[-+]\d)", "", cell)
    try:
        one, other = (parser.parse(cell[:100], default=day, tzinfos=_offset) for day in _DEFAULTS)
    except (ValueError, OverflowError):
        raise ValueError(_UNREADABLE) from None
    if one != other:
        raise ValueError(_UNREADABLE)
    return one


def _offset(name: str | None, seconds: int | None) -> int | None:
    if name and seconds is None:
        raise ValueError  # CST and IST each name several zones
    return seconds


def _evident_order(cell: str) -> DateOrder | None:
    """Dates with dots are day-first wherever they are written, unless they cannot be."""
    if not (date := _DAY_AND_MONTH.match(cell)):
        return None
    if int(date[1]) > 12 or (date[2] == "." and int(date[3]) <= 12):
        return "day-first"
    return "month-first" if int(date[3]) > 12 else None
