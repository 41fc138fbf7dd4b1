"""Reads edges from a sparse adjacency, or from `edge_index` of shape `[2, E]` or `[E, 2]`.

PyG and OGB use `[2, E]`, and many other libraries use `[E, 2]`.
"""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from jbatch._src.core.paths import Path
from jbatch._src.core.schema import ASSUMED_LAYOUT, PAIR_LAYOUT, check_edge_layouts
from jbatch._src.formats.pyg.internals import get_uncoalesced_entries
from jbatch._src.ingest.concatenation import concatenate_converted
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf, LeafCollector
from jbatch._src.ingest.values import to_numpy

# Small enough for a block to stay in the CPU cache between the range check and the copy.
_BLOCK_LENGTH = 2**15


class EdgeIndexLayout(enum.StrEnum):
    """The layout of `edge_index` in a dataset. The values appear in error messages."""

    ROWS = "(2, E)"
    PAIRS = "(E, 2)"
    ASSUMED = "(2, 2), which was read as (2, E)"


def infer_edge_index_layout(shape: tuple[int, ...]) -> EdgeIndexLayout | None:
    """Returns the layout of an `edge_index`, or `None` if it is empty, ambiguous or invalid."""
    if len(shape) != 2 or shape.count(2) != 1 or 0 in shape:
        return None
    return EdgeIndexLayout.ROWS if shape[0] == 2 else EdgeIndexLayout.PAIRS


def uses_pair_layout(
    collector: LeafCollector,
    leaf: Leaf,
    shapes: set[tuple[int, ...]],
    find_first_graph: Callable[[tuple[int, ...]], int],
    inferred: dict[Path, str],
) -> bool:
    """Returns whether a chunk of graphs stores `edge_index` as `[E, 2]`.

    Args:
        collector: Formats graph ids for error messages.
        leaf: The `edge_index` attribute. Only its path and name are used.
        shapes: The distinct shapes of the attribute in this chunk.
        find_first_graph: Returns the index of the first graph with a given shape.
        inferred: The layouts inferred from earlier chunks, by path. Updated in place.

    Raises:
        ValueError: If a shape is invalid, or two graphs use different layouts.
    """
    layouts = {
        shape: infer_edge_index_layout(shape)
        for shape in shapes
        if 0 not in shape and shape != (2, 2)
    }
    declared = collector.options.edge_index_layout
    if declared:
        expected = EdgeIndexLayout.PAIRS if declared == "[E, 2]" else EdgeIndexLayout.ROWS
        invalid_shapes = [shape for shape in layouts if layouts[shape] != expected]
        if invalid_shapes:
            shape = min(invalid_shapes, key=find_first_graph)
            raise ValueError(
                f"{collector.format_example_id(find_first_graph(shape))} has {leaf.name} of shape "
                f"{shape}, but edge_index_layout={declared!r}."
            )
        inferred[leaf.path] = expected
        return expected == EdgeIndexLayout.PAIRS
    layout = inferred.get(leaf.path)
    distinct = set(layouts.values())
    if (
        None in distinct
        or len(distinct) > 1
        or (layout and distinct and not _are_compatible(layout, *distinct))
    ):
        reference_graph = "an earlier graph"
        for shape in sorted(layouts, key=find_first_graph):
            graph_name = collector.format_example_id(find_first_graph(shape))
            graph_layout = layouts[shape]
            prefix = f"{graph_name} has {leaf.name} of shape {shape}"
            if graph_layout is None:
                raise ValueError(f"{prefix}, not (2, E) or (E, 2).")
            if layout and not _are_compatible(layout, graph_layout):
                remedy = "Use (2, E) in all graphs."
                if layout == EdgeIndexLayout.ASSUMED:
                    remedy = "Pass edge_index_layout='[E, 2]'."
                raise ValueError(f"{prefix}, but {reference_graph} has {layout}. {remedy}")
            if layout != graph_layout:
                layout = graph_layout
                reference_graph = graph_name.lower()
    if distinct:
        layout = distinct.pop()
    elif layout is None and (2, 2) in shapes:
        # Shape (2, 2) is ambiguous. Empty arrays decide only as a last resort, because graphs
        # without edges are often built by separate code.
        layout = (
            EdgeIndexLayout.PAIRS
            if (0, 2) in shapes and (2, 0) not in shapes
            else EdgeIndexLayout.ASSUMED
        )
    if layout:
        inferred[leaf.path] = layout
    return layout == EdgeIndexLayout.PAIRS


def get_schema_layouts(inferred: dict[Path, str]) -> set[str]:
    """Returns `Schema.edge_layouts`, given the layouts inferred for all edge types by path."""
    names: dict[str, str] = {
        EdgeIndexLayout.PAIRS: PAIR_LAYOUT,
        EdgeIndexLayout.ASSUMED: ASSUMED_LAYOUT,
    }
    edge_layouts = {names[layout] for layout in inferred.values() if layout in names}
    check_edge_layouts(edge_layouts, "Two edge types")
    return edge_layouts


def _are_compatible(previous: str, current: EdgeIndexLayout | None) -> bool:
    return (previous == EdgeIndexLayout.PAIRS) == (current == EdgeIndexLayout.PAIRS)


def concatenate_edges(
    collector: LeafCollector, leaf: Leaf, inferred: dict[Path, str]
) -> ConcatenatedRows:
    """Returns the `edge_index` of all graphs as `[E, 2]`.

    Args:
        collector: Formats graph ids for error messages.
        leaf: The `edge_index` of each graph, or one `ConcatenatedRows` of shape `[E, 2]`.
        inferred: The layouts inferred from earlier chunks, by path. Updated in place.
    """
    if type(leaf.values[0]) is ConcatenatedRows:
        return leaf.values[0]
    present_shapes: list[tuple[int, ...]] = []

    def flatten_array(array: np.ndarray) -> np.ndarray:
        present_shapes.append(array.shape)
        return array.ravel()

    entries = concatenate_converted(collector, leaf, flatten_array)
    shape_iterator = iter(present_shapes)
    shapes = [(0,) if length == ABSENT else next(shape_iterator) for length in entries.lengths]
    are_pairs = uses_pair_layout(collector, leaf, set(shapes), shapes.index, inferred)
    return unflatten_edges(entries.rows, np.maximum(entries.lengths, 0) // 2, are_pairs)


def unflatten_edges(entries: np.ndarray, n_edge: np.ndarray, are_pairs: bool) -> ConcatenatedRows:
    """Returns flattened edge indices as `[E, 2]`.

    Args:
        entries: `int[2 * E]`, the flattened `edge_index` of each graph, concatenated.
        n_edge: `int[G]`, edges per graph.
        are_pairs: Whether each `edge_index` had shape `[E, 2]`, as opposed to `[2, E]`.
    """
    if are_pairs:
        return ConcatenatedRows(entries.reshape(-1, 2), n_edge.tolist())
    entries = _copy_narrowed(entries)
    is_sender = np.zeros(2 * len(n_edge), bool)
    is_sender[::2] = True
    is_sender = is_sender.repeat(n_edge.repeat(2))
    return ConcatenatedRows(np.array([entries[is_sender], entries[~is_sender]]).T, n_edge.tolist())


def split_endpoints(edges: ConcatenatedRows) -> tuple[ConcatenatedRows, ConcatenatedRows]:
    """Returns the senders and the receivers. A graph without `edge_index` has no edges."""
    rows = edges.rows.reshape(-1, 2)
    lengths = edges.lengths
    if ABSENT in lengths:
        lengths = [max(length, 0) for length in lengths]
    senders = ConcatenatedRows(_copy_narrowed(rows[:, 0]), lengths)
    receivers = ConcatenatedRows(_copy_narrowed(rows[:, 1]), lengths)
    return senders, receivers


def _copy_narrowed(indices: np.ndarray) -> np.ndarray:
    """Returns a copy of a vector, as `uint16` if it is long and its values are in range.

    Validation and the store then read a quarter of the bytes. See benchmarks/reading.py.
    """
    if len(indices) < _BLOCK_LENGTH or indices.dtype.kind not in "iu" or indices.itemsize < 4:
        return indices.copy()
    result = np.empty(len(indices), np.uint16)
    unsigned = indices.view(f"u{indices.itemsize}")
    for start in range(0, len(indices), _BLOCK_LENGTH):
        block = unsigned[start : start + _BLOCK_LENGTH]
        if block.max() >= 2**16:
            return indices.copy()
        result[start : start + _BLOCK_LENGTH] = block
    return result


def is_sparse(value: object) -> bool:
    """Returns whether `value` is a sparse matrix of torch or torch_sparse."""
    return "sparse" in str(getattr(value, "layout", "")) or type(value).__name__ == "SparseTensor"


def read_sparse_edges(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `int64[2, E]` indices and `[E, ...]` values of a sparse matrix."""
    if hasattr(matrix, "coo"):  # A `torch_sparse.SparseTensor`.
        matrix = matrix.to_torch_sparse_coo_tensor()
    indices, values = get_uncoalesced_entries(matrix.to_sparse_coo())
    return to_numpy(indices), to_numpy(values)
