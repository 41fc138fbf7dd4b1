"""`GraphLoader`, `collate` and `dynamically_batch`, compared with jraph."""

import copy
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import islice

import jax
import jraph
import numpy as np
import pytest
from helpers import (
    assert_equal,
    assert_obeys_jraph,
    get_real_ids,
    get_signature,
    make_graph,
    make_random_graphs,
)

from jbatch import Budget, GraphLoader, GraphStore, collate, dynamically_batch

GRAPHS = make_random_graphs(120)
STORE = GraphStore.from_graphs(GRAPHS)
BUDGET = Budget(n_node=40, n_edge=70, n_graph=9)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_epoch_yields_each_graph_once_in_jraph_layout(packing, shuffle):
    loader = GraphLoader(STORE, BUDGET, shuffle=shuffle, packing=packing)
    batch_count = len(loader)
    batches = list(loader)
    assert len(batches) == batch_count
    assert sorted(get_real_ids(batches)) == list(range(120))
    assert len(set(map(get_signature, batches))) == 1
    for batch in batches:
        assert_obeys_jraph(batch, GRAPHS, BUDGET)
        assert (np.diff(batch.graph.receivers) >= 0).all()


@pytest.mark.parametrize("n_node", [200, 256, 257, 65536, 65537])
def test_narrow_storage_dtype_preserves_endpoints(n_node):
    senders = np.arange(n_node - 37, n_node, dtype=np.int32)
    graphs = [make_graph(n_node, 37, senders=senders)] * 2
    budget = Budget(n_node=2 * n_node + 1, n_edge=99, n_graph=3)
    assert_obeys_jraph(GraphLoader(graphs, budget).epoch(0)[0], graphs, budget)


@pytest.mark.parametrize("value", [-1, 255, 256, 65535, 65536, -(2**31)])
def test_narrow_storage_dtype_preserves_int32_features(value, tmp_path):
    graphs = [
        make_graph(n_node, nodes=np.full((n_node, 3), value * (n_node > 1), np.int32))
        for n_node in (1, 9)
    ]
    for store in (GraphStore.from_graphs(graphs), GraphStore.write(tmp_path, graphs)):
        (batch,) = GraphLoader(store, BUDGET)
        assert batch.graph.nodes.dtype == store[1].nodes.dtype == np.int32
        assert_obeys_jraph(batch, graphs, BUDGET)


def test_padding_edges_are_distributed_over_padding_nodes():
    batch = collate([make_graph(2)], Budget(n_node=5, n_edge=8, n_graph=2))
    assert batch.graph.receivers[2:].tolist() == [2, 2, 3, 3, 4, 4]


def test_stacked_masks_match_in_numpy_jit_and_vmap():
    def get_masks(batch):
        return batch.graph_mask, batch.node_mask, batch.edge_mask, batch.node_graph

    batch = collate([make_graph(2), make_graph(1)], Budget(n_node=5, n_edge=4, n_graph=3))
    assert batch.node_mask.tolist() == [True, True, True, False, False]
    assert batch.node_graph.tolist() == [0, 0, 1, 2, 2]
    *_, stacked_batch = GraphLoader([make_graph(39)] * 3, BUDGET, stack=4)
    batches = [
        jax.tree.map(lambda leaf, index=index: leaf[index], stacked_batch) for index in range(4)
    ]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *map(get_masks, batches))
    for mask_function in (get_masks, jax.jit(get_masks), jax.vmap(get_masks)):
        assert_equal(mask_function(stacked_batch), expected)
    assert not any(mask.any() for mask in get_masks(batches[3])[:3])
    assert_obeys_jraph(batches[3], [], BUDGET)


def test_node_mask_matches_jraph_without_node_features():
    batch = collate([make_graph(2, nodes=None)], BUDGET)
    assert_equal(jraph.get_node_padding_mask(batch.graph), batch.node_mask)


def test_iteration_advances_epoch_but_epoch_and_predict_do_not():
    loader = GraphLoader(STORE, BUDGET, shuffle=True, packing="in_order")
    epochs = [loader.epoch(epoch_index) for epoch_index in range(4)]
    assert_equal(list(islice(loader, 2)), [epochs[0][0], epochs[0][1]])
    loader.predict(lambda batch: batch.ids)
    assert len(loader) == len(epochs[1])
    for step, batch in enumerate(loader):
        assert len(loader) == len(epochs[1])
        assert_equal(batch, epochs[1][step])
    assert_equal(list(loader)[-1], epochs[2][-1])
    assert loader.total_steps(4) == sum(map(len, epochs))
    with pytest.raises(IndexError, match="out of range for an epoch"):
        epochs[0][len(epochs[0])]


def test_yielded_batches_are_never_overwritten():
    graphs = [make_graph(3000, seed=seed) for seed in range(150)]  # Spans several gather blocks.
    loader = GraphLoader(graphs, batch_size=2, shuffle=True)
    batches_and_snapshots = [(batch, copy.deepcopy(batch)) for _ in range(2) for batch in loader]
    for batch, snapshot in batches_and_snapshots:
        assert_equal(batch, snapshot)
    assert_obeys_jraph(batches_and_snapshots[70][0], graphs, loader.budget)


@pytest.mark.parametrize(
    "make_view",
    [
        lambda array: array[1:].T,
        jax.device_put,
        lambda array: import_module("torch").from_numpy(array),
        memoryview,
    ],
)
def test_referenced_buffers_are_not_reused(make_view):
    graphs = [make_graph(3000, seed=seed) for seed in range(150)]
    loader = GraphLoader(graphs, batch_size=2, shuffle=True)
    views = [make_view(batch.graph.nodes["x"]) for batch in islice(loader, 0, None, 40)]
    assert sum(1 for _ in range(3) for _ in loader) > 200
    for step, view in zip((0, 40), views, strict=True):
        assert np.array_equal(view, make_view(loader.epoch(0)[step].graph.nodes["x"]))


def test_epoch_indexing_is_thread_safe():
    graphs = [make_graph(500 + seed, seed=seed) for seed in range(64)]
    epoch = GraphLoader(graphs, batch_size=8, shuffle=True).epoch(0)
    expected = list(epoch)
    steps = list(range(len(epoch))) * 300
    with ThreadPoolExecutor(8) as pool:
        for step, batch in zip(steps, pool.map(epoch.__getitem__, steps), strict=True):
            assert np.array_equal(batch.graph.nodes["x"], expected[step].graph.nodes["x"])


def test_batching_compiles_nothing_and_jitted_step_traces_once(caplog):
    traces = []

    @jax.jit
    def count_nodes(batch):
        traces.append(1)
        return batch.node_mask.sum()

    loader = GraphLoader(make_random_graphs(900), BUDGET, shuffle=True)
    with jax.log_compiles():
        batches = [batch for batch in loader if batch.node_graph.any() | batch.edge_mask.all()]
        assert not caplog.records
        for batch in batches:
            count_nodes(batch)
        assert caplog.records
    assert len(batches) > 100
    assert traces == [1]


@pytest.mark.parametrize("shuffle", [False, True])
def test_oversized_graphs_raise_or_are_skipped_or_separated(shuffle):
    graphs = [make_graph(n_node) for n_node in (2, 3, 8, 1, 9)]
    budget = Budget(n_node=8, n_edge=9, n_graph=4)
    with pytest.raises(ValueError, match="Graph 2 has 8 nodes"):
        GraphLoader(graphs, budget, shuffle=shuffle)
    loader = GraphLoader(graphs, budget, shuffle=shuffle, oversize="skip")
    assert sorted(get_real_ids(loader)) == [0, 1, 3]
    assert loader.skipped.tolist() == [2, 4]
    with pytest.raises(ValueError, match=r"2 of the 5 rows.*missing="):
        loader.predict(lambda batch: batch.graph.n_node)
    node_counts = loader.predict(lambda batch: batch.graph.n_node, missing=np.nan)
    assert_equal(node_counts, np.array([2, 3, np.nan, 1, np.nan]))
    loader = GraphLoader(graphs, budget, shuffle=shuffle, oversize="separate")
    assert len(set(map(get_signature, loader))) == 2
    assert loader.predict(lambda batch: batch.graph.n_node).tolist() == [2, 3, 8, 1, 9]
    for batch in loader:
        budget_index = int(len(batch.node_mask) > 8)
        assert_obeys_jraph(batch, graphs, loader.budgets[budget_index])


def test_batch_size_is_mean_graph_count_unless_exact():
    assert 120 / len(GraphLoader(STORE, batch_size=10, shuffle=True)) == pytest.approx(10, rel=0.1)
    for shuffle in (False, True):
        loader = GraphLoader(STORE, batch_size=11, exact=True, shuffle=shuffle)
        assert [batch.graph_mask.sum() for batch in loader] == [11] * 10 + [10]
    with pytest.raises(ValueError, match="a budget or batch_size"):
        GraphLoader(STORE, BUDGET, batch_size=4)


@pytest.mark.parametrize("source", [[], STORE[:0]])
def test_empty_dataset_yields_no_batches(source):
    loader = GraphLoader(source, batch_size=4, shuffle=True)
    assert len(loader) == 0
    assert list(loader) == []
    assert loader.predict(lambda batch: batch.node_graph, per="node").shape == (0,)
    assert "0 graphs" in str(loader.report())


def test_predict_restores_graph_node_and_edge_order():
    loader = GraphLoader(STORE, BUDGET, shuffle=True, stack=3)
    concatenated = jraph.batch_np(GRAPHS)
    for per, field_name in (("graph", "globals"), ("node", "nodes"), ("edge", "edges")):
        get_field = jax.jit(lambda batch, field_name=field_name: getattr(batch.graph, field_name))
        assert_equal(loader.predict(get_field, per=per), getattr(concatenated, field_name))
    with pytest.raises(ValueError, match="one row per graph"):
        loader.predict(lambda batch: batch.node_mask)
    with pytest.raises(ValueError, match="Unknown per='atom'"):
        loader.predict(lambda batch: batch.ids, per="atom")


def test_fill_accepts_scalar_or_row_and_rejects_invalid_values():
    fill = {"nodes.x": [1, 2, 0.1], "edges.kind": -1}
    batch = GraphLoader(STORE, BUDGET, fill=fill).epoch(0)[-1]
    assert (batch.graph.nodes["x"][~batch.node_mask] == np.float32([1, 2, 0.1])).all()
    assert set(batch.graph.edges["kind"][~batch.edge_mask]) == {-1}
    for invalid_fill, message in [
        ({"nodes.pos": 1}, r"unknown field 'nodes.pos'.*edges.kind, globals.y, nodes.x"),
        ({"nodes.x": [1, 2]}, "a scalar or a row"),
        ({"edges.kind": 0.5}, "int32 cannot hold"),
        ({"senders": 0}, "must point at padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            GraphLoader(STORE, BUDGET, fill=invalid_fill)


def test_collate_overflow_error_names_required_axis_length():
    assert collate([make_graph(39, 70)], BUDGET).edge_mask.all()
    for graphs, message in (
        ([make_graph(40)], "n_node >= 41"),
        ([make_graph(0)] * 9, "n_graph >= 10"),
    ):
        with pytest.raises(ValueError, match=message):
            collate(graphs, BUDGET)


@pytest.mark.parametrize("seed", range(6))
def test_dynamically_batch_matches_jraph(seed):
    graphs = make_random_graphs(60, seed)
    if seed % 2:
        graphs = [graph._replace(nodes=None, edges=(graph.edges, None)) for graph in graphs]
    if seed % 3 == 0:
        graphs[5:8] = [jraph.batch_np(graphs[5:8])]
    expected = list(jraph.dynamically_batch(iter(graphs), 40, 100, 6))
    assert_equal(list(dynamically_batch(iter(graphs), 40, 100, 6)), expected)


def test_dynamically_batch_reads_one_graph_ahead_and_yields_before_raising():
    source = iter([make_graph(n_node) for n_node in (4, 3, 3, 5, 20, 2)])
    batches = dynamically_batch(source, 11, 11, 4)
    assert next(batches).n_node.tolist() == [4, 3, 3, 1]
    assert source.__length_hint__() == 2
    assert next(batches).n_node.tolist() == [5, 6, 0, 0]
    with pytest.raises(RuntimeError, match=r"bigger than batch size\. Graph 4"):
        next(batches)
    with pytest.raises(ValueError, match="n_graph must be at least 2"):
        next(dynamically_batch(source, 11, 11, 1))
