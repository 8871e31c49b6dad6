"""Several objectives, down-sampling, position bias and vectors: the figures in docs/results.md.

Usage: python benchmarks/shops.py [objectives weights position vectors] [--data DIR] [--seeds 3]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from logs import LOGS
from scipy.stats import spearmanr

import deeptimestream as dts
from deeptimestream.evaluation.metrics import calibration, gauc
from deeptimestream.evaluation.record import sections

Figures = dict[str, float]
LABELS = ["is_click", "long_view", "is_like"]


def trained(shop: dts.Shop, table: pa.Table, seed: int, **options: Any) -> dts.Model:
    log = dts.read_events(table, items=shop.items(), **options)
    return dts.train(log, seed=seed, refit=False, progress=False)


def objectives(seed: int, data: Path) -> Figures:
    """One model of KuaiRand's three labels against one each, which has the others as outcomes."""
    found = {"seconds, one model": 0.0, "seconds, three models": 0.0}
    for labels in LABELS, *([label] for label in LABELS):
        outcomes = ["play_time_ms", *(name for name in LABELS if name not in labels)]
        options = LOGS["kuairand"].options | {"label_col": labels, "outcome": outcomes}
        kind, started = "one model" if len(labels) > 1 else "three models", time.perf_counter()
        model = dts.train(
            dts.read_events(data / "kuairand", **options), seed=seed, refit=False, progress=False
        )
        found[f"seconds, {kind}"] += time.perf_counter() - started
        figures = sections(model.metrics["test"])
        for label, section in zip(labels, ["", *labels[1:]], strict=True):
            found |= {f"{label} {m}, {kind}": figures[section][m] for m in ("auc", "log_loss")}
    return found


def weights(seed: int, data: Path) -> Figures:
    """Predicted over actual clicks on all of the newest tenth, after training on a 1:10 sample."""
    base = dts.simulate(events=400_000, impressions=True, seed=seed)
    shop, newer = dts.Shop(base, keep_negatives=0.1), dts.Shop(base).table()[-40_000:]
    older = shop.table().filter(pc.field("timestamp") < newer["timestamp"][0])
    return {
        name: calibration(newer["label"], trained(shop, older, seed, **o).predict(newer, newer))
        for name, o in (("with weights", shop.options), ("without", {}))
    }


def position(seed: int, data: Path) -> Figures:
    """The rank correlation of items' mean scores with their true click rates in one position."""
    flat = {"rhythm": 0, "drift": 0, "trends": 0, "item_skew": 0.5}
    base = dts.simulate(items=100, events=200_000, impressions=True, seed=seed, **flat)
    shop, found = dts.Shop(base, position_bias=1), {}
    for name, options in ("with positions", shop.options), ("without", {}):
        model = trained(shop, shop.table(), seed, **options)
        scores = [[score for _, score in sorted(model.rank(f"u{n}", top=100))] for n in range(50)]
        truth = base.probability(0, np.arange(100), model.newest_event)
        found[name] = spearmanr(np.mean(scores, axis=0), truth).statistic
    return found


def vectors(seed: int, data: Path) -> Figures:
    """GAUC among a fifth of the items, which have a vector and no event."""
    base = dts.simulate(2_000, 800, 16, events=100_000, trends=0, seed=seed)
    shop, new = dts.Shop(base, vector_size=64), np.arange(0, 800, 5)
    table = shop.table().filter(~pc.field("item_id").isin(base.catalogue.ids.take(new)))
    model = trained(shop, table, seed)
    user, item = np.repeat(np.arange(500), len(new)), np.tile(new, 500)
    now = np.full(len(user), model.newest_event + 1)
    rows = {"user_id": base.people.ids.take(user), "item_id": base.catalogue.ids.take(item)}
    truth = base.probability(user, item, now)
    label = np.random.default_rng(seed).random(len(truth)) < truth / truth.max()
    scores = {"model": model.predict(rows | {"timestamp": now}), "true probabilities": truth}
    return {name: gauc(user, label, each) for name, each in scores.items()}


def main() -> None:
    parts: dict[str, Callable[[int, Path], Figures]] = {
        each.__name__: each for each in (objectives, weights, position, vectors)
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, default=Path(), help="see logs.py")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for part in map(parts.__getitem__, options.parts):
        runs = [part(seed, options.data) for seed in range(options.seeds)]
        print(part.__doc__)
        for name in sorted(runs[0]):
            values = [run[name] for run in runs]
            print(f"  {name:<36}{np.mean(values):.4f}, from {min(values):.4f} to {max(values):.4f}")


if __name__ == "__main__":
    main()
