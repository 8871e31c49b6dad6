"""From staged events and side tables to an `EventLog`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.errors import InputError
from deeptimestream.log.attributes import BEFORE, Statements, ticks
from deeptimestream.log.event_keys import event_keys
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.schema import ANONYMOUS, Schema
from deeptimestream.reading.marks import CODED, read_marks
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.kinds import decimal_mark, typed, vector_size
from deeptimestream.reading.side_tables import SideTable
from deeptimestream.reading.statements import stated_by
from deeptimestream.reading.workspace import Spool, Workspace
from deeptimestream.storage.arrow import positions_in

_SAMPLE_VALUES = 5_000
_DISTINCT_IDS = """
    SELECT id FROM (SELECT DISTINCT id FROM events UNION SELECT id FROM side) ORDER BY id"""
_CODES = "SELECT row, code FROM events JOIN ids USING (id)"
_SAMPLE = f"""
    SELECT value FROM (SELECT DISTINCT value FROM cells WHERE value IS NOT NULL)
    ORDER BY hash(value) LIMIT {_SAMPLE_VALUES}"""


@dataclass(frozen=True)
class NumberedIds:
    """The users or the items of a log."""

    ids: pa.Array
    codes: np.ndarray  # each event's position in `ids`
    side: SideTable | None
    undated: dict[str, pa.Array]  # attributes as text, a row for each id
    dated: dict[str, list[Statements]]  # as text too, from the events and from the side table

    @property
    def names(self) -> list[str]:
        return sorted({*self.undated, *self.dated})

    def texts(self, name: str) -> pa.Array:
        """The attribute's cells: one for each id, or for each run of its rows with one value."""
        parts = [p.value.filter(p.starts_of_runs()) for p in self.dated.get(name, ())]
        parts = [self.undated[name], *parts] if name in self.undated else parts
        return pa.concat_arrays([part for part in parts if part.type == parts[0].type])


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

    undated, dated = {}, {}
    if side and side.since is None:
        rows = pc.index_in(ids, side.ids)
        undated = {name: column.take(rows) for name, column in side.texts.items()}
    elif side and side.since is not None:
        code, since = positions_in(ids, side.ids), ticks(side.since, BEFORE)
        dated = {name: [Statements(code, since, column)] for name, column in side.texts.items()}
    return NumberedIds(ids, codes, side, undated, dated)


def with_statements(
    space: Workspace, events: Spool, entities: NumberedIds, features: Iterable[str], schema: Schema
) -> NumberedIds:
    """`entities`, with the values that the events give to these attributes of theirs."""
    dated = dict(entities.dated)
    for feature in features:
        name = feature.partition(":")[2]
        stated = stated_by(space, events, feature, entities.codes, schema, dated.get(name, ()))
        if len(entities.ids) and entities.ids[0].as_py() == ANONYMOUS:  # nobody in particular
            stated = stated.take(np.flatnonzero(stated.code))
        dated[name] = [*dated.get(name, ()), stated]
    return replace(entities, dated=dated)


def refuse_unmatched(owner: str, entities: NumberedIds, side: SideTable) -> None:
    active = np.zeros(len(entities.ids), bool)
    active[entities.codes] = True
    is_anonymous = active.sum() == 1 and entities.ids[entities.codes[0]].as_py() == ANONYMOUS
    if not is_anonymous and len(entities.ids) == active.sum() + len(side.ids.unique()):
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
    on_rows: Sequence[str] = (),
) -> EventLog:
    """Build the log. Its schema gains the decimal marks and the vector sizes that were found.

    The attributes in `on_rows`, as in "item:price", stay on their rows, beside the context.
    """
    entities, decimals = {"user": users, "item": items}, dict(schema.decimal_marks)
    numeric = [feature for feature, kind in schema.feature_kinds.items() if kind == "numeric"]
    for feature in (*numeric, *(mark for mark in schema.marks if mark not in CODED)):
        owner, _, name = feature.partition(":")
        column = events.reader(value=feature) if feature in events.schema.names else None
        if owner in entities and name in entities[owner].names:
            column = entities[owner].texts(name)
        if column is not None and (mark := decimal_mark(sample_values(space, column))):
            decimals[feature] = mark
    sizes = dict(schema.vector_sizes)
    schema = schema.model_copy(update={"decimal_marks": decimals})

    def read(feature: str, texts: pa.Array) -> pa.Array:
        (owner, _, name), kind = feature.partition(":"), schema.feature_kinds[feature]
        where = f"{owner.title()} column {name!r}"
        values = typed(texts, kind, schema.decimal_of(feature), where)
        if kind == "vector" and (size := vector_size(values, sizes.get(feature), where)):
            sizes[feature] = size
        return values

    tables, changes = {}, {}
    for owner, each in entities.items():
        names, absent = getattr(schema, f"{owner}_attributes"), pa.nulls(len(each.ids), pa.string())
        undated = {name: read(f"{owner}:{name}", each.undated.get(name, absent)) for name in names}
        tables[owner] = cells.table_of(undated, len(each.ids))
        for name in names.keys() & each.dated.keys():
            feature = f"{owner}:{name}"
            parts = [part._replace(value=read(feature, part.value)) for part in each.dated[name]]
            parts = [part.take(np.flatnonzero(part.value.is_valid())) for part in parts]
            if any(len(part.code) for part in parts):
                changes[feature] = Statements.of(parts)
    fields = {name: f"context:{name}" for name in schema.context} | {f: f for f in on_rows}
    context = _row_features(space, events, fields, read)
    return EventLog(
        user_ids=users.ids,
        item_ids=items.ids,
        user=users.codes,
        item=items.codes,
        time=_column(space, events, "time"),
        label=_column(space, events, "label") if schema.has_label_column else None,
        context=context,
        user_attributes=tables["user"],
        item_attributes=tables["item"],
        schema=schema.model_copy(update={"vector_sizes": sizes}),
        request_key=_request_keys(space, events) if "request" in schema.columns else None,
        marks=read_marks(space, events, schema),
        changes=dict(sorted(changes.items())),
    )


def _request_keys(space: Workspace, events: Spool) -> np.ndarray:
    blocks = ([event_keys(b["request"], b["user"])] for b in events.batches(["request", "user"]))
    return space.store.join(chain([[np.empty(0, dtype=np.int64)]], blocks))[0]


def _column(space: Workspace, events: Spool, name: str) -> np.ndarray:
    chunks = chain([pa.array([], events.schema.field(name).type)], events.column(name))
    return space.store.join([chunk.to_numpy()] for chunk in chunks)[0]


def _row_features(
    space: Workspace,
    events: Spool,
    fields: Mapping[str, str],
    read: Callable[[str, pa.Array], pa.Array],
) -> pa.Table:
    """A column for each name in `fields`, from the feature that it maps to."""
    if not fields:
        return cells.table_of({}, events.rows)
    batches = (
        pa.record_batch({name: read(feature, batch[feature]) for name, feature in fields.items()})
        for batch in events.batches(list(fields.values()))
    )
    types = {
        name: read(feature, pa.array([], pa.string())).type for name, feature in fields.items()
    }
    return space.store.table(pa.schema(types), batches)
