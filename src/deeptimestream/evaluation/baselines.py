"""Simple rankers to beat. Like the models, they see only events before each row."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from deeptimestream.evaluation.catalogue import default_store
from deeptimestream.evaluation.held_out import HeldOut
from deeptimestream.evaluation.metrics import auc, gauc
from deeptimestream.evaluation.record import SHORTLIST_NDCG
from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.features.count_features import write_features
from deeptimestream.features.counter import Reading
from deeptimestream.features.pairs import PairSpec
from deeptimestream.features.spec import CounterSpec
from deeptimestream.features.store import FeatureStore
from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TRAIN, VALID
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


def baselines(valid: HeldOut) -> list[Baseline]:
    """Where one has a time scale or the like, it is the one that ranks validation best."""
    dataset = valid.dataset
    tuned = [
        [popularity(dataset, mode) for mode in _recent_modes(dataset)],
        [own_items(dataset, mode) for mode in range(len(_time_scales(dataset)))],
        [covisitation(dataset, number) for number in range(len(PairSpec().features))],
    ]
    merit = _merit_on(valid)
    best = [max(each, key=merit) for each in tuned]
    return [overall_popularity(dataset), best[0], item_counts_model(dataset), *best[1:]]


def _merit_on(valid: HeldOut) -> Callable[[Baseline], tuple[float, ...]]:
    ranking = valid.rankings[0]
    if ranking is not None and valid.dataset.settings.ranks_catalogue:
        return lambda each: (ranking.shortlist_metrics(each.score)[SHORTLIST_NDCG],)
    rows, label, weight, *_ = _subsample(valid.dataset, VALID)

    def merit(each: Baseline) -> tuple[float, ...]:
        scores = each.score(rows)
        return gauc(rows.user, label, scores, weight) or 0, auc(label, scores, weight) or 0

    return merit


def overall_popularity(dataset: Dataset) -> Baseline:
    """The item's clicks so far. Rounding keeps equal counts tied."""
    mode = int(np.argmax(_time_scales(dataset)))
    return Baseline("overall popularity", lambda rows: _clicks(dataset, rows, mode).round(), False)


def _recent_modes(dataset: Dataset) -> list[int]:
    """The indices of the item counter's modes that decay."""
    return np.flatnonzero(np.isfinite(_time_scales(dataset))).tolist()


def popularity(dataset: Dataset, mode: int) -> Baseline:
    """The item's clicks, decaying at the time scale of this mode."""
    name = f"recent popularity ({format_duration(_time_scales(dataset)[mode])})"
    return Baseline(name, lambda rows: _clicks(dataset, rows, mode), False)


def own_items(dataset: Dataset, mode: int) -> Baseline:
    """The user's own events on the item, of any type, decaying at the time scale of this mode."""
    store, counter = default_store(dataset), CounterSpec(("user", "item"))
    scale = counter.modes.time_scales[mode]

    def score(rows: Candidates) -> Array:
        now, tie = _now(rows), 0 if rows.tie is None else rows.tie
        keys = store.entities.user_of(rows.user), rows.item
        before = store.visible_before(True, rows.time, now) + tie
        return _unless_faded(store.read(counter, keys, before, now + tie).sums[:, mode])

    name = format_duration(scale) if np.isfinite(scale) else "all time"
    return Baseline(f"own items ({name})", _in_chunks(score), False)


def covisitation(dataset: Dataset, number: int) -> Baseline:
    """One of the item-to-item counts that `jump` reads."""
    store, spec = default_store(dataset), PairSpec()

    def score(rows: Candidates) -> Array:
        queries, query = rows.queries()
        near = store.neighbourhoods(queries, store.histories(queries), spec)
        return near.sums(spec, queries.as_of, query, rows.item)[:, number]

    return Baseline("co-visitation", _in_chunks(score), False)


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


def _in_chunks(score: Callable[[Candidates], Array]) -> Callable[[Candidates], Array]:
    return lambda rows: np.concatenate(list(map(score, _chunks(rows))))


def _unless_faded(counts: Array) -> Array:
    return np.where(counts < FADED, 0, counts)


def _clicks(dataset: Dataset, rows: Candidates, mode: int) -> Array:
    sums = (next(_readings(dataset, chunk))[1].sums[:, mode] for chunk in _chunks(rows))
    return np.concatenate(list(map(_unless_faded, sums)))


def _features(dataset: Dataset, rows: Candidates) -> Tensor:
    parts = []
    for counter, reading in _readings(dataset, rows):
        parts.append(np.zeros((len(rows.user), counter.width), dtype=np.float32))
        write_features(reading, counter.modes, _now(rows), rows.time, parts[-1], 0)
    return torch.from_numpy(np.hstack(parts))


def _item_counters(dataset: Dataset) -> tuple[FeatureStore, list[CounterSpec]]:
    """A default model's store and item counters: of the main objective first."""
    store = default_store(dataset)
    return store, [each for each in store.spec.counters if each.keys == ("item",)]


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
