"""The values that live events give to attributes, set among those of the model's log."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from operator import itemgetter

import numpy as np
import pyarrow as pa

from deeptimestream.features.attributes import Attributes
from deeptimestream.features.counter import NEVER
from deeptimestream.log.attributes import ARROW_TYPES, Statements, Versions, versions_of
from deeptimestream.log.event_log import EventLog
from deeptimestream.reading.live import Features
from deeptimestream.reading.parsing import cells
from deeptimestream.storage.arrays import Array, ranges
from deeptimestream.storage.arrow import plain

# Of a run of equal values, the first and the last are kept, and any among an id's newest: another
# value that arrives late must find where that run resumes.
NEWEST_KEPT = 16

History = tuple[tuple[int, str], ...]  # ticks and cells, in order
Changed = dict[str, dict[int, int]]  # by attribute and code, the tick from which values differ


class Stated:
    """For the users, or for the items."""

    def __init__(self, owner: str, log: EventLog, attributes: Attributes | None) -> None:
        self._owner, self._schema, self._attributes = owner, log.schema, attributes
        self._table: pa.Table = getattr(log, f"{owner}_attributes")
        self._undated = {name: plain(self._table[name]) for name in self._table.column_names}
        self._logged = log.changes
        self._logged_until = {f: int(s.since.max(initial=-NEVER)) for f, s in log.changes.items()}
        names = [name for name in self._undated if f"{owner}:{name}" not in log.schema.namesakes]
        self.histories: dict[str, dict[int, History]] = {name: {} for name in names}

    def observe(self, rows: Iterable[tuple[int, int, Features]]) -> Changed:
        """Note what each code's event states at its tick. `apply` makes it count."""
        changed: Changed = {}
        for code, tick, features in rows:
            for name in features.keys() & self.histories.keys():
                if self._add(name, code, tick, features[name]):
                    since = changed.setdefault(name, {})
                    since[code] = min(tick, since.get(code, NEVER))
        return changed

    def _add(self, name: str, code: int, tick: int, cell: str) -> bool:
        """Whether it may change a value."""
        feature, history = f"{self._owner}:{name}", self.histories[name].get(code, ())
        place = bisect_left(history, (tick, cell))
        if history[place : place + 1] == ((tick, cell),):
            return False
        logged_until = self._logged_until.get(feature, -NEVER)
        if place and history[place - 1][1] == cell:
            since, cell = history[place - 1]
            near = [then for then, _ in history[max(place - 2, 0) : place + 1]]
            is_tied = near.count(since) > 1 or tick in near  # and the other value may win
            is_news = is_tied or since < logged_until
        else:
            value, undated = self._typed(name, cell), self._undated[name]
            known = undated[code].as_py() if code < len(undated) else None
            if value is None or (known is not None and feature in self._schema.overruled):
                return False
            is_news = bool(history) or logged_until != -NEVER or value != known
        history = (*history[:place], (tick, cell), *history[place:])
        old = len(history) - NEWEST_KEPT
        if old > 0 and history[old - 1][1] == history[old][1] == history[old + 1][1]:
            history = history[:old] + history[old + 1 :]
        self.histories[name][code] = history
        return is_news

    def _typed(self, name: str, cell: str) -> object:
        """None if it was meant for a model that typed it otherwise."""
        kind = self._schema.feature_kinds[feature := f"{self._owner}:{name}"]
        try:
            value = cells.READERS[kind](cell)  # type: ignore[operator]
        except ValueError:
            return None
        is_misfit = kind == "vector" and len(value or ()) != self._schema.vector_sizes.get(feature)
        return None if is_misfit else value

    def restore(self, saved: Mapping[str, Mapping[str, list[list]]]) -> Changed:
        """From `histories` as JSON gives it back."""
        for name, by_code in saved.items():
            self.histories[name] = {int(c): tuple(map(tuple, h)) for c, h in by_code.items()}
        return {n: {c: h[0][0] for c, h in by.items()} for n, by in self.histories.items() if by}

    def apply(self, changed: Changed) -> None:
        earliest: dict[int, int] = {}
        for code, tick in (pair for by_code in changed.values() for pair in by_code.items()):
            earliest[code] = min(tick, earliest.get(code, NEVER))
        if not earliest or self._attributes is None:
            return
        codes, since = np.array(sorted(earliest.items())).T
        undated = self._table.take(pa.array(codes, mask=codes >= len(self._table)))
        stated = {f"{self._owner}:{n}": self._since(n, codes, since) for n in self._undated}
        if versions := versions_of(self._owner, undated, stated):
            new = np.flatnonzero(versions.since >= since[versions.code])
            versions = Versions(
                codes[versions.code[new]], versions.since[new], versions.values.take(new)
            )
        self._attributes.change(codes, since, versions)

    def _since(self, name: str, codes: Array, since: Array) -> Statements:
        """The statements that decide these codes' values from then on, numbered by their place."""
        places, ticks, values = [], [], []
        for place, (code, tick) in enumerate(zip(codes.tolist(), since.tolist(), strict=True)):
            history = self.histories.get(name, {}).get(code, ())
            before = bisect_left(history, tick, key=itemgetter(0))
            first = bisect_left(history, history[before - 1][0], key=itemgetter(0)) if before else 0
            for then, cell in history[first:]:
                places.append(place)
                ticks.append(then)
                values.append(self._typed(name, cell))
        feature = f"{self._owner}:{name}"
        kind = ARROW_TYPES[self._schema.feature_kinds[feature]]
        parts = [Statements(np.array(places, int), np.array(ticks, int), pa.array(values, kind))]
        if logged := self._logged.get(feature):
            low, high = (np.searchsorted(logged.code, codes, side) for side in ("left", "right"))
            own = logged.take(ranges(low, high - low))
            parts.append(own._replace(code=np.repeat(np.arange(len(codes)), high - low)))
        return Statements.of(parts)
