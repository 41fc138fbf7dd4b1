"""Converts user-supplied values to numpy arrays without loss."""

import mmap
import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np

from jbatch._src.columns.columns import ExampleIds
from jbatch._src.core.dtypes import is_inexact, is_numeric, normalize_dtype
from jbatch._src.core.validation import INT32_MAX

# From this magnitude on, float64 cannot represent every integer.
_FLOAT64_INTEGER_LIMIT = 2**53


def to_numpy(value: Any) -> np.ndarray:
    """Converts a list, scalar, or numpy, JAX or torch array to numpy, without a copy if possible.

    Raises:
        ValueError: If `value` is not a dense array. The message is a lowercase clause, which
            callers prefix with the field name.
    """
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "detach"):
        try:
            return value.numpy()  # The common case, at a third of the cost of `force=True`.
        except (TypeError, RuntimeError):
            pass
        if "sparse" in str(getattr(value, "layout", "")):
            raise ValueError("it is a sparse tensor; make it dense, or exclude it")
        try:
            return value.numpy(force=True)
        except TypeError as error:
            # torch exports neither bfloat16 nor float8, but float32 represents both exactly.
            dtype = getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None)
            if dtype is None:
                raise ValueError(f"it is not a dense tensor ({error})") from None
            return to_numpy(value.float()).astype(dtype)
    if hasattr(value, "toarray"):
        raise ValueError(f"it is a sparse {type(value).__name__}; convert it with toarray()")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(
            "it has masked entries; fill them, and pass the mask as a field, or pass it to "
            "with_fields and name it in optional="
        )
    is_sequence = isinstance(value, list | tuple | range)
    if is_sequence and not value:
        return np.zeros(0, np.int32)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, AttributeError):
        if not is_sequence:
            raise ValueError(f"a {type(value).__name__} is not an array") from None
        rows = [to_numpy(row) for row in value]
        if len({row.shape for row in rows}) > 1:
            raise ValueError("its rows differ in length") from None
        return np.stack(rows)
    if is_sequence and array.dtype == np.float64 and (abs(array) >= _FLOAT64_INTEGER_LIMIT).any():
        return _restore_large_integers(np.array(value, object), array)
    return array


def _restore_large_integers(items: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Returns the object array `items` exactly, given `rounded`, numpy's float64 conversion."""
    if all(type(item) is int and item >= 0 for item in items.flat):
        return items.astype(np.uint64)
    if any(type(item) is int and item != float(item) for item in items.flat):
        raise ValueError("no single dtype represents its values exactly")
    return rounded


def are_uniform_tensors(values: Sequence[Any]) -> bool:
    """Returns whether all `values` are torch tensors of the same dtype and nonzero rank."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    if type(values[0]) is not tensor_class or set(map(type, values)) != {tensor_class}:
        return False
    signatures = set(map(attrgetter("dtype", "ndim"), values))
    return len(signatures) == 1 and values[0].ndim > 0


def has_mask(value: Any) -> bool:
    """Returns whether `value` is a masked array, or a list that contains `None`."""
    if type(value) is list:
        return any(row is None for row in value)
    return isinstance(value, np.ma.MaskedArray)


def fill_masked(value: Any) -> tuple[Any, np.ndarray | None]:
    """Replaces the masked entries and the `None` rows of `value` with NaN, or 0 if not floats.

    Returns:
        The filled value, and a boolean array that is `True` for the replaced entries. If there
        are none, `value` and `None`.
    """
    if type(value) is list:
        is_none = [row is None for row in value]
        if any(is_none):
            placeholder = next((row for row in value if row is not None), np.nan)
            value = np.ma.array([placeholder if row is None else row for row in value])
            value[is_none] = np.ma.masked
    if not np.ma.is_masked(value):
        return value, None
    filled = np.array(value.data)
    filled[value.mask] = np.nan if is_inexact(value.dtype) else 0
    return filled, value.mask


def read_array(name: str, value: object) -> np.ndarray:
    """Returns `value` as a numeric array. Error messages refer to it as `name`."""
    try:
        array = to_numpy(value)
    except ValueError as error:
        raise ValueError(f"Cannot read {name}: {error}.") from None
    if not is_numeric(array.dtype):
        actual = repr(value) if isinstance(value, str | None) else array.dtype
        raise TypeError(f"{name} must hold numbers of a fixed width, not {actual}.")
    return array


def is_text(value: object) -> bool:
    """Returns whether `value` is a string, a list or array of them, or a list of chat messages."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "O":
            return value.dtype.kind in "SUT"
        return any(isinstance(item, str | bytes) or _is_message(item) for item in value.flat)
    if getattr(getattr(value, "dtype", None), "kind", None) == "O":  # A pandas column.
        return is_text(np.asarray(value))
    if isinstance(value, list | tuple):
        if value and type(value[0]) is dict:
            return any(map(_is_message, value))
        return bool(value) and is_text(value[0])
    return isinstance(value, str | bytes)


def _is_message(value: object) -> bool:
    """Returns whether `value` is a dict that has a string at any depth, as a chat message does."""
    return isinstance(value, dict) and _contains_string(value)


def _contains_string(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_string, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_contains_string, value))
    return is_text(value)


def read_counts(name: str, value: object, example_ids: ExampleIds | None = None) -> np.ndarray:
    """Validates a vector of sizes and returns it as a new `int32[G]` array.

    Args:
        name: The name of `value` in error messages.
        value: One non-negative integer per example.
        example_ids: The id of each example, for error messages. Defaults to its index.
    """
    array = read_array(name, value)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one entry per example, not shape {array.shape}.")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    if array.size and (array.min() < 0 or array.max() > INT32_MAX):
        index = int(((array < 0) | (array > INT32_MAX)).argmax())
        example_id = index if example_ids is None else example_ids[index]
        raise ValueError(
            f"Example {example_id} has {name}={array[index]}, but sizes must be from 0 to "
            f"{INT32_MAX}."
        )
    return array.astype(np.int32)


def is_integer_mask(array: np.ndarray, row_count: int) -> bool:
    """Returns whether `array` has a 0 or 1 for each of `row_count` rows, but is not boolean."""
    if array.dtype == bool or array.shape != (row_count,) or row_count <= 2:
        return False
    return bool(((array == 0) | (array == 1)).all())


def read_ids(ids: object, example_count: int) -> np.ndarray:
    """Returns a slice, a boolean mask or a list of ids as `int64[K]` in `[0, example_count)`."""
    if isinstance(ids, slice):
        return np.arange(*ids.indices(example_count))
    if isinstance(ids, np.ma.MaskedArray) and ids.dtype == bool:
        ids = ids.filled(False)  # A comparison with an absent value selects nothing.
    array = read_array("ids", ids)
    if array.dtype == bool and array.shape in ((example_count,), (example_count, 1)):
        return array.nonzero()[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"ids must be a vector of integers or a mask of length {example_count}, "
            f"not {array.dtype} of shape {array.shape}."
        )
    if is_integer_mask(array, example_count):
        raise ValueError(
            f"ids has a 0 or 1 for each of the {example_count} examples. For a mask, pass "
            "np.asarray(ids, bool). To repeat examples 0 and 1, concatenate shorter subsets."
        )
    is_out_of_range = (array < 0) | (array >= example_count)
    if is_out_of_range.any():
        raise IndexError(
            f"Id {array[is_out_of_range][0]} is out of range for {example_count} examples."
        )
    return array.astype(np.int64)


def _is_read_only_mapping(array: np.ndarray) -> bool:
    """Returns whether `array` views a file that is mapped read-only.

    The class does not tell: `astype` and `copy` of an `np.memmap` return an `np.memmap` in memory.
    """
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, mmap.mmap) and memoryview(owner).readonly


def ensure_owned(array: np.ndarray) -> np.ndarray:
    """Returns a contiguous copy of `array`, or a view if it is a contiguous read-only mapping."""
    if _is_read_only_mapping(array) and array.flags.c_contiguous and array.dtype.isnative:
        return array.view()  # A copy might not fit in memory.
    # The copy is unaffected by the caller's later writes to `array`.
    return np.array(array, normalize_dtype(array.dtype), order="C")
