"""The sections that reports are made of, and the page that holds them."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined

from deeptimestream.evaluation.choice import deciding_metric
from deeptimestream.evaluation.metrics import calibration_curve
from deeptimestream.evaluation.record import Epoch, Metrics
from deeptimestream.evaluation.slices import accuracy, slices
from deeptimestream.evaluation.tables import (
    METRIC_NAMES,
    NOT_CLICK_RATES,
    ROW_FIGURES,
    TextTable,
    metric_cells,
    ranking_table,
)
from deeptimestream.reading import describe
from deeptimestream.reports import figures
from deeptimestream.reports.interests import Interests
from deeptimestream.sampling.candidates import Samples
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array
from deeptimestream.units import format_time

REPORT = "report.html"
FROZEN = "Live against frozen counts"
ROWS_DRAWN = 128_000  # the most test rows that a picture is made from


class Section(NamedTuple):
    """A part of a report. If it has neither a table nor a picture, its text says why."""

    title: str
    text: str
    table: TextTable | None = None
    picture: str | None = None
    legend: Sequence[str] = ()


def render(
    title: str,
    summary: str,
    dataset: Dataset,
    settings: Mapping[str, object],
    sections: Sequence[Section],
) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    log = dataset.log
    counted = describe(log, short=True, split=False)
    return environment.from_string(source).render(
        title=title,
        summary=summary,
        facts={
            "events"
            if log.schema.types
            else "impressions"
            if log.schema.labelled
            else "clicks": f"{counted.events:,}",
            "users": f"{counted.users:,}",
            "items": f"{counted.items:,}",
            "first event": f"{counted.start:%Y-%m-%d}",
            "last event": f"{counted.end:%Y-%m-%d}",
        },
        caution=None if log.schema.labelled else NOT_CLICK_RATES,
        sections=sections,
        settings=settings,
        colours=figures.COLOURS,
    )


def sampling_note(used: int, total: int) -> str:
    return f" From a sample of {used:,} of the {total:,} test rows." if used < total else ""


def ranking_sections(
    parts: Mapping[str, Metrics], labelled: bool, marked: str | None
) -> list[Section]:
    text = (
        "Within each request that has a click and a non-click."
        if labelled
        else "Where the clicked item ranks in the whole catalogue of its moment, with no item "
        "hidden, for a fixed sample of clicks. A very large catalogue gives way to a shortlist."
    )
    table = ranking_table(parts, labelled, marked)
    return [] if table is None else [Section("The top of the list", text, table)]


def frozen_section(
    models: Mapping[str, tuple[Metrics, Metrics]], since: int, note: str = ""
) -> Section:
    """`models` holds each one's live figures and its frozen ones."""
    header = [f"{METRIC_NAMES[n]}, {state}" for n in ROW_FIGURES for state in ("live", "frozen")]
    rows = [
        [name, *np.column_stack(list(map(metric_cells, both))).ravel().tolist()]
        for name, both in models.items()
    ]
    text = (
        "Live, each row sees every event before it. Frozen, counts and histories stop at the start "
        f"of the test period, {format_time(since)}, as they do if a model is never fed new events."
    )
    counts = next(iter(models.values()))[1]
    text += " Both are on the same {rows:,} rows, with {clicks:,} clicks.".format(**counts)
    return Section(FROZEN, text + note, TextTable(["", *header], rows))


def curves_section(
    title: str,
    models: Mapping[str, Sequence[Sequence[Epoch]]],
    dataset: Dataset,
    settings: Settings,
) -> Section:
    """`models` holds a curve for each seed."""
    epochs = [epoch.valid for seeds in models.values() for curve in seeds for epoch in curve]
    metric = deciding_metric(settings, dataset.label is not None, epochs)
    text = f"A line a run. The epoch with the best validation {METRIC_NAMES[metric]} is kept."
    picture = figures.learning_curves(list(models.values()), metric)
    return Section(title, text, None, picture, list(models))


def diagnosis_sections(
    dataset: Dataset,
    samples: Samples,
    models: Mapping[str, Sequence[Array]],
    note: str,
    new_after: int | None = None,
) -> list[Section]:
    """Calibration, and accuracy by slice. `models` holds the scores of `samples` for each seed."""
    sampled, legend = dataset.label is None, list(models)
    curves = [
        calibration_curve(pooled.label, np.concatenate(seeds), weight=pooled.weight)
        for seeds in models.values()
        for pooled in [samples.take(np.tile(np.arange(len(samples.label)), len(seeds)))]
    ]
    if sampled:
        outcome = "Share of rows that are clicks rather than sampled negatives"
        text = "Half of these rows are clicks by construction, so neither axis is a click rate."
    else:
        outcome, text = "Observed click rate", "On the dashed line, scores are true click rates."
    text = f"Test rows in up to ten equal bins of score. {text}{note}"
    sections = [Section("Calibration", text, None, figures.calibration(curves, outcome), legend)]

    new = "had no event in the training part"
    if new_after is not None:
        new = f"was first seen after {format_time(new_after)}"
    captions = {
        "Accuracy by history length": "By the number of clicks that the user had made before.",
        "Accuracy by time since the last event": "By the time since the user's last click.",
        "Known against new items": f"A new item {new}."
        + (" A negative counts with the click that it was drawn for." if sampled else ""),
    }
    sliced = slices(dataset, samples, new_after)
    for (title, text), groups in zip(captions.items(), sliced, strict=True):
        values = [
            [accuracy(samples, seeds, rows, within_users=sampled) for rows in groups.values()]
            for seeds in models.values()
        ]
        sizes = {name: len(rows) for name, rows in groups.items()}
        picture = figures.accuracy_by_group(sizes, values, "GAUC" if sampled else "AUC")
        text += f" Bars start at 0.5, which is chance. Groups with no rows are left out.{note}"
        sections.append(Section(title, text, None, picture, legend))
    return sections


def interests_section(model: str, traced: Interests | None) -> Section:
    title = "One user's interests"
    if traced is None:
        return Section(title, "Not shown: the busiest user has not clicked on two different items.")
    topics = (
        f"commonest values of “{traced.grouping}”, each scored by its most popular items"
        if traced.grouping
        else "most clicked items"
    )
    text = (
        f"How {model} divides its scores for the busiest user, “{traced.user}”, among their "
        f"{topics}, knowing only earlier events. The ticks below are the user's own clicks."
    )
    if traced.whole_days:
        text += " Their times are whole days, so there was no time of day to learn."
    legend = [topic.name for topic in traced.topics]
    return Section(title, text, None, figures.interests(traced), legend)
