"""A log made ready for one protocol: sorted, split, indexed, and able to give out samples."""

import numpy as np
import pyarrow as pa

from deeptimestream.errors import InputError
from deeptimestream.features.counter import NEVER, Groups
from deeptimestream.features.entities import Entities, Vocabularies, fit_vocabularies
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.marks import MarkSpec
from deeptimestream.features.spec import FeatureSpec
from deeptimestream.features.store import FeatureStore
from deeptimestream.features.timelines import EventColumns, Segment
from deeptimestream.features.vocabulary import Bags
from deeptimestream.log.attributes import BEFORE, SHOWN
from deeptimestream.log.event_log import EventLog
from deeptimestream.ops.cpu.search import bisect_each
from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.sampling.candidates import Candidates, Samples
from deeptimestream.sampling.negatives import NONE_LEFT, Negatives
from deeptimestream.sampling.slates import check_slates
from deeptimestream.sampling.splits import (
    PART_NAMES,
    TEST,
    TRAIN,
    split_by_last,
    split_by_time,
    time_cuts,
)
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array, digest, frozen
from deeptimestream.storage.columns import ColumnStore, in_memory
from deeptimestream.storage.disk import store_for
from deeptimestream.storage.lazy import lazy

_EVALUATION_SEED = 2020  # fixed: every model meets the same test negatives
FEWEST_CLICKS = 5  # and non-clicks, that a figure is given for


class Dataset:
    """Events are numbered in timeline order: by user, then by time."""

    def __init__(
        self,
        log: EventLog,
        settings: Settings,
        vocabularies: Vocabularies | None = None,
        store: ColumnStore | None = None,
    ) -> None:
        """Vocabularies come from the training part, unless a model brings its own."""
        _check_protocol(log, settings)
        store = (store or store_for(len(log), log.index)).under(settings.protocol)
        self.log, self.settings, self.store = log, settings, store
        self.order, self.user, self.item, self.time, *label = store.indexed("events", self._sort)
        self.marks = self.bits = None  # the bits of `Labels`, where events have types
        if log.marks is not None:
            (self.marks,) = store.indexed("marks", lambda: [self.in_order(log.marks)])  # type: ignore[arg-type]
        if log.schema.types:
            (self.bits,) = store.indexed("bits", lambda: [self.in_order(log.labels.bits)])
        self.label = label[0] if label else None  # of the main objective, in a log of impressions
        self._is_click = self.label
        if self.bits is not None and log.schema.labelled:
            self.label = store.map(lambda bits: (bits & 1).view(np.int8), self.bits)
            self._is_click = self.in_order(log.labels.is_click)
        paper = settings.protocol == "paper"
        self.tie = _tie_breakers(self.user, self.time, store) if paper else None
        self.vocabularies = vocabularies or fit_vocabularies(log, self._training_mask())
        self.entities = Entities(log, self.vocabularies)
        self.groups, self.segment = Groups.of(self.user), self._segment(None)
        # Of each item, strays aside.
        (self.first_seen,) = store.indexed("first seen", self._first_times)

    def in_order(self, column: Array) -> Array:
        """A column of the log, in timeline order."""
        return self.store.take(column, self.order)

    def _segment(self, context: Array | None) -> Segment:
        events = EventColumns(self.user, self.item, self.time, context, self.marks)
        grouped = self.store.under(f"grouped by {self.entities.grouping!r}")
        return Segment.of_sorted(events, self._is_click, self.entities, self.tie, grouped)

    def _sort(self) -> list[Array]:
        log, store = self.log, self.store
        label: list[Array] = [] if log.label is None else [log.label]
        columns: list[Array] = [log.user, log.item, log.time, *label]
        ties = [] if self.settings.protocol == "paper" else [log.item, *label]
        if (types := log.mark("type")) is not None:
            ties.append(store.map(lambda code: code.astype(np.int8), types))
        order = store.order(log.user, log.time, *ties)
        return [order, *(store.take(column, order) for column in columns)]

    def _first_times(self) -> list[Array]:
        first_seen = np.full(len(self.log.item_ids), NEVER)
        for block in self.store.blocks(len(self.time)):
            time = self.time[block]
            np.minimum.at(
                first_seen, self.item[block], np.where(time < self.log.period.floor, NEVER, time)
            )
        return [first_seen]

    def _training_mask(self) -> Array:
        """In the log's order."""
        training = np.zeros(len(self.log), dtype=bool)
        for block in self.store.blocks(len(training)):
            training[self.order[block]] = self.part[block] == TRAIN
        return training

    @lazy
    def cuts(self) -> tuple[int, int]:
        return time_cuts(self.log, self.settings)

    @lazy
    def part(self) -> Array:
        store = self.store
        if self.settings.has_test_period:
            dates = self.settings.valid_from, self.settings.test_from
            name = f"split at {dates}" if dates != (None, None) else "split by time"
            return store.indexed(name, lambda: [split_by_time(self.time, self.cuts, store)])[0]
        return self.split_by_last(slice(None))

    @lazy
    def items_turn_over(self) -> bool:
        """Whether most of validation's impressions are of items that training has not seen."""
        if self.label is None or not self.settings.has_test_period:
            return False
        (valid_from, test_from), rows, new = self.cuts, 0, 0
        for block in self.store.blocks(len(self.time)):
            time = self.time[block]
            item = self.item[block][(time >= valid_from) & (time < test_from)]
            rows, new = rows + len(item), new + int((self.first_seen[item] >= valid_from).sum())
        return new > rows / 2

    def split_by_last(self, events: Array | slice) -> Array:
        time = self.time if self.tie is None else self.store.map(np.add, self.time, self.tie)
        among = None
        if self.bits is not None:  # the impressions that have a label, or else the targets
            among = self.bits[events] != 0 if self.label is None else self.is_sample[events]
        return split_by_last(self.user[events], time[events], self.log.user_ids, self.store, among)

    @lazy
    def mark_spec(self) -> MarkSpec:
        return MarkSpec() if self.marks is None else MarkSpec.fit(self.log, self._training_mask())

    @lazy
    def context(self) -> Bags | None:
        """A bag for each event, in the log's order."""
        if "context" not in self.vocabularies:
            return None
        return self.vocabularies["context"].encode_all(self.log.context, self.store)

    @lazy
    def negatives(self) -> Negatives | None:
        if self.label is not None:
            return None
        return Negatives(self.segment.clicks, self.first_seen, self.part, self.settings, self.store)

    @lazy
    def is_sample(self) -> Array:
        """An impression is a sample once its label is known, and a click if it has a history."""
        if self.settings.slate:  # only now, as events that merely count need no requests
            check_slates(self.log)
        if self.label is not None and self.bits is None:
            return np.ones(len(self.label), dtype=bool)
        if self._is_click is not None:
            is_open = self.log.labels.is_open
            return self.store.map(lambda c, time: ~c & ~is_open(time), self._is_click, self.time)
        user_time, joined = self.segment.clicks.user_time, np.full(len(self.log.user_ids), NEVER)
        np.minimum.at(joined, self.user, user_time)
        if self.log.anonymous is not None:  # their clicks are all that there is to learn them from
            joined[self.log.anonymous] = -NEVER

        def is_sample(user: Array, item: Array, time: Array) -> Array:
            if self.settings.protocol == "paper":
                return time > joined[user]
            # No negative is as new as an item at its first click, so that would give itself away.
            return (time > joined[user]) & (time > self.first_seen[item])

        found = self.store.map(is_sample, self.user, self.item, user_time)
        return found if self.bits is None else self.store.map(np.logical_and, found, self.bits)

    def feature_store(self, spec: FeatureSpec) -> FeatureStore:
        segment, store = self.segment, self.store
        if spec.keys_of("context") and self.context is not None and segment.events.context is None:
            bags = (self.context.take(self.order[block]) for block in store.blocks(len(self.order)))
            (codes,) = store.join([self.vocabularies["context"].codes(each)] for each in bags)
            segment = self.segment = self._segment(codes)
        return FeatureStore([segment], [segment], self.entities, spec, self.log.period.floor)

    def fingerprint(self, *more: Array | pa.Array) -> str:
        """Of all that a model can see, and of `more`. The files' names and formats do not enter."""
        items, users = np.arange(len(self.log.item_ids)), np.arange(len(self.log.user_ids))
        columns = [
            self.user,
            self.item,
            self.time,
            self.label,
            *more,
            self.entities.category(items),
        ]
        if self.context is not None:
            columns += [self.order, *self.context]
        if self.marks is not None:
            columns += [self.marks, self.bits]
        for stated in self.log.changes.values():
            columns += stated
        for name, bags in self.entities.bags.items():
            columns += bags.take(users if name == "profile" else items)
        return digest(*(column for column in columns if column is not None))

    def events(self, part: int) -> Array:
        """The events of a part that are samples."""
        events = self.store.where(
            lambda parts, sample: (parts == part) & sample, self.part, self.is_sample
        )
        labels, window = self.log.labels, self.log.schema.attribution_window
        if window and part != TEST and self.settings.has_test_period:  # see `Labels.cuts`
            is_closed = lambda events: ~labels.is_open(self.time[events], self.cuts[1] - 1)  # noqa: E731
            events = self.store.take(events, self.store.where(is_closed, events))
        if not len(events):
            needs = (
                "more events at distinct times, by users who clicked before, on items seen before"
            )
            if window:
                needs = "to be several times as long as --attribution-window"
            if self.settings.valid_from or self.settings.test_from:
                needs += ", or other --valid-from and --test-from"
            raise InputError(
                f"The {PART_NAMES[part]} part of this log has nothing to score. It needs {needs}."
            )
        return events

    def moments(self, events: Array) -> Array:
        """For each event, the first of its user at its time."""
        time = frozen(self.time, np.int64)
        return bisect_each(
            time, frozen(time[events], np.int64), *self.groups.find(self.user[events])
        )

    def of_objective(self, events: Array, objective: int = 0) -> Array:
        """Those of these samples that tell of an objective. Every impression does."""
        if self.label is not None or (bits := self.bits) is None:
            return events
        return self.store.take(events, self.store.where(lambda e: bits[e] >> objective & 1, events))

    def held_out(self, part: int) -> Samples:
        """For the main objective."""
        samples = self.samples(self.of_objective(self.events(part)), part, store=self.store)
        self.check_held_out(samples, part)
        return samples

    def check_held_out(self, samples: Samples, part: int) -> None:
        if not len(samples.label) and self.bits is None:
            raise InputError(
                f"No click in the {PART_NAMES[part]} part has an item that could be its negative. "
                "The log needs more items and users, or other --negatives."
            )
        self.check_enough(samples.label, part)

    def check_enough(self, label: Array, part: int) -> None:
        if few := too_few(label):
            other = ", or --split last" if self.settings.has_test_period else ""
            if self.settings.valid_from or self.settings.test_from:
                other = ", or other --valid-from and --test-from"
            raise InputError(
                f"The {PART_NAMES[part]} part of this log has {few}. Check that clicks are logged "
                f"throughout. Use a longer log{other}."
            )

    def clicks_among(self, chosen: Array, objective: int = 0) -> int:
        """Where negatives are sampled, samples or not. `chosen` is a mask of the events."""
        if self.label is not None:
            return 0
        bits = self.bits
        return int(np.count_nonzero(chosen if bits is None else bits[chosen] >> objective & 1))

    def visitors(self, user: Array, number: Array) -> Array:
        """`user`, with a negative code for each anonymous event, which GAUC keeps apart.

        `number` tells events apart. A click and its sampled negatives share one.
        """
        if self.log.anonymous is None:
            return user
        return np.where(user == self.log.anonymous, UNKNOWN - 1 - number, user).astype(np.int32)

    def samples(
        self,
        events: Array,
        part: int,
        negatives: int = 1,
        seed: int = _EVALUATION_SEED,
        store: ColumnStore = in_memory,
        catalogue_at: int = NEVER,
    ) -> Samples:
        """Impressions as they are, or each click followed by negatives from no later `part`.

        Clicks and negatives are on items seen before `catalogue_at`.
        """
        events, item, label = store.join(
            self._candidates(events[block], part, negatives, seed, catalogue_at)
            for block in store.blocks(len(events))
        )
        context = None
        if self.context is not None:
            bags = (self.context.take(self.order[events[b]]) for b in store.blocks(len(events)))
            context = Bags.of_blocks(bags, store)
        user, time = store.take(self.user, events), store.take(self.time, events)
        tie = None if self.tie is None else store.take(self.tie, events)
        user = user if self.log.anonymous is None else store.map(self.visitors, user, events)
        phase = BEFORE if self.label is None else SHOWN
        request = None
        if (keys := self.log.request_key) is not None:
            request = store.map(lambda events: keys[self.order[events]], events)
        samples = Samples(Candidates(user, item, time, context, None, tie, phase, request), label)
        if self.marks is None:
            return samples
        marks = dict(zip(self.log.schema.marks, self.marks.T, strict=True))
        weight, position = (
            store.take(marks[n], events) if n in marks else None for n in ("weight", "position")
        )
        if position is not None:
            position = store.map(
                lambda code: np.nan_to_num(code, nan=-1).astype(np.int64), position
            )
        bits = store.take(self.bits, events) if len(self.log.schema.objectives) > 1 else None  # type: ignore[arg-type]
        return samples._replace(weight=weight, position=position, bits=bits)

    def _candidates(
        self, events: Array, part: int, negatives: int, seed: int, catalogue_at: int
    ) -> tuple[Array, Array, Array]:
        """The event, the item and the label of each sample."""
        if self.negatives is None:
            assert self.label is not None
            return events, self.item[events], self.label[events]
        drawn = self.negatives.draw(events, negatives, seed, part, catalogue_at)
        possible = (drawn != NONE_LEFT).all(axis=1) & (
            self.first_seen[self.item[events]] < catalogue_at
        )
        item = np.column_stack([self.item[events], drawn])[possible].ravel()
        label = np.zeros(len(item), dtype=np.int8)
        label[:: 1 + negatives] = 1
        return np.repeat(events[possible], 1 + negatives), item, label


def too_few(label: Array) -> str | None:
    """Words for a message, if these samples have too few clicks or non-clicks to judge by."""
    clicks = int(np.count_nonzero(label))
    count, kind = min((clicks, "click"), (len(label) - clicks, "non-click"))
    if count >= FEWEST_CLICKS:
        return None
    return (
        f"{count} {kind}{'s' * (count != 1)} among {len(label):,} rows that can be scored, too few "
        f"to judge a model by: it takes at least {FEWEST_CLICKS}"
    )


def _tie_breakers(user: Array, time: Array, store: ColumnStore) -> Array:
    """The microseconds to add so that each user's times strictly rise in the given order."""
    tie = store.zeros(len(time), np.int64)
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
    if settings.protocol == "paper" and (log.schema.types or log.anonymous is not None):
        raise InputError("--protocol paper is for known users and one type of event. Leave it out.")
    if settings.history == "shown" and not log.schema.labelled:
        raise InputError("--history shown needs a log of impressions. Leave it out.")
    if settings.history == "shown" and log.schema.no_user:
        raise InputError("With --no-user there are no histories. Leave out --history shown.")
    if settings.history == "shown" and "weight" in log.schema.columns:
        raise InputError(
            "A down-sampled log lacks most of what users were shown, so its histories would be "
            "unlike live ones. Leave out --history shown or --weight-col."
        )
    if log.schema.labelled and (settings.protocol == "paper" or settings.negatives != "uniform"):
        raise InputError(
            "This log has labels, so its non-clicks are the negatives. Leave out --negatives and "
            "--protocol, or keep the clicks alone with --keep-if and --no-label."
        )
