"""Candidates as they were given, to be written back with their scores."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

import pyarrow as pa

from deeptimestream.log.schema import Schema
from deeptimestream.reading.formats.sheet import Sheet
from deeptimestream.reading.new_rows import candidate_sheets
from deeptimestream.reading.parsing.columns import as_text
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.sources import Source, folder_for
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.columns import in_memory
from deeptimestream.storage.disk import DiskStore

T = TypeVar("T")


def rows_as_given(source: Source, schema: Schema) -> pa.Table:
    """All the source's rows and columns, unparsed. Large files are memory-mapped."""
    store = DiskStore(folder) if (folder := folder_for(source)) else in_memory
    batches = (batch for sheet in candidate_sheets(source, schema) for batch in _batches(sheet))
    return _stack([store.table(*alike) for alike in groupby(batches, attrgetter("schema"))])


def with_scores(rows: pa.Table, scores: Mapping[str, Array]) -> pa.Table:
    """`scores` are by objective. The first is `score`, and each of several is `score_<name>`."""
    for name, column in score_columns(scores).items():
        if name in rows.column_names:  # kept, under a name that is free
            old = f"previous_{name}"
            while old in rows.column_names:
                old = f"previous_{old}"
            rows = rows.rename_columns({name: old})
        rows = rows.append_column(name, [column])
    return rows


def score_columns(scores: Mapping[str, T]) -> dict[str, T]:
    each = {f"score_{name}": column for name, column in scores.items() if len(scores) > 1}
    return {"score": next(iter(scores.values()))} | each


def _batches(sheet: Sheet) -> Iterator[pa.RecordBatch]:
    """The sheet's batches: at least one, so that a file with no rows keeps its header."""
    batches = (rows.batch.select(sheet.columns) for rows in sheet.batches(sheet.columns))
    header = pa.record_batch({name: pa.array([], pa.string()) for name in sheet.columns})
    yield next(batches, header)
    yield from batches


def _stack(tables: Sequence[pa.Table]) -> pa.Table:
    """One table. A column becomes text if the files give it different types."""
    types: dict[str, set[pa.DataType]] = {}
    headers: dict[str, str] = {}
    for field in (field for table in tables for field in table.schema):
        types.setdefault(key(field.name), set()).add(field.type)
        headers.setdefault(key(field.name), field.name)
    parts = [
        {
            headers[key(name)]: column
            if len(types[key(name)]) == 1
            else as_text(column.combine_chunks())
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        for table in tables
    ]
    return pa.concat_tables(map(pa.table, parts), promote_options="default")
