"""Measures the memory that `compute_atom_statistics` needs for a store on disk, on Linux.

The store repeats one random part, so the least-squares solution of that part is the reference.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
from common import print_table_header, print_table_row, print_versions, report_target

import jbatch

PART_STRUCTURES = 100_000
# Similar to OMat24.
ELEMENT_COUNT = 89
MEAN_ATOMS = 18


def write_store(directory, structure_count):
    """Saves the store and the dense least-squares solution in `directory`."""
    rng = np.random.default_rng(0)
    n_node = rng.integers(1, 2 * MEAN_ATOMS, PART_STRUCTURES)
    graph_indices = np.arange(PART_STRUCTURES).repeat(n_node)
    elements = rng.integers(1, ELEMENT_COUNT + 1, (PART_STRUCTURES, 4), np.int32)
    numbers = elements[graph_indices, rng.integers(4, size=len(graph_indices))]
    compositions = np.zeros((PART_STRUCTURES, 119))
    np.add.at(compositions, (graph_indices, numbers), 1)
    energies = compositions @ rng.uniform(-10, 0, 119) + rng.normal(size=PART_STRUCTURES)
    np.save(directory / "expected.npy", np.linalg.lstsq(compositions, energies)[0])
    part = jbatch.GraphStore.from_arrays(
        n_node=n_node,
        n_edge=np.zeros_like(n_node),
        senders=np.zeros(0, int),
        receivers=np.zeros(0, int),
        nodes={"numbers": numbers, "forces": rng.standard_normal((len(numbers), 3), np.float32)},
        globals={"energy": energies},
    )
    part_count = max(structure_count // PART_STRUCTURES, 1)
    jbatch.GraphStore.concat([part] * part_count).save(directory / "store")


def get_anonymous_bytes():
    """Returns the resident memory without mapped files, whose pages the kernel can reclaim."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status).group(1))


def record_memory(samples, stop_event):
    while not stop_event.wait(0.005):
        samples.append(get_anonymous_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--structures", type=int, default=10_000_000, help="250 bytes each on disk")
    args = parser.parse_args()
    print_versions()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        # Another process writes the store, so that its memory is not measured.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_store, (directory, args.structures))
        samples = [get_anonymous_bytes()]
        stop_event = threading.Event()
        threading.Thread(target=record_memory, args=(samples, stop_event), daemon=True).start()
        store = jbatch.GraphStore.open(directory / "store")
        open_bytes = get_anonymous_bytes() - samples[0]
        tracemalloc.start()
        statistics = jbatch.compute_atom_statistics(store)
        statistics_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        stop_event.set()
        errors = statistics.reference_energies[0] - np.load(directory / "expected.npy")
    print_table_header("Megabytes", "structures", "imports", "open store", "statistics", "peak")
    byte_counts = (samples[0], open_bytes, statistics_bytes, max(samples))
    print_table_row(f"{len(store):,}", *(byte_count / 1e6 for byte_count in byte_counts))
    report_target("peak memory of the process, GB", max(samples) / 1e9, maximum=1)
    report_target("largest difference from numpy.linalg.lstsq, eV", abs(errors).max(), maximum=1e-9)


if __name__ == "__main__":
    main()
