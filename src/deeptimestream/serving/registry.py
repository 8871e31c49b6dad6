"""The users and items first seen in live events, and the attributes that events give."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import OWNER_TABLES
from deeptimestream.log.attributes import AFTER
from deeptimestream.log.schema import ANONYMOUS
from deeptimestream.model.model import Model
from deeptimestream.serving.ledger import Entry
from deeptimestream.serving.stated import Changed, Stated
from deeptimestream.storage.arrays import Array, Growing


class Registry:
    def __init__(self, model: Model) -> None:
        self.entities, log = copy.deepcopy(model.feature_store.entities), model.log
        self._stated = {
            owner: Stated(owner, log, self.entities.attributes.get(OWNER_TABLES[owner]))
            for owner in ("user", "item")
        }
        self._period, self._spec = log.period, model.spec
        self._first_seen = Growing(model.dataset.first_seen)  # the time of each item's first event
        # Register every id that has an embedding now, so that new items need no look-up.
        embedded = model.vocabularies["item_id"].fields[0].values
        unlogged = embedded.filter(pc.invert(pc.is_in(embedded, log.item_ids)))
        self.entities.add_items(unlogged)
        self._first_seen.extend(np.full(len(unlogged), NEVER))

    def catalogue(self, time: int) -> Array:
        return np.flatnonzero(self._first_seen.values < time)

    def register(
        self, events: Sequence[Entry], time: Array, tick: Array
    ) -> tuple[Array, Array, int]:
        """The codes of the events' users and items, and the time from which counts are outdated.

        `tick` is from when what each event states is known.
        """
        user = self.entities.register_users([event.user for event in events])
        item = self._register_items([event.item for event in events])
        outdated = NEVER
        for owner, codes in ("user", user), ("item", item):
            rows = (
                (code, since, event.features)
                for code, since, event in zip(codes.tolist(), tick.tolist(), events, strict=True)
                if event.features and (owner == "item" or event.user != ANONYMOUS)
            )
            outdated = min(outdated, self._apply(owner, self._stated[owner].observe(rows)))
        is_first = (self._period.floor <= time) & (time < self._first_seen.values[item])
        if len(earlier := np.flatnonzero(is_first)):
            earlier = earlier[np.argsort(-time[earlier])]  # of repeated indices, the last is kept
            self._first_seen.put(item[earlier], time[earlier])
        return user, item, outdated

    def state(self) -> dict[str, Any]:
        """All that `restore` needs, as JSON values that later events leave alone."""
        entities = self.entities
        return {
            "users": entities.users.later,
            "items": entities.items.later,
            "categories": entities.categories.later,
            "stated": {
                owner: {name: by_code.copy() for name, by_code in stated.histories.items()}
                for owner, stated in self._stated.items()
            },
        }

    @property
    def first_seen(self) -> Array:
        return self._first_seen.values

    def restore(self, state: Mapping[str, Any], first_seen: Array) -> int:
        """Load a saved `state`. Returns the time from which the log's counts are outdated."""
        self.entities.register_users(state["users"])
        self._register_items(state["items"])
        self.entities.categories.add(state["categories"])
        outdated = min(
            self._apply(owner, stated.restore(state["stated"][owner]))
            for owner, stated in self._stated.items()
        )
        self._first_seen = Growing(first_seen)
        return outdated

    def _register_items(self, ids: Sequence[str]) -> Array:
        codes = self.entities.register_items(ids)
        self._first_seen.extend(
            np.full(len(self.entities.items) - len(self._first_seen.values), NEVER)
        )
        return codes

    def _apply(self, owner: str, changed: Changed) -> int:
        """Returns the time from which counts by these attributes are outdated."""
        self._stated[owner].apply(changed)
        keys = [
            key.partition(":")[2] or self.entities.grouping for key in self._spec.keys_of(owner)
        ]
        outdated = NEVER
        for name in changed.keys() & keys:
            for code, tick in changed[name].items():
                first_event = int(self._first_seen.values[code]) if owner == "item" else -NEVER
                outdated = min(outdated, max((tick - 1) // AFTER, first_event))
        return outdated
