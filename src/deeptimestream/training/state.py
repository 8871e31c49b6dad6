"""Everything that changes during training: what a checkpoint holds."""

import copy
from dataclasses import dataclass

from pydantic import BaseModel
from torch import Tensor

from deeptimestream.evaluation.record import Epoch
from deeptimestream.nn.network import Network
from deeptimestream.training.trainer import Trainer, prefixed, under


class Position(BaseModel):
    epoch: int  # the one under way
    rounds: int = 0  # done in it; in a round, each process takes a step
    loss: float = 0.0  # summed over those steps
    samples: int = 0
    seconds: float = 0.0
    curve: list[Epoch] = []
    best_epoch: int = 0
    finished: bool = False


@dataclass
class State:
    trainer: Trainer
    position: Position
    best: Network | None = None  # on validation

    def keep_as_best(self) -> None:
        self.best = None  # first, or every table would be held a fourth time
        self.best = copy.deepcopy(self.trainer.average)

    def tensors(self) -> dict[str, Tensor]:
        best = {} if self.best is None else self.best.state_dict()
        return self.trainer.tensors() | prefixed("best", best)

    def load(self, tensors: dict[str, Tensor]) -> None:
        self.trainer.load(tensors)
        if best := under("best", tensors):
            self.best = copy.deepcopy(self.trainer.average)
            self.best.load_state_dict(best)
