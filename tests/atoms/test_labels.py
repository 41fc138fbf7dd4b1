"""A label's value, presence and axis do not depend on chunks or on the sizes of the frames."""

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian
from ase.stress import voigt_6_to_full_3x3_stress

import jbatch

from_atoms = jbatch.GraphStore.from_atoms


def make_chain(atom_count, info=None, **results):
    atoms = Atoms([1] * atom_count, np.arange(3.0 * atom_count).reshape(-1, 3), info=info)
    atoms.calc = SinglePointCalculator(atoms)
    atoms.calc.results.update(results)
    return atoms


@pytest.mark.parametrize(
    "gaps",
    [
        [None] * 512 + [2.5],
        [2.5] * 512 + [None],
        [0, None, -1],
        [True, None, False],
        ["", 1.5],
    ],
)
def test_none_in_extxyz_is_absent_in_any_chunk(gaps, tmp_path):
    path = tmp_path / "frames.xyz"
    ase.io.write(path, [Atoms("H", info={"gap": gap, "step": 7}) for gap in gaps])
    store = from_atoms(path, cutoff=2)
    assert store.field("gap").tolist() == [None if gap == "" else gap for gap in gaps]
    assert store.field("step").tolist() == [7] * len(gaps)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("gaps", [[True] * 513 + [2.5], [2] * 512 + [False, None], [0, True, -1]])
def test_boolean_in_numeric_label_is_absent_in_any_chunk(gaps, on_disk, tmp_path):
    frames = [Atoms("H", info={"gap": gap, "converged": True}) for gap in gaps]
    path = tmp_path / "store" if on_disk else None
    store = from_atoms(frames, cutoff=2, store_edges=not on_disk, path=path)
    if on_disk:
        store = jbatch.GraphStore.open(path)
    assert store.field("gap").tolist() == [None if type(gap) is bool else gap for gap in gaps]
    assert store.field("converged").tolist() == [True] * len(gaps)


@pytest.mark.parametrize("atom_counts", [(2, 4), (3, 3), (1, 1)])
def test_node_energy_is_stored_on_nodes(atom_counts):
    frames = [make_chain(count, node_energy=np.arange(count) + 0.5) for count in atom_counts]
    expected = np.concatenate([atoms.calc.results["node_energy"] for atoms in frames])
    np.testing.assert_array_equal(from_atoms(frames, cutoff=2).field("nodes.node_energy"), expected)


@pytest.mark.parametrize("reads_with_ase", [False, True])
def test_per_atom_dipole_column_is_stored_on_nodes(reads_with_ase, tmp_path):
    path = tmp_path / "frames.xyz"
    header = "Properties=species:S:1:pos:R:3:dipole:R:3"
    path.write_text(f"1\n{header}\nH 0 0 0 1 2 3\n2\n{header}\nH 0 0 0 4 5 6\nH 0 0 1 7 8 9\n")
    store = from_atoms(ase.io.read(path, ":") if reads_with_ase else path, cutoff=2)
    np.testing.assert_array_equal(store.field("nodes.dipole"), np.arange(1, 10).reshape(3, 3))


@pytest.mark.parametrize("unlabelled_count", [0, 511, 512])
def test_axes_declares_labels_that_error_names(unlabelled_count):
    rng = np.random.default_rng(0)
    labelled = [
        make_chain(
            count,
            info={"spins": rng.normal(size=count), "levels": rng.normal(size=count + 3)},
            hessian=rng.normal(size=(3 * count, 3 * count)),
        )
        for count in (2, 3)
    ]
    frames = [*(make_chain(1) for _ in range(unlabelled_count)), *labelled]
    with pytest.raises(ValueError, match=r"axes=\{'name': 'n_node'\}"):
        from_atoms(frames, cutoff=2)
    assert len(from_atoms(frames, cutoff=2, exclude_keys=["spins", "levels", "hessian"]))
    axes = {"nodes.spins": "n_node", "levels": "n_level", "hessian": ("n_node", "n_node")}
    store = from_atoms(frames, cutoff=2, axes=axes)
    assert store.sizes["n_level"].tolist() == [0] * unlabelled_count + [5, 6]
    for atoms, graph in zip(labelled, store[-2:], strict=True):
        np.testing.assert_array_equal(graph.nodes["spins"], atoms.info["spins"])
        np.testing.assert_array_equal(graph.globals["levels"], atoms.info["levels"])
        expected_block = atoms.calc.results["hessian"][0:3, 3:6]
        np.testing.assert_array_equal(graph.nodes["hessian"][0, 1], expected_block)


def test_axes_keeps_result_named_node_in_globals():
    store = from_atoms(make_chain(2, node_range=[0, 1]), cutoff=2, axes={"node_range": "n_graph"})
    assert store.field("globals.node_range").tolist() == [[0, 1]]


def test_axes_with_unknown_label_raises():
    with pytest.raises(ValueError, match="axes= names an unknown field 'spin'"):
        from_atoms(make_chain(2, {"spins": [1, 2]}), cutoff=2, axes={"spin": "n_node"})


def test_exclude_keys_is_checked_against_labels_of_all_chunks():
    frames = [*(Atoms("H", info={"spin": 1}) for _ in range(512)), Atoms("H", info={"spins": 2})]
    store = from_atoms(frames, cutoff=2, exclude_keys=["spins"])
    assert store[512].globals.keys() == {"cell", "pbc", "spin"}
    with pytest.raises(ValueError, match="'spins', which matches no field, but there is a field"):
        from_atoms(frames[:512], cutoff=2, exclude_keys=["spins"])


def test_non_numeric_result_raises_until_excluded():
    atoms = make_chain(2, forces=[[1, 2, 3], [4]])
    with pytest.raises(ValueError, match=r"frame 0: forces is not numeric.*exclude_keys="):
        from_atoms(atoms, cutoff=2)
    assert "forces" not in from_atoms(atoms, cutoff=2, exclude_keys=["forces"])[0].nodes


@pytest.mark.parametrize("key", ["virial", "virials", "REF_virial", "stress"])
def test_tensor_of_six_or_nine_values_is_one_3x3_field(key, tmp_path):
    voigt = np.arange(1.0, 7.0)
    matrix = voigt_6_to_full_3x3_stress(voigt)
    path = tmp_path / "frames.xyz"
    texts = [" ".join(map(str, values)) for values in (voigt, matrix.ravel())]
    path.write_text("".join(f'1\n{key}="{text}"\nH 0 0 0\n' for text in texts))
    frames = [make_chain(1, {key: values}) for values in (voigt, matrix.ravel(), matrix)]
    np.testing.assert_array_equal(from_atoms([path, *frames], cutoff=2).field(key), [matrix] * 5)


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (FixAtoms([1]), [True, False]),
        (FixCartesian(0, [False, False, True]), [[True, True, False], [True, True, True]]),
    ],
)
def test_move_mask_is_node_field(constraint, expected, tmp_path):
    atoms = make_chain(2)
    atoms.set_constraint(constraint)
    ase.io.write(tmp_path / "a.xyz", atoms, columns=["symbols", "positions", "move_mask"])
    ase.io.write(tmp_path / "a.db", atoms)
    for source in (atoms, tmp_path / "a.xyz", tmp_path / "a.db"):
        assert from_atoms(source, cutoff=2).field("nodes.move_mask").tolist() == expected


def test_info_named_cell_is_kept_under_prefix():
    store = from_atoms(make_chain(1, {"cell": 4}), cutoff=2)
    assert store.field("info_cell").tolist() == [4]
    np.testing.assert_array_equal(store.field("cell"), [np.eye(3)])


@pytest.mark.parametrize("free_count", [1, 520])
@pytest.mark.parametrize("constraint", [FixAtoms([1]), FixCartesian(1)])
def test_move_mask_is_true_without_constraint(constraint, free_count, tmp_path):
    constrained = make_chain(2)
    constrained.set_constraint(constraint)
    free_frames = [make_chain(1)] * free_count
    frames = [*free_frames, constrained, make_chain(1)]
    parts = [from_atoms(part, cutoff=2) for part in (free_frames, frames[free_count:])]
    from_atoms(frames, cutoff=2, path=tmp_path / "store")
    combined = jbatch.GraphStore.concat(parts)
    assert combined.parts.tolist() == [0] * free_count + [1, 1]
    expected = [True] * free_count + [True, False, True]
    for store in (
        from_atoms(frames, cutoff=2),
        jbatch.GraphStore.open(tmp_path / "store"),
        combined,
    ):
        assert store.field("move_mask").reshape(len(expected), -1)[:, 0].tolist() == expected


def test_in_flight_batch_moves_atoms_without_constraint():
    frames = [make_chain(2), make_chain(2)]
    frames[0].set_constraint(FixAtoms([0]))
    batch = next(iter(jbatch.InFlightBatcher(frames, cutoff=2, batch_size=2)))
    assert batch.graph.nodes["move_mask"][batch.node_mask].tolist() == [False, True, True, True]


def test_selection_in_path_raises_until_selected(tmp_path):
    with ase.db.connect(tmp_path / "a.db") as database:
        database.write(make_chain(1), split="train")
        database.write(make_chain(2), split="test")
    with pytest.raises(FileNotFoundError, match=r"a\.db'\)\.select\('split=test'\)"):
        from_atoms(f"{tmp_path}/a.db@split=test", cutoff=2)
    with ase.db.connect(tmp_path / "a.db") as database:
        assert from_atoms(database.select("split=test"), cutoff=2).sizes["n_node"].tolist() == [2]
    ase.io.write(tmp_path / "a.xyz", [make_chain(1), make_chain(2)])
    with pytest.raises(FileNotFoundError, match=r"ase\.io\.iread"):
        from_atoms(f"{tmp_path}/a.xyz@1:", cutoff=2)
    assert len(from_atoms(ase.io.iread(f"{tmp_path}/a.xyz@1:"), cutoff=2)) == 1
