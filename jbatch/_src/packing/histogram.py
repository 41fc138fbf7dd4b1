"""Histogram packing, for one axis and few examples per bin.

The search runs on the histogram of lengths and produces patterns: lists of lengths that fill a bin,
each with a repeat count. Its cost does not grow with the number of examples. A radix sort then
assigns examples to the patterns.
"""

from bisect import bisect_right
from collections import Counter

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.packing.plan import Plan

MAX_CAPACITY = 2**14


def _select_length(histogram: np.ndarray, lengths: list[int], gap: int, best_fit: bool) -> int:
    """Returns a length that fills `gap` exactly, or else one of a pair that does.

    Args:
        histogram: `int[capacity + 1]`, the number of unpacked examples of each length.
        lengths: The lengths with a non-zero count, ascending. The first is at most `gap`.
        gap: The free capacity of the bin.
        best_fit: Whether to return the longest length that fits, without looking for a pair.
    """
    longest = lengths[bisect_right(lengths, gap) - 1]
    if best_fit or longest == gap or not 2 * lengths[0] <= gap <= 2 * lengths[-1]:
        return longest
    half = (gap + 1) // 2
    if gap % 2 == 0 and histogram[half] > 1:
        return half
    # Among the pairs that sum to `gap`, the most balanced one saves the short lengths for later.
    (pairs,) = np.minimum(histogram[1:half], histogram[gap - 1 : gap - half : -1]).nonzero()
    if len(pairs):
        return gap - 1 - int(pairs[-1])
    return lengths[bisect_right(lengths, gap // 2) - 1]


def _find_patterns(histogram: np.ndarray, max_examples: int) -> tuple[list[list[int]], list[int]]:
    """Returns patterns that cover `histogram`, and their repeat counts. Zeroes `histogram`."""
    capacity = len(histogram) - 1
    lengths = histogram.nonzero()[0].tolist()
    patterns = []
    repeat_counts = []

    def remove_examples(length: int, count: int) -> None:
        histogram[length] -= count
        if count and not histogram[length]:
            del lengths[bisect_right(lengths, length) - 1]

    while lengths:
        # Lengths above half the capacity need a bin each. After those, a bin starts with the
        # shortest length and adds two long ones, where best-fit would end with three short ones.
        has_long = 2 * lengths[-1] > capacity
        pattern = [lengths[-1] if has_long else lengths[0]]
        remove_examples(pattern[0], 1)
        gap = capacity - pattern[0]
        while lengths and gap >= lengths[0] and len(pattern) < max_examples:
            best_fit = has_long or len(pattern) == max_examples - 1
            length = _select_length(histogram, lengths, gap, best_fit)
            remove_examples(length, 1)
            pattern.append(length)
            gap -= length
        length_counts = Counter(pattern).items()
        extra_repeats = int(min(histogram[length] // count for length, count in length_counts))
        for length, count in length_counts:
            remove_examples(length, count * extra_repeats)
        patterns.append(pattern)
        repeat_counts.append(extra_repeats + 1)
    return patterns, repeat_counts


def pack_histogram(
    lengths: np.ndarray, capacity: int, max_examples: int, rng: np.random.Generator
) -> Plan:
    """Packs examples into bins, which are returned in random order.

    Args:
        lengths: `int[G]`, each from 1 to `capacity`.
        capacity: The capacity of a bin, at most `MAX_CAPACITY`.
        max_examples: The maximum number of examples in a bin.
        rng: Shuffles the bins, and the examples of equal length.
    """
    histogram = np.bincount(lengths, minlength=capacity + 1)
    patterns, repeat_counts = _find_patterns(histogram.copy(), max_examples)
    sorted_ids = lengths.astype(np.uint16).argsort(kind="stable")
    # cursors[n] is the index in `sorted_ids` of the next unassigned example of length n.
    cursors = compute_offsets(histogram).tolist()
    for length in (histogram > 1).nonzero()[0].tolist():
        rng.shuffle(sorted_ids[cursors[length] : cursors[length + 1]])
    pattern_indices = np.arange(len(patterns), dtype=np.min_scalar_type(len(patterns)))
    bin_patterns = pattern_indices.repeat(repeat_counts)
    rng.shuffle(bin_patterns)
    pattern_sizes = np.array([len(pattern) for pattern in patterns], np.int32)
    offsets = compute_offsets(pattern_sizes[bin_patterns])
    starts_by_pattern = offsets[bin_patterns.argsort(kind="stable")]
    ids = np.empty(len(lengths), np.int64)
    first_bin = 0
    for pattern, count in zip(patterns, repeat_counts, strict=True):
        bin_starts = starts_by_pattern[first_bin : first_bin + count]
        for slot, length in enumerate(pattern):
            ids[slot:][bin_starts] = sorted_ids[cursors[length] : cursors[length] + count]
            cursors[length] += count
        first_bin += count
    return Plan(ids, offsets)
