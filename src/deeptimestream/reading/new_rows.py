"""Files for a trained model, read the way its training log was."""

from dataclasses import replace

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.schema import Schema
from deeptimestream.reading.assembly import assemble, number_entities, with_statements
from deeptimestream.reading.categories import without_overruled
from deeptimestream.reading.distinct import distinct_events
from deeptimestream.reading.formats.sheet import Sheet, listed
from deeptimestream.reading.parsing.columns import as_labels, as_text
from deeptimestream.reading.parsing.names import key, known_keys
from deeptimestream.reading.roles import Roles, later_roles
from deeptimestream.reading.side_tables import read_side_table
from deeptimestream.reading.sources import Source, folder_for, open_sheets, open_tables
from deeptimestream.reading.staging import stage
from deeptimestream.reading.workspace import Spool, workspace


def read_more(
    source: Source,
    schema: Schema,
    known: EventLog | None = None,
    *,
    items: Source | None = None,
    users: Source | None = None,
) -> EventLog:
    """Newer events, of which there may be none, for a model whose log is `known`."""
    tables = open_tables(source, users, items, known_keys(schema.columns.values()))
    sides = {
        owner: read_side_table(tables[owner], owner, schema, list(kinds))
        for owner, kinds in (("user", schema.user_attributes), ("item", schema.item_attributes))
        if tables[owner]
    }
    for owner, side in sides.items():
        if not side.texts:
            names = listed(list(getattr(schema, f"{owner}_attributes"))) or "none"
            raise InputError(
                f"{side.name} has none of the model's {owner} attributes, which are: {names}. "
                f"Leave out --{owner}s, or train anew with it."
            )
    logs = [later_roles(sheet, schema) for sheet in tables["event"]]
    if not (schema.labelled or schema.types):
        logs = [_without_label(roles, schema) for roles in logs]
    with workspace(folder_for(source)) as space:
        events, schema, _ = staged = stage(space, logs, schema)
        owners = [
            with_statements(
                space,
                events,
                number_entities(space, events, owner, sides.get(owner)),
                _attributes_in(events, owner),
                schema,
            )
            for owner in ("user", "item")
        ]
        log = without_overruled(
            replace(assemble(space, events, owners[0], owners[1], schema), schema=schema), known
        )
        strict = "eventid" not in map(key, schema.ignored.get("events", ()))
        return distinct_events(space, staged, logs, log, strict)


def candidate_sheets(source: Source, schema: Schema) -> list[Sheet]:
    return open_sheets(source, "the candidates table", known_keys(schema.columns.values()))


def read_candidates(source: Source, schema: Schema, known: EventLog | None = None) -> EventLog:
    """Rows to score, as an unlabelled log in the same order.

    Any attributes that they give are columns of its `context`, named as in "item:price".
    """
    schema = schema.for_candidates()
    sheets = candidate_sheets(source, schema)
    logs = [replace(later_roles(sheet, schema), event_id=None) for sheet in sheets]
    with workspace(folder_for(source)) as space:
        events, schema, _ = stage(space, logs, schema)
        users, items = (number_entities(space, events, owner, None) for owner in ("user", "item"))
        given = _attributes_in(events, "user") + _attributes_in(events, "item")
        return without_overruled(assemble(space, events, users, items, schema, given), known)


def _attributes_in(events: Spool, owner: str) -> list[str]:
    return [name for name in events.schema.names if name.startswith(f"{owner}:")]


def _without_label(roles: Roles, schema: Schema) -> Roles:
    """Drop the label column, for a model of clicks alone. Raises if it marks any non-click."""
    columns = dict(roles.columns)
    if label := columns.pop("label", None):
        for rows in roles.sheet.batches(roles.used):
            kept = rows.filter(roles.keep_if.holds(rows, schema)) if roles.keep_if else rows
            labels = kept.read(label, lambda cells: as_labels(as_text(cells).drop_null()))
            if 0 in labels.to_numpy():
                raise InputError(
                    f"{roles.sheet.name} has non-clicks in {label!r}, but the model was trained on "
                    "clicks alone and would count them as clicks. Remove those rows."
                )
    return replace(roles, columns=columns)
