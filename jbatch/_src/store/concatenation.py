"""Concatenates the columns of several stores, or the chunks of a new store."""

from dataclasses import replace

import numpy as np

from jbatch._src.columns.columns import Columns, Part, narrow_values
from jbatch._src.columns.combining import concatenate_columns, mark_optional, merge_schemas
from jbatch._src.columns.strings import Strings, decode_record
from jbatch._src.core.schema import Field
from jbatch._src.core.trees import remove_leaves
from jbatch._src.ingest.field_names import check_spelling
from jbatch._src.ingest.options import ReadOptions


def consolidate_chunks(chunks: list[Columns]) -> Columns:
    """Returns the examples of all `chunks`, copied into a single part if there are several."""
    if len(chunks) == 1:
        return chunks[0]
    first_example_ids = np.cumsum([0, *map(len, chunks[:-1])])
    chunk_names = list(map(chunks[0].schema.describe_chunk, first_example_ids))
    schema = merge_schemas([chunk.schema for chunk in chunks], chunk_names)
    columns = concatenate_columns(chunks, schema)
    data = {
        field.name: narrow_values(columns.get_stored_values(field), field)
        for field in schema.fields
        if not field.radius
    }
    present = {field.name: columns.get_presence(field) for field in schema.fields if field.optional}
    strings = Strings.encode(columns.decode_strings()) if columns.has_strings else None
    return Columns.from_part(schema, Part(data, present, strings), columns.counts)


def concatenate_stores(
    store_columns: list[Columns], store_names: list[str], optional: tuple[str, ...]
) -> Columns:
    """Returns the examples of several stores in order, sharing their arrays.

    Args:
        store_columns: The columns of each store.
        store_names: How error messages refer to each store.
        optional: User-supplied names of the fields that a store may be missing.
    """
    store_columns = _drop_misassigned_fields(store_columns)
    options = ReadOptions(optional=optional)
    fields = {field.name: field for columns in store_columns for field in columns.schema.fields}
    check_spelling("optional", optional, [field.path for field in fields.values()])
    optional_names = {
        name
        for name, field in fields.items()
        if options.is_optional(field.path) and not field.is_endpoint
    }
    for columns, store_name in zip(store_columns, store_names, strict=True):
        for missing_name in sorted(fields.keys() - columns.schema.field_by_name.keys()):
            _check_no_numeric_strings(columns, store_name, missing_name)
            if missing_name in optional_names and fields[missing_name].targets:
                _check_axis_is_empty(columns, store_name, fields[missing_name])
    schemas = [mark_optional(columns.schema, optional_names) for columns in store_columns]
    return concatenate_columns(store_columns, merge_schemas(schemas, store_names))


def _drop_misassigned_fields(store_columns: list[Columns]) -> list[Columns]:
    """Removes each global field without values whose key has values elsewhere in another store.

    A column of nulls does not show its axis, so it is read as a global field.
    """
    known_paths = {
        field.path
        for columns in store_columns
        for field in columns.schema.fields
        if not field.dtype_is_unknown
    }
    known_keys = {path[1:] for path in known_paths}
    results = []
    for columns in store_columns:
        schema = columns.schema
        keys = [field.path[1:] for field in schema.fields]
        names = {
            field.name
            for field, key in zip(schema.fields, keys, strict=True)
            if field.optional
            and field.axis == schema.axes[-1].name
            and field.path not in known_paths
            and key in known_keys
            and keys.count(key) == 1
        }
        if names:
            fields = tuple(field for field in schema.fields if field.name not in names)
            schema = replace(schema, fields=fields, tree=remove_leaves(schema.tree, names))
        results.append(replace(columns, schema=schema) if names else columns)
    return results


def _check_no_numeric_strings(columns: Columns, store_name: str, field_name: str) -> None:
    """Raises if a numeric field is missing only because its values were read as strings."""
    if not len(columns) or field_name not in decode_record(columns.get_string_record(0)):
        return
    for index in range(len(columns)):
        value = decode_record(columns.get_string_record(index)).get(field_name)
        try:
            numbers = np.asarray(value, float)
        except (ValueError, TypeError):
            continue
        if np.isfinite(numbers).any():
            raise ValueError(
                f"{store_name} has {field_name} as strings, such as {value!r}, but it is numeric "
                "in another part. Convert the column to numbers, with NaN for non-numeric values."
            )


def _check_axis_is_empty(columns: Columns, store_name: str, index_field: Field) -> None:
    """Raises if `columns`, which is missing `index_field`, has rows on that field's axis."""
    axis_index = columns.schema.axis_index_by_name.get(index_field.axis)
    if axis_index is not None and columns.counts[:, axis_index].any():
        raise ValueError(
            f"{store_name} is missing the field {index_field.name}. It holds indices, so it is "
            f"required in every example that has rows on {index_field.axis}."
        )
