"""From staged events and side tables to an `EventLog`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.data.log import EventLog
from deeptimestream.data.schema import Decimal, Kind, Schema
from deeptimestream.errors import InputError
from deeptimestream.reading import cells
from deeptimestream.reading.features import decimal_mark, typed
from deeptimestream.reading.side_tables import SideTable
from deeptimestream.reading.workspace import Spool, Workspace

_SAMPLE_VALUES = 5_000
_DISTINCT_IDS = """
    SELECT id FROM (SELECT DISTINCT id FROM events UNION SELECT id FROM side) ORDER BY id"""
_CODES = "SELECT row, code FROM events JOIN ids USING (id)"
_EARLIEST_VALUES = """
    SELECT code, value FROM (
        SELECT code, value, min(time) AS time FROM events WHERE value IS NOT NULL GROUP BY ALL)
    QUALIFY row_number() OVER (PARTITION BY code ORDER BY time, value) = 1"""
_SAMPLE = f"""
    SELECT value FROM (SELECT DISTINCT value FROM cells WHERE value IS NOT NULL)
    ORDER BY hash(value) LIMIT {_SAMPLE_VALUES}"""


@dataclass(frozen=True)
class Entities:
    """The users or the items of a log."""

    ids: pa.Array
    codes: np.ndarray  # each event's position in `ids`
    texts: dict[str, pa.Array]  # attributes, a row for each id


def number_entities(
    space: Workspace, events: Spool, owner: str, side: SideTable | None
) -> Entities:
    side_ids = pa.table({"id": side.ids if side else pa.array([], pa.string())})
    found = space.query(_DISTINCT_IDS, events=events.reader(id=owner), side=side_ids)
    ids = pa.chunked_array([batch["id"] for batch in found], pa.string()).combine_chunks()
    numbered = pa.table({"id": ids, "code": np.arange(len(ids), dtype=np.int32)})

    codes = space.keep.zeros(events.rows, np.int32)
    for batch in space.query(_CODES, events=events.reader(id=owner), ids=numbered):
        codes[batch["row"].to_numpy()] = batch["code"].to_numpy()

    texts = {}
    if side:
        rows = pc.index_in(ids, side.ids)
        texts = {name: column.take(rows) for name, column in side.texts.items()}
    for field in events.schema.names:
        if field.startswith(f"{owner}:"):
            name = field.partition(":")[2]
            earliest = _earliest(space, events, field, codes, len(ids))
            texts[name] = pc.coalesce(texts[name], earliest) if name in texts else earliest
    return Entities(ids, codes, texts)


def refuse_unmatched(owner: str, entities: Entities, side: SideTable) -> None:
    active = np.zeros(len(entities.ids), bool)
    active[entities.codes] = True
    if len(entities.ids) == active.sum() + len(side.ids):
        example = entities.ids[entities.codes[0]]
        raise InputError(
            f"No id in {side.name} matches the events: it has {cells.quoted(side.ids[0])} where "
            f"they have {cells.quoted(example)}. Ids are text, so 007 and 7 differ. "
            f"Check --{owner}s and --{owner}-col."
        )


def sample_values(space: Workspace, column: pa.Array | pa.RecordBatchReader) -> list[str]:
    """Distinct cells, chosen in a way that does not depend on the order of the rows."""
    table = pa.table({"value": column}) if isinstance(column, pa.Array) else column
    return [cell for batch in space.query(_SAMPLE, cells=table) for cell in batch[0].to_pylist()]


def assemble(
    space: Workspace, events: Spool, users: Entities, items: Entities, schema: Schema
) -> EventLog:
    return EventLog(
        user_ids=users.ids,
        item_ids=items.ids,
        user=users.codes,
        item=items.codes,
        time=_column(space, events, "time"),
        label=_column(space, events, "label") if schema.labelled else None,
        context=_context(space, events, schema),
        user_attributes=_attributes(space, "User", users, schema.user_attributes, schema),
        item_attributes=_attributes(space, "Item", items, schema.item_attributes, schema),
        schema=schema,
    )


def _earliest(
    space: Workspace, events: Spool, field: str, codes: np.ndarray, entities: int
) -> pa.Array:
    """For each user or item, the value on its earliest event that has one."""
    rows = events.reader(value=field, time="time")
    coded = pa.RecordBatchReader.from_batches(
        rows.schema.append(pa.field("code", pa.int32())),
        (batch.append_column("code", pa.array(codes[batch["row"].to_numpy()])) for batch in rows),
    )
    layout = pa.schema([("code", pa.int32()), ("value", pa.string())])
    found = pa.Table.from_batches(space.query(_EARLIEST_VALUES, events=coded), layout)
    place = np.full(entities, -1)
    place[found["code"].to_numpy()] = np.arange(len(found))
    return found["value"].combine_chunks().take(pa.array(place, mask=place < 0))


def _column(space: Workspace, events: Spool, name: str) -> np.ndarray:
    chunks = chain([pa.array([], events.schema.field(name).type)], events.column(name))
    return space.keep.join([chunk.to_numpy()] for chunk in chunks)[0]


def _context(space: Workspace, events: Spool, schema: Schema) -> pa.Table:
    if not schema.context:
        return cells.table_of({}, events.rows)
    fields = {name: f"context:{name}" for name in schema.context}
    marks = {
        name: _mark(space, events.reader(value=fields[name]), kind, schema)
        for name, kind in schema.context.items()
    }

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in events.batches(list(fields.values())):
            columns = {
                name: typed(batch[fields[name]], kind, marks[name], f"Context column {name!r}")
                for name, kind in schema.context.items()
            }
            yield pa.record_batch(columns)

    layout = pa.schema([(name, cells.ARROW_TYPES[kind]) for name, kind in schema.context.items()])
    return space.keep.table(layout, batches())


def _attributes(
    space: Workspace, owner: str, entities: Entities, kinds: Mapping[str, Kind], schema: Schema
) -> pa.Table:
    columns = {}
    for name, kind in kinds.items():
        texts = entities.texts.get(name, pa.nulls(len(entities.ids), pa.string()))
        mark = _mark(space, texts, kind, schema)
        columns[name] = typed(texts, kind, mark, f"{owner} column {name!r}")
    return cells.table_of(columns, len(entities.ids))


def _mark(
    space: Workspace, column: pa.Array | pa.RecordBatchReader, kind: Kind, schema: Schema
) -> Decimal | None:
    if kind != "numeric":
        return None
    return decimal_mark(sample_values(space, column)) or schema.decimal
