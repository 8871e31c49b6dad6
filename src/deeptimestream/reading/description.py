"""What was understood of a log, for people and for programs."""

import shlex
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import typed_items
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.reading.event_types import suggested_options
from deeptimestream.reading.formats.sheet import BATCH_ROWS, listed
from deeptimestream.reading.parsing.cells import quoted
from deeptimestream.reading.parsing.times import zone
from deeptimestream.reading.workspace import workspace
from deeptimestream.storage.arrays import changes
from deeptimestream.storage.arrow import plain
from deeptimestream.storage.columns import in_memory
from deeptimestream.storage.disk import store_for
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND, format_duration

_STEPS = {"day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1000}
_TIME_FORMAT = "%Y-%m-%d %H:%M"
_DISTINCT = "SELECT count(*) FROM (SELECT DISTINCT * FROM events)"


class Histories(BaseModel):
    """Clicks for each user who has any event."""

    mean: float
    median: float
    p90: float
    max: int


class Details(BaseModel):
    resolution: str  # the largest unit of which every gap is a whole number
    ties: int  # events at the same time as an earlier row of their user
    duplicates: int  # rows that repeat an earlier row's user, item and time
    histories: Histories


class Split(BaseModel):
    """When validation and test begin under `--split time`."""

    valid_from: datetime
    test_from: datetime


class Strays(BaseModel):
    """Events that a wrong clock dated far outside the log's period."""

    early: int
    late: int
    examples: list[str]


class Description(BaseModel):
    events: int
    users: int  # with events
    items: int
    clicks: int
    click_rate: float | None  # None in a log of clicks alone; by weight, if there are weights
    anonymous: int  # events with no user
    types: dict[str, int]  # events of each
    attribution: dict[str, int]  # for each target, the impressions that it labels
    open_impressions: int  # whose attribution window is still open at the log's end
    changing: dict[str, int]  # for each attribute, how often it gets a new value
    start: datetime
    end: datetime
    strays: Strays | None
    split: Split | None
    understood: Schema
    details: Details | None  # None in the short form
    leak: str | None = None  # how the log gives its labels away, which training would refuse

    def lines(self) -> list[tuple[str, str]]:
        """A heading and a line of text for each fact."""
        return [(heading, line) for heading, line in self._lines() if line]

    def _lines(self) -> Iterator[tuple[str, str | None]]:
        schema = self.understood
        yield "Events", f"{self.events:,}, of {self.users:,} users and {self.items:,} items"
        if self.anonymous:
            hint = ". If visits have ids, name them with --user-col" * (not self.users)
            yield "Anonymous", f"{self.anonymous:,} events have no user, and so no history{hint}"
        if not schema.has_several_labels:
            yield "Types", _counts(self.types)
        if self.click_rate is None:
            which = " and ".join(schema.targets) or "every row"
            yield "Targets" if schema.targets else "Clicks", f"{which}; negatives are sampled"
        else:
            rule = f", where {schema.click_if}" if schema.click_if else ""
            rate = f"{self.click_rate:.1%}{' by weight' * ('weight' in schema.columns)}"
            yield "Clicks", f"{self.clicks:,} ({rate}){rule}"
        targets = zip(self.attribution, schema.types, strict=False)
        if self.attribution:
            within = f", within {format_duration(schema.attribution_window)}"
            yield "Labels", _counts(self.attribution) + within * (not schema.has_several_labels)
        if unattributed := {
            n: self.types[t] - self.attribution[n]
            for n, t in targets
            if self.types[t] > self.attribution[n]
        }:
            yield "Unattributed", (
                f"{_counts(unattributed)}, which label no impression. Unless they are repeats or "
                "came by another way, lengthen --attribution-window"
            )  # fmt: skip
        if self.open_impressions:
            yield "Still open", f"{self.open_impressions:,} impressions are too new to have a label"
        for column, types in schema.likely_types.items():
            yield "Event types?", (
                f"{quoted(column)} holds {listed(types)}, which all count alike. To tell them "
                f"apart, add {shlex.join(suggested_options(column, types))}"
            )  # fmt: skip
        if schema.keep_if:
            yield "Left out", f"{schema.filtered_rows:,} rows that fail {schema.keep_if}"
        if schema.repeated_rows:
            yield (
                "Repeats",
                f"{schema.repeated_rows:,} more rows repeat an event, which counts once",
            )
        if schema.count_copies:
            yield "Identical rows", "count as separate events, since times are whole hours or days"
        yield "Span", f"{self.start:{_TIME_FORMAT}} to {self.end:{_TIME_FORMAT}} {schema.timezone}"
        if strays := self.strays:
            yield "Wrong clocks", (
                f"{strays.early + strays.late:,} stray events are dated far outside that span "
                f"({strays.early:,} before, {strays.late:,} after), such as "
                f"{'; '.join(strays.examples)}. They set neither the time now nor an item's age"
            )  # fmt: skip
        if split := self.split:
            valid, test = split.valid_from, split.test_from
            text = f"validation from {valid:{_TIME_FORMAT}}, test from {test:{_TIME_FORMAT}}"
            yield "Split by time", text
        yield "Times", ", ".join(filter(None, [schema.date_order, schema.time_unit]))
        yield "Columns", ", ".join(f"{role} = {name}" for role, name in schema.columns.items())
        yield "Context", _by_kind(schema.context)
        yield "Outcomes", ", ".join(schema.outcomes)
        yield "User features", _by_kind(schema.user_attributes)
        yield "Item features", _by_kind(schema.item_attributes)
        yield "Changes of value", _counts(self.changing)
        for table, names in schema.ignored.items():
            yield f"Ignored in {table}", ", ".join(names)
        yield "Cannot train", self.leak
        if details := self.details:
            lengths = details.histories
            yield "Resolution", f"one {details.resolution}"
            yield "Ties", f"{details.ties:,} events share a time with another row of their user"
            yield "Duplicates", f"{details.duplicates:,} rows repeat a user, item and time"
            typical = f"mean {lengths.mean:.1f}, median {lengths.median:g}"
            yield "Clicks a user", f"{typical}, 90% up to {lengths.p90:g}, most {lengths.max:,}"


def describe(
    log: EventLog,
    *,
    short: bool = False,
    split: bool | tuple[int, int] = True,
    memory_limit: str | None = None,
) -> Description:
    """Summarise a log. `short` leaves out the details, which have to group all its events.

    `split` may give the times at which validation and test begin, in place of the default ones.
    """
    schema, labels = log.schema, log.labels
    active, anonymous = _present(log.user, len(log.user_ids)), 0
    is_row = labels.is_row
    if log.anonymous is not None:
        active[log.anonymous] = False
        anonymous = int(((log.user == log.anonymous) & is_row).sum())
    clicked, rate, weight = labels.of(0), None, log.mark("weight")
    if schema.labelled:
        rows = labels.is_impression
        shown, hits = (
            m.sum() if weight is None else weight.sum(where=m, dtype=float) for m in (rows, clicked)
        )
        rate = float(hits / shown) if shown else 0.0
    targets = schema.targets if schema.labelled else ()
    return Description(
        events=int(is_row.sum()),
        anonymous=anonymous,
        types=_by_type(log),
        attribution={name: int(labels.of(n).sum()) for n, name in enumerate(targets)},
        open_impressions=int((labels.is_impression & labels.is_open(log.time)).sum()),
        changing=_changing(log),
        users=int(active.sum()),
        items=int(_present(log.item, len(log.item_ids)).sum()),
        clicks=int(clicked.sum()),
        click_rate=rate,
        start=_datetime(log.period.start, log.schema),
        end=_datetime(log.period.end, log.schema),
        strays=find_strays(log),
        split=_split(log, log.labels.cuts() if split is True else split) if split else None,
        understood=log.schema,
        details=None if short else _details(log, active, is_row, memory_limit),
    )


def _by_type(log: EventLog) -> dict[str, int]:
    names, code = log.schema.types, log.mark("type")
    if code is None:
        return {}
    blocks = store_for(len(log)).blocks(len(log))
    counts = np.sum([np.bincount(code[b].astype(np.int8), minlength=len(names)) for b in blocks], 0)
    return dict(zip(names, counts.tolist(), strict=True))


def _changing(log: EventLog) -> dict[str, int]:
    counts = {}
    for feature, stated in log.changes.items():
        owner, _, name = feature.partition(":")
        undated = plain(getattr(log, f"{owner}_attributes")[name])
        effective = stated.effective(undated)
        is_first = changes(effective.code) & np.asarray(undated.take(effective.code).is_null())
        counts[name] = int((~is_first).sum())
    return {name: count for name, count in counts.items() if count}


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def find_strays(log: EventLog) -> Strays | None:
    rows = store_for(len(log)).where(log.period.is_stray, log.time)
    if not len(rows):
        return None
    rows = rows[np.argsort(log.time[rows], kind="stable")]
    early = int((log.time[rows] < log.period.floor).sum())
    examples = [
        f"user {quoted(log.user_ids[log.user[row]])} "
        f"and item {quoted(log.item_ids[log.item[row]])} "
        f"at {_datetime(log.time[row], log.schema):{_TIME_FORMAT}}"
        for row in dict.fromkeys(rows[[0, -1]].tolist())
    ]
    return Strays(early=early, late=len(rows) - early, examples=examples)


def _split(log: EventLog, cuts: tuple[int, int]) -> Split:
    valid, test = (_datetime(cut, log.schema) for cut in cuts)
    return Split(valid_from=valid, test_from=test)


def _details(
    log: EventLog, active: np.ndarray, is_row: np.ndarray, memory_limit: str | None
) -> Details:
    clicks = np.zeros(len(log.user_ids), np.int64)
    step = 0
    for start in range(0, len(log), BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        np.add.at(clicks, log.user[rows], log.labels.is_click[rows].astype(int))
        step = np.gcd.reduce(log.time[rows] - log.time[0], initial=step)
    events = pa.table({"user": log.user, "time": log.time, "item": typed_items(log, in_memory)})
    if log.anonymous is not None or log.schema.has_several_labels:
        events = events.filter((log.user != log.anonymous) & is_row)
    with workspace(memory_limit=memory_limit) as space:
        ties, duplicates = (
            len(events)
            - sum(batch[0][0].as_py() for batch in space.query(_DISTINCT, events=columns))
            for columns in (events.drop_columns("item"), events)
        )
    clicks = clicks[active] if active.any() else np.zeros(1, np.int64)
    median, p90 = np.quantile(clicks, [0.5, 0.9], method="inverted_cdf")
    return Details(
        resolution=next((name for name, size in _STEPS.items() if step % size == 0), "microsecond"),
        ties=ties,
        duplicates=duplicates + log.schema.repeated_rows,
        histories=Histories(mean=clicks.mean(), median=median, p90=p90, max=int(clicks.max())),
    )


def _present(codes: np.ndarray, size: int) -> np.ndarray:
    present = np.zeros(size, bool)
    present[codes] = True
    return present


def _datetime(time: int, schema: Schema) -> datetime:
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(time))
    return moment.astimezone(zone(schema.timezone))


def _by_kind(kinds: Mapping[str, Kind]) -> str:
    return "; ".join(
        f"{kind}: {', '.join(name for name in kinds if kinds[name] == kind)}"
        for kind in sorted(set(kinds.values()))
    )
