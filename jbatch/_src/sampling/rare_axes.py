"""Fits the axes on which most graphs have no rows, such as that of a rare node type.

The mean of such an axis says little about a batch: one ordinary graph exceeds it, and graphs that
have rows on it may be adjacent. So the other axes determine the batch size, and trial packings
then choose the capacity of the rare ones.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jbatch._src.packing.plan import Plan

# The candidates, as fractions of the range from the lowest to the highest useful capacity.
_CAPACITY_FRACTIONS = (1, 0.8, 0.6, 0.45, 0.33, 0.25, 0.18, 0.12, 0.06, 0)

# `int[D, G]` sizes, and a function that packs them under an `int[D]` capacity.
Trial = tuple[np.ndarray, Callable[[np.ndarray], Plan]]


def find_rare_axes(sizes: np.ndarray) -> np.ndarray:
    """Returns `bool[D]`, whether some but under half of `int[D, G]` `sizes` are non-zero.

    The axis with the most rows is never rare.
    """
    graph_counts = np.count_nonzero(sizes, axis=1)
    is_rare = (graph_counts > 0) & (2 * graph_counts < sizes.shape[1])
    is_rare[sizes.sum(axis=1).argmax()] = False
    return is_rare


def find_significant_axes(totals: np.ndarray) -> np.ndarray:
    """Returns `bool[D]`, whether each of the `[D]` row `totals` is over 1% of all rows."""
    return totals * 100 > totals.sum()


def fit_rare_axes(
    min_capacity: np.ndarray,
    is_rare: np.ndarray,
    trials: Sequence[Trial],
    round_capacity: Callable[[np.ndarray], np.ndarray],
    tolerance: float,
) -> np.ndarray:
    """Returns `min_capacity`, with the rare axes enlarged so that an epoch has the fewest slots.

    Args:
        min_capacity: `int[D]`, final on the other axes, and a lower bound on the rare ones.
        is_rare: `bool[D]`, the axes to enlarge.
        trials: The orders in which the graphs may be packed. The worst one counts.
        round_capacity: Rounds a `float[D]` capacity up to a valid one.
        tolerance: The maximum factor by which the rare axes may increase the number of batches.
    """
    max_capacity = min_capacity
    min_bin_counts = []
    for sizes, pack in trials:
        plan = pack(np.maximum(min_capacity, sizes.sum(axis=1) * is_rare))
        max_totals = [plan.totals(row).max() for row in sizes]
        max_capacity = np.maximum(max_capacity, max_totals)
        min_bin_counts.append(len(plan))
    best_capacity = round_capacity(max_capacity)
    best_cost = np.inf
    previous_capacity = None
    for fraction in _CAPACITY_FRACTIONS:
        capacity = round_capacity(min_capacity + fraction * (max_capacity - min_capacity))
        if previous_capacity is not None and (capacity == previous_capacity).all():
            continue
        previous_capacity = capacity
        bin_counts = np.array([len(pack(capacity)) for _, pack in trials])
        growth = (bin_counts / min_bin_counts).max()
        if growth > tolerance:
            break
        cost = growth * capacity.sum()
        if cost < best_cost:
            best_capacity = capacity
            best_cost = cost
    return best_capacity
