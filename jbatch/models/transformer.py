"""A transformer that attends within each graph."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jbatch._src.graphs.batch import Batch
from jbatch.nn import from_dense, pool, sum_messages, to_dense, to_dense_adjacency
from jbatch.nn.reductions import Reduction


class _TransformerLayer(nnx.Module):
    """Pre-norm attention on the dense array, then an MLP on the concatenated node rows."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        head_shape = (heads, width // heads)
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.qkv_projection = nnx.LinearGeneral(width, (3, *head_shape), rngs=rngs)
        self.output_projection = nnx.LinearGeneral(head_shape, width, axis=(-2, -1), rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp_hidden = nnx.Linear(width, 2 * width, rngs=rngs)
        self.mlp_output = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, batch: Batch, state: jax.Array, bias: jax.Array) -> jax.Array:
        qkv, mask = to_dense(self.qkv_projection(self.attention_norm(state)), batch)
        queries, keys, values = jnp.moveaxis(qkv, 2, 0)
        attended = jax.nn.dot_product_attention(queries, keys, values, bias, mask[:, None, None])
        state += self.output_projection(from_dense(attended, batch))
        hidden = jax.nn.gelu(self.mlp_hidden(self.mlp_norm(state)))
        return state + self.mlp_output(hidden)


class GraphTransformer(nnx.Module):
    """Attention among the nodes of each graph, with one output row per graph.

    As in Graphormer, each node's input includes its degree, and edge and pair features bias each
    head's attention. The batch must have a dense width, as from `GraphLoader(n_buckets=...)`.

    Args:
        node_features: The number of input features per node.
        out_features: The number of outputs per graph.
        edge_features: The number of input features per edge, or 0 for none.
        pair_features: The number of input features per node pair, or 0 for none.
        width: The size of a node's hidden state, a multiple of `heads`.
        heads: The number of attention heads.
        layers: The number of transformer layers.
        pooling: The reduction over each graph's nodes.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> budget = jbatch.Budget(n_node=4, n_edge=4, n_graph=3, max_nodes=2)
        >>> batch = jbatch.collate([{"x": [[1.0]]}], budget)
        >>> model = jbatch.models.GraphTransformer(1, 2, rngs=nnx.Rngs(0))
        >>> model(batch, batch.graph.nodes["x"]).shape
        (3, 2)
    """

    def __init__(
        self,
        node_features: int,
        out_features: int,
        *,
        edge_features: int = 0,
        pair_features: int = 0,
        width: int = 32,
        heads: int = 4,
        layers: int = 2,
        pooling: Reduction = "mean",
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}.")
        self.pooling = pooling
        self.feature_sizes = (edge_features, pair_features)
        self.encode_nodes = nnx.Linear(node_features + 1, width, rngs=rngs)
        self.encode_edges = nnx.Linear(edge_features + 1, heads, use_bias=False, rngs=rngs)
        self.encode_pairs = (
            nnx.Linear(pair_features, heads, use_bias=False, rngs=rngs) if pair_features else None
        )
        self.layers = nnx.data([_TransformerLayer(width, heads, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.decode = nnx.Linear(width, out_features, rngs=rngs)

    def __call__(
        self,
        batch: Batch,
        nodes: ArrayLike,
        edges: ArrayLike | None = None,
        pairs: ArrayLike | None = None,
    ) -> jax.Array:
        """Maps `[N, node_features]` to `[G, out_features]`.

        `edges` is `[E, edge_features]` and `pairs` is `[G, n, n, pair_features]`. The entry
        `[g, i, j]` biases the attention of node `j` to node `i`, as an edge from `i` to `j` does.
        """
        actual_sizes = tuple(
            0 if features is None else jnp.shape(features)[-1] for features in (edges, pairs)
        )
        if actual_sizes != self.feature_sizes:
            raise ValueError(
                f"The model has (edge_features, pair_features) = {self.feature_sizes}, but got "
                f"{actual_sizes}."
            )
        ones = jnp.ones((len(batch.edge_mask), 1))
        log_degree = jnp.log1p(sum_messages(ones, batch))
        state = self.encode_nodes(jnp.hstack([jnp.asarray(nodes), log_degree]))
        edges = ones if edges is None else jnp.hstack([jnp.asarray(edges), ones])
        bias = to_dense_adjacency(batch, self.encode_edges(edges))
        if self.encode_pairs is not None:
            pair_mask = batch.mask(("n_node", "n_node"))[..., None]
            bias += self.encode_pairs(jnp.where(pair_mask, jnp.asarray(pairs), 0))
        bias = bias.transpose(0, 3, 2, 1)  # [graph, head, receiver, sender]
        for layer in self.layers:
            state = layer(batch, state, bias)
        return self.decode(pool(self.norm(state), batch, self.pooling))
