"""Times `from_atoms` against neighbour-list libraries, and counts shapes and compilations.

Datasets are .npz files with nodes.species and nodes.positions, and globals.cell if periodic.
"""

import jax
import numpy as np
import vesin
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list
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
from flax import nnx
from matscipy.neighbours import neighbour_list

import jbatch

CUTOFF = 5.0


def make_synthetic_frames():
    rng = np.random.default_rng(0)
    frames = []
    for seed in range(400):
        atoms = bulk(rng.choice(["Cu", "Si", "Mo"]), cubic=True) * rng.integers(2, 4, 3).tolist()
        atoms.rattle(0.1, seed=seed)
        frames.append(attach_labels(atoms, 0.0, np.zeros((len(atoms), 3))))
    return frames


def attach_labels(atoms, energy, forces):
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
    return atoms


def convert_to_atoms(graph):
    cell = graph.globals.get("cell", [None])[0]
    atoms = Atoms(graph.nodes["species"], graph.nodes["positions"], cell=cell, pbc=cell is not None)
    return attach_labels(atoms, graph.globals["energy"][0], graph.nodes["forces"])


def subsample_frames(frames, max_count):
    stride = max(len(frames) // max_count, 1)
    return frames[::stride][:max_count]


def benchmark_from_atoms(name, frames):
    """Returns `from_atoms`' time relative to vesin or matscipy, and its speedup over ASE."""
    subset = subsample_frames(frames, 50)  # ASE's neighbor_list is too slow for all frames.
    # matscipy requires three cell vectors, and is slow unless the cell contains all atoms.
    frames_with_cell = [atoms.copy() for atoms in frames]
    for atoms in frames_with_cell:
        if not atoms.pbc.any():
            atoms.center(vacuum=CUTOFF)

    def run_vesin():
        compute = vesin.NeighborList(cutoff=CUTOFF, full_list=True, n_threads=1).compute
        return [compute(atoms.positions, atoms.cell.array, atoms.pbc, "ijS") for atoms in frames]

    jbatch_seconds, vesin_seconds, matscipy_seconds, subset_seconds, ase_seconds = (
        measure_min_seconds(
            lambda: jbatch.GraphStore.from_atoms(frames, cutoff=CUTOFF),
            run_vesin,
            lambda: [neighbour_list("ijS", atoms, CUTOFF) for atoms in frames_with_cell],
            lambda: jbatch.GraphStore.from_atoms(subset, cutoff=CUTOFF),
            lambda: exhaust_iterable(neighbor_list("ijS", atoms, CUTOFF) for atoms in subset),
            rounds=7,
        )
    )
    microseconds = [
        1e6 * seconds / len(frames) for seconds in (jbatch_seconds, vesin_seconds, matscipy_seconds)
    ]
    print_table_row(name, *microseconds, 1e6 * ase_seconds / len(subset))
    return jbatch_seconds / min(vesin_seconds, matscipy_seconds), ase_seconds / subset_seconds


def compute_padded_sizes(frames):
    """Returns `int[G, 3]`: padded nodes, padded edges and real edges of each frame alone."""
    batches = (jbatch.collate([jbatch.radius_graph(atoms, CUTOFF)]) for atoms in frames)
    return np.array(
        [(len(batch.node_mask), len(batch.edge_mask), batch.graph.n_edge[0]) for batch in batches]
    )


def relax_structures(frames, step_count):
    """Relaxes `frames` as one batch. Returns the compilation count and each step's edge count."""
    model = jbatch.models.ForceField(rngs=nnx.Rngs(0))
    traces = []
    edge_counts = []

    @jax.jit
    def compute_forces(batch):
        traces.append(None)
        graph = batch.graph
        lattice = {"shift": graph.edges["shift"], "cell": graph.globals["cell"]}
        return model(batch, graph.nodes["numbers"], graph.nodes["positions"], **lattice)[1]

    frames = [atoms.copy() for atoms in frames]
    for _ in range(step_count):
        batch = jbatch.collate([jbatch.radius_graph(atoms, CUTOFF) for atoms in frames])
        edge_counts.append(int(batch.edge_mask.sum()))
        forces_per_frame = batch.unpad(compute_forces(batch), per="node")
        for atoms, forces in zip(frames, forces_per_frame, strict=True):
            atoms.positions += np.clip(0.05 * forces, -0.02, 0.02)
    return len(traces), edge_counts


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--counts-only", action="store_true", help="skip the timings")
    parser.add_argument("--frames", type=int, default=2000, help="maximum frames per dataset")
    parser.add_argument("--steps", type=int, default=50, help="number of relaxation steps")
    args = parser.parse_args()
    print_versions("ase", "vesin", "matscipy")
    if args.datasets:
        datasets = {
            name: list(map(convert_to_atoms, store)) for name, store in load_datasets(args.datasets)
        }
    else:
        datasets = {"built-in": make_synthetic_frames()}
    datasets = {name: subsample_frames(frames, args.frames) for name, frames in datasets.items()}
    if not args.counts_only:
        print_table_header(
            "Microseconds per structure", "dataset", "from_atoms", "vesin", "matscipy", "ASE"
        )
        results = [benchmark_from_atoms(name, frames) for name, frames in datasets.items()]
        time_ratios, speedups = zip(*results, strict=True)
        report_target(
            "from_atoms time / min(vesin, matscipy), worst dataset", max(time_ratios), maximum=1.5
        )
        report_target("speedup over ASE's neighbor_list, worst dataset", min(speedups), minimum=2)

    print_table_header(
        "One structure per batch, without a budget", "dataset", "shapes", "edge fill, %"
    )
    padded_sizes = {name: compute_padded_sizes(frames) for name, frames in datasets.items()}
    padded_sizes["all"] = np.concatenate(list(padded_sizes.values()))
    for name, sizes in padded_sizes.items():
        shape_count = len(np.unique(sizes[:, :2], axis=0))
        edge_fill = sizes[:, 2].sum() / sizes[:, 1].sum()
        print_table_row(name, shape_count, 100 * edge_fill)
    report_target("shapes over all datasets", shape_count, maximum=20)
    report_target("edge fill", edge_fill, minimum=0.8)

    subset = subsample_frames([atoms for frames in datasets.values() for atoms in frames], 200)
    compilation_count, edge_counts = relax_structures(subset, args.steps)
    print(
        f"\nRelaxing {len(subset)} structures in one batch for {args.steps} steps produced "
        f"{len(set(edge_counts))} distinct edge counts, "
        f"from {min(edge_counts):,} to {max(edge_counts):,}."
    )
    report_target("compilations", compilation_count, maximum=4)


if __name__ == "__main__":
    main()
