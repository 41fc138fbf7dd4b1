"""The mutable fields of an `InFlightBatcher`: their initial values and their updates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns, Part, count_field_rows
from jbatch._src.core.dtypes import cast_losslessly, is_inexact
from jbatch._src.core.radius import CELL, PBC, POSITIONS
from jbatch._src.core.ragged import concatenate_ranges
from jbatch._src.core.schema import Field
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.store import GraphStore

STEP_COUNT = "globals.step_count"
DONE = "globals.done"
FAILED = "globals.failed"
FAILURE_REASON = "globals.failure_reason"
_READ_ONLY_NAMES = (PBC, STEP_COUNT, DONE, FAILED, FAILURE_REASON)
# Edge arrays hold this many batches, so that they are compacted rarely.
_EDGE_ARRAY_BATCHES = 3


def replace_fields(store: GraphStore, rows_by_name: Mapping[str, ArrayLike]) -> GraphStore:
    """Returns `store` with these fields in every structure, even where they were missing."""
    existing_names = rows_by_name.keys() & store.columns.schema.field_by_name.keys()
    return store.with_fields(dict.fromkeys(existing_names)).with_fields(rows_by_name)


def add_state(store: GraphStore, state: Mapping[str, ArrayLike]) -> GraphStore:
    """Returns `store` with a step count of 0, and each row of `state` repeated as a field."""
    row_counts = {"nodes": int(store.sizes["n_node"].sum()), "globals": len(store)}
    rows_by_name = {STEP_COUNT: np.zeros(len(store), np.int32)}
    for name, row in state.items():
        part, _, key = name.partition(".")
        if part not in row_counts or not key:
            raise ValueError(
                f"state has the key {name!r}, but needs a full path: 'nodes.{key or name}' for a "
                f"row per atom, or 'globals.{key or name}' for a row per structure."
            )
        if name in (POSITIONS, CELL, *_READ_ONLY_NAMES):
            raise ValueError(f"state has the key {name!r}, which is reserved. Use another name.")
        rows_by_name[name] = np.asarray(row)[None].repeat(row_counts[part], axis=0)
    return replace_fields(store, rows_by_name)


def make_mutable_columns(columns: Columns, batch_rows: np.ndarray) -> Columns:
    """Returns a writable copy of `columns`, with arrays for the edges that it computes.

    Args:
        columns: Structures with computed edges.
        batch_rows: `int64[A]`, the real rows that a batch holds on each axis.
    """
    schema = columns.schema
    data = {}
    for field in schema.fields:
        if field.radius:
            row_count = _EDGE_ARRAY_BATCHES * batch_rows[schema.axis_index_by_name[field.axis]]
            data[field.name] = np.zeros((row_count, *field.shape), field.dtype)
        else:
            data[field.name] = np.array(columns.get_values(field), order="C")
    present = {field.name: columns.get_presence(field) for field in schema.fields if field.optional}
    stored_fields = tuple(replace(field, radius=None) for field in schema.fields)
    stored_schema = replace(schema, fields=stored_fields)
    return Columns.from_part(stored_schema, Part(data, present), columns.counts.copy())


def get_masked_rows(columns: Columns, name: str) -> np.ndarray:
    """Returns all rows of the field `name`. An optional field's are masked where it is missing."""
    field = columns.schema.field_by_name[name]
    rows = columns.data[name]
    if not field.optional:
        return rows
    mask = np.zeros(rows.shape, bool)
    mask[~columns.get_presence(field).repeat(columns.get_row_counts(field))] = True
    return np.ma.MaskedArray(rows, mask)


def remove_padding(
    name: str, values: ArrayLike, mask: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Returns the rows of `values` where `mask` is true. Each must have `shape`."""
    array = np.asarray(values)
    expected_shape = (*mask.shape, *shape)
    if array.shape != expected_shape:
        raise ValueError(
            f"{name} has shape {array.shape}, but the batch requires {expected_shape}. Pass it "
            "with its padding, as the step returns it."
        )
    rows = array.reshape(mask.size, *shape)
    return rows.compress(mask.ravel(), axis=0)  # Several times as fast as `array[mask]`.


class FieldUpdate(NamedTuple):
    """The new values of one field for the `K` structures of a batch.

    Attributes:
        field: The field to update.
        rows: `[R, ...]`, the new rows without padding, in the field's dtype.
        row_counts: `int[K]`, the rows of each structure.
    """

    field: Field
    rows: np.ndarray
    row_counts: np.ndarray

    def find_invalid(self) -> np.ndarray:
        """Returns the indices of the structures with NaN, or with infinity in their geometry."""
        is_geometry = self.field.name in (POSITIONS, CELL)
        is_invalid = ~np.isfinite(self.rows) if is_geometry else self.rows != self.rows
        invalid_rows = is_invalid.nonzero()[0]
        return self.row_counts.cumsum().searchsorted(invalid_rows, side="right")

    def write_rows(self, columns: Columns, ids: np.ndarray, is_selected: np.ndarray) -> None:
        """Writes the rows of those `int[K]` `ids` for which `bool[K]` `is_selected` is true."""
        selected_ids = ids[is_selected]
        starts = columns.starts[selected_ids, columns.get_offset_column(self.field)]
        row_indices = concatenate_ranges(starts, self.row_counts[is_selected])
        rows = self.rows if is_selected.all() else self.rows[is_selected.repeat(self.row_counts)]
        columns.data[self.field.name][row_indices] = rows
        if self.field.optional:
            columns.parts[0].present[self.field.name][selected_ids] = True


class UpdateReader:
    """Validates the arrays passed to `update_fields`, and removes their padding.

    Args:
        columns: The structures, with computed edges.
    """

    def __init__(self, columns: Columns) -> None:
        self._schema = columns.schema
        self._counts = columns.counts
        self._field_by_key: dict[str, Field] = {}

    def read_updates(
        self, fields: Mapping[str, ArrayLike], batch: Batch, ids: np.ndarray
    ) -> dict[str, FieldUpdate]:
        """Returns the updates by dotted path, for the numpy `batch` of the `int[K]` `ids`."""
        counts = self._counts[ids]
        masks = {}
        updates = {}
        for key, values in fields.items():
            field = self._find_field(key)
            if field.name in updates:
                raise ValueError(f"fields names {field.name} twice. Remove the key {key!r}.")
            if field.axes not in masks:
                masks[field.axes] = batch.mask(field.axes)
            rows = remove_padding(f"fields[{key!r}]", values, masks[field.axes], field.shape)
            row_counts = count_field_rows(field, self._schema, counts)
            updates[field.name] = FieldUpdate(field, _cast_rows(rows, field), row_counts)
        return updates

    def _find_field(self, key: str) -> Field:
        if key not in self._field_by_key:
            try:
                field = self._schema.find_field(key, "update_fields()")
            except ValueError as error:
                raise ValueError(f"{error} Declare a new field in state=.") from None
            if field.radius or field.targets or field.name in _READ_ONLY_NAMES:
                raise ValueError(f"{field.name} is read-only. Remove {key!r} from fields.")
            self._field_by_key[key] = field
        return self._field_by_key[key]


def _cast_rows(rows: np.ndarray, field: Field) -> np.ndarray:
    """Returns `rows` as `field.dtype`. Only a floating-point field may round them."""
    if is_inexact(field.dtype) and rows.dtype.kind != "c":
        with np.errstate(over="ignore"):
            return rows.astype(field.dtype, copy=False)
    result = cast_losslessly(rows, field.dtype)
    if result is None:
        raise ValueError(
            f"{field.name} has dtype {field.dtype}, which cannot hold these {rows.dtype} values. "
            f"Give it an initial value of dtype {rows.dtype}."
        )
    return result
