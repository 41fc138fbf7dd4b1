"""XYZ and CIF files are read as their authors meant them, or raise an error that names them."""

import codecs

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import assert_equal

import jbatch

from_atoms = jbatch.GraphStore.from_atoms
LATTICE = '"2 0 0 0.5 2 0 0 0 2"'


@pytest.fixture
def read_text(tmp_path):
    def read(text, **options):
        path = tmp_path / "frames.xyz"
        path.write_text(text, encoding="utf-8")
        return from_atoms(path, cutoff=2.2, **options)

    return read


@pytest.mark.parametrize("workers", [0, 1])
def test_extxyz_matches_ase_read(workers, tmp_path):
    rng = np.random.default_rng(0)
    frames = []
    for index in range(6):
        atoms = bulk("NaCl", "rocksalt", 5.6) * (1 + index, 1, 1)
        atoms.pbc = rng.random(3) < 0.7
        atoms.info = {
            "name": 'it\'s "a=b" [c]',
            "flags": np.array([True, False]),
            "matrix": rng.normal(size=(2, 3)),
            "virial": rng.normal(size=(3, 3)),
            "settings": {"xc": "PBE", "kpts": [1, 2]},
            "two words": index,
            "uid": "007",
        }
        atoms.set_tags(rng.integers(9, size=len(atoms)))
        atoms.set_momenta(rng.normal(size=(len(atoms), 3)))
        atoms.new_array("is_surface", rng.random(len(atoms)) < 0.5)
        atoms.new_array("site", np.array(["a", "bc"] * (1 + index)))
        per_atom = {"forces": rng.normal(size=(len(atoms), 3)), "charges": rng.random(len(atoms))}
        atoms.calc = SinglePointCalculator(atoms, energy=index, stress=rng.random(6), **per_atom)
        frames.append(atoms)
    path = tmp_path / "frames.extxyz"
    ase.io.write(path, frames)
    actual = from_atoms(path, cutoff=3, workers=workers)
    expected = from_atoms(ase.io.read(path, ":"), cutoff=3)
    assert_equal(list(actual), list(expected))
    assert list(map(actual.strings, range(6))) == list(map(expected.strings, range(6)))


@pytest.mark.parametrize(
    "comments",
    [["-76.4", "-76.5"], ["Water, it's frame 1", "energy: -5.07 gnorm: 0.1"], ["== a ==", "b"]],
)
def test_free_text_is_one_comment_per_frame(comments, read_text):
    store = read_text("".join(f"1\n{comment}\nH 0 0 0\n" for comment in comments))
    assert store.field("comment").tolist() == comments
    assert store[0].globals.keys() == {"cell", "pbc"}


@pytest.mark.parametrize(
    "comment",
    [
        "i =  3, gap =  -1.5",
        "Bob's run i=3 gap=-1.5",
        'name="" i=3 note= gap=-1.5',
        "i=3 gap=-0.15D+01",
        "i=3\tgap=\N{MINUS SIGN}1.5",
    ],
)
def test_entries_are_read_in_any_spelling(comment, read_text):
    store = read_text(f"1\n{comment}\nH 0 0 0\n")
    assert store.field("i").tolist() == [3]
    assert store.field("gap").tolist() == [-1.5]


@pytest.mark.parametrize(
    "text",
    [
        f"1\nlattice={LATTICE} properties=species:S:1:pos:R:3\nH 0 0 0\n",
        f'\N{BYTE ORDER MARK}1\nLATTICE={LATTICE} PBC="t t t"\nh 0 0 0.0D0\n',
        "1\nLattice=[[2, 0, 0], [0.5, 2, 0], [0, 0, 2]] pbc=[T, T, T]\nH 0 0 0\n",
        "1\n\nH 0 0 0\nVEC1 2 0 0\nVEC2 0.5 2 0\nVEC3 0 0 2\n",
    ],
)
def test_cell_is_read_in_any_spelling(text, read_text):
    atoms = ase.Atoms("H", cell=[[2, 0, 0], [0.5, 2, 0], [0, 0, 2]], pbc=True)
    assert_equal(read_text(text)[0], jbatch.radius_graph(atoms, 2.2))


def test_label_named_lattice_is_not_cell(read_text):
    store = read_text(f"1\nLattice={LATTICE} lattice=fcc properties=none\nH 0 0 0\n")
    assert store.strings(0) == {"globals.lattice": "fcc", "globals.properties": "none"}


def test_undeclared_columns_of_plain_xyz_are_kept(read_text):
    assert read_text("1\n\nH 0 0 0 1 2\n").field("extra_columns").tolist() == [[1, 2]]
    store = read_text("2\n\nH 0 0 0 # first\nH 0 0 1\n")
    assert store.strings(0) == {"nodes.extra_columns": ["# first", ""]}


@pytest.mark.parametrize(
    ("text", "message", "replacement"),
    [
        (f"1\ncell={LATTICE}\nH 0 0 0\n", "Give the cell as Lattice=", ("cell", "Lattice")),
        ("1\nLattice=2 0 0 0 2 0 0 0 2\nH 0 0 0\n", "in quotes", ("2 0 0 0 2 0 0 0 2", LATTICE)),
        ("1\nx\n8 0 0 0\n", "Properties=Z:I:1:pos:R:3", ("x", "Properties=Z:I:1:pos:R:3")),
        ("1\na=1 a=2\nH 0 0 0\n", "both a=1 and a=2", (" a=2", "")),
        ("1\npbc=no\nH 0 0 0\n", "pbc must be T or F, not 'no'", ("no", "F")),
        ("1\nProperties=species:S:1:xyz:R:3\nH 0 0 0\n", "must include pos", ("xyz", "pos")),
        ("1\nProperties=Z:I:1:pos:R:3\n1 0 0 0 5\n", "has 5 columns", (" 5", "")),
        ("1\nProperties=Z:I:1:pos:R:3:a:L:1\n1 0 0 0 y\n", "a must be T or F", ("y", "T")),
        ("1\nProperties=Z:I:1:pos:R:3:Z:I:1\n1 0 0 0 1\n", "two columns", (":Z:", ":z:")),
        ("1\nx\nH 0 0 0\n\n1\nx\nH 0 0 0\n", "line 4 is blank", ("\n\n", "\n")),
        ("1\nx\nH 0 0 0\nH 0 0 1\n", "line 4 must be the atom count", ("1\nx", "2\nx")),
    ],
)
def test_invalid_xyz_raises_until_corrected(text, message, replacement, read_text):
    with pytest.raises(ValueError, match=rf"frames\.xyz: .*{message}"):
        read_text(text)
    assert len(read_text(text.replace(*replacement)))


def test_cif_without_atoms_raises_until_removed(tmp_path):
    paths = [tmp_path / f"{name}.cif" for name in "abc"]
    for path in paths:
        ase.io.write(path, bulk("Cu"))
    paths[1].write_text("data_empty\n_cell_length_a 3.6\n")
    with pytest.raises(ValueError, match=r"b\.cif: it has no structures\. Remove it"):
        from_atoms(paths, cutoff=3)
    assert len(from_atoms(paths[::2], cutoff=3)) == 2


def test_cif_with_byte_order_mark_is_read(tmp_path):
    path = tmp_path / "copper.cif"
    ase.io.write(path, bulk("Cu"))
    expected = from_atoms(ase.io.read(path), cutoff=3)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert_equal(list(from_atoms(path, cutoff=3)), list(expected))
