"""Where the work is done: in memory, or in a folder for logs that do not fit there."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.reading.formats.sheet import BATCH_ROWS
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.storage.cores import table_threads
from deeptimestream.storage.disk import DiskStore, on_disk, parse_size


@dataclass(frozen=True)
class Spool:
    """Batches written once, and read back a few columns at a time."""

    open: Callable[[], pa.NativeFile]
    schema: pa.Schema
    rows: int

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        options = pa.ipc.IpcReadOptions(included_fields=list(map(self.schema.names.index, columns)))
        with self.open() as file:
            reader = pa.ipc.open_file(file, options=options)
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index)

    def column(self, name: str) -> Iterator[pa.Array]:
        return (batch.column(0) for batch in self.batches([name]))

    def reader(self, **columns: str) -> pa.RecordBatchReader:
        """The columns under new names, beside each row's number, for DuckDB to scan once."""
        fields = [(alias, self.schema.field(name).type) for alias, name in columns.items()]

        def numbered() -> Iterator[pa.RecordBatch]:
            start = 0
            for batch in self.batches(list(columns.values())):
                arrays = {alias: batch[name] for alias, name in columns.items()}
                yield pa.record_batch({**arrays, "row": np.arange(start, start + len(batch))})
                start += len(batch)

        schema = pa.schema([*fields, ("row", pa.int64())])
        return pa.RecordBatchReader.from_batches(schema, numbered())


@dataclass(frozen=True)
class Workspace:
    db: duckdb.DuckDBPyConnection
    store: ColumnStore  # for what outlives the reading
    scratch: Path

    def spool(self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Spool:
        path, spills = str(self.scratch / f"{name}.arrow"), isinstance(self.store, DiskStore)
        sink = pa.OSFile(path, "wb") if spills else pa.BufferOutputStream()
        rows = _write(sink, schema, batches)
        if spills:
            sink.close()
            return Spool(lambda: pa.OSFile(path), schema, rows)
        buffer = sink.getvalue()
        return Spool(lambda: pa.BufferReader(buffer), schema, rows)

    def query(self, sql: str, **tables: object) -> Iterator[pa.RecordBatch]:
        """Run the product's own SQL. Users' names and values reach it only inside `tables`."""
        for name, table in tables.items():
            self.db.register(name, table)
        yield from self.db.sql(sql).to_arrow_reader(BATCH_ROWS)
        for name in tables:
            self.db.unregister(name)


@contextmanager
def workspace(folder: Path | None = None, memory_limit: str | None = None) -> Iterator[Workspace]:
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".reading-", dir=folder))
    except OSError as error:
        raise InputError(f"Cannot work in {folder}: {error}. Choose another folder.") from None
    config = {"temp_directory": str(scratch / "spill"), "preserve_insertion_order": False}
    try:
        with duckdb.connect(config=config) as db:  # type: ignore[arg-type]
            db.execute("SET enable_progress_bar = false")
            db.execute("SET threads = ?", [table_threads()])
            # DuckDB takes a stream for one row, and would build a join's hash table of the events.
            db.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
            if limit := parse_size(memory_limit) if memory_limit else on_disk().memory_limit:
                db.execute("SET memory_limit = ?", [f"{limit}B"])
            yield Workspace(db, DiskStore(folder) if folder else in_memory, scratch)
    except duckdb.OutOfMemoryException:
        raise InputError("Reading the log ran out of memory. Raise --memory-limit.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write(sink: pa.NativeFile, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    rows = 0
    with pa.ipc.new_file(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            rows += len(batch)
    return rows
