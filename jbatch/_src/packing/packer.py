"""Selects and runs the bin packing algorithm for a set of sizes."""

import numpy as np

from jbatch._src.core.validation import Packing
from jbatch._src.packing import histogram
from jbatch._src.packing.local_search import pack_local_search
from jbatch._src.packing.next_fit import compute_next_fit_offsets
from jbatch._src.packing.plan import Plan
from jbatch._src.packing.random_fit import MAX_LOCAL_SEARCH_AXES, pack_random_fit

# Large epochs are packed in independent random chunks, which keeps time linear and memory
# constant. Each chunk may waste one bin, so it must have many bins.
_MIN_CHUNK_EXAMPLES = 2**18
_MIN_CHUNK_BINS = 2000
# Below this many examples per bin, local search has too few swaps to match histogram packing.
_MAX_HISTOGRAM_EXAMPLES_PER_BIN = 7
# The number of examples per block when bounding the bin count of next-fit.
_BLOCK_EXAMPLES = 2**12

# Consecutive chunks of an ordering of the examples: the `int[C]` ids and `int[D, C]` sizes of each.
_Chunks = list[tuple[np.ndarray, np.ndarray]]


class Packer:
    """Packs one set of sizes, any number of times.

    Args:
        sizes: `int[D, G]`, the size of each example, none above `capacity`.
        capacity: `int[D]`, the capacity of a bin.
        max_examples: The maximum number of examples in a bin.
        has_repeats: Whether an example can occur more than once. Histogram packing is then not
            used, since it pairs equal lengths and so would put the repeats in one bin.

    Attributes:
        example_count: `G`.
        max_examples: The argument, limited to `G`, and at least 1.
        sizes: The rows of the argument for the axes on which a bin could overflow.
        capacity: The capacity on those axes.
        min_bin_count: A lower bound on the number of bins.
    """

    def __init__(
        self, sizes: np.ndarray, capacity: np.ndarray, max_examples: int, has_repeats: bool = False
    ) -> None:
        self.example_count = sizes.shape[1]
        self.max_examples = max(min(max_examples, self.example_count), 1)
        totals = sizes.sum(axis=1)
        max_loads = np.minimum(totals, sizes.max(axis=1, initial=0) * self.max_examples)
        can_overflow = max_loads > capacity
        self.sizes = sizes if can_overflow.all() else sizes[can_overflow]
        self.capacity = capacity[can_overflow]
        self._totals = totals[can_overflow]
        size_bound = int((-(-self._totals // self.capacity)).max(initial=0))
        max_examples_per_bin = min(_MAX_HISTOGRAM_EXAMPLES_PER_BIN, self.max_examples)
        self._uses_histogram = (
            len(sizes) == len(self.sizes) == 1
            and capacity[0] <= histogram.MAX_CAPACITY
            and self.example_count < max_examples_per_bin * size_bound
            and sizes.all()
            and not has_repeats
        )
        self.min_bin_count = max(size_bound, -(-self.example_count // self.max_examples))

    def _make_shuffled_chunks(self, rng: np.random.Generator) -> _Chunks:
        """Returns a uniform random permutation of the examples."""
        chunk_count = min(
            self.example_count // _MIN_CHUNK_EXAMPLES, self.min_bin_count // _MIN_CHUNK_BINS, 2**15
        )
        if chunk_count < 2:
            order = rng.permutation(self.example_count)
            return [(order, self.sizes.take(order, axis=1))]
        # Sampling each example's chunk, then shuffling within chunks, avoids cache misses.
        chunk_indices = rng.integers(chunk_count, size=self.example_count, dtype=np.uint16)
        boundaries = np.bincount(chunk_indices).cumsum()[:-1]
        chunks = []
        for ids in np.split(chunk_indices.argsort(kind="stable"), boundaries):
            order = rng.permutation(len(ids))
            chunks.append((ids[order], self.sizes.take(ids, axis=1).take(order, axis=1)))
        return chunks

    def _make_unshuffled_chunks(self) -> _Chunks:
        return [(np.arange(self.example_count), self.sizes)]

    def _pack_next_fit(self, chunks: _Chunks) -> Plan:
        ids, sizes = chunks[0] if len(chunks) == 1 else map(np.hstack, zip(*chunks, strict=True))
        return Plan(ids, compute_next_fit_offsets(sizes, self.capacity, self.max_examples))

    def pack_in_order(self) -> Plan:
        """Returns the next-fit packing of the examples in their input order."""
        return self._pack_next_fit(self._make_unshuffled_chunks())

    def make_plan(
        self,
        packing: Packing,
        shuffle: bool,
        rng: np.random.Generator,
        target_bin_count: int | None = None,
    ) -> Plan:
        """Packs the examples. Tight packing never returns more bins than in-order packing.

        Args:
            packing: `"tight"` or `"in_order"`.
            shuffle: Whether to shuffle the examples first.
            rng: The source of all randomness.
            target_bin_count: A bin count that tight packing need not go below, which saves most
                of its work, or 0 for as few bins as possible. Saved states identify the plans
                for `None` by digest, so those must never change.
        """
        if packing == "in_order":
            if not shuffle:
                return self.pack_in_order()
            return self._pack_next_fit(self._make_shuffled_chunks(rng))
        chunks = self._make_shuffled_chunks(rng) if shuffle or not self._uses_histogram else []
        if not len(self.sizes):
            return self._pack_next_fit(chunks)
        if self._uses_histogram:
            capacity = int(self.capacity[0])
            plan = histogram.pack_histogram(self.sizes[0], capacity, self.max_examples, rng)
        else:
            if target_bin_count and len(chunks) > 1:
                # The target is for all examples, and does not determine what one chunk needs.
                target_bin_count = 0
            chunk_plans = [
                self._pack_chunk(sizes, rng, target_bin_count).relabel(ids) for ids, sizes in chunks
            ]
            plan = Plan.concatenate(chunk_plans)
        baseline_chunks = chunks if shuffle else self._make_unshuffled_chunks()
        if self._can_next_fit_use_fewer_bins(baseline_chunks, len(plan)):
            baseline = self._pack_next_fit(baseline_chunks)
            if len(baseline) < len(plan):
                return baseline.take(rng.permutation(len(baseline)))
        return plan

    def has_constant_bin_count(self, packing: Packing) -> bool:
        """Returns whether `packing` is known to need the same bin count for every shuffle."""
        return not len(self.sizes) or (packing == "tight" and bool(self._uses_histogram))

    def _pack_chunk(
        self, sizes: np.ndarray, rng: np.random.Generator, target_bin_count: int | None
    ) -> Plan:
        if target_bin_count is not None and len(sizes) > MAX_LOCAL_SEARCH_AXES:
            return pack_random_fit(sizes, self.capacity, self.max_examples, rng)
        return pack_local_search(sizes, self.capacity, self.max_examples, rng, target_bin_count)

    def _can_next_fit_use_fewer_bins(self, chunks: _Chunks, bin_count: int) -> bool:
        """Returns whether next-fit might need under `bin_count` bins.

        Usually its first bins already waste too much capacity, so this returns early.
        """
        allowed_waste = (bin_count - 1) * self.capacity - self._totals
        # Next-fit is the optimal order-preserving packing, so within any block of examples it
        # closes at least as many bins as it would on that block alone.
        for _, sizes in chunks:
            for start in range(0, sizes.shape[1], _BLOCK_EXAMPLES):
                if bin_count == self.min_bin_count or (allowed_waste < 0).any():
                    return False
                block = sizes[:, start : start + _BLOCK_EXAMPLES]
                offsets = compute_next_fit_offsets(block, self.capacity, self.max_examples)
                closed_bin_count = len(offsets) - 2
                allowed_waste -= closed_bin_count * self.capacity - block.sum(axis=1)
        return bool((allowed_waste >= 0).all())
