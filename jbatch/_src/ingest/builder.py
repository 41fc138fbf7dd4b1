"""Converts the leaves that a format has collected into validated columns."""

from typing import Any

import jax
import numpy as np

from jbatch._src.columns.columns import Columns, Part
from jbatch._src.columns.strings import Strings
from jbatch._src.core.dtypes import INDEX_DTYPE
from jbatch._src.core.ragged import compute_starts
from jbatch._src.core.schema import Field, Schema
from jbatch._src.ingest.axis_collector import AxisCollector
from jbatch._src.ingest.concatenation import concatenate_leaf
from jbatch._src.ingest.field_specs import check_axis_spelling, resolve_field_specs
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf
from jbatch._src.ingest.pairs import concatenate_pairs
from jbatch._src.ingest.validation import (
    check_index_bounds,
    check_index_dtype,
    subtract_index_offsets,
    validate_rows,
)
from jbatch._src.ingest.values import ensure_owned, fill_masked, read_array


class Builder(AxisCollector):
    """Builds columns from collected axes and leaves. Every input format uses it.

    A format adds its axes and their sizes, adds its leaves, and calls `build`. A leaf without an
    explicit axis gets the default axis of its path. The user's options override both.
    """

    def build(self, tree: Any) -> Columns:
        """Returns the validated columns.

        Args:
            tree: The pytree structure of one example, with each leaf replaced by its name.
        """
        self.rows_per_element.setdefault(self.example_axis.name, [1] * len(self.example_ids))
        self.inherit_field_specs(leaf.values[0] for leaf in self.leaf_by_name.values())
        if not self.is_continuation or self.options.field_log.is_partial:
            self.options.check_spelling(leaf.path for leaf in self.leaf_by_name.values())
        if self.options.optional:
            paths = (leaf.path for leaf in self.leaf_by_name.values())
            self.options.field_log.paths_with_values.update(paths)
        resolve_field_specs(self)
        leaves = self.get_numeric_leaves()
        leaf_rows = [self._concatenate_rows(leaf) for leaf in leaves]
        for leaf, concatenated in zip(leaves, leaf_rows, strict=True):
            self._infer_row_counts(leaf, concatenated)
        example_sizes = self.rows_per_example or self.rows_per_element
        example_ids = self.example_ids
        if self.rows_per_example:
            self._check_sizes_complete()
            first_id = int(example_ids[0])
            example_ids = range(
                first_id, first_id + len(self.rows_per_example[self.example_axis.name])
            )

        data = {}
        presence = {}
        fields = []
        for leaf, concatenated in zip(leaves, leaf_rows, strict=True):
            rows, is_present = validate_rows(self, leaf, concatenated, example_sizes)
            data[leaf.name] = rows
            if is_present is not None:
                presence[leaf.name] = is_present
            fields.append(_make_field(leaf, rows, dtype_is_unknown=not len(concatenated.rows)))
        empty_axes = [
            name for name, row_counts in self.rows_per_element.items() if not any(row_counts)
        ]
        schema = Schema.from_fields(self.axes.values(), fields, tree, empty_axes, self.edge_layouts)
        size_table = np.empty((len(example_ids), len(schema.axes)), np.int32)
        for axis_index, axis in enumerate(schema.axes):
            size_table[:, axis_index] = example_sizes[axis.name]
        part = Part(data, presence, self._encode_strings(example_sizes))
        columns = Columns.from_part(schema, part, size_table)

        has_batched_elements = bool(self.rows_per_example) and not self.is_concatenated
        for leaf, field in zip(leaves, fields, strict=True):
            if field.targets:
                check_index_dtype(self, leaf, data[field.name])
                offsets = self._compute_index_offsets(columns) if has_batched_elements else None
                check_index_bounds(columns, field, example_ids, offsets)
                if offsets is not None:
                    subtract_index_offsets(columns, field, offsets)
        return columns

    def _concatenate_rows(self, leaf: Leaf) -> ConcatenatedRows:
        """Returns the rows of `leaf` from all elements."""
        if leaf.second_axis:
            return concatenate_pairs(self, leaf)
        if not self.is_concatenated:
            return concatenate_leaf(self, leaf)
        value = leaf.values[0]
        is_missing = None
        if leaf.optional:
            value, is_missing = fill_masked(value)
        rows = ensure_owned(read_array(leaf.name, value))
        (row_count,) = self.rows_per_element.get(leaf.axis, rows.shape[:1] or [0])
        if rows.shape[:1] != (row_count,):
            raise ValueError(
                f"{leaf.name} has shape {rows.shape}, but {leaf.axis} adds up to {row_count} rows."
            )
        return ConcatenatedRows(rows, [len(rows)], is_missing=is_missing)

    def _infer_row_counts(self, leaf: Leaf, concatenated: ConcatenatedRows) -> None:
        """Sets the row counts on the axis of `leaf` that are still unknown to those of `leaf`."""
        row_counts = self.rows_per_element.get(leaf.axis)
        if row_counts is None:
            check_axis_spelling(self, leaf, concatenated.lengths)
            self.rows_per_element[leaf.axis] = concatenated.lengths
        elif ABSENT in row_counts:
            self.rows_per_element[leaf.axis] = [
                length if count == ABSENT else count
                for count, length in zip(row_counts, concatenated.lengths, strict=True)
            ]

    def _check_sizes_complete(self) -> None:
        """Raises if an element holds several examples whose sizes on some axis are unknown."""
        missing_axes = sorted(self.axes.keys() - self.rows_per_example.keys())
        if not missing_axes:
            return
        if self.is_concatenated:
            raise ValueError(f"The sizes along {missing_axes} are missing. Pass them in sizes=.")
        raise ValueError(
            f"A GraphsTuple of several graphs has no per-graph sizes along {missing_axes}. Pass "
            "each graph separately."
        )

    def _compute_index_offsets(self, columns: Columns) -> np.ndarray:
        """Returns `int64[G, A]`, the first row of each example within its element, per axis."""
        example_counts = np.array(self.rows_per_element[self.example_axis.name])
        first_examples = compute_starts(example_counts).repeat(example_counts)
        return columns.starts - columns.starts[first_examples]

    def _encode_strings(self, example_sizes: dict[str, Any]) -> Strings | None:
        """Returns the text leaves as one record per example, or `None` if there are none."""
        values_by_name = {
            name: self._split_strings(leaf, example_sizes) if self.rows_per_example else leaf.values
            for name, leaf in self.leaf_by_name.items()
            if leaf.is_text
        }
        if not values_by_name:
            return None
        records = zip(*values_by_name.values(), strict=True)
        return Strings.encode(dict(zip(values_by_name, row, strict=True)) for row in records)

    def _split_strings(self, leaf: Leaf, example_sizes: dict[str, Any]) -> list[Any]:
        """Returns each example's value of a text leaf, when elements hold several examples."""
        sizes = iter(example_sizes[leaf.axis].tolist())
        example_counts = self.rows_per_element[self.example_axis.name]
        elements = zip(leaf.values, example_counts, self.rows_per_element[leaf.axis], strict=True)
        example_values = []
        for value, example_count, row_count in elements:
            is_per_row = not isinstance(value, str | bytes | None) and len(value) == row_count
            if self.is_concatenated and not is_per_row:
                raise ValueError(f"{leaf.name} needs one string for each of its {row_count} rows.")
            if self.is_concatenated and leaf.axis == self.example_axis.name:
                return list(value)
            start = 0
            for _ in range(example_count):
                stop = start + next(sizes)
                example_values.append(value[start:stop] if is_per_row else value)
                start = stop
        return example_values


def _make_field(leaf: Leaf, rows: np.ndarray, dtype_is_unknown: bool) -> Field:
    """Returns the schema field of `leaf`, whose concatenated values are `rows`."""
    return Field(
        leaf.path,
        leaf.axis,
        INDEX_DTYPE if leaf.targets else rows.dtype,
        rows.shape[1:],
        leaf.targets,
        leaf.optional,
        dtype_is_unknown,
        leaf.second_axis,
    )


def get_field_names(tree: Any) -> list[str]:
    """Returns the leaves of `tree`, a pytree of field names."""
    return [tree] if type(tree) is str else jax.tree.leaves(tree)
