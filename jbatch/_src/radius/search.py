"""Finds the edges of concatenated structures. Every radius graph is built by these functions.

A compiled loop over all pairs of atoms searches small structures, many in one call, and vesin's
cell list searches large ones. Both give the same edges in the same order. All functions are
thread-safe.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jbatch._src.core.extras import require_extra
from jbatch._src.core.radius import EdgeOrder
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.radius import kernel
from jbatch._src.radius.validation import check_geometry

# Above this many atoms, a cell list replaces the quadratic loop; see benchmarks/edges.py.
MAX_ALL_PAIRS_ATOMS = 512
# A structure with more periodic images in range is validated first, since it may not fit in memory.
_MAX_UNVALIDATED_IMAGES = 1e7
# The initial capacity of the pair buffer. A search that exceeds it is repeated.
_INITIAL_PAIRS_PER_ATOM = 64


class Structures(NamedTuple):
    """The geometry of `G` concatenated structures. Arrays of other real dtypes are converted.

    Attributes:
        positions: `float64[N, 3]`, the Cartesian coordinates. Rows beyond `n_node.sum()` are
            ignored.
        n_node: `int[G]`, atoms per structure.
        cell: `float64[G, 3, 3]`, one lattice vector per row. It must not be singular, even for a
            molecule.
        pbc: `bool[G, 3]`, whether each lattice direction is periodic.
        ids: The id of each structure in error messages. Defaults to its index.
    """

    positions: np.ndarray
    n_node: np.ndarray
    cell: np.ndarray
    pbc: np.ndarray
    ids: Sequence[int] | np.ndarray | None = None

    def get_id(self, index: int) -> int:
        """Returns the id by which error messages refer to structure `index`."""
        return index if self.ids is None else self.ids[index]


class Edges(NamedTuple):
    """The concatenated edges of `G` structures.

    An edge's vector is `positions[receiver] - positions[sender] + shift @ cell`.

    Attributes:
        senders: `int32[E]`, the source atom of each edge.
        receivers: `int32[E]`, the target atom of each edge.
        shift: `int32[E, 3]`, the periodic image of the receiver, in lattice vectors.
        n_edge: `int32[G]`, edges per structure.
    """

    senders: np.ndarray
    receivers: np.ndarray
    shift: np.ndarray
    n_edge: np.ndarray

    @classmethod
    def allocate(cls, n_edge: np.ndarray) -> Edges:
        """Returns uninitialised edges for structures with `int[G]` edge counts `n_edge`."""
        edge_count = int(n_edge.sum())
        return cls(
            np.empty(edge_count, np.int32),
            np.empty(edge_count, np.int32),
            np.empty((edge_count, 3), np.int32),
            n_edge.astype(np.int32),
        )


def find_edges(structures: Structures, cutoff: float, edge_order: EdgeOrder = "senders") -> Edges:
    """Returns an edge in each direction between all atoms, and images, closer than `cutoff`.

    Args:
        structures: The structures to search.
        cutoff: The neighbour radius, positive and finite.
        edge_order: The endpoint by which each structure's edges are sorted. The other endpoint is
            the secondary key.

    Returns:
        New arrays, with endpoints that are local to their structure.

    Raises:
        ValueError: If a structure fails `check_geometry`. The message has its id.
    """
    structures = _convert_dtypes(structures)
    searched_atom_count = min(
        len(structures.positions), len(structures.n_node) * MAX_ALL_PAIRS_ATOMS
    )
    pairs, pair_counts = _find_pairs(
        structures, cutoff, _INITIAL_PAIRS_PER_ATOM * searched_atom_count
    )
    edges = Edges.allocate(2 * pair_counts)
    _expand_pairs(pairs, pair_counts, structures, edge_order, edges, adds_offsets=False)
    return edges


def count_edges(structures: Structures, cutoff: float) -> np.ndarray:
    """Returns `int32[G]`, the `n_edge` of `find_edges(structures, cutoff)`."""
    structures = _convert_dtypes(structures)
    _, pair_counts, _ = _run_all_pairs(structures, cutoff, 0)
    for index, pairs in _search_skipped(structures, cutoff, pair_counts):
        pair_counts[index] = len(pairs)
    return 2 * pair_counts.astype(np.int32)


def write_edges(
    structures: Structures,
    cutoff: float,
    edge_order: EdgeOrder,
    output: Edges,
    *,
    adds_offsets: bool,
) -> None:
    """Writes the edges of `find_edges` to the first rows of existing arrays.

    Args:
        structures: The structures to search.
        cutoff: The neighbour radius, positive and finite.
        edge_order: The endpoint by which the edges are sorted.
        output: Writable `int32` arrays, whose `n_edge` is the result of an earlier `count_edges`.
        adds_offsets: Whether endpoints index the concatenated atoms, instead of their structure's.

    Raises:
        ValueError: If a structure's edge count differs from `output.n_edge`.
    """
    structures = _convert_dtypes(structures)
    edge_count = int(output.n_edge.sum())
    assert edge_count <= min(map(len, output[:3])), "The edges exceed the output arrays."
    pairs, pair_counts = _find_pairs(structures, cutoff, edge_count // 2)
    is_mismatched = 2 * pair_counts != output.n_edge
    if is_mismatched.any():
        index = int(is_mismatched.argmax())
        raise ValueError(
            f"Graph {structures.get_id(index)} has {2 * pair_counts[index]} edges within "
            f"cutoff={cutoff:g}, but its store recorded {output.n_edge[index]}, so its arrays were "
            "modified after the edges were counted. Use store.with_cutoff to count them again."
        )
    _expand_pairs(pairs, pair_counts, structures, edge_order, output, adds_offsets)


def import_cell_list() -> type:
    """Returns vesin's `NeighborList` class, or raises `ImportError` that names the extra."""
    with require_extra("atoms", "A radius graph"):
        from vesin import NeighborList

    return NeighborList


def _convert_dtypes(structures: Structures) -> Structures:
    """Returns writable C-contiguous copies, so that each kernel compiles for one signature."""
    atom_counts = np.array(structures.n_node, np.int64)
    atom_count = int(atom_counts.sum())
    positions = np.array(structures.positions[:atom_count], np.float64, order="C")
    cells = np.array(structures.cell, np.float64, order="C")
    pbc = np.array(structures.pbc, bool, order="C")
    structure_count = len(atom_counts)
    expected_shapes = ((atom_count, 3), (structure_count, 3, 3), (structure_count, 3))
    actual_shapes = (positions.shape, cells.shape, pbc.shape)
    if actual_shapes != expected_shapes or atom_counts.min(initial=0) < 0:
        raise ValueError(
            f"positions, cell and pbc have the shapes {actual_shapes}, but n_node={atom_counts} "
            f"requires {expected_shapes}."
        )
    return Structures(positions, atom_counts, cells, pbc, structures.ids)


def _run_all_pairs(
    structures: Structures,
    cutoff: float,
    capacity: int,
    max_images: float = _MAX_UNVALIDATED_IMAGES,
) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Returns the `pairs`, `pair_counts` and result of `kernel.find_pairs`."""
    pairs = np.empty((capacity + 1, kernel.PAIR_COLUMNS), np.int32)
    pair_counts = np.empty(len(structures.n_node), np.int64)
    totals = kernel.find_pairs.call(
        *structures[:4], float(cutoff), MAX_ALL_PAIRS_ATOMS, max_images, pairs, pair_counts
    )
    return pairs, pair_counts, totals


def _find_pairs(
    structures: Structures, cutoff: float, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `int32[P, 5]` pairs and `int64[G]` pair counts. `capacity` is an estimate of `P`."""
    pairs, pair_counts, totals = _run_all_pairs(structures, cutoff, capacity)
    pair_count, skipped_count = totals
    if pair_count > capacity:
        pairs, pair_counts, _ = _run_all_pairs(structures, cutoff, pair_count)
    if not skipped_count:
        return pairs[:pair_count], pair_counts
    pair_offsets = compute_offsets(pair_counts.clip(0))
    segments = []
    segment_start = 0
    for index, structure_pairs in _search_skipped(structures, cutoff, pair_counts):
        segments += [pairs[segment_start : pair_offsets[index]], structure_pairs]
        segment_start = pair_offsets[index]
        pair_counts[index] = len(structure_pairs)
    return np.concatenate([*segments, pairs[segment_start:pair_count]]), pair_counts


def _search_skipped(
    structures: Structures, cutoff: float, pair_counts: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Validates each structure that `pair_counts` marks as skipped. Yields its index and pairs."""
    atom_offsets = compute_offsets(structures.n_node)
    for index in (pair_counts == kernel.SKIPPED).nonzero()[0].tolist():
        positions = structures.positions[atom_offsets[index] : atom_offsets[index + 1]]
        cell = structures.cell[index]
        pbc = structures.pbc[index]
        try:
            check_geometry(positions, cell, pbc, cutoff)
            if len(positions) > MAX_ALL_PAIRS_ATOMS:
                pairs = _run_cell_list(positions, cell, pbc, cutoff)
            else:
                pairs = _run_unbounded_all_pairs(positions, cell, pbc, cutoff)
        except ValueError as error:
            graph_id = structures.get_id(index)
            raise ValueError(f"Cannot find the edges of graph {graph_id}: {error}.") from None
        yield index, pairs


def _run_unbounded_all_pairs(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> np.ndarray:
    """Returns `int32[P, 5]`, the pairs of one small structure with any number of images."""
    structure = Structures(positions, np.array([len(positions)], np.int64), cell[None], pbc[None])
    _, _, (pair_count, skipped_count) = _run_all_pairs(structure, cutoff, 0, math.inf)
    if skipped_count:
        raise ValueError(
            f"its positions, up to {abs(positions).max():.3g}, are more than "
            f"{kernel.MAX_FRACTIONAL_COORDINATE:g} cell vectors from the origin. Wrap them into "
            "the cell"
        )
    pairs, _, _ = _run_all_pairs(structure, cutoff, pair_count, math.inf)
    return pairs[:pair_count]


def _run_cell_list(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> np.ndarray:
    """Returns `int32[P, 5]`, the pairs of one large structure."""
    cell_list = import_cell_list()(
        cutoff=cutoff * (1 + kernel.SEARCH_MARGIN), full_list=False, n_threads=1
    )
    endpoints, shifts = cell_list.compute(positions, cell, pbc, "PS", copy=False)
    return kernel.select_pairs.call(positions, cell, float(cutoff), endpoints, shifts)


def _expand_pairs(
    pairs: np.ndarray,
    pair_counts: np.ndarray,
    structures: Structures,
    edge_order: EdgeOrder,
    output: Edges,
    adds_offsets: bool,
) -> None:
    if edge_order == "senders":
        orientation = (1, output.senders, output.receivers)
    else:
        orientation = (-1, output.receivers, output.senders)
    kernel.expand_pairs.call(
        pairs, pair_counts, structures.n_node, adds_offsets, *orientation, output.shift
    )
