"""The indices of one large graph, shared by all loaders of a store."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import ENDPOINTS, Axis, AxisKind
from jbatch._src.core.paths import format_path
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import INT32_MAX
from jbatch._src.neighbors.csc import CscIndex, build_csc_index


def get_node_and_edge_axes(schema: Schema) -> list[Axis]:
    """Returns the node axes of `schema`, followed by its edge axes."""
    return [axis for axis in schema.axes if axis.kind in (AxisKind.NODE, AxisKind.EDGE)]


class Adjacency:
    """The incoming edges of every node of a graph.

    Args:
        columns: Columns that contain exactly one graph.

    Attributes:
        sizes: The graph's size on each node axis and edge axis.
        field_values: Each field's rows in their stored dtype, by name. The data is not copied.
        csc_indices: The index of each edge axis.
        attributed_indices: A cache of indices with times or weights, by the fields that they use.
    """

    def __init__(self, columns: Columns) -> None:
        schema = columns.schema
        axes = get_node_and_edge_axes(schema)
        self.sizes = {
            axis.name: columns.counts.item(0, schema.axis_index_by_name[axis.name]) for axis in axes
        }
        part = columns.parts[0 if columns.part_indices is None else columns.part_indices[0]]
        single_part = replace(columns, parts=(part,), part_indices=None)
        self.field_values = {
            field.name: single_part.get_stored_values(field) for field in schema.fields
        }
        self.csc_indices = {
            axis.name: build_csc_index(
                *self.get_endpoints(axis), self.get_node_counts(axis), axis.name
            )
            for axis in axes
            if axis.endpoint_axes
        }
        self.attributed_indices: dict[Hashable, CscIndex] = {}
        self._free_row_tables: list[tuple[dict[str, np.ndarray], int]] = []

    @classmethod
    def from_columns(cls, columns: Columns) -> Adjacency:
        """Returns the adjacency of `columns`, which is cached for their lifetime."""
        if columns not in _ADJACENCY_CACHE:
            _ADJACENCY_CACHE[columns] = cls(columns)
        return _ADJACENCY_CACHE[columns]

    def get_endpoints(self, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        """Returns the senders and the receivers of an edge axis, `int[E]` in their stored dtype."""
        senders, receivers = (
            self.field_values[format_path(axis.get_path(endpoint))] for endpoint in ENDPOINTS
        )
        return senders, receivers

    def get_node_counts(self, axis: Axis) -> tuple[int, int]:
        """Returns the number of nodes of the sender type and the receiver type of an edge axis."""
        sender_axis, receiver_axis = axis.endpoint_axes
        return self.sizes[sender_axis], self.sizes[receiver_axis]

    @contextmanager
    def acquire_row_tables(self, max_rows: int) -> Iterator[tuple[dict[str, np.ndarray], int]]:
        """Yields an empty row table for each node axis, and their base, for exclusive use.

        `neighbors.kernel` defines row tables.

        Args:
            max_rows: An upper bound on the rows that the caller stores in the tables.
        """
        try:
            row_tables, base = self._free_row_tables.pop()
        except IndexError:
            row_tables = {}
            base = INT32_MAX
        if base + max_rows >= INT32_MAX:
            node_axes = self.sizes.keys() - self.csc_indices.keys()
            row_tables = {axis: np.zeros(self.sizes[axis], np.int32) for axis in node_axes}
            base = 1
        yield row_tables, base
        self._free_row_tables.append((row_tables, base + max_rows))


_ADJACENCY_CACHE: WeakKeyDictionary[Columns, Adjacency] = WeakKeyDictionary()
