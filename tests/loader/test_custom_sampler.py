"""`sampler=`: a user's sampler with validation, devices, resume and prediction."""

import json
from itertools import islice

import jax
import numpy as np
import pytest
from helpers import (
    assert_equal,
    assert_obeys_jraph,
    get_real_ids,
    make_graph,
    make_random_graphs,
    pack_next_fit,
)

import jbatch
from jbatch import Budget, BudgetSampler, GraphLoader, GraphStore

GRAPHS = make_random_graphs(80)
STORE = GraphStore.from_graphs(GRAPHS)
BUDGET = Budget(n_node=24, n_edge=50, n_graph=6)
MESH = jax.sharding.Mesh(jax.devices("cpu"), ("data",))


class Curriculum:
    """Starts with the smallest quarter of the graphs, and adds a quarter in each epoch."""

    def __init__(self, sizes, budget):
        self.sizes = sizes
        self.budget = budget

    def epoch(self, epoch):
        by_size = np.argsort(self.sizes["n_node"], kind="stable")
        ids = by_size[: len(by_size) * (epoch + 1) // 4]
        sizes = {axis: counts[ids] for axis, counts in self.sizes.items()}
        return BudgetSampler(sizes, self.budget, shuffle=True).epoch(epoch).relabel(ids)


class Constant:
    def __init__(self, bins):
        self.bins = bins

    def epoch(self, epoch):
        return self.bins


def make_curriculum_loader(**options):
    return GraphLoader(STORE, BUDGET, sampler=Curriculum(STORE.sizes, BUDGET), **options)


@pytest.mark.parametrize("options", [{}, {"sharding": MESH}, {"stack": 3, "prefetch": 2}])
def test_curriculum_epochs_grow_and_have_correct_len(options):
    loader = make_curriculum_loader(**options)
    by_size = sorted(range(80), key=lambda index: GRAPHS[index].n_node[0])
    step_count = 0
    for epoch in range(5):
        expected_length = len(loader)
        batches = list(loader)
        step_count += len(batches)
        assert len(batches) == expected_length
        assert sorted(get_real_ids(batches)) == sorted(by_size[: 20 * (epoch + 1)])
    assert loader.total_steps(5) == step_count


@pytest.mark.parametrize("options", [{}, {"sharding": MESH}])
def test_curriculum_resumes_at_every_step(options):
    loader = make_curriculum_loader(**options)
    for epoch in range(3):
        for step, _ in enumerate(islice(loader, len(loader) - 1), 1):
            state = json.loads(json.dumps(loader.get_state()))
            expected = list(loader.epoch(epoch))[step:]
            resumed_loader = make_curriculum_loader(**options)
            resumed_loader.set_state(state)
            assert_equal(list(resumed_loader), expected)
            other_devices_loader = make_curriculum_loader(stack=2)
            other_devices_loader.set_state(state)
            assert sorted(get_real_ids(other_devices_loader)) == sorted(get_real_ids(expected))


def test_predict_covers_examples_that_sampler_omits():
    assert make_curriculum_loader().predict(lambda batch: batch.ids).tolist() == list(range(80))


def test_flat_ids_are_packed_by_next_fit():
    order = np.random.default_rng(0).integers(0, 80, 200)
    sizes = [np.array([GRAPHS[index].n_node[0], GRAPHS[index].n_edge[0], 1]) for index in order]
    batches = list(GraphLoader(STORE, BUDGET, sampler=Constant(order)))
    expected = [order[positions].tolist() for positions in pack_next_fit(sizes, [23, 50, 5])]
    assert [get_real_ids([batch]) for batch in batches] == expected
    for batch in batches:
        assert_obeys_jraph(batch, GRAPHS, BUDGET)


def test_bins_are_kept_and_empty_bins_dropped():
    loader = GraphLoader(STORE, BUDGET, sampler=Constant([[3], [], (1, 3)]))
    assert [get_real_ids([batch]) for batch in loader] == [[3], [1, 3]]
    assert loader.report().drawn == 3


def test_budget_sampler_satisfies_protocol():
    sampler = BudgetSampler(STORE.sizes, BUDGET, shuffle=True, seed=4)
    assert isinstance(sampler, jbatch.extend.Sampler)
    assert isinstance(STORE, jbatch.extend.Source)
    expected = GraphLoader(STORE, BUDGET, shuffle=True, seed=4)
    assert_equal(list(GraphLoader(STORE, BUDGET, sampler=sampler)), list(expected))


@pytest.mark.parametrize("bins", [[0, 1, 2, 0], [[0], [1], [2, 0]]])
def test_oversized_graphs_follow_oversize_option(bins):
    graphs = [make_graph(2), make_graph(40), make_graph(3)]
    skipping_loader = GraphLoader(graphs, BUDGET, oversize="skip", sampler=Constant(bins))
    assert get_real_ids(skipping_loader) == [0, 2, 0]
    batches = list(GraphLoader(graphs, BUDGET, oversize="separate", sampler=Constant(bins)))
    assert get_real_ids(batches) == [0, 1, 2, 0]
    assert [len(batch.node_mask) > 24 for batch in batches] == [False, True, False]


@pytest.mark.parametrize(
    ("sampler", "error", "message"),
    [
        (Constant([0, 80]), ValueError, "id 80, but ids must be from 0 to 79"),
        (Constant([[-1]]), ValueError, "id -1"),
        (Constant([range(80)]), ValueError, r"rows on n_node .* at most 23"),
        (Constant([0.5]), TypeError, "integer ids"),
        (Constant(np.ones(80, bool)), TypeError, "flatnonzero"),
        (Constant(None), TypeError, "must return ids"),
        ([0, 1], TypeError, "method epoch"),
        (Constant, TypeError, "method epoch"),
    ],
)
def test_invalid_sampler_raises_before_first_step(sampler, error, message):
    with pytest.raises(error, match=message):
        GraphLoader(STORE, BUDGET, sampler=sampler)


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"weights": np.ones(80)}, {"epoch_size": 9}]
)
def test_option_that_sampler_overrides_raises(options):
    with pytest.raises(ValueError, match=f"Remove {next(iter(options))}="):
        GraphLoader(STORE, BUDGET, sampler=Constant([0]), **options)


def test_state_of_another_sampler_raises():
    loader = GraphLoader(STORE, BUDGET, sampler=Constant(range(80)))
    next(iter(loader))
    with pytest.raises(ValueError, match="plans that epoch differently"):
        GraphLoader(STORE, BUDGET, sampler=Constant(range(79))).set_state(loader.get_state())
