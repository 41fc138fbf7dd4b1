"""Reads graphs made of named attributes: PyG's `Data` and `HeteroData`, and OGB's dicts.

PyG objects are read through their methods, so torch is never imported.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbatch._src.core.axes import FEATURE_PARTS, GRAPHS, Axis, format_edge_type, make_graph_axes
from jbatch._src.core.paths import Path
from jbatch._src.formats.pyg.attribute_names import NODE_KEYS, get_standard_axis
from jbatch._src.formats.pyg.axis_assignment import (
    STRUCTURE_KEYS,
    AttributeColumns,
    AxisAssigner,
    move_last_axis_to_front,
)
from jbatch._src.formats.pyg.edge_index import (
    concatenate_edges,
    get_schema_layouts,
    is_sparse,
    read_sparse_edges,
    split_endpoints,
)
from jbatch._src.formats.pyg.internals import GLOBAL_STORE_KEY
from jbatch._src.formats.pyg.offsets import compute_custom_increments, overrides_collation
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.concatenation import concatenate_converted
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf


def collect_attribute_columns(graphs: Sequence[Any]) -> dict[Any, AttributeColumns]:
    """Returns the attribute columns by storage key. `None` is the graph-level storage."""
    dicts = [graph if isinstance(graph, Mapping) else graph.to_dict() for graph in graphs]
    columns = _transpose_dicts(dicts)
    store_keys = (key for key in columns if key == GLOBAL_STORE_KEY or isinstance(key, tuple))
    if not any(_has_value(columns[key]) for key in store_keys):
        return {None: columns}
    columns_by_store: dict[Any, AttributeColumns] = {None: {}}
    for key, values in columns.items():
        if _has_value(values) and all(isinstance(value, Mapping | None) for value in values):
            store_columns = _transpose_dicts([value or {} for value in values])
            store_key = None if key == GLOBAL_STORE_KEY else key
            columns_by_store.setdefault(store_key, {}).update(store_columns)
        else:
            columns_by_store[None][key] = values
    return columns_by_store


def _transpose_dicts(dicts: Sequence[Mapping[Any, Any]]) -> AttributeColumns:
    """Returns a list of values per key, with `None` for missing ones."""
    keys = dicts[0].keys()
    if any(mapping.keys() != keys for mapping in dicts):
        keys = {key: None for mapping in dicts for key in mapping}.keys()
    return {key: [mapping.get(key) for mapping in dicts] for key in keys}


def _has_value(values: Sequence[Any]) -> bool:
    return any(value is not None for value in values)


class AttributeGraphs:
    """The `GraphFormat` of graphs made of named attributes.

    Args:
        columns_by_store: The attribute columns, by storage key. A `ConcatenatedRows` has its
            rows along axis 0, so that of `edge_index` is `[E, 2]`.
        graphs: The graph objects, for their collation methods and `num_nodes`. May be empty.
        builder: The builder that receives the graphs.
        inferred: The axis of each attribute and the layout of each `edge_index` in earlier
            chunks, by path. Updated in place.
    """

    def __init__(
        self,
        columns_by_store: dict[Any, AttributeColumns],
        graphs: Sequence[Any],
        builder: Builder,
        inferred: dict[Path, str],
    ) -> None:
        self._graphs = graphs
        self._builder = builder
        self._inferred = inferred
        self._has_custom_collation = any(map(overrides_collation, set(map(type, graphs))))
        self._store_keys = {
            key if isinstance(key, str | None) else format_edge_type(key): key
            for key in columns_by_store
        }
        self._columns_by_type = {
            name: dict(columns_by_store[key]) for name, key in self._store_keys.items()
        }
        node_types = tuple(key for key in columns_by_store if isinstance(key, str))
        edge_types = tuple(key for key in columns_by_store if isinstance(key, tuple))
        self.axes = make_graph_axes(node_types if len(columns_by_store) > 1 else None, edge_types)
        self._remove_null_attributes()
        self._edges = {axis: self._pop_edges(axis) for axis in self.axes if axis.endpoint_axes}
        builder.edge_layouts = get_schema_layouts(inferred)
        self._assigner = AxisAssigner(
            builder,
            self.axes,
            self._columns_by_type,
            self._store_keys,
            graphs,
            self._has_custom_collation,
            inferred,
        )
        self._feature_trees: dict[str | None, dict[str, Any]] = {}

    def _remove_null_attributes(self) -> None:
        """Removes the attributes that are `None` in all graphs, and logs them in the builder."""
        is_homogeneous = self.axes[0].type is None
        for type_name, columns in self._columns_by_type.items():
            for key in [key for key, values in columns.items() if not _has_value(values)]:
                del columns[key]
                if key in STRUCTURE_KEYS:
                    continue
                if is_homogeneous:
                    axis_name = self._builder.options.axes.get(key) or get_standard_axis(key)
                    matches = (axis for axis in self.axes if axis.name == axis_name)
                else:
                    matches = (axis for axis in self.axes if axis.type == type_name)
                axis = next(matches, GRAPHS)
                self._builder.log_null_field((*axis.get_path(FEATURE_PARTS[axis.kind]), str(key)))

    def _pop_edges(self, axis: Axis) -> tuple[ConcatenatedRows, ConcatenatedRows]:
        """Removes `edge_index` or a sparse adjacency, and returns the senders and receivers."""
        builder = self._builder
        path = axis.get_path("edge_index")
        edge_indices = self._columns_by_type[axis.type].pop("edge_index", None)
        if edge_indices is not None:
            edges = concatenate_edges(builder, Leaf(path, edge_indices), self._inferred)
        else:
            edge_indices = self._pop_sparse_adjacency(axis)
            if edge_indices is None:
                no_edges = ConcatenatedRows(np.zeros(0), [0] * len(builder.example_ids))
                return split_endpoints(no_edges)
            leaf = Leaf(path, edge_indices)
            edges = concatenate_converted(builder, leaf, move_last_axis_to_front)
        if self._has_custom_collation:
            self._check_edge_increments(axis, edge_indices)
        return split_endpoints(edges)

    def _pop_sparse_adjacency(self, axis: Axis) -> Sequence[Any] | None:
        """Replaces a sparse adjacency by its weights, and returns each graph's `[2, E]` indices."""
        columns = self._columns_by_type[axis.type]
        excludes = self._builder.options.is_excluded
        for key in ("adj_t", "adj"):
            if not any(map(is_sparse, columns.get(key, ()))) or excludes(axis.get_path(key)[::-1]):
                continue
            entries = [
                (None, None) if matrix is None else read_sparse_edges(matrix)
                for matrix in columns.pop(key)
            ]
            weights = [values for _, values in entries]
            if any(w is not None and (w.ndim > 1 or (w != 1).any()) for w in weights):
                columns["edge_weight" if "edge_weight" not in columns else key] = weights
            return [
                indices if indices is None or key == "adj" else indices[::-1]
                for indices, _ in entries
            ]
        return None

    def _check_edge_increments(self, axis: Axis, edge_indices: Sequence[Any]) -> None:
        """Raises unless each graph's `__inc__` offsets `edge_index` by its node counts."""
        store_key = self._store_keys[axis.type]
        increments = compute_custom_increments(self._graphs, store_key, "edge_index", edge_indices)
        axis_by_name = {graph_axis.name: graph_axis for graph_axis in self.axes}
        node_counts = np.transpose(
            [self._count_nodes(axis_by_name[name]) for name in axis.endpoint_axes]
        )
        for index in (increments != node_counts).any(axis=1).nonzero()[0]:
            if edge_indices[index] is not None:
                raise ValueError(
                    f"{self._builder.format_example_id(index)} offsets edge_index by "
                    f"{increments[index].astype(int).tolist()} in its __inc__, but its node counts "
                    f"are {node_counts[index].tolist()}. For a bipartite graph, use a HeteroData "
                    "with two node types."
                )

    def _count_nodes(self, axis: Axis) -> list[Any]:
        """Returns node counts from `num_nodes`, else from `NODE_KEYS`, else from the graphs."""
        columns = self._columns_by_type.get(axis.type, {})
        counts = list(columns.get("num_nodes") or [None] * len(self._builder.example_ids))
        if type(counts[0]) is ConcatenatedRows:
            return counts
        for key in NODE_KEYS:
            if key in columns and None in counts:
                lengths = _get_lengths(columns[key])
                if counts.count(None) == len(counts):
                    counts = list(lengths)
                    continue
                counts = [
                    length if count is None else count
                    for count, length in zip(counts, lengths, strict=True)
                ]
        if None not in counts:
            return counts
        for index in [index for index, count in enumerate(counts) if count is None]:
            graph = self._graphs[index] if self._graphs else {}
            if axis.type is not None and all(
                _is_missing(values, index) for values in columns.values()
            ):
                counts[index] = 0
            elif not isinstance(graph, Mapping):
                counts[index] = (graph if axis.type is None else graph[axis.type]).num_nodes
            if counts[index] is None:
                raise ValueError(
                    f"{self._builder.format_example_id(index)} has no attribute that determines "
                    f"{axis.name}. Set num_nodes, or a node attribute such as x. Each dict or "
                    "table row must be one whole graph. For a table of edges, use "
                    "GraphStore.from_edge_table."
                )
        return counts

    def get_sizes(self, axis: Axis) -> Sequence[Any]:
        """Returns the size of each graph along a node or edge axis."""
        return self._edges[axis][0].lengths if axis.endpoint_axes else self._count_nodes(axis)

    def get_endpoints(self, axis: Axis) -> Sequence[Sequence[Any]]:
        """Returns the senders and the receivers on an edge axis."""
        return [[indices] for indices in self._edges[axis]]

    def add_features(self, builder: Builder, axis: Axis) -> Any:
        """Adds the features of `axis.type` once, and returns the field names under `axis`."""
        if axis.type not in self._feature_trees:
            self._feature_trees[axis.type] = self._assigner.add_features(axis)
        return self._feature_trees[axis.type].get(axis.name, {})


def _get_lengths(values: Sequence[Any]) -> Sequence[int | None]:
    """Returns the row count of an attribute in each graph, or `None` where it is missing."""
    if type(values[0]) is ConcatenatedRows:
        lengths = values[0].lengths
        if ABSENT not in lengths:
            return lengths
        return [None if length == ABSENT else length for length in lengths]
    return [
        None if value is None else value.shape[0] if hasattr(value, "shape") else len(value)
        for value in values
    ]


def _is_missing(values: Sequence[Any], index: int) -> bool:
    if type(values[0]) is ConcatenatedRows:
        return values[0].lengths[index] == ABSENT
    return values[index] is None
