"""Finds the field in which a tokenizer marks real tokens, and the tokens that it masks."""

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.schema import Field
from jbatch._src.sequences.labels import count_tokens, iterate_backing_arrays

ATTENTION_MASK = "attention_mask"


def find_mask_fields(columns: Columns) -> list[Field]:
    """Returns the `attention_mask` of each side that has one in which 0 marks padding.

    Raises:
        ValueError: If each sequence has a leading batch axis of 1.
    """
    mask_fields = []
    for side_index, axis in enumerate(columns.schema.axes[:-1]):
        fields = [field for field in columns.schema.fields if field.axis == axis.name]
        candidates = [field for field in fields if field.path[-1] == ATTENTION_MASK]
        for field in candidates:
            if len(field.shape) == 1 and columns.counts[:, side_index].max(initial=0) == 1:
                raise ValueError(
                    f"Each sequence has {field.name} of shape {(1, *field.shape)}, which would be "
                    "one token. Tokenize without return_tensors=, or all the texts in one call."
                )
        candidates = [field for field in candidates if _is_binary_mask(columns, field)]
        if len(fields) > 1 and len(candidates) == 1:
            mask_fields += candidates
    return mask_fields


def _is_binary_mask(columns: Columns, field: Field) -> bool:
    if field.shape or field.targets:
        return False
    if field.dtype.kind in "biu":
        return True
    # An additive mask has no positive value, and its zeros mark real tokens.
    return any((values > 0).any() for values in iterate_backing_arrays(columns, field))


def mark_masked_tokens(columns: Columns, mask_field: Field) -> np.ndarray:
    """Returns a boolean for each token of `columns`, `True` where `mask_field` is a stored zero."""
    is_masked = columns.get_stored_values(mask_field) == 0
    if mask_field.optional:
        is_masked &= columns.get_presence(mask_field).repeat(columns.get_row_counts(mask_field))
    return is_masked


def count_masked_tokens(columns: Columns, mask_field: Field) -> np.ndarray:
    """Returns `int64[G]`, the number of zeros in each example's `mask_field`."""
    if all(values.all() for values in iterate_backing_arrays(columns, mask_field)):
        return np.zeros(len(columns), np.int64)
    return count_tokens(columns, mask_field, mark_masked_tokens)
