"""Converts an Arrow column to the concatenated rows of all examples, without a Python loop."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jbatch._src.columns.strings import StringRecords, Strings
from jbatch._src.core.paths import Path, format_path
from jbatch._src.core.ragged import compute_starts
from jbatch._src.formats.arrow.decoding import get_child_types
from jbatch._src.formats.pyg.edge_index import unflatten_edges, uses_pair_layout
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows, Leaf, LeafCollector

if TYPE_CHECKING:
    import pyarrow as pa

# Strings are scanned in blocks of this size, so that the temporary masks fit in the CPU cache.
_SCAN_BLOCK_BYTES = 2**18
# The only field of a struct column whose cells are JSON, because they have no common Arrow type.
JSON_FIELD = "__jbatch_json__"


class Column:
    """One column of a table, or one field of a struct column.

    Args:
        values: The value in each table row, with the plain types of `decode_array`.
        path: The names of the enclosing structs, then the column's name.
        collector: Formats the ids of table rows for error messages.

    Attributes:
        depth: The number of nested list levels; 0 for scalars.
        value_type: The type of the innermost elements.
    """

    def __init__(self, values: pa.ChunkedArray, path: Path, collector: LeafCollector) -> None:
        self.values = values
        self.path = path
        self._collector = collector
        self.depth = 0
        self.value_type = self.values.type
        while _is_list_type(self.value_type):
            self.depth += 1
            self.value_type = self.value_type.value_type

    def get_struct_fields(self) -> dict[str, Column] | None:
        """Returns the fields of a struct column, else `None`. A null struct has null fields."""
        import pyarrow as pa

        if self.depth or self.is_json or not pa.types.is_struct(self.value_type):
            return None
        return {
            field.name: Column(values, (*self.path, field.name), self._collector)
            for field, values in zip(self.value_type, self.values.flatten(), strict=True)
        }

    @property
    def is_json(self) -> bool:
        """Whether each cell is a JSON document in `JSON_FIELD`."""
        return self.values.type.num_fields == 1 and self.values.type.field(0).name == JSON_FIELD

    @property
    def is_text(self) -> bool:
        """Whether the values are strings, lists of them, or lists of structs that contain one.

        The last are records such as chat messages, which may also have numbers and null fields.
        """
        if self.value_type.num_fields and not self.depth:
            return self.is_json
        return _contains_text(self.value_type)

    @property
    def is_untyped(self) -> bool:
        """Whether the column has Arrow's `null` type."""
        return not self.depth and self.value_type == "null"

    @property
    def has_untyped_lists(self) -> bool:
        """Whether the rows are empty lists, for whose elements Arrow inferred no type."""
        import pyarrow.compute as pc

        is_null_list = self.depth == 1 and self.value_type == "null"
        return is_null_list and pc.max(pc.list_value_length(self.values)).as_py() == 0

    @property
    def is_all_null(self) -> bool:
        """Whether every table row is null."""
        return self.values.null_count == len(self.values)

    def check_no_nulls(self) -> None:
        """Raises `ValueError` if a table row is null."""
        if self.values.null_count:
            example = self._collector.format_example_id(_find_first_null(self.values))
            name = format_path(self.path)
            raise ValueError(
                f"{example} has a null in the column {name}. To allow missing values, pass "
                f"optional=[{name!r}]."
            )

    def read_rows(self) -> ConcatenatedRows:
        """Returns a copy of the numeric values. A scalar has length 1, and a null `ABSENT`."""
        list_lengths, elements = self._flatten_lists()
        row_shape = self._infer_row_shape(list_lengths)
        lengths = list_lengths[0] if list_lengths else np.ones(len(self.values), np.int32)
        if self.values.null_count:
            lengths = np.where(self.values.is_null().to_numpy(), ABSENT, lengths)
        row_count = int(lengths.clip(0).sum())
        rows = self._copy_to_numpy(elements, (row_count, *row_shape))
        return ConcatenatedRows(rows, lengths.tolist(), is_from_scalars=not list_lengths)

    def read_edge_index(self, inferred_layouts: dict[Path, str]) -> ConcatenatedRows:
        """Returns an `edge_index` column as rows of shape `[E, 2]`.

        Args:
            inferred_layouts: By field path, the layout inferred from earlier chunks of the
                dataset. Updated in place.
        """
        name = format_path(self.path)
        list_lengths, elements = self._flatten_lists()
        if len(list_lengths) != 2:
            if len(elements):
                example = self._collector.format_example_id(_find_table_row(0, list_lengths))
                raise ValueError(
                    f"{example} has {self.values.type} in {name}, not lists of shape (2, E) or "
                    "(E, 2)."
                )
            return ConcatenatedRows(np.zeros((0, 2), np.int32), [0] * len(self.values))
        heights, inner_lengths = list_lengths
        is_nonempty = heights > 0
        widths = np.zeros(len(heights), np.int64)
        widths[is_nonempty] = inner_lengths[compute_starts(heights)[is_nonempty]]
        is_ragged = inner_lengths != widths.repeat(heights)
        if is_ragged.any():
            raise self._make_ragged_error(_find_table_row(int(is_ragged.argmax()), [heights]))
        # One int64 per shape, so that a 1-D `np.unique` finds the distinct shapes.
        shape_codes = heights.astype(np.int64) << 32 | widths
        unique_codes = np.unique(shape_codes).tolist()
        shapes: set[tuple[int, ...]] = {divmod(code, 2**32) for code in unique_codes}

        def find_first_row(shape: tuple[int, ...]) -> int:
            return int((shape_codes == shape[0] << 32 | shape[1]).argmax())

        leaf = Leaf(self.path, ())
        are_pairs = uses_pair_layout(
            self._collector, leaf, shapes, find_first_row, inferred_layouts
        )
        endpoints = self._copy_to_numpy(elements, (len(elements),))
        return unflatten_edges(endpoints, heights * widths // 2, are_pairs)

    def to_list(self) -> list[Any]:
        """Returns the value of each table row as a Python object."""
        if self.is_json:
            return [json.loads(cell[JSON_FIELD]) for cell in self.values.to_pylist()]
        if not self.is_text:
            self._flatten_lists()  # Raises for a null inside a list.
        return self.values.to_pylist()

    def _flatten_lists(self) -> tuple[list[np.ndarray], pa.ChunkedArray]:
        """Returns the list lengths at each depth, and the innermost non-null elements."""
        import pyarrow.compute as pc

        list_lengths: list[np.ndarray] = []
        values = self.values if self.depth else self.values.drop_null()
        for _ in range(self.depth):
            lengths = pc.list_value_length(values)
            if values.null_count:
                lengths = lengths.fill_null(0)
            list_lengths.append(lengths.to_numpy())
            values = pc.list_flatten(values)
            if values.null_count:
                row = _find_table_row(_find_first_null(values), list_lengths)
                raise ValueError(
                    f"{self._collector.format_example_id(row)} has a null inside its list in the "
                    f"column {format_path(self.path)}. Only an entire cell can be null. Replace "
                    "the null with a value such as NaN."
                )
        return list_lengths, values

    def _infer_row_shape(self, list_lengths: list[np.ndarray]) -> tuple[int, ...]:
        """Returns the common list length at each depth after the first, or raises if none."""
        row_shape: list[int] = []
        for depth, lengths in enumerate(list_lengths[1:], 1):
            if not len(lengths):
                break
            if lengths.min() != lengths.max():
                outer_lengths = list_lengths[:depth]
                mismatch_index = int((lengths != lengths[0]).argmax())
                row = _find_table_row(mismatch_index, outer_lengths)
                if row == _find_table_row(mismatch_index - 1, outer_lengths):
                    raise self._make_ragged_error(row)
                example = self._collector.format_example_id(row)
                first_example = self._collector.format_example_id(_find_table_row(0, outer_lengths))
                raise ValueError(
                    f"{example} has rows of length {lengths[mismatch_index]} in the column "
                    f"{format_path(self.path)}, but {first_example.lower()} has {lengths[0]}. "
                    "All rows must have the same width."
                )
            row_shape.append(int(lengths[0]))
        return tuple(row_shape)

    def _make_ragged_error(self, row: int) -> ValueError:
        return ValueError(
            f"{self._collector.format_example_id(row)} has lists that differ in length in the "
            f"column {format_path(self.path)}. All rows must have the same width."
        )

    def _copy_to_numpy(self, elements: pa.ChunkedArray, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a new array of `shape` that contains the flat numeric `elements`."""
        import pyarrow as pa

        if self.value_type == "null":  # All lists are empty, so Arrow inferred no type.
            return np.zeros(shape, np.int32)
        predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if not any(predicate(self.value_type) for predicate in predicates):
            name = format_path(self.path)
            raise TypeError(
                f"The column {name} has type {self.values.type}, but must contain numbers or "
                f"strings. Cast it, or exclude it with exclude_keys=[{name!r}]."
            )
        # Always copy: an Arrow buffer may be a mapped file or a numpy array that can be mutated.
        chunks = elements.chunks or [pa.array([], self.value_type)]
        views = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
        rows = np.empty(shape, views[0].dtype)
        np.concatenate(views, out=rows.reshape(-1))
        return rows


def _contains_text(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is a string or binary type, or has one at any depth."""
    if data_type.num_fields:
        return any(map(_contains_text, get_child_types(data_type)))
    return "string" in str(data_type) or "binary" in str(data_type)


def _is_list_type(data_type: pa.DataType) -> bool:
    import pyarrow as pa

    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _find_first_null(values: pa.ChunkedArray) -> int:
    return int(values.is_null().to_numpy().argmax())


def _find_table_row(index: int, list_lengths: list[np.ndarray]) -> int:
    """Returns the table row that contains a nested element.

    Args:
        index: The element's index after flattening all levels in `list_lengths`.
        list_lengths: The list lengths at each depth, outermost first.
    """
    for lengths in reversed(list_lengths):
        index = int(lengths.cumsum().searchsorted(index, side="right"))
    return index


def make_string_records(columns: Mapping[str, Column]) -> StringRecords:
    """Returns one JSON object per table row, from text `columns` keyed by dotted path."""
    import pyarrow as pa

    if any(
        column.values.null_count or column.values.type not in (pa.string(), pa.large_string())
        for column in columns.values()
    ):
        rows = zip(*(column.to_list() for column in columns.values()), strict=True)
        return Strings.encode(dict(zip(columns, row, strict=True)) for row in rows)
    # `concat_arrays` copies, which is required because an Arrow buffer may be a mapped file.
    arrays = {
        name: pa.concat_arrays(column.values.cast(pa.large_string()).chunks)
        for name, column in columns.items()
    }
    return _LazyStringRecords(arrays)


@dataclass(eq=False)
class _LazyStringRecords:
    """`StringRecords` that are encoded as JSON when first read or saved. Batching does neither."""

    columns: Mapping[str, pa.LargeStringArray]

    @cached_property
    def _strings(self) -> Strings:
        import pyarrow as pa
        import pyarrow.compute as pc

        # Creating a Python string per row would take longer than reading all of its tokens.
        make_scalar = partial(pa.scalar, type=pa.large_string())
        segments: list[pa.Scalar | pa.Array] = []
        for name, column in self.columns.items():
            prefix = '",' if segments else "{"
            segments += [make_scalar(f'{prefix}{json.dumps(name)}:"'), _escape_json(column)]
        records = pc.binary_join_element_wise(*segments, make_scalar('"}'), make_scalar(""))
        return Strings(*_get_bytes_and_offsets(records))

    def __getitem__(self, row: int) -> bytes:
        return self._strings[row]


def _get_bytes_and_offsets(strings: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the concatenated `uint8` bytes of `strings`, and their zero-based `int64` offsets."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset :][: len(strings) + 1]
    data = np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]]
    return data, offsets - offsets[0]


def _escape_json(strings: pa.LargeStringArray) -> pa.LargeStringArray:
    """Escapes `strings` for use inside JSON string literals. Non-ASCII UTF-8 needs no escape."""
    import pyarrow.compute as pc

    data, _ = _get_bytes_and_offsets(strings)
    needs_escape = np.zeros(256, bool)
    for block in np.split(data, range(_SCAN_BLOCK_BYTES, len(data), _SCAN_BLOCK_BYTES)):
        is_special = (block < ord(" ")) | (block == ord('"')) | (block == ord("\\"))
        needs_escape[block[is_special]] = True
    # Descending order escapes the backslash first, so that later escapes are not escaped again.
    for character in map(chr, needs_escape.nonzero()[0][::-1]):
        strings = pc.replace_substring(strings, character, json.dumps(character)[1:-1])
    return strings
