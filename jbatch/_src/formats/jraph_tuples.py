"""Reads jraph `GraphsTuple`s, either homogeneous or with a dict by type in each part."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jraph import GraphsTuple

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import (
    ENDPOINTS,
    FEATURE_PARTS,
    SIZE_PARTS,
    Axis,
    format_edge_type,
    make_graph_axes,
)
from jbatch._src.ingest.builder import Builder

_NODE_PARTS = ("n_node", "nodes")
_EDGE_PARTS = ("n_edge", "edges", *ENDPOINTS)
# A dict or a table with any of these keys uses jraph's names rather than PyG's.
JRAPH_NAMES = frozenset({"n_node", "senders", "edges"})
_EMPTY_ENDPOINTS = np.zeros(0, np.int32)


class JraphFormat:
    """The `GraphFormat` for `GraphsTuple`s.

    Args:
        graphs: The input elements, each of which holds any number of graphs.
        builder: Receives the field specs of graphs that come from a store.
    """

    def __init__(self, graphs: Sequence[GraphsTuple], builder: Builder) -> None:
        part_values = zip(*graphs, strict=True)
        self._parts: dict[str, Any] = dict(zip(GraphsTuple._fields, part_values, strict=True))
        if isinstance(graphs[0].n_node, Mapping):
            self.axes = self._read_heterogeneous_axes(builder)
        else:
            self.axes = make_graph_axes(None)
        for axis in self.axes:
            builder.inherit_field_specs(self.get_sizes(axis))

    def _read_heterogeneous_axes(self, builder: Builder) -> tuple[Axis, ...]:
        """Returns the axes of all types, and normalizes the parts to dicts by type name."""
        parts = self._parts
        for name in (*_NODE_PARTS, *_EDGE_PARTS):
            for index, part in enumerate(parts[name]):
                if not isinstance(part, Mapping | None):
                    raise ValueError(
                        f"{builder.format_example_id(index)} is heterogeneous, so it needs a dict "
                        f"by type in every part except globals, but {name} is not a dict."
                    )
            parts[name] = [part or {} for part in parts[name]]
        node_types = self._collect_types(_NODE_PARTS)
        edge_types = self._collect_types(_EDGE_PARTS)
        if not node_types and not edge_types:
            raise ValueError("Heterogeneous graphs need at least one node type.")
        type_names = {edge_type: format_edge_type(edge_type) for edge_type in edge_types}
        if any(edge_type != type_name for edge_type, type_name in type_names.items()):
            for name in _EDGE_PARTS:
                parts[name] = [
                    {type_names[edge_type]: value for edge_type, value in part.items()}
                    for part in parts[name]
                ]
        return make_graph_axes(node_types, edge_types)

    def _collect_types(self, part_names: Sequence[str]) -> tuple[Any, ...]:
        """Returns the distinct keys of the named parts, in order of first occurrence."""
        return tuple(
            {key: None for name in part_names for part in self._parts[name] for key in part}
        )

    def _select_values(self, part_name: str, axis: Axis) -> Sequence[Any]:
        """Returns each element's value of a part for the type of `axis`, or `None` if absent."""
        values = self._parts[part_name]
        return values if axis.type is None else [by_type.get(axis.type) for by_type in values]

    def get_sizes(self, axis: Axis) -> Sequence[Any]:
        """Returns each element's `n_node` or `n_edge` on `axis`."""
        sizes = self._select_values(SIZE_PARTS[axis.kind], axis)
        if axis.type is None:
            return sizes
        # A type that is absent from an element has no rows in any of its graphs.
        return [
            np.zeros(np.size(next(iter(n_node.values()), 0)), np.int32) if size is None else size
            for size, n_node in zip(sizes, self._parts["n_node"], strict=True)
        ]

    def get_endpoints(self, axis: Axis) -> Sequence[Sequence[Any]]:
        """Returns the senders and the receivers of each element on the edge axis `axis`."""
        return [
            [
                _EMPTY_ENDPOINTS if indices is None else indices
                for indices in self._select_values(part_name, axis)
            ]
            for part_name in ENDPOINTS
        ]

    def add_features(self, builder: Builder, axis: Axis) -> Any:
        """Adds the `nodes`, `edges` or `globals` of `axis`, and returns a pytree of their names."""
        part_name = FEATURE_PARTS[axis.kind]
        return builder.add_subtree(axis.get_path(part_name), self._select_values(part_name, axis))


def convert_jraph_dict(graph: Mapping[str, Any], example_id: int) -> GraphsTuple:
    """Converts a dict with jraph's names. `n_edge` defaults to the length of `senders`."""
    unknown_keys = graph.keys() - set(GraphsTuple._fields)
    if unknown_keys:
        raise ValueError(
            f"Graph {example_id} mixes jraph's names with {sorted(map(str, unknown_keys))}. Use "
            f"only {list(GraphsTuple._fields)}, or PyG's names, such as 'num_nodes' and "
            "'edge_index'."
        )
    parts: dict[str, Any] = {**dict.fromkeys(GraphsTuple._fields), **graph}
    if parts["n_node"] is None:
        raise ValueError(f"Graph {example_id} has jraph's names, so it needs 'n_node'.")
    if parts["n_edge"] is None:
        senders = parts["senders"]
        if isinstance(parts["n_node"], Mapping):
            parts["n_edge"] = {
                edge_type: len(indices) for edge_type, indices in (senders or {}).items()
            }
        else:
            parts["n_edge"] = 0 if senders is None else len(senders)
    return GraphsTuple(**parts)


def check_unpadded(columns: Columns, builder: Builder) -> None:
    """Raises if a `GraphsTuple` of several graphs ends in empty graphs, as a padded one does.

    An empty last graph is real if its globals differ from those of the preceding graph, since
    padding graphs all have the same globals.

    Args:
        columns: The graphs of all elements.
        builder: The builder that produced `columns`, which has each element's graph count.
    """
    graph_axis_name = builder.example_axis.name
    graph_counts = np.array(builder.rows_per_element[graph_axis_name])
    stops = graph_counts.cumsum()
    ends_in_empty_graph = (graph_counts > 1) & ~columns.counts[stops - 1, :-1].any(axis=1)
    for index in ends_in_empty_graph.nonzero()[0].tolist():
        stop = stops[index]
        last_two = columns.take(slice(stop - 2, stop))
        global_values = [
            last_two.get_stored_values(field)
            for field in last_two.schema.fields
            if field.axis == graph_axis_name
        ]
        if all(previous.tobytes() == last.tobytes() for previous, last in global_values):
            raise ValueError(
                f"The GraphsTuple at index {builder.example_ids[index]} ends in empty graphs, so "
                "it looks padded, and its padding would be read as data. Pass the result of "
                "jraph.unpad_with_graphs, or the jbatch.Batch that it came from. If those graphs "
                "are real, pass the result of jraph.unbatch."
            )
