"""The loader of sampled neighbourhoods in one large graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Unpack

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.edges import materialize_edges
from jbatch._src.columns.rounding import check_float_rounding
from jbatch._src.core.axes import GRAPHS, EdgeType
from jbatch._src.core.schema import Field
from jbatch._src.core.validation import check_integer
from jbatch._src.gather.outputs import Fill
from jbatch._src.graphs.batch import Batch
from jbatch._src.graphs.store import GraphStore
from jbatch._src.ingest.options import ReadKeywords, ReadOptions
from jbatch._src.loader.hosts import fetch_to_host
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import Json, Placement, Sampler
from jbatch._src.loader.report import Report
from jbatch._src.loader.samplers import SamplerPart
from jbatch._src.neighbors import budgets, planning
from jbatch._src.neighbors.attributes import read_edge_attributes
from jbatch._src.neighbors.device import parts as device_parts
from jbatch._src.neighbors.memory import guard_memory
from jbatch._src.neighbors.outputs import SEEDS, make_subgraph_outputs, select_features
from jbatch._src.neighbors.parts import SeedSource, SubgraphLayout
from jbatch._src.neighbors.seed_order import SeedBatch, SeedOrder
from jbatch._src.neighbors.seed_sampler import SeedEpochs
from jbatch._src.neighbors.seeds import count_implicit_seeds, read_fanouts, read_seeds
from jbatch._src.neighbors.subgraphs import SubgraphSampler
from jbatch._src.sampling.budget import Budget

type _SeedLayout = SubgraphLayout | device_parts.DeviceSubgraphLayout

# The options in the states of releases without bounds by hop.
_LEGACY_ORDER_KEYS = {"shuffle", "seed", "fanouts", "negatives", "exclude_links"}


class NeighborLoader(Loader[Batch]):
    """Yields fixed-shape samples of the neighbourhoods of `batch_size` seeds at a time.

    A batch has one real graph, so its `ids` are `[0, -1]`. Each node occurs in it once, ordered by
    hop, so the seeds come first. Nodes gain `"n_id"`, `"is_seed"` and `"hop"`. Edges gain `"e_id"`
    and `"hop"`, which is 1 for an edge into a seed. Ids and hops are -1 in padding rows. Features
    that are not in a dict are placed under the key `"features"`. With `disjoint` or `time_field`,
    each seed has a graph slot of its own instead, and `ids` has the seeds' indices.

    Seeds have their own axis. `batch.mask("n_seed")` marks which of its `B` rows are real, and
    `batch.extras["n_seed"]` contains:

    - `"id"`: `int32[B]`, each seed's index in `seeds`.
    - `"index"`: its rows among the batch's nodes. `int32[B]` for nodes, `int32[B, 2]` for links,
      and `int32[B, 1 + negatives, 2]` for links followed by their negatives.
    - `"label"`: its row of `labels`, if given. With negatives it is `[B, 1 + negatives, ...]`,
      with zeros for the negatives, and a link's label defaults to 1.0.

    By default, every seed occurs once per epoch. The budget bounds each hop, for
    `Batch.trim_to_hops`. A batch that would overflow it keeps its seeds, and samples fewer
    neighbours in the hop that overflows. Hops with fanout -1 are never subsampled. Batches take
    fewer seeds instead, which costs one more sampling pass to plan each epoch.

    Args:
        graph: A store of one graph, or one graph that `GraphStore.from_graphs` reads. Loaders of
            the same store share its index.
        fanouts: For each hop, the maximum number of incoming edges sampled per node, without
            replacement, or -1 for all. A heterogeneous graph also accepts a dict of such lists by
            edge type, where `[]` skips the type.
        seeds: Node ids, a boolean node mask, or links as `int[S, 2]` of sender and receiver. The
            default is all nodes. For a heterogeneous graph, `{type: seeds}` with one node type or
            edge type.
        seed_edges: Instead of `seeds`, links that are edges of the graph, as edge ids or a boolean
            edge mask. For a heterogeneous graph, `{edge_type: seed_edges}`.
        labels: An array with one row per seed, as in `y[seeds]`. If the seeds are a mask, it may
            have one row per entry of the mask, and so may `seed_times` and `negatives`.
        batch_size: `B`, the number of seeds per device.
        shuffle: Whether each epoch permutes the seeds. Neighbours are resampled either way.
        seed: The random seed, a non-negative integer.
        weights: `float[S]`, the relative sampling frequency of each seed. See `GraphLoader`.
        epoch_size: The number of seeds sampled per epoch. The default is `S`.
        sampler: A `jbatch.extend.Sampler` that chooses each epoch instead of `shuffle` and
            `weights`. It returns indices into the seeds, or a bin of at most `B` for each batch.
        negatives: The number of receivers that each link's sender is also paired with, sampled
            uniformly among the other nodes that it has no edge of that type or seed link to, if
            there are any. Or `int[S, K]`, the ids of those receivers.
        exclude_links: Whether to exclude seed links and their reverses from their subgraph. Pairs
            of nodes exclude all edges between them, unless those have times. `seed_edges` exclude
            only themselves and their reverses.
        disjoint: Whether each seed has its own subgraph. The default is true with `time_field`.
        time_field: The name of the integer or `datetime64` field with the times of edges or nodes,
            in every type that has it, or a list of names. A node seed sees nothing later than its
            time, and a link seed only what is earlier. The field is gathered only if JAX can hold
            its values.
        seed_times: `[S]`, each seed's time. The default is that of its node, or of its edge in
            `seed_edges`. Timestamps with a time zone are converted to UTC.
        temporal_strategy: `"uniform"` samples among the edges that a seed sees, and `"last"` takes
            the latest of them. Among edges of equal time, a higher id is later.
        weight_field: The name of an edge field of non-negative numbers, or a list of names. Each
            edge is sampled in proportion to its weight among those that remain, and never if its
            weight is 0. Edge types without the field are sampled uniformly.
        features: Whether to gather the graph's fields, or the names of the fields to gather.
        fill: The padding value of features, a scalar or a row, by dotted path. The default is 0.
        budget: The padded lengths, such as another loader's `budget`. The default is fitted to
            trial samples.
        sharding: The devices to place batches on, with one subgraph per device. See `GraphLoader`.
        stack: The number of steps to stack on a leading axis. See `GraphLoader`.
        prefetch: The number of batches that a background thread keeps ready. See `GraphLoader`.
        workers: The number of threads that sample and gather. It does not affect the batches.
        sample_on_device: Whether to copy the adjacency and the fields to each device of `sharding`,
            by default JAX's default device, and sample there in one compiled function. It supports
            uniform sampling around node seeds. Its samples differ from the host's.
        **options: The options of `GraphStore.from_graphs`, for a graph that is not in a store.

    Attributes:
        budget: The given or fitted budget. Keys such as `hop1_n_edge` are the lengths up to a hop.

    Examples:
        >>> chain = {"num_nodes": 5, "edge_index": [[1, 2, 3, 4], [0, 1, 2, 3]]}
        >>> (batch,) = jbatch.NeighborLoader(chain, fanouts=[3, 3], seeds=[1], batch_size=1)
        >>> batch.graph.nodes["n_id"].tolist(), batch.graph.nodes["hop"].tolist()
        ([1, 2, 3, -1], [0, 1, 2, -1])
    """

    def __init__(
        self,
        graph: Any,
        fanouts: Sequence[int] | Mapping[EdgeType, Sequence[int]],
        *,
        seeds: ArrayLike | Mapping[EdgeType, ArrayLike | None] | None = None,
        seed_edges: ArrayLike | Mapping[EdgeType, ArrayLike | None] | None = None,
        labels: ArrayLike | None = None,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        sampler: Sampler | None = None,
        negatives: int | ArrayLike = 0,
        exclude_links: bool = True,
        disjoint: bool | None = None,
        time_field: str | Sequence[str] | None = None,
        seed_times: ArrayLike | None = None,
        temporal_strategy: Literal["uniform", "last"] = "uniform",
        weight_field: str | Sequence[str] | None = None,
        features: bool | Sequence[str] = True,
        fill: Fill | None = None,
        budget: Budget | None = None,
        sharding: Sharding = None,
        stack: int | None = None,
        prefetch: int = 0,
        workers: int = 0,
        sample_on_device: bool = False,
        **options: Unpack[ReadKeywords],
    ) -> None:
        if sample_on_device and sharding is None:
            sharding = device_parts.get_default_device()
        placement = make_placement(sharding, stack)
        workers = check_integer("workers", workers, 0)
        store = _read_single_graph(graph, options)
        columns = store.columns
        fanouts_by_axis = read_fanouts(fanouts, columns.schema)
        implicit_seed_count = count_implicit_seeds(seeds, seed_edges, columns)
        with guard_memory(columns, implicit_seed_count, max(workers, 1)):
            checked_seeds = read_seeds(seeds, seed_edges, labels, columns)
            order, order_description = planning.make_seed_order(
                len(checked_seeds.nodes),
                batch_size=batch_size,
                shuffle=shuffle,
                seed=seed,
                weights=weights,
                epoch_size=epoch_size,
                sampler=sampler,
            )
            attributes = read_edge_attributes(
                columns,
                checked_seeds,
                time_field=time_field,
                seed_times=seed_times,
                temporal_strategy=temporal_strategy,
                weight_field=weight_field,
            )
            excludes_links = bool(exclude_links and checked_seeds.axis.endpoint_axes)
            subgraph_sampler = planning.make_subgraph_sampler(
                store,
                checked_seeds,
                order,
                attributes,
                fanouts=fanouts_by_axis,
                negatives=negatives,
                excludes_links=excludes_links,
                disjoint=disjoint,
            )
            if sample_on_device:
                device_parts.check_device_options(subgraph_sampler, workers)
                order_description = {**order_description, "sample_on_device": True}
            fields = _select_gathered_fields(columns, features, attributes.time_fields)
            given_budget = None if budget is None else budgets.read_budget(budget, subgraph_sampler)
            self._planner, self.budget = planning.plan_epochs(subgraph_sampler, order, given_budget)
        self._subgraph_sampler = subgraph_sampler
        self._order = order
        self._is_budget_fitted = budget is None
        description = {
            **order_description,
            **planning.describe_sampling(subgraph_sampler, excludes_links),
        }
        factory = _PartsFactory(
            fields, fill, placement, workers, order, description, sample_on_device
        )
        source, sampler_part, self._layout = factory.make_parts(
            subgraph_sampler, self._planner, self.budget
        )
        if isinstance(self._layout, device_parts.DeviceSubgraphLayout):
            placement = device_parts.SamplingPlacement(placement, self._layout)
        legacy_parts = []
        if description.keys() == _LEGACY_ORDER_KEYS:
            legacy_parts.append(partial(factory.make_legacy_parts, subgraph_sampler, given_budget))
        super().__init__(
            source, sampler_part, self._layout, placement, prefetch, "seed", legacy_parts
        )

    @property
    def overflows(self) -> int:
        """The number of distinct batches that this process has subsampled to fit the budget.

        With `sample_on_device`, reading it waits for the batches that are being sampled.
        """
        return len(self._layout.subsampled_batches)

    def predict(self, fn: Callable[[Batch], Any], per: Any = None, *, missing: Any = None) -> Any:
        """Calls `fn` on every batch, and returns one row per seed, in the order of `seeds`.

        Args:
            fn: Takes a batch, and returns a pytree of arrays with a row for each of its `B` seeds.
                If the seeds are nodes, an array may instead have a row for each node of their type.
                If each seed has a graph slot, it may have a row for each slot, as from `nn.pool`.
            per: Must be `"seed"` or `None`.
            missing: Unused, since no seed is skipped.
        """
        sampler = self._subgraph_sampler
        seed_axis = sampler.seeds.axis
        batch_size = sampler.batch_size
        slot_counts = {self.budget[GRAPHS.name]} if sampler.is_disjoint else set()
        node_counts = set() if seed_axis.endpoint_axes else {self.budget[seed_axis.name]}
        if node_counts & {batch_size, *slot_counts}:
            raise ValueError(
                f"{seed_axis.name}={min(node_counts)} equals batch_size or n_graph, so per-node "
                "outputs cannot be distinguished from per-seed outputs. Use "
                f"{seed_axis.name}={max(batch_size, *slot_counts, *node_counts) + 1}."
            )
        if node_counts and not sampler.is_disjoint:  # A trimmed batch keeps the seeds' rows.
            hop_keys = [key for key, (axis, _) in sampler.hop_keys.items() if axis == seed_axis]
            node_counts |= {self.budget[key] for key in hop_keys if key in self.budget}
            node_counts.discard(batch_size)
        if not node_counts and not slot_counts:
            return super().predict(fn, per)

        def predict_seeds(batch: Batch) -> Any:
            # Fetched before calling `fn`, which may donate the batch.
            seed_rows = fetch_to_host((batch.extras or {})[SEEDS]["index"])
            leading_shape = batch.ids.shape[:-1]
            row_axis = len(leading_shape)

            def select_seed_rows(output: Any) -> Any:
                shape = np.shape(output)
                if len(shape) <= row_axis or shape[:row_axis] != leading_shape:
                    return output
                if shape[row_axis] in slot_counts:
                    return fetch_to_host(output).take(np.arange(batch_size), row_axis)
                if shape[row_axis] not in node_counts:
                    return output
                leading_indices = np.indices(seed_rows.shape, sparse=True)[:-1]
                # A padding seed may point beyond the rows of a trimmed batch.
                node_rows = seed_rows.clip(0, shape[row_axis] - 1)
                return fetch_to_host(output)[(*leading_indices, node_rows)]

            return jax.tree.map(select_seed_rows, fn(batch))

        return super().predict(predict_seeds, per)

    def report(self) -> Report:
        """Samples epoch 0, and reports how it fills the budget. Each batch counts as a graph."""
        sampler = self._subgraph_sampler
        schedule = self.epoch(0).schedule
        key = self._planner.get_key(0)
        seed_batches = (
            SeedBatch(schedule.plan.ids[positions], positions, key)
            for positions in schedule.position_plans[0]
        )
        fitted_budget = self.budget
        if not self._is_budget_fitted:
            fitted_budget = budgets.make_budget(sampler, budgets.fit_capacity(sampler, self._order))
        return budgets.make_fill_report(
            sampler, seed_batches, self.budget, fitted_budget, self._layout.measure_batch
        )

    def __repr__(self) -> str:
        return f"NeighborLoader({len(self._subgraph_sampler.seeds.nodes)} seeds, {self.budget})"


def _read_single_graph(graph: Any, options: ReadKeywords) -> GraphStore:
    # Validated here so that the error for an unknown option does not mention `from_graphs`.
    ReadOptions.from_extra_keywords(NeighborLoader.__init__, options)
    store = GraphStore.from_graphs(graph, **options)
    if len(store) != 1:
        raise ValueError(
            f"NeighborLoader samples from one graph, but got {len(store)}. Select one, as in "
            "store[:1], or use GraphLoader to batch whole graphs."
        )
    return GraphStore(materialize_edges(store.columns)) if store.columns.schema.radii else store


def _select_gathered_fields(
    columns: Columns, features: bool | Sequence[str], time_fields: Mapping[str, str]
) -> tuple[Field, ...]:
    """Returns the fields that `features` selects, and checks that JAX can hold their values.

    A time field that it cannot hold stays on the host, unless `features` names it.
    """
    gathered_fields = []
    for field in select_features(columns.schema, features):
        try:
            _check_device_values(columns, field)
        except ValueError:
            if field.name not in time_fields.values() or not isinstance(features, bool | np.bool_):
                raise
        else:
            gathered_fields.append(field)
    return tuple(gathered_fields)


def _check_device_values(columns: Columns, field: Field) -> None:
    if field.dtype.kind in "mM":
        raise ValueError(
            f"{field.name} has the dtype {field.dtype}, which JAX does not have. List the other "
            "fields in features=, or convert it to days with "
            "(values - values.min()) / np.timedelta64(1, 'D')."
        )
    field_columns = replace(columns, schema=replace(columns.schema, fields=(field,)))
    field_columns.check_device_values()
    check_float_rounding(field_columns)


@dataclass(frozen=True)
class _PartsFactory:
    """Makes the source, sampler and layout of a `NeighborLoader`.

    Attributes:
        fields: The fields to gather.
        fill: The padding value of some of `fields`, by name.
        placement: Determines the leading axes and the alignment.
        worker_count: The number of threads that make steps.
        order: Chooses the seeds of each epoch.
        description: The `order` entry of a saved state.
        samples_on_device: Whether the devices of `placement` sample.
    """

    fields: tuple[Field, ...]
    fill: Fill | None
    placement: Placement
    worker_count: int
    order: SeedOrder
    description: Json
    samples_on_device: bool

    def make_parts(
        self, sampler: SubgraphSampler, planner: SeedEpochs, budget: Budget
    ) -> tuple[SeedSource, SamplerPart, _SeedLayout]:
        """Returns the parts that sample the bins of `planner`, and pad them to `budget`."""
        outputs = make_subgraph_outputs(
            sampler.store.columns.schema,
            self.fields,
            sampler.seeds,
            sampler.negative_count,
            self.fill,
            budgets.make_hop_bounds(budget, sampler),
        )
        layout: _SeedLayout
        if self.samples_on_device:
            layout = device_parts.DeviceSubgraphLayout(sampler, outputs, budget, self.placement)
        else:
            layout = SubgraphLayout(
                sampler,
                outputs,
                budget,
                self.placement.leading_shape,
                self.placement.prefers_aligned_shards,
                self.worker_count,
            )
        # States omit the bounds by hop. Where those change the bins, the plan's digest differs.
        sampler_part = SamplerPart(
            planner,
            budgets.remove_hop_bounds(budget),
            self.description,
            has_constant_length=self.order.user_sampler is None,
        )
        return SeedSource(sampler, planner.get_key), sampler_part, layout

    def make_legacy_parts(
        self, sampler: SubgraphSampler, given_budget: Budget | None
    ) -> tuple[SeedSource, SamplerPart, _SeedLayout]:
        """Returns the parts that finish an epoch that a release without bounds by hop saved."""
        return self.make_parts(*planning.plan_legacy_epochs(sampler, self.order, given_budget))
