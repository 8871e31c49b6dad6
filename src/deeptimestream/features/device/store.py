"""`FeatureStore`'s reads of one segment, on a device. Codes and times are int64."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from deeptimestream.errors import SlowPathWarning
from deeptimestream.features.device.attributes import DeviceAttributes, DeviceBags, Tokens
from deeptimestream.features.device.columns import DeviceGroups, NotResidentError, Uploads
from deeptimestream.features.device.counter import DeviceCounter
from deeptimestream.features.entities import OWNER_TABLES, Entities
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.store import USER_GRACE, WATERMARK_EVENTS, FeatureStore
from deeptimestream.features.tensor_counts import clock_features
from deeptimestream.features.timelines import Timelines
from deeptimestream.log.attributes import AFTER
from deeptimestream.ops.devices import free_memory
from deeptimestream.ops.lookups import bisect, pair_sums
from deeptimestream.ops.parameters import PairTables, Sources

MEMORY_SHARE = 0.5  # of what is free: the rest is for the weights and a step
_BYTES_AN_EVENT, _BYTES_A_COLUMN = 96, 20  # with a sampler's; a column is a counter or context

Context = tuple[DeviceBags, Tokens]  # each candidate's


class DeviceQueries(NamedTuple):
    """As `Queries`."""

    user: Tensor
    time: Tensor
    as_of: Tensor
    tie: Tensor | int
    phase: int

    @property
    def tick(self) -> Tensor:
        return AFTER * torch.minimum(self.time, self.as_of) + self.phase


class DeviceCounts(NamedTuple):
    """As `Counts`."""

    query: Tensor
    candidate: Tensor
    now: Tensor
    pair_sums: Tensor | None


class DeviceTimelines:
    def __init__(self, timelines: Timelines, upload: Uploads) -> None:
        self._groups = DeviceGroups(timelines.groups, upload.device)
        columns = timelines.user, timelines.item, timelines.time, timelines.user_time
        self.user, self.item, self.time, self._user_time = map(upload, columns)
        self.marks = None if timelines.marks is None else upload(timelines.marks)

    def windows(
        self, user: Tensor, before: Tensor, most: int | None = None
    ) -> tuple[Tensor, Tensor]:
        low, high = self._groups.find(user)
        high = bisect(self._user_time, before, low, high)
        return low if most is None else torch.maximum(low, high - most), high


class DeviceStore:
    def __init__(self, store: FeatureStore, device: torch.device) -> None:
        """Raises `NotResidentError` for live events, rows' own values, or a log past memory."""
        segment, *others = *store.shared, *store.personal
        if any(each is not segment for each in others) or type(store.entities) is not Entities:
            raise NotResidentError("it has live events, or rows with values of their own")
        spec, entities = store.spec, store.entities
        self.spec, self.entities, self.device = spec, entities, device
        self.upload = upload = Uploads(segment.events, device)
        events = len(segment.events) + len(segment.clicks) * (segment.impressions is not None)
        columns = len(spec.counters) + len(spec.fields.get("context", ()))
        needed = events * (_BYTES_AN_EVENT + _BYTES_A_COLUMN * columns)
        if not upload and needed > MEMORY_SHARE * free_memory(device):
            cause = f"The log would take {needed / 2**30:.1f} GiB of the GPU's memory"
            warnings.warn(f"{cause}, so the host reads it, which is slower.", SlowPathWarning, 2)
            raise NotResidentError(cause)

        self.attributes = {
            name: DeviceAttributes(a, device) for name, a in entities.attributes.items()
        }
        self.history = DeviceTimelines(segment.history(spec), upload)
        self.clicks = DeviceTimelines(segment.clicks, upload)
        self._feed = upload(segment.of_type(spec.feed).in_order)
        self._feed_is_delayed = segment.impressions is None or spec.feed == "clicks"
        self._counters = {
            each: DeviceCounter(
                each, segment.of_type(each.events).counter(each), store.floor, upload
            )
            for each in spec.counters
        }
        if spec.pairs:
            visits = segment.clicks.visits
            self._visit_groups = DeviceGroups(visits.groups, device)
            self._visit_time, self._visit = upload(visits.time), upload(visits.position)
            *tables, self._repeats = (torch.tensor(t, device=device) for t in spec.pairs.weights)
            self.pair_tables = PairTables(*tables)

    def user_of(self, user: Tensor) -> Tensor:
        return user.masked_fill(user == self.entities.users.code_of_empty(), UNKNOWN)

    def visible_before(self, is_delayed: bool, queries: DeviceQueries) -> Tensor:
        _, time, as_of, *_ = queries
        return torch.minimum(as_of, time - self.spec.feedback_delay) if is_delayed else as_of

    def histories(self, queries: DeviceQueries) -> tuple[Tensor, Tensor]:
        before = self.visible_before(True, queries) + queries.tie
        return self.history.windows(self.user_of(queries.user), before, self.spec.max_history)

    def neighbourhoods(
        self, queries: DeviceQueries, history: tuple[Tensor, Tensor]
    ) -> Sources | None:
        if (spec := self.spec.pairs) is None:
            return None
        (low, high), before = history, self.visible_before(True, queries)
        event = high[:, None] - 1 - torch.arange(spec.sources, device=self.device)
        source = self.history.item[event.clamp(min=0)].long().masked_fill(event < low[:, None], -1)
        low, high = self._visit_groups.find(source)
        high = bisect(self._visit_time, before[:, None], low, high)
        clicks, low = self.clicks, torch.maximum(low, high - spec.visits)
        user, item, time = (column[:-1] for column in (clicks.user, clicks.item, clicks.time))
        return Sources(user, item, time, self._visit, source, low, high, before)

    def counts(
        self,
        queries: DeviceQueries,
        history: tuple[Tensor, Tensor],
        near: Sources | None,
        query: Tensor,
        item: Tensor,
        context: Context | None,
    ) -> DeviceCounts:
        spec, (user, time, _, tie, _), (low, high) = self.spec, queries, history
        seen_until = [self.visible_before(is_delayed, queries) for is_delayed in (False, True)]
        end = torch.searchsorted(self._feed[:-1], before := seen_until[self._feed_is_delayed])
        watermark = torch.where(end > 0, self._feed[(end - WATERMARK_EVENTS).clamp(min=0)], before)
        last_click = torch.where(high > low, self.history.time[(high - 1).clamp(min=0)], watermark)
        user_now = torch.minimum(time + tie, torch.maximum(watermark, last_click) + USER_GRACE)

        def features(
            counter: DeviceCounter, codes: dict[str, Tensor], rows: Tensor | slice
        ) -> Tensor:
            before, now = seen_until[counter.spec.is_delayed], watermark
            if counter.spec.is_personal:
                before, now = before + tie, user_now
            keys = [codes[key] for key in counter.spec.keys]
            return counter.features(keys, before[rows], now[rows], time[rows])

        own = {"user": self.user_of(user)}
        by_query = [features(self._counters[c], own, slice(None)) for c in spec.query_counters]
        keys = dict.fromkeys(key for counter in spec.candidate_counters for key in counter.keys)
        rows = user[query], item, context, queries.tick[query]
        codes = {key: self._key_codes(key, *rows) for key in keys}
        by_candidate = [features(self._counters[c], codes, query) for c in spec.candidate_counters]
        sums = None
        if near is not None and spec.pairs:
            repeats = (near.source[query] == item[:, None]).float() @ self._repeats
            sums = torch.cat(
                [pair_sums(near, self.pair_tables, watermark, query, item), repeats], 1
            )
            by_candidate.append((sums * spec.pairs.scale).log1p())
        return DeviceCounts(
            torch.cat([*by_query, clock_features(time, watermark)], dim=1),
            torch.cat([torch.empty(len(item), 0, device=self.device), *by_candidate], dim=1),
            user_now,
            sums,
        )

    def _key_codes(
        self, key: str, user: Tensor, item: Tensor, context: Context | None, tick: Tensor
    ) -> Tensor:
        """As `Entities.key_codes`."""
        owner, _, name = key.partition(":")
        if key == "category":
            return self.attributes["item_attributes"].category(item, tick)
        if not name:
            return self.user_of(user) if key == "user" else item
        if owner != "context":
            attributes = self.attributes[OWNER_TABLES[owner]]
            context = attributes.bags, attributes.take(user if owner == "user" else item, tick)
        assert context is not None
        place = self.entities.vocabularies[OWNER_TABLES[owner]].place_of(name)
        return context[0].codes(context[1], place)
