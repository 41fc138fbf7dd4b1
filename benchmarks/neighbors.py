"""Times neighbour sampling against PyG and GraphBolt, and trains GraphSAGE on Cora.

Each baseline needs a separate environment, such as conda-forge's `pyg-lib pytorch_geometric` and
`dgl=2.3.0` with `torchdata==0.7.1`. All run on one thread, on the same power-law graph and seeds.
"""

import argparse
import json
import os
import subprocess
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from common import (
    exhaust_iterable,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from flax import nnx

import jbatch
from jbatch.cli.npz import read_npz

CONFIG = {"fanouts": [15, 10, 5], "batch_size": 1024, "feature_width": 100, "rounds": 3}
MEAN_DEGREE = 20
BATCH_COUNT = 8


def make_power_law_graph(n_node):
    """Returns senders, sorted receivers and in-degrees. In- and out-degrees have exponent 3."""
    rng = np.random.default_rng(0)
    node_by_rank = rng.permutation(n_node).astype(np.int32)

    def sample_endpoints():
        return node_by_rank[(rng.random(MEAN_DEGREE * n_node) ** 2 * n_node).astype(np.int32)]

    senders = sample_endpoints()
    in_degrees = np.bincount(sample_endpoints(), minlength=n_node)
    return senders, np.arange(n_node, dtype=np.int32).repeat(in_degrees), in_degrees


def save_baseline_inputs(directory, config, in_degrees, **arrays):
    """Writes the graph's CSC offsets, the `int32` `arrays` and `config` for a baseline's script."""
    for name, array in (arrays | {"offsets": np.append(0, in_degrees.cumsum())}).items():
        np.save(Path(directory, name), array.astype(np.int32))
    Path(directory, "config.json").write_text(json.dumps(config))


def time_baseline(name, interpreter, input_directory, script_name="neighbor_peers.py", **variables):
    """Runs a baseline's script with the environment `variables`, by default on one thread."""
    script = Path(__file__).with_name(script_name)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | variables
    process = subprocess.run(
        [interpreter, script, name, input_directory],
        env=environment,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise SystemExit(f"{name} exited with status {process.returncode}:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def benchmark_sampling(n_node, interpreters):
    senders, receivers, in_degrees = make_power_law_graph(n_node)
    seeds = np.random.default_rng(1).permutation(n_node)[: BATCH_COUNT * CONFIG["batch_size"]]
    with tempfile.TemporaryDirectory() as directory:
        save_baseline_inputs(directory, CONFIG, in_degrees, senders=senders, seeds=seeds)
        baselines = {
            name: time_baseline(name, interpreter, directory)
            for name, interpreter in interpreters.items()
        }

    store = jbatch.GraphStore.from_arrays(
        n_node=[n_node],
        n_edge=[len(senders)],
        senders=senders,
        receivers=receivers,
        nodes={"x": np.ones((n_node, CONFIG["feature_width"]), np.float32)},
    )
    make_loader = partial(jbatch.NeighborLoader, fanouts=CONFIG["fanouts"], shuffle=True)
    # Compile the kernels before tracing memory.
    make_loader(jbatch.GraphStore.from_graphs(store), seeds=[0], batch_size=1)
    tracemalloc.start()
    make_loader(store[:1], seeds=[0], batch_size=1)  # A subset builds a separate index.
    index_bytes_per_edge = tracemalloc.get_traced_memory()[1] / len(senders)
    tracemalloc.stop()
    loaders = [
        make_loader(store, seeds=seeds, batch_size=CONFIG["batch_size"], features=has_features)
        for has_features in (False, True)
    ]
    epoch_seconds = measure_min_seconds(
        *(partial(exhaust_iterable, loader) for loader in loaders), rounds=CONFIG["rounds"]
    )
    report = loaders[0].report()
    batch_seconds = np.array(epoch_seconds) / len(loaders[0])

    title = f"{n_node:,} nodes and {len(senders):,} edges"
    print_table_header(
        title, "loader", "edges per batch", "ms without features", "ms with features"
    )
    print_table_row("jbatch", f"{report.sizes['n_edge'].mean():,.0f}", *(1e3 * batch_seconds))
    for name, results in baselines.items():
        milliseconds = [1e3 * result["seconds"] for result in results]
        print_table_row(name, f"{results[0]['edge_count']:,.0f}", *milliseconds)
    print(f"\n{loaders[0].budget}; overflows: {sum(loader.overflows for loader in loaders)}")
    if baselines:
        for index, (label, minimum) in enumerate([("without features", 4), ("with features", 2)]):
            baseline_seconds = min(results[index]["seconds"] for results in baselines.values())
            speedup = baseline_seconds / batch_seconds[index]
            report_target(f"speedup over the faster baseline, {label}", speedup, minimum=minimum)
    for axis in "n_node", "n_edge":
        report_target(f"fill of {axis}", report.fill[axis], minimum=0.9)
    report_target("peak bytes per edge while indexing", index_bytes_per_edge, maximum=12)


def train_model(model, loader, compute_seed_losses, epoch_count):
    """Trains `model` in place, and returns the compilation count."""
    optimizer = nnx.Optimizer(model, optax.adamw(5e-3, weight_decay=0.05), wrt=nnx.Param)
    traces = []

    @nnx.jit
    def train_step(model, optimizer, batch):
        traces.append(None)

        def compute_mean_loss(model):
            return jbatch.nn.masked_mean(compute_seed_losses(model, batch), batch.mask("n_seed"))

        optimizer.update(model, nnx.grad(compute_mean_loss)(model))

    for _ in range(epoch_count):
        for batch in loader:
            train_step(model, optimizer, batch)
    model.eval()
    return len(traces)


def compute_seed_outputs(model, batch):
    return model(batch, batch.graph.nodes["feat"])[batch.extras["n_seed"]["index"]]


def evaluate_node_classification(store):
    labels = store.field("label")
    is_test = store.field("is_test")
    is_train = ~(is_test | store.field("is_validation"))
    loader = jbatch.NeighborLoader(
        store, [10, 10], seeds=is_train, labels=labels, batch_size=128, shuffle=True
    )
    model = jbatch.models.GraphSAGE(1433, 7, dropout=0.5, rngs=nnx.Rngs(0))

    def compute_seed_losses(model, batch):
        logits = compute_seed_outputs(model, batch)
        seed_labels = batch.extras["n_seed"]["label"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, seed_labels)

    compilation_count = train_model(model, loader, compute_seed_losses, epoch_count=10)
    test_loader = jbatch.NeighborLoader(store, [-1, -1], seeds=is_test, batch_size=256)
    predictions = test_loader.predict(jax.jit(partial(compute_seed_outputs, model))).argmax(axis=1)
    print(f"\nCora node classification\n\n{loader.report()}\n")
    report_target("test accuracy", (predictions == labels[is_test]).mean(), minimum=0.84)
    report_target("compilations", compilation_count, maximum=1)


def evaluate_link_prediction(store):
    """Holds out 10% of the links in both directions, and ranks them against random pairs."""
    links = np.c_[store[0].senders, store[0].receivers]
    links = np.random.default_rng(0).permutation(links[links[:, 0] < links[:, 1]])
    test_links, train_links = np.split(links, [len(links) // 10])
    train_links = np.r_[train_links, train_links[:, ::-1]]
    train_graph = {
        "nodes": {"feat": store.field("feat")},
        "n_node": store.sizes["n_node"],
        "senders": train_links[:, 0],
        "receivers": train_links[:, 1],
    }
    store = jbatch.GraphStore.from_graphs(train_graph)
    loader = jbatch.NeighborLoader(
        store, [10, 10], seeds=train_links, negatives=1, batch_size=512, shuffle=True
    )
    model = jbatch.models.GraphSAGE(1433, 64, rngs=nnx.Rngs(0))

    def compute_scores(model, batch):
        return compute_seed_outputs(model, batch).prod(axis=-2).sum(axis=-1)

    def compute_seed_losses(model, batch):
        seed_labels = batch.extras["n_seed"]["label"]
        return optax.sigmoid_binary_cross_entropy(compute_scores(model, batch), seed_labels)

    compilation_count = train_model(model, loader, compute_seed_losses, epoch_count=10)
    test_loader = jbatch.NeighborLoader(
        store, [-1, -1], seeds=test_links, negatives=10, batch_size=128
    )
    scores = test_loader.predict(jax.jit(partial(compute_scores, model)))
    auc = (1 + np.sign(scores[:, :1] - scores[:, 1:].ravel()).mean()) / 2
    print(f"\nCora link prediction\n\n{loader.report()}\n")
    print(f"AUC: {auc:.3f}; compilations: {compilation_count}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pyg", help="path of a Python interpreter with PyG and pyg-lib")
    parser.add_argument("--dgl", help="path of a Python interpreter with DGL")
    parser.add_argument("--cora", help=".npz file of Cora, with the Planetoid split")
    parser.add_argument("--nodes", type=int, nargs="*", default=[100_000, 2_000_000])
    args = parser.parse_args()
    print_versions("flax")
    interpreters = {"PyG": args.pyg, "GraphBolt": args.dgl}
    for n_node in args.nodes:
        benchmark_sampling(n_node, {name: path for name, path in interpreters.items() if path})
    if args.cora:
        store = read_npz(args.cora)
        evaluate_node_classification(store)
        evaluate_link_prediction(store)


if __name__ == "__main__":
    main()
