"""Run by torchrun. Two ranks have a batch and the third has none; each checks the sum itself."""

import atexit
import copy
from pathlib import Path

import torch

import deeptimestream as dts
from deeptimestream.sampling.dataset import Dataset
from deeptimestream.sampling.sampler import BatchSampler
from deeptimestream.sampling.splits import TRAIN
from deeptimestream.training.distributed.gradients import GradientPool
from deeptimestream.training.distributed.group import ProcessGroup
from deeptimestream.training.start import new_network, spec_for
from deeptimestream.training.trainer import Trainer


@atexit.register  # first, so that it runs last
def check_threads():
    if not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        print("joined")


def gradients(network):
    return [0 * p if p.grad is None else p.grad.to_dense() for p in network.parameters()]


group = ProcessGroup.join("cpu")
dataset = Dataset(dts.simulate(users=40, items=300, events=900).log, dts.Settings(base="dnn"))
sampler = BatchSampler(
    dataset, dataset.settings, spec_for(dataset, dataset.settings), dataset.events(TRAIN)
)
steps = [sampler.step(runs, 0) for runs in sampler.epoch(1)[:2]]
network = new_network(sampler)
alone = [copy.deepcopy(network) for _ in range(3)]
losses = [Trainer(n, 1, 1).backward(step) for n, step in zip(alone, steps, strict=False)]

idle = group.rank == 2
loss = torch.zeros(()) if idle else Trainer(network, 1, 1).backward(steps[group.rank])
loss, samples, stopping = GradientPool(group, network).sum(loss, 10**group.rank, idle)

assert (samples, stopping) == (111, True)
torch.testing.assert_close(loss, sum(losses))
expected = [sum(each) for each in zip(*map(gradients, alone), strict=True)]
torch.testing.assert_close(gradients(network), expected)
means = [sum(each) / 3 for each in zip(*(n.buffers() for n in alone), strict=True)]
torch.testing.assert_close(list(network.buffers()), means)
touched = network.embeddings.tables["item_id"].weight
assert touched.grad.coalesce()._nnz() < len(touched)
print("summed")
