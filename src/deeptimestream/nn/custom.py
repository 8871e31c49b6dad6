"""Parts of a network that the user writes, and the adapter that feeds a base padded tensors."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from deeptimestream.errors import InputError
from deeptimestream.nn.inputs import Inputs, Output, Sizes
from deeptimestream.nn.stream.stream import check_takes_f

MakeBase = Callable[[Sizes], nn.Module]
MakeField = Callable[[int], nn.Module]  # from the state's size to f(z, t)


class CustomModules(NamedTuple):
    """Classes, not instances: sizes come from the log, and initial weights from the seed."""

    base: MakeBase | None = None
    f: MakeField | None = None

    @property
    def names(self) -> dict[str, str]:
        """For messages alone. Nothing is ever looked up by these."""
        parts = self._asdict().items()
        return {
            role: getattr(make, "__name__", type(make).__name__) for role, make in parts if make
        }

    def check(self, base: str, dynamics: str) -> None:
        for role, name in self.names.items():
            if isinstance(make := getattr(self, role), nn.Module) or not callable(make):
                raise InputError(f"`{role}` is an instance of {name}. Pass a module's class.")
        if base == "own" and self.base is None:
            raise InputError("A base of one's own is given in Python: dts.train(log, base=MyBase).")
        if self.f is not None:
            check_takes_f(dynamics)


BUILT_IN = CustomModules()


class PaddedBase(nn.Module):
    """Calls `module(history, mask, target, side)` with a row for each candidate.

    A module whose `forward` also names `age` or `dense` is given those too.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._extras = inspect.signature(module.forward).parameters.keys() & {"age", "dense"}

    def forward(self, inputs: Inputs) -> Output:
        history, mask = inputs.windows.by_candidate.padded(inputs.history)
        # One spare slot, so that the module never meets an axis of length zero.
        history, mask = pad(history, (0, 0, 0, 1)), pad(mask, (0, 1))
        extras, rows = {"dense": inputs.dense} if "dense" in self._extras else {}, mask.shape[0]
        if "age" in self._extras:
            extras["age"] = pad(inputs.history_age().index_select(0, inputs.windows.query), (0, 1))
        logits = self.module(history, mask, inputs.target, inputs.side, **extras)
        if not isinstance(logits, Tensor) or logits.shape[1:] not in ((), (1,)) or not logits.dim():
            given = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"{type(self.module).__name__} returned {given}. Return one logit for each "
                f"candidate: a tensor of shape [{rows}]."
            )
        return Output(logits.flatten())


class PerObjective(nn.ModuleList):
    """A copy for each objective, of a base that gives one logit."""

    def forward(self, inputs: Inputs) -> Output:
        return Output(torch.stack([base(inputs).logits for base in self], dim=1))


def custom_base(make: MakeBase, sizes: Sizes) -> nn.Module:
    bases = [PaddedBase(make(sizes._replace(objectives=1))) for _ in range(sizes.objectives)]
    return PerObjective(bases) if len(bases) > 1 else bases[0]
