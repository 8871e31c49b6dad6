"""Losses that teach a vector to point at the next click and away from other items."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from deeptimestream.kernels.checks import (
    expect,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.kernels.simd import LANES
from deeptimestream.kernels.softmax_loss import FusedSoftmaxLoss
from deeptimestream.nn.inputs import Inputs


def word2vec_loss(vector: Tensor, positive: Tensor, noise: Tensor, mask: Tensor) -> Tensor:
    """The mean of −log σ(v·p) − log σ(−v·n) over the rows in `mask`. Rows share their negatives."""
    loss = softplus(-(vector * positive).sum(1)) + softplus(vector @ noise.T).mean(1)
    return (loss * mask).sum() / mask.sum().clamp(min=1)


def sampled_softmax_loss(vector: Tensor, positive: Tensor, noise: Tensor) -> Tensor:
    """The summed cross-entropy of picking each row's positive from among the shared negatives."""
    if not is_traced():
        rows, size = expect("vector", vector, (None, None), vector)
        expect("positive", positive, (rows, size), vector)
        expect("noise", noise, (None, size), vector)
    if fusable(vector) and len(noise) % LANES == 0:
        return FusedSoftmaxLoss.apply(vector, positive, noise)
    right = (vector * positive).sum(1, keepdim=True)
    return -torch.cat([right, vector @ noise.T], dim=1).log_softmax(1)[:, 0].sum()


class SoftmaxGuide(nn.Module):
    """Each moment's state should pick out what was clicked then."""

    # Weight decay keeps embeddings short, so the softmax has to sharpen, faster than Adam's step.
    PACE = 10.0

    def __init__(self) -> None:
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(2 / self.PACE))

    def forward(self, state: Tensor, inputs: Inputs) -> Tensor:
        assert inputs.lessons is not None
        clicked, noise, _ = inputs.lessons
        vector = state.index_select(0, inputs.windows.moment[clicked]) * (
            self.PACE * self.sharpness
        )
        loss = sampled_softmax_loss(vector, inputs.target.index_select(0, clicked), noise)
        # The mean over clicks, were half the samples clicks. Where they are rare, that mean would
        # outweigh the target loss.
        return loss * (2 / len(inputs.target))
