"""Logs that reveal their own labels, on which any model scores well and none is of use."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.evaluation.metrics import auc
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import typed
from deeptimestream.storage.arrays import Array, changes, stable_order
from deeptimestream.storage.arrow import plain
from deeptimestream.storage.disk import store_for
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND, format_duration

_SAMPLE_EVENTS = 500_000  # taken as whole users
_CONTEXT_SAMPLE_ROWS = 50_000
_MIN_ROWS = 30  # to tell a pattern from chance
_WINDOWS = (2 * SECOND, 10 * SECOND, MINUTE, 10 * MINUTE, HOUR, DAY)
_NEARLY_ALL = 0.9
_MIN_SECOND_ROWS = 0.05  # share of the clicks that closely follow their own impression
_SECOND_ROW_LIFT = 1.5  # of that share, over the same share of the non-clicks
_MIN_RESENT_IMPRESSIONS = 0.02  # share of the rows
_MIN_RESENT_AT_ONE_DELAY = 0.05  # share of the rows
_DOMINANT_DELAY = 0.5  # share of the repeats within an hour that have one and the same delay
_ROWS_A_BIN, _MIN_BIN_EDGES, _MAX_BIN_EDGES = 50, 3, 200  # for numeric context
_REVEALING_AUC = 0.97  # of one context column. Watch time has 0.98 against a click
# The share of a log's clicks that repeat within a window, past which people cannot be the cause.
# A shop's sessions have 2% within 2 seconds and 5% within 10.
_HUMAN_REPEATS = {2 * SECOND: 0.08, 10 * SECOND: 0.15}
# Repeats are the nature of a log if they are most of its rows, and go on for a good part of it.
_MOST_RESENT, _LONGEST_BURST = 0.7, 0.01  # of the rows, and of the log's length
_CLEAR_EXCESS, _CLEAR_LIFT = 0.3, 3  # of second rows among clicks, over those among non-clicks
_RESENT_FIX = (
    "Remove the copies, or give each event an `event_id` that its copies share, so that they count "
    "once."
)


class _Repeats(NamedTuple):
    """For each event: its label, and the last earlier event of the same user and item."""

    clicked: Array
    gap: Array  # infinite if there is none
    follows_click: Array
    span: int  # the log's length
    tick: int  # of its clock

    def are_its_nature(self, marked: Array) -> bool:
        if marked.mean() < _MOST_RESENT:
            return False
        return bool(self.gap[marked].sum() / (~marked).sum() > _LONGEST_BURST * self.span)


def refuse_leaks(log: EventLog) -> None:
    if cause := find_leak(log):
        raise InputError(f"{cause} If the log is right as it is, pass --no-leak-check.")


def find_leak(log: EventLog) -> str | None:
    """A message with the cause and the fix if the log leaks its labels, or else None."""
    every = max(len(log) // _SAMPLE_EVENTS, 1)
    rows = store_for(len(log)).where(lambda user: user % every == 0, log.user)[: 2 * _SAMPLE_EVENTS]
    schema, labels, causes = log.schema, log.labels, []
    rows = rows[labels.is_impression[rows] if schema.labelled else labels.bits[rows] != 0]
    if len(known := rows[log.user[rows] != log.anonymous]) >= _MIN_ROWS:
        repeats = _repeats(log, known)
        causes.append(_resent_impressions(repeats) if schema.labelled else _resent_clicks(repeats))
        if schema.labelled and "event" not in schema.columns:
            causes.insert(0, _second_rows(repeats))
    if schema.labelled:
        causes += [_revealing_context(log, rows, n) for n in range(len(schema.objectives))]
    return next((cause for found in causes for cause in found), None)


def _repeats(log: EventLog, rows: Array) -> _Repeats:
    item = typed(log.item[rows], None if (types := log.mark("type")) is None else types[rows])
    order = stable_order(log.user[rows], item, log.time[rows])
    rows, item, clicked = rows[order], item[order], log.labels.bits[rows[order]] & 1 == 1
    gap = np.diff(log.time[rows], prepend=0).astype(float)
    gap[changes(log.user[rows], item) | (gap == 0)] = np.inf  # no row sees its own time
    span, tick = log.period.end - log.period.start, int(np.gcd.reduce(np.diff(log.time[rows])))
    return _Repeats(clicked, gap, np.roll(clicked, 1), span, tick)


def _second_rows(repeats: _Repeats) -> Iterator[str]:
    """Messages if clicks are logged as a second row, soon after their impression's row."""
    clicked = repeats.clicked
    for window in _WINDOWS if clicked.any() and not clicked.all() else ():
        second = (repeats.gap <= window) & ~repeats.follows_click
        of_clicks, of_others = second[clicked].mean(), second[~clicked].mean()
        threshold = max(_MIN_SECOND_ROWS, _SECOND_ROW_LIFT * of_others)
        if (second & clicked).sum() < _MIN_ROWS or of_clicks < threshold:
            continue
        if (
            of_clicks > _NEARLY_ALL
            or clicked[second].mean() > _NEARLY_ALL > clicked.mean()
            or (
                window <= MINUTE
                and of_clicks > max(of_others + _CLEAR_EXCESS, _CLEAR_LIFT * of_others)
            )
        ):
            yield (
                f"Clicks seem to be logged as second rows: {of_clicks:.0%} of them, but only "
                f"{of_others:.0%} of the non-clicks, follow an impression of the same user and "
                f"item within {format_duration(window)}. That impression would give the click "
                "away. Join each click to its impression: name the rows' types with "
                "--event-col, --impression and --target, or give both rows one `event_id`. Or keep "
                "the clicks alone, with --keep-if and --no-label."
            )


def _resent_impressions(repeats: _Repeats) -> Iterator[str]:
    """Messages if quick repeats copy the earlier row's label, and slower ones do not."""
    clicked, gap, follows_click, *_ = repeats
    for window in _WINDOWS:
        quick, slow = gap <= window, np.isfinite(gap) & (gap > window)
        copied, uncopied = clicked[quick & follows_click], clicked[slow & follows_click]
        # A user's taste also repeats labels, but then it does so after any gap.
        by_taste = uncopied.mean() if len(uncopied) >= _MIN_ROWS / 3 else float(window > HOUR)
        if (
            len(copied) >= _MIN_ROWS
            and quick.mean() > _MIN_RESENT_IMPRESSIONS
            and not repeats.are_its_nature(quick)
            and copied.mean() > max(_NEARLY_ALL, (1 + max(by_taste, clicked.mean())) / 2)
            and by_taste < _NEARLY_ALL
        ):
            yield (
                f"Rows seem to have been resent with a later time: {quick.mean():.0%} of them "
                f"repeat a user and item within {format_duration(window)}, nearly always with the "
                f"same label, which the earlier row would give away. {_RESENT_FIX}"
            )


def _resent_clicks(repeats: _Repeats) -> Iterator[str]:
    """Messages if clicks repeat faster than people click, or often after one fixed delay."""
    gap = repeats.gap
    suspects = [(gap <= window, most, f"within {format_duration(window)}")
                for window, most in _HUMAN_REPEATS.items()]  # fmt: skip
    if len(seconds := (gap[gap <= HOUR] / SECOND).round().astype(int)):
        delay = int(np.bincount(seconds).argmax())
        is_retry = repeats.tick < delay * SECOND < _LONGEST_BURST * repeats.span
        if is_retry and (seconds == delay).mean() > _DOMINANT_DELAY:
            same = np.round(gap / SECOND) == delay
            when = f"exactly {format_duration(delay * SECOND)} later"
            suspects.append((same, _MIN_RESENT_AT_ONE_DELAY, when))
    for resent, most, when in suspects:
        if (
            resent.sum() >= _MIN_ROWS
            and most < resent.mean()
            and not repeats.are_its_nature(resent)
        ):
            yield (
                f"Rows seem to have been resent with a later time: {resent.mean():.0%} of them "
                f"repeat a user and item {when}, and the earlier row would give each away. "
                f"{_RESENT_FIX}"
            )


def _revealing_context(log: EventLog, rows: Array, objective: int) -> Iterator[str]:
    rows = rows[:: max(len(rows) // _CONTEXT_SAMPLE_ROWS, 1)]
    label = log.labels.bits[rows] >> objective & 1
    if min(label.sum(), len(label) - label.sum()) < _MIN_ROWS:
        return
    for name, kind in log.schema.context.items():
        values = _bins(plain(log.context[name].take(rows)), kind == "numeric")
        # Each value's click rate in one half of the rows ranks the other half.
        impressions, clicks = (
            np.bincount(values[::2], w, values.max() + 1) for w in (None, label[::2])
        )
        rate = (clicks + label.mean()) / (impressions + 1)
        if (score := auc(label[1::2], rate[values[1::2]]) or 0) > _REVEALING_AUC:
            yield (
                f"--context {name} gives the label away: on its own it has an AUC of {score:.3f}. "
                "Context must be known before the click. Leave it out, or make it an --outcome."
            )


def _bins(column: pa.Array, numeric: bool) -> Array:
    if numeric:
        numbers = column.fill_null(-np.inf).to_numpy()
        levels = np.linspace(
            0, 1, max(min(len(numbers) // _ROWS_A_BIN, _MAX_BIN_EDGES), _MIN_BIN_EDGES)
        )
        return np.quantile(numbers, levels, method="lower").searchsorted(numbers)
    if pa.types.is_list(column.type):
        column = pa.array(map(str, column.to_pylist()))
    return column.dictionary_encode(null_encoding="encode").indices.to_numpy()
