"""The main job: from a log to an evaluated model."""

import time
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from rich.console import Console
from rich.progress import Progress

from deeptimestream.arrays import Array
from deeptimestream.data.dataset import Dataset, Samples
from deeptimestream.data.log import EventLog
from deeptimestream.data.splits import TEST, TRAIN, VALID
from deeptimestream.devices import find_device
from deeptimestream.evaluation.metrics import summarise
from deeptimestream.model import Model, load
from deeptimestream.reading import Source, read_events
from deeptimestream.record import Record
from deeptimestream.scoring import score_rows
from deeptimestream.settings import Settings
from deeptimestream.training.loop import fit
from deeptimestream.training.plan import Plan
from deeptimestream.training.start import grown, inherit_settings, new_network, start_from
from deeptimestream.training.trainer import Trainer


def train(
    log: EventLog | Source,
    *,
    init_from: Model | str | PathLike[str] | None = None,
    refit: bool = False,
    device: str = "cpu",
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train on the oldest events, stop early on the next, and test on the newest.

    `settings` are the fields of `Settings`; any other name is refused. `init_from` is a trained
    model to start from. `refit` carries on through the validation and test parts afterwards.
    """
    base = init_from if init_from is None or isinstance(init_from, Model) else load(init_from)
    chosen = Settings.of(**settings) if base is None else inherit_settings(base, settings)
    where, started = find_device(device), time.perf_counter()
    if base is None:
        dataset = Dataset(log if isinstance(log, EventLog) else read_events(log), chosen)
    else:
        dataset = Dataset(base.read(log), chosen, base.vocabularies)
    with progress_bars(progress) as bars:
        model = train_on(dataset, chosen, where, bars, base, time.perf_counter() - started)
        return _refit(model, dataset, bars) if refit else model


def progress_bars(shown: bool) -> Progress:
    return Progress(console=Console(stderr=True), transient=True, disable=not shown)


def train_on(
    dataset: Dataset,
    settings: Settings,
    device: torch.device,
    progress: Progress,
    base: Model | None = None,
    prepare_seconds: float = 0.0,
) -> Model:
    """Several models can train on one `dataset`, if they share its split and negatives."""
    started = time.perf_counter()
    plan = Plan(dataset, settings, dataset.events(TRAIN))
    valid, test = dataset.held_out(VALID), dataset.held_out(TEST)
    first_step = plan.step(plan.epoch(0)[0], 0)  # builds the counters
    prepare_seconds += time.perf_counter() - started

    if len(first_step.label):  # on a throwaway, so that compiling is not counted as training
        Trainer(new_network(dataset, settings, plan.span).to(device), plan.steps).step(first_step)
    network = new_network(dataset, settings, plan.span)
    if base is not None:
        start_from(base, network, dataset)
    result = fit(network.to(device), plan, valid, progress, pretrained=base is not None)

    scores = score_rows(result.network, plan.feed, test.rows)
    metrics = {
        "valid": next(epoch.valid for epoch in result.curve if epoch.epoch == result.best_epoch),
        "test": summarise(test.rows.user, test.label, scores),
        "train": {
            "samples": result.samples,
            "seconds": result.seconds,
            "prepare_seconds": prepare_seconds,
            "epochs": result.curve[-1].epoch,
            "resumed_at_step": 0,
        },
    }
    record = Record(
        learned_until=plan.span[1],
        held_out_from=int(dataset.time[dataset.part == TEST].min()),
        best_epoch=result.best_epoch,
        curve=result.curve,
        metrics=metrics,
    )
    predictions = prediction_table(dataset.log, test, scores)
    model = Model(result.network, dataset.vocabularies, dataset.log, record, predictions)
    if settings.protocol != "paper":
        model.dataset = dataset  # its index serves for scoring too
    return model


def prediction_table(log: EventLog, samples: Samples, scores: Array) -> pa.Table:
    rows = samples.rows
    return pa.table(
        {
            "user_id": log.user_ids.take(rows.user),
            "item_id": log.item_ids.take(rows.item),
            "timestamp": pa.array(rows.time, pa.timestamp("us", tz="UTC")),
            "label": samples.label,
            "score": scores,
        }
    )


def _refit(model: Model, evaluated: Dataset, progress: Progress) -> Model:
    network, vocabularies = grown(model, model.log, np.ones(len(model.log), dtype=bool))
    settings = model.settings.model_copy(update={"epochs": min(model.record.best_epoch, 2)})
    dataset = Dataset(model.log, settings, vocabularies)
    plan = Plan(dataset, settings, np.flatnonzero((evaluated.part != TRAIN) & dataset.is_sample))
    network = fit(network, plan, None, progress).network
    record = model.record.model_copy(
        update={"learned_until": model.newest_event, "held_out_from": None}
    )
    return Model(network, vocabularies, model.log, record, model.test_predictions)
