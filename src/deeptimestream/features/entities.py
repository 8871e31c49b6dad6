"""The users and items that a model knows, and the embedding rows that stand for each."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.features.attributes import Attributes
from deeptimestream.features.ids import UNKNOWN, Ids, Names
from deeptimestream.features.vocabulary import Bags, FieldVocabulary, Vocabulary
from deeptimestream.log.attributes import AFTER, ticks, versions_of
from deeptimestream.log.event_log import EventLog
from deeptimestream.storage.arrays import Array, changes, digest, stable_order
from deeptimestream.storage.disk import store_for

GROUPS = 100  # of items: few enough to pool their counts, and enough to tell tastes apart
ITEM_TABLES = ("item_id", "item_attributes")
OWNER_TABLES = {"user": "profile", "item": "item_attributes", "context": "context"}
_NO_CATEGORIES = ("numeric", "vector")
Vocabularies = Mapping[str, Vocabulary]  # by embedding table; a table with no fields is left out


def fit_vocabularies(log: EventLog, training: Array) -> dict[str, Vocabulary]:
    """Vocabularies of the events that the mask `training` marks, and of their users and items."""
    users, items = np.zeros(len(log.user_ids), bool), np.zeros(len(log.item_ids), bool)
    for block in store_for(len(log)).blocks(len(log)):
        users[log.user[block][training[block]]] = items[log.item[block][training[block]]] = True
    schema, end = log.schema, log.time.max(where=training, initial=0) if log.changes else 0
    fitted = {
        "item_id": Vocabulary.fit(pa.table({"id": log.item_ids}), {"id": "categorical"}, items),
        "item_attributes": _fit_attributes(log, "item", items, end),
        "profile": _fit_attributes(log, "user", users, end),
        "context": Vocabulary.fit(log.context, schema.context, training),
    }
    fitted["item_attributes"] = Vocabulary(
        sorted(fitted["item_attributes"].fields, key=_groups_worse)
    )
    return {name: vocabulary for name, vocabulary in fitted.items() if vocabulary.fields}


def _fit_attributes(log: EventLog, owner: str, active: Array, end: int) -> Vocabulary:
    """From the values that the `active` ids have had up to the time `end`."""
    table, kinds = (getattr(each, f"{owner}_attributes") for each in (log, log.schema))
    if versions := versions_of(owner, table, log.changes):
        table = pa.concat_tables([table.cast(versions.values.schema), versions.values])
        is_known = versions.since <= ticks(np.array(end), AFTER)
        active = np.append(active, active[versions.code] & is_known)
    return Vocabulary.fit(table, kinds, active)


def _groups_worse(field: FieldVocabulary) -> tuple[bool, bool, float]:
    """`category` groups items best, or else the attribute with nearest to `GROUPS` values."""
    distance = abs(np.log((1 + len(field.values)) / GROUPS))
    return field.kind in _NO_CATEGORIES, field.name != "category", distance


def grouping_column(vocabularies: Vocabularies) -> str | None:
    """The attribute that counts by user × category go by: the first, if it is not a number."""
    fields = vocabularies["item_attributes"].fields if "item_attributes" in vocabularies else []
    return fields[0].name if fields and fields[0].kind not in _NO_CATEGORIES else None


class BagSource(Protocol):
    """What reading needs of `Attributes`."""

    @property
    def is_dated(self) -> bool: ...
    def slots(self, codes: Array, tick: Array | None = None) -> Array: ...
    def take(self, codes: Array, tick: Array | None = None) -> Bags: ...
    def category(self, codes: Array, tick: Array | None = None) -> Array: ...


class Entities:
    """The users and items of a log, under the log's own codes, and any that were added later.

    `copy.deepcopy` gives a twin that grows apart, and shares what is there so far.
    """

    def __init__(self, log: EventLog, vocabularies: Vocabularies) -> None:
        self.users, self.items = Ids(log.user_ids), Ids(log.item_ids)
        self.vocabularies, self.grouping = vocabularies, grouping_column(vocabularies)
        self.schema = log.schema
        self.attributes = {"item_id": Attributes(vocabularies["item_id"], _named(log.item_ids))}
        for owner, grouping in ("item", self.grouping), ("user", None):
            if (name := OWNER_TABLES[owner]) in vocabularies:
                table = getattr(log, f"{owner}_attributes")
                attributes = self.attributes[name] = Attributes(vocabularies[name], table, grouping)
                if versions := versions_of(owner, table, log.changes):
                    codes, first = np.unique(versions.code, return_index=True)
                    attributes.change(codes, versions.since[first], versions)
        self.bags: Mapping[str, BagSource] = self.attributes  # by embedding table

    @property
    def categories(self) -> Ids:
        return self.attributes["item_attributes" if self.grouping else "item_id"].categories

    def user_of(self, codes: Array) -> Array:
        """Whose events each row may see. Every negative code is unknown, and so is anonymous."""
        codes = np.maximum(codes, UNKNOWN)
        if (anonymous := self.users.code_of_empty()) != UNKNOWN:
            codes[codes == anonymous] = UNKNOWN
        return codes

    def item_of(self, codes: Array) -> Array:
        return codes

    def category(self, item: Array, tick: Array | None = None) -> Array:
        if self.grouping is None:
            return np.full(len(item), UNKNOWN, dtype=np.int32)
        return self.bags["item_attributes"].category(item, tick)

    def key_codes(
        self, key: str, user: Array, item: Array, context: Array | None, tick: Array | None = None
    ) -> Array:
        """For each row, the code that a counter's key has there, or `UNKNOWN`."""
        owner, _, name = key.partition(":")
        if key == "category":
            return self.category(item, tick)
        if not name:
            return self.user_of(user) if key == "user" else self.item_of(item)
        vocabulary = self.vocabularies[table := OWNER_TABLES[owner]]
        if owner != "context":
            context = vocabulary.codes(
                self.bags[table].take(user if owner == "user" else item, tick)
            )
        assert context is not None
        return context[:, vocabulary.place_of(name)]

    def index_name(self, key: str) -> str:
        """Under which a counter by this key is saved. A field's codes depend on its vocabulary."""
        owner, _, name = key.partition(":")
        if not name:
            return key
        vocabulary = self.vocabularies[OWNER_TABLES[owner]]
        return f"{key} {digest(vocabulary.fields[vocabulary.place_of(name)].values)}"

    def item_ranks(self, item: Array) -> Array:
        return _ranks(item, self.items, self.item_names)

    def item_names(self, item: Array) -> list[str]:
        return self.items.names(item)

    def timeline_order(self, user: Array, item: Array, time: Array, types: Array | None) -> Array:
        """By user and time. Ties go by id and type, so that the order of arrival is forgotten."""
        return _order(user, time, lambda tied: self.item_ranks(item[tied]), types)

    def visit_order(self, user: Array, item: Array, time: Array, types: Array | None) -> Array:
        """Likewise by item and time."""
        return _order(
            item, time, lambda tied: _ranks(user[tied], self.users, self.users.names), types
        )

    def register_users(self, ids: Names) -> Array:
        """The codes of `ids`. Of those that are new, nothing is known yet."""
        known, codes = len(self.users), self.users.add(ids)
        if "profile" in self.attributes:
            self.attributes["profile"].add_unknown(len(self.users) - known)
        return codes

    def register_items(self, ids: Names) -> Array:
        """The codes of `ids`. Of those that are new, nothing is known yet."""
        known, codes = len(self.items), self.items.add(ids)
        if new := len(self.items) - known:
            for name in self.attributes.keys() & ITEM_TABLES:
                self.attributes[name].add_unknown(new)
        return codes

    def add_items(self, ids: pa.Array) -> Array:
        """`register_items` for distinct `ids`, of which new ones may have an embedding."""
        known, codes = len(self.items), self.register_items(ids)
        if (new := codes >= known).any():
            self.attributes["item_id"].put(codes[new], _named(ids.filter(new)))
        return codes


def _ranks(codes: Array, ids: Ids, names: Callable[[Array], list[str]]) -> Array:
    """Numbers that sort as the ids do."""
    if codes.max(initial=0) < ids.logged:
        return codes
    distinct, index = np.unique(codes, return_inverse=True)
    rank = pc.rank(pa.array(names(distinct), pa.string()), tiebreaker="dense")
    return rank.to_numpy().astype(np.int64)[index]


def _order(key: Array, time: Array, ranks: Callable[[Array], Array], types: Array | None) -> Array:
    """Only rows that tie are ranked, since ranking new ids means comparing their texts."""
    order = stable_order(key, time)
    is_first = changes(key[order], time[order])
    if len(places := np.flatnonzero(~(is_first & np.append(is_first[1:], True)))):
        tied = order[places]
        last = [] if types is None else [types[tied].astype(np.int8)]
        order[places] = tied[stable_order(np.cumsum(is_first[places]), ranks(tied), *last)]
    return order


def _named(ids: pa.Array) -> pa.Table:
    return pa.table({"id": ids})
