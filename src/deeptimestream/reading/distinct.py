"""From rows to distinct events: by `event_id`, and then by the rule of `log.repeats`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.event_keys import NO_KEY, event_keys
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.merge import counted_once, only
from deeptimestream.log.repeats import upgraded_marks
from deeptimestream.reading.parsing.cells import quoted
from deeptimestream.reading.roles import Roles
from deeptimestream.reading.staging import Staged
from deeptimestream.reading.workspace import Spool, Workspace
from deeptimestream.storage.arrays import Array

_REPEATED_IDS = """
    SELECT row, first FROM (
        SELECT row, first_value(row) OVER (PARTITION BY id, type ORDER BY time, row) AS first
        FROM events WHERE id IS NOT NULL)
    WHERE row <> first"""
_MAX_REUSED_IDS = 1 / 3  # share of the rows, past which the column is not an event's id
# The id of the job in the name of a part, as Spark and as Arrow write it.
_JOB = re.compile(r"(?<=^part-\d{5}-)[0-9a-f-]{36}|^[0-9a-f]{32}(?=-\d+\.)")


def distinct_events(
    space: Workspace, staged: Staged, files: Sequence[Roles], log: EventLog, strict: bool
) -> EventLog:
    """`log`, which holds the staged rows, without those that repeat an event."""
    rows, joined = log, None
    source = np.repeat(_tables(files), staged.sizes) if log.schema.count_copies else None
    if source is None and log.anonymous is not None:
        table = np.repeat(_tables(files), staged.sizes).astype(np.int64)
        source = np.where(log.user == log.anonymous, table, np.arange(len(log)))
    if names := [roles.event_id for roles in files if roles.event_id]:
        joined = _join_by_event_id(space, staged.events, log, strict)
    if joined:
        log, is_earliest = joined
        batches = staged.events.batches(["user", "item", "event_id"])
        blocks = ([event_keys(b["event_id"], b["user"], b["item"])] for b in batches)
        (keys,) = space.store.join(chain([[np.empty(0, dtype=np.int64)]], blocks))
        source = np.arange(len(log)) if source is None else source.astype(np.int64)
        source[keys != NO_KEY] = -1  # distinct ids all count
        log, source = only(replace(log, event_key=keys), is_earliest), source[is_earliest]
    elif names:
        ignored = log.schema.ignored | {"events": [*log.schema.ignored.get("events", ()), names[0]]}
        changes = {"ignored": ignored, "ignores_event_id": True}
        log = replace(log, schema=log.schema.model_copy(update=changes))
    log = counted_once(log, source)
    return replace(log, with_repeats=rows) if len(log) < len(rows) else log


def _tables(files: Sequence[Roles]) -> Array:
    """A number for each file. One job's parts share one, and so do one name's partitions."""
    numbers: dict[tuple[str, ...], int] = {}

    def number(path: Path) -> int:
        folders = [part for part in path.parent.parts if "=" not in part]
        job = _JOB.search(path.name)
        return numbers.setdefault((*folders, job[0] if job else path.name), len(numbers))

    found = [number(Path(roles.sheet.name)) for roles in files]
    return np.array(found, dtype=np.min_scalar_type(len(numbers)))


def _join_by_event_id(
    space: Workspace, events: Spool, log: EventLog, strict: bool
) -> tuple[EventLog, Array] | None:
    """Rows that share an id are one event: the earliest, which is a click if any of them is.

    Returns the log with those labels, and a mask of the earliest rows.

    Unless `strict`, None if the column turns out not to identify events, as a page view's id.
    """
    layout = pa.schema([("row", pa.int64()), ("first", pa.int64())])
    rows = events.reader(id="event_id", time="time", **{"type": "type"} if log.schema.types else {})
    sql = _REPEATED_IDS if log.schema.types else _REPEATED_IDS.replace(", type", "")
    found = space.query(sql, events=rows)
    row, first = (column.to_numpy() for column in pa.Table.from_batches(found, layout).columns)
    reused = np.flatnonzero((log.user[row] != log.user[first]) | (log.item[row] != log.item[first]))
    if not strict and len(reused) > _MAX_REUSED_IDS * len(log):
        return None
    if len(reused):
        place = reused[row[reused].argmin()]
        one, other = (
            (log.user_ids[log.user[at]].as_py(), log.item_ids[log.item[at]].as_py())
            for at in (first[place], row[place])
        )
        ids = pa.chunked_array(events.column("event_id"))
        raise reused_id_error(ids[row[place]].as_py(), one, other)
    kept = np.ones(len(log), dtype=bool)
    kept[row] = False
    if log.label is not None and len(row):
        differs = log.label[row] != log.label[first]
        log = _upgraded(space, log, first[differs], row[differs])
    return log, kept


def _upgraded(space: Workspace, log: EventLog, first: Array, other: Array) -> EventLog:
    """With a click at each row `first`. Of it and its `other`, one is the click."""
    assert log.label is not None
    label, marks = space.store.copy(log.label), log.marks
    label[first] = 1
    if marks is not None:
        newest_first = np.lexsort([other, log.time[other]])[::-1]  # the last to be written wins
        first, other = first[newest_first], other[newest_first]
        shown, click = np.where(log.label[first], [other, first], [first, other])
        marks = space.store.copy(marks)
        marks[first] = upgraded_marks(marks[shown], marks[click])
    return replace(log, label=label, marks=marks)


def reused_id_error(event_id: str, one: tuple[str, str], other: tuple[str, str]) -> InputError:
    uses = (f"user {quoted(user)} and item {quoted(item)}" for user, item in (one, other))
    return InputError(
        f"event_id {quoted(event_id)} is used for {', and again for '.join(uses)}. Give each "
        "impression an id of its own, or leave out event_id."
    )
