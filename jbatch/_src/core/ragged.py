"""Offsets and index ranges of ragged arrays."""

import numpy as np

# Above this mean range length, one slice per range is faster than one index per row; see
# benchmarks/reading.py.
_MIN_SLICE_LENGTH = 100


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Returns the prefix sums of `counts` along axis 0, from 0 up to and including the total.

    Args:
        counts: `int[K, ...]`, the lengths of `K` consecutive segments.

    Returns:
        `int64[K + 1, ...]`. Segment `k` is `offsets[k] : offsets[k + 1]`.
    """
    offsets = np.zeros((len(counts) + 1, *counts.shape[1:]), np.int64)
    counts.cumsum(axis=0, out=offsets[1:])
    return offsets


def compute_starts(counts: np.ndarray) -> np.ndarray:
    """Returns `int64[K, ...]`, the exclusive prefix sums of `int[K, ...]` counts along axis 0."""
    return compute_offsets(counts)[:-1]


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `int64[sum(counts)]`, the ranges `starts[k] : starts[k] + counts[k]` in order."""
    indices = (starts - compute_starts(counts)).repeat(counts)
    indices += np.arange(len(indices))
    return indices


def _are_contiguous(starts: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether each range starts where the previous one stops."""
    return not (starts[1:] != starts[:-1] + counts[:-1]).any()


def make_range_index(starts: np.ndarray, counts: np.ndarray) -> np.ndarray | slice:
    """Returns `concatenate_ranges(starts, counts)`, as a slice if the ranges are contiguous."""
    if not _are_contiguous(starts, counts):
        return concatenate_ranges(starts, counts)
    row_count = int(counts.sum())
    start = int(starts[0]) if row_count else 0
    return slice(start, start + row_count)


def take_ranges(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `rows[starts[k] : starts[k] + counts[k]]` over all `k`.

    Args:
        rows: `[N, ...]`, the array to read.
        starts: `int[K]`, the first row of each range.
        counts: `int[K]`, the length of each range.

    Returns:
        `[sum(counts), ...]`: a view of `rows` if the ranges are contiguous, else a new array.
    """
    if counts.sum() > _MIN_SLICE_LENGTH * len(counts) and not _are_contiguous(starts, counts):
        slices = map(slice, starts.tolist(), (starts + counts).tolist())
        return np.concatenate([*map(np.asarray(rows).__getitem__, slices)])
    index = make_range_index(starts, counts)
    if isinstance(index, slice):
        return rows[index]
    # `take` is faster than indexing, but first copies an input that is not C-contiguous.
    if rows.flags.c_contiguous:
        return rows.take(index, axis=0)
    return rows.T.take(index, axis=-1).T if rows.flags.f_contiguous else rows[index]
