"""Verlet lists: the edges within the cutoff plus a skin, which are reused over many steps."""

from collections.abc import Mapping

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.paths import format_path
from jbatch._src.core.radius import Radius, get_edge_paths, get_max_cutoff
from jbatch._src.core.ragged import compute_starts, concatenate_ranges, take_ranges
from jbatch._src.kernel.compilation import CompiledFunction
from jbatch._src.radius.kernel import MIN_RELATIVE_VOLUME
from jbatch._src.radius.search import Edges, Structures, count_edges, write_edges

# A search visits each periodic image in range. With more than these, it could run for hours.
_MAX_IMAGES = 1e6


def _take_structures(structures: Structures, starts: np.ndarray, indices: np.ndarray) -> Structures:
    """Returns the `structures` at `indices`. `starts` has the first atom of every structure."""
    atom_counts = structures.n_node[indices]
    positions = take_ranges(structures.positions, starts[indices], atom_counts)
    ids = indices if structures.ids is None else np.asarray(structures.ids)[indices]
    return Structures(
        positions, atom_counts, structures.cell[indices], structures.pbc[indices], ids
    )


def select_structures(structures: Structures, indices: np.ndarray) -> Structures:
    """Returns the `structures` at the `int[K]` `indices`."""
    if structures.ids is not None and np.array_equal(indices, np.arange(len(structures.n_node))):
        return structures
    return _take_structures(structures, compute_starts(structures.n_node), indices)


def _count_images(structures: Structures, cutoff: float) -> np.ndarray:
    """Returns `float64[G]`, the periodic images within `cutoff`. A singular cell may give NaN."""
    cell = structures.cell.astype(np.float64)
    with np.errstate(all="ignore"):
        normals = np.cross(cell[:, [1, 2, 0]], cell[:, [2, 0, 1]])
        volumes = abs((cell[:, 0] * normals[:, 0]).sum(axis=1, keepdims=True))
        radii = cutoff * np.linalg.norm(normals, axis=2) / volumes
        return np.where(structures.pbc, 2 * radii + 1, 1).prod(axis=1)


@CompiledFunction
def _find_moved(
    positions: np.ndarray, reference: np.ndarray, atom_counts: np.ndarray, max_distance: float
) -> np.ndarray:
    """Returns `bool[K]`, whether each structure has an atom that moved over `max_distance`."""
    has_moved = np.zeros(len(atom_counts), np.bool_)
    start = 0
    for index in range(len(atom_counts)):
        for atom in range(start, start + atom_counts[index]):
            squared_distance = 0.0
            for axis in range(3):
                squared_distance += (positions[atom, axis] - reference[atom, axis]) ** 2
            has_moved[index] |= squared_distance > max_distance**2
        start += atom_counts[index]
    return has_moved


class VerletLists:
    """Keeps the edges of the structures in flight in the edge arrays of `columns`.

    A structure's edges are those of its *reference* geometry. They are counted when that is set,
    and written when the structure is in a batch. New edges are appended to the arrays, which are
    compacted when they are full.

    Args:
        columns: The structures. Each edge array holds at least the edges of one batch. The arrays,
            and the starts and counts of the edge axes, are updated in place.
        radii: The radius of each edge axis, including the skin.
        skin: The distance by which each radius exceeds the model's cutoff.
    """

    def __init__(self, columns: Columns, radii: Mapping[str, Radius], skin: float) -> None:
        self._columns = columns
        self._radii = radii
        self._skin = skin
        structures = columns.get_structures()
        self._reference = structures._replace(
            positions=structures.positions.astype(np.float64),
            cell=structures.cell.astype(np.float64),
        )
        self._atom_starts = compute_starts(structures.n_node)
        self._has_edges = np.zeros(len(columns), bool)
        self._previous_ids = np.zeros(0, np.int64)
        self._used_rows = dict.fromkeys(radii, 0)

    def find_stale(self, structures: Structures) -> np.ndarray:
        """Returns `bool[K]`, whether each structure may have a neighbour that its list omits.

        Let `F` map the reference cell to the current one, and `u` be the largest displacement of
        an atom from its reference position under `F`. For every periodic image, an omitted pair is
        at least `radius * min_singular_value(F) - 2 * u` apart, which must not be below the cutoff.

        Args:
            structures: The current, finite geometry of `K` structures, with their `ids`.
        """
        reference = _take_structures(self._reference, self._atom_starts, np.asarray(structures.ids))
        if np.array_equal(structures.cell, reference.cell):  # `F` is the identity.
            positions = structures.positions.astype(np.float64, copy=False)
            return _find_moved.call(
                positions, reference.positions, reference.n_node, self._skin / 2
            )
        structure_indices = np.arange(len(reference.n_node)).repeat(reference.n_node)
        # The cell vector of a non-periodic direction has no effect on the edges.
        cell_change = (structures.cell - reference.cell) * reference.pbc[:, :, None]
        displacements = structures.positions - reference.positions
        min_stretch = np.ones(len(cell_change))
        max_squared_displacements = np.zeros(len(cell_change))
        with np.errstate(over="ignore", invalid="ignore"):
            if cell_change.any():
                strain = np.nan_to_num(np.linalg.solve(reference.cell, cell_change))
                min_stretch = np.linalg.svd(np.eye(3) + strain, compute_uv=False)[:, -1]
                displacements -= np.einsum(
                    "ni,nij->nj", reference.positions, strain[structure_indices]
                )
            squared_displacements = np.einsum("ni,ni->n", displacements, displacements)
            np.maximum.at(max_squared_displacements, structure_indices, squared_displacements)
            radii = np.array([radius.cutoff for radius in self._radii.values()])
            margins = self._skin + np.outer(min_stretch - 1, radii).min(axis=1)
            is_within_skin = 2 * np.sqrt(max_squared_displacements) <= margins
            # The search rejects a singular cell, even if it is so only in a non-periodic direction.
            cell = structures.cell.astype(np.float64)
            min_volumes = 2 * MIN_RELATIVE_VOLUME * np.linalg.norm(cell, axis=2).prod(axis=1)
            return ~(is_within_skin & (abs(np.linalg.det(cell)) > min_volumes))

    def reset_references(self, structures: Structures) -> dict[int, str]:
        """Makes `structures` the reference geometry of their `ids`, and counts their edges.

        Returns:
            By id, the reason for each structure whose edges cannot be counted.
        """
        ids = np.asarray(structures.ids)
        is_collapsed = _count_images(structures, get_max_cutoff(self._radii)) > _MAX_IMAGES
        reasons = dict.fromkeys(
            ids[is_collapsed].tolist(),
            f"Its cell collapsed: over {_MAX_IMAGES:g} periodic images are within cutoff + skin.",
        )
        reasons |= self._count_edges(select_structures(structures, (~is_collapsed).nonzero()[0]))
        rows = concatenate_ranges(self._atom_starts[ids], structures.n_node)
        self._reference.positions[rows] = structures.positions
        self._reference.cell[ids] = structures.cell
        self._has_edges[ids] = False
        return reasons

    def _count_edges(self, structures: Structures) -> dict[int, str]:
        """Updates the edge counts, and returns the search's error for each id that has one."""
        ids = np.asarray(structures.ids)
        try:
            for axis, radius in self._radii.items():
                axis_index = self._columns.schema.axis_index_by_name[axis]
                self._columns.counts[ids, axis_index] = count_edges(structures, radius.cutoff)
        except ValueError as error:
            if len(ids) == 1:
                return {ids.item(): str(error)}
            # Bisection isolates the invalid structures, so that the others are counted.
            first, second = (
                self._count_edges(select_structures(structures, indices))
                for indices in np.array_split(np.arange(len(ids)), 2)
            )
            return first | second
        return {}

    def load_edges(self, ids: np.ndarray) -> None:
        """Writes the missing edges of the batch with the `int[K]` `ids`, and frees all others."""
        has_edges = self._has_edges[ids]
        self._has_edges[self._previous_ids] = False
        self._has_edges[ids] = True
        self._previous_ids = ids
        if has_edges.all():
            return
        structures = _take_structures(self._reference, self._atom_starts, ids[~has_edges])
        for axis in self._radii:
            self._append_edges(axis, structures, kept_ids=ids[has_edges])

    def _append_edges(self, axis: str, structures: Structures, kept_ids: np.ndarray) -> None:
        """Writes the edges of `structures` on `axis`, and preserves those of `kept_ids`."""
        axis_index = self._columns.schema.axis_index_by_name[axis]
        starts = self._columns.starts[:, axis_index]
        counts = self._columns.counts[:, axis_index]
        arrays = [self._columns.data[format_path(path)] for path in get_edge_paths(axis)]
        ids = np.asarray(structures.ids)
        edge_count = int(counts[ids].sum())
        first_row = self._used_rows[axis]
        if first_row + edge_count > len(arrays[0]):
            kept_rows = concatenate_ranges(starts[kept_ids], counts[kept_ids])
            first_row = len(kept_rows)
            for array in arrays:
                array[:first_row] = array.take(kept_rows, axis=0)
            starts[kept_ids] = compute_starts(counts[kept_ids])
        senders, receivers, shift = (array[first_row:] for array in arrays)
        edges = Edges(senders, receivers, shift, counts[ids])
        write_edges(structures, *self._radii[axis], edges, adds_offsets=False)
        starts[ids] = first_row + compute_starts(counts[ids])
        self._used_rows[axis] = first_row + edge_count
