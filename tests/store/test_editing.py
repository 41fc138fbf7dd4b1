"""Concatenating stores, editing their fields and mapping over their examples."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from helpers import assert_equal, make_graph, make_random_graphs

from jbatch import Budget, GraphLoader, GraphStore, SequenceLoader, SequenceStore, collate

GRAPHS = make_random_graphs(30)
STORE = GraphStore.from_graphs(GRAPHS)
BUDGET = Budget(n_node=40, n_edge=90, n_graph=7)


def load_shuffled_batches(source):
    return list(GraphLoader(source, BUDGET, shuffle=True))


def test_multi_directory_store_matches_single_store_and_pickles_by_path(tmp_path):
    graphs = [make_graph(2000, seed=seed) for seed in range(6)]
    directories = [tmp_path / str(part_index) for part_index in range(4)]
    graphs_by_part = (graphs[:1], [], graphs[1:4], graphs[4:])
    for directory, part_graphs in zip(directories, graphs_by_part, strict=True):
        GraphStore.write(directory, part_graphs)
    store = GraphStore.open(directories)
    assert store.parts.tolist() == [0, 2, 2, 2, 3, 3]
    subset = store[[5, 0, 2]].with_fields({"globals.z": [7, 8, 9]})
    pickled = pickle.dumps(subset)
    assert len(pickled) < 5000
    assert_equal(list(pickle.loads(pickled)), list(subset))
    assert pickle.loads(pickled).parts.tolist() == [3, 0, 2]
    store.save(tmp_path / "merged")
    expected = list(GraphLoader(graphs, batch_size=2, shuffle=True))
    for source in (store, GraphStore.open(tmp_path / "merged")):
        assert_equal(list(GraphLoader(source, batch_size=2, shuffle=True)), expected)


@pytest.mark.parametrize(
    "dtypes",
    [
        "i1 i2",
        "u1 i2",
        "i1 i4",
        "i2 i8",
        "u2 i4 i8",
        "u4 i8",
        "u1 u8",
        "f4 f8",
        "f2 f4",
        "i4 f4",
        "? i1",
    ],
)
def test_concat_promotes_dtypes(dtypes):
    def make_graph_with_dtype(dtype):
        minimum = -100 if np.dtype(dtype).kind in "if" else 1
        return make_graph(20, nodes=np.linspace(minimum, 120, 40).reshape(20, 2).astype(dtype))

    graphs = [make_graph_with_dtype(dtype) for dtype in dtypes.split()] * 2
    concatenated = GraphStore.concat([GraphStore.from_graphs([graph]) for graph in graphs])
    actual_batches = load_shuffled_batches(concatenated)
    expected_batches = load_shuffled_batches(graphs)
    for actual, expected in zip(actual_batches, expected_batches, strict=True):
        assert actual.graph.nodes.dtype == expected.graph.nodes.dtype
        assert_equal(actual, expected)
    assert_equal(list(concatenated), list(GraphStore.from_graphs(graphs)))


def test_concat_merges_node_and_edge_types():
    edge_type = ("load", "at", "bus")
    graphs = [
        {"n_node": {"bus": 2}, "nodes": {"bus": np.ones(2)}},
        {
            "n_node": {"bus": 1, "load": 1},
            "nodes": {"bus": [3.0], "load": [4]},
            "senders": {edge_type: [0]},
            "receivers": {edge_type: [0]},
        },
    ]
    concatenated = GraphStore.concat([GraphStore.from_graphs([graph]) for graph in graphs])
    actual = list(GraphLoader(concatenated, batch_size=2))
    expected = list(GraphLoader(graphs, batch_size=2))
    assert_equal(actual, expected)


def test_concat_schema_error_names_both_parts_and_field():
    wider_store = GraphStore.from_graphs([make_graph(1, nodes={"x": np.ones((1, 4), "f4")})])
    with pytest.raises(ValueError, match=r"Part 2 has .*\(4,\).* in nodes\.x.* in part 0"):
        GraphStore.concat([STORE, STORE, wider_store])
    unlabeled_store = STORE.with_fields({"y": None})
    with pytest.raises(
        ValueError, match=r"Part 1 is missing the field globals\.y, unlike part 0.*optional="
    ):
        GraphStore.concat([STORE, unlabeled_store])
    concatenated = GraphStore.concat([unlabeled_store, STORE], optional=["y"])
    label_mask = GraphLoader(concatenated, BUDGET).predict(lambda batch: batch.present("y"))
    assert label_mask.tolist() == [0] * 30 + [1] * 30
    with pytest.raises(TypeError, match="Expected a GraphStore"):
        GraphStore.concat([STORE, SequenceStore.from_sequences([[1]])])


def test_concat_and_with_fields_do_not_copy_features():
    store = GraphStore.from_graphs([make_graph(1000, nodes={"x": np.ones((1000, 100))})] * 50)
    tracemalloc.start()
    GraphStore.concat([store, store[::2]]).with_fields({"globals.z": np.ones(75), "y": None})
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100_000


@pytest.mark.parametrize("selection", [slice(None), [9, 2, 2, 29, 4]])
def test_with_fields_adds_replaces_and_removes_fields(selection, tmp_path):
    named_store = STORE.with_fields({"globals.name": [f"g{index}" for index in range(30)]})
    store = named_store[selection]
    graph_ids = np.arange(30)[selection]
    doubled_features = store.field("x") * 2
    edited_store = store.with_fields(
        {
            "nodes.pe.twice": doubled_features,
            "kind": None,
            "y": graph_ids,
            "globals.tag": graph_ids.astype(str),
        }
    )
    doubled_features[:] = 0
    original_graphs = [GRAPHS[graph_id] for graph_id in graph_ids]
    expected_graphs = [
        graph._replace(
            nodes={**graph.nodes, "pe": {"twice": 2 * graph.nodes["x"]}},
            edges={},
            globals={"y": np.array([graph_id])},
        )
        for graph_id, graph in zip(graph_ids, original_graphs, strict=True)
    ]
    expected_strings = {"globals.name": f"g{graph_ids[1]}", "globals.tag": str(graph_ids[1])}
    edited_store.save(tmp_path)
    concatenated = GraphStore.concat([edited_store[:2], edited_store[2:]])
    for source in (edited_store, GraphStore.open(tmp_path), concatenated):
        assert_equal(list(source), expected_graphs)
        assert_equal(load_shuffled_batches(source), load_shuffled_batches(expected_graphs))
        assert source.strings(1) == expected_strings
    assert edited_store.with_fields({"name": None}).strings(0) == {"globals.tag": str(graph_ids[0])}
    assert_equal(list(store), original_graphs)


def test_with_fields_preserves_field_specs_and_validates_input():
    graphs = [make_graph(3, edges={"rev": [2, 1, 0], "pair": [[0, 1]]})] * 2
    store = GraphStore.from_graphs(graphs, index_fields={"rev": "n_edge"}, axes={"pair": "n_pair"})
    edited_store = store.with_fields({"rev": [0, 1, 2] * 2, "pair": None})
    assert collate(edited_store, BUDGET).graph.edges["rev"][:6].tolist() == list(range(6))
    rooted_store = edited_store.with_fields(
        {"globals.root": [2, 1]}, index_fields={"root": "n_node"}
    )
    batch = collate(rooted_store.map(lambda graph: graph), BUDGET)
    assert batch.graph.globals["root"][:2].tolist() == [2, 4]
    for fields, error_pattern in [
        ({"rev": [3] * 6}, "Graph 0 has 3 in edges.rev"),
        ({"nodes.z": np.ones(5)}, "n_node adds up to 6"),
        ({"z": np.ones(6)}, "needs a full path"),
        ({"nodes.z": None}, "unknown field"),
        ({"senders": [0] * 6}, "needs a full path"),
        ({"nodes.x.y": np.ones(6)}, "'nodes.x' must be a dict"),
    ]:
        with pytest.raises(ValueError, match=error_pattern):
            store.with_fields(fields)


@pytest.mark.parametrize("dtype", [None, object, "category"])
def test_with_fields_reads_pandas_text_column_as_strings(dtype):
    column = pytest.importorskip("pandas").Series(["C", "CC", "O"], index=[7, 2, 5], dtype=dtype)
    store = GraphStore.from_graphs([{"num_nodes": 1}] * 3)
    for smiles in (column, column.values):
        edited_store = store.with_fields({"globals.smiles": smiles})
        assert edited_store.field("smiles").tolist() == list(column)


def test_sequence_store_supports_concat_with_fields_and_map():
    named_store = SequenceStore.from_sequences(
        [{"id": [1, 2, 3]}, {"id": [4]}], globals={"name": ["a", "b"]}
    )
    int8_store = SequenceStore.from_sequences([{"id": np.int8([5, 6, 7])}])
    concatenated = SequenceStore.concat([named_store, int8_store])[[2, 0, 1]]
    store = concatenated.with_fields({"tokens.minus": -concatenated.field("id")})
    loader = SequenceLoader(store, 2, batch_size=2, overlong="split", layout="packed", shuffle=True)
    negated_tokens = loader.predict(lambda batch: batch.tokens["minus"], "token")
    assert negated_tokens.tolist() == [-5, -6, -7, -1, -2, -3, -4]
    truncated_store = store.map(lambda sequence: jax.tree.map(lambda leaf: leaf[:1], sequence))
    assert truncated_store.field("id").tolist() == [5, 1, 4]
    assert truncated_store.strings(2) == {"globals.name": "b"}


def drop_last_edge(graph):
    edge_fields = {name: getattr(graph, name) for name in ("edges", "senders", "receivers")}
    truncated_fields = jax.tree.map(lambda leaf: leaf[:-1], edge_fields)
    n_edge = np.array([len(truncated_fields["senders"])], np.int32)
    return graph._replace(**truncated_fields, n_edge=n_edge)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_map_matches_python_loop(worker_count, tmp_path):
    names = [str(index) for index in range(90)]
    store = GraphStore.concat([STORE] * 3).with_fields({"globals.name": names})
    store.save(tmp_path)
    mapped_in_memory = store.map(drop_last_edge)
    mapped_on_disk = GraphStore.open(tmp_path).map(
        lambda graph: drop_last_edge(graph), workers=worker_count, path=tmp_path
    )
    expected = [drop_last_edge(graph) for graph in GRAPHS * 3]
    for mapped_store in (mapped_in_memory, mapped_on_disk):
        assert_equal(list(mapped_store), expected)
        assert mapped_store.strings(89) == {"globals.name": "89"}
    with pytest.raises(ZeroDivisionError) as exception_info:
        store.map(lambda graph: 1 / 0, workers=worker_count, path=tmp_path)
    assert "While mapping example 0." in exception_info.value.__notes__
    assert len(GraphStore.open(tmp_path)) == 90


def test_map_to_path_uses_bounded_memory(tmp_path):
    store = GraphStore.from_graphs([make_graph(1)] * 400)
    tracemalloc.start()
    store.map(lambda graph: graph._replace(nodes=np.ones((1, 2**18), "f4")), path=tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 150 * 2**20
