import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm, silu

from deeptimestream.nn.bases.transformer import HEADS, Transformer
from deeptimestream.nn.batch import Timing
from deeptimestream.nn.inputs import Inputs, Sizes
from deeptimestream.ops.history import JaggedHistory
from deeptimestream.units import MINUTE

SIZE = 6


def plain_logit(base, history, times, target, now):
    """One window on its own, an event and a head at a time."""

    def minutes(gap):
        return (gap.double() / MINUTE).log1p() / 5

    x = history * 10
    for layer in base.layers if len(x) else ():
        query, key, value, gate = layer.project(layer.norm(x)).view(len(x), 4, HEADS, -1).unbind(1)
        attended = torch.zeros_like(value)
        for event, head in np.ndindex(len(x), HEADS):
            seen = torch.arange(max(event - base.band + 1, 0), event + 1)
            by_time, by_place = layer.slopes[:, head, 0, 0]
            logits = key[seen, head] @ query[event, head] / 4
            logits -= by_time * minutes(times[event] - times[seen])
            logits -= by_place * (event - seen).double().log1p()
            attended[event, head] = logits.softmax(0) @ value[seen, head]
        x = x + layer.output((attended * silu(gate)).flatten(1))
    state, age = 0 * target, torch.zeros(1).double()
    if len(x):
        state = layer_norm(x[-1], [SIZE], base.norm.weight, base.norm.bias) / 10
        age = minutes(now - times[-1:])
    return base.head(torch.cat([state, target, state * target, age])[None]).item()


@pytest.mark.parametrize("limit", [1, 2, 5, 8, 100])
@torch.no_grad()
def test_one_pass_over_a_run_gives_each_window_what_it_would_get_alone(limit):
    torch.manual_seed(limit)
    base, lengths = Transformer(Sizes(SIZE, SIZE, 0, history=limit)).double().eval(), [13, 0, 3, 20]
    history = torch.randn(sum(lengths), SIZE).double() / 10
    times = torch.randint(10**9, [len(history)]).cumsum(0)
    firsts = np.cumsum([0, *lengths[:-1]])
    windows = [
        (run, max(n - limit, 0) + firsts[run], min(n, limit))
        for run, size in enumerate(lengths)
        for n in range(size + 1)
    ]
    run, start, length = torch.tensor(windows).T
    target, now = torch.randn(len(run), SIZE).double(), times.max().expand(len(run)) + 1
    timing = Timing(times, torch.repeat_interleave(torch.tensor(lengths)), now, run, now)
    jagged = JaggedHistory.of(start, length, torch.arange(len(run)))
    logits = base(Inputs(history, target, target[:, :0], target[:, :0], jagged, timing)).logits
    expected = [
        plain_logit(base, history[low : low + size], times[low : low + size], own, now[0])
        for (_, low, size), own in zip(windows, target, strict=True)
    ]
    np.testing.assert_allclose(logits, expected, atol=1e-9)
