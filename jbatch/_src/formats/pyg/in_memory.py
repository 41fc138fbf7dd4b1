"""Reads a PyG `InMemoryDataset` from its collated tensors, without creating graph objects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import GRAPHS
from jbatch._src.core.paths import Path
from jbatch._src.core.ragged import take_ranges
from jbatch._src.formats.pyg.attribute_names import NODE_KEYS
from jbatch._src.formats.pyg.axis_assignment import AttributeColumns
from jbatch._src.formats.pyg.collated import CollatedView, get_collated_view
from jbatch._src.formats.pyg.internals import (
    get_concat_dim,
    get_explicit_node_counts,
    get_store_key,
)
from jbatch._src.formats.pyg.offsets import is_index_name, is_node_store
from jbatch._src.formats.pyg.reader import AttributeGraphs
from jbatch._src.formats.snapshots import iterate_chunks
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.graph_types import read_format
from jbatch._src.ingest.leaves import ConcatenatedRows
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import to_numpy

_CHUNK_BYTES = 2**25
_MAX_CHUNK_GRAPHS = 2**17


@dataclass(frozen=True)
class _RaggedAttribute:
    """A tensor attribute of all `G` collated graphs.

    Attributes:
        rows: The values, concatenated along axis 0.
        offsets: `int64[G + 1]`, the first row of each graph, followed by the row count.
        is_edge_index: Whether `rows` is `edge_index`, as `[E, 2]`.
    """

    rows: np.ndarray
    offsets: np.ndarray
    is_edge_index: bool

    def get_lengths(self, graph_indices: np.ndarray) -> np.ndarray:
        return np.diff(self.offsets)[graph_indices]

    def take_graphs(self, graph_indices: np.ndarray) -> ConcatenatedRows:
        lengths = self.get_lengths(graph_indices)
        rows = take_ranges(self.rows, self.offsets[graph_indices], lengths)
        if not self.is_edge_index:  # Edges are copied when split into senders and receivers.
            is_view = np.may_share_memory(rows, self.rows)
            rows = rows.copy() if is_view else np.ascontiguousarray(rows)
        return ConcatenatedRows(rows, lengths.tolist())


# The attributes of one storage, by name. A list has one entry per collated graph.
_StoreAttributes = dict[str, _RaggedAttribute | list[Any]]


@dataclass(frozen=True)
class InMemoryGraphs:
    """The samples of an `InMemoryDataset`, as indices into its collated attributes.

    Attributes:
        graph_indices: `int64[len(dataset)]`, the index of each sample among the collated graphs.
        stores: The collated attributes, by storage key and name.
    """

    graph_indices: np.ndarray
    stores: dict[Any, _StoreAttributes]

    @classmethod
    def from_dataset(cls, dataset: object) -> InMemoryGraphs | None:
        """Returns the samples of `dataset`, or `None` if it must be indexed sample by sample."""
        view = get_collated_view(dataset)
        if view is None or not len(view.graph_indices):
            return None
        stores = {}
        for store in view.data.stores:
            attributes = _read_store(view, store)
            if attributes is None:
                return None
            stores[get_store_key(store)] = attributes
        return cls(view.graph_indices, stores)

    def read(self, options: ReadOptions, bounded: bool) -> Iterator[Columns]:
        """Yields validated columns.

        Args:
            options: The field declarations and the keys to include or exclude.
            bounded: Whether to yield chunks of bounded size, as opposed to one chunk.
        """
        inferred: dict[Path, str] = {}
        chunks = self._split_into_chunks() if bounded else [range(len(self.graph_indices))]
        for chunk in chunks:
            builder = Builder(GRAPHS, chunk, options)
            builder.is_continuation = chunk.start > 0
            graph_indices = self.graph_indices[chunk.start : chunk.stop]
            columns_by_store = {
                key: _take_columns(attributes, graph_indices)
                for key, attributes in self.stores.items()
            }
            yield read_format(AttributeGraphs(columns_by_store, [], builder, inferred), builder)

    def _split_into_chunks(self) -> Iterator[range]:
        """Returns consecutive ranges of samples, each of about `_CHUNK_BYTES` at most."""
        sample_bytes = np.full(len(self.graph_indices), _CHUNK_BYTES // _MAX_CHUNK_GRAPHS)
        object_lists = []
        for attributes in self.stores.values():
            for attribute in attributes.values():
                if isinstance(attribute, _RaggedAttribute):
                    row_bytes = attribute.rows[:1].nbytes
                    sample_bytes += attribute.get_lengths(self.graph_indices) * row_bytes
                elif type(attribute[0]) not in (int, str):
                    object_lists.append(attribute)
        chunk_starts = np.diff(sample_bytes.cumsum() // _CHUNK_BYTES).nonzero()[0] + 1
        boundaries = {0, len(sample_bytes), *chunk_starts.tolist()}
        if object_lists:
            entries = ([values[i] for values in object_lists] for i in self.graph_indices.tolist())
            boundaries.update(chunk.stop for _, chunk in iterate_chunks(entries))
        offsets = sorted(boundaries)
        return map(range, offsets, offsets[1:])


def _read_store(view: CollatedView, store: Any) -> _StoreAttributes | None:
    """Returns the attributes of a collated storage, or `None` if the fast path cannot read it."""
    attributes: _StoreAttributes = {}
    for name, offsets in view.get_slices(store).items():
        value = store[name]
        if type(value) is list:
            attributes[name] = value
            continue
        array = to_numpy(value)
        uses_last_dim = get_concat_dim(view.data, name, value, store) != 0
        is_edge_index = name == "edge_index" and uses_last_dim
        if is_edge_index and array.shape[:-1] != (2,):
            return None
        if array.ndim > 1 and uses_last_dim != is_index_name(name):  # PyG used a different rule.
            return None
        rows = np.moveaxis(array, -1 if uses_last_dim else 0, 0)
        attributes[name] = _RaggedAttribute(rows, to_numpy(offsets), is_edge_index)
    node_counts = get_explicit_node_counts(store)
    if node_counts is not None:
        attributes["num_nodes"] = node_counts
    is_heterogeneous = hasattr(type(view.data), "node_types")
    if is_node_store(get_store_key(store), is_heterogeneous):
        # Without one of these attributes, the node count requires each graph's `num_nodes`.
        candidates = [attributes[key] for key in ("num_nodes", *NODE_KEYS) if key in attributes]
        if not any(map(_is_in_every_graph, candidates)):
            return None
    return attributes


def _is_in_every_graph(attribute: _RaggedAttribute | list[Any]) -> bool:
    return isinstance(attribute, _RaggedAttribute) or type(None) not in set(map(type, attribute))


def _take_columns(attributes: _StoreAttributes, graph_indices: np.ndarray) -> AttributeColumns:
    columns: AttributeColumns = {}
    for name, attribute in attributes.items():
        if isinstance(attribute, _RaggedAttribute):
            values = [attribute.take_graphs(graph_indices)]
        else:
            values = list(map(attribute.__getitem__, graph_indices.tolist()))
        if any(value is not None for value in values):
            columns[name] = values
    return columns
