"""The events that were acknowledged, in SQLite. Ids are text, so they outlive any one model."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.log.files import migrated_id
from deeptimestream.log.schema import Schema
from deeptimestream.reading.conditions import Condition
from deeptimestream.reading.live import Event
from deeptimestream.reading.parsing.cells import number_text
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.roles import TYPE_COLUMN
from deeptimestream.serving.ledger import RESTATED, Entry

FORMAT = 2
DATABASE = "events.sqlite"
_PAGE = 50_000  # entries read at a time

# Rows are only ever added, so a position marks all that came before it.
_MIGRATIONS = (
    """
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE events (
        position INTEGER PRIMARY KEY, user TEXT NOT NULL, item TEXT NOT NULL, time INTEGER NOT NULL,
        label INTEGER NOT NULL, event_id TEXT, features TEXT NOT NULL, is_upgrade INTEGER NOT NULL);
    CREATE UNIQUE INDEX by_id ON events (event_id, is_upgrade) WHERE event_id IS NOT NULL;""",
    """
    UPDATE events SET features = (
        SELECT features FROM events AS first
        WHERE first.event_id = events.event_id AND NOT first.is_upgrade) WHERE is_upgrade;
    DROP INDEX by_id;
    ALTER TABLE events RENAME COLUMN is_upgrade TO impressions;
    ALTER TABLE events ADD COLUMN clicks INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE events ADD COLUMN other_impressions INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE events ADD COLUMN other_clicks INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE events ADD COLUMN type TEXT NOT NULL DEFAULT '';
    ALTER TABLE events ADD COLUMN marks TEXT NOT NULL DEFAULT '{}';
    UPDATE events SET
        impressions = NOT impressions, clicks = label, user = canonical(user),
        item = canonical(item), event_id = canonical(event_id);
    CREATE INDEX by_id ON events (event_id) WHERE event_id IS NOT NULL;
    CREATE INDEX by_key ON events (time, user, item);
    -- Format 1 counted every copy of an event with no id. With an id each, they still all count.
    UPDATE events SET event_id = 'copy-' || hex(randomblob(12)) WHERE event_id IS NULL
    AND (time, user, item) IN (
        SELECT time, user, item FROM events GROUP BY time, user, item HAVING count(*) > 1);
    DELETE FROM facts WHERE name = 'snapshot';""",
)
# Batches travel as JSON. `executemany` would queue for the interpreter's lock after every row.
_INSERT = f"""
    INSERT INTO events ({", ".join(Entry._fields)})
    SELECT {", ".join(f"json_extract(value, '$[{n}]')" for n in range(len(Entry._fields)))}
    FROM json_each(?)"""
_ENTRY = ", ".join(
    f"json({name})" if name in ("features", "marks") else name for name in Entry._fields
)
_SELECT = f"SELECT json_group_array(json_array({_ENTRY})) FROM ({{}} ORDER BY position)"
_BETWEEN = _SELECT.format("SELECT * FROM events WHERE position > ? AND position <= ?")
# A cross join fixes the order of the loops. With `IN`, SQLite would scan every event.
_RELATED = _SELECT.format("""
    SELECT events.* FROM (
        SELECT json_extract(value, '$[2]') AS time, json_extract(value, '$[0]') AS user,
            json_extract(value, '$[1]') AS item
        FROM json_each(?)
        UNION
        SELECT time, user, item FROM events WHERE event_id IN (SELECT value FROM json_each(?)))
    CROSS JOIN events USING (time, user, item)""")
# Each event as its last entry left it, and then any later rows of it that changed an attribute.
_AS_LOG = f"""
    SELECT user, item, time, event_id, max(label, 0), type, json_patch(features, marks)
    FROM events AS entry WHERE label = {RESTATED} OR label >= 0 AND NOT EXISTS (
        SELECT 1 FROM events WHERE (event_id, type) = (entry.event_id, entry.type)
        AND position > entry.position AND label <> {RESTATED})
    AND NOT (event_id IS NULL AND EXISTS (
        SELECT 1 FROM events WHERE (time, user, item) = (entry.time, entry.user, entry.item)
        AND type = entry.type AND position > entry.position AND event_id IS NULL
        AND impressions <= 0))
    ORDER BY ifnull((
        SELECT min(position) FROM events WHERE (event_id, type) = (entry.event_id, entry.type)),
        position), time"""
_LOG_COLUMNS = {
    "user_id": pa.string(),
    "item_id": pa.string(),
    "timestamp": pa.timestamp("us", "UTC"),
    "event_id": pa.string(),
    "label": pa.int8(),
    TYPE_COLUMN: pa.string(),
}


class Journal:
    """The event database: in `folder`, locked against other writers, or in a temporary file."""

    def __init__(self, folder: Path | None, schema: Schema) -> None:
        self._lock = threading.Lock()
        with _explained(folder), ExitStack() as opened:
            if folder is not None:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _lock_folder(opened.enter_context(_connect(folder / "lock")), folder)
            self._db = opened.enter_context(_connect("" if folder is None else folder / DATABASE))
            found = _format(self._db, folder)
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            )
            _migrate(self._db, found)
            self._record_schema(schema, folder)
            self.position: int = _one(self._db, "SELECT ifnull(max(position), 0) FROM events")
            self._opened = opened.pop_all()

    def related_to(self, events: Sequence[Event]) -> list[Entry]:
        """All the entries of the keys that these events have, or that their ids have had."""
        ids = [event.event_id for event in events if event.event_id is not None]
        with self._lock:
            return self._read(_RELATED, _json([event[:3] for event in events]), _json(ids))

    def append(self, entries: Sequence[Entry]) -> None:
        """Store the entries in one commit."""
        if entries:
            with self._lock:
                self._db.execute(_INSERT, [_json(entries)])
                self.position += len(entries)

    def after(self, position: int) -> Iterator[list[Entry]]:
        for low in range(position, self.position, _PAGE):
            yield self._read(_BETWEEN, low, low + _PAGE)

    def get_fact(self, name: str) -> Any:
        with self._lock:
            return _fact(self._db, name)

    def set_fact(self, name: str, value: object) -> None:
        text = _json(value)
        with self._lock:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", [name, text])

    def table(self) -> pa.Table:
        with self._lock:
            return _as_log(self._db)

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def _read(self, query: str, *parameters: object) -> list[Entry]:
        return list(map(Entry._make, json.loads(_one(self._db, query, *parameters))))

    def _record_schema(self, schema: Schema, folder: Path | None) -> None:
        def kind(labelled: bool, typed: bool) -> str:
            return "typed events" if typed else "impressions" if labelled else "clicks alone"

        ours = kind(schema.labelled, bool(schema.types))
        theirs = kind(self.get_fact("labelled"), self.get_fact("typed"))
        if self.get_fact("labelled") is not None and theirs != ours:
            raise InputError(
                f"{folder} holds {theirs}, but this model was trained on {ours}. Give it a state "
                "folder of its own."
            )
        self.set_fact("labelled", schema.labelled)
        self.set_fact("typed", bool(schema.types))
        names = [*schema.context, *schema.user_attributes, *schema.item_attributes]
        names += schema.mark_columns.values()
        # An export's 0/1 must not pass for a column that --click-if compares.
        compared = map(key, Condition(schema.click_if, "").names if schema.click_if else ())
        self.set_fact("label column", "is_clicked" if "label" in compared else "label")
        self.set_fact("features", sorted({*names, *(self.get_fact("features") or ())}))


def stored_events(folder: Path) -> pa.Table:
    """The events in a state folder as a log, even while a server is writing to it."""
    if not (folder / DATABASE).is_file():
        raise InputError(f"{folder} has no {DATABASE}. Give the folder that was --state.")
    with _explained(folder), _connect(folder / DATABASE) as db:
        if (found := _format(db, folder)) == FORMAT:
            return _as_log(db)
        with _connect("") as copy:  # an older server may still be using the original
            db.backup(copy)
            _migrate(copy, found)
            return _as_log(copy)


def _migrate(db: sqlite3.Connection, found: int) -> None:
    if found < FORMAT:
        db.create_function("canonical", 1, lambda id_: id_ and migrated_id(id_), deterministic=True)
        steps = "".join(_MIGRATIONS[found:])
        db.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;")


def _as_log(db: sqlite3.Connection) -> pa.Table:
    is_typed = _fact(db, "typed")
    kept = {TYPE_COLUMN: is_typed, "label": _fact(db, "labelled") and not is_typed}
    roles = {name: kind for name, kind in _LOG_COLUMNS.items() if kept.get(name, True)}
    names = [name for name in _fact(db, "features") if name not in roles]
    layout = pa.schema(roles | dict.fromkeys(names, pa.string()))
    cursor, batches = db.execute(_AS_LOG), []
    while rows := cursor.fetchmany(_PAGE):
        *columns, features = zip(*rows, strict=True)
        columns = [
            cells for name, cells in zip(_LOG_COLUMNS, columns, strict=True) if name in roles
        ]
        records = list(map(json.loads, features))
        columns += [tuple(number_text(record.get(name)) for record in records) for name in names]
        batches.append(pa.record_batch(columns, schema=layout))
    table = pa.Table.from_batches(batches, layout)
    if not kept["label"]:
        return table
    return table.rename_columns({"label": _fact(db, "label column") or "label"})


def _connect(path: Path | str) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False))


def _lock_folder(lock: sqlite3.Connection, folder: Path) -> None:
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
