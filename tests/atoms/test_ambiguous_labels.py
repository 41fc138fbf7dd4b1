"""Labels whose axis or type cannot be inferred from one frame."""

import numpy as np
import pytest

from jbatch import GraphStore

ase = pytest.importorskip("ase")
ase_db = pytest.importorskip("ase.db")


@pytest.mark.parametrize("atom_counts", [(5, 1), (3, 5), (1, 5)])
def test_undeclared_per_atom_data_error_suggests_node_axis(atom_counts, tmp_path):
    path = tmp_path / "frames.db"
    with ase_db.connect(path) as database:
        for count in atom_counts:
            atoms = ase.Atoms(f"H{count}", positions=np.arange(3 * count).reshape(count, 3))
            database.write(atoms, data={"q": np.ones(count)})
    with pytest.raises(ValueError, match=r"pass axes=\{'q': 'n_node'\}"):
        GraphStore.from_atoms(path, cutoff=2)
    store = GraphStore.from_atoms(path, cutoff=2, axes={"q": "n_node"})
    assert store.field("nodes.q").tolist() == [1] * sum(atom_counts)


def write_frames(path, values):
    path.write_text("".join(f"1\nkind={value} gap=0.5 name=x\nH 0 0 0\n" for value in values))
    return path


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("values", [["a", "b", "1"], ["7"] * 600 + ["a", "b"]])
def test_category_names_that_spell_integers_are_text(values, is_saved, tmp_path):
    path = write_frames(tmp_path / "frames.extxyz", values)
    store = GraphStore.from_atoms(path, cutoff=2, path=tmp_path / "store" if is_saved else None)
    assert "kind" not in store[0].globals
    assert store.field("kind").tolist() == values
    assert store.field("name").tolist() == ["x"] * len(values)
    assert store.field("gap").tolist() == [0.5] * len(values)


def test_integer_label_with_placeholders_stays_numeric(tmp_path):
    path = write_frames(tmp_path / "frames.extxyz", ["N/A", "failed", "1", "failed"])
    assert GraphStore.from_atoms(path, cutoff=2).field("kind").tolist() == [None, None, 1, None]
