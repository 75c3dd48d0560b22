"""Short vectors for Numba, whose own vectorizer gives up on loops as short as a layer's channels.

They are LLVM's vector types, so they compile to whatever the CPU has. Arithmetic works on two vectors or on a vector
and a number. A comparison gives an integer with a bit for each lane. No index is checked.

An `@intrinsic` is called at compile time with the types of its arguments. It returns a signature, written as
`return_type(*argument_types)`, and a `codegen` function that emits the LLVM instructions for the values `args`.

Numba's cache notices only changes to a kernel's own file: after editing this one, delete `__pycache__`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba to represent a `Vector` by an LLVM vector, which stays in registers."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lanes))


@intrinsic(prefer_literal=True)
def load(_typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return `lanes` consecutive values from `array[index]` on, even past the end of the last axis."""
    vector = Vector(array.dtype, lanes.literal_value)

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = _address(context, builder, array, index, vector, args)
        return builder.load(pointer, align=1)

    return vector(array, index, lanes), codegen


@intrinsic
def store(_typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector to consecutive values from `array[index]` on."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = _address(context, builder, array, index, vector, args)
        builder.store(args[2], pointer, align=1)

    return types.none(array, index, vector), codegen


@intrinsic(prefer_literal=True)
def zeros(_typing: Any, like: Any, lanes: Any) -> Any:
    """Return a vector of zeros with the dtype of the array `like`."""
    vector = Vector(like.dtype, lanes.literal_value)

    def codegen(context: Any, _builder: Any, _signature: Any, _args: Any) -> Any:
        return context.get_constant_null(vector)

    return vector(like, lanes), codegen


@intrinsic
def where(_typing: Any, bits: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen` in the lanes whose bit is set, and `other` in the rest."""
    vector = _find_vector_type(chosen, other)

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        as_int64 = context.cast(builder, args[0], bits, types.int64)
        one_bit_per_lane = builder.trunc(as_int64, ir.IntType(vector.lanes))
        mask = builder.bitcast(one_bit_per_lane, ir.VectorType(ir.IntType(1), vector.lanes))
        if_set, if_clear = _broadcast(context, builder, args[1:], (chosen, other))
        return builder.select(mask, if_set, if_clear)

    return vector(bits, chosen, other), codegen


@intrinsic
def multiply_add(_typing: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend`, with a single rounding if the CPU can. Plain arithmetic is never fused."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c = _broadcast(context, builder, args, signature.args)
        product = builder.fmul(a, b, flags=["contract"])
        return builder.fadd(product, c, flags=["contract"])

    return addend(first, second, addend), codegen


def _overload_operator(operation: Callable[..., Any], emit: Callable[..., Any], *, compares: bool = False) -> None:
    """Make a Python operator work on vectors. `emit(builder, left, right)` writes its LLVM instruction."""

    @intrinsic
    def apply(_typing: Any, left: Any, right: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = emit(builder, *_broadcast(context, builder, args, signature.args))
            if compares:
                one_bit_per_lane = builder.bitcast(result, ir.IntType(result.type.count))
                return builder.zext(one_bit_per_lane, ir.IntType(64))
            return result

        return_type = types.int64 if compares else _find_vector_type(left, right)
        return return_type(left, right), codegen

    @overload(operation, strict=False)
    def _for_vectors(left: Any, right: Any) -> Any:
        if _find_vector_type(left, right) is None:
            return None  # Numba then uses its usual implementation.
        return lambda left, right: apply(left, right)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)
_overload_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), compares=True)


def _find_vector_type(*numba_types: Any) -> Any:
    """Return the first `Vector` among these types, or None."""
    for numba_type in numba_types:
        if isinstance(numba_type, Vector):
            return numba_type
    return None


def _broadcast(context: Any, builder: Any, values: Any, numba_types: Any) -> list[Any]:
    """Return `values` as vectors, with each plain number repeated in all lanes."""
    vector = _find_vector_type(*numba_types)
    int32 = ir.IntType(32)
    vectors = []
    for value, numba_type in zip(values, numba_types, strict=True):
        if numba_type != vector:
            # LLVM's way to broadcast is to put the number in lane 0, and then shuffle with indices that are all 0.
            number = context.cast(builder, value, numba_type, vector.dtype)
            empty = context.get_constant_null(vector)
            in_first_lane = builder.insert_element(empty, number, ir.Constant(int32, 0))
            zero_indices = ir.Constant(ir.VectorType(int32, vector.lanes), None)
            value = builder.shuffle_vector(in_first_lane, empty, zero_indices)
        vectors.append(value)
    return vectors


def _address(context: Any, builder: Any, array_type: Any, index_type: Any, vector: Vector, args: Any) -> Any:
    """Return a pointer to the vector at `array[index]`, where `args` begins with the array and the index."""
    indices = []
    for value, numba_type in zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True):
        indices.append(context.cast(builder, value, numba_type, types.intp))
    array_struct = context.make_array(array_type)
    array = array_struct(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())
