"""Bucketing by graph size, dense arrays and the graph transformer."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    assert_equal,
    assert_obeys_jraph,
    get_real_ids,
    get_signature,
    make_graph,
    make_random_graphs,
)
from jax.sharding import Mesh

import jbatch
from jbatch import Budget, GraphLoader, GraphStore, nn

NODE_COUNTS = np.append(np.random.default_rng(0).lognormal(1.8, 0.6, 150).astype(int), [60, 90])
GRAPHS = [make_graph(n_node, 2 * n_node, seed) for seed, n_node in enumerate(NODE_COUNTS)]
STORE = GraphStore.from_graphs(GRAPHS)
SMALL_GRAPHS = make_random_graphs(7, seed=3)
BUDGET = Budget(n_node=80, n_edge=200, n_graph=10)


def make_bucketed_loader(store=STORE, **options):
    return GraphLoader(store, **{"batch_size": 8, "n_buckets": 4, "shuffle": True} | options)


def remove_max_nodes(budget):
    return Budget({axis: length for axis, length in budget.items() if axis != "max_nodes"})


def assert_within_max_nodes(batches):
    for batch in batches:
        assert (np.asarray(batch.graph.n_node) * batch.graph_mask).max() <= batch.max_nodes


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_graph_appears_once_in_smallest_fitting_bucket(shuffle):
    loader = make_bucketed_loader(shuffle=shuffle)
    budgets = {budget.max_nodes: budget for budget in loader.budgets}
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert sorted(get_real_ids(batches)) == list(range(len(STORE)))
        assert len(set(map(get_signature, batches))) == len(budgets) == 4
        for batch in batches:
            assert_obeys_jraph(batch, GRAPHS, remove_max_nodes(budgets[batch.max_nodes]))
            for graph_id in get_real_ids([batch]):
                expected_width = min(width for width in budgets if width >= NODE_COUNTS[graph_id])
                assert batch.max_nodes == expected_width
    assert loader.budget == budgets[90]


def test_shuffle_interleaves_buckets():
    first_order = [batch.max_nodes for batch in make_bucketed_loader().epoch(0)]
    second_order = [batch.max_nodes for batch in make_bucketed_loader().epoch(1)]
    assert first_order != second_order
    assert sorted(first_order) == sorted(second_order) != first_order


@pytest.mark.parametrize("n_buckets", [1, 2, 3])
def test_bucket_widths_minimize_pair_slots(n_buckets):
    def count_pair_slots(widths):
        graph_counts = np.bincount(np.searchsorted(widths, NODE_COUNTS))
        batch_counts = -(-graph_counts // 8)
        graph_slots = -(-graph_counts // batch_counts) + 1
        return (batch_counts * graph_slots * np.square(widths)).sum()

    candidates = itertools.combinations(np.unique(NODE_COUNTS.clip(1))[:-1], n_buckets - 1)
    minimum_slots = min(count_pair_slots([*widths, 90]) for widths in candidates)
    loader = make_bucketed_loader(n_buckets=n_buckets)
    assert sum(batch.mask(("n_node", "n_node")).size for batch in loader) == minimum_slots
    report = loader.report()
    assert report.pair_fill == pytest.approx((NODE_COUNTS**2).sum() / minimum_slots)
    assert f"{report.pair_fill:.1%} of the pairs" in repr(report)


@pytest.mark.parametrize("sizes", [[0], [0, 0, 3], [5] * 20, range(1, 700)])
def test_bucketing_handles_degenerate_size_distributions(sizes):
    loader = make_bucketed_loader(GraphStore.from_graphs({"num_nodes": size} for size in sizes))
    assert sorted(get_real_ids(loader)) == list(range(len(sizes)))
    assert_within_max_nodes(loader)


@pytest.mark.parametrize(("device_count", "stack"), [(1, None), (4, None), (2, 3)])
def test_bucketed_loader_resumes_and_predicts_with_sharding_and_stack(device_count, stack):
    def make_loader(device_count):
        mesh = Mesh(np.array(jax.devices("cpu")[:device_count]), ("data",))
        return make_bucketed_loader(sharding=mesh if device_count > 1 else None, stack=stack)

    loader = make_loader(device_count)
    batches = []
    states = []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.get_state())))
    assert sorted(get_real_ids(batches)) == list(range(len(STORE)))
    assert_within_max_nodes(batches)
    resumed_loader = make_loader(device_count)
    resharded_loader = make_loader(3)
    for consumed_count, state in enumerate(states[:-1], 1):
        remaining_ids = get_real_ids(batches[consumed_count:])
        resumed_loader.set_state(state)
        assert get_real_ids(resumed_loader) == remaining_ids
        resharded_loader.set_state(state)
        assert sorted(get_real_ids(resharded_loader)) == sorted(remaining_ids)
    predictions = loader.predict(lambda batch: batch.graph.nodes["x"], per="node")
    np.testing.assert_array_equal(predictions, STORE.field("x"))
    with pytest.raises(ValueError, match="another budget"):
        make_bucketed_loader(n_buckets=3).set_state(states[0])


def test_graphs_are_promoted_to_wider_bucket_only_if_they_fit():
    store = GraphStore.from_graphs([make_graph(3, 5)] * 20 + [make_graph(3, 30), make_graph(9, 1)])
    narrow_budget = Budget(n_node=13, n_edge=90, n_graph=5, max_nodes=3)
    wide_budget = Budget(n_node=10, n_edge=6, n_graph=2, max_nodes=9)
    loader = GraphLoader(store, [wide_budget, narrow_budget], stack=4, oversize="separate")
    assert sorted(get_real_ids(loader)) == list(range(22))


def test_evaluation_loader_reuses_training_budgets():
    train_loader = make_bucketed_loader(STORE[:-1])
    test_store = STORE[[0, 1, 150, 151]]
    with pytest.raises(ValueError, match="Graph 3 has 90 nodes, but max_nodes=60"):
        GraphLoader(test_store, train_loader.budgets)
    for shuffle in (False, True):
        loader = GraphLoader(test_store, train_loader.budgets, oversize="skip", shuffle=shuffle)
        assert loader.skipped.tolist() == [3]
        assert sorted(get_real_ids(loader)) == [0, 1, 2]
        assert set(map(get_signature, loader)) <= set(map(get_signature, train_loader))
    loader = GraphLoader(test_store, train_loader.budgets, oversize="separate")
    assert loader.budgets[:-1] == train_loader.budgets
    assert loader.budgets[-1].max_nodes == 90
    predictions = loader.predict(lambda batch: batch.graph.globals["y"])
    np.testing.assert_array_equal(predictions, test_store.field("y"))


@pytest.mark.parametrize("shuffle", [False, True])
def test_bucketed_loader_samples_in_proportion_to_weights(shuffle):
    weights = np.where(NODE_COUNTS > 20, 0, 1 + np.arange(len(GRAPHS)) % 3)
    loader = make_bucketed_loader(weights=weights, epoch_size=weights.sum(), shuffle=shuffle)
    np.testing.assert_array_equal(np.bincount(get_real_ids(loader), minlength=len(GRAPHS)), weights)
    np.testing.assert_array_equal(loader.predict(lambda batch: batch.ids), range(len(GRAPHS)))
    subset_loader = GraphLoader(STORE[:3], loader.budgets, epoch_size=7, shuffle=shuffle)
    assert len(get_real_ids(subset_loader)) == 7


def append_nodes(graph, node_count):
    features = np.vstack([graph.nodes["x"], np.ones((node_count, 3), np.float32)])
    return graph._replace(nodes={"x": features}, n_node=graph.n_node + node_count)


def test_fitted_max_nodes_includes_nodes_added_by_transform():
    def append_node(graph, rng):
        return append_nodes(graph, 1)

    loader = make_bucketed_loader(transform=append_node)
    assert loader.budget.max_nodes == 91
    assert sum(batch.node_mask.sum() for batch in loader) == (NODE_COUNTS + 1).sum()
    with pytest.raises(ValueError, match="has 91 nodes, but max_nodes=90"):
        GraphLoader(STORE, make_bucketed_loader().budgets, transform=append_node)


def test_headroom_increases_bucket_widths():
    def append_random_nodes(graph, rng):
        return append_nodes(graph, rng.integers(graph.n_node[0] // 4 + 1))

    loader = make_bucketed_loader(transform=append_random_nodes, headroom=0.2)
    for _ in range(3):
        batches = list(loader)
        assert sorted(get_real_ids(batches)) == list(range(len(STORE)))
        assert_within_max_nodes(batches)


def test_zipped_stores_share_max_nodes():
    stores = (STORE, STORE[::-1])
    loader = make_bucketed_loader(stores)
    explicit_budget_loader = GraphLoader(stores, loader.budgets, shuffle=True)
    batches = list(loader)
    assert_equal(list(explicit_budget_loader), batches)
    assert_within_max_nodes(itertools.chain(*batches))
    assert loader.budget[0].max_nodes == 90


def test_graph_exceeding_max_nodes_is_never_truncated():
    budget = Budget(BUDGET, max_nodes=4)
    graphs = [make_graph(4), make_graph(5)]
    for make_batches in (
        lambda: GraphLoader(graphs, budget),
        lambda: jbatch.collate(graphs, budget),
        lambda: jbatch.StaticCollater(graphs, budget)(graphs),
        lambda: jbatch.BudgetSampler(GraphStore.from_graphs(graphs).sizes, budget),
        lambda: list(jbatch.GraphStream(graphs, budget)),
    ):
        with pytest.raises(ValueError, match="Graph 1 has 5 nodes, but max_nodes=4"):
            make_batches()
    assert get_real_ids(jbatch.GraphStream(graphs, budget, oversize="skip")) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": BUDGET}, "without n_buckets"),
        ({"exact": True}, "exact=True cannot hold"),
        ({"n_buckets": 0}, "n_buckets must be at least 1"),
        ({"n_buckets": None, "budget": [BUDGET, Budget(BUDGET, max_nodes=9)]}, "all budgets have"),
    ],
)
def test_invalid_bucket_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_bucketed_loader(**options)


@pytest.mark.parametrize("maybe_jit", [lambda function: function, jax.jit])
def test_dense_arrays_match_pyg(maybe_jit):
    import torch
    from torch_geometric.utils import to_dense_adj, to_dense_batch

    def convert_batch(batch):
        dense, mask = nn.to_dense(batch.graph.nodes["x"], batch)
        dense_edges = nn.to_dense_adjacency(batch, batch.graph.edges["kind"][:, None])
        return dense, mask, nn.to_dense_adjacency(batch), dense_edges, nn.from_dense(dense, batch)

    budget = Budget(BUDGET, max_nodes=13)
    batch = jbatch.collate(SMALL_GRAPHS, budget, fill={"x": np.nan, "kind": 7})
    node_counts = torch.tensor([len(graph.nodes["x"]) for graph in SMALL_GRAPHS])
    graph_indices = torch.arange(len(SMALL_GRAPHS)).repeat_interleave(node_counts)
    endpoints = np.array([batch.graph.senders, batch.graph.receivers])
    edge_index = torch.tensor(endpoints[:, batch.edge_mask]).long()
    node_features = torch.tensor(batch.graph.nodes["x"][batch.node_mask])
    edge_features = torch.tensor(batch.graph.edges["kind"][batch.edge_mask, None])
    shape_options = {"max_num_nodes": 13, "batch_size": 10}
    expected = (
        *to_dense_batch(node_features, graph_indices, **shape_options),
        to_dense_adj(edge_index, graph_indices, **shape_options),
        to_dense_adj(edge_index, graph_indices, edge_features, **shape_options),
        np.nan_to_num(batch.graph.nodes["x"]),
    )
    assert_equal(maybe_jit(convert_batch)(batch), tuple(map(np.asarray, expected)))


def test_insufficient_max_nodes_raises_or_returns_nan_under_jit():
    batch = jbatch.collate([make_graph(2), make_graph(4)], BUDGET)
    for convert_batch in (
        lambda batch: nn.to_dense(batch.graph.nodes["x"], batch, max_nodes=3)[0],
        lambda batch: nn.to_dense_adjacency(batch, max_nodes=3),
        lambda batch: nn.from_dense(jnp.ones((10, 3)), batch)[1:3],
    ):
        with pytest.raises(ValueError, match="Graph 1 has 4 nodes, but the dense width is 3"):
            convert_batch(batch)
        jit_output = jax.jit(convert_batch)(batch)
        assert np.isfinite(jit_output[0]).all()
        assert np.isnan(jit_output[1]).all()
    with pytest.raises(TypeError, match="which int32 cannot hold"):
        jax.jit(lambda batch: nn.to_dense(batch.node_graph, batch, max_nodes=3))(batch)
    with pytest.raises(ValueError, match="no dense width"):
        nn.to_dense(batch.node_graph, batch)


@pytest.mark.parametrize("max_nodes", [11, 16])
def test_transformer_ignores_padding_and_other_graphs(max_nodes):
    rng = np.random.default_rng(0)
    store = GraphStore.from_graphs([*SMALL_GRAPHS, make_graph(11)])
    pairs = [rng.normal(size=(size, size, 2)).astype(np.float32) for size in store.sizes["n_node"]]
    store = store.with_fields({"nodes.d": pairs}, axes={"d": ("n_node", "n_node")})
    budget = Budget(BUDGET, max_nodes=max_nodes)
    model = jbatch.models.GraphTransformer(
        3, 1, edge_features=1, pair_features=2, width=8, layers=1, rngs=nnx.Rngs(0)
    )

    @nnx.jit
    def apply_model(model, batch):
        graph = batch.graph
        return model(batch, graph.nodes["x"], graph.edges["kind"][:, None] / 8, batch.pairs["d"])

    def compute_loss(model, batch):
        return nn.masked_mean(apply_model(model, batch) ** 2, batch.graph_mask)

    batch = jbatch.collate(store, budget, fill={"d": np.nan})
    assert jbatch.check_padding(compute_loss, model, batch)
    single_graph_batches = [jbatch.collate([graph], budget, fill={"d": 3}) for graph in store]
    expected = [apply_model(model, batch)[0] for batch in single_graph_batches]
    np.testing.assert_allclose(apply_model(model, batch)[:8], expected, atol=1e-5)


def test_check_padding_detects_unmasked_attention_when_graph_fills_max_nodes():
    def compute_loss(weight, batch):
        dense, mask = nn.to_dense(batch.graph.nodes["x"][:, 0] * weight, batch)
        return nn.masked_sum(jax.nn.softmax(dense) * dense, mask)

    batch = jbatch.collate(SMALL_GRAPHS[:1], Budget(BUDGET, max_nodes=9))
    result = jbatch.check_padding(compute_loss, 1.0, batch)
    assert len(SMALL_GRAPHS[0].nodes["x"]) == 9
    assert not result
    assert "mask of to_dense" in result.cause
