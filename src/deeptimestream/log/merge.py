"""Several logs as one, under the rule of `repeats`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.log.attributes import looked_up, refuse_changes
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import resolve_repeats
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.arrow import plain, positions_in
from deeptimestream.storage.disk import store_for


class Merged(NamedTuple):
    log: EventLog  # the old events that stay, then those that are new
    kept: Array  # a mask of the old events: a non-click gives way to its click
    given: Array  # a mask of `log`: the events that the newer log holds, new or not

    @property
    def new_events(self) -> int:
        return len(self.log) - int(self.kept.sum())


def merge_logs(old: EventLog, new: EventLog) -> Merged:
    stack = _Stack([old, new])
    store, since = stack.store, new.time.min(initial=np.iinfo(np.int64).max)
    recent = store.where(lambda time: time >= since, old.time)
    kept, fresh = np.ones(len(old), dtype=bool), np.ones(len(new), dtype=bool)
    given = np.zeros(len(old), dtype=bool)
    if len(recent):
        columns = store.join(chain(stack.columns_of(0, recent), stack.columns_of(1)))
        is_new = np.arange(len(columns[0])) >= len(recent)
        kept[recent], fresh = np.split(resolve_repeats(columns, is_new, store), [len(recent)])
        if not fresh.all():  # if the new rows come first, the old ones that they repeat give way
            given[recent] = ~resolve_repeats(columns[:3], ~is_new, store)[: len(recent)]
    given = np.concatenate([given[kept], np.ones(fresh.sum(), dtype=bool)])
    return Merged(stack.log([kept, fresh]), kept, given)


def counted_once(logs: Sequence[EventLog], source: Array | None) -> EventLog:
    """The logs end to end, without the rows that repeat an event. See `resolve_repeats`."""
    stack = _Stack(logs)
    if len(logs) == 1:
        columns = [logs[0].user, logs[0].item, logs[0].time, *[logs[0].label] * stack.labelled]
    else:
        columns = [*stack.store.join(chain(*map(stack.columns_of, range(len(logs)))))]
    kept = resolve_repeats(columns, source, stack.store)  # type: ignore[arg-type]
    return without_rows(logs, ~kept)


def without_rows(logs: Sequence[EventLog], repeated: Array) -> EventLog:
    """The logs end to end, less the rows that the mask marks, which are counted as repeats."""
    kept = ~repeated
    if len(logs) == 1 and kept.all():
        return logs[0]
    merged = _Stack(logs).log(np.split(kept, np.cumsum([len(log) for log in logs[:-1]], dtype=int)))
    repeats = len(kept) - len(merged) + sum(log.schema.repeated_rows for log in logs)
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
