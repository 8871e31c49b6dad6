"""Several logs as one, under the rule of `repeats`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.attributes import looked_up, refuse_changes
from deeptimestream.log.event_keys import NO_KEY
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import resolve_repeats
from deeptimestream.ops.cpu.search import search_sorted
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.arrow import plain, positions_in
from deeptimestream.storage.columns import ColumnStore
from deeptimestream.storage.disk import store_for


class Merged(NamedTuple):
    log: EventLog  # the old events that stay, then those that are new
    kept: Array  # a mask of the old events: a non-click gives way to its click
    given: Array  # a mask of `log`: the events that the newer log holds, new or not

    @property
    def new_events(self) -> int:
        return len(self.log) - int(self.kept.sum())


def merge_logs(old: EventLog, new: EventLog) -> Merged:
    store = store_for(len(old) + len(new))
    kept, fresh = np.ones(len(old), dtype=bool), np.ones(len(new), dtype=bool)
    given, is_open = np.zeros(len(old), dtype=bool), np.ones(len(new), dtype=bool)
    old_rows, new_rows = _same_ids(old, new, store)
    if len(old_rows):  # an event keeps the time that it has, and can only become a click
        is_click = np.zeros(len(old_rows), dtype=bool)
        if old.label is not None and new.label is not None:
            is_click = new.label[new_rows] > old.label[old_rows]
        kept[old_rows], fresh[new_rows] = ~is_click, is_click
        given[old_rows], is_open[new_rows] = True, False
        new = replace(new, time=store.copy(new.time))
        new.time[new_rows] = old.time[old_rows]

    stack, since = _Stack([old, new]), new.time.min(initial=np.iinfo(np.int64).max)
    recent = store.where(lambda time: time >= since, old.time)
    groups = [(recent, is_open)]
    if old.event_key is not None and new.event_key is not None:  # other ids are other events
        has_id = old.event_key[recent] != NO_KEY
        groups = [(recent[~has_id], is_open), (recent[has_id], new.event_key == NO_KEY)]
    for old_rows, may_repeat in groups:
        old_rows = store.take(old_rows, store.where(kept.__getitem__, old_rows))
        new_rows = store.where(np.logical_and, may_repeat, fresh)
        if not len(old_rows) or not len(new_rows):
            continue
        columns = store.join(chain(stack.columns_of(0, old_rows), stack.columns_of(1, new_rows)))
        is_new = np.arange(len(columns[0])) >= len(old_rows)
        stays = resolve_repeats(columns, is_new, store)
        kept[old_rows], fresh[new_rows] = np.split(stays, [len(old_rows)])
        if not stays.all():  # if the new rows come first, the old ones that they repeat give way
            given[old_rows] |= ~resolve_repeats(columns[:3], ~is_new, store)[: len(old_rows)]
    given = np.concatenate([given[kept], np.ones(fresh.sum(), dtype=bool)])
    return Merged(stack.log([kept, fresh]), kept, given)


def _same_ids(old: EventLog, new: EventLog, store: ColumnStore) -> tuple[Array, Array]:
    """Pairs of an old and a new row with one `event_id`, user and item."""
    if old.event_key is None or new.event_key is None or not len(new):
        return np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64)
    order = store.order(new.event_key)
    keys = store.take(new.event_key, order)

    def place(key: Array) -> Array:
        return np.minimum(search_sorted(keys, key), len(keys) - 1)

    rows = store.where(lambda key: (key != NO_KEY) & (keys[place(key)] == key), old.event_key)
    return rows, order[place(old.event_key[rows])]


def merge_all(logs: Sequence[EventLog]) -> EventLog:
    merged = reduce(lambda old, new: merge_logs(old, new).log, logs)
    return _counting_repeats(merged, logs)


def counted_once(log: EventLog, source: Array | None) -> EventLog:
    """Without the rows that repeat an event. See `resolve_repeats`."""
    columns: list[Array] = [
        log.user,
        log.item,
        log.time,
        *([] if log.label is None else [log.label]),
    ]
    return only(log, resolve_repeats(columns, source, store_for(len(log))))


def only(log: EventLog, kept: Array) -> EventLog:
    """The rows that the mask marks. The others are counted as repeats."""
    return log if kept.all() else _counting_repeats(_Stack([log]).log([kept]), [log])


def _counting_repeats(merged: EventLog, logs: Sequence[EventLog]) -> EventLog:
    repeats = sum(len(log) + log.schema.repeated_rows for log in logs) - len(merged)
    return replace(merged, schema=merged.schema.model_copy(update={"repeated_rows": repeats}))


def with_attributes_of(known: EventLog, log: EventLog) -> EventLog:
    """`log` with the attributes of `known`. Where `log` gives no value, it has that of `known`."""

    def filled(ids: pa.Array, given: pa.Table, known_ids: pa.Array, old: pa.Table) -> pa.Table:
        columns = {name: looked_up(ids, known_ids, old[name]) for name in old.column_names}
        for name in given.column_names:
            columns[name] = pc.coalesce(plain(given[name]), columns[name])
        return pa.table(columns) if columns else given

    kinds = {name: getattr(known.schema, name) for name in ("user_attributes", "item_attributes")}
    return replace(
        log,
        user_attributes=filled(
            log.user_ids, log.user_attributes, known.user_ids, known.user_attributes
        ),
        item_attributes=filled(
            log.item_ids, log.item_attributes, known.item_ids, known.item_attributes
        ),
        schema=log.schema.model_copy(update=kinds),
    )


class _Stack:
    """Logs with their users and items under one numbering."""

    def __init__(self, logs: Sequence[EventLog]) -> None:
        self._logs, self.store = logs, store_for(sum(map(len, logs)))
        self.labelled = logs[0].label is not None
        self._user_ids, self._users, self._user_attributes = _merge_entities(
            "user", [log.user_ids for log in logs], [log.user_attributes for log in logs]
        )
        self._item_ids, self._items, self._item_attributes = _merge_entities(
            "item", [log.item_ids for log in logs], [log.item_attributes for log in logs]
        )

    def columns_of(self, number: int, rows: Array | None = None) -> Iterator[list[Array]]:
        """The user, item, time and any label of one log's `rows`, a block at a time."""
        log, users, items = self._logs[number], self._users[number], self._items[number]
        for block in self.store.blocks(len(log if rows is None else rows)):
            at = block if rows is None else rows[block]
            label = [] if log.label is None else [log.label[at]]
            yield [users[log.user[at]], items[log.item[at]], log.time[at], *label]

    def log(self, kept: Sequence[Array]) -> EventLog:
        """The events that each log's mask marks."""
        store, first = self.store, self._logs[0]
        masks = [mask[block] for mask in kept for block in store.blocks(len(mask))]
        blocks = chain(*map(self.columns_of, range(len(kept))))
        user, item, time, *label = store.join(
            [column[mask] for column in block] for block, mask in zip(blocks, masks, strict=True)
        )
        event_key = None
        if any(log.event_key is not None for log in self._logs):
            keys = (
                np.zeros_like(log.time[block]) if log.event_key is None else log.event_key[block]
                for log in self._logs
                for block in store.blocks(len(log))
            )
            (event_key,) = store.join([key[mask]] for key, mask in zip(keys, masks, strict=True))
        context = pa.table({})
        if names := first.schema.context:
            tables = (log.context[block] for log in self._logs for block in store.blocks(len(log)))
            batches = (
                pa.record_batch({name: plain(table[name]) for name in names}).filter(mask)
                for table, mask in zip(tables, masks, strict=True)
            )
            layout = pa.schema({name: plain(first.context[name][:0]).type for name in names})
            context = store.table(layout, batches)
        return EventLog(
            user_ids=self._user_ids,
            item_ids=self._item_ids,
            user=user,
            item=item,
            time=time,
            label=label[0] if label else None,
            context=context,
            user_attributes=self._user_attributes,
            item_attributes=self._item_attributes,
            schema=first.schema,
            event_key=event_key,
        )


def _merge_entities(
    owner: str, ids: Sequence[pa.Array], tables: Sequence[pa.Table]
) -> tuple[pa.Array, list[Array], pa.Table]:
    """The union of the ids, the positions of each log's ids in it, and their attributes."""
    if len(ids) == 1:
        return ids[0], [np.arange(len(ids[0]), dtype=np.int32)], tables[0]
    ids = [each.cast(pa.string()) for each in ids]
    merged = pa.concat_arrays(ids).unique().sort()
    places, attributes = [positions_in(merged, each) for each in ids], dict[str, pa.Array]()
    for table, place in zip(tables, places, strict=True):
        rows = np.full(len(merged), -1)
        rows[place] = np.arange(len(place))
        for name in table.column_names:
            column = plain(table[name]).take(pa.array(rows, mask=rows < 0))
            if name in attributes:
                refuse_changes(owner, name, merged, attributes[name], column)
                column = pc.coalesce(attributes[name], column)
            attributes[name] = column
    return merged, places, pa.table(attributes)
