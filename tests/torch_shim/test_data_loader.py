"""`Collater` and `DataLoader` from `jbatch.torch`, compared with the installed PyG."""

import warnings
from collections import namedtuple

import jax
import numpy as np
import pytest
import torch
from torch_geometric import loader as pyg
from torch_geometric.data import Data
from torch_helpers import (
    assert_identical,
    ignore_worker_warnings,
    make_featureless_data,
    make_heterogeneous_data,
    make_homogeneous_data,
    make_in_memory_dataset,
    make_samples,
)

import jbatch
from jbatch._src.formats.pyg.collated import MutationDetector
from jbatch.torch import Collater, DataLoader
from jbatch.torch.in_memory import CollatedDataset

Pair = namedtuple("Pair", "left right")
FAST_PATH_FACTORIES = (make_homogeneous_data, make_heterogeneous_data, make_featureless_data)


def make_data_with_containers(n_node, n_edge):
    """Returns a `Data` that also has dict and list attributes and an int32 index."""
    data = make_homogeneous_data(n_node, n_edge)
    data.face = data.face.int()
    data.nested = {"a": torch.rand(n_node), "pair_index": data.edge_index}
    data.numbers = [1, n_node]
    data.levels = [torch.rand(n_node), torch.rand(2)]
    data.part_batch = torch.arange(n_node + 1)
    return data


class CustomData(Data):
    """Overrides the index increment and the concatenation dimension of some attributes."""

    def __inc__(self, key, value, *args, **kwargs):
        if key == "cross_index":
            return torch.tensor([[len(self.x)], [len(self.other)]])
        return len(self.other) if key == "pointer" else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "cell" else super().__cat_dim__(key, value, *args, **kwargs)


def make_custom_data(n_node, n_edge):
    custom_attributes = {
        "other": torch.rand(n_node + 2),
        "cell": torch.rand(3, 3),
        "pointer": torch.tensor([1]),
        "cross_index": torch.zeros(2, n_edge, dtype=torch.long),
    }
    return CustomData(**make_homogeneous_data(n_node, n_edge).to_dict(), **custom_attributes)


def make_nested_sample(n_node, n_edge):
    return {
        "pair": Pair(make_homogeneous_data(n_node, n_edge), 1.5),
        "list": (n_node, "s", torch.rand(2), True),
    }


def load_two_epochs(loader_class, dataset, **options):
    torch.manual_seed(7)
    loader = loader_class(dataset, 4, shuffle=True, **options)
    return [*loader, *loader]


def assert_epochs_match_pyg(dataset, **options):
    actual = load_two_epochs(DataLoader, dataset, **options)
    expected = load_two_epochs(pyg.DataLoader, dataset, **options)
    assert_identical(actual, expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "make_sample",
    [*FAST_PATH_FACTORIES, make_data_with_containers, make_custom_data, make_nested_sample],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "follow_batch": ["x", "edge_index", "nested", "name", "no"],
            "exclude_keys": ["x", "face"],
        },
    ],
)
def test_data_loader_matches_pyg(make_sample, seed, options):
    samples = make_samples(make_sample, seed)
    datasets = [samples]
    if make_sample is not make_nested_sample:
        in_memory_dataset = make_in_memory_dataset(samples)
        subset = torch.utils.data.Subset(in_memory_dataset[[9, 1, 4, 7, 0, 2]], [5, 0, 3, 2, 1])
        datasets += [in_memory_dataset, subset]
        uses_fast_path = (
            CollatedDataset.from_detector(MutationDetector.from_dataset(subset)) is not None
        )
        assert uses_fast_path == (make_sample in FAST_PATH_FACTORIES)
    for dataset in datasets:
        assert_epochs_match_pyg(dataset, **options)


def test_multi_block_epoch_matches_pyg_and_is_contiguous():
    graphs = make_samples(make_featureless_data, count=50)
    dataset = make_in_memory_dataset(graphs)[list(range(50)) * 25]
    actual = list(DataLoader(dataset, 300))
    expected = list(pyg.DataLoader(dataset, 300))
    assert_identical(actual, expected)
    assert all(batch.edge_index.is_contiguous() for batch in actual)


def test_collater_signatures_produce_known_batch():
    first_graph = Data(
        x=torch.tensor([[1], [2]]),
        edge_index=torch.tensor([[0], [1]]),
        y=torch.tensor(7),
        name="a",
        root_index=1,
    )
    second_graph = Data(
        x=torch.tensor([[3], [4], [5]]),
        edge_index=torch.tensor([[0, 2], [1, 0]]),
        y=torch.tensor(8),
        name="b",
        root_index=2,
    )
    collaters = (
        Collater(["edge_index"], []),
        Collater([first_graph], ["edge_index"]),
        Collater(None, ["edge_index"], None),
    )
    for collater in collaters:
        batch = collater.collate([first_graph, second_graph])
        assert batch.edge_index.tolist() == [[0, 2, 4], [1, 3, 2]]
        assert batch.root_index.tolist() == [1, 4]
        assert batch.edge_index_batch.tolist() == [0, 1, 1]
        assert batch.edge_index_ptr.tolist() == [0, 1, 3]
        assert batch.name == ["a", "b"]
        assert batch.ptr.tolist() == [0, 2, 5]
    assert "y" not in Collater([], ["y"])([first_graph, second_graph])


def test_collater_matches_pyg_on_scalars_strings_and_sparse_tensors():
    sparse_graph = Data(adj=torch.eye(2).to_sparse(), num_nodes=2)
    for samples in ([1, 2.5], [np.float64(1)], [True], ["a"], [sparse_graph] * 2):
        with warnings.catch_warnings(action="ignore"):
            actual = Collater()(samples)
            expected = pyg.dataloader.Collater(None)(samples)
        if isinstance(expected, Data):
            assert_identical(actual.adj.to_dense(), expected.adj.to_dense())
        else:
            assert_identical(actual, expected)
    for samples, error_type in (
        ([None], TypeError),
        ([], IndexError),
        ([torch.ones(1), torch.ones(2)], RuntimeError),
    ):
        with pytest.raises(error_type):
            Collater()(samples)


@pytest.mark.parametrize("data_class", [Data, CustomData])
def test_collater_does_not_offset_features_with_index_like_names(data_class):
    graphs = [
        data_class(
            num_nodes=2,
            refractive_index=torch.tensor([1.5]),
            batch_id=torch.tensor([batch_id]),
            part_batch=torch.arange(4 - batch_id),
        )
        for batch_id in (3, 4, 3)
    ]
    batch = Collater()(graphs)
    assert batch.refractive_index.tolist() == [1.5] * 3
    assert batch.batch_id.tolist() == [3, 4, 3]
    assert batch.part_batch.tolist() == [0, 1]


def test_edge_index_and_assignment_offsets_match_pyg_with_empty_float_edge_index():
    graph = Data(x=torch.ones(1), edge_index=torch.zeros(2, 1).long(), batch_s=torch.tensor([0]))
    edgeless_graph = Data(x=graph.x, edge_index=torch.empty(2, 0), batch_s=graph.batch_s)
    graphs = [graph, edgeless_graph, graph]
    for dataset in (graphs, make_in_memory_dataset(graphs)):
        assert_epochs_match_pyg(dataset)


def test_int8_indices_do_not_overflow():
    graph = Data(num_nodes=100, edge_index=torch.tensor([[99], [0]], dtype=torch.int8))
    assert Collater()([graph] * 2).edge_index.tolist() == [[99, 199], [0, 100]]


@pytest.mark.parametrize(
    ("samples", "error_pattern"),
    [
        ([Data(num_nodes=1), Data(num_nodes=1, y=1)], "Sample 1 has the key 'y'"),
        ([Data(num_nodes=1, y=1), Data(num_nodes=1)], "Sample 1 is missing the key 'y'"),
        ([{"a": 1}, {"a": 1, "b": 2}], "Sample 1 has the key 'b'"),
        ([[1, 2, 3], [4, 5]], "Sample 1 has 2 entries"),
    ],
)
def test_structure_mismatch_error_names_sample(samples, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        Collater()(samples)


@pytest.mark.parametrize("graph_index", [0, 1])
def test_missing_node_and_edge_types_collate_as_empty(graph_index):
    complete_graphs = [make_heterogeneous_data(2, 3), make_heterogeneous_data(2, 3)]
    complete_graphs.insert(graph_index, make_heterogeneous_data(0, 0))
    incomplete_graphs = [graph.clone() for graph in complete_graphs]
    del incomplete_graphs[graph_index]["a", "to", "b"]
    del incomplete_graphs[graph_index]["a"]
    assert_identical(Collater()(incomplete_graphs), pyg.dataloader.Collater(None)(complete_graphs))


def test_numpy_arrays_collate_as_tensors():
    tensor_graphs = make_samples(make_featureless_data)
    numpy_graphs = [
        Data(num_nodes=graph.num_nodes, edge_index=graph.edge_index.numpy())
        for graph in tensor_graphs
    ]
    assert_identical(Collater()(numpy_graphs), Collater()(tensor_graphs))
    numpy_sample = (np.arange(2)[::-1], np.float32(1))
    assert_identical(Collater()([numpy_sample]), [torch.tensor([[1, 0]]), torch.ones(1)])


def test_data_loader_rereads_modified_dataset():
    def add_noise(data):
        data.x = data.x + torch.rand(())
        return data

    dataset = make_in_memory_dataset(make_samples(make_homogeneous_data))
    loader = DataLoader(dataset, 13, collate_fn="discarded")
    untransformed_batch = next(iter(loader))
    dataset.transform = add_noise
    assert not torch.equal(next(iter(loader)).x, untransformed_batch.x)
    assert_epochs_match_pyg(dataset)
    graphs = make_samples(make_homogeneous_data)
    loader = DataLoader(graphs, batch_sampler=[[0]])
    list(loader)
    graphs[0] = make_homogeneous_data(9, 0)
    assert next(iter(loader)).num_nodes == 9


@ignore_worker_warnings
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_batches_match_pyg_and_trace_jit_once(start_method):
    dataset = make_in_memory_dataset(make_samples(make_featureless_data, count=40))
    worker_options = {"num_workers": 1, "multiprocessing_context": start_method}
    assert_epochs_match_pyg(dataset, persistent_workers=True, **worker_options)
    sizes = jbatch.GraphStore.from_graphs(dataset).sizes
    sampler = jbatch.BudgetSampler(sizes, jbatch.Budget.fit(sizes, batch_size=6), shuffle=True)
    collater = jbatch.StaticCollater(dataset, sampler.budget)
    trace_count = 0

    @jax.jit
    def count_nodes(batch):
        nonlocal trace_count
        trace_count += 1
        return batch.data.node_mask.sum()

    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=sampler, collate_fn=collater, **worker_options
    )
    assert sum(map(count_nodes, loader)) == sizes["n_node"].sum()
    assert trace_count == 1


def test_read_ahead_does_not_advance_sampler_state():
    graphs = [Data(x=torch.full((index % 5 + 1,), index)) for index in range(200)]
    sizes = {"n_node": [graph.num_nodes for graph in graphs]}
    budget = jbatch.Budget(n_node=16, n_graph=9)
    sampler = jbatch.BudgetSampler(sizes, budget, shuffle=True)
    resumed_sampler = jbatch.BudgetSampler(sizes, budget, shuffle=True)
    iterator = iter(DataLoader(graphs, batch_sampler=sampler))
    consumed_batches = [next(iterator) for _ in range(3)]
    resumed_sampler.load_state_dict(sampler.state_dict())
    remaining_batches = list(DataLoader(graphs, batch_sampler=resumed_sampler))
    batches = consumed_batches + remaining_batches
    graph_ids = [graph_id for batch in batches for graph_id in batch.x.unique().tolist()]
    assert sorted(graph_ids) == list(range(200))
