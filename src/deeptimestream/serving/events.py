"""From callers' records to events, read as the rows of a file would be."""

import time
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from deeptimestream.data.schema import Kind, Schema
from deeptimestream.errors import InputError
from deeptimestream.reading import cells, parse_time
from deeptimestream.reading.names import key
from deeptimestream.units import YEAR, format_time

MAX_ID_LENGTH = 1_000
MAX_CELL_LENGTH = 10_000
_FIELDS = frozenset({"user_id", "item_id", "timestamp", "label", "event_id", "context"})

Record = Mapping[str, Any]
Features = dict[str, str]  # attributes and context as text, which any model can type for itself


class Event(NamedTuple):
    user: str
    item: str
    time: int
    label: int  # 1 in a feed of clicks alone
    event_id: str | None
    features: Features
    is_upgrade: bool = False  # the click on an impression that is already counted


class Delivery(NamedTuple):
    """Events that are taken or refused together."""

    events: list[Event]
    ignored: list[str]  # fields that the model has no use for


def clock() -> int:
    return time.time_ns() // 1000


def as_id(value: object, name: str) -> str:
    if isinstance(value, str):
        text = value.strip()
    elif isinstance(value, Integral) and not isinstance(value, bool):
        text = str(value)
    else:
        raise InputError(f"{name} must be text or a whole number, not {cells.quoted(value)}.")
    if not text:
        raise InputError(f"{name} is empty. Fill it in.")
    return _checked(text, name, MAX_ID_LENGTH)


def as_record(value: object, name: str) -> Record:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be an object of named fields, not {cells.quoted(value)}.")
    return value


def _checked(text: str, name: str, limit: int) -> str:
    if len(text) > limit:
        raise InputError(f"{name} is over the limit of {limit:,} characters. Shorten it.")
    if not text.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise InputError(f"{name} holds a NUL or half a surrogate pair. Send valid Unicode.")
    return text


def _required(record: Record, name: str) -> Any:
    if (value := record.get(name)) is None:
        raise InputError(f"{name} is missing. Add it.")
    return value


class RecordReader:
    def __init__(self, schema: Schema, log_end: int) -> None:
        self._schema, self._log_end = schema, log_end
        self.kinds: dict[str, Kind] = (
            schema.context | schema.user_attributes | schema.item_attributes
        )
        self._names = {key(name): name for name in self.kinds}

    def time(self, value: Any) -> int:
        return clock() if value is None else parse_time(value, self._schema)

    def delivery(self, records: Iterable[Record]) -> Delivery:
        ignored: set[str] = set()
        events = self._events(records, "events", None, ignored)
        horizon = max(clock(), self._log_end) + YEAR
        for place, event in enumerate(events):
            if event.time > horizon:
                raise InputError(
                    f"events[{place}]: {format_time(event.time)} is more than a year ahead, the "
                    "limit. Check the sender's clock and the unit of its timestamps."
                )
        return Delivery(events, sorted(ignored))

    def history(self, records: Iterable[Record], user: str) -> list[Event]:
        return self._events(records, "history", user, set())

    def candidates(self, items: Iterable[object]) -> tuple[list[str], dict[str, Features]]:
        """The ids, and the attributes of those that bring any."""
        if isinstance(items, str):
            raise InputError("items is one text. Give a list of ids.")
        ids, described = [], dict[str, Features]()
        for item in items:
            if isinstance(item, dict):
                ids.append(as_id(_required(item, "item_id"), "item_id"))
                described[ids[-1]] = self.features(item, set()) | described.get(ids[-1], {})
            else:
                ids.append(as_id(item, "Each of items"))
        return ids, described

    def only(self, record: Record | None, kinds: Mapping[str, Kind], what: str) -> Features:
        """The features in a record that may hold nothing but `kinds`."""
        if record is None:
            return {}
        for field in as_record(record, what):
            if self._name(field) not in kinds:
                known = ", ".join(kinds) or "none"
                raise InputError(f"The model has no {what} {cells.quoted(field)}. It has: {known}.")
        return self.features(record, set())

    def features(self, record: Record, ignored: set[str]) -> Features:
        found = {}
        for field in record.keys() - _FIELDS:
            if (name := self._name(field)) is None:
                ignored.add(ascii(field).strip("'")[:60])
            elif (cell := cells.text(record[field])) is not None:
                found[name] = _checked(cell, name, MAX_CELL_LENGTH)
                if problem := self.problem(name, cell):
                    raise InputError(f"{name}: {cells.quoted(cell)} {problem}.")
        return found

    def problem(self, name: str, cell: str) -> str | None:
        """Why the cell cannot be a value of this feature, if it cannot."""
        try:
            typed = cells.READERS[self.kinds[name]](cell)  # type: ignore[operator]
            if isinstance(typed, list):
                "".join(typed).encode()  # escapes in a list can spell half a surrogate pair
        except ValueError as error:
            return str(error)
        return None

    def _name(self, field: object) -> str | None:
        return self._names.get(key(str(field)[:MAX_ID_LENGTH]))

    def _events(
        self, records: Iterable[Record], where: str, user: str | None, ignored: set[str]
    ) -> list[Event]:
        events = []
        for place, record in enumerate(records):
            try:
                events.append(self._event(as_record(record, "An event"), user, ignored))
            except InputError as error:
                raise InputError(f"{where}[{place}]: {error}") from None
        return events

    def _event(self, record: Record, user: str | None, ignored: set[str]) -> Event:
        features, event_id = self.features(record, ignored), record.get("event_id")
        if (context := record.get("context")) is not None:
            features |= self.features(as_record(context, "context"), ignored)
        return Event(
            user or as_id(_required(record, "user_id"), "user_id"),
            as_id(_required(record, "item_id"), "item_id"),
            self.time(_required(record, "timestamp")),
            self._label(cells.text(record.get("label"))),
            None if event_id is None else as_id(event_id, "event_id"),
            features,
        )

    def _label(self, cell: str | None) -> int:
        if cell is None and self._schema.labelled:
            raise InputError(
                "label is missing, and the model was trained on impressions. Send the non-clicks "
                "too, with label 0: clicks alone would inflate every score."
            )
        label = 1 if cell is None else cells.LABELS.get(cell.lower())
        if label is None:
            raise InputError(f"label must be 0 or 1, not {cells.quoted(cell)}.")
        if not (label or self._schema.labelled):
            raise InputError("label is 0, but the model was trained on clicks alone. Send clicks.")
        return label
