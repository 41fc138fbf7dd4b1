"""Flattens a `Batch` so that `jax.export` can serialise the `GraphsTuple` inside it.

`jax.export` takes one registration for a type and raises on a second, so registering jraph's class
would break any program that registers it too. In a batch's tree structure, a subclass replaces it.
"""

from typing import Any

import jax
from jraph import GraphsTuple

from jbatch._src.core.export import export_named_tuple, export_pytree_node


@export_named_tuple
class BatchGraph(GraphsTuple):
    """The type of `Batch.graph` in a tree structure. Unflattening restores `GraphsTuple`."""

    __slots__ = ()


def register_batch_pytree[T](cls: type[T]) -> type[T]:
    """Registers `cls`, a named tuple whose first field is a graph, with the key paths of one."""
    batch_class: Any = cls
    keys = tuple(map(jax.tree_util.GetAttrKey, batch_class._fields))
    # These functions run for every batch, and `tuple.__new__` skips a named tuple's Python code.
    make_tuple = tuple.__new__

    def flatten_batch(batch: Any) -> tuple[Any, None]:
        children = list(batch)
        if type(children[0]) is GraphsTuple:
            children[0] = make_tuple(BatchGraph, children[0])
        return children, None

    def flatten_batch_with_keys(batch: Any) -> tuple[Any, None]:
        children, _ = flatten_batch(batch)
        return list(zip(keys, children, strict=True)), None

    def unflatten_batch(_: None, children: Any) -> Any:
        children = list(children)
        if type(children[0]) is BatchGraph:
            children[0] = make_tuple(GraphsTuple, children[0])
        return make_tuple(batch_class, children)

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_batch_with_keys, unflatten_batch, flatten_batch
    )
    return export_pytree_node(cls)
