"""Everything but training that a user waits for, on a simulated log shaped like Electronics.

Usage: python benchmarks/waits.py [steps] [growth] [experiment]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.csv

import deeptimestream as dts
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TEST, TRAIN
from deeptimestream.scoring.scores import score_rows
from deeptimestream.simulation.simulator import ELECTRONICS, LONG_HISTORIES
from deeptimestream.training.start import spec_for


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def command(*arguments: object) -> tuple[float, float]:
    """Seconds and peak GiB."""
    line = [sys.executable, "-m", "deeptimestream", *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{line} failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def write_log(folder: Path, shape: dict[str, Any]) -> Path:
    pyarrow.csv.write_csv(dts.simulate(**shape).table(), folder / "events.csv")
    return folder / "events.csv"


def index(log: dts.EventLog) -> None:
    dataset = Dataset(log, dts.Settings())
    BatchSampler(
        dataset, dataset.settings, spec_for(dataset, dataset.settings), dataset.events(TRAIN)
    ).sample()  # builds every counter


def steps(folder: Path) -> None:
    index(dts.read_events(write_log(folder, {})))  # loads the libraries and the kernels
    path = write_log(folder, ELECTRONICS)
    reading, log = timed(lambda: dts.read_events(path))
    indexing, _ = timed(lambda: index(log))
    print(f"reading {reading:.2f} s, indexing {indexing:.2f} s: ", end="")
    print(f"{len(log) / (reading + indexing):,.0f} events/s")

    model = dts.train(log, epochs=1, refit=False, progress=False)
    effort, rows = model.metrics["train"], model.dataset.held_out(TEST).rows
    print(f"training DIN: {effort['samples'] / effort['seconds']:,.0f} samples/s")
    seconds, _ = timed(lambda: score_rows(model.network, model.feature_store, rows))
    print(f"scoring the test rows: {len(rows.user) / seconds:,.0f} rows/s")
    candidates = model.test_predictions.select(["user_id", "item_id", "timestamp"])
    seconds, _ = timed(lambda: model.predict(candidates))
    print(f"model.predict: {len(candidates) / seconds:,.0f} rows/s")

    model.save(folder / "model")
    seconds, loaded = timed(lambda: dts.load(folder / "model"))
    user = log.user_ids[int(log.user[-1])].as_py()
    first, again = (timed(lambda: loaded.rank(user))[0] for _ in range(2))
    print(f"load {seconds:.2f} s, first rank {first:.2f} s, next {again:.2f} s")
    print(f"dts rank: {command('rank', folder / 'model', '--user', user)[0]:.2f} s")
    print(f"dts --help: {command('--help')[0]:.2f} s")


def growth(folder: Path) -> None:
    """One DIN epoch and its preparation, with ten times the events, catalogue or history limit."""
    small = LONG_HISTORIES | {"users": 100, "events": 100_000, "items": 6_300, "min_events": 500}
    cases = {
        "100,000 events, 6,300 items, history limit 30": (small, 30),
        "ten times the events": (small | {"users": 1_000, "events": 1_000_000}, 30),
        "ten times the catalogue": (small | {"items": 63_000}, 30),
        "ten times the history limit": (small, 300),
    }
    dts.train(dts.simulate().log, epochs=1, progress=False)
    for name, (shape, limit) in cases.items():
        model = dts.train(
            dts.simulate(**shape).log, epochs=1, max_history=limit, refit=False, progress=False
        )
        effort = model.metrics["train"]
        print(f"{name}: {effort['prepare_seconds'] + effort['seconds']:.1f} s")


def experiment(folder: Path) -> None:
    path = write_log(folder, ELECTRONICS)
    options = (
        "--protocol",
        "paper",
        "--epochs",
        5,
        "--patience",
        5,
        "--no-refit",
        "--out",
        folder / "model",
    )
    seconds, peak = command("train", path, *options)
    print(f"from CSV to report, DIN, 5 epochs: {seconds:.0f} s, {peak:.2f} GiB")


def main() -> None:
    parts = {part.__name__: part for part in (experiment, steps, growth)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
