"""Times building a store from Arrow and from PyG's `InMemoryDataset`, and measures peak heap."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import datasets
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    compute_geometric_mean,
    convert_to_pyg,
    exhaust_iterable,
    get_pyg_axes,
    load_datasets,
    make_argument_parser,
    make_in_memory_dataset,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from torch_geometric.loader import DataLoader

from jbatch import GraphStore, SequenceStore

# Runs in a new process, so that peak memory covers only the conversion.
CONVERSION_SCRIPT = """
import sys, tracemalloc, pyarrow, pyarrow.parquet
from jbatch import SequenceStore
tracemalloc.start()
SequenceStore.from_arrow(sys.argv[1], path=sys.argv[2])
print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


def make_graph_table(store):
    """Returns an Arrow table of `store` in the schema of the Hugging Face Hub's graphs-datasets."""

    def convert_to_row(graph):
        row = {"edge_index": [graph.senders.tolist(), graph.receivers.tolist()]}
        feature_trees = {"node_feat": graph.nodes, "edge_attr": graph.edges, "y": graph.globals}
        for name, tree in feature_trees.items():
            leaves = jax.tree.leaves(tree)
            if leaves:
                row[name] = leaves[0].tolist()
        return row | {"num_nodes": int(graph.n_node[0])}

    return pa.Table.from_pylist(list(map(convert_to_row, store)))


def make_token_table(row_count, include_text):
    """Returns an Arrow table that resembles a tokenized dataset of paragraphs."""
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.gamma(1.5, 57, row_count).astype(int) + 1])
    token_ids = rng.integers(0, 30_000, offsets[-1], np.int32)
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, token_ids),
        "attention_mask": pa.ListArray.from_arrays(offsets, np.ones(len(token_ids), np.int8)),
        "label": rng.integers(0, 2, row_count),
    }
    if include_text:
        columns["text"] = ['"Word"\n' + "word " * length for length in np.diff(offsets)]
    return pa.table(columns)


def benchmark_from_arrow(name, table, store_class, read_rows):
    """Returns the speedups of `from_arrow` over `read_rows` and over `Table.to_pylist`."""
    dataset = datasets.Dataset(pa.Table.from_batches(table.to_batches(1000)))
    shuffled_dataset = dataset.shuffle(0)
    arrow_seconds, shuffled_seconds, rowwise_seconds, pylist_seconds = measure_min_seconds(
        partial(store_class.from_arrow, dataset),
        partial(store_class.from_arrow, shuffled_dataset),
        lambda: read_rows(iter(dataset)),
        table.to_pylist,
        rounds=2,
    )
    rowwise_speedup = rowwise_seconds / arrow_seconds
    shuffled_speedup = rowwise_seconds / shuffled_seconds
    pylist_speedup = pylist_seconds / arrow_seconds
    microseconds_per_row = arrow_seconds / len(table) * 1e6
    print_table_row(name, microseconds_per_row, rowwise_speedup, shuffled_speedup, pylist_speedup)
    return rowwise_speedup, pylist_speedup


def benchmark_in_memory_dataset(name, store):
    """Returns the speedup over a PyG epoch of converting an uncached `InMemoryDataset`."""
    # PyG's loader gets a separate dataset, since iterating fills the dataset's graph cache.
    uncached_dataset, cached_dataset = map(make_in_memory_dataset, [convert_to_pyg(store)] * 2)
    loader = DataLoader(cached_dataset, batch_size=32, shuffle=True)
    axes = get_pyg_axes(uncached_dataset.slices)
    shuffled_dataset = uncached_dataset.shuffle()
    exhaust_iterable(loader)
    *conversion_seconds, pyg_seconds = measure_min_seconds(
        partial(GraphStore.from_graphs, uncached_dataset, axes=axes),
        partial(GraphStore.from_graphs, shuffled_dataset, axes=axes),
        partial(GraphStore.from_graphs, cached_dataset, axes=axes),
        partial(exhaust_iterable, loader),
        rounds=3,
    )
    speedups = [pyg_seconds / seconds for seconds in conversion_seconds]
    print_table_row(name, conversion_seconds[0] / len(store) * 1e6, *speedups)
    return speedups[0]


def measure_peak_megabytes(input_megabytes):
    """Returns the peak heap in MB of converting one Parquet row group of `input_megabytes`."""
    with tempfile.TemporaryDirectory() as directory:
        input_directory = Path(directory, "parquet")
        input_directory.mkdir()
        values = np.random.default_rng(0).integers(0, 2**62, 2**17)
        chunk = pa.ListArray.from_arrays(np.arange(0, 2**17 + 1, 2**9), values)
        table = pa.table({"ids": pa.chunked_array([chunk] * input_megabytes)})
        options = {"row_group_size": len(table), "use_dictionary": False, "compression": "none"}
        pq.write_table(table, input_directory / "part-0.parquet", **options)
        output_directory = Path(directory, "store")
        command = [sys.executable, "-c", CONVERSION_SCRIPT, input_directory, output_directory]
        return int(subprocess.check_output(command)) // 10**6


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=5000, help="maximum examples per dataset")
    parser.add_argument("--megabytes", type=int, default=2048, help="size of the Parquet input")
    args = parser.parse_args()
    print_versions("pyarrow", "datasets", "torch_geometric")
    stores = {name: store[: args.rows] for name, store in load_datasets(args.datasets)}

    columns = ("µs per row", "speedup over row by row", "shuffled", "speedup over to_pylist")
    print_table_header("Hugging Face Dataset to store", "dataset", *columns)
    name, first_store = next(iter(stores.items()))
    table = make_graph_table(first_store)
    arrow_speedups = {name: benchmark_from_arrow(name, table, GraphStore, GraphStore.from_graphs)}
    for name, include_text in {"tokens": False, "tokens and text": True}.items():
        table = make_token_table(args.rows, include_text)
        arrow_speedups[name] = benchmark_from_arrow(
            name, table, SequenceStore, SequenceStore.from_sequences
        )

    columns = ("µs per graph", "speedup over a PyG epoch", "shuffled", "after iteration")
    print_table_header("InMemoryDataset to store", "dataset", *columns)
    pyg_speedups = [benchmark_in_memory_dataset(name, store) for name, store in stores.items()]

    print()
    for name, (rowwise_speedup, pylist_speedup) in arrow_speedups.items():
        report_target(f"from_arrow on {name}, speedup over row by row", rowwise_speedup, minimum=20)
        report_target(f"from_arrow on {name}, speedup over to_pylist", pylist_speedup, minimum=10)
    mean_speedup = compute_geometric_mean(pyg_speedups)
    report_target("InMemoryDataset to store, speedup over a PyG epoch", mean_speedup, minimum=20)
    peak_megabytes = measure_peak_megabytes(args.megabytes)
    report_target(
        f"peak heap MB to convert {args.megabytes} MB of Parquet", peak_megabytes, maximum=500
    )


if __name__ == "__main__":
    main()
