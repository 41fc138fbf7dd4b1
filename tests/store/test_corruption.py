"""Stores survive concurrent and failed writes, and corruption always raises `ValueError`."""

import copy
import json
import os
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import saved_loaders
from helpers import assert_equal, make_graph, make_random_graphs, run_python

from jbatch import Budget, GraphLoader, GraphStore
from jbatch._src.store import opening

GRAPHS = make_random_graphs(30)
FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
FUZZ_VALUES = [
    *[None, True, -1, 0, 3, 2**31, 2**70, 0.5, float("nan")],
    *["", "..", "n_node", "x" * 999, "\0"],
    *[[], [[]], [0], [-1], ["n_node"]],
    *[{}, {"dict": 1}, {"namedtuple": ["1", ["a"], [0]]}],
]


def iterate_json_paths(value, path=()):
    """Yields the path, as a tuple of keys and indices, of every entry nested in `value`."""
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield (*path, key)
            yield from iterate_json_paths(value[key], (*path, key))


def get_json_entry(document, path):
    entry = document
    for key in path:
        entry = entry[key]
    return entry


def corrupt_json(document, rng):
    """Returns a copy of `document` with one random entry deleted or replaced.

    The replacement is another entry of `document` or an element of `FUZZ_VALUES`.
    """
    corrupted = copy.deepcopy(document)
    paths = list(iterate_json_paths(document))
    *parent_path, key = paths[rng.integers(len(paths))]
    parent = get_json_entry(corrupted, parent_path)
    source_path = paths[rng.integers(len(paths))]
    mutation_index = rng.integers(4)
    if mutation_index == 0:
        del parent[key]
    elif mutation_index == 1:
        parent[key] = copy.deepcopy(get_json_entry(corrupted, source_path))
    else:
        parent[key] = copy.deepcopy(FUZZ_VALUES[rng.integers(len(FUZZ_VALUES))])
    return corrupted


@pytest.mark.parametrize("store_name", ["store-1", "store-2", "store-2-pairs", "store-3"])
def test_corrupt_manifest_raises_with_path_or_opens_intact(store_name, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / store_name, tmp_path / store_name)
    manifest_path = directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    rng = np.random.default_rng(0)
    expected = list(GraphStore.open(directory))
    error_count = 0
    for trial in range(1200):
        corrupt_manifest = corrupt_json(manifest, rng)
        if trial % 2:  # Manifests from older releases have no checksum.
            corrupt_manifest.pop("checksum", None)
        manifest_path.write_text(json.dumps(corrupt_manifest))
        try:
            store = GraphStore.open(directory)
        except ValueError as error:
            error_count += 1
            assert str(directory) in str(error)
            continue
        try:
            graph_count = sum(batch.graph_mask.sum() for batch in GraphLoader(store, batch_size=2))
        except ValueError as error:  # Without a checksum, a feature can be relabelled as an index.
            assert "checksum" not in corrupt_manifest
            assert "out of range" in str(error)
            continue
        assert graph_count == len(expected)
        if "checksum" in corrupt_manifest:
            assert_equal(list(store), expected)
    assert error_count > 900


def test_corrupt_bytes_error_names_store_directory(tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / "store-2", tmp_path / "s")
    rng = np.random.default_rng(0)
    for path in sorted(directory.iterdir()):
        original_bytes = path.read_bytes()
        for _ in range(40):
            byte_value = rng.integers(256)
            byte_offset = rng.integers(min(len(original_bytes), 70))
            corrupt_bytes = bytearray(original_bytes)
            corrupt_bytes[byte_offset] = byte_value
            path.write_bytes(corrupt_bytes)
            try:
                list(GraphStore.open(directory))
            except ValueError as error:
                assert str(directory) in str(error)
        path.write_bytes(original_bytes)
    (directory / "manifest.json").write_text("[" * 10**5)
    with pytest.raises(ValueError, match="is corrupt"):
        GraphStore.open(directory)


@pytest.mark.parametrize("loader_name", ["graphs tight", "graphs separate", "bucketed", "bptt"])
def test_corrupt_state_raises_or_resumes_correctly(loader_name):
    loader = saved_loaders.LOADERS[loader_name]()
    rng = np.random.default_rng(0)
    iterator = iter(loader)
    list(islice(iterator, 3))
    state = loader.get_state()
    expected = saved_loaders.list_examples(iterator)
    v1_samples = json.loads((FORMATS_DIRECTORY / "states-1.json").read_text())
    v1_state = next(sample["state"] for sample in v1_samples if sample["loader"] == loader_name)
    for trial in range(600):
        uses_v1_state = trial % 2 == 1
        corrupt_state = corrupt_json(v1_state if uses_v1_state else state, rng)
        try:
            loader.set_state(corrupt_state)
        except ValueError as error:
            assert "state" in str(error)
        else:
            actual = saved_loaders.list_examples(loader)
            assert uses_v1_state or actual == expected


def test_store_format_version_2_opens():
    store = GraphStore.open(FORMATS_DIRECTORY / "store-2")
    (batch,) = GraphLoader(store, Budget(n_node=6, n_edge=4, n_graph=3))
    assert batch.present("y").tolist() == [False, True, False]
    assert batch.graph.globals["y"].tolist() == [0, 1.5, 0]
    assert batch.graph.globals["at"][:2].tolist() == [[1, 0], [4, 2]]
    assert store.strings(1) == {"globals.name": "b"}
    pairwise_store = GraphStore.open(FORMATS_DIRECTORY / "store-2-pairs")
    assert [graph.nodes["d"].tolist() for graph in pairwise_store] == [[[1, 2], [3, 4]], [[5]]]


def test_concurrent_write_raises(tmp_path):
    def generate_graphs_then_write():
        yield from [GRAPHS[1]] * 5000
        with pytest.raises(FileExistsError, match="Another write"):
            GraphStore.write(tmp_path, GRAPHS[:2])
        assert len(GraphStore.open(tmp_path)) == 30

    GraphStore.write(tmp_path, GRAPHS)
    assert len(GraphStore.write(tmp_path, generate_graphs_then_write())) == 5000
    assert len(GraphStore.write(tmp_path, GRAPHS[:2])) == 2


def test_structured_and_empty_fields_round_trip(tmp_path):
    record_dtype = np.dtype([("a", ">i2"), ("b", "f8")], align=True)
    records = np.rec.array([(1, 2.0)] * 2, record_dtype)
    store = GraphStore.write(tmp_path, [make_graph(2, nodes=records)])
    assert store[0].nodes.tolist() == [(1, 2)] * 2
    graphs = [make_graph(1, 0, edges=np.ones((0, 3)))] * 4096 + [make_graph(1, 0, edges=[])]
    assert GraphStore.write(tmp_path, graphs)[4096].edges.shape == (0, 3)


def test_unreadable_write_preserves_previous_store(tmp_path, monkeypatch):
    GraphStore.write(tmp_path, GRAPHS)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="is corrupt"):
        patch.setattr(opening, "restore_dtype", lambda *_: int("x"))
        GraphStore.write(tmp_path, GRAPHS[:2])
    assert_equal(list(GraphStore.open(tmp_path)), GRAPHS)


def test_open_during_write_returns_consistent_store(tmp_path, monkeypatch):
    GraphStore.write(tmp_path, GRAPHS)

    def overwrite_store_then_map_array(path):
        monkeypatch.undo()
        GraphStore.write(tmp_path, GRAPHS[:2])
        return opening.map_array(path)

    monkeypatch.setattr(opening, "map_array", overwrite_store_then_map_array)
    assert_equal(list(GraphStore.open(tmp_path)), GRAPHS[:2])


def test_write_syncs_directory_before_deleting_and_ignores_delete_errors(tmp_path, monkeypatch):
    GraphStore.write(tmp_path, GRAPHS)
    events = []
    original_fsync = os.fsync
    original_unlink = Path.unlink

    def record_fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), tmp_path.stat()):
            events.append(len(GraphStore.open(tmp_path)))
        original_fsync(descriptor)

    def fail_array_unlink(path, **options):
        if path.suffix == ".npy":
            events.append("delete")
            raise PermissionError
        original_unlink(path, **options)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "unlink", fail_array_unlink)
    assert len(GraphStore.write(tmp_path, GRAPHS[:2])) == 2
    assert events[events.index("delete") - 1] == 2


def test_store_keeps_no_file_descriptors_open(tmp_path):
    output = run_python(f"""
import resource, numpy as np, jbatch
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
graph = dict(n_node=5000, nodes=dict.fromkeys(map(str, range(100)), np.ones(5000, "f4")))
jbatch.GraphStore.write({str(tmp_path)!r}, [graph])
store = jbatch.GraphStore.open([{str(tmp_path)!r}] * 3)
print(sum(batch.graph.nodes["99"].sum() for batch in jbatch.GraphLoader(store, batch_size=1)))
""")
    assert float(output) == 15000


@pytest.mark.parametrize("graph_index", [0, 4096, 8192])
def test_written_store_records_value_range_of_all_chunks(graph_index, tmp_path):
    graphs = [make_graph(0, globals=np.array([1]))] * 8193
    graphs[graph_index] = make_graph(0, globals=np.array([2**32 + 5]))
    with pytest.raises(ValueError, match=f"Graph {graph_index} has the value 4294967301"):
        GraphLoader(GraphStore.write(tmp_path, graphs), batch_size=8)
