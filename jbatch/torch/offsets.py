"""Applies PyG's rules for offsetting attributes to concatenated tensors."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from jbatch._src.formats.pyg.attribute_names import PYG_NODE_KEYS
from jbatch._src.formats.pyg.internals import collect_increments, get_attribute_dict
from jbatch._src.formats.pyg.offsets import is_index_name, is_offset_name

StoreKey = str | tuple[str, str, str] | None
"""A node type, an edge type, or `None` for the graph-level storage."""

_ID_WORDS = frozenset({"id", "ids", "idx", "label", "no", "num", "number", "size"})
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class ConcatenatedAttribute(NamedTuple):
    """An attribute of `G` graphs, concatenated but not yet offset.

    Attributes:
        name: The name that PyG's collation rules are applied to.
        value: A new tensor that may be modified in place, or a list with one entry per graph.
        dim: The concatenation dimension.
        sizes: `int64[G]`, the length of each graph along `dim`.
        is_python_scalar: Whether the value of each graph was a Python number.
        occurrences: `(graph, value, storage)` by graph index, for the graphs that have the
            attribute. `None` unless a graph class overrides PyG's collation.
    """

    name: str
    value: Any
    dim: int
    sizes: np.ndarray
    is_python_scalar: bool = False
    occurrences: dict[int, tuple[Data | HeteroData, Any, BaseStorage]] | None = None


def make_list_attribute(name: str, entries: list[Any]) -> ConcatenatedAttribute:
    """Returns an attribute that remains a list, with one of `entries` per graph."""
    return ConcatenatedAttribute(name, entries, 0, np.ones(len(entries), np.int64))


def count_nodes(store: BaseStorage) -> int:
    """Returns `store.num_nodes` under PyG's default rules, at a fraction of its cost."""
    attributes = get_attribute_dict(store)
    if "num_nodes" in attributes:
        return attributes["num_nodes"]
    for name, value in attributes.items():
        if name in PYG_NODE_KEYS and type(value) is torch.Tensor:
            return value.shape[0]
    return store.num_nodes


def get_offset_rule(
    attribute: ConcatenatedAttribute, store_key: StoreKey, is_heterogeneous: bool
) -> Literal["batch", "index"] | None:
    """Returns whether an attribute is offset as a batch vector, as node indices, or not at all.

    Unlike in PyG, a float such as `refractive_index` is not offset, and one number per graph
    with a name such as `batch_id` is not treated as a batch vector.
    """
    name = attribute.name
    if not is_offset_name(name):
        return None
    words = set(name.split("_"))
    is_structure = name == "face" or {"edge", "index"} <= words
    if attribute.value.dtype not in _INTEGER_DTYPES and not is_structure:
        return None
    if "batch" in name:
        is_id = words & _ID_WORDS and attribute.value.ndim == 1 and (attribute.sizes == 1).all()
        if not is_id:
            return None if attribute.is_python_scalar else "batch"
    if is_heterogeneous:
        return "index" if "index" in name and isinstance(store_key, tuple) else None
    return "index" if is_index_name(name) else None


def compute_increments(
    attribute: ConcatenatedAttribute,
    store_key: StoreKey,
    is_heterogeneous: bool,
    get_node_counts: Callable[[StoreKey], np.ndarray],
) -> np.ndarray | None:
    """Returns `[G, ...]`, what each graph adds to the values of later graphs, or `None`.

    Args:
        attribute: A tensor attribute of `G` graphs.
        store_key: The key of the storage that contains the attribute.
        is_heterogeneous: Whether the graphs are `HeteroData`.
        get_node_counts: Returns `int64[G]`, the node counts of a node type.
    """
    rule = get_offset_rule(attribute, store_key, is_heterogeneous)
    occurrences = attribute.occurrences
    if occurrences is not None and (
        "batch" not in attribute.name
        or attribute.is_python_scalar
        or all(value.numel() for _, value, _ in occurrences.values())
    ):
        # A subclass's `__inc__` takes precedence, unless it only inherits a rule corrected here.
        custom_increments = _call_inc_method(attribute, None)
        if not custom_increments.any():
            return None
        if rule is None:
            is_corrected = is_offset_name(attribute.name)
        else:
            is_corrected = rule == "index" and len(occurrences) < len(attribute.sizes)
        if not is_corrected:
            return custom_increments
        pyg_increments = _call_inc_method(attribute, HeteroData if is_heterogeneous else Data)
        if not np.array_equal(custom_increments, pyg_increments):
            return custom_increments
    if rule == "batch":
        parts = attribute.value.split(attribute.sizes.tolist(), attribute.dim)
        return np.array([int(part.max()) + 1 if part.numel() else 0 for part in parts], np.int64)
    if rule is None:
        return None
    if isinstance(store_key, tuple):
        endpoint_counts = [get_node_counts(store_key[0]), get_node_counts(store_key[-1])]
        return np.array(endpoint_counts).T[:, :, None]
    return get_node_counts(store_key)


def _call_inc_method(
    attribute: ConcatenatedAttribute, graph_class: type[Data | HeteroData] | None
) -> np.ndarray:
    """Returns `[G, ...]` from the `__inc__` of `graph_class`, or of each graph's class."""
    occurrences = attribute.occurrences or {}
    results = collect_increments(attribute.name, occurrences.values(), graph_class)
    arrays = list(map(np.asarray, results))
    increments = np.zeros((len(attribute.sizes), *arrays[0].shape), np.result_type(*arrays))
    increments[list(occurrences)] = arrays
    return increments


def add_offsets(attribute: ConcatenatedAttribute, offsets: np.ndarray) -> torch.Tensor:
    """Returns the attribute plus `[G, ...]` offsets, in a wider dtype if it would overflow."""
    value: torch.Tensor = attribute.value
    broadcast_dims = [1] * (value.ndim + 1 - offsets.ndim)
    reshaped = offsets.reshape(len(offsets), *broadcast_dims, *offsets.shape[1:])
    dim = attribute.dim
    row_offsets = reshaped.swapaxes(0, dim + 1)[0].repeat(attribute.sizes, axis=dim)
    if value.is_cpu and value.dtype == torch.int64 and row_offsets.dtype == np.int64:
        array = value.numpy()
        np.add(array, row_offsets, out=array)
        return value
    result = value + torch.from_numpy(row_offsets).to(value.device)
    if result.dtype != value.dtype and offsets.ndim == 1:
        narrowed = result.to(value.dtype)
        return narrowed if value.is_floating_point() or torch.equal(narrowed, result) else result
    return result
