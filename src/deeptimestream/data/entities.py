"""The users and items that a model has met, and the embedding rows that stand for each."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.arrays import Array, Growing, stable_order
from deeptimestream.data.log import EventLog
from deeptimestream.data.vocabulary import Bags, Field, Vocabulary, plain, positions_in

UNKNOWN = -1  # the code of a user, item or category that was never met
ITEM_TABLES = ("item_id", "item_attributes")
Vocabularies = Mapping[str, Vocabulary]  # by embedding table; a table with no fields is left out


def fit_vocabularies(log: EventLog, training: Array) -> dict[str, Vocabulary]:
    """Vocabularies of the events that the mask `training` marks, and of their users and items."""
    users, items = np.zeros(len(log.user_ids), bool), np.zeros(len(log.item_ids), bool)
    users[log.user[training]] = items[log.item[training]] = True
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


def _groups_worse(field: Field) -> tuple[bool, bool, float]:
    """`category` groups items best, and failing that the attribute with nearest to 100 values."""
    return field.kind == "numeric", field.name != "category", abs(np.log1p(len(field.values)) - 4.6)


class Ids:
    """Text ids and their codes. New ids get the next codes."""

    def __init__(self, ids: pa.Array) -> None:
        self._first = ids.cast(pa.string())
        self._later: list[str] = []
        self._later_codes: dict[str, int] = {}

    def __deepcopy__(self, memo: object) -> "Ids":
        twin = Ids(self._first)
        twin._codes = self._codes
        twin.add(self._later)
        return twin

    def __len__(self) -> int:
        return len(self._first) + len(self._later)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self._first.to_pylist())}

    def find(self, ids: Sequence[str]) -> Array:
        first, later = self._codes.get, self._later_codes.get
        return np.array([first(name, later(name, UNKNOWN)) for name in ids], dtype=np.int32)

    def add(self, ids: Sequence[str]) -> Array:
        for name in ids:
            if name not in self._codes and name not in self._later_codes:
                self._later_codes[name] = len(self)
                self._later.append(name)
        return self.find(ids)

    def names(self, codes: Array) -> list[str]:
        first = len(self._first)
        names = self._first.take(pa.array(codes, mask=codes >= first)).to_pylist()
        for position in np.flatnonzero(codes >= first):
            names[position] = self._later[codes[position] - first]
        return names


class _GrowingBags:
    """A bag for each code, after one for `UNKNOWN`."""

    def __init__(self, vocabulary: Vocabulary, table: pa.Table) -> None:
        self._vocabulary = vocabulary
        self._offsets, self._rows, self._weights = map(
            Growing, vocabulary.encode(vocabulary.missing(1))
        )
        self.extend(table)

    def extend(self, table: pa.Table) -> None:
        bags = self._vocabulary.encode(table)
        self._offsets.extend(bags.offsets[1:] + len(self._rows.values))
        self._rows.extend(bags.rows)
        self._weights.extend(bags.weights)

    def take(self, codes: Array) -> Bags:
        return Bags(self._offsets.values, self._rows.values, self._weights.values).take(codes + 1)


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
        categories = self._categories_of(log.item_attributes, len(log.item_ids))
        distinct = categories.drop_null().unique()
        self._categories = Ids(distinct)
        codes = np.append(UNKNOWN, positions_in(distinct, categories)).astype(np.int32)
        self._category = Growing(codes)

    def category(self, item: Array) -> Array:
        return self._category.values[item + 1]

    def timeline_order(self, user: Array, item: Array, time: Array) -> Array:
        """By user and time. Ties go by the item's id, so that the order of arrival is forgotten."""
        distinct, index = np.unique(item, return_inverse=True)
        rank = pc.rank(pa.array(self.items.names(distinct), pa.string())).to_numpy()
        return stable_order(user, time, rank.astype(np.int64)[index])

    def add_users(self, ids: Sequence[str], attributes: pa.Table) -> Array:
        """The codes of distinct `ids`. Those that are new take their row of `attributes`."""
        new = self.users.find(ids) == UNKNOWN
        if "profile" in self.bags and new.any():
            self.bags["profile"].extend(attributes.filter(new))
        return self.users.add(ids)

    def add_items(self, ids: Sequence[str], attributes: pa.Table) -> Array:
        """The codes of distinct `ids`. Those that are new take their row of `attributes`."""
        new = self.items.find(ids) == UNKNOWN
        if new.any():
            self.bags["item_id"].extend(pa.table({"id": pa.array(ids).filter(new)}))
            if "item_attributes" in self.bags:
                attributes = attributes.filter(new)
                self.bags["item_attributes"].extend(attributes)
            categories = self._categories_of(attributes, new.sum()).to_pylist()
            self._categories.add([name for name in categories if name is not None])
            self._category.extend(self._categories.find(categories))
        return self.items.add(ids)

    def _categories_of(self, attributes: pa.Table, size: int) -> pa.Array:
        if self.grouping is None:
            return pa.nulls(size, pa.string())
        column = plain(attributes[self.grouping])
        if pa.types.is_list(column.type):  # of several, the first
            column = pc.list_slice(column, 0, 1, return_fixed_size_list=True)
            return pc.list_element(column, 0)
        return column
