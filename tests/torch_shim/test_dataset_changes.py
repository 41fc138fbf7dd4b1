"""The collated tensors of an `InMemoryDataset` are read only while they match `dataset[i]`."""

import copy
import pickle

import pytest
import torch
from helpers import run_python
from torch.utils.data import Subset, get_worker_info
from torch_geometric import loader as pyg
from torch_geometric.data import InMemoryDataset
from torch_helpers import (
    assert_identical,
    ignore_worker_warnings,
    make_featureless_data,
    make_heterogeneous_data,
    make_homogeneous_data,
    make_in_memory_dataset,
    make_samples,
)

from jbatch._src.formats.pyg.collated import get_collated_view
from jbatch.torch import DataLoader, DynamicBatchSampler

pytestmark = ignore_worker_warnings


def make_dataset(make_sample=make_homogeneous_data, transform=None):
    """Returns an `InMemoryDataset` of 13 graphs, with an empty cache."""
    return make_in_memory_dataset(make_samples(make_sample), transform)


def append_nodes(data):
    node_storage = data["a"] if hasattr(data, "node_types") else data
    node_storage.x = torch.cat([node_storage.x, torch.ones(3, 2)])
    return data


def make_cache_mutation(mutate_graph):
    """Returns a function that fills a dataset's cache and calls `mutate_graph` on every entry."""

    def mutate_cache(dataset):
        list(dataset)
        for graph in dataset._data_list:
            mutate_graph(graph)

    return mutate_cache


def rename_attribute(graph):
    graph.title = graph.stores[0].pop("name")


def replace_cached_graph(dataset):
    list(dataset)
    dataset._data_list[9] = dataset._data_list[2]


def replace_collated_tensor(dataset):
    dataset._data.y = dataset._data.y + 1


def replace_collated_data(dataset):
    dataset.data = dataset._data.clone().apply(abs, "y")


MUTATIONS = {
    "none": lambda dataset: None,
    "cache filled": list,
    "transform set": lambda dataset: setattr(dataset, "transform", append_nodes),
    "sample modified in place": lambda dataset: [graph.y.add_(1) for graph in dataset],
    "sample reshaped in place": lambda dataset: [graph.y.unsqueeze_(1) for graph in dataset],
    "collated tensor modified in place": lambda dataset: dataset._data.y.add_(1),
    "collated tensor replaced": replace_collated_tensor,
    "collated data replaced": replace_collated_data,
    "indices reversed": lambda dataset: setattr(dataset, "_indices", list(range(13))[::-1]),
    "cached graph replaced": replace_cached_graph,
    "cached nodes appended": make_cache_mutation(append_nodes),
    "cached tensor cast": make_cache_mutation(lambda graph: setattr(graph, "y", graph.y.double())),
    "cached attribute added": make_cache_mutation(lambda graph: setattr(graph, "extra", 1.5)),
    "cached attribute renamed": make_cache_mutation(rename_attribute),
}


@pytest.mark.parametrize("use_dynamic_sampler", [False, True])
@pytest.mark.parametrize("mutation_step", [0, 1, "between epochs"])
@pytest.mark.parametrize("make_sample", [make_homogeneous_data, make_heterogeneous_data])
@pytest.mark.parametrize("mutation_name", MUTATIONS)
def test_mutated_dataset_matches_pyg(
    mutation_name, make_sample, mutation_step, use_dynamic_sampler
):
    mutate_dataset = MUTATIONS[mutation_name]

    def load_two_epochs(loader_class, sampler_class, fill_cache):
        dataset = make_dataset(make_sample)
        if fill_cache:
            list(dataset)
        options = {"batch_size": 3, "shuffle": True}
        if use_dynamic_sampler:
            options = {"batch_sampler": sampler_class(dataset, 20, shuffle=True)}
        loader = loader_class(dataset, **options)
        batches = []
        if mutation_step == 0:
            mutate_dataset(dataset)
        for step, batch in enumerate(loader, 1):
            batches.append(batch)
            if mutation_step == step:
                mutate_dataset(dataset)
        if mutation_step == "between epochs":
            mutate_dataset(dataset)
        return batches + [batch for batch in loader]  # noqa: C416  # `list` would call `len`.

    # The effect of this mutation depends on the cache, which iterating with PyG fills.
    requires_filled_cache = mutation_name == "collated tensor replaced"
    for fill_cache in [True] if requires_filled_cache else [False, True]:
        actual = load_two_epochs(DataLoader, DynamicBatchSampler, fill_cache)
        expected = load_two_epochs(pyg.DataLoader, pyg.DynamicBatchSampler, fill_cache)
        assert_identical(actual, expected)


def test_subset_reordered_during_iteration_matches_pyg():
    def load_batches(loader_class):
        inner_subset = Subset(make_dataset()[1:], torch.arange(12).flip(0))
        outer_subset = Subset(inner_subset, list(range(9)))
        iterator = iter(loader_class(outer_subset, 3))
        first_batch = next(iterator)
        outer_subset.indices.reverse()
        return [first_batch, *iterator]

    assert_identical(load_batches(DataLoader), load_batches(pyg.DataLoader))


@pytest.mark.parametrize(
    "make_sample", [make_homogeneous_data, make_heterogeneous_data, make_featureless_data]
)
def test_collated_view_stays_valid_after_indexing_and_in_place_edits(make_sample):
    dataset = make_dataset(make_sample)
    for graph in dataset:
        graph.stores[-1].edge_index.zero_()
    view = get_collated_view(Subset(Subset(dataset[2:], [4, 0, 7]), [2, 0]))
    assert view.graph_indices.tolist() == [9, 6]
    assert view.graph_count == 13
    assert view.data is dataset._data
    assert view.slices is dataset.slices
    dataset._data_list[5].extra = 1
    assert get_collated_view(dataset) is None
    assert get_collated_view(dataset[:5]) is not None


def test_iterating_cached_dataset_does_not_call_get(monkeypatch):
    dataset = make_dataset()
    list(dataset)
    monkeypatch.setattr(InMemoryDataset, "get", None)
    loader = DataLoader(dataset, batch_sampler=DynamicBatchSampler(dataset, 9))
    assert [sum(batch.num_graphs for batch in loader) for _ in range(2)] == [13, 13]


@pytest.mark.parametrize("method_name", ["get", "__getitem__", "__getitems__", "instance get"])
def test_data_loader_calls_overridden_indexing_method(method_name):
    def get_with_appended_nodes(self, index):
        if isinstance(index, list):
            return [get_with_appended_nodes(self, sample_index) for sample_index in index]
        return append_nodes(InMemoryDataset.get(self, index))

    dataset = make_dataset()
    if method_name == "instance get":
        dataset.get = get_with_appended_nodes.__get__(dataset)
    else:
        overrides = {method_name: get_with_appended_nodes}
        dataset.__class__ = type("OverridingDataset", (InMemoryDataset,), overrides)
    assert_identical(list(DataLoader(dataset, 4)), list(pyg.DataLoader(dataset, 4)))


def test_data_loader_detects_mutation_in_inference_mode():
    with torch.inference_mode():
        dataset = make_dataset()
        iterator = iter(DataLoader(dataset, 4))
        next(iterator)
        dataset._data.y.fill_(-1)
        assert next(iterator).y.tolist() == [-1] * 4


@pytest.mark.parametrize(
    "copy_loader", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_copy_of_iterated_loader_reads_copied_dataset(copy_loader):
    dataset = make_dataset()
    list(dataset)
    loader = DataLoader(dataset, 13)
    list(loader)
    copied_loader = copy_loader(loader)
    copied_loader.dataset[3].y.fill_(-1)
    assert next(iter(loader)).y.min() >= 0
    assert next(iter(copied_loader)).y.min() < 0


def set_worker_transform(worker_id):
    get_worker_info().dataset.transform = append_nodes


def test_workers_apply_worker_init_fn_and_cache_mutations():
    mutated_dataset = make_dataset()
    MUTATIONS["cached nodes appended"](mutated_dataset)
    for dataset, init_worker in ((make_dataset(), set_worker_transform), (mutated_dataset, None)):
        options = {
            "num_workers": 1,
            "worker_init_fn": init_worker,
            "multiprocessing_context": "fork",
        }
        actual = list(DataLoader(dataset, 4, **options))
        expected = list(pyg.DataLoader(dataset, 4, **options))
        assert_identical(actual, expected)


def raise_stop_iteration(data):
    raise StopIteration


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": None}, {"num_workers": 1, "multiprocessing_context": "fork"}]
)
def test_stop_iteration_from_transform_raises_runtime_error(options):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(make_dataset(transform=raise_stop_iteration), **options))


def test_stop_iteration_mid_epoch_raises_and_skips_one_batch():
    dataset = make_dataset()
    loader_iterator = iter(DataLoader(dataset, 4))
    sampler_iterator = iter(DynamicBatchSampler(dataset, 6))
    next(loader_iterator)
    next(sampler_iterator)
    dataset.transform = raise_stop_iteration
    for iterator in (loader_iterator, sampler_iterator):
        with pytest.raises(RuntimeError, match="StopIteration"):
            next(iterator)
    dataset.transform = None
    assert [batch.num_graphs for batch in loader_iterator] == [4, 1]


def test_collated_view_lookup_does_not_import_torch():
    run_python("""
import sys
from jbatch._src.formats.pyg.collated import get_collated_view
assert get_collated_view([1, 2]) is None and "torch" not in sys.modules
""")
