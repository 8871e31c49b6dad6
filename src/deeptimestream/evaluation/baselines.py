"""Rankers that ignore the user. Like the models, they see only events before each row."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from deeptimestream.evaluation.metrics import auc, gauc
from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.features.count_features import write_features
from deeptimestream.features.counter import Reading
from deeptimestream.features.spec import CounterSpec
from deeptimestream.features.store import FeatureStore
from deeptimestream.nn.network import feature_spec
from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TRAIN, VALID
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array
from deeptimestream.units import format_duration

MAX_EVENTS = 200_000  # the most that a baseline learns from, or is tuned on
CHUNK = 1 << 18  # rows counted at a time
FADED = math.exp(10 - EXP_LIMIT)  # decay bottoms out near here, so lower counts are taken as 0
HIDDEN, EPOCHS, PATIENCE, LEARNING_RATE = 32, 30, 3, 0.005
STEPS_AN_EPOCH, MIN_BATCH, MAX_BATCH = 64, 128, 1024


class Baseline(NamedTuple):
    name: str
    score: Callable[[Candidates], Array]
    is_probability: bool


def baselines(dataset: Dataset) -> list[Baseline]:
    return [overall_popularity(dataset), recent_popularity(dataset), item_counts_model(dataset)]


def overall_popularity(dataset: Dataset) -> Baseline:
    """The item's clicks so far. Rounding keeps equal counts tied."""
    mode = int(np.argmax(_time_scales(dataset)))
    return Baseline("overall popularity", lambda rows: _clicks(dataset, rows, mode).round(), False)


def recent_popularity(dataset: Dataset) -> Baseline:
    """The item's clicks, decaying at the time scale that ranks the validation rows best."""
    rows, label, weight, *_ = _subsample(dataset, VALID)
    modes = recent_modes(dataset)
    by_scale = _clicks(dataset, rows, modes).T
    merits = [
        (gauc(rows.user, label, s, weight) or 0, auc(label, s, weight) or 0) for s in by_scale
    ]
    return popularity(dataset, modes[merits.index(max(merits))])


def recent_modes(dataset: Dataset) -> list[int]:
    """The indices of the item counter's modes that decay."""
    return np.flatnonzero(np.isfinite(_time_scales(dataset))).tolist()


def popularity(dataset: Dataset, mode: int) -> Baseline:
    """The item's clicks, decaying at the time scale of this mode."""
    name = f"recent popularity ({format_duration(_time_scales(dataset)[mode])})"
    return Baseline(name, lambda rows: _clicks(dataset, rows, mode), False)


def item_counts_model(dataset: Dataset) -> Baseline:
    """A small network on what `jump` knows of the item's traffic: its counts and its age."""
    train, valid = (_tensors(dataset, _subsample(dataset, part)) for part in (TRAIN, VALID))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = _fit(train, valid).requires_grad_(False)

    def score(rows: Candidates) -> Array:
        logits = [network(_features(dataset, chunk)) for chunk in _chunks(rows)]
        return torch.cat(logits).double().sigmoid().numpy()

    return Baseline("item counts, learned", score, True)


def _tensors(dataset: Dataset, samples: Samples) -> list[Tensor]:
    weight = np.ones(len(samples.label)) if samples.weight is None else samples.weight
    columns = samples.label, weight / (weight.mean() or 1)
    return [_features(dataset, samples.rows), *(torch.tensor(each).float() for each in columns)]


def _fit(train: list[Tensor], valid: list[Tensor]) -> nn.Module:
    features, label, weight = train
    network = nn.Sequential(
        nn.Linear(features.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1), nn.Flatten(0)
    )
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    best, best_loss, best_epoch = network, math.inf, 0
    batch_size = min(max(len(label) // STEPS_AN_EPOCH, MIN_BATCH), MAX_BATCH)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(label)).split(batch_size):
            optimiser.zero_grad()
            binary_cross_entropy_with_logits(
                network(features[batch]), label[batch], weight[batch]
            ).backward()
            optimiser.step()
        loss = binary_cross_entropy_with_logits(network(valid[0]), valid[1], valid[2]).item()
        if loss < best_loss:
            best, best_loss, best_epoch = copy.deepcopy(network), loss, epoch
        elif epoch - best_epoch >= PATIENCE:
            break
    return best


def _subsample(dataset: Dataset, part: int) -> Samples:
    events = dataset.of_objective(dataset.events(part))
    return dataset.samples(events[sample_rows(len(events), MAX_EVENTS)], part)


def _chunks(rows: Candidates) -> Iterator[Candidates]:
    size = len(rows.user)
    return map(rows.take, np.split(np.arange(size), range(CHUNK, size, CHUNK)))


def _clicks(dataset: Dataset, rows: Candidates, modes: int | list[int]) -> Array:
    sums = (next(_readings(dataset, chunk))[1].sums[:, modes] for chunk in _chunks(rows))
    return np.concatenate([np.where(each < FADED, 0, each) for each in sums])


def _features(dataset: Dataset, rows: Candidates) -> Tensor:
    parts = []
    for counter, reading in _readings(dataset, rows):
        parts.append(np.zeros((len(rows.user), counter.width), dtype=np.float32))
        write_features(reading, counter.modes, _now(rows), rows.time, parts[-1], 0)
    return torch.from_numpy(np.hstack(parts))


def _item_counters(dataset: Dataset) -> tuple[FeatureStore, list[CounterSpec]]:
    """A default model's store and item counters: of the main objective first."""
    settings = Settings.of(feedback_delay=dataset.settings.feedback_delay)
    spec = feature_spec(
        settings, dataset.vocabularies, dataset.label is not None, marks=dataset.mark_spec
    )
    return dataset.feature_store(spec), [each for each in spec.counters if each.keys == ("item",)]


def _time_scales(dataset: Dataset) -> tuple[float, ...]:
    return _item_counters(dataset)[1][0].modes.time_scales


def _readings(dataset: Dataset, rows: Candidates) -> Iterator[tuple[CounterSpec, Reading]]:
    (store, counters), now = _item_counters(dataset), _now(rows)
    for counter in counters:
        before = store.visible_before(counter.is_delayed, rows.time, now)
        yield counter, store.read(counter, [rows.item], before, now)


def _now(rows: Candidates) -> Array:
    """The time to decay counts to. Frozen counts stay as they were at `as_of`."""
    return rows.time if rows.as_of is None else rows.as_of
