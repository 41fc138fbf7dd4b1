"""Times training of one graph network on the input pipelines of jbatch, jraph and PyG.

Runs on the first JAX device, which is a GPU if there is one. All pipelines use the mean batch size
that jraph reaches under its conventional budget, and are timed after compilation. jbatch and jraph
feed the same two steps: the README's `scan` over a stack, and one step per call. PyG trains the
same network in torch, which needs no padding.
"""

import time
from functools import partial
from itertools import chain, count, cycle, islice

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
from common import (
    compute_conventional_budget,
    compute_geometric_mean,
    copy_graphs,
    iterate_shuffled,
    load_datasets,
    make_argument_parser,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from flax import nnx

import jbatch
from jbatch._src.loader.prefetch import prefetch_iterator
from jbatch.models import GraphNet

STACK = 16
RESIDENT_STACK_COUNT = 16
README_LOOP = "jbatch, scan"
NUMPY_LOOP = "jbatch, numpy into nnx.jit"
RESIDENT_LOOP = "resident batches, scan"


def convert_to_batch(graph):
    if isinstance(graph, jbatch.Batch):
        return graph
    return jbatch.Batch(graph, jnp.where(jraph.get_graph_padding_mask(graph), 0, -1))


def compute_features(nodes, xp):
    return xp.column_stack(jax.tree.leaves(nodes)).astype(np.float32) / 100


def compute_labels(global_fields, xp):
    return xp.arcsinh(jax.tree.leaves(global_fields)[-1].astype(np.float32))


def update_model(model, optimizer, batch):
    """Takes one optimizer step, and returns the number of real graphs."""
    batch = convert_to_batch(batch)

    def compute_loss(model):
        predictions = model(batch, compute_features(batch.graph.nodes, jnp))[:, 0]
        errors = predictions - compute_labels(batch.graph.globals, jnp)
        return jbatch.nn.masked_mean(errors**2, batch.graph_mask)

    optimizer.update(model, nnx.grad(compute_loss)(model))
    return batch.graph_mask.sum()


def make_jax_steps(make_model):
    """Returns three functions that train on a batch: by `scan`, by `jax.jit` and by `nnx.jit`."""

    def make_model_and_optimizer():
        model = make_model()
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    graphdef, state = nnx.split(make_model_and_optimizer())

    def train_step(state, batch):
        model, optimizer = nnx.merge(graphdef, state)
        graph_count = update_model(model, optimizer, batch)
        return nnx.state((model, optimizer)), graph_count

    def run_step(step, batch):
        nonlocal state
        state, graph_count = step(state, batch)
        return graph_count

    return (
        partial(run_step, jax.jit(partial(jax.lax.scan, train_step))),
        partial(run_step, jax.jit(train_step)),
        partial(nnx.jit(update_model), *make_model_and_optimizer()),
    )


def make_jax_loops(store, graphs, batch_size, make_model):
    """Returns the mean batch size, and by name a step and a factory of its endless input."""
    budget = compute_conventional_budget(store.sizes, batch_size)
    sampler = jbatch.BudgetSampler(store.sizes, budget, shuffle=True, packing="in_order")
    mean_batch_size = round(len(store) / len(sampler))
    scan_step, single_step, nnx_step = make_jax_steps(make_model)
    make_loader = partial(jbatch.GraphLoader, store, batch_size=mean_batch_size, shuffle=True)
    stacked_loader = make_loader(sharding=jax.devices()[0], stack=STACK)
    resident_batches = list(stacked_loader.repeat(steps=RESIDENT_STACK_COUNT))

    def iterate_jraph_batches():
        shuffled = chain.from_iterable(iterate_shuffled(graphs, seed) for seed in count())
        return jraph.dynamically_batch(shuffled, **budget)

    def iterate_jraph_stacks():
        batches = iterate_jraph_batches()
        while True:
            yield jax.tree.map(lambda *leaves: np.stack(leaves), *islice(batches, STACK))

    def prefetch_to_device(make_batches):
        return prefetch_iterator(map(jax.device_put, make_batches()), 2)

    return mean_batch_size, {
        README_LOOP: (scan_step, stacked_loader.repeat),
        "jbatch, jax.jit": (single_step, make_loader(sharding=jax.devices()[0]).repeat),
        NUMPY_LOOP: (nnx_step, make_loader().repeat),
        RESIDENT_LOOP: (scan_step, partial(cycle, resident_batches)),
        "jraph, scan": (scan_step, iterate_jraph_stacks),
        "jraph, scan, thread": (scan_step, partial(prefetch_to_device, iterate_jraph_stacks)),
        "jraph, jax.jit": (single_step, iterate_jraph_batches),
        "jraph, jax.jit, thread": (single_step, partial(prefetch_to_device, iterate_jraph_batches)),
    }


def make_pyg_loops(graphs, batch_size, width, layer_count, worker_counts):
    """Returns loops like those of `make_jax_loops`, for `GraphNet` written in torch."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import global_mean_pool

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    torch.set_float32_matmul_precision("high")  # JAX's default on a GPU.
    dataset = [
        Data(
            x=torch.from_numpy(compute_features(graph.nodes, np)),
            edge_index=torch.from_numpy(np.array([graph.senders, graph.receivers], np.int64)),
            y=torch.from_numpy(compute_labels(graph.globals, np)),
        )
        for graph in graphs
    ]
    encoder = torch.nn.Linear(dataset[0].x.shape[1], width)
    updates = [torch.nn.Linear(2 * width, width) for _ in range(layer_count)]
    decoder = torch.nn.Linear(width, 1)
    modules = torch.nn.ModuleList([encoder, *updates, decoder]).to(device)
    optimizer = torch.optim.Adam(modules.parameters(), 1e-3, fused=True)

    def train_step(batch):
        batch = batch.to(device, non_blocking=True)
        senders, receivers = batch.edge_index
        state = encoder(batch.x)
        for update in updates:
            messages = state.index_select(0, senders)
            sums = torch.zeros_like(state).index_add_(0, receivers, messages, alpha=0.25)
            state = state + update(torch.cat([state, sums], dim=-1)).relu()
        predictions = decoder(global_mean_pool(state, batch.batch, batch.num_graphs))[:, 0]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(predictions, batch.y).backward()
        optimizer.step()
        return batch.ptr.new_full((), batch.num_graphs)  # Reading it waits for the device.

    def make_input(worker_count):
        loader = DataLoader(
            dataset,
            batch_size,
            shuffle=True,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=device == "cuda" and worker_count > 0,
            multiprocessing_context="fork" if worker_count else None,
        )
        return lambda: chain.from_iterable(loader for _ in count())

    return {
        f"PyG, {worker_count} workers": (train_step, make_input(worker_count))
        for worker_count in worker_counts
    }


def time_calls(step, batches, call_count):
    """Returns the real graphs and the seconds of `call_count` calls."""
    start_time = time.perf_counter()
    graph_counts = [step(batch) for batch in islice(batches, call_count)]
    graph_counts[-1].tolist()
    seconds = time.perf_counter() - start_time
    return sum(np.sum(graph_count.tolist()) for graph_count in graph_counts), seconds


def measure_throughputs(loops, min_seconds, rounds):
    """Returns each loop's maximum graphs per second. Rounds are interleaved to equalize noise."""
    runs = {}
    for name, (step, make_batches) in loops.items():
        batches = make_batches()
        time_calls(step, batches, 2)
        call_count = 4
        seconds = time_calls(step, batches, call_count)[1]
        if seconds < min_seconds / 4:  # Short timings are dominated by what was prefetched.
            call_count = 32
            seconds = time_calls(step, batches, call_count)[1]
        runs[name] = step, batches, max(round(call_count * min_seconds / seconds), 4)
    throughputs = dict.fromkeys(runs, 0.0)
    for _ in range(rounds):
        for name, (step, batches, call_count) in runs.items():
            time_calls(step, batches, 4)  # Drains what was prefetched during other loops' turns.
            graph_count, seconds = time_calls(step, batches, call_count)
            throughputs[name] = max(throughputs[name], graph_count / seconds)
    return throughputs


def compute_speedups(throughputs):
    """Returns the throughput of the README's loop, divided by that of each baseline."""
    speedups = {}
    for baseline in ("jraph", "PyG", NUMPY_LOOP, RESIDENT_LOOP):
        values = [value for name, value in throughputs.items() if name.startswith(baseline)]
        if values:
            speedups[baseline] = throughputs[README_LOOP] / max(values)
    return speedups


def get_min_speedup(baseline, width, batch_size):
    if baseline == NUMPY_LOOP:
        return {8: 3, 32: 1.3}.get(batch_size, 1) if width <= 32 else 1
    if baseline == RESIDENT_LOOP:
        return 0.9
    return 2 if width <= 16 and batch_size <= 32 else 1


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--pyg-workers", type=int, nargs="*", default=[0, 1], help="none skips PyG")
    parser.add_argument("--seconds", type=float, default=0.5, help="duration of each timing")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_versions("flax", "jraph")
    speedups = {}
    for dataset_name, store in load_datasets(args.datasets):
        graphs = copy_graphs(store)
        feature_count = compute_features(graphs[0].nodes, np).shape[1]
        print_table_header(dataset_name, "width", "batch", "loop", "real graphs/s")
        for width in args.widths:
            make_model = partial(
                GraphNet, feature_count, 1, width=width, layers=args.layers, rngs=nnx.Rngs(0)
            )
            for batch_size in args.batch_sizes:
                mean_batch_size, loops = make_jax_loops(store, graphs, batch_size, make_model)
                if args.pyg_workers:
                    loops |= make_pyg_loops(
                        graphs, mean_batch_size, width, args.layers, args.pyg_workers
                    )
                throughputs = measure_throughputs(loops, args.seconds, args.rounds)
                for name, throughput in throughputs.items():
                    print_table_row(width, batch_size, name, f"{throughput:,.0f}")
                for baseline, speedup in compute_speedups(throughputs).items():
                    speedups.setdefault((baseline, width, batch_size), []).append(speedup)
    print("\nThe README's loop over each baseline at its best: (per dataset), then geometric mean")
    for (baseline, width, batch_size), values in sorted(speedups.items()):
        formatted_values = ", ".join(f"{value:.2f}" for value in values)
        report_target(
            f"{baseline}, width {width}, batch {batch_size} ({formatted_values})",
            compute_geometric_mean(values),
            minimum=get_min_speedup(baseline, width, batch_size),
        )


if __name__ == "__main__":
    main()
