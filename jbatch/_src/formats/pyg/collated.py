"""Checks that the collated tensors of a PyG `InMemoryDataset` match the result of indexing it.

Indexing goes through subsets, a transform, methods that a subclass may override, and a graph
cache that takes precedence over the collated tensors. Neither torch nor PyG is imported here: a
caller that has such a dataset has already imported both.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from gc import get_referents
from operator import attrgetter, is_, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbatch._src.formats.pyg.internals import (
    get_attribute_dict,
    get_collated_data,
    get_concat_dim,
    get_explicit_node_counts,
    get_graph_cache,
    get_state_dicts,
    get_store_key,
    get_subset_indices,
    get_tensor_version,
    has_expected_internals,
)
from jbatch._src.formats.pyg.offsets import has_default_collation

if TYPE_CHECKING:
    from torch import Tensor
    from torch_geometric.data import Data, HeteroData, InMemoryDataset
    from torch_geometric.data.storage import BaseStorage

_INDEXING_METHODS = ("__getitem__", "__getitems__", "__len__", "get", "indices", "len")


class CollatedView(NamedTuple):
    """The location of each sample of a dataset in its collated tensors.

    Attributes:
        data: The collated graph, of a class with PyG's default collation. Each attribute that
            has slices is a dense tensor, or a list with one entry per graph.
        slices: `int64[graph_count + 1]` offsets by attribute name. For heterogeneous graphs,
            one such dict per type.
        graph_indices: `int64[len(dataset)]`, the index of each sample among the collated graphs.
        graph_count: The number of collated graphs.
    """

    data: Data | HeteroData
    slices: dict[Any, Any]
    graph_indices: np.ndarray
    graph_count: int

    def get_slices(self, store: BaseStorage) -> dict[str, Tensor]:
        """Returns the slices of a storage of `data`. No sample has an attribute without them."""
        key = get_store_key(store)
        slices = self.slices if key is None else self.slices.get(key, {})
        attributes = get_attribute_dict(store)
        return {name: offsets for name, offsets in slices.items() if name in attributes}


def get_collated_view(dataset: object) -> CollatedView | None:
    """Returns a view of `dataset`, or `None` if it could differ from indexing `dataset`."""
    base, view = _get_base_and_view(dataset)
    return view if view and _matches_cache(view, base, view.graph_indices.tolist()) else None


def is_dense_tensor(value: Any) -> bool:
    """Returns whether `value` is a strided, non-nested `torch.Tensor`, and not a subclass."""
    torch = sys.modules["torch"]
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


def _unwrap_subsets(dataset: Any) -> tuple[Any, list[Sequence[int]]]:
    """Returns the dataset inside any `Subset`s, and all index maps, outermost first."""
    index_maps = []
    subset_class = sys.modules["torch.utils.data"].Subset
    while type(dataset) is subset_class:
        index_maps.append(dataset.indices)
        dataset = dataset.dataset
    is_in_memory = isinstance(dataset, sys.modules["torch_geometric.data"].InMemoryDataset)
    if is_in_memory and get_subset_indices(dataset) is not None:
        index_maps.append(get_subset_indices(dataset))
    return dataset, index_maps


def _get_base_and_view(dataset: object) -> tuple[Any, CollatedView | None]:
    """Returns the dataset inside any `Subset`s, and its view if it has one."""
    if not has_expected_internals():
        return dataset, None
    base, index_maps = _unwrap_subsets(dataset)
    return base, _make_view(base, index_maps)


def _make_view(base: InMemoryDataset, index_maps: list[Sequence[int]]) -> CollatedView | None:
    """Returns a view, or `None` if anything except the graph cache could make indexing differ."""
    pyg_class = sys.modules["torch_geometric.data"].InMemoryDataset
    if (
        not isinstance(base, pyg_class)
        or any(
            getattr(type(base), name, None) is not getattr(pyg_class, name, None)
            for name in _INDEXING_METHODS
        )
        or not vars(base).keys().isdisjoint(_INDEXING_METHODS)
        or base.transform is not None
    ):
        return None
    graph_count = base.len()
    if graph_count < 2:  # PyG returns a single graph unsliced, ignoring its slices.
        return None
    data = get_collated_data(base)
    if not has_default_collation(data.__class__):
        return None
    if not set(type(data)().keys()) <= set(data.keys()):  # The constructor adds attributes.
        return None
    graph_indices = np.arange(graph_count)
    for index_map in reversed(index_maps):
        if isinstance(index_map, range):
            indices = np.arange(index_map.start, index_map.stop, index_map.step)
        else:
            indices = np.asarray(index_map)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            return None
        if ((indices < 0) | (indices >= len(graph_indices))).any():
            return None
        graph_indices = graph_indices[indices]
    view = CollatedView(data, base.slices, graph_indices, graph_count)
    is_sliceable = all(
        is_dense_tensor(offsets)
        and len(offsets) == graph_count + 1
        and (type(store[name]) is list or is_dense_tensor(store[name]))
        for store in data.stores
        for name, offsets in view.get_slices(store).items()
    )
    return view if is_sliceable else None


def _matches_cache(view: CollatedView, base: InMemoryDataset, graph_indices: Sequence[int]) -> bool:
    """Returns whether each cached graph at `graph_indices` aliases the collated memory.

    Each property is checked for all graphs at once, so that the loops run in C.
    """
    cache = get_graph_cache(base)
    if not cache:
        return True
    cached_indices = [index for index in graph_indices if cache[index] is not None]
    if not cached_indices:
        return True
    graphs = list(map(cache.__getitem__, cached_indices))
    data = view.data
    if set(map(type, graphs)) != {type(data)}:
        return False
    stores_by_graph = list(map(attrgetter("stores"), graphs))
    if set(map(len, stores_by_graph)) != {len(data.stores)}:
        return False
    for stores, collated_store in zip(zip(*stores_by_graph, strict=True), data.stores, strict=True):
        slices = view.get_slices(collated_store)
        node_counts = get_explicit_node_counts(collated_store)
        mappings = list(map(get_attribute_dict, stores))
        expected_keys = (*slices, "num_nodes") if node_counts else tuple(slices)
        if set(map(tuple, mappings)) != {expected_keys}:
            return False
        if set(map(get_store_key, stores)) != {get_store_key(collated_store)}:
            return False
        if node_counts:
            expected_counts = [node_counts[index] for index in cached_indices]
            if [mapping["num_nodes"] for mapping in mappings] != expected_counts:
                return False
        for name, offsets in slices.items():
            values = list(map(itemgetter(name), mappings))
            collated = get_attribute_dict(collated_store)[name]
            if type(collated) is list:
                is_aliased = all(map(is_, values, map(collated.__getitem__, cached_indices)))
            else:
                dim = get_concat_dim(data, name, collated, collated_store) % collated.ndim
                bounds = offsets.numpy()[np.add.outer([0, 1], cached_indices)]
                is_aliased = _are_views(values, collated, dim, bounds)
            if not is_aliased:
                return False
    return True


def _are_views(parts: list[Any], base: Tensor, dim: int, bounds: np.ndarray) -> bool:
    """Returns whether `K` `parts` are views of `base` between `int[2, K]` bounds along `dim`."""
    tensor_class = type(base)
    get_metadata = attrgetter("dtype", "layout", "requires_grad", "is_nested")
    if set(map(type, parts)) != {tensor_class}:
        return False
    if set(map(get_metadata, parts)) != {get_metadata(base)}:
        return False
    shapes = np.tile(base.shape, (len(parts), 1))
    shapes[:, dim] = bounds[1] - bounds[0]
    addresses = base.data_ptr() + bounds[0] * (base.stride(dim) * base.element_size())
    return (
        list(map(attrgetter("shape"), parts)) == list(zip(*shapes.T.tolist(), strict=True))
        and set(map(tensor_class.stride, parts)) == {base.stride()}
        # An empty tensor need not have an address.
        and bool((addresses == list(map(tensor_class.data_ptr, parts)))[shapes.all(axis=1)].all())
    )


def _are_unchanged(containers: list[Any], snapshots: list[Any]) -> bool:
    """Returns whether dicts or lists contain the same objects as their shallow copies.

    `get_referents` lists the values of all containers in one call, which makes this cheap enough
    for every batch. Once the values are identical, `==` only compares keys and lengths.
    """
    try:
        are_identical = all(map(is_, get_referents(*containers), get_referents(*snapshots)))
        return are_identical and containers == snapshots
    except RuntimeError:  # Two tensors swapped keys, so `==` compared them elementwise.
        return False


class MutationDetector:
    """A collated view, with a validity check that is cheap enough to run for every batch.

    A cached graph is compared with the collated tensors once. After that it only has to contain
    the same objects: its tensors are views, so in-place operations on them increment the version
    counters of the collated tensors.

    Args:
        dataset: The dataset, including any `Subset` wrappers.
        base: The `InMemoryDataset` inside those wrappers.
        view: The collated view of `dataset`.

    Attributes:
        view: The collated view. It is valid for the samples that `is_valid_for` accepts.
        detects_in_place_writes: False if a tensor was created in inference mode, and therefore
            has no version counter.
    """

    def __init__(self, dataset: object, base: InMemoryDataset, view: CollatedView) -> None:
        self.view = view
        self._dataset = dataset
        self._base = base
        self._is_full_dataset = get_subset_indices(base) is None and dataset is base
        self._dicts = [view.slices, *get_state_dicts(view.data)]
        self._dicts += [slices for slices in view.slices.values() if isinstance(slices, dict)]
        self._dict_snapshots = [mapping.copy() for mapping in self._dicts]
        values = [value for mapping in self._dicts for value in mapping.values()]
        values += map(get_explicit_node_counts, view.data.stores)
        self._lists = [value for value in values if type(value) is list]
        self._list_snapshots = [entries.copy() for entries in self._lists]
        tensors = list(filter(is_dense_tensor, values))
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = list(map(get_tensor_version, self._tensors))
        self.detects_in_place_writes = len(tensors) == len(self._tensors)
        # Three lists with an entry per collated graph: the cached graph that was last verified,
        # its state dicts, and their snapshots.
        self._verified: list[list[Any]] = [[empty] * view.graph_count for empty in (None, (), ())]

    @classmethod
    def from_dataset(
        cls, dataset: object, previous: MutationDetector | None = None
    ) -> MutationDetector | None:
        """Returns a detector for `dataset`, or `None` if it has no collated view.

        Args:
            dataset: Any dataset.
            previous: An earlier detector, whose verified graphs are reused if still valid.
        """
        base, view = _get_base_and_view(dataset)
        if view is None:
            return None
        detector = cls(dataset, base, view)
        if (
            previous is not None
            and previous._base is base
            and previous.detects_in_place_writes
            and previous._is_base_unchanged()
            and _are_unchanged(detector._lists, previous._list_snapshots)
        ):
            detector._verified = previous._verified
        return detector

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as `None`, since object identities and versions do not survive copying."""
        return type(None), ()

    def is_valid(self) -> bool:
        """Returns whether the view matches indexing for all samples."""
        return self.is_valid_for(range(len(self.view.graph_indices)))

    def is_valid_for(self, indices: Sequence[int]) -> bool:
        """Returns whether the view currently matches indexing for the samples at `indices`."""
        graph_indices = indices
        base = self._base
        if not self._is_full_dataset or get_subset_indices(base) is not None:
            base, index_maps = _unwrap_subsets(self._dataset)
            for index_map in index_maps:
                if isinstance(index_map, list | tuple | range):
                    graph_indices = list(map(index_map.__getitem__, graph_indices))
                else:
                    graph_indices = np.asarray(index_map)[graph_indices].tolist()
            if base is not self._base:
                return False
            if self.view.graph_indices[indices].tolist() != list(graph_indices):
                return False
        if not self._is_base_unchanged():
            return False
        cache = get_graph_cache(base)
        if cache is None or not len(graph_indices):
            return True
        # With two or more keys, `itemgetter` always returns a tuple.
        select = itemgetter(graph_indices[0], *graph_indices)
        graphs, dicts, snapshots = map(select, self._verified)
        if select(cache) == graphs and _are_unchanged(
            get_referents(*dicts), get_referents(*snapshots)
        ):
            return True
        return self._verify_cached_graphs(cache, graph_indices)

    def _verify_cached_graphs(self, cache: list[Any], graph_indices: Sequence[int]) -> bool:
        """Compares new or changed cache entries with the view, and records them if they match."""
        graphs, dicts, snapshots = self._verified
        unverified = [
            index
            for index in graph_indices
            if cache[index] is not graphs[index]
            or not _are_unchanged(dicts[index], snapshots[index])
        ]
        if not _matches_cache(self.view, self._base, unverified):
            return False
        for index in unverified:
            graphs[index] = cache[index]
            dicts[index] = [] if cache[index] is None else get_state_dicts(cache[index])
            snapshots[index] = [mapping.copy() for mapping in dicts[index]]
        return True

    def _is_base_unchanged(self) -> bool:
        base = self._base
        return (
            base.transform is None
            and get_collated_data(base) is self.view.data
            and base.slices is self.view.slices
            and list(map(get_tensor_version, self._tensors)) == self._versions
            and _are_unchanged(self._dicts, self._dict_snapshots)
        )
