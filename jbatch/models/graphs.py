"""Message-passing networks."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jbatch._src.graphs.batch import Batch
from jbatch.nn import edge_lengths, pool, sum_messages, zero_padding
from jbatch.nn.reductions import Reduction

# Scales a typical node's summed messages to about the magnitude of its hidden state.
_MESSAGE_SCALE = 0.25
# The embedding table of `ForceField` is indexed by atomic number, up to 118.
_ELEMENT_COUNT = 119
_RADIAL_BASIS_SIZE = 16


class GraphNet(nnx.Module):
    """A residual message-passing network with one output row per graph.

    Args:
        node_features: The number of input features per node.
        out_features: The number of outputs per graph.
        edge_features: The number of input features per edge, or 0 for none.
        width: The size of a node's hidden state.
        layers: The number of message-passing layers.
        pooling: The reduction over each graph's nodes.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> batch = jbatch.collate([{"x": [[1.0]]}], jbatch.Budget(n_node=4, n_edge=4, n_graph=3))
        >>> model = jbatch.models.GraphNet(1, 2, rngs=nnx.Rngs(0))
        >>> model(batch, batch.graph.nodes["x"]).shape
        (3, 2)
    """

    def __init__(
        self,
        node_features: int,
        out_features: int,
        *,
        edge_features: int = 0,
        width: int = 32,
        layers: int = 3,
        pooling: Reduction = "mean",
        rngs: nnx.Rngs,
    ) -> None:
        self.pooling = pooling
        self.encode_nodes = nnx.Linear(node_features, width, rngs=rngs)
        self.encode_edges = nnx.Linear(edge_features, width, rngs=rngs) if edge_features else None
        self.updates = nnx.data([nnx.Linear(2 * width, width, rngs=rngs) for _ in range(layers)])
        self.decode = nnx.Linear(width, out_features, rngs=rngs)

    def __call__(self, batch: Batch, nodes: ArrayLike, edges: ArrayLike | None = None) -> jax.Array:
        """Maps `[N, node_features]`, and `[E, edge_features]` if any, to `[G, out_features]`."""
        state = self.encode_nodes(jnp.asarray(nodes))
        edge_bias = None if self.encode_edges is None else self.encode_edges(jnp.asarray(edges))
        for update in self.updates:
            messages = state[batch.graph.senders]
            if edge_bias is not None:
                messages = jax.nn.relu(messages + edge_bias)
            aggregated = _MESSAGE_SCALE * sum_messages(messages, batch)
            state += jax.nn.relu(update(jnp.concatenate([state, aggregated], axis=-1)))
        return self.decode(pool(state, batch, self.pooling))


class GGNN(nnx.Module):
    """A gated graph neural network that passes messages both ways along edges of several types.

    Args:
        vocabulary_size: The number of node types.
        n_edge_types: The number of edge types, such as ProGraML's three flows.
        n_classes: The number of output classes.
        per: `"graph"` for `[G, n_classes]`, `"node"` for `[N, n_classes]`.
        width: The size of a node's hidden state.
        steps: The number of message-passing steps.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> batch = jbatch.collate([{"x": [1]}], jbatch.Budget(n_node=4, n_edge=5, n_graph=3))
        >>> model = jbatch.models.GGNN(8, 3, 2, per="node", rngs=nnx.Rngs(0))
        >>> model(batch, batch.graph.nodes["x"], np.zeros(5, int)).shape
        (4, 2)
    """

    def __init__(
        self,
        vocabulary_size: int,
        n_edge_types: int,
        n_classes: int,
        *,
        per: Literal["graph", "node"] = "graph",
        width: int = 32,
        steps: int = 3,
        rngs: nnx.Rngs,
    ) -> None:
        if per not in ("graph", "node"):
            raise ValueError(f"Unknown per={per!r}. Use 'graph' or 'node'.")
        self.per = per
        self.steps = steps
        self.embed = nnx.Embed(vocabulary_size, width, rngs=rngs)
        self.message_projection = nnx.LinearGeneral(width, (2, n_edge_types, width), rngs=rngs)
        self.cell = nnx.GRUCell(width, width, rngs=rngs)
        self.decode = nnx.Linear(2 * width, n_classes, rngs=rngs)

    def __call__(self, batch: Batch, node_types: ArrayLike, edge_types: ArrayLike) -> jax.Array:
        """Maps node types `int[N]` and edge types `int[E]` to logits."""
        graph = batch.graph
        reversed_batch = batch._replace(graph=graph._replace(receivers=graph.senders))
        embeddings = self.embed(jnp.asarray(node_types))
        state = embeddings
        for _ in range(self.steps):
            messages = self.message_projection(state)  # [N, direction, edge type, width]
            aggregated = sum_messages(messages[graph.senders, 0, edge_types], batch)
            aggregated += sum_messages(messages[graph.receivers, 1, edge_types], reversed_batch)
            state, _ = self.cell(state, aggregated)
        readout_features = jnp.concatenate([embeddings, state], axis=-1)
        if self.per == "node":
            return zero_padding(self.decode(readout_features), batch.node_mask)
        return self.decode(pool(readout_features, batch, "max"))


class ForceField(nnx.Module):
    """An interatomic potential: continuous-filter convolutions that predict energies and forces.

    Args:
        cutoff: The distance at which an edge's message decays to zero.
        width: The size of an atom's hidden state.
        layers: The number of convolutions.
        rngs: The RNG streams for parameter initialisation.

    Examples:
        >>> from flax import nnx
        >>> dimer = {"z": [1, 1], "pos": [[0.0, 0, 0], [1, 0, 0]], "edge_index": [[0, 1], [1, 0]]}
        >>> batch = jbatch.collate([dimer], jbatch.Budget(n_node=3, n_edge=8, n_graph=2))
        >>> model = jbatch.models.ForceField(rngs=nnx.Rngs(0))
        >>> atoms = batch.graph.nodes
        >>> energy, forces = model(batch, atoms["z"], atoms["pos"])
        >>> energy.shape, bool(np.isfinite(forces).all())
        ((2,), True)
    """

    def __init__(
        self, *, cutoff: float = 5.0, width: int = 32, layers: int = 2, rngs: nnx.Rngs
    ) -> None:
        self.cutoff = cutoff
        self.embed = nnx.Embed(_ELEMENT_COUNT, width, rngs=rngs)
        self.filters = nnx.data(
            [nnx.Linear(_RADIAL_BASIS_SIZE, width, rngs=rngs) for _ in range(layers)]
        )
        self.updates = nnx.data([nnx.Linear(width, width, rngs=rngs) for _ in range(layers)])
        self.decode = nnx.Linear(width, 1, rngs=rngs)

    def energy(self, batch: Batch, species: ArrayLike, lengths: jax.Array) -> jax.Array:
        """Returns energies `[G]` from atomic numbers `int[N]` and edge lengths `[E]`."""
        scaled_lengths = jnp.minimum(lengths / self.cutoff, 1)[:, None]
        centers = jnp.linspace(0, 1, _RADIAL_BASIS_SIZE)
        radial_basis = jnp.exp(-jnp.square((scaled_lengths - centers) * _RADIAL_BASIS_SIZE))
        envelope = (jnp.cos(jnp.pi * scaled_lengths) + 1) / 2
        state = self.embed(jnp.asarray(species))
        for radial_filter, update in zip(self.filters, self.updates, strict=True):
            messages = state[batch.graph.senders] * radial_filter(radial_basis) * envelope
            state += jax.nn.silu(update(sum_messages(messages, batch)))
        return pool(self.decode(state)[:, 0], batch)

    def __call__(
        self,
        batch: Batch,
        species: ArrayLike,
        positions: ArrayLike,
        *,
        shift: ArrayLike | None = None,
        cell: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns energies `[G]` and forces `[N, 3]`.

        Args:
            batch: A batch without leading axes.
            species: `int[N]`, atomic numbers.
            positions: `[N, 3]`, atom coordinates.
            shift: `[E, 3]`, each edge's periodic image. Without `cell`, it is a Cartesian offset.
            cell: `[G, 3, 3]`, with one lattice vector per row.
        """

        def compute_total_energy(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
            lengths = edge_lengths(positions, batch, shift=shift, cell=cell)
            energies = self.energy(batch, species, lengths)
            return energies.sum(), energies

        gradient, energies = jax.grad(compute_total_energy, has_aux=True)(jnp.asarray(positions))
        return energies, -gradient
