"""Casts columns to a common schema, and concatenates them without copying their arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jbatch._src.columns.columns import Columns, ExampleIds, Part, can_widen
from jbatch._src.core.dtypes import cast_losslessly, cast_with_rounding, is_inexact
from jbatch._src.core.schema import Field, Schema


def cast_to_schema(
    columns: Columns,
    schema: Schema,
    example_ids: ExampleIds | None = None,
    rounds_floats: bool = False,
) -> Columns:
    """Returns `columns` with `schema`. Only arrays that a gather cannot widen are copied.

    Args:
        columns: The examples to cast.
        schema: A schema that includes every axis and field of `columns`.
        example_ids: The id of each example in error messages. Defaults to its index.
        rounds_floats: Whether floats may be rounded to a narrower float dtype.
    """
    if schema == columns.schema:
        return columns
    axis_count = len(schema.axes)
    axis_indices = [schema.axis_index_by_name[axis.name] for axis in columns.schema.axes]
    added_axis_count = axis_count - len(axis_indices)
    counts = np.zeros((len(columns), axis_count), np.int32)
    counts[:, axis_indices] = columns.counts
    starts = np.zeros((len(columns), columns.starts.shape[1] + added_axis_count), np.int64)
    starts[:, [*axis_indices, *range(axis_count, starts.shape[1])]] = columns.starts
    parts = []
    for part in columns.parts:
        data = {}
        for name, rows in part.data.items():
            field = schema.field_by_name.get(name)
            if field is None:  # Only a field without values may be omitted.
                continue
            converted: np.ndarray | None = rows
            if not len(rows) or columns.schema.field_by_name[name].dtype_is_unknown:
                # The entry remains, since an example without rows may still have the field.
                converted = np.zeros((len(rows), *field.shape), field.dtype)
            elif not can_widen(rows.dtype, field):
                may_round = rounds_floats and is_inexact(rows.dtype)
                converted = (cast_with_rounding if may_round else cast_losslessly)(
                    rows, field.dtype
                )
            if converted is None:
                raise _make_cast_error(columns, field, example_ids)
            data[name] = converted
        parts.append(replace(part, data=data))
    offset_columns = {
        name: column + added_axis_count for name, column in columns.offset_columns.items()
    }
    return Columns(schema, tuple(parts), starts, counts, columns.part_indices, offset_columns)


def _make_cast_error(
    columns: Columns, expected: Field, example_ids: ExampleIds | None
) -> ValueError:
    """Returns an error that names the first example that cannot be cast to `expected.dtype`."""
    actual = columns.schema.field_by_name[expected.name]

    def is_lossy(index: int) -> bool:
        values = columns.take(slice(index, index + 1)).get_values(actual)
        return cast_losslessly(values, expected.dtype) is None

    index = next(filter(is_lossy, range(len(columns))), 0)
    example_id = index if example_ids is None else example_ids[index]
    return ValueError(
        f"{columns.schema.example_type_name} {example_id} has {actual.dtype}{list(actual.shape)} "
        f"rows in {actual.name}, which cannot be cast losslessly to the "
        f"{expected.dtype}{list(expected.shape)} of the other examples. Use one dtype for the "
        "field in all examples."
    )


def conform_to_schema(
    columns: Columns, schema: Schema, example_ids: ExampleIds, rounds_floats: bool = False
) -> Columns:
    """Returns `columns` cast to a schema that is already fixed.

    Args:
        columns: The examples to cast.
        schema: The schema that determines the shapes of the batches.
        example_ids: The id of each example in error messages.
        rounds_floats: Whether floats may be rounded to a narrower float dtype.

    Raises:
        ValueError: If `columns` is incompatible with `schema`, or would add an axis or a field.
    """
    if schema == columns.schema:
        return columns
    if len(example_ids) > 1:
        subject = schema.describe_chunk(example_ids[0])
    else:
        subject = f"{schema.example_type_name} {example_ids[0]}"
    required_names = [
        field.name
        for field in columns.schema.fields
        if field.name not in schema.field_by_name
        and field.axis in schema.axis_index_by_name
        and not (field.optional or field.dtype_is_unknown)
    ]
    if required_names:
        raise ValueError(
            f"{subject} has {', '.join(required_names)}, unlike earlier examples, which determined "
            f"the batch shape. If only some examples have it, pass optional={required_names}, and "
            "also put an example that has it first or pass one as a stream's template=."
        )
    merged = schema.merge(columns.schema, subject)
    new_names = [axis.name for axis in merged.axes if axis.name not in schema.axis_index_by_name]
    for field in columns.schema.fields:
        expected = schema.field_by_name.get(field.name)
        if not field.dtype_is_unknown and (expected is None or expected.shape != field.shape):
            new_names.append(field.name)
    if new_names:
        raise ValueError(
            f"{subject} has {', '.join(new_names)}, unlike the examples that determined the batch "
            "shape. Put an example with every field and type first, pass one as a stream's "
            "template=, or build a store of all examples."
        )
    return cast_to_schema(columns, schema, example_ids, rounds_floats)


def merge_schemas(schemas: Iterable[Schema], names: Sequence[str]) -> Schema:
    """Returns a schema that fits all `schemas`. An error gives the `names` of two that conflict."""
    name_by_schema: dict[tuple[Schema, object], str] = {}
    for schema, name in zip(schemas, names, strict=True):
        name_by_schema.setdefault((schema, (schema.empty_axes, schema.edge_layouts)), name)
    # A field that is optional in any schema is optional in all, regardless of their order.
    optional_names = {
        field.name for schema, _ in name_by_schema for field in schema.fields if field.optional
    }
    named_schemas = [
        (mark_optional(schema, optional_names), name)
        for (schema, _), name in name_by_schema.items()
    ]
    merged, _ = named_schemas[0]
    for index, (schema, name) in enumerate(named_schemas):
        try:
            merged = merged.merge(schema, name)
        except ValueError:
            # Merge pairwise, to raise an error that also names the earlier schema.
            for earlier_schema, earlier_name in named_schemas[:index]:
                earlier_schema.merge(schema, name, earlier_name[0].lower() + earlier_name[1:])
            raise
    return merged


def mark_optional(schema: Schema, names: set[str]) -> Schema:
    """Returns `schema` with `optional` set on the fields whose dotted path is in `names`."""
    if not names:
        return schema
    fields = [
        replace(field, optional=field.optional or field.name in names) for field in schema.fields
    ]
    return replace(schema, fields=tuple(fields))


def concatenate_columns(chunks: Sequence[Columns], schema: Schema) -> Columns:
    """Returns the examples of all `chunks` in order, cast to `schema`, which must fit them all."""
    chunks = [cast_to_schema(chunk, schema) for chunk in chunks]
    axis_count = len(schema.axes)
    # A field needs a separate offset column if it has one in any chunk.
    separate_fields = [
        field
        for field in schema.fields
        if any(field.name in chunk.offset_columns for chunk in chunks)
    ]
    offset_columns = {
        field.name: column for column, field in enumerate(separate_fields, axis_count)
    }
    parts: list[Part] = []
    chunk_starts = []
    chunk_part_indices = []
    for chunk in chunks:
        if separate_fields:
            selected = [*range(axis_count), *map(chunk.get_offset_column, separate_fields)]
            chunk_starts.append(chunk.starts[:, selected])
        else:
            chunk_starts.append(chunk.starts[:, :axis_count])
        local_indices = chunk.part_indices
        if local_indices is None:
            local_indices = np.zeros(len(chunk), np.int32)
        chunk_part_indices.append(local_indices + len(parts))
        parts += chunk.parts
    starts = np.concatenate(chunk_starts)
    counts = np.concatenate([chunk.counts for chunk in chunks])
    part_indices = np.concatenate(chunk_part_indices) if len(parts) > 1 else None
    return Columns(schema, tuple(parts), starts, counts, part_indices, offset_columns)
