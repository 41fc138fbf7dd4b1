"""Capacities and epochs for seeds whose neighbourhoods overlap, so their sizes are not additive.

The size of a batch is known only after sampling it, which a `MeasureFn` does.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from jbatch._src.neighbors.seed_order import SeedBatch, SeedOrder
from jbatch._src.packing.plan import Plan, split_bins

# Row counts by budget key: for each node axis and edge axis, and for each axis up to each hop.
Sizes = Mapping[str, int]
# Takes a batch and an optional capacity. Returns the batch's sizes, or `None` if they exceed it.
MeasureFn = Callable[[SeedBatch, Sizes | None], Sizes | None]

# Batch sizes are close to normal, so about one in 30,000 exceeds this many standard deviations.
_Z_SCORE = 4
# The number of epochs that determine the length of all epochs.
_TRIAL_EPOCH_COUNT = 3
# How often a later epoch is sampled to find a plan within that length.
_MAX_ATTEMPTS = 8


def estimate_capacity(
    measure_batch: MeasureFn, trial_batches: Iterable[SeedBatch]
) -> dict[str, int]:
    """Returns sizes that almost no batch like `trial_batches` exceeds."""
    trials = [measure_batch(batch, None) or {} for batch in trial_batches]
    capacity = {}
    for key in trials[0]:
        sizes = np.array([trial[key] for trial in trials])
        upper_quantile = np.ceil(sizes.mean() + _Z_SCORE * sizes.std(ddof=1))
        capacity[key] = int(max(sizes.max(), upper_quantile))
    return capacity


class _EpochSample(NamedTuple):
    """The random streams and the bins that an epoch uses.

    Attributes:
        epoch: The epoch number that seeds the order and the key.
        attempt: The attempt number that seeds them.
        offsets: `int64[K + 1]`, the bin boundaries, or `None` for those of the `SeedOrder`.
    """

    epoch: int
    attempt: int
    offsets: np.ndarray | None


class _OversizedSeedError(ValueError):
    """The rows of one seed that cannot be subsampled exceed the capacity."""


class SeedEpochs:
    """Plans epochs whose bins fit a capacity. They have one length, unless a user's sampler varies.

    Args:
        order: Chooses the seeds of each epoch.
        capacity: The real rows that a batch holds.
        measure_required: Measures the rows of a batch that cannot be subsampled, or is `None` if
            those never exceed the capacity. Bins take fewer seeds where necessary. It must be
            monotonic: a subset of a bin is no larger than the bin.
        growable_keys: The keys of `capacity` that may grow to hold a single seed. A seed that
            exceeds any other raises `ValueError`.
        depends_on_key: Whether the measured sizes depend on the random key.

    Attributes:
        capacity: The capacity, after any growth.
    """

    def __init__(
        self,
        order: SeedOrder,
        capacity: Sizes,
        *,
        measure_required: MeasureFn | None,
        growable_keys: Collection[str],
        depends_on_key: bool,
    ) -> None:
        self._order = order
        self.capacity = dict(capacity)
        self._measure_required = measure_required
        self._varies_by_epoch = order.shuffle or depends_on_key or order.user_sampler is not None
        self._samples: dict[int, _EpochSample] = {}
        self._inference_offsets: np.ndarray | None = None
        self._bin_count: int | None = None
        if measure_required is None:
            return
        if not order.is_permutation:  # This also grows the capacity for seeds that no trial has.
            self._inference_offsets = self._pack_seeds(
                order.get_inference_plan(), order.make_key(0, 0), growable_keys
            )
        needs_trials = self._varies_by_epoch and order.user_sampler is None
        trial_count = _TRIAL_EPOCH_COUNT if needs_trials else 1
        trials = [self._pack_epoch(epoch, 0, growable_keys) for epoch in range(trial_count)]
        if order.user_sampler is None:
            self._bin_count = self._choose_bin_count(trials)
        for epoch, offsets in enumerate(trials):
            self._samples[epoch] = _EpochSample(epoch, 0, split_bins(offsets, self._bin_count or 0))

    def _choose_bin_count(self, trials: list[np.ndarray]) -> int:
        """Returns the number of bins of all epochs, from the bin boundaries of some."""
        epoch_size = int(trials[0][-1])
        bin_count = max(map(len, trials)) - 1
        if not self._varies_by_epoch:
            return bin_count
        # If the trials had short bins, later epochs are likely to have some too, and perhaps more.
        if bin_count > -(-epoch_size // self._order.batch_size):
            bin_count += bin_count // 32
        if self._inference_offsets is not None:
            # An epoch that samples a rare large seed needs more bins, and must not be rejected.
            split_count = len(self._inference_offsets) - 1 - len(self._order.get_inference_plan())
            bin_count += min(2 * split_count, bin_count // 8 + 2)
        return min(bin_count, epoch_size)

    def _pack_epoch(self, epoch: int, attempt: int, growable_keys: Collection[str]) -> np.ndarray:
        plan = self._order.epoch(epoch, attempt)
        return self._pack_seeds(plan, self._order.make_key(epoch, attempt), growable_keys)

    def _pack_seeds(self, plan: Plan, key: int, growable_keys: Collection[str]) -> np.ndarray:
        """Packs the seeds of `plan` by next-fit, and returns the `int64[K + 1]` bin boundaries.

        Args:
            plan: The seeds in order. The bins of a user's sampler are split, but never merged.
            key: The random key of their batches.
            growable_keys: The keys of the capacity that may grow to hold a single seed.
        """

        def measure_bin(start: int, stop: int, capacity: Sizes | None) -> Sizes | None:
            assert self._measure_required is not None
            batch = SeedBatch(plan.ids[start:stop], np.arange(start, stop), key)
            return self._measure_required(batch, capacity)

        def exceeds_capacity(start: int, stop: int) -> bool:
            return measure_bin(start, stop, self.capacity) is None

        offsets = [0]
        has_user_bins = self._order.user_sampler is not None
        for boundary in plan.offsets[1:].tolist() if has_user_bins else [len(plan.ids)]:
            while offsets[-1] < boundary:
                start = offsets[-1]
                stop = min(start + self._order.batch_size, boundary)
                if exceeds_capacity(start, stop):
                    is_too_large = partial(exceeds_capacity, start)
                    stop = start + bisect_left(range(start + 1, stop), True, key=is_too_large)
                if stop > start:
                    offsets.append(stop)
                else:
                    sizes = measure_bin(start, start + 1, None) or {}
                    self._grow_capacity(plan.ids.item(start), sizes, growable_keys)
        return np.array(offsets, np.int64)

    def _grow_capacity(self, seed_id: int, sizes: Sizes, growable_keys: Collection[str]) -> None:
        for key, row_count in self.capacity.items():
            if sizes[key] > row_count and key not in growable_keys:
                raise _OversizedSeedError(
                    f"Seed {seed_id} alone needs {sizes[key]} rows on {key} for the hops of fanout "
                    f"-1, but the budget holds {row_count}. Increase it, or omit budget= to fit "
                    "one."
                )
        self.capacity = {key: max(rows, sizes[key]) for key, rows in self.capacity.items()}

    def _get_sample(self, epoch: int) -> _EpochSample:
        if self._measure_required is None:
            return _EpochSample(epoch, 0, None)
        if not self._varies_by_epoch:
            return _EpochSample(epoch, 0, self._samples[0].offsets)
        if epoch not in self._samples:
            self._samples[epoch] = self._sample_epoch(epoch)
        return self._samples[epoch]

    def _sample_epoch(self, epoch: int) -> _EpochSample:
        """Returns the first attempt that fits the bin count, or the sample of epoch 0 if none."""
        for attempt in range(_MAX_ATTEMPTS):
            try:
                offsets = self._pack_epoch(epoch, attempt, ())
            except _OversizedSeedError:  # The next attempt has other negatives.
                if self._bin_count is None and attempt == _MAX_ATTEMPTS - 1:
                    raise
                continue
            if self._bin_count is None or len(offsets) <= self._bin_count + 1:
                return _EpochSample(epoch, attempt, split_bins(offsets, self._bin_count or 0))
        return self._samples[0]

    def get_key(self, epoch: int) -> int:
        """Returns the random key of an epoch's `SeedBatch`es."""
        sample = self._get_sample(epoch)
        return self._order.make_key(sample.epoch, sample.attempt)

    def epoch(self, epoch: int) -> Plan:
        """Returns the plan of an epoch, a pure function of the arguments and `epoch`."""
        sample = self._get_sample(epoch)
        plan = self._order.epoch(sample.epoch, sample.attempt)
        return plan if sample.offsets is None else Plan(plan.ids, sample.offsets)

    def get_inference_plan(self) -> Plan:
        """Returns a plan that holds each seed once."""
        if self._order.is_permutation:
            return self.epoch(0)
        plan = self._order.get_inference_plan()
        return plan if self._inference_offsets is None else Plan(plan.ids, self._inference_offsets)
