"""Raw memory operations for which numba has no public function.

Addresses are plain integers, so that one compiled kernel serves every dtype. Each intrinsic emits
LLVM instructions into its caller.
"""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

Intrinsic = tuple[Signature, Callable[..., ir.Value]]
_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_BYTE_POINTER = _INT8.as_pointer()


@intrinsic
def as_pointer(_: object, address: ir.Value, dtype: types.NumberClass) -> Intrinsic:
    """Returns `address` as an indexable pointer to `dtype`."""
    pointer_type = types.CPointer(dtype.instance_type)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64, dtype), generate_code


def _emit_vector_loop(
    builder: ir.IRBuilder,
    count: ir.Value,
    lane_count: int,
    emit_vector: Callable[[ir.Value], None],
    emit_fallback: Callable[[], None],
) -> None:
    """Emits a loop over `count` items in vectors of `lane_count`.

    The last vector overlaps the previous one, which avoids a scalar remainder loop and its
    mispredicted branches.

    Args:
        builder: The IR builder.
        count: The number of items.
        lane_count: The number of items in a vector.
        emit_vector: Emits the code for the vector that starts at a given item index.
        emit_fallback: Emits the code for a `count` below `lane_count`.
    """
    vector_length = _INT64(lane_count)
    has_full_vector = builder.icmp_signed(">=", count, vector_length)
    with builder.if_else(has_full_vector) as (then_block, else_block):
        with then_block:
            last_start = builder.sub(count, vector_length)
            loop = cgutils.for_range_slice(builder, _INT64(0), last_start, vector_length)
            with loop as (start, _):
                emit_vector(start)
            emit_vector(last_start)
        with else_block:
            emit_fallback()


def _emit_vector_pointer(
    builder: ir.IRBuilder,
    address: ir.Value,
    index: ir.Value,
    item_type: ir.IntType,
    lane_count: int,
) -> ir.Value:
    """Returns a pointer to the vector of `lane_count` items at `address[index]`."""
    byte_offset = builder.mul(index, _INT64(item_type.width // 8))
    pointer_type = ir.VectorType(item_type, lane_count).as_pointer()
    return builder.inttoptr(builder.add(address, byte_offset), pointer_type)


def _emit_unsigned_maximum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Returns the largest lane of an integer `vector`, compared as unsigned."""
    item_type = vector.type.element
    name = f"llvm.vector.reduce.umax.v{vector.type.count}i{item_type.width}"
    function_type = ir.FunctionType(item_type, [vector.type])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [vector])


@intrinsic
def copy_bytes(
    _: object, destination: ir.Value, source: ir.Value, byte_count: ir.Value
) -> Intrinsic:
    """Copies `byte_count` bytes. At the size of one example, this is faster than `memcpy`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> None:
        destination, source, byte_count = args

        def emit_vector(start: ir.Value) -> None:
            destination_pointer = _emit_vector_pointer(builder, destination, start, _INT8, 64)
            source_pointer = _emit_vector_pointer(builder, source, start, _INT8, 64)
            builder.store(builder.load(source_pointer, align=1), destination_pointer, align=1)

        def emit_memcpy() -> None:
            destination_pointer = builder.inttoptr(destination, _BYTE_POINTER)
            source_pointer = builder.inttoptr(source, _BYTE_POINTER)
            cgutils.raw_memcpy(builder, destination_pointer, source_pointer, byte_count, 1)

        _emit_vector_loop(builder, byte_count, 64, emit_vector, emit_memcpy)

    return types.void(types.int64, types.int64, types.int64), generate_code


@intrinsic
def copy_indices(
    _: object,
    destination: ir.Value,
    source: ir.Value,
    count: ir.Value,
    item_bytes: ir.Value,
    offset: ir.Value,
) -> Intrinsic:
    """Converts `count` integers of `item_bytes` bytes each to int32, and adds `offset` to each.

    Integers of fewer than 4 bytes are read as unsigned.

    Returns:
        The smallest size that the source integers are valid indices into: their unsigned maximum
        plus 1, or 0 if `count` is 0. It costs nothing if the caller ignores it.
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> ir.Value:
        destination, source, count, item_bytes, offset = args
        result = cgutils.alloca_once_value(builder, _INT64(0))

        def emit_vector(maxima: ir.Value, lane_type: ir.VectorType, start: ir.Value) -> None:
            item_type = lane_type.element
            lane_count = lane_type.count
            vector_type = ir.VectorType(_INT32, lane_count)
            zeros = vector_type(None)
            source_pointer = _emit_vector_pointer(builder, source, start, item_type, lane_count)
            values = builder.load(source_pointer, align=1)
            previous = builder.load(maxima)
            is_greater = builder.icmp_unsigned(">", values, previous)
            builder.store(builder.select(is_greater, values, previous), maxima)
            if item_type.width < 32:
                values = builder.zext(values, vector_type)
            elif item_type.width > 32:
                values = builder.trunc(values, vector_type)
            first_lane = builder.insert_element(zeros, builder.trunc(offset, _INT32), _INT32(0))
            offsets = builder.shuffle_vector(first_lane, first_lane, zeros)
            values = builder.add(values, offsets)
            output_pointer = _emit_vector_pointer(builder, destination, start, _INT32, lane_count)
            builder.store(values, output_pointer, align=1)

        def emit_copy(item_type: ir.IntType) -> None:
            # The maxima stay in the stored width, in which they fill the fewest registers.
            vector_type = ir.VectorType(item_type, 16)
            scalar_type = ir.VectorType(item_type, 1)
            vector_maxima = cgutils.alloca_once_value(builder, vector_type(None))
            scalar_maximum = cgutils.alloca_once_value(builder, scalar_type(None))

            def emit_scalar_loop() -> None:
                with cgutils.for_range(builder, count) as loop:
                    emit_vector(scalar_maximum, scalar_type, loop.index)

            emit_body = partial(emit_vector, vector_maxima, vector_type)
            _emit_vector_loop(builder, count, 16, emit_body, emit_scalar_loop)
            maximum = builder.or_(  # Only one of the two loops has run.
                _emit_unsigned_maximum(builder, builder.load(vector_maxima)),
                builder.extract_element(builder.load(scalar_maximum), _INT32(0)),
            )
            if item_type.width < 64:
                maximum = builder.zext(maximum, _INT64)
            else:  # Saturates, so that the result is positive.
                limit = _INT64(2**32)
                maximum = builder.select(builder.icmp_unsigned(">", maximum, limit), limit, maximum)
            builder.store(maximum, result)

        for width in (1, 2, 4, 8):
            with builder.if_then(builder.icmp_signed("==", item_bytes, _INT64(width))):
                emit_copy(ir.IntType(8 * width))
        has_items = builder.icmp_signed(">", count, _INT64(0))
        return builder.add(builder.load(result), builder.zext(has_items, _INT64))

    return types.int64(*[types.int64] * 5), generate_code


@intrinsic
def set_bytes(_: object, destination: ir.Value, value: ir.Value, byte_count: ir.Value) -> Intrinsic:
    """Sets `byte_count` bytes at `destination` to `value`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> None:
        destination, value, byte_count = args
        cgutils.memset(builder, builder.inttoptr(destination, _BYTE_POINTER), byte_count, value)

    return types.void(types.int64, types.uint8, types.int64), generate_code


@intrinsic
def prefetch(_: object, address: ir.Value) -> Intrinsic:
    """Starts loading the cache line at `address`, which need not be valid."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]
    ) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], function_type)
        hints = [_INT32(0), _INT32(3), _INT32(1)]  # For reading, maximum locality, data cache.
        builder.call(function, [builder.inttoptr(args[0], _BYTE_POINTER), *hints])

    return types.void(types.int64), generate_code
