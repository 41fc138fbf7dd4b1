"""The negative samples of link seeds: receivers that a link's sender is also paired with."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.ingest.values import read_array
from jbatch._src.kernel.compilation import CompiledFunction, compile_inline
from jbatch._src.neighbors.adjacency import Adjacency
from jbatch._src.neighbors.random_bits import fold_in, sample_integer
from jbatch._src.neighbors.reverse_edges import encode_pairs
from jbatch._src.neighbors.seed_order import SeedBatch
from jbatch._src.neighbors.seeds import Seeds, check_ids
from jbatch._src.neighbors.selection import count_at_most


class Negatives(Protocol):
    """A source of `K` negatives for each link."""

    @property
    def count(self) -> int:
        """`K`."""

    def get_receivers(self, seed_batch: SeedBatch) -> np.ndarray:
        """Returns `int[B, K]` node ids, which depend on a seed's id and position, and the key."""


@dataclass(frozen=True)
class GivenNegatives:
    """The `Negatives` of an array.

    Attributes:
        receivers: `int32[S, K]`, the node ids for each seed.
    """

    receivers: np.ndarray

    @classmethod
    def from_option(cls, negatives: Any, seeds: Seeds, adjacency: Adjacency) -> "GivenNegatives":
        """Validates and copies the array `negatives`."""
        array = read_array("negatives", negatives)
        if array.ndim != 2 or not array.shape[1]:
            raise ValueError(
                f"negatives has shape {array.shape}, but must be a count, or [S, K] with K "
                "receiver ids for each link. For one id per link, pass negatives[:, None]."
            )
        if array.dtype.kind not in "iu":
            raise TypeError(f"negatives must be integer node ids, not {array.dtype}.")
        receivers = seeds.select_rows(array, "negatives")
        axis_name = seeds.targets[1]
        check_ids(receivers, adjacency.sizes[axis_name], axis_name, "the negative")
        return cls(receivers.astype(np.int32))

    @property
    def count(self) -> int:
        return self.receivers.shape[1]

    def get_receivers(self, seed_batch: SeedBatch) -> np.ndarray:
        return self.receivers[seed_batch.ids]


@dataclass(frozen=True)
class UniformNegatives:
    """`Negatives` that may be any node. They finish an epoch that an earlier release saved.

    Attributes:
        count: The number of negatives per link.
        node_count: The number of nodes of the receivers' type.
    """

    count: int
    node_count: int

    def get_receivers(self, seed_batch: SeedBatch) -> np.ndarray:
        no_ranges = np.zeros((len(seed_batch.ids), 2), np.int64)
        no_positives = np.full(len(seed_batch.ids), -1, np.int64)
        limits = np.full(len(seed_batch.ids), self.node_count, np.int64)
        output = np.empty((len(seed_batch.ids), self.count), np.int32)
        _sample_unlinked.call(
            seed_batch.key ^ 1, np.array(seed_batch.positions), np.zeros(0, np.int32), no_ranges,
            no_positives, limits, self.node_count, output,
        )  # fmt: skip
        return output


class UnlinkedNegatives:
    """`Negatives` that are uniform over the nodes that a link's sender has no link to.

    Links are the edges of the seeds' type, and the seeds. If a sender is linked to every other
    node, it becomes eligible itself, then its other seeds, then its edges, and last the link's own
    receiver.

    Args:
        count: The number of negatives per link.
        seeds: The seed links.
        adjacency: The graph.
        node_times: `int64[N]`, the times of the nodes of the receivers' type, or `None`.
        max_times: `int64[S]`, the latest time that each seed sees, or `None`. With `node_times`,
            later nodes are eligible only if no other is.
    """

    def __init__(
        self,
        count: int,
        seeds: Seeds,
        adjacency: Adjacency,
        node_times: np.ndarray | None,
        max_times: np.ndarray | None,
    ) -> None:
        self.count = count
        sender_count, self._node_count = adjacency.get_node_counts(seeds.axis)
        senders, receivers = adjacency.get_endpoints(seeds.axis)
        self._senders, self._positives = seeds.nodes.T
        has_seed = np.zeros(sender_count, bool)
        has_seed[self._senders] = True
        is_relevant = has_seed[senders]
        receivers = receivers[is_relevant]
        self._limits = np.broadcast_to(self._node_count, len(seeds.nodes))
        self._node_by_rank = None
        sender_ranks = self._senders
        is_same_type = seeds.targets[0] == seeds.targets[1]
        if node_times is not None and max_times is not None:
            # Nodes are numbered by time, so that those which a seed sees are a prefix.
            self._node_by_rank = node_times.argsort(kind="stable")
            self._limits = node_times[self._node_by_rank].searchsorted(max_times, side="right")
            rank_by_node = self._node_by_rank.argsort()
            receivers = rank_by_node[receivers]
            self._positives = rank_by_node[self._positives]
            if is_same_type:
                sender_ranks = rank_by_node[sender_ranks]
        edge_keys = encode_pairs(senders[is_relevant], receivers)
        seed_keys = encode_pairs(self._senders, self._positives)
        # Each has a key per seed. They are dropped in turn for senders with no eligible node.
        optional_keys = [seed_keys]
        if is_same_type:
            optional_keys.insert(0, encode_pairs(self._senders, sender_ranks))
        self._index_links(np.concatenate([edge_keys, *optional_keys]), sender_count)
        for index in range(len(optional_keys)):
            is_saturated = np.diff(self._offsets)[self._senders] == self._node_count
            if not is_saturated.any():
                break
            optional_keys[index] = optional_keys[index][~is_saturated]
            self._index_links(np.concatenate([edge_keys, *optional_keys]), sender_count)

    def _index_links(self, keys: np.ndarray, sender_count: int) -> None:
        """Stores each sender's distinct receivers in order. Sorts the `int64` `keys` in place."""
        keys.sort()
        is_first = np.ones(len(keys), bool)
        is_first[1:] = keys[1:] != keys[:-1]
        keys = keys[is_first]
        self._offsets = compute_offsets(np.bincount(keys >> 32, minlength=sender_count))
        self._linked = keys.astype(np.int32)  # Keeps the low 32 bits.

    def get_receivers(self, seed_batch: SeedBatch) -> np.ndarray:
        ranges = self._offsets[self._senders[seed_batch.ids, None] + np.arange(2)]
        positives = self._positives[seed_batch.ids].astype(np.int64)
        limits = self._limits[seed_batch.ids].astype(np.int64)
        output = np.empty((len(seed_batch.ids), self.count), np.int32)
        _sample_unlinked.call(
            seed_batch.key ^ 1, np.array(seed_batch.positions), self._linked, ranges,
            positives, limits, self._node_count, output,
        )  # fmt: skip
        return output if self._node_by_rank is None else self._node_by_rank[output]


@compile_inline
def _find_unlinked(linked: np.ndarray, start: int, stop: int, rank: int) -> int:
    """Returns the non-negative integer of rank `rank` among those not in `linked[start:stop]`."""
    low = start
    high = stop
    while low < high:
        middle = (low + high) >> 1
        if linked[middle] - (middle - start) <= rank:
            low = middle + 1
        else:
            high = middle
    return rank + low - start


@CompiledFunction
def _sample_unlinked(
    key: int,
    positions: np.ndarray,
    linked: np.ndarray,
    ranges: np.ndarray,
    positives: np.ndarray,
    limits: np.ndarray,
    node_count: int,
    output: np.ndarray,
) -> None:
    """Samples uniformly among the eligible nodes of each of `B` links, without rejection.

    Args:
        key: The random key.
        positions: `int64[B]`, identifies the random stream of each link.
        linked: `int32`, ascending runs of the nodes that are not eligible.
        ranges: `int64[B, 2]`, the start and stop of each link's run in `linked`.
        positives: `int64[B]`, another node that is not eligible, or -1.
        limits: `int64[B]`, the bound below which nodes are eligible.
        node_count: The number of nodes.
        output: `int32[B, K]`, receives the samples.
    """
    for i in range(len(positions)):
        start = ranges[i, 0]
        stop = ranges[i, 1]
        positive = positives[i]
        limit = limits[i]
        eligible_count = 0
        skips_positive = False
        for relaxation in range(4):  # The conditions are dropped in turn, until a node is eligible.
            if relaxation == 1:
                limit = node_count
            elif relaxation == 2:
                stop = start
            elif relaxation == 3:
                positive = -1
            rank = count_at_most(linked, start, stop, positive)
            is_linked = rank > 0 and linked[start + rank - 1] == positive
            skips_positive = 0 <= positive < limit and not is_linked
            eligible_count = limit - count_at_most(linked, start, stop, limit - 1) - skips_positive
            if eligible_count > 0:
                break
        link_key = fold_in(np.uint64(key), positions[i])
        for k in range(output.shape[1]):
            rank = sample_integer(link_key, k, eligible_count)
            node = _find_unlinked(linked, start, stop, rank)
            if skips_positive and node >= positive:
                node = _find_unlinked(linked, start, stop, rank + 1)
            output[i, k] = node
