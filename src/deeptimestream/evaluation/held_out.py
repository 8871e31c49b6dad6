"""A model's figures on events that it has not learned: for each objective, and for new items."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from deeptimestream.evaluation.metrics import deciding_metric, summarise
from deeptimestream.evaluation.record import (
    FIGURES,
    NEW_ITEMS,
    WITH_POSITION,
    Metrics,
    sections,
    under,
)
from deeptimestream.evaluation.slices import clicked_items
from deeptimestream.evaluation.staleness import frozen_at
from deeptimestream.features.counter import NEVER
from deeptimestream.nn.network import Network
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset, too_few
from deeptimestream.sampling.splits import TEST
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for

Score = Callable[[Candidates], Array]  # [rows, objectives]


def measure(samples: Samples, scores: Array, all_clicks: int = 0) -> Metrics:
    return summarise(samples.rows.user, samples.label, scores, all_clicks, samples.weight)


def _if_enough(samples: Samples, scores: Array, all_clicks: int = 0) -> Metrics:
    """With too few clicks to judge by, only the counts."""
    metrics = measure(samples, scores, all_clicks)
    return metrics | dict.fromkeys(FIGURES) if too_few(samples.label) else metrics


@dataclass(frozen=True)
class HeldOut:
    dataset: Dataset
    by_objective: list[Samples]  # impressions are the same rows for all
    all_clicks: list[int]

    @classmethod
    def of_part(cls, dataset: Dataset, part: int) -> "HeldOut":
        """Raises if the main objective has too few clicks."""
        held_out = cls._of(dataset, dataset.events(part), dataset.part == part, part)
        dataset.check_held_out(held_out.samples, part)
        return held_out

    @classmethod
    def among(cls, dataset: Dataset, chosen: Array, frozen_from: int = NEVER) -> "HeldOut":
        """The samples in the mask `chosen`. See `FrozenTest` for what freezing does."""
        events = dataset.store.where(np.logical_and, chosen, dataset.is_sample)
        return cls._of(dataset, events, chosen, TEST, frozen_from)

    @classmethod
    def _of(
        cls, dataset: Dataset, events: Array, chosen: Array, part: int, frozen_from: int = NEVER
    ) -> "HeldOut":
        found: list[Samples] = []
        for number in range(len(dataset.log.schema.objectives)):
            if found and dataset.label is not None and (bits := found[0].bits) is not None:
                found.append(found[0]._replace(label=bits >> number & 1))
                continue
            own = dataset.of_objective(events, number)
            samples = dataset.samples(own, part, store=dataset.store, catalogue_at=frozen_from)
            if frozen_from != NEVER:
                samples = samples._replace(rows=frozen_at(samples.rows, frozen_from))
            found.append(samples)
        return cls(dataset, found, [dataset.clicks_among(chosen, n) for n in range(len(found))])

    @property
    def samples(self) -> Samples:
        return self.by_objective[0]

    def evaluate(
        self, network: Network, score: Score, is_new: Array | None = None
    ) -> tuple[Metrics, Array]:
        """The metrics, and each objective's scores of `samples`. `is_new` is a mask of items."""
        samples, scores = self.samples, score(self.samples.rows)
        if not np.isfinite(scores.sum()):
            raise FloatingPointError("Some scores are NaN, so the rows cannot be ranked.")
        figures = []
        for number, (each, clicks) in enumerate(
            zip(self.by_objective, self.all_clicks, strict=True)
        ):
            own = (scores if each.rows is samples.rows else score(each.rows))[:, number]
            figures.append(_if_enough(each, own, clicks))
            if network.position_bias is not None and each.position is not None:
                shown = _as_shown(network, own, each.position, number)
                figures[-1] |= under(WITH_POSITION, _if_enough(each, shown))
        metrics = figures[0]
        for name, other in zip(self.dataset.log.schema.objectives[1:], figures[1:], strict=True):
            metrics |= under(name, other)
        if is_new is not None:
            rows = np.flatnonzero(is_new[clicked_items(self.dataset, samples)])
            if not too_few(samples.label[rows]):
                metrics |= under(NEW_ITEMS, measure(samples.take(rows), scores[rows, 0]))
        return metrics, scores

    def predictions(self, scores: Array) -> pa.Table:
        """As in test_predictions.parquet."""
        log, samples, rows = self.dataset.log, self.samples, self.samples.rows
        columns = {"label": samples.label, "score": scores[:, 0]}
        columns |= {} if samples.weight is None else {"weight": samples.weight}
        for number, name in enumerate(log.schema.objectives if scores.shape[1] > 1 else ()):
            if self.dataset.label is not None:
                columns[f"label_{name}"] = self.by_objective[number].label.view(np.int8)
            columns[f"score_{name}"] = scores[:, number]

        def batch(block: slice) -> pa.RecordBatch:
            ids = {
                "user_id": log.user_ids.take(np.maximum(rows.user[block], 0)),  # see `visitors`
                "item_id": log.item_ids.take(rows.item[block]),
                "timestamp": pa.array(rows.time[block], pa.timestamp("us", tz="UTC")),
            }
            return pa.record_batch(ids | {name: column[block] for name, column in columns.items()})

        store = store_for(len(scores))
        return store.table(batch(slice(0)).schema, map(batch, store.blocks(len(scores))))


@torch.inference_mode()
def _as_shown(network: Network, scores: Array, position: Array, objective: int) -> Array:
    assert network.position_bias is not None
    bias = network.position_bias(torch.tensor(position, device=network.device))[:, objective]
    bias -= network.calibration.shift[objective]  # which is for rows with no position
    return (torch.tensor(scores).logit() + bias.cpu()).sigmoid().numpy()


def merit(metrics: Metrics, labelled: bool) -> float:
    """What chooses among models, and of which more is better. Objectives count by relative change.

    Positions count too. Without them, a model that takes a good place for a good item would win.
    """
    name, sign = deciding_metric(labelled)
    parts = sections(metrics)
    placed = [each for section, each in parts.items() if section.endswith(WITH_POSITION)]
    values = [each[name] for each in placed or parts.values()]
    if values[0] is None:
        return -np.inf
    return sign * float(np.log([max(value, 1e-12) for value in values if value is not None]).mean())


def unseen_items(dataset: Dataset) -> Array:
    """A mask of the items that have no embedding of their own."""
    return dataset.entities.bags["item_id"].take(np.arange(len(dataset.log.item_ids))).rows == 0
