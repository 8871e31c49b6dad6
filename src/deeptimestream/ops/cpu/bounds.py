"""Whether indices are in range. On a small request, NumPy's calls would cost more than this."""

from deeptimestream.ops.cpu.simd import kernel
from deeptimestream.storage.arrays import Array


@kernel
def all_below(values: Array, limit: int) -> bool:
    outside = False
    for i in range(len(values)):
        outside |= (values[i] < 0) | (values[i] >= limit)
    return not outside


@kernel
def ascends_below(values: Array, limit: int) -> bool:
    falls = False
    for i in range(len(values) - 1):
        falls |= values[i] > values[i + 1]
    return len(values) == 0 or (not falls and values[0] >= 0 and values[-1] < limit)


@kernel
def rises_to(offsets: Array, end: int) -> bool:
    return offsets[0] == 0 and offsets[-1] == end and ascends_below(offsets, end + 1)


@kernel
def windows_fit(start: Array, length: Array, events: int) -> bool:
    outside = False
    for i in range(len(start)):
        outside |= (start[i] < 0) | (length[i] < 0) | (length[i] > events - start[i])
    return not outside


@kernel
def sizes_agree(
    length: Array, offset: Array, query: Array, longest: int, pairs: int, candidate_pairs: int
) -> bool:
    counted = 0
    for i in range(len(length)):
        if offset[i] != counted or length[i] > longest:
            return False
        counted += length[i]
    return counted == pairs and length[query].sum() == candidate_pairs
