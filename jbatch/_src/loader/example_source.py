"""A source whose examples are made one at a time: built on access, or transformed when sampled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise, starmap
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.examples import ExampleViews
from jbatch._src.columns.rounding import RoundingCheck
from jbatch._src.core.schema import Schema
from jbatch._src.core.workers import WorkerPool
from jbatch._src.formats.snapshots import (
    clone_example,
    copy_example,
    is_materialized,
    iterate_chunks,
    iterate_indices,
    select_spaced_ids,
)
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.ingest.null_fields import extend_schema
from jbatch._src.ingest.reader import Reader, read_single_examples
from jbatch._src.loader.protocols import ReadRequest, RowSource
from jbatch._src.loader.size_validation import SizeValidator
from jbatch._src.loader.sources import OutputSpans, fingerprint_columns
from jbatch._src.loader.transform import Transform
from jbatch._src.packing.plan import Plan

# The examples that are read to infer the schema, if the sizes are known without a scan.
_PROBE_COUNT = 64
_MEASURE_CHUNK_SIZE = 256
_READS_PER_TASK = 64
# Steps that are transformed and gathered together, if the examples come from a store; see
# benchmarks/editing.py.
_STORE_STEPS_PER_READ = 8
# The results of a transform that are read one by one, to find fields with mixed float dtypes.
_DTYPE_PROBE_COUNT = 16


@runtime_checkable
class Source(Protocol):
    """A dataset with random access. `GraphLoader` reads one lazily, and stores copy one.

    An example may have any format that the store's `from_graphs` or `from_sequences` reads. A
    PyTorch `Dataset` and a Grain `RandomAccessDataSource` both satisfy this protocol.

    Examples:
        >>> class EdgelessGraphs:
        ...     def __len__(self):
        ...         return 3
        ...     def __getitem__(self, index):
        ...         return {"num_nodes": index + 1}
        >>> (batch,) = jbatch.GraphLoader(EdgelessGraphs(), batch_size=3)
        >>> batch.graph.n_node[batch.graph_mask].tolist()
        [1, 2, 3]
    """

    def __len__(self) -> int:
        """Returns the number of examples."""

    def __getitem__(self, index: int, /) -> Any:
        """Returns the example at `index`. It may reuse the buffers of the previous example."""


class FetchTask(NamedTuple):
    """Examples to fetch: the epoch number, their ids, and their positions in the epoch's plan."""

    epoch: int
    ids: list[int]
    plan_positions: list[int]


@dataclass(frozen=True)
class ExampleFetcher:
    """Fetches and transforms examples.

    Attributes:
        examples: The dataset.
        transform: Applied to each example, unless it is `None`.
        example_ids: `int32[G]`, the id to report for each example, if not its index.
    """

    examples: Source
    transform: Transform | None = None
    example_ids: np.ndarray | None = None

    def get_reported_ids(self, ids: list[int]) -> list[int]:
        """Returns the ids by which errors and batches refer to the examples at `ids`."""
        return ids if self.example_ids is None else self.example_ids[ids].tolist()

    def get_views(self) -> ExampleViews | None:
        """Returns the views of the examples if they are in a store, and otherwise `None`."""
        views = getattr(self.examples, "_examples", None)
        return views if isinstance(views, ExampleViews) else None

    def fetch_examples(self, task: FetchTask) -> Iterator[Any]:
        """Lazily yields the examples. Each may overwrite the previous."""
        views = self.get_views()
        if views is not None:  # These are new containers, which may be modified.
            examples = views.iterate(np.array(task.ids, np.int64))
        else:
            examples = iterate_indices(self.examples, task.ids)
            if self.transform is not None:
                examples = map(clone_example, examples)
        if self.transform is None:
            return examples
        return self.transform.apply(examples, task.epoch, task.plan_positions)

    def scan_examples(
        self, reader: Reader, ids: Sequence[int]
    ) -> tuple[Schema, dict[str, np.ndarray]]:
        """Reads the examples at `ids`, and returns their merged schema and their sizes by axis."""
        from tqdm import tqdm

        reported_ids = self.get_reported_ids(list(ids))
        examples = map(copy_example, self.fetch_examples(FetchTask(0, list(ids), list(ids))))
        schema = None
        chunk_sizes = []
        first_examples: list[Any] = []
        rounding_check = RoundingCheck()
        progress = tqdm(examples, "Measuring", len(ids), delay=1, leave=False)
        with progress, reader.options.defer_spelling_check():
            for chunk, indices in iterate_chunks(progress):
                chunk_ids = reported_ids[indices.start : indices.stop]
                columns = read_single_examples(reader, chunk, chunk_ids)
                columns.check_device_values(chunk_ids)
                rounding_check.update(columns)
                first_examples = first_examples or chunk[:_DTYPE_PROBE_COUNT]
                first_id = chunk_ids[0] if chunk_ids else 0
                chunk_name = f"{columns.schema.example_type_name} {first_id} (or a later one)"
                schema = (schema or columns.schema).merge(columns.schema, chunk_name)
                chunk_sizes.append((columns.sizes, len(columns)))
        assert schema is not None
        schema = extend_schema(schema, reader.options.field_log)
        rounding_check.check(is_sample=len(ids) < len(self.examples))
        if self.transform is not None:
            schema = _narrow_mixed_floats(schema, reader, first_examples)
        return schema, {
            axis.name: np.concatenate(
                [sizes.get(axis.name, np.zeros(count, np.int32)) for sizes, count in chunk_sizes]
            )
            for axis in schema.axes[:-1]
        }


def _narrow_mixed_floats(schema: Schema, reader: Reader, examples: list[Any]) -> Schema:
    """Returns `schema` with float32 for each float64 field that is float32 in one of `examples`.

    A transform's occasional float64 result thus does not set the dtype, which JAX would undo.
    """
    has_float64 = any(field.dtype == np.float64 for field in schema.fields)
    if not has_float64 or jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return schema
    float32_names: set[str] = set()
    for example in examples:
        with suppress(ValueError):  # The axis of a field may be ambiguous in a single example.
            fields = reader.read([example]).schema.fields
            float32_names.update(field.name for field in fields if field.dtype == np.float32)
    narrowed_fields = tuple(
        replace(field, dtype=np.dtype(np.float32))
        if field.dtype == np.float64 and field.name in float32_names
        else field
        for field in schema.fields
    )
    return replace(schema, fields=narrowed_fields)


def select_probe_indices(sizes: np.ndarray) -> list[int]:
    """Returns evenly spaced ids, and the largest on each axis of `int[D, G]` to cover all types."""
    largest_ids = sizes.argmax(axis=1).tolist() if sizes.shape[1] else []
    return sorted({*select_spaced_ids(sizes.shape[1], _PROBE_COUNT), *largest_ids})


@dataclass(frozen=True)
class _FetchJob:
    """Fetches and reads examples. It is all that a worker process receives."""

    fetcher: ExampleFetcher
    reader: CachedReader

    def read_in_place(self, task: FetchTask, counts: Iterable[int]) -> Iterator[AddressTable]:
        """Lazily reads consecutive groups of `counts` examples of `task`."""
        fetcher = self.fetcher
        examples = fetcher.fetch_examples(task)
        reported_ids = iter(fetcher.get_reported_ids(task.ids))
        are_materialized = fetcher.transform is None and is_materialized(fetcher.examples)
        for count in counts:
            group = list(islice(examples, count)) if are_materialized else examples
            yield self._read_examples(group, list(islice(reported_ids, count)))

    def _read_examples(self, examples: Iterable[Any], reported_ids: list[int]) -> AddressTable:
        try:
            return self.reader.read_iterable(examples, reported_ids)
        except getattr(sys.modules.get("sqlite3"), "ProgrammingError", ()) as error:
            if "thread" not in str(error):
                raise
            raise RuntimeError(
                "The source has an SQLite connection that only the thread that opened it may use, "
                "but prefetch= reads on another thread. Copy the examples to a store with "
                "GraphStore.write(path, source), open the connection with "
                "check_same_thread=False, or use prefetch=0."
            ) from error

    def __call__(self, task: FetchTask) -> Columns:
        return copy_to_columns(next(self.read_in_place(task, [len(task.ids)])))


class ExampleSource(RowSource[GatherInput]):
    """Reads a step's examples when the step is needed.

    Args:
        fetcher: Fetches and transforms the examples.
        reader: Reads them under the schema of the batches.
        validator: Checks their sizes.
        get_spans: Takes `per`, and returns each id's rows in a prediction, by its recorded size.
        get_description: Returns the `data` entry of a saved state.
        workers: The number of processes that fetch the examples, or 0 to use this process.
    """

    is_materialized = False

    def __init__(
        self,
        fetcher: ExampleFetcher,
        reader: CachedReader,
        validator: SizeValidator,
        get_spans: Callable[[Any], OutputSpans],
        get_description: Callable[[], object],
        workers: int = 0,
    ) -> None:
        if fetcher.transform is not None:
            reader = CachedReader(reader.reader, reader.schema, rounds_floats=True)
        self._job = _FetchJob(fetcher, reader)
        if fetcher.get_views() is not None and not workers:
            self.steps_per_read = _STORE_STEPS_PER_READ
        self._validator = validator
        self._get_spans = get_spans
        self._get_description = get_description
        self._pool = WorkerPool(self._job, workers) if workers else None

    def _read_steps(self, request: ReadRequest) -> Iterator[tuple[Plan, AddressTable]]:
        """Yields the bins of `steps_per_read` steps at a time, and their examples."""
        bins = request.bins
        bins_per_read = request.bins_per_step * self.steps_per_read
        first_bins = range(0, len(bins), bins_per_read)
        offsets = bins.offsets[[*first_bins, len(bins)]]

        def make_task(start: int, stop: int) -> FetchTask:
            positions = request.plan_positions[start:stop]
            return FetchTask(request.epoch, bins.ids[start:stop].tolist(), positions.tolist())

        if self._pool is None or len(first_bins) < 2:
            # Consecutive reads share a task, and so its setup.
            task_offsets = (
                offsets[index : index + _READS_PER_TASK + 1]
                for index in range(0, len(first_bins), _READS_PER_TASK)
            )
            tables = (
                table
                for bounds in task_offsets
                for table in self._job.read_in_place(
                    make_task(bounds[0], bounds[-1]), np.diff(bounds).tolist()
                )
            )
        else:
            tasks = starmap(make_task, pairwise(offsets.tolist()))
            tables = (AddressTable.from_columns(columns) for columns in self._pool.map(tasks))
        for first_bin, table in zip(first_bins, tables, strict=True):
            yield bins._slice_bins(first_bin, first_bin + bins_per_read), table

    def read(self, request: ReadRequest) -> Iterator[GatherInput]:
        example_ids = self._job.fetcher.example_ids
        for bins, table in self._read_steps(request):
            self._validator.check(table.counts, bins, request.shape)
            ids = bins.ids.astype(np.int32) if example_ids is None else example_ids[bins.ids]
            yield GatherInput(table, Plan(np.arange(len(ids)), bins.offsets), ids)

    def measure_sizes(self, plan: Plan, recorded_counts: np.ndarray) -> np.ndarray:
        """Returns `int32[G, A]`: `recorded_counts`, with the actual sizes of `plan` in epoch 0."""
        counts = recorded_counts.copy()
        chunks = Plan._from_bin_size(plan.ids, _MEASURE_CHUNK_SIZE)
        for bins, table in self._read_steps(ReadRequest(0, 0, chunks, np.arange(len(plan.ids)), 1)):
            counts[bins.ids] = table.counts
        return counts

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        spans = self._get_spans(per)
        if sizes is not None and (sizes != spans.counts[bins.ids]).any():
            counts = np.array(spans.counts)
            counts[bins.ids] = sizes
            spans = OutputSpans.from_counts(counts)
        return spans.get_output_indices(bins.ids)

    def count_rows(self, bins: Plan, per: Hashable) -> int:
        return int(self._get_spans(per).counts[bins.ids].sum())

    def describe(self) -> object:
        return self._get_description()

    def compute_fingerprint(self) -> str:
        ids = select_spaced_ids(len(self._job.fetcher.examples), _PROBE_COUNT)
        first, second = (fingerprint_columns(self._job(FetchTask(0, ids, ids))) for _ in range(2))
        # A source with its own randomness differs between hosts even if it is the same dataset.
        return first if first == second else "random"
