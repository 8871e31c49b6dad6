"""The one pass over the event files: ids as text, times and labels as numbers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from deeptimestream.data.schema import Schema
from deeptimestream.reading.columns import as_ids, as_labels, as_text
from deeptimestream.reading.roles import Roles
from deeptimestream.reading.sheet import Rows
from deeptimestream.reading.times import DateOrderNeededError, read_times, settle_date_order
from deeptimestream.reading.workspace import Spool, Workspace


class Staged(NamedTuple):
    events: Spool
    schema: Schema  # with what the pass found out
    sizes: list[int]  # the events from each file


def stage(space: Workspace, logs: Sequence[Roles], schema: Schema) -> Staged:
    features = list(dict.fromkeys(name for roles in logs for name in roles.features))
    layout = pa.schema(
        [("user", pa.string()), ("item", pa.string()), ("time", pa.int64())]
        + [("label", pa.int8())] * schema.labelled
        + [(name, pa.string()) for name in features]
    )
    total, sizes = 0, [0] * len(logs)

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal total
        for file, roles in enumerate(logs):
            for rows in roles.sheet.batches(roles.used):
                total += len(rows.batch)
                kept = rows.filter(roles.keep_if.holds(rows, schema)) if roles.keep_if else rows
                sizes[file] += len(kept.batch)
                if len(kept.batch):
                    yield pa.record_batch(_convert(kept, roles, schema, features), schema=layout)

    try:
        events = space.spool("events", layout, batches())
    except DateOrderNeededError as date:
        order = settle_date_order(_time_texts(logs), str(date))
        return stage(space, logs, schema.model_copy(update={"date_order": order}))
    return Staged(events, schema.model_copy(update={"filtered_rows": total - events.rows}), sizes)


def _convert(rows: Rows, roles: Roles, schema: Schema, features: Sequence[str]) -> list[pa.Array]:
    arrays = [
        rows.read(roles.columns["user"], as_ids),
        rows.read(roles.columns["item"], as_ids),
        rows.read(roles.columns["time"], lambda column: read_times(column, schema)),
    ]
    if roles.click_if:
        arrays.append(roles.click_if.holds(rows, schema).cast(pa.int8()))
    elif roles.labelled:
        arrays.append(rows.read(roles.columns["label"], as_labels))
    absent = pa.nulls(len(rows.batch), pa.string())
    headers = map(roles.features.get, features)
    return arrays + [rows.read(header, as_text) if header else absent for header in headers]


def _time_texts(logs: Sequence[Roles]) -> Iterator[pa.Array]:
    for roles in logs:
        for rows in roles.sheet.batches([roles.columns["time"]]):
            yield rows.read(roles.columns["time"], as_text)
