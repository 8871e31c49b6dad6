"""Losses that teach a vector to point at the next click and away from other items."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from deeptimestream.nn.inputs import Inputs
from deeptimestream.ops.functional import sampled_softmax_loss


def word2vec_loss(vector: Tensor, positive: Tensor, negatives: Tensor, mask: Tensor) -> Tensor:
    """The mean of −log σ(v·p) − log σ(−v·n) over the rows in `mask`. Rows share their negatives."""
    loss = softplus(-(vector * positive).sum(1)) + softplus(vector @ negatives.T).mean(1)
    return (loss * mask).sum() / mask.sum().clamp(min=1)


class SoftmaxGuide(nn.Module):
    """Each query's state should pick out what was clicked then."""

    # Weight decay keeps embeddings short, so the softmax has to sharpen, faster than Adam's step.
    PACE = 10.0

    def __init__(self) -> None:
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(2 / self.PACE))

    def forward(self, state: Tensor, inputs: Inputs) -> Tensor:
        assert inputs.auxiliary is not None
        clicked, negatives, *_, candidates, kept = inputs.auxiliary
        vector = state.index_select(0, inputs.windows.query[clicked]) * (self.PACE * self.sharpness)
        if kept is not None:  # the loss of a zero vector is a constant
            vector = vector * kept.clicks[:, None]
        loss = sampled_softmax_loss(vector, candidates.index_select(0, clicked), negatives)
        # The mean over clicks, were half the samples clicks. Where they are rare, that mean would
        # outweigh the target loss.
        return loss * (2 / (len(inputs.target) if kept is None else kept.candidates))
