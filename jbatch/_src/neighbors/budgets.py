"""Fits and validates the budget of a neighbour loader, and reports its fill.

Beside the padded length of each axis, the budget may bound the length up to each hop, under keys
such as `hop1_n_edge`. A *capacity* is the number of real rows that a budget holds under each key.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from jbatch._src.core.axes import GRAPHS, Axis
from jbatch._src.graphs.hops import HopBounds
from jbatch._src.loader.report import Report, RowCounts
from jbatch._src.neighbors.outputs import SEEDS
from jbatch._src.neighbors.seed_order import SeedBatch, SeedOrder
from jbatch._src.neighbors.seed_sampler import Sizes, estimate_capacity
from jbatch._src.neighbors.subgraphs import SubgraphSampler, format_hop_key
from jbatch._src.sampling.budget import Budget, check_budget

_HOP_PREFIX_PATTERN = re.compile(r"^hop(0|[1-9]\d*)_")


def _get_axis_by_key(sampler: SubgraphSampler) -> dict[str, Axis]:
    """Returns the axis of each key that a capacity may have."""
    hop_axes = {key: axis for key, (axis, _) in sampler.hop_keys.items()}
    return {axis.name: axis for axis in sampler.axes} | hop_axes


def remove_hop_bounds(lengths: Mapping[str, int]) -> dict[str, int]:
    """Returns the entries of a budget or a capacity that are for whole axes."""
    return {key: length for key, length in lengths.items() if not _HOP_PREFIX_PATTERN.match(key)}


def fit_capacity(sampler: SubgraphSampler, order: SeedOrder) -> dict[str, int]:
    """Returns the capacity that a batch needs, estimated from trial samples."""
    trials = order.make_trial_batches()
    estimates = [estimate_capacity(sampler.measure_sizes, trials)]
    if order.user_sampler is not None:  # Its later epochs, and `predict`, may take any seeds.
        shuffled_trials = replace(order, user_sampler=None, shuffle=True).make_trial_batches()
        estimates.append(estimate_capacity(sampler.measure_sizes, shuffled_trials))
    # A part of a batch excludes fewer links, so it may have more edges than the whole batch.
    if sampler.exclusions and sampler.has_full_first_hop:
        estimates.append(estimate_capacity(sampler.restrict_to_full_hops().measure_sizes, trials))
    if sampler.exclusions and not sampler.is_disjoint and sampler.max_seed_count > 1:
        # A batch that is split across devices has at most half the seeds in each part.
        halves = [
            SeedBatch(ids[len(ids) // 2 :], positions[len(ids) // 2 :], key)
            for ids, positions, key in trials
        ]
        estimates.append(estimate_capacity(replace(sampler, exclusions={}).measure_sizes, halves))
    maxima = {key: max(estimate[key] for estimate in estimates) for key in estimates[0]}
    return constrain_capacity(maxima, sampler)


def constrain_capacity(estimates: Sizes, sampler: SubgraphSampler) -> dict[str, int]:
    """Returns `estimates`, raised to hold the seeds and lowered to what the graph can fill."""
    axis_by_key = _get_axis_by_key(sampler)
    capacity = {
        key: min(estimate, sampler.get_max_size(axis_by_key[key].name))
        for key, estimate in estimates.items()
    }
    for axis_name, node_count in sampler.count_max_seed_nodes().items():
        capacity[axis_name] = max(capacity[axis_name], node_count)
    return _constrain_hop_bounds(capacity, sampler)


def _constrain_hop_bounds(capacity: Sizes, sampler: SubgraphSampler) -> dict[str, int]:
    """Returns `capacity` with bounds that hold the seeds, and that never decrease by hop."""
    constrained = dict(capacity)
    minimum = sampler.count_max_seed_nodes()
    maximum = remove_hop_bounds(capacity)
    for key, (axis, _) in reversed(sampler.hop_keys.items()):
        if key in capacity:
            bound = max(capacity[key], minimum.get(axis.name, 0))
            maximum[axis.name] = min(bound, maximum[axis.name])
            constrained[key] = maximum[axis.name]
    return constrained


def make_budget(
    sampler: SubgraphSampler, capacity: Sizes, given_budget: Budget | None = None
) -> Budget:
    """Returns a budget with at least `capacity`, and the axis lengths of `given_budget`."""
    axis_by_key = _get_axis_by_key(sampler)
    lengths = {key: rows + (not axis_by_key[key].endpoint_axes) for key, rows in capacity.items()}
    if given_budget is not None:
        return Budget(lengths, n_seed=sampler.batch_size, n_graph=given_budget.n_graph)
    slot_count = sampler.count_graphs(sampler.batch_size) + 1
    # `predict` distinguishes outputs per node from those per seed or graph slot by their length.
    for key, length in lengths.items():
        if axis_by_key[key] == sampler.seeds.axis and length == sampler.batch_size:
            lengths[key] += 1
    if sampler.is_disjoint and lengths.get(sampler.seeds.targets[0]) == slot_count:
        lengths[sampler.seeds.targets[0]] += 1
    return Budget(lengths, n_seed=sampler.batch_size, n_graph=slot_count)


def read_budget(budget: Mapping[str, int], sampler: SubgraphSampler) -> Budget:
    """Validates the `budget` option. The bounds of hops that are not sampled are dropped."""
    checked = check_budget(budget)
    axis_names = [axis.name for axis in sampler.axes]
    batch_size = sampler.batch_size
    bounded_axes = {_HOP_PREFIX_PATTERN.sub("", key) for key in checked}
    if bounded_axes - {SEEDS, GRAPHS.name} != set(axis_names) or axis_names - checked.keys():
        raise ValueError(
            f"The budget needs the axes {axis_names} and n_graph, but has {list(checked)}."
        )
    if checked.get(SEEDS, batch_size) != batch_size:
        raise ValueError(
            f"The budget has {SEEDS}={checked[SEEDS]}, but batch_size is {batch_size}."
        )
    if checked.n_graph <= sampler.count_graphs(batch_size):
        raise ValueError(
            f"Each of {batch_size} seeds has its own graph slot, and one is kept for padding, but "
            f"the budget has n_graph={checked.n_graph}. Use n_graph={batch_size + 1}."
        )
    lengths = {key: checked[key] for key in _get_axis_by_key(sampler) if key in checked}
    return Budget(lengths, n_seed=batch_size, n_graph=checked.n_graph)


def compute_capacity(budget: Budget, sampler: SubgraphSampler) -> dict[str, int]:
    """Returns the capacity of `budget`."""
    capacity = {
        key: budget[key] - (not axis.endpoint_axes)
        for key, axis in _get_axis_by_key(sampler).items()
        if key in budget
    }
    for key, row_count in capacity.items():
        if row_count < 0:
            raise ValueError(f"The budget needs {key} >= 1, since one node is kept for padding.")
    return _constrain_hop_bounds(capacity, sampler)


def can_overflow(capacity: Sizes, sampler: SubgraphSampler) -> bool:
    """Returns whether some batch might exceed `capacity`."""
    # The bounds of hop 0 hold the seeds, unless the whole axis does not.
    seed_keys = {format_hop_key(axis.name, 0) for axis in sampler.axes}
    return any(
        capacity[key] < sampler.get_max_size(axis.name)
        for key, axis in _get_axis_by_key(sampler).items()
        if key in capacity and key not in seed_keys
    )


def make_hop_bounds(budget: Budget, sampler: SubgraphSampler) -> HopBounds:
    """Returns the bounds in `budget` as a batch carries them."""
    lengths = tuple(
        (axis.name, hop, budget[key])
        for key, (axis, hop) in sampler.hop_keys.items()
        if key in budget
    )
    return HopBounds(lengths, sampler.is_disjoint)


def check_seeds_fit(capacity: Sizes, sampler: SubgraphSampler) -> None:
    """Raises `ValueError` unless the seed nodes of every possible batch fit in `capacity`."""
    for axis, node_count in sampler.count_max_seed_nodes().items():
        if node_count > capacity[axis]:
            raise ValueError(
                f"The seeds of a batch can have {node_count} nodes, but {axis}="
                f"{capacity[axis] + 1} holds at most {capacity[axis]}. Use {axis} >= "
                f"{node_count + 1}, or a smaller batch_size."
            )


def make_fill_report(
    sampler: SubgraphSampler,
    seed_batches: Iterable[SeedBatch],
    budget: Budget,
    fitted_budget: Budget,
    measure_batch: Callable[[SeedBatch], tuple[dict[str, int], bool]],
) -> Report:
    """Reports how `seed_batches` fill `budget`, compared with `fitted_budget`.

    `measure_batch` samples a batch, and returns its rows by key and whether it was subsampled.
    """
    batch_sizes = []
    subsampled_count = 0
    for seed_batch in seed_batches:
        sizes, is_subsampled = measure_batch(seed_batch)
        seed_count = len(seed_batch.ids)
        sizes |= {SEEDS: seed_count, GRAPHS.name: sampler.count_graphs(seed_count)}
        batch_sizes.append([sizes[key] for key in budget])
        subsampled_count += is_subsampled

    batch_count = len(batch_sizes)
    keys = list(budget)
    real_rows = np.array(batch_sizes, np.int64).reshape(-1, len(keys)).T
    padded_rows = np.array([*budget.values()]).repeat(batch_count).reshape(real_rows.shape)
    has_graph = real_rows[-1] > 0
    fitted_slot_count = sum(remove_hop_bounds(fitted_budget).values())
    saving = max(1 - fitted_slot_count / sum(remove_hop_bounds(budget).values()), 0.0)
    notes = []
    if saving > 0:
        notes.append(f"{fitted_budget} would save {saving:.1%} of the slots.")
    notes.append(f"Batches whose neighbours were subsampled to fit: {subsampled_count:,}.")
    report = Report._from_counts(
        RowCounts(real_rows, padded_rows, (batch_count,)),
        sizes=dict(zip(keys[:-1], real_rows[:, has_graph], strict=False)),
        budgets=[budget],
        skipped=np.zeros(0, np.int64),
        noun="subgraph",
        notes=notes,
    )
    # The sizes are per batch, so the report counts the graphs of a disjoint batch as one.
    report = replace(report, drawn=int(has_graph.sum()))
    return replace(report, fitted=fitted_budget, saving=saving) if saving else report
