"""What a history's events were, and how they turned out, put into their embeddings."""

import torch
from torch import Tensor, nn

from deeptimestream.features.marks import Factor
from deeptimestream.features.spec import FeatureSpec

_SHIFT = 0.1  # embeddings are short, and a history adds up many shifts


class PiecewiseLinear(nn.Module):
    """A `Factor` on tensors, as a sum of ramps: ONNX has no search."""

    points: Tensor
    widths: Tensor
    slopes: Tensor

    def __init__(self, factor: Factor, names: tuple[str, ...]) -> None:
        super().__init__()
        self.factor, self.column = factor, names.index(factor.mark)
        points, values = (
            torch.tensor(x, dtype=torch.float64) for x in (factor.points, factor.values)
        )
        widths = points.diff(append=points[-1:] + 1)  # the last ramp is flat
        ramps = {
            "points": points,
            "widths": widths,
            "slopes": values.diff(append=values[-1:]) / widths,
        }
        for name, tensor in ramps.items():
            self.register_buffer(name, tensor.float(), persistent=False)

    def forward(self, marks: Tensor) -> Tensor:
        x = marks[:, self.column]
        ramps = (x[:, None] - self.points).relu().minimum(self.widths) * self.slopes
        return torch.where(x.isnan(), self.factor.missing, self.factor.values[0] + ramps.sum(1))


class HistoryMarks(nn.Module):
    """Scales and shifts each embedding. At the start, clicks are unchanged and skips are zero."""

    def __init__(self, spec: FeatureSpec, size: int) -> None:
        super().__init__()
        names, marks = spec.history_marks, spec.marks
        self.types = len(marks.types) or 2 * ("type" in names)
        factors = {factor.mark: factor for each in marks.outcomes.values() for factor in each}
        self.outcomes = nn.ModuleList(PiecewiseLinear(each, names) for each in factors.values())
        self.weight = nn.Parameter(torch.zeros(self.types + len(factors), 2 * size))
        if spec.history == "shown":
            self.weight.data[marks.impression_type or 1, :size] = -1

    def forward(self, history: Tensor, marks: Tensor) -> Tensor:
        types = marks[:, :1] == torch.arange(self.types, device=marks.device)
        outcomes = [outcome(marks)[:, None] - 1 for outcome in self.outcomes]
        scale, shift = (torch.cat([types.float(), *outcomes], dim=1) @ self.weight).chunk(2, dim=1)
        return history * (1 + scale) + shift * _SHIFT
