"""Adds, counts and replaces the edges of columns of atomic structures.

A field with a `radius` has no array in any part. Its rows are computed from the geometry whenever
they are read, and only their number is kept, in `Columns.counts`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds, narrow_values
from jbatch._src.core.axes import GRAPHS, Axis, AxisKind
from jbatch._src.core.dtypes import INDEX_DTYPE
from jbatch._src.core.paths import Path, format_path
from jbatch._src.core.radius import (
    EDGE_AXIS,
    EDGE_KEYS,
    GEOMETRY_SHAPES,
    POSITIONS,
    STORE_EDGES_REMEDY,
    EdgeOrder,
    Radius,
    get_edge_paths,
)
from jbatch._src.core.ragged import compute_starts
from jbatch._src.core.schema import Field, Schema
from jbatch._src.core.trees import insert_leaf, remove_leaves
from jbatch._src.radius.search import Edges, count_edges, find_edges

# The number of atoms whose geometry is in memory at once while edges are counted.
_COUNT_CHUNK_ATOMS = 2**18
_ORDER_SAMPLE_SIZE = 16


@dataclass(frozen=True, eq=False)
class EdgeEdit:
    """Replaces all edges of some structures with computed ones. Applying it needs no search.

    Attributes:
        fields: The new edge fields, each with a `radius`.
        counts_by_axis: `int32[G]`, each structure's edge count on each edge axis.
    """

    fields: list[Field]
    counts_by_axis: dict[str, np.ndarray]

    def apply(self, columns: Columns) -> Columns:
        """Returns `columns` with these edges, sharing the arrays of all other fields."""
        schema = _replace_edge_fields(columns.schema, self.fields)
        return _replace_edges(columns, schema, self.counts_by_axis, {})


def make_edge_fields(axis: str, radius: Radius | None) -> list[Field]:
    """Returns the senders, receivers and shifts on `axis`. Without `radius`, they are stored."""
    senders_path, receivers_path, shift_path = get_edge_paths(axis)
    return [
        Field(senders_path, axis, INDEX_DTYPE, (), ("n_node",), radius=radius),
        Field(receivers_path, axis, INDEX_DTYPE, (), ("n_node",), radius=radius),
        Field(shift_path, axis, INDEX_DTYPE, (3,), radius=radius),
    ]


def check_geometry_fields(schema: Schema, remedy: str) -> None:
    """Raises `ValueError`, ending in `remedy`, unless `schema` has the fields that fix edges."""
    for name, row_shape in GEOMETRY_SHAPES.items():
        field = schema.field_by_name.get(name)
        axis = "n_node" if name == POSITIONS else GRAPHS.name
        if field is None or field.optional or (field.axes, field.shape) != (axis, row_shape):
            raise ValueError(
                f"Computing edges requires {name} in every graph, with rows of shape {row_shape} "
                f"on {axis}. {remedy}"
            )


def set_stored_edges(
    columns: Columns, edges_by_axis: Mapping[str, Edges], is_excluded: Callable[[Path], bool]
) -> Columns:
    """Returns `columns`, which has no edges yet, with `edges_by_axis` as ordinary fields.

    Args:
        columns: The structures.
        edges_by_axis: The edges on each axis, with endpoints local to their structure.
        is_excluded: Returns whether to omit the shifts at a path.
    """
    fields = _select_edge_fields(dict.fromkeys(edges_by_axis), is_excluded)
    data = {
        field.name: narrow_values(getattr(edges_by_axis[field.axis], field.path[-1]), field)
        for field in fields
    }
    counts = {axis: edges.n_edge for axis, edges in edges_by_axis.items()}
    return _replace_edges(columns, _replace_edge_fields(columns.schema, fields), counts, data)


def read_edge_edit(
    columns: Columns,
    radii: Mapping[str, Radius],
    is_excluded: Callable[[Path], bool] = lambda path: False,
    first_id: int = 0,
) -> EdgeEdit:
    """Counts the edges of every structure, in bounded memory.

    Args:
        columns: The structures, which must have passed `check_geometry_fields`.
        radii: The radius of each edge axis.
        is_excluded: Returns whether to omit the shifts at a path.
        first_id: The id of the first structure in error messages.
    """
    _check_no_edge_features(columns.schema)
    counts = {axis: np.empty(len(columns), np.int32) for axis in radii}
    chunk_indices = columns.sizes["n_node"].cumsum(dtype=np.int64) // _COUNT_CHUNK_ATOMS
    boundaries = (np.diff(chunk_indices).nonzero()[0] + 1).tolist()
    for start, stop in zip([0, *boundaries], [*boundaries, len(columns)], strict=True):
        structures = columns.take(slice(start, stop)).get_structures()
        structures = structures._replace(ids=range(first_id + start, first_id + stop))
        for axis, radius in radii.items():
            counts[axis][start:stop] = count_edges(structures, radius.cutoff)
    return EdgeEdit(_select_edge_fields(radii, is_excluded), counts)


def recount_edges(columns: Columns) -> EdgeEdit:
    """Returns the edit that updates the counts of computed edges after the geometry has changed."""
    schema = columns.schema
    check_geometry_fields(schema, f"Keep it, or use a store with edges: {STORE_EDGES_REMEDY}.")
    return read_edge_edit(
        columns, schema.radii, lambda path: format_path(path) not in schema.computed_names
    )


def materialize_edges(columns: Columns) -> Columns:
    """Returns `columns` with its computed edges, if it has any, as arrays in memory."""
    schema = columns.schema
    if not schema.radii:
        return columns
    edges_by_axis = {axis: columns.compute_edges(axis) for axis in schema.radii}
    data = {
        field.name: narrow_values(getattr(edges_by_axis[field.axis], field.path[-1]), field)
        for field in schema.fields
        if field.radius
    }
    fields = tuple(replace(field, radius=None) for field in schema.fields)
    counts = {axis: edges.n_edge for axis, edges in edges_by_axis.items()}
    return _replace_edges(columns, replace(schema, fields=fields), counts, data)


def drop_stored_edges(columns: Columns, source_schema: Schema, example_ids: ExampleIds) -> Columns:
    """Returns `columns` with the edge fields that `source_schema` computes no longer stored.

    Args:
        columns: The results of a function that was mapped over graphs of `source_schema`.
        source_schema: The schema of a store with computed edges.
        example_ids: The id of each example in error messages.

    Raises:
        ValueError: If an edge field of `columns` differs from the one that would be computed.
    """
    remedy = (
        "The store does not store edges, so map must keep its geometry fields and return its "
        f"edges unchanged. Otherwise map a store with edges: {STORE_EDGES_REMEDY}."
    )
    schema = columns.schema
    check_geometry_fields(schema, remedy)
    structures = columns.get_structures()._replace(ids=example_ids)
    computed_fields = {}
    for axis, radius in source_schema.radii.items():
        edges = find_edges(structures, *radius)
        for field, expected in zip(make_edge_fields(axis, radius), edges, strict=False):
            actual = schema.field_by_name.get(field.name)
            if actual is None and not (field.targets and axis in schema.axis_index_by_name):
                continue
            if not field.targets and field.name not in source_schema.computed_names:
                continue
            is_equal = (
                actual is not None
                and (actual.axes, actual.targets) == (axis, field.targets)
                and np.array_equal(columns.get_row_counts(actual), edges.n_edge)
                and np.array_equal(columns.get_values(actual).ravel(), expected.ravel())
            )
            if not is_equal:
                raise ValueError(
                    f"{schema.describe_chunk(example_ids[0])} has other {field.name} than "
                    f"cutoff={radius.cutoff:g} gives. {remedy}"
                )
            computed_fields[field.name] = field
    fields = tuple(computed_fields.get(field.name, field) for field in schema.fields)
    return _replace_edges(columns, replace(schema, fields=fields), {}, {})


def infer_edge_order(columns: Columns) -> EdgeOrder:
    """Returns the order of computed edges, or of the stored edges of the largest graphs."""
    schema = columns.schema
    if schema.radii:
        return schema.radii[EDGE_AXIS].edge_order
    for index in columns.sizes[EDGE_AXIS].argsort()[-_ORDER_SAMPLE_SIZE:]:
        graph = columns.take(slice(index, index + 1))
        senders, receivers = (graph.get_values(schema.field_by_name[key]) for key in EDGE_KEYS[:2])
        if (np.diff(senders) < 0).any() and (np.diff(receivers) >= 0).all():
            return "receivers"
    return "senders"


def _find_edge_axes(schema: Schema) -> list[str]:
    """Returns the axes that have senders at the path of a radius graph's."""
    return [
        axis.name
        for axis in schema.axes
        if format_path(get_edge_paths(axis.name)[0]) in schema.field_by_name
    ]


def _check_no_edge_features(schema: Schema) -> None:
    """Raises if a field that the search does not compute is on, or indexes, an edge axis."""
    axes = _find_edge_axes(schema)
    for field in schema.fields:
        is_searched = field.axis in axes and field.path in get_edge_paths(field.axis)
        if field.radius or (is_searched and not schema.radii):
            continue
        if any(axis in axes for axis in (field.axis, *field.targets)):
            raise ValueError(
                f"{field.name} refers to the current edges, so it would be invalid for new ones. "
                f"Remove it first, with with_fields({{{field.name!r}: None}})."
            )


def _select_edge_fields(
    radii: Mapping[str, Radius | None], is_excluded: Callable[[Path], bool]
) -> list[Field]:
    """Returns the endpoints on each axis of `radii`, and the shifts that are not excluded."""
    return [
        field
        for axis, radius in radii.items()
        for field in make_edge_fields(axis, radius)
        if field.targets or not is_excluded(field.path)
    ]


def _replace_edge_fields(schema: Schema, edge_fields: list[Field]) -> Schema:
    """Returns `schema` with `edge_fields` and their axes in place of all its edge fields."""
    old_axes = _find_edge_axes(schema)
    removed_names = {field.name for field in schema.fields if field.axis in old_axes}
    tree = remove_leaves(schema.tree, removed_names)
    # `remove_leaves` leaves an empty dict for each extra edge axis.
    edge_tree = tree.edges if isinstance(tree.edges, dict) else {}
    tree = tree._replace(edges={key: edge_tree[key] for key in edge_tree if key not in old_axes})
    axes = {
        axis.name: axis
        for axis in schema.axes
        if axis.kind is not AxisKind.EXTRA or axis.name not in old_axes
    }
    for field in edge_fields:
        if field.axis in schema.axis_index_by_name and field.axis not in old_axes:
            raise ValueError(
                f"cutoff= names the axis {field.axis!r}, which other fields are on. Use a new name."
            )
        tree = insert_leaf(tree, field.path, field.name)
        axes.setdefault(field.axis, Axis(field.axis, AxisKind.EXTRA))
    kept_fields = [field for field in schema.fields if field.name not in removed_names]
    empty_axes = schema.empty_axes.difference(old_axes)
    return Schema.from_fields(axes.values(), kept_fields + edge_fields, tree, empty_axes)


def _replace_edges(
    columns: Columns,
    schema: Schema,
    counts_by_axis: Mapping[str, np.ndarray],
    data: dict[str, np.ndarray],
) -> Columns:
    """Returns `columns` with `schema`, which differs from its own in edge fields and axes only.

    Args:
        columns: The structures.
        schema: The new schema.
        counts_by_axis: `int32[G]`, the new sizes on each axis that changes.
        data: The rows of the newly stored edge fields, in example order.
    """
    count_columns = []
    start_columns = []
    for axis in schema.axes:
        if axis.name in counts_by_axis:
            count_columns.append(counts_by_axis[axis.name])
            start_columns.append(compute_starts(counts_by_axis[axis.name]))
        else:
            axis_index = columns.schema.axis_index_by_name[axis.name]
            count_columns.append(columns.counts[:, axis_index])
            start_columns.append(columns.starts[:, axis_index])
    kept_fields = [field for field in schema.fields if not field.radius and field.name not in data]
    offset_columns = {}
    for field in kept_fields:
        if field.name in columns.offset_columns or field.axis in counts_by_axis:
            offset_columns[field.name] = len(start_columns)
            start_columns.append(columns.starts[:, columns.get_offset_column(field)])
    kept_names = {field.name for field in kept_fields}
    parts = tuple(
        replace(
            part, data={name: part.data[name] for name in part.data if name in kept_names} | data
        )
        for part in columns.parts
    )
    empty_axes = {axis for axis, counts in counts_by_axis.items() if not counts.any()}
    empty_axes |= schema.empty_axes - counts_by_axis.keys()
    return Columns(
        replace(schema, empty_axes=frozenset(empty_axes)),
        parts,
        np.stack(start_columns, axis=1),
        np.stack(count_columns, axis=1),
        columns.part_indices,
        offset_columns,
    )
