"""Compiled functions that select incoming edges of one node: uniformly, by weight or by time.

They take pointers into a CSC index, and write positions in it. They share these arguments:

- `start`, `degree`: the node's candidate edges are at the positions `start` to `start + degree`.
- `count`: the number of edges to select, at most `degree`.
- `key`: the node's random key.
- `exclusion`: the edges never to select, as `is_excluded` takes them.
- `output`, `capacity`: a pointer that receives the positions, and how many it holds.

Each returns the number of positions written, or -1 if they exceed `capacity`.
"""

from typing import Any

import numpy as np

from jbatch._src.kernel.compilation import compile_inline
from jbatch._src.neighbors.random_bits import sample_fraction, sample_integer

# Pointers to sorted `int64` keys and to a column of the index's entries, the number of keys, and
# the node's id shifted left by 32 bits. A key is that value plus the entry of an excluded edge.
type Exclusion = tuple[Any, Any, int, int]

# The rejected samples per selected edge after which weighted selection scans the edges instead.
_MAX_REJECTIONS_PER_EDGE = 8


@compile_inline
def count_at_most(values: Any, start: int, stop: int, limit: float) -> int:
    """Returns how many of the sorted `values[start:stop]` are at most `limit`."""
    first = np.int64(start)
    length = np.int64(stop) - first
    if length == 0:
        return 0
    while length > 1:  # The comparison compiles to a conditional move, which cannot mispredict.
        half = length >> 1
        first += half if values[first + half - 1] <= limit else 0
        length -= half
    return first - start + (values[first] <= limit)


@compile_inline
def is_excluded(exclusion: Exclusion, position: int) -> bool:
    """Returns whether `exclusion` lists the edge at `position`."""
    keys, entry_column, key_count, node_bits = exclusion
    if key_count == 0:
        return False
    edge_key = node_bits | entry_column[2 * position]
    rank = count_at_most(keys, 0, key_count, edge_key)
    return rank > 0 and keys[rank - 1] == edge_key


@compile_inline
def select_uniform(
    start: int,
    degree: int,
    count: int,
    key: np.uint64,
    exclusion: Exclusion,
    output: Any,
    capacity: int,
) -> int:
    """Selects edges uniformly and without replacement."""
    has_exclusions = exclusion[2] > 0
    # Floyd's algorithm is quadratic in `count`, and selection sampling is linear in `degree`.
    needs_scan = count > capacity or (count < degree and count * count > 16 * degree)
    if not needs_scan:
        if count == degree:
            for j in range(count):
                output[j] = start + j
        else:
            for j in range(count):
                upper = degree - count + j
                candidate = start + sample_integer(key, j, upper + 1)
                is_duplicate = False
                for previous in range(j):
                    is_duplicate |= output[previous] == candidate
                output[j] = start + upper if is_duplicate else candidate
        # A sample without an excluded edge is uniform over all such samples, and so is the scan's.
        # The chance that a node needs a scan is inversely proportional to its degree.
        for j in range(count if has_exclusions else 0):
            needs_scan |= is_excluded(exclusion, output[j])
    if not needs_scan:
        return count
    remaining = degree  # Selection sampling (Knuth's Algorithm S).
    for position in range(start, start + degree if has_exclusions else start):
        remaining -= is_excluded(exclusion, position)
    count = min(count, remaining)
    if count > capacity:
        return -1
    selected_count = 0
    for position in range(start, start + degree):
        if is_excluded(exclusion, position):
            continue
        if sample_integer(key, degree + position - start, remaining) < count - selected_count:
            output[selected_count] = position
            selected_count += 1
        remaining -= 1
    return count


@compile_inline
def select_last(
    start: int, degree: int, count: int, exclusion: Exclusion, output: Any, capacity: int
) -> int:
    """Selects the edges at the highest positions, in descending order."""
    selected_count = 0
    position = start + degree - 1
    while selected_count < count and position >= start:
        if not is_excluded(exclusion, position):
            if selected_count == capacity:
                return -1
            output[selected_count] = position
            selected_count += 1
        position -= 1
    return selected_count


@compile_inline
def select_weighted(
    weights: Any,
    cumulative_weights: Any,
    start: int,
    degree: int,
    count: int,
    key: np.uint64,
    exclusion: Exclusion,
    output: Any,
    capacity: int,
) -> int:
    """Selects edges one after another, each in proportion to its weight among those that remain.

    `weights` points to the positive `float64` weight of each position, and `cumulative_weights`
    to their prefix sums within each node. The positions in `output` are ascending.
    """
    stop = start + degree
    selected_count = 0
    attempt = 0
    while selected_count < count:
        fraction = sample_fraction(key, attempt)
        attempt += 1
        if attempt <= _MAX_REJECTIONS_PER_EDGE * count:
            threshold = fraction * cumulative_weights[stop - 1]
            position = start + count_at_most(cumulative_weights, start, stop - 1, threshold)
        else:  # The selected and excluded edges have nearly all the weight.
            position = _scan_weights(
                weights, start, stop, fraction, exclusion, output, selected_count
            )
            if position < 0:
                break
        rank = count_at_most(output, 0, selected_count, position)
        if (rank > 0 and output[rank - 1] == position) or is_excluded(exclusion, position):
            continue
        if selected_count == capacity:
            return -1
        for j in range(selected_count, rank, -1):
            output[j] = output[j - 1]
        output[rank] = position
        selected_count += 1
    return selected_count


@compile_inline
def _scan_weights(
    weights: Any,
    start: int,
    stop: int,
    fraction: float,
    exclusion: Exclusion,
    selected: Any,
    selected_count: int,
) -> int:
    """Returns the position at `fraction` of the weight that is neither excluded nor `selected`.

    `selected` points to `selected_count` ascending positions. If no edge remains, returns -1.
    """
    threshold = np.inf
    last_position = -1
    for _ in range(2):  # The first pass only computes the total.
        total = 0.0
        skipped_count = 0
        for position in range(start, stop):
            if skipped_count < selected_count and selected[skipped_count] == position:
                skipped_count += 1
            elif not is_excluded(exclusion, position):
                last_position = position
                total += weights[position]
                if total > threshold:
                    return position
        threshold = fraction * total
    return last_position
