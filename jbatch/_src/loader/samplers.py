"""A loader's sampler with its settings, and the adapter that checks a user's sampler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.loader.protocols import Json, Placement, Sampler
from jbatch._src.loader.state import digest_arrays
from jbatch._src.packing.next_fit import compute_next_fit_offsets
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import StepShape


class EpochSampler(Protocol):
    """A `Sampler` whose plans are valid by construction."""

    def epoch(self, epoch: int) -> Plan:
        """Returns the bins of an epoch, none of them empty."""

    def get_inference_plan(self) -> Plan:
        """Returns bins that hold each example once, whatever the weights."""


def describe_weights(weights: np.ndarray | None, epoch_size: int | None) -> Json:
    """Returns the entries for weights in a state's `order`. Without weights there are none."""
    if epoch_size is None:
        return {}
    return {
        "weights": weights is not None and digest_arrays(weights.view(np.int64)),
        "epoch_size": epoch_size,
    }


@dataclass(frozen=True)
class BinLimits:
    """What fits in a bin of each of `S` batch shapes, for `G` examples with `D` ragged axes.

    Attributes:
        axes: The names of the ragged axes.
        sizes: `int[D, G]`, the size of each example.
        capacities: `int[S, D]`, the real rows that a bin holds.
        max_counts: For each shape, the most examples in a bin.
        min_shapes: `int[G]`, the first shape that holds each example, or -1 if the loader skips
            it. `None` means that shape 0 holds every example.
    """

    axes: Sequence[str]
    sizes: np.ndarray
    capacities: np.ndarray
    max_counts: Sequence[int]
    min_shapes: np.ndarray | None = None

    @classmethod
    def from_count(cls, example_count: int, max_count: int) -> "BinLimits":
        """Returns the limits of bins that hold any `max_count` examples."""
        return cls((), np.zeros((0, example_count), int), np.zeros((1, 0), int), (max_count,))


@dataclass(frozen=True)
class SamplerPart:
    """The sampler part of a loader.

    Attributes:
        sampler: Plans the epochs.
        budget: The `budget` entry of a saved state: the padded lengths.
        order: The `order` entry of a saved state: the options that determine the plans.
        bins_per_batch: For each shape, the number of bins in one device's batch.
        divides_bins: Whether each device gets bins of its own. If not, each bin spans all devices.
        has_constant_length: Whether all epochs have the same number of bins of each shape.
    """

    sampler: EpochSampler
    budget: Json
    order: Json
    bins_per_batch: tuple[int, ...] = (1,)
    divides_bins: bool = True
    has_constant_length: bool = True

    def get_step_shapes(self, placement: Placement) -> list[StepShape]:
        """Returns the arrangement of bins in a step, for each shape."""
        shard_count = placement.devices if self.divides_bins else 1
        return [StepShape(placement.stack, shard_count, count) for count in self.bins_per_batch]

    def with_user_sampler(
        self, sampler: Sampler | None, get_limits: Callable[[], BinLimits]
    ) -> "SamplerPart":
        """Returns this part with the plans of a loader's `sampler=`, or unchanged for `None`.

        Raises:
            TypeError: If `sampler` has no `epoch` method.
            ValueError: If `order` has an option that `sampler` would override.
        """
        if sampler is None:
            return self
        if not isinstance(sampler, Sampler) or isinstance(sampler, type):
            raise TypeError(
                f"sampler must be an object with a method epoch(epoch), got {sampler!r}. See "
                "jbatch.extend.Sampler."
            )
        for name in ("shuffle", "weights", "epoch_size", "exact"):
            if self.order.get(name):
                raise ValueError(
                    f"sampler= determines the examples and their order, so {name}= cannot apply. "
                    f"Remove {name}=, and implement it in the sampler."
                )
        checked_sampler = _CheckedSampler(sampler, get_limits(), self.sampler)
        checked_sampler.epoch(0)  # Raises before step 0.
        order = {**self.order, "sampler": True}
        return replace(self, sampler=checked_sampler, order=order, has_constant_length=False)


@dataclass(frozen=True)
class _CheckedSampler:
    """An `EpochSampler` that validates the plans of a user's sampler, and assigns their shapes.

    Attributes:
        sampler: The user's sampler.
        limits: What fits in a bin.
        default_sampler: The loader's sampler without `sampler=`, which plans `predict`.
    """

    sampler: Sampler
    limits: BinLimits
    default_sampler: EpochSampler

    def get_inference_plan(self) -> Plan:
        return self.default_sampler.get_inference_plan()

    def epoch(self, epoch: int) -> Plan:
        call = f"sampler.epoch({epoch})"
        ids, offsets = _read_bins(self.sampler.epoch(epoch), call)
        example_count = self.limits.sizes.shape[1]
        invalid_ids = ids[(ids < 0) | (ids >= example_count)]
        if len(invalid_ids):
            raise ValueError(
                f"{call} returned the id {invalid_ids[0]}, but ids must be from 0 to "
                f"{example_count - 1}."
            )
        min_shapes = np.zeros(len(ids), int)
        if self.limits.min_shapes is not None:
            min_shapes = self.limits.min_shapes[ids]
        is_kept = min_shapes >= 0
        ids = ids[is_kept]
        min_shapes = min_shapes[is_kept]
        if offsets is None:
            offsets = self._pack_in_order(ids, min_shapes)
        else:
            offsets = np.unique(compute_offsets(is_kept)[offsets])  # Drops empty bins.
        return self._assign_shapes(Plan(ids, offsets), min_shapes, call)

    def _pack_in_order(self, ids: np.ndarray, min_shapes: np.ndarray) -> np.ndarray:
        """Returns the next-fit offsets of `ids`. A change of shape also starts a new bin."""
        limits = self.limits
        if max(limits.max_counts) == 1:
            return np.arange(len(ids) + 1)
        run_bounds = [*np.diff(min_shapes, prepend=-1).nonzero()[0].tolist(), len(ids)]
        offsets = [np.zeros(1, np.int64)]
        for start, stop in pairwise(run_bounds):
            shape = min_shapes[start]
            sizes = limits.sizes[:, ids[start:stop]].astype(np.int64)
            capacity = limits.capacities[shape]
            run_offsets = compute_next_fit_offsets(sizes, capacity, limits.max_counts[shape])
            offsets.append(start + run_offsets[1:])
        return np.concatenate(offsets)

    def _assign_shapes(self, plan: Plan, min_shapes: np.ndarray, call: str) -> Plan:
        """Returns `plan` with the first shape that holds each bin."""
        if not len(plan):
            return plan
        limits = self.limits
        totals = np.array([*map(plan.totals, limits.sizes), plan.counts]).T
        capacities = np.column_stack([limits.capacities, limits.max_counts])
        bin_min_shapes = np.maximum.reduceat(min_shapes, plan.offsets[:-1])
        fits = (totals[:, None] <= capacities).all(axis=-1)
        fits &= np.arange(len(capacities)) >= bin_min_shapes[:, None]
        if not fits.any(axis=1).all():
            bin_index = int(fits.any(axis=1).argmin())
            axis_index = (totals[bin_index] > capacities[-1]).argmax()
            unit = [*(f"rows on {axis}" for axis in limits.axes), "examples"][axis_index]
            raise ValueError(
                f"{call} returned a bin with {totals[bin_index, axis_index]} {unit} (first id "
                f"{plan[bin_index][0]}), but a bin holds at most {capacities[-1, axis_index]}. "
                "Return smaller bins, or a flat sequence of ids for the loader to pack."
            )
        return Plan(plan.ids, plan.offsets, fits.argmax(axis=1) if len(capacities) > 1 else None)


def _read_bins(bins: Any, call: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a copy of the ids as `int64`, and the bins' offsets unless the ids are flat."""
    if isinstance(bins, Plan):
        bins = list(bins)
    if not isinstance(bins, Iterable):
        raise TypeError(f"{call} must return ids or bins of ids, got {bins!r}.")
    bins = np.asarray(bins) if hasattr(bins, "__array__") else list(bins)
    is_flat = not len(bins) or np.ndim(bins[0]) == 0
    arrays = [np.asarray(ids) for ids in ([bins] if is_flat else bins)]
    for ids in arrays:
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                f"{call} must return integer ids or bins of them, got {ids.dtype} values of shape "
                f"{ids.shape}. For a mask, use np.flatnonzero(mask)."
            )
    offsets = None if is_flat else compute_offsets(np.array([len(ids) for ids in arrays]))
    return np.concatenate(arrays, dtype=np.int64, casting="unsafe"), offsets
