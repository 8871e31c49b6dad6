"""Vectors of any length in LLVM's own terms, for `simd` and `matmul`."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from deeptimestream.ops.cpu.processor import HAS_MASK_REGISTERS, HAS_MASKED_LOADS

FLOAT, INT = ir.FloatType(), ir.IntType(32)


def floats(lanes: int) -> Any:
    return ir.VectorType(FLOAT, lanes)


def ints(values: list[int]) -> Any:
    return ir.VectorType(INT, len(values))(values)


def call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, args, fastmath=flags)


def lanewise_call(builder: Any, name: str, *args: Any) -> Any:
    return call(builder, f"{name}.v{args[0].type.count}f32", args[0].type, *args)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, INT(0))
    return builder.shuffle_vector(first, undefined, ints([0] * lanes))


def load(builder: Any, pointer: Any, lanes: int, count: Any = None) -> Any:
    """`lanes` floats, of which those from `count` on are zero and are not read."""
    kind = floats(lanes)
    whole = builder.bitcast(pointer, kind.as_pointer())
    if count is None:
        return builder.load(whole, align=4)
    if HAS_MASKED_LOADS:
        mask = _lanes_below(builder, count, lanes)
        return call(builder, f"masked.load.v{lanes}f32.p0", kind, whole, INT(4), mask, kind(0.0))
    value = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes))) as (full, partial):
        with full:
            builder.store(load(builder, pointer, lanes), value)
        with partial:
            builder.store(kind(0.0), value)
            for size, is_taken, start in reversed(_pieces(builder, pointer, count, lanes)):
                with builder.if_then(is_taken):
                    piece = load(builder, start, size)
                    piece = _lanes_of(builder, piece, piece, [*range(size), *[0] * (lanes - size)])
                    in_front = [*range(size), *range(lanes, 2 * lanes - size)]
                    builder.store(_lanes_of(builder, piece, builder.load(value), in_front), value)
    return builder.load(value)


def store(builder: Any, value: Any, pointer: Any, count: Any = None) -> None:
    """The first `count` lanes, or all."""
    lanes, whole = value.type.count, builder.bitcast(pointer, value.type.as_pointer())
    if count is None:
        builder.store(value, whole, align=4)
        return
    if HAS_MASK_REGISTERS:
        mask = _lanes_below(builder, count, lanes)
        call(builder, f"masked.store.v{lanes}f32.p0", ir.VoidType(), value, whole, INT(4), mask)
        return
    # AVX2's masked store takes dozens of cycles on AMD's processors.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes))) as (full, partial):
        with full:
            store(builder, value, pointer)
        with partial:
            for size, is_taken, start in _pieces(builder, pointer, count, lanes):
                with builder.if_then(is_taken):
                    store(builder, _lanes_of(builder, value, value, [*range(size)]), start)
                rest = _lanes_of(builder, value, value, [*range(size, size + lanes)])
                value = builder.select(is_taken, rest, value)


def _pieces(builder: Any, pointer: Any, count: Any, lanes: int) -> list[tuple[int, Any, Any]]:
    """A row's ragged end as powers of two: each one's size, whether there is one, and where."""
    count, pieces = builder.select(cgutils.is_neg_int(builder, count), count.type(0), count), []
    while lanes := lanes // 2:
        size = builder.and_(count, count.type(lanes))
        pieces.append((lanes, cgutils.is_true(builder, size), pointer))
        pointer = builder.gep(pointer, [size])
    return pieces


def _lanes_of(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ints(places))


def _lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    count = broadcast(builder, builder.trunc(count, INT), lanes)
    return builder.icmp_signed("<", ints([*range(lanes)]), count)
