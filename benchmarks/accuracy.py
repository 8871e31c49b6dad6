"""The tables of docs/results.md. Finished runs are kept in a file, and not run again.

Usage: python benchmarks/accuracy.py --data DIR --out runs.jsonl [--tables headline paper ...]
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from logs import LOGS

import deeptimestream as dts
from deeptimestream.evaluation.metrics import summarise
from deeptimestream.evaluation.staleness import FrozenTest
from deeptimestream.evaluation.tables import TextTable
from deeptimestream.sampling.splits import TEST
from deeptimestream.scoring.scores import score_rows
from deeptimestream.storage.arrays import changes
from deeptimestream.units import DAY, WEEK

VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"dynamics": name} for name in ("none", "fixed-step", "simple", "neural", "jump")},
    "neural, no guide": {"dynamics": "neural", "guide_weight": 0},
    "none, time-free guide": {"dynamics": "none", "time_free_guide": True},
    "jump, no guide": {"guide_weight": 0},
    "jump, time-free guide": {"time_free_guide": True},
    "jump, no item stream": {"item_stream": False},
}
SILENCES = {"frozen": 0, "day": DAY, "month": 4 * WEEK, "year": 52 * WEEK}
BASES = ["dnn", "wide-deep", "pnn", "din", "dien"]  # the paper's
REAL = ["beauty-paper", "beauty", "beauty-concurrent", "ebnerd", "kuairand"]


class Grid(NamedTuple):
    logs: list[str]
    bases: list[str]
    variants: list[str]


TABLES = {
    "headline": Grid([*REAL, "simulated-rhythm"], ["din"], ["none", "jump"]),
    "top": Grid(["beauty", "yoochoose", "movielens", "tmall"], ["din"], ["jump"]),
    "transformer": Grid(["beauty", "yoochoose", "movielens"], ["transformer"], ["none", "jump"]),
    "slate": Grid(["ebnerd", "ebnerd-slate"], ["din"], ["jump"]),
    "paper": Grid(["beauty-paper"], BASES, ["none", "neural", "jump"]),
    "future": Grid(["beauty", "ebnerd"], BASES, ["none", "jump"]),
    "ablations": Grid(
        ["kuairand"], BASES, ["none", "fixed-step", "simple", "neural, no guide", "neural"]
    ),
    "controls": Grid(
        ["beauty-paper", "ebnerd"],
        ["din"],
        [v for v in VARIANTS if v not in ("fixed-step", "simple")],
    ),
}

Key = tuple[str, str, str, int]  # log, base, variant and seed


@lru_cache
def read(log: str, data: Path) -> dts.EventLog:
    return LOGS[log].read(data)


def run(key: Key, options: argparse.Namespace) -> dict[str, Any]:
    log, base, variant, seed = key
    if options.jobs > 1:
        torch.set_num_threads(1)
    settings = LOGS[log].protocol | VARIANTS[variant] | {"base": base, "seed": seed}
    model = dts.train(
        read(log, options.data), device=options.device, progress=False, refit=False, **settings
    )
    result = {"key": key, **model.metrics}
    if base == "din" and model.settings.has_test_period:
        dataset, since = model.dataset, model.record.held_out_from or 0
        live, (rows, label, *_) = FrozenTest.of(dataset, dataset.events(TEST), since)
        scores = score_rows(model.network, model.feature_store, live.rows)
        result["live"] = summarise(rows.user, label, scores)
        for name, silence in SILENCES.items():
            scores = score_rows(
                model.network, model.feature_store, rows._replace(time=rows.time + silence)
            )
            result[name] = summarise(rows.user, label, scores)
        # Each user's rows at one moment, which takes the drift of their click rate out of GAUC.
        first = np.maximum.accumulate(np.arange(len(label)) * changes(rows.user))
        at_once = live.rows._replace(time=live.rows.time[first], as_of=None)
        if not model.spec.slate:
            scores = score_rows(model.network, model.feature_store, at_once)
            result["at-once"] = summarise(rows.user, label, scores)
    return result


def table(grid: Grid, runs: dict[Key, Any], seeds: int, part: str, metric: str) -> TextTable:
    def cell(log: str, base: str, variant: str) -> str:
        found = [runs[log, base, variant, seed].get(part) for seed in range(seeds)]
        values = [figures[metric] for figures in found if figures and figures.get(metric)]
        return f"{np.mean(values):.4f} ± {np.std(values, ddof=seeds > 1):.4f}" if values else ""

    rows = [
        [f"{log}, {base}", *(cell(log, base, variant) for variant in grid.variants)]
        for log, base in product(grid.logs, grid.bases)
    ]
    return TextTable([f"{part} {metric}", *grid.variants], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="see logs.py")
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file of runs")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=["valid", "test", "live", "at-once", *SILENCES],
        default=["test"],
    )
    parser.add_argument("--metrics", nargs="+", default=["gauc", "auc", "log_loss"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="single-threaded runs at a time")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    options.out.touch()
    runs = {tuple(r["key"]): r for r in map(json.loads, options.out.read_text().splitlines())}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for grid in map(TABLES.__getitem__, options.tables):
            keys = [key for key in product(*grid, range(options.seeds)) if key not in runs]
            for result in pool.map(run, keys, [options] * len(keys)):
                runs[result["key"]] = result
                with options.out.open("a") as file:
                    print(json.dumps(result), file=file)
            for part, metric in product(options.parts, options.metrics):
                print(table(grid, runs, options.seeds, part, metric), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
