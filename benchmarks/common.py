"""Timing, datasets and table output shared by the benchmarks."""

import argparse
import gc
import platform
import time
import warnings
from collections import deque
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import jax
import jraph
import numpy as np

import jbatch
from jbatch.cli.npz import read_npz

warnings.filterwarnings("ignore", "The largest graph forces")
BATCH_SIZES = (8, 32, 256)
MIN_SECONDS_PER_ROUND = 0.05


def make_argument_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "datasets", nargs="*", help=".npz files of graphs, or 'built-in' (the default)"
    )
    return parser


def load_datasets(paths):
    """Lazily yields the name and the store of each dataset in `paths`."""
    for path in paths or ["built-in"]:
        store = jbatch.datasets.program_graphs().all if path == "built-in" else read_npz(path)
        yield Path(path).stem, store


def print_versions(*packages):
    versions = [f"{name} {version(name)}" for name in ("jax", "numpy", "numba", *packages)]
    print(f"Python {platform.python_version()},", ", ".join(versions))
    print(f"Device: {jax.devices()[0].device_kind}")


def exhaust_iterable(iterable):
    deque(iterable, maxlen=1)


def measure_min_seconds(*functions, rounds=5):
    """Returns each function's minimum run time. Runs are interleaved to equalize system noise."""
    gc.collect()
    gc.freeze()  # One function's input data must not slow garbage collection in the others.
    min_seconds = [np.inf] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            # Short runs are repeated, since the first call finds the CPU caches cold.
            total_seconds = 0.0
            while total_seconds < MIN_SECONDS_PER_ROUND:
                start_time = time.perf_counter()
                function()
                seconds = time.perf_counter() - start_time
                min_seconds[index] = min(min_seconds[index], seconds)
                total_seconds += seconds
    gc.unfreeze()
    return min_seconds


def copy_graphs(store):
    """Returns a list of graphs that own their numpy arrays, which is jraph's usual input."""
    return [jax.tree.map(np.array, graph) for graph in store]


def convert_to_pyg(graphs):
    """Returns a list of PyG `Data` with attributes named like `nodes_x` and `globals_y`."""
    import torch
    from torch_geometric.data import Data

    torch.set_num_threads(1)

    def convert_graph(graph):
        edge_index = np.array([graph.senders, graph.receivers], np.int64)
        data = Data(edge_index=torch.tensor(edge_index))
        for prefix in ("nodes", "edges", "globals"):
            for name, array in (getattr(graph, prefix) or {}).items():
                data[f"{prefix}_{name}"] = torch.tensor(array)
        data.num_nodes = int(graph.n_node[0])
        return data

    return list(map(convert_graph, graphs))


def get_pyg_axes(keys):
    """Returns the `axes=` argument for the attribute names that `convert_to_pyg` assigns."""
    return {key: f"n_{key[:4]}" for key in keys if key.startswith(("nodes_", "edges_"))}


def make_in_memory_dataset(graphs, transform=None):
    from torch_geometric.data import InMemoryDataset

    dataset = InMemoryDataset(transform=transform)
    dataset.data, dataset.slices = InMemoryDataset.collate(graphs)
    return dataset


def compute_mean_budget(sizes, batch_size):
    """Returns a budget of max(batch_size * mean size, max size), for 2 * batch_size graphs."""
    capacities = {
        axis: int(max(axis_sizes.mean() * batch_size, axis_sizes.max()))
        for axis, axis_sizes in sizes.items()
    }
    return jbatch.Budget(capacities, n_node=capacities["n_node"] + 1, n_graph=2 * batch_size + 1)


def compute_conventional_budget(sizes, batch_size):
    """Returns jraph's conventional budget.

    Each axis has max(batch_size * mean size, max size + 1), rounded up to a multiple of 64.
    """
    capacities = {}
    for axis, axis_sizes in sizes.items():
        min_capacity = int(max(axis_sizes.mean() * batch_size, axis_sizes.max() + 1))
        capacities[axis] = -(-min_capacity // 64) * 64
    return jbatch.Budget(capacities, n_graph=batch_size + 1)


def iterate_shuffled(examples, seed=None):
    indices = np.random.default_rng(seed).permutation(len(examples)).tolist()
    return map(examples.__getitem__, indices)


def run_jraph_epoch(graphs, budget):
    exhaust_iterable(jraph.dynamically_batch(iterate_shuffled(graphs), **budget))


def make_data_sharding(devices=None):
    mesh = jax.sharding.Mesh(devices or jax.devices(), ("data",))
    return jax.NamedSharding(mesh, jax.P("data"))


def transfer_to_devices(batches, sharding):
    """Stacks and transfers one batch per device. An incomplete step repeats its last batch."""
    iterator = iter(batches)
    device_count = sharding.num_devices
    while True:
        step_batches = list(islice(iterator, device_count))
        if not step_batches:
            return
        step_batches += step_batches[-1:] * (device_count - len(step_batches))
        yield jax.device_put(
            jax.tree.map(lambda *leaves: np.stack(leaves), *step_batches), sharding
        )


def make_synthetic_store(graph_count, feature_width=4, field_count=2):
    """Returns molecule-sized graphs with `field_count` fields of `float32[N, feature_width]`."""
    rng = np.random.default_rng(0)
    n_node = rng.lognormal(2.3, 0.4, graph_count).astype(np.int32) + 2
    n_edge = (n_node * rng.uniform(1.8, 2.4, graph_count)).astype(np.int32)
    upper_bounds = (n_node - 0.01).astype(np.float32).repeat(n_edge)
    endpoints = (rng.random((2, n_edge.sum()), np.float32) * upper_bounds).astype(np.int32)
    shape = (n_node.sum(), feature_width)
    nodes = {f"f{index}": np.ones(shape, np.float32) for index in range(field_count)}
    return jbatch.GraphStore.from_arrays(
        n_node=n_node, n_edge=n_edge, senders=endpoints[0], receivers=endpoints[1], nodes=nodes
    )


def compute_geometric_mean(values):
    return np.exp(np.log(values).mean(axis=0))


def print_table_header(title, *columns):
    print(f"\n{title}\n")
    print_table_row(*columns)
    print_table_row(*["---"] * len(columns))


def print_table_row(*cells):
    formatted_cells = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(formatted_cells), "|", flush=True)


def report_target(label, value, *, minimum=None, maximum=None):
    """Prints `value` and whether it meets its bound, which is either `minimum` or `maximum`."""
    is_met = value >= minimum if maximum is None else value <= maximum
    bound = f"at least {minimum}" if maximum is None else f"at most {maximum}"
    formatted_value = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    status = "met   " if is_met else "MISSED"
    print(f"{status} {label}: {formatted_value} ({bound})", flush=True)
