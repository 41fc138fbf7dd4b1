"""Presents columns as builder input, so that a store can be re-read with different options."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.strings import Strings, decode_record
from jbatch._src.ingest.leaves import ABSENT, ConcatenatedRows
from jbatch._src.ingest.options import ReadOptions


def make_concatenated_example(columns: Columns, options: ReadOptions) -> Any:
    """Returns the pytree of one example, with the `ConcatenatedRows` of all examples as leaves.

    The fields that `options` excludes get empty placeholders, and their data is not copied.
    """
    schema = columns.schema

    def copy_rows(name: str) -> ConcatenatedRows:
        field = schema.field_by_name.get(name)
        if field is None:  # The leaf is a size, such as `n_node`.
            sizes = columns.counts[:, schema.axis_index_by_name[name]]
            return ConcatenatedRows(sizes, [1] * len(columns))
        if not field.is_endpoint and options.is_excluded(field.path):
            return ConcatenatedRows(np.zeros(0), [])
        rows = columns.get_values(field)
        row_counts = columns.get_row_counts(field)
        is_present = columns.get_presence(field)
        rows = np.array(rows) if is_present.all() else rows[is_present.repeat(row_counts)]
        lengths = np.where(is_present, row_counts, ABSENT).tolist()
        return ConcatenatedRows(rows, lengths, is_pairwise=bool(field.second_axis))

    return jax.tree.map(copy_rows, schema.tree)


def copy_strings(columns: Columns, source: Columns, options: ReadOptions) -> Columns:
    """Returns `columns` with the string fields of `source` added.

    Args:
        columns: Columns with a single part, derived from `source` example by example.
        source: The original columns. Strings that a new numeric field replaces are not copied.
        options: Names the fields to exclude.
    """
    if not source.has_strings:
        return columns
    new_fields = columns.schema.field_by_name.keys() - source.schema.field_by_name.keys()
    is_kept = cache(lambda name: name not in new_fields and not options.is_excluded((name,)))
    records = (decode_record(source.get_string_record(index)) for index in range(len(columns)))
    kept_records = (
        {name: value for name, value in record.items() if is_kept(name)} for record in records
    )
    return add_strings(columns, kept_records)


def add_strings(columns: Columns, records: Iterable[dict[str, Any]]) -> Columns:
    """Returns `columns` with additional string fields.

    Args:
        columns: Columns with a single part. Their existing strings take precedence.
        records: For each example, its additional strings by field name.
    """
    (part,) = columns.parts
    strings = Strings.encode(
        record | decode_record(columns.get_string_record(index))
        for index, record in enumerate(records)
    )
    return replace(columns, parts=(replace(part, strings=strings),))
