"""How a model reads its events' types, weights, positions and outcomes. It is part of the spec."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from deeptimestream.features.vocabulary import QUANTILES
from deeptimestream.log.event_log import EventLog
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for

EventType = Literal["clicks", "impressions"]

_FIT_EVENTS = 2_000_000
_HEAVIEST = 2.0**32  # above any weight
# In a down-sampled log a small count is 0 or a whole weight, where live traffic has all between. In
# units of that weight its logarithm is nearly linear there, and so has a like mean in both.
_SAMPLED_FROM = 1.5  # the typical weight
_EXPOSURE_ROUNDS = 200


@dataclass(frozen=True)
class Factor:
    """A piecewise linear function of one mark, which is flat past its ends."""

    mark: str
    points: tuple[float, ...]
    values: tuple[float, ...]
    missing: float = 1.0

    def __call__(self, column: Array) -> Array:
        return np.where(np.isnan(column), self.missing, np.interp(column, self.points, self.values))

    @property
    def is_outcome(self) -> bool:
        return self.mark.startswith("outcome:")


class Positions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    exposure: Factor  # how much a position multiplies clicks, for one and the same item
    shares: tuple[float, ...]  # of the impressions


class MarkSpec(BaseModel):
    """The default is that of a log with no marks."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    names: tuple[str, ...] = ()  # as `Schema.marks`
    types: tuple[str, ...] = ()
    impression_type: int | None = None
    objectives: int = 1
    units: dict[EventType, float] = {}  # of counts, where rows have weights
    outcomes: dict[EventType, tuple[Factor, ...]] = {}  # twice the quantile, so 1 on average
    positions: Positions | None = None

    @classmethod
    def fit(cls, log: EventLog, training: Array) -> Self:
        """From the events that the mask `training` marks."""
        if log.marks is None:
            return cls()
        schema, labels = log.schema, log.labels
        rows = store_for(len(log)).where(np.asarray, training)
        rows = rows[:: max(len(rows) // _FIT_EVENTS, 1)]
        marks = dict(zip(schema.marks, log.marks[rows].T.astype(np.float64), strict=True))
        weight = marks.get("weight", np.ones(len(rows)))
        shown, clicked = labels.is_impression[rows], labels.is_click[rows]
        groups: dict[EventType, Array] = {"clicks": clicked, "impressions": shown}
        # Where one row holds an impression and its labels, its outcomes are the impression's.
        has_own = "event" in schema.columns or not schema.labelled
        outcomes = {
            events: tuple(
                _quantiles(name, column[chosen], weight[chosen])
                for name, column in marks.items()
                if name.startswith("outcome:") and not np.isnan(column[chosen]).all()
            )
            for events, chosen in groups.items()
            if has_own or events == "impressions"
        }
        positions = None
        if "position" in marks and (known := shown & ~np.isnan(marks["position"])).any():
            place, item = marks["position"][known].astype(np.int64), log.item[rows[known]]
            label = labels.bits[rows[known]] & 1
            positions = _positions(place, item, weight[known], label, len(schema.positions))
        return cls(
            names=schema.marks,
            types=schema.types,
            impression_type=schema.impression_type,
            objectives=len(schema.objectives),
            units={e: _unit(weight[chosen]) for e, chosen in groups.items() if "weight" in marks},
            outcomes={events: factors for events, factors in outcomes.items() if factors},
            positions=positions,
        )

    def weight(self, events: EventType) -> tuple[Factor, ...]:
        """The factor that the rows' weights give to counts of these events, if there is one."""
        if events not in self.units:
            return ()
        return (Factor("weight", (0, _HEAVIEST), (0, _HEAVIEST / self.units[events])),)

    def is_sampled(self, events: EventType) -> bool:
        return self.units.get(events, 1) > 1


def _unit(weight: Array) -> float:
    typical = np.square(weight).sum() / weight.sum() if weight.any() else 1
    return float(typical if typical > _SAMPLED_FROM else 1)


def _quantiles(name: str, column: Array, weight: Array) -> Factor:
    is_given = ~np.isnan(column)
    given, weight = column[is_given], weight[is_given] + np.finfo(float).tiny
    levels = np.linspace(0, 1, QUANTILES)
    points = np.unique(np.quantile(given, levels, method="inverted_cdf", weights=weight))
    values = np.linspace(2, 0, len(points))[::-1]
    # A row with no value counts as an average one if most have a value, and else not at all.
    usual = np.average(np.interp(given, points, values), weights=weight) * (is_given.mean() > 0.5)
    return Factor(name, tuple(points.tolist()), tuple(values.tolist()), float(usual))


def _positions(place: Array, item: Array, weight: Array, label: Array, size: int) -> Positions:
    """Fits clicks = impressions × the item's appeal × the position's exposure, in turns."""
    cells, cell = np.unique(item.astype(np.int64) * size + place, return_inverse=True)
    item_of, place_of = np.unique(cells // size, return_inverse=True)[1], cells % size
    shown, clicked = np.bincount(cell, weight), np.bincount(cell, weight * label)
    by_item, by_place = np.bincount(item_of, clicked), np.bincount(place_of, clicked, size)
    exposure, tiny = np.ones(size), np.finfo(float).tiny
    for _ in range(_EXPOSURE_ROUNDS):
        appeal = by_item / (np.bincount(item_of, shown * exposure[place_of]) + tiny)
        # One click of prior, so that a position that is hardly used counts as an average one.
        exposure = (by_place + 1) / (np.bincount(place_of, shown * appeal[item_of], size) + 1)
        exposure *= (shown.sum() + tiny) / (shown @ exposure[place_of] + tiny)
    return Positions(
        exposure=Factor("position", tuple(range(size)), tuple(exposure.tolist())),
        shares=tuple(np.bincount(place, weight / (weight.sum() + tiny), size).tolist()),
    )
