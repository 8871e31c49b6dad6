"""Values that hold for single rows of one request or file, at a cost that is its size.

A row with values of its own gets an alias: a code that stands for its user or item with those
values. An id that the model does not know gets a code of its own too, so that it matches itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from deeptimestream.features.attributes import Attributes, categories_in
from deeptimestream.features.entities import ITEM_TABLES, BagSource, Entities
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.attributes import changed_values
from deeptimestream.storage.arrays import Array, changes
from deeptimestream.storage.arrow import plain

# Clear of any code that events will ever give out.
FIRST_UNKNOWN, FIRST_ALIAS = 1 << 29, 1 << 30


class Aliases(NamedTuple):
    code: Array  # that each stands for
    values: pa.Table  # null where the known value holds

    @classmethod
    def of(cls, codes: Array, values: pa.Table) -> tuple[Array, "Aliases | None"]:
        """The rows' codes, with aliases for those that have values. Equal neighbours share one."""
        columns = list(map(plain, values.columns))
        has_any = np.any([np.asarray(column.is_valid()) for column in columns], axis=0)
        if not has_any.any():
            return codes, None
        is_first = has_any & np.any([changes(codes), *map(changed_values, columns)], axis=0)
        aliased = np.where(has_any, FIRST_ALIAS + np.cumsum(is_first) - 1, codes)
        return aliased.astype(np.int32), cls(codes[is_first], values.filter(is_first))


def code_unknown(ids: Sequence[str | None], codes: Array) -> tuple[Array, list[str]]:
    """Give each unknown id a code for this request. Returns `codes`, and those ids in order."""
    unknown: dict[str, int] = {}
    for place in np.flatnonzero(codes == UNKNOWN).tolist():
        if (name := ids[place]) is not None:
            codes[place] = FIRST_UNKNOWN + unknown.setdefault(name, len(unknown))
    return codes, list(unknown)


def _resolved(codes: Array, aliases: Aliases | None) -> Array:
    if aliases is None:
        return codes
    return np.where(codes < FIRST_ALIAS, codes, aliases.code[_numbers(codes)])


def _numbers(codes: Array) -> Array:
    return np.maximum(codes, FIRST_ALIAS) - FIRST_ALIAS


class _Overridden:
    def __init__(self, known: Attributes, aliases: Aliases | None, has_values: bool) -> None:
        self._known, self._aliases, self.is_dated = known, aliases, known.is_dated
        names = [field.name for field in known.vocabulary.fields]
        self._given: Bags | None = None
        self._categories: Array | None = None
        if aliases is None or not has_values:
            return
        self._given = known.vocabulary.encode(aliases.values)
        self._is_given = np.column_stack([aliases.values[name].is_valid() for name in names])
        if known.grouping:
            given = categories_in(aliases.values, known.grouping).dictionary_encode()
            distinct = given.dictionary.to_pylist()
            codes = np.append(code_unknown(distinct, known.categories.find(distinct))[0], UNKNOWN)
            self._categories = codes[given.indices.fill_null(-1).to_numpy()].astype(np.int32)

    def _registered(self, codes: Array) -> Array:
        codes = _resolved(codes, self._aliases)
        return np.where(codes < FIRST_UNKNOWN, codes, UNKNOWN)

    def slots(self, codes: Array, tick: Array | None = None) -> Array:
        return self._known.slots(self._registered(codes), tick)

    def take(self, codes: Array, tick: Array | None = None) -> Bags:
        known = self._known.take(self._registered(codes), tick)
        if self._given is None:
            return known
        replaced = self._is_given[number := _numbers(codes)] & (codes >= FIRST_ALIAS)[:, None]
        return self._known.vocabulary.overlaid(known, self._given.take(number), replaced)

    def category(self, codes: Array, tick: Array | None = None) -> Array:
        known = self._known.category(self._registered(codes), tick)
        if self._categories is None:
            return known
        given = self._categories[_numbers(codes)]
        return np.where((codes >= FIRST_ALIAS) & (given != UNKNOWN), given, known)


class Overrides(Entities):
    """A read-only view of `known`, with aliases. `unknown` names the items from `code_unknown`."""

    def __init__(
        self,
        known: Entities,
        users: Aliases | None,
        items: Aliases | None,
        unknown: Sequence[str] = (),
    ) -> None:
        vars(self).update(vars(known))
        self._user_aliases, self._item_aliases, self._unknown = users, items, unknown
        self.bags: dict[str, BagSource] = {
            name: _Overridden(each, items if name in ITEM_TABLES else users, name != "item_id")
            for name, each in known.attributes.items()
        }

    def user_of(self, codes: Array) -> Array:
        return super().user_of(_resolved(codes, self._user_aliases))

    def item_of(self, codes: Array) -> Array:
        return _resolved(codes, self._item_aliases)

    def item_names(self, item: Array) -> list[str]:
        item = self.item_of(item)
        registered = iter(super().item_names(item[item < FIRST_UNKNOWN]))
        return [
            next(registered) if code < FIRST_UNKNOWN else self._unknown[code - FIRST_UNKNOWN]
            for code in item
        ]
