"""Carrying on from a trained model: through its held-out events, or through newer ones."""

import copy
import time
from dataclasses import replace

import numpy as np
from rich.progress import Progress

from deeptimestream.errors import InputError
from deeptimestream.evaluation.held_out import HeldOut, staleness
from deeptimestream.evaluation.leaks import refuse_leaks
from deeptimestream.evaluation.metrics import log_loss
from deeptimestream.evaluation.record import Metrics
from deeptimestream.features.counter import NEVER
from deeptimestream.log.attribution import UNATTRIBUTED
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.merge import merge_logs
from deeptimestream.model.model import Model, load
from deeptimestream.nn.network import Network
from deeptimestream.ops.threads import takes_threads
from deeptimestream.reading import Source
from deeptimestream.sampling.candidates import Samples
from deeptimestream.sampling.dataset import Dataset, too_few
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array
from deeptimestream.training.calibration import recalibrate
from deeptimestream.training.curves import Curves
from deeptimestream.training.held_out import shared_scorer
from deeptimestream.training.loop import fit
from deeptimestream.training.run import Folder, RunContext, progress_bars
from deeptimestream.training.start import grown

PASSES = 2
_TESTED_SHARE = 0.5  # of a refit's weights: a few passes over a fifth of a log are noisier alone
_WORSE_BY = 0.1  # nats of log loss, on events just learned, that count as having diverged
_ENOUGH_ROWS = 1000  # to tell that from chance


@takes_threads
def update(
    model: Model | Folder,
    events: EventLog | Source,
    *,
    items: Source = None,
    users: Source = None,
    learning_rate: float | None = None,
    leak_check: bool = True,
    device: str = "auto",
    threads: int | None = None,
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
    is_unseen = is_new | _was_open(model, dataset)
    unseen, predictions, before = HeldOut.among(dataset, is_unseen), model.test_predictions, None
    samples, store = unseen.samples, dataset.feature_store(model.spec)
    if not too_few(samples.label):
        score = shared_scorer(network, store, run.group)
        before, scores = unseen.evaluate(network, score, dataset.first_seen > model.learned_until)
        metrics["test"], predictions = before, unseen.predictions(scores)
    new = int((is_new & dataset.in_order(log.labels.is_row)).sum())
    repeated = max(int(given.labels.is_row.sum()) + given.schema.repeated_rows - new, 0)
    metrics["update"] = {"new_events": new, "repeated_events": repeated, "before": before}

    unlearned = is_unseen | _relabelled(dataset, is_new) | _held_out(model, dataset, ~is_new)
    known_items = len(model.vocabularies["item_id"])
    record, prepare_seconds = model.record, time.perf_counter() - started
    # If they came from files, this frees as much memory as the new tables take.
    del model, given, merged
    with progress_bars(progress and run.group.is_main) as bars:
        network, effort = _learn(
            network, dataset, settings, unlearned, int(is_new.sum()), bars, run
        )
    score = shared_scorer(network, store, run.group)
    if before and len(samples.label) >= _ENOUGH_ROWS:
        _check_learned(samples, scores, score(samples.rows))
    if before and dataset.label is not None:
        recalibrate(network, unseen, score, known_items)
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
    tested = copy.deepcopy(network.state_dict())
    network, _ = _learn(network, dataset, _update_settings(model), held_out, 0, progress, unwatched)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(tested[name], _TESTED_SHARE)
    if dataset.label is not None:
        score = shared_scorer(network, dataset.feature_store(model.spec), run.group)
        recalibrate(
            network, HeldOut.among(dataset, held_out), score, len(model.vocabularies["item_id"])
        )
    record = model.record.model_copy(update=_fully_trained(model.log))
    if model.settings.has_test_period and model.record.held_out_from is not None:
        record.staleness = staleness(model.network, evaluated, model.record.held_out_from)
    return Model(network, dataset.vocabularies, model.log, record, model.test_predictions, dataset)


def _grow(model: Model, log: EventLog) -> tuple[Network, Dataset]:
    network, vocabularies = grown(model, log, np.ones(len(log), dtype=bool))
    return network, Dataset(log, model.settings, vocabularies)


def _fully_trained(log: EventLog) -> dict[str, object]:
    return {
        "learned_until": log.period.end,
        "held_out_from": None,
        "appended": 0,
        "staleness": None,
    }


def _was_open(model: Model, dataset: Dataset) -> Array:
    """The events so late in the model's log that an impression then had no label yet."""
    return dataset.log.labels.is_open(dataset.time, model.newest_trained)


def _relabelled(dataset: Dataset, is_new: Array) -> Array:
    """The impressions that new events label."""
    found = np.zeros(len(is_new), dtype=bool)
    if dataset.log.schema.impression_type is None:
        return found
    rows = dataset.log.labels.impression_of[dataset.order[is_new]]
    found[rows[rows != UNATTRIBUTED]] = True
    return dataset.in_order(found)


def _held_out(model: Model, dataset: Dataset, is_old: Array) -> Array:
    """Which of the old events validated or tested `model`, and have not been learned since."""
    held_out = np.zeros(len(is_old), dtype=bool)
    if model.record.held_out_from is None:
        return held_out
    if model.settings.has_test_period:
        return dataset.time > model.record.learned_until
    held_out[is_old] = dataset.split_by_last(is_old) != TRAIN
    return held_out


def _update_settings(model: Model, learning_rate: float | None = None) -> Settings:
    if learning_rate is None:
        learning_rate = model.settings.learning_rate
    size = model.metrics["train"]["batch_size"]  # or the sampler would fit it to these few events
    changes = {"epochs": PASSES, "batch_size": size, "learning_rate": learning_rate}
    return Settings.of(**model.settings.model_dump() | changes)


def _check_learned(samples: Samples, before: Array, after: Array) -> None:
    """Raise if log loss on the learned events rose. An update has no validation set."""
    old, new = (log_loss(samples.label, s[:, 0], samples.weight) or 0 for s in (before, after))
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
    share = len(times) / len(unlearned)  # below 1 if impressions are only some of the events
    back = min(max(int(share * (unlearned.sum() + replayed)), 1), len(times))
    replay_from = times[-back] if replayed else NEVER
    events = dataset.store.where(
        lambda unlearned, time, is_sample: (unlearned | (time >= replay_from)) & is_sample,
        *(unlearned, dataset.time, dataset.is_sample),
    )
    sampler = BatchSampler(dataset, settings, network.spec, events)
    sampler.span = dataset.log.period[1:]  # so that staleness is sampled as in training
    result = fit(network, sampler, None, progress, pretrained=True, run=run)
    return result.network, result.effort
