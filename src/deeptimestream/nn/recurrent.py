"""DIEN's two recurrences."""

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.nn.functional import pad

from deeptimestream.kernels.checks import (
    expect,
    expect_history,
    is_traced,
)
from deeptimestream.kernels.launch import fusable
from deeptimestream.kernels.recurrent import FusedRecurrence
from deeptimestream.nn.perceptron import linear
from deeptimestream.nn.windows import Windows


class Recurrence(nn.Module):
    """A GRU that starts from zero in each window. Attention scales its update gate (AUGRU)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = nn.Linear(size, 3 * size)  # reset, update, proposal
        self.from_state = nn.Linear(size, 3 * size)

    def states(self, events: Tensor, windows: Windows) -> Tensor:
        """The state after each pair."""
        if fusable(events):
            return self._fused(events, windows, None)
        inputs, mask = windows.padded(self.from_input(events))
        states = self._unroll(inputs, mask.to(events.dtype))
        window, event = windows.pairs
        place = window * states.shape[1] + event - windows.start[window] + 1
        return states.flatten(0, 1).index_select(0, place)

    def final(self, events: Tensor, windows: Windows, attention: Tensor) -> Tensor:
        """The state at the end of each window, given each pair's attention."""
        if fusable(events):
            return self._fused(events, windows, attention)
        inputs, _ = windows.padded(self.from_input(events))
        return self._unroll(inputs, windows.packed.padded(attention)[0])[:, -1]

    def step(self, state: Tensor, inputs: Tensor, attention: Tensor) -> Tensor:
        """At zero attention the state is kept, so padding needs no care."""
        reset, update, proposal = inputs.chunk(3, dim=1)
        state_reset, state_update, state_proposal = self.from_state(state).chunk(3, dim=1)
        proposal = (proposal + (reset + state_reset).sigmoid() * state_proposal).tanh()
        return state + attention[:, None] * (update + state_update).sigmoid() * (proposal - state)

    def _fused(self, events: Tensor, windows: Windows, attention: Tensor | None) -> Tensor:
        inputs = linear(events, self.from_input.weight, self.from_input.bias)
        weights: tuple[Tensor, Tensor] = self.from_state.weight, self.from_state.bias
        weight, bias = weights
        if not is_traced():
            _, size = expect("weight", weight, (None, None), inputs)
            expect("weight", weight, (3 * size, size), inputs)
            expect("bias", bias, (3 * size,), inputs)
            expect("inputs", inputs, (None, 3 * size), inputs)
            expect_history(windows, inputs)
            if attention is not None:
                expect("attention", attention, (windows.moment_pairs,), inputs)
        if not torch.is_grad_enabled():  # or the kernel keeps every state for a backward pass
            weights = weights[0].detach(), weights[1].detach()
        return FusedRecurrence.apply(attention, inputs, *weights, *windows.layout)

    def _unroll(self, inputs: Tensor, attention: Tensor) -> Tensor:
        """[windows, 1 + steps, size], beginning with the zero state."""
        states = [attention.new_zeros(inputs.shape[0], self.size)]
        if torch.compiler.is_exporting():  # a loop would fix the number of steps
            return self._scan(states[0], inputs, attention)
        for step in zip(inputs.unbind(1), attention.unbind(1), strict=True):
            states.append(self.step(states[-1], *step))
        return torch.stack(states, dim=1)

    def _scan(self, zero: Tensor, inputs: Tensor, attention: Tensor) -> Tensor:
        def advance(state: Tensor, step: list[Tensor]) -> tuple[Tensor, Tensor]:
            state = self.step(state, *step)
            return state, state.clone()

        # A first step of no attention yields the zero state, and ONNX cannot scan over nothing.
        steps = [pad(inputs, (0, 0, 1, 0)).transpose(0, 1), pad(attention, (1, 0)).T]
        return scan(advance, zero, steps)[1].transpose(0, 1)
