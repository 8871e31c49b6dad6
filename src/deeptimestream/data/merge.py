"""Two logs as one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.arrays import Array, changes, stable_order
from deeptimestream.data.log import EventLog
from deeptimestream.data.vocabulary import plain, positions_in


def merge_logs(old: EventLog, new: EventLog) -> EventLog:
    """The old events, then all the new ones, which replace any of the same user, item and time.

    An attribute keeps its old value, where it had one.
    """
    user_ids, user, user_attributes = _merge_entities(
        (old.user_ids, new.user_ids),
        (old.user, new.user),
        (old.user_attributes, new.user_attributes),
    )
    item_ids, item, item_attributes = _merge_entities(
        (old.item_ids, new.item_ids),
        (old.item, new.item),
        (old.item_attributes, new.item_attributes),
    )
    time = np.append(old.time, new.time)
    kept = ~_replaced(user, item, time, len(old))
    label = None if old.label is None or new.label is None else np.append(old.label, new.label)
    context = {
        name: pa.concat_arrays([plain(old.context[name]), plain(new.context[name])]).filter(kept)
        for name in old.schema.context
    }
    return EventLog(
        user_ids=user_ids,
        item_ids=item_ids,
        user=user[kept],
        item=item[kept],
        time=time[kept],
        label=None if label is None else label[kept],
        context=pa.table(context),
        user_attributes=user_attributes,
        item_attributes=item_attributes,
        schema=old.schema,
    )


def _merge_entities(
    ids: tuple[pa.Array, pa.Array], codes: tuple[Array, Array], tables: tuple[pa.Table, pa.Table]
) -> tuple[pa.Array, Array, pa.Table]:
    ids = ids[0].cast(pa.string()), ids[1].cast(pa.string())
    merged = pa.concat_arrays(ids).unique().sort()
    recoded = [positions_in(merged, own)[code] for own, code in zip(ids, codes, strict=True)]
    rows = [pc.index_in(merged, value_set=own) for own in ids]
    attributes = {
        name: pc.coalesce(*(plain(t[name]).take(r) for t, r in zip(tables, rows, strict=True)))
        for name in tables[0].column_names
    }
    return merged, np.concatenate(recoded), pa.table(attributes)


def _replaced(user: Array, item: Array, time: Array, old: int) -> Array:
    """Which of the first `old` events stand again among the rest."""
    replaced = np.zeros(len(time), dtype=bool)
    if old < len(time):
        events = np.flatnonzero(time >= time[old:].min())
        events = events[stable_order(user[events], item[events], time[events])]
        group = np.cumsum(changes(user[events], item[events], time[events]))
        replaced[events[np.isin(group, group[events >= old]) & (events < old)]] = True
    return replaced
