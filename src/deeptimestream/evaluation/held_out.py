"""A model's figures on events that it has not learned: for each objective, and for new items."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from deeptimestream.evaluation.catalogue import CatalogueRanking
from deeptimestream.evaluation.metrics import request_metrics, summarise
from deeptimestream.evaluation.record import (
    FIGURES,
    NEW_ITEMS,
    WITH_POSITION,
    Metrics,
    Staleness,
    under,
)
from deeptimestream.evaluation.slices import clicked_items, sample_rows
from deeptimestream.evaluation.staleness import FrozenTest, frozen_at
from deeptimestream.features.counter import NEVER
from deeptimestream.log.attributes import SHOWN
from deeptimestream.nn.network import Network
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset, too_few
from deeptimestream.sampling.splits import TEST
from deeptimestream.scoring.scores import score_rows
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for
from deeptimestream.storage.lazy import lazy

Score = Callable[[Candidates], Array]  # [rows, objectives]
_EVENTS_RESCORED = 8_192  # the most, with live counts and with frozen ones


def measure(samples: Samples, scores: Array, all_clicks: int = 0) -> Metrics:
    rows, label, weight, *_ = samples
    metrics = summarise(rows.user, label, scores, all_clicks, weight)
    if rows.phase == SHOWN:  # as only impressions are
        metrics |= request_metrics(rows.requests(), label, scores, weight)
    return metrics


def _if_enough(samples: Samples, scores: Array, all_clicks: int = 0) -> Metrics:
    """With too few clicks to judge by, only the counts."""
    metrics = measure(samples, scores, all_clicks)
    return metrics | dict.fromkeys(metrics.keys() & FIGURES) if too_few(samples.label) else metrics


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

    @lazy
    def rankings(self) -> list[CatalogueRanking | None]:
        """For each objective that has sampled negatives, and enough clicks."""
        return [
            None
            if self.dataset.label is not None or too_few(each.label)
            else CatalogueRanking.of(self.dataset, each)
            for each in self.by_objective
        ]

    def scores(self, score: Score) -> Array:
        """Each objective's, of `samples`."""
        scores = score(self.samples.rows)
        if not np.isfinite(scores.sum()):
            raise FloatingPointError("Some scores are NaN, so the rows cannot be ranked.")
        return scores

    def evaluate(
        self,
        network: Network,
        score: Score,
        is_new: Array | None = None,
        quick: bool = False,
        scores: Array | None = None,
    ) -> tuple[Metrics, Array]:
        """The metrics, and the `scores`, which a caller may bring. `is_new` is a mask of items.

        If `quick`, clicks are ranked against a shortlist, and not against the catalogue.
        """
        samples, scores = self.samples, self.scores(score) if scores is None else scores
        figures = []
        for number, (each, clicks) in enumerate(
            zip(self.by_objective, self.all_clicks, strict=True)
        ):
            own = (scores if each.rows is samples.rows else score(each.rows))[:, number]
            figures.append(_if_enough(each, own, clicks))
            if ranking := self.rankings[number]:
                ranked = ranking.shortlist_metrics if quick else ranking.metrics
                figures[-1] |= ranked(partial(_column, score, number))
            if network.position_bias is not None and each.position is not None:
                shown = _as_shown(network, own, each.position, number)
                figures[-1] |= under(WITH_POSITION, _if_enough(each, shown))
        metrics = figures[0]
        for name, other in zip(self.dataset.log.schema.objectives[1:], figures[1:], strict=True):
            metrics |= under(name, other)
        if is_new is not None:
            rows = np.flatnonzero(is_new[clicked_items(self.dataset, samples)])
            if not too_few(samples.label[rows]):
                new = samples.take(rows)
                figures_of_new = summarise(new.rows.user, new.label, scores[rows, 0], 0, new.weight)
                metrics |= under(NEW_ITEMS, figures_of_new)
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


def _column(score: Score, objective: int, rows: Candidates) -> Array:
    return score(rows)[:, objective]


@torch.inference_mode()
def _as_shown(network: Network, scores: Array, position: Array, objective: int) -> Array:
    assert network.position_bias is not None
    bias = network.position_bias(torch.tensor(position, device=network.device))[:, objective]
    bias -= network.calibration.shift[objective]  # which is for rows with no position
    return (torch.tensor(scores).logit() + bias.cpu()).sigmoid().numpy()


def unseen_items(dataset: Dataset) -> Array:
    """A mask of the items that have no embedding of their own."""
    return dataset.entities.bags["item_id"].take(np.arange(len(dataset.log.item_ids))).rows == 0


def staleness(network: Network, dataset: Dataset, since: int) -> Staleness:
    """Of a network that has learned no event from `since` on."""
    events = dataset.of_objective(np.flatnonzero((dataset.time >= since) & dataset.is_sample))
    chosen = events[sample_rows(len(events), _EVENTS_RESCORED)]
    if network.spec.slate:
        chosen = events[np.isin(dataset.moments(events), dataset.moments(chosen))]
    live, frozen = (
        measure(samples, score_rows(network, dataset.feature_store(network.spec), samples.rows))
        for samples in FrozenTest.of(dataset, chosen, since)
    )
    return Staleness(
        since=since, live=live, frozen=frozen, events=len(chosen), of_events=len(events)
    )
