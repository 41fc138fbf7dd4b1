"""Every input format, through every entry point, matches a reference batching loop."""

import pickle
from typing import NamedTuple

import jax
import jraph
import ml_dtypes
import numpy as np
import pytest
from helpers import LazyDataset, assert_equal

from jbatch import Budget, GraphLoader, GraphStore, GraphStream, StaticCollater, collate

DTYPES = [bool, "i1", "u2", "i4", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]
GRAPHS_PER_BATCH = 3


class Dataset(NamedTuple):
    """Graphs whose fields are dicts keyed by type. Homogeneous graphs use the key `None`."""

    graphs: list
    endpoint_types: dict  # Maps each edge type to its sender and receiver node types.
    options: dict

    @property
    def is_heterogeneous(self):
        return None not in self.endpoint_types


def make_random_dataset(seed):
    rng = np.random.default_rng(seed)
    endpoint_types = {None: (None, None)}
    if seed % 3 == 0:
        endpoint_types = {"a__to__a_": ("a", "a_"), "a___by__a_": ("a_", "a_")}
    node_types = sorted(set().union(*endpoint_types.values()), key=str)
    node_dtype, edge_dtype, label_dtype = (DTYPES[index] for index in rng.choice(len(DTYPES), 3))
    feature_width = rng.integers(1, 4)

    def sample_array(dtype, *shape):
        return rng.integers(0, 9, shape).astype(dtype)

    def sample_graph(index):
        must_be_nonempty = index == 1
        n_node = {
            node_type: int(rng.integers(5)) + 2 * must_be_nonempty for node_type in node_types
        }
        edges = {}
        senders = {}
        receivers = {}
        for edge_type, (sender_type, receiver_type) in endpoint_types.items():
            has_endpoints = bool(n_node[sender_type] * n_node[receiver_type])
            edge_count = int(rng.integers(7) + must_be_nonempty) * has_endpoints
            senders[edge_type] = rng.integers(max(n_node[sender_type], 1), size=edge_count)
            receivers[edge_type] = rng.integers(max(n_node[receiver_type], 1), size=edge_count)
            edges[edge_type] = {"edge_attr": sample_array(edge_dtype, edge_count, 2)}
            if seed % 2:
                edges[edge_type]["edge_twin"] = rng.permutation(edge_count)
        nodes = {
            node_type: {"x": sample_array(node_dtype, node_count, feature_width)}
            for node_type, node_count in n_node.items()
        }
        graph_globals = {"y": sample_array(label_dtype, 1)}
        if seed % 5 < 2:
            graph_globals["name"] = f"g{index}"
        n_edge = {edge_type: len(indices) for edge_type, indices in senders.items()}
        return jraph.GraphsTuple(nodes, edges, receivers, senders, graph_globals, n_node, n_edge)

    index_fields = {
        f"{qualify_name('edges', edge_type)}.edge_twin": qualify_name("n_edge", edge_type)
        for edge_type in endpoint_types
    }
    options = {"index_fields": index_fields} if seed % 2 else {}
    return Dataset([sample_graph(index) for index in range(11)], endpoint_types, options)


def qualify_name(name, type_name):
    return name if type_name is None else f"{name}.{type_name}"


def unwrap_homogeneous_fields(graph):
    fields = {name: by_type[None] for name, by_type in graph._asdict().items() if None in by_type}
    return graph._replace(**fields)


def to_graphs_tuples(dataset):
    def to_size_arrays(sizes):
        return {type_name: np.array([size]) for type_name, size in sizes.items()}

    def convert_graph(graph):
        n_node = to_size_arrays(graph.n_node)
        n_edge = to_size_arrays(graph.n_edge)
        return unwrap_homogeneous_fields(graph._replace(n_node=n_node, n_edge=n_edge))

    return list(map(convert_graph, dataset.graphs))


def to_sparse_dicts(dataset):
    """Returns dicts with `None` for features that have no rows, and with Python `int` sizes."""

    def drop_empty_features(features, sizes):
        return {name: values if sizes[name] else None for name, values in features.items()}

    def convert_graph(graph):
        nodes = drop_empty_features(graph.nodes, graph.n_node)
        edges = drop_empty_features(graph.edges, graph.n_edge)
        return unwrap_homogeneous_fields(graph._replace(nodes=nodes, edges=edges))._asdict()

    return list(map(convert_graph, dataset.graphs))


def to_attribute_dicts(dataset, to_array=np.asarray):
    def convert_graph(graph):
        nodes = {
            node_type: jax.tree.map(to_array, features)
            for node_type, features in graph.nodes.items()
        }
        edges = {}
        for edge_type, features in graph.edges.items():
            edge_index = to_array(np.array([graph.senders[edge_type], graph.receivers[edge_type]]))
            edges[edge_type] = jax.tree.map(to_array, features) | {"edge_index": edge_index}
        graph_globals = graph.globals | {"y": to_array(graph.globals["y"])}
        if not dataset.is_heterogeneous:
            return nodes[None] | edges[None] | graph_globals
        relation_names = {"a__to__a_": "to", "a___by__a_": "by"}
        edges_by_triple = {
            (sender_type, relation_names[edge_type], receiver_type): edges[edge_type]
            for edge_type, (sender_type, receiver_type) in dataset.endpoint_types.items()
        }
        return nodes | edges_by_triple | graph_globals

    return list(map(convert_graph, dataset.graphs))


def to_pyg_graphs(dataset):
    from torch_geometric.data import Data, HeteroData

    from jbatch.torch.containers import as_tensor

    def to_hetero_data(attributes):
        graph_globals = {key: attributes.pop(key) for key in ("y", "name") if key in attributes}
        return HeteroData.from_dict(attributes | {"_global_store": graph_globals})

    convert_graph = to_hetero_data if dataset.is_heterogeneous else Data.from_dict
    return list(map(convert_graph, to_attribute_dicts(dataset, as_tensor)))


def to_store_examples(dataset):
    return list(GraphStore.from_graphs(to_graphs_tuples(dataset), **dataset.options))


def compute_reference_batch(dataset, ids, budget):
    """Returns the unpadded arrays of a batch by dotted path, with index offsets added in a loop."""
    arrays_by_path = {}
    offsets = dict.fromkeys(budget, 0)
    for graph_id in ids:
        graph = dataset.graphs[graph_id]
        fields = {"globals.y": graph.globals["y"]}
        for node_type, nodes in graph.nodes.items():
            fields[f"{qualify_name('nodes', node_type)}.x"] = nodes["x"]
            fields[qualify_name("n_node", node_type)] = np.int32([graph.n_node[node_type]])
        for edge_type, (sender_type, receiver_type) in dataset.endpoint_types.items():
            edge_axis = qualify_name("n_edge", edge_type)
            senders = graph.senders[edge_type] + offsets[qualify_name("n_node", sender_type)]
            receivers = graph.receivers[edge_type] + offsets[qualify_name("n_node", receiver_type)]
            fields[edge_axis] = np.int32([graph.n_edge[edge_type]])
            fields[qualify_name("senders", edge_type)] = np.int32(senders)
            fields[qualify_name("receivers", edge_type)] = np.int32(receivers)
            for key, values in graph.edges[edge_type].items():
                path = f"{qualify_name('edges', edge_type)}.{key}"
                fields[path] = np.int32(values + offsets[edge_axis]) if "twin" in key else values
        for path, values in fields.items():
            arrays_by_path.setdefault(path, []).append(values)
        offsets = {axis: offset + fields.get(axis, [0])[0] for axis, offset in offsets.items()}
    return {path: np.concatenate(arrays) for path, arrays in arrays_by_path.items()}


def write_and_pickle_store(graphs, options, directory):
    return pickle.loads(pickle.dumps(GraphStore.write(directory, graphs, **options)))


def make_concatenated_store(graphs, options, directory):
    store = GraphStore.from_graphs(graphs, **options)
    disk_store = write_and_pickle_store(store[4:9], {}, directory)
    mapped_store = store[9:].map(lambda graph: graph)
    return GraphStore.concat([store[:4], disk_store, mapped_store])


def run_static_collater(graphs, budget, options, directory):
    collater = StaticCollater(graphs, budget, **options)
    starts = range(0, len(graphs), GRAPHS_PER_BATCH)
    return [collater(graphs[start : start + GRAPHS_PER_BATCH]).data for start in starts]


ENTRY_POINTS = {
    "list": lambda graphs, budget, options, _: GraphLoader(graphs, budget, **options),
    "write": lambda graphs, budget, options, directory: GraphLoader(
        write_and_pickle_store(iter(graphs), options, directory), budget
    ),
    "concat": lambda graphs, budget, options, directory: GraphLoader(
        make_concatenated_store(graphs, options, directory), budget
    ),
    "lazy": lambda graphs, budget, options, _: GraphLoader(LazyDataset(graphs), budget, **options),
    "transform": lambda graphs, budget, options, _: GraphLoader(
        GraphStore.from_graphs(graphs, **options), budget, transform=lambda graph, rng: graph
    ),
    "stream": lambda graphs, budget, options, _: GraphStream(
        iter(graphs), budget, packing="in_order", lookahead=4, **options
    ),
    "collater": run_static_collater,
    "collate": lambda graphs, budget, options, _: [
        collate(graphs, Budget(budget, n_graph=len(graphs) + 1), **options)
    ],
    "batches": lambda graphs, budget, options, _: GraphLoader(
        list(GraphLoader(graphs, budget, stack=2, **options)), budget
    ),
}


def assert_batch_matches_reference(batch, expected, entry_point):
    actual = {
        jax.tree_util.keystr(key_path, simple=True, separator="."): leaf
        for key_path, leaf in jax.tree_util.tree_leaves_with_path(batch.graph)
    }
    actual_dtypes = {path: values.dtype for path, values in actual.items()}
    expected_dtypes = {path: values.dtype for path, values in expected.items()}
    assert actual_dtypes == expected_dtypes, entry_point
    assert_equal({path: values[: len(expected[path])] for path, values in actual.items()}, expected)
    for path, values in actual.items():
        if path.endswith(("x", "y", "attr")):
            assert not values[len(expected[path]) :].any(), (entry_point, path)


@pytest.mark.parametrize(
    "convert_dataset",
    [to_graphs_tuples, to_sparse_dicts, to_attribute_dicts, to_pyg_graphs, to_store_examples],
)
@pytest.mark.parametrize("seed", range(12))
def test_entry_points_match_reference_loop(seed, convert_dataset, tmp_path):
    dataset = make_random_dataset(seed)
    graphs = convert_dataset(dataset)
    options = {} if convert_dataset is to_store_examples else dataset.options
    node_limits = {qualify_name("n_node", node_type): 60 for node_type in dataset.graphs[0].n_node}
    edge_limits = {qualify_name("n_edge", edge_type): 80 for edge_type in dataset.endpoint_types}
    budget = Budget(node_limits | edge_limits, n_graph=GRAPHS_PER_BATCH + 1)
    for entry_point, make_batches in ENTRY_POINTS.items():
        start = 0
        for batch in make_batches(graphs, budget, options, tmp_path):
            stop = start + int(batch.graph_mask.sum())
            expected = compute_reference_batch(dataset, range(start, stop), budget)
            assert_batch_matches_reference(batch, expected, entry_point)
            start = stop
        assert start == len(graphs), entry_point
    if "name" in dataset.graphs[0].globals and convert_dataset is not to_store_examples:
        store = make_concatenated_store(graphs, options, tmp_path)
        assert store.field("name").tolist() == [graph.globals["name"] for graph in dataset.graphs]
