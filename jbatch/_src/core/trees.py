"""Edits pytrees whose leaves are field names."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from jbatch._src.core.paths import Path, convert_key_path, format_path


def merge_trees(first: Any, second: Any) -> Any:
    """Returns a pytree with the leaves of both, wherever their containers are compatible."""
    if isinstance(first, dict) and isinstance(second, dict) and first != second:
        return {key: merge_trees(first.get(key), second.get(key)) for key in {**first, **second}}
    are_sequences = isinstance(first, tuple | list) and isinstance(second, tuple | list)
    if are_sequences and len(first) == len(second):
        children = map(merge_trees, first, second)
        return type(first)(*children) if hasattr(first, "_fields") else type(first)(children)
    return first if jax.tree.leaves(first) or second is None else second


def remove_leaves(tree: Any, names: Collection[str] | Mapping[str, Any]) -> Any:
    """Returns `tree` with the leaves in `names` deleted from dicts, and set to `None` elsewhere."""
    if type(tree) is dict:
        return {
            key: remove_leaves(child, names)
            for key, child in tree.items()
            if not (isinstance(child, str) and child in names)
        }
    if tree is None or isinstance(tree, str):
        return None if tree in names else tree
    return jax.tree.map(
        lambda child: remove_leaves(child, names), tree, is_leaf=lambda node: node is not tree
    )


def insert_leaf(tree: Any, path: Path, leaf: Any) -> Any:
    """Returns a copy of `tree` with `leaf` at `path`, creating intermediate dicts as needed."""
    return _insert_at_depth(tree, path, leaf, 0)


def _insert_at_depth(subtree: Any, path: Path, leaf: Any, depth: int) -> Any:
    """Inserts `leaf` into `subtree`, the node at `path[:depth]`."""
    if depth == len(path):
        return leaf
    key = path[depth]
    if isinstance(subtree, dict | None):
        entries = subtree or {}
        dict_key = next((existing for existing in entries if str(existing) == key), key)
        return entries | {dict_key: _insert_at_depth(entries.get(dict_key), path, leaf, depth + 1)}
    treedef: Any
    keyed_children, treedef = jax.tree_util.tree_flatten_with_path(
        subtree, lambda node: node is not subtree
    )
    child_paths = [convert_key_path(keys) for keys, _ in keyed_children]
    if (key,) not in child_paths:
        is_leaf = jax.tree_util.all_leaves([subtree])
        actual = "an array" if is_leaf else f"a {type(subtree).__name__}"
        parent = repr(format_path(path[:depth])) if depth else "its parent"
        raise ValueError(
            f"Cannot add field {format_path(path)!r}: {parent} must be a dict, got {actual}."
        )
    children = [child for _, child in keyed_children]
    index = child_paths.index((key,))
    children[index] = _insert_at_depth(children[index], path, leaf, depth + 1)
    return treedef.unflatten(children)
