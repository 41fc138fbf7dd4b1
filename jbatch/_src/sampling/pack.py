"""`pack`: bin packing of plain arrays of sizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jbatch._src.core.validation import (
    Packing,
    check_choice,
    check_integer,
    check_seed,
    make_epoch_generator,
)
from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.sizes import check_sizes


def pack(sizes: Any, capacity: Any, *, packing: Packing = "tight", seed: int = 0) -> Plan:
    """Packs examples into bins that hold `capacity` on every axis.

    Args:
        sizes: `int[G]`, or `int[G, D]` for `D` axes. A column of ones limits the count.
        capacity: An integer, or `int[D]`. All of it is usable: none is reserved for padding.
        packing: `"tight"` returns random bins, never more than `"in_order"`, which keeps
            the input order and ignores `seed`.
        seed: The random seed of tight packing.

    Returns:
        A plan that holds each of `0..G-1` once.

    Examples:
        >>> sizes = [4, 3, 3, 5, 6, 2]
        >>> [ids.tolist() for ids in jbatch.pack(sizes, 10, packing="in_order")]
        [[0, 1, 2], [3], [4, 5]]
        >>> len(jbatch.pack([6, 6, 4, 4], 10))
        2
    """
    check_choice("packing", packing, "tight", "in_order")
    if isinstance(sizes, Mapping) or isinstance(capacity, Mapping):
        raise TypeError("pack takes arrays. For store.sizes and a Budget, use BudgetSampler.")
    capacity_values = np.ravel(np.asarray(capacity, object))
    capacities = np.array([check_integer("capacity", value) for value in capacity_values])
    axis_count = len(capacities)
    table = check_sizes("sizes", sizes)
    if table.ndim == 1:
        table = table.reshape(len(table), 1 if len(table) else axis_count)
    if table.ndim != 2 or table.shape[1] != axis_count or not axis_count:
        raise ValueError(
            f"sizes must be int[G] or int[G, D], with a capacity for each of the D axes, "
            f"but got shape {np.shape(sizes)} and {axis_count} capacities."
        )
    table = np.array(table.T, np.int64, order="C")
    max_sizes = table.max(axis=1, initial=0)
    if (max_sizes > capacities).any():
        axis = (max_sizes > capacities).argmax()
        index = (table[axis] > capacities[axis]).argmax()
        raise ValueError(
            f"Example {index} has size {table[axis, index]} on axis {axis}, above the capacity "
            f"of {capacities[axis]}. Use a capacity of at least {max_sizes[axis]}, or remove it."
        )
    # An axis on which all examples have the same size only limits the number of examples per bin.
    min_sizes = table.min(axis=1, initial=max_sizes.max())
    is_constant = (min_sizes == max_sizes) & (max_sizes > 0)
    count_limits = capacities[is_constant] // max_sizes[is_constant]
    max_examples = int(count_limits.min(initial=table.shape[1]))
    variable_sizes = table[~is_constant] if is_constant.any() else table
    packer = Packer(variable_sizes, capacities[~is_constant], max_examples)
    rng = make_epoch_generator(check_seed(seed), 0)
    return packer.make_plan(packing, False, rng)
