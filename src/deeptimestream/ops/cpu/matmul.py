"""Matrix products of cache-sized tiles, for use inside other kernels.

A BLAS call packs its operands and may wake threads, which costs more than the product at these
sizes. This one keeps a block of the result in registers and reads the operands where they lie.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from deeptimestream.ops.cpu.caching import keep_on_disk
from deeptimestream.ops.cpu.processor import REGISTER_LANES, REGISTERS
from deeptimestream.ops.cpu.simd import intrinsic, kernel
from deeptimestream.ops.cpu.vector_ir import FLOAT, broadcast, floats, lanewise_call, load, store
from deeptimestream.storage.arrays import Array

# For a block that is so many registers wide, the rows that fit beside a row of `b`.
_BLOCK_ROWS = {1: 8, 2: 8, 3: 8, 4: 6, 5: 5} if REGISTERS == 32 else {1: 8, 2: 6, 3: 4}
_WIDEST = max(_BLOCK_ROWS)
_NARROW = 0  # in place of a width: the whole result is narrower than a register
_SYMBOL = "deeptimestream_multiply"
_WORD = ir.IntType(64)
# Addresses and strides in bytes: out, out's row, start, start's row, a, a's row, a's column, b,
# b's row. Then the sizes m, k and n.
_ARGUMENTS = 12


def _emit_block(builder: Any, arguments: list[Any], column: Any, vectors: int) -> None:
    out, out_row, start, start_row, a, a_row, a_column, b, b_row, m, k, n = arguments
    columns = [builder.add(column, _WORD(REGISTER_LANES * v)) for v in range(max(vectors, 1))]
    count = n if vectors == _NARROW else None
    if count is None:
        # The last vector moves left to end with the row, so that no load or store needs a mask.
        last = builder.sub(n, _WORD(REGISTER_LANES))
        columns[-1] = builder.select(builder.icmp_signed("<", columns[-1], last), columns[-1], last)

    def at(base: Any, row: Any, stride: Any, column: Any) -> Any:
        address = builder.inttoptr(base, ir.IntType(8).as_pointer())
        address = builder.gep(address, [builder.mul(row, stride)])
        return builder.gep(builder.bitcast(address, FLOAT.as_pointer()), [column])

    def row_of(base: Any, row: Any, stride: Any) -> list[Any]:
        return [load(builder, at(base, row, stride, c), REGISTER_LANES, count) for c in columns]

    height, last, zero = (
        _BLOCK_ROWS[len(columns)],
        builder.sub(m, _WORD(1)),
        floats(REGISTER_LANES)(0.0),
    )
    with cgutils.for_range_slice(builder, _WORD(0), m, _WORD(height)) as (top, _):
        # Rows past the end repeat the last row: the same result is stored twice, with no tail loop.
        rows = [builder.add(top, _WORD(row)) for row in range(height)]
        rows = [builder.select(builder.icmp_signed("<", row, m), row, last) for row in rows]
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
        with builder.if_then(builder.icmp_signed("!=", start, _WORD(0))):
            for row, line in zip(rows, sums, strict=True):
                for first, total in zip(row_of(start, row, start_row), line, strict=True):
                    builder.store(first, total)
        a_rows = [builder.add(a, builder.mul(row, a_row)) for row in rows]
        with cgutils.for_range(builder, k) as step:
            right = row_of(b, step.index, b_row)
            for row, line in zip(a_rows, sums, strict=True):
                x = builder.load(at(row, step.index, a_column, _WORD(0)))
                x = broadcast(builder, x, REGISTER_LANES)
                for y, total in zip(right, line, strict=True):
                    product = lanewise_call(builder, "fmuladd", x, y, builder.load(total))
                    builder.store(product, total)
        for row, line in zip(rows, sums, strict=True):
            for left, total in zip(columns, line, strict=True):
                store(builder, builder.load(total), at(out, row, out_row, left), count)


@intrinsic
def _block(_: Any, arguments: Any, column: Any, vectors: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, args[0])
        for width in _NARROW, *_BLOCK_ROWS:
            with builder.if_then(builder.icmp_signed("==", args[2], _WORD(width))):
                _emit_block(builder, unpacked, args[1], width)

    return types.void(arguments, types.int64, types.int64), generate


def _multiply(out, out_row, start, start_row, a, a_row, a_column, b, b_row, m, k, n):  # type: ignore[no-untyped-def]
    arguments = out, out_row, start, start_row, a, a_row, a_column, b, b_row, m, k, n
    column, left = 0, (n + REGISTER_LANES - 1) // REGISTER_LANES
    while left:  # the last block has two vectors or more, if the row has, since they may overlap
        vectors = left if left <= _WIDEST else min(_WIDEST, (left + 1) // 2)
        _block(arguments, column, vectors if n >= REGISTER_LANES else _NARROW)
        column, left = column + vectors * REGISTER_LANES, left - vectors


# Compiled once and linked by name, so that its callers do not each compile it again.
_SIGNATURE = (types.int64,) * _ARGUMENTS, types.void
_compiled = keep_on_disk(CFunc(_multiply, _SIGNATURE, locals={}, options={"error_model": "numpy"}))
_compiled.compile()
binding.add_symbol(_SYMBOL, _compiled.address)


@intrinsic
def multiply(_: Any, out: Any, a: Any, b: Any, start: Any) -> Any:
    """`out[:len(a)] = start + a @ b`, where `start` is None, one row for all, or `out` itself.

    `a` may be a transposed view. The rows of the others are contiguous.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def layout(position: int) -> list[Any]:
            array = context.make_array(signature.args[position])(context, builder, args[position])
            fields = (
                cgutils.unpack_tuple(builder, array.strides),
                cgutils.unpack_tuple(builder, array.shape),
            )
            return [builder.ptrtoint(array.data, _WORD), *fields[0], *fields[1]]

        first = [_WORD(0), _WORD(0)]
        if signature.args[3] != types.none:
            address, stride, _, rows, _ = layout(3)
            first = [
                address,
                builder.select(builder.icmp_signed("==", rows, _WORD(1)), _WORD(0), stride),
            ]
        left, right = layout(1), layout(2)
        kind = ir.FunctionType(ir.VoidType(), [_WORD] * _ARGUMENTS)
        function = cgutils.get_or_insert_function(builder.module, kind, _SYMBOL)
        builder.call(function, [*layout(0)[:2], *first, *left[:3], *right[:2], *left[3:], right[4]])

    return types.void(out, a, b, start), generate


@kernel
def transposed(matrix: Array) -> Array:
    """A contiguous copy, several times faster than NumPy's."""
    rows, columns = matrix.shape
    out = np.empty((columns, rows), dtype=np.float32)
    for top in range(0, rows - rows % 4, 4):
        for column in range(columns):
            for row in range(4):
                out[column, np.uint64(top + row)] = matrix[np.uint64(top + row), column]
    for row in range(rows - rows % 4, rows):
        for column in range(columns):
            out[column, row] = matrix[row, column]
    return out
