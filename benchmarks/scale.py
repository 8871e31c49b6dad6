"""Measure training at scale. Each subcommand prints its figures.

Usage: python benchmarks/scale.py memory --events 100_000_000 --cap 6
       python benchmarks/scale.py memory --events 20_000_000 --items 1_000_000 --cap 3
       python benchmarks/scale.py growth
       python benchmarks/scale.py skew
       python benchmarks/scale.py processes --data DIR
       python benchmarks/scale.py updates --data DIR

Memory is anonymous resident memory, read from /proc, so mapped files are left aside. For a
cap that counts them too, run this in a container or control group with that much memory.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from logs import LOGS

import deeptimestream as dts
from deeptimestream.simulation.simulator import END, INDUSTRIAL
from deeptimestream.units import DAY, SECOND

GIB = 1 << 30
LEAN = ["--train-negatives=1", "--no-item-pairs"]
DTS = [sys.executable, "-m", "deeptimestream"]


def watch(command: list, out: Path | None, cap: float) -> float:
    """Run `dts`, print what it took, and give its seconds. It is killed if it passes `cap`."""
    disk = Path(command[1]).parent
    started, used, memory, most_used = time.perf_counter(), shutil.disk_usage(disk).used, 0.0, 0
    arguments = map(str, [*command, "--out", out] if out else command)
    with subprocess.Popen([*DTS, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"RssAnon:\s*(\d+) kB", status):
                memory = max(memory, int(found[1]) * 1024 / GIB)
            if memory > cap:
                process.kill()
                raise SystemExit(f"dts {command[0]} passed the cap of {cap} GiB.")
            most_used = max(most_used, shutil.disk_usage(disk).used - used)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"dts {command[0]} failed.")
    seconds, kept = time.perf_counter() - started, gib_in(out) if out else 0
    print(
        f"  {command[0]:<8}{seconds:8.1f} s; GiB: {memory:.2f} of memory and "
        f"{most_used / GIB:.2f} of disk at the peak, {kept:.2f} kept",
        flush=True,
    )
    return seconds


def gib_in(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / GIB


def simulate_into(folder: Path, events: int, arguments: argparse.Namespace) -> list[Path]:
    """The paper's numbers of users and categories, or as many as the log has room for."""
    sizes = {
        "events": events,
        "items": arguments.items,
        "users": min(arguments.users, events // INDUSTRIAL["min_events"]),
        "categories": min(INDUSTRIAL["categories"], arguments.items // 2),
    }
    return dts.simulate(**INDUSTRIAL | sizes).write_parquet(folder)


def one_epoch(title: str, events: Path, arguments: argparse.Namespace) -> float:
    """Prepare, then train for an epoch. Gives the seconds for each event."""
    rows = sum(pq.read_metadata(file).num_rows for file in events.glob("*.parquet"))
    limit = ["--memory-limit", arguments.memory_limit] if arguments.memory_limit else []
    print(f"{title}: {rows:,} events")
    with tempfile.TemporaryDirectory(dir=events.parent) as work:
        prepared, model = Path(work, "prepared"), Path(work, "model")
        train = ["train", prepared, "--base", arguments.base, "--epochs", 1, *limit]
        train += ["--no-refit"] if arguments.top else ["--no-refit", *LEAN]
        seconds = watch(["prepare", events, *limit], prepared, arguments.cap)
        seconds += watch(train, model, arguments.cap)
        metrics = json.loads((model / "metrics.json").read_text())
        samples, learning = metrics["train"]["samples"], metrics["train"]["seconds"]
        print(
            f"  {seconds / rows * 1e6:.2f} µs an event in all; {samples:,} samples in "
            f"{learning:.0f} s, {samples / learning:,.0f} a second; "
            f"GAUC {metrics['test']['gauc']:.4f}"
        )
        if arguments.use:
            shutil.rmtree(prepared)
            use(model, events, arguments.cap)
    return seconds / rows


def use(model: Path, events: Path, cap: float) -> None:
    """Rank for a user, score a day, and learn two: each is the log's last day over again."""
    last_day = pc.field("timestamp") >= datetime.fromtimestamp((END - DAY) / SECOND, UTC)
    day, file = pq.read_table(events, filters=last_day), model.with_name("day.parquet")
    print(f"  With days of {len(day):,} events. The first update learns the held-out events too.")
    watch(["rank", model, "--user", "u1"], None, cap)
    for days in 1, 2:
        later = pc.add(day["timestamp"], timedelta(days))
        pq.write_table(day.drop_columns("timestamp").append_column("timestamp", later), file)
        if days == 1:
            watch(["predict", model, file], model.with_name("scores.parquet"), cap)
        watch(["update", model, file], model, cap)


def memory(arguments: argparse.Namespace, work: Path) -> None:
    """Peak memory, time and disk for one log."""
    simulate_into(work / "events", arguments.events, arguments)
    one_epoch("simulated", work / "events", arguments)


def growth(arguments: argparse.Namespace, work: Path) -> None:
    """Time for each event, against that in a log a tenth as long."""
    costs = []
    for events in (arguments.events // 10, arguments.events):
        simulate_into(work / str(events), events, arguments)
        costs.append(one_epoch("simulated", work / str(events), arguments))
    print(f"An event costs {costs[1] / costs[0]:.2f} times as much in the longer log.")


def skew(arguments: argparse.Namespace, work: Path) -> None:
    """A tenth of the events go to one user, and then to one item."""
    files = simulate_into(work / "even", arguments.events, arguments)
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
            options = "--out", work / "model", f"--seed={seed}", "--json"
            command = [*launch, "train", events, *options]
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
            command.add_argument("--users", type=int, default=INDUSTRIAL["users"])
            command.add_argument("--base", default="dnn")
            command.add_argument("--top", action="store_true", help=f"leave out {' '.join(LEAN)}")
            command.add_argument("--use", action="store_true", help=use.__doc__)
            command.add_argument("--cap", type=float, default=6, metavar="GIB")
            command.add_argument("--memory-limit", metavar="SIZE")
        if measure is updates:
            about = (
                "days to test on, counted from 0; the update's settings were tuned on days 7 to 10"
            )
            command.add_argument(
                "--days", type=int, nargs=2, default=(11, 14), metavar=("FIRST", "STOP"), help=about
            )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="scale-", dir=arguments.work) as work:
        arguments.measure(arguments, Path(work))


if __name__ == "__main__":
    main()
