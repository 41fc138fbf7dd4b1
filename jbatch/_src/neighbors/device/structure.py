"""Traces the sampling of one subgraph's nodes and edges, hop by hop.

Each hop selects a table of candidate edges of static size, removes repeated senders, and appends
what remains to arrays of the budget's lengths. The rows are in the order of the host's sampler.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jbatch._src.core.axes import Axis
from jbatch._src.core.validation import INT32_MAX
from jbatch._src.neighbors.device.selection import MAX_ROW_COUNT, limit_counts, select_subsets


@dataclass(frozen=True)
class AxisLimits:
    """The static sizes of a node axis or an edge axis.

    Attributes:
        axis: The axis.
        graph_size: The number of rows in the whole graph.
        length: The padded length in a batch.
        capacities: For hops 0 to `H`, the most real rows up to that hop.
        fanouts: For an edge axis, the fanout of hops 1 to `H`, at most the largest in-degree.
    """

    axis: Axis
    graph_size: int
    length: int
    capacities: tuple[int, ...]
    fanouts: tuple[int, ...] = ()


class DeviceIndex[A](NamedTuple):
    """A `CscIndex` with a vector for each column of its entries. An empty vector has one row.

    Attributes:
        offsets: `int32[N + 2]`. Node `v` receives the positions `offsets[v] : offsets[v + 1]`.
        senders: `int32[E]`, the sender at each position.
        edge_ids: `int32[E]`, the edge's id at each position.
    """

    offsets: A
    senders: A
    edge_ids: A


class Structure(NamedTuple):
    """The nodes and edges of a subgraph. Padding rows are arbitrary.

    Attributes:
        arrays: By axis and by key in a batch, `int32[length]`: `"n_id"` for nodes, and `"e_id"`,
            `"senders"` and `"receivers"` for edges.
        hop_stops: By axis, `int32[H + 1]`, the number of rows up to each hop.
        seed_rows: `int32[B]`, the row of each seed.
        is_subsampled: `bool[]`, whether any edge was omitted to fit the budget.
    """

    arrays: dict[str, dict[str, jax.Array]]
    hop_stops: dict[str, jax.Array]
    seed_rows: jax.Array
    is_subsampled: jax.Array


class _Candidates(NamedTuple):
    """The `M` edges of one type that a hop selects, in order of their receivers' rows.

    Attributes:
        positions: `int32[M]`, each edge's position in the index.
        sender_ids: `int32[M]`, the id of its sender, or -1 for an unused entry.
        receiver_rows: `int32[M]`, the row of its receiver.
    """

    positions: jax.Array
    sender_ids: jax.Array
    receiver_rows: jax.Array


def check_row_count(row_count: int, description: str) -> None:
    """Raises `ValueError`, naming `description`, if `row_count` exceeds `MAX_ROW_COUNT`."""
    if row_count > MAX_ROW_COUNT:
        raise ValueError(
            f"sample_on_device=True needs {row_count:,} rows for {description}, but the maximum is "
            f"{MAX_ROW_COUNT:,}. Use a smaller batch_size, fanouts or budget, or remove "
            "sample_on_device=True."
        )


class _Rows:
    """The rows of one axis so far.

    Attributes:
        limits: The static sizes of the axis.
        stops: For each finished hop, `int32[]`, the number of rows up to it.
        count: `int32[]`, the number of rows.
        is_subsampled: `bool[]`, whether any row was omitted.
    """

    def __init__(self, limits: AxisLimits) -> None:
        self.limits = limits
        self.stops: list[jax.Array] = []
        self.count = jnp.zeros((), jnp.int32)
        self.is_subsampled = jnp.zeros((), bool)

    @property
    def capacity(self) -> int:
        """The most rows up to the current hop."""
        return self.limits.capacities[len(self.stops)]

    def limit_counts(self, counts: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns `counts`, lowered to the free rows of the current hop, and their prefix sums."""
        counts, stops, is_lowered = limit_counts(counts, self.capacity - self.count, bits)
        self.is_subsampled |= is_lowered
        return counts, stops


class _Nodes(_Rows):
    """The nodes of one type so far.

    Attributes:
        ids: `int32[length]`, the id in each row.
        max_added_counts: By hop, a static bound on the number of nodes that it added.
    """

    def __init__(self, limits: AxisLimits) -> None:
        super().__init__(limits)
        self.ids = jnp.zeros(limits.length, jnp.int32)
        self.max_added_counts: dict[int, int] = {}
        self._row_table = jnp.full(max(limits.graph_size, 1), INT32_MAX, jnp.int32)

    def add_nodes(self, node_ids: jax.Array, random_bits: jax.Array) -> jax.Array:
        """Appends the new nodes among `node_ids`, `int32[M]`, in order of first occurrence.

        Returns:
            `int32[M]`, the row of each. It is -1 for an id of -1, and for the nodes that do not
            fit, each new node being equally likely to be among them.
        """
        length = self.limits.length
        # Scatters drop an index beyond the end, whereas -1 would wrap around.
        no_node = len(self._row_table)
        table_indices = jnp.where(node_ids >= 0, node_ids, no_node)
        # Every slot exceeds every row, so the minimum is a node's row, or else its first slot.
        slots = length + jnp.arange(len(node_ids), dtype=jnp.int32)
        row_table = self._row_table.at[table_indices].min(slots, mode="drop")
        minima = row_table.at[table_indices].get(mode="fill", fill_value=-1)
        is_new = minima == slots
        added_counts, stops = self.limit_counts(is_new.astype(jnp.int32), random_bits)
        is_added = added_counts > 0
        new_rows = jnp.where(is_added, self.count + stops - 1, -1)
        self.ids = self.ids.at[jnp.where(is_added, new_rows, length)].set(node_ids, mode="drop")
        self._row_table = row_table.at[jnp.where(is_new, node_ids, no_node)].set(
            jnp.where(is_added, new_rows, INT32_MAX), mode="drop"
        )
        self.count += stops[-1]
        self.max_added_counts[len(self.stops)] = min(len(node_ids), self.capacity)
        return jnp.where(minima < length, minima, new_rows.take(minima - length, mode="clip"))


class _Edges(_Rows):
    """The edges of one type so far. `index` is the graph's index of that type."""

    def __init__(self, limits: AxisLimits, index: DeviceIndex[jax.Array]) -> None:
        super().__init__(limits)
        self._index = index
        # The positions, senders and receivers. JAX cannot scatter into an empty array.
        self._columns = [jnp.zeros(max(limits.length, 1), jnp.int32)] * 3

    def select_edges(
        self, receivers: _Nodes, key: jax.Array, random_bits: jax.Array
    ) -> _Candidates | None:
        """Returns edges into the nodes that the previous hop added, or `None` if there are none.

        Args:
            receivers: The nodes of the receivers' type.
            key: The random key. A node's sample depends on it and on the node's id.
            random_bits: `uint32[]`, chooses the nodes that lose an edge if the hop overflows.
        """
        previous_hop = len(self.stops) - 1
        fanout = self.limits.fanouts[previous_hop]
        frontier_length = receivers.max_added_counts.get(previous_hop, 0)
        slot_count = self.capacity if fanout < 0 else frontier_length * fanout
        if not (frontier_length and slot_count):
            return None
        first_row = receivers.stops[previous_hop - 1] if previous_hop else 0
        rows = first_row + jnp.arange(frontier_length, dtype=jnp.int32)
        node_ids = receivers.ids.take(rows, mode="clip")
        starts = self._index.offsets.take(node_ids, mode="clip")
        degrees = self._index.offsets.take(node_ids + 1, mode="clip") - starts
        degrees = jnp.where(rows < receivers.stops[previous_hop], degrees, 0)
        check_row_count(slot_count, f"hop {previous_hop + 1} of {self.limits.axis.name}")
        if fanout < 0:  # The epoch's plan ensures that all edges fit.
            stops = degrees.cumsum(dtype=jnp.int32)
            slots = jnp.arange(slot_count, dtype=jnp.int32)
            boundaries = jnp.zeros(slot_count, jnp.int32).at[stops].add(1, mode="drop")
            frontier_indices = boundaries.cumsum(dtype=jnp.int32)
            positions = slots + (starts + degrees - stops).take(frontier_indices, mode="clip")
            is_used = slots < stops[-1]
            receiver_rows = first_row + frontier_indices
        else:
            counts, _ = self.limit_counts(jnp.minimum(degrees, fanout), random_bits)
            node_keys = jax.vmap(partial(jax.random.fold_in, key))(node_ids)
            node_bits = jax.vmap(partial(jax.random.bits, shape=(fanout,), dtype=jnp.uint32))
            offsets = select_subsets(degrees, counts, node_bits(node_keys))
            positions = (starts[:, None] + offsets).ravel()
            is_used = (jnp.arange(fanout, dtype=jnp.int32) < counts[:, None]).ravel()
            receiver_rows = rows.repeat(fanout)
        sender_ids = jnp.where(is_used, self._index.senders.take(positions, mode="clip"), -1)
        return _Candidates(positions, sender_ids, receiver_rows)

    def add_edges(self, candidates: _Candidates, sender_rows: jax.Array) -> None:
        """Appends the `candidates` whose entry of `sender_rows`, `int32[M]`, is not -1."""
        is_kept = sender_rows >= 0
        stops = self.count + is_kept.cumsum(dtype=jnp.int32)
        rows = jnp.where(is_kept, stops - 1, len(self._columns[0]))
        new_columns = (candidates.positions, sender_rows, candidates.receiver_rows)
        self._columns = [
            column.at[rows].set(values, mode="drop")
            for column, values in zip(self._columns, new_columns, strict=True)
        ]
        self.count = stops[-1]

    def get_arrays(self) -> dict[str, jax.Array]:
        """Returns the entry of this axis in `Structure.arrays`."""
        positions, senders, receivers = (column[: self.limits.length] for column in self._columns)
        edge_ids = self._index.edge_ids.take(positions, mode="clip")
        return {"e_id": edge_ids, "senders": senders, "receivers": receivers}


def sample_structure(
    axes: tuple[AxisLimits, ...],
    indices: Mapping[str, DeviceIndex[jax.Array]],
    seed_axis: str,
    seed_nodes: jax.Array,
    key: jax.Array,
) -> Structure:
    """Samples the subgraph around a batch of seeds.

    Args:
        axes: The static sizes of every node axis and edge axis.
        indices: The index of each edge axis.
        seed_axis: The name of the seeds' node axis.
        seed_nodes: `int32[B]`, the ids of the seeds, and -1 for padding.
        key: The batch's random key.
    """
    nodes = {limits.axis.name: _Nodes(limits) for limits in axes if not limits.axis.endpoint_axes}
    edges = {
        limits.axis.name: _Edges(limits, indices[limits.axis.name])
        for limits in axes
        if limits.axis.endpoint_axes
    }
    all_rows: dict[str, _Rows] = {**nodes, **edges}
    hop_count = len(axes[0].capacities) - 1
    keys = jax.random.split(key, (hop_count + 1, len(axes)))
    # Hop 0 samples nothing, so one of its keys provides the bits for subsampling.
    random_bits = jax.random.bits(keys[0, 0], keys.shape, jnp.uint32)
    seed_rows = nodes[seed_axis].add_nodes(seed_nodes, random_bits[0, 0])
    for hop in range(hop_count + 1):
        if hop:
            key_by_axis = {name: keys[hop, index] for index, name in enumerate(all_rows)}
            _add_hop(nodes, edges, key_by_axis, dict(zip(all_rows, random_bits[hop], strict=True)))
        for rows in all_rows.values():
            rows.stops.append(rows.count)
    arrays = {name: {"n_id": rows.ids} for name, rows in nodes.items()}
    arrays |= {name: rows.get_arrays() for name, rows in edges.items()}
    hop_stops = {name: jnp.stack(rows.stops) for name, rows in all_rows.items()}
    is_subsampled = jnp.stack([rows.is_subsampled for rows in all_rows.values()]).any()
    return Structure(arrays, hop_stops, seed_rows, is_subsampled)


def _add_hop(
    nodes: Mapping[str, _Nodes],
    edges: Mapping[str, _Edges],
    keys: Mapping[str, jax.Array],
    random_bits: Mapping[str, jax.Array],
) -> None:
    """Adds the rows of one hop. All arguments are by axis."""
    selections_by_sender: dict[str, list[tuple[_Edges, _Candidates]]] = {}
    for name, rows in edges.items():
        sender_axis, receiver_axis = rows.limits.axis.endpoint_axes
        candidates = rows.select_edges(nodes[receiver_axis], keys[name], random_bits[name])
        if candidates is not None:
            selections_by_sender.setdefault(sender_axis, []).append((rows, candidates))
    # Edge types with one sender type add their nodes together, so an overflow affects them equally.
    for sender_axis, selections in selections_by_sender.items():
        sender_ids = jnp.concatenate([candidates.sender_ids for _, candidates in selections])
        check_row_count(len(sender_ids), f"the edges from {sender_axis} in one hop")
        sender_rows = nodes[sender_axis].add_nodes(sender_ids, random_bits[sender_axis])
        start = 0
        for rows, candidates in selections:
            stop = start + len(candidates.sender_ids)
            rows.add_edges(candidates, sender_rows[start:stop])
            start = stop
