"""The users and items that a model knows, and the embedding rows that stand for each."""

import copy
from collections.abc import Mapping, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.features.vocabulary import Bags, FieldVocabulary, Vocabulary
from deeptimestream.log.event_log import EventLog
from deeptimestream.storage.arrays import Array, Growing, changes, digest, stable_order
from deeptimestream.storage.arrow import plain, positions_in
from deeptimestream.storage.disk import store_for

GROUPS = 100  # of items: few enough to pool their counts, and enough to tell tastes apart
UNKNOWN = -1  # the code of a user, item or category that the model does not know
ITEM_TABLES = ("item_id", "item_attributes")
OWNER_TABLES = {"user": "profile", "item": "item_attributes", "context": "context"}
Names: TypeAlias = Sequence[str] | pa.Array
Vocabularies = Mapping[str, Vocabulary]  # by embedding table; a table with no fields is left out


def fit_vocabularies(log: EventLog, training: Array) -> dict[str, Vocabulary]:
    """Vocabularies of the events that the mask `training` marks, and of their users and items."""
    users, items = np.zeros(len(log.user_ids), bool), np.zeros(len(log.item_ids), bool)
    for block in store_for(len(log)).blocks(len(log)):
        users[log.user[block][training[block]]] = items[log.item[block][training[block]]] = True
    schema = log.schema
    fitted = {
        "item_id": Vocabulary.fit(pa.table({"id": log.item_ids}), {"id": "categorical"}, items),
        "item_attributes": Vocabulary.fit(log.item_attributes, schema.item_attributes, items),
        "profile": Vocabulary.fit(log.user_attributes, schema.user_attributes, users),
        "context": Vocabulary.fit(log.context, schema.context, training),
    }
    fitted["item_attributes"] = Vocabulary(
        sorted(fitted["item_attributes"].fields, key=_groups_worse)
    )
    return {name: vocabulary for name, vocabulary in fitted.items() if vocabulary.fields}


def _groups_worse(field: FieldVocabulary) -> tuple[bool, bool, float]:
    """`category` groups items best, or else the attribute with nearest to `GROUPS` values."""
    distance = abs(np.log((1 + len(field.values)) / GROUPS))
    return field.kind == "numeric", field.name != "category", distance


class Ids:
    """Text ids and their codes. New ids get the next codes."""

    def __init__(self, ids: pa.Array) -> None:
        self._first = ids.cast(pa.string())
        # Filled when a server first asks: for millions of ids it takes seconds and much memory.
        self._codes: dict[str, int] = {}
        self._later: list[str] = []
        self._later_codes: dict[str, int] = {}

    def __deepcopy__(self, memo: object) -> "Ids":
        twin = copy.copy(self)
        twin._later, twin._later_codes = self._later.copy(), self._later_codes.copy()
        return twin

    def __len__(self) -> int:
        return len(self._first) + len(self._later)

    @property
    def later(self) -> list[str]:
        """The ids that were added, in order."""
        return self._later.copy()

    def find(self, ids: Names) -> Array:
        """A list is looked up id by id, and a column in one pass over all that are known."""
        later = self._later_codes.get
        if not isinstance(ids, pa.Array):
            if not self._codes:
                self._codes.update(zip(self._first.to_pylist(), count()))
            first = self._codes.get
            return np.array([first(name, later(name, UNKNOWN)) for name in ids], dtype=np.int32)
        codes = positions_in(self._first, ids).astype(np.int32)
        others = np.flatnonzero(codes == UNKNOWN)
        codes[others] = [later(name, UNKNOWN) for name in ids.take(others).to_pylist()]
        return codes

    def code_of(self, name: str) -> int:
        return int(self.find(pa.array([name], pa.string()))[0])

    def add(self, ids: Names) -> Array:
        codes = self.find(ids)
        for place in np.flatnonzero(codes == UNKNOWN).tolist():
            name = str(ids[place])
            if name not in self._later_codes:
                self._later_codes[name] = len(self)
                self._later.append(name)
            codes[place] = self._later_codes[name]
        return codes

    def names(self, codes: Array) -> list[str]:
        first = len(self._first)
        names = self._first.take(pa.array(codes, mask=codes >= first)).to_pylist()
        for position in np.flatnonzero(codes >= first):
            names[position] = self._later[codes[position] - first]
        return names


class _GrowingBags:
    """A bag for each code, after one for `UNKNOWN`. One thread may write while others read."""

    def __init__(self, vocabulary: Vocabulary, table: pa.Table) -> None:
        self._vocabulary = vocabulary
        self._offsets, self._rows, self._weights = map(
            Growing, vocabulary.encode(vocabulary.missing(1))
        )
        self._slot = Growing(np.append(np.int32(0), self._store(table)))

    def __deepcopy__(self, memo: object) -> "_GrowingBags":
        twin = copy.copy(self)
        twin._offsets, twin._rows, twin._weights = map(Growing, self._bags)
        twin._slot = copy.deepcopy(self._slot)
        return twin

    def add_unknown(self, size: int) -> None:
        self._slot.extend(np.zeros(size, dtype=np.int32))

    def put(self, codes: Array, table: pa.Table) -> None:
        self._slot.put(codes + 1, self._store(table))

    def take(self, codes: Array) -> Bags:
        slots = self._slot.values[codes + 1]
        return self._bags.take(slots)

    def _store(self, table: pa.Table) -> Array:
        bags, first = self._vocabulary.encode(table), len(self._offsets.values) - 1
        self._offsets.extend(bags.offsets[1:] + len(self._rows.values))
        self._rows.extend(bags.rows)
        self._weights.extend(bags.weights)
        self._bags = Bags(self._offsets.values, self._rows.values, self._weights.values)
        return np.arange(first, first + len(table), dtype=np.int32)


def grouping_column(vocabularies: Vocabularies) -> str | None:
    """The attribute that counts by user × category go by: the first, if it is not a number."""
    fields = vocabularies["item_attributes"].fields if "item_attributes" in vocabularies else []
    return fields[0].name if fields and fields[0].kind != "numeric" else None


class Entities:
    """The users and items of a log, under the log's own codes, and any that were added later.

    `copy.deepcopy` gives a twin that grows apart, and shares what is there so far.
    """

    def __init__(self, log: EventLog, vocabularies: Vocabularies) -> None:
        self.users, self.items = Ids(log.user_ids), Ids(log.item_ids)
        self.vocabularies = vocabularies
        tables = {
            "item_id": pa.table({"id": log.item_ids}),
            "item_attributes": log.item_attributes,
            "profile": log.user_attributes,
        }
        self.bags = {
            name: _GrowingBags(vocabularies[name], table)
            for name, table in tables.items()
            if name in vocabularies
        }
        self.grouping = grouping_column(vocabularies)
        categories = self.categories_of(log.item_attributes, len(log.item_ids))
        distinct = categories.drop_null().unique()
        self.categories = Ids(distinct)
        codes = np.append(UNKNOWN, positions_in(distinct, categories)).astype(np.int32)
        self._category = Growing(codes)

    def category(self, item: Array) -> Array:
        return self._category.values[item + 1]

    def key_codes(self, key: str, user: Array, item: Array, context: Array | None) -> Array:
        """For each row, the code that a counter's key has there, or `UNKNOWN`."""
        owner, _, name = key.partition(":")
        entity = user if owner == "user" else item
        if not name:
            return self.category(item) if key == "category" else entity
        vocabulary = self.vocabularies[table := OWNER_TABLES[owner]]
        codes = context if owner == "context" else vocabulary.codes(self.bags[table].take(entity))
        assert codes is not None
        return codes[:, vocabulary.place_of(name)]

    def index_name(self, key: str) -> str:
        """Under which a counter by this key is saved. A field's codes depend on its vocabulary."""
        owner, _, name = key.partition(":")
        if not name:
            return key
        vocabulary = self.vocabularies[OWNER_TABLES[owner]]
        return f"{key} {digest(vocabulary.fields[vocabulary.place_of(name)].values)}"

    def item_names(self, item: Array) -> list[str]:
        return self.items.names(item)

    def timeline_order(self, user: Array, item: Array, time: Array) -> Array:
        """By user and time. Ties go by the item's id, so that the order of arrival is forgotten."""
        order = stable_order(user, time)
        if changes(user[order], time[order]).all():
            return order
        distinct, index = np.unique(item, return_inverse=True)
        rank = pc.rank(pa.array(self.item_names(distinct), pa.string())).to_numpy()
        return stable_order(user, time, rank.astype(np.int64)[index])

    def add_users(self, ids: pa.Array, attributes: pa.Table) -> Array:
        """The codes of distinct `ids`. Those that are new take their row of `attributes`."""
        known, codes = len(self.users), self.register_users(ids)
        if (new := codes >= known).any():
            self.describe_users(codes[new], attributes.filter(new))
        return codes

    def add_items(self, ids: pa.Array, attributes: pa.Table) -> Array:
        """The codes of distinct `ids`. Those that are new take their row of `attributes`."""
        known, codes = len(self.items), self.register_items(ids)
        if (new := codes >= known).any():
            self.bags["item_id"].put(codes[new], pa.table({"id": ids.filter(new)}))
            self.describe_items(codes[new], attributes.filter(new))
        return codes

    def register_users(self, ids: Names) -> Array:
        """The codes of `ids`. Of those that are new, nothing is known yet."""
        known, codes = len(self.users), self.users.add(ids)
        if "profile" in self.bags:
            self.bags["profile"].add_unknown(len(self.users) - known)
        return codes

    def register_items(self, ids: Names) -> Array:
        """The codes of `ids`. Of those that are new, nothing is known yet."""
        known, codes = len(self.items), self.items.add(ids)
        if new := len(self.items) - known:
            for name in self.bags.keys() & ITEM_TABLES:
                self.bags[name].add_unknown(new)
            self._category.extend(np.full(new, UNKNOWN))
        return codes

    def describe_users(self, codes: Array, attributes: pa.Table) -> None:
        if "profile" in self.bags:
            self.bags["profile"].put(codes, attributes)

    def describe_items(self, codes: Array, attributes: pa.Table) -> None:
        """Counts by category that were built before do not follow an item to its new category."""
        if "item_attributes" in self.bags:
            self.bags["item_attributes"].put(codes, attributes)
            categories = self.categories_of(attributes, len(codes)).to_pylist()
            self.categories.add([name for name in categories if name is not None])
            self._category.put(codes + 1, self.categories.find(categories))

    def categories_of(self, attributes: pa.Table, size: int) -> pa.Array:
        if self.grouping is None:
            return pa.nulls(size, pa.string())
        column = plain(attributes[self.grouping])
        if pa.types.is_list(column.type):  # of several, the first
            column = pc.list_slice(column, 0, 1, return_fixed_size_list=True)
            return pc.list_element(column, 0)
        return column
