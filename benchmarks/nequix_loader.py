"""nequix's own input pipeline, as a peer for edges.py and nequix_training.py."""

from pathlib import Path

import ase.db
import jraph
import numpy as np
from common import exhaust_iterable
from nequix.data import AseDBDataset, DataLoader, dict_to_graphstuple, preprocess_graph


def open_nequix_dataset(frames, cutoff, directory):
    """Writes `frames` to an .aselmdb file, which is nequix's input, and returns its dataset."""
    path = Path(directory) / "frames.aselmdb"
    with ase.db.connect(path) as database:
        for atoms in frames:
            database.write(atoms)
    atomic_numbers = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
    return AseDBDataset(path, atomic_numbers.tolist(), cutoff)


def iterate_nequix_batches(get_graph, sizes, batch_size):
    """Returns the batches of nequix's `DataLoader`, with the graphs built in this process.

    Its workers poll their queues without sleeping, so on one core they would only slow it down.
    """
    graph_ids = range(len(sizes["n_node"]))
    loader = DataLoader(
        graph_ids,
        max_n_nodes=int(sizes["n_node"].max()),
        max_n_edges=int(sizes["n_edge"].max()),
        avg_n_nodes=sizes["n_node"].mean(),
        avg_n_edges=sizes["n_edge"].mean(),
        batch_size=batch_size,
    )
    budget = (int(loader.n_node), int(loader.n_edge), loader.n_graph)
    return jraph.dynamically_batch(map(get_graph, graph_ids), *budget)


def make_nequix_runners(frames, cutoff, sizes, batch_size, directory):
    """Returns two functions that run an epoch: from an .aselmdb file, and from `frames`."""
    dataset = open_nequix_dataset(frames, cutoff, directory)

    def convert_frame(index):
        arrays = preprocess_graph(frames[index], dataset.atomic_indices, cutoff, targets=True)
        return dict_to_graphstuple(arrays)

    return [
        lambda: exhaust_iterable(iterate_nequix_batches(dataset.__getitem__, sizes, batch_size)),
        lambda: exhaust_iterable(iterate_nequix_batches(convert_frame, sizes, batch_size)),
    ]
