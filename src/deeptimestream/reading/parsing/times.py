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

from deeptimestream.errors import InputError
from deeptimestream.log.schema import DateOrder, Schema, TimeUnit
from deeptimestream.reading.parsing import cells, compact_times
from deeptimestream.reading.parsing.columns import BadCellError, as_text, fill_in, refuse, required
from deeptimestream.units import DAY, SECOND, YEAR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST, _LATEST = -70 * YEAR, 230 * YEAR  # outside these lie placeholders and wrong units
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "spreadsheet-days": 1000 * DAY}
_UNITS: tuple[TimeUnit, ...] = ("s", "ms", "us", "ns")
_UNIT_BOUNDS: tuple[int, ...] = (10**11, 10**14, 10**17)  # March 1973 in the next unit
_SPREADSHEET_EPOCH = -25_569 * DAY

_NUMBER = re.compile(r"[-+]?\d{1,30}([.,]\d+)?([eE][-+]?\d{1,2})?")
_GROUPED = re.compile(r"\d{1,3}([,.\s'])\d{3}(\1\d{3})+")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+\d\d")  # as a spreadsheet shows a long number
_DAY_AND_MONTH = re.compile(r"(?:[A-Za-z]+,? )?(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b")
_LOST_DIGITS = "is a time that has lost digits. Export the times again, as text or integers"
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 2)
_UNREADABLE = "is not a time. Use Unix time or ISO text such as 2027-01-31 21:00:00"


class DateOrderNeededError(Exception):
    """A date such as 01/02/2027, the argument, was found before the schema had a date order."""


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
    if isinstance(value, np.float32) and abs(value) >= cells.exact_below(np.float32):
        raise InputError(f"{cells.quoted(cell)} {_LOST_DIGITS}.")
    if schema.date_order is None and (order := _evident_order(cell)):
        schema = schema.model_copy(update={"date_order": order})
    try:
        return _read_cell(cell, schema)
    except ValueError as error:
        raise InputError(f"{cells.quoted(cell)} {error}.") from None
    except DateOrderNeededError:
        raise InputError(
            f"{cell!r} could be day-first or month-first. Write it as year-month-day."
        ) from None


def read_times(column: pa.Array, schema: Schema) -> pa.Array:
    """`parse_time` for a column. Unix and ISO times never pass through Python."""
    if pa.types.is_duration(column.type):
        raise BadCellError(0, column[0].as_py(), _UNREADABLE)
    if column.type == pa.float32():
        rounded = pc.greater_equal(pc.abs(column), cells.exact_below(np.float32))
        refuse(column, rounded, _LOST_DIGITS)
    if not (pa.types.is_temporal(column.type) or pa.types.is_integer(column.type)):
        column = as_text(column)
    required(column)
    try:
        times = _read_at_once(column, schema)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        times = pa.nulls(len(column), pa.int64())
    if not times.null_count:
        return times
    return fill_in(times, as_text(column), lambda cell: _read_cell(cell, schema))


def settle_date_order(texts: Iterable[pa.Array], example: str) -> DateOrder:
    """The order shown by a date that can be read only one way, or else by dots."""
    usual = None
    for column in texts:
        for cell in column.drop_null().unique().to_pylist():
            if order := _evident_order(cell.replace(".", "/", 2)):
                return order
            usual = usual or _evident_order(cell)
    if usual:
        return usual
    raise InputError(
        f"Dates such as {example!r} could be day-first or month-first. Write them as "
        "year-month-day, or train with --date-order day-first or --date-order month-first."
    )


def _read_at_once(column: pa.Array, schema: Schema) -> pa.Array:
    """The times that are of one common form, and null for those that `_read_cell` must read."""
    if pa.types.is_string(column.type):
        if (digits := pc.ascii_is_decimal(column)).true_count > len(column) / 2:
            column = pc.if_else(digits, column, None) if digits.false_count else column
            return _from_integers(column.cast(pa.int64()), schema.time_unit)
        if _NUMBER.fullmatch(first := column[0].as_py()):
            return _from_fractions(column, schema.time_unit)
        offset = re.search(r"(Z|:\d\d(\.\d+)?[-+][\d:]+)$", first)
        column = column.cast(pa.timestamp("ns", "UTC" if offset else None))
    if pa.types.is_integer(column.type):
        return _from_integers(column.cast(pa.int64()), schema.time_unit)
    if not pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us"))
    if column.type.tz is not None or zone(schema.timezone) is UTC:
        return _from_integers(column.cast(pa.int64()), column.type.unit)
    column = pc.assume_timezone(column, schema.timezone, ambiguous="earliest")
    times = _from_integers(column.cast(pa.int64()), column.type.unit)
    return pc.if_else(pc.less(times, 2**31 * SECOND), times, None)  # Arrow's summer time ends then


def _from_fractions(column: pa.Array, unit: TimeUnit | None) -> pa.Array:
    """Unix seconds with decimals."""
    if unit not in (None, "s"):
        return pa.nulls(len(column), pa.int64())
    seconds = pc.if_else(pc.match_substring_regex(column, r"^[1-9]\d{8,9}(\.\d+)?$"), column, None)
    nanoseconds = pc.multiply(seconds.cast(pa.decimal128(19, 9)), Decimal(10**9))
    return _from_integers(nanoseconds.cast(pa.int64()), "ns")


def _from_integers(column: pa.Array, unit: TimeUnit | None) -> pa.Array:
    """Without a unit, the median's is taken, and numbers of any other size are left null."""
    numbers, unread = column.fill_null(0).to_numpy(), column.is_null().to_numpy(False)
    if unit is None:
        unit = _unit_of(np.median(numbers[:: len(numbers) // 100 + 1]))
        bounds = (10**8, *_UNIT_BOUNDS, 2**63 - 1)  # smaller numbers may be dates
        place = _UNITS.index(unit)
        unread = unread | (numbers < bounds[place]) | (numbers >= bounds[place + 1])
    if unit not in _UNITS:
        return pa.nulls(len(column), pa.int64())
    size = _NANOSECONDS[unit]
    unread = unread | (numbers <= _EARLIEST * 1000 // size) | (numbers >= _LATEST * 1000 // size)
    return pa.array(numbers * size // 1000, mask=unread if unread.any() else None)


def _unit_of(number: float | Decimal) -> TimeUnit:
    return _UNITS[sum(abs(int(number)) >= bound for bound in _UNIT_BOUNDS)]


def _read_cell(cell: str, schema: Schema) -> int:
    if _GROUPED.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    if _ROUNDED.fullmatch(cell):
        raise ValueError(_LOST_DIGITS)
    if _NUMBER.fullmatch(cell):
        time = _from_number(Decimal(cell.replace(",", ".")), schema)
    else:
        time = _from_calendar(_calendar(cell, schema.date_order), schema)
    if not _EARLIEST < time < _LATEST:
        raise ValueError("is not a time between 1900 and 2200. Correct it, or pass --time-unit")
    return time


def _from_number(number: Decimal, schema: Schema) -> int:
    if number == int(number) and (form := _compact_form(int(number), schema.time_unit)):
        try:
            moment = datetime(*compact_times.fields(int(number), form))  # type: ignore[arg-type]
        except ValueError:
            raise ValueError(f"is not a time as {form}. Correct it, or pass --time-unit") from None
        return _from_calendar(moment, schema)
    unit = schema.time_unit if schema.time_unit in _NANOSECONDS else _unit_of(number)
    time = int(number * _NANOSECONDS[unit]) // 1000
    if unit != "spreadsheet-days" or abs(number) > 10**6:
        return time
    local = _EPOCH + timedelta(seconds=round((time + _SPREADSHEET_EPOCH) / SECOND))
    return _from_calendar(local.replace(tzinfo=None), schema)


def _compact_form(number: int, unit: TimeUnit | None) -> str | None:
    """The form in which the number is a date, or None if it is a count of some unit."""
    if unit in _NANOSECONDS:
        return None
    if unit and compact_times.in_range(number, unit):
        return unit
    return next(
        (form for form in compact_times.ALWAYS_DATES if compact_times.fits(number, form)), None
    )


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
