"""The compiled loop that samples all subgraphs of a batch, in one call that releases the GIL.

The loop trusts the CSC indices, whose endpoints were validated when they were built, and stops
when an output is full. benchmarks/neighbors.py measures the optimisations.

A *row table* maps node ids to rows of the batch. It has an `int32` for each node of the graph:
`base` plus the node's row, or any value below `base` if the node is not in the batch. Increasing
`base` therefore clears the table without writing to it.
"""

from typing import Any

import numpy as np

from jbatch._src.kernel.compilation import CompiledFunction, compile_inline
from jbatch._src.kernel.intrinsics import as_pointer, prefetch, set_bytes
from jbatch._src.neighbors.random_bits import fold_in, sample_integer
from jbatch._src.neighbors.selection import (
    count_at_most,
    select_last,
    select_uniform,
    select_weighted,
)

# On a large graph every load misses the cache. Prefetching this many items ahead lets the misses
# overlap. A longer distance is for a load whose result is the address of another prefetch.
_SHORT_PREFETCH_DISTANCE = 8
_PREFETCH_DISTANCE = 16
_LONG_PREFETCH_DISTANCE = 64

NODE_TYPE = np.dtype(
    [
        ("row_table", np.int64),  # The address of the row table.
        ("node_ids", np.int64),  # The address of the `int32[capacity + 1]` output.
        ("capacity", np.int64),
        # The loop's state, initially 0: the rows written, the current subgraph's first row, and
        # the rows that the previous hop added.
        ("count", np.int64),
        ("first_row", np.int64),
        ("frontier_start", np.int64),
        ("frontier_stop", np.int64),
    ]
)
EDGE_TYPE = np.dtype(
    [
        # The addresses of the arrays of a `CscIndex`, or 0 for those that it does not have.
        ("offsets", np.int64),
        ("entries", np.int64),
        ("times", np.int64),
        ("weights", np.int64),
        ("cumulative_weights", np.int64),
        # The addresses of the `int32[capacity]` outputs.
        ("edge_ids", np.int64),
        ("senders", np.int64),
        ("receivers", np.int64),
        ("capacity", np.int64),
        ("sender_type", np.int64),  # An index into the node types.
        ("receiver_type", np.int64),
        ("selects_last", np.int64),
        # The addresses of the results of `ExcludedEdges.get_keys`, or 0, and its `entry_column`.
        ("excluded_keys", np.int64),
        ("excluded_offsets", np.int64),
        ("excluded_column", np.int64),
        ("count", np.int64),  # The loop's state, initially 0: the rows written.
    ]
)


@compile_inline
def _get_or_assign_row(
    node: int, row_table: Any, base: int, first_row: int, node_ids: Any, node_count: int
) -> int:
    """Returns the row of `node`, which is `node_count` unless it has one from `first_row` on."""
    # Whether a node is new is unpredictable, so both cases execute the same stores.
    row = row_table[node] - base
    row = node_count if row < first_row else row
    row_table[node] = base + row
    node_ids[node_count] = node
    return row


@compile_inline
def _add_seeds(nodes: np.ndarray, node_type: Any, base: int) -> bool:
    """Replaces the ids `nodes` by their rows, adding new ones. Returns whether they fit."""
    row_table = as_pointer(node_type.row_table, np.int32)
    node_ids = as_pointer(node_type.node_ids, np.int32)
    for i in range(len(nodes)):
        nodes[i] = _get_or_assign_row(
            nodes[i], row_table, base, node_type.first_row, node_ids, node_type.count
        )
        node_type.count += nodes[i] == node_type.count
        if node_type.count > node_type.capacity:
            return False
    return True


@compile_inline
def _add_edges(
    edge_type: Any,
    receiver_type: Any,
    fanout: int,
    keep_fraction: float,
    stream_key: np.uint64,
    max_time: int,
    excluded_start: int,
    excluded_count: int,
) -> bool:
    """Appends edges into the frontier, as positions in the index. Returns whether they fit.

    Args:
        edge_type: The `EDGE_TYPE` record.
        receiver_type: The `NODE_TYPE` record of its receivers.
        fanout: The maximum number of edges per node, or -1 for all.
        keep_fraction: The fraction of each node's edge count to keep, rounded stochastically.
        stream_key: The random key. A node's sample depends on it and on the node's id.
        max_time: The latest time of an edge, if the index has times.
        excluded_start: The index of the first of the type's excluded keys that applies.
        excluded_count: The number of keys that apply.
    """
    offsets_address = edge_type.offsets
    times_address = edge_type.times
    offsets = as_pointer(offsets_address, np.int32)
    times = as_pointer(times_address, np.int64)
    nodes = as_pointer(receiver_type.node_ids, np.int32)
    receivers = as_pointer(edge_type.receivers, np.int32)
    excluded_keys = as_pointer(edge_type.excluded_keys + 8 * excluded_start, np.int64)
    entry_column = as_pointer(edge_type.entries + 4 * edge_type.excluded_column, np.int32)
    edge_count = edge_type.count
    first_row = receiver_type.frontier_start
    last_row = receiver_type.frontier_stop - 1
    for row in range(first_row, min(first_row + _PREFETCH_DISTANCE, last_row + 1)):
        prefetch(offsets_address + 4 * nodes[row])
    for row in range(first_row, last_row + 1):
        prefetch(offsets_address + 4 * nodes[min(row + _PREFETCH_DISTANCE, last_row)])
        node: Any = np.int64(nodes[row])
        start: Any = np.int64(offsets[node])
        degree = offsets[node + 1] - start
        if times_address:
            later_start = offsets[nodes[min(row + _SHORT_PREFETCH_DISTANCE, last_row)]]
            for line in range(3):
                prefetch(times_address + 8 * later_start + 64 * line)
            degree = count_at_most(times, start, start + degree, max_time)
        key = fold_in(stream_key, node)
        count = degree if fanout < 0 else min(degree, fanout)
        if keep_fraction < 1 and fanout >= 0:
            count = int(count * keep_fraction + sample_integer(key, -1, 1024) / 1024)
        exclusion = (excluded_keys, entry_column, excluded_count, node << 32)
        output = as_pointer(edge_type.edge_ids + 4 * edge_count, np.int32)
        capacity = edge_type.capacity - edge_count
        if edge_type.selects_last:
            count = select_last(start, degree, count, exclusion, output, capacity)
        elif edge_type.weights and count < degree:
            weights = as_pointer(edge_type.weights, np.float64)
            cumulative_weights = as_pointer(edge_type.cumulative_weights, np.float64)
            count = select_weighted(
                weights, cumulative_weights, start, degree, count, key, exclusion, output, capacity
            )
        else:
            count = select_uniform(start, degree, count, key, exclusion, output, capacity)
        if count < 0:
            return False
        for j in range(count):
            receivers[edge_count + j] = row
        edge_count += count
    edge_type.count = edge_count
    return True


@compile_inline
def _add_senders(edge_type: Any, first_edge: int, sender_type: Any, base: int) -> bool:
    """Adds the senders of the edges from `first_edge` on, and replaces positions by edge ids.

    Returns whether the new nodes fit.
    """
    entries_address = edge_type.entries
    table_address = sender_type.row_table
    entries = as_pointer(entries_address, np.int32)
    positions = as_pointer(edge_type.edge_ids, np.int32)
    senders = as_pointer(edge_type.senders, np.int32)
    row_table = as_pointer(table_address, np.int32)
    node_ids = as_pointer(sender_type.node_ids, np.int32)
    node_count = sender_type.count
    first_row = sender_type.first_row
    capacity = sender_type.capacity
    last = edge_type.count - 1
    for i in range(first_edge, min(first_edge + _LONG_PREFETCH_DISTANCE, last + 1)):
        prefetch(entries_address + 8 * positions[i])
    for i in range(first_edge, min(first_edge + _PREFETCH_DISTANCE, last + 1)):
        prefetch(table_address + 4 * entries[2 * positions[i]])
    for i in range(first_edge, last + 1):
        # The entry is prefetched first, and once it has arrived, its sender's row table entry.
        prefetch(entries_address + 8 * positions[min(i + _LONG_PREFETCH_DISTANCE, last)])
        prefetch(table_address + 4 * entries[2 * positions[min(i + _PREFETCH_DISTANCE, last)]])
        entry = 2 * positions[i]
        row = _get_or_assign_row(entries[entry], row_table, base, first_row, node_ids, node_count)
        senders[i] = row
        positions[i] = entries[entry + 1]
        node_count += row == node_count
        if node_count > capacity:
            return False
    sender_type.count = node_count
    return True


@compile_inline
def _advance_frontiers(node_types: np.ndarray, row_counts: np.ndarray) -> None:
    """Makes the rows added since the last call the frontiers, and writes their `row_counts`."""
    for index in range(len(node_types)):
        node_type = node_types[index]
        node_type.frontier_start = node_type.frontier_stop
        node_type.frontier_stop = node_type.count
        row_counts[index] = node_type.frontier_stop - node_type.frontier_start


@CompiledFunction
def sample_subgraphs(
    node_types: np.ndarray,
    edge_types: np.ndarray,
    base: int,
    seed_nodes: np.ndarray,
    seed_types: np.ndarray,
    fanouts: np.ndarray,
    keep_fractions: np.ndarray,
    key: int,
    stream_indices: np.ndarray,
    max_times: np.ndarray,
    row_counts: np.ndarray,
) -> bool:
    """Samples `G` subgraphs of `H` hops, one after another. Each holds a node at most once.

    Args:
        node_types: `NODE_TYPE[V]`, the row table and the output of each node type.
        edge_types: `EDGE_TYPE[T]`, the index and the outputs of each edge type.
        base: The base of the row tables.
        seed_nodes: `int32[G, C, K]`, valid node ids. Each is replaced by its row in the batch.
        seed_types: `int64[C]`, the node type of each group of `K` seed nodes.
        fanouts: `int64[H, T]`, the maximum number of edges per node, or -1 for all.
        keep_fractions: `float64[H]`, the fraction of each hop's edges to keep. It does not apply
            to a fanout of -1.
        key: The random key.
        stream_indices: `int64[G]`, identifies the random stream of each subgraph.
        max_times: `int64[G]`, the latest time of an edge in each subgraph.
        row_counts: `int64[G, H + 1, V + T]`, all zeros. Receives the rows that each hop adds.

    Returns:
        Whether all rows fit in the outputs.
    """
    for subgraph in range(len(seed_nodes)):
        for index in range(len(node_types)):
            node_types[index].first_row = node_types[index].count
        for column in range(len(seed_types)):
            if not _add_seeds(seed_nodes[subgraph, column], node_types[seed_types[column]], base):
                return False
        _advance_frontiers(node_types, row_counts[subgraph, 0])
        stream_index = stream_indices[subgraph] * fanouts.size
        for hop in range(len(fanouts)):
            for index in range(len(edge_types)):
                stream_index += 1
                if fanouts[hop, index] == 0:
                    continue
                edge_type = edge_types[index]
                excluded_start = 0
                excluded_stop = 0
                # Both endpoints of a seed link are seeds, so only the first hop can sample it.
                if hop == 0 and edge_type.excluded_offsets:
                    excluded_offsets = as_pointer(edge_type.excluded_offsets, np.int64)
                    excluded_start = excluded_offsets[subgraph]
                    excluded_stop = excluded_offsets[subgraph + 1]
                first_edge = edge_type.count
                if not _add_edges(
                    edge_type,
                    node_types[edge_type.receiver_type],
                    fanouts[hop, index],
                    keep_fractions[hop],
                    fold_in(np.uint64(key), stream_index),
                    max_times[subgraph],
                    excluded_start,
                    excluded_stop - excluded_start,
                ):
                    return False
                if not _add_senders(edge_type, first_edge, node_types[edge_type.sender_type], base):
                    return False
                added_count = edge_type.count - first_edge
                row_counts[subgraph, hop + 1, len(node_types) + index] = added_count
            _advance_frontiers(node_types, row_counts[subgraph, hop + 1])
    return True


@CompiledFunction
def fill_by_hop(address: int, row_counts: np.ndarray, byte_by_hop: np.ndarray) -> None:
    """Writes one byte for each row of an axis, according to the row's hop.

    Args:
        address: The address of the output.
        row_counts: `int64[G, H + 1]`, the rows that each hop added to each subgraph.
        byte_by_hop: `uint8[H + 1]`, the value for each hop.
    """
    for subgraph in range(len(row_counts)):
        for hop in range(len(byte_by_hop)):
            set_bytes(address, np.int64(byte_by_hop[hop]), row_counts[subgraph, hop])
            address += row_counts[subgraph, hop]
