"""ASE databases convert with their key-value pairs and data, from paths and from connections."""

import sqlite3
from contextlib import closing

import ase.db
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import assert_equal

import jbatch
from jbatch._src.atoms import databases

from_atoms = jbatch.GraphStore.from_atoms
# ASE leaves the SQLite connections that it opens outside a `with` block to the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Exception ignored.*sqlite3:pytest.PytestUnraisableExceptionWarning"
)


def write_database(path, row_count=7):
    """Writes a database without the row of id 3, and returns its rows as labelled structures."""
    rng = np.random.default_rng(row_count)
    frames = []
    with ase.db.connect(path) as database:
        for index in range(row_count + 1):
            atoms = bulk("Cu") * (1 + index % 3, 1, 1)
            forces = rng.normal(size=(len(atoms), 3))
            atoms.calc = SinglePointCalculator(atoms, energy=-index / 8, forces=forces)
            pairs = {"band_gap": 1.625 * index, "source": f"run{index}"} if index % 2 else {}
            data = {"energy_U0": rng.normal(), "kpts": [index, 1, 1], "sid": f"s{index}"}
            database.write(atoms, key_value_pairs=pairs, data=data)
            atoms.info = pairs | data
            frames.append(atoms)
        database.delete([3])
    return frames[:2] + frames[3:]


def assert_matches_frames(store, frames):
    expected = from_atoms(frames, cutoff=3)
    assert_equal(list(store), list(expected))
    for name in ("band_gap", "source", "sid"):
        assert store.field(name).tolist() == [atoms.info.get(name) for atoms in frames]


@pytest.mark.parametrize("filename", ["a b?.db", "a.aselmdb", "a.json"])
def test_database_rows_keep_metadata(filename, tmp_path, monkeypatch):
    monkeypatch.setattr(databases, "_MAX_RANGE_ROWS", 3)
    path = tmp_path / filename
    frames = write_database(path)
    contents = path.read_bytes()
    assert_matches_frames(from_atoms([path, path], cutoff=3), frames * 2)
    assert path.read_bytes() == contents
    database = ase.db.connect(path)
    assert_matches_frames(from_atoms(database, cutoff=3), frames)
    selected_frames = [atoms for atoms in frames if len(atoms) > 1]
    assert_matches_frames(from_atoms(database.select("natoms>1"), cutoff=3), selected_frames)


def test_workers_read_rows_themselves(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("a.aselmdb", "b.db", "c.aselmdb")]
    frames = [
        atoms for index, path in enumerate(paths) for atoms in write_database(path, 7 + index)
    ]
    monkeypatch.setattr(databases, "_MAX_RANGE_ROWS", 3)
    # The patch does not reach the spawned workers.
    monkeypatch.delattr(databases.RowReader, "read_rows")
    store = from_atoms(paths, cutoff=3, store_edges=False, workers=2, path=tmp_path / "store")
    assert_matches_frames(store, frames)


def test_connection_includes_uncommitted_rows(tmp_path):
    with ase.db.connect(tmp_path / "a.db") as database:
        database.write(bulk("Cu"), band_gap=1.625)
        assert from_atoms(database, cutoff=3).field("band_gap").tolist() == [1.625]


def test_data_keeps_per_atom_and_duplicate_entries(tmp_path):
    with ase.db.connect(tmp_path / "a.db") as database:
        for count in (1, 2):
            data = {"gap": 2.0, "charges": [0.5] * count, "spins": [1] * count}
            database.write(bulk("Cu") * (count, 1, 1), gap=1.0, data=data)
    with pytest.raises(ValueError, match=r"Graph 1 is frame 1 of .*a\.db"):
        from_atoms(tmp_path / "a.db", cutoff=3)
    graph = from_atoms(tmp_path / "a.db", cutoff=3, axes={"spins": "n_node"})[1]
    assert (graph.globals["gap"], graph.globals["data_gap"]) == (1, 2)
    assert (graph.nodes["charges"].tolist(), graph.nodes["spins"].tolist()) == ([0.5] * 2, [1] * 2)


# The backend's `__del__` raises for a connection that failed to open.
@pytest.mark.filterwarnings(
    "ignore:Exception ignored.*LMDB:pytest.PytestUnraisableExceptionWarning"
)
def test_open_lmdb_file_raises_until_closed(tmp_path):
    path = tmp_path / "a.aselmdb"
    frames = write_database(path)
    database = ase.db.connect(path)
    with pytest.raises(ValueError, match=r"a\.aselmdb: this process has the file open"):
        from_atoms(path, cutoff=3)
    assert_matches_frames(from_atoms(database, cutoff=3), frames)
    database.close()
    assert_matches_frames(from_atoms(path, cutoff=3), frames)


def test_invalid_database_raises_and_is_not_modified(tmp_path):
    path = tmp_path / "other.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE users (name TEXT)")
    contents = path.read_bytes()
    with pytest.raises(ValueError, match=r"other\.db: .*no such table: systems"):
        from_atoms(path, cutoff=3)
    assert path.read_bytes() == contents
    with pytest.raises(FileNotFoundError):
        from_atoms(tmp_path / "missing.aselmdb", cutoff=3)
