"""The report of a `GraphLoader`, which also estimates what a fitted budget would save."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jbatch._src.loader.report import Report, RowCounts, count_rows
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.budget_sampler import BudgetSampler
from jbatch._src.sampling.schedule import Schedule, StepShape
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable

# A smaller saving is within the variation between epochs.
_MIN_SAVING = 0.01


def make_graph_report(
    sampler: BudgetSampler,
    schedule: Schedule,
    sizes: Mapping[str, np.ndarray],
    budgets: Sequence[Budget],
) -> Report:
    """Returns the report on one epoch of graphs.

    Args:
        sampler: The loader's sampler, for its options and the sizes that it planned with.
        schedule: The steps of the epoch.
        sizes: The actual sizes of the graphs, by axis.
        budgets: The padded lengths of each shape, headroom included.
    """
    axes = (*sampler.table.axes, "n_graph")
    counts = _count_graph_rows(schedule, SizeTable.from_mapping(sizes).values, budgets, axes)
    report = Report._from_counts(
        counts,
        sizes=sizes,
        budgets=budgets,
        skipped=sampler.skipped,
        noun="graph",
        axes=axes,
        reserved=np.append(sampler.table.reserved, 1)[:, None],
        notes=[f"A fitted budget would save under {_MIN_SAVING:.0%} of the slots."],
    )
    if MAX_NODES in budgets[0]:
        pair_slots = [budget.n_graph * budget[MAX_NODES] ** 2 for budget in budgets]
        pair_count = (sampler.table.count_nodes()[schedule.plan.ids] ** 2).sum()
        pair_fill = float(pair_count / max(np.dot(counts.batches, pair_slots), 1))
        note = f"{pair_fill:.1%} of the pairs of nodes are real."
        return replace(report, notes=(note,), pair_fill=pair_fill)
    if not counts.slots[:-1].any():
        return report
    fitted_budget, saving = _fit_budget(sampler, sizes, schedule.step_shapes[0], counts)
    if saving < _MIN_SAVING:
        return report
    note = f"{fitted_budget} with tight packing would save {saving:.1%} of the slots."
    return replace(report, notes=(note,), fitted=fitted_budget, saving=saving)


def _count_graph_rows(
    schedule: Schedule, sizes: np.ndarray, budgets: Sequence[Budget], axes: Sequence[str]
) -> RowCounts:
    lengths = [{axis: budget[axis] for axis in axes} for budget in budgets]
    return count_rows(schedule, sizes, lengths)


def _fit_budget(
    sampler: BudgetSampler,
    sizes: Mapping[str, np.ndarray],
    step_shape: StepShape,
    counts: RowCounts,
) -> tuple[Budget, float]:
    """Returns a budget fitted to the same mean batch size, and the fraction of slots it saves."""
    # Graphs that are skipped now need no capacity, and the fitted budget must skip no others.
    is_kept = np.ones(sampler.table.values.shape[1], bool)
    is_kept[sampler.skipped] = False
    kept_sizes = {axis: axis_sizes[is_kept] for axis, axis_sizes in sizes.items()}
    graph_counts = counts.real[-1][counts.real[-1] > 0]
    batch_size = graph_counts.max() if sampler.exact else round(graph_counts.mean())
    oversize = "separate" if sampler.oversize == "separate" else "error"
    options: dict[str, Any] = {"packing": "tight", "oversize": oversize, "exact": sampler.exact}
    with warnings.catch_warnings(action="ignore"):
        budget = Budget.fit(kept_sizes, batch_size=batch_size, **options)
    fitted_sampler = BudgetSampler(kept_sizes, budget, shuffle=True, **options)
    budgets = fitted_sampler.budgets
    schedule = Schedule(fitted_sampler.epoch(0), [step_shape] * len(budgets), [0] * len(budgets))
    axes = (*sampler.table.axes, "n_graph")
    slots = _count_graph_rows(schedule, fitted_sampler.table.values, budgets, axes).slots
    return budget, float(1 - slots[:-1].sum() / counts.slots[:-1].sum())
