"""Times device transfer with `sharding=` against jraph with `device_put`.

Uses all JAX devices; for several, jraph's batches are stacked first.
On a CPU, set JAX_NUM_CPU_DEVICES to simulate several.
"""

from collections import deque
from functools import partial

import jax
import jraph
import numpy as np
from common import (
    BATCH_SIZES,
    compute_geometric_mean,
    compute_mean_budget,
    copy_graphs,
    iterate_shuffled,
    load_datasets,
    make_argument_parser,
    make_data_sharding,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
    transfer_to_devices,
)

import jbatch


def exhaust_and_block(batches):
    jax.block_until_ready(list(deque(batches, maxlen=1)))


def run_sharded_jraph_epoch(graphs, budget, sharding):
    batches = jraph.dynamically_batch(iterate_shuffled(graphs), **budget)
    if isinstance(sharding, jax.Device):
        exhaust_and_block(map(jax.device_put, batches))
        return
    exhaust_and_block(transfer_to_devices(batches, sharding))


def measure_speedups(store, graphs, batch_size, sharding):
    """Returns the speedups over jraph of in-order packing and of the default options."""
    budget = compute_mean_budget(store.sizes, batch_size)
    options = {"shuffle": True, "sharding": sharding}
    jraph_seconds, *jbatch_seconds = measure_min_seconds(
        partial(run_sharded_jraph_epoch, graphs, budget, sharding),
        partial(
            exhaust_and_block, jbatch.GraphLoader(store, budget, packing="in_order", **options)
        ),
        partial(exhaust_and_block, jbatch.GraphLoader(store, batch_size=batch_size, **options)),
        rounds=3,
    )
    return [jraph_seconds / seconds for seconds in jbatch_seconds]


def print_speedups(name, speedups):
    cells = [
        " / ".join(f"{speedup:.1f}" for speedup in column) for column in np.transpose(speedups)
    ]
    print_table_row(name, *cells)


def main():
    args = make_argument_parser(__doc__).parse_args()
    device_count = jax.device_count()
    sharding = jax.devices()[0] if device_count == 1 else make_data_sharding()
    print_versions("jraph")
    title = f"Epoch on {device_count} devices, speedup over jraph at batch 8 / 32 / 256"
    print_table_header(title, "dataset", "in order", "defaults")
    speedups = []
    for name, store in load_datasets(args.datasets):
        graphs = copy_graphs(store)
        speedups.append(
            [measure_speedups(store, graphs, batch_size, sharding) for batch_size in BATCH_SIZES]
        )
        print_speedups(name, speedups[-1])
    mean_speedups = compute_geometric_mean(speedups)
    print_speedups("geometric mean", mean_speedups)
    print()
    min_speedup = 15 if device_count == 1 else 12
    for batch_size, (in_order_speedup, _) in zip(BATCH_SIZES, mean_speedups, strict=True):
        report_target(f"in order at batch {batch_size}", in_order_speedup, minimum=min_speedup)
    if device_count == 1:
        report_target("defaults at batch 32", mean_speedups[1][1], minimum=20)


if __name__ == "__main__":
    main()
