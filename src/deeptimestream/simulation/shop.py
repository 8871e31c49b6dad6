"""A simulated shop or ad network: more structure, planted on top of a simulated log."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from deeptimestream.errors import InputError
from deeptimestream.log.event_log import EventLog
from deeptimestream.reading import read_events
from deeptimestream.simulation.simulator import END, Floats, Ints, Simulation
from deeptimestream.units import MINUTE, SECOND, WEEK

POSITIONS = 10
_POSITION_NOISE = 1.5  # the σ of an impression's position around its item's usual one
_PRICE_SPREAD = 0.5  # the σ of log prices
_VECTOR_NOISE = 0.5  # around a topic's vector, relative to the distance between topics
_LONGEST_DELAY = 10 * MINUTE  # of each step of the funnel


@dataclass(frozen=True, eq=False)
class Shop:
    """The users, items and times of `base`, with any of the following.

    Args:
        funnel: Rows have types. Minutes after a click or a view may come a cart, and then a buy.
        outcomes: A `watch_time`, which is longer the more the user likes the item.
        position_bias: Clicks fall with the position to this power. Items have usual positions.
        keep_negatives: The share of the unclicked impressions that are logged, with a `weight`.
        price_effect: The odds of a click fall with the price to this power. Prices change weekly.
        vector_size: Items have a `vector` of this length, in place of their category.
        anonymous: The share of the rows that have no user.
    """

    base: Simulation
    funnel: bool = False
    outcomes: bool = False
    position_bias: float = 0.0
    keep_negatives: float = 1.0
    price_effect: float = 0.0
    vector_size: int = 0
    anonymous: float = 0.0

    def __post_init__(self) -> None:
        if not (0 < self.keep_negatives <= 1 and 0 <= self.anonymous <= 1):
            raise InputError("`keep_negatives` must be in (0, 1], and `anonymous` in [0, 1].")
        if min(self.position_bias, self.price_effect, self.vector_size) < 0:
            raise InputError(
                "`position_bias`, `price_effect` and `vector_size` cannot be negative."
            )
        if not self.base.impressions and (
            self.position_bias or self.price_effect or self.keep_negatives < 1
        ):
            raise InputError("Positions, prices and down-sampling need `impressions=True`.")

    @cached_property
    def log(self) -> EventLog:
        return read_events(self.table(), items=self.items(), **self.options)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords with which `read_events` reads `table`, apart from `items`."""
        options: dict[str, Any] = {"outcome": ["watch_time"]} if self.outcomes else {}
        if self.funnel:
            options |= {"event_col": "event", "target": ["buy", "cart"]}
        if self.funnel and self.base.impressions:
            options |= {"target": ["click", "buy"], "impression": "impression"}
        options |= {"position_col": "position"} if self.position_bias else {}
        return options | ({"weight_col": "weight"} if self.keep_negatives < 1 else {})

    def items(self) -> pa.Table:
        """With vectors, they alone tell an item's topic. Prices are those at the log's end."""
        catalogue, random = self.base.catalogue, self._random(1)
        columns = {"item_id": catalogue.ids}
        if self.vector_size:
            vectors = random.normal(size=(len(catalogue.topic_names), self.vector_size))
            vectors = random.normal(vectors[catalogue.topic], _VECTOR_NOISE).astype(np.float32)
            columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), self.vector_size)
        else:
            columns["category"] = catalogue.topic_names.take(catalogue.topic)
        return pa.table(columns | ({"price": self._prices[:, 0]} if self.price_effect else {}))

    def table(self) -> pa.Table:
        """The events in order of time, as they would be in a file."""
        (user, item, time, label), random = self.base.events, self._random(0)
        size, columns = len(time), dict[str, Any]()
        chance = liking = self.probability(user, item, time)
        if self.price_effect:
            columns["price"] = self.price(item, time)
        if self.position_bias:  # the old ranker has favourites, which have nothing to do with taste
            usual = random.uniform(0, POSITIONS - 1, len(self.base.catalogue.ids))
            position = random.normal(usual[item], _POSITION_NOISE).round().clip(0, POSITIONS - 1)
            columns["position"] = 1 + position.astype(np.int8)
            chance = chance * columns["position"] ** -float(self.position_bias)
        clicked = random.random(size) < chance if self.base.impressions else label == 1
        if self.outcomes:
            columns["watch_time"] = random.lognormal(np.log(liking / liking.mean() * 30), 0.5)
        is_kept = clicked | (random.random(size) < self.keep_negatives)
        if self.keep_negatives < 1:
            columns["weight"] = np.where(clicked, 1, 1 / self.keep_negatives)
        if self.base.impressions and not self.funnel:
            columns["label"] = clicked.astype(np.int8)
        users = self.base.people.ids.take(user)
        ids = {
            "user_id": pc.if_else(random.random(size) < self.anonymous, None, users),
            "item_id": self.base.catalogue.ids.take(item),
        }
        steps = self._funnel(item, time, is_kept, clicked) if self.funnel else [("", time, is_kept)]
        tables = [
            pa.table(
                ids
                | {"timestamp": pa.array(when, pa.timestamp("us", "UTC"))}
                | ({"event": pa.repeat(name, size)} if name else {})
                | ({} if number else columns)
            ).filter(happens & (when < END))
            for number, (name, when, happens) in enumerate(steps)
        ]
        return pa.concat_tables(tables, promote_options="default").sort_by("timestamp")

    def _funnel(
        self, item: Ints, time: Ints, is_kept: Any, clicked: Any
    ) -> Iterator[tuple[str, Ints, Any]]:
        """Each step's type, its times, and a mask of the rows that get that far."""
        random, shown = self._random(2), self.base.impressions
        goes_on = random.uniform(0.1, 0.7, len(self.base.catalogue.ids))[item]
        if shown:
            yield "impression", time, is_kept
        for name in "click" if shown else "view", "cart", "buy":
            time = time + random.integers(1, _LONGEST_DELAY // SECOND, len(time)) * SECOND
            yield name, time, clicked
            clicked = clicked & (random.random(len(time)) < goes_on)

    def probability(self, user: ArrayLike, item: ArrayLike, time: ArrayLike) -> Floats:
        """As `Simulation.probability`, at the price of that time and in the first position."""
        chance = self.base.probability(user, item, time)
        if not self.price_effect:
            return chance
        odds = chance / (1 - chance) * (self.price(item, time) / 10) ** -self.price_effect
        return odds / (1 + odds)

    def price(self, item: ArrayLike, time: ArrayLike) -> Floats:
        week = (END - 1 - np.asarray(time)) // WEEK
        return self._prices[np.asarray(item), week.clip(0, self._prices.shape[1] - 1)]

    @cached_property
    def _prices(self) -> Floats:
        """[items, weeks before the end]."""
        shape = len(self.base.catalogue.ids), self.base.span // WEEK + 1
        return self._random(3).lognormal(np.log(10), _PRICE_SPREAD, shape).round(2)

    def _random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.base.seed, purpose, POSITIONS])
