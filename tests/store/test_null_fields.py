"""Fields that have no value in any example: `None`, nulls and empty lists."""

import pickle

import numpy as np
import pytest
from helpers import LazyDataset, make_graph

from jbatch import (
    Budget,
    GraphLoader,
    GraphStore,
    SequenceLoader,
    SequenceStore,
    StaticCollater,
    collate,
)

BUDGET = Budget(n_node=16, n_edge=16, n_graph=5)
GRAPHS_BY_FIELD = {
    "globals.gap": [{"num_nodes": 2, "gap": None}] * 3,
    "globals.labels.gap": [{"num_nodes": 2, "labels": {"gap": None}}] * 3,
    "edges.edge_attr": [{"x": [1.0, 2.0], "edge_index": [[0], [1]], "edge_attr": None}] * 3,
    "nodes.forces": [make_graph(2, nodes={"x": np.ones(2), "forces": None})] * 3,
    "nodes.atom.y": [
        {"atom": {"x": [1.0], "y": None}, ("atom", "to", "atom"): {"edge_index": [[0], [0]]}}
    ]
    * 3,
}


@pytest.mark.parametrize("name", GRAPHS_BY_FIELD)
def test_optional_key_that_is_always_none_is_kept_and_never_present(name, tmp_path):
    graphs = GRAPHS_BY_FIELD[name]
    store = GraphStore.from_graphs(graphs, optional=[name])
    store.save(tmp_path / "saved")
    loaders = [
        GraphLoader(source, batch_size=4)
        for source in (
            store,
            pickle.loads(pickle.dumps(store)),
            GraphStore.open(tmp_path / "saved"),
            GraphStore.write(tmp_path / "written", graphs, optional=[name]),
        )
    ]
    loaders.append(GraphLoader(LazyDataset(graphs), batch_size=4, optional=[name]))
    batches = [batch for loader in loaders for batch in loader]
    batches += [collate(graphs, optional=[name]) for _ in range(2)]
    collater = StaticCollater(graphs, loaders[0].budget, optional=[name])
    for batch in [*batches, collater(graphs).data]:
        assert batch.graph_mask.sum() == 3
        assert not batch.present(name).any()


def test_optional_sequence_key_that_is_always_none_is_kept():
    sequences = [{"input_ids": [1, 2], "score": None}] * 2
    store = SequenceStore.from_sequences(sequences, optional=["score"])
    assert store.field("score").tolist() == [None, None]
    (batch,) = SequenceLoader(store, 4, batch_size=2)
    assert not batch.present("score").any()


def test_later_values_determine_axis_of_key_that_starts_as_none(tmp_path):
    unlabeled = [{"x": [1.0, 2.0], "charge": None, "name": None}] * 4097
    labeled = [{"x": [1.0, 2.0], "charge": [3, 4], "name": "a"}]
    labeled.insert(0, {"x": [1.0], "charge": [2], "name": "b"})
    optional = ["charge", "name"]
    written = GraphStore.write(tmp_path, unlabeled + labeled, optional=optional)
    parts = [GraphStore.from_graphs(graphs, optional=["charge"]) for graphs in (unlabeled, labeled)]
    for store in (written, GraphStore.concat(parts)):
        assert store.field("charge")[-3:].tolist() == [2, 3, 4]
        assert not store[0].globals


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", object])
def test_all_null_pandas_column_is_kept_and_never_present(dtype):
    pytest.importorskip("pyarrow")
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"num_nodes": [1, 2], "gap": pandas.Series([None] * 2, dtype=dtype)})
    store = GraphStore.from_arrow(table, optional=["gap"])
    assert store.field("gap").tolist() == [None, None]
    (batch,) = GraphLoader(store, BUDGET)
    assert not batch.present("gap").any()


@pytest.mark.parametrize("library", ["list", "pyarrow", "pandas"])
def test_column_of_empty_lists_beside_tokens_stays_out_of_batches(library, tmp_path):
    rows = [{"tools": [], "input_ids": [1, 2]}, {"tools": [], "input_ids": [3]}]
    if library != "list":
        table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
        rows = table if library == "pyarrow" else pytest.importorskip("pandas").DataFrame(rows)
    for store in (SequenceStore.from_sequences(rows), SequenceStore.write(tmp_path, rows)):
        assert store.strings(1) == {"tokens.tools": []}
        (batch,) = SequenceLoader(store, 2, batch_size=2)
        assert batch.tokens.keys() == {"input_ids"}
        assert batch.tokens["input_ids"].tolist() == [[1, 2], [0, 3]]


def test_concat_rejects_misspelled_optional_name():
    parts = [GraphStore.from_graphs([{"x": [1.0]} | extra]) for extra in ({"energy": 1.0}, {})]
    with pytest.raises(ValueError, match=r"optional= has 'enrgy'.* a field 'energy'"):
        GraphStore.concat(parts, optional=["enrgy"])
    store = GraphStore.concat(parts, optional=["energy", "stress"])
    assert store.field("energy").tolist() == [1.0, None]
