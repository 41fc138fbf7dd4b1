"""Padding-safe layers and reductions in `jbatch.nn`, and `check_padding`."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from flax import nnx
from helpers import assert_equal, make_graph, make_random_graphs, run_python

from jbatch import Budget, GraphLoader, check_padding, collate, models, nn

DIMER = make_graph(
    2,
    nodes=np.float32([[0], [1]]),
    senders=np.array([0, 1]),
    receivers=np.array([1, 0]),
    globals={"cell": 2 * np.eye(3, dtype="f4")[None]},
)
BUDGET = Budget(n_node=6, n_edge=6, n_graph=4)


def make_force_loss(compute_lengths):
    def compute_loss(weight, batch):
        def compute_energy(positions):
            edge_energies = jnp.exp(-weight * compute_lengths(positions, batch))
            return nn.masked_sum(edge_energies, batch.edge_mask)

        return nn.masked_sum(jax.grad(compute_energy)(batch.graph.nodes) ** 2, batch.node_mask)

    return compute_loss


def compute_unmasked_lengths(positions, batch):
    vectors = positions[batch.graph.receivers] - positions[batch.graph.senders]
    return jnp.linalg.norm(vectors, axis=-1)


def compute_cell_loss(weight, batch):
    volumes = jnp.linalg.det(batch.graph.globals["cell"])
    return nn.masked_mean((weight / volumes) ** 2, batch.graph_mask)


@pytest.mark.parametrize("n_node", [3, 4])
def test_zero_length_padding_edges_preserve_gradient(n_node):
    batch = collate([DIMER], Budget(n_node=n_node, n_edge=4, n_graph=2))
    actual = jax.value_and_grad(make_force_loss(nn.edge_lengths))(2.0, batch)
    np.testing.assert_allclose(actual, [0.5861, -0.5861], atol=1e-4)


def test_identity_cell_fill_avoids_division_by_zero():
    batch = collate([DIMER], Budget(BUDGET, n_graph=3), fill={"globals.cell": np.eye(3)})
    actual = jax.value_and_grad(compute_cell_loss)(8.0, batch)
    np.testing.assert_allclose(actual, [1, 0.25], rtol=1e-6)


def test_batch_norm_ignores_padding_rows_and_padding_only_batches():
    norm = nn.BatchNorm(1, momentum=0.5)
    values = np.float32([[2], [4], [np.nan], [np.inf]])
    mask = np.arange(4) < 2
    np.testing.assert_allclose(norm(values, mask)[:, 0], [-1, 1, 0, 0], atol=1e-4)
    assert (norm.mean[0], norm.var[0]) == (1.5, 1)
    gradient = nnx.grad(lambda module: module(values, np.zeros(4, bool)).sum())(norm)
    assert not np.any(jax.tree.leaves(gradient))
    assert (norm.mean[0], norm.var[0]) == (1.5, 1)
    norm.eval()
    np.testing.assert_allclose(norm(values, mask)[:2, 0], [0.5, 2.5], atol=1e-4)


def test_batch_norm_across_devices_matches_flax_on_unpadded_rows():
    def normalize_shard(shard_values, shard_mask):
        return nn.BatchNorm(2, axis_name="d")(shard_values, shard_mask)

    values = np.random.default_rng(0).normal(size=(3, 5, 2)).astype("f4")
    mask = np.arange(5) < np.array([[5], [1], [0]])
    actual = jax.vmap(normalize_shard, axis_name="d")(values, mask)
    expected = nnx.BatchNorm(2, rngs=nnx.Rngs(0))(values[mask])
    np.testing.assert_allclose(actual[mask], expected, atol=1e-5)


@pytest.mark.parametrize("n_node", [3, 1002])
def test_float16_sums_do_not_overflow_on_padding(n_node):
    def compute_loss(weight, batch):
        embeddings = jnp.asarray(batch.graph.nodes, jnp.float16)
        for _ in range(3):
            embeddings = nn.sum_messages(weight * embeddings[batch.graph.senders] + 1, batch)
        return nn.masked_sum(embeddings, batch.node_mask)

    batch = collate([DIMER], Budget(n_node=n_node, n_edge=1002, n_graph=2))
    # With w = weight, the loss is w^3 + 2 (w^2 + w + 1).
    assert jax.grad(compute_loss)(jnp.float16(2), batch) == 22


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
def test_pool_matches_numpy_including_padding_only_batch(reduction):
    def sum_pooled_values(values, batch):
        return nn.pool(values, batch, reduction).sum()

    graphs = make_random_graphs(9)
    for batch in (
        collate(graphs, Budget(n_node=99, n_edge=200, n_graph=12)),
        collate(graphs[:0], BUDGET),
    ):
        values = np.where(batch.node_mask, np.arange(len(batch.node_mask), dtype="f4") - 9, np.nan)
        segments = [
            values[(batch.node_graph == graph_index) & batch.node_mask]
            for graph_index in range(len(batch.ids))
        ]
        expected = [getattr(np, reduction)(segment) if len(segment) else 0 for segment in segments]
        actual = jax.jit(nn.pool, static_argnums=2)(values, batch, reduction)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
        assert np.isfinite(jax.grad(sum_pooled_values)(values, batch)).all()
    assert nn.masked_mean(values, batch.node_mask) == 0


@pytest.mark.parametrize("axis", [None, 0, (0, -1)])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_weighted_mean_matches_numpy_on_unpadded_rows(axis, scale):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(7, 2, 3))
    weights = scale * rng.random(7)
    mask = np.arange(7) < 4
    values[4:] = np.inf
    weights[4:] = [np.nan, np.inf, 1]

    def compute_masked_mean(values, weights):
        return nn.masked_mean(values, mask, weights=weights, axis=axis)

    def compute_reference_mean(values, weights, array_module=jnp):
        broadcast_weights = array_module.broadcast_to(weights[:4, None, None], (4, 2, 3))
        return (values[:4] * broadcast_weights).sum(axis) / broadcast_weights.sum(axis)

    expected = compute_reference_mean(values, weights, np)
    np.testing.assert_allclose(compute_masked_mean(values, weights), expected, atol=1e-6)
    jacobians = jax.jacrev(compute_masked_mean, (0, 1))(values, weights)
    expected_jacobians = jax.jacrev(compute_reference_mean, (0, 1))(values, weights)
    np.testing.assert_allclose(jacobians[0], expected_jacobians[0], atol=1e-6)
    np.testing.assert_allclose(scale * jacobians[1], scale * expected_jacobians[1], atol=1e-6)


@pytest.mark.parametrize("options", [{"weights": [0, 0, 5]}, {"denominator": 0}])
def test_masked_mean_with_zero_denominator_returns_zero(options):
    def compute_mean(values):
        return nn.masked_mean(values, [True, True, False], **options)

    mean, gradient = jax.value_and_grad(compute_mean)(np.float32([1, 2, np.nan]))
    assert (mean, gradient.tolist()) == (0, [0, 0, 0])


def test_masked_mean_promotes_weight_dtype_and_validates_weight_shape():
    values = np.int32([2**30, 2**29])
    mask = np.ones(2, bool)
    assert nn.masked_mean(values, mask, weights=np.uint8([64, 192])) == 5 * 2**27
    assert nn.masked_mean(values, mask, weights=[False, True]) == 2**29
    with pytest.raises(ValueError, match=r"does not start with the weights shape \(2, 1\)"):
        nn.masked_mean(values, mask, weights=np.ones((2, 1)))


@pytest.mark.parametrize(("denominator", "expected"), [(None, 24 / 8), (12, 24 / 12)])
def test_weights_and_denominator_span_all_devices(denominator, expected):
    values = np.array([[1.0, 3], [5, np.nan], [np.nan, np.nan]])
    weights = np.array([[3, 2], [3, 9], [9, 9]])

    def compute_mean(values, weights):
        mask = ~jnp.isnan(values)
        return nn.masked_mean(values, mask, weights=weights, denominator=denominator, axis_name="d")

    assert jax.vmap(compute_mean, axis_name="d")(values, weights).tolist() == [expected] * 3


@pytest.mark.parametrize("axis", [None, (0, 1), (0, 1, -1)])
def test_denominator_counts_rows_not_elements(axis):
    values = np.random.default_rng(0).normal(size=(2, 4, 5, 3))
    mask = np.arange(4) < np.array([[4], [1]])
    expected = values[mask].mean({None: None, (0, 1): 0, (0, 1, -1): (0, -1)}[axis])
    actual = jax.jit(lambda count: nn.masked_mean(values, mask, denominator=count, axis=axis))(10)
    np.testing.assert_allclose(actual, expected / 2, atol=1e-6)


def test_only_constant_denominator_weights_all_graph_sizes_equally():
    sizes = np.random.default_rng(0).lognormal(2.5, 0.7, 400).clip(1, 56).astype(int)
    batches = list(GraphLoader([{"num_nodes": size} for size in sizes], batch_size=4, shuffle=True))
    stacked_batches = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)

    def compute_graph_weights(denominator):
        """Returns the weight of each graph in the epoch loss, where uniform weights are 1."""

        def compute_epoch_loss(losses):
            def compute_batch_loss(batch):
                return nn.masked_mean(losses[batch.ids], batch.graph_mask, denominator=denominator)

            return jax.vmap(compute_batch_loss)(stacked_batches).mean()

        return len(sizes) * jax.grad(compute_epoch_loss)(jnp.zeros(len(sizes)))

    assert compute_graph_weights(None)[sizes > np.quantile(sizes, 0.95)].mean() > 1.2
    np.testing.assert_allclose(compute_graph_weights(len(sizes) / len(batches)), 1, rtol=1e-5)


def test_zero_padding_resets_fill_values_in_every_field():
    batch = collate([DIMER], BUDGET)
    filled = collate([DIMER], BUDGET, fill={"nodes": np.nan, "edges.kind": 5, "globals.cell": 1})
    assert_equal(nn.zero_padding(filled), batch)
    with pytest.raises(ValueError, match="does not start with the mask shape"):
        nn.masked_sum(np.ones(5), batch.node_mask)


def make_crystal(seed, periodic):
    rng = np.random.default_rng(seed)
    n_node = rng.integers(2, 7)
    graph = make_graph(n_node, 3 * n_node, seed)
    nodes = {"z": rng.integers(1, 9, n_node), "pos": graph.nodes["x"]}
    shift = rng.integers(-1, 2, (3 * n_node, 3), np.int8) * periodic
    cell = rng.normal(size=(1, 3, 3)).astype("f4")
    return graph._replace(nodes=nodes, edges=shift, globals=cell)


@pytest.mark.parametrize("periodic", [False, True])
def test_force_field_gradients_match_unpadded_gradients(periodic):
    def compute_loss(model, batch):
        graph = batch.graph
        lattice = {"shift": graph.edges, "cell": graph.globals} if periodic else {}
        energy, forces = model(batch, graph.nodes["z"], graph.nodes["pos"], **lattice)
        energy_loss = nn.masked_mean(energy**2, batch.graph_mask)
        return energy_loss + nn.masked_mean(forces**2, batch.node_mask)

    graphs = [make_crystal(seed, periodic) for seed in range(6)]
    model = models.ForceField(width=8, layers=1, rngs=nnx.Rngs(0))
    for batch in GraphLoader(graphs, batch_size=3, shuffle=True):
        assert check_padding(compute_loss, model, batch)
    graph = graphs[batch.ids[0]]
    positions = graph.nodes["pos"]
    offsets = graph.edges @ graph.globals[0]
    expected = positions[graph.receivers] - positions[graph.senders] + offsets
    actual = nn.edge_vectors(
        batch.graph.nodes["pos"], batch, shift=batch.graph.edges, cell=batch.graph.globals
    )
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-5)


def divide_by_node_count(weight, batch):
    sums = jax.ops.segment_sum(batch.graph.nodes[:, 0], batch.node_graph, len(batch.ids))
    return nn.masked_sum(weight * sums / batch.graph.n_node, batch.graph_mask)


@pytest.mark.parametrize(
    ("compute_loss", "cause"),
    [
        (make_force_loss(compute_unmasked_lengths), "Padding edges have length zero"),
        (compute_cell_loss, "divides by a zero feature or count of the padding graph"),
        (divide_by_node_count, "empty graph slot's node count"),
        (lambda weight, batch: (weight * batch.graph.nodes).mean(), "Padding nodes enter"),
        (lambda weight, batch: (weight + batch.graph.edges["kind"]).sum(), "Padding edges, or"),
        (
            lambda weight, batch: nn.pool(weight * batch.graph.nodes, batch).mean(),
            "Empty graph slots enter",
        ),
        (lambda weight, batch: weight / (batch.ids[0] * 1.0), "even without padding"),
    ],
)
def test_check_padding_reports_parameter_and_cause(compute_loss, cause):
    result = check_padding(
        lambda params, batch: compute_loss(params["a"]["w"], batch),
        {"a": {"w": 2.0}},
        collate([DIMER], BUDGET),
    )
    assert not result
    assert result.differing == ("a.w",)
    assert cause in result.cause
    assert "a.w" in str(result)


def sum_nodes(weight, batch):
    return nn.masked_sum(weight * batch.graph.nodes, batch.node_mask)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda weight, batch: sum_nodes(weight, batch) / batch.graph_mask.sum(),
        lambda weight, batch: sum_nodes(weight, batch) / batch.edge_mask.sum(),
        # Correct on any batch with non-padding graphs, since padding adds zero to the divisor.
        lambda weight, batch: sum_nodes(weight, batch) / batch.graph.nodes.sum(),
        # Only the gradient is NaN.
        lambda weight, batch: jnp.where(batch.node_mask.any(), weight / batch.node_mask.sum(), 0),
    ],
)
def test_check_padding_detects_non_finite_loss_on_padding_only_batch(compute_loss):
    result = check_padding(compute_loss, 2.0, collate([DIMER], BUDGET))
    assert not result
    assert (result.value_agrees, result.differing, result.filler_finite) == (True, (), False)
    assert "fewer examples than it has slots" in result.cause
    assert "all padding" in str(result)
    assert result.cause in str(result)


def test_check_padding_uses_highest_matmul_precision():
    precisions = set()

    def compute_loss(weight, batch):
        precisions.add(jax.config.jax_default_matmul_precision)
        return sum_nodes(weight, batch)

    with jax.default_matmul_precision("bfloat16"):
        assert check_padding(compute_loss, 2.0, collate([DIMER], BUDGET))
    assert precisions == {"highest"}


def test_check_padding_keeps_fill_values_and_does_not_mutate_batch():
    batch = collate([DIMER], BUDGET, fill={"globals.cell": np.eye(3)})
    expected = collate([DIMER], BUDGET, fill={"globals.cell": np.eye(3)})
    result = check_padding(compute_cell_loss, 8.0, batch)
    assert result
    assert result.filler_finite
    assert result.cause is None
    assert_equal(batch, expected)


def test_only_batch_norm_imports_flax():
    run_python("""
import sys
import jbatch
from jbatch import nn

graph = {"pos": [[0.0], [1.0]], "edge_index": [[0], [1]]}
batch = jbatch.collate([graph], jbatch.Budget(n_node=4, n_edge=3, n_graph=3))

def compute_loss(params, batch):
    lengths = nn.edge_lengths(params["w"] * batch.graph.nodes["pos"], batch)
    return nn.masked_mean(nn.pool(nn.sum_messages(lengths, batch), batch), batch.graph_mask)

assert jbatch.check_padding(compute_loss, {"w": 2.0}, batch)
assert "BatchNorm" in dir(nn) and not hasattr(nn, "LayerNorm")
assert "flax" not in sys.modules
from jbatch.nn import BatchNorm
assert issubclass(BatchNorm, sys.modules["flax.nnx"].Module)
""")


def test_check_padding_accepts_jraph_masks_and_does_not_mutate_model():
    def compute_jraph_loss(weight, batch):
        mask = jraph.get_node_padding_mask(batch.graph)
        return jnp.where(mask[:, None], weight + batch.graph.nodes, 0).sum()

    def compute_norm_loss(module, batch):
        return (module(batch.graph.nodes, batch.node_mask) ** 2).sum()

    assert check_padding(compute_jraph_loss, 2.0, collate([DIMER, DIMER], BUDGET))
    norm = nn.BatchNorm(1)
    assert check_padding(compute_norm_loss, norm, collate([DIMER], BUDGET))
    assert norm.mean[0] == 0


@pytest.mark.parametrize(
    "network",
    [
        jraph.GraphNetwork(
            lambda edges, sent, received, globals_: jnp.tanh(edges + sent * received + globals_),
            lambda nodes, sent, received, globals_: jnp.tanh(nodes + sent - received + globals_),
            lambda nodes, edges, globals_: nodes + edges + globals_,
        ),
        jraph.GraphConvolution(jnp.tanh, add_self_edges=True),
        jraph.GAT(
            jnp.tanh,
            lambda sent, received, edges: (sent * received + edges).sum(-1, keepdims=True),
            jnp.tanh,
        ),
    ],
)
def test_jraph_model_outputs_match_unpadded_outputs(network):
    graphs = [
        graph._replace(
            nodes=graph.nodes["x"],
            edges=graph.edges["kind"][:, None] / np.float32([9, 8, 7]),
            globals=graph.globals["y"][:, None],
        )
        for graph in make_random_graphs(5)
    ]
    unpadded = jax.jit(network)(jraph.batch_np(graphs))
    padded = jax.jit(network)(collate(graphs, Budget(n_node=60, n_edge=150, n_graph=8)).graph)
    for field in ("nodes", "edges", "globals"):
        expected = getattr(unpadded, field)
        np.testing.assert_allclose(getattr(padded, field)[: len(expected)], expected, atol=1e-5)
