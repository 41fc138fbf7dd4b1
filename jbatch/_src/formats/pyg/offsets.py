"""PyG's collation rules: which attributes are offset, and which storages have nodes."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from jbatch._src.formats.pyg.internals import collect_increments
from jbatch._src.ingest.values import to_numpy

_COLLATION_METHODS = frozenset({"__inc__", "__cat_dim__"})


def is_index_name(key: str) -> bool:
    """Returns whether PyG treats `key` as node indices, concatenated along the last dimension."""
    return "index" in key or key == "face"


def is_offset_name(key: str) -> bool:
    """Returns whether PyG offsets `key` by default, as node indices or as a batch vector."""
    return is_index_name(key) or "batch" in key


def is_offset_by_default(key: str, value: object, rows: np.ndarray) -> bool:
    """Returns whether an attribute needs an offset. Floats and scalars named `batch` do not.

    Args:
        key: The attribute name.
        value: The attribute of the first graph that has it.
        rows: The attribute of all graphs, concatenated.
    """
    if rows.size and rows.dtype.kind not in "iu":
        return False
    if key == "batch_size":
        return False
    return is_index_name(key) or ("batch" in key and not np.isscalar(value))


@cache
def overrides_collation(graph_class: type) -> bool:
    """Returns whether a class overrides `__inc__` or `__cat_dim__`. PyG need not be imported."""
    definers = [base for base in graph_class.__mro__ if _COLLATION_METHODS & vars(base).keys()]
    return bool(definers) and (
        definers[0].__name__ not in ("Data", "HeteroData")
        or not definers[0].__module__.startswith("torch_geometric")
    )


@cache
def has_default_collation(graph_class: type) -> bool:
    """Returns whether a PyG class inherits `__inc__`, `__cat_dim__` and `num_nodes` unchanged."""
    pyg = sys.modules["torch_geometric.data"]
    base = pyg.HeteroData if issubclass(graph_class, pyg.HeteroData) else pyg.Data
    return issubclass(graph_class, base) and all(
        getattr(graph_class, name) is getattr(base, name)
        for name in (*_COLLATION_METHODS, "num_nodes")
    )


def compute_custom_increments(
    graphs: Sequence[Any], store_key: Any, key: str, values: Sequence[Any]
) -> np.ndarray:
    """Returns `float64[G, 2]`: each graph's `__inc__` for the first and last row of an attribute.

    Args:
        graphs: The `G` graphs. Those without `__inc__` get zeros.
        store_key: The node type or edge type, or `None` for the graph-level storage.
        key: The attribute name.
        values: The attribute of each graph. `None` gets zeros.
    """
    occurrences = {
        index: (graph, value, get_store(graph, store_key))
        for index, (graph, value) in enumerate(zip(graphs, values, strict=True))
        if value is not None and hasattr(graph, "__inc__")
    }
    results = collect_increments(key, occurrences.values())
    increments = np.zeros((len(graphs), 2))
    for index, result in zip(occurrences, results, strict=True):
        increment = to_numpy(result).ravel()
        increments[index] = increment[[0, -1]] if increment.size <= 2 else np.abs(increment).max()
    return increments


def get_store(graph: Any, store_key: Any) -> Any:
    """Returns the storage of a node type or edge type, or the graph-level one for `None`."""
    return graph.stores[0] if store_key is None else graph[store_key]


def is_node_store(store_key: Any, is_heterogeneous: bool) -> bool:
    """Returns whether a storage has nodes: that of a node type, or of a homogeneous graph."""
    return isinstance(store_key, str) or not is_heterogeneous
