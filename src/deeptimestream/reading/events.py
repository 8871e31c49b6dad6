"""Reading a log for training, which settles its schema."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.prepared import open_prepared
from deeptimestream.log.repeats import needs_copies_counted
from deeptimestream.log.schema import DateOrder, DecimalMark, Kind, Schema, TimeUnit
from deeptimestream.reading.assembly import (
    NumberedIds,
    assemble,
    number_entities,
    refuse_unmatched,
    sample_values,
    with_statements,
)
from deeptimestream.reading.categories import CATEGORY, settled
from deeptimestream.reading.checks import check_training_log
from deeptimestream.reading.distinct import distinct_events
from deeptimestream.reading.event_types import IMPRESSION, likely_types, typed_options
from deeptimestream.reading.formats.sheet import Sheet, listed
from deeptimestream.reading.limits import MAX_OUTCOMES
from deeptimestream.reading.marks import with_codes
from deeptimestream.reading.parsing.kinds import infer_kind, is_free_text, kind_of_floats
from deeptimestream.reading.parsing.names import feature_name, key, known_keys
from deeptimestream.reading.parsing.times import zone
from deeptimestream.reading.roles import Roles, refuse_hidden_label, training_roles, with_attributes
from deeptimestream.reading.side_tables import SideTable, read_side_table
from deeptimestream.reading.sources import Source, folder_for, open_tables
from deeptimestream.reading.staging import stage
from deeptimestream.reading.statements import acts_like_attribute
from deeptimestream.reading.workspace import Workspace, workspace

_COUNTS = """
    SELECT count(*), TRY_CAST(value AS DOUBLE) AS number FROM cells WHERE number IS NOT NULL
    GROUP BY number ORDER BY number LIMIT 100000"""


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
    labels, targets = _listed(label_col or ()), _listed(target)
    ways = no_label + (click_if is not None) + bool(labels)
    if ways + (event_col is not None or bool(targets)) > 1:
        raise InputError("Give only one of --label-col, --click-if, --no-label and --event-col.")
    if no_user and (user_col or users is not None):
        raise InputError("--no-user makes every row anonymous. Leave out --user-col and --users.")
    named = {"user": user_col, "item": item_col, "time": time_col, "event": event_col}
    named |= {"weight": weight_col, "position": position_col}
    named["label"] = labels[0] if len(labels) == 1 else None
    tables = open_tables(source, users, items, known_keys([*filter(None, named.values()), *labels]))
    first = tables["event"][0]
    if "event_col" in first.defaults and not ways and (targets or keep_if is None):
        named["event"] = event_col or first.defaults["event_col"]
        targets = targets or first.defaults["target"]
    if outcome is None:  # a label is evidence already
        taken = set(map(key, [*labels, *_names(context)]))
        usual = first.defaults.get("outcome", ())
        outcome = [name for name in usual if first.find(name) and key(name) not in taken]
    schema = _options(
        columns={role: name for role, name in named.items() if name},
        no_user=no_user,
        no_label=no_label,
        click_if=click_if,
        keep_if=keep_if,
        outcomes=tuple(_names(outcome)),
        timezone=timezone,
        date_order=date_order,
        time_unit=time_unit,
        decimal=decimal,
        **typed_options(named["event"], targets, impression, attribution_window, labels),
    )
    context = _names(context)
    forced = _forced_kinds({"categorical": categorical, "numeric": numeric, "multi": multi})
    logs = [training_roles(sheet, schema, context) for sheet in tables["event"]]
    labelled = logs[0].labelled or schema.labelled
    schema = schema.model_copy(update={"columns": logs[0].columns, "labelled": labelled})
    chosen = {"user": user_columns, "item": item_columns}
    sides = {o: _side_table(tables[o], o, schema, chosen[o], logs[0]) for o in chosen}
    asked = {f"{owner}:{name}" for owner in chosen for name in _names(chosen[owner] or ())}
    in_tables = {f"{owner}:{name}" for owner, side in sides.items() if side for name in side.texts}
    _check_labels([with_attributes(roles, asked) for roles in logs], schema)
    logs = [with_attributes(roles, sorted(asked | in_tables)) for roles in logs]

    with workspace(Path(folder) if folder else folder_for(source), memory_limit) as space:
        events, schema, _ = staged = stage(space, logs, schema, is_new=True)
        if not events.rows:
            cause = f"no row with --keep-if {keep_if!r}" if schema.filtered_rows else "no rows"
            raise InputError(f"{logs[0].sheet.name} has {cause}. A log needs at least one event.")
        schema = with_codes(events, schema, IMPRESSION if schema.has_several_labels else impression)
        kinds = {
            "context": {
                name: forced.get(key(name))
                or _kind(space, name, partial(events.reader, value=f"context:{name}"), "--context")
                for name in context
            }
        }
        ignored = {"events": list(dict.fromkeys(name for roles in logs for name in roles.ignored))}
        entities, namesakes = {}, []
        for owner, side in sides.items():
            found = number_entities(space, events, owner, side)
            stated = [name for name in events.schema.names if name.startswith(f"{owner}:")]
            doubted = [name for name in stated if name not in (*asked, CATEGORY)]
            namesakes += [f for f in doubted if not acts_like_attribute(events, f, found.codes)]
            stated = [name for name in stated if name not in namesakes]
            entities[owner] = found = with_statements(space, events, found, stated, schema)
            used = _attribute_kinds(space, owner, found, forced, asked)
            kinds[f"{owner}_attributes"] = used
            if side:
                refuse_unmatched(owner, found, side)
                ignored[f"{owner}s"] = side.ignored + [n for n in side.texts if n not in used]
        if unused := forced.keys() - {key(name) for group in kinds.values() for name in group}:
            raise InputError(
                f"A kind is given for {listed(sorted(unused))}, which is neither a --context "
                "column nor one in use from --users or --items. Check the name."
            )
        ignored["events"] += [logs[0].features[f] for f in namesakes if f in logs[0].features]
        found_out = {"ignored": ignored, "overruled": tuple(namesakes), **kinds}
        found_out["likely_types"] = {} if schema.types or click_if else likely_types(logs[0])
        schema = schema.model_copy(update=found_out)
        log = assemble(space, events, entities["user"], entities["item"], schema)
        log = settled(log, sides["item"] is not None and sides["item"].since is not None)
        counting = log.schema.model_copy(update={"count_copies": needs_copies_counted(log)})
        log = distinct_events(space, staged, logs, replace(log, schema=counting), strict=False)
    check_training_log(log)
    return log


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


def _forced_kinds(names: Mapping[Kind, Sequence[str]]) -> dict[str, Kind]:
    forced: dict[str, Kind] = {}
    for kind, group in names.items():
        for name in _names(group):
            if forced.setdefault(key(name), kind) != kind:
                raise InputError(f"{name!r} is both --{forced[key(name)]} and --{kind}. Pick one.")
    return forced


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


def _attribute_kinds(
    space: Workspace,
    owner: str,
    entities: NumberedIds,
    forced: Mapping[str, Kind],
    asked: Collection[str],
) -> dict[str, Kind]:
    """The kind of each attribute worth using, by name so that column order does not matter."""
    kinds, side = {}, entities.side
    for name in entities.names:
        texts = entities.texts(name)
        known = forced.get(key(name)) or (
            kind_of_floats(texts) if pa.types.is_list(texts.type) else None
        )
        known = known or (side.kinds.get(name) if side else None)
        kind = known or _kind(
            space, name, pa.table({"value": texts}).to_reader, f"--{owner}-columns"
        )
        asked_for = key(name) in forced or f"{owner}:{name}" in asked or (side and side.chosen)
        if asked_for or _is_informative(name, kind, texts):
            kinds[name] = kind
    return kinds


def _kind(
    space: Workspace, name: str, column: Callable[[], pa.RecordBatchReader], chosen_by: str
) -> Kind:
    def counts() -> np.ndarray:
        batches = space.query(_COUNTS, cells=column())
        return np.array([count for batch in batches for count in batch[0].to_pylist()])

    sample = sample_values(space, column())
    try:
        return infer_kind(name, sample, counts)
    except ValueError as error:
        raise InputError(
            f"Column {name!r} {error}, or leave it out by naming only the others in {chosen_by}."
        ) from None


def _is_informative(name: str, kind: Kind, texts: pa.Array) -> bool:
    return texts.null_count < len(texts) and not is_free_text(name, kind, texts)
