"""A trained model: prediction, ranking, evaluation and saving, with raw ids and times."""

import html
import warnings
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError, StaleCountsWarning
from deeptimestream.evaluation.held_out import HeldOut, unseen_items
from deeptimestream.evaluation.leaks import refuse_leaks
from deeptimestream.evaluation.record import Metrics, TrainingRecord
from deeptimestream.evaluation.staleness import NO_TEST_PERIOD
from deeptimestream.features.counter import NEVER
from deeptimestream.features.entities import Vocabularies
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.merge import Merged, merge_all, merge_logs
from deeptimestream.log.period import Period
from deeptimestream.log.prepared import open_prepared
from deeptimestream.model.folder import Parts, read_parts, read_predictions, save_parts
from deeptimestream.nn.custom import CustomModules, MakeBase, MakeField
from deeptimestream.nn.network import Network
from deeptimestream.ops.devices import find_device
from deeptimestream.ops.threads import thread_count, using_threads
from deeptimestream.reading import Source, feature_table, parse_time, read_candidates, read_more
from deeptimestream.reading.formats.sheet import listed
from deeptimestream.reading.live import RecordReader, as_user
from deeptimestream.reading.marks import recoded
from deeptimestream.reading.parsing.cells import quoted
from deeptimestream.reading.parsing.names import key
from deeptimestream.reading.sources import paths_of
from deeptimestream.sampling.dataset import Dataset, too_few
from deeptimestream.sampling.splits import TEST
from deeptimestream.scoring.scores import (
    best_first,
    score_candidates,
    score_items,
    score_objectives,
)
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.lazy import lazy
from deeptimestream.units import HOUR, format_duration, format_time

Time = str | int | float | datetime
Method = TypeVar("Method", bound=Callable[..., Any])
STALE_AFTER = HOUR  # from the newest event to a row, past which counts are out of date
# What a log that was read on its own must share with the model's, in whole and in part.
_SHARED = ("labelled", "context", "marks", "targets", "attribution_window")
_AMONG = ("user_attributes", "item_attributes", "vector_sizes")
ROWS_PER_STALE_ROW = 100  # up to one stale row in this many gives no warning


class Ranked(NamedTuple):
    item_id: str
    score: float


def _on_its_threads(method: Method) -> Method:
    @wraps(method)
    def limited(model: "Model", /, *args: Any, **kwargs: Any) -> Any:
        with using_threads(model.threads):
            return method(model, *args, **kwargs)

    return cast(Method, limited)


class Model:
    """Made by `train` or `load`. It holds the weights, and the log that histories come from."""

    threads: int | None = None  # the most cores that it scores on

    def __init__(
        self,
        network: Network,
        vocabularies: Vocabularies,
        log: EventLog,
        record: TrainingRecord,
        predictions: pa.Table | pa.Buffer | None = None,
        trained_on: Dataset | None = None,
    ) -> None:
        self.network, self.vocabularies, self.log = network, vocabularies, log
        self.record, self._predictions = record, predictions
        self.settings, self.spec, self.schema = network.settings, network.spec, log.schema
        if trained_on is not None and self.settings.protocol != "paper":
            self.dataset = trained_on  # its index serves for scoring too

    @property
    def metrics(self) -> dict[str, Metrics]:
        """`valid`, `test` and `train`, as in metrics.json."""
        return self.record.metrics

    @lazy
    def test_predictions(self) -> pa.Table | None:
        """As in test_predictions.parquet, which is read only now: it may be long."""
        stored = self._predictions
        return read_predictions(stored) if isinstance(stored, pa.Buffer) else stored

    @lazy
    def dataset(self) -> Dataset:
        """The log as a live system sees it: whatever the protocol, no tied event is history."""
        strict = self.settings.model_copy(update={"protocol": "default", "split": "time"})
        return Dataset(self.log, strict, self.vocabularies)

    @lazy
    def feature_store(self) -> FeatureStore:
        return self.dataset.feature_store(self.spec)

    @property
    def newest_event(self) -> int:
        """The log's last time, in microseconds, ignoring a few events dated far ahead."""
        return self.log.period.end

    @property
    def learned_until(self) -> int:
        return min(self.record.learned_until, self.newest_event)

    @property
    def newest_trained(self) -> int:
        """`newest_event`, without the events that came after training."""
        return int(Period.of(self.log.time[: len(self.log) - self.record.appended]).end)

    def objective(self, target: str | None) -> int:
        """The number of the objective with this name, or of the main one."""
        names = list(map(key, self.schema.objectives))
        if target is not None and key(str(target)) not in names:
            known = listed(self.schema.objectives)
            raise InputError(f"The model has no target {quoted(target)}. It has: {known}.")
        return 0 if target is None else names.index(key(str(target)))

    def with_events(self, events: Source | EventLog) -> "Model":
        """The same weights, with newer events to take histories and counts from."""
        merged = merge_logs(self.log, self.read(events))
        record = self.record.model_copy(update={"appended": self._appended(merged)})
        model = Model(self.network, self.vocabularies, merged.log, record, self._predictions)
        model.threads = self.threads
        return model

    def added_since_training(self, merged: Merged, dataset: Dataset) -> Array:
        """A mask of the events of `dataset`, a merged log, that came after training."""
        return dataset.order >= len(merged.log) - self._appended(merged)

    def _appended(self, merged: Merged) -> int:
        still_there = merged.kept[len(self.log) - self.record.appended :]
        return int(still_there.sum()) + merged.new_events

    def read(
        self,
        events: Source | EventLog,
        *,
        items: Source = None,
        users: Source = None,
    ) -> EventLog:
        """Read events as the training log was."""
        paths = paths_of(events)
        if len(paths) > 1 and (len(set(paths)) < len(paths) or any(map(open_prepared, paths))):
            logs = [self.read(path, items=items, users=users) for path in paths]
            return merge_all(logs)
        log = events if isinstance(events, EventLog) else open_prepared(events)
        if log is None:
            return read_more(events, self.schema, self.log, items=items, users=users)
        if items is not None or users is not None:
            raise InputError("This log has been read already. Give its side tables with its files.")
        for name in (*_SHARED, *_AMONG):
            given, known = getattr(log.schema, name), getattr(self.schema, name)
            if given != known and not (name in _AMONG and given.items() <= known.items()):
                raise InputError(
                    f"This log has {name} = {given}, but the model's had {known}. Pass the file or "
                    "table itself, and it is read as the training log was."
                )
        return recoded(log, self.schema)

    def predict(
        self, candidates: Source, events: Source | EventLog | None = None, target: str | None = None
    ) -> Array:
        """A score for each row of `user_id`, `item_id`, `timestamp` and context, in order.

        Each row sees only events before its own time, from the model's log and from `events`.
        Rows that are much later than all of those raise a `StaleCountsWarning`. `target`
        names one of several objectives; by default, the main one.
        """
        objective = self.objective(target)
        return self._predict(candidates, events)[:, objective].copy()

    def predict_all(
        self, candidates: Source, events: Source | EventLog | None = None
    ) -> dict[str, Array]:
        """`predict` for every objective, in one pass."""
        scores = self._predict(candidates, events)
        return dict(zip(self.schema.objectives, scores.T, strict=True))

    @_on_its_threads
    def _predict(self, candidates: Source, events: Source | EventLog | None) -> Array:
        model = self if events is None else self.with_events(events)
        log = read_candidates(candidates, self.schema, model.log)
        if notice := model.staleness(log.time):
            warnings.warn(notice, StaleCountsWarning, stacklevel=4)
        return score_candidates(self.network, model.feature_store, log)

    def staleness(self, time: Array) -> str | None:
        """A warning's text if the log ends well before these times, or else None."""
        late = np.count_nonzero(time > self.newest_event + STALE_AFTER)
        if late <= len(time) // ROWS_PER_STALE_ROW:
            return None
        return (
            f"Counts and histories are stale for {late:,} of {len(time):,} rows: the newest event "
            f"is from {format_time(self.newest_event)}, up to "
            f"{format_duration(time.max() - self.newest_event)} before them. Pass the events since "
            "then with --events. These rows may be among them: none sees its own time or later."
        )

    @_on_its_threads
    def rank(
        self,
        user: str | int,
        at: Time | None = None,
        top: int = 10,
        context: Mapping[str, object] | None = None,
        target: str | None = None,
    ) -> list[Ranked]:
        """The best items among those with an event before `at`: by default, all that are known."""
        if top < 1:
            raise InputError(f"top = {top}: ask for at least one item.")
        self.check_ranks_catalogue()
        user, objective = as_user(user, "user"), self.objective(target)
        entities = self.feature_store.entities
        code = entities.users.code_of(user)
        time = self._newest_for(code) + 1 if at is None else parse_time(at, self.schema)
        items = np.flatnonzero(self.dataset.first_seen < time)
        scores = score_items(
            self.network, self.feature_store, code, items, time, self.context_bag(context)
        )[:, objective]
        best = best_first(scores, top)
        return list(map(Ranked, entities.items.names(items[best]), scores[best].tolist()))

    def check_ranks_catalogue(self) -> None:
        if self.spec.slate:
            raise InputError(
                "This model was trained with --slate, to re-rank a list like those that were "
                "shown, and a catalogue is no such list. Score a request's candidates with it."
            )

    def _newest_for(self, user: int) -> int:
        """A user's own appended events count even after a long lull, unless strays among those."""
        start = len(self.log) - self.record.appended
        time = self.log.time[start:]
        time = time[(self.log.user[start:] == user) & (time <= Period.of(time).end)]
        return int(time.max(initial=self.newest_event))

    def context_bag(self, context: Mapping[str, object] | None) -> Bags | None:
        """One row of context, encoded. A column that is left out counts as unknown."""
        row = RecordReader(self.schema, self.newest_event).features(context, "context", "context")
        if "context" not in self.vocabularies:
            return None
        return self.vocabularies["context"].encode(feature_table([row], self.schema.context))

    @_on_its_threads
    def evaluate(
        self, events: Source | EventLog, frozen: bool = False, leak_check: bool = True
    ) -> Metrics:
        """Metrics over those of `events` that are in the model's test part, or newer than its log.

        With `frozen`, counts and histories stay as they were before the first of them.
        """
        given = self.read(events)
        if leak_check and self.settings.leak_check:
            refuse_leaks(given)
        merged = merge_logs(self.log, given)
        dataset = Dataset(merged.log, self.settings, self.vocabularies)
        unseen = self.added_since_training(merged, dataset) & (dataset.time > self.learned_until)
        if self.record.held_out_from is not None and self.settings.has_test_period:
            unseen = dataset.time >= self.record.held_out_from
        elif self.record.held_out_from is not None:
            unseen |= dataset.part == TEST
        unseen &= dataset.store.take(merged.given, dataset.order)
        if not (unseen & dataset.is_sample).any():
            raise InputError(
                "None of these events can be scored honestly: the model was trained or selected on "
                f"them, or they have no history. Its log ends at {format_time(self.newest_event)}; "
                "evaluate on newer events, or train with --no-refit to keep the test part out."
            )
        since = int(dataset.time.min(where=unseen, initial=NEVER)) if frozen else NEVER
        if since <= self.learned_until:
            raise InputError(f"{NO_TEST_PERIOD} Give only events newer than the model's log.")
        held_out = HeldOut.among(dataset, unseen, since)
        if few := too_few(held_out.samples.label):
            raise InputError(f"The events that the model has not learned have {few}. Give more.")
        score = partial(score_objectives, self.network, dataset.feature_store(self.spec))
        return held_out.evaluate(self.network, score, unseen_items(dataset))[0]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model folder all at once. Only an earlier model folder is ever replaced."""
        parts = Parts(self.network, self.vocabularies, self.log, self.record, self.test_predictions)
        self.record = save_parts(parts, Path(path), self._write_report)

    def _write_report(self, folder: Path) -> None:
        # Imported here, so that loading and scoring do not wait for Matplotlib.
        from deeptimestream.reports.model_report import model_report
        from deeptimestream.reports.page import REPORT

        try:
            page = model_report(self.network, self.dataset, self.record, self.test_predictions)
        except Exception as error:  # no fault in a picture is worth a finished training
            page = f"The model is saved, but its report could not be made: {error!r}"
            warnings.warn(page, RuntimeWarning, stacklevel=4)
            page = f'<!doctype html><meta charset="utf-8"><p>{html.escape(page)}'
        (folder / REPORT).write_text(page, encoding="utf-8")


def load(
    path: str | PathLike[str],
    device: str = "cpu",
    *,
    threads: int | None = None,
    base: MakeBase | None = None,
    f: MakeField | None = None,
) -> Model:
    """Open a model folder. No code in it is ever run: pass custom classes as to `train`."""
    thread_count(threads)  # refused now, if it is no number of threads
    parts = read_parts(Path(path), CustomModules(base, f))
    parts.network.to(find_device(device))
    model = Model(*parts)
    model.threads = threads
    return model
