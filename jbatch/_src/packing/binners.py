"""Packs one set of sizes into the same number of bins in every epoch.

The bin count comes from trial packings that do not depend on the caller's seed. The first trial is
kept as a reference plan, which is the fallback if every attempt at an epoch needs more bins.
"""

from functools import cached_property
from typing import Protocol

import numpy as np

from jbatch._src.core.validation import Packing, make_epoch_generator
from jbatch._src.packing.local_search import (
    BINS_PER_OVERFLOW_BIN,
    SLACK,
    make_reference_exact_plan,
    pack_exact,
)
from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import Plan, split_bins

# Tight packing must not have more trials than in-order packing, or its epochs could be longer.
_MAX_TRIALS = {"tight": 4, "in_order": 16}
# The number of examples that all trials together may pack.
_MAX_TRIAL_EXAMPLES = 2**16
# Packings tried for an epoch before it falls back to the reference plan.
_MAX_ATTEMPTS = 6
_MAX_EXACT_ATTEMPTS = 3


class Binner(Protocol):
    """Assigns the examples of one batch shape to bins."""

    @property
    def bin_count(self) -> int:
        """The number of bins in every plan of `sample_plan`."""

    def sample_plan(self, seed: int, epoch: int) -> Plan:
        """Returns the `bin_count` non-empty bins for `seed` and `epoch`."""

    def get_v1_plan(self, rng: np.random.Generator) -> Plan:
        """Returns the bins that a format 1 state refers to. Their number may not be `bin_count`."""


class FixedLengthBinner:
    """A `Binner` whose bins hold as many examples as fit.

    Args:
        packer: Holds the sizes and the capacity, and packs them.
        packing: `"tight"` or `"in_order"`.
        shuffle: Whether `get_v1_plan` shuffles the examples. `sample_plan` always does.
    """

    def __init__(self, packer: Packer, packing: Packing, shuffle: bool) -> None:
        self._packer = packer
        self._packing = packing
        self._shuffle = shuffle
        affordable_trials = _MAX_TRIAL_EXAMPLES // max(packer.example_count, 1)
        self._trial_count = min(_MAX_TRIALS[packing], affordable_trials)

    def get_v1_plan(self, rng: np.random.Generator) -> Plan:
        """Returns one packing with no target bin count."""
        return self._packer.make_plan(self._packing, self._shuffle, rng)

    def _pack_shuffled(self, rng: np.random.Generator, target_bin_count: int) -> Plan:
        return self._packer.make_plan(self._packing, True, rng, target_bin_count)

    @cached_property
    def _reference_plan(self) -> Plan:
        rng = make_epoch_generator(0, 0)
        plan = self._pack_shuffled(rng, 0)
        # A poor first trial lengthens every epoch, so a small dataset gets a second attempt.
        expected_count = int(self._packer.min_bin_count * (1 + SLACK))
        can_retry = self._packing == "tight" and self._trial_count == _MAX_TRIALS["tight"]
        if can_retry and len(plan) > expected_count + 1:
            second_plan = self._pack_shuffled(rng, (expected_count + len(plan)) // 2)
            return min(plan, second_plan, key=len)
        return plan

    @cached_property
    def bin_count(self) -> int:
        """The number of bins in every epoch. The trials run on first access."""
        bin_count = len(self._reference_plan)
        if self._packer.has_constant_bin_count(self._packing):
            return bin_count
        for trial in range(1, self._trial_count):
            while True:
                trial_plan = self._pack_shuffled(make_epoch_generator(0, trial), bin_count)
                if len(trial_plan) <= bin_count:
                    break
                # A tight packing that misses its target uses more bins than it needs, so the
                # target rises by only half of the difference.
                bin_count = (bin_count + len(trial_plan) + 1) // 2
        if self._trial_count < _MAX_TRIALS["tight"]:
            # A margin replaces the missing trials. Each bin's waste varies by about its mean, so
            # the bin count varies by about the total waste over the square root of the bin count.
            bin_count += int(3 * (bin_count - self._packer.min_bin_count) / bin_count**0.5)
            bin_count += bin_count // BINS_PER_OVERFLOW_BIN
        return min(bin_count, self._packer.example_count)

    def sample_plan(self, seed: int, epoch: int) -> Plan:
        """Returns a shuffled packing, with bins split until there are `bin_count`."""
        rng = make_epoch_generator(seed, epoch)
        # The first trial used seed 0 and epoch 0. Reusing it saves a packing on large datasets.
        plan = self._reference_plan if seed == epoch == 0 else self._pack_within_bin_count(rng)
        return Plan(plan.ids, split_bins(plan.offsets, self.bin_count, rng))

    def _pack_within_bin_count(self, rng: np.random.Generator) -> Plan:
        for _ in range(_MAX_ATTEMPTS):
            plan = self._pack_shuffled(rng, self.bin_count)
            if len(plan) <= self.bin_count:
                return plan
        plan = _permute_equal_sizes(self._reference_plan, self._packer.sizes, rng)
        return plan.take(rng.permutation(len(plan)))


def _permute_equal_sizes(plan: Plan, sizes: np.ndarray, rng: np.random.Generator) -> Plan:
    """Returns `plan` with its ids permuted among examples of equal `int[D, G]` `sizes`."""
    new_ids = np.arange(sizes.shape[1])
    sorted_ids = np.lexsort((new_ids, *sizes))
    new_ids[sorted_ids] = np.lexsort((rng.random(len(new_ids)), *sizes))
    return plan.relabel(new_ids)


def compute_largest_batch(sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns `int[D]`: on each axis, the sum of the `batch_size` largest `int[D, G]` `sizes`."""
    if batch_size >= sizes.shape[1]:
        return sizes.sum(axis=1)
    return np.partition(sizes, -batch_size, axis=1)[:, -batch_size:].sum(axis=1)


class CapacityTooSmallError(ValueError):
    """The capacity cannot hold the exact number of examples in every bin."""


class FixedCountBinner:
    """A `Binner` whose bins, except the last, hold exactly `batch_size` examples.

    Args:
        sizes: `int[D, G]`, the size of each example, none above `capacity`.
        capacity: `int[D]`, the capacity of a bin.
        batch_size: The number of examples in a bin.
        packing: `"tight"` to swap examples until the bins fit, or `"in_order"`.
        shuffle: Whether in-order packing shuffles the examples first.

    Raises:
        CapacityTooSmallError: If some epoch might not fit `batch_size` examples in a bin.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        capacity: np.ndarray,
        batch_size: int,
        packing: Packing,
        shuffle: bool,
    ) -> None:
        self._packer = Packer(sizes, capacity, batch_size)
        self._sizes = sizes
        self._capacity = capacity
        self._batch_size = self._packer.max_examples
        self._packing = packing
        self._shuffle = shuffle
        plan = self._make_reference_plan()
        if plan is None:
            raise CapacityTooSmallError(
                f"too small for exactly {self._batch_size} graphs in every batch"
            )
        self._reference_plan = plan
        self.bin_count = len(plan)

    def _make_reference_plan(self) -> Plan | None:
        """Returns a valid plan, or `None` if one cannot be guaranteed for every epoch."""
        if self._packing == "tight":
            return make_reference_exact_plan(self._sizes, self._capacity, self._batch_size)
        plan = Plan._from_bin_size(np.arange(self._packer.example_count), self._batch_size)
        if self._shuffle:
            largest_batch = compute_largest_batch(self._sizes, self._batch_size)
            return plan if (largest_batch <= self._capacity).all() else None
        return plan if np.array_equal(self._packer.pack_in_order().offsets, plan.offsets) else None

    def get_v1_plan(self, rng: np.random.Generator) -> Plan:
        """Returns `bin_count` bins, of which only the last may be short."""
        if self._packing == "in_order":
            return self._packer.make_plan("in_order", self._shuffle, rng)
        for _ in range(_MAX_EXACT_ATTEMPTS):
            plan = pack_exact(self._sizes, self._capacity, self._batch_size, rng)
            if plan is not None:
                return plan
        last_bin = self.bin_count - 1
        return self._reference_plan.take(np.append(rng.permutation(last_bin), last_bin))

    def sample_plan(self, seed: int, epoch: int) -> Plan:
        """Returns the bins for `seed` and `epoch`, by the same method as in format 1."""
        return self.get_v1_plan(make_epoch_generator(seed, epoch))
