"""One process of `test_two_processes_match_single_device`, and the model shared with that test."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
from helpers import make_graph, make_random_graphs
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec as P

import jbatch

GRAPHS = make_random_graphs(50)
BUDGET = jbatch.Budget(n_node=24, n_edge=50, n_graph=6)
TEXTS = np.arange(256).reshape(64, 4).tolist()
WEIGHTS = np.float32([0.5, -1, 2])


def apply_model(weights, batch):
    node_states = jax.numpy.tanh(batch.graph.nodes["x"] @ weights)
    message_sums = jbatch.nn.sum_messages(node_states[batch.graph.senders], batch)
    return jbatch.nn.pool(message_sums + 1, batch)


def squeeze_device_axis(batch):
    return jax.tree.map(lambda leaf: leaf[0], batch)


def make_gradient_step(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def compute_loss(weights, shard):
        batch = squeeze_device_axis(shard)
        squared_outputs = apply_model(weights, batch) ** 2
        return jbatch.nn.masked_mean(squared_outputs, batch.graph_mask, axis_name="data")

    compute_gradient = jax.jit(jax.grad(compute_loss))

    def run_step(batch):
        with jax.set_mesh(mesh):
            return compute_gradient(WEIGHTS, batch)

    return run_step


class RecordingSource:
    """A lazy source of `GRAPHS` that records every index read."""

    def __init__(self):
        self.read_indices = []

    def __len__(self):
        return len(GRAPHS)

    def __getitem__(self, index):
        self.read_indices.append(index)
        return GRAPHS[index]


def get_misconfigured_factories(mesh, rank):
    """Returns loader factories whose arguments or state depend on `rank`.

    The exception is the factory at index 6, whose mesh has only devices of rank 0.
    """

    def make_loader(graphs=GRAPHS, budget=BUDGET, sharding=mesh, **options):
        return jbatch.GraphLoader(graphs, budget, sharding=sharding, **options)

    def make_loader_at_rank_epoch():
        loader = make_loader()
        loader.set_state(loader.get_state() | {"epoch": rank}, restart=True)
        return loader

    equal_size_graphs = [make_graph(2, nodes=np.full(2, index)) for index in range(40)]
    return [
        lambda: make_loader(shuffle=True, seed=rank),
        lambda: make_loader(GRAPHS[rank::2]),
        lambda: make_loader(equal_size_graphs[:: 1 - 2 * rank]),
        lambda: make_loader(budget=jbatch.Budget(BUDGET, n_node=24 + rank)),
        make_loader_at_rank_epoch,
        lambda: jbatch.GraphStream(iter(GRAPHS[rank:]), BUDGET, sharding=mesh),
        lambda: make_loader(sharding=jax.sharding.Mesh(jax.devices()[:2], ("data",))),
        lambda: make_loader(fill={"nodes.x": rank}),
        lambda: jbatch.NeighborLoader(
            make_graph(9), [2], labels=np.full(9, rank), batch_size=2, sharding=mesh
        ),
    ]


def get_error_message(make_loader):
    """Returns the message of the `ValueError` from building and iterating a loader, or ""."""
    try:
        list(make_loader())
    except ValueError as error:
        return str(error)
    return ""


def run_two_workers(script):
    """Runs ranks 0 and 1 of `script` and returns their JSON results."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, script, str(port), rank], **options) for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def initialize_distributed(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )


def sample_on_devices(mesh):
    """Returns the seeds' node ids as predicted, and the subsampled batches of this process."""
    graph = {"num_nodes": 8, "edge_index": [[1, 2, 3, 4], [0, 1, 2, 3]]}
    budget = jbatch.Budget(n_node=5, n_edge=1, n_graph=2)
    loader = jbatch.NeighborLoader(
        graph, [1], batch_size=2, budget=budget, sharding=mesh, sample_on_device=True
    )
    return [loader.predict(lambda batch: batch.graph.nodes["n_id"]).tolist(), loader.overflows]


def main(port, rank):
    initialize_distributed(port, rank)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    source = RecordingSource()
    loader = jbatch.GraphLoader(source, BUDGET, shuffle=True, sharding=mesh, prefetch=2)
    source.read_indices.clear()
    run_step = make_gradient_step(mesh)
    steps = []
    for batch in loader:
        ids = process_allgather(batch.ids, tiled=True)
        steps.append((ids[ids >= 0].tolist(), run_step(batch).tolist()))
    result = {
        "steps": steps,
        "read_indices": list(source.read_indices),
        "state": loader.get_state(),
    }
    predict_batch = jax.jit(jax.vmap(lambda batch: apply_model(WEIGHTS, batch)))
    result["predictions"] = loader.predict(predict_batch).tolist()

    uneven_graphs = [make_graph(n_node) for n_node in (4, 1, 4, 1, 4)]
    small_budget = jbatch.Budget(n_node=5, n_edge=4, n_graph=3)
    uneven_loader = jbatch.GraphLoader(uneven_graphs, small_budget, sharding=mesh)
    uneven_step_count = len(list(uneven_loader))
    node_counts = uneven_loader.predict(lambda batch: batch.graph.n_node)
    result["uneven_epoch"] = [uneven_step_count, node_counts.tolist()]

    stacked_loader = jbatch.GraphLoader(GRAPHS, BUDGET, shuffle=True, sharding=mesh, stack=2)
    result["stacked_nodes"] = [
        process_allgather(batch.graph.nodes["x"], tiled=True).tolist() for batch in stacked_loader
    ]

    # 400 items give enough steps to be transferred in blocks and split on the devices.
    item_loader = jbatch.ItemLoader(np.arange(400), batch_size=2, sharding=mesh)
    result["item_ids"] = [
        process_allgather(batch.ids, tiled=True).ravel().tolist() for batch in item_loader
    ]

    # The first mesh divides the batch axis among the hosts, and the second the sequence axis.
    result["merged_tokens"] = []
    for devices in (np.reshape(jax.devices(), (2, 2)), np.reshape(jax.devices(), (2, 2)).T):
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("fsdp", "tp")), P("fsdp", "tp"))
        for stack in (None, 8):
            text_loader = jbatch.SequenceLoader(
                TEXTS, 4, batch_size=2, sharding=sharding, merge_device_axis=True, stack=stack
            )
            tokens = [process_allgather(batch.tokens, tiled=True) for batch in text_loader]
            predicted_tokens = text_loader.predict(lambda batch: batch.tokens, per="token")
            result["merged_tokens"] += [np.ravel(tokens).tolist(), predicted_tokens.tolist()]

    result["device_sampling"] = sample_on_devices(mesh)
    factories = get_misconfigured_factories(mesh, int(rank))
    result["errors"] = list(map(get_error_message, factories))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
