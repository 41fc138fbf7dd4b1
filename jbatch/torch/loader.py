"""PyG's `Collater` and `DataLoader`."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.typing import TensorFrame, torch_frame

from jbatch._src.formats.pyg.collated import MutationDetector
from jbatch.torch.containers import as_tensor, collate_nested
from jbatch.torch.dynamic_sampler import DynamicBatchSampler
from jbatch.torch.graph_list import collate_graphs
from jbatch.torch.in_memory import CollatedDataset, CollatedSelection
from jbatch.torch.internals import copy_loader, get_persistent_iterator, set_persistent_iterator
from jbatch.torch.iteration import BlockReader, EpochIterator, PeekableSampler, ReadAheadFetcher
from jbatch.torch.pyg_batch import build_batches

_UNSET: Any = object()


class Collater:
    """Collates graphs to a PyG `Batch`, tensors and numbers to tensors, and containers of them.

    Takes `(dataset, follow_batch, exclude_keys)`, or, as PyG 2.0 did, `(follow_batch,
    exclude_keys)`. A first argument that is a list of names, or empty, means the latter.

    Args:
        dataset: The dataset. It is stored for compatibility with PyG, and not read.
        follow_batch: Keys `k` for which to add `k_batch` and `k_ptr`.
        exclude_keys: Keys to omit.

    Examples:
        >>> from jbatch.torch import Collater
        >>> Collater([], [])([(1, "a"), (2, "b")])
        [tensor([1, 2]), ('a', 'b')]
    """

    def __init__(
        self, dataset: Any = None, follow_batch: Any = _UNSET, exclude_keys: Any = _UNSET
    ) -> None:
        is_key_list = isinstance(dataset, list | tuple) and all(
            isinstance(key, str) for key in dataset[:8]
        )
        if is_key_list and (follow_batch is _UNSET or exclude_keys is _UNSET):
            exclude_keys = follow_batch if exclude_keys is _UNSET else exclude_keys
            follow_batch = dataset
            dataset = None
        self.dataset = dataset
        self.follow_batch = None if follow_batch is _UNSET else follow_batch
        self.exclude_keys = None if exclude_keys is _UNSET else exclude_keys

    def _collate_leaf(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, torch.Tensor):
            # In a worker, `default_collate` stacks directly into shared memory.
            return (
                default_collate(list(samples)) if get_worker_info() else torch.stack(tuple(samples))
            )
        if isinstance(first, int):
            # numpy converts Python integers in half the time.
            if set(map(type, samples)) == {int}:
                return torch.from_numpy(np.array(samples, np.int64))
            return torch.tensor(samples)
        if isinstance(first, BaseData):
            return collate_graphs(samples, self.follow_batch, self.exclude_keys)
        if isinstance(first, float):
            return torch.tensor(samples, dtype=torch.float)
        if isinstance(first, str):
            return samples
        if isinstance(first, np.ndarray | np.generic):
            return default_collate(list(map(as_tensor, samples)))
        if isinstance(first, TensorFrame):
            return torch_frame.cat(samples, dim=0)
        return NotImplemented

    def __call__(self, batch: Sequence[Any]) -> Any:
        """Collates a list of samples."""
        return collate_nested(batch, self._collate_leaf)

    collate = __call__


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A torch `DataLoader` that collates PyG graphs. A `collate_fn` is ignored, as in PyG.

    Args:
        dataset: A map-style or iterable torch dataset, or a sequence of samples.
        batch_size: The number of samples in a batch.
        shuffle: Whether to reshuffle in each epoch, using torch's generator.
        follow_batch: Keys `k` for which to add `k_batch` and `k_ptr`.
        exclude_keys: Keys to omit.
        **kwargs: Further arguments of `torch.utils.data.DataLoader`.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from jbatch.torch import DataLoader
        >>> (batch,) = DataLoader([Data(x=torch.ones(2, 1)), Data(x=torch.ones(1, 1))], 2)
        >>> batch.batch
        tensor([0, 0, 1])
    """

    _persistent_sampler: PeekableSampler
    _detector: MutationDetector | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        follow_batch: list[str] | None = None,
        exclude_keys: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(kwargs.get("sampler"), DynamicBatchSampler) and batch_size is not None:
            raise ValueError("A DynamicBatchSampler yields batches: pass it as batch_sampler=.")
        kwargs["collate_fn"] = Collater(dataset, follow_batch, exclude_keys)
        self.follow_batch = follow_batch
        self.exclude_keys = exclude_keys
        super().__init__(dataset, batch_size, shuffle, **kwargs)

    def __iter__(self) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return super().__iter__()
        if get_persistent_iterator(self) is not None:
            # Persistent workers keep the dataset and the sampler of the first epoch.
            return EpochIterator(super().__iter__(), self._persistent_sampler)
        sampler_name = "sampler" if self.batch_sampler is None else "batch_sampler"
        sampler = PeekableSampler(getattr(self, sampler_name))
        fetch_batch = self._make_fetcher(sampler)
        if fetch_batch is not None and not self.num_workers and not self.pin_memory:
            index_batches = iter(sampler)
            # torch's iterator samples a worker seed at this point, even without workers.
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
            return EpochIterator(map(fetch_batch, index_batches), sampler)
        # A copy of the loader delegates workers and memory pinning to torch.
        overrides: dict[str, Any] = {sampler_name: sampler}
        if fetch_batch is not None:
            overrides.update(dataset=_IndexDataset(self.dataset), collate_fn=fetch_batch)
        delegate = copy_loader(self, **overrides)
        batches = super(DataLoader, delegate).__iter__()
        persistent_iterator = get_persistent_iterator(delegate)
        if persistent_iterator is not None:
            set_persistent_iterator(self, persistent_iterator)
            self._persistent_sampler = sampler
        return EpochIterator(batches, sampler)

    def _make_fetcher(self, sampler: PeekableSampler) -> Callable[[Sequence[int]], Batch] | None:
        """Returns a function from indices to their batch, if collated tensors can be read."""
        collater = self.collate_fn
        # A `worker_init_fn` may modify its worker's dataset, so it must receive the real one.
        has_worker_hook = self.num_workers and self.worker_init_fn is not None
        if self.batch_sampler is None or type(collater) is not Collater or has_worker_hook:
            return None
        detector = MutationDetector.from_dataset(self.dataset, self._detector)
        self._detector = detector
        collated = CollatedDataset.from_detector(detector)
        if detector is None or collated is None:
            return None
        read_block = partial(_read_block, collated, collater.follow_batch, collater.exclude_keys)
        if self.num_workers:  # Workers start from the current state of the dataset.
            return partial(_read_batch, read_block) if detector.is_valid() else None
        block_size = collated.block_size if detector.detects_in_place_writes else 0
        peek_batches = partial(sampler.peek_batches, block_size)
        fetcher = ReadAheadFetcher(self.dataset, collater, detector, read_block, peek_batches)
        return fetcher.fetch_batch


def _read_block(
    dataset: CollatedDataset,
    follow_batch: Collection[str] | None,
    exclude_keys: Collection[str] | None,
    index_batches: list[Sequence[int]],
) -> list[Batch]:
    selection = CollatedSelection(dataset, index_batches)
    return build_batches(selection, list(map(len, index_batches)), follow_batch, exclude_keys)


def _read_batch(read_block: BlockReader, indices: Sequence[int]) -> Batch:
    return read_block([indices])[0]


class _IndexDataset:
    """A dataset whose samples are their own indices, so that `collate_fn` receives indices."""

    def __init__(self, dataset: Any) -> None:
        self._length = len(dataset)

    def __len__(self) -> int:
        return self._length

    def __getitems__(self, indices: Sequence[int]) -> Sequence[int]:
        return indices
