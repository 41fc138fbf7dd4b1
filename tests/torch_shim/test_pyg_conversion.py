"""`to_pyg` and `from_pyg`, which convert padded batches to and from PyG objects."""

import jax
import numpy as np
import pytest
import torch
from helpers import assert_equal, make_graph
from torch_helpers import make_heterogeneous_data, make_samples

import jbatch
from jbatch.torch import from_pyg, to_pyg


def test_padded_batch_round_trips_through_pyg():
    graphs = [
        make_graph(n_node, nodes={"x": np.ones((n_node, 2), "f4"), "y": np.arange(n_node)})
        for n_node in (2, 3)
    ]
    batch = jbatch.collate(graphs, jbatch.Budget(n_node=7, n_edge=6, n_graph=4))
    data = to_pyg(batch)
    assert data.batch.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert data.ptr.tolist() == [0, 2, 5, 7, 7]
    assert data.num_graphs == 4
    assert data.nodes_y.shape == (7,)
    assert data.globals_y.shape == (4,)
    assert data.edge_index.dtype == torch.int64
    assert_equal(from_pyg(data), batch)
    assert np.shares_memory(from_pyg(data).graph.nodes["x"], batch.graph.nodes["x"])
    data.x = data.x[:3]
    with pytest.raises(ValueError, match="no longer has the 7 rows"):
        from_pyg(data)
    device_batch = jax.device_put(batch)
    to_pyg(device_batch).x += 1
    assert_equal(device_batch, batch)
    (heterogeneous_batch,) = jbatch.GraphLoader(
        make_samples(make_heterogeneous_data), batch_size=13, index_fields={"train_index": None}
    )
    edge_count = to_pyg(heterogeneous_batch)["a", "to", "b"].edge_mask.sum()
    assert edge_count == heterogeneous_batch.edge_mask["a__to__b"].sum()
    assert_equal(from_pyg(to_pyg(heterogeneous_batch)), heterogeneous_batch)


def test_padded_batches_compile_once_with_torch_compile():
    compile_count = 0

    def count_compilation(graph_module, example_inputs):
        nonlocal compile_count
        compile_count += 1
        return graph_module

    @torch.compile(dynamic=False, fullgraph=True, backend=count_compilation)
    def sum_sender_features(data):
        return (data.x[data.edge_index[0]].sum(1) * data.edge_mask).sum()

    graphs = [make_graph(n_node, seed=n_node) for n_node in range(1, 9)]
    loader = jbatch.GraphLoader(graphs, batch_size=3)
    actual = sum(sum_sender_features(to_pyg(batch)) for batch in loader)
    expected = sum(graph.nodes["x"][graph.senders].sum() for graph in graphs)
    assert float(actual) == pytest.approx(expected, abs=1e-4)
    assert compile_count == 1
