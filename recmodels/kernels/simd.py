"""The `kernel` decorator, and a SIMD vector type of 32 floats for use in kernels.

numba keeps an array accumulator in memory, because the array may be aliased. A value of the
vector type stays in SIMD registers, and LLVM lowers the type to the register width of the CPU.
Vectors support `+`, `-`, `*` and `/`, and a scalar operand is broadcast to every lane.

The vector functions are callable only in compiled code, and none checks bounds. Each `@intrinsic`
receives numba's typing context and the types of its arguments, and returns a signature and a code
generator. A kernel calls an intrinsic without the first parameter.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from nightrec.recmodels.kernels.cache import KernelCache

LANES = 32

_LLVM_INT32 = ir.IntType(32)
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
# Allows fused multiply-add, but no reassociation.
_FAST_MATH_FLAGS = ("contract",)


def kernel(function: Callable) -> Any:
    """Compile `function` with numba on first use, and cache the machine code on disk.

    The compiled function releases the interpreter lock, and divides by zero as numpy does. The
    cache entry is reused only while the function, its callees and the globals that they read are
    unchanged. Where no cache directory is writable, each process compiles the function.
    """
    compiled = njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):
        compiled._cache = KernelCache(function, extension_module=__name__)
    return compiled


def pad_to_lanes(length: int) -> int:
    """Round `length` up to a multiple of `LANES`."""
    return -(-length // LANES) * LANES


class _VectorType(types.Type):
    """The numba type of a vector."""

    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that represents `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _LLVM_VECTOR)


_VECTOR_TYPE = _VectorType()


def _cast_to_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    """Return a vector `value` unchanged, or emit code that broadcasts a scalar `value`."""
    if value_type is _VECTOR_TYPE:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first_lane = builder.insert_element(ir.Constant(_LLVM_VECTOR, None), scalar, _LLVM_INT32(0))
    zero_indices = ir.Constant(ir.VectorType(_LLVM_INT32, LANES), None)
    return builder.shuffle_vector(first_lane, first_lane, zero_indices)


def _build_intrinsic(
    result_type: Any, operand_types: tuple[Any, ...], emit_code: Callable[..., Any]
) -> Any:
    """Return the signature and the code generator of an intrinsic whose operands are vectors.

    Args:
        result_type: The numba type of the result.
        operand_types: The numba type of each operand. Scalars are broadcast.
        emit_code: Takes the IR builder and one LLVM vector per operand, and emits the result.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            _cast_to_vector(context, builder, value, value_type)
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        return emit_code(builder, *vectors)

    return result_type(*operand_types), generate_code


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return a vector pointer for the `(array, offset)` in `values`, and the LLVM type."""
    array_type, offset_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    offset = context.cast(builder, values[1], offset_type, types.intp)
    vector_type = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    pointer = builder.bitcast(builder.gep(array.data, [offset]), vector_type.as_pointer())
    return pointer, vector_type


def _emit_llvm_call(builder: Any, name: str, result_type: Any, vector: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name` with the argument `vector`."""
    function_type = ir.FunctionType(result_type, [_LLVM_VECTOR])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [vector])


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load a float vector from the flat `offset` of a contiguous float32 or uint16 `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, vector_type = _emit_vector_pointer(context, builder, signature, values)
        vector = builder.load(pointer, align=2, typ=vector_type)
        return builder.uitofp(vector, _LLVM_VECTOR) if array.dtype == types.uint16 else vector

    if array.layout == "C" and array.dtype in (types.float32, types.uint16):
        return _VECTOR_TYPE(array, offset), generate_code
    return None


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at the flat `offset` of a contiguous float32 `array`.

    A scalar is broadcast to every lane.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, _ = _emit_vector_pointer(context, builder, signature, values)
        builder.store(_cast_to_vector(context, builder, values[2], vector), pointer, align=4)

    if array.layout == "C" and array.dtype == types.float32:
        return types.none(array, offset, vector), generate_code
    return None


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return _build_intrinsic(_VECTOR_TYPE, (scalar,), lambda builder, vector: vector)


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return the vector 0, 1, ..., `LANES - 1`."""
    return _build_intrinsic(
        _VECTOR_TYPE, (), lambda builder: ir.Constant(_LLVM_VECTOR, list(range(LANES)))
    )


@intrinsic
def select_where_greater(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if left > right else if_false` in each lane."""

    def emit_code(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), if_true, if_false)

    return _build_intrinsic(_VECTOR_TYPE, (left, right, if_true, if_false), emit_code)


@intrinsic
def get_greater_mask(_: Any, left: Any, right: Any) -> Any:
    """Return an int64 whose bit n is set if lane n of `left` exceeds lane n of `right`."""

    def emit_code(builder: Any, left: Any, right: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", left, right), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return _build_intrinsic(types.int64, (left, right), emit_code)


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the int64 `bits`, or 64 if no bit is set."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    """Return the number of set bits of the int64 `bits`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(values[0])

    return types.int64(types.int64), generate_code


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane of `vector`."""

    def emit_code(builder: Any, vector: Any) -> Any:
        return _emit_llvm_call(builder, f"llvm.sqrt.v{LANES}f32", _LLVM_VECTOR, vector)

    return _build_intrinsic(_VECTOR_TYPE, (vector,), emit_code)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum lane of `vector` as a float32. No lane may be NaN."""

    def emit_code(builder: Any, vector: Any) -> Any:
        name = f"llvm.vector.reduce.fmax.v{LANES}f32"
        result = _emit_llvm_call(builder, name, ir.FloatType(), vector)
        result.fastmath.add("nnan")
        return result

    return _build_intrinsic(types.float32, (vector,), emit_code)


@kernel
def maximum(left: Any, right: Any) -> Any:
    """Return the lane-wise maximum of `left` and `right`."""
    return select_where_greater(left, right, left, right)


@kernel
def minimum(left: Any, right: Any) -> Any:
    """Return the lane-wise minimum of `left` and `right`."""
    return select_where_greater(left, right, right, left)


def _register_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Compile `python_operator` to the LLVM `instruction` when either operand is a vector."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def emit_code(builder: Any, *vectors: Any) -> Any:
            return getattr(builder, instruction)(*vectors, flags=_FAST_MATH_FLAGS)

        return _build_intrinsic(_VECTOR_TYPE, (left, right), emit_code)

    # Not annotated: numba requires the same signature as the lambda's, annotations included.
    @overload(python_operator)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if _VECTOR_TYPE not in (left, right):
            return None
        return lambda left, right: apply_instruction(left, right)


for _operator, _in_place_operator, _instruction in [
    (operator.add, operator.iadd, "fadd"),
    (operator.sub, operator.isub, "fsub"),
    (operator.mul, operator.imul, "fmul"),
    (operator.truediv, operator.itruediv, "fdiv"),
]:
    _register_operator(_operator, _instruction)
    _register_operator(_in_place_operator, _instruction)
