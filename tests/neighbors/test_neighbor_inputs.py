"""The graph, feature and seed formats that `NeighborLoader` accepts, and its input validation."""

import pickle
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_equal
from neighbor_helpers import (
    GRAPH,
    LINKS,
    STORE,
    get_seed_field,
    make_heterogeneous_graph,
    make_skewed_graph,
    parametrize_samplers,
)

from jbatch import Budget, GraphLoader, GraphStore, NeighborLoader


def select_rows(tree, rows):
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def test_pytree_features_are_gathered_from_every_store_type(tmp_path):
    rng = np.random.default_rng(1)
    integers = rng.integers(0, 200, (300, 2), np.int32)
    floats = rng.normal(size=(300, 5, 9))
    nodes = (
        integers,
        {"half": floats.astype(ml_dtypes.bfloat16), "wide": floats, "flag": integers > 99},
    )
    graph = GRAPH._replace(nodes=nodes, edges=rng.integers(0, 999, 1500, np.int32))
    GraphStore.from_graphs(graph).save(tmp_path)
    int64_store = GraphStore.from_graphs(graph._replace(edges=graph.edges.astype(np.int64)))
    disk_store = GraphStore.open(tmp_path)
    zeros = jax.tree.map(np.zeros_like, graph)._replace(n_node=graph.n_node, n_edge=graph.n_edge)
    sliced_store = GraphStore.from_graphs([zeros, graph])[1:]
    for source in graph, disk_store, GraphStore.concat([int64_store, disk_store])[1:], sliced_store:
        loader = pickle.loads(pickle.dumps(NeighborLoader(source, [3, 3], batch_size=9)))
        batch = loader.epoch(0)[2]
        node_features = batch.graph.nodes["features"]
        node_ids = batch.graph.nodes["n_id"][batch.node_mask]
        assert_equal(select_rows(node_features, batch.node_mask), select_rows(nodes, node_ids))
        assert node_features[0].dtype == np.int32
        edges = batch.graph.edges
        assert_equal(edges["features"], np.where(batch.edge_mask, graph.edges[edges["e_id"]], 0))


def test_optional_axis_overridden_and_zero_width_fields_are_gathered():
    nodes = {"x": GRAPH.nodes["x"], "empty": np.zeros((300, 0)), "missing": np.full(300, np.nan)}
    graph = GRAPH._replace(nodes=nodes | {"weight": np.arange(1500.0)})
    options = {"optional": ["x", "missing"], "axes": {"weight": "n_edge"}}
    (batch,) = NeighborLoader(graph, [2], seeds=[1, 2], batch_size=2, **options)
    assert_equal(batch.present("x"), batch.node_mask)
    assert not batch.present("missing").any()
    assert batch.graph.nodes["empty"].shape[1:] == (0,)
    assert_equal(batch.extras["n_edge"]["weight"], batch.graph.edges["e_id"].clip(0) * 1.0)


@pytest.mark.parametrize("stack", [None, 3])
def test_fill_sets_padding_rows_and_leaves_other_values_unchanged(stack):
    fill = {"nodes.x": [1.0, np.inf, -2.5], "kind": -7, "y": 9.0}
    options = {"seeds": range(40), "batch_size": 6, "stack": stack}
    zero_padded_loader = NeighborLoader(STORE, [3, 2], **options)
    filled_loader = NeighborLoader(STORE, [3, 2], fill=fill, **options)
    for zero_padded, actual in zip(zero_padded_loader, filled_loader, strict=True):
        expected = jax.tree.map(np.array, zero_padded)
        assert not zero_padded.node_mask.all()
        expected.graph.nodes["x"][~zero_padded.node_mask] = fill["nodes.x"]
        expected.graph.edges["kind"][~zero_padded.edge_mask] = fill["kind"]
        expected.graph.globals["y"][~zero_padded.graph_mask] = fill["y"]
        assert_equal(actual, expected)


def test_fill_replaces_absent_field_as_in_graph_loader():
    graph = GRAPH._replace(nodes={"x": GRAPH.nodes["x"], "missing": np.full(300, np.nan)})
    store = GraphStore.from_graphs(graph, optional=["missing"])
    fill = {"missing": 4.5}
    (full_batch,) = GraphLoader(store, batch_size=1, fill=fill)
    (sampled_batch,) = NeighborLoader(store, [2], seeds=[1, 2], batch_size=2, fill=fill)
    assert (full_batch.graph.nodes["missing"] == 4.5).all()
    assert (sampled_batch.graph.nodes["missing"] == 4.5).all()


def test_loader_accepts_pyg_graph_and_torch_seeds():
    import torch
    from torch_geometric.data import Data

    edge_index = torch.tensor(np.stack([GRAPH.senders, GRAPH.receivers])).long()
    pyg_graph = Data(x=torch.tensor(GRAPH.nodes["x"]), edge_index=edge_index)
    (actual,) = NeighborLoader(pyg_graph, [3, 2], seeds=edge_index[:, :9].T, batch_size=9)
    (expected,) = NeighborLoader(STORE, [3, 2], seeds=LINKS[:9], batch_size=9, features=["x"])
    assert_equal((actual.graph[:4], actual.extras), (expected.graph[:4], expected.extras))


def test_corrupt_endpoint_raises():
    store = GraphStore.from_graphs(GRAPH)
    store.columns.data["senders"][7] = 300
    with pytest.raises(ValueError, match="Edge 7 of n_edge goes from node 300"):
        NeighborLoader(store, [2], batch_size=4)


def test_features_option_selects_fields():
    (without_features,) = NeighborLoader(STORE, [2], seeds=[1], batch_size=1, features=False)
    (with_x,) = NeighborLoader(STORE, [2], seeds=[1], batch_size=1, features=["x"])
    assert set(without_features.graph.nodes) == {"n_id", "is_seed", "hop"}
    assert set(with_x.graph.nodes) - {"x"} == {"n_id", "is_seed", "hop"}
    assert set(with_x.graph.edges) == {"e_id", "hop"}


def test_memory_mapped_store_allocates_under_12_bytes_per_edge(tmp_path):
    nodes = {"x": np.ones((70_000, 100), np.float32)}
    graph = make_skewed_graph(70_000, 700_000)._replace(nodes=nodes)
    GraphStore.from_graphs(graph).save(tmp_path)
    store = GraphStore.open([tmp_path, tmp_path])[1:]
    options = {"seeds": range(500), "batch_size": 8}
    # Compiles the kernels before allocations are traced.
    next(iter(NeighborLoader(GraphStore.open(tmp_path), [3, 3], **options)))
    tracemalloc.start()
    loaders = [NeighborLoader(store, [3, 3], **options) for _ in range(2)]
    assert all(next(iter(loader)).graph.nodes["x"][0].all() for loader in loaders)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 12 * 700_000


def test_seed_formats_yield_equal_batches():
    mask = np.arange(300) % 7 == 0
    labels = np.arange(300.0)
    ids = mask.nonzero()[0]
    expected = list(NeighborLoader(STORE, [2], seeds=ids, labels=labels[ids], batch_size=16))
    for seeds in ids.tolist(), ids.astype(">u2"), jax.numpy.array(ids), range(0, 300, 7), mask:
        seed_labels = labels if seeds is mask else labels[::7]
        loader = NeighborLoader(
            STORE, np.array([2]), seeds=seeds, labels=seed_labels, batch_size=16
        )
        assert_equal(list(loader), expected)
    assert_equal(get_seed_field(expected[0], "label"), ids[:16].astype(float))


@pytest.mark.parametrize("fanouts", [[2], [-1]])
@parametrize_samplers
def test_empty_seeds_yield_no_batches(loader_class, fanouts):
    loader = loader_class(STORE, fanouts, seeds=[], batch_size=4, shuffle=True)
    assert not list(loader)
    assert loader.predict(lambda batch: batch.graph.nodes["x"]).shape == (0, 3)
    assert loader.report().batches == (0,)


def test_graph_without_edges_yields_only_seeds():
    (batch,) = NeighborLoader({"num_nodes": 3}, [2], batch_size=4)
    assert batch.graph.nodes["n_id"][batch.node_mask].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [3, 300]}, "Seed 1 has the node id 300, which is out of range"),
        ({"seeds": [[0, -1]]}, "node id -1"),
        ({"seeds": [2**32]}, "out of range"),
        ({"seeds": [0.5]}, "must be integers"),
        ({"seeds": [True]}, "mask of shape"),
        ({"seeds": LINKS.T}, "transpose"),
        ({"seeds": {"user": [0]}}, "no types"),
        ({"labels": [1, 2]}, "a row for each of 300"),
        ({"seeds": [0], "labels": [2**40]}, "would wrap"),
        ({"negatives": 1}, "is for links"),
        ({"fanouts": [-2]}, "at least -1"),
        ({"fanouts": 5}, "a number for each hop"),
        ({"features": ["z"]}, "unknown field 'z'"),
        ({"fill": {"z": 1}}, "fill= names an unknown field 'z'"),
        ({"fill": {"senders": 0}}, "must point at padding"),
        ({"fill": {"kind": 1}, "features": ["x"]}, "edges.kind, which features= does not select"),
        ({"graph": [GRAPH, GRAPH]}, "one graph, but got 2"),
        ({"graph": GRAPH._replace(nodes={"hop": np.ones(300)})}, "a field 'hop'"),
        ({"graph": GRAPH, "index_fields": {"kind": "n_node"}}, "edges.kind refers to rows"),
        (
            {
                "graph": GRAPH._replace(nodes={"distance": np.ones((300, 300), np.float32)}),
                "axes": {"distance": ("n_node", "n_node")},
            },
            "distance refers to rows of n_node",
        ),
        ({"graph": make_heterogeneous_graph()}, "must have exactly one type"),
        (
            {"graph": make_heterogeneous_graph(), "fanouts": {"user__buys__item": [1]}},
            "is missing the edge types",
        ),
        ({"budget": Budget(n_graph=2, n_node=4, n_edge=9)}, "Use n_node >= 5"),
        ({"budget": Budget(n_graph=2, n_node=40)}, "needs the axes"),
        (
            {"budget": Budget(n_graph=2, n_node=200, n_edge=50), "fanouts": [-1]},
            r"Seed 0 alone needs \d+ rows on n_edge",
        ),
        ({"seeds": np.arange(300) % 2}, "astype"),
        ({"drop_last": True}, "Unknown options"),
    ],
)
def test_constructor_rejects_invalid_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NeighborLoader(**{"graph": STORE, "fanouts": [2], "batch_size": 4} | options)
