"""The processes of one run. Each holds the whole network, and all apply the same updates."""

import atexit
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.nn.network import Network
from deeptimestream.ops.devices import find_device
from deeptimestream.storage.arrays import Array
from deeptimestream.storage.disk import on_disk
from deeptimestream.training.distributed.cores import pin_to_cores

_FILE_BLOCK = 1 << 26  # bytes


def launched_rank() -> int | None:
    """This process's number, if it is one of several that torchrun started."""
    rank, size = _number("RANK"), _number("WORLD_SIZE") or 1
    if rank is not None and rank >= size > 1:
        raise InputError(f"RANK is {rank}, but must be less than WORLD_SIZE, which is {size}.")
    return rank if size > 1 else None


@dataclass(frozen=True)
class ProcessGroup:
    """Collective operations over a run's processes. With one process they do nothing."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: str | torch.device) -> "ProcessGroup":
        """The processes that torchrun started, each on a GPU of its own if `device` is cuda."""
        if launched_rank() is None:
            return cls(find_device(device))
        local = _local_device(device)
        if local.type == "cuda":
            torch.cuda.set_device(local)
        if not dist.is_initialized():
            _connect(local)
        return cls(local, dist.get_rank(), dist.get_world_size())

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that prints and writes."""
        return self.rank == 0

    def check_same(self, digest: str) -> None:
        digests = self.gather(torch.tensor(list(digest.encode()), device=self.device))
        if (digests != digests[0]).any():
            raise InputError(
                "The processes of this run differ in their data or settings. Give every machine "
                "the same files and options."
            )

    def broadcast_weights(self, network: Network) -> None:
        for tensor in network.state_dict().values():
            self._call(dist.broadcast, tensor, 0)

    def sum(self, local: Array) -> Array:
        if self.is_alone:
            return local
        total = torch.tensor(local, device=self.device)
        self.sum_in_place(total)
        return total.cpu().numpy()

    def sum_in_place(self, local: Tensor) -> None:
        self._call(dist.all_reduce, local)

    def gather(self, local: Tensor) -> Tensor:  # [processes, len(local)]
        gathered = local.repeat(self.size, 1)
        self._call(dist.all_gather, list(gathered), local)
        return gathered

    @contextmanager
    def shared_file(self, path: Path | None) -> Iterator[Path | None]:
        """A local copy of the main process's `path`, so that machines need no shared disk."""
        size = int(self.sum(np.array([path.stat().st_size if self.is_main and path else 0]))[0])
        if self.is_alone or not size:
            yield path if self.is_main else None
            return
        with tempfile.TemporaryDirectory(dir=on_disk().folder) as folder:
            local = path if self.is_main and path else Path(folder, "copy")
            with local.open("rb" if self.is_main else "wb") as file:
                for start in range(0, size, _FILE_BLOCK):
                    length = min(_FILE_BLOCK, size - start)
                    data = bytearray(file.read(length) if self.is_main else length)
                    block = torch.frombuffer(data, dtype=torch.uint8).to(self.device)
                    self._call(dist.broadcast, block, 0)
                    if not self.is_main:
                        file.write(block.cpu().numpy().data)
            yield local

    def _call(self, collective: Callable[..., object], *arguments: object) -> None:
        if self.is_alone:
            return
        try:
            collective(*arguments)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0][:200]
            raise ConnectionError(f"Another process of this run was lost ({cause}).") from error


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    if value and not value.isdecimal():
        raise InputError(f"{variable} is {value!r}. Set it to a whole number, or unset it.")
    return int(value) if value else None


def _local_device(name: str | torch.device) -> torch.device:
    device, place = find_device(name), _number("LOCAL_RANK")
    if device.type == "cpu":
        return device
    if device.index is None:
        if place is None and torch.cuda.device_count() > 1:
            raise InputError(
                "LOCAL_RANK is not set, so this process cannot tell which GPU is its own. Set it, "
                "as torchrun does, or give each process its own --device cuda:N."
            )
        return find_device(f"cuda:{place or 0}")
    if place not in (None, device.index) and _number("LOCAL_WORLD_SIZE") != 1:
        raise InputError(
            f"--device {device} would put this machine's processes on one GPU. Use --device cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return device


def _connect(device: torch.device) -> None:
    # Optimisers import this module, whose default arguments would then keep the group for ever.
    # Its threads would outlive the interpreter, and now and then abort a run that has finished.
    import_module("torch.distributed.nn")
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(
            f"RANK and WORLD_SIZE ask for several processes, but {missing[0]} is not set. "
            "Start them with torchrun, or unset WORLD_SIZE to train alone."
        )
    place, processes = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    if device.type == "cpu" and place is not None and processes:
        pin_to_cores(place, processes)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    atexit.register(dist.destroy_process_group)
