"""The rule of `log.repeats`, one event at a time: what each arrival changes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from deeptimestream.log.schema import ANONYMOUS
from deeptimestream.reading.distinct import reused_id_error
from deeptimestream.reading.live import Event, Features, Marks

WITHDRAWN = -1  # the label of an entry that takes an event back, to add it in another form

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


class Ledger:
    """Starts from the stored entries that share an `event_id` or a key with the coming events."""

    def __init__(self, stored: Iterable[Entry], count_copies: bool) -> None:
        self._count_copies = count_copies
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
            is_better = (new.label, -new.time) > (old.label, -old.time)
            new = new._replace(
                time=min(old.time, new.time),
                label=max(old.label, new.label),
                features=old.features | new.features
                if new.label > old.label
                else new.features | old.features,
                marks=new.marks if is_better else old.marks,
            )
            if new.event == old.event:
                return
            # A click arrived before its impression, or brings another weight or outcome.
            if new.time < old.time or new.marks != old.marks:
                yield self._counted(old._replace(label=WITHDRAWN))
        yield self._counted(new)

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
