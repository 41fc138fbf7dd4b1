"""`jax.export` of functions of every batch type, with static and with symbolic shapes."""

import pickle
from operator import attrgetter

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from helpers import run_python
from jax import export

import jbatch
from jbatch import Budget, collate, nn

BOND = ("atom", "binds", "metal")
PAIR_AXES = ("n_node", "n_node")
GRAPH = {
    "pos": np.float32([[0, 0], [3, 4]]),
    "edge_index": [[0, 1, 1], [1, 0, 1]],
    "cell": np.eye(2, dtype=np.float32)[None],
    "hops": np.eye(2, dtype=np.int32),
    "triplets": [0, 2],
}
GRAPH_OPTIONS = {
    "axes": {"hops": PAIR_AXES, "triplets": "n_triplet", "cell": "n_graph", "charge": "n_node"},
    "index_fields": {"triplets": "n_edge"},
    "optional": ["charge"],
}
HETEROGENEOUS_GRAPH = {
    "n_node": {"atom": 2, "metal": 1},
    "nodes": {"atom": {"x": np.float32([1, 2])}, "metal": {"x": np.float32([3])}},
    "senders": {BOND: [0, 1]},
    "receivers": {BOND: [0, 0]},
}
TEXTS = [{"ids": [1, 2, 3], "score": 1.5}, {"ids": [4, 5]}]
NODE_SEQUENCES = [{"tokens": [1, 2, 3], "token_counts": [2, 1], "labels": [0, 1]}]
# The padded lengths under which batches are exported. Each becomes a symbol.
LENGTHS = (11, 13, 17, 19)


def make_graph_batch(margin=0):
    n_node, n_edge, n_triplet, n_graph = np.add(LENGTHS, margin).tolist()
    budget = Budget(n_node=n_node, n_edge=n_edge, n_triplet=n_triplet, n_graph=n_graph, max_nodes=4)
    return collate([GRAPH, {**GRAPH, "charge": np.float32([1, 2])}], budget, **GRAPH_OPTIONS)


def make_heterogeneous_batch(margin=0):
    axes = ("n_node.atom", "n_node.metal", "n_edge.atom__binds__metal", "n_graph")
    budget = Budget(dict(zip(axes, np.add(LENGTHS, margin).tolist(), strict=True)))
    return collate([HETEROGENEOUS_GRAPH] * 2, budget)


def make_text_batch(margin=0, **options):
    loader = jbatch.SequenceLoader(
        TEXTS,
        11 + margin,
        batch_size=13 + margin,
        fill={"ids": -100},
        optional=["score"],
        **options,
    )
    return loader.epoch(0)[0]


def make_packed_batch(margin=0):
    return make_text_batch(margin, layout="packed", max_segments=17 + margin)


def make_node_sequence_batch(margin=0):
    lengths = (11 + margin, 13 + margin)
    return jbatch.NodeSequenceLoader(NODE_SEQUENCES, *lengths, batch_size=17 + margin).epoch(0)[0]


def make_batches():
    graphs = [collate([HETEROGENEOUS_GRAPH]).real_graphs()[0]] * 2
    examples = [{"graph": graph, "label": 1, "name": "text"} for graph in graphs]
    budget = Budget.fit(jbatch.GraphStore.from_graphs(graphs).sizes, batch_size=2)
    large_graph = {"x": np.ones((3, 1), np.float32), "edge_index": GRAPH["edge_index"]}
    return {
        "graphs": make_graph_batch(),
        "heterogeneous": make_heterogeneous_batch(),
        "neighbors": jbatch.NeighborLoader(large_graph, [2], batch_size=2).epoch(0)[0],
        "padded": make_text_batch(),
        "packed": make_packed_batch(),
        "windows": jbatch.BPTTLoader(range(20), 4, batch_size=2).epoch(0)[0],
        "node sequences": make_node_sequence_batch(),
        "items": jbatch.ItemLoader(range(5), batch_size=2).epoch(0)[0],
        "collated": jbatch.StaticCollater(examples, budget=budget)(examples),
    }


@pytest.mark.parametrize("registration_index", [0, 2])
def test_all_batch_types_run_in_fresh_process_that_registers_graphs_tuple(
    registration_index, tmp_path
):
    pytest.importorskip("flatbuffers")
    batches = make_batches()
    increment_leaves = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree))
    (tmp_path / "function").write_bytes(export.export(increment_leaves)(batches).serialize())
    (tmp_path / "batches").write_bytes(pickle.dumps(batches))
    statements = [
        "import jbatch",
        "exported = jax.export.deserialize((directory / 'function').read_bytes())",
    ]
    statements.insert(
        registration_index,
        "jax.export.register_namedtuple_serialization(jraph.GraphsTuple, serialized_name='graph')",
    )
    run_python(f"""
import pathlib, pickle, jax.export, jraph, numpy as np
directory = pathlib.Path({str(tmp_path)!r})
{"; ".join(statements)}
batches = pickle.loads((directory / "batches").read_bytes())
outputs = exported.call(batches)
expected = jax.tree.map(lambda leaf: leaf + 1, batches)
jax.tree.map(np.testing.assert_array_equal, outputs, expected)
assert type(outputs["graphs"].graph) is jraph.GraphsTuple
assert outputs["graphs"].present("charge").any()
assert outputs["packed"].fills == batches["packed"].fills
""")


def test_batch_flattens_like_named_tuple_of_graphs_tuple():
    batch = make_graph_batch()
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch)]
    assert {".graph.nodes['pos']", ".graph.senders", ".ids"} <= set(paths)
    copied = jax.tree.map(
        lambda node: node, batch, is_leaf=lambda node: isinstance(node, jraph.GraphsTuple)
    )
    assert type(copied.graph) is jraph.GraphsTuple


def compute_graph_outputs(batch):
    positions = batch.graph.nodes["pos"]
    cell = batch.graph.globals["cell"]
    vectors = nn.edge_vectors(positions, batch)
    lengths = nn.edge_lengths(positions, batch, shift=vectors, cell=cell)
    dense, dense_mask = nn.to_dense(positions, batch)
    without_width = batch._replace(declared=None)
    return [
        [batch.mask(axis) for axis in (*batch.axes, PAIR_AXES)],
        [batch.graph_of(axis) for axis in batch.axes],
        batch.present("charge"),
        [nn.pool(positions, batch, name) for name in ("sum", "mean", "max", "min")],
        nn.sum_messages(lengths, batch),
        nn.masked_sum(positions, batch.node_mask),
        nn.masked_mean(lengths, batch.edge_mask, weights=lengths),
        nn.masked_mean(positions, batch.node_mask, denominator=3),
        nn.zero_padding(batch),
        nn.BatchNorm(2)(positions, batch.node_mask),
        nn.from_dense(dense, batch),
        nn.to_dense(positions, without_width, max_nodes=3),
        nn.to_dense_adjacency(batch, lengths),
        nn.to_dense_adjacency(without_width, max_nodes=3),
        dense_mask,
        jax.grad(lambda values: jnp.sum(nn.edge_lengths(values, batch)))(positions),
    ]


def compute_heterogeneous_outputs(batch):
    messages = batch.graph.nodes["atom"]["x"][batch.graph.senders["__".join(BOND)]]
    totals = nn.sum_messages(messages, batch, edge_type=BOND)
    return batch.node_mask, batch.edge_mask, totals, batch.merge_types().graph._asdict()


def compute_text_outputs(batch):
    names = ("mask", "sequence_mask", "positions", "targets", "target_mask")
    pooled = [nn.pool(batch.tokens["ids"], batch, name) for name in ("sum", "mean", "max")]
    return attrgetter(*names)(batch), batch.present("score"), pooled


def compute_packed_outputs(batch):
    return compute_text_outputs(batch), batch.attention_mask(), batch.get_segment_offsets()


@pytest.mark.parametrize(
    ("make_batch", "compute_outputs"),
    [
        (make_graph_batch, compute_graph_outputs),
        (make_heterogeneous_batch, compute_heterogeneous_outputs),
        (make_text_batch, compute_text_outputs),
        (make_packed_batch, compute_packed_outputs),
        (make_node_sequence_batch, attrgetter("mask", "node_mask", "node_indices")),
    ],
)
def test_symbolic_export_matches_static_shapes_under_other_budget(make_batch, compute_outputs):
    symbol_by_length = dict(zip(LENGTHS, export.symbolic_shape("a, b, c, d"), strict=True))

    def make_spec(array):
        shape = [symbol_by_length.get(length, length) for length in array.shape]
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

    function = jax.jit(lambda batch: compute_outputs(batch))
    exported = export.export(function)(jax.tree.map(make_spec, make_batch()))
    batch = make_batch(margin=10)
    jax.tree.map(np.testing.assert_allclose, exported.call(batch), function(batch))
