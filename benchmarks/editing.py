"""Times multi-part stores, added fields, weighted sampling and transforms.

The first dataset is split into parts and transformed. If it has a binary label, it is also
class-balanced. The next two datasets are mixed at 80:20.
"""

import resource
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import jraph
import numpy as np
from common import (
    compute_mean_budget,
    copy_graphs,
    exhaust_iterable,
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_versions,
    report_target,
    run_jraph_epoch,
)

import jbatch
from jbatch import GraphLoader, GraphStore

LOADER_OPTIONS = {"batch_size": 32, "shuffle": True}


def measure_peak_bytes(function):
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def benchmark_parts(store, directory):
    paths = [Path(directory, str(index)) for index in range(256)]
    for path, ids in zip(paths, np.array_split(np.arange(len(store)), 256), strict=True):
        store[ids].save(path)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    (open_seconds,) = measure_min_seconds(partial(GraphStore.open, paths))
    report_target("seconds to open 256 parts", open_seconds, maximum=1)

    memory_seconds, parts_seconds = measure_min_seconds(
        partial(exhaust_iterable, GraphLoader(store, **LOADER_OPTIONS)),
        partial(exhaust_iterable, GraphLoader(GraphStore.open(paths), **LOADER_OPTIONS)),
    )
    report_target(
        "256 parts, speedup over one in-memory store", memory_seconds / parts_seconds, minimum=0.7
    )

    concat_bytes = measure_peak_bytes(lambda: GraphStore.concat([store, store]))
    report_target("concat, peak bytes per graph", concat_bytes / (2 * len(store)), maximum=100)
    new_field = np.zeros((store.sizes["n_node"].sum(), 8), np.float32)
    with_fields_bytes = measure_peak_bytes(lambda: store.with_fields({"nodes.new": new_field}))
    report_target(
        "with_fields, peak bytes / field bytes", with_fields_bytes / new_field.nbytes, maximum=1.2
    )


def benchmark_weighted_sampling(name, store, weights):
    graphs = copy_graphs(store)
    rng = np.random.default_rng(0)
    loader = GraphLoader(store, weights=weights, **LOADER_OPTIONS)

    def run_weighted_jraph_epoch():
        ids = rng.choice(len(graphs), len(graphs), p=weights / weights.sum())
        sampled_graphs = map(graphs.__getitem__, ids.tolist())
        exhaust_iterable(jraph.dynamically_batch(sampled_graphs, **loader.budget))

    jraph_seconds, jbatch_seconds = measure_min_seconds(
        run_weighted_jraph_epoch, partial(exhaust_iterable, loader)
    )
    report_target(f"{name}, speedup over jraph", jraph_seconds / jbatch_seconds, minimum=15)
    masks = [np.append(batch.node_mask, batch.edge_mask) for batch in loader]
    report_target(f"{name}, fill", np.mean(masks), minimum=0.97)


def keep_common_fields(stores):
    """Removes fields missing from any store, since jraph requires one tree structure."""
    names_per_store = [{field.name for field in store.columns.schema.fields} for store in stores]
    common_names = set.intersection(*names_per_store)
    return [
        store.with_fields(dict.fromkeys(names - common_names))
        for store, names in zip(stores, names_per_store, strict=True)
    ]


def apply_identity(graph, rng):
    return graph


def spin_one_millisecond(graph, rng):
    deadline = time.thread_time() + 0.001
    while time.thread_time() < deadline:
        pass
    return graph


def benchmark_transforms(store):
    graphs = copy_graphs(store)
    budget = compute_mean_budget(store.sizes, 32)
    loader = GraphLoader(store, transform=apply_identity, **LOADER_OPTIONS)
    jraph_seconds, jbatch_seconds = measure_min_seconds(
        partial(run_jraph_epoch, graphs, budget), partial(exhaust_iterable, loader), rounds=3
    )
    report_target(
        "identity transform, speedup over jraph", jraph_seconds / jbatch_seconds, minimum=2
    )
    loaders = [
        GraphLoader(
            store[:3000], transform=spin_one_millisecond, workers=worker_count, **LOADER_OPTIONS
        )
        for worker_count in (0, 2)
    ]
    serial_seconds, parallel_seconds = measure_min_seconds(
        *(partial(exhaust_iterable, loader) for loader in loaders), rounds=3
    )
    report_target(
        "1 ms transform, speedup with two workers", serial_seconds / parallel_seconds, minimum=1.6
    )


def main():
    args = make_argument_parser(__doc__).parse_args()
    (first_name, first_store), *other_datasets = load_datasets(args.datasets)
    print_versions("jraph")
    with tempfile.TemporaryDirectory() as directory:
        benchmark_parts(first_store, directory)
    for field_name in first_store[0].globals:
        labels = first_store.field(f"globals.{field_name}")
        if np.unique(labels).tolist() == [0, 1]:
            weights = jbatch.balanced_weights(labels.ravel())
            benchmark_weighted_sampling(f"{first_name} balanced", first_store, weights)
    if len(other_datasets) == 2:
        names, stores = zip(*other_datasets, strict=True)
        mixture = GraphStore.concat(keep_common_fields(stores))
        weights = np.array([0.8, 0.2])[mixture.parts] / np.bincount(mixture.parts)[mixture.parts]
        benchmark_weighted_sampling(" and ".join(names) + " at 80:20", mixture, weights)
    benchmark_transforms(first_store)


if __name__ == "__main__":
    main()
