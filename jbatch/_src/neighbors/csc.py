"""The compressed sparse column (CSC) index of one edge type, with optional times and weights."""

from typing import NamedTuple

import numpy as np

from jbatch._src.kernel.compilation import CompiledFunction
from jbatch._src.kernel.intrinsics import prefetch

_PREFETCH_DISTANCE = 16


class CscIndex(NamedTuple):
    """The edges of one type, sorted by receiver, then by time, then by id.

    It takes 4 bytes per node and 8 per edge, 8 more with times, and 16 more with weights.

    Attributes:
        offsets: `int32[N + 2]`. Node `v` receives `entries[offsets[v] : offsets[v + 1]]`.
        entries: `int32[E, 2]`, each edge's sender and id.
        times: `int64[E]`, the time of each entry, or `None`.
        weights: `float64[E]`, the positive weight of each entry, or `None`.
        cumulative_weights: `float64[E]`, the prefix sums of `weights` within each receiver.
    """

    offsets: np.ndarray
    entries: np.ndarray
    times: np.ndarray | None = None
    weights: np.ndarray | None = None
    cumulative_weights: np.ndarray | None = None


def build_csc_index(
    senders: np.ndarray, receivers: np.ndarray, node_counts: tuple[int, int], axis_name: str
) -> CscIndex:
    """Returns the index of the edges from `senders` to `receivers`, which are `int[E]`.

    Args:
        senders: Each edge's sender.
        receivers: Each edge's receiver.
        node_counts: The number of nodes that `senders` and `receivers` index.
        axis_name: The name of the edge axis, for the error message.
    """
    offsets = np.zeros(node_counts[1] + 2, np.int32)
    entries = np.empty((len(senders), 2), np.int32)
    invalid_edge = _sort_by_receiver.call(senders, receivers, node_counts[0], offsets, entries)
    if invalid_edge >= 0:
        raise ValueError(
            f"Edge {invalid_edge} of {axis_name} goes from node {senders[invalid_edge]} to "
            f"{receivers[invalid_edge]}, which is out of range. The store is corrupt; save "
            "it again."
        )
    return CscIndex(offsets, entries)


def build_attributed_index(
    senders: np.ndarray,
    receivers: np.ndarray,
    node_counts: tuple[int, int],
    times: np.ndarray | None,
    weights: np.ndarray | None,
) -> CscIndex:
    """Returns an index with times or weights. It omits the edges of weight 0.

    Args:
        senders: `int[E]`, each edge's sender, which must be in range.
        receivers: `int[E]`, each edge's receiver, which must be in range.
        node_counts: The number of nodes that `senders` and `receivers` index.
        times: `int64[E]`, each edge's time, or `None`.
        weights: `float64[E]`, each edge's finite, non-negative weight, or `None`.
    """
    edge_ids = np.arange(len(senders)) if times is None else times.argsort(kind="stable")
    if weights is not None:
        edge_ids = edge_ids[weights[edge_ids] > 0]
    index = build_csc_index(senders[edge_ids], receivers[edge_ids], node_counts, "the graph")
    edge_ids = edge_ids[index.entries[:, 1]]
    index.entries[:, 1] = edge_ids
    if times is not None:
        index = index._replace(times=times[edge_ids])
    if weights is None:
        return index
    # Scaled so that no sum overflows, and clipped so that no weight underflows to 0.
    scaled_weights = weights[edge_ids] / weights.max(initial=1)
    scaled_weights = scaled_weights.clip(np.finfo(np.float64).tiny)
    cumulative_weights = scaled_weights.copy()
    _accumulate_by_receiver.call(index.offsets, cumulative_weights)
    return index._replace(weights=scaled_weights, cumulative_weights=cumulative_weights)


@CompiledFunction
def _sort_by_receiver(
    senders: np.ndarray,
    receivers: np.ndarray,
    sender_node_count: int,
    offsets: np.ndarray,
    entries: np.ndarray,
) -> int:
    """Sorts edges by receiver with a stable counting sort, using no memory beyond the outputs.

    Args:
        senders: `int[E]`, each edge's sender.
        receivers: `int[E]`, each edge's receiver.
        sender_node_count: The number of nodes that `senders` indexes.
        offsets: `int32[N + 2]`, all zeros. Receives the offsets of the index.
        entries: `int32[E, 2]`, receives each edge's sender and id.

    Returns:
        The id of the first edge with an endpoint out of range, or -1.
    """
    for edge in range(len(senders)):
        sender = np.int64(senders[edge])
        receiver = np.int64(receivers[edge])
        if not (0 <= sender < sender_node_count and 0 <= receiver < len(offsets) - 2):
            return edge
        offsets[receiver + 2] += 1
    for node in range(2, len(offsets)):
        offsets[node] += offsets[node - 1]
    for edge in range(len(senders)):
        later_receiver = np.int64(receivers[min(edge + _PREFETCH_DISTANCE, len(senders) - 1)])
        prefetch(np.int64(entries.ctypes.data) + 8 * np.int64(offsets[later_receiver + 1]))
        cursor = np.int64(receivers[edge]) + 1
        position = offsets[cursor]
        entries[position, 0] = senders[edge]
        entries[position, 1] = edge
        offsets[cursor] = position + 1
    return -1


@CompiledFunction
def _accumulate_by_receiver(offsets: np.ndarray, values: np.ndarray) -> None:
    """Replaces `values`, `float64[E]`, by their prefix sums within each range of `offsets`."""
    for node in range(len(offsets) - 2):
        for position in range(offsets[node] + 1, offsets[node + 1]):
            values[position] += values[position - 1]
