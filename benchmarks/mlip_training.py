"""Trains mlip's MACE from a `GraphLoader`, and compares its forces with mlip's own pipeline.

Run it in an environment with mlip, which needs Python 3.13. The dataset is an .npz file as for
atoms.py.
"""

import jax
import numpy as np
import optax
from atoms import CUTOFF
from mlip.data import ChemicalSystem, DatasetInfo
from mlip.data.dataset_info import compute_dataset_info_from_graphs
from mlip.data.graph_dataset import GraphDataset
from mlip.graph import Graph, GraphEdges, GraphGlobals, GraphNodes
from mlip.graph.edge_ordering import EdgeOrdering
from mlip.models import ForceField, Mace
from mlip.models.loss import MSELoss
from mlip.training.ema import exponentially_moving_average
from mlip.training.training_state import init_training_state
from mlip.training.training_step import make_train_step
from potential_training import BATCH_SIZE, load_frames, report_forces, train_model

import jbatch

LONG_RANGE_CUTOFF = 6.0


# The manual shows these two functions.
def make_dataset_info(statistics, **cutoffs):
    energies = {z: statistics.reference_energies[0, z] for z in statistics.atomic_numbers}
    options = {"avg_num_neighbors": statistics.mean_neighbor_count, **cutoffs}
    return DatasetInfo(atomic_energies_map=energies, **options)


def convert_batch(batch):
    nodes, edges, receivers, senders, labels, n_node, n_edge = batch.graph
    nodes = GraphNodes(nodes["numbers"], nodes["positions"], nodes["forces"])
    labels = GraphGlobals(labels["cell"], 1.0, labels["energy"], charge=labels.get("charge"))
    extras = batch.extras["n_long_range"]
    long_range = (extras["senders"], extras["receivers"], GraphEdges(extras["shift"]))
    topology = (n_node, n_edge, senders, receivers, batch.counts("n_long_range"), *long_range)
    return Graph(nodes, GraphEdges(edges["shift"]), labels, *topology, EdgeOrdering.SENDER)


def make_mlip_graphs(frames):
    systems = map(ChemicalSystem.from_ase_atoms, frames)
    return [Graph.from_chemical_system(system, CUTOFF, LONG_RANGE_CUTOFF) for system in systems]


def predict_with_mlip_pipeline(predict_forces, graphs):
    """Returns `float32[N, 3]`, the forces on all atoms, from batches that mlip builds."""
    dataset = GraphDataset(
        graphs,
        BATCH_SIZE,
        max_n_node=max(graph.n_node.item() for graph in graphs),
        max_n_edge=max(graph.n_edge.item() for graph in graphs) // 2,  # mlip doubles it.
        max_n_edge_long_range=max(graph.n_edge_long_range.item() for graph in graphs),
        shuffle=False,
    )
    return np.concatenate([predict_forces(batch)[batch.node_mask()] for batch in dataset])


def main():
    frames, epoch_count = load_frames(__doc__, "mlip")
    for atoms in frames:
        atoms.info["charge"] = 0  # The Coulomb term needs the total charge.
    cutoffs = {"n_edge": CUTOFF, "n_long_range": LONG_RANGE_CUTOFF}
    store = jbatch.GraphStore.from_atoms(frames, cutoff=cutoffs, store_edges=False)
    dataset_info = make_dataset_info(
        jbatch.compute_atom_statistics(store),
        graph_cutoff_angstrom=CUTOFF,
        long_range_cutoff_angstrom=LONG_RANGE_CUTOFF,
    )
    # The Coulomb term makes the forces depend on the long-range edges.
    config = Mace.Config(num_channels=8, l_max=1, correlation=2, use_coulomb_term=True)
    force_field = ForceField.from_mlip_network(Mace(config, dataset_info))
    optimizer = optax.adam(1e-2)
    ema = exponentially_moving_average()
    mlip_step = make_train_step(force_field.predictor, MSELoss(), optimizer, ema, BATCH_SIZE)

    def train_step(state, batch):
        state, metrics = mlip_step(state, convert_batch(batch), 1)
        return state, metrics["loss"]

    initial_state = init_training_state(force_field.params, optimizer, ema)
    state, loader = train_model(train_step, initial_state, store, epoch_count)

    @jax.jit
    def predict_forces(graph):
        return force_field.predictor.apply(state.params, graph).nodes.forces

    graphs = make_mlip_graphs(frames)
    forces = loader.predict(lambda batch: predict_forces(convert_batch(batch)), per="node")
    report_forces(forces, predict_with_mlip_pipeline(predict_forces, graphs))
    expected = compute_dataset_info_from_graphs(graphs, CUTOFF, avg_r_min_angstrom=1.0)
    errors = [
        abs(energy - dataset_info.atomic_energies_map[number])
        for number, energy in expected.atomic_energies_map.items()
    ]
    print(f"Largest difference from mlip's reference energies: {max(errors):.2g} eV")


if __name__ == "__main__":
    main()
