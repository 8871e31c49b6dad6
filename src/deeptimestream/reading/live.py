"""Records that callers send, as events. Roles, conditions and cells are read as in a file."""

import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Kind, Schema
from deeptimestream.reading.formats.records import Record
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.parsing.times import parse_time
from deeptimestream.reading.roles import Roles, later_roles
from deeptimestream.units import YEAR, format_time

MAX_CELL_LENGTH = 10_000
_HEADERS_KEPT = 64  # sets of field names, with their roles


Features = dict[str, str]  # attributes and context as text, which any model can type for itself


class Event(NamedTuple):
    user: str
    item: str
    time: int
    label: int  # 1 in a log of clicks alone
    event_id: str | None
    features: Features


class EventBatch(NamedTuple):
    """Events that are taken or refused together."""

    events: list[Event]
    filtered: int  # records that fail the model's --keep-if
    ignored: list[str]  # fields that the model has no use for


def clock() -> int:
    return time.time_ns() // 1000


def as_id(value: object, name: str) -> str:
    try:
        return cells.identifier(value)
    except ValueError as error:
        raise InputError(f"{name}: {cells.quoted(value)} {error}.") from None


def as_record(value: object, name: str) -> Record:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be an object of named fields, not {cells.quoted(value)}.")
    return value


class RecordReader:
    """Reads records for a model with this schema, whose log ends at `log_end`."""

    def __init__(self, schema: Schema, log_end: int) -> None:
        self._schema, self._log_end = schema, log_end
        self._roles = lru_cache(_HEADERS_KEPT)(self._find_roles)
        self._kinds = schema.feature_kinds
        self._by_key = {(f.partition(":")[0], key(f.partition(":")[2])): f for f in self._kinds}

    def time(self, value: Any) -> int:
        return clock() if value is None else parse_time(value, self._schema)

    def event_batch(self, records: Iterable[Record]) -> EventBatch:
        """The records as events. Raises if any of them is invalid."""
        ignored: set[str] = set()
        events = self._events(records, "events", None, ignored)
        horizon = max(clock(), self._log_end) + YEAR
        for place, event in enumerate(events):
            if event and event.time > horizon:
                raise InputError(
                    f"events[{place}]: {format_time(event.time)} is more than a year ahead, the "
                    "limit. Check the sender's clock and the unit of its timestamps."
                )
        names = sorted(ascii(name).strip("'")[:60] for name in ignored)
        return EventBatch(list(filter(None, events)), events.count(None), names)

    def history(self, records: Iterable[Record], user: str) -> list[Event]:
        """A request's history as events of `user`. A field that the log never had is refused."""
        ignored: set[str] = set()
        events = self._events(records, "history", user, ignored)
        in_the_log = set(map(key, self._schema.ignored.get("events", ())))
        if unknown := sorted(name for name in ignored if key(name) not in in_the_log):
            raise InputError(f"history: the model has no use for {cells.quoted(unknown[0])}.")
        return list(filter(None, events))

    def candidates(self, items: Iterable[object]) -> tuple[list[str], list[tuple[str, Features]]]:
        """The ids, and the attributes of those that bring any."""
        if isinstance(items, str):
            raise InputError("items is one text. Give a list of ids.")
        ids, described = [], []
        for item in items:
            if isinstance(item, dict):
                attributes = dict(item)
                if (id_ := attributes.pop("item_id", None)) is None:
                    raise InputError("item_id is missing from one of items. Add it.")
                ids.append(as_id(id_, "item_id"))
                described.append((ids[-1], self.features(attributes, "item", "item attribute")))
            else:
                ids.append(as_id(item, "items"))
        return ids, described

    def features(self, record: Record | None, owner: str, what: str) -> Features:
        """The features in a record. All must be those of `owner`: "context", "user" or "item"."""
        fields = {}
        for name in () if record is None else as_record(record, what):
            if (feature := self._by_key.get((owner, key(str(name))))) is None:
                names = [f.partition(":")[2] for (o, _), f in self._by_key.items() if o == owner]
                known = ", ".join(names) or "none"
                raise InputError(f"The model has no {what} {cells.quoted(name)}. It has: {known}.")
            fields[feature] = name
        return self._features(record or {}, fields)

    def _features(self, record: Record, fields: Mapping[str, str]) -> Features:
        """The `fields` as text. Numbers are rewritten to mean the same under any decimal mark."""
        found = {}
        for feature, field in fields.items():
            name, kind, value = feature.partition(":")[2], self._kinds[feature], record[field]
            cell = cells.number_text(value) if kind == "numeric" else cells.text(value)
            if cell is None:
                continue
            try:
                _check_text(cell, kind)
                if kind == "numeric":
                    cell = cells.number_text(cells.number(cell, self._schema.mark_of(feature)))
            except ValueError as error:
                raise InputError(f"{name}: {cells.quoted(cell)} {error}.") from None
            if cell is not None:
                found[name] = cell
        return found

    def _events(
        self, records: Iterable[Record], where: str, user: str | None, ignored: set[str]
    ) -> list[Event | None]:
        events = []
        for place, record in enumerate(records):
            try:
                events.append(self._event(as_record(record, "An event"), user, ignored))
            except InputError as error:
                raise InputError(f"{where}[{place}]: {error}") from None
        return events

    def _event(self, record: Record, user: str | None, ignored: set[str]) -> Event | None:
        """None if --keep-if leaves it out."""
        schema = self._schema
        if isinstance(record.get("context"), Mapping):
            record = {**record, **record["context"]}
            del record["context"]
        if user is not None:
            name = "user_id" if "user_id" in record else schema.columns.get("user", "user_id")
            record = {**record, name: user}
        roles, unused = self._roles(tuple(record))
        ignored.update(unused)
        if roles.keep_if and not roles.keep_if.holds_for(record, roles.sheet, schema):
            return None
        columns, features = roles.columns, self._features(record, roles.features)
        if roles.click_if:
            label = int(roles.click_if.holds_for(record, roles.sheet, schema))
        else:
            label = self._label(
                cells.text(record[columns["label"]]) if "label" in columns else None
            )
        event_id = record[roles.event_id] if roles.event_id else None
        if (cells.text(event_id) or "") in cells.NO_IDS:
            event_id = None
        return Event(
            user or as_id(_required(record, columns["user"]), columns["user"]),
            as_id(_required(record, columns["item"]), columns["item"]),
            self.time(_required(record, columns["time"])),
            label,
            None if event_id is None else as_id(event_id, "event_id"),
            features,
        )

    def _find_roles(self, fields: tuple[str, ...]) -> tuple[Roles, list[str]]:
        if not all(isinstance(field, str) for field in fields):
            raise InputError("The names of fields must be text.")
        sheet = Sheet("The event", fields, lambda _: iter(()))
        roles = later_roles(sheet, self._schema, context_required=False)
        return roles, roles.ignored

    def _label(self, cell: str | None) -> int:
        if cell is None and self._schema.labelled:
            raise InputError(
                "label is missing, and the model was trained on impressions. Send the non-clicks "
                "too, with label 0: clicks alone would inflate every score."
            )
        try:
            label = 1 if cell is None else cells.label(cell)
        except ValueError:
            raise InputError(f"label must be 0 or 1, not {cells.quoted(cell)}.") from None
        if not (label or self._schema.labelled):
            raise InputError("label is 0, but the model was trained on clicks alone. Send clicks.")
        return label


def _required(record: Record, name: str) -> Any:
    if (value := record[name]) is None:
        raise InputError(f"{name} is missing. Add it.")
    return value


def _check_text(cell: str, kind: Kind) -> None:
    if len(cell) > MAX_CELL_LENGTH:
        raise ValueError(f"is over the limit of {MAX_CELL_LENGTH:,} characters. Shorten it")
    # Escapes in a list can spell what its text does not hold.
    text = cell + "".join(cells.values(cell) or ()) if kind == "multi" else cell
    if not text.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise ValueError("holds a NUL or half a surrogate pair. Send valid Unicode")
