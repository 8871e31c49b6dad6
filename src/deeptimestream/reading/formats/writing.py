"""Writing tables for people and programs, in a form that the reader reads back the same."""

import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from deeptimestream.errors import InputError
from deeptimestream.reading.formats.sheet import BATCH_ROWS
from deeptimestream.reading.parsing.columns import as_text
from deeptimestream.storage.folders import check_output_file
from deeptimestream.storage.outputs import replacing_file

# An apostrophe keeps a spreadsheet from running a cell. Text that already looks guarded gets
# one more, so that taking one off is always right.
_FORMULA = r"'*[=+\-@\t\r]"
_NEGATIVE_NUMBER = r"^-\d+([.,]\d+)?([eE][-+]?\d+)?$"


def check_table_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that `write_table` cannot write, or that is one of the `inputs`."""
    if not path.name.lower().endswith((".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet")):
        raise InputError(f"Cannot tell the format of {path}. End its name in .csv or .parquet.")
    check_output_file(path, inputs)


def write_table(table: pa.Table, path: str | os.PathLike[str]) -> None:
    """Write CSV or Parquet, by the ending. The file appears whole or not at all."""
    path = Path(path)
    name = path.name.lower()
    check_table_output(path)
    try:
        with replacing_file(path) as draft:
            if name.endswith(".parquet"):
                pq.write_table(table, draft)
            else:
                _write_csv(table, draft, "\t" if ".tsv" in name[-7:] else ",")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _write_csv(table: pa.Table, path: Path, delimiter: str) -> None:
    header = _guard(pa.array(table.column_names, pa.string())).to_pylist()
    types = [pa.string() if _is_text(kind) else kind for kind in table.schema.types]
    schema = pa.schema(zip(header, types, strict=True))
    options = pyarrow.csv.WriteOptions(delimiter=delimiter)
    with (
        pa.output_stream(path, "gzip" if path.suffix.lower() == ".gz" else None) as file,
        pyarrow.csv.CSVWriter(file, schema, write_options=options) as writer,
    ):
        for batch in table.to_batches(BATCH_ROWS):  # the table may be a mapped file
            columns = [_guard(each) if _is_text(each.type) else each for each in batch.columns]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _is_text(kind: pa.DataType) -> bool:
    return not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def _guard(column: pa.Array) -> pa.Array:
    column = as_text(column) if pa.types.is_nested(column.type) else column.cast(pa.string())
    guarded = pc.replace_substring_regex(column, f"^({_FORMULA})", r"'\1")
    return pc.if_else(pc.match_substring_regex(column, _NEGATIVE_NUMBER), column, guarded)


def unguard(column: pa.Array) -> pa.Array:
    if not pc.starts_with(column, "'").true_count:
        return column
    return pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1")
