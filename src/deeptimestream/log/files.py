"""A log on disk. Nothing here is pickled."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from deeptimestream.log.attributes import Changes, Statements
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.repeats import needs_copies_counted
from deeptimestream.log.schema import Schema
from deeptimestream.storage.arrays import Array, save_array
from deeptimestream.storage.arrow import plain
from deeptimestream.storage.disk import store_for

_COLUMNS = {
    "user": np.int32,
    "item": np.int32,
    "time": np.int64,
    "label": np.int8,
    "event_key": np.int64,
    "request_key": np.int64,
}
_INDEX = "index"
_ID = ""  # no attribute can have this name


def save_log(log: EventLog, folder: Path) -> None:
    folder.mkdir()
    (folder / "schema.json").write_text(log.schema.model_dump_json(indent=2), encoding="utf-8")
    for name in _COLUMNS:
        if (column := getattr(log, name)) is not None:
            save_array(folder / f"{name}.npy", column)
    for name, ids, attributes in (
        ("users", log.user_ids, log.user_attributes),
        ("items", log.item_ids, log.item_attributes),
    ):
        columns = {_ID: ids} | {column: attributes[column] for column in attributes.column_names}
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    if log.marks is not None:
        save_array(folder / "marks.npy", log.marks)
    for feature, stated in log.changes.items():
        pq.write_table(pa.table(stated._asdict()), _changes_file(folder, log.schema, feature))
    if log.schema.context:
        pq.write_table(log.context, folder / "context.parquet")


def save_index(log: EventLog, folder: Path, checksums: dict[str, int]) -> None:
    """Into the folder of `save_log`. The `checksums` leave it out, since it may be deleted."""
    log.index.save(folder / _INDEX, checksums)


def load_log(folder: Path, checksums: dict[str, int]) -> EventLog:
    """The event columns are memory-mapped. Raises `ValueError` if the files disagree."""
    schema = Schema.model_validate_json((folder / "schema.json").read_bytes())
    users, items = (pq.ParquetFile(folder / f"{n}.parquet").read() for n in ("users", "items"))
    has = {"label": schema.has_label_column, "request_key": "request" in schema.columns}
    has["event_key"] = (folder / "event_key.npy").exists()
    names = [name for name in _COLUMNS if has.get(name, True)]
    columns = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names}
    # Kernels index by these columns with no bounds checks.
    for name, column in columns.items():
        if column.dtype != _COLUMNS[name] or column.shape != (len(columns["time"]),):
            raise ValueError(f"{name}.npy has the wrong type or length")
    for name, table in (("user", users), ("item", items)):
        if columns[name].min() < 0 or columns[name].max() >= len(table):
            raise ValueError(f"{name}.npy refers to ids that are not there")
    context = load_table(folder / "context.parquet") if schema.context else pa.table({})
    log = EventLog(
        user_ids=users[_ID].combine_chunks(),
        item_ids=items[_ID].combine_chunks(),
        user=columns["user"],
        item=columns["item"],
        time=columns["time"],
        label=columns.get("label"),
        context=context,
        user_attributes=users.drop_columns(_ID),
        item_attributes=items.drop_columns(_ID),
        schema=schema,
        event_key=columns.get("event_key"),
        request_key=columns.get("request_key"),
        marks=_load_marks(folder, schema, len(columns["time"])),
        changes=_load_changes(folder, schema, {"user": users, "item": items}),
    )
    if "count_copies" not in schema.model_fields_set:  # format 1
        log = replace(
            log,
            user_ids=migrated_ids(log.user_ids),
            item_ids=migrated_ids(log.item_ids),
            schema=schema.model_copy(update={"count_copies": needs_copies_counted(log)}),
        )
    log.index.open(folder / _INDEX, checksums)
    return log


def _load_marks(folder: Path, schema: Schema, events: int) -> Array | None:
    if not schema.marks:
        return None
    marks = np.asarray(np.load(folder / "marks.npy", mmap_mode="r"))
    if marks.dtype != np.float32 or marks.shape != (events, len(schema.marks)):
        raise ValueError("marks.npy has the wrong type or shape")
    return marks


def _changes_file(folder: Path, schema: Schema, feature: str) -> Path:
    """By number, as a feature's name may be no file's."""
    return folder / f"changes-{list(schema.feature_kinds).index(feature)}.parquet"


def _load_changes(folder: Path, schema: Schema, tables: Mapping[str, pa.Table]) -> Changes:
    changes = {}
    for feature in schema.feature_kinds:
        if (file := _changes_file(folder, schema, feature)).exists():
            owner, _, name = feature.partition(":")
            code, since, value = map(plain, pq.ParquetFile(file).read().columns)
            value = value.cast(plain(tables[owner][name][:0]).type)
            changes[feature] = Statements(code.to_numpy(), since.to_numpy(), value)
    return changes


def migrated_id(id_: str) -> str:
    """An id of format 1, which kept `7.0` and decomposed letters, as it is now read."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", normalize("NFC", id_))


def migrated_ids(ids: pa.Array) -> pa.Array:
    """Where both spellings of an id are there, the other one stays as it is."""
    odd = pc.or_(pc.match_substring_regex(ids, r"\.0+$"), pc.invert(pc.string_is_ascii(ids)))
    old = ids.filter(odd)
    new = pa.array(map(migrated_id, old.to_pylist()), ids.type)
    is_first = pc.equal(pc.index_in(new, new), np.arange(len(new)))
    is_free = pc.and_(is_first, pc.invert(pc.is_in(new, ids)))
    return pc.replace_with_mask(ids, odd, pc.if_else(is_free, new, old))


def load_table(source: Path | pa.Buffer) -> pa.Table:
    """A Parquet file that may be as long as a log."""
    with pq.ParquetFile(source, pre_buffer=False) as file:
        return store_for(file.metadata.num_rows).table(file.schema_arrow, file.iter_batches())
