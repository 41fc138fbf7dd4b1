"""Fields in `optional=`, which some examples of a store are missing."""

import jax
import numpy as np
import pytest
from helpers import LazyDataset, assert_equal

import jbatch
from jbatch import (
    Budget,
    GraphLoader,
    GraphStore,
    SequenceLoader,
    SequenceStore,
    balanced_weights,
    collate,
    nn,
)

BUDGET = Budget(n_node=40, n_edge=90, n_graph=7)
OPTIONAL_FIELDS = ["stress", "forces"]


def make_partially_labeled_graph(index):
    """Returns a graph with `forces` if `index` is odd, and `stress` if it is a multiple of 3.

    Otherwise the `forces` key is omitted, and `stress` is `None` or NaN.
    """
    graph = {"x": np.ones(1 + index % 3, "f4"), "edge_index": np.zeros((2, 1), int)}
    graph["stress"] = [np.float32([[index, 1]]), None, np.full((1, 2), np.nan, "f4")][index % 3]
    if index % 2:
        graph["forces"] = graph["x"] * index
    return graph


def test_replaced_optional_field_is_present_where_value_is_set():
    graphs = [{"num_nodes": 1, "y": label} for label in (1, None, None, 0)]
    store = GraphStore.from_graphs(graphs, optional=["y"])
    for new_labels in (np.ma.array([1, 0, 1, 0]), [None, 0, None, 2]):
        assert store.with_fields({"y": new_labels}).field("y").tolist() == list(new_labels)
    labels = store.field("y")
    centered_store = store.with_fields({"y": labels - labels.mean()})
    assert centered_store.field("y").tolist() == [0.5, None, None, -0.5]
    assert len(store[labels == 0]) == 1
    with pytest.raises(ValueError, match="weights has masked"):
        GraphLoader(store, batch_size=2, weights=labels)


def test_indexed_examples_keep_spec_of_missing_optional_field():
    graphs = map(make_partially_labeled_graph, range(12))
    store = GraphStore.from_graphs(graphs, optional=OPTIONAL_FIELDS)
    expected = list(GraphLoader(store[[2, 4]], BUDGET))
    assert_equal([jbatch.collate([store[2], store[4]], BUDGET)], expected)
    stream = jbatch.GraphStream((store[index] for index in (2, 4, 8, 3)), BUDGET, lookahead=2)
    assert [graph_id for batch in stream for graph_id in batch.ids[batch.present("stress")]] == [3]


def test_masked_integer_field_requires_fully_masked_rows():
    store = GraphStore.from_graphs([{"num_nodes": 1}] * 2)
    labels = [[1, 2], [3, 4]]
    masked_labels = np.ma.array(labels, mask=[[0, 0], [1, 1]])
    edited_store = store.with_fields({"globals.y": masked_labels}, optional=["y"])
    assert edited_store.field("y").tolist() == [[1, 2], [None, None]]
    with pytest.raises(ValueError, match="only part"):
        edited_store.with_fields({"y": np.ma.array(labels, mask=[[0, 0], [0, 1]])})
    with pytest.raises(ValueError, match="masked entries"):
        store.with_fields({"globals.y": masked_labels})


def test_missing_optional_fields_use_fill_value(tmp_path):
    graphs = [make_partially_labeled_graph(index) for index in range(12)]
    with pytest.raises((ValueError, TypeError), match=r"optional=\['globals.stress'\]"):
        GraphStore.from_graphs(graphs)
    store = GraphStore.write(tmp_path, graphs, optional=OPTIONAL_FIELDS)
    fill = {"stress": [7, 8], "forces": -1}
    parts = [GraphStore.from_graphs([graph], optional=OPTIONAL_FIELDS) for graph in graphs]
    edited_store = store.with_fields({"stress": store.field("stress")})
    mapped_store = store.map(lambda graph: graph)
    expected_stress = [[7, 8] if index % 3 else [index, 1] for index in range(12)]
    expected_forces = [
        index if index % 2 else -1 for index in range(12) for _ in range(1 + index % 3)
    ]

    def get_stress(batch):
        return batch.graph.globals["stress"], batch.present("stress")

    def get_forces(batch):
        return batch.graph.nodes["forces"], batch.present("forces")

    for loader in (
        GraphLoader(store, BUDGET, fill=fill),
        GraphLoader(list(store), BUDGET, fill=fill),
        GraphLoader(LazyDataset(graphs), BUDGET, fill=fill, optional=OPTIONAL_FIELDS),
        GraphLoader(GraphStore.concat(parts), BUDGET, fill=fill, shuffle=True),
        GraphLoader(edited_store[::-1][::-1], BUDGET, fill=fill),
        GraphLoader(mapped_store, BUDGET, fill=fill, transform=lambda graph, rng: graph, stack=2),
        GraphLoader(list(GraphLoader(store, BUDGET)), BUDGET, fill=fill),
    ):
        stress, stress_mask = loader.predict(get_stress)
        assert stress.tolist() == expected_stress
        assert stress_mask.tolist() == [index % 3 == 0 for index in range(12)]
        forces, forces_mask = loader.predict(jax.jit(get_forces), "node")
        assert forces.tolist() == expected_forces
        assert_equal(forces_mask, forces > 0)

    def compute_loss(prediction, batch):
        squared_error = (prediction - batch.graph.globals["stress"]) ** 2
        return nn.masked_mean(squared_error, batch.present("stress"))

    batch = GraphLoader(store, BUDGET).epoch(0)[0]
    assert not batch.present("forces")[~batch.node_mask].any()
    assert jbatch.check_padding(compute_loss, 1.0, batch)
    with pytest.raises(ValueError, match="field of optional="):
        batch.present("x")


def test_write_accepts_optional_field_missing_from_entire_chunks(tmp_path):
    graphs = [make_partially_labeled_graph(index) for index in [4] * 4096 + [3] * 4096 + [4]]
    store = GraphStore.write(tmp_path, graphs, optional=OPTIONAL_FIELDS)
    expected_graphs = [make_partially_labeled_graph(index) for index in (4, 3, 4)]
    expected_store = GraphStore.from_graphs(expected_graphs, optional=OPTIONAL_FIELDS)
    assert_equal(list(store[[0, 4096, 8192]]), list(expected_store))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_sequence_store_supports_optional_fields(layout):
    sequences = [{"id": [1, 2], "tag": [5, 6]}, {"id": [3], "label": 9}]
    store = SequenceStore.from_sequences(sequences, optional=["tag", "label"])
    loader = SequenceLoader(store, 4, batch_size=2, layout=layout, fill={"tag": -100})
    assert loader.predict(lambda batch: batch.present("label")).tolist() == [False, True]
    tags, tag_mask = loader.predict(
        lambda batch: (batch.tokens["tag"], batch.present("tag")), "token"
    )
    assert tags.tolist() == [5, 6, -100]
    assert tag_mask.tolist() == [True, True, False]


def test_field_masks_missing_labels():
    graphs = [{"num_nodes": 1, "y": 1}, {"num_nodes": 1}, {"num_nodes": 1, "y": 3}]
    labels = GraphStore.from_graphs(graphs, optional=["y"]).field("y")
    assert labels.tolist() == [1, None, 3]
    assert labels.mean() == 2
    with pytest.raises(ValueError, match=r"labels\[1\] is NaN or masked"):
        balanced_weights(labels)


@pytest.mark.parametrize("optional", [[], ["y"]])
def test_concat_does_not_treat_numeric_strings_as_missing(optional):
    def make_store(*labels):
        return GraphStore.from_graphs([{"num_nodes": 2, "y": label} for label in labels])

    with pytest.raises(ValueError, match=r"Part 1 has globals\.y as strings, such as '3\.5'"):
        GraphStore.concat([make_store(1.0), make_store(">10", "3.5")], optional=optional)
    concatenated = GraphStore.concat([make_store(1.0), make_store("N/A", "nan")], optional=["y"])
    assert concatenated.field("y").tolist() == [1.0, None, None]


def test_concat_accepts_missing_index_field_only_if_its_axis_is_missing():
    graphs = [{"num_nodes": 3}, {"num_nodes": 2, "edge_label_index": [[0, 1, 1], [1, 0, 1]]}]
    optional = ["edge_label_index"]
    parts = [GraphStore.from_graphs([graph]) for graph in graphs]
    concatenated = GraphStore.concat(parts, optional=optional)
    assert_equal(collate(concatenated), collate(GraphStore.from_graphs(graphs, optional=optional)))
    store_with_parents = GraphStore.from_graphs(
        [{"x": [1.0, 2.0], "up": [0, 0]}], axes={"up": "n_node"}, index_fields={"up": "n_node"}
    )
    store_without_parents = GraphStore.from_graphs([{"x": [1.0]}])
    with pytest.raises(
        ValueError, match=r"Part 0 is missing the field nodes\.up\. It holds indices"
    ):
        GraphStore.concat([store_without_parents, store_with_parents], optional=["up"])
