"""The columns of `EventLog.marks`: each event's type, weight, position and outcomes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.repeats import MAX_TYPES
from deeptimestream.log.schema import Schema
from deeptimestream.reading.formats.sheet import listed
from deeptimestream.reading.limits import MAX_POSITIONS
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.columns import BadCellError, map_cells
from deeptimestream.reading.workspace import Spool, Workspace
from deeptimestream.storage.arrays import Array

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


def _numbers(name: str, column: pa.Array, schema: Schema) -> Array:
    codes: dict[str, Sequence[str]] = {"type": schema.types, "position": schema.positions}
    if name in codes:
        column = pc.index_in(column, pa.array(codes[name], pa.string()))
    elif name == "weight":
        column = column.fill_null(1)
    else:
        column = _outcomes(name, column, schema)
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _outcomes(name: str, texts: pa.Array, schema: Schema) -> pa.Array:
    if (decimal := schema.decimal_of(name)) != "comma":
        with suppress(pa.ArrowInvalid):
            if not pc.is_finite(numbers := texts.cast(pa.float64())).false_count:
                return numbers
    try:
        return map_cells(texts, lambda cell: cells.outcome(cell, decimal), pa.float64())
    except BadCellError as error:
        raise InputError(f"--outcome {name.partition(':')[2]}: {error}.") from None
