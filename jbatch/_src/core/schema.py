"""The schema of a dataset: its axes, its fields and the pytree structure of its examples."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jbatch._src.core.axes import ENDPOINTS, GRAPHS, SEQUENCES, Axis, AxisKind, get_default_axis
from jbatch._src.core.dtypes import promote_dtypes
from jbatch._src.core.paths import PAIRS, Path, format_path, get_extras_key, resolve_path
from jbatch._src.core.radius import Radius, get_edge_paths
from jbatch._src.core.trees import merge_trees

# The entries of `Schema.edge_layouts`. Saved stores contain them.
PAIR_LAYOUT = "pairs"
ASSUMED_LAYOUT = "assumed"


@dataclass(frozen=True)
class Field:
    """An array with one row per row of an axis.

    Attributes:
        path: The path of the field in an example.
        axis: The name of its axis.
        dtype: Its dtype in a batch.
        shape: The shape of one row.
        targets: For an index field, the axis that it indexes, or one axis per entry of its last
            dimension. Empty for any other field.
        optional: Whether the field may be missing from an example.
        dtype_is_unknown: Whether no row has been read, so `dtype` and `shape` are provisional.
        second_axis: For a field with one value per node pair, the node axis of its second
            dimension. An example's `[n, m, ...]` array is stored as `n * m` rows.
        radius: For the endpoints or shifts of edges that are not stored, the radius with which
            they are computed from the example's geometry.
    """

    path: Path
    axis: str
    dtype: np.dtype
    shape: tuple[int, ...]
    targets: tuple[str, ...] = ()
    optional: bool = False
    dtype_is_unknown: bool = False
    second_axis: str | None = None
    radius: Radius | None = None

    @cached_property
    def name(self) -> str:
        """The dotted path."""
        return format_path(self.path)

    @property
    def axes(self) -> str | tuple[str, str]:
        """The axis, or both axes of a pair field, in the form that the `axes=` option takes."""
        return self.axis if self.second_axis is None else (self.axis, self.second_axis)

    @property
    def is_endpoint(self) -> bool:
        """Whether the field holds senders or receivers rather than a feature."""
        return bool(self.targets) and self.path[0] in ENDPOINTS


class FieldSpec(NamedTuple):
    """The metadata of a field that cannot be inferred from a pytree of arrays.

    Attributes:
        path: The path of the field in an example.
        axis: The name of its axis.
        targets: The axes that it indexes. Empty unless it is an index field.
        optional: Whether the field may be missing from an example.
        second_axis: For a pair field, the node axis of its second dimension.
        row_type: The dtype and row shape of an optional feature, which cannot be inferred from an
            example that is missing it. `None` for required and index fields.
    """

    path: Path
    axis: str
    targets: tuple[str, ...]
    optional: bool
    second_axis: str | None = None
    row_type: tuple[np.dtype[Any], tuple[int, ...]] | None = None

    @property
    def extras_keys(self) -> tuple[str, str]:
        """The outer and inner key in `Batch.extras` of a field that is not on its default axis."""
        if self.path in get_edge_paths(self.axis):
            return self.axis, self.path[-1]
        return PAIRS if self.second_axis else self.axis, get_extras_key(self.path)


@dataclass(frozen=True, eq=False)
class Schema:
    """The axes, fields and pytree structure of a dataset.

    Attributes:
        axes: The ragged axes, followed by the example axis, which has one row per example.
        fields: The numeric fields.
        tree: A pytree with the structure of an example, whose leaves are field and axis names.
        empty_axes: The axes on which no row has been read, so they may have unknown fields.
        edge_layouts: `PAIR_LAYOUT` if `edge_index` was read as `[E, 2]`, or `ASSUMED_LAYOUT` if
            it had only the shape `[2, 2]` and was read as `[2, E]`. Those cannot be combined.
    """

    axes: tuple[Axis, ...]
    fields: tuple[Field, ...]
    tree: Any = None
    empty_axes: frozenset[str] = frozenset()
    edge_layouts: frozenset[str] = frozenset()

    @classmethod
    def from_fields(
        cls,
        axes: Iterable[Axis],
        fields: Iterable[Field],
        tree: Any,
        empty_axes: Iterable[str] = (),
        edge_layouts: Iterable[str] = (),
    ) -> Schema:
        """Returns a schema with `axes` sorted, and `reserved` set on node axes and indexed axes."""
        fields = tuple(fields)
        indexed_axes = {target for field in fields for target in field.targets}
        axes = [
            axis._replace(reserved=axis.kind is AxisKind.NODE or axis.name in indexed_axes)
            for axis in axes
        ]
        axes.sort(key=lambda axis: (axis.kind, axis.name))
        return cls(tuple(axes), fields, tree, frozenset(empty_axes), frozenset(edge_layouts))

    @cached_property
    def _comparison_key(self) -> tuple[Any, ...]:
        # Named tuples of different classes compare equal, but their treedefs do not.
        leaves, treedef = jax.tree.flatten(self.tree)
        return self.axes, self.fields, tuple(leaves), treedef

    @cached_property
    def _hash(self) -> int:
        return hash(self._comparison_key)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Schema) and self._comparison_key == other._comparison_key
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.axes, self.fields, self.tree, self.empty_axes, self.edge_layouts)

    @cached_property
    def axis_index_by_name(self) -> dict[str, int]:
        """The index in `axes` of each axis name."""
        return {axis.name: index for index, axis in enumerate(self.axes)}

    @cached_property
    def field_by_name(self) -> dict[str, Field]:
        """The fields, by dotted path."""
        return {field.name: field for field in self.fields}

    @cached_property
    def pair_fields(self) -> tuple[Field, ...]:
        """The fields with one value per node pair."""
        return tuple(field for field in self.fields if field.second_axis)

    @cached_property
    def radii(self) -> dict[str, Radius]:
        """The radius of each axis whose edges are computed instead of stored."""
        return {field.axis: field.radius for field in self.fields if field.radius}

    @cached_property
    def computed_names(self) -> frozenset[str]:
        """The dotted paths of the fields that have a `radius`."""
        return frozenset(field.name for field in self.fields if field.radius)

    @property
    def example_type_name(self) -> str:
        """`"Graph"`, `"Sequence"` or `"Example"`, for error messages."""
        return {GRAPHS.name: "Graph", SEQUENCES.name: "Sequence"}.get(self.axes[-1].name, "Example")

    def describe_chunk(self, first_example_id: int) -> str:
        """Returns how error messages refer to the chunk that starts at `first_example_id`."""
        return f"{self.example_type_name} {first_example_id} (or another in its chunk)"

    def find_field(self, name: str, option: str) -> Field:
        """Returns the field that `name` matches. Errors name `option` as the argument at fault."""
        path = resolve_path(name, (field.path for field in self.fields), option)
        return self.field_by_name[format_path(path)]

    @cached_property
    def field_specs(self) -> tuple[FieldSpec, ...]:
        """The metadata needed, in addition to their pytrees, to read the examples again."""
        return tuple(
            _make_field_spec(field)
            for field in sorted(self.fields, key=lambda field: field.path)
            if not field.is_endpoint
            and (field.targets or field.optional or self.is_off_default_axis(field))
        )

    def is_off_default_axis(self, field: Field) -> bool:
        """Returns whether `field` is a feature on another axis than its path implies."""
        if field.is_endpoint:
            return False
        default_axis = get_default_axis(field.path, self.axes)
        return default_axis is None or default_axis.name != field.axes

    def merge(self, other: Schema, other_name: str, self_name: str = "earlier examples") -> Schema:
        """Returns a schema that fits the examples of both this schema and `other`.

        Either schema may be missing a node or edge type, an optional field, or a field on one of
        its empty axes.

        Args:
            other: The schema to merge with.
            other_name: How error messages refer to the examples of `other`.
            self_name: How error messages refer to the examples of this schema.

        Raises:
            ValueError: If the schemas are incompatible.
        """
        edge_layouts = self.edge_layouts | other.edge_layouts
        check_edge_layouts(edge_layouts, f"{other_name} and {self_name}")
        has_same_layouts = edge_layouts == self.edge_layouts
        if other == self and other.empty_axes >= self.empty_axes and has_same_layouts:
            return self
        if (self.radii, self.computed_names) != (other.radii, other.computed_names):
            raise ValueError(
                f"{other_name} has {_describe_edges(other)}, but there are "
                f"{_describe_edges(self)} in {self_name}. Call with_cutoff with the same arguments "
                "on each store."
            )
        fields = {}
        for name, field in (self.field_by_name | other.field_by_name).items():
            self_field = self.field_by_name.get(name)
            other_field = other.field_by_name.get(name)
            if self_field and other_field:
                fields[name] = _merge_fields(self_field, other_field, self_name, other_name)
                continue
            schema_with_field = self if self_field else other
            schema_without_field = other if self_field else self
            if not (field.optional or schema_without_field._can_omit(field, schema_with_field)):
                verb = "is missing" if self_field else "has"
                raise ValueError(
                    f"{other_name} {verb} the field {name}, unlike {self_name}. If only some "
                    f"examples have it, pass optional=[{name!r}]."
                )
            fields[name] = field
        axes = {axis.name: axis for axis in (*self.axes, *other.axes)}
        if len({axis.type is None for axis in axes.values() if axis.kind is AxisKind.NODE}) > 1:
            raise ValueError(
                f"{other_name} and {self_name} mix homogeneous and heterogeneous graphs."
            )
        empty_axes = [
            name
            for name in axes
            if all(
                name in schema.empty_axes or name not in schema.axis_index_by_name
                for schema in (self, other)
            )
        ]
        tree = merge_trees(self.tree, other.tree)
        conflicting_names = fields.keys() - set(jax.tree.leaves(tree))
        if conflicting_names:
            raise ValueError(
                f"{other_name} and {self_name} hold {min(conflicting_names)} in different "
                "containers."
            )
        return Schema.from_fields(axes.values(), fields.values(), tree, empty_axes, edge_layouts)

    def _can_omit(self, field: Field, field_schema: Schema) -> bool:
        """Returns whether `field`, of `field_schema`, is on an empty axis or a missing type."""
        axes = [
            field_schema.axes[field_schema.axis_index_by_name[name]]
            for name in (field.axis, field.second_axis)
            if name
        ]
        return any(
            axis.name in self.empty_axes
            or (axis.type is not None and axis.name not in self.axis_index_by_name)
            for axis in axes
        )


def check_edge_layouts(edge_layouts: Collection[str], subject: str) -> None:
    """Raises if `[2, 2]` edges were read as `[2, E]`, but other edges of `subject` are `[E, 2]`."""
    if PAIR_LAYOUT in edge_layouts and ASSUMED_LAYOUT in edge_layouts:
        raise ValueError(
            f"{subject} disagree on edge_index: one has shape (E, 2), and the other only (2, 2), "
            "which was read as (2, E). Read the latter with edge_index_layout='[E, 2]', or with "
            "'[2, E]' if that was correct."
        )


def _make_field_spec(field: Field) -> FieldSpec:
    needs_row_type = field.optional and not field.targets
    row_type = (field.dtype, field.shape) if needs_row_type else None
    return FieldSpec(
        field.path, field.axis, field.targets, field.optional, field.second_axis, row_type
    )


def _describe_edges(schema: Schema) -> str:
    if not schema.radii:
        return "stored edges"
    return f"computed edges ({', '.join(sorted(schema.computed_names))} from {schema.radii})"


def _describe_field(field: Field) -> str:
    targets = f" that index {', '.join(field.targets)}" if field.targets else ""
    return f"{field.dtype} rows of shape {field.shape} on {field.axes}{targets}"


def _merge_fields(first: Field, second: Field, first_name: str, second_name: str) -> Field:
    """Returns a field that fits both. Errors call their sources `first_name` and `second_name`."""
    optional = first.optional or second.optional
    if (first.axes, first.targets) == (second.axes, second.targets):
        if first.dtype_is_unknown or second.dtype_is_unknown:
            most_specific = min(
                first, second, key=lambda field: (field.dtype_is_unknown, -len(field.shape))
            )
            return replace(most_specific, optional=optional)
        dtypes = [first.dtype, second.dtype]
        are_promotable = all(dtype.kind not in "mM" and not dtype.names for dtype in dtypes)
        if first.shape == second.shape and (are_promotable or first.dtype == second.dtype):
            return replace(first, dtype=promote_dtypes(dtypes), optional=optional)
    raise ValueError(
        f"{second_name} has {_describe_field(second)} in {second.name}, but there are "
        f"{_describe_field(first)} in {first_name}. Give the field the same row shape, axes and "
        "index targets, and compatible dtypes, in all examples."
    )
