"""Reads sequences: lists or arrays of tokens, and dicts of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds
from jbatch._src.core.axes import SEQUENCES, TOKENS, Axis, AxisKind
from jbatch._src.core.paths import Path, matches_path
from jbatch._src.core.trees import insert_leaf, remove_leaves
from jbatch._src.formats.arrow.sources import is_dataset_dict
from jbatch._src.formats.sequence_sides import (
    SideOptions,
    assign_side_axes,
    infer_sides,
    make_side_axes,
)
from jbatch._src.ingest.builder import Builder, get_field_names
from jbatch._src.ingest.concatenation import concatenate_converted, to_single_row
from jbatch._src.ingest.leaves import ConcatenatedRows, Leaf, is_rows, is_scalar
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.stored import copy_strings, make_concatenated_example
from jbatch._src.ingest.values import is_text


class SequenceExample(NamedTuple):
    """One sequence.

    Attributes:
        tokens: A pytree of `[T, ...]` arrays, with one row per token.
        globals: A pytree of `[1, ...]` arrays that describe the entire sequence, or `None`.
    """

    tokens: Any
    globals: Any = None


class SequenceWithGlobals(NamedTuple):
    """One sequence, paired with its entry of the `globals=` argument.

    Attributes:
        sequence: The sequence, in any supported format.
        values: A pytree of per-sequence values, without a leading axis.
    """

    sequence: Any
    values: Any


class SequenceReader:
    """The `Reader` for sequences.

    Args:
        options: The field options that the user passed. `SideOptions` also name the sides.
    """

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._requested_sides = options.sides if isinstance(options, SideOptions) else ()

    def _resolve_sides(self, builder: Builder, tokens: Any) -> Sequence[str]:
        """Returns the requested sides, or the sequence keys of `tokens` if it inherits a side."""
        inherited_sides = infer_sides(builder.options.inherited)
        if (
            self._requested_sides
            or not isinstance(tokens, Mapping)
            or inherited_sides.keys().isdisjoint(tokens)
        ):
            return self._requested_sides
        return [key for key, value in tokens.items() if not (is_scalar(value) or is_text(value))]

    def read(self, sequences: Sequence[Any], example_ids: ExampleIds | None = None) -> Columns:
        """Returns `sequences` as columns. Errors identify them by `example_ids`, or by index."""
        if not len(sequences):
            empty_array = np.zeros(0, np.int32)
            empty_tree = dict.fromkeys(self._requested_sides, empty_array) or empty_array
            return read_token_arrays(empty_tree, empty_tree, None)
        if example_ids is None:
            example_ids = range(len(sequences))
        builder = Builder(SEQUENCES, example_ids, self.options, is_rows)
        builder.add_axis(TOKENS)
        globals_tree = None
        if isinstance(sequences[0], SequenceWithGlobals):
            sequences, global_values = zip(*sequences, strict=True)
            globals_tree = _add_globals(builder, ("globals",), global_values)
        if isinstance(sequences[0], SequenceExample):
            builder.inherit_field_specs(jax.tree.leaves(sequences[0]))
            sequences, global_values = zip(*sequences, strict=True)
            if not builder.leaf_by_name:  # `globals=` replaces the globals of the examples.
                globals_tree = builder.add_subtree(("globals",), global_values)
        sides = self._resolve_sides(builder, sequences[0])
        if sides:
            tree = _add_sides(builder, sequences, sides, globals_tree)
        else:
            tree = SequenceExample(_add_tokens(builder, ("tokens",), sequences), globals_tree)
            tree = _mark_empty_lists_as_text(builder, tree)
        tree = _move_to_globals(builder, tree, has_sides=bool(sides))
        return _build_columns(builder, tree, sides)

    def read_columns(self, columns: Columns, first_example_id: int = 0) -> Columns:
        """Re-reads `columns` with `self.options` merged over the field specs in its schema.

        Error messages number the sequences from `first_example_id`.
        """
        if not len(columns):
            return self.read([]) if self._requested_sides else columns
        options = self.options.with_inherited(columns.schema.field_specs)
        example_ids = range(first_example_id, first_example_id + len(columns))
        builder = Builder(SEQUENCES, example_ids, options)
        builder.add_axis(TOKENS)
        concatenated = make_concatenated_example(columns, options)
        tree = builder.add_subtree((), [concatenated])
        sides = self._resolve_sides(builder, concatenated.tokens)
        if not self._requested_sides:
            sides = [side for side in sides if get_field_names(tree.tokens.get(side))]
        return copy_strings(_build_columns(builder, tree, sides), columns, options)


def _add_tokens(builder: Builder, path: Path, sequences: Sequence[Any]) -> Any:
    """Adds the per-token leaves of `sequences` under `path`, and returns a pytree of names."""
    # A list or tuple is one sequence rather than a container, even if each token is an array.
    if type(sequences[0]) is tuple or is_rows(sequences[0]):
        return builder.add_leaf(Leaf(path, sequences))
    return builder.add_subtree(path, sequences)


def _mark_empty_lists_as_text(builder: Builder, tree: SequenceExample) -> SequenceExample:
    """Returns `tree` without the dict entries that are `[]` in all examples, which become text.

    Beside fields that have tokens, such an entry cannot have a number per token. It is a list of
    records, such as tool calls, of which these examples have none.
    """
    leaves = [builder.leaf_by_name[name] for name in get_field_names(tree.tokens)]
    empty_leaves = [
        leaf
        for leaf in leaves
        if all(value is None or (type(value) is list and not value) for value in leaf.values)
        and _is_dict_entry(tree.tokens, leaf.name)
    ]
    if not empty_leaves or not any(_has_tokens(value) for leaf in leaves for value in leaf.values):
        return tree
    for leaf in empty_leaves:
        leaf.is_text = True
    return tree._replace(tokens=remove_leaves(tree.tokens, [leaf.name for leaf in empty_leaves]))


def _has_tokens(value: Any) -> bool:
    return not is_scalar(value) and hasattr(value, "__len__") and len(value) > 0


def _add_globals(builder: Builder, path: Path, values: Sequence[Any]) -> Any:
    """Adds per-sequence `values`, which have no leading axis, and returns a pytree of names."""
    tree = builder.add_subtree(path, values)
    for name in get_field_names(tree):
        leaf = builder.leaf_by_name[name]
        leaf.values = [_stack_values(builder, leaf)]
    return tree


def _stack_values(builder: Builder, leaf: Leaf) -> ConcatenatedRows:
    """Returns the values of `leaf` with each example's entire value as one row."""
    first_value = leaf.values[0]
    if type(first_value) is ConcatenatedRows:
        if first_value.is_from_scalars:
            return first_value
        leaf = replace(leaf, values=first_value.split_rows())
    return concatenate_converted(builder, leaf, to_single_row)


def _add_sides(
    builder: Builder, examples: Sequence[Any], sides: Sequence[str], globals_tree: Any
) -> SequenceExample:
    """Adds the leaves of examples with sides, and returns a `SequenceExample` of their names.

    Args:
        builder: Receives the leaves.
        examples: One dict per example.
        sides: The keys that hold sequences. Every other key holds one value per example.
        globals_tree: A pytree of the names of the global fields that were already added.
    """
    for index, example in enumerate(examples):
        if type(example) is not dict and not isinstance(example, Mapping):
            raise TypeError(
                f"{builder.format_example_id(index)} is a {type(example).__name__}, but must be a "
                f"dict with the keys {list(sides)}."
            )
    keys = dict.fromkeys(key for example in examples for key in example)
    for side in sides:
        if side not in keys:
            raise ValueError(f"No example has the side {side!r}. The keys are {list(keys)}.")
    tokens = {}
    for key in keys:
        column: Sequence[Any] = [example.get(key) for example in examples]
        path = ("globals", str(key))
        global_names = None
        if key not in sides:
            try:
                global_names = _add_globals(builder, path, column)
            except ValueError as error:
                raise ValueError(
                    f"{error} If {key!r} is a sequence, name it as a side or in exclude_keys=."
                ) from None
        elif not is_text(column[0]):
            if isinstance(column[0], SequenceExample):
                column, global_values = zip(*column, strict=True)
                global_names = builder.add_subtree(path, global_values)
            tokens[key] = _add_tokens(builder, ("tokens", key), column)
        if get_field_names(global_names):
            globals_tree = _insert_global(globals_tree, path, global_names)
    return SequenceExample(tokens, globals_tree)


def _insert_global(globals_tree: Any, path: Path, names: Any) -> Any:
    """Returns `globals_tree` with `names` inserted at `path`, which starts with `"globals"`."""
    if not isinstance(globals_tree, dict | None):
        raise ValueError(f"{path[-1]} has a value per sequence, so globals= must be a dict.")
    return insert_leaf(globals_tree, path[1:], names)


def _move_to_globals(builder: Builder, tree: SequenceExample, has_sides: bool) -> SequenceExample:
    """Moves the dict entries of `tree.tokens` that are scalars or named in `axes=` to `globals`.

    Args:
        builder: Holds the leaves and the options, which are both updated.
        tree: The field names before the move.
        has_sides: Whether the top-level keys of `tree.tokens` are sides, which are never moved.

    Returns:
        The field names after the move.
    """
    declared_names = list(builder.options.axes)
    globals_tree = tree.globals
    moved_names = []
    for name in get_field_names(tree.tokens):
        leaf = builder.leaf_by_name[name]
        is_declared = any(matches_path(declared, leaf.path) for declared in declared_names)
        if not is_declared and _all_have_rows(leaf.values):
            continue
        present = [(index, value) for index, value in enumerate(leaf.values) if value is not None]
        scalars = [(index, value) for index, value in present if is_scalar(value)]
        root = tree.tokens[leaf.path[1]] if has_sides else tree.tokens
        if (is_declared or len(scalars) == len(present)) and _is_dict_entry(root, name):
            del builder.leaf_by_name[name]
            path = ("globals", *leaf.path[1:])
            if not builder.options.is_excluded(path):
                if is_declared:
                    leaf.values = [_stack_values(builder, leaf)]
                new_name = builder.add_leaf(replace(leaf, path=path))
                globals_tree = _insert_global(globals_tree, path, new_name)
            moved_names.append(name)
        elif scalars:
            index, value = scalars[0]
            raise ValueError(
                f"{builder.format_example_id(index)} has {value!r} in {name}, not a sequence. "
                "Pass per-sequence values in globals=."
            )
    # A name may match a field in every side, so a name that has matched is not resolved again.
    global_paths = [builder.leaf_by_name[name].path for name in get_field_names(globals_tree)]
    unmatched_axes = {
        declared: SEQUENCES.name
        for declared in declared_names
        if not any(matches_path(declared, path) for path in global_paths)
    }
    builder.options = replace(builder.options, axes=unmatched_axes)
    tokens = remove_leaves(tree.tokens, moved_names) if moved_names else tree.tokens
    return SequenceExample(tokens, globals_tree)


def _all_have_rows(values: Sequence[Any]) -> bool:
    """Returns whether `values` are all lists or all non-scalar arrays, without a Python loop."""
    if type(values[0]) is list:
        return set(map(type, values)) == {list}
    return all(map(getattr, values, repeat("ndim"), repeat(0)))


def _is_dict_entry(tree: Any, name: str) -> bool:
    """Returns whether the leaf `name` is reached from `tree` through one or more dicts only."""
    children = tree.values() if isinstance(tree, dict) else ()
    return any(child == name or _is_dict_entry(child, name) for child in children)


def _build_columns(builder: Builder, tree: SequenceExample, sides: Sequence[str]) -> Columns:
    """Assigns the axes of `sides` and returns the columns, whose field names are `tree`."""
    if not sides and not get_field_names(tree.tokens):
        raise ValueError("Sequences need at least one numeric field. Turn text into ids first.")
    assign_side_axes(builder, tree.tokens, sides)
    return builder.build(tree)


def read_token_arrays(
    lengths: object, tokens: Any, globals: Any, options: ReadOptions | None = None
) -> Columns:
    """Reads an entire dataset whose arrays are already concatenated.

    Args:
        lengths: `int[G]`, the token count of each sequence, or a dict of them by side.
        tokens: A pytree of arrays with the tokens of all sequences along axis 0.
        globals: A pytree of `[G, ...]` arrays, or `None`.
        options: The field options that the user passed.
    """
    builder = Builder(SEQUENCES, [0], options, is_rows, is_concatenated=True)
    lengths_by_side = lengths if isinstance(lengths, Mapping) else {}
    for side, axis_name in make_side_axes(lengths_by_side).items():
        axis = TOKENS if axis_name == TOKENS.name else Axis(axis_name, AxisKind.EXTRA)
        builder.add_axis(axis, [lengths_by_side[side]])
    if not lengths_by_side:
        builder.add_axis(TOKENS, [lengths])
    token_names = builder.add_subtree(("tokens",), [tokens])
    global_names = builder.add_subtree(("globals",), [globals])
    tree = SequenceExample(token_names, global_names)
    return _build_columns(builder, tree, list(lengths_by_side))


def to_sequence_collection(sequences: Any) -> Any:
    """Transposes a dict of columns, such as a tokenizer's batch output, into a list of dicts.

    Any other collection is returned unchanged.
    """
    if not isinstance(sequences, Mapping):
        return sequences
    if is_dataset_dict(sequences):
        raise TypeError(f"This is a DatasetDict. Choose one of its splits, {list(sequences)}.")
    columns = list(map(to_sequence_collection, sequences.values()))
    lengths = [len(column) if hasattr(column, "__len__") else None for column in columns]
    if len(set(lengths)) != 1 or None in lengths:
        raise TypeError(
            "A dict of sequences needs a column of one length under each key, but the lengths "
            f"are {dict(zip(sequences, lengths, strict=True))}."
        )
    return [dict(zip(sequences, row, strict=True)) for row in zip(*columns, strict=True)]
