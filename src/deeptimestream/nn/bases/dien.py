"""DIEN: a GRU extracts interests, and an AUGRU follows those that bear on the target."""

import torch
from torch import Tensor, nn

from deeptimestream.nn.attention import Attention
from deeptimestream.nn.inputs import AuxiliaryTargets, Inputs, Needs, Output, Sizes
from deeptimestream.nn.losses import word2vec_loss
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.recurrent import Recurrence
from deeptimestream.ops.functional import pool
from deeptimestream.ops.history import JaggedHistory

AUXILIARY_NEGATIVES = 32


class DIEN(nn.Module):
    needs = Needs(memory=4)  # it keeps a state for each pair

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.extractor = Recurrence(sizes.item)
        self.attention = Attention(sizes.item)
        self.evolver = Recurrence(sizes.item)
        self.head = Perceptron([4 * sizes.item + sizes.side, *sizes.head])

    def forward(self, inputs: Inputs) -> Output:
        history, target, side, windows = inputs.history, inputs.target, inputs.side, inputs.windows
        interests = self.extractor.states(history, windows)
        by_candidate = windows.packed.by_candidate
        evolved = self.evolver.final(
            interests, by_candidate, self.attention(target, interests, by_candidate)
        )
        pooled = pool(history, windows).index_select(0, windows.query)
        logits = self.head(evolved, pooled, target, pooled * target, side).squeeze(1)
        if inputs.auxiliary is None:
            return Output(logits)
        return Output(logits, _auxiliary_loss(interests, history, windows, inputs.auxiliary))


def _auxiliary_loss(
    interests: Tensor, history: Tensor, windows: JaggedHistory, auxiliary: AuxiliaryTargets
) -> Tensor:
    """The interest after a click should foresee the next. Each click counts once in a batch."""
    event = windows.pairs[1]
    pair = windows.without_spares(torch.arange(len(event), device=event.device), 0)
    one_pair = event.new_zeros(len(history)).scatter_reduce(0, event, pair, "amax")
    after = interests.index_select(0, one_pair[:-1])
    negatives = auxiliary.sampled_negatives[:AUXILIARY_NEGATIVES]
    return word2vec_loss(after, auxiliary.next_events, negatives, auxiliary.continues)
