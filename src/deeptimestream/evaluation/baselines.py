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
from deeptimestream.features.count_features import FEATURES, write_features
from deeptimestream.features.counter import NO_SUBKEY, Reading
from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.ops.modes import DEFAULT_MODES
from deeptimestream.sampling.batches import Candidates
from deeptimestream.sampling.dataset import Dataset, Samples
from deeptimestream.sampling.splits import TRAIN, VALID
from deeptimestream.storage.arrays import Array
from deeptimestream.units import DAY, HOUR, MINUTE, SECOND

EVENTS = 200_000  # the most that a reference learns from, or is tuned on
CHUNK = 1 << 18  # rows counted at a time
FOR_EVER = DEFAULT_MODES.decays - 1  # the mode that never decays
RECENT_MODES = range(FOR_EVER)
FADED = math.exp(10 - EXP_LIMIT)  # decay bottoms out near here, so the order below is noise
HIDDEN, EPOCHS, PATIENCE = 32, 30, 3


class Baseline(NamedTuple):
    name: str
    score: Callable[[Candidates], Array]
    is_probability: bool


def baselines(dataset: Dataset) -> list[Baseline]:
    return [overall_popularity(dataset), recent_popularity(dataset), item_counts_model(dataset)]


def overall_popularity(dataset: Dataset) -> Baseline:
    """The item's clicks so far. Rounding keeps equal counts tied."""
    return Baseline(
        "overall popularity", lambda rows: _clicks(dataset, rows, FOR_EVER).round(), False
    )


def recent_popularity(dataset: Dataset) -> Baseline:
    """The item's clicks, decaying at the time scale that ranks the validation rows best."""
    rows, label = _some(dataset, VALID)
    by_scale = _clicks(dataset, rows, list(RECENT_MODES)).T
    merits = [(gauc(rows.user, label, score) or 0, auc(label, score) or 0) for score in by_scale]
    return popularity(dataset, RECENT_MODES[merits.index(max(merits))])


def popularity(dataset: Dataset, mode: int) -> Baseline:
    """The item's clicks, decaying at `DEFAULT_MODES.time_scales[mode]`."""
    name = f"recent popularity ({_duration(DEFAULT_MODES.time_scales[mode])})"
    return Baseline(name, lambda rows: _clicks(dataset, rows, mode), False)


def item_counts_model(dataset: Dataset) -> Baseline:
    """A small network on what `jump` knows of the item's traffic: its counts and its age."""
    train, valid = (
        (_features(dataset, rows), torch.from_numpy(label).float())
        for rows, label in (_some(dataset, TRAIN), _some(dataset, VALID))
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = _fit(*train, *valid).requires_grad_(False)

    def score(rows: Candidates) -> Array:
        logits = [network(_features(dataset, chunk)) for chunk in _chunks(rows)]
        return torch.cat(logits).double().sigmoid().numpy()

    return Baseline("item counts, learned", score, True)


def _fit(features: Tensor, label: Tensor, valid: Tensor, valid_label: Tensor) -> nn.Module:
    network = nn.Sequential(
        nn.Linear(features.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1), nn.Flatten(0)
    )
    optimiser = torch.optim.Adam(network.parameters(), 0.005, fused=True)
    best, best_loss, best_epoch = network, math.inf, 0
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(label)).split(min(max(len(label) // 64, 128), 1024)):
            optimiser.zero_grad()
            binary_cross_entropy_with_logits(network(features[batch]), label[batch]).backward()
            optimiser.step()
        loss = binary_cross_entropy_with_logits(network(valid), valid_label).item()
        if loss < best_loss:
            best, best_loss, best_epoch = copy.deepcopy(network), loss, epoch
        elif epoch - best_epoch >= PATIENCE:
            break
    return best


def _some(dataset: Dataset, part: int) -> Samples:
    events = dataset.events(part)
    return dataset.samples(events[sample_rows(len(events), EVENTS)], part)


def _chunks(rows: Candidates) -> Iterator[Candidates]:
    size = len(rows.user)
    return map(rows.take, np.split(np.arange(size), range(CHUNK, size, CHUNK)))


def _clicks(dataset: Dataset, rows: Candidates, modes: int | list[int]) -> Array:
    sums = (next(_readings(dataset, chunk)).sums[:, modes] for chunk in _chunks(rows))
    return np.concatenate([np.where(each < FADED, 0, each) for each in sums])


def _features(dataset: Dataset, rows: Candidates) -> Tensor:
    readings = list(_readings(dataset, rows))
    features = np.zeros((len(rows.user), FEATURES * len(readings)), dtype=np.float32)
    for number, reading in enumerate(readings):
        write_features(reading, _now(rows), rows.time, features, number * FEATURES)
    return torch.from_numpy(features)


def _readings(dataset: Dataset, rows: Candidates) -> Iterator[Reading]:
    """Each item's clicks, and then its impressions if the log has any."""
    now, delay = _now(rows), round(dataset.settings.feedback_delay * SECOND)
    clicks_before = np.minimum(now, rows.time - delay)
    for events, before in ((dataset.segment.clicks, clicks_before), (dataset.segment.shown, now)):
        if events is not None:
            reading = Reading.empty(len(now))
            events.by_item.read(rows.item, NO_SUBKEY, before, now, reading)
            yield reading


def _now(rows: Candidates) -> Array:
    """Frozen counts stay as they were, rather than decay to nothing."""
    return rows.time if rows.as_of is None else rows.as_of


def _duration(time: float) -> str:
    units = {"days": DAY, "h": HOUR, "min": MINUTE, "s": SECOND}
    return next(f"{time // unit:.0f} {name}" for name, unit in units.items() if not time % unit)
