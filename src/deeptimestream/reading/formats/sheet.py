"""A table from anywhere, as a header and a stream of Arrow batches."""

import lzma
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa
from python_calamine import CalamineError

from deeptimestream.errors import InputError
from deeptimestream.log.schema import Kind
from deeptimestream.reading.formats.arrow_types import plain_batch
from deeptimestream.reading.limits import MAX_COLUMNS
from deeptimestream.reading.parsing.columns import BadCellError
from deeptimestream.reading.parsing.names import key, spellings

BATCH_ROWS = 1 << 18
BATCH_BYTES = 64 << 20  # so that a file of huge cells is refused before it is all in memory
T = TypeVar("T")
_DAMAGE = (
    pa.ArrowException,
    CalamineError,
    OSError,
    EOFError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: Sequence[str]
    scan: Callable[[Sequence[str]], Iterator[pa.RecordBatch]]  # of at least the given columns
    # What a public layout knows: the columns that are safe to use, and that rows are all clicks.
    allowed: Mapping[str, Kind] | None = None
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    clicks_alone: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for options of `read_events`

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(
                f"{self.name} has {len(self.columns):,} columns, and the limit is "
                f"{MAX_COLUMNS:,}. Keep only those that you need."
            )
        for name, count in Counter(map(key, self.columns)).items():
            if count > 1:
                same = [column for column in self.columns if key(column) == name]
                raise InputError(f"{self.name} repeats a column: {listed(same)}. Rename one.")

    def find(self, name: str) -> str | None:
        return next((column for column in self.columns if key(column) == key(name)), None)

    def require(self, name: str, purpose: str) -> str:
        if column := self.find(name):
            return column
        raise InputError(
            f"{self.name} has no column {name!r} ({purpose}). "
            f"Its columns are {listed(self.columns)}."
        )

    def recognise(self, role: str) -> str | None:
        """The column whose name is a usual spelling of the role."""
        for level in spellings(role):
            found = sorted(column for column in self.columns if key(column) in level)
            if len(found) > 1 and role != "category":
                raise InputError(
                    f"{self.name} has several columns that could be the {role}: {listed(found)}. "
                    f"Choose one with --{role}-col."
                )
            if found:
                return found[0]
        return None

    def batches(self, columns: Sequence[str]) -> Iterator["SheetBatch"]:
        start, wanted = 1, list(dict.fromkeys(columns))
        with reporting_damage(self.name):
            for batch in self.scan(wanted):
                if len(batch):
                    numbers = range(start, start + len(batch))
                    yield SheetBatch(self.name, plain_batch(batch.select(wanted)), numbers)
                start += len(batch)


@dataclass(frozen=True)
class SheetBatch:
    """A batch that knows where it came from, so that a bad cell can be named."""

    source: str
    batch: pa.RecordBatch
    numbers: Sequence[int]

    def read(self, column: str, convert: Callable[[pa.Array], T]) -> T:
        try:
            with reporting_damage(f"Column {column!r} of {self.source}"):
                return convert(self.batch[column])
        except BadCellError as error:
            row = self.numbers[error.row]
            raise InputError(f"{self.source}, row {row:,}, column {column!r}: {error}.") from None

    def filter(self, keep: pa.Array) -> "SheetBatch":
        numbers = keep.to_numpy(zero_copy_only=False).nonzero()[0] + self.numbers[0]
        return SheetBatch(self.source, self.batch.filter(keep), numbers)


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:30])
    return shown + (", ..." if len(names) > 30 else "")


@contextmanager
def reporting_damage(name: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"{name} cannot be read: {cause}. Check that it is whole, that its ending matches its "
            "format, and that any text is UTF-8."
        ) from None
