"""The processes of one run. Each holds the whole network, and all apply the same updates."""

import atexit
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deeptimestream.arrays import Array
from deeptimestream.devices import find_device
from deeptimestream.disk import on_disk
from deeptimestream.errors import InputError
from deeptimestream.network import Network
from deeptimestream.nn.perceptron import Dice

_FILE_BLOCK = 1 << 26  # bytes


def launched_rank() -> int | None:
    """This process's number, if it is one of several that torchrun started."""
    several = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ["RANK"]) if several else None


@dataclass(frozen=True)
class Team:
    """By default one process, for which each exchange is nothing."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: str | torch.device) -> "Team":
        """The processes that torchrun started, each on a GPU of its own if `device` is cuda."""
        if launched_rank() is None:
            return cls(find_device(device))
        own = find_device(f"cuda:{os.environ['LOCAL_RANK']}" if str(device) == "cuda" else device)
        if own.type == "cuda":
            torch.cuda.set_device(own)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if own.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        return cls(own, dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self.rank == 0

    def check_same(self, digest: str) -> None:
        digests = self._gather(torch.tensor(list(digest.encode()), device=self.device))
        if (digests != digests[0]).any():
            raise InputError(
                "The processes of this run differ in their data or settings. Give every machine "
                "the same files and options."
            )

    def follow_leader(self, network: Network) -> None:
        for tensor in network.state_dict().values():
            self._call(dist.broadcast, tensor, 0)

    def sum(self, own: Array) -> Array:
        if self.size == 1:
            return own
        total = torch.tensor(own, device=self.device)
        self._call(dist.all_reduce, total)
        return total.cpu().numpy()

    @torch.no_grad()
    def pool_gradients(
        self, network: Network, loss: Tensor, tallies: list[int]
    ) -> tuple[Tensor, list[int]]:
        """Sum the gradients, `loss` and `tallies`, and average Dice's running statistics.

        A process with no batch takes part with zeros.
        """
        if self.size == 1:
            return loss, tallies
        tables = [table.weight for table in network.tables.values()]
        sparse = [_touched_rows(table) for table in tables]
        gradients = []
        for name, parameter in network.named_parameters():
            if not name.startswith("embeddings."):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        dice = (module for module in network.modules() if isinstance(module, Dice))
        statistics = [buffer.div_(self.size) for module in dice for buffer in module.buffers()]
        counts = np.zeros((self.size, len(tables) + len(tallies)), dtype=np.float32)
        counts[self.rank] = *map(len, sparse), *tallies
        shared_counts = network.tensor(counts)
        self._sum_in_place([*gradients, *statistics, loss, shared_counts])
        by_rank = shared_counts.long().cpu()
        self._pool_rows(tables, sparse, by_rank[:, : len(tables)])
        return loss, by_rank[:, len(tables) :].sum(0).tolist()

    def _sum_in_place(self, tensors: list[Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self._call(dist.all_reduce, flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))

    def _pool_rows(self, tables: Sequence[Tensor], own: list[Tensor], counts: Tensor) -> None:
        """NCCL cannot sum sparse tensors, so everyone's rows go to everyone, in one message."""
        sizes = counts * torch.tensor([rows.shape[1] for rows in own])  # [processes, tables]
        padding = own[0].new_zeros(int(sizes.sum(1).max() - sizes[self.rank].sum()))
        messages = self._gather(torch.cat([*(rows.view(-1) for rows in own), padding]))
        pieces = [m[: sum(s)].split(s) for m, s in zip(messages, sizes.tolist(), strict=True)]
        for table, parts in zip(tables, zip(*pieces, strict=True), strict=True):
            rows = torch.cat(parts).view(-1, 1 + table.shape[1])
            index, values = rows[None, :, 0].long(), rows[:, 1:].contiguous().view(torch.float32)
            table.grad = torch.sparse_coo_tensor(index, values, table.shape, check_invariants=False)

    @contextmanager
    def leaders_file(self, path: Path | None) -> Iterator[Path | None]:
        """The leader's `path` on every machine, so that they need no shared disk."""
        size = int(self.sum(np.array([path.stat().st_size if self.leads and path else 0]))[0])
        if self.size == 1 or not size:
            yield path if self.leads else None
            return
        with tempfile.TemporaryDirectory(dir=on_disk().folder) as folder:
            own = path if self.leads and path else Path(folder, "copy")
            with own.open("rb" if self.leads else "wb") as file:
                for start in range(0, size, _FILE_BLOCK):
                    length = min(_FILE_BLOCK, size - start)
                    data = bytearray(file.read(length) if self.leads else length)
                    block = torch.frombuffer(data, dtype=torch.uint8).to(self.device)
                    self._call(dist.broadcast, block, 0)
                    if not self.leads:
                        file.write(block.cpu().numpy().data)
            yield own

    def _gather(self, own: Tensor) -> Tensor:  # [processes, len(own)]
        everyones = own.repeat(self.size, 1)
        self._call(dist.all_gather, list(everyones), own)
        return everyones

    def _call(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.size == 1:
            return
        try:
            collective(*arguments)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0][:200]
            raise ConnectionError(f"Another process of this run was lost ({cause}).") from error


def _touched_rows(table: Tensor) -> Tensor:
    """For each row with a gradient, as int32: its number, then the bits of that gradient."""
    if table.grad is None:
        return table.new_empty(0, 1 + table.shape[1], dtype=torch.int32)
    gradient = table.grad.coalesce()
    return torch.cat([gradient.indices().T.int(), gradient.values().view(torch.int32)], dim=1)
