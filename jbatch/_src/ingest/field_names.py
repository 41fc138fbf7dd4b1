"""Detects misspelled field names in `exclude_keys=` and `optional=`.

As in PyG, a name may match no field, so that one list of names serves several datasets. It is an
error only if it is one edit away from a field that the option does not name.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jbatch._src.core.paths import Path, format_path, matches_path

# Shorter names, such as `x`, `y` and `z`, are often one edit apart by design.
_MIN_MISSPELLED_LENGTH = 4


@dataclass
class FieldLog:
    """The fields that have been seen in the input, including the excluded ones.

    Attributes:
        paths: The paths of those fields.
        paths_with_values: The paths of the fields that were read. Logged only with `optional=`.
        null_paths: The paths in `optional=` that were `None` in all examples of some chunk.
        is_partial: Whether more chunks of the input follow, which may have further fields.
    """

    paths: set[Path] = field(default_factory=set)
    paths_with_values: set[Path] = field(default_factory=set)
    null_paths: set[Path] = field(default_factory=set)
    is_partial: bool = False

    def start_dataset(self) -> None:
        """Discards which fields had values, before the same options read another dataset."""
        self.paths_with_values.clear()
        self.null_paths.clear()


def check_spelling(option_name: str, names: Sequence[str], paths: Iterable[Path]) -> None:
    """Raises `ValueError` if one of `names` matches no field, but nearly matches one.

    Args:
        option_name: The argument that `names` was passed in, for the error message.
        names: User-supplied field names.
        paths: The paths of all fields of the input.
    """
    paths = list(paths)
    for name in names:
        if any(matches_path(name, path) for path in paths):
            continue
        for candidate in _list_matching_names(paths):
            if candidate not in names and _is_misspelling(name, candidate):
                raise ValueError(
                    f"{option_name}= has {name!r}, which matches no field, but there is a field "
                    f"{candidate!r}. Use that name, or remove {name!r} from {option_name}=."
                )


def _list_matching_names(paths: list[Path]) -> list[str]:
    """Returns every name that matches one of `paths`, in sorted order."""
    names = {
        format_path(path[start:stop])
        for path in paths
        for stop in range(len(path) + 1)
        for start in range(stop)
    }
    return sorted(names)


def _is_misspelling(name: str, candidate: str) -> bool:
    """Returns whether the names differ by case and at most one edit or transposition."""
    first = name.lower()
    second = candidate.lower()
    if first == second:
        return True
    leaf_length = max(len(text.rpartition(".")[2]) for text in (first, second))
    has_same_parent = first.rpartition(".")[0] == second.rpartition(".")[0]
    if has_same_parent and leaf_length < _MIN_MISSPELLED_LENGTH:
        return False
    if re.sub(r"\d", "", first) == re.sub(r"\d", "", second):  # Numbered fields are distinct.
        return False
    while first[:1] == second[:1]:  # Removes the common prefix.
        first = first[1:]
        second = second[1:]
    is_transposed = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_transposed or first[1:] in (second, second[1:]) or first == second[1:]
