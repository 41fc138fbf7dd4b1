"""Samples the subgraphs around a batch of seeds, hop by hop, into arrays that the caller owns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jbatch._src.core.axes import Axis
from jbatch._src.gather.memory_layout import check_memory
from jbatch._src.neighbors.adjacency import Adjacency, get_node_and_edge_axes
from jbatch._src.neighbors.attributes import EdgeAttributes
from jbatch._src.neighbors.exclusion import ExcludedEdges
from jbatch._src.neighbors.kernel import EDGE_TYPE, NODE_TYPE, sample_subgraphs
from jbatch._src.neighbors.negatives import Negatives
from jbatch._src.neighbors.seed_order import SeedBatch
from jbatch._src.neighbors.seed_sampler import Sizes
from jbatch._src.neighbors.seeds import Seeds

if TYPE_CHECKING:
    from jbatch._src.loader.sources import HasColumns

# The fractions of a hop's neighbours to try, in order, while a batch overflows its budget.
_KEEP_FRACTIONS = np.array([1.0, 0.97, 0.9, 0.8, 0.6, 0.4, 0.2, 0.1, 0.0])
# `int32` arrays by axis: `[n_id]` for a node axis, `[e_id, senders, receivers]` for an edge axis.
StructureArrays = Mapping[str, list[np.ndarray]]


def format_hop_key(axis_name: str, hop: int) -> str:
    """Returns the key in a budget of the bound on the rows of an axis up to `hop`."""
    return f"hop{hop}_{axis_name}"


class Subgraph(NamedTuple):
    """The metadata of the `G` subgraphs whose structure has been written to `StructureArrays`.

    Attributes:
        seed_rows: `int32[B, 1 + negatives, C]`, the batch rows of the seeds' nodes. `C` is 1 for
            nodes and 2 for links.
        row_counts: `int64[G, H + 1]` by axis, the rows that each hop added to each subgraph.
        sizes: The number of rows on each axis, in all and up to each hop.
        is_subsampled: Whether fewer neighbours than the fanouts were sampled, to fit the budget.
    """

    seed_rows: np.ndarray
    row_counts: dict[str, np.ndarray]
    sizes: dict[str, int]
    is_subsampled: bool


@dataclass(frozen=True)
class SubgraphSampler:
    """Samples subgraphs of one graph. It is thread-safe.

    Attributes:
        store: The store that contains the graph.
        seeds: All seed nodes or links.
        fanouts: For each edge axis, the fanout of each hop.
        batch_size: The number of seed slots in a batch.
        max_seed_count: The most seeds that a batch can have, at most `batch_size`.
        negatives: The receivers that each link's sender is also paired with, or `None`.
        exclusions: The edges that seeds exclude from their subgraph, by edge axis.
        is_disjoint: Whether each seed has its own subgraph. If not, a batch's seeds share one.
        attributes: The times and weights of edges.
    """

    store: HasColumns
    seeds: Seeds
    fanouts: Mapping[str, list[int]]
    batch_size: int
    max_seed_count: int
    negatives: Negatives | None = None
    exclusions: Mapping[str, ExcludedEdges] = field(default_factory=dict)
    is_disjoint: bool = False
    attributes: EdgeAttributes = field(default_factory=EdgeAttributes)

    @property
    def adjacency(self) -> Adjacency:
        """The graph's index."""
        return Adjacency.from_columns(self.store.columns)

    @cached_property
    def axes(self) -> list[Axis]:
        """The node axes, followed by the edge axes."""
        return get_node_and_edge_axes(self.store.columns.schema)

    @property
    def hop_count(self) -> int:
        """`H`, the maximum number of hops over all edge types."""
        return max(map(len, self.fanouts.values()), default=0)

    @property
    def negative_count(self) -> int:
        """The number of negatives per link."""
        return 0 if self.negatives is None else self.negatives.count

    @cached_property
    def hop_keys(self) -> dict[str, tuple[Axis, int]]:
        """The axis and the hop of each bound in a budget, by key and in order of hop.

        The last hop is bounded by the length of the axis, and hop 0 has no edges.
        """
        return {
            format_hop_key(axis.name, hop): (axis, hop)
            for hop in range(self.hop_count)
            for axis in self.axes
            if hop or not axis.endpoint_axes
        }

    @cached_property
    def _fanout_table(self) -> np.ndarray:
        """`int64[H, T]`, the fanout of each hop and edge type."""
        edge_axes = [axis for axis in self.axes if axis.endpoint_axes]
        table = np.zeros((self.hop_count, len(edge_axes)), np.int64)
        for column, axis in enumerate(edge_axes):
            table[: len(self.fanouts[axis.name]), column] = self.fanouts[axis.name]
        return table

    @property
    def has_full_first_hop(self) -> bool:
        """Whether the first hop has a fanout of -1, so that subsampling may not suffice."""
        return bool((self._fanout_table[:1] < 0).any())

    def restrict_to_full_hops(self) -> SubgraphSampler:
        """Returns a sampler of only what fanouts of -1 reach, which subsampling never removes.

        Its subgraph for a batch contains that of any subset of the batch's seeds. A subset may
        reach a node at a later hop and exclude fewer links, so each edge type is followed up to
        its last -1, and no link is excluded.
        """
        full_hops = {
            axis: [hop for hop, fanout in enumerate(fanouts) if fanout < 0]
            for axis, fanouts in self.fanouts.items()
        }
        depth = min(set(range(self.hop_count + 1)).difference(*full_hops.values()))
        fanouts = {}
        for axis, hops in full_hops.items():
            full_count = max((hop + 1 for hop in hops if hop < depth), default=0)
            fanouts[axis] = [-1] * full_count + [0] * (self.hop_count - full_count)
        return replace(self, fanouts=fanouts, exclusions={})

    def count_graphs(self, seed_count: int) -> int:
        """Returns the number of real graphs in a batch of `seed_count` seeds."""
        return seed_count if self.is_disjoint else min(seed_count, 1)

    def get_max_size(self, axis_name: str) -> int:
        """Returns an upper bound on the rows of any batch on an axis."""
        return self.adjacency.sizes[axis_name] * max(self.count_graphs(self.max_seed_count), 1)

    def count_max_seed_nodes(self) -> dict[str, int]:
        """Returns the maximum number of rows of seed nodes in a batch, by node axis."""
        node_counts: dict[str, int] = {}
        nodes_per_seed = (1, 1 + self.negative_count)
        for axis, count in zip(self.seeds.targets, nodes_per_seed, strict=False):
            node_count = node_counts.get(axis, 0) + self.max_seed_count * count
            node_counts[axis] = min(node_count, self.get_max_size(axis))
        return node_counts

    def measure_sizes(self, seed_batch: SeedBatch, capacity: Sizes | None) -> Sizes | None:
        """Returns the sizes of a batch, or `None` if they exceed a given `capacity`."""
        if capacity is not None:
            structure = self.allocate_structure(capacity)
            subgraph, is_complete = self._try_sample(seed_batch, structure, np.ones(self.hop_count))
            fits = is_complete and self._find_overflowing_hop(subgraph, capacity) is None
            return subgraph.sizes if fits else None
        limit = 2**16
        graph_count = max(self.count_graphs(len(seed_batch.ids)), 1)
        while True:
            graph_sizes = self.adjacency.sizes.items()
            capacity = {axis: min(limit, size * graph_count) for axis, size in graph_sizes}
            check_memory(12 * max(capacity.values()), f"A batch of {len(seed_batch.ids):,} seeds")
            sizes = self.measure_sizes(seed_batch, capacity)
            if sizes is not None:
                return sizes
            limit *= 4

    def allocate_structure(self, capacity: Sizes) -> StructureArrays:
        """Returns uninitialised arrays for up to `capacity` real rows on each axis."""
        structure = {}
        for axis in self.axes:
            row_count = capacity[axis.name]
            if axis.endpoint_axes:
                structure[axis.name] = [np.empty(row_count, np.int32) for _ in range(3)]
            else:
                structure[axis.name] = [np.empty(row_count + 1, np.int32)]
        return structure

    def sample_subgraph(
        self, seed_batch: SeedBatch, structure: StructureArrays, capacity: Sizes
    ) -> Subgraph:
        """Writes the real rows of `structure`, and subsamples any hop that exceeds `capacity`.

        If a hop overflows although it has no sampled edges left, the hop before it is subsampled.
        """
        levels = np.zeros(self.hop_count, np.int64)  # Indices into `_KEEP_FRACTIONS`.
        while True:
            keep_fractions = _KEEP_FRACTIONS[levels]
            subgraph, is_complete = self._try_sample(seed_batch, structure, keep_fractions)
            hop = self._find_overflowing_hop(subgraph, capacity)
            if is_complete and hop is None:
                return subgraph
            is_reducible = (self._fanout_table > 0).any(axis=1) & (keep_fractions > 0)
            (reducible_indices,) = is_reducible[:hop].nonzero()
            assert len(reducible_indices), "A planned bin does not fit its budget."
            levels[reducible_indices[-1]] += 1

    def _find_overflowing_hop(self, subgraph: Subgraph, capacity: Sizes) -> int | None:
        """Returns the first hop that exceeds its bound, if `capacity` has one."""
        for key, (_, hop) in self.hop_keys.items():
            if key in capacity and subgraph.sizes[key] > capacity[key]:
                return hop
        return None

    def _make_seed_nodes(self, seed_batch: SeedBatch) -> np.ndarray:
        """Returns `int32[B, C, 1 + negatives]`, the node ids of the seeds and their negatives."""
        nodes = self.seeds.nodes[seed_batch.ids, :, None].repeat(1 + self.negative_count, axis=2)
        if self.negatives is not None:
            nodes[:, 1, 1:] = self.negatives.get_receivers(seed_batch)
        return nodes

    def _make_edge_types(
        self, structure: StructureArrays, excluded: Mapping[str, tuple[np.ndarray, np.ndarray]]
    ) -> np.ndarray:
        """Returns `EDGE_TYPE[T]`, which holds the addresses of `structure` and of `excluded`."""
        adjacency = self.adjacency
        axis_names = [axis.name for axis in self.axes]
        records = []
        for axis in self.axes:
            if not axis.endpoint_axes:
                continue
            index = self.attributes.get_index(axis, adjacency)
            exclusion = self.exclusions.get(axis.name)
            record = (
                *map(_get_address, (*index, *structure[axis.name])),
                len(structure[axis.name][0]),
                *map(axis_names.index, axis.endpoint_axes),
                self.attributes.selects_last and index.times is not None,
                *map(_get_address, excluded.get(axis.name, (None, None))),
                0 if exclusion is None else exclusion.entry_column,
                0,
            )
            records.append(record)
        return np.array(records, EDGE_TYPE)

    def _try_sample(
        self, seed_batch: SeedBatch, structure: StructureArrays, keep_fractions: np.ndarray
    ) -> tuple[Subgraph, bool]:
        """Writes the real rows of `structure`, keeping `float64[H]` fractions of each hop.

        Returns:
            The metadata, and whether all rows fit. If not, it counts only some of the rows.
        """
        axis_names = [axis.name for axis in self.axes]
        node_ids = {name: structure[name][0] for name in axis_names if name not in self.fanouts}
        seed_nodes = self._make_seed_nodes(seed_batch)  # The kernel replaces the ids by rows.
        if self.is_disjoint:
            grouped_nodes = seed_nodes
            stream_indices = np.array(seed_batch.positions, np.int64)
        else:
            seed_nodes = np.ascontiguousarray(seed_nodes.transpose(1, 0, 2))
            grouped_nodes = seed_nodes.reshape(1, len(seed_nodes), seed_nodes[0].size)
            seed_nodes = seed_nodes.transpose(1, 0, 2)
            # The parts of a bin that is split across devices use the streams of the whole bin.
            stream_indices = seed_batch.positions[:1].sum(keepdims=True) // self.batch_size
        max_times = np.zeros(len(grouped_nodes), np.int64)
        if self.attributes.max_times is not None:
            max_times = self.attributes.max_times[seed_batch.ids]
        excluded = {
            name: exclusion.get_keys(seed_batch.ids, self.is_disjoint)
            for name, exclusion in self.exclusions.items()
        }
        edge_types = self._make_edge_types(structure, excluded)
        seed_types = np.array([*map(axis_names.index, self.seeds.targets)], np.int64)
        row_counts = np.zeros((len(grouped_nodes), self.hop_count + 1, len(axis_names)), np.int64)
        max_rows = max(map(len, node_ids.values()))
        with self.adjacency.acquire_row_tables(max_rows) as (row_tables, base):
            node_records = [
                (_get_address(row_tables[name]), _get_address(ids), len(ids) - 1, 0, 0, 0, 0)
                for name, ids in node_ids.items()
            ]
            is_complete = sample_subgraphs.call(
                np.array(node_records, NODE_TYPE), edge_types, base, grouped_nodes, seed_types,
                self._fanout_table, keep_fractions, seed_batch.key, stream_indices, max_times,
                row_counts,
            )  # fmt: skip
        counts_by_axis = np.ascontiguousarray(row_counts.transpose(2, 0, 1))
        hop_ends = counts_by_axis.sum(axis=1).cumsum(axis=1).tolist()
        ends_by_axis = dict(zip(axis_names, hop_ends, strict=True))
        sizes = {name: ends[-1] for name, ends in ends_by_axis.items()}
        sizes |= {key: ends_by_axis[axis.name][hop] for key, (axis, hop) in self.hop_keys.items()}
        subgraph = Subgraph(
            seed_nodes.transpose(0, 2, 1),
            dict(zip(axis_names, counts_by_axis, strict=True)),
            sizes,
            bool((keep_fractions < 1).any()),
        )
        return subgraph, is_complete


def _get_address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data
