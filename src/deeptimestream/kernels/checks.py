"""Checks of an operation's arguments. The kernels trust what has passed them.

Indices are checked on the CPU only. A GPU would have to report to the host, and PyTorch asserts
there itself. Nothing is checked during an export, where a comparison would fix a free axis.
"""

from typing import Any

import torch
from torch import Tensor

from deeptimestream.arrays import Array
from deeptimestream.errors import InputError
from deeptimestream.kernels.launch import array
from deeptimestream.kernels.simd import kernel

INDEX = torch.int64, torch.int32
TIME = (torch.int64,)
FLOAT = torch.float32, torch.float64, torch.bfloat16, torch.float16


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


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
    if rows.is_cpu and not _all_below(array(rows), table.shape[0]):
        raise InputError(f"`rows` must be from 0 to {table.shape[0] - 1}, the table's last row.")
    return count


def expect_offsets(offsets: Tensor, bags: int, rows: Tensor) -> None:
    expect("offsets", offsets, (max(bags, 0) + 1,), rows, INDEX)
    if offsets.is_cpu and not _rises_to(array(offsets), rows.shape[0]):
        raise InputError(f"`offsets` must rise from 0 to {rows.shape[0]}, the number of rows.")


def expect_history(history: Any, events: Tensor) -> None:
    """Raise unless the history agrees with itself, and lies within the rows of `events`."""
    queries = expect("start", history.start, (None,), events, INDEX)
    expect("length", history.length, queries, events, INDEX)
    expect("moment", history.moment, (None,), events, INDEX)
    if not events.is_cpu:
        return
    start, length, offset = map(array, history.layout)
    if not _windows_fit(start, length, events.shape[0]):
        raise InputError(f"A history's windows must lie within its {events.shape[0]} events.")
    if not _ascends_below(moment := array(history.moment), len(start)):
        raise InputError(f"`moment` must ascend, and be from 0 to {len(start) - 1}.")
    sizes = history.longest, history.moment_pairs, history.candidate_pairs
    if not _sizes_agree(length, offset, moment, *sizes):
        raise InputError("A history's sizes do not match its lengths. Make it with `Windows.of`.")


@kernel
def _all_below(values: Array, limit: int) -> bool:
    outside = False
    for i in range(len(values)):
        outside |= (values[i] < 0) | (values[i] >= limit)
    return not outside


@kernel
def _ascends_below(values: Array, limit: int) -> bool:
    falls = False
    for i in range(len(values) - 1):
        falls |= values[i] > values[i + 1]
    return len(values) == 0 or (not falls and values[0] >= 0 and values[-1] < limit)


@kernel
def _rises_to(offsets: Array, end: int) -> bool:
    return offsets[0] == 0 and offsets[-1] == end and _ascends_below(offsets, end + 1)


@kernel
def _windows_fit(start: Array, length: Array, events: int) -> bool:
    outside = False
    for i in range(len(start)):
        outside |= (start[i] < 0) | (length[i] < 0) | (length[i] > events - start[i])
    return not outside


@kernel
def _sizes_agree(
    length: Array, offset: Array, moment: Array, longest: int, pairs: int, candidate_pairs: int
) -> bool:
    counted = 0
    for i in range(len(length)):
        if offset[i] != counted or length[i] > longest:
            return False
        counted += length[i]
    return counted == pairs and length[moment].sum() == candidate_pairs
