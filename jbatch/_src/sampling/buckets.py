"""Groups graphs by size into buckets, each with its own dense shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import check_integer
from jbatch._src.packing.binners import compute_largest_batch
from jbatch._src.sampling.budget import Budget, check_budget
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable
from jbatch._src.sampling.systematic import SystematicSampler

# The search is quadratic in the number of candidate widths.
_MAX_CANDIDATE_WIDTHS = 512
# The last bits of `np.geomspace` depend on the CPU, and decide a threshold that is an integer.
_THRESHOLD_TOLERANCE = 1e-12


def fit_buckets(
    sizes: Mapping[str, Any],
    batch_size: int,
    n_buckets: int,
    weights: ArrayLike | None = None,
    epoch_size: int | None = None,
    is_legacy: bool = False,
) -> tuple[Budget, ...]:
    """Returns budgets by ascending `max_nodes`, with the fewest padded node pairs per epoch.

    A bucket's graphs are divided evenly among its batches, so that a few large graphs take few
    graph slots. Its other axes hold any such batch, and are no shorter than in the previous bucket.

    Args:
        sizes: A mapping from axis to `int[G]` sizes, such as `store.sizes`.
        batch_size: The maximum number of graphs in a batch.
        n_buckets: The maximum number of budgets.
        weights: `float[G]`, the sampling weights.
        epoch_size: The number of graphs sampled per epoch.
        is_legacy: Whether to return the budgets of earlier releases, to resume their states.
    """
    batch_size = check_integer("batch_size", batch_size)
    table = SizeTable.from_mapping(sizes)
    n_buckets = check_integer("n_buckets", n_buckets)
    node_counts = table.count_nodes().clip(1)
    frequencies = _compute_frequencies(table.values.shape[1], weights, epoch_size)
    widths = _select_candidate_widths(node_counts, 0 if is_legacy else _THRESHOLD_TOLERANCE)
    width_frequencies = np.bincount(widths.searchsorted(node_counts), frequencies, len(widths))
    cost = _compute_bucket_costs(widths, width_frequencies, batch_size)
    widths = widths[find_optimal_partition(cost, n_buckets)]
    bucket_indices = widths.searchsorted(node_counts)
    capacity = np.ones(len(table.axes), np.int64)
    budgets = []
    for bucket, width in enumerate(widths.tolist()):
        in_bucket = bucket_indices == bucket
        bucket_frequencies = frequencies[in_bucket]
        graph_count = int(_divide_into_batches(bucket_frequencies.sum(), batch_size)[1])
        # With weights, a graph may occur several times in one batch.
        repeats = np.ceil(bucket_frequencies).clip(1, graph_count).astype(int)
        bucket_sizes = table.values[:, in_bucket].repeat(repeats, axis=1)
        capacity = np.maximum(capacity, compute_largest_batch(bucket_sizes, graph_count))
        lengths = dict(zip(table.axes, (capacity + table.reserved).tolist(), strict=True))
        budgets.append(Budget(lengths | {MAX_NODES: width}, n_graph=graph_count + 1))
    return tuple(budgets)


def _compute_frequencies(
    graph_count: int, weights: ArrayLike | None, epoch_size: int | None
) -> np.ndarray:
    """Returns `float64[G]`, the expected number of occurrences of each graph in an epoch."""
    if weights is None and epoch_size is None:
        return np.ones(graph_count)
    (allocation,) = SystematicSampler(graph_count, weights, epoch_size).allocations
    certain_counts = np.bincount(allocation.certain_ids, minlength=graph_count)
    return certain_counts + np.bincount(
        allocation.candidate_ids, allocation.probabilities, graph_count
    )


def _select_candidate_widths(node_counts: np.ndarray, tolerance: float) -> np.ndarray:
    """Returns the node counts at which a bucket may end, ascending and including the largest."""
    widths = np.unique(node_counts) if len(node_counts) else np.ones(1, np.int64)
    if len(widths) <= _MAX_CANDIDATE_WIDTHS:
        return widths
    thresholds = np.geomspace(widths[0], widths[-1], _MAX_CANDIDATE_WIDTHS) * (1 + tolerance)
    indices = widths.searchsorted(thresholds[1:], side="right") - 1
    return np.union1d(widths[indices], widths[-1])


def _divide_into_batches(
    expected_counts: np.ndarray, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the number of batches for `expected_counts` graphs, and the size of the largest."""
    graph_counts = np.ceil(expected_counts - 1e-6).clip(1)
    batch_counts = np.ceil(graph_counts / batch_size)
    return batch_counts, np.ceil(graph_counts / batch_counts)


def _compute_bucket_costs(
    widths: np.ndarray, frequencies: np.ndarray, batch_size: int
) -> np.ndarray:
    """Returns `float[C, C]`: at `[i, j]`, the padded node pairs of a bucket for widths `i` to `j`.

    Args:
        widths: `int[C]`, the candidate widths, ascending.
        frequencies: `float[C]`, the expected number of graphs of each width per epoch.
        batch_size: The maximum number of real graphs in a batch, which also has a padding graph.
    """
    prefix_sums = np.append(0, frequencies.cumsum())
    expected_counts = prefix_sums[1:] - prefix_sums[:-1, None]
    batch_counts, graph_counts = _divide_into_batches(expected_counts, batch_size)
    return batch_counts * (graph_counts + 1) * widths.astype(float) ** 2


def find_optimal_partition(cost: np.ndarray, max_buckets: int) -> list[int]:
    """Partitions `C` sorted candidates into contiguous buckets, by dynamic programming.

    Args:
        cost: `[C, C]`. Entry `[i, j]` is the cost of one bucket for candidates `i` to `j`,
            inclusive. Entries with `i > j` are ignored.
        max_buckets: The maximum number of buckets.

    Returns:
        The index of each bucket's last candidate, ascending, for the lowest total cost.
    """
    candidate_count = len(cost)
    cost = np.where(np.tri(candidate_count, k=-1, dtype=bool), np.inf, cost)
    # prefix_cost[j] is the lowest cost of candidates 0 to j, and first_indices[k][j] is where the
    # last of at most k + 1 buckets starts in that solution.
    prefix_cost = cost[0]
    first_indices = [np.zeros(candidate_count, int)]
    for _ in range(min(max_buckets, candidate_count) - 1):
        total_cost = np.append(0, prefix_cost[:-1])[:, None] + cost
        first_indices.append(total_cost.argmin(axis=0))
        prefix_cost = total_cost.min(axis=0)
    last_indices = [candidate_count - 1]
    for first_by_last in reversed(first_indices):
        first_index = first_by_last[last_indices[-1]]
        if first_index == 0:
            break
        last_indices.append(first_index - 1)
    return last_indices[::-1]


def check_budgets(value: Budget | Sequence[Budget]) -> tuple[Budget, ...]:
    """Returns one budget or several as a tuple, stably sorted by `max_nodes`."""
    if type(value) is Budget:  # `collate` passes one on every call.
        return (value,)
    if isinstance(value, list | tuple) and not value:
        raise ValueError(f"budget is {value!r}, but a list of budgets needs at least one Budget.")
    is_sequence = isinstance(value, list | tuple) and isinstance(value[0], Mapping)
    budgets = list(map(check_budget, value if is_sequence else [value]))
    if len({MAX_NODES in budget for budget in budgets}) > 1:
        raise ValueError(f"Either all budgets have {MAX_NODES} or none does, but got {budgets}.")
    return tuple(sorted(budgets, key=lambda budget: budget.get(MAX_NODES, 0)))


def assign_budgets(table: SizeTable, budgets: Sequence[Budget]) -> np.ndarray:
    """Returns `int64[G]`, each graph's budget index, or `len(budgets)` if it exceeds the last.

    It is the first index from which all budgets hold the graph, since a `Schedule` may promote
    the graph to any later shape that has too few graphs for its devices.
    """
    shapes = np.zeros(table.values.shape[1], np.int64)
    for shape, budget in enumerate(budgets):
        shapes[table.find_oversized(budget)] = shape + 1
    return shapes
