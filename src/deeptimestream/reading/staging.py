"""The one pass over the event files: ids as text, times and labels as numbers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Schema
from deeptimestream.reading.formats.sheet import SheetBatch
from deeptimestream.reading.parsing.cells import NO_IDS, NoIdError
from deeptimestream.reading.parsing.columns import (
    BadCellError,
    as_ids,
    as_labels,
    as_number_text,
    as_text,
)
from deeptimestream.reading.parsing.time_units import (
    TimeUnitNeededError,
    is_in_doubt,
    settle_time_unit,
)
from deeptimestream.reading.parsing.times import DateOrderNeededError, read_times, settle_date_order
from deeptimestream.reading.roles import Roles
from deeptimestream.reading.workspace import Spool, Workspace


class Staged(NamedTuple):
    events: Spool
    schema: Schema  # with what the pass found out
    sizes: list[int]  # the events from each file


def stage(
    space: Workspace, logs: Sequence[Roles], schema: Schema, *, is_new: bool = False
) -> Staged:
    """Read the files into a spool. Only a log that `is_new` may set the schema's time unit."""
    try:
        return _stage(space, logs, schema, unit_is_settled=schema.time_unit is not None)
    except TimeUnitNeededError:
        unit = settle_time_unit(_time_texts(logs))
    if is_new:
        schema = schema.model_copy(update={"time_unit": unit})
    elif unit not in (None, "s", "yyyymmdd"):
        raise InputError(
            f"The times in {logs[0].sheet.name} look like {unit}, and the model's log had no such "
            f"times. Write them as Unix time or ISO text, or train with --time-unit {unit}."
        )
    return _stage(space, logs, schema, unit_is_settled=True)


def _stage(
    space: Workspace, logs: Sequence[Roles], schema: Schema, unit_is_settled: bool
) -> Staged:
    features = list(dict.fromkeys(name for roles in logs for name in roles.features))
    layout = pa.schema(
        [("user", pa.string()), ("item", pa.string()), ("time", pa.int64())]
        + [("label", pa.int8())] * schema.labelled
        + [(name, pa.string()) for name in features]
        + [("event_id", pa.string())] * any(roles.event_id for roles in logs)
    )
    total, sizes = 0, [0] * len(logs)

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal total
        for file, roles in enumerate(logs):
            for rows in roles.sheet.batches(roles.used):
                if not unit_is_settled and rows.read(roles.columns["time"], is_in_doubt):
                    raise TimeUnitNeededError
                total += len(rows.batch)
                kept = rows.filter(roles.keep_if.holds(rows, schema)) if roles.keep_if else rows
                sizes[file] += len(kept.batch)
                if len(kept.batch):
                    yield pa.record_batch(_convert(kept, roles, schema, layout), schema=layout)

    try:
        events = space.spool("events", layout, batches())
    except DateOrderNeededError as date:
        order = settle_date_order(_time_texts(logs), str(date))
        return _stage(space, logs, schema.model_copy(update={"date_order": order}), unit_is_settled)
    return Staged(events, schema.model_copy(update={"filtered_rows": total - events.rows}), sizes)


def _convert(rows: SheetBatch, roles: Roles, schema: Schema, layout: pa.Schema) -> list[pa.Array]:
    arrays = [
        _ids(rows, roles.columns["user"]),
        _ids(rows, roles.columns["item"]),
        rows.read(roles.columns["time"], lambda column: read_times(column, schema)),
    ]
    if roles.click_if:
        arrays.append(roles.click_if.holds(rows, schema).cast(pa.int8()))
    elif roles.labelled:
        arrays.append(rows.read(roles.columns["label"], as_labels))
    absent = pa.nulls(len(rows.batch), pa.string())
    headers, kinds = roles.features | {"event_id": roles.event_id}, schema.feature_kinds
    for name in layout.names[len(arrays) :]:
        read = as_number_text if kinds.get(name) == "numeric" else as_text
        read = _as_event_ids if name == "event_id" else read
        arrays.append(rows.read(header, read) if (header := headers.get(name)) else absent)
    return arrays


def _as_event_ids(column: pa.Array) -> pa.Array:
    """The column as ids, with null where a row has none."""
    texts = as_text(column)
    missing = pc.or_(texts.is_null(), pc.is_in(texts, pa.array(sorted(NO_IDS))))
    return pc.if_else(missing, None, as_ids(pc.if_else(missing, "0", texts)))


def _ids(rows: SheetBatch, header: str) -> pa.Array:
    def read(column: pa.Array) -> pa.Array:
        try:
            return as_ids(column)
        except BadCellError as error:
            if not isinstance(error.reason, NoIdError):
                raise
            cell = as_text(column[error.row : error.row + 1])[0].as_py()
            fault = "stands for a missing id" if cell else "the cell is empty"
            test = f"{header} != '{cell or ''}'"
            reason = f'{fault}. Fill it in, or train without such rows: --keep-if "{test}"'
            raise BadCellError(error.row, cell, reason) from None

    return rows.read(header, read)


def _time_texts(logs: Sequence[Roles]) -> Iterator[pa.Array]:
    for roles in logs:
        for rows in roles.sheet.batches([roles.columns["time"]]):
            yield rows.read(roles.columns["time"], as_text)
