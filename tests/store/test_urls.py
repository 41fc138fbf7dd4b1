"""Stores and tables at `memory://` and `file://` URLs."""

import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import assert_equal, get_real_ids, make_random_graphs

from jbatch import GraphLoader, GraphStore, SequenceStore
from jbatch.cli.main import main

GRAPHS = make_random_graphs(30)
URL = "memory://bucket/store"
MEMORY = fsspec.filesystem("memory")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Yields an empty cache, and checks that nothing is written to the working directory."""
    working_directory = tmp_path / "working"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("JBATCH_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    if MEMORY.exists("/bucket"):
        MEMORY.rm("/bucket", recursive=True)
    assert not list(working_directory.iterdir())


def intercept_open(monkeypatch, mode, callback):
    """Calls `callback(path)` before a file is opened in `mode`."""
    original_open = MemoryFileSystem._open

    def open_file(self, path, **options):
        if options["mode"] == mode:
            callback(path)
        return original_open(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", open_file)


def get_field_url(name):
    manifest = json.loads(MEMORY.cat_file(f"{URL}/manifest.json"))
    return next(f"{URL}/{entry['file']}" for entry in manifest["fields"] if entry["name"] == name)


def flip_last_bit(url):
    contents = MEMORY.cat_file(url)
    MEMORY.pipe_file(url, contents[:-1] + bytes([contents[-1] ^ 1]))


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_save_write_and_map_round_trip(protocol, tmp_path):
    url = URL if protocol == "memory" else (tmp_path / "store").as_uri()
    filesystem = fsspec.filesystem(protocol)
    GraphStore.from_graphs(GRAPHS).save(url)
    file_count = len(filesystem.ls(url))
    store = GraphStore.open(url)
    assert_equal(list(store), GRAPHS)
    assert_equal(list(store[:4].map(lambda graph: graph, path=url)), GRAPHS[:4])
    assert len(filesystem.ls(url)) == file_count
    assert_equal(list(store), GRAPHS)
    assert SequenceStore.write(url, [[1, 2], [3]]).sizes["n_token"].tolist() == [2, 1]
    SequenceStore.open(url).verify()


def test_concurrent_opens_download_each_file_once(monkeypatch):
    GraphStore.from_graphs(GRAPHS).save(URL)
    read_paths = []
    intercept_open(monkeypatch, "rb", read_paths.append)
    with ThreadPoolExecutor(4) as executor:
        for store in executor.map(GraphStore.open, [URL, f"{URL}/"] * 3):
            assert_equal(list(store), GRAPHS)
    array_paths = [path for path in read_paths if path.endswith(".npy")]
    assert sorted(array_paths) == MEMORY.glob(f"{URL}/*.npy")
    read_paths.clear()
    GraphStore.write(URL, GRAPHS)
    assert not [path for path in read_paths if path.endswith(".npy")]


def test_interrupted_download_resumes_at_next_file(monkeypatch):
    GraphStore.from_graphs(GRAPHS).save(URL)
    read_paths = []

    def interrupt_third_download(path):
        read_paths.append(path)
        if len(read_paths) == 3:
            raise ConnectionError

    intercept_open(monkeypatch, "rb", interrupt_third_download)
    with pytest.raises(ConnectionError):
        GraphStore.open(URL)
    assert_equal(list(GraphStore.open(URL)), GRAPHS)
    assert len(read_paths) == len(MEMORY.glob(f"{URL}/*.npy")) + 1


def test_store_replaced_during_download_opens_as_replacement(monkeypatch, cache_directory):
    GraphStore.from_graphs(GRAPHS).save(URL)
    read_paths = []

    def replace_store_once(path):
        read_paths.append(path)
        if len(read_paths) == 3:
            GraphStore.from_graphs(GRAPHS[:5]).save(URL)

    intercept_open(monkeypatch, "rb", replace_store_once)
    assert_equal(list(GraphStore.open(URL)), GRAPHS[:5])
    assert len(list(cache_directory.rglob("*.npy"))) == len(MEMORY.glob(f"{URL}/*.npy"))


@pytest.mark.parametrize("failing_upload", [1, 4, 8])
def test_failed_upload_preserves_previous_store(failing_upload, monkeypatch, cache_directory):
    GraphStore.from_graphs(GRAPHS).save(URL)
    original_paths = MEMORY.find(URL)
    written_paths = []

    def fail_upload(path):
        written_paths.append(path)
        if len(written_paths) == failing_upload:
            raise ConnectionError

    intercept_open(monkeypatch, "wb", fail_upload)
    with pytest.raises(ConnectionError):
        GraphStore.write(URL, GRAPHS[:5])
    assert MEMORY.find(URL) == original_paths
    assert not list(cache_directory.rglob("*.npy"))
    assert_equal(list(GraphStore.open(URL)), GRAPHS)


def test_overlapping_uploads_from_two_hosts_leave_last_store_whole(monkeypatch, tmp_path):
    written_paths = []

    def write_from_other_host(path):
        written_paths.append(path)
        if len(written_paths) == 4:
            monkeypatch.setenv("JBATCH_CACHE_DIR", str(tmp_path / "other"))
            GraphStore.write(URL, GRAPHS[:5])

    intercept_open(monkeypatch, "wb", write_from_other_host)
    GraphStore.from_graphs(GRAPHS).save(URL)
    assert_equal(list(GraphStore.open(URL)), GRAPHS)


def test_corrupt_remote_file_fails_open_and_verify(cache_directory):
    store = GraphStore.write(URL, GRAPHS)
    url = get_field_url("nodes.x")
    flip_last_bit(url)
    with pytest.raises(ValueError, match=f"{URL} is corrupt: {Path(url).name}"):
        store.verify()
    shutil.rmtree(cache_directory)
    with pytest.raises(ValueError, match=f"{URL} is corrupt: {Path(url).name}"):
        GraphStore.open(URL)
    flip_last_bit(url)
    assert_equal(list(GraphStore.open(URL)), GRAPHS)


def test_corrupt_cache_is_downloaded_again(cache_directory):
    GraphStore.write(URL, GRAPHS)
    (path,) = cache_directory.rglob(Path(get_field_url("nodes.x")).name)
    path.write_bytes(b"")
    store = GraphStore.open(URL)
    store.verify()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match=f"cached copy .* Delete {path.parent},"):
        store.verify()
    shutil.rmtree(path.parent)
    GraphStore.open(URL).verify()


def test_store_pickles_by_url(cache_directory):
    store = GraphStore.write(URL, GRAPHS)
    pickled = pickle.dumps(store[3:6])
    assert len(pickled) < 1000
    # A worker has its own, empty `memory://`, so it must read the cache.
    assert_equal(list(store.map(lambda graph: graph, workers=1)), GRAPHS)
    shutil.rmtree(cache_directory)
    assert_equal(list(pickle.loads(pickled)), GRAPHS[3:6])
    GraphStore.write(URL, GRAPHS)
    with pytest.raises(ValueError, match="was replaced"):
        pickle.loads(pickled)


def test_older_format_opens_at_url():
    directory = Path(__file__).parents[1] / "formats" / "store-2"
    MEMORY.put(str(directory), URL, recursive=True)
    assert_equal(list(GraphStore.open(URL)), list(GraphStore.open(directory)))


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_parts_open_by_list_or_pattern(protocol, tmp_path, capsys):
    url = URL if protocol == "memory" else (tmp_path / "parts").as_uri()
    GraphStore.write(f"{url}/1", GRAPHS[10:])
    GraphStore.write(f"{url}/0", GRAPHS[:10])
    with pytest.raises(ValueError, match="subdirectories") as error:
        GraphStore.open(url)
    suggested_pattern = str(error.value).split("'")[-2]
    for paths in (suggested_pattern, f"{url}/*", [f"{url}/0", f"{url}/1"]):
        store = GraphStore.open(paths)
        assert_equal(list(store), GRAPHS)
        assert store.parts.tolist() == [0] * 10 + [1] * 20
    main(["verify", url])
    assert capsys.readouterr().out.count(": OK") == 2
    main(["report", url, "--batch-size", "8"])
    assert "30" in capsys.readouterr().out
    fsspec.filesystem(protocol).rm(f"{url}/1/manifest.json")
    with pytest.raises(ValueError, match="is not a jbatch store"):
        GraphStore.open(f"{url}/*")


def test_invalid_destination_is_never_modified():
    with pytest.raises(FileNotFoundError, match=f"no store at {URL}"):
        GraphStore.open(URL)
    with pytest.raises(ValueError, match=f"as a string, such as '{URL}'"):
        GraphStore.write(Path(URL), GRAPHS)
    GraphStore.write(URL, GRAPHS)
    with pytest.raises(ValueError, match="no examples to write"):
        GraphStore.write(URL, [])
    MEMORY.pipe_file("/bucket/notes.txt", b"notes")
    for url in ("memory://bucket", "memory://bucket/notes.txt"):
        with pytest.raises(FileExistsError, match="not a jbatch store"):
            GraphStore.write(url, GRAPHS)
    assert len(GraphStore.open(URL)) == 30


def test_report_command_reads_npz_at_url(capsys):
    archive = io.BytesIO()
    np.savez(archive, n_node=[2] * 47, n_edge=[1] * 47, senders=[0] * 47, receivers=[1] * 47)
    MEMORY.pipe_file("/bucket/graphs.npz", archive.getvalue())
    main(["report", "memory://bucket/graphs.npz"])
    assert "47" in capsys.readouterr().out


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_parquet_directory_is_read_at_url(protocol, tmp_path):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    url = "memory://bucket/table" if protocol == "memory" else (tmp_path / "table").as_uri()
    for fold in (10, 2):
        with fsspec.open(f"{url}/fold={fold}/rows.parquet", "wb") as file:
            pq.write_table(pa.table({"x": [[1.0] * fold, [2.0] * 3]}), file)
    store = GraphStore.from_arrow(url, path=URL)
    assert store.sizes["n_node"].tolist() == [2, 3, 10, 3]
    assert store.field("fold").tolist() == [2, 2, 10, 10]
    assert get_real_ids(GraphLoader(url, batch_size=4)) == [0, 1, 2, 3]
    assert len(SequenceStore.from_arrow(f"{url}/fold=2/rows.parquet")) == 2
    with pytest.raises(FileNotFoundError, match="no Parquet file"):
        GraphStore.from_arrow(f"{url}/missing.parquet")
