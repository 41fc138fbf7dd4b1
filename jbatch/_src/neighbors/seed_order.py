"""The order of the seeds in each epoch, and the trial batches that a budget is fitted to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jbatch._src.loader.samplers import EpochSampler
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.systematic import SystematicSampler

# The trial batches hold about this many seeds in total, within these bounds on their number.
_TRIAL_SEED_COUNT = 2**15
_MIN_TRIALS = 32
_MAX_TRIALS = 512
# The most epochs of weighted seeds, or of a user's sampler, that the trial batches come from.
_MAX_TRIAL_EPOCHS = 32
# Spawn keys that separate these random streams from each other and from those of other loaders.
_ORDER_STREAM = 0x6E626F72
_KEY_STREAM = 0x6E626B79


class SeedBatch(NamedTuple):
    """The seeds of one batch.

    Attributes:
        ids: `int64[B]`, their indices among all seeds.
        positions: `int64[B]`, their positions in the epoch.
        key: The epoch's random key for neighbour sampling.
    """

    ids: np.ndarray
    positions: np.ndarray
    key: int


@dataclass(frozen=True)
class SeedOrder:
    """Chooses the seeds of each epoch, regardless of the sizes of their neighbourhoods.

    Attributes:
        seed_count: The number of seeds.
        batch_size: The maximum number of seeds in a bin.
        shuffle: Whether each epoch has a new order.
        seed: The random seed, a non-negative integer.
        weighted_sampler: Samples the seeds under `weights=` or `epoch_size=`, or is `None`.
        user_sampler: The validated plans of `sampler=`, or `None`.
    """

    seed_count: int
    batch_size: int
    shuffle: bool
    seed: int
    weighted_sampler: SystematicSampler | None = None
    user_sampler: EpochSampler | None = None

    @property
    def is_permutation(self) -> bool:
        """Whether every epoch holds each seed once."""
        return self.weighted_sampler is None and self.user_sampler is None

    def epoch(self, epoch: int, attempt: int = 0) -> Plan:
        """Returns the bins of an epoch. Each `attempt` is an independent shuffle."""
        if self.user_sampler is not None:
            return self.user_sampler.epoch(epoch)
        sequence = np.random.SeedSequence(self.seed, spawn_key=(epoch, _ORDER_STREAM, attempt))
        rng = np.random.default_rng(sequence)
        if self.weighted_sampler is not None:
            ids = self.weighted_sampler.sample_ids(rng, self.shuffle)
        else:
            ids = rng.permutation(self.seed_count) if self.shuffle else np.arange(self.seed_count)
        return Plan._from_bin_size(ids, self.batch_size)

    def get_inference_plan(self) -> Plan:
        """Returns bins that hold each seed once, in order."""
        return Plan._from_bin_size(np.arange(self.seed_count), self.batch_size)

    def make_key(self, epoch: int, attempt: int) -> int:
        """Returns the random key of the `SeedBatch`es of `epoch(epoch, attempt)`."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(epoch, _KEY_STREAM, attempt))
        return sequence.generate_state(1, np.uint64).item() >> 1

    def make_trial_batches(self) -> list[SeedBatch]:
        """Returns batches like those of the epochs. They do not depend on `seed`."""
        trial_size = max(min(self.seed_count, self.batch_size), 1)
        trial_count = int(np.clip(_TRIAL_SEED_COUNT // trial_size, _MIN_TRIALS, _MAX_TRIALS))
        if self.is_permutation:
            return list(self._iterate_permutation_trials(trial_count))
        bins = replace(self, seed=0)._collect_bins(trial_count) or [np.zeros(0, np.int64)]
        return [
            SeedBatch(bins[index % len(bins)], np.arange(len(bins[index % len(bins)])), index)
            for index in range(max(trial_count, len(bins)))
        ]

    def _iterate_permutation_trials(self, trial_count: int) -> Iterator[SeedBatch]:
        seed_count = self.seed_count
        batch_size = self.batch_size
        trial_size = min(seed_count, batch_size)
        # The stream of `RandomState` is frozen, so the budget in a saved state is reproducible.
        rng = np.random.RandomState(np.random.PCG64(0))
        last_bin = (seed_count - 1) // batch_size
        bin_indices = np.linspace(0, last_bin, trial_count).round().astype(np.int64)
        starts = (bin_indices * batch_size).clip(0, seed_count - trial_size)
        order = np.arange(seed_count)
        for trial_index, start in enumerate(starts):
            if self.shuffle:
                # One permutation serves as many trials as it has full bins.
                start = trial_index % max(seed_count // batch_size, 1) * trial_size
                if start == 0:
                    rng.shuffle(order)
            positions = np.arange(start, start + trial_size)
            yield SeedBatch(order[positions], positions, trial_index)

    def _collect_bins(self, trial_count: int) -> list[np.ndarray]:
        """Returns about `trial_count` evenly spaced bins, from as few epochs as have that many."""
        bins: list[np.ndarray] = []
        for epoch in range(_MAX_TRIAL_EPOCHS):
            try:
                plan = self.epoch(epoch)
            except LookupError:  # A user's sampler may list only the epochs that will run.
                break
            # A short last bin would only inflate the variance.
            bin_count = len(plan) - int(len(plan) > 1 and plan.counts[-1] < plan.counts[-2])
            indices = np.linspace(0, bin_count - 1, min(bin_count, trial_count)).round()
            bins += [plan[index] for index in indices.astype(np.int64).tolist()]
            if len(bins) >= trial_count:
                break
        return bins
