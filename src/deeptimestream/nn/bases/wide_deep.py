"""Wide&Deep: DNN, plus a linear model of the inputs and of history crossed with target."""

import torch
from torch import nn

from deeptimestream.nn.inputs import Inputs, Output, Sizes
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.ops.functional import linear, pool


class WideDeep(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.deep = Perceptron([2 * sizes.item + sizes.side, *sizes.head])
        self.wide = nn.Linear(3 * sizes.item + sizes.side, sizes.objectives)

    def forward(self, inputs: Inputs) -> Output:
        history, target, side, windows = inputs.history, inputs.target, inputs.side, inputs.windows
        interest = pool(history, windows).index_select(0, windows.query)
        crossed = torch.cat([interest, target, side, interest * target], dim=1)
        wide = linear(crossed, self.wide.weight, self.wide.bias)
        return Output((wide + self.deep(interest, target, side)).squeeze(1))
