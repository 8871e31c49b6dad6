"""Several logs as one, under the rule of `repeats`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.attributes import AFTER, Statements, differ, looked_up, ticks
from deeptimestream.log.event_keys import NO_KEY
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import resolve_repeats, typed, typed_items, upgraded_marks
from deeptimestream.log.requests import with_requests_of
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
        if old.request_key is not None and new.request_key is not None:
            keys = store.copy(new.request_key)
            keys[new_rows] = old.request_key[old_rows]
            new = replace(new, request_key=keys)
        if old.marks is not None and new.marks is not None:
            marks = store.copy(new.marks)
            marks[new_rows] = upgraded_marks(old.marks[old_rows], marks[new_rows])
            new = replace(new, marks=marks)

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
    old_keys, new_keys = _typed_keys(old, store), _typed_keys(new, store)
    order = store.order(new_keys)
    keys = store.take(new_keys, order)

    def place(key: Array) -> Array:
        return np.minimum(search_sorted(keys, key), len(keys) - 1)

    rows = store.where(lambda key: (key != NO_KEY) & (keys[place(key)] == key), old_keys)
    return rows, order[place(old_keys[rows])]


def _typed_keys(log: EventLog, store: ColumnStore) -> Array:
    assert log.event_key is not None
    if (types := log.mark("type")) is None:
        return log.event_key
    return store.map(lambda key, code: typed(key, code) * (key != NO_KEY), log.event_key, types)


def merge_all(logs: Sequence[EventLog]) -> EventLog:
    merged = reduce(lambda old, new: merge_logs(old, new).log, logs)
    return _counting_repeats(merged, logs)


def counted_once(log: EventLog, source: Array | None) -> EventLog:
    """Without the rows that repeat an event. See `resolve_repeats`."""
    store, label = store_for(len(log)), [] if log.label is None else [log.label]
    columns: list[Array] = [log.user, typed_items(log, store), log.time, *label]
    return only(log, resolve_repeats(columns, source, store))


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
    changes = dict(log.changes)
    for feature, stated in known.changes.items():
        ids = (getattr(each, f"{feature.partition(':')[0]}_ids") for each in (log, known))
        stated = stated._replace(code=positions_in(*ids)[stated.code])
        there = stated.take(np.flatnonzero(stated.code >= 0))
        changes[feature] = Statements.of([there, *filter(None, [changes.get(feature)])])
    kinds["vector_sizes"] = known.schema.vector_sizes
    return replace(
        log,
        changes=changes,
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
        self._users, self._items = (_merge_entities(owner, logs) for owner in ("user", "item"))

    def columns_of(self, number: int, rows: Array | None = None) -> Iterator[list[Array]]:
        """The user, item, time and any label of one log's events, a block at a time.

        With `rows`, those alone, and with the items `typed`, as `resolve_repeats` takes them.
        """
        log, users, items = self._logs[number], self._users.codes[number], self._items.codes[number]
        types = None if rows is None else log.mark("type")
        for block in self.store.blocks(len(log if rows is None else rows)):
            at = block if rows is None else rows[block]
            label = [] if log.label is None else [log.label[at]]
            item = typed(items[log.item[at]], None if types is None else types[at])
            yield [users[log.user[at]], item, log.time[at], *label]

    def log(self, kept: Sequence[Array]) -> EventLog:
        """The events that each log's mask marks."""
        store, first = self.store, self._logs[0]
        masks = [mask[block] for mask in kept for block in store.blocks(len(mask))]
        blocks = chain(*map(self.columns_of, range(len(kept))))
        user, item, time, *label = store.join(
            [column[mask] for column in block] for block, mask in zip(blocks, masks, strict=True)
        )

        def keys(name: str) -> Array | None:
            columns = [getattr(log, name) for log in self._logs]
            if all(column is None for column in columns):
                return None
            parts = (
                np.zeros_like(log.time[block]) if column is None else column[block]
                for log, column in zip(self._logs, columns, strict=True)
                for block in store.blocks(len(log))
            )
            return store.join([key[mask]] for key, mask in zip(parts, masks, strict=True))[0]

        marks = None
        if first.marks is not None:
            parts = (
                log.marks[block]
                for log in self._logs
                for block in store.blocks(len(log))
                if log.marks is not None
            )
            (marks,) = store.join([part[mask]] for part, mask in zip(parts, masks, strict=True))
        context = pa.table({})
        if names := first.schema.context:
            tables = (log.context[block] for log in self._logs for block in store.blocks(len(log)))
            batches = (
                pa.record_batch({name: plain(table[name]) for name in names}).filter(mask)
                for table, mask in zip(tables, masks, strict=True)
            )
            layout = pa.schema({name: plain(first.context[name][:0]).type for name in names})
            context = store.table(layout, batches)
        log = EventLog(
            user_ids=self._users.ids,
            item_ids=self._items.ids,
            user=user,
            item=item,
            time=time,
            label=label[0] if label else None,
            context=context,
            user_attributes=self._users.attributes,
            item_attributes=self._items.attributes,
            schema=first.schema,
            event_key=keys("event_key"),
            request_key=keys("request_key") if "request" in first.schema.columns else None,
            marks=marks,
            changes=self._users.changes | self._items.changes,
        )
        for number, (each, mask) in enumerate(zip(self._logs, kept, strict=True)):
            if each.request_key is not None and len(rows := np.flatnonzero(~mask)):
                users, items = self._users.codes[number], self._items.codes[number]
                copies = users[each.user[rows]], items[each.item[rows]], each.time[rows]
                log = with_requests_of(log, *copies, each.request_key[rows], store)
        return log


class _Entities(NamedTuple):
    ids: pa.Array  # the union of the logs'
    codes: list[Array]  # where each log's ids are in it
    attributes: pa.Table
    changes: dict[str, Statements]


def _merge_entities(owner: str, logs: Sequence[EventLog]) -> _Entities:
    ids = [getattr(log, f"{owner}_ids").cast(pa.string()) for log in logs]
    tables = [getattr(log, f"{owner}_attributes") for log in logs]
    if len(logs) == 1:
        own = {f: stated for f, stated in logs[0].changes.items() if f.startswith(f"{owner}:")}
        return _Entities(ids[0], [np.arange(len(ids[0]), dtype=np.int32)], tables[0], own)
    merged = pa.concat_arrays(ids).unique().sort()
    places, attributes = [positions_in(merged, each) for each in ids], dict[str, pa.Array]()
    changes, is_known = dict[str, Statements](), np.zeros(len(merged), dtype=bool)
    for log, table, place in zip(logs, tables, places, strict=True):
        rows = np.full(len(merged), -1)
        rows[place] = np.arange(len(place))
        for name in table.column_names:
            feature = f"{owner}:{name}"
            column = plain(table[name]).take(pa.array(rows, mask=rows < 0))
            older = changes.get(feature)
            if stated := log.changes.get(feature):
                stated = stated._replace(code=place[stated.code])
            parts = [older, stated]
            if name in attributes:
                column, given = pc.if_else(is_known, attributes[name], column), column
                if news := _news(given, older.latest(column) if older else column, stated, logs):
                    parts = [older and older.without(news), stated, news]
            attributes[name] = column
            if any(parts):
                changes[feature] = Statements.of(list(filter(None, parts)))
        is_known[place] = True
    return _Entities(merged, places, pa.table(attributes), changes)


def _news(
    given: pa.Array, latest: pa.Array, dated: Statements | None, logs: Sequence[EventLog]
) -> Statements | None:
    """What a newer table changes. It has no times, so it holds from the end of the logs.

    An id's first value holds for all the newer events, as a new id's does.
    """
    is_first = np.asarray(latest.is_null())
    is_new = differ(given, latest) & np.asarray(given.is_valid())
    if dated:
        is_new[dated.code] &= is_first[dated.code]
    if not len(code := np.flatnonzero(is_new).astype(np.int32)):
        return None
    since = np.where(is_first[code], logs[0].period.end, max(log.period.end for log in logs))
    return Statements(code, ticks(since, AFTER), given.take(code))
