"""Times graph batching against jraph, PyG and a memory copy, on one thread."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial

import jax
import jraph
import numpy as np
from chart import save_chart
from common import (
    BATCH_SIZES,
    compute_conventional_budget,
    compute_geometric_mean,
    compute_mean_budget,
    convert_to_pyg,
    copy_graphs,
    exhaust_iterable,
    iterate_shuffled,
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
    run_jraph_epoch,
)
from torch_geometric.loader import DataLoader

import jbatch

COPY_CHUNK_BYTES = 2**21
# In the order of the results of `measure_list_speedups`.
MIN_LIST_SPEEDUPS = {
    "dynamically_batch": 2.5,
    "collate": 2.5,
    "lazy source": 2,
    "stream": 2.5,
    "from_graphs": 2,
    "store[i]": 4,
}
FIRST_BATCH_SCRIPT = """
import time, jax
start_time = time.perf_counter()
import jbatch
store = jbatch.GraphStore.from_graphs([{"num_nodes": 3}] * 64)
next(iter(jbatch.GraphLoader(store, batch_size=8, shuffle=True)))
print(time.perf_counter() - start_time)
"""


def count_array_bytes(graphs):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(graphs))


def copy_in_chunks(buffer):
    """Copies `buffer` in chunks that fit in the CPU cache, which is faster than one large copy."""
    for offset in range(0, len(buffer), COPY_CHUNK_BYTES):
        buffer[offset : offset + COPY_CHUNK_BYTES].copy()


def measure_epoch_speedups(store, graphs):
    """Returns a row per batch size: jraph's graphs/s, then each alternative's speedup over it."""
    pyg_graphs = convert_to_pyg(graphs)
    buffer = np.ones(count_array_bytes(graphs), np.uint8)
    results = []
    for batch_size in BATCH_SIZES:
        budget = compute_mean_budget(store.sizes, batch_size)
        loaders = [
            jbatch.GraphLoader(store, budget, shuffle=True, packing="in_order"),
            jbatch.GraphLoader(store, batch_size=batch_size, shuffle=True),
            DataLoader(pyg_graphs, batch_size, shuffle=True),
        ]
        jraph_seconds, *alternative_seconds = measure_min_seconds(
            partial(run_jraph_epoch, graphs, budget),
            *(partial(exhaust_iterable, loader) for loader in loaders),
            partial(copy_in_chunks, buffer),
            rounds=3,
        )
        speedups = [jraph_seconds / seconds for seconds in alternative_seconds]
        results.append([len(graphs) / jraph_seconds, *speedups])
    return np.array(results)


def measure_list_speedups(store, graphs):
    """Returns the speedups over jraph of the APIs that take a list of graphs."""
    budget = compute_mean_budget(store.sizes, 32)
    sampler = jbatch.BudgetSampler(store.sizes, budget, shuffle=True)
    graph_lists = [[graphs[index] for index in ids] for ids in sampler]
    lazy_loader = jbatch.GraphLoader(graphs, budget, sizes=store.sizes, shuffle=True)
    jraph_seconds, dynamic_seconds, *other_seconds, jraph_collate_seconds, collate_seconds = (
        measure_min_seconds(
            lambda: run_jraph_epoch(graphs, budget),
            lambda: exhaust_iterable(jbatch.dynamically_batch(iterate_shuffled(graphs), **budget)),
            lambda: exhaust_iterable(lazy_loader),
            lambda: exhaust_iterable(jbatch.GraphStream(iterate_shuffled(graphs), budget)),
            lambda: jbatch.GraphStore.from_graphs(graphs),
            lambda: exhaust_iterable(store[index] for index in range(len(store))),
            lambda: exhaust_iterable(
                jraph.pad_with_graphs(jraph.batch_np(graph_list), **budget)
                for graph_list in graph_lists
            ),
            lambda: exhaust_iterable(
                jbatch.collate(graph_list, budget) for graph_list in graph_lists
            ),
            rounds=3,
        )
    )
    return [
        jraph_seconds / dynamic_seconds,
        jraph_collate_seconds / collate_seconds,
        *(jraph_seconds / seconds for seconds in other_seconds),
    ]


def measure_memory_ratio(graphs):
    tracemalloc.start()
    store = jbatch.GraphStore.from_graphs(graphs)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return allocated_bytes / (1.1 * count_array_bytes(graphs) + 32 * len(store))


def compute_fill_ratios(sizes, batch_size):
    """Returns the fraction of real node and edge slots under each padding strategy."""
    real_slot_count = sum(int(axis_sizes.sum()) for axis_sizes in sizes.values())

    def compute_fill(budget, **options):
        batch_count = len(jbatch.BudgetSampler(sizes, budget, shuffle=True, **options))
        return real_slot_count / batch_count / (budget.n_node + budget.n_edge)

    worst_case_budget = jbatch.Budget.fit(sizes, batch_size=batch_size, exact=True)
    plan = jbatch.BudgetSampler(sizes, worst_case_budget, shuffle=True, packing="in_order").epoch(0)
    power_of_two_slot_count = sum(
        1 << int(total).bit_length()
        for axis_sizes in sizes.values()
        for total in plan.totals(axis_sizes)
    )
    conventional_budget = compute_conventional_budget(sizes, batch_size)
    return {
        "jbatch, defaults": compute_fill(jbatch.Budget.fit(sizes, batch_size=batch_size)),
        "jraph, conventional budget": compute_fill(conventional_budget, packing="in_order"),
        "powers of two": real_slot_count / power_of_two_slot_count,
        "worst case": compute_fill(worst_case_budget, packing="in_order"),
    }


def measure_first_batch_seconds():
    """Returns a new process's seconds to its first batch, with a cold and a warm numba cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache_directory}
        command = [sys.executable, "-c", FIRST_BATCH_SCRIPT]
        seconds = [float(subprocess.check_output(command, env=environment)) for _ in range(4)]
    return seconds[0], min(seconds[1:])


def print_epoch_results(name, results):
    columns = (results / [1000, 1, 1, 1, 1]).T
    cells = [" / ".join(f"{value:.{int(value < 10)}f}" for value in column) for column in columns]
    print_table_row(name, *cells)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--chart", help="output path for a chart of speedup and fill at batch 32")
    args = parser.parse_args()
    print_versions("jraph", "torch_geometric")
    columns = ("in order", "defaults", "PyG", "memory copy")
    title = "Shuffled epoch, speedup over jraph at batch 8 / 32 / 256"
    print_table_header(title, "dataset", "jraph, k graphs/s", *columns)
    epoch_results = []
    list_speedups = {}
    memory_ratios = []
    dataset_fills = []
    for name, store in load_datasets(args.datasets):
        graphs = copy_graphs(store)
        epoch_results.append(measure_epoch_speedups(store, graphs))
        print_epoch_results(name, epoch_results[-1])
        list_speedups[name] = measure_list_speedups(store, graphs)
        dataset_fills.append(compute_fill_ratios(store.sizes, 32))
        memory_ratios.append(measure_memory_ratio(graphs))
    mean_results = compute_geometric_mean(epoch_results)
    print_epoch_results("geometric mean", mean_results)

    title = "From a list of graphs, speedup over jraph at batch 32"
    print_table_header(title, "dataset", *MIN_LIST_SPEEDUPS)
    mean_list_speedups = compute_geometric_mean(list(list_speedups.values()))
    for name, speedups in list_speedups.items():
        print_table_row(name, *speedups)
    print_table_row("geometric mean", *mean_list_speedups)

    mean_fills = {
        strategy: np.mean([fills[strategy] for fills in dataset_fills])
        for strategy in dataset_fills[0]
    }
    print_table_header("Node and edge fill at batch 32, mean over datasets", *mean_fills)
    print_table_row(*(f"{fill:.1%}" for fill in mean_fills.values()))
    if args.chart:
        save_chart(args.chart, dict(zip(columns, mean_results[1, 1:], strict=True)), mean_fills)

    print()
    for index, minimum in enumerate((25, 30, 40)):
        report_target(
            f"in order at batch {BATCH_SIZES[index]}", mean_results[index, 1], minimum=minimum
        )
    report_target("in order, slowest dataset", np.array(epoch_results)[:, :, 1].min(), minimum=10)
    report_target("defaults at batch 32", mean_results[1, 2], minimum=50)
    for (name, minimum), speedup in zip(MIN_LIST_SPEEDUPS.items(), mean_list_speedups, strict=True):
        report_target(name, speedup, minimum=minimum)
    report_target("memory / (1.1 x array bytes + 32 per graph)", max(memory_ratios), maximum=1)
    cold_seconds, warm_seconds = measure_first_batch_seconds()
    report_target("seconds to the first batch, cold cache", cold_seconds, maximum=4)
    report_target("seconds to the first batch, warm cache", warm_seconds, maximum=1)


if __name__ == "__main__":
    main()
