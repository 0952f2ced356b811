"""32 floats as one value in numba's compiled code. LLVM fits it to whatever registers the CPU has.

numba's own vectoriser gives up on the loops of `kernels`, which then take ten times longer.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

WIDTH = 32
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_MASK = ir.VectorType(ir.IntType(1), WIDTH)
_VECTOR = type("Floats32", (types.Type,), {})("Floats32")
register_model(type(_VECTOR))(lambda dmm, kind: models.PrimitiveModel(dmm, kind, _FLOATS))

Lowering = tuple[Any, Callable[..., Any]]
"""A numba signature, and the function that emits its LLVM code."""


def _lowering(signature: Any, emit: Callable[..., Any]) -> Lowering:
    return signature, lambda _context, builder, _signature, values: emit(builder, *values)


def _address(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.bitcast(builder.gep(array.data, [values[1]]), _FLOATS.as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), WIDTH)(order))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Lowering:
    """The array must be contiguous float32. No bounds are checked."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def times(_: Any, vector: Any, number: Any) -> Lowering:
    def emit(builder: Any, vector: Any, number: Any) -> Any:
        first = builder.insert_element(vector, number, ir.IntType(32)(0))
        return builder.fmul(vector, _shuffled(builder, first, first, [0] * WIDTH))

    return _lowering(_VECTOR(_VECTOR, types.float32), emit)


@intrinsic
def plus(_: Any, first: Any, second: Any) -> Lowering:
    return _lowering(_VECTOR(_VECTOR, _VECTOR), ir.IRBuilder.fadd)


@intrinsic
def minus(_: Any, first: Any, second: Any) -> Lowering:
    return _lowering(_VECTOR(_VECTOR, _VECTOR), ir.IRBuilder.fsub)


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Lowering:
    def emit(builder: Any, first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", second, first), second, first)

    return _lowering(_VECTOR(_VECTOR, _VECTOR), emit)


@intrinsic
def is_below(_: Any, first: Any, second: Any) -> Lowering:
    """Return a bit for each value, the first value's lowest."""

    def emit(builder: Any, first: Any, second: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">", second, first), ir.IntType(WIDTH))

    return _lowering(types.uint32(_VECTOR, _VECTOR), emit)


@intrinsic
def flipped(_: Any, vector: Any, bits: Any) -> Lowering:
    """Negate the values whose bit is set."""

    def emit(builder: Any, vector: Any, bits: Any) -> Any:
        return builder.select(builder.bitcast(bits, _MASK), builder.fneg(vector), vector)

    return _lowering(_VECTOR(_VECTOR, types.uint32), emit)


@intrinsic
def interleaved(_: Any, even: Any, odd: Any) -> Lowering:
    """Return the values of the two in turns, as a lower and an upper half."""

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        order = [i // 2 + i % 2 * WIDTH for i in range(2 * WIDTH)]
        halves = [_shuffled(builder, values[0], values[1], order[i:][:WIDTH]) for i in (0, WIDTH)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_VECTOR, 2)(_VECTOR, _VECTOR), emit


@intrinsic
def transformed(_: Any, vector: Any) -> Lowering:
    """Multiply by the Hadamard matrix of order `WIDTH`."""

    def emit(builder: Any, vector: Any) -> Any:
        for gap in (1, 2, 4, 8, 16):
            signs = _FLOATS([-1.0 if i & gap else 1.0 for i in range(WIDTH)])
            partners = _shuffled(builder, vector, vector, [i ^ gap for i in range(WIDTH)])
            vector = builder.fadd(partners, builder.fmul(vector, signs))
        return vector

    return _lowering(_VECTOR(_VECTOR), emit)
