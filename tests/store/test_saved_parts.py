"""`parts` of stores that are saved and opened."""

import json
import pickle

import pytest

from jbatch import GraphStore

EXPECTED_PARTS = [1, 0, 1, 0]


@pytest.fixture
def store():
    sources = [GraphStore.from_graphs([{"x": [1.0] * size, "y": 0}] * 2) for size in (1, 2)]
    return GraphStore.concat(sources)[[2, 0, 3, 1]]


def test_every_writer_keeps_parts(store, tmp_path):
    store.save(tmp_path / "saved")
    results = [
        GraphStore.open(tmp_path / "saved"),
        GraphStore.open(tmp_path / "saved", optional=["y"]),
        GraphStore.write(tmp_path / "written", store),
        store.map(lambda graph: graph, path=tmp_path / "mapped"),
    ]
    for result in results:
        result.verify()
        assert result.parts.tolist() == EXPECTED_PARTS
        assert pickle.loads(pickle.dumps(result[1:])).parts.tolist() == EXPECTED_PARTS[1:]


def test_store_at_url_keeps_parts(store, tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    monkeypatch.setenv("JBATCH_CACHE_DIR", str(tmp_path))
    url = f"memory://{tmp_path.name}/store"
    store.save(url)
    assert GraphStore.open(url).parts.tolist() == EXPECTED_PARTS


def test_list_or_pattern_numbers_opened_stores(store, tmp_path):
    store.save(tmp_path / "first")
    assert GraphStore.open(tmp_path / "*").parts.tolist() == [0] * 4
    assert GraphStore.open([tmp_path / "first"] * 2).parts.tolist() == [0] * 4 + [1] * 4


def test_corrupt_parts_file_raises_on_opening(store, tmp_path):
    store.save(tmp_path)
    path = tmp_path / json.loads((tmp_path / "manifest.json").read_text())["parts"]
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match=f"corrupt: {path.name} has the checksum"):
        GraphStore.open(tmp_path)
