"""Vectors of floats for Numba kernels.

Numba's loop vectoriser has no `exp` and does not keep tiles in registers, so kernels say what they
mean. A loop over columns takes `LANES` at a time, which suits the processor. A value for each mode
takes a `WIDE` vector, which is the same everywhere.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from deeptimestream.ops.constants import EXP_LIMIT
from deeptimestream.ops.cpu import vector_ir
from deeptimestream.ops.cpu.caching import keep_on_disk
from deeptimestream.ops.cpu.processor import REGISTER_LANES
from deeptimestream.ops.cpu.vector_ir import FLOAT, INT, broadcast, call, ints, lanewise_call

LANES, WIDE = max(REGISTER_LANES, 8), 16
_FLOATS_A_LINE = 16  # of the cache

Lanes = Any  # a vector, inside a kernel


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, keep the result on disk, and run without the interpreter's lock."""
    return keep_on_disk(numba.njit(function, nogil=True, error_model="numpy"))


def inline(function: Callable[..., Any]) -> Any:
    """A piece of a kernel, never called from Python. It allocates nothing.

    So it counts no references either, which in an inner loop can cost more than the work.
    """
    bare: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, forceinline=True, error_model="numpy", **bare)


def intrinsic(function: Callable[..., Any]) -> Any:
    """An operation written in LLVM's own terms. Callers leave out its first argument."""
    return numba.extending.intrinsic(function)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector{lanes}")
        self.lanes = lanes


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, vector_ir.floats(kind.lanes))


def _vector_among(*kinds: Any) -> Vector | None:
    """None, which Numba reports as a typing error, if there is none or their lengths differ."""
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generation for `emit`, with any scalar arguments broadcast."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def as_vector(value: Any, kind: Any) -> Any:
            if isinstance(kind, Vector):
                return value
            value = context.cast(builder, value, kind, types.float32)
            return broadcast(builder, value, signature.return_type.lanes)

        return emit(builder, *map(as_vector, args, signature.args))

    return generate


def _define(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: _vector_among(a, b))
    emit = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Where `matrix[row, column:]` starts, and its length."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    row, column = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    stride, width = builder.extract_value(matrix.strides, 0), builder.extract_value(matrix.shape, 1)
    pointer = builder.gep(
        cgutils.pointer_add(builder, matrix.data, builder.mul(row, stride)), [column]
    )
    return pointer, builder.sub(width, column)


def _loader(lanes: int, is_ragged: bool = True) -> Any:
    def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
        """`matrix[row, column : column + lanes]`, with zeros past the end of the row."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer, count = _address(context, builder, signature, args)
            return vector_ir.load(builder, pointer, lanes, count if is_ragged else None)

        return Vector(lanes)(matrix, row, column), generate

    return intrinsic(load)


def _splatter(lanes: int) -> Any:
    def splat(_: Any, value: Any) -> Any:
        return Vector(lanes)(value), _lanewise(lambda builder, value: value)

    return intrinsic(splat)


load, load_wide = _loader(LANES), _loader(WIDE)
load_whole = _loader(LANES, is_ragged=False)  # quicker, where rows are whole vectors long
splat, splat_wide = _splatter(LANES), _splatter(WIDE)


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_ir.store(builder, args[3], *_address(context, builder, signature, args))

    return types.void(matrix, row, column, value), generate


@intrinsic
def store_whole(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_ir.store(builder, args[3], _address(context, builder, signature, args)[0])

    return types.void(matrix, row, column, value), generate


@intrinsic
def accumulate(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, count = _address(context, builder, signature, args)
        known = vector_ir.load(builder, pointer, value.lanes, count)
        vector_ir.store(builder, builder.fadd(known, args[3], flags=["contract"]), pointer, count)

    return types.void(matrix, row, column, value), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Ask for a cache line that is needed soon. A place outside the matrix does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature, args)[0]
        pointer = builder.bitcast(pointer, FLOAT.as_pointer())
        call(builder, "prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))

    return types.void(matrix, row, column), generate


@intrinsic
def total(_: Any, x: Any) -> Any:
    name = f"vector.reduce.fadd.v{x.lanes}f32"
    return types.float32(x), _lanewise(
        lambda builder, x: call(builder, name, FLOAT, FLOAT(-0.0), x, flags=("reassoc",))
    )


@intrinsic
def largest(_: Any, x: Any) -> Any:
    name = f"vector.reduce.fmax.v{x.lanes}f32"
    return types.float32(x), _lanewise(
        lambda builder, x: call(builder, name, FLOAT, x, flags=("nnan",))
    )


@intrinsic
def if_above(_: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, limit), then, otherwise)

    vector = _vector_among(x, limit, then, otherwise)
    return vector and (vector(x, limit, then, otherwise), _lanewise(emit))


@intrinsic
def positive_lanes(_: Any, x: Any) -> Any:
    """A bit for each lane, set if it is above zero."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", x, x.type(0.0)), ir.IntType(x.type.count))
        return builder.zext(bits, ir.IntType(WIDE))

    return types.uint16(x), _lanewise(emit)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set. There must be one."""
    return bits(bits), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def in_lanes(_: Any, bits: Any, x: Any) -> Any:
    """`x` in the lanes whose bit is set, and zero in the others."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        own = ints([1 << lane for lane in range(x.lanes)])
        given = broadcast(builder, builder.zext(args[0], INT), x.lanes)
        is_set = builder.icmp_unsigned("==", builder.and_(given, own), own)
        return builder.select(is_set, args[1], args[1].type(0.0))

    return x(types.uint16, x), generate


@intrinsic
def _round(_: Any, x: Any) -> Any:
    return x(x), _lanewise(lambda builder, x: lanewise_call(builder, "rint", x))


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Any:
    bias, mantissa = ints([127] * exponent.lanes), ints([23] * exponent.lanes)

    def emit(builder: Any, exponent: Any) -> Any:
        biased = builder.add(builder.fptosi(exponent, bias.type), bias)
        return builder.bitcast(builder.shl(biased, mantissa), exponent.type)

    return exponent(exponent), _lanewise(emit)


@intrinsic
def _exponent(_: Any, x: Any) -> Any:
    bias, mantissa = ints([127] * x.lanes), ints([23] * x.lanes)

    def emit(builder: Any, x: Any) -> Any:
        biased = builder.lshr(builder.bitcast(x, bias.type), mantissa)
        return builder.sitofp(builder.sub(biased, bias), x.type)

    return x(x), _lanewise(emit)


_LN2 = math.log(2)


@inline
def exp(x: Lanes) -> Lanes:
    x = if_above(x, EXP_LIMIT, EXP_LIMIT, x)
    x = if_above(-EXP_LIMIT, x, -EXP_LIMIT, x)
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
def prefetch_rows(matrix: Any, low: int, high: int) -> None:
    """A product goes down the columns, which the processor would not foresee."""
    for row in range(low, high):
        for column in range(0, matrix.shape[1], _FLOATS_A_LINE):
            prefetch(matrix, row, column)
