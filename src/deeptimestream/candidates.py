"""Scoring a file of candidates that memory may not hold."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa

from deeptimestream.data.log import EventLog
from deeptimestream.data.schema import Schema
from deeptimestream.disk import on_disk
from deeptimestream.errors import InputError
from deeptimestream.model import Model
from deeptimestream.reading import read_candidates
from deeptimestream.reading.names import known_keys
from deeptimestream.reading.sources import bytes_in, open_sheets

WHOLE_UP_TO = 16 << 20  # bytes


def scored_rows(model: Model, candidates: Path) -> pa.Table:
    """The rows as they were given, with a `score`. Those of a large file are in a mapped file."""
    blocks = (_with_scores(model, *block) for block in _blocks(candidates, model.schema))
    if bytes_in(candidates) <= WHOLE_UP_TO or (first := next(blocks, None)) is None:
        return _with_scores(model, *read_candidates(candidates, model.schema))

    def batches() -> Iterator[pa.RecordBatch]:
        for block in chain([first], blocks):
            if block.schema != first.schema:
                raise InputError(
                    f"The columns of {candidates} change their names or types along the way. "
                    "Score its files one at a time."
                )
            yield from block.to_batches()

    return on_disk().table(first.schema, batches())


def _blocks(candidates: Path, schema: Schema) -> Iterator[tuple[pa.Table, EventLog]]:
    for sheet in open_sheets(candidates, "the candidates", known_keys(schema.columns.values())):
        for rows in sheet.batches(sheet.columns):
            try:
                table, log = read_candidates(rows.batch.select(sheet.columns), schema)
            except InputError as error:
                skipped = rows.numbers[0] - 1
                raise InputError(f"{sheet.name}, after row {skipped:,}: {error}") from None
            yield table, log
            schema = schema.model_copy(update={"date_order": log.schema.date_order})


def _with_scores(model: Model, rows: pa.Table, log: EventLog) -> pa.Table:
    if "score" in rows.column_names:  # kept, under a name that is free
        old = "previous_score"
        while old in rows.column_names:
            old = f"previous_{old}"
        rows = rows.rename_columns({"score": old})
    return rows.append_column("score", [model.score_log(log)])
