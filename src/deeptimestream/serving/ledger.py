"""The rule of `log.repeats`, one event at a time: what each arrival changes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from deeptimestream.reading.distinct import reused_id_error
from deeptimestream.reading.live import Event, Features

WITHDRAWN = -1  # the label of an entry that takes an `event_id` away from its time

Key = tuple[str, str, int]  # user, item and time


class Entry(NamedTuple):
    """An event as it stands after an arrival, and what that did to the counts of its key."""

    user: str
    item: str
    time: int
    label: int
    event_id: str | None
    features: Features
    impressions: int  # added: 1, 0 or -1
    clicks: int
    # The key's other impressions and clicks, to be set against those in a model's log.
    other_impressions: int = 0
    other_clicks: int = 0

    @property
    def key(self) -> Key:
        return self.user, self.item, self.time


class Ledger:
    """Starts from the stored entries that share an `event_id` or a key with the coming events."""

    def __init__(self, stored: Iterable[Entry], count_copies: bool) -> None:
        self._count_copies = count_copies
        self._by_id: dict[str | None, Entry] = {}
        self._by_key: defaultdict[Key, dict[object, Entry]] = defaultdict(dict)
        for entry in stored:
            self._note(entry)

    def check(self, events: Sequence[Event]) -> None:
        """Raises if an `event_id` is used for another user or item."""
        seen: dict[str, Entry | Event] = {}
        for event in events:
            if event.event_id is not None:
                first = self._by_id.get(event.event_id) or seen.setdefault(event.event_id, event)
                if first[:2] != event[:2]:
                    raise reused_id_error(event.event_id, first[:2], event[:2])

    def add(self, event: Event) -> list[Entry]:
        """The entries to store: none if the event is a repeat that says nothing new."""
        return list(self._entries(Entry(*event, 0, 0)))

    def _entries(self, new: Entry) -> Iterator[Entry]:
        old = self._by_id.get(new.event_id) or self._by_key[new.key].get(self._identity(new))
        if old is not None:
            new = new._replace(
                time=min(old.time, new.time),
                label=max(old.label, new.label),
                features=old.features | new.features
                if new.label > old.label
                else new.features | old.features,
            )
            if new[:6] == old[:6]:
                return
            if new.time < old.time:  # a click arrived before its impression
                yield self._counted(old._replace(label=WITHDRAWN))
        yield self._counted(new)

    def _counted(self, entry: Entry) -> Entry:
        if not self._by_key[entry.key]:  # the usual case
            entry = Entry(*entry[:6], 1, entry.label)
            self._note(entry)
            return entry
        before = self._counts(entry.key)
        self._note(entry)
        after = self._counts(entry.key)
        return Entry(
            *entry[:6], after[0] - before[0], after[1] - before[1], *map(min, before, after)
        )

    def _counts(self, key: Key) -> tuple[int, int]:
        """Impressions and clicks. An event with no id may be a copy of one that has an id."""
        copies = self._by_key[key].values()
        named = [entry.label for entry in copies if entry.event_id is not None]
        unnamed = [entry.label for entry in copies if entry.event_id is None]
        return max(len(named), len(unnamed)), max(sum(named), sum(unnamed))

    def _note(self, entry: Entry) -> None:
        if entry.label == WITHDRAWN:
            self._by_key[entry.key].pop(entry.event_id, None)
            return
        self._by_key[entry.key][self._identity(entry)] = entry
        if entry.event_id is not None:
            self._by_id[entry.event_id] = entry

    def _identity(self, entry: Entry) -> object:
        """What tells an entry from the others of its key."""
        return object() if entry.event_id is None and self._count_copies else entry.event_id
