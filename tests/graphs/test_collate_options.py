"""`collate` with a list of budgets, and with `include_keys=`."""

import jax
import numpy as np
import pytest
from helpers import assert_equal

import jbatch
from jbatch import Budget, BudgetError, GraphStore, collate

SMALL = Budget(n_node=4, n_edge=2, n_graph=2)
MEDIUM = Budget(n_node=8, n_edge=2, n_graph=4)
LARGE = Budget(n_node=16, n_edge=8, n_graph=4)
X = np.float32([[1], [2]])
STRAY = np.float32([7, 8])


def make_jraph_dict(**stray):
    return {"n_node": 2, "senders": [0], "receivers": [1], "nodes": {"x": X, **stray}}


def make_pyg_dict(**stray):
    return {"x": X, "edge_index": [[0], [1]], **stray}


def make_heterogeneous_dict(**stray):
    endpoints = {("atom", "binds", "atom"): [0]}
    nodes = {"atom": {"x": X, **stray}}
    return {"n_node": {"atom": 2}, "senders": endpoints, "receivers": endpoints, "nodes": nodes}


@pytest.mark.parametrize(
    ("node_counts", "expected"), [([3], SMALL), ([4], MEDIUM), ([1, 1], MEDIUM), ([8], LARGE)]
)
def test_smallest_budget_that_fits_is_selected(node_counts, expected):
    graphs = [{"num_nodes": count} for count in node_counts]
    assert_equal(collate(graphs, [LARGE, SMALL, MEDIUM]), collate(graphs, expected))


def test_budget_selection_respects_max_nodes():
    budgets = [Budget(MEDIUM, max_nodes=width) for width in (6, 2, 4)]
    assert collate([{"num_nodes": 3}], budgets).max_nodes == 4


def test_error_enlarges_largest_budget_if_none_fits():
    graphs = [{"num_nodes": 20}]
    with pytest.raises(BudgetError, match="n_node=16 holds at most 15") as error:
        collate(graphs, [LARGE, SMALL])
    assert collate(graphs, [LARGE, SMALL, error.value.budget]).node_mask.sum() == 20


@pytest.mark.parametrize("make_graph", [make_jraph_dict, make_pyg_dict, make_heterogeneous_dict])
@pytest.mark.parametrize("stray", [STRAY, {"nested": STRAY}, None, "text", object()])
def test_stray_field_changes_neither_structure_nor_values(make_graph, stray):
    expected = collate([make_graph(), make_graph()], include_keys=["x"])
    assert_equal(jax.tree.leaves(expected), jax.tree.leaves(collate([make_graph()] * 2)))
    for graphs in ([make_graph(), make_graph(stray=stray)], [make_graph(stray=stray)] * 2):
        actual = collate(graphs, include_keys=["x"])
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        assert_equal(actual, expected)


def test_include_keys_selects_fields_of_store_and_of_its_graphs():
    store = GraphStore.from_graphs([make_pyg_dict(pos=X + 1, y=1.5)] * 2)
    for graphs in (store, list(store), list(store)):  # The last takes the cached reader.
        graph = collate(graphs, MEDIUM, include_keys=["nodes.pos", "y"]).graph
        assert list(graph.nodes) == ["pos"]
        assert graph.nodes["pos"].ravel().tolist() == [2, 3, 2, 3, 0, 0, 0, 0]
        assert graph.globals["y"].tolist() == [1.5, 1.5, 0, 0]


def test_missing_included_field_raises_until_graph_has_it():
    with pytest.raises(ValueError, match=r"include_keys names 'pos', but no graph has"):
        collate([make_pyg_dict()], include_keys=["x", "pos"])
    assert set(collate([make_pyg_dict(pos=X)], include_keys=["x", "pos"]).graph.nodes) == {
        "x",
        "pos",
    }


def test_function_compiled_for_water_accepts_oxygen():
    from ase.build import molecule

    def make_batch(*names):
        graphs = [jbatch.radius_graph(molecule(name), 3.0) for name in names]
        return collate(graphs, [LARGE], include_keys=["numbers", "positions"])

    count_protons = jax.jit(lambda batch: jbatch.nn.pool(batch.graph.nodes["numbers"], batch))
    compiled = count_protons.lower(make_batch("H2O")).compile()
    assert compiled(make_batch("O2")).tolist() == [16, 0, 0, 0]
    assert compiled(make_batch("O2", "H2O")).tolist() == [16, 10, 0, 0]
