"""Times every public code path at three sizes and four feature layouts, in µs per example.

A linear-time path shows a constant or decreasing figure as the dataset grows. Datasets over 4 GB
are skipped, as are runs that would take over 15 s, extrapolating from the previous size.
"""

import argparse
import contextlib
import gc
import io
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import cached_property, partial
from itertools import cycle, islice

import jax
import networkx as nx
import numpy as np
import pyarrow as pa
import torch
from ase import Atoms
from common import (
    convert_to_pyg,
    copy_graphs,
    exhaust_iterable,
    make_in_memory_dataset,
    make_synthetic_store,
    print_table_header,
    print_table_row,
    print_versions,
    run_jraph_epoch,
)
from torch_geometric.loader import DataLoader

import jbatch
import jbatch.torch as shim
from jbatch.cli.main import main as command_line

# Each value is (field count, feature width).
FEATURE_LAYOUTS = {"2 narrow": (2, 2), "2 wide": (2, 32), "30 narrow": (30, 1), "30 wide": (30, 16)}
LOADER_OPTIONS = {"batch_size": 32, "shuffle": True}
MAX_DATASET_BYTES = 4e9
MAX_RUN_MICROSECONDS = 15e6


class Inputs:
    """One dataset in every input format, each built lazily. Lists cycle over 10,000 objects."""

    def __init__(self, example_count, field_count, feature_width, directory):
        self.example_count = example_count
        self.directory = directory
        self.store = make_synthetic_store(example_count, feature_width, field_count)
        self.sizes = self.store.sizes
        self.budget = jbatch.Budget.fit(self.sizes, batch_size=32)
        self.loader = jbatch.GraphLoader(self.store, self.budget, shuffle=True)
        self.nodes = {name: self.store.field(name) for name in self.store[0].nodes}
        endpoints = {name: self.store.field(name) for name in ("senders", "receivers")}
        self.arrays = {**self.sizes, "nodes": self.nodes, **endpoints}
        self.distinct_graphs = copy_graphs(self.store[:10_000])

    def cycle_examples(self, examples):
        return list(islice(cycle(examples), self.example_count))

    @cached_property
    def graphs(self):
        return self.cycle_examples(self.distinct_graphs)

    @cached_property
    def graph_sizes(self):
        return {
            axis: np.resize(sizes[:10_000], self.example_count)
            for axis, sizes in self.sizes.items()
        }

    @cached_property
    def pyg_graphs(self):
        return self.cycle_examples(convert_to_pyg(self.distinct_graphs))

    @cached_property
    def sequences(self):
        return jbatch.SequenceStore.from_arrays(lengths=self.sizes["n_node"], tokens=self.nodes)

    @cached_property
    def columns(self):
        return tuple(array[: self.example_count] for array in self.nodes.values())

    @cached_property
    def in_memory_dataset(self):
        dataset = make_in_memory_dataset(self.pyg_graphs[:10_000])
        return dataset[np.arange(self.example_count) % len(dataset)]

    @cached_property
    def arrow_table(self):
        offsets = {axis: np.append(0, sizes.cumsum()) for axis, sizes in self.sizes.items()}
        node_columns = {
            name: pa.LargeListArray.from_arrays(
                offsets["n_node"], pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])
            )
            for name, array in self.nodes.items()
        }
        endpoints = {
            name: pa.LargeListArray.from_arrays(offsets["n_edge"], self.arrays[name])
            for name in ("senders", "receivers")
        }
        nodes = pa.StructArray.from_arrays(list(node_columns.values()), list(node_columns))
        return pa.table({"nodes": nodes, **self.sizes, **endpoints})

    @cached_property
    def frames(self):
        rng = np.random.default_rng(0)

        def convert_to_atoms(graph):
            atoms = Atoms(numbers=[6] * graph.n_node[0], cell=[7, 7, 7], pbc=True)
            atoms.positions = rng.random((len(atoms), 3)) * 7
            atoms.arrays.update(graph.nodes)
            atoms.info["energy"] = -float(len(atoms))
            return atoms

        return self.cycle_examples(map(convert_to_atoms, self.distinct_graphs))

    @cached_property
    def networkx_graphs(self):
        def convert_to_networkx(graph):
            networkx_graph = nx.MultiDiGraph()
            for index in range(graph.n_node[0]):
                attributes = {name: array[index] for name, array in graph.nodes.items()}
                networkx_graph.add_node(index, **attributes)
            edges = zip(graph.senders.tolist(), graph.receivers.tolist(), strict=True)
            networkx_graph.add_edges_from(edges)
            return networkx_graph

        return self.cycle_examples(map(convert_to_networkx, self.distinct_graphs[:1000]))

    @cached_property
    def large_graph(self):
        """A store of one graph with `example_count` nodes."""
        node_count = self.example_count
        senders, receivers = np.random.default_rng(0).integers(0, node_count, (2, 10 * node_count))
        nodes = {name: array[:node_count] for name, array in self.nodes.items()}
        return jbatch.GraphStore.from_arrays(
            n_node=[node_count],
            n_edge=[len(senders)],
            senders=senders,
            receivers=receivers,
            nodes=nodes,
            edges={"time": senders.astype(np.int32) % 1000, "weight": np.float32(1 + senders % 3)},
        )

    @cached_property
    def edge_table(self):
        return pa.table(
            {"src": self.large_graph.field("senders"), "dst": self.large_graph.field("receivers")}
        )

    @cached_property
    def structures(self):
        return jbatch.GraphStore.from_atoms(self.frames, cutoff=3.0, store_edges=False)

    @cached_property
    def sequence_pairs(self):
        return jbatch.SequenceStore.from_arrays(
            lengths={"source": self.sizes["n_node"], "target": self.sizes["n_edge"]},
            tokens={"source": self.nodes, "target": self.arrays["senders"]},
        )

    @cached_property
    def node_examples(self):
        def make_example(graph):
            token_counts = np.full(graph.n_node[0], 2)
            return {
                "tokens": token_counts.repeat(2),
                "token_counts": token_counts,
                "labels": graph.nodes["f0"],
            }

        return self.cycle_examples(map(make_example, self.distinct_graphs))


def collate_in_chunks(collate_fn, examples):
    exhaust_iterable(
        collate_fn(examples[start : start + 16]) for start in range(0, len(examples), 16)
    )


def run_report_command(directory):
    with contextlib.redirect_stdout(io.StringIO()):
        command_line(["report", directory])


def save_and_restore_state(loader):
    next(iter(loader))
    loader.set_state(loader.get_state())


def run_graph_epoch(*args, **options):
    exhaust_iterable(jbatch.GraphLoader(*args, **options))


def run_sequence_epoch(inputs, layout, **options):
    exhaust_iterable(
        jbatch.SequenceLoader(inputs.sequences, 128, layout=layout, **LOADER_OPTIONS, **options)
    )


def run_sequence_stream(inputs, layout):
    examples = (graph.nodes for graph in inputs.graphs)
    exhaust_iterable(jbatch.SequenceStream(examples, 128, batch_size=32, layout=layout))


def run_neighbor_epoch(inputs, **options):
    loader = jbatch.NeighborLoader(
        inputs.large_graph, [5, 2], batch_size=256, shuffle=True, **options
    )
    jax.block_until_ready(deque(loader, maxlen=1)[0])


def run_in_flight_steps(frames):
    batcher = jbatch.InFlightBatcher(frames, cutoff=3.0, skin=0.5, batch_size=32)
    for batch in batcher:
        batcher.update_fields({"positions": batch.graph.nodes["positions"]}, done=batch.graph_mask)
    batcher.get_results()


class ReversedSampler:
    def __init__(self, example_count):
        self.example_count = example_count

    def epoch(self, epoch):
        return np.arange(self.example_count)[::-1]


MESH = jax.sharding.Mesh(jax.devices(), ("data",))
# Each value is (space-separated `Inputs` properties to build before timing, function to time).
CODE_PATHS = {
    "baseline: jraph.dynamically_batch": (
        "graphs",
        lambda inputs: run_jraph_epoch(inputs.graphs, inputs.budget),
    ),
    "baseline: PyG DataLoader": (
        "pyg_graphs",
        lambda inputs: exhaust_iterable(DataLoader(inputs.pyg_graphs, **LOADER_OPTIONS)),
    ),
    "from_arrays": ("", lambda inputs: jbatch.GraphStore.from_arrays(**inputs.arrays)),
    "from_graphs, jraph": ("graphs", lambda inputs: jbatch.GraphStore.from_graphs(inputs.graphs)),
    "from_graphs, PyG": (
        "pyg_graphs",
        lambda inputs: jbatch.GraphStore.from_graphs(inputs.pyg_graphs),
    ),
    "from_graphs, networkx": (
        "networkx_graphs",
        lambda inputs: jbatch.GraphStore.from_graphs(inputs.networkx_graphs),
    ),
    "from_arrow": ("arrow_table", lambda inputs: jbatch.GraphStore.from_arrow(inputs.arrow_table)),
    "from_atoms": (
        "frames",
        lambda inputs: jbatch.GraphStore.from_atoms(inputs.frames, cutoff=3.0),
    ),
    "write": ("graphs", lambda inputs: jbatch.GraphStore.write(inputs.directory, inputs.graphs)),
    "save": ("", lambda inputs: inputs.store.save(inputs.directory)),
    "open": ("", lambda inputs: jbatch.GraphStore.open(inputs.directory)),
    "jbatch report": ("", lambda inputs: run_report_command(inputs.directory)),
    "concat": ("", lambda inputs: jbatch.GraphStore.concat([inputs.store, inputs.store])),
    "with_fields": ("", lambda inputs: inputs.store.with_fields({"nodes.new": inputs.nodes["f0"]})),
    "field": ("", lambda inputs: inputs.store[::-1].field("f0")),
    "map": ("", lambda inputs: inputs.store.map(lambda graph: graph)),
    "from_graphs, in memory": (
        "in_memory_dataset",
        lambda inputs: jbatch.GraphStore.from_graphs(inputs.in_memory_dataset),
    ),
    "iter(store)": ("", lambda inputs: exhaust_iterable(inputs.store)),
    "store[i]": (
        "",
        lambda inputs: exhaust_iterable(map(inputs.store.__getitem__, range(inputs.example_count))),
    ),
    "verify": ("", lambda inputs: jbatch.GraphStore.open(inputs.directory).verify()),
    "save to a URL": ("", lambda inputs: inputs.store.save("memory://paths/store")),
    "from_edge_table, per node": (
        "edge_table",
        lambda inputs: jbatch.GraphStore.from_edge_table(
            inputs.edge_table, source="src", target="dst"
        ),
    ),
    "from_atoms, no edges": (
        "frames",
        lambda inputs: jbatch.GraphStore.from_atoms(inputs.frames, cutoff=3.0, store_edges=False),
    ),
    "with_cutoff": ("structures", lambda inputs: inputs.structures.with_cutoff(3.5)),
    "compute_atom_statistics": (
        "structures",
        lambda inputs: jbatch.compute_atom_statistics(inputs.structures),
    ),
    "GraphLoader, computed edges": (
        "structures",
        lambda inputs: run_graph_epoch(inputs.structures, **LOADER_OPTIONS),
    ),
    "InFlightBatcher, one step each": ("frames", lambda inputs: run_in_flight_steps(inputs.frames)),
    "Budget.fit": ("", lambda inputs: jbatch.Budget.fit(inputs.sizes, batch_size=32)),
    "plan": (
        "",
        lambda inputs: jbatch.BudgetSampler(inputs.sizes, inputs.budget, shuffle=True).epoch(0),
    ),
    "GraphLoader": ("", lambda inputs: exhaust_iterable(inputs.loader)),
    "GraphLoader, exact": (
        "",
        lambda inputs: run_graph_epoch(inputs.store, exact=True, **LOADER_OPTIONS),
    ),
    "GraphLoader, sharding": (
        "",
        lambda inputs: run_graph_epoch(inputs.store, inputs.budget, sharding=MESH),
    ),
    "GraphLoader, one Device": (
        "",
        lambda inputs: run_graph_epoch(inputs.store, inputs.budget, sharding=jax.devices()[0]),
    ),
    "GraphLoader, sampler": (
        "",
        lambda inputs: run_graph_epoch(
            inputs.store, inputs.budget, sampler=ReversedSampler(inputs.example_count)
        ),
    ),
    "repeat": (
        "",
        lambda inputs: exhaust_iterable(inputs.loader.repeat(inputs.loader.total_steps(1))),
    ),
    "GraphLoader, lazy": (
        "graphs graph_sizes",
        lambda inputs: run_graph_epoch(
            inputs.graphs, inputs.budget, sizes=inputs.graph_sizes, shuffle=True
        ),
    ),
    "GraphLoader, weights": (
        "",
        lambda inputs: run_graph_epoch(
            inputs.store, weights=inputs.sizes["n_node"], **LOADER_OPTIONS
        ),
    ),
    "GraphLoader, transform": (
        "",
        lambda inputs: run_graph_epoch(
            inputs.store, inputs.budget, transform=lambda graph, rng: graph
        ),
    ),
    "GraphLoader, pairs": (
        "",
        lambda inputs: run_graph_epoch((inputs.store, inputs.store), **LOADER_OPTIONS),
    ),
    "GraphLoader, buckets": (
        "",
        lambda inputs: run_graph_epoch(inputs.store, n_buckets=6, **LOADER_OPTIONS),
    ),
    "NeighborLoader, per seed": ("large_graph", run_neighbor_epoch),
    "NeighborLoader, disjoint": ("large_graph", partial(run_neighbor_epoch, disjoint=True)),
    "NeighborLoader, weighted": ("large_graph", partial(run_neighbor_epoch, weight_field="weight")),
    "NeighborLoader, temporal": (
        "large_graph",
        lambda inputs: run_neighbor_epoch(
            inputs, time_field="time", seed_times=np.full(inputs.example_count, 500)
        ),
    ),
    "NeighborLoader, on device": (
        "large_graph",
        partial(run_neighbor_epoch, sharding=jax.devices()[0], sample_on_device=True),
    ),
    "unpad": (
        "",
        lambda inputs: exhaust_iterable(
            batch.unpad(batch.graph.nodes["f0"], per="node") for batch in inputs.loader
        ),
    ),
    "to_grain": ("", lambda inputs: exhaust_iterable(inputs.loader.to_grain(1))),
    "resume": ("", lambda inputs: save_and_restore_state(inputs.loader)),
    "predict per graph": (
        "",
        lambda inputs: inputs.loader.predict(lambda batch: batch.graph.n_node),
    ),
    "predict per node": (
        "",
        lambda inputs: inputs.loader.predict(lambda batch: batch.graph.nodes["f0"], per="node"),
    ),
    "GraphStream": (
        "graphs",
        lambda inputs: exhaust_iterable(jbatch.GraphStream(inputs.graphs, inputs.budget)),
    ),
    "dynamically_batch": (
        "graphs",
        lambda inputs: exhaust_iterable(jbatch.dynamically_batch(inputs.graphs, **inputs.budget)),
    ),
    "collate": (
        "graphs",
        lambda inputs: collate_in_chunks(
            lambda graphs: jbatch.collate(graphs, inputs.budget), inputs.graphs
        ),
    ),
    "collate, no budget": (
        "graphs",
        lambda inputs: collate_in_chunks(jbatch.collate, inputs.graphs),
    ),
    "collate, budgets and keys": (
        "graphs",
        lambda inputs: collate_in_chunks(
            partial(jbatch.collate, budget=[inputs.budget] * 2, include_keys=["f0"]), inputs.graphs
        ),
    ),
    "StaticCollater": (
        "graphs",
        lambda inputs: collate_in_chunks(
            jbatch.StaticCollater(inputs.graphs, inputs.budget), inputs.graphs
        ),
    ),
    "StaticCollater, PyG": (
        "pyg_graphs",
        lambda inputs: collate_in_chunks(
            jbatch.StaticCollater(inputs.pyg_graphs, inputs.budget), inputs.pyg_graphs
        ),
    ),
    "from_sequences": (
        "graphs",
        lambda inputs: jbatch.SequenceStore.from_sequences(graph.nodes for graph in inputs.graphs),
    ),
    "SequenceLoader, padded": ("sequences", lambda inputs: run_sequence_epoch(inputs, "padded")),
    "SequenceLoader, bucketed": (
        "sequences",
        lambda inputs: run_sequence_epoch(inputs, "bucketed"),
    ),
    "SequenceLoader, packed": ("sequences", lambda inputs: run_sequence_epoch(inputs, "packed")),
    "SequenceLoader, concatenated": (
        "sequences",
        lambda inputs: run_sequence_epoch(inputs, "concatenated"),
    ),
    "SequenceLoader, merged device axis": (
        "sequences",
        lambda inputs: run_sequence_epoch(inputs, "packed", sharding=MESH, merge_device_axis=True),
    ),
    "SequenceStream, packed": ("graphs", lambda inputs: run_sequence_stream(inputs, "packed")),
    "SequenceStream, concatenated": (
        "graphs",
        lambda inputs: run_sequence_stream(inputs, "concatenated"),
    ),
    "SequenceLoader, token budget": (
        "sequences",
        lambda inputs: exhaust_iterable(
            jbatch.SequenceLoader(
                inputs.sequences, layout="bucketed", tokens_per_batch=1024, shuffle=True
            )
        ),
    ),
    "SequenceLoader, packed pairs": (
        "sequence_pairs",
        lambda inputs: exhaust_iterable(
            jbatch.SequenceLoader(
                inputs.sequence_pairs,
                {"source": 128, "target": 256},
                layout="packed",
                **LOADER_OPTIONS,
            )
        ),
    ),
    "BPTTLoader": (
        "",
        lambda inputs: exhaust_iterable(jbatch.BPTTLoader(inputs.nodes["f0"], 35, batch_size=32)),
    ),
    "NodeSequenceLoader": (
        "node_examples",
        lambda inputs: exhaust_iterable(
            jbatch.NodeSequenceLoader(inputs.node_examples, 48, 24, **LOADER_OPTIONS)
        ),
    ),
    "ItemLoader": (
        "columns",
        lambda inputs: exhaust_iterable(jbatch.ItemLoader(inputs.columns, **LOADER_OPTIONS)),
    ),
    "shim DataLoader, list": (
        "pyg_graphs",
        lambda inputs: exhaust_iterable(shim.DataLoader(inputs.pyg_graphs, **LOADER_OPTIONS)),
    ),
    "shim DataLoader, in memory": (
        "in_memory_dataset",
        lambda inputs: exhaust_iterable(
            shim.DataLoader(inputs.in_memory_dataset, **LOADER_OPTIONS)
        ),
    ),
    "shim DynamicBatchSampler": (
        "in_memory_dataset",
        lambda inputs: exhaust_iterable(shim.DynamicBatchSampler(inputs.in_memory_dataset, 400)),
    ),
    "shim MinibatchSampler": (
        "columns",
        lambda inputs: exhaust_iterable(
            shim.MinibatchSampler(shim.ItemSet(inputs.columns), **LOADER_OPTIONS)
        ),
    ),
}


def measure_microseconds_per_example(inputs, required_properties, function):
    for name in required_properties.split():
        getattr(inputs, name)
    gc.freeze()
    durations = []
    while len(durations) < 3 and (sum(durations) < 1 or inputs.example_count <= 1000):
        start_time = time.perf_counter()
        function(inputs)
        durations.append(time.perf_counter() - start_time)
    gc.unfreeze()
    return min(durations) / inputs.example_count * 1e6


def measure_process_seconds(python_arguments):
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        subprocess.run([sys.executable, *python_arguments], check=True, capture_output=True)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def format_microseconds(microseconds):
    """Formats `microseconds` with at least two significant digits."""
    decimal_count = max(1 - int(np.log10(microseconds) // 1), 0)
    return f"{microseconds:.{decimal_count}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10**3, 10**5, 10**6])
    parser.add_argument("--only", default="", help="time only paths whose name contains this")
    parser.add_argument(
        "--features", nargs="+", choices=FEATURE_LAYOUTS, default=list(FEATURE_LAYOUTS)
    )
    args = parser.parse_args()
    print_versions("torch_geometric", "grain")
    torch.set_num_threads(1)
    results = {
        name: {layout: [] for layout in args.features} for name in CODE_PATHS if args.only in name
    }
    for layout in args.features:
        field_count, feature_width = FEATURE_LAYOUTS[layout]
        for example_count in args.counts:
            # A graph has about 13 nodes, and a float32 has 4 bytes.
            if example_count * 13 * field_count * feature_width * 4 > MAX_DATASET_BYTES:
                continue
            with tempfile.TemporaryDirectory() as directory:
                inputs = Inputs(example_count, field_count, feature_width, directory)
                inputs.store.save(directory)
                for name, timings_by_layout in results.items():
                    timings = timings_by_layout[layout]
                    if not timings or timings[-1] * example_count < MAX_RUN_MICROSECONDS:
                        timings.append(measure_microseconds_per_example(inputs, *CODE_PATHS[name]))
                del inputs
    formatted_counts = " / ".join(f"{example_count:,}" for example_count in args.counts)
    print_table_header(f"Microseconds per example at {formatted_counts}", "path", *args.features)
    for name, timings_by_layout in results.items():
        cells = [
            " / ".join(map(format_microseconds, timings)) for timings in timings_by_layout.values()
        ]
        print_table_row(name, *cells)
    print_table_header("Process start-up", "command", "time")
    for python_arguments in (
        ["-c", "pass"],
        ["-c", "import jbatch"],
        ["-m", "jbatch", "--help"],
        ["-c", "import jraph"],
    ):
        seconds = measure_process_seconds(python_arguments)
        print_table_row(f"`python {' '.join(python_arguments)}`", f"{seconds:.2f} s")


if __name__ == "__main__":
    main()
