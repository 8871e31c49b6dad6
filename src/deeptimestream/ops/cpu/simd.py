"""A vector of 16 floats for Numba kernels.

Numba's loop vectoriser has no `exp` and does not keep tiles in registers, so kernels say what they
mean. LLVM maps the vector onto whatever the processor has: AVX-512, AVX2 or NEON.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.ops.cpu.caching import keep_on_disk

LANES = 16
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)

WIDE_REGISTERS = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]

Lanes = Any  # a vector, inside a kernel


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, keep the result on disk, and run without the interpreter's lock."""
    return keep_on_disk(numba.njit(function, nogil=True, error_model="numpy"))


def inline(function: Callable[..., Any]) -> Any:
    """A piece of a kernel, never called from Python."""
    no_wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=True, error_model="numpy", **no_wrappers)


def intrinsic(function: Callable[..., Any]) -> Any:
    """An operation written in LLVM's own terms. Callers leave out its first argument."""
    return numba.extending.intrinsic(function)


class Vector(types.Type):
    pass


VECTOR = Vector("Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def call(builder: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, args, fastmath=flags)


def broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, INT(0))
    return builder.shuffle_vector(first, undefined, INTS([0] * LANES))


def lanes_below(builder: Any, count: Any) -> Any:
    count = broadcast(builder, builder.trunc(count, INT))
    return builder.icmp_signed("<", INTS(list(range(LANES))), count)


def masked_load(builder: Any, pointer: Any, mask: Any | None) -> Any:
    pointer = builder.bitcast(pointer, FLOATS.as_pointer())
    if mask is None:
        return builder.load(pointer, align=4)
    return call(builder, "masked.load.v16f32.p0", FLOATS, pointer, INT(4), mask, FLOATS(0.0))


def masked_store(builder: Any, value: Any, pointer: Any, mask: Any | None) -> None:
    pointer = builder.bitcast(pointer, FLOATS.as_pointer())
    if mask is None:
        builder.store(value, pointer, align=4)
    elif WIDE_REGISTERS:
        call(builder, "masked.store.v16f32.p0", ir.VoidType(), value, pointer, INT(4), mask)
    else:  # without AVX-512 a masked store is slow, so whole vectors go around it
        with builder.if_else(builder.extract_element(mask, INT(LANES - 1))) as (whole, part):
            with whole:
                masked_store(builder, value, pointer, None)
            with part:
                call(builder, "masked.store.v16f32.p0", ir.VoidType(), value, pointer, INT(4), mask)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == VECTOR:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generation for `emit`, with any scalar arguments broadcast."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    return generate


def _define(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    emit = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Where `matrix[row, column:]` starts, and which lanes lie inside the row."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    row, column = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    stride, width = builder.extract_value(matrix.strides, 0), builder.extract_value(matrix.shape, 1)
    pointer = builder.gep(
        cgutils.pointer_add(builder, matrix.data, builder.mul(row, stride)), [column]
    )
    return pointer, lanes_below(builder, builder.sub(width, column))


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + 16]`, with zeros past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return masked_load(builder, *_address(context, builder, signature, args))

    return VECTOR(matrix, row, column), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        masked_store(builder, args[3], *_address(context, builder, signature, args))

    return types.void(matrix, row, column, VECTOR), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Ask for a cache line that is needed soon. A place outside the matrix does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature, args)[0]
        call(builder, "prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))

    return types.void(matrix, row, column), generate


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return VECTOR(value), _lanewise(lambda builder, value: value)


@intrinsic
def total(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        name = "vector.reduce.fadd.v16f32"
        return call(builder, name, FLOAT, FLOAT(-0.0), x, flags=("reassoc",))

    return types.float32(x), _lanewise(emit)


@intrinsic
def largest(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return call(builder, "vector.reduce.fmax.v16f32", FLOAT, x, flags=("nnan",))

    return types.float32(x), _lanewise(emit)


@intrinsic
def if_above(_: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, limit), then, otherwise)

    return VECTOR(x, limit, then, otherwise), _lanewise(emit)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return VECTOR(x), _lanewise(lambda builder, x: call(builder, "sqrt.v16f32", FLOATS, x))


@intrinsic
def _round(_: Any, x: Any) -> Any:
    return VECTOR(x), _lanewise(lambda builder, x: call(builder, "rint.v16f32", FLOATS, x))


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Any:
    def emit(builder: Any, exponent: Any) -> Any:
        biased = builder.add(builder.fptosi(exponent, INTS), INTS([127] * LANES))
        return builder.bitcast(builder.shl(biased, INTS([23] * LANES)), FLOATS)

    return VECTOR(exponent), _lanewise(emit)


@intrinsic
def _exponent(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        biased = builder.lshr(builder.bitcast(x, INTS), INTS([23] * LANES))
        return builder.sitofp(builder.sub(biased, INTS([127] * LANES)), FLOATS)

    return VECTOR(x), _lanewise(emit)


_LN2 = math.log(2)


@inline
def exp(x: Lanes) -> Lanes:
    x = if_above(-EXP_LIMIT, x, -EXP_LIMIT, if_above(x, EXP_LIMIT, EXP_LIMIT, x))
    whole = _round(x * (1 / _LN2))
    r = x - whole * _LN2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _power_of_two(whole)


@inline
def log(x: Lanes) -> Lanes:
    whole = _exponent(x * math.sqrt(2))
    rest = x * _power_of_two(0 - whole)
    s = (rest - 1) / (rest + 1)
    s2 = s * s
    return whole * _LN2 + s * (2 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7))))


@inline
def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(0 - x))


@inline
def cos_turns(turns: Lanes) -> Lanes:
    """cos(2π turns), by way of the sine of half the angle. It is exactly 1 at whole turns."""
    x = (turns - _round(turns)) * math.pi
    x2 = x * x
    tail = 1 / 120 + x2 * (-1 / 5040 + x2 * (1 / 362880 + x2 * (-1 / 39916800)))
    sine = x * (1 + x2 * (-1 / 6 + x2 * tail))
    return 1 - 2 * sine * sine


@inline
def dot(a: Any, row: int, b: Any, other_row: int) -> float:
    products = splat(0)
    for column in range(0, a.shape[1], LANES):
        products += load(a, row, column) * load(b, other_row, column)
    return total(products)


@inline
def accumulate(matrix: Any, row: int, column: int, value: Lanes) -> None:
    store(matrix, row, column, load(matrix, row, column) + value)
