"""Reads the Arrow table of a Hugging Face `Dataset`.

This is the only module that uses private or undocumented names of `datasets`. Each is checked
before use, and has a fallback to the public API that gives the same rows more slowly.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jbatch._src.core.ragged import compute_offsets

if TYPE_CHECKING:
    import pyarrow as pa

# `shuffle`, `select` and `filter` only record row indices, which no public method returns.
_INDICES_ATTRIBUTE = "_indices"
_FALLBACK_BATCH_ROWS = 1024


def is_readable_as_table(dataset: Any) -> bool:
    """Returns whether `dataset` yields the rows of its table with no transform or decoding.

    If this cannot be determined, returns `False`, so that the caller iterates over the rows.
    """
    output_format = dataset.format
    if output_format["type"] == "custom" or output_format["format_kwargs"]:
        return False
    if type(dataset).__getitem__ is not sys.modules["datasets"].Dataset.__getitem__:
        return False
    features_module = sys.modules.get("datasets.features.features")
    require_decoding = getattr(features_module, "require_decoding", None)
    if require_decoding is None:
        return False
    features = dataset.info.features  # `dataset.features` makes a deep copy on each access.
    return not any(require_decoding(features[name]) for name in get_output_columns(dataset))


def get_output_columns(dataset: Any) -> list[str]:
    """Returns the names of the columns that `dataset` yields in its current format."""
    output_format = dataset.format
    if output_format["columns"] is None or output_format["output_all_columns"]:
        return list(dataset.column_names)
    return [name for name in dataset.column_names if name in output_format["columns"]]


def read_dataset(dataset: Any, column_names: list[str], chunk_bytes: int) -> Iterable[pa.Table]:
    """Returns the rows of `dataset` as consecutive tables, in iteration order.

    Args:
        dataset: A `Dataset` for which `is_readable_as_table` is true.
        column_names: The columns to read.
        chunk_bytes: The approximate size of each table that is copied to reorder rows.
    """
    table = getattr(dataset.data, "table", None)
    if table is None or not hasattr(dataset, _INDICES_ATTRIBUTE):
        batches = dataset.with_format("arrow").iter(_FALLBACK_BATCH_ROWS)
        return (batch.select(column_names) for batch in batches)
    table = table.select(column_names)
    index_table = getattr(dataset, _INDICES_ATTRIBUTE)
    if index_table is None:
        return [table]
    return _take_rows(table, index_table.column(0).to_numpy(), chunk_bytes)


def _take_rows(table: pa.Table, row_indices: np.ndarray, chunk_bytes: int) -> Iterator[pa.Table]:
    """Yields the rows of `table` at `row_indices`, in tables of about `chunk_bytes`.

    `Table.take` would first concatenate all record batches in memory, so this indexes each
    record batch separately.
    """
    import pyarrow as pa

    if not len(row_indices):
        return
    row_indices = row_indices.astype(np.int64)
    batches = table.to_batches()
    batch_offsets = compute_offsets(np.array([len(batch) for batch in batches]))
    batch_indices = batch_offsets.searchsorted(row_indices, side="right") - 1
    row_bytes = np.array([batch.nbytes // max(len(batch), 1) + 1 for batch in batches])
    chunk_indices = row_bytes[batch_indices].cumsum() // chunk_bytes
    boundaries = np.diff(chunk_indices).nonzero()[0] + 1
    chunks = zip(
        np.split(row_indices, boundaries), np.split(batch_indices, boundaries), strict=True
    )
    for chunk_rows, chunk_batches in chunks:
        order = chunk_batches.argsort(kind="stable")
        sorted_batches = chunk_batches[order]
        used_batches, group_starts = np.unique(sorted_batches, return_index=True)
        local_rows = np.split(chunk_rows[order] - batch_offsets[sorted_batches], group_starts[1:])
        groups = zip(used_batches, local_rows, strict=True)
        chunk = pa.Table.from_batches([batches[index].take(rows) for index, rows in groups])
        is_in_order = (np.diff(chunk_batches) >= 0).all()
        yield chunk if is_in_order else chunk.take(order.argsort())


def discard_loaded_state(dataset: Any) -> None:
    """Makes later iterations over an `IterableDataset` start at its first example.

    Some versions of `datasets` apply `load_state_dict` to every later iteration.
    """
    dataset._starting_state_dict = None
