"""What a comparison found: the figures of each model and baseline, and which one to use."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from deeptimestream.evaluation.baselines import Baseline
from deeptimestream.evaluation.choice import deciding_metric, merit, signed
from deeptimestream.evaluation.held_out import HeldOut, measure
from deeptimestream.evaluation.metrics import (
    paired_bootstrap,
    rela_impr,
)
from deeptimestream.evaluation.record import FIGURES, Metrics, TrainingRecord
from deeptimestream.evaluation.slices import mean
from deeptimestream.evaluation.staleness import FrozenTest
from deeptimestream.evaluation.tables import (
    METRIC_NAMES,
    ROW_FIGURES,
    TextTable,
    left_out_note,
    metric_cells,
    model_name,
    number,
    ranking_table,
)
from deeptimestream.reports.interests import Interests
from deeptimestream.sampling.candidates import Samples
from deeptimestream.settings import NO_STREAM, Settings
from deeptimestream.storage.arrays import Array

KEY = (
    "Test figures are means over the seeds, and ± is GAUC's standard deviation among them. "
    "RelaImpr is the paper's: GAUC over the GAUC of the same base alone, minus 1, with no 0.5 "
    "subtracted first. The interval is for the difference between those two, from a paired "
    "bootstrap over users."
)


class Outcome(BaseModel):
    """What is kept of one trained model, besides its test scores."""

    record: TrainingRecord
    live: Metrics | None = None
    frozen: Metrics | None = None
    interests: Interests | None


class SeedRun(NamedTuple):
    outcome: Outcome
    scores: Array  # of the test rows


SeedRuns = Mapping[tuple[str, str], Sequence[SeedRun]]  # by base and dynamics, one for each seed


class Figures(BaseModel):
    name: str
    valid: Metrics
    test: Metrics
    live: Metrics | None = None  # of the rows of a `FrozenTest`
    frozen: Metrics | None = None


class Result(Figures):
    """One base and dynamics, with its metrics averaged over the seeds."""

    base: str
    dynamics: str
    gauc_by_seed: list[float | None]
    seconds: float  # of training
    rela_impr: float | None = None  # in percent, over the same base alone
    interval: dict[str, float] | None = None  # that gain in GAUC: difference, low and high


class Recommendation(BaseModel):
    base: str
    dynamics: str
    chosen_by: str  # the validation metric
    text: str


class Comparison(BaseModel):
    settings: dict[str, Any]  # those that all the models share
    seeds: list[int]
    frozen_at: int | None  # microseconds; None if the protocol has no test period
    results: list[Result]
    references: list[Figures]  # the baselines, under their key in results.json
    recommendation: Recommendation

    def counts(self) -> str:
        """A sentence giving the rows, clicks and users behind the test figures."""
        test = self.results[0].test
        text = (
            "All on the same {rows:,} test rows: {clicks:,} clicks, {gauc_users:,} users in GAUC."
        )
        return f"{text.format(**test)} {left_out_note('test', test)}".strip()

    def test_figures(self) -> dict[str, Metrics]:
        return {each.name: each.test for each in [*self.results, *self.references]}

    def ranking_table(self) -> TextTable | None:
        """Over the catalogue, or within requests. None if no request has both classes."""
        best, labelled = self.recommendation, "requests" in self.results[0].test
        return ranking_table(self.test_figures(), labelled, model_name(best.base, best.dynamics))

    def table(self) -> TextTable:
        def cells(each: Figures) -> list[str]:
            frozen = None if each.frozen is None else each.frozen["gauc"]
            return [each.name, *metric_cells(each.test), number(frozen)]

        rows = []
        for result in self.results:
            name, gauc, *others = cells(result)
            if len(self.seeds) > 1 and result.test["gauc"] is not None:
                gauc += f" ± {np.std(np.array(result.gauc_by_seed), ddof=1):.4f}"
            gain = ["", ""]
            if result.interval:
                bounds = "{low:+.4f} to {high:+.4f}".format(**result.interval)
                gain = [number(result.rela_impr, "+.2f", "%"), bounds]
            rows.append([name, gauc, *others, *gain, f"{result.seconds:,.1f} s"])
        rows += [[*cells(baseline), "", "", ""] for baseline in self.references]
        header = ["", *(METRIC_NAMES[name] for name in ROW_FIGURES)]
        header += ["frozen GAUC", "RelaImpr", "95% interval", "training"]
        best = self.recommendation
        return TextTable(header, rows, marked=model_name(best.base, best.dynamics))


def measure_models(runs: SeedRuns, test: Samples) -> list[Result]:
    results = {key: _average(*key, seeds) for key, seeds in runs.items()}
    for (base, dynamics), result in results.items():
        if dynamics != NO_STREAM:
            result.rela_impr = rela_impr(result.test["gauc"], results[base, NO_STREAM].test["gauc"])
            timed, alone = (
                [run.scores for run in runs[base, each]] for each in (dynamics, NO_STREAM)
            )
            interval = paired_bootstrap(
                test.rows.user, test.label, timed, alone, weight=test.weight
            )
            result.interval = None if interval is None else interval._asdict()
    return list(results.values())


def _average(base: str, dynamics: str, seeds: Sequence[SeedRun]) -> Result:
    def means(each: list[Metrics]) -> Metrics:
        """Counts are alike for every seed."""
        figures = [key for key in each[0] if key.rpartition("/")[2] in FIGURES]
        return each[0] | {key: mean([one[key] for one in each]) for key in figures}

    metrics = [run.outcome.record.metrics for run in seeds]
    live = [run.outcome.live for run in seeds if run.outcome.live]
    frozen = [run.outcome.frozen for run in seeds if run.outcome.frozen]
    return Result(
        name=model_name(base, dynamics),
        base=base,
        dynamics=dynamics,
        valid=means([each["valid"] for each in metrics]),
        test=means([each["test"] for each in metrics]),
        live=means(live) if live else None,
        frozen=means(frozen) if frozen else None,
        gauc_by_seed=[each["test"]["gauc"] for each in metrics],
        seconds=np.mean([each["train"]["seconds"] for each in metrics]),
    )


def measure_baseline(
    baseline: Baseline, valid: HeldOut, test: HeldOut, frozen_test: FrozenTest | None
) -> Figures:
    def figures_on(samples: Samples) -> Metrics:
        metrics = measure(samples, baseline.score(samples.rows))
        undefined = () if baseline.is_probability else ("log_loss", "calibration")
        return metrics | dict.fromkeys(undefined)

    def with_ranks(part: HeldOut) -> Metrics:
        ranking = part.rankings[0]
        return figures_on(part.samples) | (ranking.metrics(baseline.score) if ranking else {})

    figures = Figures(name=baseline.name, valid=with_ranks(valid), test=with_ranks(test))
    if frozen_test is not None:
        figures.live, figures.frozen = map(figures_on, frozen_test)
    return figures


def recommend(
    results: Sequence[Result], baselines: Sequence[Figures], settings: Settings, labelled: bool
) -> Recommendation:
    """The best model by the validation metric that matters. Test figures play no part."""
    metric = deciding_metric(settings, labelled, [each.valid for each in results])

    def main_merit(each: Figures) -> float:
        return signed(each.valid, metric)

    def overall(each: Figures) -> float:
        return merit(each.valid, metric)

    def shown(each: Figures) -> str:
        return number(each.valid.get(metric))

    best, baseline = max(results, key=overall), max(baselines, key=main_merit)
    text = (
        f"Use --base {best.base} --dynamics {best.dynamics}. It has the best validation "
        f"{METRIC_NAMES[metric]}, {shown(best)}"
    )
    if best.dynamics != NO_STREAM:
        alone = next(
            each for each in results if (each.base, each.dynamics) == (best.base, NO_STREAM)
        )
        text += f", against {shown(alone)} for {alone.name}."
    elif timed := [each for each in results if each.dynamics != NO_STREAM]:
        next_best = max(timed, key=overall)
        text += f". Time did not help: {next_best.name} reached {shown(next_best)}."
    else:
        text += "."
    if main_merit(baseline) >= main_merit(best):
        text += f" But no model beat “{baseline.name}” ({shown(baseline)})."
    else:
        text += f" The best baseline, “{baseline.name}”, reached {shown(baseline)}."
    return Recommendation(base=best.base, dynamics=best.dynamics, chosen_by=metric, text=text)
