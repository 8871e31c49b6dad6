"""Steps that a GPU takes from its own copy of the log, replayed as one CUDA graph.

The graph goes from runs to gradients. The optimisers follow it as a few launches, which the host
makes while the GPU is still at work, so that several processes can sum their gradients between.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from deeptimestream.ops.functional import trusting
from deeptimestream.sampling.device.sampler import DeviceSampler
from deeptimestream.storage.arrays import Array
from deeptimestream.training.distributed.gradients import running_statistics
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.trainer import Gradients, Trainer

Result = TypeVar("Result")


class DeviceSteps:
    def __init__(self, trainer: Trainer, sampler: DeviceSampler, group: ProcessGroup) -> None:
        self._sampler, self._group, network = sampler, group, trainer.network
        self._parameters = list(network.parameters())

        def backward() -> tuple[Tensor, Tensor, list[Tensor | None]]:
            with trusting():
                step, samples = sampler.step()
                loss = trainer.backward(step)
            gradients = [parameter.grad for parameter in self._parameters]
            network.zero_grad()
            return loss, samples, gradients

        statistics = [(each, each.clone()) for each in running_statistics(network)]
        try:
            self._replay = captured(backward, network.device)
        finally:  # the trial steps leave no trace
            network.zero_grad()
            for statistic, before in statistics:
                statistic.copy_(before)

    def gradients(self, rounds: Sequence[Array], first: int, earlier: int) -> Gradients:
        rank, size = self._group.rank, self._group.size
        self._sampler.begin_epoch(rounds)
        for number in range(first, len(rounds)):
            self._sampler.choose(number * size + rank, (earlier + number) * size + rank)
            loss, samples, gradients = self._replay()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            yield loss, samples


def captured(work: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """`work` as a CUDA graph. Each replay overwrites the same result."""
    if device.type != "cuda":  # in the tests
        work()
        return work
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            work()  # kernels compile, and libraries set up, outside the capture
            work()
            # Other threads, such as NCCL's, go on using CUDA meanwhile.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                result = work()
    finally:
        torch.cuda.synchronize()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
