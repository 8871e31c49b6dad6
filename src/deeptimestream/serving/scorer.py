"""A model that keeps up with events as they happen."""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.overrides import FIRST_UNKNOWN, Aliases, Overrides, code_unknown
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.schema import ANONYMOUS
from deeptimestream.model.model import Model, Ranked, Time
from deeptimestream.ops.threads import using_threads
from deeptimestream.reading import feature_table, live
from deeptimestream.reading.formats.records import Record
from deeptimestream.reading.live import EventBatch, Features, RecordReader, RequestItems, as_user
from deeptimestream.scoring.scores import best_first, score_items
from deeptimestream.serving.entries import EntryReader
from deeptimestream.serving.journal import Journal
from deeptimestream.serving.ledger import Entry, Ledger, without_withdrawn
from deeptimestream.serving.logged import join_to_log
from deeptimestream.serving.registry import Registry
from deeptimestream.serving.segments import SegmentStore
from deeptimestream.serving.snapshot import Snapshots
from deeptimestream.storage.arrays import Array
from deeptimestream.units import MINUTE

_CONTEXTS_CACHED = 1_024
_NO_ITEMS = RequestItems([], {}, {})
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
        self._registry, self._entries = Registry(model), EntryReader(model)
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
            events = [[event for row in each.rows for event in row] for each in batches]
            related = self._journal.related_to(list(chain.from_iterable(events)))
            ledger = Ledger(related, self.model.schema)
            outcomes, entries = list[Receipt | InputError](), list[Entry]()
            for (rows, filtered, ignored), its_events in zip(batches, events, strict=True):
                try:
                    ledger.check(its_events)
                except InputError as error:
                    outcomes.append(error)
                    continue
                new = late = 0
                for row in rows:
                    first, *labels = added = list(map(ledger.add, row))
                    entries += chain.from_iterable(added)
                    if sum(entry.impressions for entry in first) > 0:
                        new += 1
                    else:
                        late += sum(entry.clicks for entry in chain(first, *labels)) > 0
                outcomes.append(Receipt(new, late, len(rows) - new - late, ignored, filtered))
            self._journal.append(entries)
            self._apply(entries)
            if self._snapshots is not None:
                with self._segments.lock:
                    self._snapshots.save_if_due(self.stored)
        return outcomes

    def score(
        self,
        user: str | int | None,
        items: Iterable[str | int | Record],
        at: Time | None = None,
        context: Record | None = None,
        history: Iterable[Record] | None = None,
        profile: Record | None = None,
        target: str | None = None,
    ) -> Array:
        """A score for each item, from the events strictly before `at`: by default, now.

        An item is an id, or `{"item_id": ...}` with attributes and context of its own. `profile`
        holds attributes of the user. A `history` stands in for all the user's events. None of these
        is kept. `target` names one of several objectives; by default, the main one.
        """
        name = self.model.schema.objectives[self.model.objective(target)]
        return self.score_all(user, items, at, context, history, profile)[name]

    def score_all(
        self,
        user: str | int | None,
        items: Iterable[str | int | Record],
        at: Time | None = None,
        context: Record | None = None,
        history: Iterable[Record] | None = None,
        profile: Record | None = None,
    ) -> dict[str, Array]:
        """`score` for every objective, in one pass."""
        time, given = self.reader.time(at), self.reader.candidates(items)
        store, code, codes = self._view(user, given, history, profile)
        bags = self._context_bags(context, given)
        scores = self._score_items(store, code, codes, time, bags)
        return dict(zip(self.model.schema.objectives, scores.T, strict=True))

    def rank(
        self,
        user: str | int | None,
        at: Time | None = None,
        top: int = 10,
        context: Record | None = None,
        history: Iterable[Record] | None = None,
        profile: Record | None = None,
        target: str | None = None,
    ) -> list[Ranked]:
        """The best items among those with an event before `at`: by default, now."""
        if top < 1:
            raise InputError(f"top = {top}: ask for at least one item.")
        self.model.check_ranks_catalogue()
        time, objective = self.reader.time(at), self.model.objective(target)
        with self._segments.lock:
            items = self._registry.catalogue(time)
        store, code, _ = self._view(user, _NO_ITEMS, history, profile)
        bags = self._context_bags(context, _NO_ITEMS)
        scores = self._score_items(store, code, items, time, bags)[:, objective]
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

    def _score_items(self, *request: Any) -> Array:
        threads = self.model.threads
        with using_threads(threads) if threads else nullcontext():
            return score_items(self.model.network, *request)

    def _context_bags(self, context: Record | None, items: RequestItems) -> Bags | None:
        """One for all the items, or one each if any has context of its own."""
        shared = self.reader.features(context, "context", "context")
        if not items.context:
            return self._context(frozenset(shared.items()))
        rows = [shared | items.context.get(place, {}) for place in range(len(items.ids))]
        return self.model.vocabularies["context"].encode(
            feature_table(rows, self.model.schema.context)
        )

    def _view(
        self,
        user: str | int | None,
        items: RequestItems,
        history: Iterable[Record] | None,
        profile: Record | None,
    ) -> tuple[FeatureStore, int, Array]:
        """The feature store for one request, and the codes of its user and its items in it."""
        user, schema, size = as_user(user, "user_id"), self.model.schema, len(items.ids)
        attributes = self.reader.features(profile, "user", "profile field")
        entries = [] if history is None else self._history_entries(history, user)
        ids = items.ids + [entry.item for entry in entries]
        with self._segments.lock:
            store = self._segments.feature_store()
            users, codes = store.entities.users.find([user]), store.entities.items.find(ids)
        if history is None and not items.attributes and not attributes:
            return store, users[0], codes

        if users[0] == UNKNOWN or user == ANONYMOUS:
            users[0] = FIRST_UNKNOWN
        code, user_aliases = users, None
        if attributes:
            code, user_aliases = Aliases.of(
                users, feature_table([attributes], schema.user_attributes)
            )
        (codes, unknown), item_aliases = code_unknown(ids, codes), None
        names = [name for name in schema.item_attributes if f"item:{name}" not in schema.namesakes]
        own = [items.attributes.get(place, {}) for place in range(size)]
        own += [{n: e.features[n] for n in names if n in e.features} for e in entries]
        if any(own):
            table = feature_table(_shared_among(unknown, ids, own, size), schema.item_attributes)
            codes, item_aliases = Aliases.of(codes, table)
        store = replace(
            store, entities=Overrides(store.entities, user_aliases, item_aliases, unknown)
        )
        if history is not None:
            time, counts = self._entries.times(entries)[0], self._entries.counts(entries)[:2]
            rows = self._entries.columns(users.repeat(len(entries)), codes[size:], time, entries)
            store = replace(
                store, personal=[self._segments.personal_segment(rows, counts, store.entities)]
            )
        return store, code[0], codes[:size]

    def _history_entries(self, history: Iterable[Record], user: str) -> list[Entry]:
        ledger = Ledger((), self.model.schema)
        events = self.reader.history(history, user)
        ledger.check(events)
        events.sort(key=lambda event: event.time)
        return without_withdrawn([entry for event in events for entry in ledger.add(event)])

    def _apply(self, entries: Sequence[Entry]) -> None:
        entries = self._entries.known(entries)
        for low in range(0, len(entries), _SLICE):
            part = entries[low : low + _SLICE]
            (time, tick), counts = self._entries.times(part), self._entries.counts(part)
            with self._segments.lock:
                user, item, outdated = self._registry.register(part, time, tick)
                self._segments.outdate(outdated)
                rows = self._entries.columns(user, item, time, part)
                join_to_log(self.model.dataset, part, rows, counts)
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
        store, code, codes = self._view(user, RequestItems([item], {}, {}), [], None)
        entry = Entry(user, item, end, 1, None, {}, (*log.schema.types, "")[0], {}, 1, 1)
        rows = self._entries.columns(np.full(1, code), codes, np.full(1, end), [entry])
        segment = self._segments.personal_segment(rows, np.ones((2, 1)), store.entities)
        store, bags = (
            replace(store, personal=[*logged, segment]),
            self._context_bags(None, _NO_ITEMS),
        )
        for candidates in 1, 64:
            score_items(self.model.network, store, code, codes.repeat(candidates), end + 1, bags)


def _shared_among(
    unknown: Sequence[str], ids: Sequence[str], own: list[Features], candidates: int
) -> list[Features]:
    """`own`, where an unknown item's rows also take what its other rows say, the newest last."""
    shared = {name: Features() for name in unknown}
    for place in [*range(candidates, len(ids)), *range(candidates)]:
        shared.get(ids[place], {}).update(own[place])
    return [shared.get(name, {}) | values for name, values in zip(ids, own, strict=True)]
