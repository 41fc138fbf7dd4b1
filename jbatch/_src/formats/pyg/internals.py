"""All access to private attributes of PyG and of torch tensors.

The accessors do not check anything, because they run on hot paths. Callers first test
`has_expected_internals` and otherwise use PyG's public API, or call `require_internals` if no
public API gives the same result. Neither torch nor PyG is imported here: a caller that has
their objects has already imported them.
"""

import sys
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from typing import Any

# `attrgetter` lets callers `map` these over many objects without a Python frame per object.
get_data_store = attrgetter("_store")  # The only storage of a `Data`.
get_attribute_dict = attrgetter("_mapping")  # The dict behind a storage, not a copy.
get_attribute_mapping = attrgetter("_store._mapping")  # Both of the above, in one call.
get_store_key = attrgetter("_key")  # A storage's node type or edge type, or `None`.
get_collated_data = attrgetter("_data")  # The concatenated graph of an `InMemoryDataset`.
get_subset_indices = attrgetter("_indices")  # A dataset's selected graphs, or `None` for all.
get_tensor_version = attrgetter("_version")  # A counter that in-place operations increment.

# The key under which `HeteroData.to_dict` returns graph-level attributes.
GLOBAL_STORE_KEY = "_global_store"


@cache
def _find_missing_internals() -> tuple[str, ...]:
    """Returns the private attributes that this module uses and the installed versions lack."""
    pyg = sys.modules["torch_geometric.data"]
    graph = pyg.Data(num_nodes=1)
    batch = pyg.Batch.from_data_list([graph, graph])
    expected_attributes = [
        (sys.modules["torch"].Tensor, ["_version"]),
        (graph, ["_store"]),
        (graph.stores[0], ["_mapping", "_key"]),
        (pyg.HeteroData(), [GLOBAL_STORE_KEY, "_node_store_dict", "_edge_store_dict"]),
        (pyg.InMemoryDataset(), ["_data", "_indices", "_data_list"]),
        (batch, ["_num_graphs", "_slice_dict", "_inc_dict"]),
        (batch.stores[0], ["_num_nodes"]),
    ]
    return tuple(
        name for owner, names in expected_attributes for name in names if not hasattr(owner, name)
    )


def has_expected_internals() -> bool:
    """Returns whether PyG is imported and has every private attribute that this module uses."""
    return sys.modules.get("torch_geometric.data") is not None and not _find_missing_internals()


def require_internals() -> None:
    """Raises `RuntimeError` unless PyG and torch have the private attributes used here."""
    missing = _find_missing_internals()
    if missing:
        raise RuntimeError(
            f"jbatch.torch requires the private attributes {list(missing)}, which are missing in "
            f"torch_geometric {sys.modules['torch_geometric'].__version__} with torch "
            f"{sys.modules['torch'].__version__}. Upgrade jbatch, or install torch_geometric 2.8."
        )


def get_graph_cache(dataset: Any) -> list[Any] | None:
    """Returns an `InMemoryDataset`'s cache, with a graph or `None` per collated graph."""
    return getattr(dataset, "_data_list", None)


def get_explicit_node_counts(store: Any) -> list[int] | None:
    """Returns each graph's `num_nodes` from a collated storage, if the graphs set it."""
    return vars(store).get("_num_nodes")


def set_explicit_node_counts(store: Any, node_counts: list[int]) -> None:
    """Records each graph's `num_nodes` in a collated storage, for PyG to split it again."""
    store._num_nodes = node_counts


def get_state_dicts(graph: Any) -> list[dict[Any, Any]]:
    """Returns the dicts that change when an attribute or type of `graph` is set or deleted."""
    type_dicts = [value for name, value in vars(graph).items() if name.endswith("_store_dict")]
    return type_dicts + [store._mapping for store in graph.stores]


def get_concat_dim(graph: Any, name: str, value: Any, store: Any) -> Any:
    """Returns the dimension along which `graph` concatenates an attribute, or `None` to stack."""
    return graph.__cat_dim__(name, value, store)


def collect_increments(
    name: str, occurrences: Iterable[tuple[Any, Any, Any]], graph_class: Any = None
) -> list[Any]:
    """Returns the result of `__inc__` for each occurrence of an attribute.

    Args:
        name: The attribute name.
        occurrences: `(graph, value, storage)` for each graph that has the attribute.
        graph_class: The class whose `__inc__` is called. Defaults to the class of each graph.
    """
    return [
        (graph_class or graph.__class__).__inc__(graph, name, value, store)
        for graph, value, store in occurrences
    ]


@cache
def _get_batch_class(graph_class: type) -> type:
    return type(sys.modules["torch_geometric.data"].Batch(_base_cls=graph_class))


def make_empty_batch(graph_class: type, graph_count: int) -> Any:
    """Returns a PyG `Batch` of `graph_count` graphs of `graph_class`, without attributes."""
    pyg = sys.modules["torch_geometric.data"]
    if graph_class in (pyg.Data, pyg.HeteroData):
        # Skips PyG's metaclass, which defines a class and inspects a signature on every call.
        batch = type.__call__(_get_batch_class(graph_class))
    else:
        batch = pyg.Batch(_base_cls=graph_class)
    batch.__dict__.update(_num_graphs=graph_count, _slice_dict={}, _inc_dict={})
    return batch


def open_batch_store(batch: Any, key: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Returns a storage of a new `Batch`, with the dicts for its slices and its increments.

    Args:
        batch: A result of `make_empty_batch`.
        key: The node type or edge type to add, or `None` for the graph-level storage.
    """
    if key is None:
        return batch.stores[0], batch._slice_dict, batch._inc_dict
    return batch[key], batch._slice_dict.setdefault(key, {}), batch._inc_dict.setdefault(key, {})


def disable_splitting(batch: Any) -> None:
    """Makes PyG raise when asked to split `batch`, where it would return empty graphs."""
    del vars(batch)["_slice_dict"]
    del vars(batch)["_inc_dict"]


def get_uncoalesced_entries(matrix: Any) -> tuple[Any, Any]:
    """Returns the `int64[2, E]` indices and the `[E, ...]` values of a sparse COO tensor.

    The public accessors require coalescing, which would merge duplicate edges.
    """
    if not hasattr(matrix, "_indices") or not hasattr(matrix, "_values"):
        raise RuntimeError(
            "Reading a sparse adjacency requires Tensor._indices and Tensor._values, which are "
            f"missing in torch {sys.modules['torch'].__version__}. Pass edge_index instead."
        )
    return matrix._indices(), matrix._values()
