"""Chainable operations on a sampler: those of torch's `IterDataPipe` and those of torchdata.

Registering the latter with torch would conflict with torchdata itself. They are methods instead,
and the results of torch's operations are wrapped, so that every pipe in a chain has them.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

from torch.utils.data import IterDataPipe

from jbatch._src.core.validation import check_integer

Columns = Hashable | list[Hashable]
"""The key or index of an argument in each item, a list of them, or `None` for the item."""


class _Reiterable:
    """Hides `__iter__` from torch's metaclass, which would allow only one iterator at a time."""

    _iterate: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


class Pipe(_Reiterable, IterDataPipe[Any]):
    """A data pipe. Each operation returns a new pipe that iterates this one again in each epoch."""

    def __getattr__(self, name: str) -> Any:
        if name not in IterDataPipe.functions:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(self._apply_torch_operation, name)

    def _apply_torch_operation(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* function is not supported by pickle")
            result = IterDataPipe.functions[name](self, *args, **kwargs)
        if isinstance(result, list):
            return list(map(_WrapperPipe, result))
        wrapper_class = _ShufflePipe if name == "shuffle" else _WrapperPipe
        return wrapper_class(result) if isinstance(result, IterDataPipe) else result

    def map(
        self, fn: Callable[..., Any], input_col: Columns = None, output_col: Hashable = None
    ) -> Pipe:
        """Yields `fn(item)`, or each item with `fn` of `input_col` stored in `output_col`."""
        if input_col is None and output_col is None:
            return _OperationPipe(partial(_map_items, fn), self)
        return self._apply_torch_operation("map", fn, input_col, output_col)

    def filter(self, filter_fn: Callable[..., Any], input_col: Columns = None) -> Pipe:
        """Yields the items for which `filter_fn` is true. It may return a tensor."""
        return _OperationPipe(
            partial(_filter_items, partial(_call_on_columns, filter_fn, input_col)), self
        )

    def flatmap(self, fn: Callable[..., Any] | None = None, input_col: Columns = None) -> Pipe:
        """Yields the elements of `fn` of each item, or of the item itself."""
        parts = self.map(
            partial(_call_on_columns, _pack_arguments if fn is None else fn, input_col)
        )
        return _OperationPipe(itertools.chain.from_iterable, parts)

    def map_batches(
        self, fn: Callable[[list[Any]], Iterable[Any]], batch_size: int, input_col: Columns = None
    ) -> Pipe:
        """Yields the elements of `fn` of each list of `batch_size` items."""
        return (
            self.map(partial(_call_on_columns, _pack_arguments, input_col))
            .batch(batch_size)
            .map(list)
            .flatmap(fn)
        )

    def enumerate(self, starting_index: int = 0) -> Pipe:
        """Yields `(index, item)`."""
        return _OperationPipe(partial(enumerate, start=starting_index), self)

    def header(self, limit: int | None = 10) -> Pipe:
        """Yields the first `limit` items."""
        limit = None if limit is None else check_integer("limit", limit, 0)
        return _OperationPipe(partial(_take_items, limit), self)

    def cycle(self, count: int | None = None) -> Pipe:
        """Iterates this pipe `count` times, or indefinitely if `count` is `None`."""
        count = None if count is None else check_integer("count", count, 0)
        return _OperationPipe(partial(_cycle_items, count), self)

    def repeat(self, times: int) -> Pipe:
        """Yields each item `times` times in a row."""
        return self.flatmap(partial(itertools.repeat, times=check_integer("times", times)))

    def zip_longest(self, *datapipes: IterDataPipe[Any], fill_value: Any = None) -> Pipe:
        """Yields tuples until all pipes are exhausted, with `fill_value` for the shorter ones."""
        return _OperationPipe(
            partial(itertools.zip_longest, fillvalue=fill_value), self, *datapipes
        )

    def unzip(
        self,
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Iterable[int] | None = None,
    ) -> list[Pipe]:
        """Returns a pipe per column. They share one iterator, buffering `buffer_size` items."""
        columns = sorted(set(range(sequence_length)) - set(columns_to_skip or ()))
        forks: list[Any] = [self] if len(columns) == 1 else self.fork(len(columns), buffer_size)
        return [fork.map(itemgetter(column)) for fork, column in zip(forks, columns, strict=True)]

    def set_length(self, length: int) -> Pipe:
        """Returns the same items, in a pipe whose `len` is `length`."""
        return _WrapperPipe(self, check_integer("length", length, 0))


class _OperationPipe(Pipe):
    def __init__(
        self, operation: Callable[..., Iterator[Any]], *sources: IterDataPipe[Any]
    ) -> None:
        self._operation = operation
        self._sources = sources

    def _iterate(self) -> Iterator[Any]:
        return self._operation(*self._sources)


class _WrapperPipe(Pipe):
    def __init__(self, source: Any, length: int | None = None) -> None:
        self._source = source
        self._length = length

    def _iterate(self) -> Iterator[Any]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source) if self._length is None else self._length


class _ShufflePipe(_WrapperPipe):
    def set_seed(self, seed: int) -> Pipe:
        self._source.set_seed(seed)
        return self

    def set_shuffle(self, shuffle: bool = True) -> Pipe:
        self._source.set_shuffle(shuffle)
        return self


def _pack_arguments(*values: Any) -> Any:
    return values[0] if len(values) == 1 else values


def _call_on_columns(fn: Callable[..., Any], columns: Columns, item: Any) -> Any:
    if columns is None:
        return fn(item)
    keys = columns if isinstance(columns, list | tuple) else [columns]
    return fn(*[item[key] for key in keys])


# Unlike the builtins, generators turn a `StopIteration` from the user's function into an error.
def _map_items(fn: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    return (fn(item) for item in items)


def _filter_items(predicate: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    return (item for item in items if predicate(item))


def _take_items(limit: int | None, items: Iterable[Any]) -> Iterator[Any]:
    return itertools.islice(items, limit)


def _cycle_items(count: int | None, items: Iterable[Any]) -> Iterator[Any]:
    for _ in itertools.count() if count is None else range(count):
        is_empty = True
        for item in items:
            is_empty = False
            yield item
        if is_empty:
            return
