"""Re-ranking: what the other candidates of a request say about each one."""

import torch
from torch import Tensor, nn

from deeptimestream.nn.batch import Batch
from deeptimestream.nn.perceptron import Perceptron
from deeptimestream.nn.stream.whitening import Whitening

WIDTH, ROUNDS = 64, 2
_LOGIT_LIMIT = 8.0  # so that a softmax needs no maximum of its request


class Slate(nn.Module):
    """A network on sets, whose output is added to the target. The candidates' order plays no part.

    It reads each candidate's counts and their distance from the request's mean. In each round it
    then sees the request's mean state, and by a softmax how far the candidate stands out.
    """

    def __init__(self, size: int, counts: int) -> None:
        super().__init__()
        self.whitening = Whitening(2 * counts) if counts else None
        self.first = Perceptron([2 * (size + counts) + 2, WIDTH, WIDTH], adaptive=False)
        self.rounds = nn.ModuleList(
            Perceptron([3 * WIDTH + 2, WIDTH, WIDTH], adaptive=False) for _ in range(ROUNDS - 1)
        )
        self.last = Perceptron([3 * WIDTH + 2, WIDTH, size], adaptive=False)
        self.last.start_at_zero()

    def fit_whitening(self, sample: Batch) -> None:
        if self.whitening is not None:
            self.whitening.fit(_Requests(sample).compared(sample.timing.candidate_counts))

    def forward(self, target: Tensor, batch: Batch) -> Tensor:
        requests = _Requests(batch)
        parts = [requests.compared(target)]
        if self.whitening is not None:
            parts.append(self.whitening(requests.compared(batch.timing.candidate_counts)))
        sizes = requests.size.log() - 2, 4 / requests.size
        state = self.first(*parts, *sizes)
        for each in self.rounds:
            state = state + each(*requests.pooled(state), *sizes)
        return target + self.last(*requests.pooled(state), *sizes)


class _Requests:
    def __init__(self, batch: Batch) -> None:
        assert batch.slate is not None
        self._first = batch.slate
        self.size = self._total(torch.ones_like(batch.slate)[:, None].float())

    def _total(self, values: Tensor) -> Tensor:
        sums = torch.zeros_like(values).index_add(0, self._first, values)
        return sums.index_select(0, self._first)

    def compared(self, values: Tensor | None) -> Tensor:
        assert values is not None
        return torch.cat([values, values - self._total(values) / self.size], dim=1)

    def pooled(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        odds = ((state / _LOGIT_LIMIT).tanh() * _LOGIT_LIMIT).exp()
        return state, self._total(state) / self.size, odds / self._total(odds)
