"""Computes the chunks of a new store, in this process or in workers, with a progress bar."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.edges import drop_stored_edges
from jbatch._src.core.workers import WorkerPool
from jbatch._src.formats.snapshots import copy_example, iterate_chunks
from jbatch._src.ingest.reader import Reader, read_single_examples
from jbatch._src.ingest.stored import copy_strings
from jbatch._src.radius.graphs import EdgeUpdater
from jbatch._src.store.writing import split_into_chunks

# Tasks are large enough to amortize their overhead, and small enough for the progress bar to move.
_MIN_EXAMPLES_PER_TASK = 16
_MAX_EXAMPLES_PER_TASK = 512
_TARGET_TASK_COUNT = 32


class Mappable(Protocol):
    """A store. Workers receive the store itself, so that an opened one is pickled by path."""

    columns: Columns

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class MapJob:
    """A job for `run_jobs` that transforms a range of examples and keeps their string fields.

    Attributes:
        store: The input examples.
        function: Maps one example to another.
        reader: Converts the results to columns.
    """

    store: Mappable
    function: Callable[[Any], Any]
    reader: Reader

    def _iterate_results(self, example_ids: range) -> Iterator[Any]:
        schema = self.store.columns.schema
        function = self.function
        if schema.radii:
            function = EdgeUpdater(function, schema, self.reader.options.declared_axes)
        for example_id in example_ids:
            try:
                result = function(self.store[example_id])
                if result is None:
                    raise TypeError("The function passed to map returned None, not an example.")
            except Exception as error:
                error.add_note(f"While mapping example {example_id}.")
                raise
            yield copy_example(result)

    def __call__(self, example_ids: range) -> Iterator[Columns]:
        for results, positions in iterate_chunks(self._iterate_results(example_ids)):
            chunk_ids = example_ids[positions.start : positions.stop]
            source = self.store.columns.take(slice(chunk_ids.start, chunk_ids.stop))
            columns = read_single_examples(self.reader, results, chunk_ids).narrow_dtypes()
            if source.schema.radii:
                columns = drop_stored_edges(columns, source.schema, chunk_ids)
            yield copy_strings(columns, source, self.reader.options)


def split_into_tasks(columns: Columns) -> list[range]:
    """Returns consecutive ranges of example ids, each bounded in example count and in bytes."""
    target_size = len(columns) // _TARGET_TASK_COUNT
    task_size = int(np.clip(target_size, _MIN_EXAMPLES_PER_TASK, _MAX_EXAMPLES_PER_TASK))
    chunk_offsets = np.cumsum([0, *map(len, split_into_chunks(columns))]).tolist()
    return [
        chunk_ids[start : start + task_size]
        for chunk_ids in map(range, chunk_offsets, chunk_offsets[1:])
        for start in range(0, len(chunk_ids), task_size)
    ]


def _collect_chunks[T, C](job: Callable[[T], Iterable[C]], task: T) -> list[C]:
    """Returns the chunks of `job(task)` as a list, because a worker cannot pickle a generator."""
    return list(job(task))


def run_jobs[T, C: Sized](
    job: Callable[[T], Iterable[C]],
    tasks: Iterable[T],
    workers: int,
    total: int | None = None,
) -> Iterator[C]:
    """Yields the chunks that `job` produces for each task, in order.

    Args:
        job: Maps a task to chunks of examples.
        tasks: The arguments to call `job` with.
        workers: The number of worker processes, or 0 to run in this process.
        total: The total number of examples, for the progress bar, or `None` if unknown.
    """
    from tqdm import tqdm  # `tqdm.auto` warns in a notebook that has no widgets.

    pool: WorkerPool[T, list[C]] = WorkerPool(partial(_collect_chunks, job), workers)
    try:
        with tqdm(total=total, desc="Mapping", delay=1, leave=False) as progress:
            for chunks in pool.map(tasks) if workers else (job(task) for task in tasks):
                for chunk in chunks:
                    progress.update(len(chunk))
                    yield chunk
    finally:
        pool.close()
