"""Sharded and stacked batches, on several devices and in several processes."""

import distributed_worker
import jax
import numpy as np
import pytest
from distributed_worker import (
    BUDGET,
    GRAPHS,
    WEIGHTS,
    apply_model,
    make_gradient_step,
    run_two_workers,
    squeeze_device_axis,
)
from helpers import assert_equal, assert_obeys_jraph, get_real_ids, get_signature, make_graph
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jbatch import Budget, GraphLoader, collate, nn
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import StepShape

DEVICES = jax.devices("cpu")
MESH = Mesh(DEVICES, ("data",))


def compute_single_device_gradient(ids):
    graphs = [GRAPHS[index] for index in ids]
    batch = collate(graphs, Budget(n_node=200, n_edge=400, n_graph=40))

    def compute_loss(weights):
        return nn.masked_mean(apply_model(weights, batch) ** 2, batch.graph_mask)

    return jax.grad(compute_loss)(WEIGHTS)


def predict_batch(batch):
    return apply_model(WEIGHTS, batch)


def predict_on_single_device():
    return GraphLoader(GRAPHS, BUDGET).predict(predict_batch)


def index_leading_axis(batch, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], batch)


@pytest.mark.parametrize("explicit_axes", [False, True])
def test_four_devices_match_single_device_gradients_and_predictions(explicit_axes):
    mesh = jax.make_mesh((4,), ("data",), devices=DEVICES) if explicit_axes else MESH
    loader = GraphLoader(GRAPHS, BUDGET, shuffle=True, sharding=NamedSharding(mesh, P("data")))
    run_step = make_gradient_step(mesh)
    for batch in loader:
        assert batch.ids.sharding.shard_shape(batch.ids.shape) == (1, BUDGET.n_graph)
        expected_gradient = compute_single_device_gradient(get_real_ids([batch]))
        np.testing.assert_allclose(run_step(batch), expected_gradient, rtol=1e-4)
    predict_per_shard = jax.shard_map(
        lambda shard: predict_batch(squeeze_device_axis(shard))[None],
        mesh=mesh,
        in_specs=P("data"),
        out_specs=P("data"),
    )
    predict_functions = [jax.jit(predict_per_shard)]
    if not explicit_axes:
        predict_functions += [jax.pmap(predict_batch), jax.vmap(predict_batch)]
    for predict_function in predict_functions:
        predictions = loader.predict(predict_function)
        np.testing.assert_allclose(predictions, predict_on_single_device(), rtol=1e-5)
    node_outputs = loader.predict(lambda batch: batch.node_graph, per="node")
    assert len(node_outputs) == sum(graph.n_node for graph in GRAPHS)


def test_masked_mean_weights_devices_by_real_element_count():
    device_values = np.array([[1.0, 1, 1], [5, 99, 99]])
    compute_mean = jax.vmap(
        lambda values, mask: nn.masked_mean(values, mask, axis_name="d"), axis_name="d"
    )
    assert compute_mean(device_values, device_values < 99).tolist() == [2, 2]


def test_last_step_has_padding_only_batches_only_with_too_few_graphs():
    graphs = [make_graph(2)] * 15
    budget = Budget(n_node=7, n_edge=6, n_graph=4)
    batches = list(GraphLoader(graphs, budget, sharding=MESH))
    graph_counts = [batch.graph_mask.sum(axis=1).tolist() for batch in batches]
    assert graph_counts == [[3, 3, 3, 2], [1, 1, 1, 1]]
    assert get_real_ids(batches) == list(range(15))
    batches += GraphLoader(graphs[:3], budget, sharding=MESH)
    assert batches[2].graph_mask.sum(axis=1).tolist() == [1, 1, 1, 0]
    for device_index in range(4):
        assert_obeys_jraph(index_leading_axis(batches[2], device_index), graphs, budget)


def test_stacked_steps_match_unstacked_steps():
    unstacked_steps = list(GraphLoader(GRAPHS * 4, BUDGET, shuffle=True, sharding=MESH))
    stacks = list(GraphLoader(GRAPHS * 4, BUDGET, shuffle=True, sharding=MESH, stack=3))
    assert stacks[0].ids.sharding.spec == P(None, "data")
    assert len(set(map(get_signature, stacks))) == 1
    steps = [index_leading_axis(stack, index) for stack in stacks for index in range(3)]
    # Graphs are redistributed to fill the last stack, which may change the previous stack too.
    unchanged_count = len(steps) - 6
    assert_equal(steps[:unchanged_count], unstacked_steps[:unchanged_count])
    assert get_real_ids(steps) == get_real_ids(unstacked_steps)

    def add_graph_count(total, step):
        return total + step.graph_mask.sum(), None

    count_graphs = jax.jit(lambda stack: jax.lax.scan(add_graph_count, 0, stack)[0])
    assert sum(map(count_graphs, stacks)) == 4 * len(GRAPHS)


def test_model_axis_replicates_batch():
    mesh = Mesh(np.reshape(DEVICES, (2, 2)), ("data", "model"))
    loader = GraphLoader(GRAPHS, BUDGET, sharding=NamedSharding(mesh, P("data")))
    assert loader.epoch(0)[0].ids.shape == (2, BUDGET.n_graph)
    assert GraphLoader(GRAPHS, BUDGET, sharding=mesh).epoch(0)[0].ids.shape[0] == 4
    with pytest.raises(ValueError, match="must divide the first axis"):
        GraphLoader(GRAPHS, BUDGET, sharding=NamedSharding(mesh, P()))


@pytest.mark.parametrize("seed", range(20))
def test_host_plans_have_equal_length_and_partition_examples(seed):
    rng = np.random.default_rng(seed)
    step_shape = StepShape(*rng.integers(1, 5, 3))
    bin_sizes = rng.integers(1, 5, rng.integers(1, 40))
    example_count = bin_sizes.sum()
    plan = step_shape.complete_steps(Plan(np.arange(example_count), np.cumsum([0, *bin_sizes])))
    host_plans = [step_shape.select_shards(plan, [device]) for device in range(step_shape.devices)]
    assert len(set(map(len, host_plans))) == 1
    ids = np.concatenate([host_plan.ids for host_plan in host_plans])
    assert sorted(ids) == list(range(example_count))


def test_two_processes_match_single_device():
    results = run_two_workers(distributed_worker.__file__)
    all_ids = list(range(len(GRAPHS)))
    assert sorted(results[0]["read_indices"] + results[1]["read_indices"]) == all_ids
    assert results[0]["state"] == results[1]["state"]
    assert [result["device_sampling"] for result in results] == [[[*range(8)], 2], [[*range(8)], 0]]
    assert not results[0]["errors"][6]
    assert "no device of this host" in results[1]["errors"][6]
    expected_stacks = GraphLoader(GRAPHS, BUDGET, shuffle=True, sharding=MESH, stack=2).epoch(0)
    expected_nodes = [stack.graph.nodes["x"].tolist() for stack in expected_stacks]
    causes = ["seed", "sizes or order", "contents", "budget", "position", "their examples"]
    for result in results:
        assert all(map(str.__contains__, result["errors"], causes)), result["errors"]
        assert "fills" in result["errors"][7]
        assert "contents" in result["errors"][8]
        assert np.ravel(result["item_ids"]).tolist() == list(range(400))
        assert result["merged_tokens"] == [list(range(256))] * 8
        assert result["stacked_nodes"] == expected_nodes
        assert result["uneven_epoch"] == [2, [4, 1, 4, 1, 4]]
        np.testing.assert_allclose(result["predictions"], predict_on_single_device(), rtol=1e-5)
        assert sorted(index for ids, _ in result["steps"] for index in ids) == all_ids
        for ids, gradient in result["steps"]:
            np.testing.assert_allclose(gradient, compute_single_device_gradient(ids), rtol=1e-4)
