"""Entries of the journal as the columns that one model reads."""

from collections.abc import Sequence

import numpy as np

from deeptimestream.features.timelines import EventColumns
from deeptimestream.log.attributes import AFTER, SHOWN, ticks
from deeptimestream.model.model import Model
from deeptimestream.reading import feature_table
from deeptimestream.serving.ledger import Entry
from deeptimestream.storage.arrays import Array


class EntryReader:
    def __init__(self, model: Model) -> None:
        self._model, self._schema = model, model.schema
        self._types = {name: code for code, name in enumerate(model.schema.types or [""])}
        self._positions = {name: code for code, name in enumerate(model.schema.positions)}
        self._marks = model.schema.mark_columns

    def known(self, entries: Sequence[Entry]) -> list[Entry]:
        """Without those of types that only another model knew."""
        return [entry for entry in entries if entry.type in self._types]

    def times(self, entries: Sequence[Entry]) -> tuple[Array, Array]:
        """Their times, and the ticks from which the attributes that they state are known."""
        time = np.array([entry.time for entry in entries], dtype=np.int64)
        return time, ticks(time, np.where(self._is_impression(entries), SHOWN, AFTER))

    def _is_impression(self, entries: Sequence[Entry]) -> Array:
        if (code := self._schema.impression_type) is None:
            return np.full(len(entries), self._schema.labelled)
        return np.array([self._types[entry.type] == code for entry in entries], dtype=bool)

    def counts(self, entries: Sequence[Entry]) -> Array:
        """[4, entries]: the clicks and impressions that each adds, then its key's others."""
        rows = [(e.clicks, e.impressions, e.other_clicks, e.other_impressions) for e in entries]
        counts = np.array(rows, dtype=np.int64).reshape(-1, 4).T
        if self._schema.impression_type is not None:  # a typed event is the one or the other
            is_impression = self._is_impression(entries)
            counts[0] *= ~is_impression
            counts[1] *= is_impression
        return counts

    def columns(
        self, user: Array, item: Array, time: Array, entries: Sequence[Entry]
    ) -> EventColumns:
        context = marks = None
        if self._model.spec.keys_of("context"):
            vocabulary = self._model.vocabularies["context"]
            table = feature_table([entry.features for entry in entries], self._schema.context)
            context = vocabulary.codes(vocabulary.encode(table))
        if names := self._schema.marks:
            columns = [[self._mark(entry, name) for entry in entries] for name in names]
            largest = np.finfo(np.float32).max
            marks = np.column_stack(columns).clip(-largest, largest).astype(np.float32)
        return EventColumns(user, item, time, context, marks)

    def _mark(self, entry: Entry, name: str) -> float:
        if name == "type":
            return self._types[entry.type]
        value = entry.marks.get(self._marks[name], 1 if name == "weight" else np.nan)
        if name == "position":
            return self._positions.get(str(value), np.nan)
        return np.nan if isinstance(value, str) else value
