"""What the numbers in a log's time column count, decided once from all of its rows."""

from collections import Counter
from collections.abc import Iterable
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.schema import TimeUnit
from deeptimestream.reading.parsing.columns import as_text
from deeptimestream.reading.parsing.compact_times import FORMS, fits

_SAMPLE_ROWS = 2_000
_NEGLIGIBLE = 0.01  # a share of rows too small to say anything of the others
_MIN_AMBIGUOUS_ROWS = 5  # that look like dates, past which a log of mixed times is refused
_SMALL_SECONDS = 10**8  # three years
_FIRST_DAY, _LAST_DAY = 32_000, 55_000  # 1987 and 2050, as a spreadsheet's day numbers
_MOSTLY_DAYS = 0.75  # share of the rows
_SECONDS_1980, _SECONDS_2032, _MILLISECONDS_1980 = 3.15e8, 1.97e9, 3.15e11


class TimeUnitNeededError(Exception):
    """Numbers that may not be Unix times were found before the unit was settled."""


def is_in_doubt(column: pa.Array) -> bool:
    """Whether enough values are unlikely as Unix times to call for `settle_time_unit`."""
    if len(column) > _SAMPLE_ROWS:
        column = column.take(np.random.default_rng(0).integers(len(column), size=_SAMPLE_ROWS))
    return len(_unlikely_numbers(column)) > _NEGLIGIBLE * len(column)


def settle_time_unit(columns: Iterable[pa.Array]) -> TimeUnit | None:
    """The unit or compact form that most rows show, or None for Unix times and text."""
    seen, forms = Counter[str](), Counter(dict.fromkeys(FORMS, 0))
    for column in columns:
        numbers = _unlikely_numbers(column)
        seen["rows"] += len(column) - column.null_count
        seen["unlikely"] += len(numbers)
        seen["small"] += int((numbers < _SMALL_SECONDS).sum())
        seen["days"] += int(((numbers > _FIRST_DAY) & (numbers < _LAST_DAY)).sum())
        whole = numbers[numbers % 1 == 0].astype(np.int64)
        for form in FORMS:
            forms[form] += int(np.sum(fits(whole[whole >= 10 ** (len(form) - 1)], form)))
    (form, _), (rival, _) = forms.most_common(2)
    if forms[form] > seen["rows"] / 2:
        if forms[rival] == forms[form]:
            raise InputError(
                f"The times could be dates as {form} or as {rival}. Write them as ISO text, or "
                f"train with --time-unit {form} or {rival}."
            )
        return cast(TimeUnit, form)
    if seen["days"] > _MOSTLY_DAYS * seen["rows"]:
        raise InputError(
            "Times between 32,000 and 55,000 could be a spreadsheet's day numbers or seconds. "
            "Save them as dates, or train with --time-unit spreadsheet-days or s."
        )
    tolerated = max(seen["unlikely"] / 2, _NEGLIGIBLE * seen["rows"], _MIN_AMBIGUOUS_ROWS)
    if form != "yyyymmdd" and forms[form] > tolerated:
        raise InputError(
            f"{forms[form]:,} of {seen['rows']:,} times could be {form} dates or Unix times. "
            f"Write all times one way, or train with --time-unit {form}, s or ms."
        )
    return "s" if seen["small"] > seen["rows"] / 2 else None


def _unlikely_numbers(column: pa.Array) -> np.ndarray:
    """The numbers that, as Unix seconds or milliseconds, lie before 1980 or after May 2032."""
    if pa.types.is_temporal(column.type):
        return np.empty(0)
    texts = as_text(column)
    texts = texts.filter(pc.match_substring_regex(texts, r"^\d{1,12}([.,]\d+)?$"))
    numbers = pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy()
    between_units = (numbers > _SECONDS_2032) & (numbers < _MILLISECONDS_1980)
    return numbers[(numbers < _SECONDS_1980) | between_units]
