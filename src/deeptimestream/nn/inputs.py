"""What a base model is given, and what it gives back."""

from typing import NamedTuple

from torch import Tensor

from deeptimestream.ops.history import JaggedHistory

HEAD = (200, 80, 1)


class Sizes(NamedTuple):
    field: int  # one embedding
    item: int  # an item's embeddings, side by side
    side: int  # the profile's and the context's


class AuxiliaryTargets(NamedTuple):
    """What auxiliary losses learn from. It is given in training only."""

    clicked: Tensor  # [clicks], the candidates that were clicked
    sampled_negatives: Tensor  # [negatives, item], random items
    continues: Tensor  # [events - 1], whether the next event is the same user's next click


class Inputs(NamedTuple):
    history: Tensor  # [events, item]
    target: Tensor  # [candidates, item]
    side: Tensor  # [candidates, side]
    windows: JaggedHistory
    auxiliary: AuxiliaryTargets | None = None


class Output(NamedTuple):
    logits: Tensor  # [candidates]
    loss: Tensor | float = 0.0  # auxiliary, added to the target loss
