"""Collects the axes of the input and the number of rows on each, in addition to its leaves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jbatch._src.columns.columns import ExampleIds
from jbatch._src.columns.examples import find_annotated_classes
from jbatch._src.core.axes import Axis
from jbatch._src.core.paths import format_path
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import INT32_MAX
from jbatch._src.ingest.concatenation import concatenate_leaf
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf, LeafCollector, is_array
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import read_counts


class AxisCollector(LeafCollector):
    """A `LeafCollector` that also records the axes and their row counts.

    Args:
        example_axis: The axis with one row per example.
        example_ids: The id of each input element, for error messages.
        options: The field options that the user passed.
        is_leaf: Returns whether a value is a single array rather than a container.
        is_concatenated: Whether the only element is an entire concatenated dataset, whose
            indices are local to each example.

    Attributes:
        axes: The axes, by name.
        rows: For each axis name, the row count of each element, or `ABSENT` if it is unknown.
        sizes: For each axis name, `int32[G]`, the row count of each example. Empty if each element
            is one example, since it would then equal `rows`.
        is_continuation: Whether earlier examples of the same dataset have been read. If so, the
            options may name fields that these examples do not have.
        edge_layouts: The value of `Schema.edge_layouts`.
    """

    def __init__(
        self,
        example_axis: Axis,
        example_ids: ExampleIds,
        options: ReadOptions | None = None,
        is_leaf: Callable[[Any], bool] = is_array,
        *,
        is_concatenated: bool = False,
    ) -> None:
        example_type_name = Schema((example_axis,), ()).example_type_name
        super().__init__(example_type_name, example_ids, options, is_leaf)
        self.example_axis = example_axis
        self.is_concatenated = is_concatenated
        self.is_continuation = False
        self.edge_layouts: set[str] = set()
        self.axes: dict[str, Axis] = {example_axis.name: example_axis}
        self.rows_per_element: dict[str, list[int]] = {}
        self.rows_per_example: dict[str, np.ndarray] = {}

    def inherit_field_specs(self, values: Iterable[Any]) -> None:
        """Adds to `self.options` the field specs of any of `values` that came from a store."""
        for array_class in find_annotated_classes(values):
            spec_by_path = {spec.path: spec for spec in self.options.inherited}
            for spec in array_class.field_specs:
                existing_spec = spec_by_path.setdefault(spec.path, spec)
                if existing_spec._replace(optional=spec.optional, row_type=spec.row_type) != spec:
                    raise ValueError(
                        f"These examples come from stores that declare {format_path(spec.path)} "
                        "differently. Create the stores with the same axes= and index_fields=."
                    )
            self.options = self.options.with_inherited(tuple(spec_by_path.values()))

    def add_axis(self, axis: Axis, sizes: Sequence[Any] | None = None) -> str:
        """Adds an axis and returns its name.

        Args:
            axis: The axis to add.
            sizes: For each element, its row count on `axis`, or an integer vector with the row
                count of each of its examples. If `None`, they are inferred from the fields.
        """
        name = axis.name
        self.axes[name] = axis
        if sizes is None:
            return name
        if self.is_concatenated:
            row_counts = read_counts(name, sizes[0])
            concatenated = ConcatenatedRows(row_counts, [len(row_counts)])
        else:
            concatenated = concatenate_leaf(self, Leaf((name,), sizes))
        row_counts = concatenated.rows
        example_counts = concatenated.lengths
        expected_counts = self.rows_per_element.setdefault(self.example_axis.name, example_counts)
        if example_counts != expected_counts or ABSENT in example_counts:
            raise self._make_example_count_error(name, example_counts, expected_counts)
        if not self.is_concatenated and example_counts.count(1) == len(example_counts):
            element_rows = row_counts.tolist()
            self.rows_per_element[name] = element_rows
            is_integer_vector = row_counts.ndim == 1 and row_counts.dtype.kind in "iu"
            if not is_integer_vector or min(element_rows) < 0 or max(element_rows) > INT32_MAX:
                read_counts(name, row_counts, self.example_ids)  # Raises the specific error.
        else:
            row_counts = read_counts(name, row_counts)
            self.rows_per_example[name] = row_counts
            self.rows_per_example[self.example_axis.name] = np.ones_like(row_counts)
            element_offsets = compute_offsets(row_counts)[np.cumsum([0, *example_counts])]
            self.rows_per_element[name] = np.diff(element_offsets).tolist()
        return name

    def _make_example_count_error(
        self, axis_name: str, example_counts: list[int], expected_counts: list[int]
    ) -> ValueError:
        """Returns the error for the first element whose sizes are absent or differ in length."""
        index = next(
            index
            for index, count in enumerate(example_counts)
            if count != expected_counts[index] or count == ABSENT
        )
        location = "" if self.is_concatenated else f" in {self.format_example_id(index).lower()}"
        return ValueError(
            f"The sizes need one entry per example, but {axis_name} has "
            f"{max(example_counts[index], 0)}, unlike the others{location}."
        )
