"""Iterates over, copies and chunks examples from a source that may reuse its buffers."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jbatch._src.formats.graph_libraries import is_networkx_graph, is_scipy_matrix

_MAX_CHUNK_BYTES = 2**25
_MAX_CHUNK_EXAMPLES = 4096
# The approximate memory use of a Python number, of one entry or row of a scipy sparse matrix, and
# of the dicts of one networkx node or edge.
_PYTHON_SCALAR_BYTES = 32
_SPARSE_ENTRY_BYTES = 16
_NETWORKX_ITEM_BYTES = 400


def copy_example(value: Any) -> Any:
    """Returns a copy of the example `value` that its producer cannot overwrite."""
    value_class = type(value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if value_class is dict:
        return {
            key: item.copy() if type(item) is np.ndarray else copy_example(item)
            for key, item in value.items()
        }
    if value is None or value_class in (int, float, str):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(value_class, map(copy_example, value))
    if value_class is list:
        return list(value if value and np.isscalar(value[0]) else map(copy_example, value))
    if hasattr(value, "edge_stores"):  # PyG's `clone` would copy only the tensors.
        graph_copy = value.__copy__()
        for storage in graph_copy.stores:
            storage.update({key: copy_example(item) for key, item in storage.items()})
        return graph_copy
    if hasattr(value, "detach"):
        return value.clone()
    if is_networkx_graph(value):
        # Unlike `copy`, this copies the attribute values and preserves the edge order.
        return value.to_directed()
    if is_scipy_matrix(value):
        return value.copy()
    if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
        return dict(zip(value, map(copy_example, value.values()), strict=True))
    if isinstance(value, jax.Array):  # On a CPU it may be a view of a numpy buffer.
        return np.array(value)
    if jax.tree_util.all_leaves([value]):
        is_buffer = hasattr(value, "__array__") or hasattr(value, "buffer_info")
        return np.array(value) if is_buffer and not np.isscalar(value) else value
    return jax.tree.map(copy_example, value, is_leaf=lambda node: node is not value)


def clone_example(value: Any) -> Any:
    """Returns a copy of `value` for user code to modify. Unlike `copy_example`, it keeps types."""
    value_class = type(value)
    if value_class is dict:
        return {key: clone_example(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple.__new__(value_class, map(clone_example, value))
    if value_class is list:
        return list(value if value and np.isscalar(value[0]) else map(clone_example, value))
    if value is None or value_class in (int, float, str) or isinstance(value, jax.Array):
        return value
    # `deepcopy` of a tensor would copy its entire storage, which may hold the whole dataset.
    if isinstance(value, np.ndarray) or hasattr(value, "edge_stores") or hasattr(value, "detach"):
        return copy_example(value)
    try:
        return copy.deepcopy(value)
    except TypeError:  # A handle, such as an open file, from which a transform reads the example.
        return value


def is_materialized(examples: object) -> bool:
    """Returns whether all `examples` are in memory, so that reading one cannot change another."""
    return type(examples) in (list, tuple, np.ndarray, range)


def iterate_examples(examples: Any) -> Iterator[Any]:
    """Returns an iterator over `examples`, which is an iterable or a map-style dataset."""
    is_iterable = getattr(type(examples), "__iter__", None) is not None
    # PyG datasets iterate by indexing, and older versions treat any `StopIteration` as the end.
    if hasattr(examples, "__len__") and (not is_iterable or hasattr(examples, "index_select")):
        return iterate_indices(examples, range(len(examples)))
    return iter(examples)


def iterate_indices(examples: Any, ids: Iterable[int]) -> Iterator[Any]:
    """Yields `examples[index]` for each index in `ids`.

    A `StopIteration` from `__getitem__` becomes a `RuntimeError`. With `map`, it would silently
    end the iteration.
    """
    return (examples[index] for index in ids)


def copy_examples(examples: Any) -> Iterable[Any]:
    """Returns `examples` if they are materialized, or else an iterator over copies of them."""
    return examples if is_materialized(examples) else map(copy_example, iterate_examples(examples))


def select_spaced_ids(example_count: int, max_count: int) -> list[int]:
    """Returns at most `max_count` evenly spaced ids in `[0, example_count)`."""
    positions = np.linspace(0, example_count - 1, min(example_count, max_count))
    return positions.round().astype(int).tolist()


def _estimate_bytes(value: Any) -> int:
    """Returns the approximate memory use of the example `value`."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if type(value) is list and value and np.isscalar(value[0]):
        return _PYTHON_SCALAR_BYTES * len(value)
    if type(value) is dict or isinstance(value, list | tuple):
        items = value.values() if type(value) is dict else value
        return sum(
            [item.nbytes if type(item) is np.ndarray else _estimate_bytes(item) for item in items]
        )
    if value is None:
        return 0
    if isinstance(value, Mapping):
        return _estimate_bytes(dict(value))
    if hasattr(value, "edge_stores"):
        return _estimate_bytes(value.stores)
    if hasattr(value, "element_size"):  # A sparse tensor has no `nbytes`.
        return value.numel() * value.element_size()
    if is_networkx_graph(value):
        return _NETWORKX_ITEM_BYTES * (len(value) + value.number_of_edges())
    if is_scipy_matrix(value):
        return _SPARSE_ENTRY_BYTES * (value.nnz + value.shape[0])
    return sum([getattr(leaf, "nbytes", _PYTHON_SCALAR_BYTES) for leaf in jax.tree.leaves(value)])


def iterate_chunks(examples: Iterable[Any]) -> Iterator[tuple[list[Any], range]]:
    """Yields lists of consecutive `examples`, each with the range of their indices.

    A chunk is bounded in both bytes and length. Empty input yields one empty chunk.
    """
    chunk = []
    chunk_bytes = 0
    start = 0
    for example in examples:
        chunk.append(example)
        chunk_bytes += _estimate_bytes(example)
        if chunk_bytes >= _MAX_CHUNK_BYTES or len(chunk) == _MAX_CHUNK_EXAMPLES:
            yield chunk, range(start, start + len(chunk))
            start += len(chunk)
            chunk = []
            chunk_bytes = 0
    if chunk or not start:
        yield chunk, range(start, start + len(chunk))
