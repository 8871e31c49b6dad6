"""A trained model, in users' terms: their ids, their times, their files."""

import html
import warnings
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from deeptimestream.arrays import Array
from deeptimestream.counters.counter import NEVER
from deeptimestream.data.dataset import Dataset
from deeptimestream.data.entities import Vocabularies
from deeptimestream.data.feed import Feed
from deeptimestream.data.log import EventLog
from deeptimestream.data.merge import merge_logs, merge_overlapping
from deeptimestream.data.prepared import open_prepared
from deeptimestream.data.splits import TEST
from deeptimestream.data.vocabulary import Bags
from deeptimestream.devices import find_device
from deeptimestream.errors import InputError
from deeptimestream.evaluation.metrics import summarise
from deeptimestream.evaluation.staleness import NO_TEST_PERIOD, frozen_at
from deeptimestream.folders import replacing
from deeptimestream.model_folder import (
    MARKER,
    PREDICTIONS,
    Parts,
    read_parts,
    read_predictions,
    write_parts,
)
from deeptimestream.network import Network
from deeptimestream.nn.custom import CustomModules, MakeBase, MakeField
from deeptimestream.reading import Source, feature_table, parse_time, read_candidates, read_more
from deeptimestream.reading.names import key
from deeptimestream.reading.sources import paths_of
from deeptimestream.record import Metrics, Record
from deeptimestream.scoring import best_first, score_candidates, score_items, score_rows
from deeptimestream.units import format_time

Time = str | int | float | datetime


class Ranked(NamedTuple):
    item_id: str
    score: float


class Model:
    """Made by `train` or `load`. It holds the weights, and the log that histories come from."""

    def __init__(
        self,
        network: Network,
        vocabularies: Vocabularies,
        log: EventLog,
        record: Record,
        predictions: pa.Table | pa.Buffer | None = None,
        trained_on: Dataset | None = None,
    ) -> None:
        self.network, self.vocabularies, self.log = network, vocabularies, log
        self.record, self._predictions = record, predictions
        self.settings, self.schema = network.settings, log.schema
        if trained_on is not None and self.settings.protocol != "paper":
            self.dataset = trained_on  # its index serves for scoring too

    @property
    def metrics(self) -> dict[str, Metrics]:
        """`valid`, `test` and `train`, as in metrics.json."""
        return self.record.metrics

    @cached_property
    def test_predictions(self) -> pa.Table | None:
        """As in test_predictions.parquet, which is read only now: it may be long."""
        stored = self._predictions
        return read_predictions(stored) if isinstance(stored, pa.Buffer) else stored

    @cached_property
    def dataset(self) -> Dataset:
        """The log as a live system sees it: whatever the protocol, no tied event is history."""
        strict = self.settings.model_copy(update={"protocol": "default", "split": "time"})
        return Dataset(self.log, strict, self.vocabularies)

    @cached_property
    def feed(self) -> Feed:
        return self.dataset.feed(self.settings)

    @cached_property
    def newest_event(self) -> int:
        return int(self.log.time.max())

    def with_events(self, events: Source | EventLog) -> "Model":
        """The same weights, with newer events to take histories and counts from."""
        log = merge_logs(self.log, self.read(events, overlapping=True))
        return Model(self.network, self.vocabularies, log, self.record, self._predictions)

    def read(
        self,
        events: Source | EventLog,
        *,
        items: Source = None,
        users: Source = None,
        overlapping: bool = False,
    ) -> EventLog:
        """More events, read as the training log was. See `read_more`."""
        if overlapping and len(paths := paths_of(events)) > 1:
            logs = [self.read(path, items=items, users=users, overlapping=True) for path in paths]
            return merge_overlapping(logs, list(map(len, logs)))
        log = events if isinstance(events, EventLog) else open_prepared(events)
        if log is None:
            return read_more(events, self.schema, items=items, users=users, overlapping=overlapping)
        for name in ("labelled", "context", "user_attributes", "item_attributes"):
            if (given := getattr(log.schema, name)) != (known := getattr(self.schema, name)):
                raise InputError(
                    f"This log has {name} = {given}, but the model's had {known}. Pass the file or "
                    "table itself, and it is read as the training log was."
                )
        return log

    def predict(self, candidates: Source, events: Source | EventLog | None = None) -> Array:
        """A score for each row of `user_id`, `item_id`, `timestamp` and context, in order.

        Each row sees only events before its own time, from the model's log and from `events`.
        """
        log = read_candidates(candidates, self.schema)
        feed = (self if events is None else self.with_events(events)).feed
        return score_candidates(self.network, feed, self.vocabularies.get("context"), log)

    def rank(
        self,
        user: str | int,
        at: Time | None = None,
        top: int = 10,
        context: Mapping[str, object] | None = None,
    ) -> list[Ranked]:
        """The best items among those with an event before `at`: by default, all that are known."""
        if top < 1:
            raise InputError(f"top = {top}: ask for at least one item.")
        time = self.newest_event + 1 if at is None else parse_time(at, self.schema)
        entities, items = self.feed.entities, np.flatnonzero(self.dataset.born < time)
        code = entities.users.code_of(str(user))
        scores = score_items(self.network, self.feed, code, items, time, self.context_bag(context))
        best = best_first(scores, top)
        return list(map(Ranked, entities.items.names(items[best]), scores[best].tolist()))

    def context_bag(self, context: Mapping[str, object] | None) -> Bags | None:
        """One row of context. A column that is left out counts as unknown."""
        names = {key(name): name for name in self.schema.context}
        row = {names.get(key(name), name): value for name, value in (context or {}).items()}
        if unknown := set(row) - set(self.schema.context):
            known = ", ".join(self.schema.context) or "none"
            raise InputError(f"The model has no context {min(unknown)!r}. It has: {known}.")
        if "context" not in self.vocabularies:
            return None
        return self.vocabularies["context"].encode(feature_table([row], self.schema.context))

    def evaluate(self, events: Source | EventLog, frozen: bool = False) -> Metrics:
        """Metrics over those of `events` that are in the model's test part, or newer than its log.

        With `frozen`, counts and histories stop where those events begin, as if the feed had died.
        """
        given = self.read(events)
        dataset = Dataset(merge_logs(self.log, given), self.settings, self.vocabularies)
        unseen = dataset.time > self.newest_event
        if self.record.held_out_from is not None:
            by_time = self.settings.has_test_period
            unseen |= dataset.time >= self.record.held_out_from if by_time else dataset.part == TEST
        unseen &= dataset.order >= len(dataset.log) - len(given)
        chosen = dataset.keep.where(np.logical_and, unseen, dataset.is_sample)
        if not len(chosen):
            raise InputError(
                "None of these events can be scored honestly: the model was trained or selected on "
                f"them, or they have no history. Its log ends at {format_time(self.newest_event)}; "
                "evaluate on newer events."
            )
        rows, label = dataset.samples(chosen, TEST, keep=dataset.keep)
        if frozen:
            since = int(dataset.time.min(where=unseen, initial=NEVER))
            if since <= self.newest_event and not self.settings.has_test_period:
                raise InputError(f"{NO_TEST_PERIOD} Give only events newer than the model's log.")
            rows = frozen_at(rows, since)
        return summarise(
            rows.user, label, score_rows(self.network, dataset.feed(self.settings), rows)
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model folder all at once. Only an earlier model folder is ever replaced."""
        parts = Parts(self.network, self.vocabularies, self.log, self.record, self.test_predictions)
        with replacing(Path(path), MARKER, optional=[PREDICTIONS]) as folder:
            write_parts(parts, folder)
            self._write_report(folder)

    def _write_report(self, folder: Path) -> None:
        # Imported here, so that loading and scoring do not wait for Matplotlib.
        from deeptimestream.evaluation.model_report import model_report
        from deeptimestream.evaluation.page import REPORT

        try:
            page = model_report(self.network, self.dataset, self.record, self.test_predictions)
        except Exception as error:  # no fault in a picture is worth a finished training
            page = f"The model is saved, but its report could not be made: {error!r}"
            warnings.warn(page, RuntimeWarning, stacklevel=3)
            page = f'<!doctype html><meta charset="utf-8"><p>{html.escape(page)}'
        (folder / REPORT).write_text(page, encoding="utf-8")


def load(
    path: str | PathLike[str],
    device: str = "cpu",
    *,
    base: MakeBase | None = None,
    f: MakeField | None = None,
) -> Model:
    """Open a model folder. No code in it is ever run: own classes are given as to `train`."""
    parts = read_parts(Path(path), CustomModules(base, f))
    parts.network.to(find_device(device))
    return Model(*parts)
