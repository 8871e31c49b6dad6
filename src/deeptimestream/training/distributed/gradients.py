"""Summing a step's gradients over the processes, in two messages."""

import numpy as np
import torch
from torch import Tensor, nn

from deeptimestream.nn.network import Network
from deeptimestream.nn.perceptron import Dice
from deeptimestream.ops.devices import to_device
from deeptimestream.storage.arrays import Array
from deeptimestream.training.distributed.group import ProcessGroup

_TALLIES = 2  # samples, and requests to stop
_RUNNING = Dice, nn.BatchNorm1d  # layers with running statistics; a custom base may have either


def running_statistics(network: Network) -> list[Tensor]:
    running = (module for module in network.modules() if isinstance(module, _RUNNING))
    return [buffer for each in running for buffer in each.buffers() if buffer.is_floating_point()]


class GradientPool:
    def __init__(self, group: ProcessGroup, network: Network) -> None:
        self._group, self._network = group, network
        self._tables = [table.weight for table in network.embeddings.tables.values()]
        self._dense = network.dense_parameters()
        self._statistics = running_statistics(network)
        # The first message. Each process writes its counts into a row of its own.
        shapes = [tensor.shape for tensor in (*self._dense, *self._statistics)]
        shapes += [torch.Size(), torch.Size([group.size, len(self._tables) + _TALLIES])]
        sizes = [shape.numel() for shape in shapes]
        self._message = torch.zeros(sum(sizes), device=network.device)
        self._parts = list(map(Tensor.view, self._message.split(sizes), shapes))

    @torch.no_grad()
    def sum(
        self, loss: Tensor, samples: int | Tensor, stopping: bool
    ) -> tuple[Tensor, int | Tensor, bool]:
        """Sum the gradients and the arguments, and average the running statistics.

        A process with no batch takes part with zeros.
        """
        group, dense = self._group, len(self._dense)
        if group.is_alone:
            return loss, samples, stopping
        rows = [_touched_rows(table) for table in self._tables]
        counts = np.zeros(self._parts[-1].shape, dtype=np.float32)
        counts[group.rank] = *map(len, rows), int(samples), stopping
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._dense]
        tallies = to_device(torch.from_numpy(counts), loss.device)
        local = [*gradients, *self._statistics, loss, tallies]
        torch.cat([each.reshape(-1) for each in local], out=self._message)
        group.sum_in_place(self._message)

        for parameter, total in zip(self._dense, self._parts, strict=False):
            parameter.grad = total
        for statistic, total in zip(self._statistics, self._parts[dense:], strict=False):
            torch.div(total, group.size, out=statistic)
        by_rank = self._parts[-1].numpy(force=True).astype(np.int64)
        self._share_rows(rows, by_rank[:, :-_TALLIES])
        samples, stops = by_rank[:, -_TALLIES:].sum(0).tolist()
        return self._parts[-2], samples, stops > 0

    def _share_rows(self, local: list[Tensor], counts: Array) -> None:
        """NCCL cannot sum sparse tensors, so each process gathers all rows, in one message."""
        sizes = counts * [rows.shape[1] for rows in local]  # [processes, tables]
        padding = local[0].new_zeros(sizes.sum(1).max() - sizes[self._group.rank].sum())
        messages = self._group.gather(torch.cat([*(rows.view(-1) for rows in local), padding]))
        pieces = [m[: sum(s)].split(s) for m, s in zip(messages, sizes.tolist(), strict=True)]
        for table, parts in zip(self._tables, zip(*pieces, strict=True), strict=True):
            rows = torch.cat(parts).view(-1, 1 + table.shape[1])
            index, values = rows[None, :, 0].long(), rows[:, 1:].contiguous().view(torch.float32)
            table.grad = torch.sparse_coo_tensor(index, values, table.shape, check_invariants=False)


def _touched_rows(table: Tensor) -> Tensor:
    """For each row with a gradient, as int32: its number, then the bits of that gradient."""
    if table.grad is None:
        return table.new_empty(0, 1 + table.shape[1], dtype=torch.int32)
    gradient = table.grad.coalesce()
    return torch.cat([gradient.indices().T.int(), gradient.values().view(torch.int32)], dim=1)
