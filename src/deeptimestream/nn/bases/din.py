"""DIN: the history is pooled by its relevance to the target."""

from torch import nn

from deeptimestream.nn.attention import Attention
from deeptimestream.nn.inputs import Inputs, Output, Sizes
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.ops.functional import pool


class DIN(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.attention = Attention(sizes.item)
        self.head = Perceptron([3 * sizes.item + sizes.side, *sizes.head])

    def forward(self, inputs: Inputs) -> Output:
        history, target, side, windows = inputs.history, inputs.target, inputs.side, inputs.windows
        by_candidate = windows.by_candidate
        interest = pool(history, by_candidate, self.attention(target, history, by_candidate))
        return Output(self.head(interest, target, interest * target, side).squeeze(1))
