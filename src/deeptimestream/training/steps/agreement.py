"""Whether a GPU's kernels take the step that plain PyTorch takes, on this machine."""

import copy

import numpy as np
import torch
from torch import Tensor

from deeptimestream.nn.network import Network
from deeptimestream.ops.devices import kernels_on
from deeptimestream.sampling.sampler import BatchSampler, Step
from deeptimestream.training.trainer import Trainer

_RUNS = 64
_TOLERANCE = 0.1  # of a norm, as some products are in bfloat16


def check_kernels(network: Network, sampler: BatchSampler) -> None:
    """Raises if they do not. Call it outside `kernels_on`."""
    runs = len(sampler.starts)
    step = sampler.step(np.arange(0, runs, max(runs // _RUNS, 1)), 0)
    expected = _effects(network, step)
    with kernels_on(network.device):
        found = _effects(network, step)
    for name, value in expected.items():
        if not (error := (found[name] - value).norm() / (value.norm() + 1e-12)) < _TOLERANCE:
            raise ArithmeticError(f"The kernels are off by {error:.0%} in the {name}.")


def _effects(network: Network, step: Step) -> dict[str, Tensor]:
    trainer = Trainer(copy.deepcopy(network), 1, max(len(step.label), 1))
    with torch.no_grad():  # which has kernels of its own
        scores = trainer.average(step.batch.to(network.device)).logits.sigmoid()
    loss, tables = trainer.backward(step), trainer.network.embeddings.tables
    dense = [p.grad.flatten() for p in trainer.network.dense_parameters() if p.grad is not None]
    trainer.sparse.step()
    sums = (
        tables[name].squares - table.squares for name, table in network.embeddings.tables.items()
    )
    return {
        "scores": scores,
        "loss": loss,
        "gradients": torch.cat(dense),
        "embeddings' update": torch.cat(list(sums)),
    }
