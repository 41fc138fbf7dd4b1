"""Collates a list of PyG graphs into one `Batch`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from jbatch._src.formats.pyg.collated import is_dense_tensor
from jbatch._src.formats.pyg.internals import (
    get_attribute_dict,
    get_concat_dim,
    get_store_key,
    require_internals,
)
from jbatch._src.formats.pyg.offsets import has_default_collation, is_node_store
from jbatch.torch.containers import as_tensor, check_keys, check_lengths
from jbatch.torch.offsets import ConcatenatedAttribute, StoreKey, count_nodes, make_list_attribute
from jbatch.torch.pyg_batch import Column, StoreColumns, build_batches


class _UnsupportedValueError(Exception):
    """An attribute, such as a sparse tensor, that only PyG can collate."""


class _GraphList:
    """The `GraphSource` of a list of graph objects."""

    def __init__(self, graphs: Sequence[Data | HeteroData]) -> None:
        self.graph_class = type(graphs[0])
        self._graphs = graphs
        self._has_default_collation = all(map(has_default_collation, set(map(type, graphs))))
        self._node_counts: dict[StoreKey, np.ndarray] = {}
        # For each storage key, the storages of the graphs that have it, by graph index.
        self._stores: dict[StoreKey, dict[int, BaseStorage]] = {}
        for index, graph in enumerate(graphs):
            for store in graph.stores:
                key = get_store_key(store)
                if key not in self._stores:
                    self._stores[key] = {}
                if key is None or get_attribute_dict(store):
                    self._stores[key][index] = store

    def get_node_counts(self, key: StoreKey) -> np.ndarray:
        if key not in self._node_counts:
            get_count = count_nodes if self._has_default_collation else attrgetter("num_nodes")
            counts = {index: get_count(store) for index, store in self._stores.get(key, {}).items()}
            if key not in self._stores or None in counts.values():
                index = next((index for index, count in counts.items() if count is None), 0)
                type_suffix = "" if key is None else f" for the node type {key!r}"
                raise ValueError(
                    f"Cannot infer the node count of sample {index}{type_suffix}. Set num_nodes."
                )
            self._node_counts[key] = self._scatter_sizes(counts, list(counts.values()))
        return self._node_counts[key]

    def iterate_stores(self, ignored_keys: Collection[str]) -> Iterator[StoreColumns]:
        mappings_by_store = {
            key: dict(zip(stores, map(get_attribute_dict, stores.values()), strict=True))
            for key, stores in self._stores.items()
        }
        # Validate all storages first, since any of them may trigger the fallback to PyG.
        for key, mappings in mappings_by_store.items():
            if mappings:
                check_keys(mappings, "" if key is None else repr(key), ignored_keys)
        is_heterogeneous = issubclass(self.graph_class, HeteroData)
        for key, mappings in mappings_by_store.items():
            if not mappings:
                yield StoreColumns(key, {}, False, False)
                continue
            first_store = next(iter(self._stores[key].values()))
            names = get_attribute_dict(first_store)
            columns = {}
            for name in names:
                if name not in ignored_keys:
                    values = {index: mapping[name] for index, mapping in mappings.items()}
                    columns[name] = self._build_column(key, name, values)
            has_nodes = is_node_store(key, is_heterogeneous) and first_store.can_infer_num_nodes
            yield StoreColumns(key, columns, has_nodes, "num_nodes" in names)

    def _scatter_sizes(self, graph_indices: Collection[int], sizes: list[int]) -> np.ndarray:
        """Returns `int64[G]` with `sizes` at `graph_indices`, and 0 for the other graphs."""
        if len(sizes) == len(self._graphs):
            return np.array(sizes, np.int64)
        result = np.zeros(len(self._graphs), np.int64)
        result[list(graph_indices)] = sizes
        return result

    def _build_column(self, key: StoreKey, name: str, values: dict[int, Any]) -> Column:
        """Concatenates a possibly nested attribute, from its `values` by graph index."""
        first = next(iter(values.values()))
        if isinstance(first, torch.Tensor | int | float):
            return self._concatenate(key, name, values)
        if isinstance(first, np.ndarray | np.generic):
            tensors = {index: as_tensor(value) for index, value in values.items()}
            if all(map(is_dense_tensor, tensors.values())):
                with suppress(ValueError):  # Incompatible arrays remain a list, as in PyG.
                    return self._concatenate(key, name, tensors)
        if isinstance(first, Mapping):
            check_keys(values, name)
            children = {}
            for child_key in first:
                child_values = {index: value[child_key] for index, value in values.items()}
                children[child_key] = self._build_column(key, str(child_key), child_values)
            return children
        if isinstance(first, list | tuple) and first and isinstance(first[0], torch.Tensor):
            check_lengths(values, name)
            return [
                self._build_column(key, name, dict(zip(values, elements, strict=True)))
                for elements in zip(*values.values(), strict=True)
            ]
        element = first[0] if isinstance(first, list | tuple) and first else first
        if type(element).__name__ in ("SparseTensor", "TensorFrame"):
            raise _UnsupportedValueError
        return make_list_attribute(name, list(map(values.get, range(len(self._graphs)))))

    def _concatenate(
        self, key: StoreKey, name: str, values: dict[int, Any]
    ) -> ConcatenatedAttribute:
        """Concatenates tensors or Python numbers, from their `values` by graph index."""
        stores = self._stores[key]
        parts = list(values.values())
        is_python_scalar = isinstance(parts[0], int | float)
        dim = None
        if not is_python_scalar:
            if not is_dense_tensor(parts[0]):
                raise _UnsupportedValueError
            first_index = next(iter(values))
            dim = get_concat_dim(self._graphs[first_index], name, parts[0], stores[first_index])
        try:
            if dim is None or not parts[0].ndim:
                tensor = torch.tensor(parts) if is_python_scalar else torch.stack(parts)
                dim = 0
                sizes = [1] * len(parts)
            else:
                tensor = torch.cat(parts, dim)
                sizes = [part.shape[dim] for part in parts]
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(f"Cannot concatenate the attribute {name}: {error}") from None
        occurrences = None
        if not self._has_default_collation:
            occurrences = {
                index: (self._graphs[index], value, stores[index])
                for index, value in values.items()
            }
        graph_sizes = self._scatter_sizes(values, sizes)
        return ConcatenatedAttribute(
            name, tensor, dim % tensor.ndim, graph_sizes, is_python_scalar, occurrences
        )


def collate_graphs(
    graphs: Sequence[Data | HeteroData],
    follow_batch: Collection[str] | None = None,
    exclude_keys: Collection[str] | None = None,
) -> Batch:
    """Returns the result of `Batch.from_data_list`, with the corrections that the manual lists.

    Args:
        graphs: At least one PyG graph.
        follow_batch: Keys `k` for which to add `k_batch` and `k_ptr`.
        exclude_keys: Keys to omit.
    """
    sample_classes = list(map(type, graphs))
    for sample_class in dict.fromkeys(sample_classes):
        if not hasattr(sample_class, "stores"):
            raise TypeError(
                f"Sample {sample_classes.index(sample_class)} is a {sample_class.__name__}, but "
                "sample 0 is a graph."
            )
    if isinstance(graphs[0], Data | HeteroData) and not isinstance(graphs[0], Batch):
        require_internals()
        try:
            return build_batches(_GraphList(graphs), [len(graphs)], follow_batch, exclude_keys)[0]
        except _UnsupportedValueError:
            pass
    return Batch.from_data_list(list(graphs), follow_batch, list(exclude_keys or ()))
