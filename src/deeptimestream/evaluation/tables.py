"""Figures as text, for the terminal and for the report alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from deeptimestream.evaluation.record import (
    CATALOGUE_FIGURES,
    NEW_ITEMS,
    REQUEST_FIGURES,
    SHORTLIST_NDCG,
    WITH_POSITION,
    Metrics,
    sections,
)
from deeptimestream.settings import NO_STREAM

METRIC_NAMES = {
    "gauc": "GAUC",
    "auc": "AUC",
    "log_loss": "log loss",
    "calibration": "predicted / actual clicks",
    "ndcg_at_10": "NDCG@10",
    "recall_at_10": "Recall@10",
    "mrr": "MRR",
    SHORTLIST_NDCG: "shortlist NDCG@10",
    "request_auc": "request AUC",
    "request_ndcg": "request NDCG@10",
    "request_mrr": "request MRR",
}
ROW_FIGURES = ("gauc", "auc", "log_loss")
COUNT_NAMES = {"rows": "rows", "clicks": "clicks", "gauc_users": "users in GAUC"}
_WORDS = {NEW_ITEMS: "new items", WITH_POSITION: "with position"}
NOT_CLICK_RATES = "Negatives were sampled, so scores rank items but are not click rates."


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]  # the first cell names the row
    marked: str | None = None  # the name of a row to draw the eye to

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in lines
        )


def number(value: float | None, spec: str = ".4f", unit: str = "") -> str:
    return "n/a" if value is None else f"{value:{spec}}{unit}"


def metric_cells(metrics: Metrics, names: Iterable[str] = ROW_FIGURES) -> list[str]:
    return [number(metrics.get(name)) for name in names]


def count_cells(metrics: Metrics) -> list[str]:
    return [number(metrics.get(key), ",") for key in COUNT_NAMES]


def left_out_note(part: str, metrics: Metrics) -> str:
    """A sentence, or nothing if every click was scored."""
    if not (count := metrics.get("clicks_left_out")):
        return ""
    return (
        f"{count:,} of the {count + metrics['clicks']:,} clicks are left out of “{part}”: "
        "a user's first, and those on an item too new to have a negative like it."
    )


def metrics_table(
    parts: Mapping[str, Metrics], labelled: bool, marked: str | None = None
) -> TextTable:
    """A row for each part. Calibration means something on impressions only."""
    names = [*ROW_FIGURES, *["calibration"] * labelled]
    header = ["", *(METRIC_NAMES[name] for name in names), *COUNT_NAMES.values()]
    rows = [[part, *metric_cells(of, names), *count_cells(of)] for part, of in _named(parts)]
    return TextTable(header, rows, marked)


def ranking_table(
    parts: Mapping[str, Metrics], labelled: bool, marked: str | None = None
) -> TextTable | None:
    """The figures of whole lists: requests or the catalogue. None if no part has any."""
    names: Sequence[str] = REQUEST_FIGURES if labelled else CATALOGUE_FIGURES
    if any(SHORTLIST_NDCG in metrics for metrics in parts.values()):
        names = (SHORTLIST_NDCG,)
    count, counted = ("requests", "requests") if labelled else ("ranked_clicks", "clicks ranked")
    rows = [
        [part, *metric_cells(of, names), number(of[count], ",")]
        for part, of in _named(parts)
        if of.get(count)
    ]
    header = ["", *(METRIC_NAMES[name] for name in names), counted]
    return TextTable(header, rows, marked) if rows else None


def _named(parts: Mapping[str, Metrics]) -> list[tuple[str, Metrics]]:
    return [
        (", ".join(filter(None, [part, *(_WORDS.get(s, s) for s in section.split("/"))])), of)
        for part, metrics in parts.items()
        for section, of in sections(metrics).items()
    ]


def model_name(base: str, dynamics: str) -> str:
    return f"{base} alone" if dynamics == NO_STREAM else f"{base} + {dynamics}"
