"""The data, training loop and comparison that mlip_training.py and nequix_training.py share."""

import argparse

import jax
import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from atoms import attach_labels, convert_to_atoms, subsample_frames
from common import print_versions, report_target

import jbatch
from jbatch.cli.npz import read_npz

BATCH_SIZE = 4


def make_alloy_frames(frame_count):
    """Returns rattled copper-gold crystals with labels from ASE's EMT calculator."""
    rng = np.random.default_rng(0)
    frames = []
    for seed in range(frame_count):
        atoms = bulk("Cu", a=3.8) * rng.integers(2, 4, 3).tolist()
        atoms.numbers[rng.random(len(atoms)) < rng.random()] = 79
        atoms.rattle(0.1, seed=seed)
        atoms.calc = EMT()
        frames.append(attach_labels(atoms, atoms.get_potential_energy(), atoms.get_forces()))
    return frames


def load_frames(description, package):
    """Parses the command line, and returns the labelled frames and the number of epochs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("dataset", nargs="?", help="an .npz file (default: built-in data)")
    parser.add_argument("--frames", type=int, default=48, help="maximum number of frames")
    parser.add_argument("--epochs", type=int, default=5, help="number of training epochs")
    args = parser.parse_args()
    print_versions(package)
    if args.dataset is None:
        return make_alloy_frames(args.frames), args.epochs
    graphs = subsample_frames(read_npz(args.dataset), args.frames)
    return list(map(convert_to_atoms, graphs)), args.epochs


def train_model(train_step, state, store, epoch_count):
    """Trains on `store`, and returns the final state and the loader.

    Args:
        train_step: Maps the state and a `Batch` to the next state and the loss.
        state: The initial parameters and optimizer state.
        store: The labelled structures.
        epoch_count: The number of epochs.
    """
    traces = []

    @jax.jit
    def run_step(state, batch):
        traces.append(None)
        return train_step(state, batch)

    loader = jbatch.GraphLoader(store, batch_size=BATCH_SIZE, shuffle=True)
    # Strong dtypes, as the step returns them. A weakly typed leaf would compile twice.
    state = jax.tree.map(np.asarray, state)
    mean_losses = []
    for _ in range(epoch_count):
        losses = []
        for batch in loader:
            state, loss = run_step(state, batch)
            losses.append(loss)
        mean_losses.append(np.mean(losses))
    print("Mean loss by epoch:", " ".join(f"{loss:.4g}" for loss in mean_losses))
    report_target("loss of the last epoch / the first", mean_losses[-1] / mean_losses[0], maximum=1)
    report_target("compilations of the training step", len(traces), maximum=1)
    return state, loader


def report_forces(actual, expected):
    """Compares the `float[N, 3]` forces from jbatch's batches with those from the peer's."""
    largest_force = abs(expected).max()
    print(f"Forces on {len(expected):,} atoms, with components up to {largest_force:.3g} eV/Å")
    difference = abs(actual - expected).max() / largest_force
    report_target("largest difference from the peer's pipeline, relative", difference, maximum=1e-4)
