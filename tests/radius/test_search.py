"""The neighbour search equals ASE's, by the all-pairs loop and by the cell list."""

import itertools

import numpy as np
import pytest

from jbatch._src.radius import search
from jbatch._src.radius.search import Edges, Structures, count_edges, find_edges, write_edges

ALL_PBC = list(itertools.product([False, True], repeat=3))


def make_structures(seed, atom_counts=(1, 0, 2, 7, 19, 3, 30, 5)):
    """Returns triclinic cells of every periodicity, some thinner than 4.5, with atoms outside."""
    rng = np.random.default_rng(seed)
    count = len(atom_counts)
    cells = np.eye(3) * rng.uniform(2, 12, (count, 3, 1)) + rng.normal(0, 0.6, (count, 3, 3))
    cells[::3, 0] *= -1  # Left-handed.
    fractional = rng.uniform(-1.2, 2.2, (sum(atom_counts), 3))
    positions = np.einsum("ni,nij->nj", fractional, cells.repeat(atom_counts, axis=0))
    return Structures(positions, np.array(atom_counts), cells, rng.permutation(ALL_PBC)[:count])


def split_edges(edges):
    rows = np.c_[edges.senders, edges.receivers, edges.shift]
    return np.split(rows, edges.n_edge.cumsum()[:-1])


def assert_edges_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("edge_order", ["senders", "receivers"])
def test_edges_match_ase_and_are_sorted(seed, edge_order):
    neighborlist = pytest.importorskip("ase.neighborlist")
    structures = make_structures(seed)
    edges = find_edges(structures, 4.5, edge_order)
    np.testing.assert_array_equal(count_edges(structures, 4.5), edges.n_edge, strict=True)
    all_positions = np.split(structures.positions, structures.n_node.cumsum()[:-1])
    for rows, positions, cell, pbc in zip(
        split_edges(edges), all_positions, structures.cell, structures.pbc, strict=True
    ):
        expected = neighborlist.primitive_neighbor_list("ijS", pbc, cell, positions, 4.5)
        assert sorted(rows.tolist()) == sorted(np.column_stack(expected).tolist())
        sort_keys = (rows[:, :2] if edge_order == "senders" else rows[:, 1::-1]).tolist()
        assert sort_keys == sorted(sort_keys)


@pytest.mark.parametrize("max_atoms", [0, 6])
@pytest.mark.parametrize("edge_order", ["senders", "receivers"])
def test_cell_list_gives_same_edges_in_same_order(max_atoms, edge_order, monkeypatch):
    pytest.importorskip("vesin")
    # On this lattice, many distances equal the cutoff up to rounding.
    lattice = np.indices((4, 4, 4)).reshape(3, -1).T * 1.5
    cases = [Structures(lattice + 0.1, [64], np.eye(3)[None] * 6, [pbc]) for pbc in ALL_PBC]
    cases += map(make_structures, range(30))
    all_expected = [find_edges(structures, 4.5, edge_order) for structures in cases]
    monkeypatch.setattr(search, "MAX_ALL_PAIRS_ATOMS", max_atoms)
    for structures, expected in zip(cases, all_expected, strict=True):
        assert_edges_equal(find_edges(structures, 4.5, edge_order), expected)
        np.testing.assert_array_equal(count_edges(structures, 4.5), expected.n_edge)


def test_structure_with_many_images_has_all_lattice_points_in_range():
    structures = Structures(np.zeros((1, 3)), [1], np.eye(3)[None], [[True, True, False]])
    squares = np.arange(-1600, 1601) ** 2
    expected = np.count_nonzero(squares[:, None] + squares < 1600**2) - 1
    assert count_edges(structures, 1600).tolist() == [expected]


def test_write_edges_adds_offsets_and_leaves_other_rows_unchanged():
    structures = make_structures(0)
    expected = find_edges(structures, 4.5)
    edge_count = len(expected.senders)
    padded_arrays = [np.full((edge_count + 2, *row), -7, np.int32) for row in ((), (), (3,))]
    output = Edges(*padded_arrays, expected.n_edge)
    write_edges(structures, 4.5, "senders", output, adds_offsets=True)
    offsets = (structures.n_node.cumsum() - structures.n_node).repeat(expected.n_edge)
    assert output.senders.tolist() == [*(expected.senders + offsets), -7, -7]
    assert output.receivers.tolist() == [*(expected.receivers + offsets), -7, -7]
    assert output.shift.tolist() == [*expected.shift.tolist(), [-7] * 3, [-7] * 3]
    with pytest.raises(ValueError, match=r"has \d+ edges within cutoff=6, but its store recorded"):
        write_edges(structures, 6.0, "senders", output, adds_offsets=True)


@pytest.mark.parametrize(
    ("coordinate", "cell_scale", "cutoff", "message"),
    [
        (np.nan, 1, 3, "NaN or infinity"),
        (np.inf, 1, 3, "NaN or infinity"),
        (0, np.nan, 3, "NaN or infinity"),
        (0, 0, 3, "no volume"),
        (0, 1e-4, 3, "smaller cutoff"),
        (1e12, 1, 3, "Wrap them into the cell"),
    ],
)
def test_invalid_geometry_raises_with_structure_id(coordinate, cell_scale, cutoff, message):
    positions = np.array([[0, 0, 0], [coordinate, 0, 0]])
    cells = np.eye(3) * np.array([4, cell_scale])[:, None, None]
    structures = Structures(positions, [1, 1], cells, np.ones((2, 3), bool), ids=[10, 11])
    for function in (find_edges, count_edges):
        with pytest.raises(ValueError, match=f"edges of graph 11: .*{message}"):
            function(structures, cutoff)
