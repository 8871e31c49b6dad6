"""Records that callers send, as events. Roles, conditions and cells are read as in a file."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

from deeptimestream.errors import InputError
from deeptimestream.log.schema import ANONYMOUS, Kind, Schema
from deeptimestream.reading.formats.records import Record
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.parsing import cells
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.parsing.times import parse_time
from deeptimestream.reading.roles import Roles, later_roles
from deeptimestream.units import YEAR, format_time

MAX_CELL_LENGTH = 10_000
_HUGE = 1e300  # below this, a typed number needs no parsing
_HEADERS_KEPT = 64  # sets of field names, with their roles


Features = dict[str, str]  # attributes and context as text, which any model can type for itself
Marks = dict[str, float | str]  # the weight, the position and outcomes, by their columns' names


class Event(NamedTuple):
    user: str
    item: str
    time: int
    label: int  # 1 in a log of clicks alone, or of typed events
    event_id: str | None
    features: Features
    type: str  # empty in a log that has none
    marks: Marks


class EventBatch(NamedTuple):
    """Events that are taken or refused together."""

    rows: list[list[Event]]  # for each record its event, and then one for each of several labels
    filtered: int  # records that fail the model's --keep-if
    ignored: list[str]  # fields that the model has no use for


class RequestItems(NamedTuple):
    """A request's candidates. What some of them bring goes by their place in it."""

    ids: list[str]
    attributes: dict[int, Features]
    context: dict[int, Features]


def clock() -> int:
    return time.time_ns() // 1000


def as_id(value: object, name: str, read: Callable[[object], str] = cells.identifier) -> str:
    try:
        return read(value)
    except ValueError as error:
        raise InputError(f"{name}: {cells.quoted(value)} {error}.") from None


def as_user(value: object, name: str) -> str:
    """With no id, the user is anonymous."""
    return as_id(value, name, cells.user_identifier)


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
        self._mark_columns = schema.mark_columns
        self._by_key = {(f.partition(":")[0], key(f.partition(":")[2])): f for f in self._kinds}

    def time(self, value: Any) -> int:
        return clock() if value is None else parse_time(value, self._schema)

    def event_batch(self, records: Iterable[Record]) -> EventBatch:
        """The records as events. Raises if any of them is invalid."""
        ignored: set[str] = set()
        rows = self._rows(records, "events", None, ignored)
        horizon = max(clock(), self._log_end) + YEAR
        for place, row in enumerate(rows):
            if row and (event := row[0]).time > horizon:
                raise InputError(
                    f"events[{place}]: {format_time(event.time)} is more than a year ahead, the "
                    "limit. Check the sender's clock and the unit of its timestamps."
                )
        names = sorted(ascii(name).strip("'")[:60] for name in ignored)
        return EventBatch(list(filter(None, rows)), rows.count([]), names)

    def history(self, records: Iterable[Record], user: str) -> list[Event]:
        """A request's history as events of `user`. A field that the log never had is refused."""
        ignored: set[str] = set()
        rows = self._rows(records, "history", user, ignored)
        in_the_log = set(map(key, self._schema.ignored.get("events", ())))
        if unknown := sorted(name for name in ignored if key(name) not in in_the_log):
            raise InputError(f"history: the model has no use for {cells.quoted(unknown[0])}.")
        return [event for row in rows for event in row]

    def candidates(self, items: Iterable[object]) -> RequestItems:
        if isinstance(items, str):
            raise InputError("items is one text. Give a list of ids.")
        if (ids := cells.plain_identifiers(items := list(items))) is not None:
            return RequestItems(ids, {}, {})
        found = RequestItems([], {}, {})
        for place, item in enumerate(items):
            if not isinstance(item, dict):
                found.ids.append(as_id(item, "items"))
                continue
            fields = dict(item)
            if (id_ := fields.pop("item_id", None)) is None:
                raise InputError("item_id is missing from one of items. Add it.")
            found.ids.append(as_id(id_, "item_id"))
            context = {n: fields.pop(n) for n in item if ("context", key(str(n))) in self._by_key}
            if context:
                found.context[place] = self.features(context, "context", "context")
            if fields:
                found.attributes[place] = self.features(fields, "item", "item attribute")
        return found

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
            if feature not in self._kinds:  # an outcome
                continue
            name, kind, value = feature.partition(":")[2], self._kinds[feature], record[field]
            cell = cells.number_text(value) if kind == "numeric" else cells.text(value)
            if cell is None:
                continue
            try:
                _check_text(cell, kind)
                if kind == "vector":
                    _check_vector(cell, self._schema.vector_sizes.get(feature))
                if kind == "numeric" and not (type(value) in (int, float) and abs(value) < _HUGE):
                    cell = cells.number_text(cells.number(cell, self._schema.decimal_of(feature)))
            except ValueError as error:
                raise InputError(f"{name}: {cells.quoted(cell)} {error}.") from None
            if cell is not None:
                found[name] = cell
        return found

    def _rows(
        self, records: Iterable[Record], where: str, user: str | None, ignored: set[str]
    ) -> list[list[Event]]:
        events = []
        for place, record in enumerate(records):
            try:
                events.append(self._row(as_record(record, "An event"), user, ignored))
            except InputError as error:
                raise InputError(f"{where}[{place}]: {error}") from None
        return events

    def _row(self, record: Record, user: str | None, ignored: set[str]) -> list[Event]:
        """Empty if --keep-if leaves it out."""
        schema = self._schema
        if isinstance(record.get("context"), Mapping):
            record = {**record, **record["context"]}
            del record["context"]
        if user is not None and not schema.no_user:
            name = "user_id" if "user_id" in record else schema.columns.get("user", "user_id")
            record = {**record, name: user}
        roles, unused = self._roles(tuple(record))
        ignored.update(unused)
        if roles.keep_if and not roles.keep_if.holds_for(record, roles.sheet, schema):
            return []
        columns, features = roles.columns, self._features(record, roles.features)
        if roles.click_if:
            label = int(roles.click_if.holds_for(record, roles.sheet, schema))
        elif schema.types:
            label = 1
        else:
            label = self._label(
                cells.text(record[columns["label"]]) if "label" in columns else None
            )
        event_id = record[roles.event_id] if roles.event_id else None
        if (cells.text(event_id) or "") in cells.NO_IDS:
            event_id = None
        if user is None:
            user = (
                ANONYMOUS if schema.no_user else as_user(record[columns["user"]], columns["user"])
            )
        item = as_id(_required(record, columns["item"]), columns["item"])
        time = self.time(_required(record, columns["time"]))
        event_id = None if event_id is None else as_id(event_id, "event_id")
        marks = self._marks(record, roles) if self._mark_columns else {}
        return [
            Event(user, item, time, label, event_id, features, type_, marks)
            for type_ in self._types(record, roles)
        ]

    def _types(self, record: Record, roles: Roles) -> list[str]:
        types = self._schema.types
        if roles.labels:
            labels = [_read(_required(record, name), name, cells.label) for name in roles.labels]
            return [types[-1], *compress(types, labels)]
        if not types:
            return [""]
        name = roles.columns["event"]
        return [_read(_required(record, name), name, partial(cells.event_type, known=types))]

    def _marks(self, record: Record, roles: Roles) -> Marks:
        marks: Marks = {}
        for mark, name in self._mark_columns.items():
            field = roles.columns.get(mark) or roles.features.get(mark)
            text = cells.text if mark == "position" else cells.number_text
            read = partial(cells.mark, mark, decimal=self._schema.decimal_of(mark))
            if field and (value := _read(text(record[field]), field, read)) is not None:
                marks[name] = value
            elif mark == "weight":  # or a late click would keep its impression's
                marks[name] = 1
        return marks

    def _find_roles(self, fields: tuple[str, ...]) -> tuple[Roles, list[str]]:
        if not all(isinstance(field, str) for field in fields):
            raise InputError("The names of fields must be text.")
        sheet = Sheet("The event", fields, lambda _: iter(()))
        roles = later_roles(sheet, self._schema, context_required=False)
        # Live events need no request: counts do not go by it, and the journal does not keep it.
        return roles, [*roles.ignored, *filter(None, [roles.columns.get("request")])]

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
    if (value := record[name]) is None or value == "":
        raise InputError(f"{name} is missing. Add it.")
    return value


def _read(value: object, name: str, read: Callable[[str], Any]) -> Any:
    try:
        _check_text(cell := cells.text(value) or "", "categorical")
        return read(cell)
    except ValueError as error:
        raise InputError(f"{name}: {cells.quoted(value)} {error}.") from None


def _check_vector(cell: str, size: int | None) -> None:
    if (vector := cells.vector(cell)) and len(vector) != size:
        raise ValueError(f"has {len(vector)} entries, and the model's vectors have {size}")


def _check_text(cell: str, kind: Kind) -> None:
    if len(cell) > MAX_CELL_LENGTH and kind != "vector":
        raise ValueError(f"is over the limit of {MAX_CELL_LENGTH:,} characters. Shorten it")
    # Escapes in a list can spell what its text does not hold.
    text = cell + "".join(cells.values(cell) or ()) if kind == "multi" else cell
    if not text.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise ValueError("holds a NUL or half a surrogate pair. Send valid Unicode")
