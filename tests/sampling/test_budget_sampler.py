"""Budget fitting, and the epochs and saved state of `BudgetSampler`."""

import json
import pickle
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import pytest
from helpers import make_molecule_sizes, pack_next_fit
from saved_loaders import GRAPHS, GRAPHS_WITH_OVERSIZED

from jbatch import Budget, BudgetSampler, pack
from jbatch._src.loader.state import digest_plan
from jbatch._src.sampling.packed_epochs import PackedEpochs

SIZES = make_molecule_sizes(8000)


def make_heavy_tailed_sizes():
    """Returns the sizes of 2,000 graphs, of which 5 and 77 are outliers."""
    sizes = make_molecule_sizes(2000)
    sizes["n_node"][[5, 77]] = (5000, 3000)
    sizes["n_edge"][[5, 77]] = (11000, 7000)
    return sizes


def measure_fill(sizes, budget, **options):
    """Returns the fill ratio of each axis and the batch count of a shuffled epoch."""
    batch_count = len(BudgetSampler(sizes, budget, shuffle=True, **options))
    fill_ratios = [sizes[axis].sum() / budget[axis] / batch_count for axis in sizes]
    return fill_ratios, batch_count


def list_batches(sampler, epoch):
    return [ids.tolist() for ids in sampler.epoch(epoch)]


def collect_id_pairs(plan):
    """Returns every pair of example ids that share a bin."""
    return {pair for ids in plan for pair in combinations(sorted(ids), 2)}


def test_tight_batches_have_statistics_of_random_shuffle():
    budget = Budget.fit(SIZES, batch_size=32)
    sampler = BudgetSampler(SIZES, budget, shuffle=True)
    first_epoch_pairs = collect_id_pairs(sampler.epoch(0))
    second_epoch_pairs = collect_id_pairs(sampler.epoch(1))
    assert len(first_epoch_pairs & second_epoch_pairs) < 0.01 * len(first_epoch_pairs)
    plan = sampler.epoch(0)
    size_ranks = SIZES["n_node"].argsort().argsort()[plan.ids]
    bin_indices = np.arange(len(plan)).repeat(plan.counts)
    assert abs(np.corrcoef(size_ranks, bin_indices)[0, 1]) < 0.05
    in_order_plan = BudgetSampler(SIZES, budget, shuffle=True, packing="in_order").epoch(0)
    assert plan.counts.std() <= 1.5 * in_order_plan.counts[:-1].std()
    assert len(plan) < len(in_order_plan)


def test_epoch_is_determined_by_seed_and_index_and_advances_per_iteration():
    budget = Budget.fit(SIZES, batch_size=32)
    sampler = BudgetSampler(SIZES, budget, shuffle=True, seed=3)
    sampler_copy = pickle.loads(pickle.dumps(sampler))
    assert list(islice(sampler, 1)) == [sampler_copy.epoch(0)[0].tolist()]
    assert len(sampler) == len(sampler_copy.epoch(1))
    assert list(sampler) == list_batches(sampler_copy, 1)
    reseeded_sampler = BudgetSampler(SIZES, budget, shuffle=True, seed=4)
    first_batches = [sampler_copy.epoch(epoch)[0].tolist() for epoch in (0, 1)]
    assert reseeded_sampler.epoch(0)[0].tolist() not in first_batches
    assert sampler.total_steps(3) == sum(len(sampler_copy.epoch(epoch)) for epoch in range(3))


@pytest.mark.parametrize("batch_size", [32, 256])
def test_fit_fills_node_and_edge_axes(batch_size):
    budget = Budget.fit(SIZES, batch_size=batch_size)
    fill_ratios, batch_count = measure_fill(SIZES, budget)
    assert min(fill_ratios) > 0.99
    assert 8000 / batch_count == pytest.approx(batch_size, rel=0.03)
    graph_counts = BudgetSampler(SIZES, budget, shuffle=True).epoch(0).counts
    assert (graph_counts == budget.n_graph - 1).mean() < 0.02


def test_fit_supports_fixed_limit_multiple_of_and_several_splits():
    budget = Budget.fit(SIZES, n_edge=4096)
    assert budget.n_edge == 4096
    fill_ratios, _ = measure_fill(SIZES, budget)
    assert min(fill_ratios) > 0.98
    budget = Budget.fit(SIZES, batch_size=32, multiple_of=128)
    assert all(length % 128 == 0 for length in budget.values())
    fill_ratios, _ = measure_fill(SIZES, budget)
    assert min(fill_ratios) > 0.95
    test_split_sizes = {"n_node": [900, 3], "n_edge": [10, 3]}
    assert Budget.fit([SIZES, test_split_sizes], batch_size=32).n_node > 900


def test_fit_warns_about_oversized_graphs_unless_skipped():
    sizes = make_heavy_tailed_sizes()
    with pytest.warns(UserWarning, match=r"holds (\d+\.\d) graphs a batch") as recorded_warnings:
        budget = Budget.fit(sizes, batch_size=32)
    fill_ratios, batch_count = measure_fill(sizes, budget)
    assert f"{2000 / batch_count:.1f}" in str(recorded_warnings[0].message)
    assert min(fill_ratios) > 0.97
    budget = Budget.fit(sizes, batch_size=32, oversize="skip")
    sampler = BudgetSampler(sizes, budget, shuffle=True, oversize="skip")
    assert sampler.skipped.tolist() == [5, 77]
    assert sorted(sampler.epoch(0).ids) == sorted(set(range(2000)) - {5, 77})
    assert 1998 / len(sampler) == pytest.approx(32, rel=0.03)


def test_oversize_separate_shuffles_second_shape():
    sizes = make_heavy_tailed_sizes()
    budget = Budget.fit(sizes, batch_size=32, oversize="separate", multiple_of=128)
    sampler = BudgetSampler(sizes, budget, shuffle=True, oversize="separate")
    assert (sampler.budgets[1].n_node, sampler.budgets[1].n_edge) == (5120, 11008)
    plans = [sampler.epoch(epoch) for epoch in range(4)]
    assert len({tuple(plan.shapes.nonzero()[0]) for plan in plans}) == 4
    node_limits = np.array([budget.n_node, 5120])
    for plan in plans:
        assert sorted(plan.ids) == list(range(2000))
        assert (plan.totals(sizes["n_node"]) < node_limits[plan.shapes]).all()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_exact_yields_constant_graph_count(packing, shuffle):
    sizes = make_molecule_sizes(1000)
    budget = Budget.fit(sizes, batch_size=16, exact=True, packing=packing)
    sampler = BudgetSampler(sizes, budget, shuffle=shuffle, packing=packing, exact=True)
    for plan in map(sampler.epoch, range(3)):
        assert plan.counts.tolist() == [16] * 62 + [8]
        assert sorted(plan.ids) == list(range(1000))
        assert plan.totals(sizes["n_node"]).max() < budget.n_node
        assert plan.totals(sizes["n_edge"]).max() <= budget.n_edge
    assert packing == "in_order" or sizes["n_node"].sum() / budget.n_node / 63 > 0.95
    small_budget = Budget(budget, n_node=300)
    with pytest.raises(ValueError, match="too small for exactly 16"):
        BudgetSampler(sizes, small_budget, shuffle=shuffle, packing=packing, exact=True)


@pytest.mark.parametrize("node_counts", [[], [0, 0], [7]])
@pytest.mark.parametrize("options", [{}, {"exact": True}, {"oversize": "skip"}])
def test_fit_accepts_empty_and_minimal_datasets(node_counts, options):
    sizes = {"n_node": node_counts, "n_edge": [0] * len(node_counts)}
    budget = Budget.fit(sizes, batch_size=4, **options)
    sampler = BudgetSampler(sizes, budget, shuffle=True, **options)
    assert len(sampler) == bool(node_counts)


@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_exact_fit_accounts_for_outliers_within_budget(packing):
    sizes = {"n_node": np.random.default_rng(0).pareto(1.5, 500).astype(int) + 1}
    options = {"exact": True, "oversize": "skip", "packing": packing}
    budget = Budget.fit(sizes, batch_size=4, **options)
    sampler = BudgetSampler(sizes, budget, shuffle=True, **options)
    assert set(sampler.epoch(0).counts[:-1]) == {4}


def test_oversized_graph_raises_before_first_step():
    sizes = {"n_node": [2, 3, 8, 1], "n_edge": [0] * 4}
    with pytest.raises(ValueError, match="Graph 2 has 8 nodes, but n_node=8 holds at most 7"):
        BudgetSampler(sizes, Budget(n_node=8, n_edge=1, n_graph=4))
    with pytest.raises(ValueError, match="Graph 2 has 8 nodes"):
        Budget.fit(sizes, n_node=8)


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda: Budget(n_node=4, n_edge=4, n_graph=1), ValueError, "n_graph must be at least 2"),
        (lambda: Budget(n_node=0, n_edge=4, n_graph=2), ValueError, "n_node must be at least 1"),
        (lambda: Budget(n_node=2**31, n_edge=4, n_graph=2), ValueError, "beyond int32"),
        (lambda: Budget(n_node=4.0, n_edge=4, n_graph=2), TypeError, "must be an integer"),
        (lambda: Budget.fit(SIZES), ValueError, "either batch_size or one fixed limit"),
        (lambda: Budget.fit(SIZES, n_edges=9), TypeError, "can be fixed"),
        (lambda: Budget.fit({"n_node": [1], "n_edge": []}, batch_size=1), ValueError, "one entry"),
        (lambda: BudgetSampler(SIZES, Budget(n_node=999, n_graph=2)), ValueError, "has the axes"),
        (lambda: BudgetSampler(SIZES, 32), TypeError, "use Budget.fit"),
    ],
)
def test_invalid_budget_raises(invalid_call, error_type, message):
    with pytest.raises(error_type, match=message):
        invalid_call()


@pytest.mark.parametrize("oversize", ["skip", "separate"])
@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_batch_count_per_shape_is_constant_across_epochs_and_seeds(packing, oversize):
    sizes = make_molecule_sizes(300)
    budget = Budget(n_node=50, n_edge=110, n_graph=9)
    distinct_batch_counts = set()
    for seed in range(3):
        sampler = BudgetSampler(
            sizes, budget, shuffle=True, seed=seed, packing=packing, oversize=oversize
        )
        assert sampler.total_steps(10**9) == 10**9 * len(sampler)
        for plan in map(sampler.epoch, range(8)):
            shape_indices = np.zeros(len(plan), int) if plan.shapes is None else plan.shapes
            distinct_batch_counts.add((len(sampler), *np.bincount(shape_indices)))
            assert sorted([*plan.ids, *sampler.skipped]) == list(range(300))
            assert plan.counts.min() > 0
            for axis, reserved_rows in (("n_node", 1), ("n_edge", 0)):
                limits = np.array([shape_budget[axis] for shape_budget in sampler.budgets])
                capacities = limits - reserved_rows
                assert (plan.totals(sizes[axis]) <= capacities[shape_indices]).all()
    ((batch_count, *batch_counts_by_shape),) = distinct_batch_counts
    assert batch_count == sum(batch_counts_by_shape)


def test_shuffled_in_order_epoch_is_next_fit_with_few_extra_splits():
    budget = Budget(n_node=201, n_edge=430, n_graph=33)
    plan = BudgetSampler(SIZES, budget, shuffle=True, packing="in_order").epoch(1)
    shuffled_sizes = np.stack(list(SIZES.values()), axis=1)[plan.ids]
    next_fit_bins = pack_next_fit(shuffled_sizes, [200, 430])
    assert {indices[0] for indices in next_fit_bins} <= set(plan.offsets)
    assert len(plan) < 1.01 * len(next_fit_bins)


def test_epoch_length_is_constant_when_every_shuffle_needs_extra_bins():
    # Nearly every permutation of these sizes needs more than the optimal 12 bins.
    sizes = np.array([[2] * 12 + [1] * 12])
    epochs = PackedEpochs(sizes, np.array([3]), 9, packing="in_order", shuffle=True, seed=1)
    (binner,) = epochs._binners
    binner._reference_plan = pack(sizes[0], 3)
    binner.bin_count = 12
    plans = [epochs.epoch(epoch) for epoch in range(3)]
    for plan in plans:
        assert plan.totals(sizes[0]).tolist() == [3] * 12
        assert sorted(plan.ids) == list(range(24))
    assert len({frozenset(map(frozenset, plan)) for plan in plans}) == 3


@pytest.mark.parametrize(
    ("graph_count", "batch_size"), [(1000, 8), (1000, 32), (40_000, 32), (600_000, 32)]
)
def test_tight_epochs_are_within_half_percent_of_lower_bound(graph_count, batch_size):
    sizes = np.stack(list(make_molecule_sizes(graph_count).values()))
    capacity = (sizes.mean(axis=1) * batch_size).astype(int)
    epochs = PackedEpochs(sizes, capacity, 2 * batch_size, packing="tight", shuffle=True, seed=1)
    lower_bound = (sizes.sum(axis=1) / capacity).max()
    assert len(epochs.epoch(0)) == epochs.bin_count <= 1.005 * lower_bound + 1


def test_plans_and_fitted_budgets_match_v1_states():
    states_path = Path(__file__).parents[1] / "formats/states-1.json"
    samples = [
        sample
        for sample in json.loads(states_path.read_text())
        if sample["loader"].startswith("graphs") and "lazy" not in sample["loader"]
    ]
    assert samples
    for sample in samples:
        state = sample["state"]
        options = state["order"]
        graphs = GRAPHS if options["oversize"] == "error" else GRAPHS_WITH_OVERSIZED
        sizes = {
            "n_node": [graph["n_node"] for graph in graphs],
            "n_edge": [len(graph["senders"]) for graph in graphs],
        }
        sampler = BudgetSampler(sizes, state["budget"], **options)
        assert digest_plan(sampler._epochs.get_v1_plan(state["epoch"])) == state["plan"]
        if "fitted" in sample["loader"]:
            assert Budget.fit(sizes, batch_size=5, packing=options["packing"]) == state["budget"]


def make_heterogeneous_sizes(type_count, density):
    """Returns node and edge counts per type for 640 graphs, nonzero with probability `density`."""
    rng = np.random.default_rng(0)
    shape = (2 * type_count, 640)
    sizes = rng.integers(1, 9, shape) * (rng.random(shape) < density)
    return {
        f"n_{'edge' if index % 2 else 'node'}.{index // 2}": axis_sizes
        for index, axis_sizes in enumerate(sizes)
    }


@pytest.mark.parametrize("packing", ["tight", "in_order"])
@pytest.mark.parametrize("density", [0.05, 1])
def test_fit_matches_mean_batch_size_with_hundreds_of_axes(density, packing):
    sizes = make_heterogeneous_sizes(100, density)
    budget = Budget.fit(sizes, batch_size=16, packing=packing)
    sampler = BudgetSampler(sizes, budget, shuffle=True, packing=packing)
    assert 640 / len(sampler) == pytest.approx(16, rel=0.1)
    plan = sampler.epoch(1)
    assert sorted(plan.ids) == list(range(640))
    assert plan.counts.max() < budget.n_graph
    for axis, axis_sizes in sizes.items():
        reserved_rows = 1 if "node" in axis else 0
        assert plan.totals(axis_sizes).max() <= budget[axis] - reserved_rows


def test_fit_warns_when_rare_types_change_mean_batch_size():
    sizes = make_heterogeneous_sizes(100, 0.004)
    with pytest.warns(UserWarning, match="not batch_size=4") as recorded_warnings:
        budget = Budget.fit(sizes, batch_size=4)
    mean_batch_size = 640 / len(BudgetSampler(sizes, budget, shuffle=True))
    assert f"{mean_batch_size:.1f}" in str(recorded_warnings[0].message)


def make_small_sampler(seed=0):
    budget = Budget(n_node=200, n_edge=420, n_graph=17)
    return BudgetSampler(make_molecule_sizes(40), budget, shuffle=True, seed=seed)


def test_set_epoch_applies_to_next_iteration_even_after_iter():
    sampler = make_small_sampler()
    iterator = iter(sampler)
    sampler.sampler.set_epoch(np.int64(2))
    assert [list(iterator), list(sampler)] == [list_batches(sampler, 2), list_batches(sampler, 3)]
    next(iter(sampler))
    sampler.set_epoch(4)
    assert list(sampler) == list_batches(sampler, 4)


def test_sampler_resumes_after_any_batch():
    for requested_count in range(len(make_small_sampler()) + 2):
        sampler = make_small_sampler()
        resumed_sampler = make_small_sampler()
        list(sampler)
        list(islice(sampler, requested_count))
        resumed_sampler.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        assert resumed_sampler.state_dict() == sampler.state_dict()
        is_exhausted = requested_count > len(sampler)
        epoch = 2 if is_exhausted else 1
        consumed_count = 0 if is_exhausted else requested_count
        iter(resumed_sampler)  # A DataLoader with workers creates an iterator and discards it.
        resumed_sampler.set_epoch(epoch)
        remaining_batches = list(resumed_sampler)
        next_epoch_batches = list(resumed_sampler)
        assert remaining_batches == list_batches(resumed_sampler, epoch)[consumed_count:]
        assert next_epoch_batches == list_batches(resumed_sampler, epoch + 1)


def test_load_state_dict_rejects_corrupt_or_incompatible_state():
    sampler = make_small_sampler()
    next(iter(sampler))
    state = sampler.state_dict()
    for key in state:
        for invalid_value in (None, -1, 2**40, 1.0, "1", True, [1]):
            with pytest.raises(ValueError, match=f"corrupt.*{key}="):
                sampler.load_state_dict({**state, key: invalid_value})
    with pytest.raises(ValueError, match="not a state"):
        sampler.load_state_dict(json.dumps(state))
    with pytest.raises(ValueError, match="saved with other sizes, options"):
        make_small_sampler(seed=1).load_state_dict(state)
