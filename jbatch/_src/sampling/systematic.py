"""Systematic sampling of the examples of a weighted epoch, optionally stratified by size.

An example with an expected count of 2.3 is included twice, and a third time with probability 0.3.
The probabilities form consecutive intervals of a cumulative sum, and points one unit apart select
among them. So the sample size is exact, and no interval is selected twice.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import INT32_MAX, check_integer
from jbatch._src.sampling.weights import check_weights

# A probability of 1 in fixed point. Cumulative sums are integers, so that comparisons are exact.
_UNIT = 2**30
# A count this close to an integer is that integer. Above 2 / _UNIT, so no probability rounds to 1.
_TOLERANCE = 1e-8
# A plan takes tens of bytes per sampled id. `epoch_size` may reach the larger of these two limits.
_MAX_EPOCH_SIZE = 10**8
_MAX_SAMPLES_PER_EXAMPLE = 10


class GroupAllocation(NamedTuple):
    """The deterministic and the random part of one group's sample.

    Attributes:
        certain: `int64[C]`, the ids that every epoch includes, with their repeats.
        ids: `int64[R]`, the ids that may be included once more.
        probabilities: `float64[R]`, the inclusion probability of each of `ids`.
        sample_size: The number of `ids` included in an epoch, and the sum of `probabilities`.
    """

    certain_ids: np.ndarray
    candidate_ids: np.ndarray
    probabilities: np.ndarray
    sample_size: int

    def compute_boundaries(self, order: np.ndarray) -> np.ndarray:
        """Returns `int64[R + 1]`, the fixed-point cumulative sum of `probabilities[order]`."""
        cumulative = np.append(0, self.probabilities[order].cumsum())
        scale = self.sample_size * _UNIT / (cumulative[-1] or 1)
        return np.rint(cumulative * scale).astype(np.int64)

    def make_points(self, offset: int) -> np.ndarray:
        """Returns `int64[sample_size]`, the point at `offset` in each unit interval."""
        return np.arange(self.sample_size) * _UNIT + offset


def _find_intervals(boundaries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the index of the interval of `boundaries` that contains each of `points`."""
    return boundaries.searchsorted(points, side="right") - 1


def _split_counts(expected_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the integer and the fractional parts of `expected_counts`."""
    integer_parts = np.floor(expected_counts + _TOLERANCE)
    fractions = expected_counts - integer_parts
    fractions[(fractions < _TOLERANCE) & (integer_parts > 0)] = 0
    return integer_parts.astype(np.int64), fractions


def _round_group_counts(expected_counts: np.ndarray, total: int) -> np.ndarray:
    """Rounds counts to sum to `total` by largest remainder, rounding up those below 1 first."""
    counts, fractions = _split_counts(expected_counts)
    priorities = fractions + ((counts == 0) & (fractions > 0))
    order = np.argsort(-priorities, kind="stable")
    counts[order[: total - counts.sum()]] += 1
    return counts


def _allocate_samples(ids: np.ndarray, expected_counts: np.ndarray, total: int) -> GroupAllocation:
    """Allocates `total` samples, the rounded sum of `expected_counts`, among `ids`."""
    counts, probabilities = _split_counts(expected_counts)
    (candidates,) = probabilities.nonzero()
    sample_size = total - counts.sum()
    mass = probabilities.sum()
    if sample_size < mass:
        probabilities *= sample_size / mass
    elif len(candidates):
        complements = 1 - probabilities[candidates]
        probabilities[candidates] += complements * (sample_size - mass) / (len(candidates) - mass)
    extra_counts, probabilities = _split_counts(probabilities)
    certain_ids = ids.repeat(counts + extra_counts)
    (candidates,) = probabilities.nonzero()
    return GroupAllocation(
        certain_ids, ids[candidates], probabilities[candidates], total - len(certain_ids)
    )


def _check_epoch_size(epoch_size: int, example_count: int) -> int:
    size = check_integer("epoch_size", epoch_size, 1, None)
    max_size = min(max(_MAX_EPOCH_SIZE, _MAX_SAMPLES_PER_EXAMPLE * example_count), INT32_MAX)
    if size > max_size:
        raise ValueError(
            f"epoch_size={size} is too large to plan in memory. Use at most {max_size}."
        )
    return size


class SystematicSampler:
    """Samples the ids of an epoch: each its expected number of times, rounded up or down.

    Args:
        example_count: `G`, the number of examples.
        weights: `float[G]`, or `None` for equal weights. Only their ratios matter.
        epoch_size: The number of ids per epoch. The default is `G`.
        groups: `int[G]`, the group index of each example, or -1 to exclude it. Each group has the
            same number of samples in every epoch: its expected number, rounded once.

    Attributes:
        weights: `float64[G]`, or `None` if none were given.
        epoch_size: The number of ids per epoch.
        has_repeats: Whether an example can occur more than once in an epoch.
        allocations: The `GroupAllocation` of each group.

    Examples:
        >>> from jbatch._src.sampling.systematic import SystematicSampler
        >>> SystematicSampler(3, [2, 0, 1], 6).sample_ids(np.random.default_rng(0), shuffle=False)
        array([0, 0, 0, 0, 2, 2])
    """

    def __init__(
        self,
        example_count: int,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        *,
        groups: np.ndarray | None = None,
    ) -> None:
        self.weights = None if weights is None else check_weights(weights, example_count)
        self.epoch_size = example_count
        if epoch_size is not None:
            self.epoch_size = _check_epoch_size(epoch_size, example_count)
        if groups is None:
            groups = np.zeros(example_count, np.int8)
        expected_counts = (groups >= 0) * (1.0 if self.weights is None else self.weights)
        if self.epoch_size and not expected_counts.any():
            raise ValueError(
                "There is nothing to sample: every example is skipped or has weight 0. "
                "Give a positive weight to an example that is not skipped."
            )
        if example_count:
            expected_counts /= expected_counts.max()  # Otherwise the sum could overflow.
            expected_counts *= self.epoch_size / expected_counts.sum()
        self.has_repeats = bool(expected_counts.max(initial=0) > 1 + _TOLERANCE)
        group_count = int(groups.max(initial=0)) + 1
        ids_by_group = [(groups == group).nonzero()[0] for group in range(group_count)]
        expected_totals = np.array([expected_counts[ids].sum() for ids in ids_by_group])
        totals = _round_group_counts(expected_totals, self.epoch_size)
        self.allocations = [
            _allocate_samples(ids, expected_counts[ids], total)
            for ids, total in zip(ids_by_group, totals.tolist(), strict=True)
        ]

    def sample_ids(self, rng: np.random.Generator, shuffle: bool) -> np.ndarray:
        """Returns `int64[epoch_size]` ids: random if `shuffle`, else sorted and always the same."""
        id_arrays = []
        for allocation in self.allocations:
            candidate_count = len(allocation.candidate_ids)
            order = rng.permutation(candidate_count) if shuffle else np.arange(candidate_count)
            offset = int(rng.integers(_UNIT)) if shuffle and allocation.sample_size else _UNIT // 2
            boundaries = allocation.compute_boundaries(order)
            selected = _find_intervals(boundaries, allocation.make_points(offset))
            id_arrays += [allocation.certain_ids, allocation.candidate_ids[order[selected]]]
        ids = np.concatenate(id_arrays)
        return rng.permutation(ids) if shuffle else np.sort(ids)


def _sort_by_size(sizes: np.ndarray, allocation: GroupAllocation) -> np.ndarray:
    """Returns an order of `int[D, R]` `sizes` in which adjacent ones are similar on all axes."""
    order = sizes[0].argsort(kind="stable")
    if len(sizes) == 1 or not allocation.sample_size:
        return order
    # A serpentine sort: bands of the first axis are sorted by the other axes, alternately
    # ascending and descending, so that sizes do not jump between bands.
    ranks = sizes[0, order].searchsorted(sizes[0], side="right")
    cumulative = allocation.compute_boundaries(order)[ranks]
    band_width = _UNIT * allocation.sample_size**0.5 / 2
    _, bands = np.unique(cumulative // band_width, return_inverse=True)
    mean_sizes = sizes[1:].mean(axis=1, keepdims=True).clip(1e-9)
    secondary_keys = (sizes[1:] / mean_sizes).sum(axis=0)
    return np.lexsort((np.where(bands % 2, -secondary_keys, secondary_keys), bands))


class SizeStrata:
    """Systematic sampling stratified by size, so that the sizes are bounded before sampling.

    Each weighted epoch has different examples, but must pack into the same number of bins.
    Rejecting samples that do not would exclude rare large examples. Instead, the probabilities are
    sorted by size, and each unit interval is a stratum of a few similar examples, with the size of
    the largest. A packing of the strata then holds any sample.

    Args:
        sizes: `int[D, G]`, the sizes of all examples.
        allocation: The group to sample from.

    Attributes:
        sizes: `int[D, K]`, an upper bound on the size of each id that `sample_ids` returns.
    """

    def __init__(self, sizes: np.ndarray, allocation: GroupAllocation) -> None:
        order = _sort_by_size(sizes[:, allocation.candidate_ids], allocation)
        boundaries = allocation.compute_boundaries(order)
        self._allocation = allocation
        self._ids = allocation.candidate_ids[order]
        self._boundaries = boundaries
        starts = allocation.make_points(0)
        first_indices = _find_intervals(boundaries, starts)
        last_indices = _find_intervals(boundaries, starts + (_UNIT - 1))
        sorted_sizes = sizes[:, self._ids]
        max_sizes = np.maximum.reduceat(sorted_sizes, first_indices, axis=1)
        max_sizes = np.maximum(max_sizes, sorted_sizes[:, last_indices])
        self.sizes = np.hstack([sizes[:, allocation.certain_ids], max_sizes])
        # The interior of a stratum is the range whose examples belong to no other stratum.
        self._interior_starts = boundaries[boundaries.searchsorted(starts)]
        self._interior_stops = boundaries[_find_intervals(boundaries, starts + _UNIT)]

    def sample_ids(self, rng: np.random.Generator) -> np.ndarray:
        """Returns `int64[K]`: the ids that every epoch includes, then one id per stratum."""
        points = self._allocation.make_points(int(rng.integers(_UNIT)))
        # A single offset would always select the same examples together, so interior points are
        # resampled independently.
        interior = (self._interior_starts <= points) & (points < self._interior_stops)
        points[interior] = rng.integers(
            self._interior_starts[interior], self._interior_stops[interior]
        )
        sampled_ids = self._ids[_find_intervals(self._boundaries, points)]
        return np.concatenate([self._allocation.certain_ids, sampled_ids])
