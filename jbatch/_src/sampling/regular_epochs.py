"""Plans epochs with a fixed number of examples per bin, regardless of their sizes."""

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import check_seed, make_epoch_generator, make_epoch_order
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.systematic import SystematicSampler


class RegularEpochs:
    """Plans epochs of constant length, without bin packing.

    Args:
        example_count: `G`, the number of examples.
        bin_size: The number of examples in every bin except the last.
        shuffle: Whether each epoch is a new permutation.
        seed: A non-negative integer.
        weights: `float[G]`, the relative frequency of each example.
        epoch_size: The number of examples sampled per epoch. The default is `G`.
        shapes: `int[G]`, the batch shape of each example, or -1 to exclude the example. Requires
            `bin_size=1`.
    """

    def __init__(
        self,
        example_count: int,
        bin_size: int,
        *,
        shuffle: bool,
        seed: int,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        shapes: np.ndarray | None = None,
    ) -> None:
        self._example_count = example_count
        self._bin_size = bin_size
        self._shapes = shapes
        self._shuffle = bool(shuffle)
        self._seed = check_seed(seed)
        self._sampler: SystematicSampler | None = None
        self.weights: np.ndarray | None = None
        self.epoch_size: int | None = None
        if weights is not None or epoch_size is not None:
            self._sampler = SystematicSampler(example_count, weights, epoch_size, groups=shapes)
            self.weights = self._sampler.weights
            self.epoch_size = self._sampler.epoch_size

    def _make_plan(self, ids: np.ndarray) -> Plan:
        if self._shapes is None:
            return Plan._from_bin_size(ids, self._bin_size)
        ids = ids[self._shapes[ids] >= 0]
        offsets = Plan._from_bin_size(ids, self._bin_size).offsets
        return Plan(ids, offsets, self._shapes[ids])

    def epoch(self, epoch: int) -> Plan:
        """Returns the plan of an epoch, a pure function of the arguments and `epoch`."""
        if self._sampler is None:
            return self.get_v1_plan(epoch)
        if self._shuffle:
            rng = make_epoch_generator(self._seed, epoch)
        else:
            rng = make_epoch_generator(0, 0)
        return self._make_plan(self._sampler.sample_ids(rng, self._shuffle))

    def get_v1_plan(self, epoch: int) -> Plan:
        """Returns the plan of an epoch without weights, which a format 1 state refers to."""
        ids = make_epoch_order(self._example_count, self._shuffle, self._seed, epoch)
        return self._make_plan(ids)

    def get_inference_plan(self) -> Plan:
        """Returns a plan that holds each example once, regardless of the weights."""
        return self.get_v1_plan(0)
