"""The main job: from a log to an evaluated model."""

import copy
import time
from typing import Any

import torch
from rich.progress import Progress

from deeptimestream.errors import InputError
from deeptimestream.evaluation.held_out import HeldOut, unseen_items
from deeptimestream.evaluation.leaks import refuse_leaks
from deeptimestream.evaluation.record import TrainingRecord
from deeptimestream.features.counter import NEVER
from deeptimestream.log.event_log import EventLog
from deeptimestream.log.merge import with_attributes_of
from deeptimestream.model.model import Model, load
from deeptimestream.nn.custom import BUILT_IN, CustomModules, MakeField
from deeptimestream.ops.threads import takes_threads
from deeptimestream.reading import Source, read_events
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TEST, TRAIN, VALID
from deeptimestream.settings import Settings
from deeptimestream.training import update
from deeptimestream.training.held_out import shared_scorer
from deeptimestream.training.loop import fit
from deeptimestream.training.run import Folder, RunContext, progress_bars
from deeptimestream.training.start import (
    custom_modules,
    inherit_custom,
    inherit_settings,
    new_network,
    spec_for,
    start_from,
)
from deeptimestream.training.trainer import Trainer

_FORMAT_1_DEFAULTS = {"train_negatives": 1, "recency": 3.0}


@takes_threads
def train(
    log: EventLog | Source,
    *,
    f: MakeField | None = None,
    init_from: Model | Folder | None = None,
    refit: bool | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
    run_folder: Folder | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    tensorboard: Folder | None = None,
    **settings: Any,
) -> Model:
    """Train on the oldest events, stop early on the next, and test on the newest.

    `settings` are the fields of `Settings`; any other name is refused. `init_from` is a trained
    model to start from. Afterwards it learns the validation and test parts too, unless `refit` is
    false or `epochs` is 0; the metrics are from before that.
    `run_folder` gets the curves as they grow and checkpoints, which `resume` carries on from.
    `base` may be a custom module class, and `f` one for the dz/dt of `neural`.
    `device` auto is a GPU if there is one, and `threads` the most cores to use.
    Under torchrun the processes train together, and each returns the same model.
    """
    custom, settings = custom_modules(settings, f)
    base = init_from if init_from is None or isinstance(init_from, Model) else load(init_from)
    chosen = Settings.of(**settings) if base is None else inherit_settings(base, settings)
    custom = custom if base is None else inherit_custom(base, custom)
    custom.check(chosen.base, chosen.dynamics)
    run = RunContext.of(device, run_folder, resume, checkpoint_every, tensorboard)
    started = time.perf_counter()
    if base is None:
        log = log if isinstance(log, EventLog) else read_events(log)
    else:
        log = with_attributes_of(base.log, base.read(log))
    if chosen.leak_check:
        refuse_leaks(log)
    if run.checkpoints and run.checkpoints.format == 1:  # it began with repeated rows counted
        log = log.with_repeats or log
        chosen = Settings.of(**_FORMAT_1_DEFAULTS | chosen.model_dump(exclude_none=True))
    dataset = Dataset(log, chosen, None if base is None else base.vocabularies)
    with progress_bars(progress and run.group.is_main) as bars:
        seconds = time.perf_counter() - started
        model = train_on(dataset, chosen, run.group.device, bars, base, seconds, run, custom)
        refit = chosen.epochs > 0 if refit is None else refit
        return update.refit(model, dataset, bars, run) if refit else model


def train_on(
    dataset: Dataset,
    settings: Settings,
    device: torch.device,
    progress: Progress,
    base: Model | None = None,
    prepare_seconds: float = 0.0,
    run: RunContext | None = None,
    custom: CustomModules = BUILT_IN,
) -> Model:
    """Train and test one model. Models with the same split and negatives can share `dataset`."""
    run, started = run or RunContext(), time.perf_counter()
    format_1 = run.checkpoints is not None and run.checkpoints.format == 1
    spec = spec_for(dataset, settings, custom, base, format_1)
    sampler = BatchSampler(dataset, settings, spec, dataset.events(TRAIN), device.type)
    valid, test = HeldOut.of_part(dataset, VALID), HeldOut.of_part(dataset, TEST)
    if dataset.label is not None:
        dataset.check_enough(dataset.store.take(dataset.label, sampler.events), TRAIN)
    sample = sampler.sample()  # builds the counters
    if (slate := sample.batch.slate) is not None and len(slate.unique()) == len(slate):
        raise InputError(
            "--slate found no request with more than one row. By default a request is the rows of "
            "one user and time: name the column that groups them with --request-col."
        )
    prepare_seconds += time.perf_counter() - started

    network = new_network(sampler, custom)
    if len(sample.label):
        network.fit_whitening(sample.batch)
    # On a throwaway, so that compiling is not counted as training. But where there is a GPU, a
    # process that has run autograd cannot fork workers.
    if len(sample.label) and not torch.cuda.device_count():
        Trainer(copy.deepcopy(network), sampler.steps, sampler.batch_size).step(sample)
    if base is not None:
        start_from(base, network, dataset)
    earlier = 0 if base is None else base.record.best_epoch
    result = fit(network.to(device), sampler, valid, progress, base is not None, run, earlier)
    del network  # only the best is needed from here

    score = shared_scorer(result.network, sampler.feature_store, run.group)
    validation = next(epoch.valid for epoch in result.curve if epoch.epoch == result.best_epoch)
    if dataset.label is None:  # an epoch ranks only a shortlist
        validation, _ = valid.evaluate(result.network, score)
    figures, scores = test.evaluate(result.network, score, unseen_items(dataset))
    metrics = {
        "valid": validation,
        "test": figures,
        "train": result.effort | {"prepare_seconds": prepare_seconds},
    }
    record = TrainingRecord(
        learned_until=sampler.span[1],
        held_out_from=int(dataset.time.min(where=dataset.part == TEST, initial=NEVER)),
        best_epoch=result.best_epoch,
        curve=result.curve,
        metrics=metrics,
    )
    predictions = test.predictions(scores)
    return Model(result.network, dataset.vocabularies, dataset.log, record, predictions, dataset)
