"""The token ranges that saved states of earlier releases refer to. Their results must not change.

Format 1 treated a tokenizer's padding as tokens. The first release of format 2 stripped it as far
as every field held its majority value.
"""

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.schema import Field
from jbatch._src.sequences.attention_masks import ATTENTION_MASK
from jbatch._src.sequences.tokenizer_padding import (
    TokenRanges,
    compute_extents,
    mark_extents,
    match_rows,
)
from jbatch._src.store.writing import split_into_chunks

_MEDIAN_SAMPLE_SIZE = 2**14


def find_majority_ranges(columns: Columns) -> TokenRanges:
    """Returns the ranges that remain after stripping each field's majority value."""
    ranges = TokenRanges.create_untrimmed(columns)
    is_trimmed = False
    for side_index, axis in enumerate(columns.schema.axes[:-1]):
        fields = [
            field
            for field in columns.schema.fields
            if field.axis == axis.name and field.path[-1] != "position_ids"
        ]
        mask_fields = list(filter(_is_integer_mask, fields))
        if len(fields) > 1 and len(mask_fields) == 1:
            is_trimmed |= _trim_side(ranges, columns, side_index, mask_fields[0], fields)
    return ranges._replace(is_trimmed=is_trimmed)


def _trim_side(
    ranges: TokenRanges, columns: Columns, side_index: int, mask_field: Field, fields: list[Field]
) -> bool:
    """Shortens one side of `ranges` in place, and returns whether any range changed."""
    (ids,) = (columns.get_presence(mask_field) & (ranges.lengths[side_index] > 0)).nonzero()
    candidates = columns.take(ids)
    last_indices = ranges.lengths[side_index, ids] - 1
    is_left_padded = _take_tokens(candidates, mask_field, np.zeros_like(last_indices)) == 0
    is_right_padded = _take_tokens(candidates, mask_field, last_indices) == 0
    ids = ids[is_left_padded | is_right_padded]
    if not len(ids) or any(field.targets for field in fields):
        return False
    chunk_extents = []
    fill_values: dict[Field, np.ndarray] = {}
    for chunk in split_into_chunks(columns.take(ids)):
        counts = chunk.get_row_counts(mask_field)
        is_real = mark_extents(compute_extents(chunk.get_stored_values(mask_field), counts), counts)
        is_kept = is_real.copy()
        for field in fields:
            (indices,) = (~is_real & chunk.get_presence(field).repeat(counts)).nonzero()
            values = chunk.get_values(field)[indices]
            if not len(values):
                continue
            if field not in fill_values:
                majority_row = _find_majority_row(values)
                if majority_row is None:
                    return False
                fill_values[field] = majority_row
            is_kept[indices[~match_rows(values, fill_values[field])]] = True
        chunk_extents.append(compute_extents(is_kept, counts))
    starts, lengths = np.hstack(chunk_extents)
    is_trimmed = bool((lengths < ranges.lengths[side_index, ids]).any())
    ranges.starts[side_index, ids] = starts
    ranges.lengths[side_index, ids] = lengths
    return is_trimmed


def _is_integer_mask(field: Field) -> bool:
    return field.path[-1] == ATTENTION_MASK and field.dtype.kind in "biu" and not field.shape


def _find_majority_row(values: np.ndarray) -> np.ndarray | None:
    """Returns the row that more than half of `values` equal, or `None`."""
    # A majority value is also the median.
    sample = np.sort(values[:: len(values) // _MEDIAN_SAMPLE_SIZE + 1], axis=0)
    median = sample[len(sample) // 2].copy()
    return median if match_rows(values, median).mean() > 0.5 else None


def _take_tokens(columns: Columns, field: Field, indices: np.ndarray) -> np.ndarray:
    """Returns the value of `field` at token `indices[g]` of each example `g`."""
    return columns.slice_rows(field.axis, indices, np.ones_like(indices)).get_values(field)
