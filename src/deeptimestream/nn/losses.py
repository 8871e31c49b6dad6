"""Losses that teach a vector to point at the next click and away from other items."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def word2vec_loss(vector: Tensor, positive: Tensor, noise: Tensor, mask: Tensor) -> Tensor:
    """The mean of −log σ(v·p) − log σ(−v·n) over the rows in `mask`. Rows share their negatives."""
    loss = softplus(-(vector * positive).sum(1)) + softplus(vector @ noise.T).mean(1)
    return (loss * mask).sum() / mask.sum().clamp(min=1)


def sampled_softmax_loss(vector: Tensor, positive: Tensor, noise: Tensor) -> Tensor:
    """The mean cross-entropy of picking each row's positive from among the shared negatives."""
    right = (vector * positive).sum(1, keepdim=True)
    loss = -torch.cat([right, vector @ noise.T], dim=1).log_softmax(1)[:, 0]
    return loss.sum() / max(len(loss), 1)
