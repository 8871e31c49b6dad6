"""Our models with the time stream, against the peers' plain models, in turn on one machine.

Usage: python benchmarks/speed.py [--device cuda] [--data DIR] [--out speed.json]

Layer sizes, the history limit (100), threads and float32 are the same for all. Our training time
includes sampling and batching, at the default batch size. A peer's batches are made beforehand,
and it gets the best of several batch sizes. Each library and job runs in a process of its own.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count, cycle
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from logs import LOGS
from peers import PEERS, Encoder

from deeptimestream import Settings, simulate
from deeptimestream.evaluation.tables import TextTable
from deeptimestream.nn.bases import BASES
from deeptimestream.ops.threads import thread_count
from deeptimestream.sampling.candidates import Candidates
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.scoring.scores import score_items
from deeptimestream.simulation.simulator import ELECTRONICS, LONG_HISTORIES
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.start import new_network, spec_for
from deeptimestream.training.steps import Steps, steps_for
from deeptimestream.training.trainer import Trainer

SIMULATED = {"short": ELECTRONICS, "long": LONG_HISTORIES, "request": LONG_HISTORIES}
PEER_BATCH_SIZES = {"cpu": (256, 1024, 4096), "cuda": (4096, 16_384, 65_536)}
CANDIDATES = 500


def training_rate(
    steps: Iterator[int | torch.Tensor], seconds: float, device: str, warm_up: int
) -> float:
    """Samples a second, where each item of `steps` takes one step and says how large it was."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for _ in range(warm_up):
        next(steps)
    wait()
    samples, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        samples += next(steps)
    wait()
    return int(samples) / (time.perf_counter() - started)


def request_rate(score: Callable[[], object], seconds: float) -> float:
    """Requests a second, by the median request."""
    score()
    times, until = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < until:
        score()
        times.append(time.perf_counter() - started)
    return 1 / statistics.median(times)


def one_request(dataset: Dataset) -> Candidates:
    user = np.full(CANDIDATES, np.bincount(dataset.user).argmax())
    items = np.random.default_rng(0).choice(dataset.item, CANDIDATES)
    return Candidates(user, items, np.full(CANDIDATES, dataset.time.max() + 1))


def ours(dataset: Dataset, base: str, job: str, options: argparse.Namespace) -> float:
    settings = Settings(base=base, dynamics=options.dynamics, batch_size=options.batch_size)
    sampler = BatchSampler(
        dataset, settings, spec_for(dataset, settings), dataset.events(TRAIN), options.device
    )
    network = new_network(sampler).to(options.device)
    if job == "request":
        user, items, at, *_ = one_request(dataset)
        score = partial(
            score_items, network.eval(), sampler.feature_store, user[0], items, at[0], None
        )
        return request_rate(score, options.seconds)

    trainer = Trainer(network, sampler.steps, sampler.batch_size)

    def learn(steps: Steps) -> Iterator[int | torch.Tensor]:
        for epoch in count():
            for _, samples in steps.gradients(sampler.epoch(epoch), 0, epoch * sampler.steps):
                trainer.update()
                yield samples

    sampler.sample()  # builds the indexes
    with (
        steps_for(trainer, sampler, ProcessGroup(network.device)) as steps,
        closing(learn(steps)) as learned,
    ):
        # Longer than the peers', so that batches made ahead during the warm-up count for little.
        return training_rate(learned, 2 * options.seconds, options.device, warm_up=9)


def theirs(
    library: str, dataset: Dataset, base: str, job: str, options: argparse.Namespace
) -> float:
    peer, random = PEERS[library](base, Encoder(dataset), options.device), np.random.default_rng(0)
    if job == "request":
        return request_rate(partial(peer.scores, peer.batch(one_request(dataset))), options.seconds)

    def steps(size: int) -> Iterator[int]:
        events = size if dataset.label is not None else size // 2
        drawn = [
            dataset.samples(random.choice(dataset.events(TRAIN), events), TRAIN) for _ in range(4)
        ]
        for batch, label in cycle(
            [(peer.batch(rows), peer.tensor(label)) for rows, label, *_ in drawn]
        ):
            peer.step(batch, label)
            yield len(label)

    sizes = PEER_BATCH_SIZES[options.device]
    return max(training_rate(steps(n), options.seconds, options.device, warm_up=2) for n in sizes)


def measure(library: str, job: str, options: argparse.Namespace) -> dict[str, float]:
    torch.set_num_threads(thread_count(options.threads))
    if job in SIMULATED:
        dataset = Dataset(simulate(**SIMULATED[job]).log, Settings())
    else:
        dataset = LOGS[job].dataset(options.data)
    if library == "ours":
        rates = {base: ours(dataset, base, job, options) for base in options.bases}
    else:
        bases = [base for base in options.bases if base in PEERS[library].bases]
        rates = {base: theirs(library, dataset, base, job, options) for base in bases}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # without any workers' own
    if options.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
    return rates | {"peak GiB": peak / 2**30}


def table(job: str, results: dict[str, dict[str, float]], bases: list[str]) -> TextTable:
    def cell(rate: float | None) -> str:
        if rate is None:
            return ""
        return f"{1000 / rate:.2f} ms" if job == "request" else f"{rate:,.0f}/s"

    rows = []
    for base in bases:
        rates = {library: found.get(base) for library, found in results.items()}
        best = max((rate or 0 for library, rate in rates.items() if library != "ours"), default=0)
        ratio = f"{results['ours'][base] / best:.1f}×" if best and "ours" in results else ""
        rows.append([base, *map(cell, rates.values()), ratio])
    rows.append(["peak memory", *(f"{each['peak GiB']:.1f} GiB" for each in results.values()), ""])
    return TextTable([job, *results, "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", nargs="+", choices=[*SIMULATED, *LOGS], default=list(SIMULATED))
    parser.add_argument("--bases", nargs="+", choices=BASES, default=list(BASES))
    parser.add_argument(
        "--libraries", nargs="+", choices=["ours", *PEERS], default=["ours", *PEERS]
    )
    parser.add_argument("--dynamics", default=Settings().dynamics)
    parser.add_argument("--batch-size", type=int, help="our batch size, in place of the default")
    parser.add_argument("--device", choices=PEER_BATCH_SIZES, default="cpu")
    parser.add_argument("--threads", type=int, help="for every library; by default, all cores")
    parser.add_argument("--seconds", type=float, default=1.5, help="length of each measurement")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of real logs")
    parser.add_argument("--out", type=Path, help="a JSON file to write")
    options = parser.parse_args()

    results: dict[str, dict[str, dict[str, float]]] = {job: {} for job in options.jobs}
    for job, by_library in results.items():
        for library in options.libraries:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                by_library[library] = process.submit(measure, library, job, options).result()
        print(table(job, by_library, options.bases), end="\n\n", flush=True)
    if options.out:
        options.out.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
