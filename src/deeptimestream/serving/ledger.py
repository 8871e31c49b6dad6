"""The rule of `log.repeats`, one event at a time: what each arrival changes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from deeptimestream.log.schema import ANONYMOUS, Schema
from deeptimestream.reading.distinct import reused_id_error
from deeptimestream.reading.live import Event, Features, Marks

WITHDRAWN = -1  # the label of an entry that takes an event back, to add it in another form
RESTATED = -2  # that of a later row of an event, which counts only for the attributes that it gives

Key = tuple[str, str, int, str]  # user, item, time and type


class Entry(NamedTuple):
    """An event as it stands after an arrival, and what that did to the counts of its key."""

    user: str
    item: str
    time: int
    label: int
    event_id: str | None
    features: Features
    type: str
    marks: Marks
    impressions: int  # added: 1, 0 or -1
    clicks: int
    # The key's other impressions and clicks, to be set against those in a model's log.
    other_impressions: int = 0
    other_clicks: int = 0

    @property
    def event(self) -> tuple[Any, ...]:
        return self[: len(Event._fields)]

    @property
    def key(self) -> Key:
        return self.user, self.item, self.time, self.type


def without_withdrawn(entries: Sequence[Entry]) -> list[Entry]:
    """Without the entries that take an event back, and those that had added it."""
    kept, withdrawn = [], set()
    for entry in reversed(entries):
        if entry.label == WITHDRAWN:
            withdrawn.add((entry.key, entry.event_id))
        elif (entry.key, entry.event_id) not in withdrawn:
            kept.append(entry)
    return kept[::-1]


class Ledger:
    """Starts from the stored entries that share an `event_id` or a key with the coming events."""

    def __init__(self, stored: Iterable[Entry], schema: Schema) -> None:
        self._count_copies = schema.count_copies
        self._attributes = {*schema.user_attributes, *schema.item_attributes} - {*schema.context}
        self._restatements: set[tuple[Key, str | None]] = set()
        self._by_id: dict[tuple[str | None, str], Entry] = {}
        self._by_key: defaultdict[Key, dict[object, Entry]] = defaultdict(dict)
        for entry in stored:
            self._note(entry)

    def check(self, events: Sequence[Event]) -> None:
        """Raises if an `event_id` is used for another user or item."""
        seen: dict[tuple[str, str], Entry | Event] = {}
        for event in events:
            if event.event_id is not None:
                name = event.event_id, event.type
                first = self._by_id.get(name) or seen.setdefault(name, event)
                if first[:2] != event[:2]:
                    raise reused_id_error(event.event_id, first[:2], event[:2])

    def add(self, event: Event) -> list[Entry]:
        """The entries to store: none if the event is a repeat that says nothing new."""
        return list(self._entries(Entry(*event, 0, 0)))

    def _entries(self, new: Entry) -> Iterator[Entry]:
        old = self._by_id.get((new.event_id, new.type)) or self._by_key[new.key].get(
            self._identity(new)
        )
        if old is not None:
            yield from self._restated(*sorted([old, new], key=attrgetter("time")))
            new = self._joined(old, new)
            if new.event == old.event:
                return
            # A click arrived before its impression, or brings another weight or outcome.
            if new.time < old.time or new.marks != old.marks:
                yield self._counted(old._replace(label=WITHDRAWN))
        yield self._counted(new)

    def _joined(self, old: Entry, new: Entry) -> Entry:
        """Two rows of one event, as one."""
        best, other = sorted([old, new], key=lambda entry: (-entry.label, entry.time))
        marks, features = best.marks, other.features | best.features
        if best.event_id is not None and best.label > other.label:  # see `upgraded_marks`
            marks = other.marks | marks
        first = min(old, new, key=attrgetter("time"))
        if old.time != new.time:  # or a later price would reach earlier rows
            context = {n: cell for n, cell in features.items() if n not in self._attributes}
            features = context | first.features
        return new._replace(time=first.time, label=best.label, features=features, marks=marks)

    def _restated(self, first: Entry, later: Entry) -> Iterator[Entry]:
        news = {name for name, _ in later.features.items() - first.features.items()}
        if later.time > first.time and news & self._attributes:
            entry = Entry._make((*later._replace(label=RESTATED).event, 0, 0, 0, 0))
            if (entry.key, entry.event_id) not in self._restatements:
                self._note(entry)
                yield entry

    def _counted(self, entry: Entry) -> Entry:
        if not self._by_key[entry.key]:  # the usual case
            entry = Entry._make((*entry.event, 1, entry.label, 0, 0))
            self._note(entry)
            return entry
        before = self._counts(entry.key)
        self._note(entry)
        after = self._counts(entry.key)
        added = after[0] - before[0], after[1] - before[1]
        return Entry._make((*entry.event, *added, *map(min, before, after)))

    def _counts(self, key: Key) -> tuple[int, int]:
        """Impressions and clicks. An event with no id may be a copy of one that has an id."""
        copies = self._by_key[key].values()
        named = [entry.label for entry in copies if entry.event_id is not None]
        unnamed = [entry.label for entry in copies if entry.event_id is None]
        return max(len(named), len(unnamed)), max(sum(named), sum(unnamed))

    def _note(self, entry: Entry) -> None:
        if entry.label == RESTATED:
            self._restatements.add((entry.key, entry.event_id))
            return
        if entry.label == WITHDRAWN:
            self._by_key[entry.key].pop(entry.event_id, None)
            return
        self._by_key[entry.key][self._identity(entry)] = entry
        if entry.event_id is not None:
            self._by_id[entry.event_id, entry.type] = entry

    def _identity(self, entry: Entry) -> object:
        """What tells an entry from the others of its key."""
        copies_count = self._count_copies or entry.user == ANONYMOUS
        return object() if entry.event_id is None and copies_count else entry.event_id
