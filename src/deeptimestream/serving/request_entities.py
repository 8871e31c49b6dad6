"""Users and items that are known for one request only, at a cost that is the request's size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deeptimestream.features.entities import UNKNOWN, Entities
from deeptimestream.features.vocabulary import Bags
from deeptimestream.model.model import Model
from deeptimestream.reading import feature_table
from deeptimestream.reading.live import Features
from deeptimestream.storage.arrays import Array

FIRST_REQUEST_CODE = 1 << 30  # the first such code, clear of any that events will ever give out


def _registered(codes: Array) -> Array:
    return np.where(codes < FIRST_REQUEST_CODE, codes, UNKNOWN)


def code_unknown(ids: Sequence[str | None], codes: Array) -> tuple[Array, list[str]]:
    """Give each unknown id a code for this request. Returns `codes`, and those ids in order."""
    unknown: dict[str, int] = {}
    for place in np.flatnonzero(codes == UNKNOWN).tolist():
        if (name := ids[place]) is not None:
            codes[place] = FIRST_REQUEST_CODE + unknown.setdefault(name, len(unknown))
    return codes, list(unknown)


@dataclass(frozen=True)
class _RequestBags:
    registered: Any
    unknown: Bags | None  # None if nothing is known of them

    def take(self, codes: Array) -> Bags:
        known = self.registered.take(_registered(codes))
        if self.unknown is None:
            return known
        both = Bags(
            np.append(known.offsets, self.unknown.offsets[1:] + len(known.rows)),
            np.append(known.rows, self.unknown.rows),
            np.append(known.weights, self.unknown.weights),
        )
        return both.take(
            np.where(
                codes < FIRST_REQUEST_CODE,
                np.arange(len(codes)),
                codes - FIRST_REQUEST_CODE + len(codes),
            )
        )


class RequestEntities(Entities):
    """A read-only view of `known`, plus one request's `profile` and unknown `items`."""

    def __init__(
        self, known: Entities, model: Model, profile: Features, items: Mapping[str, Features]
    ) -> None:
        self._known, self._names, self.grouping = known, list(items), known.grouping
        self.vocabularies = known.vocabularies
        self._categories = np.full(len(items) + 1, UNKNOWN, dtype=np.int32)  # never empty
        schema, bags = model.schema, {}
        if profile:
            table = feature_table([profile], schema.user_attributes)
            bags["profile"] = model.vocabularies["profile"].encode(table)
        if "item_attributes" in known.bags and any(items.values()):
            table = feature_table(list(items.values()), schema.item_attributes)
            bags["item_attributes"] = model.vocabularies["item_attributes"].encode(table)
            names = known.categories_of(table, len(items)).to_pylist()
            self._categories = code_unknown(names, known.categories.find(names))[0]
        self.bags: dict[str, Any] = {
            name: _RequestBags(registered, bags.get(name))
            for name, registered in known.bags.items()
        }

    def category(self, item: Array) -> Array:
        given = self._categories[np.maximum(item - FIRST_REQUEST_CODE, 0)]
        return np.where(item < FIRST_REQUEST_CODE, self._known.category(_registered(item)), given)

    def item_names(self, item: Array) -> list[str]:
        registered = iter(self._known.item_names(item[item < FIRST_REQUEST_CODE]))
        return [
            next(registered)
            if code < FIRST_REQUEST_CODE
            else self._names[code - FIRST_REQUEST_CODE]
            for code in item
        ]
