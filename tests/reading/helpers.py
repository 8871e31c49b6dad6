"""Small logs as plain Python, to compare what was read with what was written."""

import csv
import io

from deeptimestream.log.attributes import BEFORE, ticks

HEADER = "user_id,item_id,timestamp"
T0 = 1_798_761_600  # 2027-01-01 00:00 UTC


def rows_of(log):
    """(user, item, microseconds), then the label and the context if there are any."""
    columns = [log.user_ids.take(log.user), log.item_ids.take(log.item)]
    columns = [column.to_pylist() for column in columns] + [log.time.tolist()]
    columns += [] if log.label is None else [log.label.tolist()]
    return list(zip(*columns, *log.context.to_pydict().values(), strict=True))


def items_of(log):
    """The undated values."""
    return dict(zip(log.item_ids.to_pylist(), log.item_attributes.to_pylist(), strict=True))


def users_of(log):
    return dict(zip(log.user_ids.to_pylist(), log.user_attributes.to_pylist(), strict=True))


def changes_of(log, feature):
    """The dated values, as (id, seconds after T0, value). A row's is known just after its time."""
    code, since, value = log.changes[feature]
    ids = (log.item_ids if feature.startswith("item:") else log.user_ids).take(code)
    seconds = since // ticks(10**6, BEFORE) - T0
    return list(zip(ids.to_pylist(), seconds.tolist(), value.to_pylist(), strict=True))


def events(n=4, **columns):
    """A dict of columns, of which any can be replaced or added."""
    n = len(next(iter(columns.values()))) if columns else n
    return {
        "user_id": [f"u{i % 2}" for i in range(n)],
        "item_id": [f"i{i % 5}" for i in range(n)],
        "timestamp": [T0 + i for i in range(n)],
    } | columns


def csv_text(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()
