"""GRU and AUGRU, on padded windows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan  # PyTorch has no public name for it
from torch.nn.functional import linear, pad

from deeptimestream.ops.history import JaggedHistory


def gru(inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory) -> Tensor:
    inputs, mask = history.padded(inputs)
    states = _unroll(inputs, weight, bias, mask.to(weight.dtype))
    window, event = history.pairs
    place = window * states.shape[1] + event - history.start[window] + 1
    return states.flatten(0, 1).index_select(0, place)


def augru(
    inputs: Tensor, weight: Tensor, bias: Tensor, history: JaggedHistory, attention: Tensor
) -> Tensor:
    inputs, attention = history.padded(inputs)[0], history.packed.padded(attention)[0]
    return _unroll(inputs, weight, bias, attention)[:, -1]


def _unroll(inputs: Tensor, weight: Tensor, bias: Tensor, attention: Tensor) -> Tensor:
    """[windows, 1 + steps, size], beginning with the zero state."""

    def advance(state: Tensor, step: Sequence[Tensor]) -> Tensor:
        """At zero attention the state is kept, so padding needs no care."""
        reset, update, proposal = step[0].chunk(3, dim=1)
        state_reset, state_update, state_proposal = linear(state, weight, bias).chunk(3, dim=1)
        proposal = (proposal + (reset + state_reset).sigmoid() * state_proposal).tanh()
        return state + step[1][:, None] * (update + state_update).sigmoid() * (proposal - state)

    def carry_and_emit(state: Tensor, step: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        state = advance(state, step)
        return state, state.clone()

    states = [attention.new_zeros(inputs.shape[0], weight.shape[1])]
    if torch.compiler.is_exporting():  # a loop would fix the number of steps
        # A first step of no attention yields the zero state, and ONNX cannot scan over nothing.
        steps = [pad(inputs, (0, 0, 1, 0)).transpose(0, 1), pad(attention, (1, 0)).T]
        return scan(carry_and_emit, states[0], steps)[1].transpose(0, 1)
    for step in zip(inputs.unbind(1), attention.unbind(1), strict=True):
        states.append(advance(states[-1], step))
    return torch.stack(states, dim=1)
