"""`GraphLoader`: the parts that batch a dataset of graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from numpy.typing import ArrayLike

from jbatch._src.columns.columns import get_sizes_by_axis
from jbatch._src.core.axes import GRAPHS
from jbatch._src.core.validation import Oversize, Packing, check_integer, check_packing, check_seed
from jbatch._src.gather.outputs import Fill
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.budgets import format_zipped_axis, zip_sizes
from jbatch._src.graphs.collate import compute_capacity
from jbatch._src.graphs.layout import make_graph_layout
from jbatch._src.graphs.planning import BatchShapes, PlanningOptions
from jbatch._src.graphs.report import make_graph_report
from jbatch._src.graphs.sources import Graphs, open_graphs
from jbatch._src.graphs.store import GraphStore
from jbatch._src.graphs.unpadding import add_pair_axis
from jbatch._src.ingest.options import ReadKeywords, ReadOptions
from jbatch._src.loader.example_source import ExampleSource
from jbatch._src.loader.layouts import ZippedLayout
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.output_rows import resolve_per_axis
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import Layout, OutputMask, Placement, RowSource, Sampler
from jbatch._src.loader.report import Report
from jbatch._src.loader.samplers import SamplerPart
from jbatch._src.loader.size_validation import check_headroom
from jbatch._src.loader.sources import ZippedSource
from jbatch._src.loader.transform import Transform, TransformFunction
from jbatch._src.sampling.budget import Budget


class GraphLoader[B = Batch](Loader[B]):
    """Yields one epoch of fixed-shape batches of graphs on each iteration.

    For `predict`, `per` is `"graph"`, the default, `"node"`, `"edge"`, or another axis such as
    `"node.bus"`. `"pair"` takes dense outputs of `[G, n, n, ...]`, and gives `n * n` rows for each
    graph, as `store.field` does. With zipped stores, the second store's nodes are `"node[1]"`.

    Args:
        source: A `GraphStore`; a list of graphs, which is copied into one; or any other
            `jbatch.extend.Source`, which is read again for each batch. A tuple of stores of equal
            length is zipped, and yields tuples of batches: `GraphLoader[tuple[Batch, Batch]]`.
        budget: The padded lengths on one device. A tuple of stores may have a tuple of budgets.
            Another loader's `budgets` gives this loader the same shapes.
        batch_size: In place of a budget, the mean number of graphs on one device.
        n_buckets: For dense models: groups the graphs by node count into at most this many
            shapes, each with its own `max_nodes`, so as to minimise padded pairs of nodes.
            `batch_size` is then the maximum number of graphs in a batch.
        shuffle: Whether each epoch has a new random order, from `seed` and the epoch number.
        seed: A non-negative integer.
        packing: `"tight"` or `"in_order"`. The default is tight when shuffling.
        oversize: What to do with a graph that does not fit: `"error"`; `"skip"`; or `"separate"`,
            which puts such graphs into batches of a second, larger shape.
        exact: Whether every batch but the last holds exactly `batch_size` graphs, or with only a
            budget, `n_graph - 1`.
        weights: `float[G]`, sampling weights. Each graph occurs its expected number of times in an
            epoch, rounded up or down.
        epoch_size: The number of graphs sampled in an epoch. The default is the dataset's length.
        sampler: A `jbatch.extend.Sampler` that chooses the graphs of each epoch and their order,
            in place of `shuffle`, `weights`, `epoch_size` and `exact`.
        transform: `transform(graph, rng)`, applied each time a graph is sampled. `rng` is a numpy
            `Generator` that depends on the seed, the epoch and the position in the epoch. With
            zipped stores, each store's graph gets a separate call and generator.
        headroom: The fraction of each axis that planning leaves free, for graphs that grow.
        workers: The number of processes that run a transform or read a lazy source.
        fill: A padding value, scalar or row, by dotted path. Other fields are padded with zeros.
        sharding: Where to place batches, as `jax.Array`s. One `jax.Device` adds no axis. With a
            `Mesh` or `NamedSharding`, a leading axis holds one padded graph per device.
        stack: A number of steps to put on a leading axis, for `lax.scan`.
        prefetch: The minimum number of batches that a thread keeps ready, or 0 for no thread.
        sizes: For a lazy source, each graph's maximum size by axis. It avoids a scan, which sees
            only one sample of a source that is random.
        **options: The options of `GraphStore.from_graphs`, for graphs that are not in a store.

    Attributes:
        budget: The budget, given or fitted. Of several, the largest.
        budgets: The budgets of all shapes, ascending, with the larger one that `"separate"` adds
            if any graph needs it.
        skipped: `int64[S]`, the ids that `"skip"` leaves out.

    Examples:
        >>> store = jbatch.GraphStore.from_graphs({"num_nodes": n} for n in [4, 3, 3, 5])
        >>> loader = jbatch.GraphLoader(store, jbatch.Budget(n_node=11, n_edge=1, n_graph=4))
        >>> [batch.ids.tolist() for batch in loader]
        [[0, 1, 2, -1], [3, -1, -1, -1]]
        >>> store = jbatch.GraphStore.from_graphs({"num_nodes": n} for n in [2, 9, 3, 8])
        >>> loader = jbatch.GraphLoader(store, batch_size=2, n_buckets=2)
        >>> [(batch.ids.tolist(), batch.max_nodes) for batch in loader]
        [([0, 2, -1], 3), ([1, 3, -1], 9)]
    """

    def __init__(
        self,
        source: Any,
        budget: Budget | Sequence[Budget] | Sequence[Sequence[Budget]] | None = None,
        *,
        batch_size: int | None = None,
        n_buckets: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        packing: Packing | None = None,
        oversize: Oversize = "error",
        exact: bool = False,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        sampler: Sampler | None = None,
        transform: TransformFunction | None = None,
        headroom: float = 0.0,
        workers: int = 0,
        fill: Fill | None = None,
        sharding: Sharding = None,
        stack: int | None = None,
        prefetch: int = 0,
        sizes: Mapping[str, ArrayLike] | None = None,
        **options: Unpack[ReadKeywords],
    ) -> None:
        planning = PlanningOptions(
            budget=budget,
            batch_size=batch_size,
            n_buckets=n_buckets,
            headroom=check_headroom(headroom),
            shuffle=shuffle,
            seed=check_seed(seed),
            packing=check_packing(packing, shuffle),
            oversize=oversize,
            exact=exact,
            weights=weights,
            epoch_size=epoch_size,
        )
        placement = make_placement(sharding, stack)
        read_options = ReadOptions.from_extra_keywords(GraphLoader.__init__, options)
        workers = check_integer("workers", workers, 0)
        self._datasets = []
        for index, dataset in enumerate(_unzip_source(source)):
            seeded_transform = transform and Transform(transform, planning.seed, index)
            may_grow = planning.headroom > 0
            graphs = open_graphs(dataset, sizes, read_options, seeded_transform, may_grow)
            self._datasets.append(planning.measure_if_dense(graphs))
        self._shapes = planning.choose_shapes(self._datasets)
        self.budgets: tuple[Any, ...] = tuple(
            budgets if len(budgets) > 1 else budgets[0] for budgets in self._shapes.budgets_by_store
        )
        self.budget = self.budgets[self._shapes.regular_count - 1]
        self.skipped = self._shapes.budget_sampler.skipped
        make_source_and_layout = partial(
            _make_source_and_layout, self._datasets, placement=placement, fill=fill, workers=workers
        )
        source_part, layout = make_source_and_layout(self._shapes)
        self._sources = (
            source_part.sources if isinstance(source_part, ZippedSource) else [source_part]
        )
        sampler_part = self._shapes.make_sampler(sampler)
        legacy_parts = []
        if budget is None:
            legacy_parts.append(
                partial(
                    _make_legacy_parts, planning, self._datasets, sampler, make_source_and_layout
                )
            )
        super().__init__(
            source_part, sampler_part, layout, placement, prefetch, "graph", legacy_parts
        )

    def report(self) -> Report:
        """Returns the fill of the batches of epoch 0, and what a fitted budget would save.

        For a lazy source or a transform, it reads that epoch to count the real rows.
        """
        schedule = self.epoch(0).schedule
        sizes_by_store = []
        for graphs, source in zip(self._datasets, self._sources, strict=True):
            counts = graphs.counts
            if isinstance(source, ExampleSource):
                counts = source.measure_sizes(schedule.plan, counts)
            sizes_by_store.append(get_sizes_by_axis(graphs.schema, counts))
        shapes = self._shapes
        return make_graph_report(
            shapes.budget_sampler, schedule, zip_sizes(sizes_by_store), shapes.zipped_budgets
        )

    def __repr__(self) -> str:
        return f"GraphLoader({len(self._datasets[0].counts)} graphs, {self.budget})"


def _make_source_and_layout(
    datasets: Sequence[Graphs],
    shapes: BatchShapes,
    placement: Placement,
    fill: Fill | None,
    workers: int,
) -> tuple[RowSource[Any], Layout[Any, Any]]:
    """Makes the source and the layout of each dataset, and zips them if there are several."""
    sources = []
    layouts = []
    budgets_by_dataset = zip(*shapes.budgets_by_store, strict=True)
    for graphs, budgets in zip(datasets, budgets_by_dataset, strict=True):
        capacities = [compute_capacity(graphs.schema, budget)[:-1] for budget in budgets]
        source = graphs.make_source(capacities, workers)
        sources.append(source)
        is_lazy = not source.is_materialized
        layouts.append(make_graph_layout(graphs.schema, budgets, placement, fill, is_lazy))
    if len(layouts) == 1:
        return sources[0], layouts[0]
    axis_by_name = {
        format_zipped_axis(axis, index): (index, axis)
        for index, graphs in enumerate(datasets)
        for axis in add_pair_axis(list(graphs.schema.axis_index_by_name)[:-1])
    }
    resolve_per = partial(_resolve_zipped_per, axis_by_name | {GRAPHS.name: (0, GRAPHS.name)})
    mask_function = partial(_get_zipped_output_mask, layouts, resolve_per)
    return ZippedSource(sources, resolve_per), ZippedLayout(layouts, tuple, mask_function)


def _make_legacy_parts(
    planning: PlanningOptions,
    datasets: Sequence[Graphs],
    sampler: Sampler | None,
    make_source_and_layout: Callable[[BatchShapes], tuple[RowSource[Any], Layout[Any, Any]]],
) -> tuple[RowSource[Any], SamplerPart, Layout[Any, Any]]:
    """Makes the source, sampler and layout for the budgets that earlier releases fitted."""
    shapes = planning.choose_legacy_shapes(datasets)
    source, layout = make_source_and_layout(shapes)
    return source, shapes.make_sampler(sampler), layout


def _unzip_source(source: Any) -> Sequence[Any]:
    """Returns the stores of a tuple of stores, and otherwise a list of the one source."""
    if type(source) not in (tuple, list) or not (source and isinstance(source[0], GraphStore)):
        return [source]
    are_stores = all(isinstance(store, GraphStore) for store in source)
    if type(source) is list or len(source) < 2 or not are_stores:
        raise TypeError(
            "Pass several stores as a tuple to zip them, or to GraphStore.concat to chain them."
        )
    lengths = list(map(len, source))
    if len(set(lengths)) > 1:
        raise ValueError(f"Zipped stores need one length, but have {lengths}.")
    return source


def _resolve_zipped_per(
    axis_by_name: Mapping[str, tuple[int, str]], per: object
) -> tuple[int, str]:
    return axis_by_name[resolve_per_axis(per, list(axis_by_name))]


def _get_zipped_output_mask(
    layouts: Sequence[Layout[Any, Batch]],
    resolve_per: Callable[[object], tuple[int, str]],
    batches: tuple[Batch, ...],
    per: object,
) -> OutputMask:
    index, axis = resolve_per(per)
    return layouts[index].get_output_mask(batches[index], axis)
