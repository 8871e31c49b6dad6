"""What each event is to a model, whichever way the log says so: by a label, a type, or neither."""

import numpy as np

from deeptimestream.log.attribution import Events, attribute, label_bits
from deeptimestream.log.period import SPLIT_SHARES, Period, time_cuts
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import store_for
from deeptimestream.storage.lazy import lazy


class Labels:
    """Columns with a row for each event, in the log's order."""

    def __init__(self, log: Events) -> None:
        self._log, self._store = log, store_for(len(log.time))
        self._types, self._impression = log.types, log.schema.impression_type

    def _all(self, value: bool) -> Array:
        return np.broadcast_to(value, len(self._log.time))

    @lazy
    def is_impression(self) -> Array:
        if self._types is None or self._impression is None:
            return self._all(self._log.schema.labelled)
        return self._store.map(lambda code: code == self._impression, self._types)

    @property
    def is_row(self) -> Array:
        """Whether an event was a row of its own, and not one of a row's several labels."""
        return self.is_impression if self._log.schema.has_several_labels else self._all(True)

    @lazy
    def is_click(self) -> Array:
        """In the wide sense: anything that a user did, of whichever type."""
        if self._log.label is not None:
            return self._log.label.view(bool)
        return self._all(True) if self._impression is None else ~self.is_impression

    @lazy
    def impression_of(self) -> Array:
        """See `attribute`."""
        return attribute(self._log, self._store)

    @lazy
    def bits(self) -> Array:
        """A bit for each objective: an impression's labels, or else the target that an event is."""
        if self._types is None:
            return self.is_click.view(np.uint8)
        if self._impression is not None:
            return label_bits(self._log, self.impression_of, self._store)
        schema = self._log.schema
        bit = np.zeros(len(schema.types), dtype=np.uint8)
        bit[: len(schema.targets)] = 1 << np.arange(len(schema.targets))
        return self._store.map(lambda code: bit[code.astype(np.int8)], self._types)

    def of(self, objective: int) -> Array:
        if self._types is None:
            return self.is_click
        return self._store.map(lambda bits: (bits >> objective & 1).view(bool), self.bits)

    @lazy
    def _end(self) -> int:
        return Period.of(self._log.time).end

    def is_open(self, time: Array, at: int | None = None) -> Array:
        """Whether a target could still label impressions of these times: by default, at the end."""
        if not (window := self._log.schema.attribution_window):
            return np.zeros(len(time), dtype=bool)
        return time > (self._end if at is None else at) - window

    def cuts(self, valid: int | None = None, test: int | None = None) -> tuple[int, int]:
        """When validation and test begin under a split by time. Either may be given.

        With an attribution window, the impressions that are still open when the test begins are in
        neither part: their labels would tell the model of the test period.
        """
        store, (before_valid, before_test) = self._store, SPLIT_SHARES
        if valid is None and test is None:
            default = self._default_cuts
            if not self._log.schema.attribution_window:
                return default
            test = default[1]
        if test is None:
            later = store.take(times := self._closed(), store.where(lambda t: t >= valid, times))
            share = (before_test - before_valid) / (1 - before_valid)
            test = time_cuts(later, store, (share, 0))[0] if len(later) else valid
        assert test is not None
        if valid is None:
            times = self._closed(test - 1)
            earlier = store.take(times, store.where(lambda time: time < test, times))
            share = before_valid / before_test
            valid = time_cuts(earlier, store, (share, 0))[0] if len(earlier) else test
        return valid, test

    @lazy
    def _default_cuts(self) -> tuple[int, int]:
        return time_cuts(self._closed(), self._store)

    def _closed(self, at: int | None = None) -> Array:
        """The times of the impressions whose labels are known by `at`, or else of all events."""
        time, store = self._log.time, self._store
        if self._impression is None:
            return time
        rows = store.where(lambda shown, t: shown & ~self.is_open(t, at), self.is_impression, time)
        return store.take(time, rows) if len(rows) else time[:1]
