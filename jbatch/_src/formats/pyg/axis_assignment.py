"""Concatenates the attributes of PyG or OGB graphs along axis 0, and assigns each to an axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jbatch._src.core.axes import FEATURE_PARTS, GRAPHS, Axis, AxisKind
from jbatch._src.core.paths import Path, matches_path
from jbatch._src.core.trees import remove_leaves
from jbatch._src.formats.pyg.attribute_names import (
    LINK_ATTRIBUTE_PATTERN,
    get_standard_axis,
    infer_axis,
)
from jbatch._src.formats.pyg.internals import get_concat_dim
from jbatch._src.formats.pyg.offsets import (
    compute_custom_increments,
    get_store,
    is_index_name,
    is_offset_by_default,
    is_offset_name,
)
from jbatch._src.ingest.builder import Builder, get_field_names
from jbatch._src.ingest.concatenation import concatenate_converted, concatenate_leaf
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf, LeafCollector, is_scalar
from jbatch._src.ingest.pairs import to_pair_leaf

# Attributes that describe the graph structure and are not features.
STRUCTURE_KEYS = frozenset({"num_nodes", "num_edges", "edge_index"})
# The attributes of one storage, by name. Each is a value per graph, or one `ConcatenatedRows`.
AttributeColumns = dict[Any, Sequence[Any]]


@dataclass(frozen=True)
class AxisAssigner:
    """Adds features to a builder that already has the node and edge axes.

    Attributes:
        builder: The builder that receives the features.
        axes: The node and edge axes.
        columns_by_type: The attribute columns, by type name. `None` is the graph-level storage.
        store_keys: PyG's storage key, by type name.
        graphs: The graph objects, for their `__inc__` and `__cat_dim__`. May be empty.
        has_custom_collation: Whether the class of any graph overrides those methods.
        inferred: The axis of each attribute in earlier chunks, by path. Updated in place.
    """

    builder: Builder
    axes: tuple[Axis, ...]
    columns_by_type: Mapping[str | None, AttributeColumns]
    store_keys: Mapping[str | None, Any]
    graphs: Sequence[Any]
    has_custom_collation: bool
    inferred: dict[Path, str]

    def add_features(self, axis: Axis) -> dict[str, Any]:
        """Adds the attributes of `axis.type`, and returns a tree of field names by axis name."""
        builder = self.builder
        excludes = builder.options.is_excluded
        is_homogeneous = self.axes[0].type is None
        # A homogeneous graph has one storage, so the path of an attribute depends on its axis.
        candidates = (*self.axes, GRAPHS) if is_homogeneous else (axis,)
        roots = [_get_feature_root(candidate) for candidate in candidates]
        includes = builder.options.is_included
        # The collector's paths have no root, so they cannot be matched against `include_keys=`.
        collector_options = replace(builder.options, included=None)
        collector = LeafCollector(builder.example_type_name, builder.example_ids, collector_options)
        collector.default_root = roots[-1]
        tree = {}
        for key, values in self.columns_by_type.get(axis.type, {}).items():
            is_excluded = any(excludes((*root, str(key))) and not excludes(root) for root in roots)
            is_feature = key not in STRUCTURE_KEYS or (key == "edge_index" and not is_homogeneous)
            if is_feature and not is_excluded:
                tree[key] = collector.add_subtree((str(key),), values)
        names_by_axis: dict[Axis, dict[str, str]] = {candidate: {} for candidate in candidates}
        for name, leaf in collector.leaf_by_name.items():
            if not any(includes((*root, *leaf.path)) for root in roots):
                continue
            if not leaf.is_text:
                leaf = self._assign_axis(leaf, axis, roots)
            matches = (candidate for candidate in candidates if candidate.name == leaf.axis)
            parent_axis = next(matches, candidates[-1])
            path = (*_get_feature_root(parent_axis), *leaf.path)
            if includes(path) and not excludes(path):
                names_by_axis[parent_axis][name] = builder.add_leaf(replace(leaf, path=path))
        trees = {}
        for parent_axis, field_names in names_by_axis.items():
            subtree = remove_leaves(tree, collector.leaf_by_name.keys() - field_names.keys())
            non_empty = {key: value for key, value in subtree.items() if get_field_names(value)}
            trees[parent_axis.name] = jax.tree.map(field_names.get, non_empty)
        return trees

    def _assign_axis(self, leaf: Leaf, axis: Axis, roots: list[Path]) -> Leaf:
        """Returns `leaf` concatenated along axis 0, with its axis and index targets set.

        Args:
            leaf: The attribute, with a path relative to its storage.
            axis: The axis whose storage contains the attribute.
            roots: The path prefixes that the attribute may get. Several in a homogeneous graph.
        """
        builder = self.builder
        options = builder.options
        key = leaf.path[-1]
        paths = [(*root, *leaf.path) for root in roots]
        pair_leaf = to_pair_leaf(builder, leaf, paths)
        if pair_leaf:
            return pair_leaf
        is_homogeneous = len(roots) > 1
        declared_axis = _look_up_option(options.axes, paths) or self.inferred.get(paths[0])
        is_declared_index = _look_up_option(options.index_fields, paths) is not None
        default_axis = get_standard_axis(leaf.name) if is_homogeneous else axis.name
        concatenated = self._concatenate(leaf, axis, (declared_axis or default_axis) == GRAPHS.name)
        columns = self.columns_by_type[axis.type]
        targets = leaf.targets
        link_name, link_index_key = _parse_link_attribute(key)
        link_index_paths = [(*roots[0], link_index_key)]
        is_link = link_index_key in columns and (is_homogeneous or bool(axis.endpoint_axes))
        if is_link and not _look_up_option(options.axes, link_index_paths):
            link_targets = _look_up_option(options.index_fields, link_index_paths)
            edge_axis = self.axes[1] if is_homogeneous else axis
            if (
                link_targets is None
                or concatenated.lengths != builder.rows_per_element[edge_axis.name]
            ):
                declared_axis = declared_axis or ".".join(edge_axis.get_path(f"n_{link_name}"))
        if not is_declared_index:
            if is_link and key == link_index_key and not self.has_custom_collation:
                targets = tuple(dict.fromkeys(axis.endpoint_axes or self.axes[1].endpoint_axes))
            elif self._is_offset(leaf, axis, concatenated):
                raise self._make_undeclared_index_error(leaf, axis, concatenated)
        if key == "input_id" and not declared_axis:  # The seed nodes of a PyG node loader.
            is_constant = len(set(concatenated.lengths)) == 1
            declared_axis = GRAPHS.name if is_constant and not default_axis else "n_input"
        axis_name = declared_axis or default_axis or self._infer_axis(leaf, concatenated, columns)
        self.inferred[paths[0]] = axis_name
        if axis_name == GRAPHS.name:
            concatenated = _reshape_to_row_per_graph(concatenated)
        return replace(leaf, values=[concatenated], axis=axis_name, targets=targets)

    def _make_undeclared_index_error(
        self, leaf: Leaf, axis: Axis, concatenated: ConcatenatedRows
    ) -> ValueError:
        # In an edge type, PyG offsets the two rows of an index by the two endpoint types.
        has_endpoints = axis.endpoint_axes and concatenated.rows.shape[1:] == (2,)
        node_axis = axis if axis.kind is AxisKind.NODE else self.axes[0]
        target = axis.endpoint_axes if has_endpoints else node_axis.name
        return ValueError(
            f"PyG would add an offset to {leaf.name}. Declare the axis that it indexes, as in "
            f"index_fields={{{leaf.name!r}: {target!r}}}, or map it to None if it is not an index."
        )

    def _concatenate(self, leaf: Leaf, axis: Axis, is_per_graph: bool) -> ConcatenatedRows:
        """Concatenates an attribute, with PyG's concatenation dimension moved to axis 0."""
        builder = self.builder
        key = leaf.path[-1]
        index, value = next(item for item in enumerate(leaf.values) if item[1] is not None)
        graph: Any = self.graphs[index] if self.graphs else None
        dim: int | None = -1 if is_index_name(key) else 0
        if self.has_custom_collation and hasattr(graph, "__cat_dim__"):
            dim = get_concat_dim(graph, key, value, get_store(graph, self.store_keys[axis.type]))
        elif axis.type is not None and not axis.endpoint_axes:
            dim = 0 if np.ndim(value) < 2 else dim
        is_dict = isinstance(graph, Mapping)
        if dim and is_dict and key != _parse_link_attribute(key)[1] and np.ndim(value) > 1:
            raise ValueError(
                f"The layout of {leaf.name} in a dict is ambiguous: PyG concatenates it along the "
                "last dimension, and numpy code along the first. Pass a PyG Data, or rename the "
                "attribute and store its rows along the first dimension."
            )
        if type(value) is ConcatenatedRows:
            return value
        if dim == -1:
            return concatenate_converted(builder, leaf, move_last_axis_to_front)
        if dim != 0:
            return concatenate_converted(builder, leaf, lambda array: _move_to_front(array, dim))
        try:
            return concatenate_leaf(builder, leaf)
        except ValueError:
            if not is_per_graph:
                raise
            # PyG does not require a leading axis of length 1, so only some graphs may have one.
            return concatenate_converted(
                builder, leaf, lambda array: array if array.shape[:1] == (1,) else array[None]
            )

    def _is_offset(self, leaf: Leaf, axis: Axis, concatenated: ConcatenatedRows) -> bool:
        """Returns whether PyG would add an offset to an attribute during collation."""
        key = leaf.path[-1]
        if self.has_custom_collation and not is_offset_name(key):
            store_key = self.store_keys[axis.type]
            return bool(compute_custom_increments(self.graphs, store_key, key, leaf.values).any())
        first_value = next(value for value in leaf.values if value is not None)
        return is_offset_by_default(key, first_value, concatenated.rows)

    def _infer_axis(
        self, leaf: Leaf, concatenated: ConcatenatedRows, columns: AttributeColumns
    ) -> str:
        """Returns the axis that matches the lengths and the name of an attribute."""
        key = leaf.name
        lengths = concatenated.lengths
        sizes = self.builder.rows_per_element
        graph_indices: Sequence[int] = range(len(lengths))
        if ABSENT in lengths:
            graph_indices = [index for index, length in enumerate(lengths) if length != ABSENT]
            sizes = {name: [counts[i] for i in graph_indices] for name, counts in sizes.items()}
            lengths = [lengths[i] for i in graph_indices]
        if not lengths:  # No graph has the attribute. The builder reports that.
            return GRAPHS.name
        # A scalar is per graph, although it concatenates like the row of a single node or edge.
        matches_single_row = lengths[0] == 1 and lengths in (sizes["n_node"], sizes["n_edge"])
        if matches_single_row and all(value is None or is_scalar(value) for value in leaf.values):
            return GRAPHS.name
        axis_name = infer_axis(key, lengths, sizes, list(map(str, columns)))
        if axis_name:
            return axis_name
        mismatches = {name: np.array(lengths) != counts for name, counts in sizes.items()}
        closest_axis = min(mismatches, key=lambda name: mismatches[name].sum())
        index = int(mismatches[closest_axis].argmax())
        graph_name = self.builder.format_example_id(graph_indices[index]).lower()
        raise ValueError(
            f"The attribute {key} matches no axis: {graph_name} has {lengths[index]} rows, but "
            f"{closest_axis}={sizes[closest_axis][index]}. Declare an existing or a new axis for "
            f"it, as in axes={{{key!r}: 'n_{key}'}}."
        )


def _get_feature_root(axis: Axis) -> Path:
    """Returns the path prefix of the features on `axis`, such as `("nodes",)`."""
    return axis.get_path(FEATURE_PARTS[axis.kind])


def _parse_link_attribute(key: str) -> tuple[str, str]:
    """Returns the link set of an attribute and that set's index attribute, or empty strings."""
    match = LINK_ATTRIBUTE_PATTERN.fullmatch(key)
    return (match[1], f"{match[1]}_index") if match else ("", "")


def move_last_axis_to_front(array: np.ndarray) -> np.ndarray:
    """Returns a view of `array` whose first axis is the original last axis."""
    return array.T if array.ndim == 2 and array.size else _move_to_front(array, -1)


def _move_to_front(array: np.ndarray, dim: int | None) -> np.ndarray:
    if dim is None or not array.ndim:
        return array[None]
    return array.reshape(0) if array.shape[:1] == (0,) else np.moveaxis(array, dim, 0)


def _reshape_to_row_per_graph(concatenated: ConcatenatedRows) -> ConcatenatedRows:
    """Adds the leading axis of length 1 that PyG does not require of a graph-level value."""
    lengths = [length for length in concatenated.lengths if length != ABSENT]
    if len(set(lengths)) != 1 or lengths[0] == 1:
        return concatenated
    rows = concatenated.rows.reshape(len(lengths), lengths[0], *concatenated.rows.shape[1:])
    row_counts = [ABSENT if length == ABSENT else 1 for length in concatenated.lengths]
    return ConcatenatedRows(rows, row_counts)


def _look_up_option(option: Mapping[str, Any], paths: Sequence[Path]) -> Any:
    """Returns the value for the longest key of `option` that matches one of `paths`, or `None`."""
    matches = [name for name in option if any(matches_path(name, path) for path in paths)]
    return option[max(matches, key=len)] if matches else None
