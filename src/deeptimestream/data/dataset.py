"""A log made ready for one protocol: sorted, split, indexed, and able to give out samples."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from deeptimestream.arrays import Array, Keep, changes, frozen, keeper_for, stable_order
from deeptimestream.counters.counter import NEVER
from deeptimestream.data.batches import Rows
from deeptimestream.data.entities import Entities, Vocabularies, fit_vocabularies
from deeptimestream.data.feed import Feed
from deeptimestream.data.log import EventLog
from deeptimestream.data.negatives import NONE_LEFT, Negatives
from deeptimestream.data.splits import PART_NAMES, TRAIN, split_by_last, split_by_time
from deeptimestream.data.timelines import Segment
from deeptimestream.data.vocabulary import Bags
from deeptimestream.errors import InputError
from deeptimestream.kernels.simd import kernel
from deeptimestream.settings import Settings

_EVALUATION_SEED = 2020  # fixed: every model meets the same test negatives


class Samples(NamedTuple):
    rows: Rows
    label: Array


class Dataset:
    """Events are numbered in timeline order: by user, then by time."""

    def __init__(
        self,
        log: EventLog,
        settings: Settings,
        vocabularies: Vocabularies | None = None,
        keep: Keep | None = None,
    ) -> None:
        """Vocabularies come from the training part, unless a model brings its own."""
        _check_protocol(log, settings)
        self.log, self.settings, keep = log, settings, keep or keeper_for(len(log))
        paper = settings.protocol == "paper"
        ties = [] if paper else [log.item] if log.label is None else [log.item, log.label]
        self.order = order = keep(stable_order(log.user, log.time, *ties))
        self.user, self.item, self.time = (keep(c[order]) for c in (log.user, log.item, log.time))
        self.label = None if log.label is None else keep(log.label[order])
        self.tie = keep(_tie_breakers(self.user, self.time)) if paper else None
        if paper or settings.split == "last":
            time = self.time if self.tie is None else self.time + self.tie
            self.part = split_by_last(self.user, time, log.user_ids)
        else:
            self.part = split_by_time(self.time)

        if vocabularies is None:
            training = np.zeros(len(log), dtype=bool)
            training[order] = self.part == TRAIN
            vocabularies = fit_vocabularies(log, training)
        self.vocabularies = vocabularies
        self.entities = Entities(log, vocabularies)
        columns = self.user, self.item, self.time, self.label
        self.segment = Segment.of_sorted(*columns, self.entities.category, self.tie, keep)
        self.born = np.full(len(log.item_ids), NEVER)  # the time of each item's first event
        np.minimum.at(self.born, self.item, self.time)
        self._keep = keep

    @cached_property
    def context(self) -> Bags | None:
        """A bag for each event, in the log's order."""
        if "context" not in self.vocabularies:
            return None
        return Bags(*map(self._keep, self.vocabularies["context"].encode(self.log.context)))

    @cached_property
    def negatives(self) -> Negatives | None:
        if self.label is not None:
            return None
        return Negatives(self.segment.clicks, self.born, self.part, self.settings, self._keep)

    @cached_property
    def is_sample(self) -> Array:
        """Every impression is a sample; a click is one if it has a history."""
        if self.label is not None:
            return np.ones(len(self.label), dtype=bool)
        time, first = self.segment.clicks.user_time, changes(self.user)
        joined = np.zeros(len(self.log.user_ids), dtype=np.int64)
        joined[self.user[first]] = time[first]
        has_history = time > joined[self.user]
        if self.settings.protocol == "paper":
            return has_history
        # No negative is as new as an item at its first click, so that click would give itself away.
        return has_history & (self.time > self.born[self.item])

    def feed(self, settings: Settings) -> Feed:
        return Feed([self.segment], [self.segment], self.entities, settings)

    def events(self, part: int) -> Array:
        """The events of a part that are samples."""
        events = self._keep(np.flatnonzero((self.part == part) & self.is_sample))
        if not len(events):
            raise InputError(
                f"The {PART_NAMES[part]} part of this log has nothing to score. It needs more "
                "events at distinct times, by users who clicked before, on items seen before."
            )
        return events

    def held_out(self, part: int) -> Samples:
        samples = self.samples(self.events(part), part)
        if not len(samples.label):
            raise InputError(
                f"No click in the {PART_NAMES[part]} part has an item that could be its negative. "
                "The log needs more items and users, or other --negatives."
            )
        return samples

    def samples(
        self, events: Array, part: int, negatives: int = 1, seed: int = _EVALUATION_SEED
    ) -> Samples:
        """Impressions as they are, or each click followed by negatives from no later `part`."""
        if self.negatives is None:
            assert self.label is not None
            item, label = self.item[events], self.label[events]
        else:
            drawn = self.negatives.draw(events, negatives, seed, part)
            possible = (drawn != NONE_LEFT).all(axis=1)
            item = np.column_stack([self.item[events], drawn])[possible].ravel()
            events = np.repeat(events[possible], 1 + negatives)
            label = np.zeros(len(events), dtype=np.int8)
            label[:: 1 + negatives] = 1
        context = None if self.context is None else self.context.take(self.order[events])
        tie = None if self.tie is None else self.tie[events]
        return Samples(Rows(self.user[events], item, self.time[events], context, tie=tie), label)


def _tie_breakers(user: Array, time: Array) -> Array:
    """The microseconds to add so that each user's times strictly rise in the given order."""
    tie = np.zeros(len(time), dtype=np.int64)
    _spread_ties(frozen(user, np.int32), frozen(time, np.int64), tie)
    return tie


@kernel
def _spread_ties(user: Array, time: Array, tie: Array) -> None:
    for event in range(1, len(time)):
        if user[event] == user[event - 1]:
            tie[event] = max(time[event - 1] + tie[event - 1] + 1 - time[event], 0)


def _check_protocol(log: EventLog, settings: Settings) -> None:
    if not len(log):
        raise InputError("The log has no events.")
    if log.label is not None and (settings.protocol == "paper" or settings.negatives != "uniform"):
        raise InputError(
            "This log has labels, so its non-clicks are the negatives. Leave out --negatives and "
            "--protocol, or keep the clicks alone with --keep-if and --no-label."
        )
