"""Extracts single examples from columns, annotated with their field specs.

An example must be a plain `GraphsTuple`, or JAX would treat it as a different pytree structure. The
field specs are therefore attached to the class of its size arrays and of the fields they describe.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, ClassVar

import jax
import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.origin import view_target_columns
from jbatch._src.core.radius import GEOMETRY_SHAPES
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Field, FieldSpec
from jbatch._src.radius.search import Edges, Structures, write_edges

_CHUNK_LENGTH = 256
_MIN_CHUNK_LENGTH = 24
_MAX_MEAN_EXAMPLE_BYTES = 2**13

# `(rows, offset_column, count_index, dtype, presence_mask)`: how to extract one leaf of any example
# in a part. `rows` is `None` for a size leaf, `dtype` if no cast is needed, and `presence_mask` if
# every example has the field. A plain tuple unpacks faster than a named one.
_LeafAccessor = tuple[np.ndarray | None, int, int, np.dtype | None, np.ndarray | None]


class AnnotatedArray(np.ndarray):
    """An array that carries the field specs of its example. Ufuncs on it return plain arrays.

    Attributes:
        field_specs: The specs of the entire example.
        field_spec: The spec of this array, or `None` if it has none.
    """

    field_specs: ClassVar[tuple[FieldSpec, ...]] = ()
    field_spec: ClassVar[FieldSpec | None] = None

    def __array_wrap__(self, array: np.ndarray, *_: object) -> np.ndarray:  # type: ignore[override]  # numpy's stub names parameters that are unused here.
        return np.asarray(array) if array.ndim else array[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return annotate_array, (np.asarray(self), self.field_specs, self.field_spec)


@cache
def _make_annotated_class(
    field_specs: tuple[FieldSpec, ...], field_spec: FieldSpec | None
) -> type[AnnotatedArray]:
    # With one class per annotation, the kernel can compare annotations by comparing types.
    attributes = {"field_specs": field_specs, "field_spec": field_spec}
    return type("AnnotatedArray", (AnnotatedArray,), attributes)


def annotate_array(
    array: np.ndarray, field_specs: tuple[FieldSpec, ...], field_spec: FieldSpec | None = None
) -> np.ndarray:
    """Returns an `AnnotatedArray` view of `array`, or `array` itself if `field_specs` is empty.

    Args:
        array: A size array or a field of an example.
        field_specs: The specs of the entire example.
        field_spec: The spec of `array`, if it is a field.
    """
    return array.view(_make_annotated_class(field_specs, field_spec)) if field_specs else array


def find_annotated_classes(values: Iterable[Any]) -> list[type[AnnotatedArray]]:
    """Returns the distinct `AnnotatedArray` subclasses among the types of `values`."""
    return [cls for cls in set(map(type, values)) if issubclass(cls, AnnotatedArray)]


class _IndexChecker:
    """Checks the indices of single examples of `columns` that were opened from disk."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        # By part, `(indices, offset_column, axis_index, target_index)` for each field and target.
        self._checks_by_part: dict[int, list[tuple[np.ndarray, int, int, int]]] = {}

    def _build_checks(self, part_index: int) -> list[tuple[np.ndarray, int, int, int]]:
        columns = self._columns
        axis_index_by_name = columns.schema.axis_index_by_name
        data = columns.parts[part_index].data
        checks = []
        for field in columns.schema.fields:
            if not field.targets or field.name not in data:
                continue
            offset_column = columns.get_offset_column(field)
            axis_index = axis_index_by_name[field.axis]
            views = view_target_columns(data[field.name], field)
            for indices, target in zip(views, field.targets, strict=True):
                checks.append((indices, offset_column, axis_index, axis_index_by_name[target]))
        return checks

    def check_example(
        self, index: int, part_index: int, starts: list[int], counts: list[int]
    ) -> None:
        """Raises `ValueError` if example `index`, at `starts` and `counts`, is corrupt."""
        if part_index not in self._checks_by_part:
            self._checks_by_part[part_index] = self._build_checks(part_index)
        for indices, offset_column, axis_index, target_index in self._checks_by_part[part_index]:
            start = starts[offset_column]
            rows = indices[start : start + counts[axis_index]]
            # Unlike `max`, `argmax` avoids the fixed cost of a ufunc reduction.
            if rows.size and rows.item(rows.argmax()) >= counts[target_index]:
                self._columns.take(np.array([index])).check_indices([index])


class ExampleViews:
    """The examples of `columns`, as pytrees of arrays through which the columns cannot be changed.

    A missing optional field is `None`.
    """

    def __init__(self, columns: Columns) -> None:
        schema = columns.schema
        self._columns = columns
        self._example_axis_index = len(schema.axes) - 1
        self._treedef: Any
        self._leaf_names, self._treedef = jax.tree.flatten(schema.tree)
        self._sizes = annotate_array(columns.counts, schema.field_specs)
        # The leaf index and both axis indices of each pair field.
        self._pair_leaves = [
            (
                self._leaf_names.index(field.name),
                *(schema.axis_index_by_name[name] for name in field.axes),
            )
            for field in schema.pair_fields
        ]
        is_saved = any(part.origin for part in columns.parts)
        self._index_checker = _IndexChecker(columns) if is_saved else None
        self._accessors_by_part: dict[int, list[_LeafAccessor]] = {}

    def _build_accessors(self, part_index: int) -> list[_LeafAccessor]:
        """Returns and caches an accessor per leaf, for the examples of one part."""
        columns = self._columns
        schema = columns.schema
        part = columns.parts[part_index]
        count_indices = {
            field.name: schema.axis_index_by_name[field.axis] for field in schema.fields
        }
        # `__getitem__` appends an example's pair counts to its axis sizes.
        for count_index, pair_field in enumerate(schema.pair_fields, len(schema.axes)):
            count_indices[pair_field.name] = count_index
        accessors: list[_LeafAccessor] = []
        for name in self._leaf_names:
            field = schema.field_by_name.get(name)
            if field is None:
                accessors.append((None, 0, schema.axis_index_by_name[name], None, None))
                continue
            rows = part.data.get(name)
            presence_mask = part.present.get(name)
            if rows is None:
                rows = np.zeros((0, *field.shape), field.dtype)
                presence_mask = np.broadcast_to(False, 2**62) if field.optional else None
            rows = rows.view()
            rows.flags.writeable = False
            rows = self._annotate_rows(rows, field)
            dtype = None if rows.dtype == field.dtype else field.dtype
            offset_column = columns.get_offset_column(field)
            accessors.append((rows, offset_column, count_indices[name], dtype, presence_mask))
        self._accessors_by_part[part_index] = accessors
        return accessors

    def _annotate_rows(self, rows: np.ndarray, field: Field) -> np.ndarray:
        schema = self._columns.schema
        spec = next((spec for spec in schema.field_specs if spec.path == field.path), None)
        # A sequence has no size arrays, and may be missing every field that has a spec.
        if spec is not None or len(self._leaf_names) == len(schema.fields):
            return annotate_array(rows, schema.field_specs, spec)
        return rows

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, index: int) -> Any:
        columns = self._columns
        part_index = 0 if columns.part_indices is None else columns.part_indices.item(index)
        accessors = self._accessors_by_part.get(part_index) or self._build_accessors(part_index)
        starts = columns.starts[index].tolist()
        sizes = self._sizes[index].copy()
        counts = sizes.tolist()
        if self._index_checker is not None:
            self._index_checker.check_example(index, part_index, starts, counts)
        for _, first_axis, second_axis in self._pair_leaves:
            counts.append(counts[first_axis] * counts[second_axis])
        leaves = []
        for rows, offset_column, count_index, dtype, presence_mask in accessors:
            if rows is None:
                leaves.append(sizes[count_index : count_index + 1])
            elif presence_mask is None or presence_mask[starts[self._example_axis_index]]:
                start = starts[offset_column]
                leaf = rows[start : start + counts[count_index]]
                leaves.append(leaf if dtype is None else leaf.astype(dtype))
            else:
                leaves.append(None)
        for leaf_index, first_axis, second_axis in self._pair_leaves:
            flat_leaf = leaves[leaf_index]
            if flat_leaf is not None:
                shape = (counts[first_axis], counts[second_axis], *flat_leaf.shape[1:])
                leaves[leaf_index] = flat_leaf.reshape(shape)
        if columns.schema.radii:
            self._compute_edges(index, leaves, sizes)
        return self._treedef.unflatten(leaves)

    def _compute_edges(self, index: int, leaves: list[Any], sizes: np.ndarray) -> None:
        """Replaces the placeholders for computed edges in `leaves`, those of example `index`."""
        schema = self._columns.schema
        positions, cell, pbc = (leaves[self._leaf_names.index(name)] for name in GEOMETRY_SHAPES)
        structure = Structures(positions, np.array([len(positions)]), cell, pbc, [index])
        edges_by_axis = {}
        for axis, radius in schema.radii.items():
            edges_by_axis[axis] = Edges.allocate(np.array([sizes[schema.axis_index_by_name[axis]]]))
            write_edges(structure, *radius, edges_by_axis[axis], adds_offsets=False)
        spec_by_path = {spec.path: spec for spec in schema.field_specs}
        for field in map(schema.field_by_name.__getitem__, schema.computed_names):
            rows = getattr(edges_by_axis[field.axis], field.path[-1])
            rows.flags.writeable = False
            if field.path in spec_by_path:
                rows = annotate_array(rows, schema.field_specs, spec_by_path[field.path])
            leaves[self._leaf_names.index(field.name)] = rows

    def iterate(self, ids: np.ndarray) -> Iterator[Any]:
        """Yields the examples at `ids`. Small ones are views of a chunk that is gathered at once.

        That replaces a cast and several Python operations for each leaf by one slice; see
        benchmarks/editing.py.
        """
        for start in range(0, len(ids), _CHUNK_LENGTH):
            chunk_ids = ids[start : start + _CHUNK_LENGTH]
            chunk = self._columns.take(chunk_ids)
            if _is_worth_gathering(chunk):
                if self._index_checker is not None:
                    chunk.check_indices(chunk_ids)
                slices_by_axis = {axis: _make_slices(sizes) for axis, sizes in chunk.sizes.items()}
                leaves = [
                    self._iterate_leaf(chunk, name, slices_by_axis) for name in self._leaf_names
                ]
                yield from map(self._treedef.unflatten, zip(*leaves, strict=True))
            else:
                yield from map(self.__getitem__, chunk_ids.tolist())

    def _iterate_leaf(
        self, chunk: Columns, name: str, slices_by_axis: dict[str, list[slice]]
    ) -> Iterator[np.ndarray | None]:
        """Returns the leaf `name` of each example of `chunk`, given their rows on ragged axes."""
        schema = chunk.schema
        field = schema.field_by_name.get(name)
        if field is None:
            sizes = chunk.counts[:, [schema.axis_index_by_name[name]]]
            return iter(annotate_array(sizes, schema.field_specs))
        # As in `__getitem__`, exactly the fields that need a cast are writable copies.
        needs_cast = any(
            name in part.data and part.data[name].dtype != field.dtype for part in chunk.parts
        )
        rows = chunk.get_stored_values(field).astype(field.dtype, copy=needs_cast).view()
        rows.flags.writeable = needs_cast
        rows = self._annotate_rows(rows, field)
        slices = slices_by_axis.get(field.axis)
        leaves = iter(rows[:, None]) if slices is None else map(rows.__getitem__, slices)
        if not field.optional:
            return leaves
        presence = chunk.get_presence(field).tolist()
        return (
            leaf if is_present else None for leaf, is_present in zip(leaves, presence, strict=True)
        )


def _make_slices(sizes: np.ndarray) -> list[slice]:
    offsets = compute_offsets(np.asarray(sizes)).tolist()
    return list(map(slice, offsets, offsets[1:]))


def _is_worth_gathering(chunk: Columns) -> bool:
    """Returns whether one copy of `chunk` costs less than extracting each of its examples."""
    schema = chunk.schema
    if len(chunk) < _MIN_CHUNK_LENGTH or schema.pair_fields or schema.radii or not schema.fields:
        return False
    chunk_bytes = sum(
        int(chunk.get_row_counts(field).sum()) * math.prod(field.shape) * field.dtype.itemsize
        for field in schema.fields
    )
    return chunk_bytes <= _MAX_MEAN_EXAMPLE_BYTES * len(chunk)
