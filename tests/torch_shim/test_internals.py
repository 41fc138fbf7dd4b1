"""Tests the assumptions about private attributes of PyG and torch, and the guard on them."""

import pytest
import torch
from helpers import assert_equal
from torch_geometric.data import Batch, Data, InMemoryDataset, storage

import jbatch
from jbatch._src.formats.pyg import internals
from jbatch._src.formats.pyg.attribute_names import PYG_NODE_KEYS
from jbatch._src.formats.pyg.collated import get_collated_view
from jbatch.torch import Collater, DynamicBatchSampler, to_pyg


def make_dataset():
    edge_index = torch.tensor([[0], [1]])
    graphs = [
        Data(x=torch.full((n_node, 2), n_node), edge_index=edge_index) for n_node in (2, 3, 4)
    ]
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    return dataset


@pytest.fixture
def remove_batch_attribute(monkeypatch):
    """Returns a function that simulates a PyG release whose `Batch` has no `_inc_dict`."""
    from_data_list = Batch.from_data_list

    def collate_without_increments(graphs):
        batch = from_data_list(graphs)
        del batch._inc_dict
        return batch

    def remove_attribute():
        monkeypatch.setattr(Batch, "from_data_list", collate_without_increments)
        internals._find_missing_internals.cache_clear()

    yield remove_attribute
    internals._find_missing_internals.cache_clear()


def test_node_keys_match_pyg():
    assert set(PYG_NODE_KEYS) == storage.N_KEYS


def test_readers_fall_back_when_private_attribute_is_missing(remove_batch_attribute):
    dataset = make_dataset()
    assert get_collated_view(dataset) is not None
    expected = list(jbatch.GraphStore.from_graphs(dataset))
    remove_batch_attribute()
    assert get_collated_view(dataset) is None
    assert_equal(list(jbatch.GraphStore.from_graphs(dataset)), expected)
    assert list(DynamicBatchSampler(dataset, 5)) == [[0, 1], [2]]


def test_collation_error_names_missing_private_attribute(remove_batch_attribute):
    graphs = list(make_dataset())
    batch = jbatch.collate(graphs, jbatch.Budget(n_node=10, n_edge=4, n_graph=4))
    remove_batch_attribute()
    with pytest.raises(RuntimeError, match=r"\['_inc_dict'\], which are missing"):
        Collater()(graphs)
    with pytest.raises(RuntimeError, match=r"\['_inc_dict'\], which are missing"):
        to_pyg(batch)
