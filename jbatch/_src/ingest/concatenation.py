"""Concatenates the values of one field from all elements into one array, without loss."""

import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from jbatch._src.core.dtypes import cast_losslessly, is_numeric, normalize_dtype, promote_dtypes
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf, LeafCollector
from jbatch._src.ingest.values import are_uniform_tensors, to_numpy

# Replaces an empty array of a non-numeric dtype. It is compared by identity.
_UNTYPED_EMPTY = np.empty(0)


def concatenate_leaf(collector: LeafCollector, leaf: Leaf) -> ConcatenatedRows:
    """Returns the rows of `leaf` from all elements in one new array, with each element's count.

    A scalar is one row. Mixed dtypes are promoted without loss.

    Args:
        collector: Names the elements in error messages.
        leaf: The field to concatenate.
    """
    values = leaf.values
    if type(values[0]) is ConcatenatedRows:
        return values[0]
    with suppress(ValueError, TypeError, RuntimeError):
        if type(values[0]) is np.ndarray:
            rows = np.concatenate(values, casting="no")
            if type(rows) is np.ndarray and is_numeric(rows.dtype):
                rows = np.ascontiguousarray(rows, normalize_dtype(rows.dtype))
                return ConcatenatedRows(rows, list(map(len, values)))
        elif are_uniform_tensors(values):
            # Converting each tensor costs several times as much as concatenating them in torch.
            rows = to_numpy(sys.modules["torch"].cat(tuple(values)))
            lengths = [value.shape[0] for value in values]
            return ConcatenatedRows(np.ascontiguousarray(rows), lengths)
        elif type(values[0]) in (int, float) and len(set(map(type, values))) == 1:
            rows = to_numpy(list(values))
            if is_numeric(rows.dtype):
                return ConcatenatedRows(rows, [1] * len(values))
    return concatenate_converted(
        collector, leaf, lambda array: array if array.ndim else array[None]
    )


def concatenate_converted(
    collector: LeafCollector, leaf: Leaf, to_rows: Callable[[np.ndarray], np.ndarray]
) -> ConcatenatedRows:
    """Converts each value of `leaf` to rows, and concatenates them into one new array.

    Args:
        collector: Names the elements in error messages.
        leaf: The field to concatenate.
        to_rows: Maps one element's array to an array whose leading axis holds its rows.
    """
    arrays = [None if array is None else to_rows(array) for array in to_arrays(collector, leaf)]
    lengths = [ABSENT if array is None else len(array) for array in arrays]
    present = {index: array for index, array in enumerate(arrays) if array is not None}
    nonempty = {index: array for index, array in present.items() if len(array)}
    if not nonempty:
        typed_arrays = [array for array in present.values() if array is not _UNTYPED_EMPTY]
        template = max(typed_arrays, key=np.ndim, default=_UNTYPED_EMPTY)
        return ConcatenatedRows(np.zeros(template.shape, normalize_dtype(template.dtype)), lengths)
    _check_row_shapes(collector, leaf, present)
    dtypes = {array.dtype for array in nonempty.values()}
    try:
        dtype = promote_dtypes(dtypes)
    except TypeError:
        raise TypeError(
            f"{leaf.name} mixes the dtypes {sorted(map(str, dtypes))}. Give it one dtype."
        ) from None
    if dtypes != {dtype}:
        for index, array in nonempty.items():
            converted = cast_losslessly(array, dtype)
            if converted is None:
                raise ValueError(
                    f"{collector.format_example_id(index)} has {array.dtype} values in {leaf.name} "
                    f"that {dtype}, which the other examples need, cannot hold. Give the field one "
                    "dtype."
                )
            nonempty[index] = converted
    rows = np.concatenate([*nonempty.values()])
    return ConcatenatedRows(np.ascontiguousarray(rows, dtype), lengths)


def _check_row_shapes(collector: LeafCollector, leaf: Leaf, arrays: dict[int, np.ndarray]) -> None:
    """Raises unless all `arrays`, keyed by element index, have the same trailing shape."""
    # An empty list has no information about the shape of its rows.
    row_shapes = {index: array.shape[1:] for index, array in arrays.items() if array.shape != (0,)}
    first_index, expected_shape = next(iter(row_shapes.items()))
    for index, row_shape in row_shapes.items():
        if row_shape != expected_shape:
            hint = ""
            compared_arrays = (arrays[first_index], arrays[index])
            is_graph = collector.example_type_name == "Graph"
            if is_graph and all(array.shape[1:2] == array.shape[:1] for array in compared_arrays):
                hint = " A value per pair of nodes needs ('n_node', 'n_node') in axes=."
            elif is_graph and leaf.path[0] == "globals":
                hint = f" If it has a value per node, pass axes={{{leaf.path[-1]!r}: 'n_node'}}."
            raise ValueError(
                f"{collector.format_example_id(index)} has rows of shape {row_shape} in "
                f"{leaf.name}, but {collector.format_example_id(first_index).lower()} has "
                f"{expected_shape}. All rows must have the same width.{hint}"
            )


def to_arrays(collector: LeafCollector, leaf: Leaf) -> list[np.ndarray | None]:
    """Returns each element's value of `leaf` as a numeric array, or `None` if it is absent."""
    arrays: list[np.ndarray | None] = []
    for index, value in enumerate(leaf.values):
        try:
            array = None if value is None else to_numpy(value)
        except ValueError as error:
            raise ValueError(
                f"{collector.format_example_id(index)} has an invalid {leaf.name}: {error}."
            ) from None
        if array is not None and not is_numeric(array.dtype):
            if array.size:
                has_options = collector.example_type_name != "Example"
                hint = " To omit the field, name it in exclude_keys=." if has_options else ""
                raise TypeError(
                    f"{collector.format_example_id(index)} has a {type(value).__name__} of "
                    f"{array.dtype} in {leaf.name}, where numbers of a fixed width are needed. All "
                    f"examples need the same structure.{hint}"
                )
            array = _UNTYPED_EMPTY
        arrays.append(array)
    return arrays


def to_single_row(array: np.ndarray) -> np.ndarray:
    """Returns a view of `array` with a new leading axis of length 1."""
    return array[None]
