"""Inference: `collate` without a budget, `BudgetError`, `unpad` and `predict`."""

import pickle

import jax
import numpy as np
import pytest
from helpers import assert_equal, assert_obeys_jraph, get_signature, make_graph, make_random_graphs

import jbatch
from jbatch import Budget, BudgetError, GraphLoader, StaticCollater, collate


def get_axis_lengths(batch):
    return Budget({axis: len(batch.mask(axis)) for axis in batch.axes})


@pytest.mark.parametrize(
    ("graph_sizes", "graph_count", "expected_lengths"),
    [
        ((0, 0), 0, (32, 256, 2)),
        ((31, 256), 1, (32, 256, 2)),
        ((32, 257), 1, (64, 384, 2)),
        ((16, 96), 4, (128, 384, 5)),
        ((1, 77), 5, (32, 512, 9)),
        ((1023, 6145), 1, (1024, 8192, 2)),
    ],
)
def test_collate_without_budget_rounds_up_to_standard_lengths(
    graph_sizes, graph_count, expected_lengths
):
    graphs = [make_graph(*graph_sizes, seed=seed) for seed in range(graph_count)]
    budget = Budget(dict(zip(("n_node", "n_edge", "n_graph"), expected_lengths, strict=True)))
    batch = collate(graphs)
    assert get_axis_lengths(batch) == budget
    assert_obeys_jraph(batch, graphs, budget)


def test_standard_lengths_bound_shape_count_and_padding():
    batches = [collate([make_graph(n_node, 20 * n_node)]) for n_node in range(10, 200)]
    assert len(set(map(get_signature, batches))) <= 12
    assert np.concatenate([batch.edge_mask for batch in batches]).mean() > 0.8


def test_heterogeneous_and_extra_axes_use_standard_lengths():
    endpoints = {"a__to__b": np.zeros(300, int)}
    hetero_graph = {"n_node": {"a": 40, "b": 3}, "senders": endpoints, "receivers": endpoints}
    expected = {"n_node.a": 64, "n_node.b": 32, "n_edge.a__to__b": 384, "n_graph": 2}
    assert get_axis_lengths(collate([hetero_graph])) == expected
    # `kj` indexes `n_edge`, so its padding needs one padding edge in addition to the 256.
    graph = make_graph(3, 256, edges={"kj": np.zeros(600, int)})
    batch = collate([graph], axes={"kj": "n_triplet"}, index_fields={"kj": "n_edge"})
    assert get_axis_lengths(batch) == {"n_node": 32, "n_edge": 384, "n_triplet": 768, "n_graph": 2}


def test_budget_error_provides_sufficient_budget():
    graphs = [make_graph(10, 100, seed=seed) for seed in range(3)]
    with pytest.raises(ValueError, match="300 rows on n_edge") as exc_info:
        collate(graphs, Budget(n_node=33, n_edge=299, n_graph=3))
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert type(error) is BudgetError
    assert str(error) == str(exc_info.value)
    assert error.budget == Budget(n_node=33, n_edge=384, n_graph=5)
    assert_obeys_jraph(collate(graphs, error.budget), graphs, error.budget)


@pytest.mark.parametrize("example_count", [1, 2, 6])
def test_collater_budget_error_covers_every_graph_field(example_count):
    examples = [{"a": make_graph(50, 2), "b": make_graph(2, 500), "y": 1.0}] * example_count
    with pytest.raises(BudgetError) as exc_info:
        StaticCollater(examples, Budget(n_node=8, n_edge=8, n_graph=2))(examples)
    assert StaticCollater(examples, exc_info.value.budget)(examples).mask.sum() == example_count


def test_collater_raises_budget_error_for_too_many_scalar_examples():
    with pytest.raises(BudgetError, match="4 examples do not fit") as exc_info:
        StaticCollater([1.0], Budget(n_graph=2))([1.0] * 4)
    assert StaticCollater([1.0], exc_info.value.budget)([1.0] * 4).mask.sum() == 4


OUTPUT_AXES = {"y": "graph", "rows": ("node", "edge"), "both": "node"}


def compute_outputs(graph):
    node_features = graph.nodes["x"]
    return {
        "y": graph.globals["y"],
        "rows": (node_features, graph.edges["kind"]),
        "both": [node_features, -node_features],
    }


@pytest.mark.parametrize("stack", [None, 2])
def test_unpad_splits_outputs_by_graph(stack):
    graphs = make_random_graphs(21)
    for batch in GraphLoader(graphs, batch_size=4, shuffle=True, stack=stack):
        padded_outputs = jax.jit(lambda batch: compute_outputs(batch.graph))(batch)
        graph_outputs = batch.unpad(padded_outputs, per=OUTPUT_AXES)
        for actual, index in zip(graph_outputs, batch.ids[batch.graph_mask], strict=True):
            expected = compute_outputs(graphs[index])
            assert_equal(actual, expected | {"y": expected["y"][0]})
            assert actual["y"].shape == ()


def test_unpad_supports_heterogeneous_axes_and_empty_batch():
    hetero_graphs = [{"n_node": {"a": n_node, "b": 1}} for n_node in (2, 0, 1)]
    graph_outputs = collate(hetero_graphs).unpad(np.arange(32), per="node.a")
    assert [rows.tolist() for rows in graph_outputs] == [[0, 1], [], [2]]
    assert collate([]).unpad(np.arange(32), per="node") == []


@pytest.mark.parametrize("stack", [None, 2])
def test_predict_with_pytree_per_calls_function_once_per_batch(stack):
    graphs = make_random_graphs(21)
    calls = []

    def compute_and_record(batch):
        calls.append(0)
        return compute_outputs(batch.graph)

    loader = GraphLoader(graphs, batch_size=4, shuffle=True, stack=stack)
    actual = loader.predict(compute_and_record, per=OUTPUT_AXES)
    expected = jax.tree.map(lambda *leaves: np.concatenate(leaves), *map(compute_outputs, graphs))
    assert_equal(actual, expected)
    assert len(calls) == len(loader)


@pytest.mark.parametrize(
    ("per", "message"),
    [
        ({"y": "graph"}, "structure of the outputs"),
        (OUTPUT_AXES | {"y": "atom"}, "Unknown per='atom'"),
        (OUTPUT_AXES | {"y": "node"}, "one row per node"),
    ],
)
def test_unpad_and_predict_reject_invalid_per(per, message):
    graphs = make_random_graphs(5)
    batch = collate(graphs)
    with pytest.raises(ValueError, match=message):
        batch.unpad(compute_outputs(batch.graph), per=per)
    loader = jbatch.GraphLoader(graphs, batch_size=5)
    with pytest.raises(ValueError, match=message):
        loader.predict(lambda batch: compute_outputs(batch.graph), per=per)
