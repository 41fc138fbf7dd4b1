"""Ragged columns: one array per field for many examples, with each example's row range."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jbatch._src.columns.origin import Origin, find_invalid_index
from jbatch._src.columns.strings import StringRecords, decode_record
from jbatch._src.core.dtypes import INDEX_DTYPE, get_device_range, is_wide_integer
from jbatch._src.core.radius import GEOMETRY_SHAPES, get_edge_paths
from jbatch._src.core.ragged import compute_starts, make_range_index, take_ranges
from jbatch._src.core.schema import Field, Schema
from jbatch._src.radius.search import Edges, Structures, write_edges

SHIFT_DTYPE = np.dtype(np.int8)
NARROW_DTYPES = (np.dtype(np.uint8), np.dtype(np.uint16), SHIFT_DTYPE)
ExampleIds = Sequence[int] | np.ndarray


class ReservedSizes(np.ndarray):
    """The sizes along an indexed axis, on which samplers must reserve one padding row.

    The flag is an attribute of the array, so it survives copying or subsetting a dict of sizes.
    """

    reserved = True

    def __array_wrap__(self, array: np.ndarray, *_: object) -> np.ndarray:  # type: ignore[override]  # numpy's stub names parameters that are unused here.
        return array.view(ReservedSizes) if array.ndim else array[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def count_field_rows(field: Field, schema: Schema, counts: np.ndarray) -> np.ndarray:
    """Returns `int[G]`, each example's row count in `field`, from `int32[G, A]` axis sizes."""
    row_counts = counts[:, schema.axis_index_by_name[field.axis]]
    if not field.second_axis:
        return row_counts
    return row_counts.astype(np.int64) * counts[:, schema.axis_index_by_name[field.second_axis]]


def get_sizes_by_axis(schema: Schema, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a read-only `int32[G]` view of `int32[G, A]` counts for each ragged axis."""
    counts = counts.view()
    counts.flags.writeable = False
    indexed_axes = {
        target for field in schema.fields if not field.is_endpoint for target in field.targets
    }
    return {
        axis.name: sizes.view(ReservedSizes) if axis.name in indexed_axes else sizes
        for axis, sizes in zip(schema.axes[:-1], counts.T, strict=False)
    }


@dataclass(frozen=True, eq=False)
class Part:
    """The arrays that back a group of examples.

    `present` and `strings` are indexed by an example's start row on the example axis.

    Attributes:
        data: A C-contiguous array per field name, in a dtype that `can_widen` accepts. Indices are
            non-negative and local to their example. A field without an entry is missing from every
            example, unless it has a `radius`.
        present: For each optional field that only some examples have, a boolean per example. An
            example that is missing the field still has its rows, filled with zeros.
        strings: The string fields, or `None` if there are none.
        ranges: A cache of the minimum and maximum of integer fields.
        origin: The saved store that the arrays were opened from, or `None`.
    """

    data: dict[str, np.ndarray]
    present: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    strings: StringRecords | None = None
    ranges: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None

    def get_value_range(self, name: str) -> tuple[int, int]:
        """Returns a lower and an upper bound on the values of the integer field `name`."""
        if name not in self.ranges:
            values = self.data[name]
            self.ranges[name] = (int(values.min(initial=0)), int(values.max(initial=0)))
        return self.ranges[name]


def can_widen(stored_dtype: np.dtype, field: Field) -> bool:
    """Returns whether the gather kernel converts `stored_dtype` to `field.dtype` as it copies."""
    if stored_dtype.kind in "iu" and field.dtype.kind in "iu":
        return bool(field.targets) or np.can_cast(stored_dtype, field.dtype)
    return stored_dtype == field.dtype or (stored_dtype == np.float32 and field.dtype == np.float64)


def is_shift(field: Field) -> bool:
    """Returns whether `field` holds the periodic images of edges, which are small and signed."""
    return not field.targets and field.path == get_edge_paths(field.axis)[-1]


def narrow_values(values: np.ndarray, field: Field) -> np.ndarray:
    """Returns indices and int32 features in the smallest dtype, so a gather reads fewer bytes."""
    # A feature array that is a view is memory-mapped, and must not be loaded.
    if not (field.targets or (values.dtype == INDEX_DTYPE and values.base is None)):
        return values
    if is_shift(field):
        fits_byte = values.min(initial=0) >= -(2**7) and values.max(initial=0) < 2**7
        return values.astype(SHIFT_DTYPE) if fits_byte else values
    maximum = int(values.view(f"u{values.itemsize}").max(initial=0))
    dtype = np.min_scalar_type(maximum) if maximum < 2**16 else INDEX_DTYPE
    return values.astype(dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Columns:
    """The data of `G` examples. Subsetting and slicing change the index tables, never the parts.

    Attributes:
        schema: The `A` axes and the fields.
        parts: The backing arrays.
        starts: `int64[G, C]`, each example's first row in its part, for each of `C` offset
            columns. The first `A` offset columns belong to the axes.
        counts: `int32[G, A]`, each example's row count on each axis. The gather kernel relies on
            every row range being within the bounds of its part's arrays.
        part_indices: `int32[G]`, each example's index in `parts`, or `None` for a single part.
        offset_columns: The column of `starts` for each field that does not use that of its axis:
            a pair field, or a field that was added later and so has a different row order.
    """

    schema: Schema
    parts: tuple[Part, ...]
    starts: np.ndarray
    counts: np.ndarray
    part_indices: np.ndarray | None = None
    offset_columns: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_part(cls, schema: Schema, part: Part, counts: np.ndarray) -> Columns:
        """Returns the columns of examples stored consecutively in `part`, sized by `counts`."""
        pair_counts = {
            field.name: count_field_rows(field, schema, counts) for field in schema.pair_fields
        }
        offset_columns = {name: column for column, name in enumerate(pair_counts, len(schema.axes))}
        row_counts = np.column_stack([counts, *pair_counts.values()]) if pair_counts else counts
        return cls(schema, (part,), compute_starts(row_counts), counts, None, offset_columns)

    @classmethod
    def create_empty(cls, schema: Schema) -> Columns:
        """Returns columns with `schema` and no examples."""
        return cls.from_part(schema, Part({}), np.zeros((0, len(schema.axes)), np.int32))

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def data(self) -> dict[str, np.ndarray]:
        """The arrays by field name. There must be exactly one part."""
        (part,) = self.parts
        return part.data

    @property
    def sizes(self) -> dict[str, np.ndarray]:
        """A read-only `int32[G]` of example sizes for each ragged axis."""
        return get_sizes_by_axis(self.schema, self.counts)

    def take(self, ids: np.ndarray | slice) -> Columns:
        """Returns the examples that `ids` selects, sharing the parts."""
        part_indices = None if self.part_indices is None else self.part_indices[ids]
        return replace(
            self, starts=self.starts[ids], counts=self.counts[ids], part_indices=part_indices
        )

    def slice_rows(self, axis: str, offsets: np.ndarray, counts: np.ndarray) -> Columns:
        """Returns columns in which each example is restricted to a row range, sharing the parts.

        Args:
            axis: The name of the axis to slice.
            offsets: `int[G]`, the number of leading rows to skip in each example.
            counts: `int[G]`, the number of rows to keep in each example.
        """
        axis_index = self.schema.axis_index_by_name[axis]
        field_columns = {
            self.get_offset_column(field) for field in self.schema.fields if field.axis == axis
        }
        sliced_starts = self.starts.copy()
        sliced_starts[:, sorted({axis_index, *field_columns})] += offsets[:, None]
        sliced_counts = self.counts.copy()
        sliced_counts[:, axis_index] = counts
        return replace(self, starts=sliced_starts, counts=sliced_counts)

    def narrow_dtypes(self) -> Columns:
        """Applies `narrow_values` in place and returns `self`. The part must not be shared."""
        for name, values in self.data.items():
            self.data[name] = narrow_values(values, self.schema.field_by_name[name])
        return self

    def get_offset_column(self, field: Field) -> int:
        """Returns the index of the column of `starts` that locates the rows of `field`."""
        return self.offset_columns.get(field.name, self.schema.axis_index_by_name[field.axis])

    def get_row_counts(self, field: Field) -> np.ndarray:
        """Returns `int[G]`, each example's row count in `field`."""
        return count_field_rows(field, self.schema, self.counts)

    def _group_by_part(self) -> Iterator[tuple[Part, np.ndarray | slice]]:
        """Yields each part that is in use, with the ids of its examples."""
        if self.part_indices is None:
            yield self.parts[0], slice(None)
        elif len(self):
            order = self.part_indices.argsort(kind="stable")
            boundaries = np.diff(self.part_indices[order]).nonzero()[0] + 1
            for ids in np.split(order, boundaries):
                yield self.parts[self.part_indices[ids[0]]], ids

    def get_stored_values(self, field: Field) -> np.ndarray:
        """Returns all rows of `field`, in its dtype or a narrower one. Missing rows are zeros."""
        if field.radius:
            return getattr(self.compute_edges(field.axis), field.path[-1])
        values = self._read_rows(field)
        if field.targets and any(part.origin for part in self.parts):
            self._check_index_field(field, values, None)
        return values

    def check_indices(self, example_ids: ExampleIds) -> None:
        """Raises `ValueError` if an index is outside its example, named by `example_ids`."""
        for field in self.schema.fields:
            if field.targets and not field.radius:
                self._check_index_field(field, self._read_rows(field), example_ids)

    def _check_index_field(
        self, field: Field, values: np.ndarray, example_ids: ExampleIds | None
    ) -> None:
        """Checks `values`, all rows of `field`. Without `example_ids`, an error gives no id."""
        invalid = find_invalid_index(
            field, values, self.get_row_counts(field), self.sizes, self.get_presence(field)
        )
        if invalid is None:
            return
        index = invalid.example_index
        type_name = self.schema.example_type_name
        subject = f"A {type_name.lower()}"
        if example_ids is not None:
            subject = f"{type_name} {example_ids[index]}"
        part = self.parts[0 if self.part_indices is None else self.part_indices[index]]
        raise invalid.make_error(subject, field, part.origin)

    def _read_rows(self, field: Field) -> np.ndarray:
        """Implements `get_stored_values`, without checking indices."""
        starts = self.starts[:, self.get_offset_column(field)]
        counts = self.get_row_counts(field)
        if self.part_indices is None and field.name in self.data:
            return take_ranges(self.data[field.name], starts, counts)
        values = np.zeros((counts.sum(), *field.shape), field.dtype)
        output_starts = compute_starts(counts)
        for part, ids in self._group_by_part():
            if field.name in part.data:
                rows = take_ranges(part.data[field.name], starts[ids], counts[ids])
                values[make_range_index(output_starts[ids], counts[ids])] = rows
        return values

    def get_values(self, field: Field) -> np.ndarray:
        """Returns all rows of `field` as `field.dtype`. The result may be a view of a part."""
        return self.get_stored_values(field).astype(field.dtype, copy=False)

    def get_structures(self) -> Structures:
        """Returns the geometry of the examples, which must be atomic structures."""
        fields = map(self.schema.field_by_name.__getitem__, GEOMETRY_SHAPES)
        positions, cell, pbc = map(self.get_stored_values, fields)
        return Structures(positions, self.sizes["n_node"], cell, pbc)

    def compute_edges(self, axis: str) -> Edges:
        """Returns the edges on `axis`, one of `schema.radii`, with endpoints local to examples."""
        edges = Edges.allocate(self.sizes[axis])
        write_edges(self.get_structures(), *self.schema.radii[axis], edges, adds_offsets=False)
        return edges

    def get_presence(self, field: Field) -> np.ndarray:
        """Returns `bool[G]`, whether each example has `field`."""
        is_present = np.ones(len(self), bool)
        if not field.optional:
            return is_present
        example_rows = self.starts[:, len(self.schema.axes) - 1]
        for part, ids in self._group_by_part():
            mask = part.present.get(field.name)
            is_present[ids] = field.name in part.data if mask is None else mask[example_rows[ids]]
        return is_present

    @property
    def has_strings(self) -> bool:
        """Whether any part has string fields."""
        return any(part.strings is not None for part in self.parts)

    def get_string_record(self, index: int) -> bytes:
        """Returns the string fields of example `index` as encoded JSON, or `b""` if it has none."""
        strings = self.parts[0 if self.part_indices is None else self.part_indices[index]].strings
        return b"" if strings is None else strings[self.starts[index, len(self.schema.axes) - 1]]

    def decode_strings(self) -> list[dict[str, Any]]:
        """Returns the string fields of each example, by dotted path."""
        return [decode_record(self.get_string_record(index)) for index in range(len(self))]

    def check_device_values(self, example_ids: ExampleIds | None = None) -> None:
        """Raises `ValueError` if an integer would wrap around under JAX's current x64 setting.

        It also raises for dates and durations, which are 64-bit integers that JAX rejects.

        Args:
            example_ids: The id of each example in error messages. Defaults to its index.
        """
        for field in self.schema.fields:
            if field.dtype.kind in "mM":
                raise ValueError(
                    f"{field.name} has dtype {field.dtype}, which JAX does not support. Convert it "
                    "to numbers, as in (values - values.min()) / np.timedelta64(1, 'D') for days, "
                    "or remove the field."
                )
            if not is_wide_integer(field.dtype):
                continue
            minimum, maximum = get_device_range(field.dtype)
            value_ranges = [
                part.get_value_range(field.name) for part in self.parts if field.name in part.data
            ]
            # The ranges cover entire parts, so the values of a subset may still be within bounds.
            if any(low < minimum or high > maximum for low, high in value_ranges):
                self._check_value_bounds(field, minimum, maximum, example_ids)

    def _check_value_bounds(
        self, field: Field, minimum: int, maximum: int, example_ids: ExampleIds | None
    ) -> None:
        values = self.get_values(field)
        out_of_bounds = np.argwhere((values < minimum) | (values > maximum))
        if len(out_of_bounds):
            position = tuple(out_of_bounds[0])
            index = int(self.get_row_counts(field).cumsum().searchsorted(position[0], side="right"))
            example_id = index if example_ids is None else example_ids[index]
            raise ValueError(
                f"{self.schema.example_type_name} {example_id} has the value {values[position]} "
                f"in {field.name}, which JAX would wrap to 32 bits. Enable jax_enable_x64, or "
                "renumber or remove the field."
            )
