"""The users and items first seen in live events, and the attributes that events give."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import UNKNOWN
from deeptimestream.log.attributes import change_error, same_value
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.model.model import Model
from deeptimestream.reading import feature_table
from deeptimestream.reading.live import Event, Features
from deeptimestream.reading.parsing import cells
from deeptimestream.serving.ledger import Entry
from deeptimestream.storage.arrays import Array, Growing
from deeptimestream.storage.arrow import plain

Observed = dict[str, tuple[int, str]]  # for each attribute: its earliest event's time and value
Pending = dict[tuple[str, str, str], object]  # by owner, id and attribute


def _typed(kind: Kind, cell: str) -> object:
    try:
        return cells.READERS[kind](cell)  # type: ignore[operator]
    except ValueError:
        return None


class _Attributes:
    """The attributes of the users or of the items: the log's, and those that events add."""

    def __init__(self, owner: str, logged: pa.Table, schema: Schema) -> None:
        kinds: Mapping[str, Kind] = getattr(schema, f"{owner}_attributes")
        self._overruled = {name for name in kinds if f"{owner}:{name}" in schema.overruled}
        self._logged = {name: plain(logged[name]) for name in kinds}
        self._is_logged = {
            name: column.is_valid().to_numpy(zero_copy_only=False)
            for name, column in self._logged.items()
        }
        self._owner, self._size, self._kinds = owner, len(logged), kinds
        self.observed: dict[int, Observed] = {}  # entries are replaced, so copies can be shallow

    def observe(self, codes: Array, events: Iterable[Entry]) -> set[int]:
        """Record the events' attributes, and return the codes whose attributes changed."""
        changed = set()
        for code, event in zip(codes.tolist(), events, strict=True):
            for name, cell in event.features.items():
                if name not in self._kinds or (code < self._size and self._is_logged[name][code]):
                    continue
                earliest, new = self.observed.get(code, {}), (event.time, cell)
                old = earliest.get(name, (NEVER, ""))
                # A stored value may have been meant for a model that typed it otherwise.
                if new < old and _typed(self._kinds[name], cell) is not None:
                    self.observed[code] = earliest | {name: new}
                    if cell != old[1]:
                        changed.add(code)
        return changed

    def check(
        self,
        id_: str,
        code: int,
        features: Features,
        pending: Pending,
        may_add: bool,
        is_past: bool,
    ) -> None:
        """Raise if `features` contradict known or `pending` values. New ones join `pending`."""
        for name in features.keys() & self._kinds.keys():
            kind, place = self._kinds[name], (self._owner, id_, name)
            given, known = _typed(kind, features[name]), pending.get(place)
            if 0 <= code < self._size and self._is_logged[name][code]:
                known = (
                    given
                    if is_past or name in self._overruled
                    else self._logged[name][code].as_py()
                )
            elif name in self.observed.get(code, ()):
                known = _typed(kind, self.observed[code][name][1])
            elif known is None and (may_add or code == UNKNOWN):
                known = pending[place] = given
            if given is not None and not same_value(known, given):
                raise change_error(self._owner, id_, name, known, given)

    def rows(self, changed: Iterable[int]) -> tuple[Array, pa.Table]:
        codes = np.fromiter(changed, np.int32)
        records = [
            {name: cell for name, (_, cell) in self.observed[code].items()} for code in codes
        ]
        given, rows = feature_table(records, self._kinds), pa.array(codes, mask=codes >= self._size)
        merged = {
            name: pc.coalesce(column.take(rows), given[name])
            for name, column in self._logged.items()
        }
        return codes, pa.table(merged)


class Registry:
    def __init__(self, model: Model) -> None:
        self.entities = copy.deepcopy(model.feature_store.entities)
        log, kinds = model.log, model.schema.item_attributes
        self._users = _Attributes("user", log.user_attributes, model.schema)
        self._items = _Attributes("item", log.item_attributes, model.schema)
        self._period, self._spec = log.period, model.spec
        self._first_seen = Growing(model.dataset.first_seen)  # the time of each item's first event
        # Register every id that has an embedding now, so that new items need no look-up.
        embedded = model.vocabularies["item_id"].fields[0].values
        unlogged = embedded.filter(pc.invert(pc.is_in(embedded, log.item_ids)))
        self.entities.add_items(unlogged, feature_table([{}] * len(unlogged), kinds))
        self._first_seen.extend(np.full(len(unlogged), NEVER))

    def catalogue(self, time: int) -> Array:
        return np.flatnonzero(self._first_seen.values < time)

    def check_events(self, events: Sequence[Event], pending: Pending) -> None:
        """Refuse a change of attribute. As in a file, the log's values stand within its period."""
        events = [event for event in events if event.features]
        users = self.entities.users.find([event.user for event in events]).tolist()
        items = self.entities.items.find([event.item for event in events]).tolist()
        for event, user, item in zip(events, users, items, strict=True):
            is_past = event.time <= self._period.end
            self._users.check(event.user, user, event.features, pending, True, is_past)
            self._items.check(event.item, item, event.features, pending, True, is_past)

    def check_request(
        self, user: str, profile: Features, items: Sequence[tuple[str, Features]]
    ) -> None:
        """Refuse attributes that would not be used: those that differ from the known ones."""
        pending: Pending = {}
        self._users.check(user, self.entities.users.find([user])[0], profile, pending, False, False)
        codes = self.entities.items.find([item for item, _ in items]).tolist()
        for (item, features), code in zip(items, codes, strict=True):
            self._items.check(item, code, features, pending, False, False)

    def register(self, events: Sequence[Entry], time: Array) -> tuple[Array, Array, int]:
        """The codes of the events' users and items, and the time from which counts are outdated."""
        known_users = len(self.entities.users)
        user = self.entities.register_users([event.user for event in events])
        item = self._register_items([event.item for event in events])
        changed = self._users.observe(user, events), self._items.observe(item, events)
        outdated = self._describe(*changed, known_users)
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
            "claims": [self._users.observed.copy(), self._items.observed.copy()],
        }

    @property
    def first_seen(self) -> Array:
        return self._first_seen.values

    def restore(self, state: Mapping[str, Any], first_seen: Array) -> int:
        """Load a saved `state`. Returns the time from which the log's counts are outdated."""
        logged_users = len(self.entities.users)
        self.entities.register_users(state["users"])
        self._register_items(state["items"])
        self.entities.categories.add(state["categories"])
        for attributes, saved in zip((self._users, self._items), state["claims"], strict=True):
            attributes.observed = {
                int(code): {name: tuple(pair) for name, pair in earliest.items()}
                for code, earliest in saved.items()
            }
        outdated = self._describe(
            set(self._users.observed), set(self._items.observed), logged_users
        )
        self._first_seen = Growing(first_seen)
        return outdated

    def _register_items(self, ids: Sequence[str]) -> Array:
        codes = self.entities.register_items(ids)
        self._first_seen.extend(
            np.full(len(self.entities.items) - len(self._first_seen.values), NEVER)
        )
        return codes

    def _describe(self, users: set[int], items: set[int], first_new_user: int) -> int:
        """Apply changed attributes. Returns the time from which counts by them are outdated."""
        outdated = NEVER
        if users:
            moved = self._moved("user", self.entities.describe_users, *self._users.rows(users))
            outdated = -NEVER if (moved < first_new_user).any() else NEVER
        if items:
            moved = self._moved("item", self.entities.describe_items, *self._items.rows(items))
            outdated = int(self._first_seen.values[moved].min(initial=outdated))
        return outdated

    def _moved(
        self, owner: str, describe: Callable[[Array, pa.Table], None], codes: Array, table: pa.Table
    ) -> Array:
        """Those of `codes` for which `describe` changes a key of some counter."""

        def keys() -> Array:
            found = [
                self.entities.key_codes(k, codes, codes, None) for k in self._spec.keys_of(owner)
            ]
            return np.column_stack([codes, *found])

        before = keys()
        describe(codes, table)
        return codes[(keys() != before).any(axis=1)]
