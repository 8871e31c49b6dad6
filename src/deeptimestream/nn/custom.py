"""Parts of a network that the user writes, and the adapter that feeds a base padded tensors."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import pad

from deeptimestream.errors import InputError
from deeptimestream.nn.inputs import Inputs, Output, Sizes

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
            check_takes_field(dynamics)


BUILT_IN = CustomModules()


def check_takes_field(dynamics: str) -> None:
    if dynamics not in ("neural", "fixed-step"):
        raise InputError(f"The {dynamics} dynamics has no `f` to replace. Add dynamics='neural'.")


class PaddedBase(nn.Module):
    """Calls `module(history, mask, target, side)` with a row for each candidate."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: Inputs) -> Output:
        history, mask = inputs.windows.by_candidate.padded(inputs.history)
        # One spare slot, so that the module never meets an axis of length zero.
        history, mask = pad(history, (0, 0, 0, 1)), pad(mask, (0, 1))
        logits, rows = self.module(history, mask, inputs.target, inputs.side), mask.shape[0]
        if not isinstance(logits, Tensor) or logits.shape[1:] not in ((), (1,)) or not logits.dim():
            given = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"{type(self.module).__name__} returned {given}. Return one logit for each "
                f"candidate: a tensor of shape [{rows}]."
            )
        return Output(logits.flatten())
