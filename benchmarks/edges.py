"""Measures stores that compute their edges at load time, and the scaling of the neighbour search.

Datasets are .npz files with nodes.species and nodes.positions, and globals.cell if periodic.
"""

import tempfile
from pathlib import Path

import vesin
from ase.build import bulk
from atoms import CUTOFF, convert_to_atoms, make_synthetic_frames, subsample_frames
from common import (
    exhaust_iterable,
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)

import jbatch

# Store format 2 had four bytes for each of a shift's three components.
FORMAT_2_EXTRA_BYTES_PER_EDGE = 9


def make_stores(frames):
    """Returns the store without edges, and the store with edges."""
    return [
        jbatch.GraphStore.from_atoms(frames, cutoff=CUTOFF, store_edges=store_edges)
        for store_edges in (False, True)
    ]


def measure_saved_bytes(store):
    with tempfile.TemporaryDirectory() as directory:
        store.save(directory)
        return sum(path.stat().st_size for path in Path(directory).iterdir())


def benchmark_size(name, stores):
    """Returns the size of a store with edges and int32 shifts, relative to one without edges."""
    computed_bytes, stored_bytes = map(measure_saved_bytes, stores)
    edge_count = int(stores[1].sizes["n_edge"].sum())
    int32_bytes = stored_bytes + FORMAT_2_EXTRA_BYTES_PER_EDGE * edge_count
    print_table_row(name, computed_bytes / 1e6, stored_bytes / 1e6, int32_bytes / 1e6)
    return int32_bytes / computed_bytes


def make_vesin_runner(frames, full_list):
    """Returns a function that only calls vesin, on one thread, without copying its results."""
    compute = vesin.NeighborList(cutoff=CUTOFF, full_list=full_list, n_threads=1).compute
    geometries = [(atoms.positions, atoms.cell.complete().array, atoms.pbc) for atoms in frames]
    return lambda: exhaust_iterable(compute(*geometry, "PS", copy=False) for geometry in geometries)


def benchmark_epoch(name, frames, stores):
    """Returns the speedup of a padded epoch without stored edges over vesin's faster list."""
    computed, stored = (jbatch.GraphLoader(store, batch_size=32, shuffle=True) for store in stores)
    seconds = measure_min_seconds(
        lambda: exhaust_iterable(computed),
        lambda: exhaust_iterable(stored),
        make_vesin_runner(frames, full_list=False),
        make_vesin_runner(frames, full_list=True),
    )
    print_table_row(name, *(1e6 * run_seconds / len(frames) for run_seconds in seconds))
    return min(seconds[2:]) / seconds[0]


def benchmark_nequix(name, frames, store):
    """Returns the speedup of an epoch without stored edges over nequix's faster input pipeline."""
    from nequix_loader import make_nequix_runners  # nequix needs an environment of its own.

    loader = jbatch.GraphLoader(store, batch_size=32, shuffle=True)
    with tempfile.TemporaryDirectory() as directory:
        runners = make_nequix_runners(frames, CUTOFF, store.sizes, 32, directory)
        seconds = measure_min_seconds(lambda: exhaust_iterable(loader), *runners, rounds=3)
    print_table_row(name, *(1e6 * run_seconds / len(frames) for run_seconds in seconds))
    return min(seconds[1:]) / seconds[0]


def benchmark_scaling(repeat_count):
    """Returns the seconds per atom of `radius_graph` for a cube of copper."""
    atoms = bulk("Cu", cubic=True) * repeat_count
    atoms.rattle(0.1, seed=0)
    seconds = measure_min_seconds(
        lambda: jbatch.radius_graph(atoms, CUTOFF),
        make_vesin_runner([atoms], full_list=True),
        rounds=3,
    )
    print_table_row(len(atoms), *(1e6 * run_seconds / len(atoms) for run_seconds in seconds))
    return seconds[0] / len(atoms)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--sizes-only", action="store_true", help="skip the timings")
    parser.add_argument("--nequix", action="store_true", help="compare only with nequix's loader")
    parser.add_argument("--frames", type=int, default=2000, help="maximum frames per dataset")
    parser.add_argument(
        "--repeats",
        type=int,
        nargs="+",
        default=[3, 5, 6, 14, 30],
        help="unit cells of 4 atoms along each side, for each structure of the scaling table",
    )
    args = parser.parse_args()
    print_versions("ase", "vesin")
    if args.datasets:
        datasets = {
            name: list(map(convert_to_atoms, store)) for name, store in load_datasets(args.datasets)
        }
    else:
        datasets = {"built-in": make_synthetic_frames()}
    datasets = {name: subsample_frames(frames, args.frames) for name, frames in datasets.items()}
    stores = {name: make_stores(frames) for name, frames in datasets.items()}

    if args.nequix:
        columns = ("dataset", "epoch, no edges", "nequix, .aselmdb", "nequix, Atoms in memory")
        print_table_header("Microseconds per structure", *columns)
        speedups = [benchmark_nequix(name, datasets[name], stores[name][0]) for name in datasets]
        report_target("speedup of an epoch over nequix's loader, worst", min(speedups), minimum=5)
        return

    print_table_header("Megabytes on disk", "dataset", "no edges", "edges", "edges, int32 shifts")
    size_ratios = [benchmark_size(name, stores[name]) for name in datasets]
    report_target("size with int32 shifts / without edges, worst", min(size_ratios), minimum=8)
    if args.sizes_only:
        return

    print_table_header(
        "Microseconds per structure",
        *("dataset", "epoch, no edges", "epoch, edges", "vesin, half list", "vesin, full list"),
    )
    speedups = [benchmark_epoch(name, frames, stores[name]) for name, frames in datasets.items()]
    report_target("speedup of an epoch over vesin's calls alone, worst", min(speedups), minimum=3)

    print_table_header("Microseconds per atom", "atoms", "radius_graph", "vesin, unsorted")
    seconds_per_atom = list(map(benchmark_scaling, args.repeats))
    growth = seconds_per_atom[-1] / seconds_per_atom[-2]
    report_target("time per atom, largest structure / second largest", growth, maximum=2)


if __name__ == "__main__":
    main()
