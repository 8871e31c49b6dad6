"""Train the rivals to convergence, and test them on exactly our test rows.

Usage: python benchmarks/rivals.py beauty-paper --data DIR --seeds 3 --out rivals.json

Like our models, they stop early on our validation rows: by AUC, or on impressions by log loss.
SASRec goes by NDCG@10, as do the choices of its settings and of the kind of co-visitation.
Test figures are recorded for every epoch, but never choose one.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import sasrec
from logs import LOGS, add_log_arguments
from peers import DeepCTR, Encoder

from deeptimestream.evaluation.baselines import baselines
from deeptimestream.evaluation.choice import signed
from deeptimestream.evaluation.held_out import HeldOut
from deeptimestream.evaluation.held_out import measure as measure_samples
from deeptimestream.evaluation.metrics import summarise
from deeptimestream.evaluation.slices import mean
from deeptimestream.evaluation.staleness import frozen_at
from deeptimestream.evaluation.tables import METRIC_NAMES, ROW_FIGURES, TextTable, metric_cells
from deeptimestream.features.store import FeatureStore
from deeptimestream.sampling.batches import read_features
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.hard_negatives import HardNegatives
from deeptimestream.sampling.sampler import NEGATIVES
from deeptimestream.sampling.splits import TEST, TRAIN, VALID
from deeptimestream.storage.arrays import Array
from deeptimestream.training.start import spec_for

Result = dict[str, Any]

CHUNK = 2048  # rows scored at a time
FEW_VALUES = 1_000  # trees overfit on fields with more, such as ids
TREE_PATIENCE = 50
TREES = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 63,
    "min_data_in_leaf": 100,
    "feature_fraction": 0.8,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "verbosity": -1,
}


def in_chunks(function: Callable[[Candidates], Array], rows: Candidates) -> Array:
    blocks = rows.blocks(range(0, len(rows.user), CHUNK), whole_requests=True)
    return np.concatenate([function(rows.take(np.arange(b.start, b.stop))) for b in blocks])


def measure(score: Callable[[Candidates], Array], samples: Samples) -> Result:
    return summarise(samples.rows.user, samples.label, in_chunks(score, samples.rows))


@cache
def held_out(dataset: Dataset, part: int) -> HeldOut:
    return HeldOut.of_part(dataset, part)


def tested(score: Callable[[Candidates], Array], dataset: Dataset) -> Result:
    """With the figures of whole lists too."""
    test = held_out(dataset, TEST)
    figures = measure_samples(test.samples, in_chunks(score, test.samples.rows))
    if (ranking := test.rankings[0]) and dataset.settings.ranks_catalogue:
        figures |= ranking.metrics(score)
    return {"test": figures}


def covisitation(dataset: Dataset, seed: int, options: argparse.Namespace) -> Result:
    """The baseline of `dts compare`. It has no seed."""
    score = next(b for b in baselines(held_out(dataset, VALID)) if b.name == "co-visitation").score
    return tested(lambda rows: np.tanh(score(rows) / 100), dataset) | {
        "seconds": 0,
        "converged": True,
    }


@cache
def tuned_sasrec(dataset: Dataset, seed: int) -> Result:
    valid = held_out(dataset, VALID).rankings[0]
    runs = [sasrec.train(dataset, valid, tuning, seed) for tuning in sasrec.GRID]
    return max(runs, key=lambda run: run["ndcg"])


def self_attention(dataset: Dataset, seed: int, options: argparse.Namespace) -> Result:
    """Its settings are those that were best with the first seed."""
    run = dict(tuned_sasrec(dataset, options.first_seed))
    if seed != options.first_seed:
        tuning = sasrec.Tuning(run["dropout"], run["recency"])
        run = sasrec.train(dataset, held_out(dataset, VALID).rankings[0], tuning, seed)
    return tested(run.pop("score"), dataset) | run


def within_requests(counts: Array, request: Array) -> list[Array]:
    """The request's size, and each count's distance from the mean and rank within it."""
    size = np.bincount(request)[request]
    means = np.column_stack([np.bincount(request, each)[request] for each in counts.T])
    ranks = pl.DataFrame(counts).select(pl.all().rank().over(pl.Series(request))).to_numpy()
    return [size, counts - means / size[:, None], ranks]


def training_rows(dataset: Dataset, store: FeatureStore, seed: int) -> tuple[Samples, Array | None]:
    """With our own mixture of negatives, if we would use it, and their logits' offsets."""
    events, random = dataset.events(TRAIN), np.random.default_rng(seed)
    if dataset.label is not None or not dataset.settings.ranks_catalogue:
        return dataset.samples(events, TRAIN, seed=seed), None
    samples = dataset.samples(events, TRAIN, NEGATIVES, seed)
    proposal = HardNegatives(dataset, store, events, NEGATIVES).for_rows(
        samples.rows, samples.rows.time
    )
    samples, kept = proposal.applied(samples, random)
    sums = in_chunks(lambda rows: read_features(store, rows).counts.pair_sums, samples.rows)
    return samples, proposal.offsets(kept, samples.rows.item, sums)[:, 0]


def deepctr(base: str, dataset: Dataset, seed: int, options: argparse.Namespace) -> Result:
    """`seconds` is the time in its steps alone: making its batches is not held against it."""
    peer = DeepCTR(base, Encoder(dataset), options.device, seed, options.learning_rate)
    parts = {"valid": dataset.held_out(VALID), "test": dataset.held_out(TEST)}
    random, events = np.random.default_rng(seed), dataset.events(TRAIN)
    metric = "auc" if dataset.label is None else "log_loss"

    curve: list[Result] = []
    seconds = 0.0
    for epoch in range(1, options.epochs + 1):
        rows, label, *_ = dataset.samples(events, TRAIN, seed=int(random.integers(2**62)))
        steps = -(-len(label) // options.batch_size)
        for index in np.array_split(random.permutation(len(label)), steps):
            batch, target = peer.batch(rows.take(index)), peer.tensor(label[index])
            started = time.perf_counter()
            peer.step(batch, target).item()  # waits for a GPU, as the library's own loop does
            seconds += time.perf_counter() - started
        figures = {
            part: measure(lambda rows: peer.scores(peer.batch(rows)), samples)
            for part, samples in parts.items()
        }
        curve.append({"epoch": epoch, "seconds": seconds} | figures)
        print(f"{base}, epoch {epoch}: validation", figures["valid"], file=sys.stderr)
        best = max(curve, key=lambda each: signed(each["valid"], metric))
        if converged := epoch - best["epoch"] >= options.patience:
            break
    return best | {"converged": converged, "curve": curve}


def boosted_trees(dataset: Dataset, seed: int, options: argparse.Namespace) -> Result:
    """LightGBM, on the counts that `jump` sees and on the fields with few values. Always on CPU."""
    import lightgbm

    encoder = Encoder(dataset)
    store = dataset.feature_store(spec_for(dataset, dataset.settings))
    fields = [n for n, size in encoder.sizes.items() if size <= FEW_VALUES and n != "item_id_0"]
    kinds = [field.kind for each in dataset.vocabularies.values() for field in each.fields]
    kind = dict(zip(encoder.sizes, kinds, strict=True))

    def features(rows: Candidates) -> Array:
        batch, ids = read_features(store, rows), encoder.fields(rows)
        assert batch.counts is not None
        counts = batch.counts.candidate, batch.counts.query[batch.query]
        if dataset.settings.slate:
            counts += tuple(within_requests(batch.counts.candidate, rows.requests()))
        return np.column_stack([*(ids[name] for name in fields), *counts]).astype(np.float32)

    valid, test = dataset.held_out(VALID), dataset.held_out(TEST)
    categorical = [place for place, name in enumerate(fields) if kind[name] != "numeric"]
    training, validation = (
        lightgbm.Dataset(
            in_chunks(features, part.rows),
            part.label,
            init_score=offset,
            categorical_feature=categorical,
        )
        for part, offset in (training_rows(dataset, store, seed), (valid, None))
    )
    started = time.perf_counter()
    trees = lightgbm.train(
        TREES | {"seed": seed, "metric": "auc" if dataset.label is None else "binary_logloss"},
        training,
        num_boost_round=options.trees,
        valid_sets=[validation],
        callbacks=[lightgbm.early_stopping(TREE_PATIENCE, verbose=False)],
    )
    result = {"trees": trees.best_iteration, "seconds": time.perf_counter() - started}
    result["converged"] = trees.best_iteration + TREE_PATIENCE <= options.trees

    def score(rows: Candidates) -> Array:
        return np.asarray(trees.predict(features(rows)))

    parts = {"valid": valid}
    if dataset.settings.has_test_period:
        since = dataset.time[dataset.part == TEST].min()
        parts["frozen"] = Samples(frozen_at(test.rows, since), test.label)
    return result | tested(score, dataset) | {name: measure(score, p) for name, p in parts.items()}


RIVALS: dict[str, Callable[[Dataset, int, argparse.Namespace], Result]] = {
    "lightgbm": boosted_trees,
    "co-visitation": covisitation,
    "sasrec": self_attention,
    "deepctr-din": partial(deepctr, "din"),
    "deepctr-dien": partial(deepctr, "dien"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_log_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, help="by default, all that apply")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=30, help="the most that DeepCTR gets")
    parser.add_argument("--patience", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=0.001)
    parser.add_argument("--max-history", type=int, default=100)
    parser.add_argument("--trees", type=int, default=3_000, help="the most that LightGBM gets")
    options = parser.parse_args()
    if min(options.seeds, options.epochs, options.trees, options.batch_size) < 1:
        parser.error("--seeds, --epochs, --trees and --batch-size must be at least 1")

    dataset = LOGS[options.log].dataset(options.data, max_history=options.max_history)
    ranks = dataset.label is None and dataset.settings.ranks_catalogue
    if not ranks and "sasrec" in (options.rivals or ()):
        parser.error("sasrec needs a log of clicks, and the default protocol")
    options.rivals = options.rivals or [name for name in RIVALS if ranks or name != "sasrec"]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    given = {name: value for name, value in vars(options).items() if name not in ("data", "out")}
    results: dict[str, list[Result]] = {name: [] for name in options.rivals}
    for name, runs in results.items():
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            runs.append({"seed": seed} | RIVALS[name](dataset, seed, options))
            options.out.write_text(json.dumps({"options": given, "results": results}, indent=2))

    names = [*ROW_FIGURES, *(["ndcg_at_10"] if ranks else ["calibration", "request_auc"])]
    rows = [
        [
            name,
            *metric_cells({n: mean([run["test"].get(n) for run in runs]) for n in names}, names),
            f"{np.mean([run['seconds'] for run in runs]):,.1f} s",
            f"{sum(run['converged'] for run in runs)} of {len(runs)}",
        ]
        for name, runs in results.items()
    ]
    print(TextTable([options.log, *map(METRIC_NAMES.get, names), "training", "converged"], rows))


if __name__ == "__main__":
    main()
