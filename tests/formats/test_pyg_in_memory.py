"""PyG's collated tensors match its individual graphs, and both `edge_index` layouts agree."""

import re

import jax
import numpy as np
import pytest
import torch
from helpers import assert_equal
from torch_geometric.data import Data, HeteroData, InMemoryDataset

import jbatch
from jbatch import GraphStore
from jbatch._src.formats.pyg import edge_index as pyg_edges
from jbatch._src.formats.pyg import in_memory as pyg_in_memory


def make_dataset(graphs):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = InMemoryDataset.collate(graphs)
    return dataset


def make_graphs(graph_factory, graph_count=40):
    torch.manual_seed(0)
    sizes = np.random.default_rng(0).integers((1, 0), (8, 9), (graph_count, 2)).tolist()
    return [
        graph_factory(index, n_node, n_edge, torch.randint(n_node, (2, n_edge)))
        for index, (n_node, n_edge) in enumerate(sizes)
    ]


def make_basic_graph(index, n_node, n_edge, edge_index):
    x = torch.randn(n_node, 3)
    edge_attr = torch.randint(9, (n_edge, 2))
    return Data(x, edge_index, edge_attr, y=index, name=f"g{index}")


def make_mixed_dtype_graph(index, n_node, n_edge, edge_index):
    return Data(
        edge_index=edge_index.int(),
        num_nodes=n_node,
        y=torch.randn(5),
        charge=np.arange(n_node, dtype=np.float32),
        tags=[index] * n_node,
        words=["w"] * n_node,
        half=torch.ones(n_node, dtype=torch.bfloat16),
        cell=torch.randn(3, 3),
        score=torch.tensor(0.5, requires_grad=True),
        edge_label_index=edge_index[:, :2],
    )


def make_heterogeneous_graph(index, n_node, n_edge, edge_index):
    graph = HeteroData(y=torch.tensor([index]), name=f"g{index}")
    graph["a"].x = torch.randn(n_node, 2)
    graph["b"].num_nodes = n_node + 1
    graph["b"].kind = torch.arange(n_node + 1)
    graph["a", "to", "b"].edge_index = edge_index
    graph["a", "to", "b"].weight = torch.randn(n_edge)
    return graph


def make_mesh_graph(index, n_node, n_face, edge_index):
    return Data(pos=torch.randn(n_node, 3), face=torch.randint(n_node, (3, n_face)))


def assert_stores_equal(actual, expected):
    assert actual.columns.schema == expected.columns.schema
    assert_equal(list(actual), list(expected))
    actual_strings = [actual.strings(index) for index in range(len(actual))]
    assert actual_strings == [expected.strings(index) for index in range(len(expected))]


@pytest.mark.parametrize(
    ("graph_factory", "options"),
    [
        (make_basic_graph, {}),
        (make_basic_graph, {"exclude_keys": ["x", "name"], "optional": ["y"]}),
        (make_mixed_dtype_graph, {}),
        (make_heterogeneous_graph, {}),
        (make_mesh_graph, {"axes": {"face": "n_face"}, "index_fields": {"face": "n_node"}}),
    ],
)
@pytest.mark.parametrize(
    "select_subset",
    [
        lambda dataset: dataset,
        lambda dataset: dataset[5:30],
        lambda dataset: dataset.shuffle()[:30],
        lambda dataset: torch.utils.data.Subset(dataset[::2], [9, 1, 1, 4, 7]),
    ],
)
def test_collated_tensors_match_individual_graphs(
    graph_factory, options, select_subset, tmp_path, monkeypatch
):
    monkeypatch.setattr(pyg_in_memory, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(pyg_edges, "_BLOCK_LENGTH", 16)
    dataset = select_subset(make_dataset(make_graphs(graph_factory)))
    with monkeypatch.context() as patch:
        # PyG calls `separate` to build an individual graph, so this forces the fast path.
        patch.setattr("torch_geometric.data.in_memory_dataset.separate", None)
        in_memory_store = GraphStore.from_graphs(dataset, **options)
        disk_store = GraphStore.write(tmp_path, dataset, **options)
    expected = GraphStore.from_graphs([dataset[index] for index in range(len(dataset))], **options)
    assert_stores_equal(in_memory_store, expected)
    assert_equal(list(disk_store), list(expected))
    assert disk_store.strings(3) == expected.strings(3)


def test_store_copies_dataset_tensors():
    dataset = make_dataset(make_graphs(make_basic_graph))
    store = GraphStore.from_graphs(dataset)
    expected = GraphStore.from_graphs(list(dataset))
    for name in ("x", "edge_index", "edge_attr", "y"):
        dataset._data[name].zero_()
    assert_stores_equal(store, expected)


def test_edited_transformed_and_nonstandard_datasets_match_individual_graphs():
    def make_graph_without_node_count(index, n_node, n_edge, edge_index):
        return Data(node_kind=torch.ones(n_node))

    def make_graph_with_edge_pairs(index, n_node, n_edge, edge_index):
        return Data(torch.ones(n_node), torch.randint(n_node, (3, 2)))

    edited = make_dataset(make_graphs(make_basic_graph))
    edited[3]  # Indexing caches the graph in `_data_list`.
    edited._data_list[3].x = edited[3].x + 1
    transformed = make_dataset(make_graphs(make_basic_graph))
    transformed.transform = lambda graph: graph.update({"y": graph.y + 1})
    without_node_counts = make_dataset(make_graphs(make_graph_without_node_count))
    with_edge_pairs = make_dataset(make_graphs(make_graph_with_edge_pairs))
    for dataset in (edited, transformed, without_node_counts, with_edge_pairs, edited[:0]):
        assert_stores_equal(GraphStore.from_graphs(dataset), GraphStore.from_graphs(list(dataset)))


@pytest.mark.parametrize(
    "corrupt_graph",
    [
        lambda graph, is_invalid: graph.edge_index[:, :1].fill_(-1 if is_invalid else 0),
        lambda graph, is_invalid: graph.edge_index[1, :1].fill_(2**16 * is_invalid),
        lambda graph, is_invalid: graph.update({"edge_index": graph.edge_index.float()}),
        lambda graph, is_invalid: graph.update({"odd": torch.ones(graph.num_nodes + is_invalid)}),
        lambda graph, is_invalid: graph.update({"num_nodes": graph.num_nodes + is_invalid}),
        lambda graph, is_invalid: graph.update({"root_index": torch.tensor([0])}),
        lambda graph, is_invalid: graph.update({"name": 1 if is_invalid else "a"}),
    ],
)
def test_dataset_errors_match_individual_graph_errors(corrupt_graph, monkeypatch):
    monkeypatch.setattr(pyg_edges, "_BLOCK_LENGTH", 16)
    graphs = make_graphs(make_basic_graph)
    for index, graph in enumerate(graphs):
        corrupt_graph(graph, is_invalid=index > 20)
    with pytest.raises((TypeError, ValueError)) as expected:
        GraphStore.from_graphs(list(make_dataset(graphs)[2:]))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        GraphStore.from_graphs(make_dataset(graphs)[2:])


def make_graphs_in_both_layouts(edge_counts, graph_class=dict):
    """Returns graphs with `edge_index` of shape `[2, E]`, and the same graphs with `[E, 2]`."""
    to_array = np.array if graph_class is dict else torch.tensor

    def build_graph(edge_index):
        return graph_class(x=to_array(np.ones(9)), edge_index=to_array(edge_index.copy()))

    edge_indices = [np.arange(2 * n_edge).reshape(2, n_edge) for n_edge in edge_counts]
    coo_graphs = [build_graph(edge_index) for edge_index in edge_indices]
    pair_graphs = [build_graph(edge_index.T) for edge_index in edge_indices]
    return coo_graphs, pair_graphs


class LazyList(list):
    """A `list` subclass, so that a loader reads each graph only when it is sampled."""


BUDGET = jbatch.Budget(n_node=20, n_edge=8, n_graph=3)
ENTRY_POINTS = {
    "store": lambda graphs: list(GraphStore.from_graphs(graphs)),
    "collate": lambda graphs: jbatch.collate(
        graphs, jbatch.Budget(n_node=300, n_edge=99, n_graph=30)
    ),
    "lazy": lambda graphs: list(jbatch.GraphLoader(LazyList(graphs), BUDGET)),
    "stream": lambda graphs: list(jbatch.GraphStream(iter(graphs), BUDGET, lookahead=4)),
}


@pytest.mark.parametrize("graph_class", [dict, Data])
@pytest.mark.parametrize("read_graphs", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@pytest.mark.parametrize("initial_edge_counts", [[2, 3], [3, 1], [0, 2]])
def test_pair_layout_matches_coo_layout(read_graphs, graph_class, initial_edge_counts):
    edge_counts = [*initial_edge_counts, *[2] * 9, 0, 4, 2, 2, 1, 2, 2]
    coo_graphs, pair_graphs = make_graphs_in_both_layouts(edge_counts, graph_class)
    actual = jax.tree.leaves(read_graphs(pair_graphs))
    assert_equal(actual, jax.tree.leaves(read_graphs(coo_graphs)))


def test_static_collater_retains_pair_layout_across_calls():
    def collate_batches(graphs):
        collater = jbatch.StaticCollater(graphs[:2], BUDGET)
        batches = [collater(graphs[start : start + 2]) for start in range(0, len(graphs), 2)]
        return jax.tree.leaves(batches)

    coo_graphs, pair_graphs = make_graphs_in_both_layouts([2, 3, 2, 2, 2, 2, 3, 1, 2, 2], Data)
    assert_equal(collate_batches(coo_graphs), collate_batches(pair_graphs))


def test_2x2_edge_index_is_coo_unless_other_graphs_use_pairs():
    coo_graphs, pair_graphs = make_graphs_in_both_layouts([2, 3])
    assert GraphStore.from_graphs(pair_graphs[:1]).field("senders").tolist() == [0, 2]
    assert GraphStore.from_graphs(pair_graphs)[0].senders.tolist() == [0, 1]
    assert GraphStore.from_graphs(coo_graphs)[0].senders.tolist() == [0, 1]


@pytest.mark.parametrize("read_graphs", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_mixed_edge_index_layouts_raise(read_graphs):
    coo_graphs, pair_graphs = make_graphs_in_both_layouts([3] * 12)
    with pytest.raises(ValueError, match=r"Graph 12 has edge_index of shape \(3, 2\), but"):
        read_graphs(coo_graphs + pair_graphs)
    with pytest.raises(ValueError, match=r"Graph 12 has edge_index of shape \(2, 3\), but"):
        read_graphs(pair_graphs + coo_graphs)


def test_stream_raises_on_pair_layout_detected_after_lookahead():
    _, pair_graphs = make_graphs_in_both_layouts([2] * 12 + [3])
    with pytest.raises(ValueError, match=r"\(2, 2\), which was read as \(2, E\)"):
        ENTRY_POINTS["stream"](pair_graphs)
