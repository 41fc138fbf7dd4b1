"""Examples in the form that the kernel reads: tables of addresses and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns, Part
from jbatch._src.core.axes import AxisKind
from jbatch._src.core.schema import Field, Schema
from jbatch._src.kernel.program import SOURCE, SourceEncoding
from jbatch._src.packing.plan import Plan

EMPTY_INDICES = np.zeros(0, np.int32)
_EMPTY_STARTS = np.zeros((0, 0), np.int64)


class AddressTable(NamedTuple):
    """The addresses and sizes of validated examples. Addresses do not survive pickling.

    Attributes:
        schema: The schema of the examples.
        owner: An object that keeps the memory at the addresses alive.
        sources: `SOURCE[P, F]`, the address of each field in each part.
        offset_columns: `int64[F]`, each field's column in `starts`.
        part_indices: `int32[G]`, each example's part. If empty, there is a single part or one
            part per example.
        starts: `int64[G, C]`, each example's first rows in its part. If empty, all are 0.
        counts: `int32[G, A]`, each example's size on each axis.
    """

    schema: Schema
    owner: object
    sources: np.ndarray
    offset_columns: np.ndarray
    part_indices: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_columns(cls, columns: Columns) -> AddressTable:
        """Returns the table for the examples in `columns`, without copying their data."""
        fields = columns.schema.fields
        records = [[_make_source(part, field) for field in fields] for part in columns.parts]
        return cls(
            columns.schema,
            columns.parts,
            np.array(records, SOURCE),
            np.array(list(map(columns.get_offset_column, fields)), np.int64),
            EMPTY_INDICES
            if columns.part_indices is None
            else np.ascontiguousarray(columns.part_indices),
            np.ascontiguousarray(columns.starts),
            np.ascontiguousarray(columns.counts),
        )

    @classmethod
    def from_separate_arrays(
        cls, schema: Schema, owner: object, sources: np.ndarray, counts: np.ndarray
    ) -> AddressTable:
        """Returns a table with one part per example, from `SOURCE[G, F]` and `int32[G, A]`."""
        offset_columns = np.zeros(sources.shape[1], np.int64)
        return cls(schema, owner, sources, offset_columns, EMPTY_INDICES, _EMPTY_STARTS, counts)

    @classmethod
    def concatenate(cls, tables: Sequence[AddressTable]) -> AddressTable:
        """Returns one table with the examples of all `tables`, which must share a schema."""
        sources = np.concatenate([table.get_example_sources() for table in tables])
        counts = np.concatenate([table.counts for table in tables])
        owners = [table.owner for table in tables]
        return cls.from_separate_arrays(tables[0].schema, owners, sources, counts)

    def count_nodes(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns `int64[K]`, the node count over all types of each graph at `indices`."""
        node_type_count = sum(axis.kind is AxisKind.NODE for axis in self.schema.axes)
        return self.counts[indices, :node_type_count].sum(axis=1, dtype=np.int64)

    def get_example_sources(self) -> np.ndarray:
        """Returns `SOURCE[G, F]`, the address of each field in each example."""
        example_count = len(self.counts)
        if not len(self.starts):
            return self.sources[:example_count]
        part_indices = self.part_indices if len(self.part_indices) else np.zeros(example_count, int)
        sources = self.sources[part_indices]
        row_items = np.array([np.prod(field.shape) for field in self.schema.fields], np.int64)
        first_rows = self.starts[:, self.offset_columns]
        sources["address"] += first_rows * row_items * sources["item_bytes"]
        example_rows = self.starts[:, [len(self.schema.axes) - 1]]
        sources["presence_address"] += (sources["presence_address"] > 0) * example_rows
        return sources


class GatherInput(NamedTuple):
    """Bins of examples that are ready to gather.

    Attributes:
        table: The addresses and sizes of the examples.
        plan: The bins, as indices into `table`.
        example_ids: `int32[G]`, the id to report for each example. If empty, its index.
    """

    table: AddressTable
    plan: Plan
    example_ids: np.ndarray = EMPTY_INDICES


def get_source_encoding(stored_dtype: np.dtype, field: Field) -> SourceEncoding:
    """Returns the encoding of `field` when stored as `stored_dtype`, its dtype or a narrower."""
    if field.targets or (stored_dtype != field.dtype and stored_dtype.kind == "u"):
        return SourceEncoding.UNSIGNED
    if stored_dtype == field.dtype:
        return SourceEncoding.NATIVE
    return SourceEncoding.SIGNED if stored_dtype.kind == "i" else SourceEncoding.FLOAT32


def _make_source(part: Part, field: Field) -> tuple[int, int, int, int]:
    """Returns the members of the `SOURCE` struct for `field` in `part`."""
    rows = part.data.get(field.name)
    if rows is None:
        return 0, SourceEncoding.ABSENT, 0, 0
    presence = part.present.get(field.name)
    presence_address = 0 if presence is None else presence.ctypes.data
    return rows.ctypes.data, get_source_encoding(rows.dtype, field), rows.itemsize, presence_address
