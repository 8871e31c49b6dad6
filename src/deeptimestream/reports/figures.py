"""The report's pictures, as SVG. Legends are left to the page, so no user's text is drawn here."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, DayLocator
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from deeptimestream.evaluation.metrics import CalibrationCurve
from deeptimestream.evaluation.record import Epoch
from deeptimestream.evaluation.tables import METRIC_NAMES
from deeptimestream.reports.interests import Interests, to_local
from deeptimestream.units import DAY, HOUR

# Okabe and Ito's, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")

_INK, _FAINT = "#3d4654", "#e3e7ed"
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab2bf",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": _FAINT,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "dts",
    "text.color": _INK,
    "text.parse_math": False,
    "text.usetex": False,
    "xtick.color": _INK,
    "ytick.color": _INK,
}

P = ParamSpec("P")


def _picture(draw: Callable[P, Figure]) -> Callable[P, str]:
    """Draw in the report's style, and return a `data:` address."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        svg = io.BytesIO()
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            draw(*args, **kwargs).savefig(svg, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return render


def _panels(count: int, height: float = 2.7) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False, gridspec_kw={"wspace": 0.06})[0])


@_picture
def learning_curves(models: Sequence[Sequence[Sequence[Epoch]]], deciding: str) -> Figure:
    """A colour for each model, and a line for each of its seeds."""
    figure, panels = _panels(3)
    for seeds, colour in zip(models, COLOURS, strict=False):
        for curve in seeds:
            values = [(each.loss, each.valid["gauc"], each.valid[deciding]) for each in curve]
            for axes, column in zip(panels, np.array(values, dtype=float).T, strict=False):
                axes.plot([each.epoch for each in curve], column, "o-", color=colour, alpha=0.85)
    titles = "Training loss", "Validation GAUC", f"Validation {METRIC_NAMES[deciding]}"
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("y", nbins=4)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure


@_picture
def calibration(curves: Sequence[CalibrationCurve], outcome: str) -> Figure:
    figure, (axes,) = _panels(1, height=3.2)
    top = 1.05 * max(max(curve.score.max(), curve.rate.max(), 1e-3) for curve in curves)
    axes.plot([0, top], [0, top], "--", color="#aab2bf", linewidth=1)
    for curve, colour in zip(curves, COLOURS, strict=False):
        axes.plot(curve.score, curve.rate, "o-", color=colour, clip_on=False)
    axes.set(title=outcome, xlabel="mean score", xlim=(0, top), ylim=(0, top))
    return figure


@_picture
def accuracy_by_group(
    sizes: Mapping[str, int], models: Sequence[Sequence[float | None]], metric: str
) -> Figure:
    """Bars grow from 0.5, which is chance."""
    figure, (axes,) = _panels(1, height=2.5)
    places, width = np.arange(len(sizes)), min(0.8 / len(models), len(sizes) / 14)
    for number, (values, colour) in enumerate(zip(models, COLOURS, strict=False)):
        centres = places + (number - (len(models) - 1) / 2) * width
        for centre, value in zip(centres, values, strict=True):
            height = 0.5 if value is None else value
            axes.bar(centre, height - 0.5, 0.92 * width, 0.5, color=colour)
            text = "n/a" if value is None else f"{value:.3f}".removeprefix("0")
            axes.text(centre, max(height, 0.5), text, ha="center", va="bottom", fontsize=7)
    axes.set_xticks(
        places, [f"{name}\n{size:,} row{'s' * (size > 1)}" for name, size in sizes.items()]
    )
    axes.set(title=metric, xlim=(-0.5, len(sizes) - 0.5))
    axes.margins(y=0.12)
    return figure


@_picture
def interests(traced: Interests) -> Figure:
    figure, (by_hour, by_day) = _panels(2, height=3.3)
    # An hour that comes twice, as daylight saving ends, is drawn once.
    clock, once = np.unique(to_local(traced.hours, traced.timezone), return_index=True)
    midnights = to_local(traced.days, traced.timezone) // DAY * DAY
    hours, days = (clock - midnights[-1]) / HOUR, (midnights + 12 * HOUR).astype("M8[us]")
    top = 1.08 * max(max(*topic.by_hour, *topic.by_day, 0.1) for topic in traced.topics)
    for number, (topic, colour) in enumerate(zip(traced.topics, COLOURS, strict=False), 1):
        by_hour.plot(hours, np.take(topic.by_hour, once), color=colour)
        by_day.plot(days, topic.by_day, color=colour, marker="o" if len(days) < 3 else "")
        clicks = to_local(topic.clicks, traced.timezone)
        recent = clicks[(clicks >= midnights[0]) & (clicks < midnights[-1] + DAY)]
        for axes, ticks in ((by_hour, clicks % DAY / HOUR), (by_day, recent.astype("M8[us]"))):
            axes.plot(ticks, np.full(len(ticks), -0.045 * top * number), "|", color=colour, ms=6)

    by_hour.set_title(f"Share of interest over one day, {days[-1].astype('M8[D]')}")
    by_hour.set_xlabel(f"time of day, {traced.timezone}")
    by_hour.set_xticks(range(0, 25, 6), [f"{hour}:00" for hour in range(0, 25, 6)])
    by_day.set(title="Over the weeks, as daily means")
    by_day.set_xlim(days[0] - np.timedelta64(1, "D"), days[-1] + np.timedelta64(1, "D"))
    by_day.xaxis.set_major_locator(DayLocator(interval=len(days) // 3 + 1))
    by_day.xaxis.set_major_formatter(DateFormatter("%d %b"))
    for axes in (by_hour, by_day):
        axes.set_yticks(MaxNLocator(5, steps=[1, 2, 5]).tick_values(0, top))
        axes.set_ylim(-0.045 * top * (len(traced.topics) + 1), top)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure
