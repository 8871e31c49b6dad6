"""Dates written as one number, such as 26092114 for 14:00 on 21 September 2026."""

from typing import TypeVar

import numpy as np

Whole = TypeVar("Whole", int, np.ndarray)

# The range of numbers of each form.
FORMS = {
    "yyyymm": range(19 * 10**4, 21 * 10**4),
    "yyyymmdd": range(19 * 10**6, 21 * 10**6),
    "yyyymmddhh": range(19 * 10**8, 21 * 10**8),
    "yyyymmddhhmm": range(19 * 10**10, 21 * 10**10),
    "yyyymmddhhmmss": range(19 * 10**12, 21 * 10**12),
    "yymmdd": range(10**2, 10**6),
    "yymmddhh": range(10**4, 10**8),
    "yymmddhhmm": range(10**6, 10**10),
    "yymmddhhmmss": range(10**10, 10**12),
}
ALWAYS_DATES = ("yyyymmdd", "yyyymmddhhmmss")  # dates even in a log of Unix times


def fields(number: Whole, form: str) -> list[Whole]:
    """Year, month, day, hour, minute and second."""
    digits = len(form)
    if not form.startswith("yyyy"):
        century = 20 - (number // 10 ** (digits - 2) >= 69)  # as in strptime
        number, digits = number + century * 10**digits, digits + 2
    if form == "yyyymm":
        number, digits = number * 100 + 1, 8
    number = number * 10 ** (14 - digits)
    pairs = [number // 10**place for place in (10, 8, 6, 4, 2, 0)]
    return pairs[:1] + [pair % 100 for pair in pairs[1:]]


def in_range(number: Whole, form: str) -> bool | np.ndarray:
    return (number >= FORMS[form].start) & (number < FORMS[form].stop)


def fits(number: Whole, form: str) -> bool | np.ndarray:
    """Whether the number is in the form's range, and each field is within its bounds."""
    if (found := in_range(number, form)) is False:  # as a live event's Unix time is
        return found
    _, month, day, hour, minute, second = fields(number, form)
    date = (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    return found & date & (hour < 24) & (minute < 60) & (second < 60)
