"""GraphSAGE, which computes each layer only on the hops that the seeds' outputs depend on."""

from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.hops import RowSelection, can_trim
from jbatch.nn import zero_padding
from jbatch.nn.reductions import check_single_batch, promote_to_32_bits, reshape_mask

# Gathering and scattering a number is bound by memory. This estimates its cost in multiply-adds of
# a matrix product.
_MESSAGE_COST = 32


class GraphSAGE(nnx.Module):
    """GraphSAGE with mean aggregation over incoming edges (Hamilton, Ying and Leskovec, 2017).

    On a batch from `NeighborLoader`, each layer runs only on the hops that the seeds' outputs
    depend on, and the outputs of other nodes are zeros. Each layer aggregates before or after its
    matrix product, whichever is cheaper.

    Args:
        node_features: The number of input features per node.
        out_features: The number of outputs per node.
        width: The size of the hidden layers.
        layers: The number of layers, which should equal the number of sampled hops.
        dropout: The dropout rate on each layer's inputs. `eval()` disables dropout.
        trim: Whether to trim by hop. If not, every node gets an output, as for `nn.pool`.
        rngs: The RNG streams for parameter initialisation and dropout.

    Examples:
        >>> from flax import nnx
        >>> graph = {"x": np.ones((3, 4)), "edge_index": [[1, 2], [0, 1]]}
        >>> (batch,) = jbatch.NeighborLoader(graph, fanouts=[5, 5], seeds=[0], batch_size=1)
        >>> model = jbatch.models.GraphSAGE(4, 7, rngs=nnx.Rngs(0))
        >>> model(batch, batch.graph.nodes["x"])[batch.extras["n_seed"]["index"]].shape
        (1, 7)
    """

    def __init__(
        self,
        node_features: int,
        out_features: int,
        *,
        width: int = 64,
        layers: int = 2,
        dropout: float = 0.0,
        trim: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.trim = trim
        layer_sizes = list(pairwise([node_features, *[width] * (layers - 1), out_features]))
        self.self_layers = nnx.data([nnx.Linear(*sizes, rngs=rngs) for sizes in layer_sizes])
        self.neighbor_layers = nnx.data(
            [nnx.Linear(*sizes, use_bias=False, rngs=rngs) for sizes in layer_sizes]
        )
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, batch: Batch, nodes: ArrayLike) -> jax.Array:
        """Maps `[N, node_features]` to `[N, out_features]`, with zeros on padding."""
        if isinstance(batch.graph.n_node, dict):
            raise TypeError("GraphSAGE requires homogeneous graphs. Use batch.merge_types().")
        check_single_batch(batch)
        state = jnp.asarray(nodes)
        reshape_mask(batch.node_mask, state)  # Validates the shape of `nodes`.
        layer_count = len(self.self_layers)
        is_trimmed = self.trim and can_trim(batch)
        inputs = batch
        if is_trimmed:
            state = _select_nodes(batch, layer_count).take_rows(state)
            inputs = batch.trim_to_hops(layer_count)
        layers = zip(self.self_layers, self.neighbor_layers, strict=True)
        for depth, (self_layer, neighbor_layer) in enumerate(layers):
            state = self.dropout(jax.nn.relu(state) if depth else state)
            outputs = inputs
            own_state = state
            receivers = inputs.graph.receivers
            if is_trimmed:
                hop_count = layer_count - depth - 1
                selection = _select_nodes(inputs, hop_count)
                outputs = inputs.trim_to_hops(hop_count)
                own_state = selection.take_rows(state)
                receivers = selection.remap_indices(receivers)
            output_mask = outputs.node_mask
            means = _aggregate_neighbors(neighbor_layer, state, inputs, receivers, len(output_mask))
            state = self_layer(zero_padding(own_state, output_mask)) + means
            inputs = outputs
        if not is_trimmed:
            return zero_padding(state, batch.node_mask)
        seeds = _select_nodes(batch, 0)
        return zero_padding(seeds.restore_rows(state), seeds.is_kept)


def _select_nodes(batch: Batch, max_hop: int) -> RowSelection:
    return RowSelection(batch, batch.ragged_axes["n_node"], max_hop)


def _aggregate_neighbors(
    layer: nnx.Linear, state: jax.Array, batch: Batch, receivers: ArrayLike, output_count: int
) -> jax.Array:
    """Returns `[output_count, D]`, the mean of `layer(state)` over each receiver's senders.

    Args:
        layer: A linear map without a bias, which therefore commutes with the mean.
        state: `[N, layer.in_features]`, a row for each node of `batch`.
        batch: The batch with the edges.
        receivers: `int32[E]`, the output row of each real edge.
        output_count: The number of output rows.
    """
    senders = batch.graph.senders
    # Out-of-bounds ids are dropped, so padding edges contribute nothing.
    segment_ids = jnp.where(batch.edge_mask, receivers, output_count)
    in_degrees = jax.ops.segment_sum(jnp.ones((len(senders), 1)), segment_ids, output_count)

    def average_senders(rows: jax.Array) -> jax.Array:
        totals = jax.ops.segment_sum(promote_to_32_bits(rows[senders]), segment_ids, output_count)
        return totals / jnp.maximum(in_degrees, 1)

    product_cost = layer.in_features * layer.out_features
    cost_before = _MESSAGE_COST * len(senders) * layer.in_features + output_count * product_cost
    cost_after = _MESSAGE_COST * len(senders) * layer.out_features + len(state) * product_cost
    if cost_before < cost_after:
        return layer(average_senders(state))
    return average_senders(layer(zero_padding(state, batch.node_mask)))
