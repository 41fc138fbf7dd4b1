"""`GraphStore.from_atoms` and `radius_graph` match ASE's neighbour lists, labels and readers."""

import itertools
import sys

import ase.io
import jax
import jraph
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list
from helpers import assert_equal, get_signature

import jbatch
from jbatch import GraphLoader, GraphStore, collate, nn, radius_graph

from_atoms = GraphStore.from_atoms


def attach_results(atoms, **results):
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def make_copper_frames(frame_count=4):
    """Returns small crystals with EMT labels. Frames at odd indices have no stress."""
    frames = []
    for index in range(frame_count):
        atoms = bulk("Cu", cubic=True) * (1 + index % 2, 1, 1)
        atoms.rattle(0.05, seed=index)
        atoms.calc = EMT()
        stress = {} if index % 2 else {"stress": atoms.get_stress()}
        energy = atoms.get_potential_energy()
        forces = atoms.get_forces()
        frames.append(attach_results(atoms, energy=energy, forces=forces, **stress))
    return frames


def assert_stores_equal(actual, expected):
    assert_equal(list(actual), list(expected))
    indices = range(len(actual))
    assert list(map(actual.strings, indices)) == list(map(expected.strings, indices))


@pytest.mark.parametrize("pbc", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("has_full_cell", [False, True])
def test_edges_and_edge_vectors_match_ase(pbc, has_full_cell):
    rng = np.random.default_rng(0)
    frames = []
    # The cells are thinner than the cutoff, and the positions extend outside the cell.
    for atom_count in (1, 2, 7):
        cell = np.diag(rng.uniform(2, 6, 3)) + rng.normal(0, 0.4, (3, 3))
        cell *= (np.array(pbc) | has_full_cell)[:, None]
        positions = rng.uniform(-3, 5, (atom_count, 3))
        frames.append(Atoms([6] * atom_count, positions, cell=cell, pbc=pbc))
    for atoms, graph in zip(frames, from_atoms(frames, cutoff=4.5), strict=True):
        assert_equal(radius_graph(atoms, 4.5), graph)
        senders, receivers, shift, expected_vectors = neighbor_list("ijSD", atoms, 4.5)
        expected_edges = np.c_[senders, receivers, shift]
        actual_edges = np.c_[graph.senders, graph.receivers, graph.edges["shift"]]
        expected_order = np.lexsort(expected_edges.T)
        actual_order = np.lexsort(actual_edges.T)
        np.testing.assert_array_equal(actual_edges[actual_order], expected_edges[expected_order])
        batch = collate([graph])
        actual_vectors = nn.edge_vectors(
            batch.graph.nodes["positions"],
            batch,
            shift=batch.graph.edges["shift"],
            cell=batch.graph.globals["cell"],
        )
        np.testing.assert_allclose(
            np.asarray(actual_vectors)[actual_order], expected_vectors[expected_order], atol=1e-4
        )
        assert abs(np.linalg.det(graph.globals["cell"][0])) > 0.5


@pytest.mark.parametrize("atom_count", [64, 65])
def test_molecule_edges_match_ase_at_any_size(atom_count):
    # On an integer grid, some atoms coincide and many distances equal the cutoff exactly.
    positions = np.random.default_rng(0).integers(5, size=(atom_count, 3))
    atoms = Atoms([1] * atom_count, positions)
    graph = radius_graph(atoms, 2.0)
    assert {graph.senders.dtype, graph.receivers.dtype} == {np.dtype(np.int32)}
    actual_edges = zip(graph.senders, graph.receivers, strict=True)
    expected_edges = zip(*neighbor_list("ij", atoms, 2.0), strict=True)
    assert sorted(actual_edges) == sorted(expected_edges)


def test_from_atoms_accepts_isolated_atoms_and_empty_input():
    store = from_atoms([Atoms("H"), Atoms(), Atoms("H2", [[0, 0, 0], [0, 0, 9]])], cutoff=3)
    assert_equal(store.sizes, {"n_node": np.array([1, 0, 2]), "n_edge": np.zeros(3)})
    assert store[0].edges["shift"].shape == (0, 3)
    np.testing.assert_array_equal(store.field("cell"), [np.eye(3)] * 3)
    assert len(from_atoms([], cutoff=3)) == 0
    assert len(from_atoms(molecule("CH4"), cutoff=3)) == 1


def test_ase_determines_axes_when_all_sizes_are_three():
    water = molecule("H2O")
    matrix = np.arange(9.0).reshape(3, 3)
    water.info.update(field=matrix[0], polarizability=matrix, name="water", made={"by": "hand"})
    water.new_array("spin", matrix[1])
    results = {
        "dipole": matrix[2],
        "charges": matrix[0],
        "forces": matrix,
        "stress": matrix + matrix.T,
    }
    store = from_atoms(attach_results(water, energy=-2079.123456789012, **results), cutoff=2)
    graph = store[0]
    assert graph.nodes.keys() == {"numbers", "positions", "spin", "charges", "forces"}
    shapes = {name: values.shape[1:] for name, values in graph.globals.items()}
    vector_shapes = dict.fromkeys(["pbc", "field", "dipole"], (3,))
    matrix_shapes = dict.fromkeys(["cell", "polarizability", "stress"], (3, 3))
    assert shapes == {"energy": ()} | vector_shapes | matrix_shapes
    assert graph.globals["energy"].tolist() == [-2079.123456789012]
    assert store.strings(0) == {"globals.name": "water", "globals.made": "{'by': 'hand'}"}


def test_stress_is_converted_to_3x3_matrix():
    reference = make_copper_frames(1)[0]
    expected = reference.get_stress(voigt=False)
    frames = [reference, bulk("Cu"), bulk("Cu"), bulk("Cu")]
    representations = (expected, expected.ravel(), reference.get_stress())
    for atoms, stress in zip(frames[1:], representations, strict=True):
        atoms.info["stress"] = stress.tolist()
    np.testing.assert_array_equal(from_atoms(frames, cutoff=3).field("stress"), [expected] * 4)


@pytest.mark.parametrize("on_disk", [False, True])
def test_labels_only_in_early_or_late_frames_are_optional(on_disk, tmp_path):
    frames = [Atoms("H") for _ in range(1100)]
    attach_results(frames[3], energy=-3)
    attach_results(frames[1050], forces=[[1, 2, 3]])
    store = from_atoms(iter(frames), cutoff=3, path=tmp_path / "store" if on_disk else None)
    presence_masks = GraphLoader(store, batch_size=256).predict(
        lambda batch: (batch.present("energy"), batch.present("forces")), per=("graph", "node")
    )
    assert [mask.nonzero()[0].tolist() for mask in presence_masks] == [[3], [1050]]
    assert store.field("energy").dtype == np.float64
    assert store.field("forces").sum() == 6


def test_concat_accepts_stores_with_different_labels():
    stores = [from_atoms(frames, cutoff=3) for frames in (make_copper_frames(2), molecule("H2O"))]
    concatenated = GraphStore.concat(stores)
    assert collate(concatenated).present("stress").tolist() == [True, False, False, False, False]


def test_padding_cell_is_identity_matrix(tmp_path):
    frames = [*make_copper_frames(2), molecule("H2O")]
    store = from_atoms(frames, cutoff=3, path=tmp_path / "store")
    budget = jbatch.Budget(n_node=32, n_edge=256, n_graph=6)
    for batch in (
        next(iter(GraphLoader(from_atoms(frames, cutoff=3), budget))),
        next(iter(GraphLoader(GraphStore.open(tmp_path / "store"), budget, stack=2))),
        next(iter(GraphLoader(store, budget, transform=lambda graph, rng: graph))),
        next(iter(jbatch.GraphStream(iter(store), budget))),
        collate([store[0], store[2]]),
        collate(store.map(lambda graph: graph), fill={"energy": 1}),
        *(collate([radius_graph(atoms, 3) for atoms in frames]) for _ in range(2)),
    ):
        padding_cells = batch.graph.globals["cell"][~batch.graph_mask]
        np.testing.assert_array_equal(padding_cells, [np.eye(3)] * max(len(padding_cells), 1))
    assert not collate(store, fill={"cell": 0}).graph.globals["cell"][3:].any()
    graphs = [radius_graph(atoms, 3) for atoms in frames]
    (padded,) = jbatch.dynamically_batch(graphs, **budget)
    assert_equal(padded, jraph.pad_with_graphs(jraph.batch_np(graphs), **budget))


@pytest.mark.parametrize("filename", ["a@b.extxyz", "a.xyz.gz", "a.traj"])
def test_file_input_matches_ase_read(filename, tmp_path):
    path = tmp_path / filename
    ase.io.write(path, make_copper_frames())
    frames = ase.io.read(path, ":", do_not_split_by_at_sign=True)
    expected = from_atoms(frames * 2, cutoff=3)
    assert_stores_equal(from_atoms([path, str(path)], cutoff=3), expected)
    assert_stores_equal(from_atoms(path, cutoff=3), expected[:4])
    energies = [atoms.get_total_energy() for atoms in make_copper_frames()]
    np.testing.assert_allclose(expected.field("energy")[:4], energies)


def test_file_with_unreadable_frames_raises(tmp_path):
    frame = "1\nname=a\nH 0 0 0\n"
    path = tmp_path / "frames.xyz"
    for contents in (f"{frame}\n{frame}", f"\n{frame}", f"{frame}2\n\nH 0 0 0\n", ""):
        path.write_text(contents)
        with pytest.raises(ValueError, match=r"cannot read .*frames\.xyz"):
            from_atoms(path, cutoff=3)
    path.write_text(f"{frame.replace('=a', '=12')}{frame}\n\n")
    store = from_atoms(path, cutoff=3)
    assert store.field("name").tolist() == [12, None]
    assert store.strings(1) == {"globals.name": "a"}
    with pytest.raises(FileNotFoundError):
        from_atoms(tmp_path / "none.xyz", cutoff=3)


@pytest.mark.parametrize(("frame_count", "string_index"), [(3, 1), (600, 0), (600, 599)])
def test_string_label_in_one_frame_preserves_numeric_labels(frame_count, string_index):
    frames = [molecule("H2") for _ in range(frame_count)]
    gaps = [index + 0.5 for index in range(frame_count)]
    for frame, gap in zip(frames, gaps, strict=True):
        frame.info["gap"] = gap
    frames[string_index].info["gap"] = "N/A"
    gaps[string_index] = None
    original = from_atoms(frames, cutoff=2)
    for store in (original, original.map(lambda graph: graph)):
        assert store.field("gap").tolist() == gaps
        assert store.strings(string_index) == {"globals.gap": "N/A"}
    assert original.with_fields({"gap": None}).strings(string_index) == {}
    assert from_atoms(frames, cutoff=2, exclude_keys=["gap"]).strings(string_index) == {}


def test_string_only_in_last_frame_becomes_field():
    frames = [molecule("H2") for _ in range(600)]
    frames[-1].info["note"] = "last"
    store = from_atoms(frames, cutoff=2)
    assert store.field("note").tolist() == [None] * 599 + ["last"]
    assert store.with_fields({"note": None}).strings(599) == {}


def test_workers_and_path_do_not_change_store(tmp_path):
    frames = make_copper_frames() * 130 + [fcc111("Al", (1, 1, 2), vacuum=4)]
    actual = from_atoms(frames, cutoff=2.8, workers=2, path=tmp_path / "store")
    assert_stores_equal(actual, from_atoms(frames, cutoff=2.8))


def test_generator_may_mutate_yielded_atoms():
    atoms = bulk("Cu", cubic=True)
    atoms.calc = EMT()
    atoms.info["step"] = np.zeros(1)
    energies = []

    def generate_trajectory():
        for _ in range(3):
            atoms.positions[0, 0] += 0.125
            atoms.info["step"] += 1
            energies.append(atoms.get_potential_energy())
            yield atoms

    store = from_atoms(generate_trajectory(), cutoff=3)
    assert store.field("positions")[::4, 0].tolist() == [0.125, 0.25, 0.375]
    assert store.field("energy").tolist() == energies
    assert store.field("step").sum() == 6


def test_stale_calculator_results_raise_in_from_atoms_but_not_in_radius_graph():
    frames = [bulk("Cu", a=3.5), bulk("Cu", a=3.7)]
    shared_calculator = EMT()
    for atoms in frames:
        atoms.calc = shared_calculator
        atoms.info["charge"] = 1
        atoms.get_potential_energy()
    with pytest.raises(ValueError, match=r"frame 0: its calculator's results are for other cell"):
        from_atoms(frames, cutoff=3)
    stale_batch, current_batch = (collate([radius_graph(atoms, 3)]) for atoms in frames)
    assert get_signature(stale_batch) == get_signature(current_batch)
    assert stale_batch.present("charge").tolist() == [True, False]
    stored_graph = from_atoms(frames[1], cutoff=3, exclude_keys=list(shared_calculator.results))[0]
    stored_dtypes = jax.tree.map(lambda leaf: leaf.dtype, stored_graph)
    inference_dtypes = jax.tree.map(lambda leaf: leaf.dtype, radius_graph(frames[1], 3))
    assert stored_dtypes == inference_dtypes


@pytest.mark.parametrize(
    ("atoms", "cutoff", "message"),
    [
        *((bulk("Cu"), cutoff, "positive and finite") for cutoff in (0, -1, np.nan, np.inf)),
        (bulk("Cu"), 1e200, "smaller cutoff"),
        (bulk("Cu") * (4, 4, 4), 500, r"about 2\.8e\+09 edges"),
        (fcc111("Al", (2, 2, 2)), 1e5, "smaller cutoff"),
        (Atoms(np.ones(50_000, int), np.arange(150_000).reshape(-1, 3)), 1e6, "smaller cutoff"),
        (Atoms("H", pbc=True), 3, "zero vector in a periodic direction"),
        (Atoms("H", cell=np.ones((3, 3))), 3, "no volume"),
        (Atoms("H", [[np.nan, 0, 0]]), 3, "NaN"),
    ],
)
def test_invalid_cutoff_or_geometry_raises(atoms, cutoff, message):
    for build_graphs in (from_atoms, radius_graph):
        with pytest.raises(ValueError, match=message):
            build_graphs(atoms, cutoff=cutoff)


def test_large_nonperiodic_structure_passes_edge_count_check():
    positions = np.indices((40, 40, 40)).reshape(3, -1).T
    atoms = Atoms(np.ones(len(positions), int), positions)
    assert radius_graph(atoms, 1.1).n_edge == 6 * 39 * 40 * 40


def test_errors_name_invalid_types_and_missing_extra(monkeypatch):
    with pytest.raises(TypeError, match="frame 1 is a dict"):
        from_atoms([Atoms(), {}], cutoff=3)
    with pytest.raises(TypeError, match="cutoff must be one number"):
        from_atoms(Atoms(), cutoff="3")
    monkeypatch.setitem(sys.modules, "vesin", None)
    with pytest.raises(ImportError, match=r"needs vesin.*jbatch-jax\[atoms\]"):
        from_atoms(Atoms(), cutoff=3)


def test_none_label_in_file_is_missing(tmp_path):
    frames = [molecule("H2") for _ in range(2)]
    frames[0].info["gap"] = -10.5
    frames[1].info["gap"] = None
    ase.io.write(tmp_path / "frames.xyz", frames)
    assert from_atoms(tmp_path / "frames.xyz", cutoff=2).field("gap").tolist() == [-10.5, None]


@pytest.mark.parametrize("key", ["energy", "gap"])
@pytest.mark.parametrize("assignment", ["=N/A", "=F", "", '=""'])
def test_non_numeric_label_is_missing(key, assignment, tmp_path):
    path = tmp_path / "frames.xyz"
    path.write_text(f"1\nn=1 {key}{assignment}\nH 0 0 0\n1\nn=2 {key}=-1.5\nH 0 0 0\n")
    assert from_atoms(path, cutoff=2).field(key).tolist() == [None, -1.5]


@pytest.mark.parametrize("workers", [0, 1])
def test_shape_mismatch_error_names_frames_and_files(workers, tmp_path):
    paths = [tmp_path / "a.xyz", tmp_path / "b.xyz"]
    for path, kpts in zip(paths, ["2 2 2", "4 4"], strict=True):
        path.write_text(f'1\nn=1\nH 0 0 0\n1\nkpts="{kpts}"\nH 0 0 0\n')
    with pytest.raises(ValueError, match=r"Graph 4 .* globals\.kpts") as exc_info:
        from_atoms([molecule("H2"), *paths], cutoff=2, workers=workers)
    expected_notes = [f"Graph 4 is frame 1 of {paths[1]}.", f"Graph 2 is frame 1 of {paths[0]}."]
    assert exc_info.value.__notes__[-2:] == expected_notes
    with pytest.raises(ValueError, match="is a directory"):
        from_atoms(tmp_path, cutoff=2)


def test_with_fields_replaces_head_names_with_integers():
    frames = [molecule("H2") for _ in range(3)]
    frames[0].info["head"] = "b"
    frames[1].info["head"] = "a"
    store = from_atoms(frames, cutoff=2)
    with pytest.raises(ValueError, match=r"labels\[2\] .* None"):
        jbatch.balanced_weights(store.field("head"))
    store = store.with_fields({"head": [1, 0, 2]})
    assert jbatch.collate(store).graph.globals["head"][:3].tolist() == [1, 0, 2]
    assert store.strings(0) == {}
