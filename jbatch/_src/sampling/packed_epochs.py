"""Plans packed epochs of constant length, for graphs and for sequences."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import Packing, check_integer, make_epoch_generator
from jbatch._src.packing.binners import Binner, FixedCountBinner, FixedLengthBinner
from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import STABLE_ARGSORT, Plan
from jbatch._src.sampling.systematic import SizeStrata, SystematicSampler


def _argsort_without_simd(keys: np.ndarray) -> np.ndarray:
    """Returns the result of `np.argsort` on a CPU for which numpy has no vectorised sort."""
    return keys.astype(np.longdouble).argsort()


class PackedEpochs:
    """Plans epochs that all have the same number of bins of each shape, none of them empty.

    Args:
        sizes: `int[D, G]`, the size of each example, none above its capacity.
        capacity: `int[D]`, the capacity of a bin, or `int[S, D]` for `S` batch shapes.
        max_examples: The maximum number of examples in a bin, or one such number per shape.
        packing: `"tight"` or `"in_order"`.
        shuffle: Whether each epoch is sampled anew. If not, all epochs have the same plan.
        seed: A non-negative integer. The length of shuffled epochs does not depend on it.
        weights: `float[G]`, the relative frequency of each example.
        epoch_size: The number of examples sampled per epoch. The default is `G`.
        exact: Whether the bins of shape 0, except the last, hold exactly `max_examples` examples.
        shapes: `int[G]`, each example's row of `capacity`, or -1 to exclude the example.
        packer: The class that packs the bins.

    Attributes:
        weights: `float64[G]`, or `None` if none were given.
        epoch_size: The examples per epoch, or `None` if neither it nor `weights` was given.

    Examples:
        >>> from jbatch._src.sampling.packed_epochs import PackedEpochs
        >>> sizes = np.array([[2, 2, 1, 1]])
        >>> capacity = np.array([3])
        >>> epochs = PackedEpochs(sizes, capacity, 4, packing="in_order", shuffle=True, seed=0)
        >>> epochs.bin_count, {len(epochs.epoch(epoch)) for epoch in range(20)}
        (3, {3})
    """

    def __init__(
        self,
        sizes: np.ndarray,
        capacity: np.ndarray,
        max_examples: int | Sequence[int],
        *,
        packing: Packing,
        shuffle: bool,
        seed: int,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        exact: bool = False,
        shapes: np.ndarray | None = None,
        packer: type[Packer] = Packer,
    ) -> None:
        self._shuffle = shuffle
        self._seed = seed
        self._argsort = STABLE_ARGSORT
        capacity = np.atleast_2d(capacity)
        # For each shape: its ids, the strata to sample them from, or `None` for all examples.
        self._members_by_shape: list[np.ndarray | SizeStrata | None]
        self._make_unweighted: Callable[[], PackedEpochs] | None = None
        self.weights: np.ndarray | None = None
        self.epoch_size: int | None = None
        has_repeats = False
        if weights is None and epoch_size is None:
            self._members_by_shape = [
                None if shapes is None else (shapes == shape).nonzero()[0]
                for shape in range(len(capacity))
            ]
        else:
            sampler = SystematicSampler(sizes.shape[1], weights, epoch_size, groups=shapes)
            self.weights = sampler.weights
            self.epoch_size = sampler.epoch_size
            has_repeats = sampler.has_repeats
            strata_by_shape = [SizeStrata(sizes, allocation) for allocation in sampler.allocations]
            self._members_by_shape = [
                strata if shuffle else np.sort(strata.sample_ids(make_epoch_generator(0, 0)))
                for strata in strata_by_shape
            ]
            self._make_unweighted = partial(
                PackedEpochs,
                sizes,
                capacity,
                max_examples,
                packing=packing,
                shuffle=shuffle,
                seed=seed,
                shapes=shapes,
                packer=packer,
            )
        max_examples_by_shape = np.broadcast_to(max_examples, len(capacity))
        self._binners: list[Binner] = []
        for shape, members in enumerate(self._members_by_shape[: len(capacity)]):
            if isinstance(members, SizeStrata):
                shape_sizes = members.sizes
            else:
                shape_sizes = sizes if members is None else sizes[:, members]
            max_count = int(max_examples_by_shape[shape])
            binner: Binner
            if exact and shape == 0:
                binner = FixedCountBinner(shape_sizes, capacity[shape], max_count, packing, shuffle)
            else:
                shape_packer = packer(shape_sizes, capacity[shape], max_count, has_repeats)
                binner = FixedLengthBinner(shape_packer, packing, shuffle)
            self._binners.append(binner)

    @property
    def bin_count(self) -> int:
        """The number of bins in every epoch."""
        if not self._shuffle:
            return len(self._unshuffled_plan)
        return sum(binner.bin_count for binner in self._binners)

    @cached_property
    def _unshuffled_plan(self) -> Plan:
        return self.get_v1_plan(0)

    def _merge_plans(self, plans: list[Plan], rng: np.random.Generator) -> Plan:
        """Maps the plan of each shape to the source's ids, and interleaves the plans."""
        relabeled = []
        for plan, members in zip(plans, self._members_by_shape, strict=True):
            ids = members.sample_ids(rng) if isinstance(members, SizeStrata) else members
            relabeled.append(plan if ids is None else plan.relabel(ids))
        if len(relabeled) == 1:
            return relabeled[0]
        return Plan.interleave(relabeled, rng if self._shuffle else None, self._argsort)

    def epoch(self, epoch: int) -> Plan:
        """Returns the plan of an epoch, a pure function of the arguments and `epoch`."""
        epoch = check_integer("epoch", epoch, 0)
        if not self._shuffle:
            return self._unshuffled_plan
        plans = [binner.sample_plan(self._seed, epoch) for binner in self._binners]
        if len(plans) == 1 and self._members_by_shape[0] is None:
            # Seeding a generator for `_merge_plans` is a measurable cost on a small dataset.
            return plans[0]
        (rng,) = make_epoch_generator(self._seed, epoch).spawn(1)
        return self._merge_plans(plans, rng)

    def get_v1_plan(self, epoch: int) -> Plan:
        """Returns the plan that a format 1 state refers to. Its length may not be `length`."""
        epoch = check_integer("epoch", epoch, 0)
        rng = make_epoch_generator(self._seed, epoch if self._shuffle else 0)
        plans = [binner.get_v1_plan(rng) for binner in self._binners]
        return self._merge_plans(plans, rng)

    def iterate_legacy_samplers(self) -> Iterator["PackedEpochs"]:
        """Yields the samplers of earlier releases, which ordered repeats by an unstable sort."""
        if self._shuffle or self.epoch_size is None or len(self._binners) == 1:
            return
        for argsort in (np.argsort, _argsort_without_simd):
            sampler = copy.copy(self)
            sampler._argsort = argsort
            sampler._unshuffled_plan = sampler.get_v1_plan(0)
            yield sampler

    def get_inference_plan(self) -> Plan:
        """Returns a plan that holds each example once, regardless of the weights.

        Without weights it is epoch 0. With weights its length may differ, and it is not `exact`.
        """
        if self._make_unweighted is None:
            return self.epoch(0)
        return self._make_unweighted().get_v1_plan(0)
