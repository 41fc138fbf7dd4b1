"""Reads, adds, replaces and removes a field across all examples of a store."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jbatch._src.columns.columns import Columns, Part
from jbatch._src.columns.strings import Strings, decode_record
from jbatch._src.core.axes import FEATURE_PARTS, AxisKind
from jbatch._src.core.paths import Path, format_path, matches_path, resolve_path
from jbatch._src.core.schema import Schema
from jbatch._src.core.trees import insert_leaf, remove_leaves
from jbatch._src.ingest.builder import Builder
from jbatch._src.ingest.leaves import Leaf
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.values import has_mask, is_text


@dataclass(frozen=True, eq=False)
class FieldEdit:
    """A validated `with_fields` call. It shares no array with the caller.

    Attributes:
        names: The dotted paths of the fields that are added, replaced or removed.
        schema: The schema of the new numeric fields.
        part: The rows, presence masks and strings of the new fields, in example order.
    """

    names: frozenset[str]
    schema: Schema
    part: Part

    def drop_values(self, names: frozenset[str]) -> Self:
        """Returns this edit without the values of `names`, which a later edit overwrites."""
        if self.names.isdisjoint(names):
            return self
        part = _drop_fields(self.part, names)
        if self.names - self.schema.field_by_name.keys() <= names:
            part = replace(part, strings=None)
        return replace(self, part=part)


def _drop_fields(part: Part, names: Set[str]) -> Part:
    """Returns `part` without the numeric fields in `names`."""

    def filter_entries(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in entries.items() if name not in names}

    data = filter_entries(part.data)
    return replace(
        part, data=data, present=filter_entries(part.present), ranges=filter_entries(part.ranges)
    )


def _find_string_paths(columns: Columns, requested_names: list[str]) -> list[Path]:
    """Returns paths of string-only fields, including at least those matching `requested_names`.

    Each path has a single component, the dotted name of the field.
    """
    numeric_names = columns.schema.field_by_name.keys()
    # Decoding every record is slow, and the first example of each part usually has every field.
    first_indices = (
        [0]
        if columns.part_indices is None
        else np.unique(columns.part_indices, return_index=True)[1]
    )
    string_names = {
        name
        for index in first_indices[: len(columns)]
        for name in decode_record(columns.get_string_record(index))
    }
    known_paths = [(name,) for name in (*string_names, *numeric_names)]
    if columns.has_strings and not all(
        any(matches_path(name, path) for path in known_paths) for name in requested_names
    ):
        string_names = string_names.union(*columns.decode_strings())
    return [(name,) for name in string_names - numeric_names]


def read_field(columns: Columns, name: str) -> np.ndarray:
    """Returns all rows of the field that `name` matches, read-only and masked where missing."""
    paths = [*(field.path for field in columns.schema.fields), *_find_string_paths(columns, [name])]
    field_name = format_path(resolve_path(name, paths, "field()"))
    field = columns.schema.field_by_name.get(field_name)
    if field is None:
        strings = (record.get(field_name) for record in columns.decode_strings())
        rows = np.fromiter(strings, object, len(columns))
    else:
        rows = columns.get_values(field).view()
        is_present = columns.get_presence(field)
        if not is_present.all():
            is_missing = ~is_present.repeat(columns.get_row_counts(field))
            mask = np.broadcast_to(is_missing.reshape(-1, *[1] * (rows.ndim - 1)), rows.shape)
            rows = np.ma.MaskedArray(rows, mask)
    rows.flags.writeable = False
    return rows


def _resolve_edit_path(
    name: str, known_paths: list[Path], schema: Schema, must_exist: bool
) -> Path:
    """Returns the one of `known_paths` that `name` matches, or else the path of a new field."""
    feature_roots = [
        axis.get_path(FEATURE_PARTS[axis.kind])
        for axis in schema.axes
        if axis.kind in FEATURE_PARTS
    ]
    matching_roots = [
        root for root in feature_roots if f"{name}.".startswith(f"{format_path(root)}.")
    ]
    if (
        must_exist
        or name in map(format_path, known_paths)
        or (not matching_roots and any(matches_path(name, path) for path in known_paths))
    ):
        path = resolve_path(name, known_paths, "with_fields()")
        if must_exist or format_path(path) in schema.field_by_name:
            return path
        # The path of a string field is one dotted name. A numeric replacement needs its components.
        return _resolve_edit_path(format_path(path), [], schema, must_exist=False)
    if not matching_roots:
        root_names = list(map(format_path, feature_roots))
        raise ValueError(f"The new field {name!r} needs a full path, under one of {root_names}.")
    root = max(matching_roots, key=lambda path: len(format_path(path)))
    components = name.removeprefix(format_path(root)).split(".")
    return (*root, *filter(None, components))


def read_edit(columns: Columns, fields: Mapping[str, Any], options: ReadOptions) -> FieldEdit:
    """Validates and copies the arguments of `with_fields`.

    Args:
        columns: The examples to edit.
        fields: By field name, the rows of all examples in order, or `None` to remove the field.
        options: The axes, index targets and optionality of the new fields.
    """
    schema = columns.schema
    if not isinstance(fields, Mapping):
        raise TypeError(
            "with_fields takes a dict by dotted path, as in {'nodes.pe': rows}, not a "
            f"{type(fields).__name__}."
        )
    removed_names = [name for name, rows in fields.items() if rows is None]
    string_paths = _find_string_paths(columns, removed_names)
    known_paths = [*(field.path for field in schema.fields if not field.is_endpoint), *string_paths]
    edits = {
        _resolve_edit_path(name, known_paths, schema, must_exist=rows is None): rows
        for name, rows in fields.items()
    }
    added = _build_columns(columns, edits, options)
    for path, rows in edits.items():
        _keep_absence(columns, added, format_path(path), has_mask(rows))
    return FieldEdit(frozenset(map(format_path, edits)), added.schema, added.parts[0])


def _keep_absence(columns: Columns, added: Columns, name: str, is_masked: bool) -> None:
    """Marks a replaced field as absent where it was before, unless a mask says otherwise.

    Args:
        columns: The examples before the edit.
        added: The new fields, which are modified in place.
        name: The dotted path of an edited field.
        is_masked: Whether its new rows have a mask. That decides for the examples that have rows.
    """
    old_field = columns.schema.field_by_name.get(name)
    new_field = added.schema.field_by_name.get(name)
    if old_field is None or new_field is None or not old_field.optional:
        return
    row_counts = added.get_row_counts(new_field)
    stays_absent = ~columns.get_presence(old_field)
    if is_masked:
        stays_absent &= row_counts == 0
    if stays_absent.any():
        (part,) = added.parts
        part.present[name] = part.present[name] & ~stays_absent
        # The rows may be a read-only memory map.
        rows = np.require(part.data[name], requirements="W")
        rows[stays_absent.repeat(row_counts)] = 0
        part.data[name] = rows


def apply_edit(columns: Columns, edit: FieldEdit) -> Columns:
    """Returns `columns` with `edit` applied, sharing the arrays of all other fields."""
    schema = columns.schema
    edited_names = edit.names
    added = Columns.from_part(edit.schema, edit.part, columns.counts)
    numeric_names = edit.schema.field_by_name.keys()
    tree = _edit_tree(schema, added.schema, edited_names)
    edited = _merge_columns(columns, added, edited_names, tree)
    # An example that is missing an optional field may have a string under the same name.
    string_paths = _find_string_paths(columns, list(edited_names - numeric_names))
    string_names = set(map(format_path, string_paths))
    string_names |= {
        field.name for field in schema.fields if field.optional and field.name not in numeric_names
    }
    if added.has_strings or (columns.has_strings and edited_names & string_names):
        record_pairs = zip(columns.decode_strings(), added.decode_strings(), strict=True)
        records = (
            {name: value for name, value in old.items() if name not in edited_names} | new
            for old, new in record_pairs
        )
        edited = _reindex_example_axis(edited, strings=Strings.encode(records))
    return edited


def _build_columns(columns: Columns, edits: dict[Path, Any], options: ReadOptions) -> Columns:
    """Returns columns with the sizes of `columns` and only the new values in `edits`."""
    schema = columns.schema
    builder = Builder(
        schema.axes[-1], [0], options.with_inherited(schema.field_specs), is_concatenated=True
    )
    for axis_index, axis in enumerate(schema.axes[:-1]):
        builder.add_axis(axis, [columns.counts[:, axis_index]])
    for path, rows in edits.items():
        if rows is not None:
            builder.add_leaf(Leaf(path, [rows], is_text(rows)))
    return builder.build(None)


def _edit_tree(schema: Schema, added_schema: Schema, edited_names: Set[str]) -> Any:
    """Returns `schema.tree` without `edited_names` and with the fields of `added_schema`."""
    tree = remove_leaves(schema.tree, edited_names - added_schema.field_by_name.keys())
    for field in added_schema.fields:
        if any(
            field.name != existing.name and field.path == existing.path[: len(field.path)]
            for existing in schema.fields
            if existing.name not in edited_names
        ):
            raise ValueError(
                f"{field.name} contains other fields. Remove them to replace it with an array."
            )
        tree = insert_leaf(tree, field.path, field.name)
    return tree


def _merge_columns(columns: Columns, added: Columns, edited_names: Set[str], tree: Any) -> Columns:
    """Returns `columns` without the fields in `edited_names` and with the fields of `added`."""
    old_schema = columns.schema
    (added_part,) = added.parts
    kept_fields = [field for field in old_schema.fields if field.name not in edited_names]
    fields = [*kept_fields, *added.schema.fields]
    first_axis = old_schema.axes[0]
    if first_axis.kind is AxisKind.TOKEN and all(field.axis != first_axis.name for field in fields):
        raise ValueError("Sequences need at least one field with a row per token.")
    # An extra axis is removed together with its last field.
    used_axes = {name for field in fields for name in (field.axis, *field.targets)}
    used_axes |= old_schema.axis_index_by_name.keys() - {field.axis for field in old_schema.fields}
    kept_axis_indices = [
        index
        for index, axis in enumerate(old_schema.axes)
        if axis.kind is not AxisKind.EXTRA or axis.name in used_axes
    ]
    axes = [old_schema.axes[index] for index in kept_axis_indices]
    schema = Schema.from_fields(axes, fields, tree, old_schema.empty_axes, old_schema.edge_layouts)

    # The added arrays are in example order, which may differ from the row order of the parts.
    start_columns = [columns.starts[:, index] for index in kept_axis_indices]
    offset_columns = {}
    for field in fields:
        source = added if field.name in added.schema.field_by_name else columns
        if source is columns and field.name not in columns.offset_columns:
            continue
        field_starts = source.starts[:, source.get_offset_column(field)]
        equal_columns = [
            index
            for index, starts in enumerate(start_columns)
            if np.array_equal(starts, field_starts)
        ]
        if schema.axis_index_by_name[field.axis] in equal_columns:
            continue
        if equal_columns and equal_columns[0] >= len(axes):
            offset_columns[field.name] = equal_columns[0]
        else:
            offset_columns[field.name] = len(start_columns)
            start_columns.append(field_starts)

    kept_parts = (_drop_fields(part, edited_names) for part in columns.parts)
    parts = tuple(replace(part, data=part.data | added_part.data) for part in kept_parts)
    counts = columns.counts
    if len(axes) < len(old_schema.axes):
        counts = np.ascontiguousarray(counts[:, kept_axis_indices])
    starts = np.stack(start_columns, axis=1)
    merged = Columns(schema, parts, starts, counts, columns.part_indices, offset_columns)
    if added_part.present:
        return _reindex_example_axis(merged, present=added_part.present)
    return merged


def replace_strings(columns: Columns, strings: Strings) -> Columns:
    """Returns the `G` examples of `columns` with the `G` records `strings` instead of their own."""
    return _reindex_example_axis(columns, strings)


def _reindex_example_axis(
    columns: Columns, strings: Strings | None = None, present: dict[str, np.ndarray] | None = None
) -> Columns:
    """Returns columns whose string records and presence masks are indexed by example index.

    Args:
        columns: The `G` examples.
        strings: `G` records that replace the existing ones, or `None` to keep those.
        present: `bool[G]` presence masks to add or replace, by field name.
    """
    schema = columns.schema
    example_axis_index = len(schema.axes) - 1
    masks = {field.name: columns.get_presence(field) for field in schema.fields if field.optional}
    masks |= present or {}
    if strings is None and columns.has_strings:
        strings = Strings.encode(columns.decode_strings())
    # Fields on the example axis keep their rows, through a copy of the old offset column.
    starts = np.column_stack([columns.starts, columns.starts[:, example_axis_index]])
    starts[:, example_axis_index] = np.arange(len(columns))
    offset_columns = dict(columns.offset_columns)
    for field in schema.fields:
        if columns.get_offset_column(field) == example_axis_index:
            offset_columns[field.name] = starts.shape[1] - 1
    parts = tuple(replace(part, present=masks, strings=strings) for part in columns.parts)
    return replace(columns, parts=parts, starts=starts, offset_columns=offset_columns)
