"""ProGraML's `GraphTuple`, `GraphBatcher` and batch builders."""

import pickle
import sys

import jax
import networkx as nx
import numpy as np
import pytest
from helpers import assert_equal, get_signature

from jbatch import Budget
from jbatch.programl import (
    EmptyBatch,
    EndOfBatches,
    EpochType,
    FixedCountBuilder,
    GGNNBuilder,
    GraphBatcher,
    GraphLSTMBuilder,
    GraphRecord,
    GraphTuple,
    NodeLSTMBuilder,
    ZeroRBuilder,
)


def make_graph_tuple(node_count, graph_id=0, **fields):
    rng = np.random.default_rng(graph_id)
    edge_counts = [node_count, node_count // 2, 0]
    return GraphTuple(
        [rng.integers(0, max(node_count, 1), (edge_count, 2)) for edge_count in edge_counts],
        [np.arange(edge_count) for edge_count in edge_counts],
        np.stack([np.full(node_count, graph_id), np.arange(node_count) % 2], 1),
        **{"graph_x": [graph_id + 0.7], **fields},
    )


def make_records(node_counts):
    records = []
    for graph_id, node_count in enumerate(node_counts):
        node_y = np.eye(2)[np.arange(node_count) % 2]
        records.append(GraphRecord(graph_id, make_graph_tuple(node_count, graph_id, node_y=node_y)))
    return records


def get_batch_ids(builder, node_counts, epoch_type="test"):
    batches = builder.BatchIterator(epoch_type, make_records(node_counts))
    return [batch.graph_ids for batch in batches]


def test_graph_tuple_merge_round_trips_dtypes_and_empty_graphs():
    graphs = [record.tuple for record in make_records([2, 0, 3, 0])]
    merged = GraphTuple.FromGraphTuples(graphs)
    assert merged.node_count == 5
    assert merged.edge_count == 7
    assert merged.disjoint_graph_count == 4
    assert merged.disjoint_nodes_list.tolist() == [0, 0, 2, 2, 2]
    assert merged.graph_x.tolist() == [[0.7], [1.7], [2.7], [3.7]]
    assert_equal(merged.adjacencies[0][2:], graphs[2].adjacencies[0] + 2)
    assert merged.adjacencies[2].shape == (0, 2)
    assert merged.graph_y_dimensionality == 0
    assert merged.node_y_dimensionality == 2
    assert_equal(list(map(vars, merged.ToGraphTuples())), list(map(vars, graphs)))
    with pytest.raises(TypeError, match="Graph 1 has None in node_y"):
        GraphTuple.FromGraphTuples([graphs[0], make_graph_tuple(2)])
    with pytest.raises(ValueError, match="data adjacency has 1, but there are 1 nodes"):
        GraphTuple([[], [[0, 1]], []], [[], [0], []], [[0, 0]])


def make_program_graph(seed, has_node_labels):
    """Returns a random graph with shuffled node order, parallel edges and an isolated node."""
    rng = np.random.default_rng(seed)
    graph = nx.MultiDiGraph(x=[], y=[])
    for node in rng.permutation(5).tolist():
        graph.add_node(node, x=[node, seed], y=[node / 2] * has_node_labels)
    for source, target, flow, position in rng.integers([4, 4, 3, 9], size=(40, 4)).tolist():
        graph.add_edge(source, target, flow=flow, position=position)
    graph.graph["x" if has_node_labels else "y"] = [seed, 1, 2]
    return graph


def get_sorted_edges(graph):
    return sorted(
        (attributes["flow"], source, target, attributes["position"])
        for source, target, attributes in graph.edges(data=True)
    )


@pytest.mark.parametrize("has_node_labels", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_networkx_conversion_round_trips(seed, has_node_labels):
    nx_graph = make_program_graph(seed, has_node_labels)
    graph_tuple = GraphTuple.CreateFromNetworkX(nx_graph)
    expected_edges = get_sorted_edges(nx_graph)
    flow_arrays = zip(graph_tuple.adjacencies, graph_tuple.edge_positions, strict=True)
    actual_edges = sorted(
        (flow, *endpoints, position)
        for flow, (adjacency, positions) in enumerate(flow_arrays)
        for endpoints, position in zip(adjacency, positions, strict=True)
    )
    assert actual_edges == expected_edges
    expected_counts = [sum(edge[0] == flow for edge in expected_edges) for flow in range(3)]
    assert graph_tuple.control_edge_count == expected_counts[0]
    assert graph_tuple.data_edge_count == expected_counts[1]
    assert graph_tuple.call_edge_count == expected_counts[2]
    assert graph_tuple.edge_position_max == max(edge[3] for edge in expected_edges)
    assert graph_tuple.has_node_y == has_node_labels
    assert graph_tuple.has_graph_x == has_node_labels
    assert graph_tuple.has_graph_y == (not has_node_labels)
    assert graph_tuple.adjacencies.shape == (3,)
    assert graph_tuple.edge_positions.shape == (3,)
    assert graph_tuple.adjacencies[0].dtype == np.int32
    assert graph_tuple.node_x.dtype == np.int64
    assert graph_tuple.node_x[:, 0].tolist() == list(range(5))
    restored_graph = pickle.loads(pickle.dumps(graph_tuple)).ToNetworkx()
    assert get_sorted_edges(restored_graph) == expected_edges
    assert dict(restored_graph.nodes) == dict(nx_graph.nodes)
    assert restored_graph.graph == nx_graph.graph
    assert all(
        restored_graph.edges[source, target, flow]["flow"] == flow
        for flow, source, target, _ in expected_edges
    )


def test_networkx_conversion_indexes_named_nodes_and_rejects_invalid_graphs(monkeypatch):
    nx_graph = nx.DiGraph()
    nx_graph.add_nodes_from(["b", "a"], x=7)
    nx_graph.add_edge("a", "b", flow=2, position=0)
    graph_tuple = GraphTuple.CreateFromNetworkX(nx_graph)
    assert graph_tuple.adjacencies[2].tolist() == [[1, 0]]
    assert graph_tuple.node_x.tolist() == [[7], [7]]
    assert GraphTuple.CreateFromNetworkX(nx.MultiDiGraph()).edge_position_max == 0
    with pytest.raises(TypeError, match="directed"):
        GraphTuple.CreateFromNetworkX(nx_graph.to_undirected())
    for attributes, overrides, message in (
        (nx_graph.nodes["a"], {"y": [1]}, "Node 'b' has no 'y'"),
        (nx_graph.nodes["a"], {"x": [1, 2]}, "Node 'a' has 'x' of shape"),
        (nx_graph.edges["a", "b"], {"flow": -1}, "edge from 'a' to 'b'"),
    ):
        attributes.update(overrides)
        with pytest.raises(ValueError, match=message):
            GraphTuple.CreateFromNetworkX(nx_graph)
    monkeypatch.setitem(sys.modules, "networkx", None)
    with pytest.raises(ImportError, match=r"jbatch-jax\[networkx\]"):
        graph_tuple.ToNetworkx()


@pytest.mark.parametrize("copy", [False, True])
def test_set_features_and_labels_preserves_original_and_other_fields(copy):
    original = GraphTuple.FromGraphTuples([make_graph_tuple(2), make_graph_tuple(3)])
    updated = original.SetFeaturesAndLabels(
        node_y=np.zeros((5, 0)), graph_y=[[0.5], [1.5]], copy=copy
    )
    assert original.node_y is None
    assert original.graph_y is None
    assert updated.node_y.shape == (5, 0)
    assert_equal(vars(updated) | {"node_y": None, "graph_y": None}, vars(original))
    assert [graph.graph_y.tolist() for graph in updated.ToGraphTuples()] == [[0.5], [1.5]]
    for updated_array, original_array in (
        (updated.node_x, original.node_x),
        (updated.edge_positions[0], original.edge_positions[0]),
    ):
        assert not (copy and np.shares_memory(updated_array, original_array))
    assert copy or np.shares_memory(updated.node_x, original.node_x)
    with pytest.raises(ValueError, match="graph_x needs 2 rows"):
        original.SetFeaturesAndLabels(graph_x=[1])


@pytest.mark.parametrize(
    ("node_counts", "options", "expected_ids", "excluded_ids"),
    [
        ([4, 3, 3, 5, 6, 2], {}, [[0, 1, 2], [3], [4, 5]], []),
        ([1] * 5, {"max_graph_count": 2}, [[0, 1], [2, 3], [4]], []),
        ([1] * 5, {"exact_graph_count": 2}, [[0, 1], [2, 3]], [4]),
        ([3, 20, 3, 3], {"max_node_count_limit_handler": "skip"}, [[0, 2, 3]], [1]),
        ([20, 3, 3], {"max_node_count_limit_handler": "skip"}, [[1, 2]], [0]),
        ([3, 20, 3, 3], {"max_node_count_limit_handler": "include"}, [[0], [1], [2, 3]], []),
        ([3, 3, 6, 6, 1, 1], {"exact_graph_count": 2}, [[0, 1], [3, 4]], [2, 5]),
    ],
)
def test_graph_batcher_applies_node_and_graph_limits(
    node_counts, options, expected_ids, excluded_ids
):
    graphs = (record.tuple for record in make_records(node_counts))
    batcher = GraphBatcher(graphs, max_node_count=10, **options)
    assert [batch.graph_x[:, 0].astype(int).tolist() for batch in batcher] == expected_ids
    assert batcher.skipped + batcher.dropped == excluded_ids


def test_graph_batcher_buffers_overflowing_graph_and_rejects_invalid_input():
    graphs = [record.tuple for record in make_records([6, 6, 20])]
    batcher = GraphBatcher(iter(graphs), max_node_count=10)
    next(batcher)
    assert batcher.last_graph is graphs[1]
    with pytest.raises(ValueError, match="graph 2, whose size 20 is over the limit of 10"):
        list(batcher)
    with pytest.raises(ValueError, match="Unknown max_node_count_limit_handler"):
        GraphBatcher([], max_node_count_limit_handler="cut")


def test_fixed_count_builder_follows_batch_protocol():
    builder = FixedCountBuilder(2)
    train_records = iter(make_records([1] * 3))
    test_records = iter(make_records([1] * 3))
    batches = [
        builder.MakeBatch(EpochType.TRAIN, records)
        for records in (train_records, test_records, train_records, train_records)
    ]
    assert batches == [
        ([0, 1], 123, False),
        ([0, 1], 123, False),
        ([2], 123, False),
        EndOfBatches(),
    ]
    assert builder.batch_count == 3
    assert batches[0].graph_count == 2
    assert EmptyBatch() == ([], None, False)
    epoch = builder.epoch("val", make_records([1] * 5))
    assert epoch.graph_count == 5
    assert sum(batch.graph_count for batch in epoch.batches) == 5
    with pytest.raises(ValueError, match="no batches"):
        list(builder.epoch("val", []).batches)


def test_zero_r_builder_never_exceeds_size_limit():
    assert get_batch_ids(ZeroRBuilder(10), [3, 3, 3]) == [[0], [1], [2]]
    (batch,) = ZeroRBuilder(13).BatchIterator("train", make_records([3, 2]))
    assert batch.data.y.argmax(1).tolist() == [0, 1, 0, 0, 1, 0]
    assert batch.data.mask.sum() == 5


def test_ggnn_builder_accounts_for_every_graph_and_aligns_ids_with_rows():
    budget = Budget(n_node=11, n_edge=40, n_graph=9)
    assert get_batch_ids(GGNNBuilder(budget), [4, 3, 3, 5, 6, 2]) == [[0, 1, 2], [3], [4, 5]]
    two_graph_builder = GGNNBuilder(Budget(budget, n_graph=3))
    assert get_batch_ids(two_graph_builder, [1] * 7) == [[0, 1], [2, 3], [4, 5], [6]]
    skip_builder = GGNNBuilder(budget, max_node_count_limit_handler="skip")
    assert get_batch_ids(skip_builder, [3, 20, 3, 3]) == [[0, 2, 3]]
    assert skip_builder.skipped == [1]
    include_builder = GGNNBuilder(budget, max_node_count_limit_handler="include")
    graph_batches = [
        batch.data.disjoint_graph
        for batch in include_builder.BatchIterator("test", make_records([3, 20, 3, 2]))
    ]
    assert [len(batch.node_mask) for batch in graph_batches] == [11, 22, 11]
    assert graph_batches[2].graph.edges["flow"][:7].tolist() == [0, 0, 0, 1, 0, 0, 1]
    min_count_builder = GGNNBuilder(budget, min_graph_count=2)
    assert get_batch_ids(min_count_builder, [4, 4, 9]) == [[0, 1], [2]]
    assert get_batch_ids(min_count_builder, [4, 4, 9], "train") == [[0, 1], []]
    assert min_count_builder.dropped == [2]


def test_graph_lstm_builder_left_pads_right_truncates_and_pads_last_batch():
    def encode_record(record):
        return list(range(1, record.node_count + 1))

    encode_record.max_encoded_length = 3
    builder = GraphLSTMBuilder(encode_record, 99, batch_size=2)
    first_batch, last_batch = builder.BatchIterator("test", make_records([4, 1, 2]))
    assert first_batch.data.encoded_sequences.tolist() == [[1, 2, 3], [99, 99, 1]]
    assert builder.cut_tokens == 1
    assert get_signature(first_batch.data) == get_signature(last_batch.data)
    assert last_batch.data.graph_x.tolist() == [[2.7], [0]]
    assert last_batch.data.graph_mask.tolist() == [True, False]


def test_node_lstm_builder_keeps_partial_batches_and_empty_graphs_and_propagates_errors():
    encodings = [
        ([1, 2, 3, 4, 5, 6], [0, 1, 3], [2, 3, 1]),
        ([7, 8, 9], [2, 0], [1, 2]),
        ([], [], []),
    ]
    builder = NodeLSTMBuilder(
        lambda record: encodings[record.id], 99, max_nodes=4, batch_size=2, padded_sequence_length=8
    )
    first_batch, last_batch = builder.BatchIterator("test", make_records([4, 3, 2]))
    assert first_batch.data.sequences.segment_ids[1].tolist() == [4, 4, 4, 4, 4, 2, 3, 3]
    node_indices = jax.jit(lambda sequences: sequences.node_indices)(first_batch.data.sequences)
    assert node_indices[1].tolist() == [-1, -1, 6, 4]
    assert len(first_batch.data.targets) == 7
    assert last_batch.graph_ids == [2]
    assert get_signature(first_batch.data.sequences) == get_signature(last_batch.data.sequences)
    assert last_batch.data.sequences.to_nodes(np.ones((2, 4)))[1].tolist() == [False, False]
    with pytest.raises(IndexError):
        get_batch_ids(builder, [4, 3, 2, 1])
