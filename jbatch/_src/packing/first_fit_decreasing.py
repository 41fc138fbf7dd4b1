"""Bin-centric first-fit decreasing, for several axes and few examples per bin.

A packed row of sequence pairs is the typical case. Local search then has too few candidate swaps,
and leaves up to a quarter of the capacity unused. Here each bin in turn takes the largest example
that still fits. Sets of examples are bitsets (Python integers with one bit per example, in order of
size), so finding that example takes one `&` per axis.
"""

from bisect import bisect_right

import numpy as np

from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import Plan

# Random chunks of up to this many examples are packed separately, which keeps the bitsets short.
_MAX_CHUNK_EXAMPLES = 2**13
# From this many examples per bin, local search packs as tightly and is faster.
_MIN_LOCAL_SEARCH_EXAMPLES_PER_BIN = 24
# Relative noise on the sort key, so that bins differ between epochs and repeats are separated.
_SORT_NOISE = 0.02


def _make_bitmaps(keys: np.ndarray, key_count: int) -> np.ndarray:
    """Returns `uint8[key_count, G // 8 + 1]`, in which row `k` has bit `g` if `keys[g] == k`."""
    ids = np.arange(len(keys))
    bitmaps = np.zeros((key_count, len(keys) // 8 + 1), np.uint8)
    bits = (1 << ids % 8).astype(np.uint8)
    np.bitwise_or.at(bitmaps, (keys, ids // 8), bits)
    return bitmaps


def _convert_to_bitsets(bitmaps: np.ndarray) -> list[int]:
    return [int.from_bytes(row.tobytes(), "little") for row in bitmaps]


def _index_by_size(sizes: np.ndarray) -> tuple[list[int], list[int]]:
    """Returns the sorted unique sizes, and for each `k` a bitset of examples with the first `k`."""
    unique_sizes, ranks = np.unique(sizes, return_inverse=True)
    bitmaps = _make_bitmaps(ranks + 1, len(unique_sizes) + 1)
    return unique_sizes.tolist(), _convert_to_bitsets(np.bitwise_or.accumulate(bitmaps))


def _fill_bins(sizes: np.ndarray, capacity: np.ndarray, max_examples: int) -> Plan:
    """Fills one bin at a time, always adding the last example that fits.

    Examples whose dominant axis is the bin's emptiest axis are preferred, so that the axes fill
    evenly.

    Args:
        sizes: `int[D, G]`, sorted from the smallest example to the largest.
        capacity: `int[D]`, the capacity of a bin.
        max_examples: The maximum number of examples in a bin.
    """
    totals = sizes.sum(axis=1).clip(1)
    dominant_axes = (sizes / totals[:, None]).argmax(axis=0)
    dominant_bitsets = _convert_to_bitsets(_make_bitmaps(dominant_axes, len(sizes)))
    axis_tables = [
        (axis, row.tolist(), *_index_by_size(row), 1 / totals.item(axis), dominant_bitsets[axis])
        for axis, row in enumerate(sizes)
    ]
    ids: list[int] = []
    offsets = [0]
    unpacked = (1 << sizes.shape[1]) - 1
    while unpacked:
        free_capacity = capacity.tolist()
        stop = len(ids) + max_examples
        candidates = unpacked
        preferred = unpacked
        while candidates and len(ids) < stop:
            selected = (candidates & preferred or candidates).bit_length() - 1
            ids.append(selected)
            unpacked ^= 1 << selected
            candidates = unpacked
            max_free_fraction = 0.0
            for axis, axis_sizes, unique_sizes, size_bitsets, scale, dominant in axis_tables:
                free = free_capacity[axis] - axis_sizes[selected]
                free_capacity[axis] = free
                candidates &= size_bitsets[bisect_right(unique_sizes, free)]
                if free * scale > max_free_fraction:
                    max_free_fraction = free * scale
                    preferred = dominant
        offsets.append(len(ids))
    return Plan(np.array(ids, np.int64), np.array(offsets, np.int64))


class FirstFitDecreasingPacker(Packer):
    """A `Packer` that uses first-fit decreasing when bins hold few examples."""

    def _pack_chunk(
        self, sizes: np.ndarray, rng: np.random.Generator, target_bin_count: int | None
    ) -> Plan:
        if self.example_count >= _MIN_LOCAL_SEARCH_EXAMPLES_PER_BIN * self.min_bin_count:
            return super()._pack_chunk(sizes, rng, target_bin_count)
        example_count = sizes.shape[1]
        relative_sizes = sizes / self.capacity[:, None]
        noise = rng.uniform(1, 1 + _SORT_NOISE, example_count)
        # Each axis is weighted by the number of bins that it needs in total. A matrix product
        # would round differently on each CPU.
        axis_weights = relative_sizes.sum(axis=1, keepdims=True)
        sort_keys = (axis_weights * relative_sizes).sum(axis=0) * noise
        chunk_count = -(-example_count // _MAX_CHUNK_EXAMPLES)
        plans = []
        for chunk_ids in np.array_split(np.arange(example_count), chunk_count):
            order = chunk_ids[sort_keys[chunk_ids].argsort(kind="stable")]
            chunk_plan = _fill_bins(sizes[:, order], self.capacity, self.max_examples)
            plans.append(chunk_plan.relabel(order))
        plan = Plan.concatenate(plans)
        return plan.take(rng.permutation(len(plan)))
