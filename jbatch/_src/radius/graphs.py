"""Computes the edges of single atomic graphs, and updates them after a function moves atoms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jraph import GraphsTuple

from jbatch._src.core.radius import EDGE_AXIS, EDGE_KEYS, STORE_EDGES_REMEDY, Radius
from jbatch._src.core.schema import Schema
from jbatch._src.radius.search import Edges, Structures, find_edges

# The senders, receivers and shifts on one axis. An entry is `None` if the graph does not have it.
EdgeArrays = tuple[Any, ...]


def get_structure(graph: Any) -> Structures | None:
    """Returns the geometry of one graph, or `None` unless it has the fields of `from_atoms`."""
    if not isinstance(graph, GraphsTuple):
        return None
    try:
        positions = graph.nodes["positions"]
        cell = np.reshape(graph.globals["cell"], (-1, 3, 3))
        pbc = np.reshape(graph.globals["pbc"], (-1, 3))
    except (LookupError, TypeError):
        return None
    return Structures(positions, np.array([len(positions)]), cell, pbc)


def get_edge_arrays(graph: GraphsTuple, axis: str) -> EdgeArrays:
    """Returns the senders, receivers and shifts that `graph` has on the edge axis `axis`."""
    features = graph.edges if isinstance(graph.edges, Mapping) else {}
    if axis == EDGE_AXIS:
        return graph.senders, graph.receivers, features.get("shift")
    return tuple(map(features.get(axis, {}).get, EDGE_KEYS))


def replace_edges(
    graph: GraphsTuple, axis: str, edges: Edges, has_shift: bool = True
) -> GraphsTuple:
    """Returns `graph` with `edges` on `axis`. Their shifts are included if `has_shift`."""
    features = dict(graph.edges or {})
    shift_entry = {"shift": edges.shift} if has_shift else {}
    endpoints = {"senders": edges.senders, "receivers": edges.receivers}
    if axis != EDGE_AXIS:
        return graph._replace(edges=features | {axis: endpoints | shift_entry})
    return graph._replace(edges=features | shift_entry, n_edge=edges.n_edge, **endpoints)


@dataclass(frozen=True)
class EdgeUpdater:
    """Wraps a function of a graph, and recomputes the result's edges if its geometry changed.

    Attributes:
        function: A loader's `transform=`, or the `fn` of `map`. The graph is its first argument.
        schema: The schema of the input graphs, which has computed edges.
        declared_axes: The axes that the caller's `axes=` and `index_fields=` name.
    """

    function: Callable[..., Any]
    schema: Schema
    declared_axes: frozenset[str]

    def __call__(self, graph: GraphsTuple, *arguments: Any) -> Any:
        # The arrays are read-only, but `function` may assign to the dicts that hold them.
        old_structure = get_structure(graph)
        old_edges = {axis: get_edge_arrays(graph, axis) for axis in self.schema.radii}
        result = self.function(graph, *arguments)
        is_jraph_dict = isinstance(result, Mapping) and result.keys() <= set(GraphsTuple._fields)
        updated = GraphsTuple(*map(result.get, GraphsTuple._fields)) if is_jraph_dict else result
        structure = get_structure(updated)
        assert old_structure is not None
        if structure is None:
            return result
        if updated.senders is not None and _are_equal(structure[:4], old_structure[:4]):
            return result
        for axis, radius in self.schema.radii.items():
            updated = self._update_axis(updated, structure, axis, radius, old_edges[axis])
        return updated._asdict() if is_jraph_dict else updated

    def _update_axis(
        self,
        graph: GraphsTuple,
        structure: Structures,
        axis: str,
        radius: Radius,
        old_arrays: EdgeArrays,
    ) -> GraphsTuple:
        """Returns `graph` with the edges of `structure` on `axis`. The input had `old_arrays`."""
        arrays = get_edge_arrays(graph, axis)
        if axis != EDGE_AXIS and arrays[0] is None:  # The function removed the axis.
            return graph
        edges = find_edges(structure, *radius)
        senders, _, shift = arrays
        if senders is not None and _are_equal(arrays, edges[:3]):
            return graph
        if not _are_equal(arrays, old_arrays) or self._has_edge_features(graph, axis):
            if senders is not None and _are_equal(old_arrays, edges[:3]):  # As after a rotation.
                return graph
            raise ValueError(
                f"The function changed the neighbours within cutoff={radius.cutoff:g}, and also "
                f"returned modified edges or additional features on {axis}, which new edges would "
                "invalidate. Return the edges unchanged and without features to have them "
                f"recomputed, or use a store with edges, {STORE_EDGES_REMEDY}, and "
                "compute them in the function."
            )
        return replace_edges(graph, axis, edges, has_shift=senders is None or shift is not None)

    def _has_edge_features(self, graph: GraphsTuple, axis: str) -> bool:
        """Returns whether `graph` has a field that the search does not compute and needs `axis`."""
        is_indexed = any(axis in field.targets for field in self.schema.fields)
        if is_indexed or axis in self.declared_axes:
            return True
        features = graph.edges
        if isinstance(features, Mapping) and axis != EDGE_AXIS:
            features = {key: rows for key, rows in features[axis].items() if key not in EDGE_KEYS}
        elif isinstance(features, Mapping):
            computed_keys = {"shift", *self.schema.radii}
            features = {key: rows for key, rows in features.items() if key not in computed_keys}
        return bool(jax.tree.leaves(features))


def _are_equal(arrays: EdgeArrays, expected_arrays: EdgeArrays) -> bool:
    """Returns whether each pair of arrays in which neither is `None` is equal."""
    return all(
        array is expected or array is None or expected is None or np.array_equal(array, expected)
        for array, expected in zip(arrays, expected_arrays, strict=True)
    )
