"""What a base model or a time stream is given, what it may ask for, and what it gives back."""

from typing import NamedTuple

import torch
from torch import Tensor

from deeptimestream.nn.batch import Kept, Timing
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.units import SECOND

HIDDEN = (200, 80)  # the widths within the final perceptron, as in the DIEN paper


class Sizes(NamedTuple):
    field: int  # one embedding
    item: int  # an item's embeddings, side by side
    side: int  # the profile's and the context's
    dense: int = 0  # numeric fields, as plain numbers
    objectives: int = 1
    history: int = 100  # the most events in a window

    @property
    def head(self) -> tuple[int, ...]:
        """The widths of the final perceptron, after its input."""
        return (*HIDDEN, self.objectives)


class Needs(NamedTuple):
    """What a base or a dynamics asks of its batches, as a class attribute named `needs`."""

    separate_fields: bool = False  # an embedding for each field, and `Inputs.dense`
    counts: bool = False  # `Timing.query_counts` and `Timing.candidate_counts`
    separate_histories: bool = False  # a run for each query
    memory: int = 1  # for each candidate and event, relative to DIN's; it bounds the batch size


class Embedded(NamedTuple):
    vectors: Tensor  # [rows, size]
    dense: Tensor | None = None  # [rows, numeric fields]


class AuxiliaryTargets(NamedTuple):
    """What auxiliary losses learn from. It is given in training only.

    Its embeddings are the tables' own. Were a stream's shift on the positives, and not on the
    sampled negatives, it would give them away.
    """

    clicked: Tensor  # [clicks], the candidates that were clicked
    sampled_negatives: Tensor  # [negatives, item], random items
    continues: Tensor  # [events - 1], whether the next event is the same user's next click
    next_events: Tensor  # [events - 1, item]
    candidates: Tensor  # [candidates, item]
    kept: Kept | None = None


class Inputs(NamedTuple):
    """`item` and `side` are whole numbers of embeddings, each `Sizes.field` wide."""

    history: Tensor  # [events, item]
    target: Tensor  # [candidates, item]
    side: Tensor  # [candidates, side]
    dense: Tensor  # [candidates, dense], each number's quantile from -1 to 1, or 0 if missing
    windows: JaggedHistory
    timing: Timing
    profile: Tensor | None = None  # [runs, profile], which is also the start of `side`
    auxiliary: AuxiliaryTargets | None = None

    @classmethod
    def of(
        cls,
        items: Embedded,  # the events, the candidates, then any sampled negatives
        profile: Embedded | None,  # for each run
        context: Embedded | None,  # for each candidate
        windows: JaggedHistory,
        timing: Timing,
        clicked: Tensor | None = None,
        kept: Kept | None = None,
    ) -> "Inputs":
        sizes = [timing.event_time.shape[0], windows.query.shape[0]]
        sizes.append(items.vectors.shape[0] - sum(sizes))
        history, target, negatives = items.vectors.split_with_sizes(sizes)
        none = target.new_empty(target.shape[0], 0)
        side, dense = [], [] if items.dense is None else [items.dense.split_with_sizes(sizes)[1]]
        if profile is not None:
            run = timing.run[windows.query]
            side.append(profile.vectors.index_select(0, run))
            dense += [] if profile.dense is None else [profile.dense.index_select(0, run)]
        if context is not None:
            side.append(context.vectors)
            dense += [] if context.dense is None else [context.dense]
        auxiliary = None
        if clicked is not None:
            continues = timing.event_run[1:] == timing.event_run[:-1]
            auxiliary = AuxiliaryTargets(clicked, negatives, continues, history[1:], target, kept)
        sides, numbers = (torch.cat(parts, dim=1) if parts else none for parts in (side, dense))
        profiles = None if profile is None else profile.vectors
        return cls(history, target, sides, numbers, windows, timing, profiles, auxiliary)

    def history_age(self) -> Tensor:
        """[queries, longest]: the seconds from each event to its query, and 0 past the window."""
        then, mask = self.windows.padded(self.timing.event_time)
        return (self.timing.time[:, None] - then).to(self.target.dtype) * mask / SECOND


class Output(NamedTuple):
    logits: Tensor  # [candidates], or [candidates, objectives] if there are several
    loss: Tensor | float = 0.0  # auxiliary, added to the target loss


class Decoded(NamedTuple):
    """What a dynamics gives back: φ(z) at the time of each event and each candidate."""

    history: Tensor | None  # [events, item], or None to leave the history as it is
    target: Tensor  # [candidates, item]
    guide_loss: Tensor | float = 0.0
