"""Steps on several cores: a process for each takes its share of a batch from runs to gradients.

Threads would queue for the interpreter, and wait for each other after every operation. The
processes share the log and the weights, and meet twice in a step:

    workers   make a batch | backward | Adagrad, each on its own rows | make the next batch
    parent                                                            | Adam, checkpoints
"""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deeptimestream.nn.network import Network
from deeptimestream.ops.functional import trusting
from deeptimestream.sampling.sampler import BatchSampler, Step
from deeptimestream.storage.arrays import Array, offsets_of
from deeptimestream.training.distributed.gradients import running_statistics
from deeptimestream.training.steps.forks import Forks, shared_zeros
from deeptimestream.training.trainer import Gradients, Trainer

# A share has so many samples, or so many pairs. With less, a worker's time goes to Python, and the
# gradient of Dice, which allows for a share's own mean, comes from only a few users.
LEAST_SAMPLES, LEAST_PAIRS = 256, 25_000
_ROWS_TOGETHER = 16  # of a table go to one worker, so that two seldom write to one cache line

Order = tuple[Array, int] | None  # a worker's runs and the number of their step, if any


def worker_count(network: Network, sampler: BatchSampler) -> int:
    """A custom module may keep state that would never come back from a child."""
    can_fork = sys.platform == "linux" and network.device.type == "cpu"
    if not can_fork or network.custom.names:
        return 1
    shares = sampler.batch_size * max(1 / LEAST_SAMPLES, sampler.pairs / LEAST_PAIRS)
    return min(torch.get_num_threads(), round(shares))


class WorkerSteps:
    def __init__(self, trainer: Trainer, sampler: BatchSampler, count: int) -> None:
        self._trainer, self._sampler, self._count = trainer, sampler, count
        self._tables = list(trainer.network.embeddings.tables.values())
        self._dense = trainer.network.dense_parameters()
        self._statistics = running_statistics(trainer.network)
        # What each worker reports of its share.
        self._sizes = [tensor.numel() for tensor in (*self._dense, *self._statistics)]
        self._means = shared_zeros((count, sum(self._sizes)), np.float32)
        self._samples, self._losses = shared_zeros((2, count), np.float32)
        self._tokens = shared_zeros((count, len(self._tables), count), np.int64)  # by their owner
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        self._sampler.step(np.arange(1), 0)  # builds the indexes, or each worker would
        squares = [table.squares for table in self._tables]
        for tensor in *self._trainer.network.parameters(), *squares, *self._statistics:
            shared = shared_zeros(tensor.shape, np.float32)
            tensor.data = torch.from_numpy(shared).copy_(tensor.detach())
        with ExitStack() as stack:
            # The rows of sparse gradients go through files in memory, which grow as they must.
            self._files = [os.memfd_create("gradients") for _ in range(self._count)]
            for file in self._files:
                stack.callback(os.close, file)
            self._forks = Forks(self._count, self._serve)
            stack.callback(self._forks.close)
            self.can_learn = all(self._forks.receive())
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def gradients(self, rounds: Sequence[Array], first: int, earlier: int) -> Gradients:
        forks, go_on = self._forks, [True] * self._count

        def orders(number: int) -> Sequence[Order]:
            if number == len(rounds):
                return [None] * self._count
            shares = self._sampler.shares(rounds[number], self._count)
            return [(runs, earlier + number) for runs in shares]

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # idle threads spin, on the workers' cores
        try:
            forks.send(orders(first))
            for number in range(first, len(rounds)):
                forks.send(go_on)  # the weights are up to date
                following = orders(number + 1)
                forks.receive()
                forks.send(following)
                if (parts := self._parts()).any():
                    self._take_means(torch.from_numpy(parts) @ torch.from_numpy(self._means))
                forks.receive()
                yield torch.tensor(parts @ self._losses), int(self._samples.sum())
        finally:
            torch.set_num_threads(threads)

    def _take_means(self, means: Tensor) -> None:
        """The dense gradients, and then Dice's running statistics."""
        pieces = means.split(self._sizes)
        for parameter, gradient in zip(self._dense, pieces, strict=False):
            parameter.grad = gradient.view_as(parameter)
        _copy(self._statistics, pieces[len(self._dense) :])

    def _parts(self) -> Array:
        """Each worker's part of the samples, by which its means make the batch's."""
        return self._samples / max(self._samples.sum(), 1)

    def _serve(self, worker: int, parent: Connection) -> None:
        try:
            torch.ones((), requires_grad=True).backward()
        except RuntimeError:  # on a machine with a GPU, once the parent has run autograd itself
            parent.send(False)
            return
        parent.send(True)
        published = [statistic.data for statistic in self._statistics]
        for statistic in self._statistics:
            statistic.data = statistic.clone()
        order: Order = parent.recv()
        while True:
            while order is None:  # between epochs
                order = parent.recv()
            step = self._sampler.step(*order) if len(order[0]) else None
            parent.recv()
            _copy(self._statistics, published)
            self._report(worker, step)
            parent.send(True)
            order = parent.recv()
            self._update_rows(worker)
            parent.send(True)

    def _report(self, worker: int, step: Step | None) -> None:
        self._tokens[worker] = 0
        self._samples[worker] = samples = 0 if step is None else len(step.label)
        if step is None or not samples:
            return
        with trusting():
            self._losses[worker] = float(self._trainer.backward(step))
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._dense]
        means = [each.flatten() for each in (*gradients, *self._statistics)]
        torch.cat(means, out=torch.from_numpy(self._means[worker]))
        messages = []
        for number, table in enumerate(self._tables):
            if (gradient := table.weight.grad) is not None:
                rows, values = gradient._indices()[0].numpy(), gradient._values().numpy()
                owner = (rows // _ROWS_TOGETHER % self._count).astype(np.uint16)
                self._tokens[worker, number] = np.bincount(owner, minlength=self._count)
                tokens = np.hstack([rows[:, None].astype(np.int32), values.view(np.int32)])
                messages.append(tokens.take(owner.argsort(kind="stable"), axis=0))
        os.pwritev(self._files[worker], messages, 0)
        self._trainer.network.zero_grad()

    def _update_rows(self, worker: int) -> None:
        """Apply every worker's gradients for the rows that this one owns."""
        widths = np.array([1 + table.weight.shape[1] for table in self._tables])
        sizes = self._tokens * (4 * widths)[:, None]  # bytes
        starts = sizes.reshape(self._count, -1).cumsum(axis=1).reshape(sizes.shape) - sizes
        for number, table in enumerate(self._tables):
            counts = self._tokens[:, number, worker]
            ends = offsets_of(counts)
            tokens = np.empty((ends[-1], widths[number]), dtype=np.int32)
            for sender in np.flatnonzero(counts):
                own = tokens[ends[sender] : ends[sender + 1]]
                os.preadv(self._files[sender], [own.data], starts[sender, number, worker])
            values = tokens[:, 1:].view(np.float32) * self._parts().repeat(counts)[:, None]
            rows = tokens[:, 0].astype(np.int64)
            self._trainer.sparse.apply(table, torch.from_numpy(rows), torch.from_numpy(values))


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
