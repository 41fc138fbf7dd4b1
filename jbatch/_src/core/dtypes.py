"""Dtype predicates, dtype promotion and checked casts."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

INDEX_DTYPE = np.dtype(np.int32)

# A numpy array, a JAX array or a tracer. No static type covers the operations of all three.
Array = Any


def is_numeric(dtype: np.dtype) -> bool:
    """Returns whether values of `dtype` can be batched by copying their bytes."""
    return not dtype.hasobject and dtype.kind not in "SUT"


def is_extension(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is defined outside numpy, as bfloat16 is."""
    return dtype.isbuiltin == 2


def is_inexact(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is floating-point or complex, including extension dtypes."""
    return dtype.kind in "fc" or (is_extension(dtype) and jax.dtypes.issubdtype(dtype, np.inexact))


def is_wide_integer(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is a 64-bit integer."""
    return dtype.itemsize == 8 and dtype.kind in "iu"


def get_device_range(dtype: np.dtype) -> tuple[int, int]:
    """Returns the minimum and maximum of an integer `dtype` under JAX's current x64 setting."""
    bit_count = 8 * jax.dtypes.canonicalize_dtype(dtype).itemsize
    if dtype.kind == "u":
        return 0, 2**bit_count - 1
    return -(2 ** (bit_count - 1)), 2 ** (bit_count - 1) - 1


def normalize_dtype(dtype: np.dtype) -> np.dtype:
    """Returns `dtype` in native byte order, and a record dtype as a packed structured dtype."""
    if dtype.names:
        return np.dtype([(name, normalize_dtype(dtype[name])) for name in dtype.names])
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def promote_dtypes(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Returns a common dtype for `dtypes`. It may be lossy, so cast with `cast_losslessly`."""
    unique_dtypes = set(map(normalize_dtype, dtypes))
    if len(unique_dtypes) == 1:
        return unique_dtypes.pop()
    if all(dtype.kind in "biu" for dtype in unique_dtypes):
        promoted = np.result_type(*unique_dtypes)
        return promoted if promoted.kind != "f" else np.dtype(np.int64)
    # numpy has no common dtype for pairs such as bfloat16 and float16.
    builtin_dtypes = [np.float32 if is_extension(dtype) else dtype for dtype in unique_dtypes]
    return np.result_type(*builtin_dtypes)


def cast_losslessly(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Returns `array` as `dtype`, or `None` if the cast would change a value."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        return None
    is_integer_cast = array.dtype.kind in "iu" and dtype.kind in "iu"
    if is_integer_cast and not array.ndim:
        result = array.astype(dtype)
        return result if result.item() == array.item() else None
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
        round_trip = (result.real if array.dtype.kind != "c" else result).astype(array.dtype)
    is_preserved = (round_trip == array) | ((round_trip != round_trip) & (array != array))
    if is_integer_cast:
        is_preserved &= (result < 0) == (array < 0)
    return result if is_preserved.all() else None


def cast_with_rounding(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """Returns `array` as `dtype`, or `None` if a value would change other than by rounding.

    Only a cast to an inexact `dtype` may round, and it must not overflow.
    """
    result = cast_losslessly(array, dtype)
    if result is None and array.dtype.kind != "c" and is_inexact(dtype):
        with np.errstate(over="ignore"):
            result = array.astype(dtype)
        return result if (np.isfinite(result) == np.isfinite(array)).all() else None
    return result
