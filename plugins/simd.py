"""Float32 vectors for Numba's CPU code, which LLVM maps to AVX or NEON registers.

The auto-vectoriser does not keep a block of sums in registers, nor transpose with shuffles.
Loads and stores take a contiguous array and a flat index, and check no bounds.
"""

from typing import Any

from llvmlite import binding, ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))

TRANSPOSE_SIZE = 8
"""Side of the square blocks that `store_transposed` transposes."""

# Decorators for functions that do not allocate. Without reference counting, slicing in a loop has no cost.
jit_without_refcounts = njit(error_model="numpy", _nrt=False)
jit_inline = njit(error_model="numpy", _nrt=False, forceinline=True)


class SimdVector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(SimdVector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: SimdVector) -> None:
        super().__init__(manager, value_type, ir.VectorType(ir.FloatType(), value_type.lanes))


def _get_vector_pointer(
    context: Any, builder: Any, value_type: Any, array: Any, index: Any, vector: SimdVector
) -> Any:
    first = builder.gep(context.make_array(value_type)(context, builder, array).data, [index])
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return a vector of `lanes` elements of `array`, starting at `index`."""
    vector = SimdVector(lanes.literal_value)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, args[0], args[1], vector), align=4)

    return vector(array, types.intp, lanes), generate_code


@intrinsic(prefer_literal=True)
def broadcast(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return a vector with element `index` of `array` in each of its `lanes` lanes."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = builder.load(
            _get_vector_pointer(context, builder, array, args[0], args[1], SimdVector(1)), align=4
        )
        return _shuffle_lanes(builder, value, value, [0] * lanes.literal_value)

    return SimdVector(lanes.literal_value)(array, types.intp, lanes), generate_code


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to `array`, starting at `index`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(
            args[2], _get_vector_pointer(context, builder, array, args[0], args[1], vector), align=4
        )

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    """Return `left * right` for each lane."""
    return left(left, right), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend` for each lane, fused if the CPU supports it."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value_type = ir.FunctionType(args[0].type, [args[0].type] * 3)
        fused = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.fmuladd.v{left.lanes}f32")
        return builder.call(fused, args)

    return left(left, right, addend), generate_code


@intrinsic
def store_transposed(_: Any, array: Any, index: Any, stride: Any, block: Any) -> Any:
    """Store each lane of `block`, 8 vectors, as a row of 8 elements of `array`, from `index` and `stride` apart."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        target, position, step, vectors = args
        for first in range(0, block.dtype.lanes, TRANSPOSE_SIZE):
            lanes = list(range(first, first + TRANSPOSE_SIZE))
            square = [
                _shuffle_lanes(builder, row, row, lanes) for row in cgutils.unpack_tuple(builder, vectors)
            ]
            for row in _transpose_block(builder, square):
                builder.store(
                    row,
                    _get_vector_pointer(
                        context, builder, array, target, position, SimdVector(TRANSPOSE_SIZE)
                    ),
                    align=4,
                )
                position = builder.add(position, step)

    return types.void(array, types.intp, types.intp, block), generate_code


def _transpose_block(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose 8 x 8 `rows` in three rounds of shuffles, which swap single lanes, then pairs, then halves."""
    rounds = (
        ([0, 8, 1, 9, 4, 12, 5, 13], 2, [(0, 1), (2, 3), (4, 5), (6, 7)]),
        ([0, 1, 8, 9, 4, 5, 12, 13], 2, [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ([0, 1, 2, 3, 8, 9, 10, 11], 4, [(0, 4), (1, 5), (2, 6), (3, 7)]),
    )
    for lanes, distance, pairs in rounds:
        rows = [
            _shuffle_lanes(builder, rows[left], rows[right], [lane + shift for lane in lanes])
            for left, right in pairs
            for shift in (0, distance)
        ]
    return rows[0::2] + rows[1::2]
