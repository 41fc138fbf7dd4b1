"""What is specific to `sample_on_device=True`. The host sampler's tests also run with it."""

import gc
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_equal
from neighbor_helpers import (
    GRAPH,
    LINKS,
    STORE,
    assert_valid_sample,
    make_heterogeneous_graph,
)

from jbatch import Budget, GraphStore, NeighborLoader
from jbatch._src.neighbors.device import graph as device_graph
from jbatch._src.neighbors.device import parts, selection

MIXED_FIELDS = {
    "half": GRAPH.nodes["x"].astype(ml_dtypes.bfloat16),
    "wide": np.arange(300) - 9,
    "flag": np.arange(300) % 3 == 0,
    "empty": np.zeros((300, 0)),
    "missing": np.full(300, np.nan),
}
CASES = {
    "fields": {
        "graph": GRAPH._replace(nodes=MIXED_FIELDS),
        "fanouts": [-1, -1],
        "seeds": [7, 200, 7, 299, 150],
        "labels": np.arange(10.0).reshape(5, 2),
        "optional": ["flag", "missing"],
        "fill": {"half": [1, np.nan, 2], "missing": 4.5, "y": 9},
    },
    "heterogeneous": {
        "graph": make_heterogeneous_graph(),
        "fanouts": [-1, -1],
        "seeds": {"user": [3, 1, 4, 1, 5]},
        "stack": 3,
    },
    "no edges": {"graph": {"num_nodes": 3}, "fanouts": [2]},
}


@pytest.mark.parametrize("name", CASES)
def test_batches_without_random_choices_equal_those_of_host(name):
    options = CASES[name] | {"batch_size": 4}
    expected = list(NeighborLoader(sharding=jax.devices()[0], **options))
    actual = list(NeighborLoader(sample_on_device=True, **options))
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert not actual[0].ids.committed
    assert_equal(*jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (actual, expected)))


def test_trimming_under_jit_keeps_rows_up_to_hop():
    loader = NeighborLoader(STORE, [3, 2], batch_size=20, shuffle=True, sample_on_device=True)
    trim_batch = jax.jit(lambda batch: batch.trim_to_hops(1))
    with jax.transfer_guard("disallow"):
        batches = list(loader)
    for batch in batches:
        trimmed = jax.device_get(trim_batch(batch))
        assert len(trimmed.edge_mask) == loader.budget["hop1_n_edge"]
        edges = jax.device_get(batch.graph.edges)
        assert_equal(
            trimmed.graph.edges["e_id"][trimmed.edge_mask], edges["e_id"][edges["hop"] == 1]
        )


def test_other_device_and_x64_keep_placement_and_dtypes():
    device = jax.devices("cpu")[1]
    labels = np.arange(300) + 2**40
    with jax.enable_x64(True):
        loader = NeighborLoader(
            STORE, [3], labels=labels, batch_size=4, sharding=device, sample_on_device=True
        )
        batch = next(iter(loader))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(batch))
    assert batch.graph.senders.dtype == np.int32
    assert batch.extras["n_seed"]["label"].tolist() == labels[:4].tolist()
    assert_valid_sample(jax.device_get(batch), [3])


def test_node_overflow_drops_each_neighbor_equally_often():
    graph = {"num_nodes": 12, "edge_index": [np.arange(2, 12), np.arange(10) // 5]}
    budget = Budget(n_node=7, n_edge=10, n_graph=2)
    options = {"seeds": [0, 1] * 500, "batch_size": 2, "stack": 500, "budget": budget}
    loader = NeighborLoader(graph, [5], sample_on_device=True, **options)
    (step,) = jax.device_get(list(loader))
    assert loader.overflows == 500
    assert (step.graph.n_edge[:, 0] == 4).all()
    frequencies = np.bincount(step.graph.edges["e_id"][step.edge_mask]) / 500
    np.testing.assert_allclose(frequencies, 0.4, atol=0.08)


def test_overflows_on_mesh_count_distinct_batches(monkeypatch):
    monkeypatch.setattr(parts, "_FLAG_DELAY_STEPS", 1)
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    budget = Budget(n_node=100, n_edge=25, n_graph=2)
    options = {"batch_size": 15, "stack": 2, "budget": budget, "sharding": sharding}
    loader = NeighborLoader(STORE, [2], sample_on_device=True, **options)
    for step in [*loader.epoch(0), loader.epoch(0)[0]]:
        assert step.ids.sharding.spec == jax.P(None, "data")
    edge_counts = np.bincount(GRAPH.receivers, minlength=300).clip(0, 2).reshape(20, 15).sum(1)
    assert 0 < (edge_counts > 25).sum() == loader.overflows < 20
    assert f"to fit: {loader.overflows}." in str(loader.report())


def test_loaders_of_one_store_share_device_arrays_until_deleted():
    def count_copies():
        return sum(array.shape == (300, 17) for array in jax.live_arrays())

    store = GraphStore.from_graphs(GRAPH._replace(nodes=np.ones((300, 17), np.float32)))
    loaders = [NeighborLoader(store, [], batch_size=4, sample_on_device=True) for _ in range(2)]
    assert count_copies() == 1
    with pytest.raises(TypeError, match="sample_on_device=True cannot be pickled"):
        pickle.dumps(loaders[0])
    del loaders
    gc.collect()
    assert count_copies() == 0


def test_graph_that_exceeds_device_memory_raises_with_working_remedy(monkeypatch):
    monkeypatch.setattr(device_graph, "get_free_bytes", lambda *_: 10**6)
    store = GraphStore.from_graphs(GRAPH._replace(nodes=np.ones((300, 1000), np.float32)))
    with pytest.raises(ValueError, match=r"1\.2 MB of features.*1\.0 MB are free"):
        NeighborLoader(store, [], batch_size=4, sample_on_device=True)
    assert len(NeighborLoader(store, [], batch_size=4, sample_on_device=True, features=False)) == 75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": LINKS}, "links as seeds"),
        ({"seed_edges": [0]}, "links as seeds"),
        ({"disjoint": True}, "disjoint=True"),
        ({"time_field": "kind", "seed_times": np.zeros(300, int)}, "time_field="),
        ({"weight_field": "kind"}, "weight_field="),
        ({"workers": 2}, "workers="),
        ({"fanouts": [2, -1]}, "a fanout of -1 in or after"),
    ],
)
def test_unsupported_option_raises_with_working_remedy(options, message):
    options = {"graph": STORE, "fanouts": [2], "batch_size": 100} | options
    with pytest.raises(ValueError, match=f"sample_on_device=True does not support {message}"):
        NeighborLoader(sample_on_device=True, **options)
    assert len(NeighborLoader(**options))


def test_oversized_budget_raises():
    budget = Budget(n_node=301, n_edge=2**25 + 1, n_graph=2)
    with pytest.raises(ValueError, match="33,554,433 rows for n_edge"):
        NeighborLoader(STORE, [2], batch_size=4, budget=budget, sample_on_device=True)


def test_scale_integers_is_exact_up_to_max_row_count():
    rng = np.random.default_rng(0)
    denominators = rng.integers(1, selection.MAX_ROW_COUNT + 1, 10_000) >> rng.choice(
        [0, 9], 10_000
    )
    denominators = denominators.clip(1)
    numerators = rng.integers(0, selection.MAX_ROW_COUNT + 1, 10_000)
    values, addends = rng.integers(0, denominators, (2, 10_000))
    actual = jax.jit(selection.scale_integers)(values, numerators, denominators, addends)
    assert_equal(actual, (values * numerators + addends) // denominators)


def test_select_subsets_matches_sequential_floyd_algorithm():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 10, 3000)
    degrees = counts + rng.integers(1, 4, 3000)
    bits = rng.integers(0, 2**32, (3000, 9), np.uint32)
    subsets = jax.jit(selection.select_subsets)(degrees, counts, bits).tolist()
    for degree, count, row_bits, actual in zip(degrees, counts, bits, subsets, strict=True):
        expected = []
        for bound, value in zip(range(degree - count, degree), row_bits, strict=False):
            sample = value % (bound + 1)
            expected.append(bound if sample in expected else sample)
        assert actual[:count] == expected
