"""Turns the options of `NeighborLoader` into a subgraph sampler, a budget and epoch plans."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import check_integer, check_seed
from jbatch._src.gather.memory_layout import check_memory
from jbatch._src.graphs.store import GraphStore
from jbatch._src.loader.protocols import Json, Sampler
from jbatch._src.loader.samplers import BinLimits, SamplerPart, describe_weights
from jbatch._src.loader.state import digest_arrays
from jbatch._src.neighbors import budgets
from jbatch._src.neighbors.attributes import EdgeAttributes, check_reverse_times
from jbatch._src.neighbors.exclusion import ExcludedEdges, exclude_edges, exclude_links
from jbatch._src.neighbors.negatives import (
    GivenNegatives,
    Negatives,
    UniformNegatives,
    UnlinkedNegatives,
)
from jbatch._src.neighbors.outputs import HOP_DTYPE
from jbatch._src.neighbors.reverse_edges import find_reverse_axes, list_opposite_axes
from jbatch._src.neighbors.seed_order import SeedOrder
from jbatch._src.neighbors.seed_sampler import SeedEpochs, Sizes, estimate_capacity
from jbatch._src.neighbors.seeds import Seeds
from jbatch._src.neighbors.subgraphs import SubgraphSampler
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.systematic import SystematicSampler

_MAX_HOPS = np.iinfo(HOP_DTYPE).max


def make_seed_order(
    seed_count: int,
    *,
    batch_size: int,
    shuffle: bool,
    seed: int,
    weights: ArrayLike | None,
    epoch_size: int | None,
    sampler: Sampler | None,
) -> tuple[SeedOrder, Json]:
    """Validates the options of `NeighborLoader` with these names, for `seed_count` seeds.

    Returns:
        The order of the seeds, and its entries in the `order` of a saved state.
    """
    batch_size = check_integer("batch_size", batch_size)
    order = SeedOrder(seed_count, batch_size, bool(shuffle), check_seed(seed))
    description: dict[str, object] = {"shuffle": order.shuffle, "seed": order.seed}
    if weights is not None or epoch_size is not None:
        weighted_sampler = SystematicSampler(seed_count, weights, epoch_size)
        order = replace(order, weighted_sampler=weighted_sampler)
        description |= describe_weights(weighted_sampler.weights, weighted_sampler.epoch_size)
    part = SamplerPart(order, {}, description).with_user_sampler(
        sampler, lambda: BinLimits.from_count(seed_count, batch_size)
    )
    return (order if sampler is None else replace(order, user_sampler=part.sampler)), part.order


def make_subgraph_sampler(
    store: GraphStore,
    seeds: Seeds,
    order: SeedOrder,
    attributes: EdgeAttributes,
    *,
    fanouts: dict[str, list[int]],
    negatives: Any,
    excludes_links: bool,
    disjoint: bool | None,
) -> SubgraphSampler:
    """Validates the options of `NeighborLoader` with these names, and returns their sampler."""
    if attributes.time_fields and disjoint is not None and not disjoint:
        raise ValueError(
            "With time_field=, each seed sees other edges and needs its own subgraph. Remove "
            "disjoint=False."
        )
    sampler = SubgraphSampler(
        store,
        seeds,
        fanouts,
        order.batch_size,
        min(order.batch_size, order.seed_count) if order.is_permutation else order.batch_size,
        is_disjoint=bool(disjoint or attributes.time_fields),
        attributes=attributes,
    )
    if sampler.hop_count > _MAX_HOPS:
        raise ValueError(f"fanouts has {sampler.hop_count} hops, but the maximum is {_MAX_HOPS}.")
    check_reverse_times(attributes, sampler.axes, sampler.fanouts, sampler.adjacency)
    for axis in sampler.axes:
        if axis.endpoint_axes:
            attributes.get_index(axis, sampler.adjacency)  # Validates the weights.
    sampler = replace(sampler, negatives=_read_negatives(negatives, sampler))
    seed_bytes = 8 * order.batch_size * (1 + sampler.negative_count)
    check_memory(seed_bytes, f"A batch of {order.batch_size:,} seeds")
    if sampler.negatives and seeds.labels is None:
        default_labels = np.ones(len(seeds.nodes), np.float32)
        sampler = replace(sampler, seeds=seeds._replace(labels=default_labels))
    return replace(sampler, exclusions=_make_exclusions(sampler)) if excludes_links else sampler


def _read_negatives(negatives: Any, sampler: SubgraphSampler) -> Negatives | None:
    seeds = sampler.seeds
    adjacency = sampler.adjacency
    is_array = isinstance(negatives, list | tuple) or getattr(negatives, "ndim", 0) > 0
    count = 0 if is_array else check_integer("negatives", negatives, 0)
    if not (is_array or count):
        return None
    if not seeds.axis.endpoint_axes:
        raise ValueError("negatives= is for links. Pass seeds of shape [S, 2], or omit negatives=.")
    if is_array:
        return GivenNegatives.from_option(negatives, seeds, adjacency)
    node_times = sampler.attributes.get_times(seeds.targets[1], adjacency)
    return UnlinkedNegatives(count, seeds, adjacency, node_times, sampler.attributes.max_times)


def _make_exclusions(sampler: SubgraphSampler) -> dict[str, ExcludedEdges]:
    """Returns the edges that the sampler's seed links exclude, by edge axis."""
    seeds = sampler.seeds
    adjacency = sampler.adjacency
    time_fields = sampler.attributes.time_fields
    reverse_axes = find_reverse_axes(seeds.axis, sampler.axes, adjacency)
    if seeds.edge_ids is None:
        # A link's time already hides its own edge, and earlier edges between its nodes must stay.
        exclusions = exclude_links(seeds, reverse_axes)
        return {name: edges for name, edges in exclusions.items() if name not in time_fields}
    times = {
        axis.name: sampler.attributes.get_times(axis.name, adjacency)
        for axis in (seeds.axis, *reverse_axes)
    }
    known_times = {name: values for name, values in times.items() if values is not None}
    return exclude_edges(seeds, reverse_axes, adjacency, known_times)


def describe_sampling(sampler: SubgraphSampler, excludes_links: bool) -> Json:
    """Returns the sampler's entries in the `order` of a saved state. Unused options have none."""
    attributes = sampler.attributes
    entries: dict[str, object] = {
        "disjoint": sampler.is_disjoint,
        "time_field": sorted(attributes.time_fields.values()),
        "temporal_strategy": attributes.selects_last and "last",
        "weight_field": sorted(attributes.weight_fields.values()),
    }
    arrays = {"seed_times": attributes.max_times, "seed_edges": sampler.seeds.edge_ids}
    if isinstance(sampler.negatives, GivenNegatives):
        arrays["negative_ids"] = sampler.negatives.receivers
    entries |= {name: digest_arrays(array) for name, array in arrays.items() if array is not None}
    return {
        "fanouts": sampler.fanouts,
        "negatives": sampler.negative_count,
        "exclude_links": excludes_links,
        **{name: value for name, value in entries.items() if value},
    }


def plan_epochs(
    sampler: SubgraphSampler, order: SeedOrder, budget: Budget | None
) -> tuple[SeedEpochs, Budget]:
    """Returns the planner that assigns seeds to bins, and `budget` or a fitted one."""
    if budget is None:
        return _make_planner(sampler, order, budgets.fit_capacity(sampler, order), None)
    return _make_planner(sampler, order, budgets.compute_capacity(budget, sampler), budget)


def plan_legacy_epochs(
    sampler: SubgraphSampler, order: SeedOrder, budget: Budget | None
) -> tuple[SubgraphSampler, SeedEpochs, Budget]:
    """Returns the sampler, planner and budget of releases that had no bounds by hop.

    Their negatives could be any node, and they excluded reverses from every opposite edge type.
    """
    seeds = sampler.seeds
    if isinstance(sampler.negatives, UnlinkedNegatives):
        node_count = sampler.adjacency.sizes[seeds.targets[1]]
        sampler = replace(sampler, negatives=UniformNegatives(sampler.negative_count, node_count))
    if sampler.exclusions:
        opposite_axes = list_opposite_axes(seeds.axis, sampler.axes)
        sampler = replace(sampler, exclusions=exclude_links(seeds, opposite_axes))
    if budget is None:
        estimates = estimate_capacity(sampler.measure_sizes, order.make_trial_batches())
        capacity = budgets.constrain_capacity(estimates, sampler)
    else:
        capacity = budgets.compute_capacity(budget, sampler)
    return sampler, *_make_planner(sampler, order, budgets.remove_hop_bounds(capacity), budget)


def _make_planner(
    sampler: SubgraphSampler, order: SeedOrder, capacity: Sizes, given_budget: Budget | None
) -> tuple[SeedEpochs, Budget]:
    growable_keys = set(capacity)
    if given_budget is not None:
        axis_capacity = budgets.remove_hop_bounds(capacity)
        check_memory(12 * sum(axis_capacity.values()), "A batch of this shape")
        growable_keys -= axis_capacity.keys()
    measure_required = None
    if not sampler.has_full_first_hop:
        budgets.check_seeds_fit(capacity, sampler)
    elif budgets.can_overflow(capacity, sampler):
        measure_required = sampler.restrict_to_full_hops().measure_sizes
    planner = SeedEpochs(
        order,
        capacity,
        measure_required=measure_required,
        growable_keys=growable_keys,
        depends_on_key=isinstance(sampler.negatives, UniformNegatives | UnlinkedNegatives),
    )
    return planner, budgets.make_budget(sampler, planner.capacity, given_budget)
