"""DIN's attention, given the queries' and the keys' own shares of its first layer."""

import math

from torch import Tensor
from torch.nn.functional import linear

from deeptimestream.ops.history import JaggedHistory


def attention(
    query: Tensor,
    from_query: Tensor,
    keys: Tensor,
    from_key: Tensor,
    on_product: Tensor,
    second: Tensor,
    bias: Tensor,
    third: Tensor,
    history: JaggedHistory,
) -> Tensor:
    window, event = history.pairs
    hidden = (query.index_select(0, window) * keys.index_select(0, event)) @ on_product.T
    hidden = hidden + from_query.index_select(0, window) + from_key.index_select(0, event)
    logits = linear(linear(hidden.relu(), second, bias).relu(), third).squeeze(1).to(query.dtype)
    logits = history.without_spares(logits, -1e30)
    peak = query.new_full((query.shape[0],), -1e30)
    peak = peak.scatter_reduce(0, window, logits.detach(), "amax")
    weights = (logits - peak[window]).exp()
    return weights / history.without_spares(history.sum(weights).index_select(0, window), math.inf)
