"""Builds several batches at once from the collated tensors of an `InMemoryDataset`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from torch_geometric.data import HeteroData

from jbatch._src.formats.pyg.attribute_names import PYG_NODE_KEYS
from jbatch._src.formats.pyg.collated import CollatedView, MutationDetector
from jbatch._src.formats.pyg.internals import (
    get_concat_dim,
    get_explicit_node_counts,
    get_store_key,
)
from jbatch._src.formats.pyg.offsets import is_node_store
from jbatch.torch.offsets import (
    ConcatenatedAttribute,
    StoreKey,
    get_offset_rule,
    make_list_attribute,
)
from jbatch.torch.pyg_batch import Column, StoreColumns

_BLOCK_BYTES = 2**22
_MAX_BLOCK_GRAPHS = 1024


class CollatedDataset:
    """The attributes of a `CollatedView`, indexed by graph. It is rebuilt for every epoch.

    Attributes:
        graph_class: The class of the graphs.
        graph_indices: `int64[len(dataset)]`, the index of each sample among the collated graphs.
        stores: The metadata of each storage, with empty `columns`.
        node_counts: `int64[G]` for each node type, over all `G` collated graphs.
        attributes: By storage key and name, each attribute and its `int64[G]` start offsets.
        block_size: The number of graphs to collate at once.
    """

    def __init__(self, view: CollatedView) -> None:
        self.graph_class = type(view.data)
        self.graph_indices = view.graph_indices
        self.stores: list[StoreColumns] = []
        self.node_counts: dict[StoreKey, np.ndarray] = {}
        self.attributes: dict[StoreKey, dict[str, tuple[ConcatenatedAttribute, np.ndarray]]] = {}
        self._is_heterogeneous = isinstance(view.data, HeteroData)
        total_bytes = 0
        for store in view.data.stores:
            key = get_store_key(store)
            attributes = {}
            for name, slices in view.get_slices(store).items():
                value = store[name]
                dim = 0
                if type(value) is not list:
                    dim = get_concat_dim(view.data, name, value, store) % value.ndim
                    total_bytes += value.nbytes
                    value = value.contiguous()
                offsets = slices.numpy()
                attribute = ConcatenatedAttribute(name, value, dim, np.diff(offsets))
                attributes[name] = (attribute, offsets[:-1])
            self.attributes[key] = attributes
            has_nodes = is_node_store(key, self._is_heterogeneous)
            node_attributes = [attributes[name][0] for name in attributes if name in PYG_NODE_KEYS]
            explicit_counts = get_explicit_node_counts(store)
            is_explicit = explicit_counts is not None
            if is_explicit:
                self.node_counts[key] = np.array(explicit_counts, np.int64)
            elif has_nodes and node_attributes and type(node_attributes[0].value) is not list:
                self.node_counts[key] = node_attributes[0].sizes
            has_node_counts = has_nodes and (is_explicit or store.can_infer_num_nodes)
            self.stores.append(StoreColumns(key, {}, has_node_counts, is_explicit))
        graphs_per_block = _BLOCK_BYTES * view.graph_count // max(total_bytes, 1)
        self.block_size = min(graphs_per_block, _MAX_BLOCK_GRAPHS)

    @classmethod
    def from_detector(cls, detector: MutationDetector | None) -> CollatedDataset | None:
        """Returns the dataset of `detector.view`, or `None` if the fast path cannot collate it."""
        if detector is None:
            return None
        dataset = cls(detector.view)
        for key, attributes in dataset.attributes.items():
            node_types: list[StoreKey]
            if isinstance(key, tuple):
                node_types = [key[0], key[-1]]
            else:
                node_types = [key] if is_node_store(key, dataset._is_heterogeneous) else []
            for node_type in node_types:
                if len(dataset.node_counts.get(node_type, ())) != detector.view.graph_count:
                    return None
            if not all(dataset._is_supported(value, key) for value, _ in attributes.values()):
                return None
        return dataset

    def _is_supported(self, attribute: ConcatenatedAttribute, key: StoreKey) -> bool:
        """Returns whether an attribute is text or CPU data that collates alike in every batch."""
        value = attribute.value
        if type(value) is list:
            return isinstance(value[0], str)
        if not value.is_cpu or value.requires_grad or "batch" in attribute.name:
            return False
        if value.dtype == torch.int64:
            return True
        return get_offset_rule(attribute, key, self._is_heterogeneous) is None

    def compute_sizes(self, mode: Literal["node", "edge"]) -> np.ndarray | None:
        """Returns each sample's node count or edge count, or `None` if the slices lack it."""
        if mode == "node":
            counts = list(self.node_counts.values())
        else:
            edge_stores = [
                attributes
                for key, attributes in self.attributes.items()
                if isinstance(key, tuple) == self._is_heterogeneous
            ]
            if not all("edge_index" in attributes for attributes in edge_stores):
                return None
            counts = [attributes["edge_index"][0].sizes for attributes in edge_stores]
        return np.sum(counts, axis=0)[self.graph_indices] if counts else None


class CollatedSelection:
    """The `GraphSource` of selected samples of a `CollatedDataset`.

    Args:
        dataset: The collated attributes.
        index_batches: The sample indices of each batch.
    """

    def __init__(self, dataset: CollatedDataset, index_batches: list[Sequence[int]]) -> None:
        self.graph_class = dataset.graph_class
        self._dataset = dataset
        self._graph_indices = dataset.graph_indices[np.concatenate(index_batches)]

    def get_node_counts(self, key: StoreKey) -> np.ndarray:
        """Returns `int64[G]`, each selected graph's number of nodes of type `key`."""
        return self._dataset.node_counts[key][self._graph_indices]

    def iterate_stores(self, ignored_keys: Collection[str]) -> Iterator[StoreColumns]:
        """Yields each storage, without the attributes in `ignored_keys`."""
        for key, _, has_node_counts, has_explicit_node_counts in self._dataset.stores:
            columns: dict[str, Column] = {
                name: self._gather_attribute(attribute, starts)
                for name, (attribute, starts) in self._dataset.attributes[key].items()
                if name not in ignored_keys
            }
            yield StoreColumns(key, columns, has_node_counts, has_explicit_node_counts)

    def _gather_attribute(
        self, attribute: ConcatenatedAttribute, starts: np.ndarray
    ) -> ConcatenatedAttribute:
        name, value, dim = attribute[:3]
        graph_indices = self._graph_indices
        if type(value) is list:
            return make_list_attribute(name, list(map(value.__getitem__, graph_indices.tolist())))
        leading_shape = value.shape[:dim]
        trailing_shape = value.shape[dim + 1 :]
        sizes = attribute.sizes[graph_indices]
        shape = (*leading_shape, int(sizes.sum()), *trailing_shape)
        if 0 in shape:
            return ConcatenatedAttribute(name, value.new_empty(shape), dim, sizes)
        # A graph has one contiguous byte range per leading index, such as the two rows of
        # `edge_index`. Slicing and joining bytes costs a fraction of doing so with arrays.
        row_bytes = math.prod(trailing_shape) * value.element_size()
        leading_offsets = np.arange(math.prod(leading_shape))[:, None] * value.shape[dim]
        byte_starts = (leading_offsets + starts[graph_indices]) * row_bytes
        byte_stops = byte_starts + sizes * row_bytes
        byte_ranges = map(slice, byte_starts.ravel().tolist(), byte_stops.ravel().tolist())
        memory = value.view(-1).view(torch.uint8).numpy().data
        buffer = bytearray().join(map(memory.__getitem__, byte_ranges))
        tensor = torch.frombuffer(buffer, dtype=value.dtype).view(shape)
        return ConcatenatedAttribute(name, tensor, dim, sizes)
