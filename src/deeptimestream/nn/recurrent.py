"""DIEN's two recurrences."""

from torch import Tensor, nn

from deeptimestream.ops.functional import augru, gru, linear
from deeptimestream.ops.history import JaggedHistory


class Recurrence(nn.Module):
    """A GRU that starts from zero in each window. Attention scales its update gate (AUGRU)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(size, 3 * size)  # reset, update, proposal
        self.from_state = nn.Linear(size, 3 * size)

    def states(self, events: Tensor, windows: JaggedHistory) -> Tensor:
        """The state after each pair."""
        return gru(self._inputs(events), self.from_state.weight, self.from_state.bias, windows)

    def final(self, events: Tensor, windows: JaggedHistory, attention: Tensor) -> Tensor:
        """The state at the end of each window, given each pair's attention."""
        weight, bias = self.from_state.weight, self.from_state.bias
        return augru(self._inputs(events), weight, bias, windows, attention)

    def _inputs(self, events: Tensor) -> Tensor:
        return linear(events, self.from_input.weight, self.from_input.bias)
