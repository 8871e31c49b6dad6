"""The events that were acknowledged, in SQLite. Ids are text, so they outlive any one model."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from deeptimestream.data.schema import Schema
from deeptimestream.errors import InputError
from deeptimestream.serving.events import Event

FORMAT = 1
DATABASE = "events.sqlite"
_PAGE = 50_000  # events read at a time

# Rows are only ever added: a late click is a row of its own, so a position marks all before it.
_CREATE = f"""
    BEGIN;
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE events (
        position INTEGER PRIMARY KEY, user TEXT NOT NULL, item TEXT NOT NULL, time INTEGER NOT NULL,
        label INTEGER NOT NULL, event_id TEXT, features TEXT NOT NULL, is_upgrade INTEGER NOT NULL);
    CREATE UNIQUE INDEX by_id ON events (event_id, is_upgrade) WHERE event_id IS NOT NULL;
    PRAGMA user_version = {FORMAT};
    COMMIT;"""
# Batches travel as JSON. `executemany` would queue for the interpreter's lock after every row.
_INSERT = f"""
    INSERT INTO events ({", ".join(Event._fields)})
    SELECT {", ".join(f"json_extract(value, '$[{n}]')" for n in range(len(Event._fields)))}
    FROM json_each(?)"""
_SELECT = """
    SELECT json_group_array(
        json_array(user, item, time, label, event_id, json(features), is_upgrade)) FROM events"""
_WITH_IDS = f"{_SELECT} WHERE event_id IN (SELECT value FROM json_each(?))"
_BETWEEN = f"{_SELECT} WHERE position > ? AND position <= ?"
_AS_LOG = """
    SELECT user, item, time, event_id, label OR EXISTS (
        SELECT 1 FROM events WHERE event_id = shown.event_id AND is_upgrade = 1), features
    FROM events AS shown WHERE NOT is_upgrade ORDER BY position"""
_LOG_COLUMNS = {
    "user_id": pa.string(),
    "item_id": pa.string(),
    "timestamp": pa.timestamp("us", "UTC"),
    "event_id": pa.string(),
    "label": pa.int8(),
}


class Journal:
    """In `folder`, which it holds against other writers, or else in a file that dies with it."""

    def __init__(self, folder: Path | None, schema: Schema) -> None:
        self._turn = threading.Lock()
        with _explained(folder), ExitStack() as opened:
            if folder is not None:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _hold(opened.enter_context(_connect(folder / "lock")), folder)
            self._db = opened.enter_context(_connect("" if folder is None else folder / DATABASE))
            is_new = not _format(self._db, folder)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if is_new:
                self._db.executescript(_CREATE)
            self._adopt(schema, folder)
            self.position: int = _one(self._db, "SELECT ifnull(max(position), 0) FROM events")
            self._opened = opened.pop_all()

    def append(self, events: Sequence[Event]) -> list[Event | None]:
        """Store events in one commit. For each: what it adds, or None if it is a repeat."""
        with self._turn:
            ids = [event.event_id for event in events if event.event_id is not None]
            earlier = self._read(_WITH_IDS, _json(ids)) if ids else []
            known = {event.event_id: event for event in sorted(earlier, key=lambda e: e.label)}
            outcomes = [_outcome(event, known) for event in events]
            if added := list(filter(None, outcomes)):
                self._db.execute(_INSERT, [_json(added)])
                self.position += len(added)
        return outcomes

    def after(self, position: int) -> Iterator[list[Event]]:
        for low in range(position, self.position, _PAGE):
            yield self._read(_BETWEEN, low, low + _PAGE)

    def recall(self, name: str) -> Any:
        with self._turn:
            return _fact(self._db, name)

    def remember(self, name: str, value: object) -> None:
        text = _json(value)
        with self._turn:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", [name, text])

    def table(self) -> pa.Table:
        with self._turn:
            return _as_log(self._db)

    def close(self) -> None:
        with self._turn:
            self._opened.close()

    def _read(self, query: str, *parameters: object) -> list[Event]:
        return list(map(Event._make, json.loads(_one(self._db, query, *parameters))))

    def _adopt(self, schema: Schema, folder: Path | None) -> None:
        if self.recall("labelled") not in (None, schema.labelled):
            kinds = ("clicks alone", "impressions")
            raise InputError(
                f"{folder} holds {kinds[not schema.labelled]}, but this model was trained on "
                f"{kinds[schema.labelled]}. Give it a state folder of its own."
            )
        self.remember("labelled", schema.labelled)
        names = [*schema.context, *schema.user_attributes, *schema.item_attributes]
        self.remember("features", sorted({*names, *(self.recall("features") or ())}))


def stored_events(folder: Path) -> pa.Table:
    """The events in a state folder as a log, even while a server is writing to it."""
    if not (folder / DATABASE).is_file():
        raise InputError(f"{folder} has no {DATABASE}. Give the folder that was --state.")
    with _explained(folder), _connect(folder / DATABASE) as db:
        _format(db, folder)
        return _as_log(db)


def _outcome(event: Event, known: dict[str | None, Event]) -> Event | None:
    if event.event_id is None:
        return event
    if first := known.get(event.event_id):
        if event.label <= first.label:
            return None
        event = first._replace(label=1, features={}, is_upgrade=True)
    known[event.event_id] = event
    return event


def _as_log(db: sqlite3.Connection) -> pa.Table:
    names = [name for name in _fact(db, "features") if name not in _LOG_COLUMNS]
    layout = pa.schema(_LOG_COLUMNS | dict.fromkeys(names, pa.string()))
    cursor, batches = db.execute(_AS_LOG), []
    while rows := cursor.fetchmany(_PAGE):
        *columns, features = zip(*rows, strict=True)
        records = list(map(json.loads, features))
        columns += [tuple(record.get(name) for record in records) for name in names]
        batches.append(pa.record_batch(columns, schema=layout))
    table = pa.Table.from_batches(batches, layout)
    return table if _fact(db, "labelled") else table.drop_columns("label")


def _connect(path: Path | str) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False))


def _hold(lock: sqlite3.Connection, folder: Path) -> None:
    """An open transaction is a lock on any system, and ends with its process."""
    try:
        lock.executescript("PRAGMA busy_timeout = 0; BEGIN EXCLUSIVE;")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        raise InputError(
            f"{folder} is in use by another server. Stop that one, or give each its own --state."
        ) from None


def _format(db: sqlite3.Connection, folder: Path | None) -> int:
    if (found := _one(db, "PRAGMA user_version")) > FORMAT:
        raise InputError(
            f"{folder} has format {found}, newer than this version's {FORMAT}. "
            "Upgrade deep-time-stream."
        )
    return found


@contextmanager
def _explained(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise InputError(
            f"Cannot use {folder} as a state folder ({error}). Restore it, or choose another."
        ) from error


def _fact(db: sqlite3.Connection, name: str) -> Any:
    row = db.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
    return row and json.loads(row[0])


def _one(db: sqlite3.Connection, query: str, *parameters: object) -> Any:
    return db.execute(query, parameters).fetchone()[0]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
