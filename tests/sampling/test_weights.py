"""Weighted sampling, `epoch_size` and `balanced_weights`."""

import pickle
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import make_molecule_sizes

from jbatch import Budget, BudgetSampler, SequenceLoader, balanced_weights
from jbatch._src.core.validation import make_epoch_generator, make_epoch_order
from jbatch._src.sampling.packed_epochs import PackedEpochs
from jbatch._src.sampling.systematic import SystematicSampler


def make_skewed_weights(example_count, seed=0):
    """Returns log-normal weights, about 10% of which are zero."""
    rng = np.random.default_rng(seed)
    return rng.lognormal(0, 1, example_count) * (rng.random(example_count) < 0.9)


def assert_counts_match_weights(ids, weights, epoch_size):
    """Asserts that each example occurs its expected number of times, rounded up or down."""
    actual_counts = np.bincount(ids, minlength=len(weights))
    expected_counts = weights / weights.sum() * epoch_size
    assert len(ids) == epoch_size
    assert (abs(actual_counts - expected_counts) < 1 - 1e-9).all()


def assert_within_budgets(plan, sizes, budgets):
    shape_indices = np.zeros(len(plan), int) if plan.shapes is None else plan.shapes
    for ids, shape_index in zip(plan, shape_indices, strict=True):
        budget = budgets[shape_index]
        assert 0 < len(ids) < budget.n_graph
        assert sizes["n_node"][ids].sum() < budget.n_node
        assert sizes["n_edge"][ids].sum() <= budget.n_edge


@pytest.mark.filterwarnings("ignore:The largest graph forces")
@pytest.mark.parametrize("epoch_size", [None, 37, 1000])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("oversize", ["error", "skip", "separate"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("packing", ["tight", "in_order"])
def test_weighted_epochs_satisfy_sampler_invariants(packing, shuffle, oversize, exact, epoch_size):
    sizes = make_molecule_sizes(200)
    sizes["n_node"][[5, 77]] = (900, 700)
    sizes["n_edge"][[5, 77]] = (1900, 1500)
    weights = make_skewed_weights(200)
    options = {"packing": packing, "oversize": oversize, "exact": exact}
    options |= {"weights": weights, "epoch_size": epoch_size}
    budget = Budget.fit(sizes, batch_size=8, **options)
    sampler = BudgetSampler(sizes, budget, shuffle=shuffle, seed=2, **options)
    effective_weights = weights.copy()
    effective_weights[sampler.skipped] = 0
    plans = [sampler.epoch(epoch) for epoch in range(3)]
    for plan in plans:
        assert len(plan) == len(sampler)
        assert_counts_match_weights(plan.ids, effective_weights, epoch_size or 200)
        assert_within_budgets(plan, sizes, sampler.budgets)
        if exact:
            graph_counts = plan.counts if plan.shapes is None else plan.counts[plan.shapes == 0]
            assert (graph_counts != 8).sum() <= 1
    assert np.array_equal(plans[0].ids, plans[1].ids) != shuffle
    if not shuffle and packing == "in_order" and oversize != "separate":
        assert (np.diff(plans[0].ids) >= 0).all()
    sampler_copy = pickle.loads(pickle.dumps(sampler))
    np.testing.assert_array_equal(sampler_copy.epoch(2).ids, plans[2].ids)
    inference_plan = sampler._epochs.get_inference_plan()
    assert sorted([*inference_plan.ids, *sampler.skipped]) == list(range(200))
    assert_within_budgets(inference_plan, sizes, sampler.budgets)


@pytest.mark.parametrize("is_packed", [False, True])
def test_sampling_is_unbiased_with_rare_large_example(is_packed):
    sizes = make_molecule_sizes(40)
    sizes["n_node"][0] = 195
    weights = make_skewed_weights(40)
    weights[0] = 0.1
    options = {"weights": weights, "epoch_size": 25}
    budget = Budget(n_node=200, n_edge=400, n_graph=20)
    sampler = BudgetSampler(sizes, budget, shuffle=True, packing="in_order", **options)
    index_sampler = SystematicSampler(40, **options)
    epoch_count = 1500
    if is_packed:
        epoch_ids = [sampler.epoch(epoch).ids for epoch in range(epoch_count)]
    else:
        epoch_ids = [
            index_sampler.sample_ids(make_epoch_generator(0, epoch), True)
            for epoch in range(epoch_count)
        ]
    mean_counts = np.bincount(np.hstack(epoch_ids), minlength=40) / epoch_count
    expected_counts = weights / weights.sum() * 25
    fractional_parts = expected_counts % 1
    standard_errors = np.sqrt(fractional_parts * (1 - fractional_parts) / epoch_count)
    assert (abs(mean_counts - expected_counts) <= 4 * standard_errors).all()


def test_epoch_size_without_weights_samples_new_uniform_subsets():
    sizes = make_molecule_sizes(1000)
    budget = Budget.fit(sizes, batch_size=10, epoch_size=100)
    sampler = BudgetSampler(sizes, budget, shuffle=True, epoch_size=100)
    assert (sampler.weights, sampler.epoch_size, len(sampler)) == (None, 100, 10)
    subsets = [set(sampler.epoch(epoch).ids) for epoch in range(30)]
    assert {len(subset) for subset in subsets} == {100}
    overlap_sizes = [
        len(subset & earlier_subset)
        for epoch, subset in enumerate(subsets)
        for earlier_subset in subsets[:epoch]
    ]
    assert max(overlap_sizes) < 30


def count_duplicate_pairs(bins):
    """Returns the number of ordered pairs of equal ids that share a bin."""
    return sum(count * (count - 1) for ids in bins for count in Counter(ids.tolist()).values())


@pytest.mark.parametrize(("axis_count", "batch_size"), [(2, 32), (2, 4), (1, 3)])
def test_duplicates_share_batch_no_more_than_in_random_shuffle(axis_count, batch_size):
    rng = np.random.default_rng(0)
    sizes = rng.integers(100, 300, (axis_count, 1000))
    weights = balanced_weights(np.arange(1000) < 30)
    epochs = PackedEpochs(
        sizes,
        np.full(axis_count, 200 * batch_size),
        99,
        packing="tight",
        shuffle=True,
        seed=1,
        weights=weights,
    )
    plans = [epochs.epoch(epoch) for epoch in range(10)]
    shuffled_plans = [np.split(rng.permutation(plan.ids), plan.offsets[1:-1]) for plan in plans]
    baseline_count = sum(map(count_duplicate_pairs, shuffled_plans))
    assert sum(map(count_duplicate_pairs, plans)) < 1.3 * baseline_count


def test_fit_uses_weighted_sizes_and_fits_zero_weight_graphs():
    sizes = make_molecule_sizes(4000)
    weights = balanced_weights(sizes["n_node"] > 45)
    sizes["n_node"][0] = 1000
    weights[0] = 0
    budget = Budget.fit([sizes, make_molecule_sizes(5000)], batch_size=32, weights=weights)
    sampler = BudgetSampler(sizes, budget, shuffle=True, weights=weights)
    assert len(sampler) == 125
    ids = sampler.epoch(1).ids
    assert all(sizes[axis][ids].sum() / budget[axis] / 125 > 0.97 for axis in sizes)
    budget = Budget.fit(sizes, n_edge=4096, weights=weights)
    expected_n_node = 4096 * sizes["n_node"][ids].sum() / sizes["n_edge"][ids].sum()
    assert budget.n_node == pytest.approx(expected_n_node, rel=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_group_counts_are_constant_across_epochs(seed):
    rng = np.random.default_rng(seed)
    weights = make_skewed_weights(30, seed)
    groups = rng.integers(-1, 6, 30)
    epoch_size = int(rng.integers(1, 90))
    index_sampler = SystematicSampler(30, weights, epoch_size, groups=groups)
    epoch_ids = [index_sampler.sample_ids(rng, shuffle) for shuffle in (True, True, True, False)]
    for ids in epoch_ids:
        assert_counts_match_weights(ids, weights * (groups >= 0), epoch_size)
    assert len({tuple(np.bincount(groups[ids], minlength=6)) for ids in epoch_ids}) == 1


def test_low_weight_group_is_sampled():
    index_sampler = SystematicSampler(3, [5.7, 4.2, 0.1], 10, groups=np.arange(3))
    assert 2 in index_sampler.sample_ids(np.random.default_rng(0), True)


@pytest.mark.parametrize("example_count", [0, 7])
@pytest.mark.parametrize("shuffle", [False, True])
def test_unweighted_sampling_matches_epoch_order(shuffle, example_count):
    ids = SystematicSampler(example_count).sample_ids(make_epoch_generator(1, 2), shuffle)
    np.testing.assert_array_equal(ids, make_epoch_order(example_count, shuffle, 1, 2), strict=True)


@pytest.mark.parametrize(
    "weights",
    [
        [2, 0, 1],
        np.array([2, 0, 1], np.uint8),
        torch.tensor([2.0, 0, 1]),
        jnp.array([2, 0, 1], jnp.bfloat16),
        [1.6e308, 0, 0.8e308],
        [2e-310, 0, 1e-310],
    ],
)
def test_weights_accept_any_array_type_and_scale(weights):
    assert SystematicSampler(3, weights).sample_ids(np.random.default_rng(0), False).tolist() == [
        0,
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"weights": [1, -1, 1]}, ValueError, r"weights\[1\] is -1.0"),
        ({"weights": [1, 1, np.nan]}, ValueError, r"weights\[2\] is nan"),
        ({"weights": [np.inf, 1, 1]}, ValueError, r"weights\[0\] is inf"),
        ({"weights": [0, 0, 0]}, ValueError, "all zero"),
        ({"weights": [1, 1]}, ValueError, r"shape \(3,\), not \(2,\)"),
        ({"weights": 1.0}, ValueError, "one number per example"),
        ({"weights": ["1", "2", "3"]}, TypeError, "real numbers"),
        ({"epoch_size": 0}, ValueError, "at least 1"),
        ({"epoch_size": 2.5}, TypeError, "must be an integer"),
        ({"epoch_size": 10**9}, ValueError, "too large to plan"),
    ],
)
def test_invalid_weights_or_epoch_size_raise(options, error_type, message):
    sizes = {"n_node": [1, 2, 3]}
    with pytest.raises(error_type, match=message):
        Budget.fit(sizes, batch_size=2, **options)
    with pytest.raises(error_type, match=message):
        BudgetSampler(sizes, Budget(n_node=9, n_graph=3), **options)


def test_weights_only_on_skipped_graphs_raise():
    with pytest.raises(ValueError, match="nothing to sample"):
        BudgetSampler(
            {"n_node": [1, 9]}, Budget(n_node=5, n_graph=3), oversize="skip", weights=[0, 1]
        )


@pytest.mark.parametrize(
    ("labels", "shares"),
    [
        ([7, 2, 7, 7, 7], [0.8, 0.2]),
        ([7, 2, 7, 7, 7], {7: 1, 2: 4, 5: 0}),
        (["b", "a", "b", "b", "b"], {"b": 1, "a": 4}),
        (np.array(["b", "a", "b", "b", "b"], object), (4, 1)),
        ([True, False, True, True, True], {1: 1, 0: 4}),
        (torch.tensor([[1.0], [0], [1], [1], [1]]), torch.tensor([4, 1])),
        (jnp.array([1, -1, 1, 1, 1]), {-1: 4, 1: 1}),
    ],
)
def test_balanced_weights_match_label_shares(labels, shares):
    np.testing.assert_allclose(balanced_weights(labels), [0.625, 2.5, 0.625, 0.625, 0.625])
    np.testing.assert_allclose(balanced_weights(labels, shares), [0.25, 4, 0.25, 0.25, 0.25])


@pytest.mark.parametrize(
    ("labels", "shares", "message"),
    [
        ([], None, "one label per example"),
        (np.eye(3), None, "one-hot"),
        ([0, np.nan], None, r"labels\[1\] is NaN"),
        ([0, 1], [1, 1, 1], "one number per label"),
        ([0, 1], [1, -1], r"shares\[1\] is -1"),
        ([0, 1], {0: 1}, "is missing the label 1"),
        ([0, 1], {0: 1, 1: 1, 2: 1}, "has the label 2"),
    ],
)
def test_balanced_weights_rejects_invalid_labels_and_shares(labels, shares, message):
    with pytest.raises(ValueError, match=message):
        balanced_weights(labels, shares)


def test_balanced_weights_with_sizes_mix_by_tokens():
    parts = np.repeat([0, 1], [300, 100])
    sizes = np.random.default_rng(0).integers(1, 10, 400) * np.where(parts, 4, 1)
    weights = balanced_weights(parts, shares=[0.7, 0.3], sizes=sizes)
    assert weights.mean() == pytest.approx(1)
    texts = [[part] * size for part, size in zip(parts, sizes, strict=True)]
    loader = SequenceLoader(
        texts, 64, batch_size=8, layout="concatenated", weights=weights, epoch_size=8000
    )
    tokens = np.concatenate([batch.tokens[batch.mask] for batch in loader])
    assert tokens.mean() == pytest.approx(0.3, abs=0.01)


def test_balanced_weights_rejects_invalid_sizes():
    with pytest.raises(ValueError, match="sizes must hold one number per example"):
        balanced_weights([0, 1], sizes=[1])
    with pytest.raises(ValueError, match=r"label 'b' are all zero.*share of 0"):
        balanced_weights(["a", "b"], sizes=[3, 0])
    assert balanced_weights(["a", "b"], [1, 0], sizes=[3, 0]).tolist() == [2, 0]


def test_fit_does_not_skip_outliers_that_have_all_weight():
    sizes = {"n_node": [90, 2] + [2] * 98, "n_edge": [2, 90] + [2] * 98}
    with pytest.warns(UserWarning, match="largest graph forces"):
        budget = Budget.fit(sizes, batch_size=1, oversize="skip", weights=[1, 1] + [0] * 98)
    assert min(budget.n_node - 1, budget.n_edge) >= 90
