"""Numbers the nodes of an edge table, and keeps their original ids among a graph's strings.

Strings are saved with a store but never batched, so the ids may have values that JAX cannot hold.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

# The key, in a graph's strings, of the name and the dtype of the field that has the original ids.
_METADATA_KEY = "original_node_ids"
# The ids that are Python objects, by the name that is saved in place of a dtype.
_OBJECT_DECODERS: dict[str, Callable[[str], object]] = {
    "str": str,
    "bytes": bytes.fromhex,
    "Decimal": Decimal,
}


def number_nodes(
    endpoint_columns: Mapping[str, pa.ChunkedArray], node_columns: Mapping[str, pa.ChunkedArray]
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Returns the `N` original ids in node order, and the `int32[E]` senders and receivers.

    Args:
        endpoint_columns: The edge table's source column and target column, by name.
        node_columns: The node table's id column by name. If it is empty, the nodes are the
            distinct endpoints in ascending order.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    for row_name, columns in ("Edge", endpoint_columns), ("Node", node_columns):
        for name, column in columns.items():
            _check_id_column(column, name, row_name)
    sources, targets, *listed_ids = _cast_to_common_type(
        [*endpoint_columns.items(), *node_columns.items()]
    )
    endpoints = pa.chunked_array([*sources.chunks, *targets.chunks], sources.type)
    if listed_ids:
        node_ids = listed_ids[0].combine_chunks()
        first_rows = pc.index_in(node_ids, node_ids).to_numpy()
        is_repeat = first_rows != np.arange(len(node_ids))
        if is_repeat.any():
            row = int(is_repeat.argmax())
            raise ValueError(
                f"Nodes {first_rows[row]} and {row} both have the id {node_ids[row].as_py()!r} in "
                f"the column {next(iter(node_columns))}. Keep one row for each id."
            )
    else:
        node_ids = pc.unique(endpoints).sort()
    indices = pc.index_in(endpoints, node_ids)
    if indices.null_count:
        index = int(indices.is_null().to_numpy().argmax())
        side, row = divmod(index, len(sources))
        raise ValueError(
            f"Edge {row} has {list(endpoint_columns)[side]}={endpoints[index].as_py()!r}, which is "
            f"not in the column {next(iter(node_columns))} of nodes. {indices.null_count:,} "
            "endpoints are unknown in all. Add those nodes, or remove their edges."
        )
    senders, receivers = np.split(indices.to_numpy(), 2)
    return node_ids, senders, receivers


def _check_id_column(column: pa.ChunkedArray, name: str, row_name: str) -> None:
    """Raises unless every row of the column `name` has a scalar. Errors call a row `row_name`."""
    import pyarrow as pa

    if pa.types.is_nested(column.type) or pa.types.is_time(column.type):
        raise TypeError(
            f"The column {name} has type {column.type}, but an id must be one number, string, "
            "date or timestamp. Convert each id to a string."
        )
    is_missing = column.is_null(nan_is_null=True).to_numpy()
    if is_missing.any():
        raise ValueError(
            f"{row_name} {is_missing.argmax()} has a null id in the column {name}. Give that row "
            "an id, or remove it."
        )


def _cast_to_common_type(columns: list[tuple[str, pa.ChunkedArray]]) -> list[pa.ChunkedArray]:
    """Returns the named `columns` in one type, which holds all their values exactly."""
    import pyarrow as pa

    schemas = [pa.schema({"id": column.type}) for _, column in columns]
    with suppress(pa.ArrowException):
        common_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        if pa.types.is_null(common_type):  # The tables have no rows.
            common_type = pa.int64()
        elif pa.types.is_string(common_type):  # The offsets of all ids may exceed 32 bits.
            common_type = pa.large_string()
        with suppress(pa.ArrowInvalid):
            return [column.cast(common_type) for _, column in columns]
        if pa.types.is_integer(common_type):
            return [column.cast(pa.uint64()) for _, column in columns]
    type_names = ", ".join(f"{name} has {column.type}" for name, column in columns)
    raise TypeError(f"The id columns cannot be compared: {type_names}. Cast them to one type.")


def encode_node_ids(node_ids: pa.Array, field_name: str) -> dict[str, Any]:
    """Returns the entries of a graph's strings that hold `node_ids`, under `field_name`."""
    array = node_ids.to_numpy(zero_copy_only=False)
    dtype_name = str(array.dtype)
    values = (array.view(np.int64) if array.dtype.kind in "mM" else array).tolist()
    if array.dtype == object:
        dtype_name = type(values[0]).__name__ if values else "str"
        values = list(map(bytes.hex if dtype_name == "bytes" else str, values))
    return {field_name: values, _METADATA_KEY: {"field": field_name, "dtype": dtype_name}}


def decode_node_ids(strings: Mapping[str, Any]) -> np.ndarray:
    """Returns the ids that `encode_node_ids` put among a graph's `strings`."""
    metadata = strings.get(_METADATA_KEY)
    if metadata is None or metadata["field"] not in strings:
        raise ValueError(
            "The graph has no original node ids. Only GraphStore.from_edge_table keeps them."
        )
    values = strings[metadata["field"]]
    decoder = _OBJECT_DECODERS.get(metadata["dtype"])
    if decoder is not None:
        return np.fromiter(map(decoder, values), object, len(values))
    dtype = np.dtype(metadata["dtype"])
    return np.array(values, np.int64).view(dtype) if dtype.kind in "mM" else np.array(values, dtype)
