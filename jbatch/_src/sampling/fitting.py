"""Fits a budget to the sizes of a dataset."""

import copy
import math
import warnings
from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import (
    INT32_MAX,
    Oversize,
    Packing,
    check_integer,
    check_oversize,
    check_packing,
)
from jbatch._src.packing.binners import FixedLengthBinner, compute_largest_batch
from jbatch._src.packing.local_search import SLACK, make_reference_exact_plan
from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import Plan
from jbatch._src.packing.random_fit import MAX_LOCAL_SEARCH_AXES
from jbatch._src.sampling.fitting_sizes import MAX_OVERSIZED_FRACTION, SplitSizes
from jbatch._src.sampling.rare_axes import Trial, find_significant_axes, fit_rare_axes
from jbatch._src.sampling.sizes import SizeTable

# Fractions of extra capacity, tried in order until trial packings reach the target batch count.
_SLACKS = (SLACK + 0.0005, 0.007, 0.012, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.22, 0.35, 0.6, 1.0)
# Extra capacity in standard deviations of a batch's total, for when no one slack suits all axes.
_Z_SCORES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
_BISECTION_STEPS = 5
# The factor by which the batch count may differ from the requested one without a warning.
_BATCH_COUNT_TOLERANCE = 1.1
_MAX_TRIAL_EXAMPLES = 20_000


def round_up(lengths: Any, multiple: int) -> Any:
    """Rounds `lengths`, an integer or an integer array, up to a multiple of `multiple`."""
    return -(-lengths // multiple) * multiple


class _CapacityFitter:
    """Computes `int[D]` capacities for the weighted split, or else for the largest split.

    Args:
        dataset: The sizes of all splits.
        mask: `bool[T]`, the graphs that the capacity must hold.
        reserved: `int[D]`, the rows reserved for padding on each axis.
        multiple_of: Each capacity plus its reserved rows is a multiple of this.
    """

    def __init__(
        self, dataset: SplitSizes, mask: np.ndarray, reserved: np.ndarray, multiple_of: int
    ) -> None:
        splits = dataset.select_packed_sizes(mask)
        self.splits = [split for split in splits if split.shape[1]]
        if dataset.is_weighted:
            self.sizes = splits[0]
        else:
            self.sizes = max(splits, key=lambda split: split.shape[1])
        self._has_repeats = dataset.is_weighted
        self.example_count = self.sizes.shape[1]
        self.totals = self.sizes.sum(axis=1)
        self.max_sizes = dataset.sizes.max(axis=1, initial=1, where=mask)
        self.reserved = reserved
        self.multiple_of = multiple_of
        # Beyond that many axes, `fit_by_variance` gives each axis its own extra capacity.
        self.is_rare = dataset.is_rare & (len(self.sizes) <= MAX_LOCAL_SEARCH_AXES)

    def exclude_rare_axes(self) -> "_CapacityFitter":
        """Returns a fitter for the same graphs without their rows on the rare axes."""
        if not self.totals[~self.is_rare].any() or not self.is_rare.any():
            return self
        fitter = copy.copy(self)
        fitter.splits = [split * ~self.is_rare[:, None] for split in self.splits]
        fitter.sizes = self.sizes * ~self.is_rare[:, None]
        fitter.totals = self.totals * ~self.is_rare
        return fitter

    def enlarge_rare_axes(self, capacity: np.ndarray, packing: Packing) -> np.ndarray:
        """Returns `capacity`, with the rare axes fitted by trial packings."""
        if not self.totals[self.is_rare].any():
            return capacity

        def pack(sizes: np.ndarray, shuffle: bool, trial_capacity: np.ndarray) -> Plan:
            packer = self.make_packer(sizes, trial_capacity)
            return packer.make_plan(packing, shuffle, np.random.default_rng(0))

        sample, _ = self._subsample_sizes(np.random.default_rng(0))
        trials: list[Trial] = [(sample, partial(pack, sample, True))]
        if packing == "in_order":
            trials.append((self.sizes, partial(pack, self.sizes, False)))
        return fit_rare_axes(
            capacity, self.is_rare, trials, self.round_capacity, _BATCH_COUNT_TOLERANCE
        )

    def round_capacity(self, capacity: np.ndarray) -> np.ndarray:
        """Rounds `capacity` up to hold any single graph and to respect `multiple_of`."""
        min_capacity = np.maximum(np.ceil(capacity).astype(np.int64), self.max_sizes)
        return round_up(min_capacity + self.reserved, self.multiple_of) - self.reserved

    def compute_capacity(self, batch_count: int, slack: float) -> tuple[np.ndarray, int]:
        """Returns a capacity for about `batch_count` batches, and the batch count it implies."""
        if batch_count == 1:
            return self.round_capacity(self.totals), batch_count
        totals = self.totals * (1 + slack)
        if self.multiple_of == 1:
            return self.round_capacity(totals / batch_count), batch_count
        # Rounding wastes much less for some nearby batch counts than for others.
        nearby_counts = np.linspace(math.ceil(batch_count / 1.08), batch_count * 1.08, 200)
        nearby_counts = np.unique(nearby_counts.astype(int))
        capacities = self.round_capacity(totals / nearby_counts[:, None])
        batch_counts = np.ceil((totals / capacities).max(axis=1)).clip(1)
        utilization = (self.totals / (capacities + self.reserved)).mean(axis=1) / batch_counts
        best_index = utilization.argmax()
        return capacities[best_index], int(batch_counts[best_index])

    def estimate_max_examples(self, capacity: np.ndarray) -> int:
        """Returns a number of graphs that few batches of `capacity` would exceed, in any split."""
        estimates = [1]
        for split in self.splits:
            example_count = split.shape[1]
            sample = split[:, :: example_count // _MAX_TRIAL_EXAMPLES + 1]
            relative_sizes = (sample / capacity[:, None]).max(axis=0)
            mean = 1 / max((split.mean(axis=1) / capacity).max(), 1 / example_count)
            std = mean**0.5 * relative_sizes.std() / max(relative_sizes.mean(), 1e-30)
            estimate = math.ceil(min(mean + 4 * std, 3 * mean))
            estimates.append(min(estimate, example_count))
        return max(estimates)

    def make_packer(self, sizes: np.ndarray, capacity: np.ndarray) -> Packer:
        """Returns a packer of `int[D, G]` `sizes`, for trial packings."""
        return Packer(sizes, capacity, self.estimate_max_examples(capacity), self._has_repeats)

    def _subsample_sizes(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Returns sizes for trial packings, and the fraction of an epoch that they represent."""
        sample = self.sizes
        if self.example_count > _MAX_TRIAL_EXAMPLES:
            sample = sample[:, rng.choice(self.example_count, _MAX_TRIAL_EXAMPLES, replace=False)]
        return sample, (sample.sum(axis=1) / np.maximum(self.totals, 1)).max()

    def _estimate_batch_total(self, batch_size: float, z_score: float) -> np.ndarray:
        """Returns the mean total of `batch_size` graphs plus `z_score` standard deviations."""
        mean_total = self.totals * (batch_size / self.example_count)
        return mean_total + z_score * self._size_std * batch_size**0.5

    @cached_property
    def _size_std(self) -> np.ndarray:
        return self.sizes.std(axis=1)

    def fit_by_slack(
        self, batch_count: int, max_batch_count: float, packing: Packing
    ) -> np.ndarray | None:
        """Returns the smallest capacity for `batch_count` batches with equal slack on all axes.

        Returns `None` if even the largest slack needs more than `max_batch_count` batches. Saved
        states record their budget, so the results must never change.
        """
        rng = np.random.default_rng(0)
        sample, sample_fraction = self._subsample_sizes(rng)
        for slack in _SLACKS:
            capacity, target_count = self.compute_capacity(batch_count, slack)
            expected_count = target_count * sample_fraction
            allowed_count = math.ceil(expected_count) + int(expected_count / 300)
            packer = self.make_packer(sample, capacity)
            for _ in range(3 if allowed_count < 300 else 1):
                actual_count = len(packer.make_plan(packing, True, rng))
                if actual_count > allowed_count:
                    break
            if actual_count <= allowed_count:
                return capacity
        return capacity if actual_count <= max_batch_count * sample_fraction else None

    def fit_by_variance(self, batch_count: int, packing: Packing) -> tuple[np.ndarray, float]:
        """Returns a capacity for about `batch_count` batches, and the measured batch count.

        The extra capacity on each axis is proportional to the standard deviation of its sizes.
        """
        sample, _ = self._subsample_sizes(np.random.default_rng(0))
        batch_size = self.example_count / batch_count

        @cache
        def run_trial(z_score: float) -> tuple[np.ndarray, float]:
            capacity = self.round_capacity(self._estimate_batch_total(batch_size, z_score))
            binner = FixedLengthBinner(self.make_packer(sample, capacity), packing, True)
            return capacity, binner.bin_count * self.example_count / sample.shape[1]

        low = 0.0
        high = 0.0
        for z_score in _Z_SCORES:
            low = high
            high = z_score
            if run_trial(high)[1] <= batch_count:
                break
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            if run_trial(middle)[1] <= batch_count:
                high = middle
            else:
                low = middle
        return min(run_trial(high), run_trial(low), key=lambda trial: abs(trial[1] - batch_count))

    def fit_exact(self, batch_size: int, packing: Packing) -> np.ndarray:
        """Returns a capacity that holds exactly `batch_size` graphs in every batch."""
        largest_batches = [compute_largest_batch(split, batch_size) for split in self.splits]
        upper_bound = np.max(largest_batches, axis=0)
        if packing != "tight":
            return self.round_capacity(upper_bound)
        mean_sizes = np.max([split.mean(axis=1) for split in self.splits], axis=0)
        batch_with_largest = self.max_sizes + (batch_size - 1) * self.sizes.min(axis=1)
        lower_bound = np.maximum(mean_sizes * batch_size, batch_with_largest)
        if len(lower_bound) > MAX_LOCAL_SEARCH_AXES:
            totals = [self._estimate_batch_total(batch_size, z_score) for z_score in _Z_SCORES[3:]]
            candidates = [np.maximum(lower_bound, total) for total in totals]
        else:
            candidates = [lower_bound * (1 + slack) for slack in _SLACKS[1:]]
        # The candidate after the first feasible one leaves a margin for other shuffles.
        previous_is_feasible = False
        for candidate in candidates:
            capacity = self.round_capacity(np.minimum(candidate, upper_bound))
            is_feasible = all(
                make_reference_exact_plan(split, capacity, batch_size) is not None
                for split in self.splits
            )
            if is_feasible and previous_is_feasible:
                return capacity
            previous_is_feasible = is_feasible
        return self.round_capacity(upper_bound)

    def limit_batch_count(self, batch_count: int) -> int:
        """Returns `batch_count`, or fewer if the largest graph forces larger batches."""
        # The other axes may stay partly empty.
        is_significant = find_significant_axes(self.totals)
        max_counts = self.totals * (1 + _SLACKS[0]) // self.max_sizes
        return max(int(max_counts[is_significant].min(initial=batch_count)), 1)


def fit_lengths(
    splits: list[Any],
    *,
    batch_size: int | None,
    fixed_lengths: Mapping[str, int],
    multiple_of: int,
    oversize: Oversize,
    packing: Packing | None,
    exact: bool,
    weights: ArrayLike | None,
    epoch_size: int | None,
    is_legacy: bool = False,
) -> dict[str, int]:
    """Validates the arguments of `Budget.fit`, and returns the padded length of each axis.

    Args:
        splits: For each split, a mapping from axis to `int[G]` sizes.
        batch_size: The mean number of graphs per batch, or `None` if a length is fixed.
        fixed_lengths: The one axis whose length is fixed, or empty if `batch_size` is given.
        multiple_of: Every length is a multiple of this.
        oversize: The sampler's policy for graphs that do not fit.
        packing: The sampler's packing, or `None` for the default.
        exact: Whether every batch holds exactly `batch_size` graphs.
        weights: `float[G]`, the sampling weights of the first split.
        epoch_size: The number of examples sampled from the first split per epoch.
        is_legacy: Whether to return the lengths of earlier releases, to resume their states.
    """
    multiple_of = check_integer("multiple_of", multiple_of)
    check_oversize(oversize)
    packing = check_packing(packing, not exact)
    tables = [SizeTable.from_mapping(split) for split in splits]
    axes = tables[0].axes
    if any(set(table.axes) != set(axes) for table in tables):
        raise ValueError(
            f"The splits have different axes: {[table.axes for table in tables]}. "
            "Fit a separate budget to each."
        )
    unknown_axes = fixed_lengths.keys() - set(axes)
    if unknown_axes:
        raise TypeError(
            f"Budget.fit got {sorted(unknown_axes)}. Only batch_size or {list(axes)} can be fixed."
        )
    if len(fixed_lengths) + (batch_size is not None) != 1 or (exact and fixed_lengths):
        raise ValueError(
            "Budget.fit takes either batch_size or one fixed limit, such as n_edge=8192. "
            "exact=True requires batch_size."
        )
    split_sizes = [table.values[[table.axes.index(axis) for axis in axes]] for table in tables]
    table = SizeTable(axes, split_sizes[0], tables[0].reserved)
    dataset = SplitSizes(split_sizes, oversize, weights, epoch_size, is_legacy)
    if batch_size is None:
        ((axis, length),) = fixed_lengths.items()
        capacity, max_examples = _fit_to_fixed_length(
            table, dataset, axis, length, multiple_of, packing
        )
    else:
        batch_size = check_integer("batch_size", batch_size)
        max_examples = batch_size
        mask = dataset.compute_inlier_mask(batch_size)
        fitter = _CapacityFitter(dataset, mask, table.reserved, multiple_of)
        if not fitter.totals.any():
            capacity = fitter.round_capacity(fitter.totals)
        elif exact:
            capacity = fitter.fit_exact(batch_size, packing)
            # An outlier that fits the capacity is batched with the rest, so the fit must count it.
            fit_mask = dataset.compute_fit_mask(capacity)
            while fit_mask.sum() > mask.sum():
                mask = fit_mask
                fitter = _CapacityFitter(dataset, mask, table.reserved, multiple_of)
                capacity = fitter.fit_exact(batch_size, packing)
                fit_mask = dataset.compute_fit_mask(capacity)
        else:
            capacity, max_examples = _fit_to_mean_batch_size(fitter, batch_size, packing)
    lengths = dict(zip(axes, (capacity + table.reserved).tolist(), strict=True))
    return {**lengths, "n_graph": round_up(max_examples + 1, multiple_of)}


def _fit_to_fixed_length(
    table: SizeTable,
    dataset: SplitSizes,
    axis: str,
    length: int,
    multiple_of: int,
    packing: Packing,
) -> tuple[np.ndarray, int]:
    """Returns the capacity and the maximum graph count, given the padded `length` of `axis`."""
    axis_index = table.axes.index(axis)
    reserved = table.reserved[axis_index]
    axis_capacity = check_integer(axis, length, 1 + reserved) - reserved
    if length % multiple_of:
        raise ValueError(
            f"{axis}={length} is not a multiple of multiple_of={multiple_of}. "
            f"Use {axis}={round_up(length, multiple_of)}."
        )
    if dataset.oversize == "error":
        for split in dataset.splits:
            is_oversized = split[axis_index] > axis_capacity
            if is_oversized.any():
                capacity = np.where(np.arange(len(split)) == axis_index, axis_capacity, INT32_MAX)
                index = int(is_oversized.argmax())
                split_table = table._replace(values=split)
                raise ValueError(split_table.format_oversize_error(index, capacity))
    mask = dataset.sizes[axis_index] <= axis_capacity
    fitter = _CapacityFitter(dataset, mask, table.reserved, multiple_of)
    batch_count = max(math.ceil(fitter.totals[axis_index] * (1 + _SLACKS[0]) / axis_capacity), 1)
    capacity = fitter.round_capacity(fitter.totals * (1 + 2 * _SLACKS[0]) / batch_count)
    capacity[axis_index] = axis_capacity
    if not fitter.is_rare[axis_index]:
        capacity = fitter.enlarge_rare_axes(capacity, packing)
    return capacity, fitter.exclude_rare_axes().estimate_max_examples(capacity)


def _fit_to_mean_batch_size(
    fitter: _CapacityFitter, batch_size: int, packing: Packing
) -> tuple[np.ndarray, int]:
    """Returns the capacity and the maximum graph count. Warns if the mean misses `batch_size`."""
    requested_count = max(round(fitter.example_count / batch_size), 1)
    common_fitter = fitter.exclude_rare_axes()
    target_count = common_fitter.limit_batch_count(requested_count)
    max_count = requested_count * _BATCH_COUNT_TOLERANCE + 1
    capacity = None
    if len(fitter.sizes) <= MAX_LOCAL_SEARCH_AXES:
        capacity = common_fitter.fit_by_slack(target_count, max_count, packing)
    actual_count: float = target_count
    if capacity is None:
        capacity, actual_count = common_fitter.fit_by_variance(requested_count, packing)
    capacity = fitter.enlarge_rare_axes(capacity, packing)
    if actual_count * _BATCH_COUNT_TOLERANCE < requested_count or actual_count > max_count:
        binner = FixedLengthBinner(fitter.make_packer(fitter.sizes, capacity), packing, True)
        mean = fitter.example_count / binner.bin_count
        mismatch = f"holds {mean:.1f} graphs a batch on average, not batch_size={batch_size}."
        if actual_count < requested_count:
            message = (
                f"The largest graph forces a budget that {mismatch} Pass oversize='separate' to "
                f"give up to {MAX_OVERSIZED_FRACTION:.0%} of the graphs a second, larger shape, "
                "or exact=True to keep batch_size with more padding."
            )
        else:
            message = f"The closest budget {mismatch} Pass exact=True to keep batch_size."
        warnings.warn(message, stacklevel=4)
    return capacity, common_fitter.estimate_max_examples(capacity)
