"""DIN's local activation unit."""

from torch import Tensor, nn

from deeptimestream.kernels.attention import FusedAttention
from deeptimestream.kernels.checks import (
    expect,
    expect_history,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.nn.perceptron import linear
from deeptimestream.nn.windows import Windows

HIDDEN = (80, 40)


class Attention(nn.Module):
    """A softmax, over each candidate's history, of an 80-40-1 network on [q, k, q − k, q k]."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.first = nn.Linear(4 * size, HIDDEN[0])
        self.second = nn.Linear(*HIDDEN)
        self.third = nn.Linear(HIDDEN[1], 1, bias=False)  # a softmax ignores a bias

    def forward(self, query: Tensor, keys: Tensor, windows: Windows) -> Tensor:
        """A weight for each pair of `windows`, which has a window for each query."""
        first, second = ((layer.weight, layer.bias) for layer in (self.first, self.second))
        third = self.third.weight
        if not is_traced():
            _, size = expect("keys", keys, (None, None), keys)
            expect_history(windows, keys)
            expect("query", query, (windows.start.shape[0], size), keys)
            width = 4 * size
            for weight, bias in (first, second):
                width, _ = expect("weight", weight, (None, width), keys)
                expect("bias", bias, (width,), keys)
            expect("third", third, (1, width), keys)
        # Only the product's share of the first layer has to be worked out for every pair.
        on_query, on_key, on_difference, on_product = self.first.weight.chunk(4, dim=1)
        from_query = linear(query, on_query + on_difference, self.first.bias)
        from_key = linear(keys, on_key - on_difference, keys.new_zeros(HIDDEN[0]))
        if fusable(query):
            network = on_product, self.second.weight, self.second.bias, self.third.weight
            return FusedAttention.apply(
                query, from_query, keys, from_key, *network, *windows.layout
            )

        window, event = windows.pairs
        hidden = (query.index_select(0, window) * keys.index_select(0, event)) @ on_product.T
        hidden = hidden + from_query.index_select(0, window) + from_key.index_select(0, event)
        logits = self.third(self.second(hidden.relu()).relu()).squeeze(1).to(query.dtype)
        peak = query.new_full((query.shape[0],), -1e30)
        peak = peak.scatter_reduce(0, window, logits.detach(), "amax")
        weights = (logits - peak[window]).exp()
        return weights / windows.sum(weights).index_select(0, window)
