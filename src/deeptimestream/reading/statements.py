"""The values that event rows give to their users' and items' attributes, as text."""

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
_ENDS_OF_RUNS = """
    SELECT code, since, value FROM events WHERE value IS NOT NULL
    WINDOW by_time AS (PARTITION BY code ORDER BY since, value)
    QUALIFY value IS DISTINCT FROM lag(value) OVER by_time
        OR value IS DISTINCT FROM lead(value) OVER by_time"""
_SAMPLE_EVENTS = 500_000
_MIN_EXPECTED_CHANGES = 10
_MAX_CHANGE_RATIO = 0.6  # of the changes from one row of an id to its next, to those by chance


def stated_by(
    space: Workspace, events: Spool, feature: str, codes: Array, schema: Schema
) -> Statements:
    """The first and the last of each run of rows that give one id one value, in no order."""

    def query(sql: str, wanted: Array | None = None) -> Statements:
        rows = events.reader(value=feature, time="time", **{"type": "type"} if schema.types else {})

        def dated(batch: pa.RecordBatch) -> pa.RecordBatch:
            code, is_shown = codes[batch["row"].to_numpy()], np.array(schema.labelled)
            if schema.impression_type is not None:
                is_shown = np.asarray(pc.equal(batch["type"], schema.types[schema.impression_type]))
            since = ticks(batch["time"].to_numpy(), np.where(is_shown, SHOWN, AFTER))
            batch = pa.record_batch([code, since, batch["value"]], schema=_LAYOUT)
            return batch if wanted is None else batch.filter(wanted[code])

        reader = pa.RecordBatchReader.from_batches(_LAYOUT, map(dated, rows))
        found = (batch.rename_columns(_LAYOUT.names) for batch in space.query(sql, events=reader))
        code, since, value = pa.Table.from_batches(found, _LAYOUT).columns
        return Statements(code.to_numpy(), since.to_numpy(), value.combine_chunks())

    ends = query(_ENDS)
    has_several = np.bincount(ends.code, minlength=codes.max(initial=0) + 1) > 2
    if not has_several.any():  # the usual case, which needs no sort
        return ends
    parts = ends.take(np.flatnonzero(~has_several[ends.code])), query(_ENDS_OF_RUNS, has_several)
    code, since, value = zip(*parts, strict=True)
    return Statements(np.concatenate(code), np.concatenate(since), pa.concat_arrays(value))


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
