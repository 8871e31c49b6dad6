"""The columns of `EventLog.marks`: each event's type, weight, position and outcomes."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import MAX_TYPES
from deeptimestream.log.schema import DecimalMark, Schema
from deeptimestream.reading.formats.sheet import listed
from deeptimestream.reading.limits import MAX_POSITIONS, MAX_WEIGHT
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.columns import BadCellError, as_number_text, map_cells
from deeptimestream.reading.parsing.kinds import plain_numbers
from deeptimestream.reading.workspace import Spool, Workspace
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for

CODED = ("type", "position")  # the other marks are amounts
_OUT_OF_RANGE = (pc.less, 0), (pc.greater, MAX_WEIGHT)
_LARGEST = float(np.finfo(np.float32).max)


def with_codes(events: Spool, schema: Schema, impression: str | None) -> Schema:
    """The schema of a training log, with the types and the positions that its events have."""
    found: dict[str, object] = {}
    if "position" in schema.columns:
        if not (positions := _counted(events, "position", MAX_POSITIONS, "--position-col")):
            raise InputError(f"--position-col {schema.columns['position']} is empty in every row.")
        found["positions"] = tuple(sorted(positions, key=lambda name: (len(name), name)))
    if schema.targets:
        counts = _counted(events, "type", MAX_TYPES, "--event-col")
        asked = {cells.event_type(name): f"--target {name}" for name in schema.targets}
        if impression is not None:
            asked[cells.event_type(impression)] = f"--impression {impression}"
        for name, code in zip(schema.targets, asked, strict=False):
            if schema.has_several_labels and code not in counts:
                raise InputError(f"--label-col {name} is 0 in every row, so it cannot be learned.")
        if missing := [option for code, option in asked.items() if code not in counts]:
            raise InputError(
                f"{missing[0]} never occurs in column {schema.columns['event']!r}, whose types are "
                f"{listed(sorted(counts))}. Check its spelling, and any --keep-if."
            )
        others = sorted(counts.keys() - asked.keys(), key=lambda name: (-counts[name], name))
        found["types"] = (*asked, *others)
    return schema.model_copy(update=found)


def _counted(events: Spool, name: str, limit: int, option: str) -> Counter[str]:
    counts = Counter[str]()
    for column in events.column(name):
        found = pc.value_counts(column.drop_null())[: limit + 1]
        counts.update({each["values"]: each["counts"] for each in found.to_pylist()})
        if len(counts) > limit:
            raise InputError(
                f"The column of {option} has more than {limit:,} values, the limit. Check that it "
                "is the right one, or group its values."
            )
    return counts


def recoded(log: EventLog, schema: Schema) -> EventLog:
    """A log that was read on its own, with the codes that `schema` has for types and positions."""
    own = log.schema
    if log.marks is None or (own.types, own.positions) == (schema.types, schema.positions):
        return log
    for name in own.types:
        try:
            cells.event_type(name, schema.types)
        except ValueError as error:
            raise InputError(f"This log's {name!r} {error}.") from None
    if (code := schema.impression_type) is not None and own.types[code] != schema.types[code]:
        raise InputError(f"The model was trained with --impression {schema.types[code]}.")

    def block(marks: Array) -> list[Array]:
        marks = marks.copy()
        for name, names in ("type", own.types), ("position", own.positions):
            if names:
                codes = marks[:, own.marks.index(name)]
                texts = pa.array(names).take(pa.array(codes, from_pandas=True).cast(pa.int32()))
                codes[:] = _numbers(name, texts, schema)
        return [marks]

    store, codes = store_for(len(log)), {"types": schema.types, "positions": schema.positions}
    (marks,) = store.join(block(log.marks[rows]) for rows in store.blocks(len(log)))
    return replace(log, marks=marks, schema=own.model_copy(update=codes))


def read_marks(space: Workspace, events: Spool, schema: Schema) -> Array | None:
    if not (names := schema.marks):
        return None
    staged = [name for name in names if name in events.schema.names]

    def block(batch: pa.RecordBatch) -> list[Array]:
        absent = pa.nulls(len(batch), pa.string())
        columns = [_numbers(n, batch[n] if n in staged else absent, schema) for n in names]
        return [np.column_stack(columns).clip(-_LARGEST, _LARGEST).astype(np.float32)]

    empty = [np.empty((0, len(names)), dtype=np.float32)]
    return space.store.join(chain([empty], map(block, events.batches(["time", *staged]))))[0]


def weight_texts(column: pa.Array, decimal: DecimalMark | None) -> pa.Array:
    """Checked here, where the row is known. Only the whole column shows its decimal mark."""
    texts = as_number_text(column)
    numbers = plain_numbers(texts, decimal)
    if numbers is None or any(test(numbers, end).true_count for test, end in _OUT_OF_RANGE):
        map_cells(texts, partial(cells.weight, decimal=decimal or "comma"), pa.float64())
    return texts


def _numbers(name: str, column: pa.Array, schema: Schema) -> Array:
    if name in CODED:
        codes = schema.types if name == "type" else schema.positions
        column = pc.index_in(column, pa.array(codes, pa.string()))
    else:
        column = _amounts(name, column, schema)
    column = column.fill_null(1) if name == "weight" else column
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _amounts(name: str, texts: pa.Array, schema: Schema) -> pa.Array:
    if (numbers := plain_numbers(texts, decimal := schema.decimal_of(name))) is not None:
        return numbers
    try:
        return map_cells(texts, partial(cells.mark, name, decimal=decimal), pa.float64())
    except BadCellError as error:
        raise InputError(f"Column {schema.mark_columns[name]!r}: {error}.") from None
