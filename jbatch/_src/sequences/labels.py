"""Finds label fields, in which -100 marks a token without a label, and counts their labels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.axes import SEQUENCES
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Field
from jbatch._src.store.writing import split_into_chunks

# The label that the losses of PyTorch and Hugging Face ignore.
IGNORE_INDEX = -100
_SCAN_ROWS = 2**20


def iterate_backing_arrays(columns: Columns, field: Field) -> Iterator[np.ndarray]:
    """Yields the values of `field` in all parts, in slices. A subset shares its store's parts."""
    for part in columns.parts:
        values = part.data.get(field.name, np.zeros(0))
        for start in range(0, len(values), _SCAN_ROWS):
            yield values[start : start + _SCAN_ROWS]


def can_hold_labels(field: Field) -> bool:
    """Returns whether `field` has a signed integer for each token, and is not an index field."""
    return field.dtype.kind == "i" and field.axis != SEQUENCES.name and not field.targets


def find_label_fields(columns: Columns) -> list[Field]:
    """Returns the integer token fields that hold -100.

    A subset has the label fields of its store, so the batches of all splits have one structure.
    """
    fields = filter(can_hold_labels, columns.schema.fields)
    return [field for field in fields if _holds_ignore_index(columns, field)]


def _holds_ignore_index(columns: Columns, field: Field) -> bool:
    minimums = [
        part.get_value_range(field.name)[0]
        for part in columns.parts
        if field.name in part.data and part.data[field.name].dtype.kind == "i"
    ]
    if min(minimums, default=0) > IGNORE_INDEX:
        return False
    return any((values == IGNORE_INDEX).any() for values in iterate_backing_arrays(columns, field))


def mark_labels(columns: Columns, field: Field) -> np.ndarray:
    """Returns a boolean for each token of `columns`, `True` where `field` is not all -100."""
    is_label = columns.get_values(field) != IGNORE_INDEX
    is_label = is_label.any(axis=tuple(range(1, is_label.ndim)))
    if field.optional:
        is_label &= columns.get_presence(field).repeat(columns.get_row_counts(field))
    return is_label


def count_tokens(
    columns: Columns, field: Field, mark_tokens: Callable[[Columns, Field], np.ndarray]
) -> np.ndarray:
    """Returns `int64[G]`, the tokens of each example for which `mark_tokens` returns `True`."""
    counts = []
    for chunk in split_into_chunks(columns):
        token_offsets = compute_offsets(chunk.get_row_counts(field))
        (indices,) = mark_tokens(chunk, field).nonzero()
        counts.append(np.diff(indices.searchsorted(token_offsets)))
    return np.concatenate(counts)


def find_unlabeled_examples(
    columns: Columns, truncated: Columns, label_fields: Sequence[Field]
) -> np.ndarray:
    """Returns the `int64` ids of the examples in which truncation removes all labels of a field.

    Args:
        columns: The examples.
        truncated: The same examples after truncation.
        label_fields: The fields that hold -100.

    Raises:
        ValueError: If a field keeps no label in any example.
    """
    is_unlabeled = np.zeros(len(columns), bool)
    for field in label_fields:
        has_label = count_tokens(truncated, field, mark_labels) > 0
        (ids,) = (~has_label).nonzero()
        ids = ids[count_tokens(columns.take(ids), field, mark_labels) > 0]
        if len(ids) and not has_label.any():
            raise ValueError(
                f"Truncation to {truncated.get_row_counts(field).max()} tokens leaves only "
                f"{IGNORE_INDEX} in {field.name}, in all {len(ids)} sequences that have labels. "
                f"Use a length of {columns.get_row_counts(field).max()}, or truncate the other "
                "end: truncating='pre' keeps the last tokens, and 'post' the first."
            )
        is_unlabeled[ids] = True
    return is_unlabeled.nonzero()[0]
