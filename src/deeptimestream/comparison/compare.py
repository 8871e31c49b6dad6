"""Bases × dynamics × seeds on the same rows: does time help, and which model is best?"""

from collections.abc import Iterable
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from deeptimestream.comparison.folder import RESULTS, ComparisonFolder, shared_settings
from deeptimestream.comparison.report import comparison_report
from deeptimestream.comparison.results import (
    Comparison,
    Outcome,
    SeedRun,
    measure_baseline,
    measure_models,
    recommend,
)
from deeptimestream.errors import InputError
from deeptimestream.evaluation.baselines import baselines
from deeptimestream.evaluation.held_out import HeldOut, measure
from deeptimestream.evaluation.leaks import refuse_leaks
from deeptimestream.evaluation.staleness import FrozenTest
from deeptimestream.evaluation.tables import model_name
from deeptimestream.log.event_log import EventLog
from deeptimestream.ops.devices import find_device
from deeptimestream.ops.threads import takes_threads
from deeptimestream.reading import Source, read_events
from deeptimestream.reports.interests import trace_interests
from deeptimestream.reports.page import REPORT
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.splits import TEST, VALID
from deeptimestream.scoring.scores import score_rows
from deeptimestream.settings import NO_STREAM, Settings
from deeptimestream.storage.outputs import locked, replacing_file
from deeptimestream.training.run import progress_bars
from deeptimestream.training.train import train_on

BASES, DYNAMICS = ("din",), ("neural", "jump")  # compared by default


@takes_threads
def compare(
    log: EventLog | Source,
    out: str | PathLike[str],
    *,
    bases: str | Iterable[str] = BASES,
    dynamics: str | Iterable[str] = DYNAMICS,
    seeds: int = 3,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Train each base alone and with each dynamics, and write the results and a report to `out`.

    `settings` are the other fields of `Settings`; seeds count up from its `seed`. Runs that `out`
    already holds are not trained again, so a comparison can be carried on, or widened.
    """
    grid, torch_device = plan_runs(bases, dynamics, seeds, settings), find_device(device)
    with locked(Path(out)):
        return _compare(
            log,
            ComparisonFolder(Path(out), common_settings(grid)),
            grid,
            seeds,
            torch_device,
            progress,
        )


def _compare(
    log: EventLog | Source,
    folder: ComparisonFolder,
    grid: list[Settings],
    seeds: int,
    torch_device: torch.device,
    progress: bool,
) -> Comparison:
    shared = common_settings(grid)
    dataset = Dataset(log if isinstance(log, EventLog) else read_events(log), shared)
    if shared.leak_check:
        refuse_leaks(dataset.log)
    valid, test = HeldOut.of_part(dataset, VALID), HeldOut.of_part(dataset, TEST)
    since = int(dataset.time[dataset.part == TEST].min()) if shared.has_test_period else None
    frozen = None if since is None else FrozenTest.of(dataset, dataset.events(TEST), since)
    folder.bind_to(dataset)

    runs: dict[tuple[str, str], list[SeedRun]] = {}
    finished = list(map(folder.load, grid))
    with progress_bars(progress) as bars:
        for number, (each, run) in enumerate(zip(grid, finished, strict=True), 1):
            if progress:
                name, done = model_name(each.base, each.dynamics), ": already done" * bool(run)
                line = f"Run {number} of {len(grid)}, {name}, seed {each.seed}{done}"
                bars.console.print(line, highlight=False)
            run = run or folder.save(each, _run(dataset, each, frozen, torch_device, bars))
            runs.setdefault((each.base, each.dynamics), []).append(run)

    rankers, results = baselines(valid), measure_models(runs, test.samples)
    baseline_figures = [measure_baseline(ranker, valid, test, frozen) for ranker in rankers]
    comparison = Comparison(
        settings=shared_settings(shared),
        seeds=[each.seed for each in grid[:seeds]],
        frozen_at=since,
        results=results,
        references=baseline_figures,
        recommendation=recommend(results, baseline_figures, shared, dataset.label is not None),
    )
    learned = next(each for each in rankers if each.is_probability)
    report = comparison_report(comparison, runs, learned, dataset, test.samples)
    for name, text in (RESULTS, comparison.model_dump_json(indent=2)), (REPORT, report):
        with replacing_file(folder.path / name) as draft:
            draft.write_text(text, encoding="utf-8")
    return comparison


def plan_runs(
    bases: str | Iterable[str], dynamics: str | Iterable[str], seeds: int, settings: dict[str, Any]
) -> list[Settings]:
    """The validated settings of each run: every base, dynamics and seed."""
    if "base" in settings:
        raise InputError("A comparison takes several bases: write bases=[...], not base=.")
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds = {seeds!r}: give the number of runs of each model, at least 1.")
    first = Settings.of(**settings).seed
    grid = product(
        _names(bases), _names([NO_STREAM, *_names(dynamics)]), range(first, first + seeds)
    )
    uncounted = {name: value for name, value in settings.items() if name != "counts"}
    runs = [
        Settings.of(
            **(settings if d == "jump" else uncounted) | {"base": b, "dynamics": d, "seed": s}
        )
        for b, d, s in grid
    ]
    if not any(run.dynamics == "jump" for run in runs):
        Settings.of(**settings | {"dynamics": NO_STREAM})  # refuses --counts
    if not runs:
        raise InputError("There is nothing to compare. Name at least one base, such as din.")
    return runs


def common_settings(grid: list[Settings]) -> Settings:
    """Those of the first run, or of the first that reads any --counts."""
    return next((each for each in grid if each.dynamics == "jump"), grid[0])


def _names(given: str | Iterable[str]) -> list[str]:
    """The distinct names, in order. An entry may hold several, separated by commas."""
    text = given if isinstance(given, str) else ",".join(given)
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _run(
    dataset: Dataset,
    settings: Settings,
    frozen: FrozenTest | None,
    device: torch.device,
    progress: Progress,
) -> SeedRun:
    model = train_on(dataset, settings, device, progress)
    assert model.test_predictions is not None
    outcome = Outcome(record=model.record, interests=trace_interests(model.network, dataset))
    if frozen is not None:
        outcome.live, outcome.frozen = (
            measure(each, score_rows(model.network, dataset.feature_store(model.spec), each.rows))
            for each in frozen
        )
    return SeedRun(outcome, model.test_predictions["score"].to_numpy())
