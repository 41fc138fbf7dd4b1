"""Rewrites Arrow's view, dictionary, run-end and extension types as plain types.

pyarrow's compute functions support those types only in part, and differently in each release.
Its cast from a list view loses elements, so lists are rebuilt from their flattened values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jbatch._src.core.ragged import compute_offsets

if TYPE_CHECKING:
    import pyarrow as pa

# Decoding copies, so a large table is decoded in slices of this many rows.
_SLICE_ROWS = 2**13


def decode_table(table: pa.Table) -> Iterator[pa.Table]:
    """Yields the rows of `table` as consecutive tables that have only plain types."""
    import pyarrow as pa

    if not any(map(_is_encoded, table.schema.types)):
        yield table
        return
    for batch in table.to_batches(_SLICE_ROWS):
        yield pa.table(list(map(decode_array, batch.columns)), names=batch.schema.names)


def get_decoded_type(data_type: pa.DataType) -> pa.DataType:
    """Returns the type that `decode_array` returns for an array of `data_type`."""
    import pyarrow as pa

    return decode_array(pa.nulls(0, data_type)).type if _is_encoded(data_type) else data_type


def get_child_types(data_type: pa.DataType) -> list[pa.DataType]:
    """Returns the types of the fields of a struct, or of the elements of a list or map."""
    return [data_type.field(index).type for index in range(data_type.num_fields)]


def _is_encoded(data_type: pa.DataType) -> bool:
    """Returns whether `decode_array` changes `data_type`, at any depth."""
    import pyarrow as pa

    encoded_classes = (
        pa.BaseExtensionType,
        pa.DictionaryType,
        pa.RunEndEncodedType,
        pa.ListViewType,
        pa.LargeListViewType,
        pa.MapType,
    )
    if isinstance(data_type, encoded_classes) or data_type in (pa.string_view(), pa.binary_view()):
        return True
    return not pa.types.is_union(data_type) and any(map(_is_encoded, get_child_types(data_type)))


def decode_array(array: pa.Array) -> pa.Array:
    """Returns the values of `array` as scalars, lists and structs. A tensor becomes lists."""
    import pyarrow as pa
    import pyarrow.compute as pc

    data_type = array.type
    if not _is_encoded(data_type):
        return array
    if isinstance(data_type, pa.BaseExtensionType):
        return _decode_extension(array)
    if pa.types.is_dictionary(data_type):
        return decode_array(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(data_type):
        positions = np.arange(array.offset, array.offset + len(array))
        run_indices = array.run_ends.to_numpy().searchsorted(positions, side="right")
        return decode_array(array.values).take(run_indices)
    if pa.types.is_string_view(data_type):
        return array.cast(pa.large_string())
    if pa.types.is_binary_view(data_type):
        return array.cast(pa.large_binary())
    is_null = array.is_null()
    if pa.types.is_struct(data_type):
        children = list(map(decode_array, array.flatten()))
        names = [field.name for field in data_type]
        return pa.StructArray.from_arrays(children, names, mask=is_null)
    if pa.types.is_map(data_type):
        array = pa.ListArray.from_arrays(array.offsets, array.values)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    elements = decode_array(array.flatten())
    return pa.LargeListArray.from_arrays(compute_offsets(lengths), elements, mask=is_null)


def _decode_extension(array: pa.ExtensionArray) -> pa.Array:
    """Returns the decoded storage of `array`, with the meaning of Arrow's canonical types."""
    import pyarrow as pa

    data_type = array.type
    storage = decode_array(array.storage)
    if data_type.extension_name == "arrow.bool8":
        return storage.cast(pa.bool_())
    if data_type.extension_name == "arrow.uuid":
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if not isinstance(data_type, pa.FixedShapeTensorType) or len(data_type.shape) < 2:
        return storage
    if data_type.permutation and data_type.permutation != sorted(data_type.permutation):
        raise TypeError(
            f"Cannot read {data_type}, whose dimensions are permuted. Store it in C order."
        )
    shape = data_type.shape
    elements = storage.flatten()
    tensor_count = len(storage) - storage.null_count
    for depth in reversed(range(1, len(shape))):
        offsets = np.arange(tensor_count * math.prod(shape[:depth]) + 1) * shape[depth]
        elements = pa.LargeListArray.from_arrays(offsets, elements)
    lengths = storage.is_valid().to_numpy(zero_copy_only=False) * shape[0]
    return pa.LargeListArray.from_arrays(compute_offsets(lengths), elements, mask=storage.is_null())
