"""The `category` that an event file may repeat on every row, set against a side table's."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.attributes import AFTER, differ, looked_up, ticks
from deeptimestream.log.event_log import EventLog
from deeptimestream.storage.arrays import Array, changes
from deeptimestream.storage.arrow import plain

CATEGORY = "item:category"


def settled(log: EventLog, table_is_dated: bool) -> EventLog:
    """A training log, with the categories that never change made undated, and so quick to read.

    An undated side table that disagrees with the events overrules them, now and in later files.
    """
    if (stated := log.changes.get(CATEGORY)) is None or table_is_dated:
        return log
    undated, schema = plain(log.item_attributes["category"]), log.schema
    in_table = _is_valid(undated)[stated.code]
    if (differ(stated.value, undated.take(stated.code)) & in_table).any():
        schema = schema.model_copy(update={"overruled": (*schema.overruled, CATEGORY)})
    stated = stated.take(np.flatnonzero(~in_table))

    # No sample can tell a value on an item's first row from one that it always had.
    first_seen = np.full(len(undated), log.time.max())
    np.minimum.at(first_seen, log.item, log.time)
    is_early = changes(stated.code) & (stated.since <= ticks(first_seen[stated.code], AFTER))
    undated = stated.take(np.flatnonzero(is_early)).latest(undated)
    varies = np.isin(stated.code, stated.effective(undated).code)
    rest = {f: each for f, each in log.changes.items() if f != CATEGORY}
    rest |= {CATEGORY: stated.take(np.flatnonzero(varies))} if varies.any() else {}
    place = log.item_attributes.column_names.index("category")
    attributes = log.item_attributes.set_column(place, "category", undated)
    return replace(log, item_attributes=attributes, changes=rest, schema=schema)


def without_overruled(log: EventLog, known: EventLog | None) -> EventLog:
    """Later events or candidates, without the categories that a side table overrules."""
    if CATEGORY not in log.schema.overruled:
        return log
    has_one = _is_valid(plain(log.item_attributes["category"]))
    if known is not None:
        has_one |= _is_valid(
            looked_up(log.item_ids, known.item_ids, known.item_attributes["category"])
        )
    if stated := log.changes.get(CATEGORY):
        stated = stated.take(np.flatnonzero(~has_one[stated.code]))
        log = replace(log, changes={**log.changes, CATEGORY: stated})
    if CATEGORY in (names := log.context.column_names):
        given = pc.if_else(has_one[log.item], None, log.context[CATEGORY])
        log = replace(log, context=log.context.set_column(names.index(CATEGORY), CATEGORY, given))
    return log


def _is_valid(column: pa.Array) -> Array:
    return np.array(column.is_valid())
