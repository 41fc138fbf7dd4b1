"""Validity and bin counts of `jbatch.pack`."""

import numpy as np
import pytest
from helpers import make_molecule_sizes, pack_next_fit

from jbatch import pack


def make_packing_problem(seed):
    """Returns `int[examples, axes]` sizes and an `int[axes]` capacity that fits every example."""
    rng = np.random.default_rng(seed)
    example_count = rng.choice([1, 2, 9, 60, 700])
    axis_count = rng.integers(1, 5)
    shape = (example_count, axis_count)
    size_distributions = [
        rng.integers(0, 30, shape),
        rng.pareto(1.2, shape).astype(int),
        rng.integers(30, 45, shape),
        rng.integers(1, 100, shape),
    ]
    sizes = size_distributions[seed % 4]
    if seed % 3 == 0:
        sizes[:, -1] = 1
    capacity = sizes.max(axis=0).clip(1) * rng.choice([1, 1.5, 3, 20], axis_count)
    return sizes, capacity.astype(int)


@pytest.mark.parametrize("seed", range(60))
def test_packings_are_valid_and_tight_never_uses_more_bins(seed):
    sizes, capacity = make_packing_problem(seed)
    in_order_plan = pack(sizes, capacity, packing="in_order", seed=seed)
    assert [ids.tolist() for ids in in_order_plan] == pack_next_fit(sizes, capacity)
    tight_plan = pack(sizes, capacity, seed=seed)
    assert sorted(np.concatenate(list(tight_plan))) == list(range(len(sizes)))
    assert all(len(ids) and (sizes[ids].sum(axis=0) <= capacity).all() for ids in tight_plan)
    assert len(tight_plan) <= len(in_order_plan)
    np.testing.assert_array_equal(tight_plan.ids, pack(sizes, capacity, seed=seed).ids)


@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_bin_count_is_exact_for_edge_cases(packing):
    assert len(pack([2, 2, 2], 4, packing=packing)) == 2
    assert len(pack([], 4, packing=packing)) == len(pack([], [4, 4], packing=packing)) == 0
    assert len(pack([0, 0, 0], 1, packing=packing)) == 1
    assert len(pack([2**31 - 1] * 2 + [5], 2**31 - 1, packing=packing)) == 3


def test_tight_packing_is_optimal_when_input_order_is_optimal():
    rng = np.random.default_rng(0)
    first_sizes = rng.integers(1, 999, (300, 3))
    sizes = np.stack([first_sizes, 1000 - first_sizes], axis=1).reshape(-1, 3)
    assert len(pack(sizes, [1000] * 3)) == 300


@pytest.mark.parametrize("example_count", [3000, 600_000])
@pytest.mark.parametrize("batch_size", [32, 256])
def test_tight_packing_is_within_half_percent_of_lower_bound(example_count, batch_size):
    sizes = np.stack(
        [*make_molecule_sizes(example_count).values(), np.ones(example_count, int)], axis=1
    )
    capacity = (sizes.mean(axis=0) * [batch_size, batch_size, 2 * batch_size]).astype(int)
    plan = pack(sizes, capacity)
    lower_bound = (sizes.sum(axis=0) / capacity).max()
    assert len(plan) <= 1.005 * lower_bound + 1
    assert all(plan.totals(sizes[:, axis]).max() <= capacity[axis] for axis in range(3))
    assert (np.bincount(plan.ids) == 1).all()


def test_single_axis_packing_uses_fewer_bins_than_best_fit_decreasing():
    lengths = np.random.default_rng(0).integers(250, 500, 900)
    free_capacities = []
    for length in sorted(lengths, reverse=True):
        feasible_bins = [index for index, free in enumerate(free_capacities) if free >= length]
        if not feasible_bins:
            free_capacities.append(1000)
        best_bin = min(feasible_bins, key=free_capacities.__getitem__, default=-1)
        free_capacities[best_bin] -= length
    assert len(pack(lengths, 1000)) < len(free_capacities)


def test_plan_supports_list_indexing():
    plan = pack(np.array([3, 3, 3], np.uint8), np.int8(6), packing="in_order")
    assert plan[-1].tolist() == [2]
    with pytest.raises(IndexError, match="Bin 2 is out of range"):
        plan[2]


@pytest.mark.parametrize(
    ("sizes", "capacity", "options", "error_type", "message"),
    [
        ([1, -1], 4, {}, ValueError, "Example 1 has size -1"),
        ([1.5], 4, {}, TypeError, "must be integers"),
        ([1], 0, {}, ValueError, "capacity must be at least 1"),
        ([1], 2.5, {}, TypeError, "capacity must be an integer"),
        ([1], 2**31, {}, ValueError, "beyond int32"),
        ([1, 5], 4, {}, ValueError, "Example 1 has size 5"),
        ([[1, 2]], 4, {}, ValueError, "a capacity for each"),
        ([1], 4, {"packing": "best"}, ValueError, "Unknown packing='best'"),
    ],
)
def test_pack_rejects_invalid_arguments(sizes, capacity, options, error_type, message):
    with pytest.raises(error_type, match=message):
        pack(sizes, capacity, **options)
