"""Builds PyG `Batch` objects from any source of concatenated attributes.

At the size of one batch, the overhead of a numpy or torch call exceeds the cost of its copy.
A source may therefore contain a block of several batches, which is offset at once and then split.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch_geometric.data import Batch, HeteroData

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.formats.pyg.internals import (
    get_attribute_dict,
    make_empty_batch,
    open_batch_store,
    set_explicit_node_counts,
)
from jbatch.torch.offsets import ConcatenatedAttribute, StoreKey, add_offsets, compute_increments

Column = ConcatenatedAttribute | dict[Any, "Column"] | list["Column"]
_Outputs = Sequence[Sequence[Any]]  # Indexed by output, then by batch.


class StoreColumns(NamedTuple):
    """The concatenated attributes of one storage.

    Attributes:
        key: The node type or edge type, or `None` for the graph-level storage.
        columns: The attributes by name. A column may be a nested dict or list.
        has_node_counts: Whether the storage has nodes and PyG can infer their count.
        has_explicit_node_counts: Whether the graphs set `num_nodes`.
    """

    key: StoreKey
    columns: dict[str, Column]
    has_node_counts: bool
    has_explicit_node_counts: bool


class GraphSource(Protocol):
    """The `G` graphs of one or more batches, all of class `graph_class`."""

    graph_class: type

    def iterate_stores(self, ignored_keys: Collection[str]) -> Iterator[StoreColumns]:
        """Yields each storage, without the attributes in `ignored_keys`."""

    def get_node_counts(self, key: StoreKey) -> np.ndarray:
        """Returns `int64[G]`, each graph's number of nodes of type `key`."""


def build_batches(
    source: GraphSource,
    batch_sizes: list[int],
    follow_batch: Collection[str] | None,
    exclude_keys: Collection[str] | None,
) -> list[Batch]:
    """Returns the graphs of `source` as consecutive batches.

    Args:
        source: The graphs.
        batch_sizes: The number of graphs in each batch.
        follow_batch: Keys `k` for which to add `k_batch` and `k_ptr`.
        exclude_keys: Keys to omit.
    """
    block = _BatchBlock(source, batch_sizes)
    excluded = set(exclude_keys or ())
    batches = [make_empty_batch(source.graph_class, size) for size in batch_sizes]
    stores = source.iterate_stores({"ptr", "num_nodes", *excluded})
    for key, columns, has_node_counts, has_explicit_node_counts in stores:
        values: dict[str, Sequence[Any]] = {}
        slices = {}
        increments = {}
        block.store_key = key
        for name, column in columns.items():
            values[name], slices[name], increments[name] = block.map_column(
                column, block.offset_and_split, 3
            )
            if follow_batch and name in follow_batch:
                values[f"{name}_batch"], values[f"{name}_ptr"] = block.map_column(
                    column, block.make_follow_vectors, 2
                )
        explicit_counts: Sequence[list[int]] = ()
        if has_node_counts:
            node_counts = source.get_node_counts(key)
            if has_explicit_node_counts and "num_nodes" not in excluded:
                explicit_counts = block.split_list(node_counts.tolist())
                values["num_nodes"] = list(map(sum, explicit_counts))
            values["batch"], values["ptr"] = block.make_batch_vectors(node_counts)
        for index, batch in enumerate(batches):
            store, batch_slices, batch_increments = open_batch_store(batch, key)
            # Skipping the setter is safe, since a new storage has no caches to invalidate.
            attributes = get_attribute_dict(store)
            for name in values:
                attributes[name] = values[name][index]
            for name in slices:
                batch_slices[name] = slices[name][index]
                batch_increments[name] = increments[name][index]
            if explicit_counts:
                set_explicit_node_counts(store, explicit_counts[index])
    return batches


class _BatchBlock:
    """Computes offsets for consecutive batches at once, and splits the results by batch.

    A block of one batch, which is what a list of graphs gives, skips the splitting.

    Attributes:
        store_key: The key of the storage whose attributes are being processed.
    """

    def __init__(self, source: GraphSource, batch_sizes: list[int]) -> None:
        self.store_key: StoreKey = None
        self._get_node_counts = source.get_node_counts
        self._is_heterogeneous = issubclass(source.graph_class, HeteroData)
        self._batch_sizes = batch_sizes
        self._is_single_batch = len(batch_sizes) == 1
        self._device: torch.device | None = None
        self._index_in_batch = np.arange(sum(batch_sizes))
        if not self._is_single_batch:
            self._batch_offsets = compute_offsets(np.array(batch_sizes))
            self._batch_start_by_graph = self._batch_offsets[:-1].repeat(batch_sizes)
            self._index_in_batch -= self._batch_start_by_graph
            # A batch has one more pointer than graphs. Each pointer is the difference between
            # the block's prefix sums at `_pointer_stops` and at `_pointer_starts`.
            self._pointer_counts = [size + 1 for size in batch_sizes]
            batch_by_pointer = np.arange(len(batch_sizes)).repeat(self._pointer_counts)
            self._pointer_stops = np.arange(len(batch_by_pointer)) - batch_by_pointer
            self._pointer_starts = self._batch_offsets[batch_by_pointer]
        self._zero_offsets = self._split_array(np.zeros(len(self._index_in_batch), np.int64))

    def map_column(
        self,
        column: Column,
        function: Callable[[ConcatenatedAttribute], _Outputs],
        output_count: int,
    ) -> _Outputs:
        """Applies `function` to each leaf, and returns its outputs in the structure of `column`."""
        if isinstance(column, ConcatenatedAttribute):
            return function(column)
        items = column.items() if isinstance(column, dict) else enumerate(column)
        children = {key: self.map_column(child, function, output_count) for key, child in items}

        def build_container(output_index: int, batch_index: int) -> dict[Any, Any] | list[Any]:
            entries = {key: child[output_index][batch_index] for key, child in children.items()}
            return entries if isinstance(column, dict) else list(entries.values())

        batch_indices = range(len(self._batch_sizes))
        return [
            [build_container(output_index, batch_index) for batch_index in batch_indices]
            for output_index in range(output_count)
        ]

    def offset_and_split(self, attribute: ConcatenatedAttribute) -> _Outputs:
        """Returns each batch's value, and the slices and offsets that PyG needs to unbatch it."""
        value = attribute.value
        slices, row_counts = self._compute_pointers(attribute.sizes)
        if type(value) is list:
            return self.split_list(value), slices, [None] * len(slices)
        if not value.is_cpu:
            self._device = value.device
        offsets_by_batch = self._zero_offsets
        increments = compute_increments(
            attribute, self.store_key, self._is_heterogeneous, self._get_node_counts
        )
        if increments is not None:
            offsets = increments.cumsum(axis=0) - increments
            if not self._is_single_batch:
                offsets = offsets - offsets[self._batch_start_by_graph]
            value = add_offsets(attribute, offsets)
            offsets_by_batch = self._split_array(offsets)
        if self._is_single_batch:
            return (value,), slices, offsets_by_batch
        # Views along a later dimension, as for `edge_index`, would not be contiguous.
        split: Any = torch.split_with_sizes_copy if attribute.dim else torch.unsafe_split_with_sizes
        return split(value, row_counts, attribute.dim), slices, offsets_by_batch

    def make_follow_vectors(self, attribute: ConcatenatedAttribute) -> _Outputs:
        """Returns each batch's `batch` and `ptr` vectors for an attribute in `follow_batch`."""
        return self.make_batch_vectors(attribute.sizes)

    def make_batch_vectors(self, sizes: np.ndarray) -> _Outputs:
        """Returns each batch's `batch` and `ptr` vectors, from `int64[G]` rows per graph."""
        pointers, row_counts = self._compute_pointers(sizes)
        graph_by_row = torch.from_numpy(self._index_in_batch.repeat(sizes))
        outputs: _Outputs
        if self._is_single_batch:
            outputs = ((graph_by_row,), pointers)
        else:
            outputs = (graph_by_row.unsafe_split_with_sizes(row_counts), pointers)
        if self._device is None:
            return outputs
        return [[tensor.to(self._device) for tensor in output] for output in outputs]

    def split_list(self, values: list[Any]) -> Sequence[list[Any]]:
        """Splits a list with one entry per graph by batch."""
        if self._is_single_batch:
            return (values,)
        return [values[start:stop] for start, stop in pairwise(self._batch_offsets.tolist())]

    def _split_array(self, values: np.ndarray) -> Sequence[torch.Tensor]:
        """Splits a `[G, ...]` array into one tensor per batch."""
        tensor = torch.from_numpy(values)
        if self._is_single_batch:
            return (tensor,)
        return tensor.unsafe_split_with_sizes(self._batch_sizes)

    def _compute_pointers(self, sizes: np.ndarray) -> tuple[Sequence[torch.Tensor], list[int]]:
        """Returns each batch's prefix sums of `sizes` and, for several batches, their totals."""
        prefix_sums = compute_offsets(sizes)
        if self._is_single_batch:
            return (torch.from_numpy(prefix_sums),), []
        pointers = prefix_sums[self._pointer_stops] - prefix_sums[self._pointer_starts]
        row_offsets = prefix_sums[self._batch_offsets]
        row_counts = (row_offsets[1:] - row_offsets[:-1]).tolist()
        return torch.from_numpy(pointers).unsafe_split_with_sizes(self._pointer_counts), row_counts
