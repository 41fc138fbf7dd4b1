"""Saving, writing and opening stores on disk."""

import json
import pickle
import subprocess
import sys
import tracemalloc
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_equal, get_real_ids, make_graph, make_random_graphs

from jbatch import Budget, GraphLoader, GraphStore, SequenceStore

GRAPHS = make_random_graphs(30)
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture
def store_directory(tmp_path):
    """Returns a directory that contains `GRAPHS` as a saved store."""
    directory = tmp_path / "store"
    GraphStore.from_graphs(GRAPHS).save(directory)
    return directory


def test_saved_store_yields_same_batches(store_directory):
    store = GraphStore.open(str(store_directory))
    assert_equal(
        list(GraphLoader(store, BUDGET, shuffle=True)),
        list(GraphLoader(GRAPHS, BUDGET, shuffle=True)),
    )
    store[[9, 2, 2]].save(store_directory)  # Replaces the files that `store` reads from.
    assert_equal(list(GraphStore.open(store_directory)), [GRAPHS[index] for index in (9, 2, 2)])
    assert_equal(list(store), GRAPHS)
    assert len(list(store_directory.iterdir())) == 8


def test_pytrees_dtypes_strings_and_empty_stores_round_trip(tmp_path):
    pair = namedtuple("Pair", "a b")(np.ones((2, 2), ml_dtypes.bfloat16), [np.ones((2, 0)), None])
    graph = make_graph(2, 0, nodes={1: pair, 2: (np.ones(2, bool),)}, globals={"name": "naïve\n"})
    GraphStore.from_graphs([graph]).save(tmp_path)
    store = GraphStore.open(tmp_path)
    nodes = pickle.loads(pickle.dumps(store[0])).nodes
    assert nodes[1].a.dtype == ml_dtypes.bfloat16
    assert nodes[1].b[1] is None
    assert nodes[2][0].dtype == bool
    assert store.strings(0) == {"globals.name": "naïve\n"}
    with pytest.raises(ValueError, match="no examples to write"):
        GraphStore.write(tmp_path, iter([]))
    assert len(GraphStore.open(tmp_path)) == 1
    assert len(GraphStore.write(tmp_path / "empty", [])) == 0


def test_opened_store_and_epoch_pickle_by_path(tmp_path):
    graphs = [make_graph(5000, seed=seed) for seed in range(6)]
    subset = GraphStore.write(tmp_path, graphs)[1:][[3, 0]]
    epoch = GraphLoader(subset, batch_size=2).epoch(0)
    pickled = pickle.dumps((subset, epoch))
    assert len(pickled) < 10_000
    restored_subset, restored_epoch = pickle.loads(pickled)
    assert_equal(list(restored_subset), [graphs[4], graphs[1]])
    assert_equal(list(restored_epoch), list(epoch))
    GraphStore.write(tmp_path, graphs)
    with pytest.raises(ValueError, match="was replaced"):
        pickle.loads(pickled)


def test_write_uses_bounded_memory(tmp_path):
    graphs = (make_graph(1, nodes=np.full((1, 2**18), index, np.float32)) for index in range(300))
    tracemalloc.start()
    store = GraphStore.write(tmp_path, graphs)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 150 * 2**20
    assert store[299].nodes[0, -1] == 299


def test_later_chunk_promotes_schema_of_written_chunks(tmp_path):
    first_graph = make_graph(1, 0, edges=[], globals={"y": 1, "name": "a"})
    last_graph = make_graph(300, edges=np.ones((300, 2)), globals={"y": 0.5, "name": "z"})
    store = GraphStore.write(tmp_path, [first_graph] * 5000 + [last_graph])
    assert_equal(list(store[4999:]), list(GraphStore.from_graphs([first_graph, last_graph])))
    assert store.strings(5000) == {"globals.name": "z"}
    with pytest.raises(ValueError, match=r"Graph 4096 .*is missing the field globals\.y"):
        GraphStore.write(tmp_path, [first_graph] * 4096 + [first_graph._replace(globals=None)])


@pytest.mark.parametrize("last_value", [np.int8(-1), np.float32(0.5), np.int32(-7), np.int64(3)])
def test_narrow_storage_preserves_promoted_dtype(last_value, tmp_path):
    graphs = [make_graph(0, globals=value) for value in (np.int32(200), last_value)]
    store = GraphStore.write(tmp_path, graphs[:1] * 4096 + graphs[1:])
    actual = GraphLoader(store[4095:], BUDGET).epoch(0)[0].graph.globals
    expected = GraphLoader(graphs, BUDGET).epoch(0)[0].graph.globals
    assert actual.dtype == expected.dtype
    assert actual.tolist() == expected.tolist()


def test_failed_or_killed_write_preserves_previous_store(store_directory):
    original_paths = sorted(store_directory.iterdir())
    invalid_graph = make_graph(2, nodes={"x": np.ones((1, 3))})
    with pytest.raises(ValueError, match="Graph 5000 has 1 rows"):
        GraphStore.write(store_directory, [GRAPHS[0]] * 5000 + [invalid_graph])
    assert sorted(store_directory.iterdir()) == original_paths
    script = """
import os, sys, jbatch
def generate_graphs_then_exit():
    yield from [{"num_nodes": 1}] * 5000
    os._exit(9)
jbatch.GraphStore.write(sys.argv[1], generate_graphs_then_exit())
"""
    new_directory = store_directory.with_name("first")
    for directory in (store_directory, new_directory):
        process = subprocess.run([sys.executable, "-c", script, directory], timeout=120)
        assert process.returncode == 9
    assert_equal(list(GraphStore.open(store_directory)), GRAPHS)
    for directory in (store_directory, new_directory):
        GraphStore.write(directory, GRAPHS)
        assert len(list(directory.iterdir())) == len(original_paths)


@pytest.mark.parametrize("filename", ["notes.txt", "manifest.json"])
def test_write_never_overwrites_unrelated_files(tmp_path, filename):
    (tmp_path / filename).write_text("{}")
    for path in (tmp_path, tmp_path / filename):
        with pytest.raises(FileExistsError, match="not a jbatch store"):
            GraphStore.write(path, GRAPHS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_open_detects_corruption_in_any_file(store_directory):
    for path in store_directory.iterdir():
        original_bytes = path.read_bytes()
        for truncated_bytes in (original_bytes[:-2], original_bytes[:20], b""):
            path.write_bytes(truncated_bytes)
            with pytest.raises(ValueError, match="is corrupt"):
                GraphStore.open(store_directory)
        path.write_bytes(original_bytes)
    manifest_path = store_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    for overrides, error_pattern in [
        ({"version": 4}, "Upgrade"),
        ({"count": 31}, "is corrupt"),
        ({"fields": []}, "is corrupt"),
    ]:
        manifest_path.write_text(json.dumps(manifest | overrides))
        with pytest.raises(ValueError, match=error_pattern):
            GraphStore.open(store_directory)
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="holds GraphsTuples"):
        SequenceStore.open(store_directory)
    np.save(store_directory / manifest["sizes"][0], np.full(30, 10**6, np.int32))
    with pytest.raises(ValueError, match="has the checksum"):
        GraphStore.open(store_directory)
    del manifest["checksum"], manifest["checksums"]
    manifest_path.write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(ValueError, match="but the sizes require"):
        GraphStore.open(store_directory)


def test_store_and_state_format_version_1_load():
    store = GraphStore.open(FORMATS_DIRECTORY / "store-1")
    assert store[1].nodes["x"].tolist() == [3.0, 4.0, 5.0]
    assert store[1].senders.tolist() == [0, 2]
    assert store.strings(1) == {"globals.name": "b"}
    loader = GraphLoader(store, Budget(n_node=4, n_edge=2, n_graph=2))
    loader.set_state(json.loads((FORMATS_DIRECTORY / "state-1.json").read_text()))
    assert get_real_ids(loader) == [1]
