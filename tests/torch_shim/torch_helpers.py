"""PyG sample factories and an exact comparison, shared by the tests of `jbatch.torch`."""

from collections.abc import Mapping

import pytest
import torch
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.data.data import BaseData

# JAX warns on every fork, although the `DataLoader` workers in these tests never call JAX.
ignore_worker_warnings = pytest.mark.filterwarnings(
    "ignore:.*fork", "ignore:This DataLoader will create"
)


def assert_identical(actual, expected):
    """Asserts that types, dtypes and values are equal, recursing into containers and batches."""
    assert type(actual) is type(expected)
    if isinstance(expected, BaseData):
        assert_identical(actual.to_dict(), expected.to_dict())
        if "_slice_dict" in vars(expected):
            assert actual.num_graphs == expected.num_graphs
            assert_identical(actual.to_data_list(), expected.to_data_list())
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_identical(actual_item, expected_item)
    else:
        assert actual == expected


def make_homogeneous_data(n_node, n_edge):
    """Returns a `Data` with tensor, number and string attributes."""
    return Data(
        x=torch.rand(n_node, 2),
        edge_index=torch.randint(max(n_node, 1), (2, n_edge)),
        edge_attr=torch.rand(n_edge).bfloat16(),
        face=torch.randint(max(n_node, 1), (3, n_node)),
        y=torch.tensor(n_node),
        root_index=n_node // 2,
        weight=0.5,
        name=f"g{n_node}",
    )


def make_heterogeneous_data(n_node, n_edge):
    """Returns a `HeteroData` with `n_node` nodes of type "a" and `n_node + 1` of type "b"."""
    data = HeteroData(y=torch.rand(1), name="h")
    data["a"].x = torch.rand(n_node, 2)
    data["a"].train_index = torch.arange(n_node)
    data["b"].num_nodes = n_node + 1
    data["b"].label = torch.rand(n_node + 1)
    data["a", "to", "b"].edge_index = torch.randint(max(n_node, 1), (2, n_edge))
    data["a", "to", "b"].edge_attr = torch.rand(n_edge, 1)
    return data


def make_featureless_data(n_node, n_edge):
    """Returns a `Data` with only `num_nodes` and `edge_index`."""
    return Data(num_nodes=n_node, edge_index=make_homogeneous_data(n_node, n_edge).edge_index)


def make_samples(make_sample, seed=0, count=13):
    """Returns `count` results of `make_sample(n_node, n_edge)`, with 0 to 5 nodes each."""
    torch.manual_seed(seed)
    samples = []
    for n_node in torch.randint(6, (count,)).tolist():
        n_edge = int(torch.randint(2 * n_node + 1, ()))
        samples.append(make_sample(n_node, n_edge))
    return samples


def make_in_memory_dataset(graphs, transform=None):
    dataset = InMemoryDataset(transform=transform)
    dataset.data, dataset.slices = InMemoryDataset.collate(graphs)
    return dataset
