"""PyG's `DynamicBatchSampler`."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Sampler, Subset
from torch_geometric.data import Data, Dataset

from jbatch._src.core.validation import check_choice, check_integer
from jbatch._src.formats.pyg.collated import MutationDetector
from jbatch._src.formats.pyg.internals import get_data_store, has_expected_internals
from jbatch._src.packing.next_fit import compute_next_fit_offsets, iterate_next_fit
from jbatch._src.sampling.sizes import check_sizes
from jbatch.torch.in_memory import CollatedDataset
from jbatch.torch.offsets import count_nodes


class DynamicBatchSampler(Sampler[list[int]]):
    """Yields lists of indices whose nodes, or edges, add up to at most `max_num`.

    Args:
        dataset: Graphs with `num_nodes` and `num_edges`.
        max_num: The maximum number of nodes or edges in a batch.
        mode: What `max_num` counts: `"node"` or `"edge"`.
        shuffle: Whether each epoch samples a permutation from torch's global generator.
        skip_too_big: Whether to skip a sample larger than `max_num`, or to yield it alone.
        num_steps: The maximum number of batches in an epoch.
        sizes: `int[G]`, each sample's size, so that none is loaded just to be measured.

    Attributes:
        skipped: The indices that the latest epoch skipped.

    Examples:
        >>> from jbatch.torch import DynamicBatchSampler
        >>> list(DynamicBatchSampler(range(4), 10, skip_too_big=True, sizes=[3, 20, 3, 3]))
        [[0, 2, 3]]
    """

    def __init__(
        self,
        dataset: Any,
        max_num: int,
        mode: Literal["node", "edge"] = "node",
        shuffle: bool = False,
        skip_too_big: bool = False,
        num_steps: int | None = None,
        *,
        sizes: Any = None,
    ) -> None:
        if max_num <= 0:
            raise ValueError(f"max_num should be a positive integer value (got {max_num}).")
        self.dataset = dataset
        self.max_num = max_num
        check_choice("mode", mode, "node", "edge")
        self.mode = mode
        self.shuffle = shuffle
        self.skip_too_big = skip_too_big
        self.num_steps = None if num_steps is None else check_integer("num_steps", num_steps, 0)
        self._sizes = None if sizes is None else check_sizes("sizes", sizes).copy()
        if self._sizes is not None and self._sizes.shape != (len(dataset),):
            raise ValueError(f"sizes must have shape ({len(dataset)},), got {self._sizes.shape}.")
        self.skipped: list[int] = []
        # The batches and skipped indices of the dry run in the latest call of `__len__`.
        self._dry_run: tuple[list[list[int]], list[int]] | None = None
        self._detector: MutationDetector | None = None
        self._has_expected_internals = has_expected_internals()

    def _measure_sample(self, index: int) -> int:
        if self._sizes is not None:
            return int(self._sizes[index])
        sample = self.dataset[index]
        if self.mode == "edge":
            return sample.num_edges
        if type(sample) is Data and self._has_expected_internals:
            return count_nodes(get_data_store(sample))
        return sample.num_nodes

    def _generate_batches(
        self, skipped: list[int], upcoming: deque[list[int]]
    ) -> Iterator[list[int]]:
        """Yields next-fit batches: precomputed while sizes are known, then sample by sample.

        Args:
            skipped: Receives the indices of skipped samples.
            upcoming: Receives the precomputed batches that have not been yielded yet.
        """
        sample_count = len(self.dataset)
        sizes = self._sizes
        detector = None
        if sizes is None:
            detector = MutationDetector.from_dataset(self.dataset, self._detector)
            self._detector = detector
            collated = CollatedDataset.from_detector(detector)
            sizes = None if collated is None else collated.compute_sizes(self.mode)
        order = torch.randperm(sample_count).numpy() if self.shuffle else np.arange(sample_count)
        indices = order.tolist()
        start = 0
        if sizes is not None:
            for batch, stop in self._plan_batches(order, sizes[order], upcoming):
                # The batch also depends on the sample at `stop`, which did not fit.
                if detector is not None and not detector.is_valid_for(indices[start : stop + 1]):
                    break
                if stop - start > len(batch):
                    skipped += [i for i in indices[start:stop] if sizes[i] > self.max_num]
                start = stop
                yield upcoming.popleft()
            upcoming.clear()

        def measure_remaining() -> Iterator[tuple[int, tuple[int, int, int]]]:
            for index in indices[start:]:
                size = self._measure_sample(index)
                if size > self.max_num and self.skip_too_big:
                    skipped.append(index)
                else:
                    yield index, (size, 0, 0)

        for group, _ in iterate_next_fit(measure_remaining(), itemgetter(1), (self.max_num, 0, 0)):
            yield [index for index, _ in group]

    def _plan_batches(
        self, order: np.ndarray, sizes: np.ndarray, upcoming: deque[list[int]]
    ) -> Iterator[tuple[list[int], int]]:
        """Returns each batch, with the position in `order` at which the next batch starts.

        Args:
            order: `int[G]`, the sample indices in the order of this epoch.
            sizes: `int[G]`, the size of each sample in `order`.
            upcoming: Receives the first `num_steps` batches.
        """
        sample_count = len(order)
        is_oversized = sizes > self.max_num
        kept = np.flatnonzero(~(is_oversized & bool(self.skip_too_big)))
        # An oversized sample gets a batch to itself, by using all capacity on a second axis.
        regular_sizes = np.where(is_oversized, 0, sizes)
        slot_counts = np.where(is_oversized, sample_count, 1)
        loads = np.array([regular_sizes, slot_counts])[:, kept]
        capacity = int(min(self.max_num, loads[0].sum()))
        offsets = compute_next_fit_offsets(loads, np.array([capacity, sample_count]), sample_count)
        indices = order[kept].tolist()
        batches = [indices[start:stop] for start, stop in pairwise(offsets.tolist())]
        upcoming += batches[: self.num_steps]
        return zip(batches, np.append(kept, sample_count)[offsets[1:]].tolist(), strict=True)

    def _iterate_steps(self, skipped: list[int], upcoming: deque[list[int]]) -> Iterator[list[int]]:
        """Returns the first `num_steps` batches of `_generate_batches`."""
        return islice(self._generate_batches(skipped, upcoming), self.num_steps)

    def __iter__(self) -> Iterator[list[int]]:
        return self._iterate_epoch(deque())

    def _iterate_epoch(self, upcoming: deque[list[int]]) -> Iterator[list[int]]:
        """Yields an epoch. `upcoming` has the batches that follow unless the dataset changes."""
        self.skipped = []
        batches: Iterable[list[int]] = self._iterate_steps(self.skipped, upcoming)
        dry_run = self._dry_run
        self._dry_run = None
        if dry_run is not None:
            batches = list(batches)
            if len(batches) != len(dry_run[0]):
                batches, self.skipped = dry_run
            upcoming += batches
            batches = (upcoming.popleft() for _ in batches)
        yield from batches
        if self.skipped:
            logger = logging.getLogger("jbatch")
            logger.warning("Skipped %d samples over max_num=%s.", len(self.skipped), self.max_num)

    def _is_deterministic(self) -> bool:
        dataset = self.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        is_untransformed = isinstance(dataset, Dataset) and dataset.transform is None
        return not self.shuffle and (
            is_untransformed or type(dataset) in (list, tuple) or self._sizes is not None
        )

    def __len__(self) -> int:
        """Returns the batch count of the next epoch. A random epoch requires `num_steps`."""
        if self._is_deterministic():
            return sum(1 for _ in self._iterate_steps([], deque()))
        if self.num_steps is None:
            raise TypeError(
                "The length of a DynamicBatchSampler that shuffles, or whose samples may change, "
                "is unknown before iteration. Set num_steps, or use jbatch.BudgetSampler."
            )
        # The dry run restores torch's generator. If the real epoch has a different length, the
        # batches of the dry run are yielded instead, so that the returned length is correct.
        with torch.random.fork_rng(devices=[]):
            skipped: list[int] = []
            batches = list(self._iterate_steps(skipped, deque()))
        self._dry_run = (batches, skipped)
        return len(batches)
