"""The module that is exported: one request in, through `Network.score`, scores out."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from deeptimestream.exporting.counts import clock_features, features, state
from deeptimestream.features.entities import ITEM_TABLES, UNKNOWN
from deeptimestream.features.store import USER_GRACE
from deeptimestream.model.model import Model
from deeptimestream.nn.embeddings import embed
from deeptimestream.nn.inputs import Inputs
from deeptimestream.nn.stream.interface import Timing
from deeptimestream.ops.history import EqualWindows
from deeptimestream.units import SECOND

Request = dict[str, Tensor]  # see `describe_inputs`


class Graph(nn.Module):
    """Items are embedded ahead. The last row of `items` and `category` stands for new ones."""

    items: Tensor
    category: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network).cpu().eval().requires_grad_(False)
        entities, tables = model.feature_store.entities, self.network.tables
        codes = np.append(np.arange(len(entities.items)), UNKNOWN)
        names = [name for name in ITEM_TABLES if name in tables]
        bags = [list(map(torch.from_numpy, entities.bags[name].take(codes))) for name in names]
        self.register_buffer("items", embed([tables[name] for name in names], bags))
        self.register_buffer("category", torch.from_numpy(entities.category(codes)))
        self.grouped = entities.grouping is not None
        self.delay = round(model.settings.feedback_delay * SECOND)

    def forward(self, request: Request) -> Tensor:
        item, clicks, time = request["item"], request["history_item"], request["time"]
        candidates, length, zero = item.shape[0], clicks.shape[0], torch.zeros_like(time)
        windows = EqualWindows(
            zero, zero + length, torch.zeros_like(item), length, length, candidates * length
        )
        timing = Timing(request["history_time"], torch.zeros_like(clicks), time, zero, time)
        history, target = self._look_up(self.items, clicks), self._look_up(self.items, item)
        side = [target[:, :0]]
        if "profile_rows" in request:
            profile = self._embed("profile", request)[None]
            timing = timing._replace(profile=profile)
            side.append(profile.expand(candidates, -1))
        if "context_rows" in request:
            side.append(self._embed("context", request))
        if "pulse" in request:
            timing = self._with_counts(timing, request)
        inputs = Inputs(history, target, torch.cat(side, dim=1), windows)
        return self.network.score(inputs, timing).logits.sigmoid()

    def _look_up(self, table: Tensor, item: Tensor) -> Tensor:
        return table.index_select(0, item.clamp(max=table.shape[0] - 1))

    def _embed(self, table: str, request: Request) -> Tensor:
        rows = self.network.tables[table].weight[request[f"{table}_rows"]]
        return (rows * request[f"{table}_weights"].unsqueeze(-1)).sum(-2)

    def _with_counts(self, timing: Timing, request: Request) -> Timing:
        time, watermark, item = request["time"], request["pulse"], request["item"]
        now = time.minimum(torch.cat([watermark, timing.event_time]).amax(0) + USER_GRACE)
        # One more event, too late to count, so that no extreme is taken over nothing.
        spare = torch.zeros_like(time)
        then, met = (
            torch.cat([request["event_time"], time]),
            torch.cat([request["event_item"], spare]),
        )
        kinds = [then < time - self.delay]
        if "event_label" in request:
            kinds = [kinds[0] & (torch.cat([request["event_label"], spare]) == 1), then < time]
        alike = [item[:, None] == met]
        if self.grouped:
            category = self._look_up(self.category, item)[:, None]
            alike.append((category == self._look_up(self.category, met)) & (category != UNKNOWN))

        by_moment, by_candidate = [], []
        for kind, counted in enumerate(kinds):
            by_moment.append(features(state(counted[None], then, now), time))
            by_candidate += [features(state(counted & same, then, now), time) for same in alike]
            if "item_counts" in request:
                by_candidate.append(features(request["item_counts"][:, kind], time))
        return timing._replace(
            now=now,
            query_counts=torch.cat([*by_moment, clock_features(time, watermark)], dim=1),
            candidate_counts=torch.cat(by_candidate, dim=1),
        )
