"""One epoch of the `DataLoader`: sampler lookahead, and batches that are collated in advance."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse, tee
from typing import Any

from torch.utils.data import BatchSampler, Dataset, RandomSampler, SequentialSampler
from torch_geometric.data import Batch

from jbatch._src.formats.pyg.collated import MutationDetector
from jbatch._src.sampling.budget_sampler import BudgetSampler
from jbatch.torch.dynamic_sampler import DynamicBatchSampler

BlockReader = Callable[[list[Sequence[int]]], list[Batch]]
"""Returns one `Batch` for each sequence of sample indices."""


def _is_predetermined(sampler: object) -> bool:
    """Returns whether the order of a sampler is independent of events during the epoch."""
    index_samplers = (RandomSampler, SequentialSampler)
    return type(sampler) is BatchSampler and type(sampler.sampler) in index_samplers


class PeekableSampler:
    """Wraps a sampler or batch sampler, to track what it has yielded and to look ahead.

    Attributes:
        pending: The items that the sampler has yielded and the loader has not yet returned.
    """

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.pending: deque[Any] = deque()
        self._upcoming: Iterable[Sequence[int]] = ()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any]
        if type(self._sampler) is DynamicBatchSampler:
            upcoming = deque[list[int]]()
            iterator = self._sampler._iterate_epoch(upcoming)
            self._upcoming = upcoming
        elif type(self._sampler) is BudgetSampler:
            # Lookahead reads a copy, so that the sampler's state counts only yielded batches.
            lookahead = tee(copy.copy(self._sampler), 1)[0]
            iterator = (indices for _, indices in zip(self._sampler, lookahead, strict=True))
            self._upcoming = lookahead
        elif _is_predetermined(self._sampler):
            iterator = tee(self._sampler, 1)[0]
            self._upcoming = iterator
        else:
            iterator = iter(self._sampler)
        self.pending.clear()
        # `append` returns `None`, so this records every item and filters out nothing.
        return filterfalse(self.pending.append, iterator)

    def peek_batches(self, min_samples: int, first: Sequence[int]) -> list[Sequence[int]]:
        """Returns `first` and the batches expected after it, until they reach `min_samples`."""
        index_batches = [first]
        sample_count = len(first)
        lookahead = tee(self._upcoming)[1]  # A `tee` of a `tee` does not advance the original.
        while sample_count < min_samples:
            indices = next(lookahead, None)
            if indices is None:
                break
            index_batches.append(indices)
            sample_count += len(indices)
        return index_batches


class EpochIterator:
    """An iterator with a length, like torch's, that stops only when the sampler is exhausted."""

    def __init__(self, batches: Iterator[Any], sampler: PeekableSampler) -> None:
        self._batches = batches
        self._sampler = sampler

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        pending = self._sampler.pending
        try:
            return self._batches.__next__()
        except StopIteration as error:
            if pending:
                raise RuntimeError(
                    "The dataset or its transform raised StopIteration before the end of the epoch."
                ) from error
            raise
        finally:
            if pending:
                del pending[0]

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class ReadAheadFetcher:
    """Fetches batches in blocks from collated tensors, while they match indexing the dataset.

    Args:
        dataset: The dataset. It is indexed from the first mutation to the end of the epoch.
        collate: Collates a list of samples.
        detector: Detects mutations of `dataset`.
        read_block: Returns one batch for each sequence of sample indices.
        peek_batches: Returns the given sample indices, followed by those of later batches.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        collate: Callable[[list[Any]], Batch],
        detector: MutationDetector,
        read_block: BlockReader,
        peek_batches: Callable[[Sequence[int]], list[Sequence[int]]],
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._detector: MutationDetector | None = detector
        self._read_block = read_block
        self._peek_batches = peek_batches
        self._buffer: deque[tuple[Sequence[int], Batch]] = deque()

    def fetch_batch(self, indices: Sequence[int]) -> Batch:
        """Returns the batch of the samples at `indices`."""
        if self._detector is None or not self._detector.is_valid_for(indices):
            self._detector = None
            return self._collate([self._dataset[index] for index in indices])
        if not self._buffer or self._buffer[0][0] is not indices:
            index_batches = self._peek_batches(indices)
            self._buffer = deque(zip(index_batches, self._read_block(index_batches), strict=True))
        return self._buffer.popleft()[1]
