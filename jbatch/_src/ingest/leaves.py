"""Transposes a list of pytrees into one list of values per leaf."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jbatch._src.columns.columns import ExampleIds
from jbatch._src.core.axes import ENDPOINTS
from jbatch._src.core.paths import Path, convert_key_path, format_path
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import is_text

# The row count of an element that does not have the field.
ABSENT = -1


@dataclass(frozen=True)
class ConcatenatedRows:
    """The rows of one field from all elements.

    A format that already stores its data this way passes one instance as the only value of a leaf.

    Attributes:
        rows: The rows of all elements, concatenated along axis 0.
        lengths: The row count of each element, or `ABSENT`.
        is_pairwise: Whether each row is the value of one pair of nodes.
        is_missing: Boolean, of the shape of `rows`. `True` for the entries that have no value.
        is_from_scalars: Whether the value of each element is a scalar.
    """

    rows: np.ndarray
    lengths: list[int]
    is_pairwise: bool = False
    is_missing: np.ndarray | None = None
    is_from_scalars: bool = False

    def split_rows(self) -> list[np.ndarray | None]:
        """Returns a view of each element's rows, or `None` if the element does not have any."""
        boundaries = np.maximum(self.lengths, 0).cumsum()[:-1]
        return [
            None if length == ABSENT else rows
            for rows, length in zip(np.split(self.rows, boundaries), self.lengths, strict=True)
        ]


@dataclass
class Leaf:
    """One field of all input elements.

    Attributes:
        path: The keys that lead to the field within an example.
        values: The value in each element, or `None` where it is absent.
        is_text: Whether the values are strings.
        parents: The dict of each element that contains the field, if their keys differ.
        axis: The name of the axis of its rows. Empty until it is resolved.
        targets: The names of the axes that its values index. Empty unless it is an index field.
        optional: Whether examples may omit the field.
        second_axis: The name of the second node axis, if it has a value per pair of nodes.
    """

    path: Path
    values: Sequence[Any]
    is_text: bool = False
    parents: Sequence[Any] | None = None
    axis: str = ""
    targets: tuple[str, ...] = ()
    optional: bool = False
    second_axis: str | None = None

    @property
    def name(self) -> str:
        """The dotted path."""
        return format_path(self.path)

    @property
    def is_endpoint(self) -> bool:
        """Whether the field holds senders or receivers."""
        return bool(self.targets) and self.path[0] in ENDPOINTS


def is_scalar(value: object) -> bool:
    """Returns whether `value` is one number or string, or a `ConcatenatedRows` of scalars."""
    if type(value) is ConcatenatedRows:
        return value.is_from_scalars
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def is_rows(value: Any) -> bool:
    """Returns whether `value` is an array, any list, or a tuple of scalars.

    This replaces `is_array` as the leaf predicate where a value is known to consist of rows.
    """
    if type(value) is tuple:
        return not value or is_scalar(value[0])
    return type(value) is list or is_array(value)


def is_array(value: Any) -> bool:
    """Returns whether `value` is one array. Unlike in JAX, a list of numbers or strings is one."""
    if type(value) is list:
        return not value or is_scalar(value[0]) or (type(value[0]) is list and is_array(value[0]))
    return not isinstance(value, Mapping | None) and jax.tree_util.all_leaves([value])


class LeafCollector:
    """Collects the leaves of the input elements, each of which holds one example or several.

    Args:
        example_type_name: The word for an example in error messages, such as `"Graph"`.
        example_ids: The id of each element, for error messages.
        options: The field options, including the fields to exclude.
        is_leaf: Returns whether a value is a single array rather than a container.

    Attributes:
        leaf_by_name: The leaves, by dotted path.
        default_root: If paths are relative, the prefix of a field without values to show its axis.
    """

    def __init__(
        self,
        example_type_name: str,
        example_ids: ExampleIds,
        options: ReadOptions | None = None,
        is_leaf: Callable[[Any], bool] = is_array,
    ) -> None:
        self.example_type_name = example_type_name
        self.example_ids = example_ids
        self.is_leaf = is_leaf
        self.options = ReadOptions() if options is None else options
        self.leaf_by_name: dict[str, Leaf] = {}
        self.default_root: Path = ()

    def format_example_id(self, index: int) -> str:
        """Returns the name of element `index` for error messages, such as `"Graph 3"`."""
        return f"{self.example_type_name} {self.example_ids[index]}"

    def get_numeric_leaves(self) -> list[Leaf]:
        """Returns the leaves that do not hold text."""
        return [leaf for leaf in self.leaf_by_name.values() if not leaf.is_text]

    def add_leaf(self, leaf: Leaf) -> str:
        """Adds `leaf` and returns its name."""
        name = leaf.name
        if self.leaf_by_name.setdefault(name, leaf) is not leaf:
            raise ValueError(f"Two fields have the path {name}. Rename one.")
        return name

    def add_subtree(
        self, path: Path, trees: Sequence[Any], parents: Sequence[Any] | None = None, /
    ) -> Any:
        """Adds the leaves of one subtree of the elements.

        Args:
            path: The keys that lead to the subtree.
            trees: The subtree of each element, or `None` where it is absent.
            parents: The dict of each element that contains the subtree, if their keys differ.

        Returns:
            The subtree with each leaf replaced by its name, without text and excluded fields.
        """
        template = trees[0]
        if template is None:
            template = next((tree for tree in trees if tree is not None), None)
        if template is None:
            return self._add_absent_leaf(path, len(trees))
        is_numeric_array = (
            type(template) is np.ndarray and template.size and template.dtype.kind in "biuf"
        )
        if not (is_numeric_array or type(template) is ConcatenatedRows or self.is_leaf(template)):
            if type(template) is dict or _is_unregistered_mapping(template):
                return self._add_dict(path, template, trees)
            if not (type(template) is list and self.options.get_pair_axes(path)):
                return self.add_pytree_node(path, template, trees)
        if self.options.excluded and self.options.is_excluded(path):
            return None
        if not self.options.is_included(path):
            return None
        if is_numeric_array or not is_text(_find_nonempty(trees, template)):
            return self.add_leaf(Leaf(path, trees, parents=parents))
        for index, value in enumerate(trees):
            if not (is_text(value) or _is_empty(value)):
                raise TypeError(
                    f"{self.format_example_id(index)} has {value!r} in {format_path(path)}, but "
                    "others have text."
                )
        self.add_leaf(Leaf(path, trees, is_text=True))
        return None

    def log_null_field(self, path: Path) -> None:
        """Logs that the field at `path` is `None` in all elements, if `optional=` names it."""
        if len(path) > 1 and self.options.is_optional(path) and not self.options.is_excluded(path):
            self.options.field_log.null_paths.add(path)

    def _add_absent_leaf(self, path: Path, element_count: int) -> str | None:
        """Adds a field that is absent from all elements, if their source store has it."""
        self.log_null_field((*self.default_root, *path))
        spec = next((spec for spec in self.options.inherited if spec.path == path), None)
        if spec is None or spec.row_type is None or self.options.is_excluded(path):
            return None
        if not self.options.is_included(path):
            return None
        dtype, row_shape = spec.row_type
        no_rows = np.zeros((0, *row_shape), dtype)
        rows = ConcatenatedRows(no_rows, [ABSENT] * element_count, bool(spec.second_axis))
        return self.add_leaf(Leaf(path, [rows]))

    def _add_dict(self, path: Path, template: Any, trees: Sequence[Any]) -> dict[Any, Any] | None:
        """Adds the leaves of mappings, whose keys may differ from those of `template`."""
        parents = None
        try:
            # Fast path: all mappings have the keys of `template`.
            if sum(map(len, trees)) != len(template) * len(trees):
                raise KeyError
            columns = {key: list(map(itemgetter(key), trees)) for key in template}
        except (KeyError, TypeError, IndexError):
            for index, tree in enumerate(trees):
                if not isinstance(tree, Mapping | None):
                    raise ValueError(self.format_mismatch(path, trees, index)) from None
            keys = dict.fromkeys(key for tree in trees for key in tree or ())
            columns = {key: [tree.get(key) if tree else None for tree in trees] for key in keys}
            parents = trees
        names = {}
        for key, column in columns.items():
            child_path = (*path, str(key))
            if self.options.excluded and self.options.is_excluded(child_path):
                continue
            subtree = self.add_subtree(child_path, column, parents)
            # Text and absent optional fields lose their key. Any other `None` is kept.
            if subtree is not None or not (
                format_path(child_path) in self.leaf_by_name or self._is_optional(child_path)
            ):
                names[key] = subtree
        if self.options.included is None:
            return names
        # An omitted field must leave no trace in the tree structure.
        return {key: subtree for key, subtree in names.items() if jax.tree.leaves(subtree)} or None

    def _is_optional(self, path: Path) -> bool:
        """Returns whether `optional=` or the source store makes the field at `path` optional."""
        return self.options.is_optional(path) or any(
            spec.optional and spec.path == path for spec in self.options.inherited
        )

    def add_pytree_node(self, path: Path, template: Any, trees: Sequence[Any]) -> Any:
        """Adds the leaves of a registered pytree node, and returns the node with their names.

        Args:
            path: The keys that lead to the node.
            template: The node of one element, whose structure the others must have.
            trees: The node of each element, or `None` where it is absent.
        """
        treedef: Any
        children, treedef = jax.tree_util.tree_flatten_with_path(
            template, lambda node: node is not template
        )
        rows = []
        for index, tree in enumerate(trees):
            try:
                rows.append([None] * len(children) if tree is None else treedef.flatten_up_to(tree))
            except (ValueError, TypeError):
                raise ValueError(self.format_mismatch(path, trees, index)) from None
        columns = zip(*rows, strict=True)
        subtrees = [
            self.add_subtree(path + convert_key_path(key_path), column)
            for (key_path, _), column in zip(children, columns, strict=True)
        ]
        return treedef.unflatten(subtrees)

    def format_mismatch(
        self, path: Path, trees: Sequence[Any], index: int, reference_index: int | None = None
    ) -> str:
        """Returns the error message for two elements whose structures differ.

        Args:
            path: The keys that lead to the subtree that differs.
            trees: That subtree of each element.
            index: The element that differs.
            reference_index: The element to compare with. Defaults to the first with a subtree.
        """
        if reference_index is None:
            reference_index = next(index for index, tree in enumerate(trees) if tree is not None)
        earlier, later = sorted((index, reference_index))
        return (
            f"{self.format_example_id(later)} has {_describe_structure(trees[later])} in "
            f"{format_path(path) or 'its fields'}, but {self.format_example_id(earlier).lower()} "
            f"has {_describe_structure(trees[earlier])}. All examples need the same structure."
        )


def _is_unregistered_mapping(value: object) -> bool:
    """Returns whether `value` is a mapping but not a pytree node, such as a tokenizer's output."""
    return isinstance(value, Mapping) and jax.tree_util.all_leaves([value])


def _is_empty(value: object) -> bool:
    if value is None or getattr(value, "size", None) == 0:
        return True
    return type(value) in (list, tuple) and not value


def _find_nonempty(values: Sequence[Any], default: Any) -> Any:
    return next((value for value in values if not _is_empty(value)), default)


def _describe_structure(tree: object) -> str:
    """Returns a phrase for the top level of `tree`, for error messages."""
    if tree is None:
        return "None"
    if isinstance(tree, Mapping):
        return f"the keys {sorted(map(str, tree))}"
    if isinstance(tree, list | tuple):
        return f"a {type(tree).__name__} of {len(tree)}"
    return "an array" if is_array(tree) else f"a {type(tree).__name__}"
