"""DCNv2: low-rank cross layers over every field, beside a perceptron."""

import torch
from torch import Tensor, nn

from deeptimestream.nn.inputs import Inputs, Needs, Output, Sizes
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.ops.functional import linear, pool

CROSS_LAYERS, RANK = 2, 32
# Products of hundreds of inputs diverge at the learning rate that suits the rest, unless damped.
LOW_SCALE, OUTPUT_SCALE = 0.2, 0.05


class Cross(nn.Module):
    """x + x0 ⊙ (U tanh(V x) + b): one more order of products between the inputs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(size, RANK), nn.Linear(RANK, size)

    def forward(self, first: Tensor, x: Tensor) -> Tensor:
        low = linear(x, self.down.weight, self.down.bias).tanh() * LOW_SCALE
        return torch.addcmul(x, first, linear(low, self.up.weight, self.up.bias))


class DCN(nn.Module):
    needs = Needs(separate_fields=True)

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = 2 * sizes.item + sizes.side + sizes.dense
        self.crosses = nn.ModuleList(Cross(width) for _ in range(CROSS_LAYERS))
        self.crossed = nn.Linear(width, sizes.objectives)
        self.deep = Perceptron([width, *sizes.head])

    def forward(self, inputs: Inputs) -> Output:
        windows = inputs.windows
        # A sum over a long history would grow with every order of the products.
        interest = pool(inputs.history, windows) * windows.length.clamp(min=1).rsqrt()[:, None]
        parts = interest.index_select(0, windows.query), inputs.target, inputs.side, inputs.dense
        x = first = torch.cat(parts, dim=1)
        for cross in self.crosses:
            x = cross(first, x)
        crossed = linear(x, self.crossed.weight, self.crossed.bias)
        return Output((crossed * OUTPUT_SCALE + self.deep(first)).squeeze(1))
