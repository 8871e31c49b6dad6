"""Steps whose batches this process makes on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from deeptimestream.sampling.prefetch import prefetch
from deeptimestream.sampling.sampler import BatchSampler, Step
from deeptimestream.storage.arrays import Array
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.trainer import Gradients, Trainer


@dataclass(frozen=True)
class HostSteps:
    trainer: Trainer
    sampler: BatchSampler
    group: ProcessGroup

    def gradients(self, rounds: Sequence[Array], first: int, earlier: int) -> Gradients:
        rank, size, device = self.group.rank, self.group.size, self.trainer.network.device

        def make(number: int) -> Step | None:
            """None if there are too few runs to give this process any."""
            runs = self.sampler.shares(rounds[number], size)[rank]
            return self.sampler.step(runs, (earlier + number) * size + rank) if len(runs) else None

        for step in prefetch(make, range(first, len(rounds)), device):
            if step is None or not len(step.label):
                yield torch.zeros((), device=device), 0
            else:
                yield self.trainer.backward(step), len(step.label)
