"""Fields with a value per pair of nodes."""

import json
import pickle
from itertools import product

import jax
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids

import jbatch
from jbatch import Budget, GraphLoader, GraphStore, nn

PAIR_AXES = ("n_node", "n_node")
FIELD_AXES = {"hops": PAIR_AXES, "offset": PAIR_AXES}
NODE_COUNTS = [3, 1, 0, 5, 2, 5, 4]
BUDGET = Budget(n_node=25, n_edge=1, n_graph=8, max_nodes=6)


def make_pair_graph(n_node, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.normal(size=n_node).astype(np.float32),
        "hops": rng.integers(1, 200, (n_node, n_node), np.int32),
        "offset": rng.normal(size=(n_node, n_node, 2)).astype(np.float32),
    }


GRAPHS = [make_pair_graph(n_node, seed) for seed, n_node in enumerate(NODE_COUNTS)]
MESH = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
STORE = GraphStore.from_graphs(GRAPHS, axes=FIELD_AXES)


def assert_batches_match(batches, graphs=GRAPHS, fill=0):
    """Asserts that each graph occurs once, with pairs in `[:n_node, :n_node]`, then `fill`."""
    batches = list(batches)
    assert sorted(get_real_ids(batches)) == list(range(len(graphs)))
    for batch, name in product(batches, FIELD_AXES):
        actual = np.asarray(batch.pairs[name])
        feature_shape = GRAPHS[0][name].shape[2:]
        padded_shape = (*batch.ids.shape, batch.max_nodes, batch.max_nodes, *feature_shape)
        expected = np.full(padded_shape, float(fill))
        for batch_index, graph_id in np.ndenumerate(batch.ids):
            if graph_id >= 0 and name in graphs[graph_id]:
                n_node = len(graphs[graph_id]["x"])
                expected[batch_index][:n_node, :n_node] = graphs[graph_id][name]
        np.testing.assert_array_equal(actual, expected)


def assert_store_matches(store, graphs=GRAPHS):
    for actual, expected in zip(store, graphs, strict=True):
        for name in FIELD_AXES:
            np.testing.assert_array_equal(
                actual.nodes[name], expected.get(name), strict=name in expected
            )
    assert_batches_match(GraphLoader(store, batch_size=3, n_buckets=2, shuffle=True), graphs)


class LazyDataset:
    def __len__(self):
        return len(GRAPHS)

    def __getitem__(self, index):
        return GRAPHS[index]


def test_every_entry_point_batches_pair_fields():
    small_budget = Budget(BUDGET, n_node=9)
    for graphs, options in ((GRAPHS, {"axes": FIELD_AXES}), (list(STORE), {})):
        for _ in range(2):  # The second call may use the cached fast path.
            assert_batches_match([jbatch.collate(graphs, BUDGET, **options)])
        assert_batches_match(jbatch.GraphStream(iter(graphs), small_budget, lookahead=4, **options))
        assert_batches_match(GraphLoader(graphs, small_budget, stack=2, **options))
    assert_batches_match([jbatch.StaticCollater(STORE, BUDGET)(list(STORE)).data])
    assert_batches_match(GraphLoader(STORE, batch_size=3))
    assert_batches_match(GraphLoader(LazyDataset(), small_budget, axes=FIELD_AXES))
    assert_batches_match(GraphLoader(STORE, small_budget, transform=lambda graph, rng: graph))
    assert_batches_match(GraphLoader(STORE, small_budget, sharding=MESH))
    assert_batches_match(GraphLoader(STORE, small_budget, fill={"hops": -1, "offset": -1}), fill=-1)


def test_pair_fields_accept_lists_arrays_and_tensors():
    import torch
    from torch_geometric.data import Data

    for convert_array in (np.ndarray.tolist, np.asfortranarray, jax.numpy.asarray, torch.tensor):
        graphs = [jax.tree.map(convert_array, graph) for graph in GRAPHS]
        assert_batches_match([jbatch.collate(graphs, BUDGET, axes=FIELD_AXES)])
    pyg_graphs = [Data(**graph) for graph in graphs]
    assert_store_matches(GraphStore.from_graphs(pyg_graphs, axes=FIELD_AXES))


def test_store_operations_round_trip_pair_fields(tmp_path):
    assert_store_matches(STORE)
    assert_store_matches(STORE[[5, 0, 3]], [GRAPHS[5], GRAPHS[0], GRAPHS[3]])
    assert_store_matches(GraphStore.from_graphs(pickle.loads(pickle.dumps(list(STORE)))))
    unannotated_graphs = jax.tree.map(np.array, list(STORE))
    assert_store_matches(GraphStore.from_graphs(unannotated_graphs, **STORE.declarations))
    assert_store_matches(GraphStore.from_graphs([jbatch.collate(STORE, BUDGET)]))
    assert_store_matches(GraphStore.from_graphs(STORE, exclude_keys=["x"]))
    assert_store_matches(STORE.map(lambda graph: graph))
    assert_store_matches(STORE.map(lambda graph: dict(graph.nodes)))
    assert_store_matches(GraphStore.write(tmp_path / "written", iter(GRAPHS), axes=FIELD_AXES))
    GraphStore.concat([STORE[4:], STORE[:4]]).save(tmp_path / "saved")
    combined_store = GraphStore.open([tmp_path / "saved", tmp_path / "written"])
    unpickled_store = pickle.loads(pickle.dumps(combined_store))
    assert_store_matches(unpickled_store, GRAPHS[4:] + GRAPHS[:4] + GRAPHS)
    # Releases that read only format 1 would misinterpret pair fields as node fields.
    assert json.loads((tmp_path / "saved" / "manifest.json").read_text())["version"] == 3


def test_pair_fields_accept_per_graph_or_flattened_arrays():
    per_graph_fields = {name: [graph[name] for graph in GRAPHS] for name in FIELD_AXES}
    flat_fields = {name: STORE.field(name) for name in FIELD_AXES}
    expected_hops = [int(value) for graph in GRAPHS for value in graph["hops"].flat]
    assert flat_fields["hops"].tolist() == expected_hops
    store_without_pairs = STORE[::-1].with_fields(dict.fromkeys(FIELD_AXES))[::-1]
    empty_edges = {"n_edge": [0] * len(NODE_COUNTS), "senders": [], "receivers": []}
    for fields in (per_graph_fields, flat_fields):
        node_fields = {f"nodes.{name}": values for name, values in fields.items()}
        assert_store_matches(store_without_pairs.with_fields(node_fields, axes=FIELD_AXES))
        assert_store_matches(
            GraphStore.from_arrays(n_node=NODE_COUNTS, nodes=fields, axes=FIELD_AXES, **empty_edges)
        )
    doubled_store = STORE.with_fields({"hops": 2 * flat_fields["hops"]})
    assert_store_matches(doubled_store, [graph | {"hops": 2 * graph["hops"]} for graph in GRAPHS])


def test_equal_size_graphs_accept_stacked_or_redeclared_pair_fields():
    graphs = [make_pair_graph(3, seed) for seed in range(4)]
    node_field_store = GraphStore.from_graphs(graphs, axes=dict.fromkeys(FIELD_AXES, "n_node"))
    assert_store_matches(GraphStore.from_graphs(node_field_store, axes=FIELD_AXES), graphs)
    stacked_fields = {name: np.stack([graph[name] for graph in graphs]) for name in FIELD_AXES}
    assert_store_matches(node_field_store.with_fields(stacked_fields, axes=FIELD_AXES), graphs)


def test_concat_accepts_pair_fields_of_different_dtypes():
    float64_graphs = [graph | {"offset": graph["offset"].astype(np.float64)} for graph in GRAPHS]
    store = GraphStore.concat([STORE, GraphStore.from_graphs(float64_graphs, axes=FIELD_AXES)])
    assert_batches_match(GraphLoader(store, BUDGET, shuffle=True), GRAPHS + float64_graphs)


def test_optional_pair_field_is_masked_where_missing(tmp_path):
    graphs = [
        {"x": graph["x"], "hops": graph["hops"]} if index in (0, 4) else graph
        for index, graph in enumerate(GRAPHS)
    ]
    store = GraphStore.from_graphs(graphs, axes=FIELD_AXES, optional=["offset"])
    store.save(tmp_path)
    store_without_offset = GraphStore.from_graphs(graphs[:1], axes={"hops": PAIR_AXES})
    concatenated_store = GraphStore.concat([store_without_offset, store[1:]])
    for store_variant in (store, GraphStore.open(tmp_path), concatenated_store):
        assert_store_matches(store_variant, graphs)
    presence_mask = jbatch.collate(store, BUDGET).present("offset")
    assert presence_mask.sum(axis=(1, 2)).tolist() == [0, 1, 0, 25, 0, 25, 16, 0]


def test_write_saves_pair_field_first_seen_in_later_chunk(tmp_path):
    graphs = [{"x": GRAPHS[0]["x"]}] * 4100 + GRAPHS
    store = GraphStore.write(tmp_path, iter(graphs), axes=FIELD_AXES, optional=list(FIELD_AXES))
    assert_store_matches(store[4098:], graphs[4098:])


def test_zero_padding_clears_pair_field_padding():
    nan_padded_batch = jbatch.collate(STORE, BUDGET, fill={"offset": np.nan})
    assert_batches_match([jax.jit(nn.zero_padding)(nan_padded_batch)])


def test_heterogeneous_pair_field_matches_dense_adjacency_before_and_after_merge():
    def make_bipartite_graph(a_count, b_count):
        adjacency = np.eye(a_count * b_count, 1, 1 - b_count, np.float32)
        return {
            "n_node": {"a": a_count, "b": b_count},
            "senders": {"a__to__b": [0]},
            "receivers": {"a__to__b": [b_count - 1]},
            "globals": {"link": adjacency.reshape(a_count, b_count)},
        }

    graphs = [make_bipartite_graph(2, 3), make_bipartite_graph(3, 1)]
    store = GraphStore.from_graphs(graphs, axes={"link": ("n_node.a", "n_node.b")})
    assert_equal(store[0].globals, graphs[0]["globals"])
    (batch,) = GraphLoader(store, batch_size=2, n_buckets=1)
    assert batch.max_nodes == 5
    assert_equal(batch.pairs["link"], nn.to_dense_adjacency(batch, edge_type="a__to__b"))
    for merged_batch in (batch.merge_types(), jax.jit(jbatch.Batch.merge_types)(batch)):
        assert_equal(merged_batch.pairs["link"], nn.to_dense_adjacency(merged_batch))


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"hops": np.ones((3, 2))}, {}, r"Graph 1 has nodes.hops of shape \(3, 2\)"),
        ({"hops": np.ones(9)}, {}, r"starts with \(3, 3\)"),
        ({"offset": np.ones((3, 3))}, {}, "same width"),
        ({}, {"axes": FIELD_AXES | {"hops": ("n_node", "n_edge")}}, "only nodes form pairs"),
        ({}, {"axes": {"hops": PAIR_AXES * 2}}, "axes= takes"),
        ({}, {"index_fields": {"hops": "n_node"}}, "gets no offsets"),
    ],
)
def test_invalid_pair_fields_raise(overrides, options, message):
    graphs = [make_pair_graph(3), make_pair_graph(3) | overrides]
    with pytest.raises(ValueError, match=message):
        GraphStore.from_graphs(graphs, **{"axes": FIELD_AXES} | options)


def test_explicit_budget_requires_max_nodes():
    with pytest.raises(ValueError, match="max_nodes=64"):
        GraphLoader(STORE, Budget(n_node=25, n_edge=1, n_graph=8))
    with pytest.raises(ValueError, match="max_nodes=64"):
        next(jbatch.dynamically_batch(iter(STORE), 25, 1, 8))


@pytest.mark.parametrize("options", [{}, {"stack": 2}, {"sharding": MESH}])
def test_predict_and_unpad_remove_pair_padding(options):
    loader = GraphLoader(STORE, batch_size=2, n_buckets=3, shuffle=True, **options)
    actual = loader.predict(lambda batch: batch.pairs["offset"], per="pair")
    assert_equal(actual, np.concatenate([graph["offset"].reshape(-1, 2) for graph in GRAPHS]))
    for batch in loader:
        expected = [GRAPHS[index]["offset"] for index in get_real_ids([batch])]
        assert_equal(batch.unpad(batch.pairs["offset"], per="pair"), expected)


def test_predict_per_pair_supports_transform_and_zipped_stores():
    def shrink_graph(graph, rng):
        return make_pair_graph(max(graph.n_node.item() - 1, 0))

    loader = GraphLoader(STORE, BUDGET, transform=shrink_graph, axes=FIELD_AXES)
    shrunk_graphs = [make_pair_graph(max(n_node - 1, 0)) for n_node in NODE_COUNTS]
    expected = np.concatenate([graph["hops"].ravel() for graph in shrunk_graphs])
    assert_equal(loader.predict(lambda batch: batch.pairs["hops"], per="pair"), expected)
    loader = GraphLoader((STORE, STORE[::-1]), BUDGET)
    actual = loader.predict(lambda batches: batches[1].pairs["hops"], per="pair[1]")
    assert_equal(actual, np.concatenate([graph["hops"].ravel() for graph in GRAPHS[::-1]]))
    with pytest.raises(ValueError, match="max_nodes"):
        GraphLoader([{"num_nodes": 1}], batch_size=1).predict(lambda batch: batch.ids, per="pair")
