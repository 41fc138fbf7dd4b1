"""Edge vectors and lengths whose gradients stay finite on padding."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jbatch._src.graphs.batch import Batch
from jbatch.nn.reductions import (
    EdgeType,
    get_edge_axis,
    promote_to_32_bits,
    reshape_mask,
    restore_float_dtype,
)


def _get_result_dtype(
    positions: ArrayLike | dict[str, ArrayLike], shift: ArrayLike | None, cell: ArrayLike | None
) -> DTypeLike:
    """Returns the dtype that the operands promote to. With `cell`, `shift` only counts images."""
    operands = list(positions.values()) if isinstance(positions, dict) else [positions]
    offset = shift if cell is None else cell
    if offset is not None:
        operands.append(offset)
    return jnp.result_type(*map(jnp.asarray, operands))


def _compute_vectors(
    positions: ArrayLike | dict[str, ArrayLike],
    batch: Batch,
    shift: ArrayLike | None,
    cell: ArrayLike | None,
    edge_type: EdgeType,
    axis: str,
) -> jax.Array:
    """Returns `edge_vectors` in at least 32 bits, which also holds for the sums in its gradient."""
    edge_axis = get_edge_axis(batch, edge_type)
    senders = batch.graph.senders
    receivers = batch.graph.receivers
    if axis != "n_edge":
        fields = (batch.extras or {}).get(axis, {})
        if not {"senders", "receivers"} <= fields.keys():
            raise ValueError(
                f"axis={axis!r} is not an edge axis of the batch, whose axes are {batch.axes}. "
                f"Pass cutoff={{'n_edge': ..., {axis!r}: ...}} to from_atoms or with_cutoff."
            )
        edge_axis = edge_axis._replace(name=axis)
        senders = fields["senders"]
        receivers = fields["receivers"]

    def gather_positions(endpoints: ArrayLike, node_axis: str) -> jax.Array:
        if isinstance(positions, dict):
            node_positions = promote_to_32_bits(batch.ragged_axes[node_axis].select_type(positions))
        else:
            node_positions = promote_to_32_bits(positions)
        reshape_mask(batch.mask(node_axis), node_positions)  # Validates the shape of `positions`.
        return node_positions[edge_axis.select_type(endpoints)]

    sender_axis, receiver_axis = edge_axis.endpoint_axes
    sender_positions = gather_positions(senders, sender_axis)
    receiver_positions = gather_positions(receivers, receiver_axis)
    vectors = receiver_positions - sender_positions
    if cell is not None:
        if shift is None:
            raise ValueError("cell= requires shift=, the [E, D] periodic image of each edge.")
        if jnp.shape(cell)[:-2] != batch.ids.shape:
            raise ValueError(
                f"cell must be [G, D, D] with G={batch.ids.shape[0]}, but has shape "
                f"{jnp.shape(cell)}."
            )
        # Elementwise, since a GPU's default matmul precision rounds mantissas to ten bits.
        edge_cells = promote_to_32_bits(cell)[batch.graph_of(edge_axis.name)]
        shift = (jnp.asarray(shift, edge_cells.dtype)[:, :, None] * edge_cells).sum(axis=1)
    if shift is not None:
        vectors = vectors + shift
    unit_vector = jnp.eye(1, vectors.shape[1], dtype=vectors.dtype)
    return jnp.where(batch.mask(edge_axis.name)[:, None], vectors, unit_vector)


def edge_vectors(
    positions: ArrayLike | dict[str, ArrayLike],
    batch: Batch,
    *,
    shift: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    edge_type: EdgeType = None,
    axis: str = "n_edge",
) -> jax.Array:
    """Returns `positions[receiver] - positions[sender] + shift @ cell` for each edge.

    A padding edge, which would have length zero, gets the constant unit vector along the
    first axis. Dividing by its length, or differentiating that, is then safe.

    Args:
        positions: `[N, D]`, node coordinates; for heterogeneous graphs, a dict by node type.
        batch: A batch without leading axes.
        shift: `[E, D]`, each edge's periodic image. Without `cell`, it is a Cartesian offset.
        cell: `[G, D, D]`, with one lattice vector per row.
        edge_type: For heterogeneous graphs, the edge type, as a triple or `sender__name__receiver`.
        axis: The name of a further edge axis, from a dict of cutoffs. Its endpoints are
            `batch.extras[axis]["senders"]` and `["receivers"]`.

    Examples:
        >>> graph = {"pos": [[0.0, 0.0], [3.0, 4.0]], "edge_index": [[0], [1]]}
        >>> batch = jbatch.collate([graph], jbatch.Budget(n_node=3, n_edge=2, n_graph=2))
        >>> jbatch.nn.edge_vectors(batch.graph.nodes["pos"], batch).tolist()
        [[3.0, 4.0], [1.0, 0.0]]
    """
    vectors = _compute_vectors(positions, batch, shift, cell, edge_type, axis)
    return restore_float_dtype(vectors, _get_result_dtype(positions, shift, cell))


def edge_lengths(
    positions: ArrayLike | dict[str, ArrayLike],
    batch: Batch,
    *,
    shift: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    edge_type: EdgeType = None,
    axis: str = "n_edge",
) -> jax.Array:
    """Returns `[E]`, the Euclidean norms of `edge_vectors`, with 1 on padding.

    A real edge of length zero, such as a self-loop, has a zero gradient.

    Args:
        positions: `[N, D]`, node coordinates; for heterogeneous graphs, a dict by node type.
        batch: A batch without leading axes.
        shift: `[E, D]`, each edge's periodic image. Without `cell`, it is a Cartesian offset.
        cell: `[G, D, D]`, with one lattice vector per row.
        edge_type: For heterogeneous graphs, the edge type, as a triple or `sender__name__receiver`.
        axis: The name of a further edge axis, from a dict of cutoffs. Its endpoints are
            `batch.extras[axis]["senders"]` and `["receivers"]`.

    Examples:
        >>> graph = {"pos": [[0.0, 0.0], [3.0, 4.0]], "edge_index": [[0], [1]]}
        >>> batch = jbatch.collate([graph], jbatch.Budget(n_node=3, n_edge=2, n_graph=2))
        >>> jbatch.nn.edge_lengths(batch.graph.nodes["pos"], batch).tolist()
        [5.0, 1.0]
    """
    vectors = _compute_vectors(positions, batch, shift, cell, edge_type, axis)
    squared_lengths = jnp.square(vectors).sum(axis=-1)
    is_zero = squared_lengths == 0
    # The inner `where` avoids the infinite derivative of `sqrt` at zero.
    lengths = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squared_lengths)))
    return restore_float_dtype(lengths, _get_result_dtype(positions, shift, cell))
