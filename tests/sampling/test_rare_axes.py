"""Budgets for datasets in which most graphs have no rows on some axis."""

import numpy as np
import pytest

from jbatch import Budget, BudgetSampler, GraphLoader


def make_sizes(rare_count, rare_size, rare_axis="n_node.metal"):
    """Returns the sizes of 2,000 graphs, of which the last `rare_count` have rare rows."""
    atom_counts = np.random.default_rng(0).integers(10, 30, 2000)
    rare_sizes = np.where(np.arange(2000) >= 2000 - rare_count, rare_size, 0)
    return {"n_node.atom": atom_counts, "n_edge.bond": 2 * atom_counts, rare_axis: rare_sizes}


def compute_fill(sizes, sampler):
    slot_count = len(sampler) * sum(sampler.budget[axis] for axis in sizes)
    return sum(map(np.sum, sizes.values())) / slot_count


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("oversize", ["error", "skip", "separate"])
@pytest.mark.parametrize(
    ("rare_count", "rare_size", "rare_axis", "min_fill"),
    [(20, 3, "n_node.metal", 0.9), (80, 3, "n_edge.binds", 0.9), (30, 60, "n_ring", 0.7)],
)
def test_graphs_with_rare_rows_share_regular_batches(
    rare_count, rare_size, rare_axis, min_fill, oversize, shuffle
):
    sizes = make_sizes(rare_count, rare_size, rare_axis)
    packing = "tight" if shuffle else "in_order"
    budget = Budget.fit(sizes, batch_size=32, oversize=oversize, packing=packing)
    sampler = BudgetSampler(sizes, budget, oversize=oversize, shuffle=shuffle)
    assert sampler.budgets == (budget,)
    assert budget.n_graph < 50
    assert sorted(sampler.epoch(0).ids) == list(range(2000))
    assert 2000 / len(sampler) == pytest.approx(32, rel=0.1)
    assert compute_fill(sizes, sampler) > min_fill


def test_fixed_length_fit_holds_adjacent_graphs_with_rare_rows():
    sizes = make_sizes(20, 3)
    budget = Budget.fit(sizes, packing="in_order", **{"n_edge.bond": 1280})
    assert compute_fill(sizes, BudgetSampler(sizes, budget)) > 0.9


@pytest.mark.parametrize("exact", [False, True])
def test_only_graph_larger_than_whole_batch_is_skipped(exact):
    sizes = make_sizes(20, 3)
    sizes["n_node.metal"][7] = 5000
    budget = Budget.fit(sizes, batch_size=32, oversize="skip", exact=exact)
    assert BudgetSampler(sizes, budget, oversize="skip").skipped.tolist() == [7]


def test_loader_skips_no_graph_with_rare_node_type():
    no_edges = {("metal", "binds", "atom"): np.zeros(0, int)}
    sizes = make_sizes(20, 3)
    graphs = [
        {"n_node": {"atom": atoms, "metal": metals}, "senders": no_edges, "receivers": no_edges}
        for atoms, metals in zip(sizes["n_node.atom"], sizes["n_node.metal"], strict=True)
    ]
    loader = GraphLoader(graphs, batch_size=32, oversize="skip")
    assert not len(loader.skipped)
    assert (
        np.concatenate([np.hstack(list(batch.node_mask.values())) for batch in loader]).mean() > 0.9
    )
