"""Validates the row counts of fields, and the bounds of indices, on which batching relies."""

from typing import Any

import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds
from jbatch._src.core.dtypes import INDEX_DTYPE, is_inexact
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Field
from jbatch._src.ingest.axis_collector import AxisCollector
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf
from jbatch._src.ingest.token_counts import make_token_count_error


def validate_rows(
    collector: AxisCollector,
    leaf: Leaf,
    concatenated: ConcatenatedRows,
    example_sizes: dict[str, Any],
) -> tuple[np.ndarray, np.ndarray | None]:
    """Checks that a field has the row counts of its axis, or is allowed to be absent.

    Args:
        collector: Holds the expected row counts. Those of `leaf.axis` that are unknown become 0.
        leaf: The field.
        concatenated: The rows of `leaf` from all elements.
        example_sizes: For each axis name, the row count of each example.

    Returns:
        The rows, with zeros for the examples in which the field is absent, and `bool[G]`, whether
        each example has the field. The latter is `None` unless the field is optional.
    """
    rows = concatenated.rows
    expected_counts = collector.rows_per_element[leaf.axis]
    sizes = example_sizes[leaf.axis]
    if leaf.second_axis:
        sizes = np.array(sizes, np.int64) * example_sizes[leaf.second_axis]
        expected_counts = [int(sizes.sum())] if collector.is_concatenated else sizes.tolist()
    has_expected_counts = concatenated.lengths == expected_counts
    if not leaf.optional and has_expected_counts and ABSENT not in expected_counts:
        return rows, None
    actual = np.array(concatenated.lengths)
    expected = np.array(expected_counts)
    if not leaf.second_axis:
        expected_counts = expected.clip(0).tolist()
        collector.rows_per_element[leaf.axis] = expected_counts
    is_absent = actual == ABSENT
    may_be_absent = (expected == 0) | (leaf.optional and (not leaf.targets or expected == ABSENT))
    is_invalid = is_absent & ~may_be_absent
    if is_invalid.any():
        raise _make_absence_error(
            collector, leaf, int(is_invalid.argmax()), int(is_absent.argmin())
        )
    is_mismatched = (actual != expected) & ~is_absent
    if is_mismatched.any():
        index = int(is_mismatched.argmax())
        raise _make_row_count_error(collector, leaf, index, actual[index], expected_counts[index])
    if not leaf.optional:
        return rows, None
    if is_absent.any():
        rows = np.zeros((sum(expected_counts), *rows.shape[1:]), rows.dtype)
        rows[(~is_absent).repeat(expected_counts)] = concatenated.rows
    is_present = (~is_absent).repeat(collector.rows_per_element[collector.example_axis.name])
    # Tables and arrays represent an absent value as one that is entirely NaN.
    is_missing = np.isnan(rows) if is_inexact(rows.dtype) else concatenated.is_missing
    if is_missing is None or not rows.size:
        return rows, is_present
    sizes = np.array(sizes).clip(0)  # An example without any field on the axis has `ABSENT`.
    row_has_value = ~is_missing.reshape(len(rows), -1).all(axis=1)
    value_offsets = compute_offsets(row_has_value)[compute_offsets(sizes)]
    is_all_missing = (np.diff(value_offsets) == 0) & (sizes > 0)
    if not is_inexact(rows.dtype) and is_missing[~is_all_missing.repeat(sizes)].any():
        raise ValueError(
            f"{leaf.name} is masked in only part of an example. Fill it, and pass the mask "
            "as a field."
        )
    if is_all_missing.any():
        is_present = is_present & ~is_all_missing
        rows = np.array(rows)
        rows[is_all_missing.repeat(sizes)] = 0
    return rows, is_present


def _make_absence_error(
    collector: AxisCollector, leaf: Leaf, absent_index: int, present_index: int
) -> Exception:
    """Returns the error for a required field that element `absent_index` does not have."""
    if collector.example_type_name == "Example":
        hint = ""
    elif leaf.targets:
        hint = f" {leaf.name} holds indices, so it cannot be absent where its axis has rows."
    else:
        hint = f" If only some have {leaf.name}, pass optional=[{leaf.name!r}]."
    parents = leaf.parents
    if parents is not None and leaf.path[-1] not in map(str, parents[absent_index] or ()):
        message = collector.format_mismatch(leaf.path[:-1], parents, absent_index, present_index)
        return ValueError(message + hint)
    return TypeError(
        f"{collector.format_example_id(absent_index)} has None in {leaf.name}, where numbers of a "
        f"fixed width are needed. All examples need the same structure.{hint}"
    )


def _make_row_count_error(
    collector: AxisCollector, leaf: Leaf, index: int, actual: int, expected: int
) -> ValueError:
    """Returns the error for element `index`, which has `actual` rows instead of `expected`."""
    example_axis_name = collector.example_axis.name
    hint = " Give it a leading axis of 1." if leaf.axis == example_axis_name else ""
    if leaf.path[-1].isdigit():
        hint = " A list or tuple of arrays is read as several fields; stack rows into one array."
    elif collector.example_type_name == "Graph" and not leaf.is_endpoint:
        hint += " If it belongs to a different axis, declare that in axes=."
    elif collector.example_type_name == "Sequence" and leaf.axis != example_axis_name:
        error = make_token_count_error(collector, leaf.axis, index)
        if error:
            return error
    return ValueError(
        f"{collector.format_example_id(index)} has {actual} rows in {leaf.name}, but its "
        f"{leaf.axis} is {expected}.{hint}"
    )


def check_index_dtype(collector: AxisCollector, leaf: Leaf, rows: np.ndarray) -> None:
    """Raises unless `rows`, the concatenated values of the index field `leaf`, are integers."""
    if not rows.size or rows.dtype.kind in "iu":
        return
    arrays = (np.asarray(0 if value is None else value) for value in leaf.values)
    invalid_indices = (
        index for index, array in enumerate(arrays) if array.size and array.dtype.kind not in "iu"
    )
    raise TypeError(
        f"{collector.format_example_id(next(invalid_indices, 0))} has {rows.dtype} in {leaf.name}, "
        "but indices must be integers."
    )


def _split_by_target(values: np.ndarray, field: Field) -> list[tuple[np.ndarray, str]]:
    """Returns, for each target axis of `field`, a view of the indices into it and its name."""
    if len(field.targets) == 1:
        return [(values, field.targets[0])]
    return [(values[..., column], target) for column, target in enumerate(field.targets)]


def check_index_bounds(
    columns: Columns, field: Field, example_ids: ExampleIds, offsets: np.ndarray | None
) -> None:
    """Raises unless each index in `field` refers to a row of the same example.

    Args:
        columns: Newly built columns with a single part. An empty field is cast to the index dtype.
        field: The index field.
        example_ids: The id of each example, for error messages.
        offsets: `int64[G, A]`, the lowest valid index of each example on each axis. `None` means 0.
    """
    values = columns.data[field.name]
    if not values.size:
        columns.data[field.name] = values.astype(INDEX_DTYPE)
        return
    if field.is_endpoint and field.shape:
        raise ValueError(f"{field.name} must be a vector, but has rows of shape {field.shape}.")
    if len(field.targets) > 1 and field.shape[-1:] != (len(field.targets),):
        raise ValueError(
            f"index_fields= gives {field.name} {len(field.targets)} targets, one for each column, "
            f"but its rows have shape {field.shape}."
        )
    row_counts = columns.get_row_counts(field)
    (nonempty,) = row_counts.nonzero()
    row_starts = columns.starts[:, columns.get_offset_column(field)]
    for indices, target in _split_by_target(values, field):
        axis_index = columns.schema.axis_index_by_name[target]
        flat_indices = indices.reshape(-1)
        segment_starts = row_starts[nonempty] * (flat_indices.size // len(values))
        target_sizes = columns.counts[nonempty, axis_index]
        if offsets is None and (flat_indices.itemsize >= 4 or flat_indices.dtype.kind == "u"):
            # Viewed as unsigned, a negative index exceeds any size, so one pass checks both bounds.
            unsigned = flat_indices.view(f"u{flat_indices.itemsize}")
            is_invalid = np.maximum.reduceat(unsigned, segment_starts) >= target_sizes
        else:
            lower_bounds = 0 if offsets is None else offsets[nonempty, axis_index]
            upper_bounds = lower_bounds + target_sizes
            is_invalid = np.minimum.reduceat(flat_indices, segment_starts) < lower_bounds
            is_invalid |= np.maximum.reduceat(flat_indices, segment_starts) >= upper_bounds
        if is_invalid.any():
            example = nonempty[is_invalid.argmax()]
            example_indices = indices[row_starts[example] :][: row_counts[example]]
            size = columns.counts[example, axis_index]
            offset = 0 if offsets is None else offsets[example, axis_index]
            is_out_of_bounds = (example_indices < offset) | (example_indices >= offset + size)
            hint = f"Indices must be local to their graph, from 0 to {target} - 1."
            if offset:
                hint = f"In its batched GraphsTuple, its rows start at {offset}."
            raise ValueError(
                f"{columns.schema.example_type_name} {example_ids[example]} has "
                f"{example_indices[is_out_of_bounds][0]} in {field.name}, but its {target} is "
                f"{size}. {hint}"
            )


def subtract_index_offsets(columns: Columns, field: Field, offsets: np.ndarray) -> None:
    """Makes the validated indices of a batched `GraphsTuple` local to each graph.

    Args:
        columns: Newly built columns with a single part, in which the field's array is replaced.
        field: The index field.
        offsets: `int64[G, A]`, the first row of each example within its element, per axis.
    """
    values = columns.data[field.name].astype(np.int64)
    columns.data[field.name] = values
    if not values.size:
        return
    for indices, target in _split_by_target(values, field):
        axis_index = columns.schema.axis_index_by_name[target]
        row_offsets = offsets[:, axis_index].repeat(columns.get_row_counts(field))
        np.subtract(indices.T, row_offsets, out=indices.T)
