"""The budgets of a `GraphLoader`: for zipped stores, and with headroom."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jbatch._src.columns.columns import ReservedSizes
from jbatch._src.loader.size_validation import add_headroom, subtract_headroom
from jbatch._src.sampling.buckets import check_budgets
from jbatch._src.sampling.budget import Budget, check_budget
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable

Sizes = Mapping[str, np.ndarray]


def format_zipped_axis(axis: str, store_index: int) -> str:
    """Returns the name of an axis of one of several zipped stores."""
    return f"{axis}[{store_index}]"


def zip_sizes(sizes_by_store: Sequence[Sizes]) -> Sizes:
    """Returns the sizes of zipped stores as those of one dataset with all their axes."""
    if len(sizes_by_store) == 1:
        return sizes_by_store[0]
    zipped_sizes = {}
    for store_index, sizes in enumerate(sizes_by_store):
        reserved = SizeTable.from_mapping(sizes).reserved
        for (axis, counts), is_reserved in zip(sizes.items(), reserved, strict=True):
            name = format_zipped_axis(axis, store_index)
            zipped_sizes[name] = counts.view(ReservedSizes) if is_reserved else counts
    return zipped_sizes


def zip_budgets(budget: Any, store_count: int) -> tuple[Budget, ...]:
    """Returns each shape's budget for `zip_sizes`, from a loader's `budget` or `budgets`."""
    if store_count == 1:
        return check_budgets(budget)
    is_nested = isinstance(budget, list | tuple) and budget and isinstance(budget[0], list | tuple)
    shapes = budget if is_nested else [budget]
    return check_budgets([_zip_shape(shape, store_count) for shape in shapes])


def _get_shared_lengths(budget: Budget) -> dict[str, int]:
    """Returns the entries that are equal for all zipped stores."""
    return {name: budget[name] for name in (MAX_NODES, "n_graph") if name in budget}


def _zip_shape(shape: Budget | Sequence[Budget], store_count: int) -> Budget:
    """Returns the budget for `zip_sizes`, from one budget for all stores or one for each."""
    entries = shape if isinstance(shape, list | tuple) else [shape] * store_count
    budgets = list(map(check_budget, entries))
    shared_lengths = list(map(_get_shared_lengths, budgets))
    if len(budgets) != store_count or shared_lengths.count(shared_lengths[0]) != store_count:
        raise ValueError(
            f"{store_count} stores need one budget, or one each with the same n_graph and "
            f"{MAX_NODES}."
        )
    lengths = {
        format_zipped_axis(axis, store_index): length
        for store_index, budget in enumerate(budgets)
        for axis, length in budget.items()
        if axis not in shared_lengths[0]
    }
    return Budget(lengths | shared_lengths[0])


def unzip_budget(budget: Budget, sizes_by_store: Sequence[Sizes]) -> tuple[Budget, ...]:
    """Returns each store's part of a budget for `zip_sizes`."""
    if len(sizes_by_store) == 1:
        return (budget,)
    return tuple(
        Budget(
            {axis: budget[format_zipped_axis(axis, store_index)] for axis in sizes}
            | _get_shared_lengths(budget)
        )
        for store_index, sizes in enumerate(sizes_by_store)
    )


def _replace_capacity(budget: Budget, table: SizeTable, capacity: np.ndarray) -> Budget:
    lengths = (capacity + table.reserved).tolist()
    return Budget({**budget, **dict(zip(table.axes, lengths, strict=True))})


def add_budget_headroom(budget: Budget, sizes: Sizes, headroom: float) -> Budget:
    """Returns the budget that equals `budget` once the fraction `headroom` is subtracted."""
    if not headroom:
        return budget
    table = SizeTable.from_mapping(sizes)
    if MAX_NODES in budget:
        budget = Budget(budget, max_nodes=int(add_headroom(budget[MAX_NODES], headroom)))
    return _replace_capacity(budget, table, add_headroom(table.get_capacity(budget), headroom))


def subtract_budget_headroom(
    budgets: Sequence[Budget], sizes: Sizes, headroom: float
) -> tuple[Sizes, list[Budget]]:
    """Returns the sizes and the budgets to plan with, so that `headroom` stays free."""
    if not headroom:
        return sizes, list(budgets)
    table = SizeTable.from_mapping(sizes)
    largest_budget = budgets[-1]
    capacity = table.get_capacity(largest_budget)
    is_too_wide = table.count_nodes() > largest_budget.get(MAX_NODES, np.inf)
    # A graph that fits the budget only without headroom gets a batch to itself.
    clipped_sizes = {}
    for (axis, counts), max_count in zip(sizes.items(), capacity, strict=True):
        clipped_counts = counts.clip(0, subtract_headroom(max_count, headroom))
        is_oversized = (counts > max_count) | is_too_wide
        clipped_sizes[axis] = np.where(is_oversized, counts, clipped_counts).view(type(counts))
    reduced_budgets: list[Budget] = []
    for budget in budgets:
        # A graph near the width of its bucket moves to the next one, if there is one.
        if MAX_NODES in budget and len(reduced_budgets) < len(budgets) - 1:
            budget = Budget(budget, max_nodes=int(subtract_headroom(budget[MAX_NODES], headroom)))
        reduced_capacity = subtract_headroom(table.get_capacity(budget), headroom)
        reduced_budgets.append(_replace_capacity(budget, table, reduced_capacity))
    return clipped_sizes, reduced_budgets
