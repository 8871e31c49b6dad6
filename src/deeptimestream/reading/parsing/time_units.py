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
_STRAYS = 0.01  # a share of rows too small to say anything of the others


class TimeUnitNeededError(Exception):
    """Numbers that may not be Unix times were met before the whole log had been looked at."""


def is_in_doubt(column: pa.Array) -> bool:
    """Whether more than strays are unlikely as Unix times. Most logs are spared a second pass."""
    if len(column) > _SAMPLE_ROWS:
        column = column.take(np.random.default_rng(0).integers(len(column), size=_SAMPLE_ROWS))
    return len(_unlikely_numbers(column)) > _STRAYS * len(column)


def settle_time_unit(columns: Iterable[pa.Array]) -> TimeUnit | None:
    """The unit or compact form that most rows show, or None for Unix times and text."""
    seen, forms = Counter[str](), Counter(dict.fromkeys(FORMS, 0))
    for column in columns:
        numbers = _unlikely_numbers(column)
        seen["rows"] += len(column) - column.null_count
        seen["unlikely"] += len(numbers)
        seen["small"] += int((numbers < 10**8).sum())  # three years of seconds
        seen["days"] += int(((numbers > 32_000) & (numbers < 55_000)).sum())  # 1987 to 2050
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
    if seen["days"] > 0.75 * seen["rows"]:
        raise InputError(
            "Times between 32,000 and 55,000 could be a spreadsheet's day numbers or seconds. "
            "Save them as dates, or train with --time-unit spreadsheet-days or s."
        )
    if form != "yyyymmdd" and forms[form] > max(seen["unlikely"] / 2, _STRAYS * seen["rows"], 5):
        raise InputError(
            f"{forms[form]:,} of {seen['rows']:,} times could be {form} dates or Unix times. "
            f"Write all times one way, or train with --time-unit {form}, s or ms."
        )
    return "s" if seen["small"] > seen["rows"] / 2 else None


def _unlikely_numbers(column: pa.Array) -> np.ndarray:
    """Those that, as Unix seconds or milliseconds, lie before 1980 or after May 2032."""
    if pa.types.is_temporal(column.type):
        return np.empty(0)
    texts = as_text(column)
    texts = texts.filter(pc.match_substring_regex(texts, r"^\d{1,12}([.,]\d+)?$"))
    numbers = pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy()
    return numbers[(numbers < 3.15e8) | ((numbers > 1.97e9) & (numbers < 3.15e11))]
