"""Checks that the neighbour list of a structure can be computed."""

import math

import numpy as np

from jbatch._src.core.validation import INT32_MAX, get_physical_memory_bytes
from jbatch._src.radius.kernel import MIN_RELATIVE_VOLUME

# The volume of the unit ball, indexed by the number of dimensions.
_UNIT_BALL_VOLUMES = (1, 2, math.pi, 4 * math.pi / 3)
# An edge takes 28 bytes in vesin's growable buffers, and 20 in each of jbatch's two copies.
_BYTES_PER_EDGE = 80
# A non-periodic structure of up to this many atoms has few edges at any cutoff.
_MAX_UNCHECKED_ATOMS = 64


def check_geometry(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> None:
    """Checks that the neighbour list of a structure can be computed.

    Args:
        positions: `float[N, 3]`, the Cartesian coordinates.
        cell: `float[3, 3]`, one lattice vector per row.
        pbc: `bool[3]`, whether each lattice direction is periodic.
        cutoff: The neighbour radius, in the units of `positions`.

    Raises:
        ValueError: If a value is not finite, the cell is singular, or the edges would not fit
            in memory. The message is a clause, which the caller prefixes with the frame's name.
    """
    # Python floats, because numpy calls on a 3 x 3 array would cost as much as the search.
    cell_rows = cell.tolist()
    (a, b, c), (d, e, f), (g, h, i) = cell_rows
    volume = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    if not math.isfinite(volume) or not math.isfinite(np.vdot(positions, positions)):
        raise ValueError("its positions or its cell contain NaN or infinity")
    cell_lengths = (math.hypot(a, b, c), math.hypot(d, e, f), math.hypot(g, h, i))
    if volume <= MIN_RELATIVE_VOLUME * math.prod(cell_lengths):
        raise ValueError(f"its cell {cell_rows} has no volume")
    periodic_flags = pbc.tolist()
    atom_count = len(positions)
    if not any(periodic_flags) and atom_count <= _MAX_UNCHECKED_ATOMS:
        return
    # Each pair of atoms has one edge for every periodic image of the cell within the cutoff.
    extents = [
        cutoff if is_periodic else length
        for is_periodic, length in zip(periodic_flags, cell_lengths, strict=True)
    ]
    ball_volume = _UNIT_BALL_VOLUMES[sum(periodic_flags)]
    estimated_edges = atom_count**2 * ball_volume * math.prod(extents) / volume
    max_edges = min(INT32_MAX, get_physical_memory_bytes() // _BYTES_PER_EDGE)
    if estimated_edges > max_edges:
        # Along a non-periodic direction, only a fraction of the pairs is within the cutoff.
        fractional_positions = positions @ np.linalg.inv(cell)
        widths = (np.ptp(fractional_positions, axis=0) * cell_lengths)[~pbc].tolist()
        estimated_edges *= math.prod(2 * cutoff / width for width in widths if width > 2 * cutoff)
    if estimated_edges > max_edges:
        raise ValueError(
            f"cutoff={cutoff:g} would give its {atom_count} atoms about {estimated_edges:.2g} "
            f"edges, but the limit per graph is {max_edges:,} on this machine. Use a smaller "
            "cutoff, in the units of the positions"
        )
