"""Relaxes structures with FIRE: in flight, and in fixed batches that wait for their slowest member.

The potential is a Morse potential for copper plus a small, untrained `models.ForceField`, so that
it has minima and the cost of a message-passing model.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from ase.build import bulk
from common import (
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from flax import nnx

import jbatch
from jbatch import models, nn

CUTOFF = 3.4
SKIN = 0.5
MAX_FORCE = 0.02
MAX_STEPS = 500
STATE = {
    "nodes.velocities": np.zeros(3),
    "globals.dt": 0.1,
    "globals.alpha": 0.1,
    "globals.downhill_steps": 0,
}
COMPARED_STRUCTURES = 20
# The gain depends on how much the structures' step counts differ, so there are two workloads.
DISORDERED_FRACTIONS = {"all near a minimum": 0.0, "a tenth disordered": 0.1}


def make_frames(count, disordered_fraction):
    """Returns rattled copper of 4 to 48 atoms: crystals, crystals with a vacancy, and slabs.

    In `disordered_fraction` of them, the atoms are far from their sites, as in a structure search.
    """
    rng = np.random.default_rng(0)
    frames = []
    for index in range(count):
        atoms = bulk("Cu", cubic=True) * rng.integers(1, [4, 3, 3]).tolist()
        if index % 3 == 1 and len(atoms) > 4:
            del atoms[0]
        if index % 3 == 2:
            atoms.pbc[0] = False
        is_disordered = rng.random() < disordered_fraction
        atoms.rattle(0.8 if is_disordered else rng.uniform(0.02, 0.2), seed=index)
        frames.append(atoms)
    return frames


def compute_forces(model, batch):
    graph = batch.graph

    def compute_energy(positions):
        lattice = {"shift": graph.edges["shift"], "cell": graph.globals["cell"]}
        lengths = nn.edge_lengths(positions, batch, **lattice)
        decay = jnp.exp(-1.36 * (lengths - 2.6))
        taper = (jnp.cos(jnp.pi * jnp.clip((lengths - 2.7) / (CUTOFF - 2.7), 0, 1)) + 1) / 2
        morse_energy = nn.masked_sum(0.17 * (decay**2 - 2 * decay) * taper, batch.edge_mask)
        return morse_energy + 0.01 * model.energy(batch, graph.nodes["numbers"], lengths).sum()

    return -jax.grad(compute_energy)(graph.nodes["positions"])


def compute_fire_step(batch, forces):
    """Returns the updated fields, and whether each structure has converged, as in the manual."""
    nodes = batch.graph.nodes
    state = batch.graph.globals

    def compute_dot(a, b):
        return nn.pool((a * b).sum(axis=1), batch)

    def broadcast_to_atoms(values):
        return values[batch.node_graph, None]

    velocities = nodes["velocities"]
    is_downhill = compute_dot(forces, velocities) >= 0
    downhill_steps = jnp.where(is_downhill, state["downhill_steps"] + 1, 0)
    is_accelerating = downhill_steps > 5
    dt = jnp.minimum(state["dt"] * jnp.select([is_accelerating, is_downhill], [1.1, 1], 0.5), 1)
    alpha = jnp.where(is_downhill, state["alpha"] * jnp.where(is_accelerating, 0.99, 1), 0.1)
    ratio = jnp.sqrt(compute_dot(velocities, velocities) / (compute_dot(forces, forces) + 1e-20))
    mixed = broadcast_to_atoms(1 - alpha) * velocities + broadcast_to_atoms(alpha * ratio) * forces
    velocities = broadcast_to_atoms(is_downhill) * mixed + broadcast_to_atoms(dt) * forces
    done = nn.pool(jnp.linalg.norm(forces, axis=1), batch, "max") < MAX_FORCE
    duration = jnp.minimum(dt, 0.2 / jnp.sqrt(compute_dot(velocities, velocities)))
    positions = nodes["positions"] + broadcast_to_atoms(~done * duration) * velocities
    fields = {"positions": positions, "velocities": velocities}
    return fields | {"dt": dt, "alpha": alpha, "downhill_steps": downhill_steps}, done


def make_batcher(store, **options):
    return jbatch.InFlightBatcher(store, cutoff=CUTOFF, state=STATE, max_steps=MAX_STEPS, **options)


def run_batcher(batcher, run_step):
    """Returns the results, the step count, and the edge fill of each step at which some wait."""
    real_ids = []
    edge_counts = []
    for batch in batcher:
        fields, done = run_step(batch)
        batcher.update_fields(fields, done=done)
        real_ids.append(batch.ids[batch.graph_mask])
        edge_counts.append(batch.graph.n_edge[batch.graph_mask].sum())
    results = batcher.get_results()
    last_steps = np.zeros(len(results), int)
    for step, ids in enumerate(real_ids):
        last_steps[ids] = step
    queued_fills = [
        edge_counts[step] / batcher.budget.n_edge
        for step, ids in enumerate(real_ids)
        if (last_steps >= step).sum() > len(ids)
    ]
    return results, len(real_ids), queued_fills


def make_fixed_runner(results, budget, run_step):
    """Returns the number of steps that fixed batches take, and a function that runs them.

    This is a lower bound on their cost. The batches are tightly packed in advance and stay on the
    device, no edges are rebuilt, and each runs for the known step count of its slowest member.
    """
    step_counts = results.field("step_count")
    loader = jbatch.GraphLoader(results.with_cutoff(CUTOFF + SKIN), budget, packing="tight")
    batches = [
        (jax.device_put(batch), step_counts[batch.ids[batch.graph_mask]].max()) for batch in loader
    ]

    def run_fixed_batches():
        for batch, step_count in batches:
            for _ in range(step_count):
                jax.block_until_ready(run_step(batch))

    run_step(batches[0][0])
    return sum(int(step_count) for _, step_count in batches), run_fixed_batches


def measure_distance_from_alone(store, results, run_step):
    """Returns the largest difference in a coordinate from relaxing alone, without a skin."""
    budget = jbatch.Budget(n_node=64, n_edge=2048, n_graph=2)
    differences = []
    for index in range(min(COMPARED_STRUCTURES, len(store))):
        alone, _, _ = run_batcher(make_batcher(store[[index]], budget=budget, skin=0), run_step)
        differences.append(abs(alone.field("positions") - results[index].nodes["positions"]).max())
    return max(differences)


def benchmark_relaxation(frames, args):
    store = jbatch.GraphStore.from_atoms(frames, cutoff=CUTOFF)
    model = models.ForceField(cutoff=CUTOFF, width=args.width, layers=2, rngs=nnx.Rngs(0))
    trace_count = 0

    @jax.jit
    def run_step(batch):
        nonlocal trace_count
        trace_count += 1
        return compute_fire_step(batch, compute_forces(model, batch))

    options = {"skin": SKIN, "batch_size": args.batch_size}
    batcher = make_batcher(store, **options)
    results, step_count, queued_fills = run_batcher(batcher, run_step)
    report_target("compilations", trace_count, maximum=1)
    report_target(
        "lowest edge fill while structures wait", min(queued_fills, default=1), minimum=0.85
    )
    report_target("failed structures", int(results.field("failed").sum()), maximum=0)
    distance = measure_distance_from_alone(store, results, run_step)
    report_target("largest difference from relaxing alone, in Å", distance, maximum=1e-3)
    fixed_step_count, run_fixed_batches = make_fixed_runner(results, batcher.budget, run_step)
    percentiles = np.percentile(results.field("step_count"), [0, 50, 100])
    print("Steps of a structure: minimum {:g}, median {:g}, maximum {:g}".format(*percentiles))
    print_table_header("Relaxing all structures", "measure", "in flight", "fixed batches")
    print_table_row("steps", step_count, fixed_step_count)
    if args.counts_only:
        return
    seconds = measure_min_seconds(
        lambda: run_batcher(make_batcher(store, **options), run_step), run_fixed_batches, rounds=1
    )
    print_table_row("seconds", *seconds)
    report_target("speedup over fixed batches", seconds[1] / seconds[0], minimum=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--structures", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=16, help="the model's hidden size")
    parser.add_argument("--counts-only", action="store_true", help="skip the timings")
    args = parser.parse_args()
    print_versions("ase")
    for name, fraction in DISORDERED_FRACTIONS.items():
        print(f"\nWorkload: {name}")
        benchmark_relaxation(make_frames(args.structures, fraction), args)


if __name__ == "__main__":
    main()
