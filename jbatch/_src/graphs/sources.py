"""Turns the `source` of a `GraphLoader` into sizes to plan with, and then into a source part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns, get_sizes_by_axis
from jbatch._src.core.schema import Schema
from jbatch._src.formats.arrow.sources import is_hugging_face_dataset, is_table
from jbatch._src.formats.graphs import GraphReader, is_graph
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.graphs.store import GraphStore
from jbatch._src.graphs.unpadding import add_pair_axis
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.ingest.reader import Reader
from jbatch._src.loader.example_source import ExampleFetcher, ExampleSource, select_probe_indices
from jbatch._src.loader.output_rows import resolve_per_axis
from jbatch._src.loader.size_validation import (
    BinSizeValidator,
    ExampleSizeValidator,
    SizeValidator,
    compute_max_growth,
)
from jbatch._src.loader.sources import OutputSpans, StoredSource
from jbatch._src.loader.state import digest_arrays
from jbatch._src.loader.stream_source import check_not_streaming
from jbatch._src.loader.transform import Transform
from jbatch._src.radius.graphs import EdgeUpdater
from jbatch._src.sampling.sizes import SizeTable
from jbatch._src.store.store import Store


@dataclass(frozen=True)
class StoredGraphs:
    """Graphs that are gathered directly from `store`."""

    store: GraphStore

    @property
    def schema(self) -> Schema:
        """The schema of the batches."""
        return self.store.columns.schema

    @property
    def counts(self) -> np.ndarray:
        """`int32[G, A]`, the sizes to plan with."""
        return self.store.columns.counts

    def make_source(self, capacities: Sequence[np.ndarray], workers: int) -> StoredSource:
        """Returns the source part. Stored graphs need neither `capacities` nor `workers`."""
        return StoredSource(self.store, partial(_get_spans, self), partial(_digest_sizes, self))


@dataclass(frozen=True)
class LazyGraphs:
    """Graphs that are fetched, and perhaps transformed, each time they are sampled.

    Attributes:
        fetcher: Fetches and transforms the graphs.
        reader: Reads them.
        schema: The schema of the batches.
        counts: `int32[G, A]`, the sizes to plan with.
        growth: The largest factor by which a graph was seen to grow, or `None` if none may grow.
    """

    fetcher: ExampleFetcher
    reader: Reader
    schema: Schema
    counts: np.ndarray
    growth: float | None

    def make_source(self, capacities: Sequence[np.ndarray], workers: int) -> ExampleSource:
        """Returns the source part.

        Args:
            capacities: For each shape, `int[A - 1]`, the real rows that a bin holds.
            workers: The number of processes that fetch graphs, or 0 to use this process.
        """
        sizes = self.counts[:, :-1]
        validator: SizeValidator = ExampleSizeValidator(self.schema, sizes)
        if self.growth is not None:
            validator = BinSizeValidator(self.schema, sizes, capacities, self.growth)
        return ExampleSource(
            self.fetcher,
            CachedReader(self.reader, self.schema),
            validator,
            partial(_get_spans, self),
            partial(_digest_sizes, self),
            workers,
        )


Graphs = StoredGraphs | LazyGraphs


def get_planned_sizes(graphs: Graphs) -> dict[str, np.ndarray]:
    """Returns the sizes to plan with, by axis."""
    return get_sizes_by_axis(graphs.schema, graphs.counts)


def _get_spans(graphs: Graphs, per: object) -> OutputSpans:
    axis_index_by_name = graphs.schema.axis_index_by_name
    axis = resolve_per_axis(per, add_pair_axis(axis_index_by_name))
    if axis in axis_index_by_name:
        return OutputSpans.from_counts(graphs.counts[:, axis_index_by_name[axis]])
    node_counts = graphs.counts[:, axis_index_by_name["n_node"]].astype(np.int64)
    return OutputSpans.from_counts(node_counts**2)


def _digest_sizes(graphs: Graphs) -> str:
    return digest_arrays(graphs.counts.T[:-1])


def open_graphs(
    source: Any,
    sizes: Mapping[str, ArrayLike] | None,
    options: ReadOptions,
    transform: Transform | None,
    may_grow: bool,
) -> Graphs:
    """Reads as much of `source` as is needed to infer its schema and its sizes.

    Args:
        source: A store, a table, a list of graphs or a lazy dataset.
        sizes: The loader's `sizes=`.
        options: The options for reading graphs.
        transform: Applied to each graph, unless it is `None`.
        may_grow: Whether a lazy graph may exceed its recorded size, within the headroom.
    """
    # A Hugging Face dataset also has random access, which sizes= and transform= request.
    if is_table(source) and not (is_hugging_face_dataset(source) and (sizes or transform)):
        source = GraphStore._read_examples(source, options)
        options = ReadOptions()
    if not isinstance(source, GraphStore):
        _check_random_access(source)
        if type(source) in (list, tuple) and sizes is None and transform is None:
            return StoredGraphs(GraphStore._read_examples(source, options))
    elif transform is None:
        if options or sizes:
            raise ValueError(
                "A store is already read, so sizes=, axes=, index_fields=, exclude_keys= and "
                "optional= cannot apply. See GraphStore.from_graphs, which takes a store too."
            )
        return StoredGraphs(source)
    else:
        schema = source.columns.schema
        options = options.with_inherited(schema.field_specs)
        if schema.radii:
            function = EdgeUpdater(transform.function, schema, options.declared_axes)
            transform = replace(transform, function=function)
    return _scan_graphs(ExampleFetcher(source, transform), sizes, options, may_grow)


def _check_random_access(source: Any) -> None:
    type_name = type(source).__name__
    if isinstance(source, Store | Columns | Mapping | str) or is_graph(source):
        raise TypeError(f"GraphLoader needs a GraphStore or graphs, not a {type_name}.")
    check_not_streaming(source, "GraphLoader", "GraphStream", "GraphStore.from_graphs")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(
            f"A {type_name} has no length or no index. Use GraphStore.from_graphs to store its "
            "graphs, or jbatch.GraphStream to batch them as they arrive."
        )


def _scan_graphs(
    fetcher: ExampleFetcher,
    user_sizes: Mapping[str, ArrayLike] | None,
    options: ReadOptions,
    may_grow: bool,
) -> LazyGraphs:
    """Infers the schema from a few graphs if the sizes are known, and otherwise from all."""
    source = fetcher.examples
    reader = GraphReader(options)
    growth = 1.0
    sizes = source.sizes if user_sizes is None and isinstance(source, GraphStore) else user_sizes
    if sizes is not None:
        table = SizeTable.from_mapping(sizes)
        if table.values.shape[1] != len(source):
            raise ValueError(
                f"sizes has {table.values.shape[1]} entries, for {len(source)} graphs."
            )
        probe_ids = select_probe_indices(table.values)
        schema, probed_sizes = fetcher.scan_examples(reader, probe_ids)
        has_new_axis = probed_sizes.keys() != sizes.keys()
        if not has_new_axis:
            recorded = table.values[list(map(table.axes.index, probed_sizes))][:, probe_ids]
            actual = np.array(list(probed_sizes.values()))
            growth = compute_max_growth(actual, recorded)
            has_new_axis = bool((actual.any(axis=1) > recorded.any(axis=1)).any())
        elif user_sizes is not None:
            raise ValueError(
                f"sizes needs the axes {list(probed_sizes)}, but has {list(table.axes)}."
            )
        # A store's sizes do not predict the rows that a transform adds on a new or empty axis.
        if user_sizes is None and has_new_axis:
            sizes = None
            growth = 1.0
    if sizes is None:
        schema, sizes = fetcher.scan_examples(reader, range(len(source)))
    counts = np.ones((len(source), len(schema.axes)), np.int32)
    for axis_index, axis in enumerate(schema.axes[:-1]):
        counts[:, axis_index] = sizes[axis.name]
    allows_growth = may_grow or fetcher.transform is not None
    return LazyGraphs(fetcher, reader, schema, counts, growth if allows_growth else None)
