"""DGL GraphBolt's `ItemSet`, `ItemSetDict` and `MinibatchSampler`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch_geometric.data.data import BaseData

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.validation import check_integer
from jbatch._src.packing.plan import Plan
from jbatch.torch.containers import as_tensor, collate_nested
from jbatch.torch.dgl import collate_dgl_graphs, is_dgl_graph
from jbatch.torch.graph_list import collate_graphs
from jbatch.torch.pipes import Pipe

# The number of items in the shuffle buffer of an item set without a length.
_SHUFFLE_BUFFER_SIZE = 10_000
# The approximate number of bytes gathered in one call.
_BLOCK_BYTES = 2**18


def _iterate_column(column: Any) -> Iterator[Any]:
    """Iterates over a column. A `StopIteration` from its `__getitem__` raises `RuntimeError`."""
    return iter(column) if isinstance(column, Iterable) else _iterate_by_index(column)


def _iterate_by_index(column: Any) -> Iterator[Any]:
    is_sized = isinstance(column, Sized)
    for index in range(len(column)) if is_sized else itertools.count():
        try:
            item = column[index]
        except IndexError:
            if is_sized:
                raise
            return
        yield item


class ItemSet:
    """One iterable of items, or a tuple of iterables that are zipped.

    Args:
        items: An iterable or indexable column, or a tuple of columns of equal length.

    Examples:
        >>> from jbatch.torch import ItemSet
        >>> list(ItemSet((range(2), "ab")))
        [(0, 'a'), (1, 'b')]
    """

    def __init__(self, items: Any) -> None:
        if isinstance(items, Mapping):
            raise TypeError(
                "items must be a column or a tuple of columns, got a mapping. Use ItemSetDict."
            )
        self.columns: tuple[Any, ...] = items if isinstance(items, tuple) else (items,)
        lengths = [len(column) for column in self.columns if isinstance(column, Sized)]
        if len(set(lengths)) > 1 or not self.columns:
            raise ValueError(f"ItemSet requires columns of equal length, got lengths {lengths}.")
        self._is_exhausted = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_exhausted:
            raise ValueError("This ItemSet contains an exhausted iterator. Pass a list instead.")
        self._is_exhausted = any(isinstance(column, Iterator) for column in self.columns)
        columns = list(map(_iterate_column, self.columns))
        return columns[0] if len(columns) == 1 else zip(*columns, strict=True)

    def __len__(self) -> int:
        if not isinstance(self.columns[0], Sized):
            raise TypeError("This ItemSet has no length, since its first column has none.")
        return len(self.columns[0])


class ItemSetDict:
    """Item sets by node or edge type. Yields `{key: item}`, for one key after another.

    Args:
        itemsets: An `ItemSet` for each node type or edge type.

    Examples:
        >>> from jbatch.torch import ItemSet, ItemSetDict
        >>> list(ItemSetDict({"user": ItemSet([0]), "item": ItemSet([5])}))
        [{'user': 0}, {'item': 5}]
    """

    def __init__(self, itemsets: Mapping[Any, ItemSet]) -> None:
        if not all(isinstance(items, ItemSet) for items in itemsets.values()):
            raise TypeError("Each value of an ItemSetDict must be an ItemSet.")
        self.itemsets = itemsets

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        return ({key: item} for key, items in self.itemsets.items() for item in items)

    def __len__(self) -> int:
        return sum(map(len, self.itemsets.values()))


def _collate_leaf(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, BaseData):
        return collate_graphs(samples)
    if is_dgl_graph(first):
        return collate_dgl_graphs(samples)
    if isinstance(first, Mapping | list | tuple):
        return NotImplemented
    is_numpy = isinstance(first, np.ndarray)
    return default_collate(list(map(as_tensor, samples)) if is_numpy else list(samples))


def _materialize_column(column: Any) -> Any:
    """Returns a column as a tensor, if stacking its items would give one, and else as a list."""
    if isinstance(column, range):
        return torch.from_numpy(np.arange(column.start, column.stop, column.step))
    column = as_tensor(column)
    if isinstance(column, torch.Tensor):
        return column
    items = list(_iterate_column(column))
    return torch.from_numpy(np.array(items)) if set(map(type, items)) in ({int}, {float}) else items


def _iterate_column_batches(column: Any, plan: Plan) -> Iterator[Any]:
    if not isinstance(column, torch.Tensor):
        for ids in plan:
            yield (
                collate_nested([column[i] for i in ids.tolist()], _collate_leaf)
                if len(ids)
                else None
            )
        return
    max_batch_bytes = column[:1].nbytes * int(plan.counts.max(initial=0))
    batches_per_block = _BLOCK_BYTES // max(max_batch_bytes, 1) + 1
    for start in range(0, len(plan), batches_per_block):
        block = plan._slice_bins(start, start + batches_per_block)
        rows = torch.tensor(block.ids, device=column.device)
        yield from column.index_select(0, rows).unsafe_split_with_sizes(block.counts.tolist())


def _iterate_batches(items: ItemSet, plan: Plan) -> Iterator[Any]:
    columns = [
        _iterate_column_batches(_materialize_column(column), plan) for column in items.columns
    ]
    return columns[0] if len(columns) == 1 else map(list, zip(*columns, strict=True))


def _shuffle_with_buffer(items: Iterable[Any]) -> Iterator[Any]:
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    iterator = iter(items)
    buffer = list(itertools.islice(iterator, _SHUFFLE_BUFFER_SIZE))
    for item in iterator:
        slot = rng.integers(_SHUFFLE_BUFFER_SIZE)
        yield buffer[slot]
        buffer[slot] = item
    yield from map(buffer.__getitem__, rng.permutation(len(buffer)).tolist())


class MinibatchSampler(Pipe):
    """Splits an item set into collated batches. It is a re-iterable torch `IterDataPipe`.

    Operations can be chained, such as `.map`, `.filter`, `.enumerate` and `.header`.

    Args:
        item_set: An `ItemSet` or `ItemSetDict`.
        batch_size: The number of items in a batch, summed over all keys.
        drop_last: Whether to drop an incomplete last batch.
        shuffle: Whether each epoch samples a full permutation from torch's global generator.
            An item set without a length is shuffled within a buffer of 10,000 items.

    Examples:
        >>> from jbatch.torch import ItemSet, MinibatchSampler
        >>> list(MinibatchSampler(ItemSet(range(5)), 3).map(lambda ids: ids + 1))
        [tensor([1, 2, 3]), tensor([4, 5])]
    """

    def __init__(
        self,
        item_set: ItemSet | ItemSetDict,
        batch_size: int,
        drop_last: bool = False,
        shuffle: bool = False,
    ) -> None:
        if not isinstance(item_set, ItemSet | ItemSetDict):
            raise TypeError(f"item_set must be an ItemSet or ItemSetDict, got {type(item_set)}.")
        self.item_set: Any = item_set
        self.batch_size = check_integer("batch_size", batch_size)
        self.drop_last = drop_last
        self._shuffle = shuffle

    def _iterate(self) -> Iterator[Any]:
        is_dict = isinstance(self.item_set, ItemSetDict)
        item_sets = self.item_set.itemsets if is_dict else {None: self.item_set}
        columns = (column for items in item_sets.values() for column in items.columns)
        if not all(isinstance(column, Sized) for column in columns):
            return self._stream_batches(item_sets if is_dict else None)
        item_count = len(self.item_set)
        order = torch.randperm(item_count).numpy() if self._shuffle else np.arange(item_count)
        if self.drop_last:
            order = order[: item_count - item_count % self.batch_size]
        plan = Plan._from_bin_size(order, self.batch_size)
        if is_dict:
            return self._iterate_dict_batches(item_sets, plan)
        return _iterate_batches(self.item_set, plan)

    def _iterate_dict_batches(
        self, item_sets: Mapping[Any, ItemSet], plan: Plan
    ) -> Iterator[dict[Any, Any]]:
        """Yields batches by key. The ids of `plan` index the concatenation of `item_sets`."""
        offsets = compute_offsets(np.array([len(items) for items in item_sets.values()], np.int64))
        iterators = []
        for items, start in zip(item_sets.values(), offsets, strict=False):
            key_plan = plan._select_id_range(start, start + len(items))
            batches = _iterate_batches(items, key_plan)
            iterators.append(zip(key_plan.counts.tolist(), batches, strict=True))
        for step in zip(*iterators, strict=True):
            yield {key: batch for key, (size, batch) in zip(item_sets, step, strict=True) if size}

    def _stream_batches(self, keys: Iterable[Any] | None) -> Iterator[Any]:
        """Yields batches of an item set without a length. `keys` are those of an `ItemSetDict`."""
        items = _shuffle_with_buffer(self.item_set) if self._shuffle else iter(self.item_set)
        min_size = self.batch_size if self.drop_last else 1
        while True:
            group = list(itertools.islice(items, self.batch_size))
            if len(group) < min_size:
                return
            if keys is None:
                yield collate_nested(group, _collate_leaf)
            else:
                by_key = {key: [item[key] for item in group if key in item] for key in keys}
                yield {
                    key: collate_nested(values, _collate_leaf)
                    for key, values in by_key.items()
                    if values
                }
