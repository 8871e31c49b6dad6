"""Files for a trained model, read the way its training log was."""

import re
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from deeptimestream.data.log import EventLog
from deeptimestream.data.merge import merge_overlapping
from deeptimestream.data.schema import Schema
from deeptimestream.errors import InputError
from deeptimestream.reading.assembly import assemble, number_entities
from deeptimestream.reading.checks import refuse_spreadsheet_days
from deeptimestream.reading.columns import as_labels
from deeptimestream.reading.names import key, known_keys
from deeptimestream.reading.roles import later_roles
from deeptimestream.reading.sheet import Sheet
from deeptimestream.reading.side_tables import SideTable, read_side_table
from deeptimestream.reading.sources import Source, folder_for, open_sheets, open_tables
from deeptimestream.reading.staging import stage
from deeptimestream.reading.workspace import workspace

# The id of the job in the name of a part, as Spark and as Arrow write it.
_JOB = re.compile(r"(?<=^part-\d{5}-)[0-9a-f-]{36}|^[0-9a-f]{32}(?=-\d+\.)")


def read_more(
    source: Source,
    schema: Schema,
    *,
    items: Source | None = None,
    users: Source | None = None,
    overlapping: bool = False,
) -> EventLog:
    """Newer events, with the schema's features. There may be none. Absent attributes are null.

    If the files may be `overlapping`, an event that several hold counts once.
    """
    tables = open_tables(source, users, items, known_keys(schema.columns.values()))
    if not (schema.labelled or schema.no_label):
        _refuse_labels(tables["event"], schema)
    user_side, item_side = (
        read_side_table(tables[owner], owner, schema, list(kinds)) if tables[owner] else None
        for owner, kinds in (("user", schema.user_attributes), ("item", schema.item_attributes))
    )
    exports = _exports(tables["event"]) if overlapping else [tables["event"]]
    log, sizes = _read(list(chain(*exports)), schema, user_side, item_side, folder_for(source))
    each = iter(sizes)
    return merge_overlapping([log], [sum(islice(each, len(export))) for export in exports])


def candidate_sheets(source: Source, schema: Schema) -> list[Sheet]:
    return open_sheets(source, "the candidates table", known_keys(schema.columns.values()))


def read_candidates(source: Source, schema: Schema) -> EventLog:
    """Rows to score, as an unlabelled log in the same order."""
    unlabelled = schema.model_copy(update={"labelled": False, "click_if": None, "keep_if": None})
    return _read(candidate_sheets(source, schema), unlabelled, folder=folder_for(source))[0]


def _read(
    sheets: Sequence[Sheet],
    schema: Schema,
    users: SideTable | None = None,
    items: SideTable | None = None,
    folder: Path | None = None,
) -> tuple[EventLog, list[int]]:
    """The log, and the number of its events from each sheet."""
    logs = [later_roles(sheet, schema) for sheet in sheets]
    with workspace(folder) as space:
        events, schema, sizes = stage(space, logs, schema)
        numbered_users = number_entities(space, events, "user", users)
        numbered_items = number_entities(space, events, "item", items)
        log = assemble(space, events, numbered_users, numbered_items, schema)
    refuse_spreadsheet_days(log)
    return log, sizes


def _exports(sheets: Sequence[Sheet]) -> list[list[Sheet]]:
    """Files that cannot overlap go together: one job's parts, and one name's partitions."""
    exports: dict[tuple[str, ...], list[Sheet]] = {}
    for sheet in sheets:
        path = Path(sheet.name)
        folders = [part for part in path.parent.parts if "=" not in part]
        job = _JOB.search(path.name)
        exports.setdefault((*folders, job[0] if job else path.name), []).append(sheet)
    return list(exports.values())


def _refuse_labels(sheets: Sequence[Sheet], schema: Schema) -> None:
    for sheet in sheets:
        label = sheet.recognise("label")
        if label is None or key(label) in map(key, schema.context):
            continue
        if any(0 in rows.read(label, as_labels).to_numpy() for rows in sheet.batches([label])):
            raise InputError(
                f"{sheet.name} has non-clicks in {label!r}, but the model was trained on clicks "
                "alone and would count them as clicks. Remove those rows."
            )
