"""Embeddings, then the time stream, then the base model: the one path from a batch to scores."""

import torch
from torch import nn

from deeptimestream.errors import InputError
from deeptimestream.features.crosses import crosses_for
from deeptimestream.features.entities import ITEM_TABLES, Vocabularies
from deeptimestream.features.marks import MarkSpec
from deeptimestream.features.pairs import PairSpec
from deeptimestream.features.spec import FORMAT_1_COUNTERS, FeatureSpec, counters_for, fields_of
from deeptimestream.nn.bases import BASES
from deeptimestream.nn.batch import Batch
from deeptimestream.nn.calibration import Calibration
from deeptimestream.nn.custom import BUILT_IN, CustomModules, custom_base
from deeptimestream.nn.embeddings import Embeddings
from deeptimestream.nn.inputs import Embedded, Inputs, Needs, Output, Sizes
from deeptimestream.nn.losses import SoftmaxGuide
from deeptimestream.nn.marks import HistoryMarks
from deeptimestream.nn.position import PositionBias
from deeptimestream.nn.slate import Slate
from deeptimestream.nn.stream.jump import all_counts
from deeptimestream.nn.stream.stream import DYNAMICS, Shape, Stream
from deeptimestream.nn.stream.whitening import Whitening
from deeptimestream.ops.functional import pool
from deeptimestream.settings import Settings
from deeptimestream.units import SECOND


def needs_of(settings: Settings, custom: CustomModules = BUILT_IN) -> Needs:
    """What the base and the dynamics ask for between them."""
    parts = custom.base or BASES.get(settings.base), DYNAMICS.get(settings.dynamics)
    return Needs(*map(max, *(getattr(part, "needs", Needs()) for part in parts)))


def feature_spec(
    settings: Settings,
    vocabularies: Vocabularies,
    labelled: bool,
    custom: CustomModules = BUILT_IN,
    format_1: bool = False,
    marks: MarkSpec = MarkSpec(),  # noqa: B008
    new_items: bool = False,
) -> FeatureSpec:
    """The spec of a new model with these settings, or the one that format 1 left unsaid.

    With `new_items`, most impressions will be of items that training has not seen.
    """
    needs = needs_of(settings, custom)
    if format_1:
        counters = counters_for(vocabularies, labelled, marks, FORMAT_1_COUNTERS)
    else:
        crosses = crosses_for(settings.counts, vocabularies, new_items and settings.item_stream)
        if not settings.item_stream and any(keys[0] != "user" for keys in crosses):
            raise InputError("With --no-item-stream, every entry of --counts needs the key user.")
        counters = counters_for(vocabularies, labelled, marks, crosses=crosses)
    has_pairs = needs.counts and settings.item_pairs and not (labelled or format_1)
    separate = {"auto": needs.separate_fields, "separate": True, "summed": False}[settings.fields]
    return FeatureSpec(
        fields=fields_of(vocabularies),
        separate_fields=separate and not format_1,
        counters=tuple(
            c for c in counters if needs.counts and (c.is_personal or settings.item_stream)
        ),
        pairs=PairSpec() if has_pairs else None,
        max_history=settings.max_history,
        slate=settings.slate,
        history=settings.history,
        marks=marks,
        separate_histories=needs.separate_histories,
        feedback_delay=round(settings.feedback_delay * SECOND),
    )


class Network(nn.Module):
    def __init__(
        self,
        settings: Settings,
        spec: FeatureSpec,
        vocabularies: Vocabularies,
        span: tuple[int, int],
        custom: CustomModules = BUILT_IN,
    ) -> None:
        """`span` is the first and last time of the training period."""
        super().__init__()
        custom.check(settings.base, settings.dynamics)
        self.settings, self.spec, self.span, self.custom = settings, spec, span, custom
        self.embeddings = embeddings = Embeddings(spec, vocabularies, settings.embedding_size)
        item, profile = embeddings.width(*ITEM_TABLES), embeddings.width("profile")
        side = profile + embeddings.width("context")
        dense, objectives = embeddings.dense_width, spec.marks.objectives
        sizes = Sizes(settings.embedding_size, item, side, dense, objectives, spec.max_history)
        self.base = custom_base(custom.base, sizes) if custom.base else BASES[settings.base](sizes)
        self.history_marks = HistoryMarks(spec, item) if spec.reads_history_marks else None
        places = spec.marks.positions
        self.position_bias = PositionBias(places, objectives) if places else None
        self.calibration = Calibration(objectives)
        self.time_free_guide = SoftmaxGuide() if settings.time_free_guide else None
        self.stream = None
        if dynamics := DYNAMICS.get(settings.dynamics):
            f = custom.f(item) if custom.f else None
            counts, modes = spec.count_widths, spec.history_modes
            shape = Shape(item, profile, span, spec.max_history, counts, f, modes)
            self.stream = Stream(dynamics.build(shape), item, settings.fusion)
        self.slate = Slate(item, spec.count_widths[1]) if spec.slate else None

    @property
    def device(self) -> torch.device:
        return self.embeddings.tables["item_id"].weight.device

    def dense_parameters(self) -> list[nn.Parameter]:
        return [p for name, p in self.named_parameters() if not name.startswith("embeddings.")]

    def fit_whitening(self, sample: Batch) -> None:
        if self.slate is not None:
            self.slate.fit_whitening(sample)
        for module in () if self.stream is None else self.stream.modules():
            if isinstance(module, Whitening):
                module.fit(all_counts(sample.timing, sample.history.query))

    def forward(self, batch: Batch, items: Embedded | None = None) -> Output:
        """A caller that has embedded the `items` ahead leaves their bags out of the batch."""
        items = items or self.embeddings(batch.bags, *ITEM_TABLES)
        profile, context = (self.embeddings(batch.bags, table) for table in ("profile", "context"))
        inputs = Inputs.of(
            items, profile, context, batch.history, batch.timing, batch.clicked, batch.kept
        )
        if self.history_marks is not None:
            inputs = inputs._replace(history=self.history_marks(inputs.history, batch.marks))
        enhanced, guide_loss = (inputs, 0.0) if self.stream is None else self.stream(inputs)
        if self.time_free_guide is not None and inputs.auxiliary is not None:
            scale = inputs.windows.length.clamp(min=1).rsqrt()[:, None]
            guide_loss = self.time_free_guide(pool(inputs.history, inputs.windows) * scale, inputs)
        if self.slate is not None:
            enhanced = enhanced._replace(target=self.slate(enhanced.target, batch))
        logits, base_loss = self.base(enhanced)
        return Output(self.calibration(logits), base_loss + self.settings.guide_weight * guide_loss)
