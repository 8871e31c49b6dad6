"""Files for a trained model, read the way its training log was."""

import re
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from deeptimestream.data.log import EventLog
from deeptimestream.data.repeats import without_replaced
from deeptimestream.data.schema import Schema
from deeptimestream.errors import InputError
from deeptimestream.reading.assembly import assemble, number_entities
from deeptimestream.reading.checks import refuse_spreadsheet_days
from deeptimestream.reading.columns import as_labels, as_text
from deeptimestream.reading.memory import table_sheet
from deeptimestream.reading.names import key, known_keys
from deeptimestream.reading.roles import later_roles
from deeptimestream.reading.sheet import Sheet
from deeptimestream.reading.side_tables import SideTable, read_side_table
from deeptimestream.reading.sources import Source, each_once, folder_for, open_sheets, open_tables
from deeptimestream.reading.staging import stage
from deeptimestream.reading.workspace import workspace

_SPARK_PART = re.compile(r"part-\d+-([0-9a-f-]{36})[^/\\]*$")


def read_more(
    source: Source,
    schema: Schema,
    *,
    items: Source | None = None,
    users: Source | None = None,
    overlapping: bool = False,
) -> EventLog:
    """Newer events, with the schema's features. There may be none. Absent attributes are null.

    If the files may be `overlapping`, an event that several hold is taken from the last.
    """
    source = each_once(source) if overlapping else source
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
    return without_replaced(log, [sum(islice(each, len(export))) for export in exports])


def read_candidates(source: Source, schema: Schema) -> tuple[pa.Table, EventLog]:
    """Rows to score: as they were given, and as an unlabelled log in the same order."""
    sheets = open_sheets(source, "the candidates table", known_keys(schema.columns.values()))
    tables = [_whole(sheet) for sheet in sheets]
    unlabelled = schema.model_copy(update={"labelled": False, "click_if": None, "keep_if": None})
    in_memory = [table_sheet(s.name, table) for s, table in zip(sheets, tables, strict=True)]
    return _stack(tables), _read(in_memory, unlabelled)[0]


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
    """Each file alone, but the parts that one Spark job wrote to one folder together."""
    exports: dict[str, list[Sheet]] = {}
    for sheet in sheets:
        exports.setdefault(_SPARK_PART.sub(r"\1", sheet.name), []).append(sheet)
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


def _whole(sheet: Sheet) -> pa.Table:
    batches = [rows.batch.select(sheet.columns) for rows in sheet.batches(sheet.columns)]
    if not batches:
        return pa.table({name: pa.array([], pa.string()) for name in sheet.columns})
    return pa.Table.from_batches(batches)


def _stack(tables: Sequence[pa.Table]) -> pa.Table:
    """One table. A column becomes text if the files give it different types."""
    types: dict[str, set[pa.DataType]] = {}
    headers: dict[str, str] = {}
    for field in (field for table in tables for field in table.schema):
        types.setdefault(key(field.name), set()).add(field.type)
        headers.setdefault(key(field.name), field.name)
    parts = [
        {
            headers[key(name)]: column
            if len(types[key(name)]) == 1
            else as_text(column.combine_chunks())
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        for table in tables
    ]
    return pa.concat_tables(map(pa.table, parts), promote_options="default")
