"""Random-fit decreasing, for so many axes that local search costs too much for what it gains.

Each round tries one random example in every bin, so a round costs one comparison of two matrices.
The example stays in the bin if it fits.
"""

import math

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.packing.plan import Plan

# With more axes than this, packing uses random fit, and `Budget.fit` uses each axis's variance.
MAX_LOCAL_SEARCH_AXES = 32
# The number of bins that an example tries before it is deferred to the next set of bins.
_MAX_ATTEMPTS = 24


def _assign_bins(
    sizes: np.ndarray, free_capacity: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns `int[G]`, the bin of each example, or -1 if it fits none that it tried.

    Args:
        sizes: `int[G, D]`, in the order in which to assign the examples.
        free_capacity: `int[K, D]`, the free capacity of each bin. Reduced in place.
        rng: Selects the bins to try.
    """
    example_count = len(sizes)
    bin_count = len(free_capacity)
    max_attempts = min(_MAX_ATTEMPTS, 2 * bin_count)
    bin_indices = np.full(example_count, -1)
    attempt_counts = np.zeros(example_count, np.int64)
    pending = bin_indices[:0]
    start = 0
    while start < example_count or len(pending):
        stop = min(start + bin_count - len(pending), example_count)
        pending = np.append(pending, np.arange(start, stop))
        start = stop
        bins = rng.permutation(bin_count)[: len(pending)]
        remaining = free_capacity[bins] - sizes[pending]
        fits = remaining.min(axis=1) >= 0
        free_capacity[bins[fits]] = remaining[fits]
        bin_indices[pending[fits]] = bins[fits]
        attempt_counts[pending] += 1
        pending = pending[~fits & (attempt_counts[pending] < max_attempts)]
    return bin_indices


def pack_random_fit(
    sizes: np.ndarray, capacity: np.ndarray, max_examples: int, rng: np.random.Generator
) -> Plan:
    """Packs examples into the minimum number of bins, and repeats for those that did not fit.

    Args:
        sizes: `int[D, G]`, none above `capacity`.
        capacity: `int[D]`, the capacity of a bin.
        max_examples: The maximum number of examples in a bin.
        rng: The source of all randomness.
    """
    # An extra axis of ones enforces `max_examples`.
    rows = np.ones((sizes.shape[1], len(sizes) + 1), np.int32)
    rows[:, :-1] = sizes.T
    bin_capacity = np.append(capacity, max_examples).astype(np.int32)
    # The largest examples are assigned first, while the bins are still empty.
    unpacked_ids = (rows / bin_capacity).max(axis=1).argsort(kind="stable")[::-1]
    plans = []
    while len(unpacked_ids):
        unpacked_rows = rows[unpacked_ids]
        bin_count = math.ceil((unpacked_rows.sum(axis=0) / bin_capacity).max())
        bin_indices = _assign_bins(unpacked_rows, np.tile(bin_capacity, (bin_count, 1)), rng)
        # Shuffled, so that an example's position in its bin is independent of its size.
        assigned = rng.permutation((bin_indices >= 0).nonzero()[0])
        assigned_bins = bin_indices[assigned]
        counts = np.bincount(assigned_bins)
        ids = unpacked_ids[assigned[assigned_bins.argsort(kind="stable")]]
        plans.append(Plan(ids, compute_offsets(counts[counts > 0])))
        unpacked_ids = unpacked_ids[bin_indices < 0]
    plan = Plan.concatenate(plans)
    return plan.take(rng.permutation(len(plan)))
