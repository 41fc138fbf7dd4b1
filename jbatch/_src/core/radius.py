"""The definition of a radius graph: its cutoffs, its edge order and the paths of its fields."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Literal, NamedTuple, get_args

import numpy as np

from jbatch._src.core.paths import Path

EdgeOrder = Literal["senders", "receivers"]
# One cutoff, or one for each edge axis.
Cutoff = float | Mapping[str, float]

EDGE_AXIS = "n_edge"
POSITIONS = "nodes.positions"
CELL = "globals.cell"
PBC = "globals.pbc"
# The row shape of each field that determines the edges.
GEOMETRY_SHAPES = {POSITIONS: (3,), CELL: (3, 3), PBC: (3,)}
EDGE_KEYS = ("senders", "receivers", "shift")
# The expression that converts a store with computed edges to one with stored edges.
STORE_EDGES_REMEDY = "GraphStore.from_graphs(iter(store))"


class Radius(NamedTuple):
    """Determines the edges on one axis, given the geometry.

    Attributes:
        cutoff: Atoms closer than this distance get an edge in each direction.
        edge_order: The endpoint by which the edges are sorted.
    """

    cutoff: float
    edge_order: EdgeOrder


def get_edge_paths(axis: str) -> tuple[Path, ...]:
    """Returns the paths of the senders, the receivers and the shifts on the edge axis `axis`."""
    if axis == EDGE_AXIS:
        return ("senders",), ("receivers",), ("edges", "shift")
    return tuple(("edges", axis, key) for key in EDGE_KEYS)


def check_cutoff(cutoff: float, name: str = "cutoff") -> float:
    """Returns `cutoff` as a float, or raises if it is not a positive, finite number."""
    value = np.asarray(cutoff)[()]
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be one number, got {cutoff!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {cutoff}.")
    return float(value)


def parse_radii(cutoff: Cutoff, edge_order: EdgeOrder) -> dict[str, Radius]:
    """Validates the options `cutoff=` and `edge_order=`, and returns the radius of each axis."""
    if edge_order not in get_args(EdgeOrder):
        raise ValueError(f"edge_order must be 'senders' or 'receivers', got {edge_order!r}.")
    if not isinstance(cutoff, Mapping):
        return {EDGE_AXIS: Radius(check_cutoff(cutoff), edge_order)}
    has_valid_names = all(
        isinstance(axis, str) and axis.startswith("n_") and axis.isidentifier() for axis in cutoff
    )
    if not has_valid_names or EDGE_AXIS not in cutoff or cutoff.keys() & {"n_node", "n_graph"}:
        raise ValueError(
            f"The keys of cutoff must be {EDGE_AXIS!r} and names of new axes that start with 'n_', "
            f"as in {{'n_edge': 5.0, 'n_long_range': 10.0}}, got {list(cutoff)}."
        )
    return {
        axis: Radius(check_cutoff(cutoff[axis], f"cutoff[{axis!r}]"), edge_order)
        for axis in sorted(cutoff)
    }


def get_max_cutoff(radii: Mapping[str, Radius]) -> float:
    """Returns the largest cutoff of all edge axes."""
    return max(radius.cutoff for radius in radii.values())
