"""Times are int64 microseconds since 1970 UTC until they have been subtracted."""

import re
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365 * DAY


def format_time(time: int) -> str:
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(time))
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def format_duration(time: float) -> str:
    """In the largest unit of which it is at least two, or exactly one."""
    units = {"day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}
    name = next((n for n, unit in units.items() if time >= 2 * unit or time == unit), "second")
    count = round(time / units[name])
    return f"{count:,} {name}{'s' * (count != 1)}"


def seconds_in(value: object) -> object:
    """A duration such as "5m" or "1.5 d" as seconds. Any other value comes back as it is."""
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+)\s*([smhd])", value.strip())):
        return float(match[1]) * (
            {"s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY}[match[2]] // SECOND
        )
    return value
