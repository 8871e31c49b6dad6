"""Embeddings, then the time stream, then the base model: the one path from a batch to scores."""

from functools import partial

import torch
from torch import Tensor, nn

from deeptimestream.features.entities import ITEM_TABLES, Vocabularies, grouping_column
from deeptimestream.features.store import count_sizes
from deeptimestream.log.schema import Schema
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.custom import BUILT_IN, CustomModules, PaddedBase
from deeptimestream.nn.embeddings import EmbeddingTable, embed
from deeptimestream.nn.inputs import AuxiliaryTargets, Inputs, Output, Sizes
from deeptimestream.nn.losses import SoftmaxGuide
from deeptimestream.nn.stream.interface import Timing
from deeptimestream.nn.stream.jump import all_counts
from deeptimestream.nn.stream.stream import DYNAMICS, Shape, Stream
from deeptimestream.nn.stream.whitening import Whitening
from deeptimestream.ops.devices import to_tensor
from deeptimestream.ops.functional import pool
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.sampling.batches import Batch
from deeptimestream.settings import Settings
from deeptimestream.storage.arrays import Array


class Network(nn.Module):
    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        vocabularies: Vocabularies,
        span: tuple[int, int],
        own: CustomModules = BUILT_IN,
    ) -> None:
        """`span` is the first and last time of the training period."""
        super().__init__()
        own.check(settings.base, settings.dynamics)
        self.settings, self.span, self.own = settings, span, own
        field = settings.embedding_size
        widths = {name: 2 * field if name == "profile" else field for name in vocabularies}
        self.tables = {
            name: EmbeddingTable(len(vocabularies[name]), size) for name, size in widths.items()
        }
        self.embeddings = nn.ModuleDict(self.tables)
        item, profile = sum(widths.get(name, 0) for name in ITEM_TABLES), widths.get("profile", 0)
        sizes = Sizes(field, item, profile + widths.get("context", 0))
        self.base = PaddedBase(own.base(sizes)) if own.base else BASES[settings.base](sizes)
        self.time_free_guide = SoftmaxGuide() if settings.time_free_guide else None
        self.stream = None
        if settings.dynamics != "none":
            grouped = grouping_column(vocabularies) is not None
            counts = count_sizes(settings, schema.labelled, grouped)
            f = own.f(item) if own.f else None
            shape = Shape(item, profile, span, settings.max_history, counts, f)
            self.stream = Stream(DYNAMICS[settings.dynamics](shape), item, settings.fusion)

    @property
    def device(self) -> torch.device:
        return self.tables["item_id"].weight.device

    def dense_parameters(self) -> list[nn.Parameter]:
        return [p for name, p in self.named_parameters() if not name.startswith("embeddings.")]

    def fit_whitening(self, sample: Batch) -> None:
        for module in self.modules():
            if isinstance(module, Whitening):
                inputs, timing = self.embed(sample, None)
                module.fit(all_counts(timing, inputs.windows.query))

    def forward(self, batch: Batch, clicked: Array | None = None) -> Output:
        """`clicked` lists the positive candidates, and turns the auxiliary losses on."""
        return self.score(*self.embed(batch, clicked))

    def score(self, inputs: Inputs, timing: Timing) -> Output:
        enhanced, guide_loss = (inputs, 0.0) if self.stream is None else self.stream(inputs, timing)
        if self.time_free_guide is not None and inputs.auxiliary is not None:
            scale = inputs.windows.length.clamp(min=1).rsqrt()[:, None]
            guide_loss = self.time_free_guide(pool(inputs.history, inputs.windows) * scale, inputs)
        logits, base_loss = self.base(enhanced)
        return Output(logits, base_loss + self.settings.guide_weight * guide_loss)

    def embed(self, batch: Batch, clicked: Array | None) -> tuple[Inputs, Timing]:
        tensor = partial(to_tensor, self.device)

        def look_up(*tables: str) -> Tensor:
            names = [name for name in tables if name in batch.bags]
            bags = [list(map(tensor, batch.bags[name])) for name in names]
            return embed([self.tables[name] for name in names], bags)

        items, events, candidates = look_up(*ITEM_TABLES), len(batch.event_time), len(batch.moment)
        sizes = [events, candidates, items.shape[0] - events - candidates]
        history, target, negatives = items.split_with_sizes(sizes)
        start, length, moment = map(tensor, (batch.start, batch.length, batch.moment))
        pairs = int(batch.length.sum()), int(batch.length[batch.moment].sum())
        windows = JaggedHistory(start, length, moment, int(batch.length.max(initial=0)), *pairs)
        time = tensor(batch.time)
        timing = Timing(
            tensor(batch.event_time), tensor(batch.event_run), time, tensor(batch.run), time
        )
        if batch.counts is not None:
            by_moment, by_candidate, now = map(tensor, batch.counts)
            timing = timing._replace(now=now, query_counts=by_moment, candidate_counts=by_candidate)

        side = [target.new_empty(candidates, 0)]
        if "profile" in batch.bags:
            timing = timing._replace(profile=(profile := look_up("profile")))
            side.append(profile.index_select(0, timing.run[moment]))
        if "context" in batch.bags:
            side.append(look_up("context"))
        auxiliary = None
        if clicked is not None:
            auxiliary = AuxiliaryTargets(
                tensor(clicked), negatives, timing.event_run[1:] == timing.event_run[:-1]
            )
        return Inputs(history, target, torch.cat(side, dim=1), windows, auxiliary), timing

    def tensor(self, array: Array) -> Tensor:
        return to_tensor(self.device, array)
