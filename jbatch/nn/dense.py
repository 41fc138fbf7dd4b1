"""Converts between a batch's concatenated rows and dense arrays with one slot per graph."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbatch._src.core.axes import AxisKind
from jbatch._src.core.validation import check_integer
from jbatch._src.graphs.batch import Batch
from jbatch.nn.reductions import (
    EdgeType,
    check_single_batch,
    get_edge_axis,
    promote_to_32_bits,
    reshape_mask,
    reshape_to_broadcast,
    restore_float_dtype,
    zero_padding,
)


def _count_real_nodes(batch: Batch, axis: str) -> jax.Array:
    """Returns `int32[G]`, the number of real nodes in each graph slot."""
    check_single_batch(batch)
    node_axes = [
        name for name, candidate in batch.ragged_axes.items() if candidate.kind is AxisKind.NODE
    ]
    if axis not in node_axes:
        raise ValueError(f"axis must be one of the node axes {node_axes}, not {axis!r}.")
    return batch.counts(axis) * batch.graph_mask


def _compute_starts(counts: jax.Array) -> jax.Array:
    """Returns the exclusive prefix sum of `counts`, which may be a tracer."""
    return jnp.asarray(counts.cumsum() - counts)


def _resolve_width(batch: Batch, max_nodes: int | None) -> int:
    if max_nodes is None and batch.max_nodes is None:
        raise ValueError(
            "This batch has no dense width. Create it with GraphLoader(n_buckets=...) or "
            "Budget(budget, max_nodes=...), or pass max_nodes= here."
        )
    return check_integer("max_nodes", batch.max_nodes if max_nodes is None else max_nodes)


def _check_width(dense: jax.Array, batch: Batch, axis: str, width: int) -> jax.Array:
    """Returns `dense`, `[G, ...]`, after checking that no graph has more than `width` nodes.

    Traced counts cannot raise an error, so under `jit` the slot of such a graph is set to NaN.
    """
    max_width = batch.max_nodes or batch.mask(axis).shape[0]
    margin = width - max_width
    if not jax.export.is_symbolic_dim(margin) and margin >= 0:
        return dense
    counts = _count_real_nodes(batch, axis)
    if not isinstance(counts, jax.core.Tracer):
        max_count = int(counts.max())
        if max_count > width:
            raise ValueError(
                f"Graph {batch.ids[counts.argmax()]} has {max_count} nodes, but the dense width is "
                f"{width}. Use max_nodes >= {max_count}."
            )
        return dense
    if not jnp.issubdtype(dense.dtype, jnp.inexact):
        raise TypeError(
            f"Under jit, a graph with over {width} nodes is marked with NaN, which {dense.dtype} "
            "cannot hold. Pass floats, or validate the width at batching time with "
            f"Budget(budget, max_nodes={width})."
        )
    # Unlike `where`, multiplication propagates the NaN to the gradient too.
    factors = jnp.where(counts > width, jnp.nan, 1).astype(dense.dtype)
    return dense * reshape_to_broadcast(factors, dense, "counts")


def to_dense(
    values: ArrayLike, batch: Batch, *, max_nodes: int | None = None, axis: str = "n_node"
) -> tuple[jax.Array, jax.Array]:
    """Converts node rows to a dense array with one slot per graph, like PyG's `to_dense_batch`.

    Args:
        values: `[N, ...]`, one row per node.
        batch: A batch without leading axes.
        max_nodes: The dense width `n`, by default `batch.max_nodes`. A larger graph is an error.
            Under `jit`, which cannot raise one, its slot is all NaN, so `values` must be floats.
        axis: For heterogeneous graphs, the node axis of `values`.

    Returns:
        `[G, n, ...]`, with zeros on padding, and `bool[G, n]`, which is `True` for real nodes.
        `G` counts all graph slots, like `batch.graph_mask`.

    Examples:
        >>> graphs = [{"x": [1.0, 2.0]}, {"x": [3.0]}]
        >>> budget = jbatch.Budget(n_node=4, n_edge=0, n_graph=3, max_nodes=2)
        >>> batch = jbatch.collate(graphs, budget)
        >>> dense, mask = jbatch.nn.to_dense(batch.graph.nodes["x"], batch)
        >>> dense.tolist(), mask.tolist()
        ([[1.0, 2.0], [3.0, 0.0], [0.0, 0.0]], [[True, True], [True, False], [False, False]])
    """
    counts = _count_real_nodes(batch, axis)
    values = jnp.asarray(values)
    reshape_mask(batch.mask(axis), values)  # Validates the shape of `values`.
    width = _resolve_width(batch, max_nodes)
    local_indices = np.arange(width, dtype=np.int32)
    mask = jnp.asarray(local_indices < counts[:, None])
    row_indices = _compute_starts(counts)[:, None] + local_indices
    dense = zero_padding(values.at[row_indices].get(mode="clip"), mask)
    return _check_width(dense, batch, axis, width), mask


def from_dense(dense: ArrayLike, batch: Batch, *, axis: str = "n_node") -> jax.Array:
    """Converts a dense array back to node rows. It is the inverse of `to_dense`.

    Args:
        dense: `[G, n, ...]`. A graph with over `n` nodes is an error, or all NaN under `jit`.
        batch: A batch without leading axes.
        axis: For heterogeneous graphs, the node axis of the result.

    Returns:
        `[N, ...]`, with zeros on padding nodes.

    Examples:
        >>> graphs = [{"num_nodes": 2}, {"num_nodes": 1}]
        >>> batch = jbatch.collate(graphs, jbatch.Budget(n_node=4, n_edge=0, n_graph=3))
        >>> jbatch.nn.from_dense(np.array([[1, 2], [3, 9], [9, 9]]), batch).tolist()
        [1, 2, 3, 0]
    """
    counts = _count_real_nodes(batch, axis)
    dense = jnp.asarray(dense)
    if dense.ndim < 2 or dense.shape[0] != counts.shape[0]:
        raise ValueError(
            f"dense has shape {dense.shape}, but must be [G, n, ...] with this batch's "
            f"{counts.shape[0]} graph slots."
        )
    slots = batch.graph_of(axis)
    local_indices = jnp.arange(slots.shape[0], dtype=np.int32) - _compute_starts(counts)[slots]
    dense = _check_width(dense, batch, axis, dense.shape[1])
    return zero_padding(dense.at[slots, local_indices].get(mode="clip"), batch.mask(axis))


def to_dense_adjacency(
    batch: Batch,
    edges: ArrayLike | None = None,
    *,
    max_nodes: int | None = None,
    edge_type: EdgeType = None,
) -> jax.Array:
    """Returns `[G, n, n, ...]`, with each edge at `[graph, sender, receiver]` and zeros elsewhere.

    Parallel edges are summed, as in PyG's `to_dense_adj`, in at least 32 bits. Floats keep their
    dtype.

    Args:
        batch: A batch without leading axes.
        edges: `[E, ...]`, the edge values. The default is a float 1 per edge. Booleans are counted.
        max_nodes: The dense width `n`, by default `batch.max_nodes`. A larger graph is an error.
            Under `jit`, which cannot raise one, its slot is all NaN, so `edges` must be floats.
        edge_type: For heterogeneous graphs, the edge type, as a triple or `sender__name__receiver`.

    Examples:
        >>> graph = {"num_nodes": 2, "edge_index": [[0], [1]]}
        >>> budget = jbatch.Budget(n_node=3, n_edge=2, n_graph=2, max_nodes=2)
        >>> batch = jbatch.collate([graph], budget)
        >>> jbatch.nn.to_dense_adjacency(batch)[0].tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    axis = get_edge_axis(batch, edge_type)
    width = _resolve_width(batch, max_nodes)
    mask = batch.mask(axis.name)
    slots = batch.graph_of(axis.name)
    n_graph = batch.ids.shape[0]
    edges = jnp.ones(mask.shape) if edges is None else jnp.asarray(edges)
    dtype = edges.dtype
    edges = promote_to_32_bits(edges)
    reshape_mask(mask, edges)  # Validates the shape of `edges`.

    def compute_local_indices(endpoints: ArrayLike, node_axis: str) -> jax.Array:
        return axis.select_type(endpoints) - _compute_starts(batch.counts(node_axis))[slots]

    sender_axis, receiver_axis = axis.endpoint_axes
    senders = compute_local_indices(batch.graph.senders, sender_axis)
    receivers = compute_local_indices(batch.graph.receivers, receiver_axis)
    # Padding edges get an out-of-bounds slot, so the scatter drops them.
    target_slots = jnp.where(mask, slots, n_graph)
    dense = jnp.zeros((n_graph, width, width, *edges.shape[1:]), edges.dtype)
    dense = dense.at[target_slots, senders, receivers].add(edges, mode="drop")
    for node_axis in dict.fromkeys(axis.endpoint_axes):
        dense = _check_width(dense, batch, node_axis, width)
    return restore_float_dtype(dense, dtype)
