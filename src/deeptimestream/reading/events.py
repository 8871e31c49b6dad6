"""Reading a log for training, which settles its schema."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.prepared import open_prepared
from deeptimestream.log.repeats import needs_copies_counted
from deeptimestream.log.schema import DateOrder, DecimalMark, Schema, TimeUnit
from deeptimestream.reading.assembly import (
    assemble,
)
from deeptimestream.reading.categories import settled
from deeptimestream.reading.checks import check_training_log
from deeptimestream.reading.distinct import distinct_events
from deeptimestream.reading.event_types import IMPRESSION, likely_types, typed_options
from deeptimestream.reading.features import Wanted, find_features, forced_kinds
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.limits import MAX_OUTCOMES
from deeptimestream.reading.marks import with_codes
from deeptimestream.reading.parsing.names import feature_name, key, known_keys
from deeptimestream.reading.parsing.times import zone
from deeptimestream.reading.roles import Roles, refuse_hidden_label, training_roles, with_attributes
from deeptimestream.reading.side_tables import SideTable, read_side_table
from deeptimestream.reading.sources import Source, folder_for, open_tables
from deeptimestream.reading.staging import stage
from deeptimestream.reading.workspace import Workspace, workspace


def read_events(
    source: Source,
    *,
    items: Source | None = None,
    users: Source | None = None,
    context: Sequence[str] = (),
    user_col: str | None = None,
    item_col: str | None = None,
    time_col: str | None = None,
    no_user: bool = False,
    label_col: str | Sequence[str] | None = None,
    no_label: bool = False,
    click_if: str | None = None,
    keep_if: str | None = None,
    event_col: str | None = None,
    target: str | Sequence[str] = (),
    impression: str | None = None,
    attribution_window: str | float | None = None,
    outcome: str | Sequence[str] | None = None,
    weight_col: str | None = None,
    position_col: str | None = None,
    request_col: str | None = None,
    timezone: str = "UTC",
    date_order: DateOrder | None = None,
    time_unit: TimeUnit | None = None,
    decimal: DecimalMark | None = None,
    item_columns: Sequence[str] | None = None,
    user_columns: Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    multi: Sequence[str] = (),
    memory_limit: str | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> EventLog:
    """Read events, in file order, with their side tables.

    Each source is a path, several paths, a folder, a pandas, Polars or Arrow table, a dict of
    columns or a list of dicts. The options are those of `dts inspect`. Large files are
    processed on disk, in `TMPDIR`. With `folder`, every source is processed on disk there.
    """
    given, defaults = locals(), read_events.__kwdefaults__ or {}
    changed = [name for name, default in defaults.items() if given[name] is not default]
    if prepared := open_prepared(source, sorted(set(changed) - {"memory_limit", "folder"})):
        return prepared
    labels, targets, context = _listed(label_col or ()), _listed(target), _names(context)
    ways = no_label + (click_if is not None) + bool(labels)
    if ways + (event_col is not None or bool(targets)) > 1:
        raise InputError("Give only one of --label-col, --click-if, --no-label and --event-col.")
    if no_user and (user_col or user_columns or users is not None):
        raise InputError(
            "--no-user makes every row anonymous. Leave out --user-col, --user-columns and --users."
        )
    named = {"user": user_col, "item": item_col, "time": time_col, "event": event_col}
    named |= {"weight": weight_col, "position": position_col, "request": request_col}
    named["label"] = labels[0] if len(labels) == 1 else None
    tables = open_tables(source, users, items, known_keys([*filter(None, named.values()), *labels]))
    first = tables["event"][0]
    if "event_col" in first.defaults and not ways and (targets or keep_if is None):
        named["event"] = event_col or first.defaults["event_col"]
        targets = targets or first.defaults["target"]
    schema = _options(
        columns={role: name for role, name in named.items() if name},
        no_user=no_user,
        no_label=no_label,
        click_if=click_if,
        keep_if=keep_if,
        outcomes=_names(_usual_outcomes(first, labels + context) if outcome is None else outcome),
        timezone=timezone,
        date_order=date_order,
        time_unit=time_unit,
        decimal=decimal,
        **typed_options(named["event"], targets, impression, attribution_window, labels),
    )
    forced = forced_kinds(
        {"categorical": _names(categorical), "numeric": _names(numeric), "multi": _names(multi)}
    )
    logs = [training_roles(sheet, schema, context) for sheet in tables["event"]]
    labelled = logs[0].labelled or schema.labelled
    if request_col and not labelled:
        raise InputError("--request-col groups impressions, and this log has none. Leave it out.")
    schema = schema.model_copy(update={"columns": logs[0].columns, "labelled": labelled})
    chosen = {"user": user_columns, "item": item_columns}
    sides = {o: _side_table(tables[o], o, schema, chosen[o], logs[0]) for o in chosen}
    asked = {f"{owner}:{name}" for owner in chosen for name in _names(chosen[owner] or ())}
    _check_labels([with_attributes(roles, asked) for roles in logs], schema)
    with workspace(Path(folder) if folder else folder_for(source), memory_limit) as space:
        log = _read(space, logs, schema, impression, Wanted(context, sides, asked, forced))
    check_training_log(log)
    return log


def _read(
    space: Workspace, logs: Sequence[Roles], schema: Schema, impression: str | None, wanted: Wanted
) -> EventLog:
    logs = [with_attributes(roles, wanted.attributes) for roles in logs]
    events, schema, _ = staged = stage(space, logs, schema, is_new=True)
    if not events.rows:
        cause = f"no row with --keep-if {schema.keep_if!r}" if schema.filtered_rows else "no rows"
        raise InputError(f"{logs[0].sheet.name} has {cause}. A log needs at least one event.")
    schema = with_codes(events, schema, IMPRESSION if schema.has_several_labels else impression)
    if not (schema.types or schema.click_if):
        schema = schema.model_copy(update={"likely_types": likely_types(logs[0])})
    schema, entities = find_features(space, events, logs, schema, wanted)
    log = assemble(space, events, entities["user"], entities["item"], schema)
    log = settled(log, (table := wanted.sides["item"]) is not None and table.since is not None)
    schema = log.schema.model_copy(update={"count_copies": needs_copies_counted(log)})
    return distinct_events(space, staged, logs, replace(log, schema=schema), strict=False)


def _usual_outcomes(sheet: Sheet, taken: Sequence[str]) -> list[str]:
    """Those of a public data set, but for any that are `taken`: a label is evidence already."""
    usual = sheet.defaults.get("outcome", ())
    return [name for name in usual if sheet.find(name) and key(name) not in map(key, taken)]


def _options(**fields: object) -> Schema:
    try:
        schema = Schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None
    zone(schema.timezone)
    if len(schema.outcomes) > MAX_OUTCOMES:
        raise InputError(
            f"There are {len(schema.outcomes)} outcomes, and the limit is {MAX_OUTCOMES}."
        )
    return schema


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _names(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(feature_name, _listed(names))))


def _check_labels(logs: Sequence[Roles], schema: Schema) -> None:
    examples = {roles.labelled: roles.sheet.name for roles in logs}
    if len(examples) > 1:
        raise InputError(
            f"{examples[True]} has a label and {examples[False]} has none. Add the column there, "
            "or pass --no-label if every row is a click."
        )
    if False in examples and not (schema.no_label or schema.targets):
        refuse_hidden_label([roles for roles in logs if not roles.sheet.clicks_alone])


def _side_table(
    sheets: Sequence[Sheet], owner: str, schema: Schema, chosen: Sequence[str] | None, events: Roles
) -> SideTable | None:
    wanted = None if chosen is None else _names(chosen)
    on_events = with_attributes(events, [f"{owner}:{name}" for name in wanted or ()]).features
    elsewhere = [name for name in wanted or () if f"{owner}:{name}" not in on_events]
    if not sheets:
        if elsewhere:
            raise InputError(
                f"--{owner}-columns {elsewhere[0]} is no unused column of the events. If it is in "
                f"a side table, add --{owner}s FILE."
            )
        return None
    for name in elsewhere:
        if name != "category" or not sheets[0].recognise("category"):
            sheets[0].require(name, f"named by --{owner}-columns")
    return read_side_table(sheets, owner, schema, wanted)
