"""A model that keeps up with events as they happen."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from deeptimestream.arrays import Array
from deeptimestream.data.entities import UNKNOWN
from deeptimestream.data.feed import Feed
from deeptimestream.errors import InputError
from deeptimestream.model import Model, Ranked, Time
from deeptimestream.scoring import best_first, score_items
from deeptimestream.serving.events import Delivery, Event, Features, Record, RecordReader, as_id
from deeptimestream.serving.guests import GUEST, WithGuests, admit
from deeptimestream.serving.journal import Journal
from deeptimestream.serving.registry import Registry
from deeptimestream.serving.snapshot import Snapshots
from deeptimestream.serving.tiers import Arrivals, Columns, Tiers

_SLICE = 1_024  # events applied at a time, while requests wait


class Receipt(NamedTuple):
    accepted: int  # new events
    upgraded: int  # clicks on impressions that had been accepted before
    repeated: int  # events that changed nothing
    ignored: list[str]  # fields that the model has no use for


class LiveScorer:
    """Scores as `Model.predict` would, given all the events so far. Threads may share it.

    With a `state` folder, events are on disk when `add` returns, and a later scorer carries on from
    them. Without one, they last as long as the scorer.
    """

    def __init__(self, model: Model, state: str | PathLike[str] | None = None) -> None:
        self.model, self.newest_event = model, model.newest_event
        self.reader = RecordReader(model.schema, model.newest_event)
        self._registry = Registry(model, self.reader)
        self._tiers = Tiers(model.feed, model.newest_event, self._registry.entities)
        self._context = lru_cache(1024)(lambda pairs: model.context_bag(dict(pairs)))
        self._adding = threading.Lock()
        self._journal = Journal(None if state is None else Path(state), model.schema)
        self._snapshots: Snapshots | None = None
        try:
            if state is not None:
                self._resume(Path(state))
            self._warm_up()
        except BaseException:
            self._journal.close()
            raise

    @property
    def stored(self) -> int:
        """How many events and late clicks have been taken, over all restarts."""
        return self._journal.position

    @property
    def known_items(self) -> int:
        return len(self._registry.entities.items)

    def add(self, events: Iterable[Record]) -> Receipt:
        """Take all of these events, or none. Each has the fields of a row of the log.

        They may come in any order. One with a known `event_id` counts once, but a `label` of 1
        makes that impression a click.
        """
        return self.commit([self.reader.delivery(events)])[0]

    def commit(self, deliveries: Sequence[Delivery]) -> list[Receipt]:
        """`add` for several callers, with one write to the disk."""
        with self._adding:
            outcomes = self._journal.append([e for delivery in deliveries for e in delivery.events])
            self._apply(list(filter(None, outcomes)))
            if self._snapshots is not None:
                with self._tiers.lock:
                    self._snapshots.save_if_due(self.stored)
        receipts, remaining = [], iter(outcomes)
        for events, ignored in deliveries:
            added = list(filter(None, islice(remaining, len(events))))
            late = sum(event.is_upgrade for event in added)
            receipts.append(Receipt(len(added) - late, late, len(events) - len(added), ignored))
        return receipts

    def score(
        self,
        user: str | int,
        items: Iterable[str | int | Record],
        at: Time | None = None,
        context: Record | None = None,
        history: Iterable[Record] | None = None,
        profile: Record | None = None,
    ) -> Array:
        """A score for each item, from the events strictly before `at`: by default, now.

        An item is an id, or `{"item_id": ...}` with a newcomer's attributes; `profile` holds those
        of a new user. A `history` stands in for all the user's events. None of these is kept.
        """
        time, (ids, described) = self.reader.time(at), self.reader.candidates(items)
        feed, code, codes = self._view(user, ids, described, history, profile)
        return self._scores(feed, code, codes, time, context)

    def rank(
        self,
        user: str | int,
        at: Time | None = None,
        top: int = 10,
        context: Record | None = None,
        history: Iterable[Record] | None = None,
        profile: Record | None = None,
    ) -> list[Ranked]:
        """The best items among those with an event before `at`: by default, now."""
        if top < 1:
            raise InputError(f"top = {top}: ask for at least one item.")
        time = self.reader.time(at)
        with self._tiers.lock:
            items = self._registry.catalogue(time)
        feed, code, _ = self._view(user, [], {}, history, profile)
        scores = self._scores(feed, code, items, time, context)
        best = best_first(scores, top)
        return list(map(Ranked, feed.entities.item_names(items[best]), scores[best].tolist()))

    def events(self) -> pa.Table:
        """All that was taken, as a log in which late clicks have joined their impressions."""
        return self._journal.table()

    def settle(self) -> None:
        """Wait for the work that other threads are doing on the counts."""
        with self._tiers.lock:
            self._tiers.settle()

    def close(self) -> None:
        with self._adding:
            with self._tiers.lock:
                if self._snapshots is not None:
                    self._snapshots.save(self.stored)
                self._tiers.settle()
            if self._snapshots is not None:
                self._snapshots.close()
            self._tiers.close()
            self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _scores(
        self, feed: Feed, user: int, items: Array, time: int, context: Record | None
    ) -> Array:
        features = self.reader.only(context, self.model.schema.context, "context")
        bag = self._context(frozenset(features.items()))
        return score_items(self.model.network, feed, user, items, time, bag)

    def _view(
        self,
        user: str | int,
        ids: list[str],
        described: dict[str, Features],
        history: Iterable[Record] | None,
        profile: Record | None,
    ) -> tuple[Feed, int, Array]:
        """What one request sees, and the codes of its user and of `ids` there."""
        user = as_id(user, "user_id")
        attributes = self.reader.only(profile, self.model.schema.user_attributes, "profile field")
        events = [] if history is None else self.reader.history(history, user)
        every_id = ids + [event.item for event in events]
        with self._tiers.lock:
            feed = self._tiers.feed()
            code, codes = feed.entities.users.find([user])[0], feed.entities.items.find(every_id)
        if history is None and not described and not attributes:
            return feed, code, codes

        codes, guests = admit(every_id, codes)
        if code == UNKNOWN or guests:
            code = GUEST if code == UNKNOWN else code
            for event in sorted(events, key=lambda event: event.time, reverse=True):
                described[event.item] = described.get(event.item, {}) | event.features
            items = {name: described.get(name, {}) for name in guests}
            feed = replace(feed, entities=WithGuests(feed.entities, self.model, attributes, items))
        if history is not None:
            rows = Columns(np.full(len(events), code, np.int32), codes[len(ids) :], _times(events))
            own = self._tiers.segment_of(self._arrivals(events, rows), feed.entities)
            feed = replace(feed, for_users=[own])
        return feed, code, codes[: len(ids)]

    def _apply(self, events: Sequence[Event]) -> None:
        for low in range(0, len(events), _SLICE):
            part = events[low : low + _SLICE]
            time = _times(part)
            with self._tiers.lock:
                user, item, outdated = self._registry.meet(part, time)
                self._tiers.outdate(outdated)
                self._tiers.add(self._arrivals(part, Columns(user, item, time)), int(time.min()))
            self.newest_event = max(self.newest_event, int(time.max()))

    def _arrivals(self, events: Sequence[Event], rows: Columns) -> Arrivals:
        if not self.model.schema.labelled:
            return Arrivals(rows, None)
        clicked = np.array([event.label for event in events], dtype=bool)
        shown = np.array([not event.is_upgrade for event in events], dtype=bool)
        return Arrivals(rows.take(clicked), rows.take(shown))

    def _resume(self, state: Path) -> None:
        tiers, journal = self._tiers, self._journal
        self._snapshots = Snapshots(state / "snapshot", self.model, journal, self._registry, tiers)
        with tiers.lock:
            position = self._snapshots.restore()
            self.newest_event = max([self.newest_event, *(tier.newest for tier in tiers.live())])
        for events in journal.after(position):
            self._apply(events)
        with tiers.lock:
            tiers.settle()
            self._snapshots.save_if_due(self.stored)

    def _warm_up(self) -> None:
        """Compile the kernels and index the log now, not during someone's request."""
        log = self.model.log
        user, item = log.user_ids[log.user[0]].as_py(), log.item_ids[log.item[0]].as_py()
        event = Event(user, item, self.newest_event, 1, None, {})
        feed, code, codes = self._view(user, [item], {}, None, None)
        rows = Columns(np.full(1, code), codes, _times([event]))
        own = self._tiers.segment_of(self._arrivals([event], rows), feed.entities)
        feed = replace(feed, for_users=[*feed.for_users, own])
        for candidates in 1, 64:
            self._scores(feed, code, codes.repeat(candidates), self.newest_event + 1, None)


def _times(events: Sequence[Event]) -> Array:
    return np.array([event.time for event in events], dtype=np.int64)
