"""Files for a trained model, read the way its training log was."""

from collections.abc import Mapping
from dataclasses import replace

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.schema import Schema
from deeptimestream.reading.assembly import KnownLog, assemble, number_entities
from deeptimestream.reading.distinct import distinct_events
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.parsing.columns import as_labels, as_text
from deeptimestream.reading.parsing.names import key, known_keys
from deeptimestream.reading.roles import Roles, later_roles
from deeptimestream.reading.side_tables import SideTable, read_side_table
from deeptimestream.reading.sources import Source, folder_for, open_sheets, open_tables
from deeptimestream.reading.staging import Staged, stage
from deeptimestream.reading.workspace import Workspace, workspace


def read_more(
    source: Source,
    schema: Schema,
    known: EventLog | None = None,
    *,
    items: Source | None = None,
    users: Source | None = None,
    anew: bool = False,
) -> EventLog:
    """Newer events, of which there may be none.

    Their attributes must agree with a `known` log, unless they are to train a model `anew`.
    """
    tables = open_tables(source, users, items, known_keys(schema.columns.values()))
    sides = {
        owner: read_side_table(tables[owner], owner, schema, list(kinds))
        for owner, kinds in (("user", schema.user_attributes), ("item", schema.item_attributes))
        if tables[owner]
    }
    logs = [later_roles(sheet, schema) for sheet in tables["event"]]
    if not schema.labelled:
        logs = [_without_label(roles, schema) for roles in logs]
    if anew:
        known, logs = None, [_without_overruled(roles, schema) for roles in logs]
    with workspace(folder_for(source)) as space:
        staged = stage(space, logs, schema)
        log = _assemble(space, staged, sides, None if known is None else KnownLog(known, True))
        strict = "eventid" not in map(key, schema.ignored.get("events", ()))
        return distinct_events(space, staged, logs, log, strict)


def candidate_sheets(source: Source, schema: Schema) -> list[Sheet]:
    return open_sheets(source, "the candidates table", known_keys(schema.columns.values()))


def read_candidates(source: Source, schema: Schema, known: EventLog | None = None) -> EventLog:
    """Rows to score, as an unlabelled log in the same order."""
    unlabelled = {"labelled": False, "no_label": True, "click_if": None, "keep_if": None}
    schema = schema.model_copy(update=unlabelled)
    sheets = candidate_sheets(source, schema)
    logs = [replace(later_roles(sheet, schema), event_id=None) for sheet in sheets]
    with workspace(folder_for(source)) as space:
        staged = stage(space, logs, schema)
        return _assemble(space, staged, {}, None if known is None else KnownLog(known, False))


def _assemble(
    space: Workspace, staged: Staged, sides: Mapping[str, SideTable], known: KnownLog | None
) -> EventLog:
    users, items = (
        number_entities(space, staged.events, owner, sides.get(owner)) for owner in ("user", "item")
    )
    return assemble(space, staged.events, users, items, staged.schema, known)


def _without_overruled(roles: Roles, schema: Schema) -> Roles:
    features = {f: column for f, column in roles.features.items() if f not in schema.overruled}
    return replace(roles, features=features)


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
