"""`pad_sequences`, which pads one list of sequences without a loader."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jbatch._src.core.dtypes import cast_with_rounding, is_extension, promote_dtypes
from jbatch._src.core.validation import INT32_MAX, check_choice, check_integer
from jbatch._src.formats.snapshots import copy_examples
from jbatch._src.gather.outputs import make_padding_row
from jbatch._src.ingest.concatenation import concatenate_leaf
from jbatch._src.ingest.leaves import Leaf, LeafCollector
from jbatch._src.ingest.values import read_array
from jbatch._src.kernel.inspection import (
    LEAF,
    LeafCheck,
    can_read_structs,
    inspect_examples,
)
from jbatch._src.kernel.program import SOURCE, SourceEncoding
from jbatch._src.kernel.rows import copy_rows

_NOT_SEQUENCES_MESSAGE = "sequences must be a list of sequences, each with a length."
_NO_SOURCES = np.zeros((0, 1), SOURCE)


@lru_cache(maxsize=64)
def _make_template(dtype: np.dtype, row_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns an empty array, and the leaf table with which `inspect_examples` matches its type."""
    template = np.zeros((0, *row_shape), dtype)
    leaf = (0, id(template), LeafCheck.NONE, 0, 0, 0, SourceEncoding.NATIVE, dtype.itemsize)
    return template, np.array([leaf], LEAF)


def _locate_arrays(sequences: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Finds the addresses of `B` sequences, so that they need no concatenation.

    Returns:
        An empty array of their dtype and row shape, their addresses as `SOURCE[B, 1]`, and
        `int32[B, 2]` with their lengths in column 0. `None` unless all are arrays of that type.
    """
    first = sequences[0] if sequences else None
    if type(first) is not np.ndarray or not first.ndim or not can_read_structs():
        return None
    if not first.dtype.isnative or not (first.dtype.kind in "biufc" or is_extension(first.dtype)):
        return None
    template, leaves = _make_template(first.dtype, first.shape[1:])
    count = len(sequences)
    counts = np.empty((count, 2), np.int32)
    sources = np.zeros((count, 1), SOURCE)
    mismatch = inspect_examples.call(
        id(sequences), 1, 0, count, id(leaves), id(counts), id(sources), 0, 0
    )
    return None if mismatch else (template, sources, counts)


def _concatenate_sequences(sequences: list[Any]) -> np.ndarray:
    # Lists of token ids are the usual case. `array` reads integers faster than numpy does,
    # unsigned ones several times as fast, and raises for any other type.
    for typecode in "Ii":
        tokens = array(typecode)
        try:
            for sequence in sequences:
                tokens.fromlist(sequence)
        except OverflowError:
            continue
        except TypeError:
            break
        items = np.frombuffer(tokens, np.int32)
        return items.view(np.uint32) if typecode == "I" and items.min(initial=0) < 0 else items
    collector = LeafCollector("Sequence", range(len(sequences)))
    items = concatenate_leaf(collector, Leaf(("sequences",), sequences)).rows
    if items.dtype.kind not in "iu" or any(hasattr(sequence, "dtype") for sequence in sequences):
        return items
    fits_int32 = items.min(initial=0) >= -INT32_MAX - 1 and items.max(initial=0) <= INT32_MAX
    return items.astype(np.int32) if fits_int32 else items


def _truncate_and_concatenate(
    sequences: list[Any], lengths: list[int], width: int, truncating: str
) -> tuple[np.ndarray, np.ndarray]:
    """Truncates both lists to `width` in place. Returns all items, and `int32[B, 1]` lengths."""
    for index, length in enumerate(lengths):
        if length > width:
            start = 0 if truncating == "post" else length - width
            sequences[index] = sequences[index][start : start + width]
            lengths[index] = width
    items = _concatenate_sequences(sequences)
    if len(items) != sum(lengths):
        raise ValueError(_NOT_SEQUENCES_MESSAGE)
    return items, np.array(lengths, np.int32).reshape(-1, 1)


def _resolve_dtype(value: Any, item_dtype: np.dtype, requested_dtype: np.dtype | None) -> np.dtype:
    """Returns the dtype of the result for the padding value `value`."""
    fill_value = read_array("value", value)
    if requested_dtype is not None:
        return requested_dtype
    if cast_with_rounding(fill_value, item_dtype) is not None:
        return item_dtype
    return promote_dtypes([item_dtype, fill_value.dtype])


# Validating a padding value costs as much as padding a small batch. For an int32 value, the result
# does not depend on JAX's x64 setting, so it can be cached.
_resolve_dtype_cached = lru_cache(_resolve_dtype)
_make_padding_row_cached = lru_cache(make_padding_row)


def _cast_items(items: np.ndarray, dtype: np.dtype) -> np.ndarray:
    converted = cast_with_rounding(items, dtype)
    if converted is None:
        raise ValueError(f"dtype={dtype} cannot hold these {items.dtype} items. Leave it unset.")
    return converted


def _view_bytes(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)


def pad_sequences(
    sequences: Sequence[Any],
    maxlen: int | None = None,
    *,
    dtype: Any = None,
    padding: str = "pre",
    truncating: str = "post",
    value: Any = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Pads and truncates sequences to one length. The values match Keras's `pad_sequences`.

    Args:
        sequences: `B` lists or arrays of `[length, ...]`.
        maxlen: `T`, the padded length. The default is the longest length, so the shape varies.
        dtype: The dtype of the result. The default holds the items and `value` exactly; Python
            integers get int32 if they fit. An explicit dtype may round floats, and must hold all
            other values exactly.
        padding: `"pre"` pads on the left, and `"post"` on the right.
        truncating: `"post"` keeps the start of a long sequence, `"pre"` its end.
        value: The padding value: a scalar, or one item.

    Returns:
        The values `[B, T, ...]`, and `bool[B, T]` that is `True` for real items.

    Examples:
        >>> values, mask = jbatch.pad_sequences([[1, 2, 3, 4], [5]], 3)
        >>> values.tolist(), mask.tolist()
        ([[1, 2, 3], [0, 0, 5]], [[True, True, True], [False, False, True]])
    """
    check_choice("padding", padding, "pre", "post")
    check_choice("truncating", truncating, "pre", "post")
    try:
        sequences = list(copy_examples(sequences))
        arrays = _locate_arrays(sequences)
        lengths = list(map(len, sequences))
    except TypeError:
        raise ValueError(_NOT_SEQUENCES_MESSAGE) from None
    if maxlen is None and not lengths:
        raise ValueError("With no sequences, maxlen is needed.")
    width = max(lengths) if maxlen is None else check_integer("maxlen", maxlen, 0)
    is_cacheable = type(value) is int and abs(value) <= INT32_MAX
    resolve_dtype = _resolve_dtype_cached if is_cacheable else _resolve_dtype
    make_row = _make_padding_row_cached if is_cacheable else make_padding_row
    dtype = None if dtype is None else np.dtype(dtype)
    if arrays and resolve_dtype(value, arrays[0].dtype, dtype) == arrays[0].dtype:
        items, sources, counts = arrays
    else:
        items, counts = _truncate_and_concatenate(sequences, lengths, width, truncating)
        items = _cast_items(items, resolve_dtype(value, items.dtype, dtype))
        sources = _NO_SOURCES
    values = np.empty((len(counts), width, *items.shape[1:]), items.dtype)
    values[...] = make_row(value, items.dtype, items.shape[1:], "value")
    mask = np.zeros(values.shape[:2], bool)
    pads_left = padding == "pre"
    truncates_left = truncating == "pre"
    copy_rows.call(
        _view_bytes(values), mask, _view_bytes(items), sources, counts, pads_left, truncates_left
    )
    return values, mask
