"""`edge_index_layout=`, and errors for misspelled or unknown options."""

import numpy as np
import pytest
from scipy import sparse

import jbatch
from jbatch import GraphStore, SequenceStore
from jbatch._src.formats import snapshots

TWO_PAIRS = {"num_nodes": 4, "edge_index": np.array([[0, 1], [2, 3]])}
THREE_PAIRS = {"num_nodes": 4, "edge_index": np.array([[0, 1], [1, 2], [2, 3]])}
BUDGET = jbatch.Budget(n_node=20, n_edge=20, n_graph=4)


class LazyList(list):
    """A `list` subclass, so that a loader reads each graph only when it is sampled."""


GRAPH_READERS = {
    "store": lambda graphs, **options: jbatch.collate(GraphStore.from_graphs(graphs, **options)),
    "collate": jbatch.collate,
    "lazy": lambda graphs, **options: next(
        iter(jbatch.GraphLoader(LazyList(graphs), BUDGET, **options))
    ),
    "stream": lambda graphs, **options: next(iter(jbatch.GraphStream(graphs, BUDGET, **options))),
}
parametrize_readers = pytest.mark.parametrize(
    "read_batch", GRAPH_READERS.values(), ids=GRAPH_READERS
)


@parametrize_readers
@pytest.mark.parametrize(("layout", "senders"), [("[E, 2]", [0, 2]), ("[2, E]", [0, 1])])
def test_edge_index_layout_decides_2x2_shape(read_batch, layout, senders):
    batch = read_batch([TWO_PAIRS], edge_index_layout=layout)
    assert batch.graph.senders[batch.edge_mask].tolist() == senders


def test_edge_index_layout_is_validated():
    with pytest.raises(ValueError, match=r"Graph 1 .* \(3, 2\), but edge_index_layout='\[2, E\]'"):
        GraphStore.from_graphs([TWO_PAIRS, THREE_PAIRS], edge_index_layout="[2, E]")
    with pytest.raises(ValueError, match="Unknown edge_index_layout='pairs'"):
        GraphStore.from_graphs([TWO_PAIRS], edge_index_layout="pairs")


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_concat_raises_for_2x2_part_among_pair_parts(is_saved, step, tmp_path):
    def concatenate_parts(**options):
        parts = [
            GraphStore.write(tmp_path / str(index), [graph], **options)
            if is_saved
            else GraphStore.from_graphs([graph], **options)
            for index, graph in enumerate([TWO_PAIRS, THREE_PAIRS])
        ]
        return GraphStore.concat(parts[::step])[::step]

    with pytest.raises(ValueError, match=r"Part 1 and part 0 .* edge_index_layout='\[E, 2\]'"):
        concatenate_parts()
    assert concatenate_parts(edge_index_layout="[E, 2]").field("senders").tolist() == [
        0,
        2,
        0,
        1,
        2,
    ]


def test_2x2_edge_type_among_pair_edge_types_raises():
    graph = {
        "a": {"num_nodes": 4},
        ("a", "two", "a"): {"edge_index": TWO_PAIRS["edge_index"]},
        ("a", "three", "a"): {"edge_index": THREE_PAIRS["edge_index"]},
    }
    with pytest.raises(ValueError, match="Two edge types disagree on edge_index"):
        GraphStore.from_graphs([graph])
    store = GraphStore.from_graphs([graph], edge_index_layout="[E, 2]")
    assert store[0].senders["a__two__a"].tolist() == [0, 2]


@parametrize_readers
@pytest.mark.parametrize("option", ["exclude_keys", "optional"])
@pytest.mark.parametrize("name", ["targt", "traget", "targets", "Target", "global.target"])
def test_misspelled_graph_field_raises(read_batch, option, name):
    with pytest.raises(ValueError, match=f"{option}= has '{name}', .* field '(globals.)?target'"):
        read_batch([{"num_nodes": 2, "target": 1.0}], **{option: [name]})


@parametrize_readers
def test_exact_and_unrelated_names_are_accepted(read_batch):
    graph = {"num_nodes": 2, "label": 1, "labels": 2, "task1": 3, "y": 4}
    batch = read_batch([graph], exclude_keys=["label", "task2", "z", "smiles"])
    assert set(batch.graph.globals) == {"labels", "task1", "y"}


@pytest.mark.parametrize("option", ["exclude_keys", "optional"])
def test_misspelled_sequence_field_raises(option, tmp_path):
    rows = [{"ids": [1], "energy": 1.0}]
    with pytest.raises(ValueError, match="'enrgy', which matches no field"):
        SequenceStore.from_sequences(rows, **{option: ["enrgy"]})
    with pytest.raises(ValueError, match="'enrgy', which matches no field"):
        SequenceStore.write(tmp_path, rows, **{option: ["enrgy"]})
    assert len(SequenceStore.write(tmp_path, rows, **{option: ["energy"]})) == 1


def test_similar_field_may_first_occur_in_later_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_CHUNK_EXAMPLES", 1)
    graphs = [{"num_nodes": 2, "labels": 1}, {"num_nodes": 2, "labels": 1, "label": 7}]
    store = GraphStore.write(tmp_path, graphs, optional=["label"])
    assert store.field("label").tolist() == [None, 7]


def test_unknown_option_error_lists_options():
    with pytest.raises(TypeError, match=r"\['exclude'\].* axes, index_fields, exclude_keys"):
        jbatch.collate([TWO_PAIRS], exclude=["y"])


def test_sparse_feature_raises_with_working_remedy():
    features = sparse.csr_matrix(np.eye(3, dtype=np.float32))
    with pytest.raises(ValueError, match=r"x: it is a sparse csr_matrix; convert it with toarray"):
        GraphStore.from_graphs([{"x": features}])
    assert GraphStore.from_graphs([{"x": features.toarray()}]).field("x").shape == (3, 3)
