"""The ways to get from a round's runs to its gradients.

host.py      batches are made on the CPU, for a network on any device
workers.py   on several cores, a process for each takes its share through the whole step
device.py    a GPU samples from its own copy of the log, and replays the step as a CUDA graph
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Protocol

import numpy as np

from deeptimestream.features.device.columns import NotResidentError
from deeptimestream.ops.devices import has_kernels, kernels_on, passes
from deeptimestream.sampling.device.sampler import DeviceSampler
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.scoring.device import PROBE_ROWS, device_store
from deeptimestream.storage.arrays import Array
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.steps.agreement import check_kernels
from deeptimestream.training.steps.device import DeviceSteps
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
    if group.is_alone and (count := worker_count(trainer.network, sampler)) > 1:
        with WorkerSteps(trainer, sampler, count) as workers:
            if workers.can_learn:
                yield workers
                return
    network = trainer.network
    is_built_in = not network.custom.names  # a custom module may wait for the host, or hold state
    has_passed = (
        is_built_in
        and has_kernels(network.device)
        and passes(partial(check_kernels, network, sampler))
    )
    with kernels_on(network.device) if has_passed else nullcontext():
        own = _on_device(trainer, sampler, group) if has_passed else None
        # Processes that sampled in different ways would see some events twice, and others never.
        all_can = group.sum(np.array([int(own is not None)]))[0] == group.size
        yield own if own and all_can else HostSteps(trainer, sampler, group)


def _on_device(trainer: Trainer, sampler: BatchSampler, group: ProcessGroup) -> Steps | None:
    found: list[Steps] = []

    def capture() -> None:
        probe = sampler.dataset.samples(sampler.events[-PROBE_ROWS:], sampler.part).rows
        if store := device_store(trainer.network, sampler.feature_store, probe):
            with suppress(NotResidentError):
                found.append(DeviceSteps(trainer, DeviceSampler(sampler, store, group.size), group))

    return found[0] if passes(capture) and found else None
