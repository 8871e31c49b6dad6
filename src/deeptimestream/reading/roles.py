"""Which column of an event file plays which part."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from deeptimestream.data.schema import Schema
from deeptimestream.errors import InputError
from deeptimestream.reading import cells
from deeptimestream.reading.columns import as_text
from deeptimestream.reading.conditions import Condition
from deeptimestream.reading.names import key
from deeptimestream.reading.sheet import Sheet, listed


@dataclass(frozen=True)
class Roles:
    sheet: Sheet
    columns: dict[str, str]  # the header for "user", "item", "time" and perhaps "label"
    features: dict[str, str]  # the header for "context:device", "item:category" and the like
    click_if: Condition | None = None
    keep_if: Condition | None = None

    @property
    def labelled(self) -> bool:
        return "label" in self.columns or self.click_if is not None

    @property
    def label_sources(self) -> list[str]:
        if self.click_if:
            return self.click_if.columns(self.sheet)
        return [self.columns["label"]] if self.labelled else []

    @property
    def used(self) -> list[str]:
        filters = self.keep_if.columns(self.sheet) if self.keep_if else []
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
    columns = {role: columns.get(role) or _usual(sheet, role) for role in _ALWAYS} | columns
    decided = asked.no_label or asked.click_if or "label" in columns
    if not decided and (label := sheet.recognise("label")):
        columns["label"] = label
    if len(set(columns.values())) < len(columns):
        raise InputError(f"{sheet.name}: one column has two roles in {columns}. Name each once.")
    features = {f"context:{name}": sheet.require(name, "named by --context") for name in context}
    category = sheet.recognise("category")
    if category and category not in [*columns.values(), *features.values()]:
        features["item:category"] = category
    roles = Roles(sheet, columns, features, *_conditions(asked))
    for name in context:
        if sheet.find(name) in roles.label_sources:
            raise InputError(f"--context {name} would give the label away. Leave it out.")
        if sheet.find(name) in columns.values():
            raise InputError(f"--context {name} is already the user, item or time. Leave it out.")
    return roles


def later_roles(sheet: Sheet, schema: Schema) -> Roles:
    """Roles in a file for a trained model: the training file's names, or the usual ones."""
    columns = {role: _trained(sheet, schema, role) or _usual(sheet, role) for role in _ALWAYS}
    click_if, keep_if = (
        condition if condition and any(map(sheet.find, condition.names)) else None
        for condition in _conditions(schema)
    )
    if schema.labelled and not click_if:
        label = _trained(sheet, schema, "label") or sheet.recognise("label")
        if label is None:
            wanted = schema.click_if or schema.columns.get("label", "label")
            raise InputError(
                f"{sheet.name} has no label ({wanted}), and the model was trained on impressions. "
                "Add a 0/1 column named 'label', with the non-clicks too."
            )
        columns["label"] = label
    features = {
        f"context:{name}": sheet.require(name, "context that the model was trained with")
        for name in schema.context
    }
    for owner, kinds in ("item", schema.item_attributes), ("user", schema.user_attributes):
        for name in kinds:
            is_category = (owner, name) == ("item", "category")
            column = sheet.recognise("category") if is_category else sheet.find(name)
            if column and column not in columns.values():
                features[f"{owner}:{name}"] = column
    return Roles(sheet, columns, features, click_if, keep_if)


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


_ALWAYS = ("user", "item", "time")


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
    raise InputError(
        f"{sheet.name} has no {role} column. Its columns are {listed(sheet.columns)}. "
        f"Call it {usual!r}, or name it with --{role}-col when training."
    )
