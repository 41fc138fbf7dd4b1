"""Validates example sizes, and stores them as a matrix for the packers."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.core.validation import INT32_MAX

# The only budget entry that is not an axis: the maximum node count of one graph.
MAX_NODES = "max_nodes"


def check_sizes(name: str, sizes: Any) -> np.ndarray:
    """Returns `sizes` as an array of non-negative integers within int32. Errors use `name`."""
    array = np.asarray(sizes)
    if not array.size:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {array.dtype}. Convert them first.")
    if array.min() < 0 or array.max() > INT32_MAX:
        values = np.atleast_1d(array)
        index = tuple(np.argwhere((values < 0) | (values > INT32_MAX))[0])
        raise ValueError(
            f"Example {index[0]} has size {values[index]} in {name}, "
            f"but sizes must be non-negative and at most {INT32_MAX}."
        )
    return array


class SizeTable(NamedTuple):
    """The sizes of `G` examples along `D` named axes.

    Attributes:
        axes: The axis names.
        values: `int64[D, G]`, the size of each example on each axis.
        reserved: `int64[D]`, 1 where a batch reserves a row for padding indices to point to.
    """

    axes: tuple[str, ...]
    values: np.ndarray
    reserved: np.ndarray

    @classmethod
    def from_mapping(cls, sizes: Mapping[str, Any]) -> "SizeTable":
        """Validates and converts a mapping from axis to `int[G]`, such as `store.sizes`."""
        if not isinstance(sizes, Mapping) or not sizes:
            raise TypeError(
                "sizes must map each axis to its sizes, as store.sizes does: "
                f"{{'n_node': ..., 'n_edge': ...}}. Got {type(sizes).__name__}."
            )
        rows = [check_sizes(f"sizes[{axis!r}]", row) for axis, row in sizes.items()]
        if any(row.ndim != 1 or len(row) != rows[0].size for row in rows):
            shapes = {axis: row.shape for axis, row in zip(sizes, rows, strict=True)}
            raise ValueError(f"sizes need one entry per graph on every axis, but got {shapes}.")
        # Edges index the node axes. A store marks any other indexed axis with `reserved`.
        reserved = [
            axis == "n_node" or axis.startswith("n_node.") or getattr(row, "reserved", False)
            for axis, row in sizes.items()
        ]
        return cls(tuple(sizes), np.array(rows, np.int64), np.array(reserved, np.int64))

    def get_capacity(self, budget: Mapping[str, int]) -> np.ndarray:
        """Returns `int64[D]`, the real rows that `budget` holds on each axis."""
        missing_axes = [axis for axis in budget if "." in axis and axis not in self.axes]
        if missing_axes:
            raise ValueError(
                f"The budget has the axes {missing_axes}, but no graph defines their features. "
                "Add empty arrays of those types to one graph, or use subsets of one store."
            )
        if budget.keys() - {MAX_NODES} != {*self.axes, "n_graph"}:
            raise ValueError(
                f"The budget has the axes {list(budget)}, but the data has "
                f"{[*self.axes, 'n_graph']}. Give each a length, or use "
                "Budget.fit(store.sizes, batch_size=...)."
            )
        capacity = np.array([budget[axis] for axis in self.axes]) - self.reserved
        if capacity.min() < 0:
            axis = self.axes[capacity.argmin()]
            raise ValueError(f"{axis} must be at least 1, since one row is reserved for padding.")
        return capacity

    def count_nodes(self) -> np.ndarray:
        """Returns `int64[G]`, each graph's nodes of all types. For zipped graphs, the maximum."""
        # Zipped graphs have axes such as "n_node[0]" and "n_node[1]", grouped here by suffix.
        counts_by_suffix: dict[str, np.ndarray] = {"": np.zeros(self.values.shape[1], np.int64)}
        for axis, row in zip(self.axes, self.values, strict=True):
            match = re.fullmatch(r"n_node(?:\..*?)?(\[\d+\]|)", axis)
            if match:
                suffix = match[1]
                counts_by_suffix[suffix] = counts_by_suffix.get(suffix, 0) + row
        return np.max(list(counts_by_suffix.values()), axis=0)

    def find_oversized(self, budget: Mapping[str, int]) -> np.ndarray:
        """Returns `bool[G]`, whether each example alone exceeds `budget`."""
        capacity = self.get_capacity(budget)
        is_oversized = np.asarray((self.values > capacity[:, None]).any(axis=0))
        if MAX_NODES in budget:
            is_oversized |= self.count_nodes() > budget[MAX_NODES]
        return is_oversized

    def format_oversize_error(
        self,
        index: int,
        capacity: np.ndarray,
        example_id: int | None = None,
        policies: str = "'separate' or 'skip'",
        max_nodes: int | None = None,
    ) -> str:
        """Returns the error message for an example that does not fit.

        Args:
            index: The example's column in `values`.
            capacity: `int[D]`, the real rows that a batch holds.
            example_id: The id to report. The default is `index`.
            policies: The values of `oversize` to suggest.
            max_nodes: The budget's limit on the nodes of one graph, if it has one.
        """
        if example_id is None:
            example_id = index
        if max_nodes is not None:
            node_counts = self.count_nodes()
            if node_counts[index] > max_nodes:
                return (
                    f"Graph {example_id} has {node_counts[index]} nodes, but "
                    f"{MAX_NODES}={max_nodes}. Use {MAX_NODES} >= {node_counts.max()}, or pass "
                    f"oversize={policies}."
                )
        axis_index = int((self.values[:, index] > capacity).argmax())
        axis = self.axes[axis_index]
        axis_sizes = self.values[axis_index]
        axis_capacity = capacity[axis_index]
        reserved = self.reserved[axis_index]
        unit = {"n_node": "nodes", "n_edge": "edges"}.get(axis, f"rows on {axis}")
        padding_note = " (one is kept for padding)" if reserved else ""
        return (
            f"Graph {example_id} has {axis_sizes[index]} {unit}, but "
            f"{axis}={axis_capacity + reserved} holds at most {axis_capacity}{padding_note}. "
            f"Use {axis} >= {axis_sizes.max() + reserved}, or pass oversize={policies}."
        )
