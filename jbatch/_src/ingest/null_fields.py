"""Keeps the fields of `optional=` that are `None` in every example of a dataset.

`None` shows neither an axis nor a dtype, and any later chunk may have a value. So readers only log
these fields, and they are added once the entire dataset has been read.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.combining import cast_to_schema
from jbatch._src.core.axes import get_default_axis
from jbatch._src.core.schema import Field, Schema
from jbatch._src.core.trees import insert_leaf
from jbatch._src.ingest.field_names import FieldLog


def extend_schema(schema: Schema, field_log: FieldLog) -> Schema:
    """Returns `schema` with an optional `float32` scalar for each field that never had a value.

    Args:
        schema: The schema of a dataset, or of its last chunk.
        field_log: The fields that were seen in all chunks of the dataset.
    """
    if not field_log.null_paths:
        return schema
    keys_with_values = {path[1:] for path in field_log.paths_with_values}
    for path in sorted(field_log.null_paths - field_log.paths_with_values):
        axis = get_default_axis(path, schema.axes) or schema.axes[-1]
        if axis == schema.axes[-1] or path[0] == "tokens":  # As for a scalar, or a null column.
            axis = schema.axes[-1]
            path = ("globals", *path[1:])
            if path[1:] in keys_with_values:
                continue
        field = Field(path, axis.name, np.dtype(np.float32), (), (), True, dtype_is_unknown=True)
        # A key that holds a dict in other examples is not a field.
        is_container = any(other[: len(path)] == path for other in field_log.paths_with_values)
        if is_container or field.name in schema.field_by_name:
            continue
        with suppress(ValueError):  # Its parent is one array, which cannot have further fields.
            tree = insert_leaf(schema.tree, path, field.name)
            schema = replace(schema, fields=(*schema.fields, field), tree=tree)
    return schema


def add_null_fields(columns: Columns, field_log: FieldLog) -> Columns:
    """Returns `columns` with the fields that `extend_schema` adds, absent from every example."""
    return cast_to_schema(columns, extend_schema(columns.schema, field_log))
