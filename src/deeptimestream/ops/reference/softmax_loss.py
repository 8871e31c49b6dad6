"""The sampled softmax loss."""

import torch
from torch import Tensor


def sampled_softmax_loss(vector: Tensor, positive: Tensor, negatives: Tensor) -> Tensor:
    right = (vector * positive).sum(1, keepdim=True)
    return -torch.cat([right, vector @ negatives.T], dim=1).log_softmax(1)[:, 0].sum()
