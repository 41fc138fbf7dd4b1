"""Errors that suggest a remedy: the call fails with that message, and the remedy makes it work.

Remedies that need files, workers or several devices are tested beside their features.
"""

import importlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jraph
import numpy as np
import pytest
from flax import nnx
from helpers import LazyDataset, make_graph

import jbatch
from jbatch import Budget, GraphLoader, GraphStore, SequenceLoader, SequenceStore, nn, programl

BUDGET = Budget(n_node=16, n_edge=16, n_graph=4)
GRAPHS = [make_graph(2), make_graph(3)]
STORE = GraphStore.from_graphs(GRAPHS)
SEQUENCES = [[1, 2, 3], [4, 5, 6, 7, 8]]
SIDES = [{"source": [1, 2, 3], "target": [4]}]
SIDE_LENGTHS = {"source": 2, "target": 2}
PAIR_AXES = {"distance": ("n_node", "n_node")}
PAIR_GRAPH = {"num_nodes": 2, "distance": np.eye(2, dtype=int)}
NODE_SEQUENCES = [{"tokens": [7, 8], "token_counts": [1, 1], "labels": [0, 1]}]
HETEROGENEOUS = {
    "a": {"x": [[1.0]]},
    "b": {"x": [[2.0]]},
    ("a", "to", "b"): {"edge_index": [[0], [0]]},
}
HETEROGENEOUS_BUDGET = Budget.fit(GraphStore.from_graphs([HETEROGENEOUS]).sizes, batch_size=1)
GRAPH_TUPLE = programl.GraphTuple(
    [[[0, 1]], [], []], [[0], [], []], [[0, 0], [1, 1]], graph_y=[0, 1]
)
DISJOINT_TUPLE = programl.GraphTuple.FromGraphTuples([GRAPH_TUPLE] * 2)
RECORDS = [programl.GraphRecord(0, GRAPH_TUPLE)]
PADDED = jraph.pad_with_graphs(GRAPHS[0], 4, 4, 3)
COLLATED = jbatch.StaticCollater(GRAPHS, BUDGET)(GRAPHS)
STACKED = GraphLoader(STORE, BUDGET, stack=2).epoch(0)[0]


class Case(NamedTuple):
    """`function(**failing)` raises `message`, and each remedy overrides some of those arguments."""

    message: str
    function: Callable[..., Any]
    failing: dict[str, Any]
    remedies: tuple[dict[str, Any] | Callable[[], Any], ...]


def make_case(message, function, failing, *remedies):
    """Returns a `Case`. A remedy is a dict of arguments to override, or another call."""
    return Case(message, function, failing, remedies)


def read_graphs(graphs, **options):
    return GraphStore.from_graphs(graphs, **options)


def load_graphs(source=STORE, budget=BUDGET, **options):
    return list(GraphLoader(source, budget, **options))


def stream_graphs(graphs):
    return list(jbatch.GraphStream(graphs, BUDGET, lookahead=1))


def load_sequences(source=SEQUENCES, length=8, **options):
    return list(SequenceLoader(source, length, **{"batch_size": 2} | options))


def read_table(columns, **options):
    table = pytest.importorskip("pyarrow").table(columns)
    return SequenceStore.from_sequences(table, **options)


def predict_sums(per, **options):
    loader = SequenceLoader(SEQUENCES, 4, batch_size=2, **options)
    return loader.predict(
        lambda batch: batch.tokens if per == "token" else batch.ids, per, missing=0
    )


def run_graph_sage(batch):
    return jbatch.models.GraphSAGE(1, 2, rngs=nnx.Rngs(0))(batch, batch.graph.nodes.get("x"))


def make_dense(budget, dtype, **options):
    batch = jbatch.collate(GRAPHS, budget)
    values = np.ones(BUDGET.n_node, dtype)
    return jax.jit(lambda batch: nn.to_dense(values, batch, **options))(batch)


def add_field(tree, name, values):
    return make_graph(2, nodes=tree | {name: values})


def import_shim():
    pytest.importorskip("torch_geometric")
    return importlib.import_module("jbatch.torch")


def make_pyg_graphs(**attributes):
    import_shim()
    return [importlib.import_module("torch_geometric.data").Data(**attributes)] * 2


def count_dynamic_batches(**options):
    graphs = make_pyg_graphs(num_nodes=1)
    return len(import_shim().DynamicBatchSampler(graphs, 2, shuffle=True, **options))


def load_dynamic_batches(option_name):
    graphs = make_pyg_graphs(num_nodes=1)
    sampler = import_shim().DynamicBatchSampler(graphs, 2)
    return list(import_shim().DataLoader(graphs, **{option_name: sampler}))


def iterate_items_twice(items):
    item_set = import_shim().ItemSet(items)
    return [*item_set, *item_set]


# The formatter would put each argument on its own line, and double the length of these tables.
# fmt: off
INPUT_CASES = [
    make_case("different formats. Convert", read_graphs, {"graphs": [GRAPHS[0], {"num_nodes": 1}]},
        {"graphs": GRAPHS}),
    make_case("mixes jraph's names.* Use only", read_graphs,
        {"graphs": [{"n_node": [1], "x": [1.0]}]}, {"graphs": [{"num_nodes": 1, "x": [1.0]}]},
        {"graphs": [{"n_node": [1], "nodes": np.ones(1)}]}),
    make_case("looks padded.*unpad_with_graphs.*jbatch.Batch.*jraph.unbatch", read_graphs,
        {"graphs": [PADDED]}, {"graphs": [jraph.unpad_with_graphs(PADDED)]},
        {"graphs": [jbatch.collate(GRAPHS, BUDGET)]}, {"graphs": jraph.unbatch(PADDED)}),
    make_case(r"matches the axes .* Pass axes=\{'w': 'n_node'\} or", read_graphs,
        {"graphs": [{"num_nodes": 2, "edge_index": [[0, 1], [1, 0]], "w": [1, 2]}]},
        {"axes": {"w": "n_node"}}, {"axes": {"w": "n_edge"}}),
    make_case(r"matches no axis.*axes=\{'w': 'n_w'\}", read_graphs,
        {"graphs": [{"num_nodes": 2, "w": [1] * count} for count in (3, 5)]},
        {"axes": {"w": "n_w"}}),
    make_case(r"offset to root_index.*\{'root_index': 'n_node'\}, or map it to None", read_graphs,
        {"graphs": [{"num_nodes": 3, "root_index": np.array([1])}]},
        {"index_fields": {"root_index": "n_node"}}, {"index_fields": {"root_index": None}}),
    make_case("in a dict is ambiguous.* rename", read_graphs,
        {"graphs": [{"num_nodes": 3, "angle_index": np.zeros((3, 2), int)}]},
        {"graphs": [{"num_nodes": 3, "angles": np.zeros((2, 3), int)}]}),
    make_case("too similar.* Use one of those, or a different name", read_graphs,
        {"graphs": GRAPHS, "axes": {"x": "n_nodes"}}, {"axes": {"x": "n_node"}},
        {"axes": {"x": "n_atom"}}),
    make_case("axes= takes 'n_node'", read_graphs,
        {"graphs": [PAIR_GRAPH], "axes": {"distance": "pairs"}}, {"axes": PAIR_AXES}),
    make_case(r"needs \('n_node', 'n_node'\) in axes=", read_graphs,
        {"graphs": [PAIR_GRAPH, {"num_nodes": 3, "distance": np.eye(3)}]}, {"axes": PAIR_AXES}),
    make_case("Remove it from index_fields=", read_graphs,
        {"graphs": [PAIR_GRAPH], "axes": PAIR_AXES, "index_fields": {"distance": "n_node"}},
        {"index_fields": None}),
    make_case("cannot hold the pair field.* Pass each graph separately", read_graphs,
        {"graphs": [jraph.batch_np([add_field({}, "distance", np.eye(2))] * 2)], "axes": PAIR_AXES},
        {"graphs": [add_field({}, "distance", np.eye(2))] * 2}),
    make_case("no per-graph sizes.* Pass each graph separately", read_graphs,
        {"graphs": [jraph.batch_np(GRAPHS)], "axes": {"x": "n_atom"}}, {"graphs": GRAPHS}),
    make_case("Give it a leading axis of 1.* declare that in axes=", read_graphs,
        {"graphs": [make_graph(2, globals={"y": np.ones(3)})]},
        {"graphs": [make_graph(2, globals={"y": np.ones((1, 3))})]}, {"axes": {"y": "n_label"}}),
    make_case("stack rows into one array", read_graphs,
        {"graphs": [make_graph(2, nodes=[np.ones(3)] * 2)]},
        {"graphs": [make_graph(2, nodes=np.ones((2, 3)))]}),
    make_case("name it in exclude_keys=", read_graphs,
        {"graphs": [{"num_nodes": 1, "source": object()}]}, {"exclude_keys": ["source"]}),
    make_case("Give the field one dtype", read_graphs,
        {"graphs": [{"x": np.array([2**60 + 1])}, {"x": np.array([0.5])}]},
        {"graphs": [{"x": np.array([2.0**60])}, {"x": np.array([0.5])}]}),
    make_case("Two fields have the path .* Rename one", read_graphs,
        {"graphs": [add_field({"a": {"b": np.ones(2)}}, "a.b", np.ones(2))]},
        {"graphs": [add_field({"a": {"b": np.ones(2)}}, "a_b", np.ones(2))]}),
    make_case("Pass them in sizes=",
        partial(
            GraphStore.from_arrays,
            n_node=[1, 1],
            n_edge=[0, 0],
            senders=[],
            receivers=[],
            nodes={"x": np.ones(3)},
        ),
        {"axes": {"x": "n_atom"}}, {"sizes": {"n_atom": [1, 2]}}),
    make_case("not a sequence. Pass per-sequence values in globals=",
        lambda sequences, **options: SequenceStore.from_sequences(sequences, **options),
        {"sequences": [([1, 2]), 3]}, {"sequences": [[1, 2], [3]], "globals": [0, 3]}),
    make_case("name it as a side or in exclude_keys=",
        partial(SequenceStore.from_sequences, [*SIDES, {"source": [1], "target": [4, 5]}]),
        {"sides": ["source"]}, {"sides": ["source", "target"]}, {"exclude_keys": ["target"]}),
    make_case(r"Cast it, or exclude it with exclude_keys=\['day'\]", read_table,
        {"columns": {"ids": [[1]], "day": np.array([3], "M8[s]")}},
        {"columns": {"ids": [[1]], "day": [3]}}, {"exclude_keys": ["day"]}),
    make_case("Replace the null with a value such as NaN", read_table,
        {"columns": {"values": [[1.0, None]]}}, {"columns": {"values": [[1.0, np.nan]]}}),
    make_case("Add the values as a column", read_table,
        {"columns": {"ids": [[1]]}, "globals": {"label": [1]}},
        {"columns": {"ids": [[1]], "label": [1]}, "globals": None}),
]

STORE_CASES = [
    make_case(r"use field\('x'\)", lambda: STORE["x"], {}, lambda: STORE.field("x")),
    make_case(r"as in concat\(\[a, b\]\)", GraphStore.concat, {"stores": STORE},
        {"stores": [STORE, STORE]}),
    make_case(r"as in \{'nodes.pe': rows\}", STORE.with_fields, {"fields": np.ones(5)},
        {"fields": {"nodes.pe": np.ones(5)}}),
    make_case("contains other fields. Remove them", STORE.with_fields,
        {"fields": {"nodes": np.ones(5)}},
        lambda: STORE.with_fields({"nodes.x": None}).with_fields({"nodes": np.ones(5)})),
    make_case(r"is missing the field globals.y.*optional=\['globals.y'\]", GraphStore.concat,
        {"stores": [STORE, STORE.with_fields({"y": None})]}, {"optional": ["globals.y"]}),
    make_case("already read.* GraphStore.from_graphs", load_graphs, {"exclude_keys": ["y"]},
        lambda: load_graphs(GraphStore.from_graphs(STORE, exclude_keys=["y"]))),
]

GRAPH_CASES = [
    make_case("pass a loader batch_size=, or use Budget.fit", load_graphs, {"budget": 2},
        {"budget": None, "batch_size": 2},
        lambda: load_graphs(budget=Budget.fit(STORE.sizes, batch_size=2))),
    make_case("Give each a length, or use Budget.fit", load_graphs, {"source": [HETEROGENEOUS]},
        lambda: load_graphs([HETEROGENEOUS], HETEROGENEOUS_BUDGET)),
    make_case("pass its budgets as the budget, without n_buckets", load_graphs, {"n_buckets": 2},
        lambda: load_graphs(budget=GraphLoader(STORE, batch_size=1, n_buckets=2).budgets)),
    make_case("no length or no index.*from_graphs.*GraphStream",
        lambda: load_graphs(iter(GRAPHS), transform=lambda graph, rng: graph), {},
        lambda: load_graphs(read_graphs(iter(GRAPHS)), transform=lambda graph, rng: graph),
        lambda: stream_graphs(iter(GRAPHS))),
    make_case("Pass sizes= with the maximum.* headroom=", load_graphs,
        {"source": LazyDataset(GRAPHS), "sizes": {"n_node": [2, 2], "n_edge": [2, 3]}},
        {"sizes": STORE.sizes}, {"headroom": 0.5}),
    make_case("Remove it from fill=", load_graphs, {"fill": {"senders": 0, "y": 1}},
        {"fill": {"y": 1}}),
    make_case(r"as in Budget\(budget, max_nodes=64\)",
        partial(jbatch.collate, [PAIR_GRAPH], axes=PAIR_AXES), {"budget": BUDGET},
        {"budget": Budget(BUDGET, max_nodes=64)}),
    make_case("Use max_nodes >= 3", load_graphs, {"budget": Budget(BUDGET, max_nodes=2)},
        {"budget": Budget(BUDGET, max_nodes=3)}),
    make_case(r"Use jax.vmap",
        lambda: load_graphs([HETEROGENEOUS], None, batch_size=1, stack=2)[0].merge_types(), {},
        lambda: jax.vmap(jbatch.Batch.merge_types)(
            load_graphs([HETEROGENEOUS], None, batch_size=1, stack=2)[0]
        )),
    make_case(r"Use batch.merge_types\(\)", lambda: run_graph_sage(jbatch.collate([HETEROGENEOUS])),
        {}, lambda: run_graph_sage(jbatch.collate([HETEROGENEOUS]).merge_types())),
    make_case("Use GraphStream or GraphLoader",
        lambda: list(jbatch.dynamically_batch(iter(read_graphs([HETEROGENEOUS])), 4, 4, 2)), {},
        lambda: load_graphs([HETEROGENEOUS], None, batch_size=1),
        lambda: list(jbatch.GraphStream([HETEROGENEOUS], HETEROGENEOUS_BUDGET))),
    make_case("need a budget, such as Budget.fit", partial(jbatch.StaticCollater, GRAPHS),
        {"batch_size": 2},
        lambda: jbatch.StaticCollater(GRAPHS, Budget.fit(STORE.sizes, batch_size=2))(GRAPHS)),
    make_case(r"For worker processes, use stack=",
        lambda **options: pickle.dumps(GraphLoader(STORE, BUDGET, **options)),
        {"sharding": jax.devices()[0]}, {"sharding": None, "stack": jax.device_count()}),
    make_case("as in missing=np.nan",
        lambda **options: GraphLoader(STORE, Budget(BUDGET, n_node=3), oversize="skip").predict(
            lambda batch: batch.graph.globals["y"], **options
        ),
        {}, {"missing": np.nan}),
    make_case("no dense width", make_dense, {"budget": BUDGET, "dtype": "f4"},
        {"budget": Budget(BUDGET, max_nodes=3)}, {"max_nodes": 3}),
    make_case(r"Pass floats, or .* Budget\(budget, max_nodes=3\)", make_dense,
        {"budget": BUDGET, "dtype": "i4", "max_nodes": 3}, {"dtype": "f4"},
        {"budget": Budget(BUDGET, max_nodes=3)}),
]

SAMPLING_CASES = [
    make_case("Use n_edge=16", partial(Budget.fit, STORE.sizes, multiple_of=8), {"n_edge": 12},
        {"n_edge": 16}),
    make_case("use BudgetSampler", lambda: jbatch.pack(STORE.sizes, BUDGET), {},
        lambda: list(jbatch.BudgetSampler(STORE.sizes, BUDGET))),
    make_case("Use a capacity of at least 5", lambda capacity: jbatch.pack([2, 5], capacity),
        {"capacity": 4}, {"capacity": 5}),
    make_case(r"Use weights.filled\(0\)", load_graphs,
        {"weights": np.ma.array([1.0, 1.0], mask=[0, 1])},
        {"weights": np.ma.array([1.0, 1.0], mask=[0, 1]).filled(0)}),
    make_case("Give a positive weight to an example that is not skipped", load_graphs,
        {"budget": Budget(BUDGET, n_node=3), "oversize": "skip", "weights": [0, 1]},
        {"weights": [1, 1]}),
    make_case(r"pass labels.argmax\(1\)", jbatch.balanced_weights, {"labels": np.eye(2)},
        {"labels": np.eye(2).argmax(1)}),
    make_case("Use 0 to exclude it", partial(jbatch.balanced_weights, ["a", "b"]),
        {"shares": {"a": 1}}, {"shares": {"a": 1, "b": 0}}),
    make_case("but no example does. Remove it", partial(jbatch.balanced_weights, ["a"]),
        {"shares": {"a": 1, "b": 1}}, {"shares": {"a": 1}}),
]

SEQUENCE_CASES = [
    make_case("Use a length of 5, or pass overlong=", load_sequences, {"length": 4}, {"length": 5},
        {"overlong": "truncate"}, {"overlong": "skip"}, {"overlong": "split"}),
    make_case("belong together. Use 'truncate' or 'skip'", load_sequences,
        {
            "source": [*SIDES, {"source": [1], "target": [2]}],
            "length": SIDE_LENGTHS,
            "overlong": "split",
        },
        {"overlong": "truncate"}, {"overlong": "skip"}),
    make_case("belong together. Use layout='packed'", load_sequences,
        {"source": SIDES, "length": {"source": 4, "target": 4}, "layout": "concatenated"},
        {"layout": "packed"}),
    make_case("store.map, or use layout='packed' with overlong='split'", load_sequences,
        {"length": 4, "layout": "concatenated", "transform": lambda sequence, rng: sequence},
        {
            "source": SequenceStore.from_sequences(SEQUENCES).map(lambda sequence: sequence),
            "transform": None,
        },
        {"layout": "packed", "overlong": "split"}),
    make_case("Increase it, or pass a shorter length", load_sequences,
        {"batch_size": None, "tokens_per_batch": 6}, {"tokens_per_batch": 8}, {"length": 6}),
    make_case("See n_buckets", load_sequences, {"layout": "bucketed", "buckets": 2},
        {"buckets": None, "n_buckets": 2}),
    make_case("Use per='token', or overlong='truncate'", predict_sums,
        {"per": "sequence", "overlong": "split"}, {"per": "token"}, {"overlong": "truncate"}),
    make_case("Leave it unset", partial(jbatch.pad_sequences, [[0.5]]), {"dtype": "int32"},
        {"dtype": None}),
    make_case(r"Pass tokens\[0\]", lambda tokens: jbatch.BPTTLoader(tokens, 2, batch_size=1),
        {"tokens": np.arange(8)[None]}, {"tokens": np.arange(8)}),
    make_case(r"For the tokens, use pad_token=",
        partial(jbatch.NodeSequenceLoader, NODE_SEQUENCES, 4, 4, batch_size=1),
        {"fill": {"tokens": 9}}, {"fill": {"labels": -1}, "pad_token": 9}),
]

SHIM_CASES = [
    make_case(r"such as GraphRecord\(id, graph\)",
        lambda records: programl.ZeroRBuilder().MakeBatch("test", iter(records)),
        {"records": [GRAPH_TUPLE]}, {"records": RECORDS}),
    make_case(r"Call iter\(graphs\) once",
        lambda records: programl.ZeroRBuilder().MakeBatch("test", records), {"records": RECORDS},
        {"records": iter(RECORDS)}),
    make_case("Use BatchIterator", lambda: programl.ZeroRBuilder().epoch("test", iter(RECORDS)), {},
        lambda: list(programl.ZeroRBuilder().BatchIterator("test", iter(RECORDS)))),
    make_case("Split it with ToGraphTuples",
        DISJOINT_TUPLE.to_jraph, {},
        lambda: next(DISJOINT_TUPLE.ToGraphTuples()).to_jraph()),
    make_case("such as a collater's .data", lambda batch: import_shim().to_pyg(batch),
        {"batch": COLLATED}, {"batch": COLLATED.data}),
    make_case("Index the leading axes first", lambda batch: import_shim().to_pyg(batch),
        {"batch": STACKED}, {"batch": jax.tree.map(lambda array: array[0], STACKED)}),
    make_case("use jbatch.collate", lambda: import_shim().from_pyg(make_pyg_graphs(num_nodes=1)[0]),
        {}, lambda: jbatch.collate(make_pyg_graphs(num_nodes=1))),
    make_case("Set num_steps", count_dynamic_batches, {}, {"num_steps": 1}),
    make_case("pass it as batch_sampler=", load_dynamic_batches, {"option_name": "sampler"},
        {"option_name": "batch_sampler"}),
    make_case("Use ItemSetDict", lambda: import_shim().ItemSet({"user": [0]}), {},
        lambda: import_shim().ItemSetDict({"user": import_shim().ItemSet([0])})),
    make_case("Pass a list instead", iterate_items_twice, {"items": iter([0])}, {"items": [0]}),
]
# fmt: on
CASES = [*INPUT_CASES, *STORE_CASES, *GRAPH_CASES, *SAMPLING_CASES, *SEQUENCE_CASES, *SHIM_CASES]


@pytest.mark.filterwarnings("ignore:.*graphs a batch")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.message)
def test_suggested_remedy_works(case):
    with pytest.raises((ValueError, TypeError), match=case.message):
        case.function(**case.failing)
    for remedy in case.remedies:
        if callable(remedy):
            remedy()
        else:
            case.function(**case.failing | remedy)
