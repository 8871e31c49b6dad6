"""Which column of an event file plays which part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Schema
from deeptimestream.reading.conditions import Condition
from deeptimestream.reading.formats.sheet import Sheet, listed
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.columns import as_text
from deeptimestream.reading.parsing.names import key

TYPE_COLUMN = "event_type"  # the standard name, which later files may always use


@dataclass(frozen=True)
class Roles:
    sheet: Sheet
    columns: dict[str, str]  # as in `Schema`
    features: dict[str, str]  # the header for "context:device", "item:price", "outcome:amount"
    click_if: Condition | None = None
    keep_if: Condition | None = None
    event_id: str | None = None
    labels: tuple[str, ...] = ()  # the header for each target, if a row has several labels

    @property
    def labelled(self) -> bool:
        return "label" in self.columns or self.click_if is not None or bool(self.labels)

    @property
    def label_sources(self) -> list[str]:
        if self.click_if:
            return self.click_if.columns(self.sheet)
        return [*self.labels, *(self.columns[r] for r in ("label", "event") if r in self.columns)]

    @property
    def used(self) -> list[str]:
        filters = self.keep_if.columns(self.sheet) if self.keep_if else []
        filters += [self.event_id] if self.event_id else []
        return [*self.columns.values(), *self.features.values(), *self.label_sources, *filters]

    @property
    def ignored(self) -> list[str]:
        used = set(self.used)
        return [column for column in self.sheet.columns if column not in used]


def training_roles(sheet: Sheet, asked: Schema, context: Sequence[str]) -> Roles:
    """Roles in a new log, where `asked` holds the user's options."""
    columns = {
        role: sheet.require(name, f"named by --{role}-col") for role, name in asked.columns.items()
    }
    columns = {role: columns.get(role) or _usual(sheet, role) for role in _needed(asked)} | columns
    named = asked.targets if asked.has_several_labels else ()
    labels = tuple(sheet.require(name, "named by --label-col") for name in named)
    decided = asked.no_label or asked.click_if or asked.targets or "label" in columns
    if not decided and (label := sheet.recognise("label")):
        columns["label"] = label
    if len({*columns.values(), *labels}) < len(columns) + len(labels):
        raise InputError(f"{sheet.name}: one column has two roles in {columns}. Name each once.")
    features = {f"context:{name}": sheet.require(name, "named by --context") for name in context}
    for name in asked.outcomes:
        features[f"outcome:{name}"] = column = sheet.require(name, "named by --outcome")
        if column in [header for role, header in columns.items() if role != "label"]:
            raise InputError(f"--outcome {name} already has another role. Leave it out.")
    category = sheet.recognise("category")
    if category and category not in [*columns.values(), *features.values()]:
        features["item:category"] = category
    roles = Roles(sheet, columns, features, *_conditions(asked), labels=labels)
    for name in context:
        if sheet.find(name) in [*roles.label_sources, *map(sheet.find, asked.outcomes)]:
            raise InputError(f"--context {name} would give the label away. Leave it out.")
        if sheet.find(name) in columns.values():
            role = next(role for role in columns if columns[role] == sheet.find(name))
            raise InputError(f"--context {name} is already the {role}. Leave it out.")
    return _with_event_id(roles)


def with_attributes(roles: Roles, features: Iterable[str]) -> Roles:
    """Columns named like these attributes, as in "item:price", that at most filter, give values."""
    spare = replace(roles, keep_if=None).ignored
    found = {feature: roles.sheet.find(feature.partition(":")[2]) for feature in features}
    unused = {feature: column for feature, column in found.items() if column in spare}
    return replace(roles, features=unused | roles.features)


def later_roles(sheet: Sheet, schema: Schema, context_required: bool = True) -> Roles:
    """Roles in a file or a record for a trained model: the training file's names, or the usual.

    A label is found even for a model of clicks alone, so that non-clicks can be refused.
    """
    columns = {
        role: _trained(sheet, schema, role) or _usual(sheet, role) for role in _needed(schema)
    }
    optional = {role: _trained(sheet, schema, role) for role in ("weight", "position", "request")}
    columns |= {role: column for role, column in optional.items() if column}
    click_if, keep_if = _conditions(schema)
    features = {f"outcome:{n}": column for n in schema.outcomes if (column := sheet.find(n))}
    for feature in schema.feature_kinds.keys() - schema.namesakes:
        owner, _, name = feature.partition(":")
        column = sheet.recognise("category") if feature == "item:category" else sheet.find(name)
        if owner == "context" and context_required:
            column = sheet.require(name, "context that the model was trained with")
        if column and column not in columns.values():
            features[feature] = column
    features, labels = dict(sorted(features.items())), tuple[str, ...]()
    if schema.has_several_labels and (
        all(map(sheet.find, schema.targets)) or not sheet.find(TYPE_COLUMN)
    ):
        labels = tuple(sheet.require(name, "one of the model's labels") for name in schema.targets)
    elif schema.types:
        name = schema.columns.get("event", TYPE_COLUMN)
        columns["event"] = (
            sheet.find(name) or sheet.find(TYPE_COLUMN) or sheet.require(name, "the event's type")
        )

    # A file that the server wrote has only roles and features, and has passed the conditions.
    standard = {*columns.values(), *features.values(), *labels, None}
    if keep_if and standard.issuperset(map(sheet.find, keep_if.names)):
        keep_if = keep_if.within(sheet)
    if click_if and (found := set(map(sheet.find, click_if.names))) <= standard and None in found:
        click_if = None
    if not (click_if or schema.no_label or schema.types):
        label = _trained(sheet, schema, "label") or sheet.recognise("label")
        if label is None and schema.labelled:
            wanted = schema.click_if or schema.columns.get("label", "label")
            raise InputError(
                f"{sheet.name} has no label ({wanted}), and the model was trained on impressions. "
                "Add a 0/1 'label', with the non-clicks too: clicks alone would inflate every "
                "score."
            )
        if label is not None and (schema.labelled or label not in features.values()):
            columns["label"] = label
    roles = Roles(sheet, columns, features, click_if, keep_if, labels=labels)
    return roles if schema.ignores_event_id else _with_event_id(roles)


def _with_event_id(roles: Roles) -> Roles:
    column = roles.sheet.find("event_id")
    return replace(roles, event_id=column) if column in roles.ignored else roles


def refuse_hidden_label(logs: Sequence[Roles]) -> None:
    """Stop if an unused column looks like the label, or non-clicks would count as clicks."""
    seen: dict[str, set[int | None]] = {}
    for roles in logs:
        suspects = [name for name in roles.ignored if None not in seen.setdefault(key(name), set())]
        for rows in roles.sheet.batches(suspects) if suspects else ():
            for name in suspects:
                seen[key(name)] |= rows.read(name, _labels_in)
            if not (suspects := [name for name in suspects if None not in seen[key(name)]]):
                break
    for roles in logs:
        if found := [name for name in roles.ignored if seen[key(name)] == {0, 1}]:
            raise InputError(
                f"{roles.sheet.name} has no column named like a label, but {listed(found)} holds "
                f"only 0 and 1. Pass --label-col {found[0]!r} if that marks the clicks, or "
                "--no-label if every row is a click."
            )


def _needed(schema: Schema) -> tuple[str, ...]:
    return ("item", "time") if schema.no_user else ("user", "item", "time")


def _labels_in(column: pa.Array) -> set[int | None]:
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return {None}
    distinct = as_text(column).drop_null().unique()[:20].to_pylist()
    words = (cells.category(cell).lower() for cell in distinct)
    return {cells.LABELS.get(word) for word in words if word not in cells.MISSING}


def _conditions(schema: Schema) -> tuple[Condition | None, Condition | None]:
    return (
        None if schema.click_if is None else Condition(schema.click_if, "--click-if"),
        None if schema.keep_if is None else Condition(schema.keep_if, "--keep-if"),
    )


def _trained(sheet: Sheet, schema: Schema, role: str) -> str | None:
    return sheet.find(schema.columns[role]) if role in schema.columns else None


def _usual(sheet: Sheet, role: str) -> str:
    if column := sheet.recognise(role):
        return column
    usual = "timestamp" if role == "time" else f"{role}_id"
    nobody = " If the log has no users, train with --no-user." * (role == "user")
    raise InputError(
        f"{sheet.name} has no {role} column. Its columns are {listed(sheet.columns)}. "
        f"Call it {usual!r}, or name it with --{role}-col when training.{nobody}"
    )
