"""Truncates or splits sequences to a maximum length, and chooses bucket lengths.

An example has `D` sides, such as a source and a target, each with its own length. A plain sequence
has one side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.ragged import compute_offsets, concatenate_ranges
from jbatch._src.core.validation import Overlong, Side
from jbatch._src.sampling.buckets import find_optimal_partition
from jbatch._src.sampling.fitting import round_up

# The search for buckets is quadratic in the number of candidate lengths.
_MAX_CANDIDATE_LENGTHS = 512


class Pieces(NamedTuple):
    """The `P` token ranges of examples that are written to rows.

    Attributes:
        example_ids: `int64[P]`, the id of each piece's example.
        starts: `int64[D, P]`, the index of each piece's first token in its example.
        lengths: `int64[D, P]`, the number of tokens in each piece.
        mask: `bool[P]`, `False` for a skipped example, whose piece has its full length.
    """

    example_ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    mask: np.ndarray

    def offset_starts(self, offsets: np.ndarray) -> Pieces:
        """Returns the pieces with `int[D, G]` `offsets` of their examples added to `starts`."""
        return self._replace(starts=self.starts + offsets[:, self.example_ids])

    def slice_columns(self, columns: Columns) -> Columns:
        """Returns a view of the examples' `columns` that has one example for each piece."""
        columns = columns.take(self.example_ids)
        for starts, lengths, axis in zip(
            self.starts, self.lengths, columns.schema.axes, strict=False
        ):
            columns = columns.slice_rows(axis.name, starts, lengths)
        return columns


def cut_sequences(
    lengths: np.ndarray,
    max_lengths: np.ndarray,
    overlong: Overlong,
    truncating: Sequence[Side],
    sides: Sequence[str] = (),
    reported_ids: np.ndarray | None = None,
) -> Pieces:
    """Applies the `overlong` policy, and returns the resulting pieces.

    Args:
        lengths: `int[D, G]`, the number of tokens in each example.
        max_lengths: `int[D]`, the number of tokens that a row holds.
        overlong: The policy for longer examples: `"error"`, `"skip"`, `"split"` or `"truncate"`.
        truncating: For each side, whether truncation removes the first (`"pre"`) or the last
            (`"post"`) tokens.
        sides: The names of the sides, for error messages. Empty for plain sequences.
        reported_ids: `int[G]`, the id of each example in error messages. Defaults to its index.
    """
    lengths = lengths.astype(np.int64)
    example_ids = np.arange(lengths.shape[1])
    if overlong == "split":
        if len(max_lengths) > 1:
            raise ValueError(
                f"overlong='split' cannot determine which parts of {list(sides)} belong together. "
                "Use 'truncate' or 'skip'."
            )
        piece_counts = np.maximum(-(-lengths[0] // max_lengths), 1)
        starts = concatenate_ranges(np.zeros_like(piece_counts), piece_counts)[None] * max_lengths
        example_ids = example_ids.repeat(piece_counts)
        piece_lengths = np.minimum(lengths[:, example_ids] - starts, max_lengths)
        return Pieces(example_ids, starts, piece_lengths, np.ones(len(example_ids), bool))
    excess = np.maximum(lengths - max_lengths[:, None], 0)
    if overlong == "error" and excess.any():
        index, side = np.argwhere(excess.T)[0]
        example_id = index if reported_ids is None else reported_ids[index]
        location = f" in {sides[side]}" if sides else ""
        policies = "'truncate' or 'skip'" if sides else "'split', 'truncate' or 'skip'"
        raise ValueError(
            f"Sequence {example_id} has {lengths[side, index]} tokens{location}, but a row holds "
            f"{max_lengths[side]}. Use a length of {lengths[side].max()}, or pass "
            f"overlong={policies}."
        )
    if overlong == "skip":
        return Pieces(example_ids, np.zeros_like(excess), lengths, ~excess.any(axis=0))
    starts = excess * np.array([[end == "pre"] for end in truncating])
    return Pieces(example_ids, starts, lengths - excess, np.ones(len(example_ids), bool))


def compute_max_segments(
    lengths: np.ndarray, max_lengths: np.ndarray, max_repeats: np.ndarray
) -> int:
    """Returns an upper bound on the examples in a packed row, at most one per token slot.

    Args:
        lengths: `int[D, G]`, the number of tokens in each example.
        max_lengths: `int[D]`, the number of tokens that a row holds.
        max_repeats: `[G]`, the maximum number of occurrences of each example in an epoch.
    """
    max_segments = int(max_lengths.sum())
    for side_lengths, max_length in zip(lengths, max_lengths, strict=True):
        histogram = np.bincount(side_lengths, max_repeats).astype(np.int64)
        token_offsets = compute_offsets(histogram * np.arange(len(histogram)))
        # All examples shorter than `cutoff` fit in one row, and some of that length may fit too.
        cutoff = int(token_offsets.searchsorted(max_length, side="right")) - 1
        segment_count = histogram[:cutoff].sum()
        if cutoff < len(histogram):
            segment_count += (max_length - token_offsets[cutoff]) // cutoff
        max_segments = min(max_segments, int(segment_count))
    return max(max_segments, 1)


def assign_buckets(lengths: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Returns `int[G]`, the index of the first bucket that holds each example.

    Args:
        lengths: `int[D, G]`, the number of tokens in each example.
        buckets: `int[K, D]`, the row lengths, non-decreasing on every side.
    """
    indices_by_side = list(map(np.searchsorted, buckets.T, lengths))
    return np.max(indices_by_side, axis=0)


def choose_buckets(lengths: np.ndarray, max_lengths: np.ndarray, max_buckets: int) -> np.ndarray:
    """Returns `int[K, D]`, the row lengths of the buckets, non-decreasing on every side.

    Args:
        lengths: `int[D, G]`, the number of tokens in each example.
        max_lengths: `int[D]`, the maximum row length.
        max_buckets: The maximum `K`.
    """
    if not lengths.size:
        return max_lengths[None]
    # Examples are ranked by the side that fills the largest fraction of its row.
    scale = int(max_lengths.max())
    scaled_lengths = (-(-lengths * scale // max_lengths[:, None])).max(axis=0)
    boundaries = _find_bucket_boundaries(scaled_lengths, scale, max_buckets)
    longest_by_bucket = [
        lengths.max(axis=1, initial=0, where=scaled_lengths <= boundary) for boundary in boundaries
    ]
    rounded_by_side = list(map(_round_row_lengths, np.transpose(longest_by_bucket), max_lengths))
    return np.unique(np.transpose(rounded_by_side), axis=0)


def _round_row_lengths(lengths: np.ndarray, max_length: int) -> np.ndarray:
    """Rounds `lengths` up to candidate row lengths: multiples of 8, or else `max_length`."""
    step = round_up(-(-max_length // _MAX_CANDIDATE_LENGTHS), 8)
    return round_up(lengths, step).clip(min(step, max_length), max_length)


def _find_bucket_boundaries(lengths: np.ndarray, max_length: int, max_buckets: int) -> np.ndarray:
    """Returns up to `max_buckets` row lengths that minimize the padding of `int[G]` `lengths`."""
    candidates, counts = np.unique(_round_row_lengths(lengths, max_length), return_counts=True)
    if len(candidates) <= max_buckets:
        return candidates
    # cost[i, j] is the number of token slots in one bucket for candidates i to j.
    prefix_sums = compute_offsets(counts)
    cost = (prefix_sums[1:] - prefix_sums[:-1, None]) * candidates
    return candidates[find_optimal_partition(cost, max_buckets)]
