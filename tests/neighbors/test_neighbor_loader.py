"""Neighbor sampling on homogeneous graphs: fanouts, budgets, links, devices and resuming."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_equal, get_signature
from neighbor_helpers import (
    GRAPH,
    LINKS,
    STORE,
    DeviceSamplingLoader,
    assert_uniform,
    assert_valid_sample,
    collect_seed_ids,
    get_seed_field,
    make_skewed_graph,
    parametrize_samplers,
)

import jbatch
from jbatch import Budget, GraphStore, NeighborLoader
from jbatch._src.neighbors.adjacency import Adjacency


def make_bipartite_graph(receiver_count, in_degree):
    """Returns a graph with an edge from each of the last `in_degree` nodes to each other node."""
    senders = np.tile(receiver_count + np.arange(in_degree), receiver_count)
    receivers = np.arange(receiver_count).repeat(in_degree)
    return {"num_nodes": receiver_count + in_degree, "edge_index": np.array([senders, receivers])}


@pytest.mark.parametrize(
    ("loader_class", "fanouts"),
    [
        *product([NeighborLoader], [[3], [4, 2, 2], [-1, -1], [-1, 2], [2, -1], [70], []]),
        *product([DeviceSamplingLoader], [[4, 2, 2], [-1, 2], [70], []]),
    ],
)
def test_epoch_yields_valid_subgraphs_with_each_seed_once(loader_class, fanouts):
    seeds = np.r_[0:300:3, 299, 0, 0]
    loader = loader_class(STORE, fanouts, seeds=seeds, batch_size=16, shuffle=True)
    first_epoch = list(loader)
    second_epoch = list(loader)
    assert len(first_epoch) == len(second_epoch) == len(loader)
    assert loader.overflows == 0
    first_order = collect_seed_ids(first_epoch)
    second_order = collect_seed_ids(second_epoch)
    assert sorted(first_order) == sorted(second_order) == list(range(len(seeds)))
    assert first_order != second_order
    assert len(set(map(get_signature, first_epoch + second_epoch))) == 1
    for batch in first_epoch:
        assert_valid_sample(batch, fanouts)
        seed_node_ids = batch.graph.nodes["n_id"][get_seed_field(batch, "index")]
        assert_equal(seed_node_ids, seeds[get_seed_field(batch)])


@pytest.mark.parametrize(
    ("loader_class", "in_degree", "fanout", "excluded_count"),
    [
        (NeighborLoader, 6, 3, 0),
        (NeighborLoader, 6, 3, 1),
        (NeighborLoader, 40, 30, 0),
        (DeviceSamplingLoader, 6, 3, 0),
        (DeviceSamplingLoader, 40, 30, 0),
    ],
)
def test_neighbors_are_sampled_uniformly(loader_class, in_degree, fanout, excluded_count):
    seeds = [[1000, receiver] for receiver in range(1000)] if excluded_count else range(1000)
    graph = make_bipartite_graph(1000, in_degree)
    loader = loader_class(graph, [fanout], seeds=seeds, batch_size=100)
    neighbor_counts = Counter()
    pair_counts = Counter()
    for _ in range(3):
        for batch in loader:
            neighbor_indices = batch.graph.edges["e_id"][batch.edge_mask] % in_degree
            for sample in neighbor_indices.reshape(-1, fanout).tolist():
                neighbor_counts.update(sample)
                pair_counts.update(combinations(sorted(sample), 2))
    candidate_count = in_degree - excluded_count
    assert_uniform(neighbor_counts, candidate_count)
    assert_uniform(pair_counts, candidate_count * (candidate_count - 1) // 2)


@pytest.mark.parametrize(
    ("loader_class", "options"),
    [
        (NeighborLoader, {}),
        (NeighborLoader, {"stack": 2}),
        (NeighborLoader, {"sharding": "mesh"}),
        (DeviceSamplingLoader, {"sharding": "mesh"}),
    ],
)
def test_full_fanout_matches_full_graph_inference(loader_class, options):
    model = jbatch.models.GraphSAGE(3, 4, rngs=nnx.Rngs(0))
    mean_adjacency = np.zeros((300, 300))
    np.add.at(mean_adjacency, (GRAPH.receivers, GRAPH.senders), 1)
    mean_adjacency /= mean_adjacency.sum(axis=1, keepdims=True).clip(1)
    embeddings = GRAPH.nodes["x"]
    for depth, (self_layer, neighbor_layer) in enumerate(
        zip(model.self_layers, model.neighbor_layers, strict=True)
    ):
        inputs = np.maximum(embeddings, 0) if depth else embeddings
        embeddings = np.asarray(self_layer(inputs) + mean_adjacency @ neighbor_layer(inputs))

    def apply_model(batch):
        outputs = model(batch, batch.graph.nodes["x"])
        return outputs, outputs[batch.extras["n_seed"]["index"]]

    if "sharding" in options:
        options = {"sharding": jax.sharding.Mesh(jax.devices("cpu"), ("data",))}
    seeds = np.r_[299:0:-7, 5, 5, 0]
    loader = loader_class(STORE, [-1, -1], seeds=seeds, batch_size=8, shuffle=True, **options)
    for actual in loader.predict(jax.jit(jax.vmap(apply_model) if options else apply_model)):
        np.testing.assert_allclose(actual, embeddings[seeds], atol=1e-5)


@parametrize_samplers
def test_overflow_subsamples_last_hop_and_is_counted(loader_class):
    budget = Budget(n_node=200, n_edge=150, n_graph=2)
    loader = loader_class(STORE, [3, 4], batch_size=20, shuffle=True, budget=budget)
    fitted_loader = loader_class(STORE, [3, 4], batch_size=20, shuffle=True)
    batches = list(loader)
    assert sorted(collect_seed_ids(batches)) == list(range(300))
    expected_overflows = sum(batch.graph.n_edge[0] > 150 for batch in fitted_loader)
    assert 0 < expected_overflows == loader.overflows
    for batch in batches:
        assert_valid_sample(batch, [3, 4], subsampled_hops=[1])
        assert batch.graph.n_edge[0] > 100
    minimal_budget = Budget(budget, n_node=21, n_edge=1)
    minimal_loader = loader_class(STORE, [3, 4], batch_size=20, budget=minimal_budget)
    assert collect_seed_ids(minimal_loader) == list(range(300))


@pytest.mark.parametrize(
    ("fanouts", "options"),
    [([-1], {}), ([-1, 2], {}), ([-1], {"seeds": LINKS, "negatives": 2, "exclude_links": False})],
)
def test_full_fanout_reduces_seeds_per_batch_with_constant_epoch_length(fanouts, options):
    budget = Budget(n_node=290, n_edge=400, n_graph=2)
    loader = NeighborLoader(STORE, fanouts, batch_size=100, shuffle=True, budget=budget, **options)
    seed_count = len(options.get("seeds", range(300)))
    assert len(loader) > -(-seed_count // 100)
    seed_orders = set()
    for _ in range(12):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert sorted(collect_seed_ids(batches)) == list(range(seed_count))
        seed_orders.add(tuple(collect_seed_ids(batches)))
    assert len(seed_orders) == 12
    for batch in batches:
        assert_valid_sample(batch, fanouts, subsampled_hops=[1] if len(fanouts) > 1 else [])


def test_fitted_budget_covers_rare_high_degree_node():
    edge_index = np.array([np.r_[:3000], np.full(3000, 1777)])
    loader = NeighborLoader({"num_nodes": 3000, "edge_index": edge_index}, [-1], batch_size=2)
    assert sum(batch.graph.n_edge[0] for batch in loader) == 3000


@pytest.mark.parametrize("fanouts", [[3, 2], [-1]])
@pytest.mark.parametrize("exclude_links", [True, False])
def test_link_seeds_have_negatives_and_follow_exclude_links(fanouts, exclude_links):
    options = {"labels": np.arange(90) + 1, "negatives": 3, "exclude_links": exclude_links}
    loader = NeighborLoader(STORE, fanouts, seeds=LINKS, batch_size=16, shuffle=True, **options)
    for batch in loader:
        seed_ids = get_seed_field(batch)
        node_pairs = batch.graph.nodes["n_id"][get_seed_field(batch, "index")]
        assert_equal(node_pairs[:, 0], LINKS[seed_ids])
        assert (node_pairs[:, :, 0] == LINKS[seed_ids, :1]).all()
        expected_labels = np.c_[seed_ids + 1, np.zeros((len(seed_ids), 3), int)]
        assert_equal(get_seed_field(batch, "label"), expected_labels)
        seed_links = set(map(tuple, LINKS[seed_ids].tolist()))
        seed_links |= {(receiver, sender) for sender, receiver in seed_links}
        assert_valid_sample(batch, fanouts, excluded_links=seed_links if exclude_links else ())
    predicted_pairs = loader.predict(
        lambda batch: batch.graph.nodes["n_id"][batch.extras["n_seed"]["index"]]
    )
    assert_equal(predicted_pairs[:, 0], LINKS)


def test_negatives_are_uniform_and_resampled_each_epoch():
    def get_negative_ids(batch):
        return batch.graph.nodes["n_id"][get_seed_field(batch, "index")][:, 1:, 1]

    graph = make_bipartite_graph(10, 10)
    loader = NeighborLoader(graph, [1], seeds=[[10, 0]] * 50, negatives=40, batch_size=50)
    (first_batch,) = loader
    (second_batch,) = loader
    first_negatives = get_negative_ids(first_batch)
    assert first_negatives.min() == 11  # The sender, 10, has an edge to each of the nodes 0 to 9.
    assert_uniform(Counter(first_negatives.ravel().tolist()), 9)
    assert (first_negatives != get_negative_ids(second_batch)).mean() > 0.85
    assert get_seed_field(first_batch, "label")[0].tolist() == [1] + [0] * 40


@pytest.mark.parametrize(
    ("loader_class", "options"),
    [
        (NeighborLoader, {}),
        (NeighborLoader, {"seeds": LINKS[:80], "negatives": 2}),
        (DeviceSamplingLoader, {}),
    ],
)
def test_sampling_is_deterministic_across_devices_threads_and_resume(loader_class, options):
    options = {"seeds": range(80), "batch_size": 10, "shuffle": True, "seed": 5} | options
    loader = loader_class(STORE, [3, 2], **options)
    expected = list(loader.epoch(1))
    assert_equal(list(loader_class(GRAPH, [3, 2], prefetch=2, **options).epoch(1)), expected)
    with ThreadPoolExecutor(4) as executor:
        threaded_batches = list(executor.map(loader.epoch(1).__getitem__, [*range(8)] * 20))
    assert_equal(threaded_batches, expected * 20)

    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    (step,) = loader_class(STORE, [3, 2], sharding=mesh, stack=2, **options).epoch(1)
    expected_step = jax.tree.map(
        lambda *leaves: np.stack(leaves).reshape(2, 4, *leaves[0].shape), *expected
    )
    assert_equal(jax.tree.map(np.asarray, step), expected_step)

    list(loader)  # Advances to epoch 1.
    for consumed_count, _ in enumerate(loader, 1):
        resumed_loader = loader_class(STORE, [3, 2], **options)
        resumed_loader.set_state(json.loads(json.dumps(loader.get_state())))
        assert_equal(list(resumed_loader), expected[consumed_count:] or list(loader.epoch(2)))
    with pytest.raises(ValueError, match="Cannot resume"):
        loader_class(STORE, [2, 3], budget=loader.budget, **options).set_state(loader.get_state())


@parametrize_samplers
def test_splitting_batch_preserves_sampled_neighbors(loader_class):
    (unsplit,) = loader_class(STORE, [2], seeds=[0, 1, 2], batch_size=3)
    (split,) = loader_class(STORE, [2], seeds=[0, 1, 2], batch_size=3, stack=4)
    assert split.ids.tolist() == [[0, -1]] * 3 + [[-1, -1]]
    assert_equal(
        unsplit.graph.edges["e_id"][unsplit.edge_mask], split.graph.edges["e_id"][split.edge_mask]
    )


def test_lookup_tables_reset_before_base_offset_overflows():
    store = GraphStore.from_graphs(GRAPH)
    loader = NeighborLoader(store, [3, 3], batch_size=30)
    expected = list(loader.epoch(0))
    with Adjacency.from_columns(store.columns).acquire_row_tables(1) as (_, base_offset):
        pass
    with Adjacency.from_columns(store.columns).acquire_row_tables(2**31 - base_offset - 600):
        pass
    assert_equal(list(loader.epoch(0)), expected)


@parametrize_samplers
def test_report_fill_matches_batch_masks(loader_class):
    graph = make_skewed_graph(20_000, 200_000)
    loader = loader_class(graph, [8, 4], batch_size=1000, shuffle=True)
    report = loader.report()
    batches = list(loader)
    for axis in "n_node", "n_edge", "n_seed":
        assert report.fill[axis] == pytest.approx(np.mean([batch.mask(axis) for batch in batches]))
        assert report.fill[axis] > 0.9
    assert "n_seed" in str(report)
    assert loader.mean_rows() == 1000


def test_report_counts_subsampled_batches():
    budget = NeighborLoader(STORE, [1, 1], batch_size=16).budget
    loader = NeighborLoader(STORE, [50, 50], batch_size=16, budget=budget)
    list(loader)
    assert loader.overflows > 0
    assert f"to fit: {loader.overflows}." in str(loader.report())


def test_graphsage_ignores_padding():
    model = jbatch.models.GraphSAGE(3, 4, rngs=nnx.Rngs(0))

    def compute_loss(model, batch):
        seed_outputs = model(batch, batch.graph.nodes["x"])[batch.extras["n_seed"]["index"]]
        return jbatch.nn.masked_mean(seed_outputs**2, batch.mask("n_seed"))

    (batch,) = NeighborLoader(STORE, [3, 3], seeds=[4, 9, 200], batch_size=5)
    assert jbatch.check_padding(compute_loss, model, batch)
    assert batch.real_graphs()[0].nodes["n_id"][:3].tolist() == [4, 9, 200]
