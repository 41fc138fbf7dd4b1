"""Measures memory-mapped stores, gathering for many devices and hosts, and stream fill."""

import itertools
import math
import tempfile
import tracemalloc

import numpy as np
from common import (
    copy_graphs,
    exhaust_iterable,
    iterate_shuffled,
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_versions,
    report_target,
)

import jbatch
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.graphs.outputs import make_graph_gatherer
from jbatch._src.sampling.schedule import StepShape


def count_store_bytes(store):
    return sum(store.field(field.name).nbytes for field in store.columns.schema.fields)


def benchmark_disk_store(graphs, gigabytes, directory):
    dataset_bytes = count_store_bytes(jbatch.GraphStore.from_graphs(graphs))
    graph_count = math.ceil(gigabytes * 1e9 / dataset_bytes * len(graphs))

    def cycle_graphs():
        return itertools.islice(itertools.cycle(graphs), graph_count)

    tracemalloc.start()
    disk_store = jbatch.GraphStore.write(directory, cycle_graphs())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"Store of {graph_count:,} graphs and {count_store_bytes(disk_store) / 1e9:.2f} GB")
    report_target("peak heap MB to write the store", peak_bytes / 1e6, maximum=500)
    (open_seconds,) = measure_min_seconds(lambda: jbatch.GraphStore.open(directory))
    report_target("seconds to open the store", open_seconds, maximum=0.2)
    memory_store = jbatch.GraphStore.from_graphs(cycle_graphs())
    memory_loader = jbatch.GraphLoader(memory_store, batch_size=32, shuffle=True)
    disk_loader = jbatch.GraphLoader(disk_store, batch_size=32, shuffle=True)
    memory_seconds, disk_seconds = measure_min_seconds(
        lambda: exhaust_iterable(memory_loader), lambda: exhaust_iterable(disk_loader), rounds=3
    )
    report_target(
        "warm epoch from disk, speedup over memory", memory_seconds / disk_seconds, minimum=0.8
    )


def benchmark_multi_device_gather(store):
    """Times only the gather, which needs no physical devices."""
    budget = jbatch.Budget.fit(store.sizes, batch_size=32)
    plan = jbatch.BudgetSampler(store.sizes, budget, shuffle=True).epoch(0)
    address_table = AddressTable.from_columns(store.columns)

    def make_gather_function(device_count, local_devices):
        step_shape = StepShape(devices=device_count)
        gatherer = make_graph_gatherer(store.columns.schema, budget, (len(local_devices),))
        steps_per_block = max(2**21 // gatherer.step_bytes, 1)

        def gather_blocks():
            local_plan = step_shape.select_shards(step_shape.complete_steps(plan), local_devices)
            return gatherer.gather_blocks(
                GatherInput(address_table, local_plan), BlockSpec(steps_per_block)
            )

        return gather_blocks

    gather_one_device = make_gather_function(1, [0])
    gather_eight_devices = make_gather_function(8, range(8))
    gather_one_host = make_gather_function(64, [17])
    one_device_seconds, eight_device_seconds, host_seconds = measure_min_seconds(
        lambda: exhaust_iterable(gather_one_device()),
        lambda: exhaust_iterable(gather_eight_devices()),
        lambda: exhaust_iterable(gather_one_host()),
    )
    report_target(
        "time per graph, 8 devices / 1 device", eight_device_seconds / one_device_seconds, maximum=1
    )
    host_graph_count = sum(block.graph_mask.sum() for block in gather_one_host())
    print(
        f"One of 64 hosts: 1/{len(store) / host_graph_count:.1f} of the graphs, "
        f"1/{one_device_seconds / host_seconds:.0f} of the time"
    )


def report_stream_fill(store, graphs):
    budget = jbatch.Budget.fit(store.sizes, batch_size=32)
    source = itertools.chain.from_iterable(
        iterate_shuffled(graphs, seed) for seed in itertools.count()
    )
    batches = itertools.islice(jbatch.GraphStream(source, budget), 1000)
    fills = np.mean([(batch.node_mask.mean(), batch.edge_mask.mean()) for batch in batches], axis=0)
    report_target("stream fill on the limiting axis", fills.max(), minimum=0.98)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="size of the on-disk store")
    args = parser.parse_args()
    print_versions()
    for index, (name, store) in enumerate(load_datasets(args.datasets)):
        print(f"\n{name}")
        graphs = copy_graphs(store)
        benchmark_multi_device_gather(store)
        report_stream_fill(store, graphs)
        if index == 0:
            with tempfile.TemporaryDirectory() as directory:
                benchmark_disk_store(graphs, args.gigabytes, directory)


if __name__ == "__main__":
    main()
