"""The learning curve, metrics and cut-off times that are saved with a model."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict

Metrics = dict[str, Any]
NEW_ITEMS, WITH_POSITION = "new_items", "with_position"  # sections of the metrics
SHORTLIST_NDCG = "shortlist_ndcg"  # what each epoch measures in place of NDCG@10
CURVES = "curves.csv"
VALID_FIGURES = ("gauc", "auc", "log_loss", SHORTLIST_NDCG, "request_auc")
CATALOGUE_FIGURES = ("ndcg_at_10", "recall_at_10", "mrr")
REQUEST_FIGURES = ("request_auc", "request_ndcg", "request_mrr")
# The other metrics are counts.
FIGURES = {*VALID_FIGURES, "calibration", *CATALOGUE_FIGURES, *REQUEST_FIGURES}


class Epoch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    epoch: int  # 0 is the model before its first step
    loss: float | None  # the target loss, over the epoch
    valid: Metrics
    seconds: float  # of training, so far

    def figures(self) -> dict[str, float | None]:
        valid = {f"valid_{name}": self.valid.get(name) for name in VALID_FIGURES}
        return {"epoch": self.epoch, "seconds": self.seconds, "train_loss": self.loss} | valid


def curves_csv(rows: Iterable[dict[str, float | None]], header: bool = True) -> str:
    """CSV text with a column for each of `Epoch.figures`. A missing figure is an empty cell."""
    names = list(Epoch(epoch=0, loss=None, valid={}, seconds=0).figures())
    cells = [["" if row.get(name) is None else str(row[name]) for name in names] for row in rows]
    return "".join(",".join(line) + "\n" for line in [names] * header + cells)


class Staleness(BaseModel):
    """Figures on a sample of the test period, with live counts and with frozen ones."""

    since: int
    live: Metrics
    frozen: Metrics
    events: int
    of_events: int


class TrainingRecord(BaseModel):
    """Times are microseconds."""

    model_config = ConfigDict(extra="forbid")

    learned_until: int  # the newest event that the weights have seen
    held_out_from: int | None  # the oldest test event; None once the test part is learned
    appended: int = 0  # events at the end of the log that came after the weights, by `with_events`
    best_epoch: int
    curve: list[Epoch]
    metrics: dict[str, Metrics]
    staleness: Staleness | None = None  # kept by a refit, after which it cannot be measured


def under(section: str, metrics: Metrics) -> Metrics:
    """Metrics stay flat, as experiment trackers want them: "buy/auc", "new_items/auc"."""
    return {f"{section.replace('/', '_')}/{name}": value for name, value in metrics.items()}


def sections(metrics: Metrics) -> dict[str, Metrics]:
    """The reverse of `under`. The main figures are the section ""."""
    found: dict[str, Metrics] = {}
    for name, value in metrics.items():
        section, _, figure = name.rpartition("/")
        found.setdefault(section, {})[figure] = value
    return found
