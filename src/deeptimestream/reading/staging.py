"""The one pass over the event files: ids as text, times and labels as numbers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.schema import ANONYMOUS, Schema
from deeptimestream.reading.formats.sheet import SheetBatch
from deeptimestream.reading.marks import weight_texts
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.cells import NoIdError
from deeptimestream.reading.parsing.columns import (
    BadCellError,
    as_ids,
    as_labels,
    as_number_text,
    as_optional_ids,
    as_text,
    map_cells,
    required,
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
        + [("label", pa.int8())] * schema.has_label_column
        + [("type", pa.string())] * bool(schema.targets)
        + [("weight", pa.string())] * ("weight" in schema.columns)
        + [("position", pa.string())] * ("position" in schema.columns)
        + [("request", pa.string())] * ("request" in schema.columns)
        + [(name, pa.string()) for name in features]
        + [("event_id", pa.string())] * any(roles.event_id for roles in logs)
    )
    filtered, sizes = 0, [0] * len(logs)

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal filtered
        for file, roles in enumerate(logs):
            for rows in roles.sheet.batches(roles.used):
                if not unit_is_settled and rows.read(roles.columns["time"], is_in_doubt):
                    raise TimeUnitNeededError
                kept = rows.filter(roles.keep_if.holds(rows, schema)) if roles.keep_if else rows
                filtered += len(rows.batch) - len(kept.batch)
                if len(kept.batch):
                    batch = pa.record_batch(_convert(kept, roles, schema, layout), schema=layout)
                    batch = _as_typed_events(batch, kept, roles, schema) if roles.labels else batch
                    sizes[file] += len(batch)
                    yield batch

    try:
        events = space.spool("events", layout, batches())
    except DateOrderNeededError as date:
        order = settle_date_order(_time_texts(logs), str(date))
        return _stage(space, logs, schema.model_copy(update={"date_order": order}), unit_is_settled)
    return Staged(events, schema.model_copy(update={"filtered_rows": filtered}), sizes)


def _convert(rows: SheetBatch, roles: Roles, schema: Schema, layout: pa.Schema) -> list[pa.Array]:
    arrays = [
        pa.repeat(ANONYMOUS, len(rows.batch))
        if schema.no_user
        else rows.read(roles.columns["user"], partial(as_optional_ids, missing=ANONYMOUS)),
        _ids(rows, roles.columns["item"]),
        rows.read(roles.columns["time"], lambda column: read_times(column, schema)),
    ]
    if roles.click_if:
        arrays.append(roles.click_if.holds(rows, schema).cast(pa.int8()))
    elif "label" in roles.columns:
        arrays.append(rows.read(roles.columns["label"], as_labels))
    headers = roles.columns | roles.features
    headers |= {"type": headers.get("event", ""), "event_id": roles.event_id or ""}
    for field in list(layout)[len(arrays) :]:
        header, absent = headers.get(field.name), pa.nulls(len(rows.batch), field.type)
        arrays.append(rows.read(header, _reader(field.name, schema)) if header else absent)
    return arrays


def _reader(name: str, schema: Schema) -> Callable[[pa.Array], pa.Array]:
    if name in ("event_id", "request"):
        return partial(as_optional_ids, missing=None)
    if name == "type":
        read = partial(cells.event_type, known=schema.types)
        return lambda column: map_cells(required(as_text(column)), read, pa.string())
    if name == "weight":
        return partial(weight_texts, decimal=schema.decimal)
    if name == "position":
        return lambda column: map_cells(as_text(column), cells.position, pa.string())
    is_number = name.startswith("outcome:") or schema.feature_kinds.get(name) == "numeric"
    return as_number_text if is_number else as_text


def _as_typed_events(
    batch: pa.RecordBatch, rows: SheetBatch, roles: Roles, schema: Schema
) -> pa.RecordBatch:
    """Each row as an impression, followed by an event for each of its labels that is 1."""
    labels = [rows.read(header, as_labels).to_numpy() for header in roles.labels]
    row, column = np.nonzero(np.column_stack([np.ones(len(batch)), *labels]))
    types = pa.array([schema.types[-1], *schema.types[:-1]]).take(column)
    return batch.take(row).set_column(batch.schema.names.index("type"), "type", types)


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
