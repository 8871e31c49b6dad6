"""The feature spec: everything that a model reads from a log. It is saved with the model.

Training, `predict`, the server, the export and the baselines all follow it.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from deeptimestream.errors import InputError
from deeptimestream.features.count_features import CLOCK_FEATURES, check_modes, feature_count
from deeptimestream.features.entities import OWNER_TABLES, Vocabularies, grouping_column
from deeptimestream.features.marks import EventType, Factor, MarkSpec
from deeptimestream.features.pairs import PairSpec
from deeptimestream.log.schema import Kind
from deeptimestream.ops.modes import DEFAULT_MODES, Modes
from deeptimestream.storage.lazy import lazy
from deeptimestream.units import HOUR

# For outcomes and crosses, whose events are too few to tell more time scales apart.
FEW_MODES = Modes((HOUR, 36 * HOUR, np.inf), periods=())
COUNTED_TYPES = 6  # with counters of their own, or the targets if there are more


@dataclass(frozen=True)
class CounterSpec:
    """Decaying counts of one type of event, by one or two keys.

    A key is `user`, `item`, `category`, or a field such as `item:brand`, `user:city` or
    `context:device`. A list is counted under its first value, and a number under its quantile.
    """

    keys: tuple[str, ...]
    events: EventType = "clicks"
    modes: Modes = DEFAULT_MODES  # the time scales
    strays: int = 0  # how many of a key's oldest events its age may disregard as mis-dated
    type: str | None = None  # among typed events, the one that counts; by default, all
    factors: tuple[Factor, ...] = ()  # an event counts as their product
    ages: bool = True  # whether to tell if and when there was an event, which sampling distorts

    def __post_init__(self) -> None:
        if not 1 <= len(self.keys) <= 2 or "user" in self.keys[1:]:
            raise InputError(f"A counter has one or two keys, any `user` first, not {self.keys}.")
        if self.strays and self.is_personal:
            raise InputError("A counter by user takes its age from the user's first event.")
        check_modes(self.modes)

    @property
    def is_personal(self) -> bool:
        """Whether it reads only the user's own events, which a caller may supply."""
        return self.keys[0] == "user"

    @lazy
    def is_delayed(self) -> bool:
        """Whether what it counts is known only after the feedback delay."""
        return self.events == "clicks" or any(factor.is_outcome for factor in self.factors)

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        """Kept, since every read looks a counter up by it, and the same in every process."""
        return zlib.crc32(repr((self.keys, self.events, self.type, len(self.factors))).encode())

    @lazy
    def width(self) -> int:
        return feature_count(self.modes)


# The counters of a new model, for each type of event and each outcome that the log has. The key
# `context` stands for each context column in turn. A counter whose keys a log lacks is left out.
COUNTERS = (
    CounterSpec(("user",)),
    CounterSpec(("user", "item")),
    CounterSpec(("user", "category")),
    CounterSpec(("item",), strays=3),
)
FORMAT_1_COUNTERS = tuple(
    map(CounterSpec, [("user",), ("user", "item"), ("user", "category"), ("item",)])
)


class FieldSpec(NamedTuple):
    name: str
    kind: Kind


class FeatureSpec(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, ser_json_inf_nan="strings", ignored_types=(lazy,)
    )

    fields: dict[str, tuple[FieldSpec, ...]]  # by embedding table
    separate_fields: bool  # an embedding for each field, or else their sum for each table
    counters: tuple[CounterSpec, ...]
    pairs: PairSpec | None = None  # item-to-item streams, whose features follow the counters'
    history_modes: Modes = DEFAULT_MODES  # the time scales of the embedded history
    max_history: int
    history: Literal["clicks", "shown"] = "clicks"  # with shown, the impressions are in it too
    marks: MarkSpec = MarkSpec()
    slate: bool = False  # a candidate's score may depend on the others in its request
    separate_histories: bool  # no two queries share an embedded event
    feedback_delay: int  # microseconds until a click is known

    def changed(self, **values: object) -> Self:
        return self.model_validate(
            {name: getattr(self, name) for name in type(self).model_fields} | values
        )

    @property
    def feed(self) -> EventType:
        """The events that show the feed to be flowing. Sampled ones would flow faster when live."""
        return "clicks" if self.marks.is_sampled("impressions") else "impressions"

    @property
    def history_marks(self) -> tuple[str, ...]:
        """The columns of a history's marks. Impressions in it need a type, if the log has none."""
        names = self.marks.names
        return ("type", *names) if self.history == "shown" and "type" not in names else names

    @property
    def reads_history_marks(self) -> bool:
        return "type" in self.history_marks or bool(self.marks.outcomes)

    def vectors_in(self, table: str) -> int:
        """How many embeddings a table gives each item, user or row."""
        fields = len(self.fields.get(table, ()))
        return fields if self.separate_fields else min(fields, 1)

    @lazy
    def query_counters(self) -> list[CounterSpec]:
        """Those that all the candidates of a query share."""
        return [counter for counter in self.counters if counter.keys == ("user",)]

    @lazy
    def candidate_counters(self) -> list[CounterSpec]:
        return [counter for counter in self.counters if counter.keys != ("user",)]

    @lazy
    def count_widths(self) -> tuple[int, int]:
        """The number of count features of a query, its clock included, and of a candidate."""
        query, candidate = (
            sum(counter.width for counter in group)
            for group in (self.query_counters, self.candidate_counters)
        )
        return query + CLOCK_FEATURES * bool(self.counters), candidate + self.pair_width

    @property
    def pair_width(self) -> int:
        return self.pairs.width if self.pairs else 0

    def candidate_columns(self) -> Iterator[tuple[CounterSpec, slice]]:
        left = 0
        for counter in self.candidate_counters:
            yield counter, slice(left, left := left + counter.width)

    def keys_of(self, owner: str) -> list[str]:
        """The counters' keys that are attributes of the "user" or the "item", or "context"."""
        keys = dict.fromkeys(key for counter in self.counters for key in counter.keys)
        category = ["category"] if owner == "item" and "category" in keys else []
        return category + [key for key in keys if key.startswith(f"{owner}:")]


def fields_of(vocabularies: Vocabularies) -> dict[str, tuple[FieldSpec, ...]]:
    return {
        table: tuple(FieldSpec(field.name, field.kind) for field in vocabulary.fields)
        for table, vocabulary in vocabularies.items()
    }


def counters_for(
    vocabularies: Vocabularies,
    labelled: bool,
    marks: MarkSpec,
    templates: Iterable[CounterSpec] | None = None,
    crosses: Iterable[tuple[str, ...]] = (),
) -> tuple[CounterSpec, ...]:
    """`COUNTERS`, or other `templates`, for the events and the keys that a log has.

    The keys in `crosses` are counted too, for the impressions and the objectives.
    """
    meanings, crosses = key_meanings(vocabularies), list(crosses)
    counters = []
    for events, type_, factors in _counted(labelled, marks):
        is_outcome = any(factor.is_outcome for factor in factors)
        own = [
            replace(template, keys=keys, modes=FEW_MODES if is_outcome else template.modes)
            for template in (COUNTERS if templates is None else templates)
            for keys in product(*(meanings.get(key, ()) for key in template.keys))
        ]
        if not is_outcome and type_ in (None, *marks.types[: marks.objectives]):
            usual = {counter.keys for counter in own}
            own += [CounterSpec(keys, modes=FEW_MODES) for keys in crosses if keys not in usual]
        factors, ages = (*factors, *marks.weight(events)), not marks.is_sampled(events)
        counters += [replace(c, events=events, type=type_, factors=factors, ages=ages) for c in own]
    return tuple(counters)


def _counted(
    labelled: bool, marks: MarkSpec
) -> Iterator[tuple[EventType, str | None, tuple[Factor, ...]]]:
    """What there is to count, the main objective first."""
    types = [name for code, name in enumerate(marks.types) if code != marks.impression_type]
    apart = types[: max(COUNTED_TYPES, marks.objectives)]
    yield from (("clicks", name, ()) for name in apart)
    if not types or len(apart) < len(types):
        yield "clicks", None, ()
    if labelled:  # an impression that few would have seen counts for little
        yield "impressions", None, () if marks.positions is None else (marks.positions.exposure,)
    for events, outcomes in marks.outcomes.items():
        yield from ((events, None, (outcome,)) for outcome in outcomes)


def key_meanings(vocabularies: Vocabularies) -> Mapping[str, list[str]]:
    """The keys that a log has, and what `context` stands for."""
    keys = ["user", "item", *["category"] * (grouping_column(vocabularies) is not None)]
    for owner, table in OWNER_TABLES.items():
        if table in vocabularies:
            keys += [f"{owner}:{f.name}" for f in vocabularies[table].fields if f.kind != "vector"]
    context = [key for key in keys if key.startswith("context:")]
    return {key: [key] for key in keys} | {"context": context}
