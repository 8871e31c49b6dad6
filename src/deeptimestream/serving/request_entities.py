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

FIRST_REQUEST_CODE = 1 << 30  # the first guest's code, clear of any that events will ever give out


def _residents(codes: Array) -> Array:
    return np.where(codes < FIRST_REQUEST_CODE, codes, UNKNOWN)


def code_unknown(ids: Sequence[str | None], codes: Array) -> tuple[Array, list[str]]:
    """`codes` with a guest's for each unknown id, and the guests in the order of their codes."""
    guests: dict[str, int] = {}
    for place in np.flatnonzero(codes == UNKNOWN).tolist():
        if (name := ids[place]) is not None:
            codes[place] = FIRST_REQUEST_CODE + guests.setdefault(name, len(guests))
    return codes, list(guests)


@dataclass(frozen=True)
class _RequestBags:
    residents: Any
    guests: Bags | None  # None if nothing is known of them

    def take(self, codes: Array) -> Bags:
        own = self.residents.take(_residents(codes))
        if self.guests is None:
            return own
        both = Bags(
            np.append(own.offsets, self.guests.offsets[1:] + len(own.rows)),
            np.append(own.rows, self.guests.rows),
            np.append(own.weights, self.guests.weights),
        )
        return both.take(
            np.where(
                codes < FIRST_REQUEST_CODE,
                np.arange(len(codes)),
                codes - FIRST_REQUEST_CODE + len(codes),
            )
        )


class RequestEntities(Entities):
    """A view for reading. `items` are the guests that `code_unknown` found, with their attributes."""

    def __init__(
        self, host: Entities, model: Model, profile: Features, items: Mapping[str, Features]
    ) -> None:
        self._host, self._names, self.grouping = host, list(items), host.grouping
        self._categories = np.full(len(items) + 1, UNKNOWN, dtype=np.int32)  # never empty
        schema, bags = model.schema, {}
        if profile:
            table = feature_table([profile], schema.user_attributes)
            bags["profile"] = model.vocabularies["profile"].encode(table)
        if "item_attributes" in host.bags and any(items.values()):
            table = feature_table(list(items.values()), schema.item_attributes)
            bags["item_attributes"] = model.vocabularies["item_attributes"].encode(table)
            names = host.categories_of(table, len(items)).to_pylist()
            self._categories = code_unknown(names, host.categories.find(names))[0]
        self.bags: dict[str, Any] = {
            name: _RequestBags(residents, bags.get(name)) for name, residents in host.bags.items()
        }

    def category(self, item: Array) -> Array:
        guest = self._categories[np.maximum(item - FIRST_REQUEST_CODE, 0)]
        return np.where(item < FIRST_REQUEST_CODE, self._host.category(_residents(item)), guest)

    def item_names(self, item: Array) -> list[str]:
        residents = iter(self._host.item_names(item[item < FIRST_REQUEST_CODE]))
        return [
            next(residents) if code < FIRST_REQUEST_CODE else self._names[code - FIRST_REQUEST_CODE]
            for code in item
        ]
