"""`compute_atom_statistics` equals dense least squares and loops over the frames."""

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list

import jbatch
from jbatch import GraphStore, compute_atom_statistics
from jbatch._src.atoms import statistics as statistics_module

CUTOFF = 2.5


def make_frames(seed, elements, frame_count=30):
    """Returns random frames. A quarter have no energy, and independently a quarter no forces."""
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(frame_count):
        numbers = rng.choice(elements, rng.integers(1, 9))
        atoms = Atoms(numbers, rng.uniform(0, 4, (len(numbers), 3)), cell=[4, 4, 4], pbc=True)
        results = {
            "energy": -13.6 * (numbers**2.0).sum() + rng.normal(),
            "forces": rng.normal(size=(len(numbers), 3)),
        }
        kept_results = {key: value for key, value in results.items() if rng.random() < 0.75}
        atoms.calc = SinglePointCalculator(atoms, **kept_results)
        frames.append(atoms)
    return frames


def make_store(compositions, energies):
    """Returns a store without edges, from each structure's count of each atomic number."""
    compositions = np.asarray(compositions)
    numbers = np.tile(np.arange(compositions.shape[1]), len(compositions))
    no_endpoints = np.zeros(0, int)
    return GraphStore.from_arrays(
        n_node=compositions.sum(axis=1),
        n_edge=np.zeros(len(compositions), int),
        senders=no_endpoints,
        receivers=no_endpoints,
        nodes={"numbers": numbers.repeat(compositions.ravel())},
        globals={"energy": np.asarray(energies, float)},
    )


def assert_matches_frames(statistics, frames, groups):
    compositions = np.array([np.bincount(atoms.numbers, minlength=119) for atoms in frames])
    energies = np.array([atoms.calc.results.get("energy", np.nan) for atoms in frames])
    expected = np.zeros((max(groups) + 1, 119))
    for group in set(groups):
        is_used = (groups == group) & ~np.isnan(energies)
        expected[group] = np.linalg.lstsq(compositions[is_used], energies[is_used])[0]
    np.testing.assert_allclose(statistics.reference_energies, expected, atol=1e-8)
    residuals = energies - (compositions * expected[groups]).sum(axis=1)
    np.testing.assert_allclose(statistics.residual_energies.filled(np.nan), residuals, atol=1e-8)
    forces = np.concatenate(
        [atoms.calc.results.get("forces", np.zeros((0, 3))) for atoms in frames]
    )
    assert statistics.force_rms == pytest.approx(np.sqrt(np.mean(forces**2)))
    edge_count = sum(len(neighbor_list("i", atoms, CUTOFF)) for atoms in frames)
    assert statistics.mean_neighbor_count == pytest.approx(edge_count / compositions.sum())
    np.testing.assert_array_equal(statistics.atomic_numbers, compositions.any(axis=0).nonzero()[0])


@pytest.mark.parametrize("store_edges", [True, False])
@pytest.mark.parametrize(("chunk_graphs", "chunk_atoms"), [(1000, 1000), (7, 1000), (1000, 5)])
def test_statistics_match_dense_least_squares(
    store_edges, chunk_graphs, chunk_atoms, tmp_path, monkeypatch
):
    monkeypatch.setattr(statistics_module, "_CHUNK_GRAPHS", chunk_graphs)
    monkeypatch.setattr(statistics_module, "_CHUNK_ATOMS", chunk_atoms)
    parts = [make_frames(0, [1, 6, 8]), make_frames(1, [8, 26, 118])]
    stores = [
        GraphStore.from_atoms(parts[0], cutoff=CUTOFF, store_edges=store_edges),
        GraphStore.from_atoms(
            parts[1], cutoff=CUTOFF, store_edges=store_edges, path=tmp_path / "store"
        ),
    ]
    ids = np.random.default_rng(0).permutation(60)[:50]
    store = GraphStore.concat(stores)[ids]
    frames = [[*parts[0], *parts[1]][index] for index in ids]
    assert_matches_frames(compute_atom_statistics(store), frames, np.zeros(50, int))
    groups = 2 * store.parts  # Group 1 is empty.
    assert_matches_frames(compute_atom_statistics(store, groups=groups), frames, groups)


@pytest.mark.parametrize(
    "compositions",
    [
        [[0, 2 * count, count] for count in (1, 2, 5, 7)],
        [[0, 2, 1, 4]],
        [[0, 20_000, 20_001], [0, 20_001, 20_002], [0, 20_000, 20_001]],
    ],
    ids=["proportional", "underdetermined", "nearly_proportional"],
)
def test_degenerate_compositions_match_lstsq(compositions):
    energies = np.random.default_rng(0).normal(size=len(compositions)) - np.sum(compositions, 1)
    expected = np.linalg.lstsq(compositions, energies)[0]
    statistics = compute_atom_statistics(make_store(compositions, energies))
    np.testing.assert_allclose(statistics.reference_energies[0, : len(expected)], expected, 1e-5)
    assert statistics.force_rms is None


def test_residual_energies_keep_absence_in_with_fields():
    store = GraphStore.from_atoms(make_frames(0, [1, 8]), cutoff=CUTOFF)
    shifted = store.with_fields({"energy": compute_atom_statistics(store).residual_energies})
    np.testing.assert_array_equal(shifted.field("energy").mask, store.field("energy").mask)
    assert abs(compute_atom_statistics(shifted).reference_energies).max() < 1e-9


def test_field_options_select_labels():
    atoms = Atoms("H2", info={"REF_energy": -3.0})
    atoms.new_array("REF_forces", np.full((2, 3), 2.0))
    store = GraphStore.from_atoms(atoms, cutoff=CUTOFF)
    with pytest.raises(ValueError, match=r"energy_field= names an unknown .*globals\.REF_energy"):
        compute_atom_statistics(store)
    with pytest.raises(ValueError, match="force_field= names an unknown field 'force'"):
        compute_atom_statistics(store, energy_field=None, force_field="force")
    with pytest.raises(ValueError, match=r"globals\.cell has rows of shape \(3, 3\)"):
        compute_atom_statistics(store, energy_field="cell")
    statistics = compute_atom_statistics(store, energy_field="REF_energy", force_field="REF_forces")
    assert statistics.reference_energies[0, 1] == pytest.approx(-1.5)
    assert statistics.force_rms == 2
    assert compute_atom_statistics(store, energy_field=None).residual_energies.tolist() == [None]


def test_invalid_groups_raise_until_numbered():
    store = make_store([[0, 1], [0, 2]], [-1, -4])
    for groups in (["pbe", "scan"], [-1, 0]):
        with pytest.raises(ValueError, match=r"non-negative integers.*np\.unique"):
            compute_atom_statistics(store, groups=groups)
        indices = np.unique(groups, return_inverse=True)[1]
        references = compute_atom_statistics(store, groups=indices).reference_energies
        np.testing.assert_allclose(references[:, 1], [-1, -2])
    masked_groups = np.ma.array([0, 0], mask=[False, True])
    with pytest.raises(ValueError, match=r"groups\[1\] is masked"):
        compute_atom_statistics(store, groups=masked_groups)
    assert (
        len(compute_atom_statistics(store, groups=masked_groups.filled(1)).reference_energies) == 2
    )
    with pytest.raises(ValueError, match="each of the 2 structures"):
        compute_atom_statistics(store, groups=[0])


def test_invalid_store_raises_until_corrected():
    store = make_store([[0, 1], [0, 2]], [-1, np.inf])
    with pytest.raises(ValueError, match=r"Graph 1 has inf in globals\.energy"):
        compute_atom_statistics(store)
    assert compute_atom_statistics(store[[0]]).reference_energies[0, 1] == -1
    with pytest.raises(ValueError, match="no structures"):
        compute_atom_statistics(store[:0])
    with pytest.raises(ValueError, match=r"Graph 1 has 119 in nodes\.numbers"):
        compute_atom_statistics(store.with_fields({"numbers": [1, 1, 119]}))
    unnumbered = store[:1].with_fields({"numbers": None})
    with pytest.raises(ValueError, match=r"with_fields\(\{'nodes\.numbers'"):
        compute_atom_statistics(unnumbered)
    statistics = compute_atom_statistics(unnumbered.with_fields({"nodes.numbers": [8]}))
    assert isinstance(statistics, jbatch.AtomStatistics)
    assert statistics.atomic_numbers.tolist() == [8]


def test_element_without_energy_label_has_nan_reference():
    frames = [Atoms("H2", info={"energy": -2.0}), Atoms("HO"), Atoms("O", info={"energy": -5.0})]
    store = GraphStore.from_atoms(frames, cutoff=CUTOFF)
    statistics = compute_atom_statistics(store, groups=[0, 0, 1])
    np.testing.assert_allclose(statistics.reference_energies[:, [1, 8]], [[-1, np.nan], [0, -5]])
    np.testing.assert_allclose(statistics.residual_energies.data, 0, atol=1e-12)
    with pytest.raises(ValueError, match=r"missing from all 1 structures.*energy_field=None"):
        compute_atom_statistics(store[[1]])
    assert compute_atom_statistics(store[[1]], energy_field=None).atomic_numbers.tolist() == [1, 8]
