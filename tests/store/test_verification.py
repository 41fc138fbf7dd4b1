"""Checksums, `verify`, and the checks of sizes and indices that are read from disk."""

import errno
import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_equal, make_graph, make_random_graphs

from jbatch import GraphLoader, GraphStore, NeighborLoader, SequenceStore
from jbatch.cli.main import main

GRAPHS = make_random_graphs(30)
FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def get_field_path(directory, name):
    (entry,) = [entry for entry in read_manifest(directory)["fields"] if entry["name"] == name]
    return directory / entry["file"]


def overwrite_value(directory, name, position, value):
    path = get_field_path(directory, name)
    values = np.load(path)
    values[position] = value
    np.save(path, values)


def flip_last_bit(path):
    contents = bytearray(path.read_bytes())
    contents[-1] ^= 1
    path.write_bytes(contents)


def test_format_version_3_sample_opens_and_verifies():
    directory = FORMATS_DIRECTORY / "store-3"
    store = GraphStore.open(directory)
    store.verify()
    assert store[1].nodes["x"].tolist() == [3, 4, 5]
    assert store[1].senders.tolist() == [0, 2]
    assert store.field("y").tolist() == [None, 1.5]
    assert store.strings(1) == {"globals.name": "b"}


def test_manifest_records_crc32_of_every_file(tmp_path):
    GraphStore.open(FORMATS_DIRECTORY / "store-2").save(tmp_path)
    expected = {
        path.name: f"{zlib.crc32(path.read_bytes()):08x}" for path in tmp_path.glob("*.npy")
    }
    assert read_manifest(tmp_path)["checksums"] == expected


def test_verify_names_any_corrupt_file_until_it_is_restored(tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / "store-3", tmp_path / "store")
    store = GraphStore.open(directory)
    for path in directory.glob("*.npy"):
        flip_last_bit(path)
        with pytest.raises(ValueError, match=f"{path.name} has the checksum"):
            store.verify()
        path.unlink()
        with pytest.raises(ValueError, match=f"{path.name} is missing"):
            store.verify()
        shutil.copy(FORMATS_DIRECTORY / "store-3" / path.name, path)
        store.verify()


@pytest.mark.parametrize(
    "derive_store",
    [
        lambda store: store[[3, 1]],
        lambda store: GraphStore.concat([GraphStore.from_graphs(GRAPHS), store[5:]]),
        lambda store: store.with_fields({"globals.z": np.arange(30), "kind": None})[2:],
        lambda store: pickle.loads(pickle.dumps(store[::2])),
    ],
)
def test_derived_store_verifies_files_of_its_source(derive_store, tmp_path):
    store = derive_store(GraphStore.write(tmp_path, GRAPHS))
    store.verify()
    path = get_field_path(tmp_path, "nodes.x")
    flip_last_bit(path)
    with pytest.raises(ValueError, match=path.name):
        store.verify()


def test_verify_of_replaced_store_raises_until_reopened(tmp_path):
    store = GraphStore.write(tmp_path, GRAPHS)
    store.save(tmp_path)
    with pytest.raises(ValueError, match="was replaced after it was opened"):
        store.verify()
    GraphStore.open(tmp_path).verify()


@pytest.mark.parametrize("store_name", ["store-1", "store-2", "store-2-pairs"])
def test_older_store_warns_until_saved_again(store_name, tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / store_name, tmp_path / "store")
    store = GraphStore.open(directory)
    with pytest.warns(UserWarning, match="have no checksums"):
        store.verify()
    store.save(directory)
    GraphStore.open(directory).verify()


def test_verify_finds_corrupt_index_in_older_store(tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / "store-1", tmp_path / "store")
    overwrite_value(directory, "senders", -1, 3)
    with pytest.raises(ValueError, match="Graph 1 has the index 3 in senders"):
        GraphStore.open(directory).verify()


def test_open_detects_reordered_sizes(tmp_path):
    GraphStore.write(tmp_path, GRAPHS)
    path = tmp_path / read_manifest(tmp_path)["sizes"][0]
    np.save(path, np.load(path)[::-1])
    with pytest.raises(ValueError, match=f"{path.name} has the checksum"):
        GraphStore.open(tmp_path)


@pytest.mark.parametrize(
    ("node_count", "edge_count", "edge_index", "value"),
    [
        (2, 3, 1, 2),
        (20, 40, 0, 20),
        (20, 40, 39, 255),
        (300, 5, 4, 300),
        (300, 900, 450, 2**16 - 1),
        (70_000, 200_000, 17, 70_000),
        (70_000, 200_000, 17, -1),
    ],
)
def test_every_reader_rejects_corrupt_index(node_count, edge_count, edge_index, value, tmp_path):
    graph = make_graph(node_count, edge_count)
    graph.senders[-1] = node_count - 1
    directory = tmp_path / "store"
    intact = GraphStore.write(directory, [graph] * 3)
    assert len(list(GraphLoader(intact, batch_size=1))) == 3
    overwrite_value(directory, "senders", edge_count + edge_index, value)
    store = GraphStore.open(directory)
    message = f"has the index {value} in senders, .* n_node={node_count}"
    for read_store in (lambda: store[1], lambda: list(GraphLoader(store, batch_size=3))):
        with pytest.raises(ValueError, match=f"Graph 1 {message}"):
            read_store()
    for read_store in (
        lambda: store.field("senders"),
        lambda: NeighborLoader(store[[1]], [2], batch_size=1),
    ):
        with pytest.raises(ValueError, match=message):
            read_store()
    assert_equal(list(store[[0, 2]]), [graph] * 2)


@pytest.mark.parametrize(("column", "size"), [(0, 5), (1, 2)])
def test_index_column_is_checked_against_its_own_axis(column, size, tmp_path):
    graph = make_graph(5, 2, globals={"at": np.array([[4, 1]])})
    GraphStore.write(tmp_path, [graph] * 2, index_fields={"at": ("n_node", "n_edge")}).verify()
    overwrite_value(tmp_path, "globals.at", (1, column), size)
    store = GraphStore.open(tmp_path)
    for read_store in (list, lambda store: list(GraphLoader(store, batch_size=2))):
        with pytest.raises(ValueError, match=rf"Graph 1 has the index {size} in globals\.at"):
            read_store(store)


def test_verify_command_reports_every_store(tmp_path, capsys):
    GraphStore.write(tmp_path / "graphs", GRAPHS)
    SequenceStore.write(tmp_path / "tokens", [[1, 2], [3]])
    main(["verify", str(tmp_path)])
    assert capsys.readouterr().out.splitlines() == [
        f"{tmp_path / 'graphs'}: OK, 30 examples",
        f"{tmp_path / 'tokens'}: OK, 2 examples",
    ]
    path = get_field_path(tmp_path / "graphs", "nodes.x")
    flip_last_bit(path)
    with pytest.raises(SystemExit, match=path.name):
        main(["verify", str(tmp_path)])
    assert "tokens: OK" in capsys.readouterr().out


@pytest.mark.parametrize("error_code", [524, errno.ENOSYS, errno.ENOLCK, errno.EINVAL])
def test_save_succeeds_on_file_system_without_locks(error_code, tmp_path, monkeypatch):
    def fail_lock(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_lock)
    assert_equal(list(GraphStore.write(tmp_path, GRAPHS)), GRAPHS)


@pytest.mark.parametrize("node_count", [2, 4096], ids=["read", "mapped"])
def test_copying_corrupt_file_raises_unless_its_field_is_dropped(tmp_path, node_count):
    source = tmp_path / "source"
    copy = tmp_path / "copy"
    GraphStore.write(source, [make_graph(node_count)] * 2)
    path = get_field_path(source, "nodes.x")
    flip_last_bit(path)
    store = GraphStore.open(source)
    for copy_store in (
        lambda: store.save(copy),
        lambda: store.save(source),
        lambda: GraphStore.concat([store[1:], store]).with_fields({"y": None}).save(copy),
        lambda: GraphStore.write(copy, store),
        lambda: store.map(lambda graph: graph, path=copy),
    ):
        with pytest.raises(ValueError, match=f"is corrupt: {path.name} has the checksum"):
            copy_store()
        assert not copy.exists()
    store.with_fields({"x": None}).save(copy)
    GraphStore.write(copy, store, exclude_keys=["x"]).verify()
