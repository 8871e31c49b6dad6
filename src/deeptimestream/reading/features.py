"""Which columns of a training log are features, and of which kind."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.reading.assembly import (
    NumberedIds,
    number_entities,
    refuse_unmatched,
    sample_values,
    with_statements,
)
from deeptimestream.reading.categories import CATEGORY
from deeptimestream.reading.formats.sheet import listed
from deeptimestream.reading.parsing.kinds import infer_kind, is_free_text, kind_of_floats
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.roles import Roles
from deeptimestream.reading.side_tables import SideTable
from deeptimestream.reading.statements import acts_like_attribute
from deeptimestream.reading.workspace import Spool, Workspace

_COUNTS = """
    SELECT count(*), TRY_CAST(value AS DOUBLE) AS number FROM cells WHERE number IS NOT NULL
    GROUP BY number ORDER BY number LIMIT 100000"""


class Wanted(NamedTuple):
    """What the user's options say of features."""

    context: Sequence[str]
    sides: Mapping[str, SideTable | None]  # for "user" and "item"
    asked: Collection[str]  # attributes that an option names, as in "item:price"
    forced: Mapping[str, Kind]  # by the key of a name

    @property
    def attributes(self) -> list[str]:
        """Those to which the events may give values."""
        tables = {owner: side.texts for owner, side in self.sides.items() if side}
        return sorted({*self.asked, *(f"{o}:{name}" for o in tables for name in tables[o])})


def forced_kinds(names: Mapping[Kind, Sequence[str]]) -> dict[str, Kind]:
    forced: dict[str, Kind] = {}
    for kind, group in names.items():
        for name in group:
            if forced.setdefault(key(name), kind) != kind:
                raise InputError(f"{name!r} is both --{forced[key(name)]} and --{kind}. Pick one.")
    return forced


def find_features(
    space: Workspace, events: Spool, logs: Sequence[Roles], schema: Schema, wanted: Wanted
) -> tuple[Schema, dict[str, NumberedIds]]:
    """The schema with its features and its unused columns, and the users and the items."""
    context, sides, asked, forced = wanted
    kinds = {
        "context": {
            name: forced.get(key(name))
            or _kind(space, name, partial(events.reader, value=f"context:{name}"), "--context")
            for name in context
        }
    }
    ignored = {"events": list(dict.fromkeys(name for roles in logs for name in roles.ignored))}
    entities, namesakes = {}, _taken(logs, wanted.attributes)
    for owner, side in sides.items():
        found = number_entities(space, events, owner, side)
        stated = [name for name in events.schema.names if name.startswith(f"{owner}:")]
        doubted = [name for name in stated if name not in (*asked, CATEGORY)]
        namesakes += [f for f in doubted if not acts_like_attribute(events, f, found.codes)]
        stated = [name for name in stated if name not in namesakes]
        entities[owner] = found = with_statements(space, events, found, stated, schema)
        kinds[f"{owner}_attributes"] = used = _attribute_kinds(space, owner, found, forced, asked)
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
    return schema.model_copy(update=found_out), entities


def _taken(logs: Sequence[Roles], attributes: Sequence[str]) -> list[str]:
    """The attributes that share their name with a label, an outcome or the like.

    Such a column of a later file, or of a candidate, must not pass for the attribute's value.
    """
    return [
        feature
        for feature in attributes
        if feature != CATEGORY
        and any(r.sheet.find(feature.partition(":")[2]) and feature not in r.features for r in logs)
    ]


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
