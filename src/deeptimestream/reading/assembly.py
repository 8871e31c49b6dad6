"""From staged events and side tables to an `EventLog`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.attributes import looked_up, refuse_changes
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.kinds import decimal_mark, typed
from deeptimestream.reading.side_tables import SideTable
from deeptimestream.reading.workspace import Spool, Workspace
from deeptimestream.storage.arrow import positions_in

_SAMPLE_VALUES = 5_000
_DISTINCT_IDS = """
    SELECT id FROM (SELECT DISTINCT id FROM events UNION SELECT id FROM side) ORDER BY id"""
_CODES = "SELECT row, code FROM events JOIN ids USING (id)"
# A few spellings of each one's value are enough to tell whether it changes.
_VALUES_GIVEN = """
    SELECT code, value, last FROM (
        SELECT code, value, min(time) AS first, max(time) AS last
        FROM events WHERE value IS NOT NULL GROUP BY ALL)
    QUALIFY row_number() OVER (PARTITION BY code ORDER BY first, value) <= 4
        OR row_number() OVER (PARTITION BY code ORDER BY last DESC, value) <= 4
    ORDER BY first, value"""
_SAMPLE = f"""
    SELECT value FROM (SELECT DISTINCT value FROM cells WHERE value IS NOT NULL)
    ORDER BY hash(value) LIMIT {_SAMPLE_VALUES}"""


@dataclass(frozen=True)
class NumberedIds:
    """The users or the items of a log."""

    ids: pa.Array
    codes: np.ndarray  # each event's position in `ids`
    texts: dict[str, pa.Array]  # attributes, a row for each id
    side: SideTable | None
    on_events: dict[str, pa.Table]  # the values that events give: `code`, `value` and `last` time


class KnownLog(NamedTuple):
    """The log of the model that rows are read for."""

    log: EventLog
    are_events: bool  # or else candidates, which cannot add to what is known


def number_entities(
    space: Workspace, events: Spool, owner: str, side: SideTable | None
) -> NumberedIds:
    side_ids = pa.table({"id": side.ids if side else pa.array([], pa.string())})
    found = space.query(_DISTINCT_IDS, events=events.reader(id=owner), side=side_ids)
    ids = pa.chunked_array([batch["id"] for batch in found], pa.string()).combine_chunks()
    numbered = pa.table({"id": ids, "code": np.arange(len(ids), dtype=np.int32)})

    codes = space.store.zeros(events.rows, np.int32)
    for batch in space.query(_CODES, events=events.reader(id=owner), ids=numbered):
        codes[batch["row"].to_numpy()] = batch["code"].to_numpy()

    texts, on_events = {}, {}
    if side:
        rows = pc.index_in(ids, side.ids)
        texts = {name: column.take(rows) for name, column in side.texts.items()}
    for field in events.schema.names:
        if field.startswith(f"{owner}:"):
            name = field.partition(":")[2]
            on_events[name] = given = _values_given(space, events, field, codes)
            earliest = given["value"].take(pc.index_in(numbered["code"], given["code"]))
            earliest = earliest.combine_chunks()
            texts[name] = pc.coalesce(texts[name], earliest) if name in texts else earliest
    return NumberedIds(ids, codes, texts, side, on_events)


def refuse_unmatched(owner: str, entities: NumberedIds, side: SideTable) -> None:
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
    space: Workspace,
    events: Spool,
    users: NumberedIds,
    items: NumberedIds,
    schema: Schema,
    known: KnownLog | None = None,
) -> EventLog:
    """Build the log. With no `known` log it is for training, and records its decimal marks."""
    marks = {}
    for feature, kind in schema.feature_kinds.items():
        owner, _, name = feature.partition(":")
        if kind == "numeric":
            texts = {"user": users, "item": items}[owner].texts if owner != "context" else {}
            column = events.reader(value=feature) if owner == "context" else texts.get(name)
            if column is not None and (mark := decimal_mark(sample_values(space, column))):
                marks[feature] = mark
    learned: dict[str, object] = {"decimal_marks": schema.decimal_marks | marks}
    if known is None:
        learned["overruled"] = (*_overruled("user", users), *_overruled("item", items))
    with_marks = schema.model_copy(update=learned)
    return EventLog(
        user_ids=users.ids,
        item_ids=items.ids,
        user=users.codes,
        item=items.codes,
        time=_column(space, events, "time"),
        label=_column(space, events, "label") if schema.labelled else None,
        context=_context(space, events, with_marks),
        user_attributes=_attributes("user", users, with_marks, known),
        item_attributes=_attributes("item", items, with_marks, known),
        schema=schema if known else with_marks,
    )


def _overruled(owner: str, entities: NumberedIds) -> Iterator[str]:
    """The attributes in which the side table differs from the events."""
    for name, given in entities.on_events.items():
        if entities.side and name in entities.side.texts:
            chosen = entities.texts[name].take(given["code"])
            if pc.any(pc.not_equal(chosen, given["value"])).as_py():
                yield f"{owner}:{name}"


def _values_given(space: Workspace, events: Spool, field: str, codes: np.ndarray) -> pa.Table:
    """The distinct values that events give each user or item, earliest first."""
    rows = events.reader(value=field, time="time")
    coded = pa.RecordBatchReader.from_batches(
        rows.schema.append(pa.field("code", pa.int32())),
        (batch.append_column("code", pa.array(codes[batch["row"].to_numpy()])) for batch in rows),
    )
    layout = pa.schema([("code", pa.int32()), ("value", pa.string()), ("last", pa.int64())])
    return pa.Table.from_batches(space.query(_VALUES_GIVEN, events=coded), layout)


def _column(space: Workspace, events: Spool, name: str) -> np.ndarray:
    chunks = chain([pa.array([], events.schema.field(name).type)], events.column(name))
    return space.store.join([chunk.to_numpy()] for chunk in chunks)[0]


def _context(space: Workspace, events: Spool, schema: Schema) -> pa.Table:
    if not schema.context:
        return cells.table_of({}, events.rows)
    fields = {name: f"context:{name}" for name in schema.context}
    marks = {name: schema.mark_of(field) for name, field in fields.items()}

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in events.batches(list(fields.values())):
            columns = {
                name: typed(batch[fields[name]], kind, marks[name], f"Context column {name!r}")
                for name, kind in schema.context.items()
            }
            yield pa.record_batch(columns)

    layout = pa.schema([(name, cells.ARROW_TYPES[kind]) for name, kind in schema.context.items()])
    return space.store.table(layout, batches())


def _attributes(
    owner: str, entities: NumberedIds, schema: Schema, known: KnownLog | None
) -> pa.Table:
    kinds: Mapping[str, Kind] = getattr(schema, f"{owner}_attributes")
    columns = {name: _attribute(owner, name, entities, schema, known) for name in kinds}
    return cells.table_of(columns, len(entities.ids))


def _attribute(
    owner: str, name: str, entities: NumberedIds, schema: Schema, known: KnownLog | None
) -> pa.Array:
    """A value for each id. Rows that give an id another value than it has are refused."""
    feature, ids, side = f"{owner}:{name}", entities.ids, entities.side

    def read(texts: pa.Array) -> pa.Array:
        where = f"{owner.title()} column {name!r}"
        return typed(texts, schema.feature_kinds[feature], schema.mark_of(feature), where)

    values = read(entities.texts.get(name, pa.nulls(len(ids), pa.string())))
    in_table = side.texts.get(name) if side else None
    settled = np.zeros(len(ids), dtype=bool)  # ids whose value is not the events' to give
    if known and name in entities.texts:
        old_ids, table = (getattr(known.log, f"{owner}_{part}") for part in ("ids", "attributes"))
        old = looked_up(ids, old_ids, table[name])
        if side and in_table is not None:
            refuse_changes(
                owner, name, side.ids, looked_up(side.ids, old_ids, table[name]), read(in_table)
            )
        values = pc.coalesce(old, values)
        if known.are_events or feature in schema.overruled:
            settled = old.is_valid().to_numpy(zero_copy_only=False)
        if not known.are_events:
            values = pc.if_else(positions_in(old_ids, ids) >= 0, old, values)
    elif side and in_table is not None:  # in training, the table overrules the events
        settled = pc.is_in(ids, side.ids.filter(in_table.is_valid())).to_numpy(zero_copy_only=False)
    if (given := entities.on_events.get(name)) is not None:
        code, last = given["code"].to_numpy(), given["last"].to_numpy()
        # A model's own training rows may disagree with its log, and must still be readable.
        checked = ~settled[code]
        if known and feature not in schema.overruled:
            checked |= last > known.log.period.end
        given = given.filter(checked)
        code, texts = given["code"].combine_chunks(), given["value"].combine_chunks()
        refuse_changes(owner, name, ids.take(code), values.take(code), read(texts), may_add=False)
    return values
