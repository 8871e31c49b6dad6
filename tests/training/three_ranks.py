"""Run by torchrun. Two ranks have a batch and the third has none; each checks the sum itself."""

import atexit
import copy
from pathlib import Path

import torch

import deeptimestream as dts
from deeptimestream.data.dataset import Dataset
from deeptimestream.data.splits import TRAIN
from deeptimestream.training.gradients import GradientPool
from deeptimestream.training.plan import Plan
from deeptimestream.training.start import new_network
from deeptimestream.training.team import Team
from deeptimestream.training.trainer import Trainer


@atexit.register  # first, so that it runs last
def check_threads():
    if not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        print("joined")


def gradients(network):
    return [0 * p if p.grad is None else p.grad.to_dense() for p in network.parameters()]


team = Team.join("cpu")
dataset = Dataset(dts.simulate(users=40, items=300, events=900).log, dts.Settings(base="dnn"))
plan = Plan(dataset, dataset.settings, dataset.events(TRAIN))
steps = [plan.step(runs, 0) for runs in plan.epoch(1)[:2]]
network = new_network(dataset, dataset.settings, plan.span)
alone = [copy.deepcopy(network) for _ in range(3)]
losses = [Trainer(n, 1, 1).backward(step) for n, step in zip(alone, steps, strict=False)]

idle = team.rank == 2
loss = torch.zeros(()) if idle else Trainer(network, 1, 1).backward(steps[team.rank])
loss, samples, stopping = GradientPool(team, network).sum(loss, 10**team.rank, idle)

assert (samples, stopping) == (111, True)
torch.testing.assert_close(loss, sum(losses))
expected = [sum(each) for each in zip(*map(gradients, alone), strict=True)]
torch.testing.assert_close(gradients(network), expected)
means = [sum(each) / 3 for each in zip(*(n.buffers() for n in alone), strict=True)]
torch.testing.assert_close(list(network.buffers()), means)
touched = network.tables["item_id"].weight
assert touched.grad.coalesce()._nnz() < len(touched)
print("summed")
