"""Finds the edge types, and the edges, that are the reverses of others."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from jbatch._src.core.axes import Axis
from jbatch._src.core.ragged import concatenate_ranges
from jbatch._src.kernel.compilation import CompiledFunction
from jbatch._src.neighbors.adjacency import Adjacency
from jbatch._src.neighbors.random_bits import mix_bits

# The prefix that PyG's `ToUndirected` gives the relation of a reverse edge type.
_REVERSE_PREFIX = "rev_"


def encode_pairs(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Returns `high << 32 | low` as `int64`, for non-negative 32-bit integers."""
    keys = high.astype(np.int64)
    keys <<= 32
    keys |= low.astype(np.int32, copy=False)
    return keys


def list_opposite_axes(axis: Axis, axes: Sequence[Axis]) -> list[Axis]:
    """Returns the edge axes among `axes` whose direction is opposite to that of `axis`."""
    return [other for other in axes if other.endpoint_axes == axis.endpoint_axes[::-1]]


def find_reversed_axes(
    axis: Axis, axes: Sequence[Axis], adjacency: Adjacency
) -> dict[Axis, list[Axis]]:
    """Returns, for each edge axis opposite to `axis`, the axes that it is known to reverse.

    The relations `name` and `rev_name` reverse each other. Any other type reverses those that
    have exactly its links in the opposite direction, which may include itself.
    """

    @cache
    def hash_links(edge_axis: Axis, is_reversed: bool) -> np.uint64:
        endpoints = adjacency.get_endpoints(edge_axis)
        return _hash_pairs.call(*(endpoints[::-1] if is_reversed else endpoints))

    reversed_axes = {}
    for opposite_axis in list_opposite_axes(axis, axes):
        candidates = list_opposite_axes(opposite_axis, axes)
        matches = [other for other in candidates if _have_reverse_names(opposite_axis, other)]
        if not matches and adjacency.sizes[opposite_axis.name]:
            matches = [
                other
                for other in candidates
                if adjacency.sizes[other.name] == adjacency.sizes[opposite_axis.name]
                and hash_links(other, False) == hash_links(opposite_axis, True)
            ]
        reversed_axes[opposite_axis] = matches
    return reversed_axes


def find_reverse_axes(axis: Axis, axes: Sequence[Axis], adjacency: Adjacency) -> list[Axis]:
    """Returns the edge axes that may hold the reverses of the edges of `axis`.

    Unless some type reverses `axis` and no other, they include every opposite type that is not
    known to reverse another. A type between nodes of one type may hold its own reverses.
    """
    opposite_axes = list_opposite_axes(axis, axes)
    if opposite_axes == [axis]:
        return opposite_axes
    reversed_axes = find_reversed_axes(axis, axes, adjacency)
    is_known = [axis] in reversed_axes.values()
    return [
        other
        for other, matches in reversed_axes.items()
        if other == axis or axis in matches or not (matches or is_known)
    ]


def _have_reverse_names(first: Axis, second: Axis) -> bool:
    first_name = _get_relation_name(first)
    second_name = _get_relation_name(second)
    return _REVERSE_PREFIX + first_name == second_name or (
        _REVERSE_PREFIX + second_name == first_name
    )


def _get_relation_name(axis: Axis) -> str:
    sender_type, receiver_type = (name.removeprefix("n_node.") for name in axis.endpoint_axes)
    return (axis.type or "").removeprefix(f"{sender_type}__").removesuffix(f"__{receiver_type}")


@CompiledFunction
def _hash_pairs(firsts: np.ndarray, seconds: np.ndarray) -> np.uint64:
    """Returns a 64-bit hash of the pairs of two `int[E]` arrays that ignores the pairs' order."""
    total = np.uint64(0)
    for index in range(len(firsts)):
        pair = np.int64(firsts[index]) << 32 | np.int64(seconds[index])
        total += mix_bits(np.uint64(pair + 1))
    return total


def find_reverse_edges(
    edge_ids: np.ndarray, columns: Sequence[np.ndarray], reverse_columns: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the reverses of some edges among the edges of a reverse type.

    Where all edges are stored in step with their reverses, each has exactly one. Otherwise every
    edge between the same nodes in the opposite direction, and at the same time, is a reverse.

    Args:
        edge_ids: `int64[S]`, the edges to find the reverses of.
        columns: The senders and the receivers of their type, and optionally the times.
        reverse_columns: The receivers and the senders of the reverse type, and its times if
            `columns` has them.

    Returns:
        For each reverse, `int64[K]` of its edge's index in `edge_ids`, and `int64[K]` of its id.
    """
    partner_ids = _pair_by_position(columns, reverse_columns)
    if partner_ids is not None:
        return np.arange(len(edge_ids)), partner_ids[edge_ids]
    keys = encode_pairs(columns[0][edge_ids], columns[1][edge_ids])
    reverse_keys = encode_pairs(reverse_columns[0], reverse_columns[1])
    (candidate_ids,) = np.isin(reverse_keys, keys).nonzero()
    all_keys = np.concatenate([keys, reverse_keys[candidate_ids]])
    if len(columns) > 2:
        times = np.concatenate([columns[2][edge_ids], reverse_columns[2][candidate_ids]])
        ranks = [np.unique(values, return_inverse=True)[1] for values in (all_keys, times)]
        all_keys = encode_pairs(*ranks)
    keys, candidate_keys = np.split(all_keys, [len(edge_ids)])
    order = candidate_keys.argsort(kind="stable")
    sorted_keys = candidate_keys[order]
    starts = sorted_keys.searchsorted(keys)
    counts = sorted_keys.searchsorted(keys, side="right") - starts
    reverse_ids = candidate_ids[order[concatenate_ranges(starts, counts)]]
    return np.arange(len(edge_ids)).repeat(counts), reverse_ids


def _pair_by_position(
    columns: Sequence[np.ndarray], reverse_columns: Sequence[np.ndarray]
) -> np.ndarray | None:
    """Returns `int64[E]`, each edge's reverse, if their positions determine it, else `None`.

    A reverse type may list the reverses in the same order. Within one type, they may follow all
    other edges, or each its own edge, and a self-loop is its own reverse.
    """

    def are_reverses(ids: np.ndarray | slice, reverse_ids: np.ndarray | slice) -> bool:
        return all(
            np.array_equal(values[ids], reverse_values[reverse_ids])
            for values, reverse_values in zip(columns, reverse_columns, strict=True)
        )

    partner_ids = np.arange(len(columns[0]))
    if columns[0] is not reverse_columns[1]:
        return partner_ids if are_reverses(slice(None), slice(None)) else None
    is_loop = columns[0] == columns[1]
    for ids in partner_ids.copy(), np.flatnonzero(~is_loop):
        if len(ids) % 2:
            continue
        for first_ids, second_ids in ids.reshape(2, -1), ids.reshape(-1, 2).T:
            if are_reverses(first_ids, second_ids):
                partner_ids[first_ids] = second_ids
                partner_ids[second_ids] = first_ids
                return partner_ids
    return None
