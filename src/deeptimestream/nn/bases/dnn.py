"""Embedding, sum pooling and a perceptron."""

from torch import nn

from deeptimestream.nn.inputs import Inputs, Output, Sizes
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.ops.functional import pool


class DNN(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = Perceptron([2 * sizes.item + sizes.side, *sizes.head])

    def forward(self, inputs: Inputs) -> Output:
        history, target, side, windows = inputs.history, inputs.target, inputs.side, inputs.windows
        interest = pool(history, windows).index_select(0, windows.query)
        return Output(self.head(interest, target, side).squeeze(1))
