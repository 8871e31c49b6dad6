"""The values that event rows give to their users' and items' attributes, as text."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.attributes import AFTER, SHOWN, Statements, ticks
from deeptimestream.log.schema import Schema
from deeptimestream.reading.workspace import Spool, Workspace
from deeptimestream.storage.arrays import Array, changes, stable_order

_LAYOUT = pa.schema([("code", pa.int32()), ("since", pa.int64()), ("value", pa.string())])
_ENDS = """
    SELECT code, unnest([min(since), max(since)]), value FROM events WHERE value IS NOT NULL
    GROUP BY code, value"""
# What follows a tie stays too: text and numbers sort differently, so any of the tied may win.
_ENDS_OF_RUNS = """
    SELECT * FROM (SELECT DISTINCT code, since, value FROM events WHERE value IS NOT NULL)
    WINDOW by_time AS (PARTITION BY code ORDER BY since, value)
    QUALIFY value IS DISTINCT FROM lag(value) OVER by_time
        OR value IS DISTINCT FROM lead(value) OVER by_time
        OR lag(since) OVER by_time = lag(since, 2) OVER by_time"""
_BREAK = ""  # the value of no cell
_SAMPLE_EVENTS = 500_000
_MIN_EXPECTED_CHANGES = 10
_MAX_CHANGE_RATIO = 0.6  # of the changes from one row of an id to its next, to those by chance


def stated_by(
    space: Workspace,
    events: Spool,
    feature: str,
    codes: Array,
    schema: Schema,
    table: Sequence[Statements],
) -> Statements:
    """The first and the last of each run of rows that give one id one value, in no order.

    A row of a dated side `table` ends a run too.
    """
    breaks = [
        pa.record_batch([part.code, part.since, pa.repeat(_BREAK, len(part.code))], schema=_LAYOUT)
        for part in table
    ]

    def dated(batch: pa.RecordBatch) -> pa.RecordBatch:
        code, is_shown = codes[batch["row"].to_numpy()], np.array(schema.labelled)
        if schema.impression_type is not None:
            is_shown = np.asarray(pc.equal(batch["type"], schema.types[schema.impression_type]))
        since = ticks(batch["time"].to_numpy(), np.where(is_shown, SHOWN, AFTER))
        return pa.record_batch([code, since, batch["value"]], schema=_LAYOUT)

    def query(sql: str, wanted: Array | None = None) -> pa.Table:
        rows = events.reader(value=feature, time="time", **{"type": "type"} if schema.types else {})
        batches: Iterable[pa.RecordBatch] = chain(breaks, map(dated, rows))
        if wanted is not None:
            batches = (batch.filter(wanted[batch["code"].to_numpy()]) for batch in batches)
        found = space.query(sql, events=pa.RecordBatchReader.from_batches(_LAYOUT, batches))
        return pa.Table.from_batches((b.rename_columns(_LAYOUT.names) for b in found), _LAYOUT)

    ends = query(_ENDS)
    owner = ends["code"].to_numpy()
    has_several = np.bincount(owner, minlength=codes.max(initial=0) + 1) > 2
    if has_several.any():  # the usual case has none, and needs no sort
        runs = query(_ENDS_OF_RUNS, has_several)
        ends = pa.concat_tables([ends.filter(~has_several[owner]), runs])
    code, since, value = ends.filter(pc.not_equal(ends["value"], _BREAK)).columns
    return Statements(code.to_numpy(), since.to_numpy(), value.combine_chunks())


def acts_like_attribute(events: Spool, feature: str, codes: Array) -> bool:
    """Whether an id's value mostly stays from one row to its next, as an outcome's would not."""
    every = max(events.rows // _SAMPLE_EVENTS, 1)
    parts = []
    for batch in events.reader(value=feature, time="time"):
        code = codes[batch["row"].to_numpy()]
        parts.append(batch.filter(pc.and_(batch["value"].is_valid(), code % every == 0)))
    rows = pa.Table.from_batches(parts)
    value = rows["value"].combine_chunks().dictionary_encode().indices.to_numpy()
    code = codes[rows["row"].to_numpy()]
    order = stable_order(code, rows["time"].to_numpy())
    follows = ~changes(code[order])
    by_chance = follows.sum() * (1 - np.square(np.bincount(value) / max(len(value), 1)).sum())
    changed = (changes(value[order]) & follows).sum()
    return bool(not changed or _MIN_EXPECTED_CHANGES <= by_chance > changed / _MAX_CHANGE_RATIO)
