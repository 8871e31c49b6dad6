"""PNN: the fields, and the inner product of every two of them, into a perceptron."""

import torch
from torch import Tensor, nn

from deeptimestream.nn.inputs import Inputs, Output, Sizes
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.ops.functional import pool


class PNN(nn.Module):
    upper: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = 2 * sizes.item + sizes.side
        self.fields = width // sizes.field
        row, column = torch.triu_indices(self.fields, self.fields, offset=1)
        self.register_buffer("upper", row * self.fields + column, persistent=False)
        self.head = Perceptron([width + len(self.upper), *sizes.head])

    def forward(self, inputs: Inputs) -> Output:
        history, target, side, windows = inputs.history, inputs.target, inputs.side, inputs.windows
        interest = pool(history, windows).index_select(0, windows.query)
        flat = torch.cat([interest, target, side], dim=1)
        fields = flat.unflatten(1, (self.fields, -1))
        products = (fields @ fields.mT).flatten(1).index_select(1, self.upper)
        return Output(self.head(flat, products).squeeze(1))
