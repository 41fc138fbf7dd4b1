"""Fields that JAX would round or reject, and the float dtypes that transforms return."""

import jax
import numpy as np
import pytest
from helpers import LazyDataset, make_graph

from jbatch import (
    Budget,
    GraphLoader,
    GraphStore,
    GraphStream,
    NodeSequenceLoader,
    StaticCollater,
    collate,
)

BUDGET = Budget(n_node=16, n_edge=16, n_graph=5)
ENTRY_POINTS = {
    "store": lambda graphs: list(GraphLoader(graphs, BUDGET)),
    "lazy": lambda graphs: list(GraphLoader(LazyDataset(graphs), BUDGET)),
    "stream": lambda graphs: list(GraphStream(graphs, BUDGET)),
    "collate": lambda graphs: [collate(graphs, BUDGET)],
    "collater": lambda graphs: [StaticCollater(graphs, BUDGET)(graphs).data],
}


def make_labeled_graphs(labels):
    return [make_graph(2, globals={"y": np.array([label])}) for label in labels]


@pytest.mark.parametrize("make_batches", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_label_erased_by_float32_raises_until_reference_is_subtracted(make_batches):
    make_batches(make_labeled_graphs([1.0, 2.0]))  # Caches the fast path of `collate`.
    graphs = make_labeled_graphs([-1234567.891, -1234567.861])
    with pytest.raises(ValueError, match=r"globals\.y has float64 .* Subtract a reference"):
        make_batches(graphs)
    store = GraphStore.from_graphs(graphs)
    shifted_store = store.with_fields({"globals.y": store.field("globals.y") - -1234567.891})
    for source in (shifted_store, store.with_fields({"y": None})):
        assert len(make_batches(list(source))) == 1
    with jax.enable_x64():
        (batch,) = make_batches(graphs)
    assert batch.graph.globals["y"][batch.ids == 1] == -1234567.861


@pytest.mark.parametrize("make_batches", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@pytest.mark.parametrize(
    "labels",
    [[-1234567.891], [1234567.891] * 3, [0.1 + 0.2, 0.3], [1e6 + 0.1, 2e6], [np.nan, 0.1, np.inf]],
)
def test_ordinary_float64_labels_are_accepted(make_batches, labels):
    (batch,) = make_batches(make_labeled_graphs(labels))
    expected = np.array(labels)[batch.ids[batch.graph_mask]]
    np.testing.assert_array_equal(batch.graph.globals["y"][batch.graph_mask], expected)


def test_rounding_check_uses_range_of_all_present_values():
    close_labels = [1e6 + 0.01 * index for index in range(100)]
    assert len(GraphLoader(make_labeled_graphs([*close_labels, 0.5]), BUDGET))
    graphs = [*make_labeled_graphs(close_labels), make_graph(2, globals={})]
    with pytest.raises(ValueError, match=r"from 1000000\.0 to"):
        GraphLoader(graphs, BUDGET, optional=["y"])
    assert collate(make_labeled_graphs([0.500001, 0.500002])).graph.globals["y"][0] == 0.500001


@pytest.mark.parametrize("make_batches", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
@pytest.mark.parametrize("dtype", ["M8[D]", "m8[D]"])
def test_datetime_field_raises_until_converted(make_batches, dtype):
    values = np.array([3, 5], dtype)
    with pytest.raises(ValueError, match=r"globals\.y has dtype \w+64\[D\].*timedelta64"):
        make_batches(make_labeled_graphs(values))
    (batch,) = make_batches(make_labeled_graphs((values - values.min()) / np.timedelta64(1, "D")))
    assert jax.jit(lambda batch: batch.graph.globals["y"].sum())(batch) == 2


def collate_labels(labels):
    examples = [{"labels": label} for label in labels]
    return StaticCollater(examples, batch_size=2)(examples).data["labels"]


def load_node_labels(labels):
    graph = {"tokens": [7, 8], "token_counts": [1, 1], "labels": labels}
    return NodeSequenceLoader([graph], 2, 2, batch_size=1).epoch(0)[0].node_y[0]


@pytest.mark.parametrize("batch_labels", [collate_labels, load_node_labels])
@pytest.mark.parametrize(
    ("labels", "unit", "message"),
    [
        (np.array([-1234567.891, -1234567.861]), 0.03, "has float64 .* Subtract a reference"),
        (np.array([3, 4], "M8[D]"), np.timedelta64(1, "D"), r"has dtype datetime64\[D\]"),
    ],
)
def test_labels_outside_graphs_raise_until_converted(batch_labels, labels, unit, message):
    with pytest.raises(ValueError, match=f"^labels {message}"):
        batch_labels(labels)
    actual = jax.device_put(batch_labels((labels - labels.min()) / unit))
    np.testing.assert_allclose(actual, [0, 1], atol=1e-6)


@pytest.mark.parametrize("float64_id", [0, 1], ids=["probed", "not_probed"])
def test_occasional_float64_from_transform_is_cast_to_float32(float64_id):
    def add_noise(graph, rng):
        if graph.globals["y"][0] != float64_id:
            return graph
        return graph._replace(nodes={"x": graph.nodes["x"] + np.float64(0.1)})

    store = GraphStore.from_graphs(make_labeled_graphs(np.arange(200)))
    loader = GraphLoader(store, BUDGET, transform=add_noise)
    actual = loader.predict(lambda batch: batch.graph.nodes["x"], "node")
    expected = np.concatenate([add_noise(graph, None).nodes["x"] for graph in store])
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected.astype(np.float32))
