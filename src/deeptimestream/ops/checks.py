"""Checks of an operation's arguments. The kernels trust what has passed them.

Indices are checked on the CPU only. A GPU would have to report to the host, and PyTorch asserts
there itself.
"""

import torch
from torch import Tensor

from deeptimestream.errors import InputError
from deeptimestream.ops.cpu import backend as cpu
from deeptimestream.ops.cpu import bounds
from deeptimestream.ops.cpu.launch import array
from deeptimestream.ops.dispatch import backend_for
from deeptimestream.ops.history import FixedCapacity, JaggedHistory

INDEX = torch.int64, torch.int32
TIME = (torch.int64,)
FLOAT = torch.float32, torch.float64, torch.bfloat16, torch.float16


def expect(
    name: str,
    tensor: Tensor,
    shape: tuple[int | None, ...],
    like: Tensor,
    dtypes: tuple[torch.dtype, ...] | None = None,
) -> torch.Size:
    """Return the shape of `tensor`, or raise unless it has `shape`, where None is any size.

    It must be on the device of `like`, and have one of `dtypes`: by default, the floating type of
    `like`, or under autocast any.
    """
    found, dtype = tensor.shape, tensor.dtype
    if found != shape and not _fits(found, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"`{name}` has the shape {list(found)}. Give the shape [{wanted}].")
    if tensor.device != like.device:
        raise InputError(f"`{name}` is on {tensor.device}. Move it to {like.device}.")
    if dtypes is None:
        if dtype is like.dtype and dtype.is_floating_point:
            return found
        mixes = like.dtype not in FLOAT or torch.is_autocast_enabled(like.device.type)
        dtypes = FLOAT if mixes else (like.dtype,)
    if dtype not in dtypes:
        raise InputError(f"`{name}` is {dtype}. Give {' or '.join(map(str, dtypes))}.")
    return found


def _fits(found: torch.Size, shape: tuple[int | None, ...]) -> bool:
    if len(found) != len(shape):
        return False
    for size, wanted in zip(found, shape):  # noqa: B905, SIM110 (several times quicker)
        if wanted is not None and size != wanted:
            return False
    return True


def expect_rows(rows: Tensor, table: Tensor) -> int:
    """Return the number of `rows`, or raise unless all are rows of `table`."""
    (count,) = expect("rows", rows, (None,), table, INDEX)
    if rows.is_cpu and not bounds.all_below(array(rows), table.shape[0]):
        raise InputError(f"`rows` must be from 0 to {table.shape[0] - 1}, the table's last row.")
    return count


def expect_offsets(offsets: Tensor, bags: int, rows: Tensor) -> None:
    expect("offsets", offsets, (max(bags, 0) + 1,), rows, INDEX)
    if offsets.is_cpu and not bounds.rises_to(array(offsets), rows.shape[0]):
        raise InputError(f"`offsets` must rise from 0 to {rows.shape[0]}, the number of rows.")


def expect_history(history: JaggedHistory, events: Tensor) -> None:
    """Raise unless the history agrees with itself, and lies within the rows of `events`."""
    queries = expect("start", history.start, (None,), events, INDEX)
    expect("length", history.length, queries, events, INDEX)
    expect("query", history.query, (None,), events, INDEX)
    if not events.is_cpu:
        return
    start, length, offset = map(array, history.layout)
    if not bounds.windows_fit(start, length, events.shape[0]):
        raise InputError(f"A history's windows must lie within its {events.shape[0]} events.")
    if not bounds.ascends_below(query := array(history.query), len(start)):
        raise InputError(f"`query` must ascend, and be from 0 to {len(start) - 1}.")
    if isinstance(history, FixedCapacity) and backend_for(events) is not cpu:
        return
    sizes = history.longest, history.query_pairs, history.candidate_pairs
    if not bounds.sizes_agree(length, offset, query, *sizes):
        raise InputError("A history's sizes do not match its lengths. Use `JaggedHistory.of`.")
