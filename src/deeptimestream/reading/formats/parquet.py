"""Parquet files, alone or as parts of a partitioned folder."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from deeptimestream.reading.formats.sheet import BATCH_BYTES, BATCH_ROWS, Sheet


def partition_values(path: Path) -> dict[str, str | None]:
    """The columns that Spark and Hive keep in folder names, as in `day=2027-01-02/`."""
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part)
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in pairs
    }


def parquet_sheet(path: Path, partition: Mapping[str, str | None]) -> Sheet:
    stored = pq.read_schema(path).names
    constants = {name: value for name, value in partition.items() if name not in stored}

    def scan(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # Spark's INT96 times overflow as nanoseconds.
        with pq.ParquetFile(path, coerce_int96_timestamp_unit="us", pre_buffer=False) as file:
            columns = [name for name in wanted if name in stored]
            instants = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
            for batch in file.iter_batches(_batch_rows(file.metadata), columns=columns):
                for name in set(instants) & set(columns):  # UTC, though no zone is stored
                    times = batch[name].cast(pa.timestamp("us", "UTC"))
                    batch = batch.set_column(batch.column_names.index(name), name, times)
                for name, value in constants.items():
                    repeated = pa.repeat(pa.scalar(value, pa.string()), len(batch))
                    batch = batch.append_column(name, repeated)
                yield batch

    return Sheet(str(path), [*stored, *constants], scan)


def _batch_rows(metadata: pq.FileMetaData) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    size = sum(group.total_byte_size for group in groups)
    return min(BATCH_ROWS, 1 + BATCH_BYTES * metadata.num_rows // max(size, 1))
