"""The paths of fields in an example, and the rule that matches user-supplied names to them."""

from collections.abc import Iterable
from typing import Any

import jax

Path = tuple[str, ...]
# The key in `Batch.extras` of the fields on node pairs. It is not a valid axis name.
PAIRS = "pairs"


def format_path(path: Path) -> str:
    """Returns `path` joined by dots, which is the name of the field at `path`."""
    return ".".join(path)


def convert_key_path(keys: Iterable[Any]) -> Path:
    """Returns a `jax.tree_util` key path as a tuple of strings."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def matches_path(name: str, path: Path) -> bool:
    """Returns whether the dotted `name` equals consecutive components of `path`.

    Every option that names fields uses this rule: `"x"`, `"nodes.x"` and `"nodes"` all match the
    field `nodes.x`.
    """
    return f".{name}." in f".{format_path(path)}."


def resolve_path(name: str, paths: Iterable[Path], option: str) -> Path:
    """Returns the path that `name` matches, preferring an exact match and then a suffix match.

    Args:
        name: A user-supplied field name.
        paths: The candidate paths.
        option: The argument that `name` was passed in, for the error message.

    Raises:
        ValueError: If `name` matches no path, or several equally well.
    """
    paths = list(paths)
    matches = [path for path in paths if matches_path(name, path)]
    suffix_matches = [path for path in matches if f".{format_path(path)}".endswith(f".{name}")]
    exact_matches = [path for path in suffix_matches if format_path(path) == name]
    best_matches = exact_matches or suffix_matches or matches
    if len(best_matches) != 1:
        problem = "an ambiguous" if best_matches else "an unknown"
        field_names = ", ".join(sorted(map(format_path, paths))) or "none"
        raise ValueError(f"{option} names {problem} field {name!r}. The fields are {field_names}.")
    return best_matches[0]


def get_extras_key(path: Path) -> str:
    """Returns the key in `Batch.extras[axis]` of a field that is not on its default axis."""
    return format_path(path[1:] or path)
