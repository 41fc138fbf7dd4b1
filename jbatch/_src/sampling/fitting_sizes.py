"""The sizes that a budget is fitted to, after outlier removal and weighted sampling."""

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import Oversize
from jbatch._src.sampling.rare_axes import find_rare_axes, find_significant_axes
from jbatch._src.sampling.systematic import SizeStrata, SystematicSampler
from jbatch._src.sampling.weights import check_weights

# The largest fraction of the graphs that a fit may exclude as outliers.
MAX_OVERSIZED_FRACTION = 0.05


class SplitSizes:
    """The sizes of the dataset splits that share a budget, with `T` graphs in total.

    Args:
        splits: The `int[D, G]` sizes of each split.
        oversize: The sampler's policy for graphs that do not fit.
        weights: `float[G]`, the sampling weights of the first split, or `None`.
        epoch_size: The number of examples sampled from the first split per epoch, or `None`.
        is_legacy: Whether to treat all axes alike, as earlier releases did.

    Attributes:
        sizes: `int[D, T]`, the splits concatenated.
        is_weighted: Whether `weights` or `epoch_size` was given.
        is_rare: `bool[D]`, the axes on which most graphs have no rows.
    """

    def __init__(
        self,
        splits: list[np.ndarray],
        oversize: Oversize,
        weights: ArrayLike | None,
        epoch_size: int | None,
        is_legacy: bool,
    ) -> None:
        self.splits = splits
        self.oversize = oversize
        self.sizes = np.hstack(splits) if len(splits) > 1 else splits[0]
        self._weights = None if weights is None else check_weights(weights, splits[0].shape[1])
        self._epoch_size = epoch_size
        self.is_weighted = weights is not None or epoch_size is not None
        self.is_rare = np.zeros(len(self.sizes), bool) if is_legacy else find_rare_axes(self.sizes)
        self._is_legacy = is_legacy

    def compute_inlier_mask(self, batch_size: int) -> np.ndarray:
        """Returns `bool[T]`, `False` for graphs larger than a mean batch of `batch_size` others.

        On a rare or insignificant axis, a graph is compared with the batch's longest axis.
        """
        mask = np.ones(self.sizes.shape[1], bool)
        if self.oversize == "error" or not len(mask):
            return mask
        frequencies = np.ones(len(mask))
        if self._weights is not None:
            scaled_weights = self._weights / self._weights.max()
            frequencies[: len(scaled_weights)] = scaled_weights / scaled_weights.mean()
        # One outlier can inflate the mean enough to hide the next, so the test is iterated.
        for _ in range(4):
            inlier_frequencies = frequencies * mask
            # A matrix product would round differently on each CPU.
            totals = (self.sizes * inlier_frequencies).sum(axis=1)
            if not self._is_legacy:
                totals[self.is_rare | ~find_significant_axes(totals)] = totals.max()
            mean_batch = np.maximum(totals * batch_size / inlier_frequencies.sum(), 1)
            relative_sizes = (self.sizes / mean_batch[:, None]).max(axis=0)
            quantile = np.quantile(relative_sizes, 1 - MAX_OVERSIZED_FRACTION, method="lower")
            is_inlier = relative_sizes <= max(1, quantile)
            if relative_sizes.max() <= 1 or not frequencies[is_inlier].any():
                break
            mask = is_inlier
        return mask

    def compute_fit_mask(self, capacity: np.ndarray) -> np.ndarray:
        """Returns `bool[T]`, whether each graph fits the `int[D]` `capacity`."""
        return np.asarray((self.sizes <= capacity[:, None]).all(axis=0))

    def select_packed_sizes(self, mask: np.ndarray) -> list[np.ndarray]:
        """Returns the sizes that a sampler packs for each split.

        Args:
            mask: `bool[T]`, the graphs that fit the sampler's budget.
        """
        boundaries = np.cumsum([split.shape[1] for split in self.splits[:-1]], dtype=int)
        split_masks = np.split(mask, boundaries)
        packed_sizes = [
            split if split_mask.all() else split[:, split_mask]
            for split, split_mask in zip(self.splits, split_masks, strict=True)
        ]
        if self.is_weighted:
            first_mask = split_masks[0]
            oversized_group = -1 if self.oversize == "skip" else 1
            groups = None if first_mask.all() else np.where(first_mask, 0, oversized_group)
            sampler = SystematicSampler(
                len(first_mask), self._weights, self._epoch_size, groups=groups
            )
            packed_sizes[0] = SizeStrata(self.splits[0], sampler.allocations[0]).sizes
        return packed_sizes
