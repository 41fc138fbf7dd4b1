"""Local search for vector bin packing: a random initial assignment, then pairwise swaps.

The shuffled examples are spread over about the minimum number of bins, which leaves about half of
the bins slightly over capacity. Each round then pairs overfull bins with underfull ones and applies
the best swap in all pairs at once. Only a few examples per bin move, so the bins stay random.
"""

import math

import numpy as np

from jbatch._src.core.ragged import compute_offsets, concatenate_ranges
from jbatch._src.packing.next_fit import compute_next_fit_offsets
from jbatch._src.packing.plan import Plan

# The fraction of capacity left free when several axes must fit. Less costs many more rounds.
SLACK = 0.003
# One in this many bins of a target bin count is reserved for examples evicted after the swaps.
BINS_PER_OVERFLOW_BIN = 2000
# Empty slots in each initial bin, which let a swap move an example in one direction only.
_SPARE_SLOTS = 2
# The minimum number of candidate swaps in a round, which amortizes the round's fixed cost.
_MIN_CANDIDATE_SWAPS = 12_000
# The maximum number evaluated at once, which keeps them in cache.
_MAX_CANDIDATE_SWAPS = 100_000
# A window is the run of slots in each bin whose examples are candidates for a swap.
_MIN_WINDOW = 9
_MAX_WINDOW = 48
_MULTI_PARTNER_WINDOW = 12
_MAX_ROUNDS = 500


def _sample_window(window_size: int, rng: np.random.Generator) -> np.ndarray:
    """Returns consecutive slot numbers from a random start, to be taken modulo a slot count."""
    return np.arange(window_size) + int(rng.random() * 2**30)


class _BinAssignment:
    """A mutable assignment of examples to bins, which may be over capacity.

    Args:
        sizes: `int[D, G]`, the size of each example.
        capacity: `int[D]`, the capacity of a bin.
        slots: `int[S]`, the slots of all bins, concatenated. A slot holds an example's index, or
            `G` if it is empty. Swapping with an empty slot moves an example. Modified in place.
        slot_counts: `int[K]`, the number of slots in each bin, which limits its example count.
    """

    def __init__(
        self, sizes: np.ndarray, capacity: np.ndarray, slots: np.ndarray, slot_counts: np.ndarray
    ) -> None:
        self.empty_id = sizes.shape[1]
        self.sizes = np.zeros((len(sizes), self.empty_id + 1), np.int64)
        self.sizes[:, :-1] = sizes
        self.capacity = capacity[:, None]
        self.inverse_capacity = (1 / self.capacity).astype(np.float32)
        self.relative_sizes = self.sizes.astype(np.float32) * self.inverse_capacity
        self.slots = slots
        self.slot_counts = slot_counts
        self.slot_starts = compute_offsets(slot_counts)[:-1]
        loads = np.add.reduceat(self.sizes.take(slots, axis=1), self.slot_starts, axis=1)
        self.excess = loads - self.capacity

    def rebalance_bins(
        self,
        rng: np.random.Generator,
        max_stalled_rounds: int,
        max_overfull: int = 0,
        multi_partner: bool = False,
    ) -> int:
        """Swaps examples between bins, and returns the number of bins that are still overfull.

        Args:
            rng: Selects the windows and the partner bins.
            max_stalled_rounds: Stops after this many rounds with under 5% less total overflow.
            max_overfull: Stops once at most this many bins are overfull.
            multi_partner: Whether the last few overfull bins each choose among many partners,
                which saves most of the rounds on a small problem.
        """
        min_overflow = np.inf
        stalled_rounds = 0
        round_index = 0
        while True:
            excess = self.excess.astype(np.float32) * self.inverse_capacity
            max_excess = excess.max(axis=0)
            overfull_count = int(np.count_nonzero(max_excess > 0))
            if overfull_count <= max_overfull:
                return overfull_count
            axis_overflow = np.maximum(excess, 0).sum(axis=1)
            total_overflow = axis_overflow.sum()
            if total_overflow < 0.95 * min_overflow:
                min_overflow = total_overflow
                stalled_rounds = 0
            else:
                stalled_rounds += 1
            is_stalled = stalled_rounds > max_stalled_rounds
            if is_stalled or round_index == _MAX_ROUNDS or len(max_excess) < 2:
                return overfull_count
            has_swapped = multi_partner and self._try_multi_partner_round(
                rng, max_excess.argsort(kind="stable"), overfull_count, excess
            )
            if not has_swapped:
                # Even rounds trade one axis for another; odd rounds use free capacity on all axes.
                sort_keys = max_excess if round_index % 2 else excess[axis_overflow.argmax()]
                self._run_pairwise_round(rng, sort_keys, stalled_rounds, excess)
            round_index += 1

    def _run_pairwise_round(
        self,
        rng: np.random.Generator,
        sort_keys: np.ndarray,
        stalled_rounds: int,
        excess: np.ndarray,
    ) -> None:
        """Pairs the bins with positive `sort_keys` with those of the lowest, and swaps."""
        order = sort_keys.argsort(kind="stable")
        pair_count = min(len(order) // 2, int(np.count_nonzero(sort_keys > 0)))
        overfull = order[: -pair_count - 1 : -1]
        underfull = order[:pair_count]
        if stalled_rounds:
            pool_size = min(len(order) - pair_count, 2 * pair_count + 4 * stalled_rounds)
            underfull = rng.permutation(order[:pool_size])[:pair_count]
        pairs = np.array([overfull, underfull])
        window_size = max(int((_MIN_CANDIDATE_SWAPS / pair_count) ** 0.5), _MIN_WINDOW)
        window_size = min(window_size, _MAX_WINDOW, int(self.slot_counts.max()))
        block_size = _MAX_CANDIDATE_SWAPS // window_size**2
        for start in range(0, pair_count, block_size):
            window = _sample_window(window_size, rng)
            self._apply_best_swaps(pairs[:, start : start + block_size], window, excess)

    def _try_multi_partner_round(
        self, rng: np.random.Generator, order: np.ndarray, overfull_count: int, excess: np.ndarray
    ) -> bool:
        """Gives the last `overfull_count` bins of `order` several partners each, and swaps.

        Returns:
            `False`, with nothing changed, if there would be fewer than two partners per bin.
        """
        window_size = min(int(self.slot_counts.max()), _MULTI_PARTNER_WINDOW)
        underfull_count = len(order) - overfull_count
        max_pair_count = min(underfull_count, _MIN_CANDIDATE_SWAPS // window_size**2)
        partner_count = max_pair_count // overfull_count
        if partner_count < 2:
            return False
        pair_count = partner_count * overfull_count
        pool_size = min(underfull_count, 3 * pair_count)
        underfull = rng.permutation(order[:pool_size])[:pair_count]
        pairs = np.array([order[underfull_count:].repeat(partner_count), underfull])
        self._apply_best_swaps(pairs, _sample_window(window_size, rng), excess, partner_count)
        return True

    def _apply_best_swaps(
        self, pairs: np.ndarray, window: np.ndarray, excess: np.ndarray, partner_count: int = 1
    ) -> None:
        """Applies the best swap in each pair of bins, unless it increases the overflow.

        Args:
            pairs: `int[2, P]`, the overfull and the underfull bin of each pair.
            window: `int[W]`, the candidate slots of each bin, modulo its slot count.
            excess: `float32[D, K]`, each bin's load minus its capacity, relative to the capacity.
            partner_count: This many consecutive pairs have the same first bin, and only the best
                swap among them is applied.
        """
        window_size = len(window)
        slot_indices = window % self.slot_counts[pairs][:, :, None]
        slot_indices += self.slot_starts[pairs][:, :, None]
        relative_sizes = self.relative_sizes.take(self.slots[slot_indices], axis=1)
        pair_excess = excess.take(pairs, axis=1)
        # Moving a net load `d` leaves the fuller bin `max(|d - imbalance|, mean_free)` over
        # capacity on that axis, up to a constant.
        imbalance = (pair_excess[:, 0] - pair_excess[:, 1]) * 0.5
        mean_free = np.maximum(imbalance - pair_excess[:, 0], 0)
        cost = (relative_sizes[:, 0] - imbalance[:, :, None]).repeat(window_size, axis=2)
        cost_matrices = cost.reshape(*imbalance.shape, window_size, window_size)
        cost_matrices -= relative_sizes[:, 1, :, None, :]
        np.abs(cost, out=cost)
        np.maximum(cost, mean_free[:, :, None], out=cost)
        cost = cost.sum(axis=0)
        best_swaps = cost.argmin(axis=1)
        current_cost = np.maximum(np.abs(imbalance), mean_free).sum(axis=0)
        gain = current_cost - cost[np.arange(len(cost)), best_swaps]
        best_partners = gain.reshape(-1, partner_count).argmax(axis=1)
        best_pairs = best_partners + np.arange(0, len(gain), partner_count)
        accepted = best_pairs[gain[best_pairs] >= 0]
        row, column = np.divmod(best_swaps[accepted], window_size)
        overfull_slots = slot_indices[0, accepted, row]
        underfull_slots = slot_indices[1, accepted, column]
        outgoing_ids = self.slots[overfull_slots]
        incoming_ids = self.slots[underfull_slots]
        self.slots[overfull_slots] = incoming_ids
        self.slots[underfull_slots] = outgoing_ids
        moved_load = self.sizes.take(outgoing_ids, axis=1) - self.sizes.take(incoming_ids, axis=1)
        self.excess[:, pairs[0, accepted]] -= moved_load
        self.excess[:, pairs[1, accepted]] += moved_load

    def add_bins(self, bin_count: int, slot_count: int) -> None:
        """Appends `bin_count` empty bins of `slot_count` slots each."""
        self.slots = np.concatenate([self.slots, np.full(bin_count * slot_count, self.empty_id)])
        self.slot_counts = np.concatenate([self.slot_counts, np.full(bin_count, slot_count)])
        self.slot_starts = compute_offsets(self.slot_counts)[:-1]
        self.excess = np.hstack([self.excess, -self.capacity.repeat(bin_count, axis=1)])

    def evict_examples(self) -> np.ndarray:
        """Removes examples until no bin is overfull, and returns their indices."""
        evicted = [self.slots[:0]]
        while True:
            (overfull,) = (self.excess > 0).any(axis=0).nonzero()
            if not len(overfull):
                return np.concatenate(evicted)
            slot_counts = self.slot_counts[overfull]
            slot_indices = concatenate_ranges(self.slot_starts[overfull], slot_counts)
            sizes = self.sizes.take(self.slots[slot_indices], axis=1)
            residual = np.maximum(self.excess[:, overfull].repeat(slot_counts, axis=1) - sizes, 0)
            # Evict the smallest example that removes the overflow, or else the one that reduces
            # it most.
            size_keys = (sizes / self.capacity).sum(axis=0)
            residual_keys = (residual / self.capacity).sum(axis=0)
            order = np.lexsort((size_keys, residual_keys, overfull.repeat(slot_counts)))
            selected = order[compute_offsets(slot_counts)[:-1]]
            evicted.append(self.slots[slot_indices[selected]])
            self.slots[slot_indices[selected]] = self.empty_id
            self.excess[:, overfull] -= sizes[:, selected]

    def make_plan(self) -> Plan:
        """Returns a plan of the non-empty bins."""
        is_occupied = self.slots < self.empty_id
        counts = np.add.reduceat(is_occupied, self.slot_starts, dtype=np.int64)
        return Plan(self.slots[is_occupied], compute_offsets(counts[counts > 0]))


def _assign_initial_bins(
    relative_sizes: np.ndarray, bin_count: int, max_examples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Assigns examples, in their order, to bins of about equal load.

    Args:
        relative_sizes: `float[D, G]`, the sizes divided by the capacity.
        bin_count: The number of bins.
        max_examples: The maximum number of examples in a bin.

    Returns:
        The `slots` and `slot_counts` of a `_BinAssignment`.
    """
    example_count = relative_sizes.shape[1]
    totals = relative_sizes.sum(axis=1)
    axis_weights = totals * bin_count / (totals**2).sum()
    loads = (relative_sizes * axis_weights[:, None]).sum(axis=0) + 1e-9
    # Large examples get a bin each first, since no later swap could free enough capacity for them.
    (large_ids,) = (relative_sizes.max(axis=0) > 0.25).nonzero()
    if len(large_ids) > bin_count:
        large_ids = large_ids[loads[large_ids].argsort(kind="stable")[-bin_count:]]
    free_capacity = np.ones(bin_count)
    free_capacity[: len(large_ids)] = np.maximum(1 - loads[large_ids], 1e-9)
    boundaries = free_capacity.cumsum()
    boundaries /= boundaries[-1]
    # Dense (group 0) and sparse (group 1) examples are assigned separately, which balances the
    # last axis too.
    groups = (relative_sizes[0] * totals[-1] > relative_sizes[-1] * totals[0]).astype(np.int8)
    groups[large_ids] = 2
    all_bins = np.arange(bin_count)
    ids_by_group = [large_ids]
    bins_by_group = [all_bins[: len(large_ids)]]
    for group in (0, 1):
        (group_ids,) = (groups == group).nonzero()
        if len(group_ids):
            group_loads = loads[group_ids]
            cumulative_loads = group_loads.cumsum()
            midpoints = cumulative_loads - group_loads * 0.5
            group_counts = midpoints.searchsorted(boundaries * cumulative_loads[-1], side="right")
            group_counts[1:] -= group_counts[:-1].copy()
            ids_by_group.append(group_ids)
            bins_by_group.append(all_bins.repeat(group_counts))
    bin_indices = np.concatenate(bins_by_group)
    ids = np.concatenate(ids_by_group)[bin_indices.argsort(kind="stable")]
    counts = np.bincount(bin_indices, minlength=bin_count)
    if counts.max() > max_examples:
        # Bins with more than `max_examples` shift the surplus to adjacent bins.
        max_offsets = np.arange(bin_count + 1) * max_examples
        shifts = np.maximum(compute_offsets(counts) - max_offsets, example_count - max_offsets[-1])
        counts = np.diff(np.minimum.accumulate(shifts) + max_offsets)
    slot_counts = np.minimum(counts + _SPARE_SLOTS, max_examples)
    slots = np.full(slot_counts.sum(), example_count)
    slots[concatenate_ranges(compute_offsets(slot_counts)[:-1], counts)] = ids
    return slots, slot_counts


def pack_local_search(
    sizes: np.ndarray,
    capacity: np.ndarray,
    max_examples: int,
    rng: np.random.Generator,
    target_bin_count: int | None = None,
) -> Plan:
    """Packs examples into bins, which are returned in random order.

    Args:
        sizes: `int[D, G]`, already shuffled, none above `capacity`.
        capacity: `int[D]`, the capacity of a bin.
        max_examples: The maximum number of examples in a bin.
        rng: The source of all randomness.
        target_bin_count: A bin count that is low enough, 0 for as few bins as possible, or `None`
            for as few as possible by the search of format 1 states.
    """
    example_count = sizes.shape[1]
    if not sizes.any():
        return Plan._from_bin_size(np.arange(example_count), max_examples)
    relative_sizes = sizes / capacity[:, None]
    lower_bound = relative_sizes.sum(axis=1).max()
    slack = SLACK if len(sizes) > 1 else SLACK / 6
    if example_count <= 64:
        slack = 0.0  # So that an exact fit is found on a tiny problem.
    bin_count = max(
        math.ceil(lower_bound * (1 + slack) - 1e-9),
        -(-example_count // max_examples),
        int((relative_sizes > 0.5).sum(axis=1).max()),
    )
    # With thousands of bins, evicting from the last few overfull ones is cheaper than more rounds.
    overflow_bin_count = bin_count // 1000
    if target_bin_count:
        overflow_bin_count = target_bin_count // BINS_PER_OVERFLOW_BIN
        bin_count = max(bin_count, min(target_bin_count - overflow_bin_count, example_count))
    slots, slot_counts = _assign_initial_bins(relative_sizes, bin_count, max_examples)
    bins = _BinAssignment(sizes, capacity, slots, slot_counts)
    examples_per_bin = example_count / bin_count
    max_overfull = int(overflow_bin_count * examples_per_bin / 4)
    # With few bins, each one matters and a round is cheap.
    max_stalled_rounds = 4 + min(1000 // bin_count, 16)
    multi_partner = target_bin_count is not None
    while True:
        overfull_count = bins.rebalance_bins(rng, max_stalled_rounds, max_overfull, multi_partner)
        if overfull_count <= max_overfull or target_bin_count:
            break
        new_bin_count = int(overfull_count / examples_per_bin / 2)
        if not new_bin_count or len(bins.slot_counts) > 2 * bin_count:
            break
        bins.add_bins(new_bin_count, min(max_examples, int(2 * examples_per_bin) + _SPARE_SLOTS))
    if overfull_count:
        evicted_ids = bins.evict_examples()
        offsets = compute_next_fit_offsets(sizes[:, evicted_ids], capacity, max_examples)
        plan = Plan.concatenate([bins.make_plan(), Plan(evicted_ids, offsets)])
    else:
        plan = bins.make_plan()
    return plan.take(rng.permutation(len(plan)))


def pack_exact(
    sizes: np.ndarray, capacity: np.ndarray, batch_size: int, rng: np.random.Generator
) -> Plan | None:
    """Returns random bins of `batch_size` examples, or `None` if swaps cannot make them fit.

    Args:
        sizes: `int[D, G]`, the size of each example.
        capacity: `int[D]`, the capacity of a bin.
        batch_size: The number of examples in every bin except the last.
        rng: The source of all randomness.
    """
    plan = Plan._from_bin_size(rng.permutation(sizes.shape[1]), batch_size)
    is_nonzero = sizes.any(axis=1)
    if not is_nonzero.any():
        return plan
    bins = _BinAssignment(sizes[is_nonzero], capacity[is_nonzero], plan.ids.copy(), plan.counts)
    overfull_count = bins.rebalance_bins(rng, max_stalled_rounds=30)
    return None if overfull_count else bins.make_plan()


def make_reference_exact_plan(
    sizes: np.ndarray, capacity: np.ndarray, batch_size: int
) -> Plan | None:
    """Returns `pack_exact` with a fixed seed. A plan proves that `capacity` is feasible."""
    return pack_exact(sizes, capacity, batch_size, np.random.default_rng(0))
