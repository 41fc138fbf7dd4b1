"""Compiled loops that find the pairs of atoms within a cutoff, and expand them to sorted edges.

A *pair* is a row `(first, second, shift[0], shift[1], shift[2])` that represents an edge and its
reverse. It has `first < second`, or `first == second` and a lexicographically positive shift.
Pairs are sorted lexicographically within a structure.

`_compute_squared_distance` alone decides whether two atoms are neighbours. It is compiled without
fast-math, so a stored edge count is reproduced on every CPU.
"""

import numpy as np

from jbatch._src.kernel.compilation import CompiledFunction, compile_inline

PAIR_COLUMNS = 5
# The pair count of a structure that `find_pairs` did not search.
SKIPPED = -1
# A cell is singular if its volume is below this fraction of the product of its vectors' lengths.
MIN_RELATIVE_VOLUME = 1e-9
# The limit on a fractional coordinate, below which shifts fit in int32.
MAX_FRACTIONAL_COORDINATE = 1e9
# Search ranges are widened by this fraction, so that rounding never excludes a neighbour.
SEARCH_MARGIN = 1e-6

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]


@compile_inline
def _get_row(array: np.ndarray, index: int) -> Vector:
    return array[index, 0], array[index, 1], array[index, 2]


@compile_inline
def _compute_dot(u: Vector, v: Vector) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@compile_inline
def _compute_cross(u: Vector, v: Vector) -> Vector:
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@compile_inline
def _compute_squared_distance(start: Vector, end: Vector, shift: Vector, cell: Matrix) -> float:
    """Returns the squared norm of `end - start + shift @ cell`."""
    a, b, c = cell
    x = (end[0] - start[0]) + _compute_dot(shift, (a[0], b[0], c[0]))
    y = (end[1] - start[1]) + _compute_dot(shift, (a[1], b[1], c[1]))
    z = (end[2] - start[2]) + _compute_dot(shift, (a[2], b[2], c[2]))
    return x * x + y * y + z * z


@compile_inline
def _compute_squared_limit(cutoff: float) -> float:
    """Returns the smallest float whose square root is at least `cutoff`."""
    limit = cutoff * cutoff
    while limit > 0 and np.sqrt(np.nextafter(limit, 0.0)) >= cutoff:
        limit = np.nextafter(limit, 0.0)
    return limit if np.sqrt(limit) >= cutoff else np.nextafter(limit, np.inf)


@compile_inline
def _load_coordinates(
    positions: np.ndarray,
    cell: Matrix,
    pbc: np.ndarray,
    cutoff: float,
    coordinates: np.ndarray,
    radii: np.ndarray,
) -> bool:
    """Prepares the search of one structure, and returns whether its geometry is valid.

    Args:
        positions: `float64[N, 3]`, the Cartesian coordinates.
        cell: The lattice vectors.
        pbc: `bool[3]`, whether each lattice direction is periodic.
        cutoff: The neighbour radius.
        coordinates: `float64[6, >= N]`, receives the Cartesian, then the fractional coordinates.
        radii: `float64[3]`, receives the cutoff in fractional units along each direction. In a
            non-periodic direction, the radius and the fractional coordinates are 0.
    """
    a, b, c = cell
    normals = (_compute_cross(b, c), _compute_cross(c, a), _compute_cross(a, b))
    volume = _compute_dot(a, normals[0])
    length_product = np.sqrt(_compute_dot(a, a) * _compute_dot(b, b) * _compute_dot(c, c))
    is_valid = abs(volume) > MIN_RELATIVE_VOLUME * length_product
    for axis in range(3):
        normal = normals[axis]
        scale = pbc[axis] / volume
        radius = cutoff * abs(scale) * np.sqrt(_compute_dot(normal, normal))
        radii[axis] = radius + SEARCH_MARGIN * (radius + pbc[axis])
        for atom in range(len(positions)):
            fractional = scale * _compute_dot(_get_row(positions, atom), normal)
            is_valid &= abs(fractional) < MAX_FRACTIONAL_COORDINATE  # False for NaN.
            coordinates[axis, atom] = positions[atom, axis]
            coordinates[3 + axis, atom] = fractional
    return is_valid


@compile_inline
def _get_column(coordinates: np.ndarray, first_row: int, atom: int) -> Vector:
    index = np.uint64(atom)  # An unsigned index needs no wraparound, so that loops vectorise.
    return (
        coordinates[first_row, index],
        coordinates[first_row + 1, index],
        coordinates[first_row + 2, index],
    )


@compile_inline
def _compute_shift_bounds(start: Vector, end: Vector, radii: Vector) -> tuple[Vector, Vector]:
    """Returns inclusive bounds on the shifts that bring fractional `end` near `start`."""
    u = start[0] - end[0]
    v = start[1] - end[1]
    w = start[2] - end[2]
    lower = (np.ceil(u - radii[0]), np.ceil(v - radii[1]), np.ceil(w - radii[2]))
    upper = (np.floor(u + radii[0]), np.floor(v + radii[1]), np.floor(w + radii[2]))
    return lower, upper


@compile_inline
def _append_structure_pairs(
    coordinates: np.ndarray,
    atom_count: int,
    cell: Matrix,
    radii: Vector,
    squared_limit: float,
    candidates: np.ndarray,
    pairs: np.ndarray,
    pair_count: int,
) -> int:
    """Writes one structure's pairs from row `pair_count` of `pairs`, and returns the new count.

    `coordinates` and `radii` are from `_load_coordinates`, and `candidates` is `int64[>= N]`
    scratch memory. Pairs beyond the capacity of `pairs` overwrite its last row.
    """
    last_row = len(pairs) - 1
    for first in range(atom_count):
        position = _get_column(coordinates, 0, first)
        fractional = _get_column(coordinates, 3, first)
        # Most atoms have at most one image in range. A vectorised pass tests that image, and a
        # branchless pass lists the atoms that remain, so that the last loop is predictable.
        for second in range(first, atom_count):
            lower, upper = _compute_shift_bounds(
                fractional, _get_column(coordinates, 3, second), radii
            )
            end = _get_column(coordinates, 0, second)
            is_near = _compute_squared_distance(position, end, lower, cell) < squared_limit
            image_count = (
                (upper[0] - lower[0] + 1) * (upper[1] - lower[1] + 1) * (upper[2] - lower[2] + 1)
            )
            candidates[np.uint64(second - first)] = is_near | (image_count > 1)
        candidate_count = 0
        for offset in range(atom_count - first):
            is_candidate = candidates[offset]
            candidates[np.uint64(candidate_count)] = first + offset
            candidate_count += is_candidate
        for candidate in range(candidate_count):
            second = candidates[candidate]
            lower, upper = _compute_shift_bounds(
                fractional, _get_column(coordinates, 3, second), radii
            )
            end = _get_column(coordinates, 0, second)
            for u in range(int(lower[0]), int(upper[0]) + 1):
                for v in range(int(lower[1]), int(upper[1]) + 1):
                    for w in range(int(lower[2]), int(upper[2]) + 1):
                        if second == first and (u, v, w) <= (0, 0, 0):
                            continue
                        row = np.uint64(min(pair_count, last_row))
                        pairs[row, 0] = first
                        pairs[row, 1] = second
                        pairs[row, 2] = u
                        pairs[row, 3] = v
                        pairs[row, 4] = w
                        shift = (float(u), float(v), float(w))
                        squared_distance = _compute_squared_distance(position, end, shift, cell)
                        pair_count += squared_distance < squared_limit
    return pair_count


@CompiledFunction
def find_pairs(
    positions: np.ndarray,
    atom_counts: np.ndarray,
    cells: np.ndarray,
    pbc: np.ndarray,
    cutoff: float,
    max_atoms: int,
    max_images: float,
    pairs: np.ndarray,
    pair_counts: np.ndarray,
) -> tuple[int, int]:
    """Finds the pairs of many structures, in time quadratic in the size of each.

    Args:
        positions: `float64[N, 3]`, the concatenated Cartesian coordinates.
        atom_counts: `int64[G]`, atoms per structure.
        cells: `float64[G, 3, 3]`, one lattice vector per row.
        pbc: `bool[G, 3]`, whether each lattice direction is periodic.
        cutoff: The neighbour radius.
        max_atoms: Structures with more atoms are skipped.
        max_images: Structures with more periodic images in range, summed over all pairs of atoms,
            are skipped. So are those with an invalid geometry.
        pairs: `int32[P, 5]`, receives the pairs. They are complete only if fewer than `P`.
        pair_counts: `int64[G]`, receives each structure's number of pairs, or `SKIPPED`.

    Returns:
        The total number of pairs, and the number of skipped structures.
    """
    squared_limit = _compute_squared_limit(cutoff)
    max_searched_atoms = min(max_atoms, len(positions))
    coordinates = np.empty((6, max_searched_atoms))
    candidates = np.empty(max_searched_atoms, np.int64)
    radii = np.empty(3)
    pair_count = 0
    skipped_count = 0
    atom_stop = 0
    for index in range(len(atom_counts)):
        atom_count = atom_counts[index]
        atom_stop += atom_count
        structure_positions = positions[atom_stop - atom_count : atom_stop]
        cell = (_get_row(cells[index], 0), _get_row(cells[index], 1), _get_row(cells[index], 2))
        is_searched = (
            atom_count <= max_atoms
            and _load_coordinates(structure_positions, cell, pbc[index], cutoff, coordinates, radii)
            and atom_count**2 * (2 * radii[0] + 1) * (2 * radii[1] + 1) * (2 * radii[2] + 1)
            <= max_images
        )
        if not is_searched:
            pair_counts[index] = SKIPPED
            skipped_count += 1
            continue
        first_pair = pair_count
        pair_count = _append_structure_pairs(
            coordinates, atom_count, cell, (radii[0], radii[1], radii[2]), squared_limit,
            candidates, pairs, pair_count,
        )  # fmt: skip
        pair_counts[index] = pair_count - first_pair
    return pair_count, skipped_count


@compile_inline
def _convert_counts_to_starts(counts: np.ndarray, first_start: int) -> None:
    """Replaces `counts` with their exclusive prefix sums, plus `first_start`."""
    start = first_start
    for index in range(len(counts)):
        count = counts[index]
        counts[index] = start
        start += count


@compile_inline
def _sort_by_column(source: np.ndarray, target: np.ndarray, column: int, atom_count: int) -> None:
    """Copies the pairs in `source` to `target`, with a stable counting sort on `column`."""
    cursors = np.zeros(atom_count, np.int64)
    for row in range(len(source)):
        cursors[source[row, column]] += 1
    _convert_counts_to_starts(cursors, 0)
    for row in range(len(source)):
        atom = source[row, column]
        for item in range(PAIR_COLUMNS):
            target[cursors[atom], item] = source[row, item]
        cursors[atom] += 1


@compile_inline
def _get_pair(pairs: np.ndarray, row: int) -> tuple[int, int, int, int, int]:
    return pairs[row, 0], pairs[row, 1], pairs[row, 2], pairs[row, 3], pairs[row, 4]


@CompiledFunction
def select_pairs(
    positions: np.ndarray,
    cell_rows: np.ndarray,
    cutoff: float,
    endpoints: np.ndarray,
    shifts: np.ndarray,
) -> np.ndarray:
    """Returns `int32[P, 5]`, the pairs that `find_pairs` would find, from a superset of them.

    Args:
        positions: `float64[N, 3]`, the Cartesian coordinates of one structure.
        cell_rows: `float64[3, 3]`, one lattice vector per row.
        cutoff: The neighbour radius.
        endpoints: `int64[K, 2]`, a half neighbour list in any order and orientation.
        shifts: `int32[K, 3]`, the periodic image of each of `endpoints`.
    """
    squared_limit = _compute_squared_limit(cutoff)
    cell = (_get_row(cell_rows, 0), _get_row(cell_rows, 1), _get_row(cell_rows, 2))
    pairs = np.empty((len(endpoints), PAIR_COLUMNS), np.int32)
    pair_count = 0
    for row in range(len(endpoints)):
        first = endpoints[row, 0]
        second = endpoints[row, 1]
        shift = (float(shifts[row, 0]), float(shifts[row, 1]), float(shifts[row, 2]))
        is_reversed = first > second or (first == second and shift < (0.0, 0.0, 0.0))
        pairs[pair_count, 0] = min(first, second)
        pairs[pair_count, 1] = max(first, second)
        for axis in range(3):
            pairs[pair_count, 2 + axis] = -shifts[row, axis] if is_reversed else shifts[row, axis]
        start = _get_row(positions, first)
        end = _get_row(positions, second)
        pair_count += _compute_squared_distance(start, end, shift, cell) < squared_limit
    pairs = pairs[:pair_count]
    sorted_by_second = np.empty((pair_count, PAIR_COLUMNS), np.int32)
    _sort_by_column(pairs, sorted_by_second, 1, len(positions))
    _sort_by_column(sorted_by_second, pairs, 0, len(positions))
    # Only the few images of one pair of atoms are still unordered, which suits insertion sort.
    for unsorted_row in range(1, pair_count):
        row = unsorted_row
        while row and _get_pair(pairs, row) < _get_pair(pairs, row - 1):
            for item in range(2, PAIR_COLUMNS):
                value = pairs[row, item]
                pairs[row, item] = pairs[row - 1, item]
                pairs[row - 1, item] = value
            row -= 1
    return pairs


@CompiledFunction
def expand_pairs(
    pairs: np.ndarray,
    pair_counts: np.ndarray,
    atom_counts: np.ndarray,
    adds_offsets: bool,
    shift_sign: int,
    sorted_endpoints: np.ndarray,
    other_endpoints: np.ndarray,
    shifts: np.ndarray,
) -> None:
    """Writes two edges for each pair, sorted by one endpoint and then by the other.

    Args:
        pairs: `int32[P, 5]`, the concatenated pairs.
        pair_counts: `int64[G]`, pairs per structure.
        atom_counts: `int64[G]`, atoms per structure.
        adds_offsets: Whether endpoints index the concatenated atoms, instead of their structure's.
        shift_sign: 1 if `sorted_endpoints` are the senders, and -1 if they are the receivers.
        sorted_endpoints: `int32[>= 2 * P]`, receives the endpoint that is the primary sort key.
        other_endpoints: `int32[>= 2 * P]`, receives the other endpoint.
        shifts: `int32[>= 2 * P, 3]`, receives the periodic images.
    """
    pair_start = 0
    atom_offset = 0
    for index in range(len(atom_counts)):
        structure_pairs = pairs[pair_start : pair_start + pair_counts[index]]
        cursors = np.zeros(atom_counts[index], np.int64)
        for row in range(len(structure_pairs)):
            cursors[np.uint32(structure_pairs[row, 0])] += 1
            cursors[np.uint32(structure_pairs[row, 1])] += 1
        _convert_counts_to_starts(cursors, 2 * pair_start)
        for row in range(len(structure_pairs)):
            first, second, u, v, w = _get_pair(structure_pairs, row)
            for atom, neighbor, sign in ((first, second, shift_sign), (second, first, -shift_sign)):
                edge = np.uint64(cursors[np.uint32(atom)])
                cursors[np.uint32(atom)] += 1
                sorted_endpoints[edge] = atom + atom_offset
                other_endpoints[edge] = neighbor + atom_offset
                shifts[edge, 0] = sign * u
                shifts[edge, 1] = sign * v
                shifts[edge, 2] = sign * w
        pair_start += pair_counts[index]
        atom_offset += atom_counts[index] * adds_offsets
