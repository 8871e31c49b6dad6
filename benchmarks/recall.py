"""Recall@K of ranking the whole catalogue, against recent popularity, on the test period.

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


def sample_clicks(dataset: Dataset, part: int, count: int) -> Array:
    events = dataset.events(part)
    if dataset.label is not None:  # an item's first impression has no catalogue to be found in
        is_known = dataset.time[events] > dataset.first_seen[dataset.item[events]]
        events = events[is_known & (dataset.label[events] == 1)]
    return np.random.default_rng(0).permutation(events)[:count]


def hits(dataset: Dataset, ranker: Baseline, clicks: Array, top: int) -> Array:
    """For each click, the chance that its item is in the top, if ties are broken at random."""
    found = []
    for click in clicks:
        items = np.flatnonzero(dataset.first_seen < dataset.time[click])
        same = np.full(len(items), click)
        context = None if dataset.context is None else dataset.context.take(dataset.order[same])
        scores = ranker.score(Candidates(dataset.user[same], items, dataset.time[same], context))
        clicked = scores[np.searchsorted(items, dataset.item[click])]
        found.append((top - (scores > clicked).sum()) / (scores == clicked).sum())
    return np.clip(found, 0, 1)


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

    # Popularity gets the time scale that is best at this very task, on the validation period.
    dataset = model.dataset
    valid, test = (sample_clicks(dataset, part, options.clicks) for part in (VALID, TEST))
    scales = [popularity(dataset, mode) for mode in recent_modes(dataset)]
    recent = max(scales, key=lambda ranker: hits(dataset, ranker, valid, top).mean())
    ours = Baseline(
        "model", lambda rows: score_rows(model.network, model.feature_store, rows), True
    )

    found = {ranker.name: hits(dataset, ranker, test, top) for ranker in (ours, recent)}
    found["difference"] = found[ours.name] - found[recent.name]
    results = {
        name: {"recall": each.mean(), "standard_error": each.std() / len(each) ** 0.5}
        for name, each in found.items()
    }
    rows = [[name, *(f"{value:.4f}" for value in each.values())] for name, each in results.items()]
    print(TextTable([f"{len(test):,} test clicks", f"Recall@{top}", "standard error"], rows))
    if options.out:
        head = {"log": options.log, "top": top, "clicks": len(test)}
        options.out.write_text(json.dumps(head | {"results": results}, indent=2))


if __name__ == "__main__":
    main()
