"""Columns in mapped files and sorts on disk, for logs that memory cannot hold."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.storage.arrays import Array, stable_order
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.storage.cores import table_threads
from deeptimestream.storage.index import Index
from deeptimestream.storage.outputs import SCRATCH, locked

LARGE = 5_000_000  # events
BLOCK = 1 << 20  # rows worked on at a time
_SORT_BYTES = 28  # that `stable_order` needs for each row


@dataclass(frozen=True)
class DiskStore(ColumnStore):
    """Builds columns in unnamed mapped files, which vanish with the last array that uses them."""

    folder: Path | None = None
    memory_limit: int | None = None  # bytes for one sort; by default, 40% of the machine's
    index: Index | None = None
    prefix: str = ""

    def blocks(self, size: int) -> list[slice]:
        return [slice(low, min(low + BLOCK, size)) for low in range(0, max(size, 1), BLOCK)]

    def join(self, blocks: Iterable[Sequence[Array]]) -> list[Array]:
        with ExitStack() as stack:
            first = next(blocks := iter(blocks))
            files = [stack.enter_context(tempfile.TemporaryFile(dir=self.folder)) for _ in first]
            for block in chain([first], blocks):
                for file, like, column in zip(files, first, block, strict=True):
                    # Written, not mapped, so that a full disk raises an error and not a signal.
                    file.write(column.astype(like.dtype, "C", casting="safe", copy=False).data)
            return [
                np.asarray(np.memmap(file, like.dtype)).reshape(-1, *like.shape[1:])
                if file.tell()
                else like
                for file, like in zip(files, first, strict=True)
            ]

    def table(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
        with tempfile.TemporaryFile(dir=self.folder) as file:
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            return pa.ipc.open_stream(pa.py_buffer(np.memmap(file, mode="r"))).read_all()

    def order(self, *keys: Array) -> Array:
        limit = self.memory_limit or parse_size(None) // 2
        fits = len(keys[0]) * _SORT_BYTES <= limit
        return self.copy(stable_order(*keys)) if fits else self._order_on_disk(keys, limit)

    def indexed(self, name: str, build: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        return build() if self.index is None else self.index.get(self.prefix + name, build)

    def under(self, name: str) -> "DiskStore":
        return replace(self, prefix=f"{self.prefix}{name}/")

    def _order_on_disk(self, keys: Sequence[Array], limit: int) -> Array:
        size, names = len(keys[0]), [*(f"key{n}" for n in range(len(keys))), "position"]
        kind = np.int32 if size < 2**31 else np.int64
        position = self.join([np.arange(b.start, b.stop, dtype=kind)] for b in self.blocks(size))
        rows = pa.table([*keys, *position], names).to_reader(BLOCK // 8)
        try:
            with tempfile.TemporaryDirectory(dir=self.folder) as spill, duckdb.connect() as db:
                db.execute("SET enable_progress_bar = false")
                db.execute("SET threads = ?", [table_threads()])
                db.execute("SET temp_directory = ?", [spill])
                db.execute("SET memory_limit = ?", [f"{limit}B"])
                ordered = db.from_arrow(rows).order(", ".join(names)).select("position")
                return self.join([b[0].to_numpy()] for b in ordered.to_arrow_reader(BLOCK))[0]
        except duckdb.OutOfMemoryException:
            raise InputError("Sorting the log ran out of memory. Raise --memory-limit.") from None
        except duckdb.IOException as error:
            raise OSError(f"Cannot sort on disk: {error}") from None


_current: ContextVar[DiskStore] = ContextVar("scratch")


def on_disk() -> DiskStore:
    """A store in the current `scratch` folder, or else in the system's temporary one."""
    return _current.get(DiskStore())


def store_for(events: int, index: Index | None = None) -> ColumnStore:
    """Memory for a small log, and disk for one that is large or has an index."""
    disk = on_disk()
    if index or events > LARGE or events * _SORT_BYTES > (disk.memory_limit or np.inf):
        return replace(disk, index=index)
    return in_memory


@contextmanager
def scratch(out: Path, memory_limit: str | None = None, rank: int = 0) -> Iterator[Path]:
    """Lock an output, and yield a private working folder on its disk, as /tmp is often memory."""
    limit = parse_size(memory_limit) if memory_limit else None
    with locked(out, rank) as work:
        folder = work / SCRATCH
        folder.mkdir(mode=0o700, exist_ok=True)
        token = _current.set(DiskStore(folder, limit))
        try:
            yield folder
        finally:
            _current.reset(token)


@cache
def parse_size(size: str | None) -> int:
    """In bytes. With no size, DuckDB's own limit: 80% of the machine's or container's memory."""
    query = "SELECT parse_formatted_bytes(coalesce(?, current_setting('memory_limit')))"
    try:
        with duckdb.connect() as db:
            return db.execute(query, [size]).fetchall()[0][0]
    except duckdb.Error:
        raise InputError(
            f"Cannot read --memory-limit {size!r}. Give a size such as 2GB or 512MiB."
        ) from None
