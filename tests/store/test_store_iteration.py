"""Iterating over a store, which gathers chunks, yields what indexing returns."""

import jax
import numpy as np
import pytest
from helpers import assert_equal, make_graph, make_random_graphs

from jbatch import GraphLoader, GraphStore, SequenceStore


def make_optional_store():
    graphs = [
        {"x": np.full((1 + index % 3, 2), index), **({"y": [1.5]} if index % 4 else {})}
        for index in range(300)
    ]
    return GraphStore.from_graphs(graphs, optional=["y"])


STORE_FACTORIES = {
    "plain": lambda: GraphStore.from_graphs(make_random_graphs(300)),
    "optional": make_optional_store,
    "parts": lambda: GraphStore.concat([make_optional_store()[::-2], make_optional_store()[:99]]),
    "wide": lambda: GraphStore.from_graphs([make_graph(9, nodes=np.ones((9, 999)))] * 30),
    "sequences": lambda: SequenceStore.from_sequences([range(index % 5) for index in range(300)]),
}


def describe_types(example):
    return [(type(leaf), leaf.dtype, leaf.flags.writeable) for leaf in jax.tree.leaves(example)]


@pytest.mark.parametrize("name", STORE_FACTORIES)
def test_iteration_matches_indexing(name):
    store = STORE_FACTORIES[name]()
    actual = list(store)
    expected = [store[index] for index in range(len(store))]
    assert_equal(actual, expected)
    assert list(map(describe_types, actual)) == list(map(describe_types, expected))


def test_transform_that_writes_in_place_affects_no_other_sample():
    def increment_kinds(graph, rng):
        graph.edges["kind"] += 1
        return graph

    store = GraphStore.from_graphs([make_graph(2, edges={"kind": np.int32([1, 1])})] * 40)
    loader = GraphLoader(store, batch_size=50, transform=increment_kinds, epoch_size=200)
    for batch in [*loader, *loader]:
        assert (batch.graph.edges["kind"][batch.edge_mask] == 2).all()
