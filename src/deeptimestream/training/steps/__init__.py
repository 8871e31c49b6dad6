"""The ways to get from a round's runs to its gradients.

host.py      batches are made on the CPU, for a network on any device
workers.py   on several cores, a process for each takes its share through the whole step
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.storage.arrays import Array
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.steps.host import HostSteps
from deeptimestream.training.steps.workers import WorkerSteps, worker_count
from deeptimestream.training.trainer import Gradients, Trainer


class Steps(Protocol):
    def gradients(self, rounds: Sequence[Array], first: int, earlier: int) -> Gradients:
        """For each of an epoch's `rounds` from `first` on, this process's loss and its samples.

        What is left for `Trainer.update` to apply is on the network. `earlier` epochs had so many
        rounds.
        """


@contextmanager
def steps_for(trainer: Trainer, sampler: BatchSampler, group: ProcessGroup) -> Iterator[Steps]:
    """The fastest way that suits this run."""
    if group.size == 1 and (count := worker_count(trainer.network, sampler.batch_size)) > 1:
        with WorkerSteps(trainer, sampler, count) as workers:
            if workers.can_learn:
                yield workers
                return
    yield HostSteps(trainer, sampler, group)
