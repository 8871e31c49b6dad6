"""The report of a comparison."""

from deeptimestream.comparison.results import KEY, Comparison, SeedRuns
from deeptimestream.evaluation.baselines import Baseline
from deeptimestream.evaluation.slices import sample_rows
from deeptimestream.evaluation.staleness import NO_TEST_PERIOD
from deeptimestream.evaluation.tables import model_name
from deeptimestream.reports import page
from deeptimestream.reports.page import Section
from deeptimestream.sampling.candidates import Samples
from deeptimestream.sampling.dataset import Dataset


def comparison_report(
    comparison: Comparison, runs: SeedRuns, baseline: Baseline, dataset: Dataset, test: Samples
) -> str:
    """The report as HTML. `baseline` is drawn beside the models of the recommended base."""
    best = comparison.recommendation
    by_base = {
        base: {model_name(*key): seeds for key, seeds in runs.items() if key[0] == base}
        for base, _ in runs
    }
    curves = [
        page.curves_section(
            f"Learning curves: {base}",
            {name: [run.outcome.record.curve for run in seeds] for name, seeds in models.items()},
            dataset,
            dataset.settings,
        )
        for base, models in by_base.items()
    ]

    index = sample_rows(len(test.label), page.ROWS_DRAWN)
    some = test.take(index)
    scores = {
        name: [run.scores[index] for run in seeds] for name, seeds in by_base[best.base].items()
    }
    scores[baseline.name] = [baseline.score(some.rows)]
    note = page.sampling_note(len(index), len(test.label))
    if len(by_base) > 1:
        note += " Only the recommended base is drawn."

    text = f"{comparison.counts()} {KEY} The rows with no training time are baselines."
    interests = runs[best.base, best.dynamics][0].outcome.interests
    sections = [
        Section("Results", text, comparison.table()),
        *page.ranking_sections(
            comparison.test_figures(),
            dataset.label is not None,
            model_name(best.base, best.dynamics),
        ),
        _frozen(comparison),
        page.interests_section(model_name(best.base, best.dynamics), interests),
        *curves,
        *page.diagnosis_sections(dataset, some, scores, note),
    ]
    settings = {"seeds": ", ".join(map(str, comparison.seeds))} | comparison.settings
    return page.render("What is time worth on this log?", best.text, dataset, settings, sections)


def _frozen(comparison: Comparison) -> Section:
    if comparison.frozen_at is None:
        return Section(page.FROZEN, f"Not measured. {NO_TEST_PERIOD}")
    models_and_baselines = [*comparison.results, *comparison.references]
    figures = {
        each.name: (each.live, each.frozen)
        for each in models_and_baselines
        if each.live and each.frozen
    }
    return page.frozen_section(figures, comparison.frozen_at)
