"""Measure training at scale. Each subcommand prints its figures.

Usage: python benchmarks/scale.py memory --events 100_000_000 --cap 6
       python benchmarks/scale.py memory --events 20_000_000 --items 1_000_000 --cap 3
       python benchmarks/scale.py growth
       python benchmarks/scale.py skew
       python benchmarks/scale.py processes --data DIR
       python benchmarks/scale.py updates --data DIR

Memory is anonymous resident memory, read from /proc, so mapped files are left aside.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from logs import LOGS

import deeptimestream as dts
from deeptimestream.data.simulator import INDUSTRIAL
from deeptimestream.units import DAY

GIB = 1 << 30
DTS = [sys.executable, "-m", "deeptimestream"]


def watch(arguments: list, cap: float) -> tuple[float, float]:
    """Run `dts`, and give its seconds and peak GiB. It is killed if it passes `cap`."""
    started, peak = time.perf_counter(), 0.0
    with subprocess.Popen([*DTS, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"RssAnon:\s*(\d+) kB", status):
                peak = max(peak, int(found[1]) * 1024 / GIB)
            if peak > cap:
                process.kill()
                raise SystemExit(f"dts {arguments[0]} passed the cap of {cap} GiB.")
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"dts {arguments[0]} failed.")
    return time.perf_counter() - started, peak


def gib_in(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / GIB


def simulate_into(folder: Path, events: int, items: int) -> list[Path]:
    """The paper's numbers of users and categories, or as many as the log has room for."""
    sizes = {
        "events": events,
        "items": items,
        "users": min(INDUSTRIAL["users"], events // INDUSTRIAL["min_events"]),
        "categories": min(INDUSTRIAL["categories"], items // 2),
    }
    return dts.simulate(**INDUSTRIAL | sizes).write_parquet(folder)


def one_epoch(title: str, events: Path, arguments: argparse.Namespace) -> float:
    """Prepare, then train DNN for an epoch. Gives the seconds for each event."""
    rows = sum(pq.read_metadata(file).num_rows for file in events.glob("*.parquet"))
    with tempfile.TemporaryDirectory(dir=events.parent) as work:
        prepared, model = Path(work, "prepared"), Path(work, "model")
        limit = ["--memory-limit", arguments.memory_limit] if arguments.memory_limit else []
        commands = {
            prepared: ["prepare", events, *limit],
            model: ["train", prepared, "--base", "dnn", "--epochs", 1, *limit],
        }
        total = 0.0
        print(f"{title}: {rows:,} events")
        for out, command in commands.items():
            seconds, peak = watch([*command, "--out", out], arguments.cap)
            total += seconds
            print(
                f"  {command[0]:<8}{seconds:8.1f} s, peak {peak:.2f} GiB, {gib_in(out):.2f} GiB out"
            )
        metrics = json.loads((model / "metrics.json").read_text())
    speed = metrics["train"]["samples"] / metrics["train"]["seconds"]
    print(
        f"  {total / rows * 1e6:.2f} µs an event in all; epoch at "
        f"{speed:,.0f} samples/s; GAUC {metrics['test']['gauc']:.4f}"
    )
    return total / rows


def memory(arguments: argparse.Namespace, work: Path) -> None:
    """Peak memory, time and disk for one log."""
    simulate_into(work / "events", arguments.events, arguments.items)
    one_epoch("simulated", work / "events", arguments)


def growth(arguments: argparse.Namespace, work: Path) -> None:
    """Time for each event, against that in a log a tenth as long."""
    costs = []
    for events in (arguments.events // 10, arguments.events):
        simulate_into(work / str(events), events, arguments.items)
        costs.append(one_epoch("simulated", work / str(events), arguments))
    print(f"An event costs {costs[1] / costs[0]:.2f} times as much in the longer log.")


def skew(arguments: argparse.Namespace, work: Path) -> None:
    """A tenth of the events go to one user, and then to one item."""
    files = simulate_into(work / "even", arguments.events, arguments.items)
    even = one_epoch("as simulated", work / "even", arguments)
    for column in ("user_id", "item_id"):
        (work / column).mkdir()
        for file in files:
            table = pq.read_table(file)
            hot = pc.if_else(np.arange(len(table)) % 10 == 0, "hot", table[column])
            table = table.set_column(table.column_names.index(column), column, hot)
            pq.write_table(table, work / column / file.name)
        cost = one_epoch(f"one hot {column}", work / column, arguments)
        print(f"  {cost / even:.2f} times the cost without it")


def processes(arguments: argparse.Namespace, work: Path) -> None:
    """One single-threaded process against two, on Beauty."""
    events, results = arguments.data / LOGS["beauty"].path, []
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    for launch in (DTS, [*torchrun, "--master-addr", "127.0.0.1", *DTS[1:]]):
        runs = []
        for seed in range(arguments.seeds):
            command = [
                *launch,
                "train",
                events,
                "--out",
                work / "model",
                f"--seed={seed}",
                "--json",
            ]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            runs.append(json.loads(subprocess.check_output(command, env=environment)))
        gauc = [np.mean([run[part]["gauc"] for run in runs]) for part in ("valid", "test")]
        speed = np.mean([run["train"]["samples"] / run["train"]["seconds"] for run in runs])
        results.append((gauc[1], speed))
        print(
            f"{len(results)}: GAUC {gauc[0]:.4f} valid, {gauc[1]:.4f} test; {speed:,.0f} samples/s"
        )
    (gauc_of_one, speed_of_one), (gauc_of_two, speed_of_two) = results
    print(f"Two: {gauc_of_two - gauc_of_one:+.4f} GAUC, {speed_of_two / speed_of_one:.2f}× as fast")


def days_of(log: dts.EventLog, first: int, stop: int) -> dts.EventLog:
    day = (log.time - log.time.min()) // DAY
    kept = (first <= day) & (day < stop)
    columns = {name: getattr(log, name)[kept] for name in ("user", "item", "time", "label")}
    return replace(log, **columns, context=log.context.filter(kept))


def updates(arguments: argparse.Namespace, work: Path) -> None:
    """On EB-NeRD, an update each day against a new model each day, both tested on the next."""
    log, rows = LOGS["ebnerd"].read(arguments.data), []
    first, stop = arguments.days
    print("test day   GAUC: updated  retrained   seconds: update  retraining")
    for seed in range(arguments.seeds):
        options = {"refit": True, "progress": False, "seed": seed}
        updated = dts.train(days_of(log, 0, first - 1), **options)
        for day in range(first, stop):
            started = time.perf_counter()
            updated = dts.update(updated, days_of(log, day - 1, day), progress=False)
            between = time.perf_counter()
            retrained = dts.train(days_of(log, 0, day), **options)
            seconds = between - started, time.perf_counter() - between
            tomorrow = days_of(log, day, day + 1)
            rows.append([m.evaluate(tomorrow)["gauc"] for m in (updated, retrained)] + [*seconds])
            print("{:>8}{:16.4f}{:11.4f}{:18.1f}{:12.1f}".format(day, *rows[-1]))
    ours, theirs, our_seconds, their_seconds = np.mean(rows, axis=0)
    print(f"Updates: {ours - theirs:+.4f} GAUC, in {our_seconds / their_seconds:.2f} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for measure in (memory, growth, skew, processes, updates):
        command = commands.add_parser(measure.__name__, help=measure.__doc__)
        command.set_defaults(measure=measure)
        command.add_argument("--work", type=Path, default=Path(), help="a folder on a real disk")
        if measure in (processes, updates):
            command.add_argument("--data", type=Path, required=True, help="see logs.py")
            command.add_argument("--seeds", type=int, default=1)
        else:
            events = 10_000_000 if measure is skew else INDUSTRIAL["events"]
            command.add_argument("--events", type=int, default=events)
            command.add_argument("--items", type=int, default=INDUSTRIAL["items"])
            command.add_argument("--cap", type=float, default=6, metavar="GIB")
            command.add_argument("--memory-limit", metavar="SIZE")
        if measure is updates:
            about = "to test on, from 0; days 7 to 10 chose the recipe"
            command.add_argument(
                "--days", type=int, nargs=2, default=(11, 14), metavar=("FIRST", "STOP"), help=about
            )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="scale-", dir=arguments.work) as work:
        arguments.measure(arguments, Path(work))


if __name__ == "__main__":
    main()
