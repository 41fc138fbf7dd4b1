"""Strips the padding that a tokenizer has already added and marked in `attention_mask`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.ragged import compute_starts, make_range_index
from jbatch._src.core.schema import Field
from jbatch._src.core.validation import Side
from jbatch._src.loader.state import digest_arrays
from jbatch._src.sequences.attention_masks import (
    count_masked_tokens,
    find_mask_fields,
    mark_masked_tokens,
)
from jbatch._src.sequences.labels import IGNORE_INDEX, find_label_fields, mark_labels
from jbatch._src.store.writing import split_into_chunks

# The names of fields that may hold a target, which `attention_mask` does not describe.
_TARGET_NAME_PATTERN = re.compile("label|target|decoder")


class TokenRanges(NamedTuple):
    """The range of tokens that a loader reads from each of `G` examples with `D` sides.

    Attributes:
        starts: `int64[D, G]`, the index of the first token.
        lengths: `int64[D, G]`, the number of tokens.
        is_trimmed: Whether any range is shorter than its example.
    """

    starts: np.ndarray
    lengths: np.ndarray
    is_trimmed: bool = False

    @classmethod
    def create_untrimmed(cls, columns: Columns) -> TokenRanges:
        """Returns ranges that cover every token of `columns`."""
        lengths = columns.counts[:, :-1].T.astype(np.int64)
        return cls(np.zeros_like(lengths), lengths)

    def compute_digest(self) -> str:
        """Returns the `data` entry of a saved state."""
        return digest_arrays(*self.lengths, *(self.starts if self.is_trimmed else ()))


class TokenizerPadding(NamedTuple):
    """What a tokenizer's conventions imply about the padding of a dataset.

    Attributes:
        ranges: The tokens from each example's first real token or label to its last.
        fill_values: The default padding value of each field: -100 if it holds that value, or else
            the value that it has at all stripped tokens, if there is one.
        mask_fields: The `attention_mask` of each side that has one.
        label_fields: The integer token fields that hold -100.
    """

    ranges: TokenRanges
    fill_values: dict[Field, np.ndarray]
    mask_fields: list[Field]
    label_fields: list[Field]

    @classmethod
    def from_columns(cls, columns: Columns) -> TokenizerPadding:
        """Detects the padding of `columns`."""
        ranges = TokenRanges.create_untrimmed(columns)
        mask_fields = find_mask_fields(columns)
        label_fields = find_label_fields(columns)
        fill_values: dict[Field, np.ndarray] = {}
        for mask_field in mask_fields:
            fields = [field for field in columns.schema.fields if field.axis == mask_field.axis]
            (ids,) = count_masked_tokens(columns, mask_field).nonzero()
            # Stripping tokens would invalidate the indices that refer to them.
            if not len(ids) or any(field.targets for field in fields):
                continue
            padded = columns.take(ids)
            extents = _find_extents(padded, mask_field, fields, label_fields)
            if (extents[1] < padded.get_row_counts(mask_field)).any():
                side_index = columns.schema.axis_index_by_name[mask_field.axis]
                ranges.starts[side_index, ids] = extents[0]
                ranges.lengths[side_index, ids] = extents[1]
                ranges = ranges._replace(is_trimmed=True)
                fill_values |= _find_fill_values(padded, fields, extents)
        fill_values |= dict.fromkeys(label_fields, np.array(IGNORE_INDEX))
        return cls(ranges, fill_values, mask_fields, label_fields)

    @property
    def side(self) -> Side:
        """The end that the tokenizer padded, or the loader's default if there is no padding."""
        return "post" if self.ranges.is_trimmed and not self.ranges.starts.any() else "pre"


def _find_extents(
    columns: Columns, mask_field: Field, fields: Sequence[Field], label_fields: Sequence[Field]
) -> np.ndarray:
    """Returns `int64[2, G]`, the start and length of the range of real tokens and labels.

    A label on the first padding token, or a target that is longer than its source, is data.
    """
    fields_padded_with_ignore_index = [
        field
        for field in fields
        if field in label_fields and _has_masked_ignore_index(columns, mask_field, field)
    ]
    target_fields = [
        field
        for field in fields
        if field.dtype.kind in "biu"
        and not field.shape
        and _TARGET_NAME_PATTERN.search(field.path[-1])
        and field not in fields_padded_with_ignore_index
    ]
    input_fields = [field for field in fields if field.path[-1] == "input_ids" and not field.shape]
    extents = []
    for chunk in split_into_chunks(columns):
        is_kept = ~mark_masked_tokens(chunk, mask_field)
        for field in fields_padded_with_ignore_index:
            is_kept |= mark_labels(chunk, field)
        for field in target_fields:
            # Such a field is padded with zero, a negative value or the tokenizer's padding id.
            values = chunk.get_values(field)
            is_target = values > 0
            for input_field in input_fields:
                is_target &= values != chunk.get_values(input_field)
            is_kept |= is_target
        extents.append(compute_extents(is_kept, chunk.get_row_counts(mask_field)))
    return np.hstack(extents)


def _has_masked_ignore_index(columns: Columns, mask_field: Field, field: Field) -> bool:
    return any(
        (chunk.get_values(field)[mark_masked_tokens(chunk, mask_field)] == IGNORE_INDEX).any()
        for chunk in split_into_chunks(columns)
    )


def _find_fill_values(
    columns: Columns, fields: Sequence[Field], extents: np.ndarray
) -> dict[Field, np.ndarray]:
    """Returns the value of each of `fields` that has only one value outside of `extents`."""
    fill_values: dict[Field, np.ndarray] = {}
    varying_fields = {field for field in fields if field.path[-1] == "position_ids"}
    for field, values in _iterate_stripped_values(columns, fields, extents):
        fill_value = fill_values.setdefault(field, values[0].copy())
        if not match_rows(values, fill_value).all():
            varying_fields.add(field)
    return {field: value for field, value in fill_values.items() if field not in varying_fields}


def _iterate_stripped_values(
    columns: Columns, fields: Sequence[Field], extents: np.ndarray
) -> Iterator[tuple[Field, np.ndarray]]:
    """Yields each field with its rows outside of `extents`, in chunks that are not empty."""
    start = 0
    for chunk in split_into_chunks(columns):
        counts = chunk.get_row_counts(fields[0])
        is_stripped = ~mark_extents(extents[:, start : start + len(chunk)], counts)
        start += len(chunk)
        for field in fields:
            values = chunk.get_values(field)[is_stripped & chunk.get_presence(field).repeat(counts)]
            if len(values):
                yield field, values


def match_rows(values: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Returns `bool[len(values)]`, `True` for the rows that equal `row`. NaN equals NaN."""
    is_equal = (values == row) | ((values != values) & (row != row))
    return is_equal.all(axis=tuple(range(1, is_equal.ndim)))


def compute_extents(mask: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `int64[2, G]`, the start and length of the range of each example's real tokens.

    Args:
        mask: `[sum(counts)]`, non-zero for real tokens.
        counts: `int[G]`, the number of tokens in each example.
    """
    real_indices = np.append(mask.nonzero()[0], 0)
    starts = compute_starts(counts)
    low, high = real_indices[:-1].searchsorted([starts, starts + counts])
    first_indices = real_indices[low]
    lengths = real_indices[high - 1] - first_indices + 1
    return np.array([first_indices - starts, lengths]) * (high > low)


def mark_extents(extents: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `bool[sum(counts)]`, `True` within the `int[2, G]` starts and lengths `extents`."""
    mask = np.zeros(counts.sum(), bool)
    mask[make_range_index(compute_starts(counts) + extents[0], extents[1])] = True
    return mask
