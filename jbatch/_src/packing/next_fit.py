"""Next-fit packing: the first example that does not fit opens the next bin."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jbatch._src.core.ragged import compute_offsets


def compute_next_fit_offsets(
    sizes: np.ndarray, capacity: np.ndarray, max_examples: int
) -> np.ndarray:
    """Returns `int64[K + 1]`, the bin boundaries of next-fit packing.

    Args:
        sizes: `int[D, G]`, in packing order, none above `capacity`.
        capacity: `int[D]`, the capacity of a bin.
        max_examples: The maximum number of examples in a bin.
    """
    example_count = sizes.shape[1]
    # A short bisection per bin costs less than `searchsorted` for every example.
    axes = [
        (compute_offsets(axis_sizes).data, axis_capacity)
        for axis_sizes, axis_capacity in zip(sizes, capacity.tolist(), strict=True)
    ]
    offsets = [0]
    start = 0
    while start < example_count:
        stop = start + max_examples
        if stop > example_count:
            stop = example_count
        for prefix_sums, axis_capacity in axes:
            max_sum = prefix_sums[start] + axis_capacity
            if prefix_sums[stop] > max_sum:
                stop = bisect_right(prefix_sums, max_sum, start, stop) - 1
        offsets.append(stop)
        start = stop
    return np.array(offsets, np.int64)


def iterate_next_fit[T](
    items: Iterable[T],
    get_size: Callable[[T], tuple[Any, Any, Any]],
    capacity: tuple[Any, Any, Any],
) -> Iterator[tuple[list[T], bool]]:
    """Groups the items of an iterable by next-fit, reading only one item ahead.

    Args:
        items: The items, in packing order.
        get_size: Returns an item's node, edge and graph count.
        capacity: The maximum node, edge and graph count of a group. Each may be infinite.

    Yields:
        Each group, and whether it fits. An item above `capacity` is yielded alone, with `False`.
    """
    group: list[T] = []
    free_nodes, free_edges, free_graphs = capacity
    for item in items:
        n_node, n_edge, n_graph = get_size(item)
        if n_node > free_nodes or n_edge > free_edges or n_graph > free_graphs:
            if group:
                yield group, True
            group = []
            free_nodes, free_edges, free_graphs = capacity
            if n_node > free_nodes or n_edge > free_edges or n_graph > free_graphs:
                yield [item], False
                continue
        group.append(item)
        # Not `-=`, which would write to an entry of `capacity` that is a 0-d array or tensor.
        free_nodes = free_nodes - n_node
        free_edges = free_edges - n_edge
        free_graphs = free_graphs - n_graph
    if group:
        yield group, True
