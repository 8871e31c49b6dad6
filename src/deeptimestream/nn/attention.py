"""DIN's local activation unit."""

from torch import Tensor, nn

from deeptimestream.ops.functional import attention
from deeptimestream.ops.history import JaggedHistory

HIDDEN = (80, 40)


class Attention(nn.Module):
    """A softmax, over each candidate's history, of an 80-40-1 network on [q, k, q − k, q k]."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.first = nn.Linear(4 * size, HIDDEN[0])
        self.second = nn.Linear(*HIDDEN)
        self.third = nn.Linear(HIDDEN[1], 1, bias=False)  # a softmax ignores a bias

    def forward(self, query: Tensor, keys: Tensor, windows: JaggedHistory) -> Tensor:
        """A weight for each pair of `windows`, which has a window for each query."""
        first, second = ((layer.weight, layer.bias) for layer in (self.first, self.second))
        return attention(query, keys, windows, first, second, self.third.weight)
