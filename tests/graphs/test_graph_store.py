"""`GraphStore` input formats, dtypes, subsets and validation."""

import copy
import re
from collections import namedtuple
from importlib import import_module

import jax
import jax.numpy as jnp
import jraph
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_equal, make_graph, make_random_graphs

from jbatch import Budget, GraphLoader, GraphStore, NeighborLoader, collate

Pair = namedtuple("Pair", "left right")
BUDGET = Budget(n_node=32, n_edge=64, n_graph=5)


def test_store_round_trips_graphs_without_mutating_input():
    graphs = make_random_graphs(30)
    snapshot = copy.deepcopy(graphs)
    batched_graphs = [jraph.batch_np(graphs[:7]), graphs[7], jraph.batch_np(graphs[8:])]
    for source in (graphs, iter(graphs), batched_graphs, jraph.batch_np(graphs)):
        store = GraphStore.from_graphs(source)
        assert_equal(list(store), snapshot)
        assert store.sizes["n_node"].tolist() == [graph.n_node[0] for graph in graphs]
    assert_equal(graphs, snapshot)
    assert_equal(batched_graphs[0], jraph.batch_np(snapshot[:7]))


def test_from_arrays_copies_input_and_returns_read_only_arrays():
    nodes = np.arange(3.0)
    endpoints = np.array([0, 1], np.uint8)
    store = GraphStore.from_arrays(
        n_node=[3], n_edge=[2], senders=endpoints, receivers=endpoints, nodes=nodes
    )
    nodes[:] = 9
    endpoints[:] = 9
    assert store[0].nodes.tolist() == [0, 1, 2]
    assert store[0].senders.tolist() == [0, 1]
    assert nodes.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        store[0].nodes[0] = 1


def make_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert_array",
    [
        np.ndarray.tolist,
        jnp.asarray,
        lambda array: import_module("torch").tensor(array),
        make_read_only_copy,
        np.asfortranarray,
        lambda array: array.repeat(2, axis=0)[::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        *(
            lambda array, dtype=dtype: array.astype(dtype) if array.dtype.kind == "i" else array
            for dtype in ("i1", "u1", "i2", "u4", "i8", "u8")
        ),
    ],
)
def test_batch_is_independent_of_input_array_type_and_memory_layout(convert_array):
    graphs = [make_graph(3), make_graph(0, 0), make_graph(4, 0), make_graph(5, 9)]
    expected = collate(graphs, BUDGET)
    converted_graphs = [jax.tree.map(convert_array, graph) for graph in graphs]
    for _ in range(2):  # The second call may use the cached fast path.
        assert_equal(collate(converted_graphs, BUDGET), expected)
    assert_equal(collate([graphs[0], *converted_graphs[1:]], BUDGET), expected)
    concatenated = jax.tree.map(lambda *leaves: convert_array(np.concatenate(leaves)), *graphs)
    store = GraphStore.from_arrays(**concatenated._asdict())
    assert_equal(next(iter(GraphLoader(store, BUDGET))), expected)


@pytest.mark.parametrize("dtype", [bool, "i1", "u2", "f2", ml_dtypes.bfloat16, "f8", "c8", "i2,f4"])
def test_loader_preserves_pytree_structure_and_dtype(dtype):
    def make_features(n_node):
        rows = np.arange(1, 2 * n_node + 1).astype(dtype).reshape(n_node, 2)
        return {"a": [rows, None], "b": Pair(rows[:, :, None], (rows[:, :0],))}

    graphs = [
        make_graph(n_node, nodes=make_features(n_node), edges=None, globals=None)
        for n_node in (2, 3)
    ]
    (batch,) = GraphLoader(graphs, BUDGET)
    expected = jraph.pad_with_graphs(jraph.batch_np(graphs), **BUDGET)
    assert_equal(batch.graph.nodes, expected.nodes)
    assert {leaf.dtype for leaf in jax.tree.leaves(batch.graph.nodes)} == {np.dtype(dtype)}
    assert batch.graph.edges is batch.graph.globals is None


def test_mixed_dtypes_are_promoted_losslessly_across_dataset():
    graphs = [make_graph(1, globals=label) for label in (1, 1.5)]
    loader = GraphLoader(graphs, Budget(BUDGET, n_graph=2))
    actual = [(batch.graph.globals[0], batch.graph.globals.dtype) for batch in loader]
    assert actual == [(1, "f8"), (1.5, "f8")]
    half_precision_arrays = [np.ones(1, ml_dtypes.bfloat16), np.ones(1, np.float16)]
    store = GraphStore.from_graphs([make_graph(1, nodes=nodes) for nodes in half_precision_arrays])
    assert store[0].nodes.dtype == "f4"
    with pytest.raises(ValueError, match="Graph 0 has int64 values in globals"):
        GraphStore.from_graphs([make_graph(1, globals=label) for label in (2**60 + 1, 0.5)])


def test_strings_are_excluded_from_batch_and_retrievable_by_id():
    graphs = [
        make_graph(
            2, nodes={"x": np.ones(2), "tag": ["é", f"<{index}>"]}, globals={"name": f"g{index}"}
        )
        for index in range(4)
    ]
    subset = GraphStore.from_graphs(graphs)[[3, 1]]
    (batch,) = GraphLoader(subset, BUDGET)
    assert list(batch.graph.nodes) == ["x"]
    assert batch.graph.globals == {}
    assert subset.strings(batch.ids[0]) == {"nodes.tag": ["é", "<3>"], "globals.name": "g3"}
    with pytest.raises(IndexError, match="-1 marks padding"):
        subset.strings(batch.ids[-1])


def test_subsets_share_data_and_reject_out_of_range_ids():
    graphs = make_random_graphs(20)
    store = GraphStore.from_graphs(graphs)
    assert_equal(list(store[2:9][[5, 0]]), [graphs[7], graphs[2]])
    train_store, test_store = store.split([0.75, 0.25], seed=1)
    assert len(train_store) == 15
    assert len(test_store) == 5
    assert train_store.columns.data is store.columns.data
    labels = [graph.globals["y"][0] for graph in (*train_store, *test_store)]
    assert sorted(labels) == sorted(graph.globals["y"][0] for graph in graphs)
    for invalid_ids in (20, -21, [0, 20], [-1]):
        with pytest.raises(IndexError, match="out of range for 20"):
            store[invalid_ids]


def make_pyg_graph(n_node, **attributes):
    import torch
    from torch_geometric.data import Data

    edge_index = torch.tensor([[0, 1, 0], [1, 0, n_node - 1]])
    return Data(
        x=torch.rand(n_node, 2), edge_index=edge_index, edge_attr=torch.rand(3), **attributes
    )


def test_pyg_input_preserves_attribute_names():
    import torch
    from torch_geometric.data import Batch, InMemoryDataset

    graphs = [
        make_pyg_graph(
            n_node, y=n_node, force=torch.rand(n_node, 3), cell=torch.rand(5, 3), name="a"
        )
        for n_node in (2, 4)
    ]
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = InMemoryDataset.collate(graphs)
    for source in (graphs, dataset, [Batch.from_data_list(graphs)]):
        graph = GraphStore.from_graphs(source)[1]
        assert_equal(graph.nodes, {"x": graphs[1].x.numpy(), "force": graphs[1].force.numpy()})
        assert_equal(graph.edges, {"edge_attr": graphs[1].edge_attr.numpy()})
        assert_equal(graph.globals, {"y": np.array([4]), "cell": graphs[1].cell.numpy()[None]})
        assert graph.receivers.tolist() == [1, 0, 3]


def test_ambiguous_pyg_attributes_raise_unless_declared():
    import torch

    graphs = [make_pyg_graph(3, w=torch.rand(3))]
    with pytest.raises(ValueError, match=r"w matches the axes \['n_node', 'n_edge'\].*axes="):
        GraphStore.from_graphs(graphs)
    assert "w" in GraphStore.from_graphs(graphs, axes={"w": "n_edge"})[0].edges
    graphs = [make_pyg_graph(n_node, sample_index=torch.tensor([n_node + 5])) for n_node in (2, 3)]
    with pytest.raises(ValueError, match="PyG would add an offset to sample_index"):
        GraphStore.from_graphs(graphs)
    batch = collate(graphs, BUDGET, index_fields={"sample_index": None})
    assert batch.graph.globals["sample_index"][:2].tolist() == [7, 8]
    graphs = [make_pyg_graph(2, w=torch.rand(2)), make_pyg_graph(4, w=torch.rand(5))]
    with pytest.raises(ValueError, match="w matches no axis: graph 1 has 5 rows"):
        GraphStore.from_graphs(graphs)
    with pytest.raises(TypeError, match=r"Graph 0 has a object.*exclude_keys"):
        GraphStore.from_graphs([make_pyg_graph(2, mol=object())])
    assert len(GraphStore.from_graphs([make_pyg_graph(2, mol=object())], exclude_keys=["mol"])) == 1


def test_store_reads_bfloat16_tensor_with_requires_grad():
    import torch
    from torch_geometric.data import Data

    features = torch.tensor([[1.5], [2.0]], dtype=torch.bfloat16, requires_grad=True)
    nodes = GraphStore.from_graphs([Data(x=features)])[0].nodes["x"]
    assert nodes.dtype == ml_dtypes.bfloat16
    assert nodes.tolist() == [[1.5], [2.0]]


def test_store_reads_ogb_graph_label_pairs():
    graph = {"edge_index": [[0], [1]], "edge_feat": [[7]], "node_feat": None, "num_nodes": 2}
    edgeless_graph = {"edge_index": [], "edge_feat": [], "node_feat": None, "num_nodes": 1}
    examples = [(graph, np.array([1.0, 2.0])), (edgeless_graph, np.array([3.0, 4.0]))]
    store = GraphStore.from_graphs(examples)
    assert store[1].globals["y"].tolist() == [[3, 4]]
    assert store[1].edges["edge_feat"].shape == (0, 1)
    assert store[1].senders.dtype == np.int32


def test_store_copies_buffers_reused_by_generator(tmp_path):
    import torch
    from torch_geometric.data import Data

    def generate_frames(graph, buffer):
        for step in range(3):
            buffer[:] = step
            yield graph

    jraph_graph = make_graph(2)
    pyg_graph = Data(x=torch.zeros(2, 1))
    for graph, buffer in ((jraph_graph, jraph_graph.nodes["x"]), (pyg_graph, pyg_graph.x)):
        for store in (
            GraphStore.from_graphs(generate_frames(graph, buffer)),
            GraphStore.write(tmp_path, generate_frames(graph, buffer)),
        ):
            assert [frame.nodes["x"][0, 0] for frame in store] == [0, 1, 2]


def test_field_mixing_strings_and_numbers_raises():
    with pytest.raises(TypeError, match=r"Graph 1 has 1\.5 in globals\.y, but others have text"):
        GraphStore.from_graphs([make_graph(1, globals={"y": label}) for label in ("NA", 1.5)])


def test_index_fields_are_not_inferred_from_names():
    graphs = [
        make_graph(n_node, globals={"sample_index": index}) for n_node, index in ((3, 7), (2, 8))
    ]
    assert collate(graphs, BUDGET).graph.globals["sample_index"][:2].tolist() == [7, 8]


INVALID_FIELD_CASES = [
    ({"receivers": np.array([0, 2], np.int32)}, "Graph 1 has 2 in receivers, but its n_node is 2"),
    ({"senders": np.array([-1, 0], np.int32)}, "Graph 1 has -1 in senders"),
    ({"senders": np.array([0, 2**32], np.int64)}, "Graph 1 has 4294967296 in senders"),
    ({"senders": np.array([0.0, 1.0])}, "Graph 1 has float64 in senders"),
    ({"senders": np.zeros(3, np.int32)}, "Graph 1 has 3 rows in senders, but its n_edge is 2"),
    ({"n_node": np.array([-2], np.int32)}, "Example 1 has n_node=-2"),
    ({"nodes": {"x": np.zeros((3, 3), "f4")}}, "Graph 1 has 3 rows in nodes.x"),
    ({"nodes": {"x": np.zeros((2, 4), "f4")}}, r"Graph 1 has rows of shape \(4,\) in nodes.x"),
    ({"nodes": {"z": np.zeros((2, 3), "f4")}}, r"Graph 1 has the keys \['z'\] in nodes"),
    ({"nodes": {"x": [[1, 2, 3], [1]]}}, "Graph 1 has an invalid nodes.x: its rows differ"),
    ({"nodes": {"x": np.ma.masked_less(np.eye(2, 3, dtype="f4"), 1)}}, "masked entries"),
    ({"nodes": {"x": None}}, "Graph 1 has None in nodes.x"),
    ({"edges": None}, "Graph 1 has None in edges"),
    ({"globals": {"y": np.zeros(2, "f4")}}, "Graph 1 has 2 rows in globals.y"),
]


@pytest.mark.parametrize(("invalid_fields", "message"), INVALID_FIELD_CASES)
def test_invalid_graph_error_names_graph_and_field(invalid_fields, message):
    valid_graph = make_graph(2)
    graphs = [valid_graph, valid_graph._replace(**invalid_fields), valid_graph]
    with pytest.raises((ValueError, TypeError), match=message):
        GraphStore.from_graphs(graphs)
    collate([valid_graph], BUDGET)  # Caches a template; the fast path must validate too.
    with pytest.raises((ValueError, TypeError), match=message):
        collate(graphs, BUDGET)


def test_edge_crossing_graph_boundary_raises():
    endpoints = {"senders": [0], "receivers": [2]}
    with pytest.raises(ValueError, match="Graph 0 has 2 in receivers"):
        GraphStore.from_arrays(n_node=[2, 3], n_edge=[1, 0], **endpoints)
    endpoint_arrays = {name: np.array(indices) for name, indices in endpoints.items()}
    batched_graph = jraph.batch_np([make_graph(2, 1, **endpoint_arrays), make_graph(3)])
    with pytest.raises(ValueError, match="Graph 0 has 2 in receivers"):
        GraphStore.from_graphs([batched_graph])
    with pytest.raises(ValueError, match=r"nodes has shape \(4,\), but n_node adds up to 5"):
        GraphStore.from_arrays(n_node=[5], n_edge=[1], nodes=np.ones(4), **endpoints)


def test_int32_overflow_raises_unless_x64_is_enabled():
    graphs = [make_graph(1, globals={"id": np.array([value])}) for value in (-(2**31), 2**32 + 5)]
    store = GraphStore.from_graphs(graphs)
    collate(graphs[:1], BUDGET)
    for batch_graphs in (lambda: GraphLoader(store, BUDGET), lambda: collate(graphs, BUDGET)):
        with pytest.raises(ValueError, match=r"Graph 1 has the value 4294967301 in globals\.id"):
            batch_graphs()
    assert len(GraphLoader(store[:1], BUDGET)) == 1
    with jax.enable_x64():
        assert GraphLoader(store, BUDGET).epoch(0)[0].graph.globals["id"][1] == 2**32 + 5


def test_scalars_are_globals_in_graph_with_one_node_and_one_edge():
    graph = {"x": [[1.0, 2.0]], "edge_index": [[0], [0]], "temperature": 300.0, "node_count": 1}
    assert GraphStore.from_graphs([graph])[0].globals.keys() == {"temperature", "node_count"}


def test_suggested_index_fields_for_heterogeneous_links_match_pyg_offsets():
    torch = pytest.importorskip("torch")
    from torch_geometric.data import Batch, HeteroData

    graph = HeteroData(user={"num_nodes": 2}, film={"num_nodes": 5})
    graph["user", "rates", "film"].edge_index = torch.tensor([[0, 1, 1], [4, 2, 0]])
    graph["user", "rates", "film"].y_index = torch.tensor([[1, 0, 0], [3, 3, 1]])
    index_fields = {"y_index": ("n_node.user", "n_node.film")}
    with pytest.raises(ValueError, match=re.escape(f"index_fields={index_fields}")):
        GraphStore.from_graphs([graph] * 2)
    batch = collate(GraphStore.from_graphs([graph] * 2, index_fields=index_fields))
    expected = Batch.from_data_list([graph] * 2)["rates"].y_index.T.tolist()
    assert batch.graph.edges["user__rates__film"]["y_index"][:6].tolist() == expected


@pytest.mark.parametrize("is_heterogeneous", [False, True])
@pytest.mark.parametrize("options", [{}, {"neg_sampling_ratio": 0.0}, {"split_labels": True}])
def test_neighbor_loader_samples_pyg_random_link_split(is_heterogeneous, options):
    import torch
    from torch_geometric.data import Data
    from torch_geometric.transforms import RandomLinkSplit

    torch.manual_seed(0)
    graph = Data(x=torch.rand(50, 2), edge_index=torch.randint(50, (2, 200)))
    edge_type = ("user", "follows", "user")
    label_key = "pos_edge_label" if "split_labels" in options else "edge_label"
    hetero_graph = graph.to_heterogeneous(node_type_names=["user"], edge_type_names=[edge_type])
    split_links = RandomLinkSplit(edge_types=edge_type, **options)
    train_graph, _, _ = split_links(hetero_graph if is_heterogeneous else graph)
    edge_storage = train_graph[edge_type] if is_heterogeneous else train_graph
    seed_pairs = edge_storage[f"{label_key}_index"].T
    labels = edge_storage[label_key]
    seeds = {edge_type: seed_pairs} if is_heterogeneous else seed_pairs
    loader = NeighborLoader(train_graph, [2], seeds=seeds, labels=labels, batch_size=8)

    def gather_endpoint_features(batch):
        nodes = batch.graph.nodes["user"] if is_heterogeneous else batch.graph.nodes
        return nodes["x"][batch.extras["n_seed"]["index"]]

    np.testing.assert_array_equal(loader.predict(gather_endpoint_features), graph.x[seed_pairs])
