"""Times GraphSAGE trimmed by hop: a step against an untrimmed one, and an epoch against PyG.

PyG needs a separate environment, such as conda-forge's `pyg-lib pytorch_geometric`. It uses
`trim_to_layer`. Both libraries train the same model with Adam, on all cores.

With an accelerator, it instead times whole steps under three ways of sampling and transferring.
"""

import argparse
import os
import tempfile
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import (
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from flax import nnx
from neighbors import make_power_law_graph, save_baseline_inputs, time_baseline

import jbatch

CONFIG = {
    "fanouts": [15, 10, 5],
    "feature_width": 100,
    "width": 256,
    "class_count": 47,
    "rounds": 2,
}
BATCH_COUNT = 8
# The steps of one timed run on an accelerator, for the fast loaders and for the default one.
ACCELERATOR_BATCH_COUNT = 256
DEFAULT_LOADER_BATCH_COUNT = 16


def apply_trimmed(model, batch):
    return model(batch, batch.graph.nodes["x"])


def apply_untrimmed(model, batch):
    """Runs every layer on every node and edge, with the product before the aggregation."""
    state = batch.graph.nodes["x"]
    senders = batch.graph.senders
    in_degrees = jnp.maximum(jbatch.nn.sum_messages(jnp.ones((len(senders), 1)), batch), 1)
    layers = zip(model.self_layers, model.neighbor_layers, strict=True)
    for depth, (self_layer, neighbor_layer) in enumerate(layers):
        state = jax.nn.relu(state) if depth else state
        messages = neighbor_layer(state)[senders]
        state = self_layer(state) + jbatch.nn.sum_messages(messages, batch) / in_degrees
    return state


def make_step(apply_model):
    """Returns a jitted training step, and the initial parameters with their optimiser state."""
    model = jbatch.models.GraphSAGE(
        CONFIG["feature_width"],
        CONFIG["class_count"],
        width=CONFIG["width"],
        layers=len(CONFIG["fanouts"]),
        rngs=nnx.Rngs(0),
    )
    graphdef, params, other_state = nnx.split(model, nnx.Param, ...)
    optimizer = optax.adam(1e-3)

    def compute_loss(params, batch):
        seeds = batch.extras["n_seed"]
        logits = apply_model(nnx.merge(graphdef, params, other_state, copy=True), batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits[seeds["index"]], seeds["label"]
        )
        return jbatch.nn.masked_mean(losses, batch.mask("n_seed"))

    @jax.jit
    def train_step(state, batch):
        loss, gradients = jax.value_and_grad(compute_loss)(state[0], batch)
        updates, optimizer_state = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), optimizer_state), loss

    return train_step, (params, optimizer.init(params))


def run_steps(train_step, state, batches):
    """Trains on `batches`, and returns the last loss."""
    for batch in batches:
        state, loss = train_step(state, batch)
    return float(loss)


def make_store(node_count, senders, receivers, rng):
    return jbatch.GraphStore.from_arrays(
        n_node=[node_count],
        n_edge=[len(senders)],
        senders=senders,
        receivers=receivers,
        nodes={"x": rng.random((node_count, CONFIG["feature_width"]), np.float32)},
    )


def compare_loaders(store, batch_size, rng):
    """Times training loops, with their sampling and transfers, on the default device."""
    seeds = rng.permutation(store.sizes["n_node"][0])[: ACCELERATOR_BATCH_COUNT * batch_size]
    labels = rng.integers(CONFIG["class_count"], size=len(seeds), dtype=np.int32)
    options = {"seeds": seeds, "labels": labels, "batch_size": batch_size, "shuffle": True}
    make_loader = partial(jbatch.NeighborLoader, store, CONFIG["fanouts"], **options)
    default_loader = make_loader()
    make_loader = partial(make_loader, budget=default_loader.budget, sharding=jax.devices()[0])
    threaded_loader = make_loader(workers=4, features=False)
    device_loader = make_loader(sample_on_device=True)
    trimmed_step, state = make_step(apply_trimmed)
    untrimmed_step, _ = make_step(apply_untrimmed)

    @jax.jit
    def gather_and_train(features, state, batch):
        nodes = batch.graph.nodes | {"x": features[batch.graph.nodes["n_id"]]}
        return trimmed_step(state, batch._replace(graph=batch.graph._replace(nodes=nodes)))

    def time_steps(train_step, batches, step_count=ACCELERATOR_BATCH_COUNT):
        step_count = min(step_count, len(batches))
        run_steps(train_step, state, islice(batches, 3))
        (seconds,) = measure_min_seconds(
            lambda: run_steps(train_step, state, islice(batches, step_count)),
            rounds=CONFIG["rounds"],
        )
        return 1e3 * seconds / step_count

    title = f"{store.sizes['n_node'][0]:,} nodes, {batch_size:,} seeds"
    print_table_header(title, "run", "ms per step")
    default_ms = time_steps(untrimmed_step, default_loader, DEFAULT_LOADER_BATCH_COUNT)
    print_table_row("numpy batches with features, untrimmed", f"{default_ms:.2f}")
    features = jax.device_put(store.field("x"))
    threaded_ms = time_steps(partial(gather_and_train, features), threaded_loader)
    print_table_row("workers=4, features on the device, trimmed", f"{threaded_ms:.2f}")
    device_ms = time_steps(trimmed_step, device_loader)
    print_table_row("sample_on_device=True, trimmed", f"{device_ms:.2f}")
    step_ms = time_steps(trimmed_step, [device_loader.epoch(0)[0]] * len(device_loader))
    print_table_row("trimmed step alone", f"{step_ms:.2f}")
    report_target("speedup with four workers", default_ms / threaded_ms, minimum=15)
    report_target("speedup with sample_on_device", default_ms / device_ms, minimum=30)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pyg", help="path of a Python interpreter with PyG and pyg-lib")
    parser.add_argument("--nodes", type=int, default=2_000_000)
    parser.add_argument("--seeds", type=int, help="the seeds in a batch: 256, or 1024 for loaders")
    parser.add_argument(
        "--compare-loaders",
        action=argparse.BooleanOptionalAction,
        default=jax.default_backend() != "cpu",
        help="compare ways of sampling and transferring; the default with an accelerator",
    )
    args = parser.parse_args()
    args.seeds = args.seeds or (1024 if args.compare_loaders else 256)
    print_versions("flax")
    senders, receivers, in_degrees = make_power_law_graph(args.nodes)
    rng = np.random.default_rng(1)
    if args.compare_loaders:
        compare_loaders(make_store(args.nodes, senders, receivers, rng), args.seeds, rng)
        return
    seeds = rng.permutation(args.nodes)[: BATCH_COUNT * args.seeds]
    pyg_seconds = None
    if args.pyg:
        with tempfile.TemporaryDirectory() as directory:
            config = CONFIG | {"batch_size": args.seeds}
            save_baseline_inputs(directory, config, in_degrees, senders=senders, seeds=seeds)
            core_count = str(os.process_cpu_count())
            threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], core_count)
            results = time_baseline(
                "PyG training", args.pyg, directory, "neighbor_mode_peers.py", **threads
            )
            pyg_seconds = results["training"]["seconds"]

    store = make_store(args.nodes, senders, receivers, rng)
    make_loader = partial(jbatch.NeighborLoader, store, CONFIG["fanouts"], shuffle=True)
    labels = rng.integers(CONFIG["class_count"], size=len(seeds), dtype=np.int32)
    loader = make_loader(seeds=seeds, labels=labels, batch_size=args.seeds)
    batches = [jax.device_put(loader.epoch(0)[0])]
    run_trimmed = partial(run_steps, *make_step(apply_trimmed))
    run_untrimmed = partial(run_steps, *make_step(apply_untrimmed))
    loss_difference = abs(run_trimmed(batches) - run_untrimmed(batches))
    step_seconds, untrimmed_seconds, epoch_seconds = measure_min_seconds(
        partial(run_trimmed, batches),
        partial(run_untrimmed, batches),
        partial(run_trimmed, loader),
        rounds=CONFIG["rounds"],
    )
    loop_seconds = epoch_seconds / len(loader)
    print_table_header(f"{args.nodes:,} nodes, {args.seeds:,} seeds", "run", "ms per step")
    print_table_row("trimmed step", 1e3 * step_seconds)
    print_table_row("untrimmed step", 1e3 * untrimmed_seconds)
    print_table_row("epoch, with sampling", 1e3 * loop_seconds)
    if pyg_seconds:
        print_table_row("PyG epoch, with sampling", 1e3 * pyg_seconds)
        report_target("speedup of an epoch over PyG", pyg_seconds / loop_seconds, minimum=3)
    report_target("speedup of a step by trimming", untrimmed_seconds / step_seconds, minimum=10)
    report_target("difference of the losses", loss_difference, maximum=1e-4)

    fill_seeds = rng.permutation(args.nodes)[: 32 * 1024]
    fill = make_loader(seeds=fill_seeds, batch_size=1024, features=False).report().fill
    min_fill = min(value for key, value in fill.items() if key.endswith(("n_node", "n_edge")))
    report_target("lowest fill of a hop at 1,024 seeds", min_fill, minimum=0.85)


if __name__ == "__main__":
    main()
