"""Ingestion accepts common inputs and preserves their values, axes and field declarations."""

import copy
import pickle
from collections import UserDict, namedtuple

import jax
import jraph
import numpy as np
import pytest
from helpers import (
    LazyDataset,
    assert_equal,
    get_real_ids,
    make_graph,
    make_random_graphs,
    run_python,
)

import jbatch
from jbatch import Budget, GraphLoader, GraphStore, GraphStream, SequenceStore, collate

BUDGET = Budget(n_node=40, n_edge=40, n_graph=6)
ENTRY_POINTS = {
    "collate": lambda graphs, **options: collate(graphs, BUDGET, **options),
    "store": lambda graphs, **options: GraphLoader(
        GraphStore.from_graphs(graphs, **options), BUDGET
    ).epoch(0)[0],
    "loader": lambda graphs, **options: GraphLoader(graphs, BUDGET, **options).epoch(0)[0],
    "stream": lambda graphs, **options: next(
        iter(GraphStream(graphs, BUDGET, packing="in_order", **options))
    ),
    "collater": lambda graphs, **options: (
        jbatch.StaticCollater(graphs, BUDGET, **options)(graphs).data
    ),
}
parametrize_entry_points = pytest.mark.parametrize(
    "make_batch", ENTRY_POINTS.values(), ids=ENTRY_POINTS
)


class BufferReusingDataset:
    """Returns the same `example` at indices 0 to 3, after filling `buffer` with the index."""

    def __init__(self, example, buffer):
        self.example = example
        self.buffer = buffer

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.buffer[...] = index
        return self.example


class BufferReusingIterable(BufferReusingDataset):
    def __iter__(self):
        return (self[index] for index in range(4))


def make_read_only_view(array):
    view = array.view()
    view.flags.writeable = False
    return view


@parametrize_entry_points
@pytest.mark.parametrize("source_class", [BufferReusingDataset, BufferReusingIterable])
@pytest.mark.parametrize("graph_format", ["tuple", "read-only", "strided", "dict", "pyg"])
def test_graph_source_may_reuse_buffer(graph_format, source_class, make_batch):
    buffer = np.zeros((2, 6), np.float32)
    views = {"read-only": make_read_only_view(buffer), "strided": buffer[:, ::2]}
    features = views.get(graph_format, buffer)
    graph = {"x": features, "edge_index": np.zeros((2, 1), int)}
    if graph_format == "pyg":
        from torch_geometric.data import Data

        graph = Data(**graph)
    elif graph_format != "dict":
        graph = make_graph(2, nodes={"x": features})
    batch = make_batch(source_class(graph, buffer))
    assert batch.graph.nodes["x"][:8:2, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("source_class", [BufferReusingDataset, BufferReusingIterable])
def test_sequence_and_item_sources_may_reuse_buffer(source_class, tmp_path):
    buffer = np.zeros(1, int)
    expected = [0, 1, 2, 3]
    source = source_class(buffer, buffer)
    assert SequenceStore.write(tmp_path, source).field("tokens").tolist() == expected
    store = SequenceStore.from_sequences([[5]] * 4, globals=source)
    assert store.field("globals")[:, 0].tolist() == expected
    assert jbatch.pad_sequences(source)[0][:, 0].tolist() == expected
    assert jbatch.ItemLoader(source, batch_size=4).epoch(0)[0].items[:, 0].tolist() == expected
    examples = source_class({"tokens": buffer, "token_counts": [1], "labels": [0]}, buffer)
    batch = jbatch.NodeSequenceLoader(examples, 1, 1, batch_size=4).epoch(0)[0]
    assert batch.tokens[:, 0].tolist() == expected


INDEX_FIELD_STORE = GraphStore.from_graphs(
    [make_graph(3, edges={"rev": np.array([2, 1, 0])})] * 2, index_fields={"rev": "n_edge"}
)


@parametrize_entry_points
@pytest.mark.parametrize(
    ("convert_graph", "field_name"),
    [
        (lambda graph: graph, "rev"),
        (lambda graph: pickle.loads(pickle.dumps(copy.deepcopy(graph))), "rev"),
        (lambda graph: graph._asdict(), "rev"),
        (lambda graph: graph._replace(edges={"rev": graph.edges["rev"].tolist()}), "rev"),
        (lambda graph: graph._replace(n_node=3, n_edge=3), "rev"),
        (lambda graph: graph._replace(edges={"back": graph.edges["rev"]}), "back"),
    ],
)
def test_graph_from_store_retains_field_declarations(convert_graph, field_name, make_batch):
    graphs = list(map(convert_graph, INDEX_FIELD_STORE))
    for source in (graphs, LazyDataset(graphs), graphs):
        assert make_batch(source).graph.edges[field_name][:6].tolist() == [2, 1, 0, 5, 4, 3]


def test_array_derived_from_index_field_is_not_offset():
    graphs = [
        graph._replace(edges={**graph.edges, "one": np.ones_like(graph.edges["rev"])})
        for graph in INDEX_FIELD_STORE
    ]
    assert collate(graphs, BUDGET).graph.edges["one"][:6].tolist() == [1] * 6
    graphs = [
        graph._replace(edges={"half": graph.edges["rev"] // 2}) for graph in INDEX_FIELD_STORE
    ]
    assert collate(graphs, BUDGET).graph.edges["half"][:6].tolist() == [1, 0, 0] * 2


def test_field_declarations_are_applied_preserved_and_validated():
    undeclared_store = GraphStore.from_graphs(INDEX_FIELD_STORE, index_fields={"rev": None})
    assert collate(undeclared_store, BUDGET).graph.edges["rev"][:6].tolist() == [2, 1, 0] * 2
    with pytest.raises(ValueError, match="already read"):
        GraphLoader(INDEX_FIELD_STORE, BUDGET, index_fields={"rev": None})
    sizes = INDEX_FIELD_STORE.sizes
    budget = Budget(n_node=9, n_edge=6, n_graph=3)
    for copied_sizes in (
        sizes.copy(),
        dict(sizes),
        copy.deepcopy(sizes),
        {axis: counts[[0, 1]] for axis, counts in sizes.items()},
    ):
        assert len(jbatch.BudgetSampler(copied_sizes, budget)) == 2
    for misspelled_axis in ("n_nodes", "n_Node", "n_ndoe", "n_node.x"):
        with pytest.raises(ValueError, match="too similar to the existing axes"):
            GraphStore.from_graphs([make_graph(2)], axes={"x": misspelled_axis})
    assert "n_hedge" in GraphStore.from_graphs([make_graph(2, 3)], axes={"x": "n_hedge"}).sizes


def test_ambiguous_edge_type_name_raises():
    endpoints = {("a", "_to", "b"): [0]}
    graph = {"n_node": {"a": 1, "a_": 2, "b": 1}, "senders": endpoints, "receivers": endpoints}
    with pytest.raises(ValueError, match="parses as an edge type from 'a_'"):
        GraphStore.from_graphs([graph])


@parametrize_entry_points
def test_pyg_subclass_with_custom_increments_raises(make_batch):
    import torch
    from torch_geometric.data import Data

    class BipartiteData(Data):
        def __inc__(self, key, value, *args, **kwargs):
            return torch.tensor([[2], [3]]) if key == "edge_index" else 0

    class VariableIncrementData(Data):
        def __inc__(self, key, value, *args, **kwargs):
            return int(self.y) if key == "group" else super().__inc__(key, value, *args, **kwargs)

    with pytest.raises(ValueError, match=r"offsets edge_index by \[2, 3\].*HeteroData"):
        make_batch([BipartiteData(num_nodes=5, edge_index=torch.tensor([[1], [2]]))] * 2)
    graphs = [VariableIncrementData(num_nodes=2, y=y, group=torch.tensor([0])) for y in (0, 3)]
    with pytest.raises(ValueError, match="PyG would add an offset to group"):
        make_batch(graphs)


def make_molecule(n_node, **attributes):
    return {"z": np.ones(n_node, int), "pos": np.ones((n_node, 3)), **attributes}


@parametrize_entry_points
def test_axis_is_not_inferred_from_coincidental_size(make_batch):
    water = make_molecule(3, dipole=np.ones(3), stress=np.eye(3), forces=np.eye(3))
    graph = make_batch([water] * 2).graph
    assert set(graph.nodes) == {"z", "pos", "forces"}
    assert set(graph.globals) == {"dipole", "stress"}
    for graphs in (
        [make_molecule(3, y=np.ones(3))] * 2,
        [make_molecule(12, y=np.ones(12))],
        [make_molecule(2, u=np.ones(2))],
        [make_molecule(3, total_force=np.ones(3))] * 2,
        [make_molecule(12, label_mask=np.ones(12))],
    ):
        with pytest.raises(ValueError, match=r"matches the axes.*axes="):
            make_batch(graphs)
    batch = make_batch([make_molecule(12, y=np.ones(12))], axes={"y": "n_graph"})
    assert "y" in batch.graph.globals
    citation_graph = {
        "num_nodes": 9,
        "x": np.ones((9, 2)),
        "y": np.arange(9),
        "train_mask": np.ones(9, bool),
    }
    assert set(make_batch([citation_graph]).graph.nodes) == {"x", "y", "train_mask"}


def test_collate_is_independent_of_previous_calls():
    cartesian_class = namedtuple("Cart", "a b")
    polar_class = namedtuple("Polar", "a b")
    for nodes_class in (cartesian_class, polar_class, cartesian_class):
        graph = make_graph(2, nodes=nodes_class(np.ones(2), np.ones(2)))
        assert type(collate([graph], BUDGET).graph.nodes) is nodes_class
        assert type(next(jbatch.dynamically_batch([graph], **BUDGET)).nodes) is nodes_class
    graphs = [make_molecule(n_node, u=np.ones(n_node)) for n_node in (2, 3)]
    assert "u" in collate(graphs, BUDGET).graph.nodes
    graphs = [make_molecule(n_node, u=np.ones(2)) for n_node in (2, 3)]
    assert "u" in collate(graphs, BUDGET).graph.globals


def test_collate_applies_declarations_after_call_with_undeclared_graphs():
    graph = make_graph(2, edges={"twin": np.int32([1, 0])})
    store = GraphStore.from_graphs([graph] * 2, index_fields={"twin": "n_edge"})
    collate([jax.tree.map(jax.numpy.asarray, example) for example in store], BUDGET)
    assert collate(list(store), BUDGET).graph.edges["twin"][:4].tolist() == [1, 0, 3, 2]


def test_stream_may_start_with_empty_big_endian_array():
    graphs = [make_graph(n_node, nodes=np.ones(n_node, ">f4")) for n_node in (0, 0, 2)]
    budget = Budget(BUDGET, n_graph=2)
    *_, last_batch = GraphStream(iter(graphs), budget, lookahead=1, packing="in_order")
    assert last_batch.graph.nodes[:2].tolist() == [1, 1]


def test_edge_index_on_node_type_raises_unless_declared():
    import torch
    from torch_geometric.data import HeteroData

    graph = HeteroData()
    graph["a"].x = torch.ones(3)
    graph["a"].edge_index = torch.tensor([[0, 1], [1, 2]])
    with pytest.raises(ValueError, match="edge_index"):
        GraphStore.from_graphs([graph])
    options = {"axes": {"edge_index": "n_own"}, "index_fields": {"edge_index": "n_node.a"}}
    store = GraphStore.from_graphs([graph], **options)
    assert store.field("edge_index").tolist() == [[0, 1], [1, 2]]


def test_strings_are_copied_between_stores_unless_excluded(tmp_path):
    graphs = [make_molecule(n_node, smiles="C" * n_node, note="a", junk=1.0) for n_node in (1, 2)]
    store = GraphStore.write(tmp_path, graphs)
    store = GraphStore.write(tmp_path, store, exclude_keys=["junk", "note"])
    assert store.strings(1) == {"globals.smiles": "CC"}
    assert store[1].globals == {}
    jraph_graphs = [make_graph(1, globals={"smiles": "C", "note": "a"})]
    for source in (store, jraph_graphs, [make_molecule(1, smiles="C", note="a")]):
        strings = GraphStore.from_graphs(source, exclude_keys="note").strings(0)
        assert strings == {"globals.smiles": "C"}


def test_stop_iteration_from_user_code_raises_runtime_error(tmp_path):
    class StopIterationDataset(LazyDataset):
        def __getitem__(self, index):
            if index == 3:
                raise StopIteration
            return self.graphs[index]

    source = StopIterationDataset([make_graph(1)] * 10)
    sizes = {"n_node": [1] * 10, "n_edge": [1] * 10}
    for read_source in (
        lambda: GraphStore.from_graphs(source),
        lambda: GraphStore.write(tmp_path, source),
        lambda: list(GraphLoader(source, BUDGET, sizes=sizes, prefetch=1)),
        lambda: list(GraphStream(source, BUDGET)),
        lambda: SequenceStore.from_sequences(StopIterationDataset([[1]] * 10)),
        lambda: INDEX_FIELD_STORE.map(lambda graph: next(iter([]))),
        lambda: GraphLoader(INDEX_FIELD_STORE, BUDGET, transform=lambda graph, rng: next(iter([]))),
    ):
        with pytest.raises(RuntimeError, match="StopIteration"):
            read_source()


@pytest.mark.parametrize("n_graph", [4, 5])
def test_padding_is_not_read_as_data(n_graph):
    graphs = [make_graph(2), make_graph(3)]
    batch = collate(graphs, Budget(BUDGET, n_graph=n_graph), fill={"y": np.nan})
    for padded in (batch.graph, jraph.pad_with_graphs(jraph.batch_np(graphs), 9, 9, n_graph)):
        with pytest.raises(ValueError, match="looks padded"):
            GraphStore.from_graphs(padded)
    assert_equal(list(GraphStore.from_graphs(jax.device_put(batch))), graphs)


def test_sequence_store_accepts_globals_as_columns_or_rows(tmp_path):
    columns = {"a": [0, 1], "b": [5, 6]}
    expected = list(SequenceStore.from_sequences([[1], [2, 3]], globals=columns))
    assert expected[1].globals["b"].tolist() == [6]
    for globals_source in (columns, UserDict(columns), iter([{"a": 0, "b": 5}, {"a": 1, "b": 6}])):
        store = SequenceStore.write(tmp_path, iter([[1], [2, 3]]), globals=globals_source)
        assert_equal(list(store), expected)
    with pytest.raises(ValueError, match="globals has 2 rows"):
        SequenceStore.write(tmp_path, iter([[1]] * 3), globals=columns)


def test_sequence_loader_reads_tokenizer_output_with_label():
    rows = [
        UserDict(input_ids=[7] * length, attention_mask=[1] * length, label=length)
        for length in (1, 2)
    ]
    columns = UserDict({key: [row[key] for row in rows] for key in rows[0]})
    for source in (rows, iter(rows), columns):
        (batch,) = jbatch.SequenceLoader(source, batch_size=2)
        assert batch.tokens["input_ids"].tolist() == [[0, 7], [7, 7]]
        assert batch.globals["label"].tolist() == [1, 2]


@pytest.mark.parametrize("is_declared", [False, True])
def test_index_field_columns_may_target_different_axes(is_declared, tmp_path):
    import torch
    from torch_geometric.data import HeteroData

    graph = HeteroData()
    edge_type = ("user", "rates", "item")
    graph["user"].num_nodes = 2
    graph["item"].node_id = torch.arange(3)
    graph[edge_type].edge_index = torch.zeros(2, 2, dtype=torch.long)
    graph[edge_type].edge_label_index = torch.tensor([[1], [1]])
    graph[edge_type].edge_label = torch.ones(1)
    options = {
        "axes": {"edge_label_index": "n_link", "edge_label": "n_link"},
        "index_fields": {"edge_label_index": ("n_node.user", "n_node.item")},
    }
    store = GraphStore.write(tmp_path, [graph] * 2, **(options if is_declared else {}))
    budget = Budget(dict.fromkeys(store.sizes, 8), n_graph=3)
    for batch in (*GraphLoader(store, budget), collate(list(store), budget)):
        ((axis, extras),) = batch.extras.items()
        pairs = extras["user__rates__item.edge_label_index"]
        assert pairs[:2].tolist() == [[1, 1], [3, 4]]
        assert not batch.node_mask["user"][pairs[2:, 0]].any()
        assert not batch.node_mask["item"][pairs[2:, 1]].any()
        merged_batch = batch.merge_types()
        merged_pairs = merged_batch.extras[axis]["user__rates__item.edge_label_index"][:2]
        assert merged_batch.graph.nodes["type_id"][merged_pairs].tolist() == [[1, 0]] * 2


@parametrize_entry_points
@pytest.mark.parametrize(
    "attributes", [{}, {"edge_attr": np.array([], object)}, {"edge_attr": None}]
)
def test_graph_without_edges_may_omit_edge_attributes(attributes, make_batch):
    graph_with_edge = make_molecule(2, edge_index=[[0], [1]], edge_attr=np.float32([[5, 6]]))
    batch = make_batch([make_molecule(1, **attributes), graph_with_edge])
    edge_attr = batch.graph.edges["edge_attr"]
    assert edge_attr[0].tolist() == [5, 6]
    assert edge_attr.dtype == np.float32


def test_entire_chunk_or_batch_may_omit_edge_attributes(tmp_path):
    graph_with_edge = make_molecule(2, edge_index=[[0], [1]], edge_attr=[[5, 6]])
    graphs = [make_molecule(1)] * 4096 + [graph_with_edge]
    assert GraphStore.write(tmp_path, graphs).field("edge_attr").tolist() == [[5, 6]]
    assert len(get_real_ids(GraphLoader(LazyDataset(graphs[-9:]), BUDGET))) == 9


@pytest.mark.filterwarnings("ignore:Sparse")
def test_pyg_sparse_adjacency_and_sampler_attributes_are_read():
    import torch
    from torch_geometric.data import Data
    from torch_geometric.transforms import ToSparseTensor

    pyg_graph = Data(x=torch.ones(3), edge_index=torch.tensor([[0, 1], [1, 2]]))
    graph = GraphStore.from_graphs(iter([ToSparseTensor()(pyg_graph)]))[0]
    assert graph.senders.tolist() == [0, 1]
    assert graph.receivers.tolist() == [1, 2]
    assert graph.edges == {}
    pyg_graph.laplacian = torch.eye(3).to_sparse()
    assert len(GraphStore.from_graphs(iter([pyg_graph]), exclude_keys=["laplacian"])) == 1
    subgraphs = [
        Data(x=torch.ones(2), batch_size=2, input_id=torch.tensor([0, 1])) for _ in range(2)
    ]
    batch_globals = collate(subgraphs, BUDGET).graph.globals
    assert batch_globals["batch_size"][:2].tolist() == [2, 2]
    assert batch_globals["input_id"][1].tolist() == [0, 1]


@parametrize_entry_points
def test_nested_attribute_may_span_several_axes(make_batch):
    graphs = [make_molecule(2, info={"charge": np.array([1.0, 2.0]), "energy": 3.0})] * 2
    graph = make_batch(graphs, axes={"info.charge": "n_node", "info.energy": "n_graph"}).graph
    assert graph.nodes["info"]["charge"][:4].tolist() == [1, 2, 1, 2]
    assert graph.globals["info"]["energy"][:2].tolist() == [3, 3]


def test_invalid_endpoint_in_batched_graph_is_reported_with_input_value():
    batched_graph = jraph.batch_np([make_graph(3), make_graph(2)])
    batched_graph.receivers[-1] = 1
    with pytest.raises(ValueError, match=r"Graph 1 has 1 in receivers.*start at 3"):
        GraphStore.from_graphs(batched_graph)


def test_unknown_numpy_struct_layout_uses_slow_path():
    from jbatch._src.kernel.inspection import can_read_structs

    assert can_read_structs()
    output = run_python("""
import jraph, numpy as np, jbatch
from jbatch._src.kernel import inspection
inspection._DTYPE += 8
ones = np.ones(1, int)
graph = jraph.GraphsTuple(ones, None, ones - 1, ones - 1, None, ones, ones)
for _ in range(2):
    batch = jbatch.collate([graph] * 2, jbatch.Budget(n_node=3, n_edge=2, n_graph=3))
is_compiled = hasattr(inspection.inspect_examples.call, "stats")
print(inspection.can_read_structs(), batch.graph.senders, is_compiled)
""")
    assert output.strip() == "False [0 1] False"


def test_seeded_split_is_stable_across_versions():
    store = GraphStore.from_graphs(make_random_graphs(8)).with_fields({"globals.id": np.arange(8)})
    ids = store.split([0.5, 0.5], seed=3)[0].field("id")
    assert ids.tolist() == [1, 2, 6, 7]
