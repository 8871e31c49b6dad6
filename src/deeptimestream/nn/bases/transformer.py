"""Causal self-attention that sees time gaps, in the manner of SASRec and HSTU.

Each layer looks back over a band of events, and the bands together span `max_history`. So the
state after an event is the same in every window that ends there, and one pass over a run serves
all its queries and their candidates.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from deeptimestream.nn.inputs import Inputs, Output, Sizes
from deeptimestream.nn.losses import SoftmaxGuide
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.ops.functional import linear
from deeptimestream.units import MINUTE

LAYERS, HEADS, HEAD_SIZE = 2, 2, 16
NEXT_ITEM_WEIGHT = 0.5  # of the auxiliary loss
_HIDDEN = -1e4  # a logit that the softmax makes nothing of
_EMBEDDING_SCALE = 0.1  # near which embeddings are kept by their weight decay


def _log_minutes(time: Tensor, dtype: torch.dtype) -> Tensor:
    return (time.to(dtype).relu() / MINUTE).log1p() / 5


class Bands:
    """Events in blocks. Those of one block attend to its own and to the block before."""

    def __init__(self, inputs: Inputs, band: int) -> None:
        time, run, dtype = inputs.timing.event_time, inputs.timing.event_run, inputs.target.dtype
        self.events, device = time.shape[0], time.device
        if torch.compiler.is_exporting():  # one history of any length, so one block
            own = others = torch.arange(self.events + 1, device=device)[None]
        else:
            size = max(min(band, inputs.windows.longest), 1)
            starts = size * torch.arange(self.events // size + 1, device=device)[:, None]
            own, others = (starts + torch.arange(low, size, device=device) for low in (0, -size))
        # One more row stands for every place that is before the first event or after the last.
        self.own, self.others = (
            torch.where((each < 0) | (each > self.events), self.events, each)
            for each in (own, others)
        )
        time, run = (torch.cat([each, each.new_full((1,), -1)]) for each in (time, run))
        back = own[:1, :, None] - others[:1, None]
        is_seen = (
            (back >= 0) & (back < band) & (run[self.own][:, :, None] == run[self.others][:, None])
        )
        self.mask = (~is_seen * _HIDDEN).to(dtype)[:, None]
        self.gap = _log_minutes(time[self.own][:, :, None] - time[self.others][:, None], dtype)[
            :, None
        ]
        self.distance = back.to(dtype).relu().log1p()[:, None]

    def split(self, x: Tensor, rows: Tensor) -> Tensor:
        """[events + 1, heads × size] to [blocks, heads, rows, size]."""
        return x.index_select(0, rows.flatten()).view(*rows.shape, HEADS, HEAD_SIZE).transpose(1, 2)

    def joined(self, x: Tensor) -> Tensor:
        rows = torch.arange(self.events + 1, device=x.device)
        return x.transpose(1, 2).flatten(0, 1).flatten(1).index_select(0, rows)


class Layer(nn.Module):
    """Attention whose output is gated, which stands in for a feed-forward layer."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.project = nn.Linear(size, 4 * HEADS * HEAD_SIZE)
        self.output = nn.Linear(HEADS * HEAD_SIZE, size)
        # How fast each head's attention falls with the log of the time gap, and of the distance.
        self.slopes = nn.Parameter(
            torch.linspace(0, 2, HEADS).view(1, HEADS, 1, 1).repeat(2, 1, 1, 1)
        )

    def forward(self, x: Tensor, bands: Bands) -> Tensor:
        projected = linear(self.norm(x), self.project.weight, self.project.bias)
        query, key, value, gate = projected.chunk(4, dim=1)
        logits = bands.split(query * HEAD_SIZE**-0.5, bands.own) @ bands.split(key, bands.others).mT
        bias = bands.mask - self.slopes[1] * bands.distance
        weights = (logits + torch.addcmul(bias, self.slopes[0], bands.gap, value=-1)).softmax(3)
        attended = bands.joined(weights @ bands.split(value, bands.others))
        return x + linear(attended * silu(gate), self.output.weight, self.output.bias)


class Transformer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.band = (sizes.history - 1) // LAYERS + 1
        self.layers = nn.ModuleList(Layer(sizes.item) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(sizes.item)
        self.guide = SoftmaxGuide()
        self.head = Perceptron([3 * sizes.item + sizes.side + 1, *sizes.head])

    def forward(self, inputs: Inputs) -> Output:
        history, target, windows = inputs.history, inputs.target, inputs.windows
        x = torch.cat([history, history.new_zeros(1, history.shape[1])]) / _EMBEDDING_SCALE
        bands = Bands(inputs, self.band)
        for layer in self.layers:
            x = layer(x, bands)
        has_any = windows.length > 0
        last = torch.where(has_any, windows.start + windows.length - 1, bands.events)
        state = self.norm(x.index_select(0, last)) * (
            _EMBEDDING_SCALE * has_any[:, None].to(x.dtype)
        )
        then = torch.cat([inputs.timing.event_time, last.new_zeros(1)])[last]
        age = _log_minutes(inputs.timing.time - then, x.dtype) * has_any
        interest, age = (each.index_select(0, windows.query) for each in (state, age[:, None]))
        logits = self.head(interest, target, interest * target, inputs.side, age).squeeze(1)
        if inputs.auxiliary is None:
            return Output(logits)
        return Output(logits, NEXT_ITEM_WEIGHT * self.guide(state, inputs))
