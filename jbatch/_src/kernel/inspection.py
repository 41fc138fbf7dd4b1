"""Validates a list of numpy arrays against prototypes, and records or copies their data.

For a single batch, one numpy call per array costs more than all the copying, so the compiled loop
reads the C structs of lists and arrays directly. No other module does. Callers must first check
`can_read_structs`.
"""

import ctypes
import enum
import sys
from functools import cache

import numpy as np
from numba import carray

from jbatch._src.kernel.compilation import CompiledFunction, compile_inline
from jbatch._src.kernel.intrinsics import as_pointer, copy_bytes
from jbatch._src.kernel.program import SOURCE, make_struct_dtype

# Byte offsets of struct members. Every object starts with a header that ends with its type.
_HEADER_BYTES = object.__basicsize__
_TYPE = _HEADER_BYTES - 8
# `PyListObject`.
_LIST_LENGTH = _HEADER_BYTES
_LIST_ITEMS = _HEADER_BYTES + 8
# `PyArrayObject`.
_DATA = _HEADER_BYTES
_NDIM = _HEADER_BYTES + 8
_SHAPE = _HEADER_BYTES + 16
_DTYPE = _HEADER_BYTES + 40
_FLAGS = _HEADER_BYTES + 48
# `PyArray_Descr`.
_BYTE_ORDER = _HEADER_BYTES + 10

_C_CONTIGUOUS_FLAG = 1
_BIG_ENDIAN = ord(">")

# The error codes of `inspect_examples`.
MISMATCH = -1
ARENA_FULL = -2


class LeafCheck(enum.IntEnum):
    """What a leaf must satisfy besides matching its prototype. Leaves are checked in this order."""

    SIZE = enum.auto()  # It is a single integer, the size of the target axis.
    NONE = enum.auto()  # No further check.
    FITS_INT32 = enum.auto()  # Its values are within the int32 range.
    NOT_NAN = enum.auto()  # Its first value is not NaN, which could mark the field as absent.
    INDEX = enum.auto()  # Its values are valid indices into the target axis.
    STRING = enum.auto()  # It is a string, not an array.


LEAF = make_struct_dtype(
    "position",  # The leaf's index among the leaves of an example.
    "prototype",  # The address of an array with the expected class, dtype and row shape.
    "check",  # A `LeafCheck`.
    "axis",  # The index of the leaf's axis.
    "target",  # The index of the axis that it indexes or gives the size of.
    "field",  # The column of the `SOURCE` table to write, or -1.
    "encoding",  # A `SourceEncoding`.
    "item_bytes",
)
_LEAF_BYTES = LEAF.itemsize
_SOURCE_BYTES = SOURCE.itemsize


@cache
def can_read_structs() -> bool:
    """Returns whether Python and numpy have the struct layouts that `inspect_examples` assumes."""
    if sys.implementation.name != "cpython" or sys.maxsize < 2**62 or sys.byteorder != "little":
        return False

    def read_integer(address: int, c_type: type = ctypes.c_int64) -> int:
        return c_type.from_address(address).value  # type: ignore[attr-defined]  # Every ctypes class has it.

    def read_pair(pointer_address: int) -> list[int]:
        address = read_integer(pointer_address)
        return [read_integer(address), read_integer(address + 8)]

    base = np.zeros((3, 5), ">i2")
    view = base[:, 1:4]
    arrays = [base, view]
    # Pointers are followed last, after the members inside the objects have matched, so a wrong
    # offset never dereferences an invalid address.
    return (
        np.ndarray.__basicsize__ > _FLAGS
        and read_integer(id(base) + _TYPE) == id(np.ndarray)
        and read_integer(id(view) + _DATA) == view.ctypes.data
        and read_integer(id(base) + _NDIM, ctypes.c_int32) == 2
        and read_integer(id(base) + _DTYPE) == id(base.dtype)
        and read_integer(id(base) + _FLAGS, ctypes.c_int32) & _C_CONTIGUOUS_FLAG == 1
        and read_integer(id(view) + _FLAGS, ctypes.c_int32) & _C_CONTIGUOUS_FLAG == 0
        and read_integer(id(base.dtype) + _BYTE_ORDER, ctypes.c_uint8) == _BIG_ENDIAN
        and read_integer(id(arrays) + _LIST_LENGTH) == len(arrays)
        and _SHAPE == _NDIM + 8
        and read_pair(id(view) + _SHAPE) == [3, 3]
        and read_pair(id(arrays) + _LIST_ITEMS) == [id(base), id(view)]
    )


@compile_inline
def _get_shape(array_address: int) -> np.ndarray:
    return as_pointer(as_pointer(array_address + _SHAPE, np.int64)[0], np.int64)


@compile_inline
def _view_data(array_address: int, count: int, dtype: np.dtype, item_bytes: int) -> np.ndarray:
    """Returns the first `count` items of the contiguous array object at `array_address`."""
    data = as_pointer(as_pointer(array_address + _DATA, np.int64)[0], np.uint8)
    return carray(data, count * item_bytes).view(dtype)


@CompiledFunction
def inspect_examples(
    list_address: int,
    leaves_per_example: int,
    start_row: int,
    stop_row: int,
    leaves_address: int,
    counts_address: int,
    sources_address: int,
    arena_cursor: int,
    arena_end: int,
) -> int:
    """Writes the sizes and data addresses of examples to `counts` and `sources`, if all match.

    Objects are passed by their `id`, since numba takes several times as long to pass an array as
    an integer, and streams make one call for each example.

    Args:
        list_address: The address of a list with the leaves of all the examples, concatenated.
        leaves_per_example: The number of list items per example.
        start_row: The row of `counts` and `sources` for the first example.
        stop_row: One past the row for the last example.
        leaves_address: The array `leaves`: `LEAF[L]`, sorted by `check`.
        counts_address: The array `counts`: `int32[G, A]`, which receives each example's sizes.
        sources_address: The array `sources`: `SOURCE[G, F]` of zeros, which receives the address
            of each field.
        arena_cursor: The address to copy the data to, or 0 to refer to the data in place.
        arena_end: The end of the memory at `arena_cursor`.

    Returns:
        `MISMATCH`, `ARENA_FULL`, or on success the advanced `arena_cursor`.
    """
    axis_count = _get_shape(counts_address)[1]
    field_count = _get_shape(sources_address)[1]
    leaves = _view_data(leaves_address, _get_shape(leaves_address)[0], LEAF, _LEAF_BYTES)
    counts_data = as_pointer(as_pointer(counts_address + _DATA, np.int64)[0], np.int32)
    counts = carray(counts_data, (stop_row, axis_count))
    sources = _view_data(sources_address, stop_row * field_count, SOURCE, _SOURCE_BYTES)
    objects = as_pointer(as_pointer(list_address + _LIST_ITEMS, np.int64)[0], np.int64)
    for row in range(start_row, stop_row):
        for axis in range(counts.shape[1]):
            counts[row, axis] = 1 if axis == counts.shape[1] - 1 else -1
        for leaf in leaves:
            array = objects[(row - start_row) * leaves_per_example + leaf.position]
            prototype = leaf.prototype
            check = leaf.check
            if as_pointer(array + _TYPE, np.int64)[0] != as_pointer(prototype + _TYPE, np.int64)[0]:
                return MISMATCH
            if check == LeafCheck.STRING:
                continue
            # Each of numpy's simple dtypes has its own class, which both byte orders share.
            dtype = as_pointer(array + _DTYPE, np.int64)[0]
            expected_dtype = as_pointer(prototype + _DTYPE, np.int64)[0]
            expected_dtype_class = as_pointer(expected_dtype + _TYPE, np.int64)[0]
            ndim = as_pointer(prototype + _NDIM, np.int32)[0]
            if (
                as_pointer(dtype + _TYPE, np.int64)[0] != expected_dtype_class
                or as_pointer(dtype + _BYTE_ORDER, np.uint8)[0] == _BIG_ENDIAN
                or as_pointer(array + _NDIM, np.int32)[0] != ndim
                or not as_pointer(array + _FLAGS, np.int32)[0] & _C_CONTIGUOUS_FLAG
            ):
                return MISMATCH
            shape = _get_shape(array)
            expected_shape = _get_shape(prototype)
            row_count = shape[0]
            item_count = row_count
            for dimension in range(1, ndim):
                if shape[dimension] != expected_shape[dimension]:
                    return MISMATCH
                item_count *= shape[dimension]
            if counts[row, leaf.axis] < 0:
                counts[row, leaf.axis] = row_count
            if counts[row, leaf.axis] != row_count:
                return MISMATCH
            data = as_pointer(array + _DATA, np.int64)[0]

            if item_count and check == LeafCheck.NOT_NAN:
                if leaf.item_bytes == 4:
                    first_value = np.float64(as_pointer(data, np.float32)[0])
                else:
                    first_value = as_pointer(data, np.float64)[0]
                if first_value != first_value:
                    return MISMATCH
            elif item_count and check != LeafCheck.NONE:
                # With the range shifted to start at 0, one unsigned maximum checks both bounds.
                shift = 2**31 if check == LeafCheck.FITS_INT32 else 0
                maximum = np.uint64(0)
                if leaf.item_bytes == 4:
                    maximum32 = np.uint32(0)
                    for i in range(item_count):
                        maximum32 = max(maximum32, as_pointer(data, np.uint32)[i])
                    maximum = np.uint64(maximum32)
                else:
                    for i in range(item_count):
                        maximum = max(maximum, np.uint64(as_pointer(data, np.int64)[i] + shift))
                limit = counts[row, leaf.target] if check == LeafCheck.INDEX else 2**31 + shift
                if limit <= 0 or maximum >= np.uint64(limit):
                    return MISMATCH
                if check == LeafCheck.SIZE:
                    counts[row, leaf.target] = maximum

            if leaf.field >= 0:
                if arena_cursor:
                    byte_count = item_count * leaf.item_bytes
                    if arena_cursor + byte_count > arena_end:
                        return ARENA_FULL
                    copy_bytes(arena_cursor, data, byte_count)
                    data = arena_cursor
                    arena_cursor += byte_count + (-byte_count & 7)
                source = sources[row * field_count + leaf.field]
                source.address = data
                source.encoding = leaf.encoding
                source.item_bytes = leaf.item_bytes
    return arena_cursor
