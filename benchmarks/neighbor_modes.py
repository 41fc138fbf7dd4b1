"""Times disjoint and temporal neighbour sampling against PyG and dgf, and `workers=`.

Each baseline needs a separate environment: conda-forge's `pyg-lib pytorch_geometric`, and PyPI's
`dgf-nightly` on Python 3.13. All sample on one thread, from the same power-law graph and seeds.
Only jbatch pads its batches.
"""

import argparse
import sys
import tempfile
from functools import partial

import numpy as np
from common import (
    exhaust_iterable,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from neighbors import make_power_law_graph, save_baseline_inputs, time_baseline

import jbatch

CONFIG = {"fanouts": [15, 10, 5], "batch_size": 1024, "rounds": 3}
BATCH_COUNT = 4
WORKER_BATCH_COUNT = 48
MAX_TIME = 2**30
FEATURE_WIDTH = 100
PEER_SCRIPT = "neighbor_mode_peers.py"


def time_batches(*loaders):
    """Returns each loader's seconds per batch."""
    epochs = [partial(exhaust_iterable, loader) for loader in loaders]
    epoch_seconds = measure_min_seconds(*epochs, rounds=CONFIG["rounds"])
    return [seconds / len(loader) for seconds, loader in zip(epoch_seconds, loaders, strict=True)]


def benchmark_modes(store, seeds, seed_times, baselines):
    options_by_mode = {"disjoint": {"disjoint": True, "features": False}}
    for strategy in "uniform", "last":
        options_by_mode[strategy] = {
            "time_field": "time",
            "seed_times": seed_times,
            "temporal_strategy": strategy,
            "features": ["time"],  # PyG gathers the times too.
        }
    for mode, options in options_by_mode.items():
        loader = jbatch.NeighborLoader(
            store, CONFIG["fanouts"], seeds=seeds, batch_size=CONFIG["batch_size"], **options
        )
        (seconds,) = time_batches(loader)
        title = mode if mode == "disjoint" else f"temporal, {mode}"
        print_table_header(title, "loader", "edges per batch", "ms per batch")
        print_table_row("jbatch", f"{loader.report().sizes['n_edge'].mean():,.0f}", 1e3 * seconds)
        results = {name: modes[mode] for name, modes in baselines.items() if mode in modes}
        for name, result in results.items():
            print_table_row(name, f"{result['edge_count']:,.0f}", 1e3 * result["seconds"])
        if results:
            speedup = min(result["seconds"] for result in results.values()) / seconds
            report_target("speedup over the faster baseline", speedup, minimum=4)


def benchmark_workers(store, seeds):
    print_table_header("workers", "features", "ms with 0", "ms with 2")
    make_loader = partial(
        jbatch.NeighborLoader,
        store,
        CONFIG["fanouts"],
        seeds=seeds,
        batch_size=CONFIG["batch_size"],
    )
    budget = make_loader().budget
    speedups = {}
    for label, features in ("none", False), (f"{FEATURE_WIDTH} floats", ["x"]):
        seconds = time_batches(
            *(make_loader(budget=budget, features=features, workers=count) for count in (0, 2))
        )
        print_table_row(label, 1e3 * seconds[0], 1e3 * seconds[1])
        speedups[label] = seconds[0] / seconds[1]
    for label, speedup in speedups.items():
        report_target(f"speedup of two workers, features: {label}", speedup, minimum=1.6)


def compare_with_checkout(checkout, input_directory):
    """Times one shared subgraph per batch here and in `checkout`, in alternating processes."""
    run = partial(time_baseline, "jbatch", sys.executable, input_directory, PEER_SCRIPT)
    rounds = [(run(), run(PYTHONPATH=checkout)) for _ in range(2)]
    seconds, other_seconds = (
        min(result["shared"]["seconds"] for result in results)
        for results in zip(*rounds, strict=True)
    )
    report_target(f"time of plain sampling over {checkout}", seconds / other_seconds, maximum=1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pyg", help="path of a Python interpreter with PyG and pyg-lib")
    parser.add_argument("--dgf", help="path of a Python interpreter with dgf-nightly")
    parser.add_argument("--checkout", help="another checkout of jbatch, to compare plain sampling")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    args = parser.parse_args()
    print_versions()
    senders, receivers, in_degrees = make_power_law_graph(args.nodes)
    rng = np.random.default_rng(1)
    # Each receiver's edges are sorted by time, as PyG requires under is_sorted=True.
    keys = receivers.astype(np.int64) * MAX_TIME + rng.integers(MAX_TIME, size=len(senders))
    times = np.sort(keys) % MAX_TIME
    all_seeds = rng.permutation(args.nodes)[: WORKER_BATCH_COUNT * CONFIG["batch_size"]]
    seeds = all_seeds[: BATCH_COUNT * CONFIG["batch_size"]]
    seed_times = rng.integers(MAX_TIME // 2, MAX_TIME, len(seeds))
    with tempfile.TemporaryDirectory() as directory:
        arrays = {"senders": senders, "times": times, "seeds": seeds, "seed_times": seed_times}
        save_baseline_inputs(directory, CONFIG, in_degrees, **arrays)
        baselines = {
            name: time_baseline(name, interpreter, directory, PEER_SCRIPT)
            for name, interpreter in {"PyG": args.pyg, "dgf": args.dgf}.items()
            if interpreter
        }
        if args.checkout:
            save_baseline_inputs(directory, CONFIG, in_degrees, seeds=all_seeds)
            compare_with_checkout(args.checkout, directory)
    store = jbatch.GraphStore.from_arrays(
        n_node=[args.nodes],
        n_edge=[len(senders)],
        senders=senders,
        receivers=receivers,
        nodes={"x": np.ones((args.nodes, FEATURE_WIDTH), np.float32)},
        edges={"time": times},
    )
    benchmark_modes(store, seeds, seed_times, baselines)
    benchmark_workers(store, all_seeds)


if __name__ == "__main__":
    main()
