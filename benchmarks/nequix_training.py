"""Trains nequix from a `GraphLoader`, and compares its forces with nequix's own pipeline.

Run it in an environment with nequix. The dataset is an .npz file of periodic structures, as for
atoms.py.
"""

import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
from atoms import CUTOFF
from nequix.model import Nequix
from nequix.train import loss as compute_nequix_loss
from nequix_loader import iterate_nequix_batches, open_nequix_dataset
from potential_training import BATCH_SIZE, load_frames, report_forces, train_model

import jbatch


# The manual shows these two functions.
def get_model_options(statistics):
    energies = statistics.reference_energies[0, statistics.atomic_numbers]
    scales = {"scale": statistics.force_rms, "avg_n_neighbors": statistics.mean_neighbor_count}
    return {"n_species": len(energies), "atom_energies": energies, **scales}


def convert_batch(batch, atomic_numbers):
    graph = batch.graph
    species = jnp.searchsorted(atomic_numbers, graph.nodes["numbers"])
    shifts = -1.0 * graph.edges["shift"]  # nequix's edge vector points from receiver to sender.
    nodes = graph.nodes | {"species": species}
    labels = {"stress": 0.0} | graph.globals  # Its metrics read a stress, even with a weight of 0.
    return graph._replace(nodes=nodes, edges={"shifts": shifts}, globals=labels)


def main():
    frames, epoch_count = load_frames(__doc__, "nequix")
    store = jbatch.GraphStore.from_atoms(frames, cutoff=CUTOFF, store_edges=False)
    statistics = jbatch.compute_atom_statistics(store)
    atomic_numbers = statistics.atomic_numbers
    sizes = {"lmax": 1, "hidden_irreps": "8x0e + 8x1o", "n_layers": 2, "radial_mlp_size": 16}
    model = Nequix(jax.random.key(0), cutoff=CUTOFF, **sizes, **get_model_options(statistics))
    optimizer = optax.adam(1e-2)

    def train_step(state, batch):
        model, optimizer_state = state
        graph = convert_batch(batch, atomic_numbers)
        compute_gradients = eqx.filter_value_and_grad(compute_nequix_loss, has_aux=True)
        (loss, _), gradients = compute_gradients(model, graph, 1.0, 1.0, 0.0)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (eqx.apply_updates(model, updates), optimizer_state), loss

    (model, _), loader = train_model(train_step, (model, optimizer.init(model)), store, epoch_count)
    predict_forces = jax.jit(lambda graph: model(graph)[1])
    forces = loader.predict(
        lambda batch: predict_forces(convert_batch(batch, atomic_numbers)), per="node"
    )
    with tempfile.TemporaryDirectory() as directory:
        dataset = open_nequix_dataset(frames, CUTOFF, directory)
        batches = iterate_nequix_batches(dataset.__getitem__, store.sizes, BATCH_SIZE)
        expected = [predict_forces(batch)[jraph.get_node_padding_mask(batch)] for batch in batches]
    report_forces(forces, np.concatenate(expected))


if __name__ == "__main__":
    main()
