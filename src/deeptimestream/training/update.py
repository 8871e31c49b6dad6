"""Carrying on from a trained model: through its held-out events, or through newer ones."""

import time
from dataclasses import replace

import numpy as np
from rich.progress import Progress

from deeptimestream.errors import InputError
from deeptimestream.evaluation.leaks import refuse_leaks
from deeptimestream.evaluation.metrics import log_loss, summarise
from deeptimestream.evaluation.record import Metrics
from deeptimestream.features.counter import NEVER
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.merge import merge_logs
from deeptimestream.model.model import Model, load
from deeptimestream.nn.network import Network
from deeptimestream.reading import Source
from deeptimestream.sampling.dataset import Dataset, too_few
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TEST, TRAIN, split_by_last
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array
from deeptimestream.training.curves import Curves
from deeptimestream.training.held_out import prediction_table, score_samples
from deeptimestream.training.loop import fit
from deeptimestream.training.run import Folder, RunContext, progress_bars
from deeptimestream.training.start import grown

PASSES = 2
_WORSE_BY = 0.1  # nats of log loss, on events just learned, that count as having diverged
_ENOUGH_ROWS = 1000  # to tell that from chance


def update(
    model: Model | Folder,
    events: EventLog | Source,
    *,
    items: Source = None,
    users: Source = None,
    learning_rate: float | None = None,
    leak_check: bool = True,
    device: str = "cpu",
    progress: bool = True,
    run_folder: Folder | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    tensorboard: Folder | None = None,
) -> Model:
    """A model that has also learned from `events`, and from any that `model` had held out.

    Events that it already has count once. `metrics["update"]["before"]` is how `model` did on the
    new ones, which also becomes `metrics["test"]`. `items` and `users` describe new ids.
    `learning_rate` is by default the model's own, and the other keywords are those of `train`.
    """
    run = RunContext.of(device, run_folder, resume, checkpoint_every, tensorboard)
    model = model if isinstance(model, Model) else load(model)
    settings, started = _update_settings(model, learning_rate), time.perf_counter()
    given = model.read(events, items=items, users=users)
    if leak_check and model.settings.leak_check:
        refuse_leaks(given)
    merged = merge_logs(model.log, given)
    log, metrics = merged.log, dict(model.metrics)
    network, dataset = _grow(model, log)
    network, is_new = network.to(run.group.device), model.added_since_training(merged, dataset)

    # Growing changes no score, so these are the old model's.
    unseen = dataset.store.where(np.logical_and, is_new, dataset.is_sample)
    samples, before = dataset.samples(unseen, TEST, store=dataset.store), None
    store = dataset.feature_store(model.spec)
    if not too_few(samples.label):
        scores = score_samples(network, store, samples, run.group)
        before = summarise(samples.rows.user, samples.label, scores, dataset.clicks_among(is_new))
        metrics["test"] = before
    predictions = prediction_table(log, samples, scores) if before else model.test_predictions
    new = int(is_new.sum())
    repeated = max(len(given) + given.schema.repeated_rows - new, 0)
    metrics["update"] = {"new_events": new, "repeated_events": repeated, "before": before}

    unlearned = is_new | _held_out(model, dataset, ~is_new)
    record, prepare_seconds = model.record, time.perf_counter() - started
    # If they came from files, this frees as much memory as the new tables take.
    del model, given, merged
    with progress_bars(progress and run.group.is_main) as bars:
        network, effort = _learn(network, dataset, settings, unlearned, new, bars, run)
    if before and len(samples.label) >= _ENOUGH_ROWS:
        _check_learned(samples.label, scores, score_samples(network, store, samples, run.group))
    if effort:
        metrics["train"] = effort | {"prepare_seconds": prepare_seconds}
    record = record.model_copy(update=_fully_trained(log) | {"metrics": metrics})
    return Model(network, dataset.vocabularies, log, record, predictions, dataset)


def refit(model: Model, evaluated: Dataset, progress: Progress, run: RunContext) -> Model:
    """Carry on through the validation and test parts of the dataset that `model` trained on."""
    if not progress.disable:
        progress.console.print("Carrying on through the validation and test events.")
    network, dataset = _grow(model, model.log)
    held_out, unwatched = evaluated.part != TRAIN, replace(run, curves=Curves())
    network, _ = _learn(network, dataset, _update_settings(model), held_out, 0, progress, unwatched)
    record = model.record.model_copy(update=_fully_trained(model.log))
    return Model(network, dataset.vocabularies, model.log, record, model.test_predictions, dataset)


def _grow(model: Model, log: EventLog) -> tuple[Network, Dataset]:
    network, vocabularies = grown(model, log, np.ones(len(log), dtype=bool))
    return network, Dataset(log, model.settings, vocabularies)


def _fully_trained(log: EventLog) -> dict[str, object]:
    return {"learned_until": log.period.end, "held_out_from": None, "appended": 0}


def _held_out(model: Model, dataset: Dataset, is_old: Array) -> Array:
    """Which of the old events validated or tested `model`, and have not been learned since."""
    held_out = np.zeros(len(is_old), dtype=bool)
    if model.record.held_out_from is None:
        return held_out
    if model.settings.has_test_period:
        return dataset.time > model.record.learned_until
    user, time = dataset.user[is_old], dataset.segment.events.user_time[is_old]
    held_out[is_old] = split_by_last(user, time, dataset.log.user_ids, dataset.store) != TRAIN
    return held_out


def _update_settings(model: Model, learning_rate: float | None = None) -> Settings:
    if learning_rate is None:
        learning_rate = model.settings.learning_rate
    size = model.metrics["train"]["batch_size"]  # or the sampler would fit it to these few events
    changes = {"epochs": PASSES, "batch_size": size, "learning_rate": learning_rate}
    return Settings.of(**model.settings.model_dump() | changes)


def _check_learned(label: Array, before: Array, after: Array) -> None:
    """Raise if log loss on the learned events rose. An update has no validation set."""
    old, new = log_loss(label, before) or 0, log_loss(label, after) or 0
    if new > old + _WORSE_BY:
        raise InputError(
            f"The update diverged: log loss on the new events rose from {old:.3f} to {new:.3f}. "
            "Lower --learning-rate, or train anew."
        )


def _learn(
    network: Network,
    dataset: Dataset,
    settings: Settings,
    unlearned: Array,
    replayed: int,
    progress: Progress,
    run: RunContext,
) -> tuple[Network, Metrics | None]:
    """Train on the `unlearned` events and the `replayed` newest others."""
    if not (unlearned & dataset.is_sample).any():
        return network, None
    times = dataset.segment.events.in_order
    replay_from = times[-min(unlearned.sum() + replayed, len(times))] if replayed else NEVER
    events = dataset.store.where(
        lambda unlearned, time, is_sample: (unlearned | (time >= replay_from)) & is_sample,
        *(unlearned, dataset.time, dataset.is_sample),
    )
    sampler = BatchSampler(dataset, settings, network.spec, events)
    sampler.span = dataset.log.period[1:]  # so that staleness is sampled as in training
    result = fit(network, sampler, None, progress, pretrained=True, run=run)
    return result.network, result.effort
