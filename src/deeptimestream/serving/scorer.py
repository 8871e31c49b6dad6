"""A model that keeps up with events as they happen."""

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.features.entities import UNKNOWN
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.timelines import EventColumns
from deeptimestream.model.model import Model, Ranked, Time
from deeptimestream.reading import feature_table, live
from deeptimestream.reading.formats.records import Record
from deeptimestream.reading.live import EventBatch, Features, RecordReader, as_id
from deeptimestream.scoring.scores import best_first, score_items
from deeptimestream.serving.journal import Journal
from deeptimestream.serving.ledger import Entry, Ledger
from deeptimestream.serving.logged import join_to_log
from deeptimestream.serving.registry import Pending, Registry
from deeptimestream.serving.request_entities import (
    FIRST_REQUEST_CODE,
    RequestEntities,
    code_unknown,
)
from deeptimestream.serving.segments import SegmentStore
from deeptimestream.serving.snapshot import Snapshots
from deeptimestream.storage.arrays import Array
from deeptimestream.units import MINUTE

_CONTEXTS_CACHED = 1_024
_SLICE = 1_024  # events applied at a time, while requests wait
_ON_TIME = 10 * MINUTE  # from the server's clock: such an event is no stray, even after a long lull


class Receipt(NamedTuple):
    accepted: int  # new events
    upgraded: int  # clicks on impressions that had been accepted before
    repeated: int  # events that changed nothing
    ignored: list[str]  # fields that the model has no use for
    filtered: int = 0  # events that fail the model's --keep-if


class LiveScorer:
    """Scores as `Model.predict` would, given all the events so far. Threads may share it.

    With a `state` folder, events are on disk when `add` returns, and a later scorer carries on from
    them. Without one, they last as long as the scorer.
    """

    def __init__(self, model: Model, state: str | PathLike[str] | None = None) -> None:
        self.model, self._newest, self._newest_as_of = model, model.newest_event, 0
        self.reader = RecordReader(model.schema, model.newest_event)
        self._registry = Registry(model)
        self._segments = SegmentStore(model.feature_store, self._registry.entities)
        self._context = lru_cache(_CONTEXTS_CACHED)(lambda pairs: model.context_bag(dict(pairs)))
        self._adding, self._applied = threading.Lock(), 0
        self._journal = Journal(None if state is None else Path(state), model.schema)
        self._snapshots: Snapshots | None = None
        self._owner = None if state is None else os.getpid()  # of the journal, once it has a file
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
    def newest_event(self) -> int:
        """The time of the newest event, ignoring a few that are dated far ahead."""
        with self._segments.lock:
            if self._newest_as_of != self._applied:
                self._newest = max(self._newest, self._segments.feed_end())
                self._newest_as_of = self._applied
            return self._newest

    @property
    def _is_inherited(self) -> bool:
        return self._owner not in (None, os.getpid())

    @property
    def known_items(self) -> int:
        return len(self._registry.entities.items)

    def add(self, events: Iterable[Record]) -> Receipt:
        """Take all of these events, or none. Each has the fields of a row of the log.

        They may come in any order, and any number of times. See `log.repeats`.
        """
        (outcome,) = self.commit([self.reader.event_batch(events)])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def commit(self, batches: Sequence[EventBatch]) -> list[Receipt | InputError]:
        """`add` for several callers, with one write to the disk. Each is refused on its own."""
        if self._is_inherited:
            raise InputError(
                "This scorer's events belong to the process that it was forked from. Make the "
                "LiveScorer after the fork, with a state folder for each process."
            )
        with self._adding:
            self._owner = os.getpid()
            related = self._journal.related_to([e for each in batches for e in each.events])
            ledger, pending = Ledger(related, self.model.schema.count_copies), Pending()
            outcomes, entries = list[Receipt | InputError](), list[Entry]()
            for events, filtered, ignored in batches:
                try:
                    ledger.check(events)
                    self._registry.check_events(events, with_these := pending.copy())
                except InputError as error:
                    outcomes.append(error)
                    continue
                pending, added = with_these, [ledger.add(event) for event in events]
                entries += chain.from_iterable(added)
                new = sum(len(each) == 1 and each[0].impressions for each in added)
                late = sum(
                    len(each) == 1 and each[0].clicks > each[0].impressions for each in added
                )
                outcomes.append(Receipt(new, late, len(events) - new - late, ignored, filtered))
            self._journal.append(entries)
            self._apply(entries)
            if self._snapshots is not None:
                with self._segments.lock:
                    self._snapshots.save_if_due(self.stored)
        return outcomes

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

        An item is an id, or `{"item_id": ...}` with a new item's attributes; `profile` holds those
        of a new user. A `history` stands in for all the user's events. None of these is kept.
        """
        time, (ids, described) = self.reader.time(at), self.reader.candidates(items)
        store, code, codes = self._view(user, ids, described, history, profile)
        return self._scores(store, code, codes, time, context)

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
        with self._segments.lock:
            items = self._registry.catalogue(time)
        store, code, _ = self._view(user, [], [], history, profile)
        scores = self._scores(store, code, items, time, context)
        best = best_first(scores, top)
        return list(map(Ranked, store.entities.item_names(items[best]), scores[best].tolist()))

    def events(self) -> pa.Table:
        """All accepted events, as a log in which late clicks have joined their impressions."""
        return self._journal.table()

    def settle(self) -> None:
        """Wait for background merges of the counts to finish."""
        with self._segments.lock:
            self._segments.settle()

    def close(self) -> None:
        if self._is_inherited:
            return
        with self._adding:
            with self._segments.lock:
                if self._snapshots is not None:
                    self._snapshots.save(self.stored)
                self._segments.settle()
            if self._snapshots is not None:
                self._snapshots.close()
            self._segments.close()
            self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _scores(
        self,
        store: FeatureStore,
        user: int,
        items: Array,
        time: int,
        context: Record | None,
    ) -> Array:
        features = self.reader.features(context, "context", "context")
        bag = self._context(frozenset(features.items()))
        return score_items(self.model.network, store, user, items, time, bag)

    def _view(
        self,
        user: str | int,
        ids: list[str],
        described: list[tuple[str, Features]],
        history: Iterable[Record] | None,
        profile: Record | None,
    ) -> tuple[FeatureStore, int, Array]:
        """The feature store for one request, and the codes of its user and of `ids` in it."""
        user = as_id(user, "user_id")
        attributes = self.reader.features(profile, "user", "profile field")
        entries = [] if history is None else self._history_entries(history, user)
        described = described + [(e.item, e.features) for e in entries if e.features]
        every_id = ids + [entry.item for entry in entries]
        with self._segments.lock:
            store = self._segments.feature_store()
            code, codes = store.entities.users.find([user])[0], store.entities.items.find(every_id)
            if described or attributes:
                self._registry.check_request(user, attributes, described)
        if history is None and not described and not attributes:
            return store, code, codes

        codes, unknown = code_unknown(every_id, codes)
        if code == UNKNOWN or unknown:
            code = FIRST_REQUEST_CODE if code == UNKNOWN else code
            items = {name: Features() for name in unknown}
            for name, features in described:
                items.get(name, {}).update(features)
            entities = RequestEntities(store.entities, self.model, attributes, items)
            store = replace(store, entities=entities)
        if history is not None:
            rows = self._columns(np.full(len(entries), code, np.int32), codes[len(ids) :], entries)
            segment = self._segments.personal_segment(rows, _counts(entries)[:2], store.entities)
            store = replace(store, personal=[segment])
        return store, code, codes[: len(ids)]

    def _history_entries(self, history: Iterable[Record], user: str) -> list[Entry]:
        ledger = Ledger((), self.model.schema.count_copies)
        events = self.reader.history(history, user)
        ledger.check(events)
        events.sort(key=lambda event: event.time)  # so that none is withdrawn
        return [entry for event in events for entry in ledger.add(event)]

    def _columns(self, user: Array, item: Array, entries: Sequence[Entry]) -> EventColumns:
        if not self.model.spec.keys_of("context"):
            return EventColumns(user, item, _times(entries))
        vocabulary = self.model.vocabularies["context"]
        table = feature_table([entry.features for entry in entries], self.model.schema.context)
        return EventColumns(user, item, _times(entries), vocabulary.codes(vocabulary.encode(table)))

    def _apply(self, entries: Sequence[Entry]) -> None:
        for low in range(0, len(entries), _SLICE):
            part = entries[low : low + _SLICE]
            time, counts = _times(part), _counts(part)
            with self._segments.lock:
                user, item, outdated = self._registry.register(part, time)
                self._segments.outdate(outdated)
                join_to_log(self.model.dataset, part, user, item, time, counts)
                rows = self._columns(user, item, part)._replace(time=time)
                self._segments.apply(rows, counts[:2], counts[2:])
                on_time = abs(time - live.clock()) < _ON_TIME
                self._newest = int(time.max(where=on_time, initial=self._newest))
                self._applied += len(part)

    def _resume(self, state: Path) -> None:
        segments, journal = self._segments, self._journal
        self._snapshots = Snapshots(
            state / "snapshot", self.model, journal, self._registry, segments
        )
        with segments.lock:
            position = self._snapshots.restore()
            self._applied = position
        for events in journal.after(position):
            self._apply(events)
        with segments.lock:
            segments.settle()
            self._snapshots.save_if_due(self.stored)

    def _warm_up(self) -> None:
        """Compile the kernels and index the log now, not during someone's request."""
        log = self.model.log
        user, item = log.user_ids[log.user[0]].as_py(), log.item_ids[log.item[0]].as_py()
        end = self.model.newest_event
        with self._segments.lock:
            self._segments.feed_end()
            logged = self._segments.feature_store().personal
        store, code, codes = self._view(user, [item], [], [], None)
        rows = self._columns(np.full(1, code), codes, [Entry(user, item, end, 1, None, {}, 1, 1)])
        segment = self._segments.personal_segment(rows, np.ones((2, 1)), store.entities)
        store = replace(store, personal=[*logged, segment])
        for candidates in 1, 64:
            self._scores(store, code, codes.repeat(candidates), end + 1, None)


def _times(events: Sequence[Entry]) -> Array:
    return np.array([event.time for event in events], dtype=np.int64)


def _counts(entries: Sequence[Entry]) -> Array:
    """[4, entries]: the clicks and impressions that each adds, then its key's others."""
    counts = [(e.clicks, e.impressions, e.other_clicks, e.other_impressions) for e in entries]
    return np.array(counts, dtype=np.int64).reshape(-1, 4).T
