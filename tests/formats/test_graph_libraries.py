"""NetworkX graphs and SciPy sparse matrices as input."""

import copy

import networkx as nx
import numpy as np
import pytest
from helpers import assert_equal
from scipy import sparse
from torch_geometric.utils import from_networkx

import jbatch
from jbatch import GraphStore

GRAPH_CLASSES = [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph]
NODE_KEYS = ["b", (1, 2), 7, 0, frozenset({3}), 2.5]


def make_random_graph(graph_class, seed):
    """Returns a graph with self-loops, parallel edges and node keys that cannot be sorted."""
    rng = np.random.default_rng(seed)
    graph = graph_class(y=seed, box=[1.0, 2.0, seed])
    for index in rng.permutation(6 - seed % 2):
        graph.add_node(NODE_KEYS[index], kind=int(index), pos=tuple(rng.integers(9, size=2) / 2))
    for sender, receiver in rng.integers(len(graph), size=(14, 2)):
        graph.add_edge(NODE_KEYS[sender], NODE_KEYS[receiver], weight=rng.integers(9) / 4)
    return graph


@pytest.mark.parametrize("graph_class", GRAPH_CLASSES)
@pytest.mark.parametrize("make_iterable", [list, iter])
def test_networkx_conversion_matches_pyg(graph_class, make_iterable):
    graphs = [make_random_graph(graph_class, seed) for seed in range(4)]
    for actual, graph in zip(GraphStore.from_graphs(make_iterable(graphs)), graphs, strict=True):
        expected = from_networkx(graph)
        np.testing.assert_array_equal(
            [actual.senders, actual.receivers], expected.edge_index.numpy()
        )
        assert_equal(actual.nodes, {"kind": expected.kind.numpy(), "pos": expected.pos.numpy()})
        assert_equal(actual.edges, {"weight": expected.weight.numpy()})
        expected_globals = {"y": expected.y.numpy()[None], "box": expected.box.numpy()[None]}
        assert_equal(actual.globals, expected_globals)


def test_networkx_determines_axes_when_all_sizes_are_three():
    graph = nx.cycle_graph(3, nx.DiGraph)
    nx.set_node_attributes(graph, 1, "x")
    nx.set_edge_attributes(graph, 2, "x")
    graph.graph["x"] = [3, 3, 3]
    (actual,) = GraphStore.from_graphs(graph)
    assert actual.nodes["x"].tolist() == [1, 1, 1]
    assert actual.edges["x"].tolist() == [2, 2, 2]
    assert actual.globals["x"].tolist() == [[3, 3, 3]]


def test_networkx_reader_handles_strings_defaults_and_empty_graphs():
    karate_club = nx.karate_club_graph()
    del karate_club.nodes[0]["club"]
    del karate_club.edges[0, 1]["weight"]
    karate_club.graph.update(edge_default={"weight": 50}, partition=[{0}, {1}])
    store = GraphStore.from_graphs([nx.Graph(), karate_club, nx.empty_graph(2)])
    assert_equal(store.sizes, {"n_node": np.array([0, 34, 2]), "n_edge": np.array([0, 156, 0])})
    assert store.field("weight")[:2].tolist() == [50, 5]
    assert store.strings(1)["nodes.club"][:2] == [None, "Mr. Hi"]
    assert store.strings(1)["globals.partition"] == "[{0}, {1}]"


def test_missing_node_attribute_raises_unless_excluded_or_optional():
    graph = nx.path_graph("abc")
    graph.nodes["a"]["age"] = 3
    with pytest.raises(
        ValueError, match=r"Graph 1 has an invalid nodes\.age: it is missing from 'b'"
    ):
        GraphStore.from_graphs([nx.path_graph(2), graph])
    assert GraphStore.from_graphs(graph, exclude_keys=["age"])[0].nodes == {}
    nx.set_node_attributes(graph, 3, "age")
    batch = jbatch.collate([nx.path_graph(2), graph], optional=["age"])
    assert batch.present("age")[:6].tolist() == [False, False, True, True, True, False]


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("class_suffix", ["array", "matrix"])
def test_sparse_formats_match_dense_matrix(sparse_format, class_suffix):
    rng = np.random.default_rng(0)
    dense = (rng.random((6, 6)) * (rng.random((6, 6)) < 0.4)).astype(np.float32)
    options = {"blocksize": (2, 2)} if sparse_format == "bsr" else {}
    sparse_class = getattr(sparse, f"{sparse_format}_{class_suffix}")
    matrix = sparse_class(dense, **options)
    for source in (matrix, [matrix], iter([matrix])):
        (actual,) = GraphStore.from_graphs(source)
        assert_equal((actual.senders, actual.receivers), dense.nonzero())
        assert_equal(actual.edges, {"weight": dense[dense != 0]})
        assert actual.n_node == 6
        assert actual.edges["weight"].dtype == np.float32


def test_sparse_duplicates_are_summed_and_explicit_zeros_are_edges():
    matrix = sparse.csr_array(([2, 0, 3], [1, 0, 1], [0, 3, 3]), shape=(2, 2))
    (actual,) = GraphStore.from_graphs(matrix)
    assert actual.receivers.tolist() == [0, 1]
    assert actual.edges["weight"].tolist() == [0, 5]
    assert matrix.data.tolist() == [2, 0, 3]
    with pytest.raises(ValueError, match=r"shape \(2, 3\), but an adjacency matrix is square"):
        GraphStore.from_graphs(sparse.csr_array((2, 3)))


def generate_mutated_graph():
    """Yields the same graph three times, with `edge_count` edges of weight `edge_count`."""
    graph = nx.Graph()
    weight = np.zeros(1)
    for edge_count in range(1, 4):
        weight += 1
        graph.add_edge(edge_count - 1, edge_count)
        nx.set_edge_attributes(graph, weight, "weight")
        yield graph


def generate_mutated_matrix():
    """Yields the same matrix three times, with `edge_count` edges of weight `edge_count`."""
    matrix = sparse.lil_array((4, 4))
    for edge_count in range(1, 4):
        for node in range(edge_count):
            matrix[node, node + 1] = edge_count
            matrix[node + 1, node] = edge_count
        yield matrix


@pytest.mark.parametrize("generate_graphs", [generate_mutated_graph, generate_mutated_matrix])
def test_entry_points_snapshot_graph_mutated_between_yields(generate_graphs, tmp_path):
    budget = jbatch.Budget(n_node=16, n_edge=16, n_graph=4)
    snapshots = [copy.deepcopy(graph) for graph in generate_graphs()]
    collater = jbatch.StaticCollater([(snapshots[0], 0)], budget)
    for batch in (
        jbatch.collate(generate_graphs()),
        jbatch.collate(GraphStore.from_graphs(generate_graphs())),
        jbatch.collate(GraphStore.write(tmp_path / "store", generate_graphs())),
        *jbatch.GraphStream(generate_graphs(), budget, packing="in_order"),
        *jbatch.GraphLoader(snapshots, budget),
        collater((graph, 0) for graph in generate_graphs()).data[0],
    ):
        weights = batch.graph.edges["weight"][batch.edge_mask]
        assert sorted(weights.ravel()) == [1] * 2 + [2] * 4 + [3] * 6
