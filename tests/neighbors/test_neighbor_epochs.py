"""The epochs of `NeighborLoader`: weights, a user's sampler, threads, states and memory."""

import json
import pickle
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import saved_loaders
from helpers import assert_equal
from neighbor_helpers import GRAPH, LINKS, STORE, assert_valid_sample, collect_seed_ids
from saved_neighbor_loaders import LOADERS

from jbatch import Budget, NeighborLoader

IN_DEGREES = np.bincount(GRAPH.receivers, minlength=300)
SAVED_STATES = json.loads((Path(__file__).parents[1] / "formats/states-2-links.json").read_text())


class GrowingSampler:
    """Epoch `k` has the seeds below `20 * (k + 1)` in reverse, flat or in bins of `bin_size`."""

    def __init__(self, bin_size=None):
        self.bin_size = bin_size

    def epoch(self, epoch):
        ids = np.arange(min(20 * (epoch + 1), 300))[::-1]
        return ids if self.bin_size is None else ids.reshape(-1, self.bin_size)


def predict_node_ids(loader):
    return loader.predict(lambda batch: batch.graph.nodes["n_id"]).tolist()


@pytest.mark.parametrize("fanouts", [[3, 2], [-1]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_weighted_epoch_has_expected_counts_and_constant_length(fanouts, shuffle):
    weights = np.arange(300) % 4
    loader = NeighborLoader(
        STORE, fanouts, batch_size=32, shuffle=shuffle, weights=weights, epoch_size=225
    )
    for _ in range(5):
        batches = list(loader)
        assert len(batches) == len(loader)
        counts = np.bincount(collect_seed_ids(batches), minlength=300)
        assert counts.sum() == 225
        assert (abs(counts - weights / 2) < 1).all()
        assert_valid_sample(batches[0], fanouts)
    assert predict_node_ids(loader) == list(range(300))


def test_budget_is_fitted_to_seeds_as_sampled():
    options = {"batch_size": 16, "shuffle": True}
    uniform_budget = NeighborLoader(STORE, [30], **options).budget
    small_loader = NeighborLoader(STORE, [30], weights=IN_DEGREES < 3, **options)
    large_loader = NeighborLoader(STORE, [30], weights=IN_DEGREES**2, epoch_size=16, **options)
    assert 3 * small_loader.budget.n_edge < uniform_budget.n_edge < large_loader.budget.n_edge
    assert len([batch for _ in range(20) for batch in large_loader]) == 20
    assert large_loader.overflows == 0


def test_rare_large_seed_keeps_its_frequency_under_full_fanout():
    graph = {"num_nodes": 400, "edge_index": [np.r_[:400, :400], np.r_[:400, [77] * 400]]}
    loader = NeighborLoader(graph, [-1], batch_size=2, shuffle=True, epoch_size=20)
    plans = [loader.epoch(epoch).schedule.plan for epoch in range(400)]
    assert len({len(plan) for plan in plans}) == 1
    assert 8 <= sum(77 in plan.ids for plan in plans) <= 35  # The expected count is 20.


def test_repeated_seeds_fit_budget():
    options = {"seeds": LINKS[:2], "negatives": 3, "epoch_size": 50, "batch_size": 25}
    for disjoint in False, True:
        loader = NeighborLoader(STORE, [1], disjoint=disjoint, **options)
        assert collect_seed_ids(loader) == [0] * 25 + [1] * 25


@pytest.mark.parametrize("bin_size", [None, 5])
@pytest.mark.parametrize("fanouts", [[3, 2], [-1]])
def test_user_sampler_chooses_seeds_and_resumes(fanouts, bin_size):
    options = {"batch_size": 8, "sampler": GrowingSampler(bin_size)}
    if fanouts == [-1]:
        options["budget"] = Budget(n_node=301, n_edge=IN_DEGREES.max(), n_graph=2)
    loader = NeighborLoader(STORE, fanouts, **options)
    for epoch in range(5):
        batches = list(loader)
        assert collect_seed_ids(batches) == list(range(20 * (epoch + 1)))[::-1]
        assert batches[0].mask("n_seed").sum() == (bin_size or 8)
        assert_valid_sample(batches[-1], fanouts)
    list(islice(loader, 2))
    resumed_loader = NeighborLoader(STORE, fanouts, **options)
    resumed_loader.set_state(json.loads(json.dumps(loader.get_state())))
    assert_equal(list(resumed_loader), list(loader.epoch(5))[2:])
    assert predict_node_ids(loader) == list(range(300))


@pytest.mark.parametrize("fanouts", [[3, 2], [-1]])
def test_sampler_with_one_small_epoch_predicts_without_subsampling(fanouts):
    sampler = SimpleNamespace(epoch=[[[299], [298]]].__getitem__)
    loader = NeighborLoader(STORE, fanouts, seeds=range(299, -1, -1), batch_size=8, sampler=sampler)
    assert collect_seed_ids(loader) == [299, 298]
    assert predict_node_ids(loader) == list(range(299, -1, -1))
    assert loader.overflows == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": GrowingSampler(), "shuffle": True}, "shuffle= cannot apply"),
        ({"sampler": GrowingSampler(10)}, "a bin holds at most 8"),
        ({"weights": [1, 2]}, r"in shape \(300,\)"),
        ({"workers": -1}, "workers must be at least 0"),
    ],
)
def test_invalid_epoch_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        NeighborLoader(STORE, [1], batch_size=8, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"seeds": LINKS, "negatives": 2, "stack": 2}, {"disjoint": True, "prefetch": 2}],
)
def test_batches_are_equal_under_any_number_of_workers(options):
    options = {"batch_size": 8, "shuffle": True} | options
    expected = list(NeighborLoader(STORE, [3, 2], **options))
    for workers in 1, 4:
        loader = NeighborLoader(STORE, [3, 2], workers=workers, **options)
        assert_equal(list(islice(loader, 2)), expected[:2])
        resumed_loader = pickle.loads(
            pickle.dumps(NeighborLoader(STORE, [3, 2], workers=2, **options))
        )
        resumed_loader.set_state(loader.get_state())
        assert_equal(list(resumed_loader), expected[2:])
        assert_equal(list(loader.epoch(0)), expected)


def test_worker_threads_stop_after_break():
    for _ in NeighborLoader(STORE, [3, 2], batch_size=8, workers=2):
        threads = [t for t in threading.enumerate() if t.name.startswith("jbatch-worker")]
        break
    assert threads
    for thread in threads:
        thread.join(timeout=30)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    "changed_option", [{"seed_times": [1, 3]}, {"temporal_strategy": "last"}, {"weight_field": "t"}]
)
def test_state_rejects_other_sampling_options(changed_option):
    graph = GRAPH._replace(edges={"t": np.arange(1500)})
    options = {"seeds": [0, 1], "time_field": "t", "seed_times": [1, 2], "batch_size": 1}
    loader = NeighborLoader(graph, [1], **options)
    other_loader = NeighborLoader(graph, [1], budget=loader.budget, **options | changed_option)
    with pytest.raises(ValueError, match="other sampling options"):
        other_loader.set_state(loader.get_state())


@pytest.mark.parametrize("name", LOADERS)
def test_state_without_hop_bounds_resumes_remaining_seeds(name):
    samples = [sample for sample in SAVED_STATES if sample["loader"] == name]
    assert samples
    loader = LOADERS[name]()
    for sample in samples:
        loader.set_state(sample["state"])
        assert saved_loaders.list_examples(loader) == sample["remaining"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address space limit")
def test_graph_beyond_memory_limit_raises_with_size():
    program = """
import resource
import numpy as np
import jbatch
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
edge_index = np.array([[0, 5, 7], [1_999_999_999, 7, 5]])
for seeds in None, [0]:
    try:
        graph = {"num_nodes": 2 * 10**9, "edge_index": edge_index}
        jbatch.NeighborLoader(graph, [1], seeds=seeds, batch_size=1)
    except ValueError as error:
        print(error)
node_ids, edge_index = np.unique(edge_index, return_inverse=True)
graph = {"num_nodes": len(node_ids), "edge_index": edge_index}
print(len(jbatch.NeighborLoader(graph, [1], batch_size=1)))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    all_seeds_message, one_seed_message, batch_count = process.stdout.splitlines()
    assert "2,000,000,000 nodes and 3 edges needs at least 72.0 GB" in all_seeds_message
    assert "at least 16.0 GB beside the graph, but this process may use 4.0 GB" in one_seed_message
    assert batch_count == "4"
