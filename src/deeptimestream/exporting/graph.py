"""The module that is exported: one request becomes a `Batch`, and the network scores it."""

import copy
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from deeptimestream.exporting.counts import (
    CounterFeatures,
    item_counters,
    watermark_of,
)
from deeptimestream.exporting.inputs import describe_outputs
from deeptimestream.exporting.items import ItemCodes
from deeptimestream.exporting.pairs import PairFeatures
from deeptimestream.features.entities import ITEM_TABLES, OWNER_TABLES
from deeptimestream.features.ids import UNKNOWN
from deeptimestream.features.store import USER_GRACE
from deeptimestream.features.tensor_counts import clock_features
from deeptimestream.model.model import Model
from deeptimestream.nn.batch import Batch, Timing, TokenBags
from deeptimestream.nn.inputs import Embedded
from deeptimestream.ops.history import EqualWindows
from deeptimestream.sampling.batches import token_bags

GraphInputs = dict[str, Tensor]  # see `describe_inputs`


class Graph(nn.Module):
    """Items are embedded ahead, a row for each of `ItemCodes`. The last stands for new ones."""

    vectors: Tensor
    dense: Tensor | None
    item_keys: Tensor  # [codes, keys + 1], the attributes that counters go by, and the item

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network).cpu().eval().requires_grad_(False)
        self.spec, self.passed_in, store = model.spec, item_counters(model), model.feature_store
        self.counters = nn.ModuleList(CounterFeatures(model, each) for each in self.spec.counters)
        self.pairs = self.spec.pairs and PairFeatures(
            model, self.spec.pairs, watermark_of(model)[0]
        )
        self.starts = {name: torch.tensor(v.starts) for name, v in model.vocabularies.items()}
        self.outputs = describe_outputs(model)

        entities, (items, tick) = store.entities, ItemCodes.of(model).meanings()
        bags = {
            name: entities.bags[name].take(items, tick)
            for name in ITEM_TABLES
            if name in self.starts
        }
        vectors, dense = self.network.embeddings(token_bags(store, bags), *ITEM_TABLES)
        keys = [
            entities.key_codes(key, items, items, None, tick) for key in self.spec.keys_of("item")
        ]
        self.has_versions = len(items) > len(entities.items) + 1
        self.register_buffer("vectors", vectors)
        self.register_buffer("dense", dense)
        self.register_buffer("item_keys", torch.tensor(np.column_stack([*keys, items])))

    def forward(self, request: GraphInputs) -> tuple[Tensor, ...]:
        item, clicks, time = request["item"], request["history_item"], request["time"]
        candidates, length, zero = item.shape[0], clicks.shape[0], torch.zeros_like(time)
        history = EqualWindows(
            zero, zero + length, torch.zeros_like(item), length, length, candidates * length
        )
        timing = Timing(request["history_time"], torch.zeros_like(clicks), time, zero, time)
        if self.spec.counters:
            timing = self._with_counts(timing, request)
        items = torch.cat([clicks, item])
        dense = None if self.dense is None else _by_item(self.dense, items)
        bags = {n: self._bags(n, request) for n in self.starts if n not in ITEM_TABLES}
        embedded = Embedded(_by_item(self.vectors, items), dense)
        slate = history.query if self.spec.slate else None  # a request is one query
        batch = Batch(bags, history, timing, None, request.get("history_marks"), slate)
        scores = self.network(batch, embedded).logits.sigmoid()
        if len(self.outputs) == 1:
            return (scores,)
        return tuple(scores[:, objective] for objective in self.outputs.values())

    def _tokens(self, table: str, request: GraphInputs) -> tuple[Tensor, Tensor, Tensor]:
        """Rows and weights [bags, 1, tokens], and each token's field as [bags, fields, tokens]."""
        rows, weights = (request[f"{table}_{part}"] for part in ("rows", "weights"))
        rows, weights = (x[None, None] if x.dim() == 1 else x[:, None] for x in (rows, weights))
        starts = self.starts[table][:, None]
        return rows, weights, (starts[:-1] <= rows) & (rows < starts[1:]) & (weights != 0)

    def _bags(self, table: str, request: GraphInputs) -> TokenBags:
        rows, weights, in_field = self._tokens(table, request)
        if (fields := self.spec.vectors_in(table)) > 1:  # as `Vocabulary.by_field`
            rows, weights = rows.expand(-1, fields, -1), weights * in_field * fields**0.5
        return TokenBags(None, rows.flatten(0, 1), weights.flatten(0, 1))

    def _key_codes(self, key: str, item: Tensor, codes_in: Callable[[str], Tensor]) -> Tensor:
        """As `Entities.key_codes`. `codes_in` gives the codes of a table's fields."""
        owner, _, name = key.partition(":")
        if key == "item" and self.has_versions:
            known = _by_item(self.item_keys, item)[:, -1]
            return torch.where(known == UNKNOWN, item, known)
        if key == "item":
            return item
        if key in (attributes := self.spec.keys_of("item")):
            return _by_item(self.item_keys, item)[:, attributes.index(key)].long()
        names = [field.name for field in self.spec.fields[OWNER_TABLES[owner]]]
        return codes_in(OWNER_TABLES[owner])[:, names.index(name)] + torch.zeros_like(item)

    def _with_counts(self, timing: Timing, request: GraphInputs) -> Timing:
        time, watermark, item = request["time"], request["pulse"], request["item"]
        now = time.minimum(torch.cat([watermark, timing.event_time]).amax(0) + USER_GRACE)

        def events(name: str) -> Tensor:
            """An event column, padded with one event too late to count, so it is never empty."""
            given = request[f"event_{name}"]
            return torch.cat(
                [given, time if name == "time" else given.new_zeros(1, *given.shape[1:])]
            )

        def of_candidates(table: str) -> Tensor:
            rows, _, in_field = self._tokens(table, request)
            first = in_field & (in_field.long().cumsum(2) == 1)
            return (rows * first).sum(2) - self.starts[table][:-1] - 1

        def of_events(table: str) -> Tensor:
            if table == "context":
                return events("context") - self.starts[table][:-1] - 1
            return of_candidates(table)

        event_time = events("time")
        marks = events("marks") if "event_marks" in request else None
        among: dict[str, Tensor] = {}  # where a counter's events are not all of them
        if "event_label" in request:
            among["clicks"] = events("label") == 1
        elif marks is not None and (impression := self.spec.marks.impression_type) is not None:
            among = {"clicks": marks[:, 0] != impression, "impressions": marks[:, 0] == impression}
        features = {}
        for counter in cast(Iterable[CounterFeatures], self.counters):
            spec = counter.spec
            keys = [self._key_codes(key, item, of_candidates) for key in spec.keys if key != "user"]
            if spec in self.passed_in:
                states = request["item_counts"][:, self.passed_in.index(spec)]
            elif not spec.is_personal:
                states = counter.look_up(keys)
            else:
                counted = (event_time < time - self.spec.feedback_delay * spec.is_delayed)[None]
                if spec.events in among:
                    counted = counted & among[spec.events]
                for key, codes in zip(spec.keys[1:], keys, strict=True):
                    alike = codes[:, None] == self._key_codes(key, events("item"), of_events)
                    counted = counted & alike & (codes[:, None] != UNKNOWN)
                states = counter.count(counted, event_time, marks, now)
            features[spec] = counter(states, time)
        by_query = [features[spec] for spec in self.spec.query_counters]
        by_candidate = [features[spec] for spec in self.spec.candidate_counters]
        if self.pairs:
            own = (
                self._key_codes("item", each, of_candidates)
                for each in (request["history_item"], item)
            )
            by_candidate.append(self.pairs(*own))
        return timing._replace(
            now=now,
            query_counts=torch.cat([*by_query, clock_features(time, watermark)], dim=1),
            candidate_counts=torch.cat(by_candidate, dim=1) if by_candidate else None,
        )


def _by_item(table: Tensor, item: Tensor) -> Tensor:
    return table.index_select(0, item.clamp(max=table.shape[0] - 1))
