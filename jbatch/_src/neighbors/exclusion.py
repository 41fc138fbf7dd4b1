"""The edges that a link seed must not see, because they would leak its label."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jbatch._src.core.axes import Axis
from jbatch._src.core.ragged import compute_offsets, concatenate_ranges
from jbatch._src.neighbors.adjacency import Adjacency
from jbatch._src.neighbors.reverse_edges import encode_pairs, find_reverse_edges
from jbatch._src.neighbors.seeds import Seeds

_SENDER_COLUMN = 0
_EDGE_ID_COLUMN = 1


class ExcludedEdges(NamedTuple):
    """The edges of one type that each of `S` seeds excludes.

    Attributes:
        keys: `int64[K]`, `receiver << 32 | entry` for each edge, grouped by seed.
        offsets: `int64[S + 1]`. Seed `s` excludes `keys[offsets[s] : offsets[s + 1]]`.
        entry_column: The column of `CscIndex.entries` that `entry` is from. A sender excludes all
            edges between two nodes, and an edge id only that edge.
    """

    keys: np.ndarray
    offsets: np.ndarray
    entry_column: int

    def get_keys(self, seed_ids: np.ndarray, is_disjoint: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted keys of each of a batch's `G` subgraphs, and `int64[G + 1]` offsets.

        Args:
            seed_ids: `int64[B]`, the seeds of the batch.
            is_disjoint: Whether each seed has its own subgraph. If not, they share one.
        """
        starts = self.offsets[seed_ids]
        counts = self.offsets[seed_ids + 1] - starts
        keys = self.keys[concatenate_ranges(starts, counts)]
        if not is_disjoint:
            return np.sort(keys), np.array([0, len(keys)], np.int64)
        subgraph_indices = np.arange(len(seed_ids)).repeat(counts)
        return keys[np.lexsort((keys, subgraph_indices))], compute_offsets(counts)


def exclude_links(seeds: Seeds, reverse_axes: Sequence[Axis]) -> dict[str, ExcludedEdges]:
    """Returns, by edge axis, all edges between the nodes of each seed link.

    Args:
        seeds: The seed links.
        reverse_axes: The axes on which to exclude the edges in the opposite direction.
    """
    senders, receivers = seeds.nodes.T
    keys_by_axis = {seeds.axis.name: [encode_pairs(receivers, senders)]}
    for axis in reverse_axes:
        keys_by_axis.setdefault(axis.name, []).append(encode_pairs(senders, receivers))
    return {
        name: ExcludedEdges(
            np.stack(keys, axis=1).ravel(), np.arange(len(senders) + 1) * len(keys), _SENDER_COLUMN
        )
        for name, keys in keys_by_axis.items()
    }


def exclude_edges(
    seeds: Seeds,
    reverse_axes: Sequence[Axis],
    adjacency: Adjacency,
    times: Mapping[str, np.ndarray],
) -> dict[str, ExcludedEdges]:
    """Returns, by edge axis, each seed's own edge and its reverses.

    Args:
        seeds: The seed links, with their edge ids.
        reverse_axes: The axes that may hold the reverses.
        adjacency: The graph.
        times: `int64[E]` by edge axis, for those that have times.
    """
    assert seeds.edge_ids is not None
    seed_count = len(seeds.edge_ids)
    matches_by_axis = {seeds.axis: [(np.arange(seed_count), seeds.edge_ids)]}
    for axis in reverse_axes:
        columns = list(adjacency.get_endpoints(seeds.axis))
        reverse_columns = list(adjacency.get_endpoints(axis)[::-1])
        if seeds.axis.name in times and axis.name in times:
            columns.append(times[seeds.axis.name])
            reverse_columns.append(times[axis.name])
        matches = find_reverse_edges(seeds.edge_ids, columns, reverse_columns)
        matches_by_axis.setdefault(axis, []).append(matches)
    exclusions = {}
    for axis, axis_matches in matches_by_axis.items():
        seed_indices, edge_ids = np.concatenate(axis_matches, axis=1)
        edge_ids = edge_ids[seed_indices.argsort(kind="stable")]
        _, receivers = adjacency.get_endpoints(axis)
        offsets = compute_offsets(np.bincount(seed_indices, minlength=seed_count))
        keys = encode_pairs(receivers[edge_ids], edge_ids)
        exclusions[axis.name] = ExcludedEdges(keys, offsets, _EDGE_ID_COLUMN)
    return exclusions
