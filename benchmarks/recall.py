"""Recall@K and NDCG@K over the whole catalogue, against two baselines, on the test period.

Usage: python benchmarks/recall.py beauty --data DIR [--clicks 2000] [--out recall.json]

For each sampled test click, every item with an earlier event is scored at the click's time, as
`dts rank` does. No item is filtered out, not even one that the user has clicked before. Clicks that
are a user's first or an item's first are not test rows, and are not sampled.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from logs import LOGS, add_log_arguments

import deeptimestream as dts
from deeptimestream.evaluation.baselines import Baseline, popularity, recent_modes
from deeptimestream.evaluation.tables import TextTable
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST, VALID
from deeptimestream.scoring.scores import score_rows
from deeptimestream.storage.arrays import Array
from deeptimestream.units import DAY


def sample_clicks(dataset: Dataset, part: int, count: int) -> Array:
    events = dataset.of_objective(dataset.events(part))
    if dataset.label is not None:  # an item's first impression has no catalogue to be found in
        is_known = dataset.time[events] > dataset.first_seen[dataset.item[events]]
        events = events[is_known & (dataset.label[events] == 1)]
    return np.random.default_rng(0).permutation(events)[:count]


def hits(dataset: Dataset, ranker: Baseline, clicks: Array, top: int) -> Array:
    """[clicks, 2]: each click's expected recall and NDCG, if ties are broken at random."""
    found, gains = [], np.column_stack([np.ones(top), 1 / np.log2(2 + np.arange(top))])
    for click in clicks:
        items = np.flatnonzero(dataset.first_seen < dataset.time[click])
        same = np.full(len(items), click)
        context = None if dataset.context is None else dataset.context.take(dataset.order[same])
        scores = ranker.score(Candidates(dataset.user[same], items, dataset.time[same], context))
        clicked = scores[np.searchsorted(items, dataset.item[click])]
        above, tied = (scores > clicked).sum(), (scores == clicked).sum()
        found.append(gains[above : above + tied].sum(axis=0) / tied)
    return np.array(found)


def own_items(dataset: Dataset, days: float) -> Baseline:
    """The user's own events on each item, decaying at this time scale."""
    events = dataset.segment.clicks

    def score(rows: Candidates) -> Array:
        own = slice(*np.concatenate(events.windows(rows.user[:1], rows.time[:1])))
        decayed = np.exp((events.time[own] - rows.time[0]) / (days * DAY))
        return np.bincount(events.item[own], decayed, len(dataset.first_seen))[rows.item]

    return Baseline(f"own items ({days:g} days)", score, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_log_arguments(parser)
    parser.add_argument("--model", type=Path, help="a model trained on this log; else one is made")
    parser.add_argument("--clicks", type=int, default=2_000, help="test clicks to sample")
    parser.add_argument("--top", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="seed of the model, if one is trained")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="a JSON file to write")
    options = parser.parse_args()

    named, top = LOGS[options.log], options.top
    if not dts.Settings.of(**named.protocol).has_test_period:
        parser.error(f"{options.log} has no test period: choose a log that is split by time")
    if options.model:
        model = dts.load(options.model, options.device)
    else:
        log = named.read(options.data)
        model = dts.train(log, seed=options.seed, device=options.device, **named.protocol)
    if model.record.held_out_from is None or not model.settings.has_test_period:
        parser.error("this model has learned from the test period: train one without --refit")

    # A baseline gets the time scale that is best at this very task, on the validation period.
    dataset = model.dataset
    valid, test = (sample_clicks(dataset, part, options.clicks) for part in (VALID, TEST))
    baselines = [
        max(scales, key=lambda ranker: hits(dataset, ranker, valid, top)[:, 1].mean())
        for scales in (
            [popularity(dataset, mode) for mode in recent_modes(dataset)],
            [own_items(dataset, days) for days in (0.01, 0.25, 1.5, 7, 30, 365)],
        )
    ]
    ours = Baseline(
        "model", lambda rows: score_rows(model.network, model.feature_store, rows), True
    )

    found = {ranker.name: hits(dataset, ranker, test, top) for ranker in (ours, *baselines)}
    found |= {f"model - {each.name}": found[ours.name] - found[each.name] for each in baselines}
    header = [f"Recall@{top}", f"NDCG@{top}", "its standard error"]
    results = {
        name: dict(zip(header, [*each.mean(0), each[:, 1].std() / len(each) ** 0.5], strict=True))
        for name, each in found.items()
    }
    rows = [[name, *(f"{value:.4f}" for value in each.values())] for name, each in results.items()]
    print(TextTable([f"{len(test):,} test clicks", *header], rows))
    if options.out:
        head = {"log": options.log, "top": top, "clicks": len(test)}
        options.out.write_text(json.dumps(head | {"results": results}, indent=2))


if __name__ == "__main__":
    main()
