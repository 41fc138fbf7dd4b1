"""Times heterogeneous graphs and triplets against PyG, and checks padding on real datasets."""

import jax
import numpy as np
import torch
from common import (
    convert_to_pyg,
    exhaust_iterable,
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_versions,
    report_target,
)
from flax import nnx
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

import jbatch
from jbatch.models import ForceField


class TripletData(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.num_edges if key == "triplets" else super().__inc__(key, value, *args, **kwargs)


def benchmark_against_pyg(name, graphs, **loader_options):
    jbatch_loader = jbatch.GraphLoader(graphs, batch_size=32, shuffle=True, **loader_options)
    pyg_loader = DataLoader(graphs, 32, shuffle=True)
    pyg_seconds, jbatch_seconds = measure_min_seconds(
        lambda: exhaust_iterable(pyg_loader), lambda: exhaust_iterable(jbatch_loader), rounds=3
    )
    report_target(f"{name}, speedup over PyG at batch 32", pyg_seconds / jbatch_seconds, minimum=10)


def add_triplets(data):
    senders, receivers = data.edge_index
    edge_pairs = ((receivers[:, None] == senders) & (senders[:, None] != receivers)).nonzero()
    return TripletData(**data.to_dict(), triplets=edge_pairs)


def make_heterogeneous_graph(rng):
    data = HeteroData(y=torch.rand(1))
    node_counts = dict(zip("abc", rng.integers(2, 20, 3).tolist(), strict=True))
    for node_type, node_count in node_counts.items():
        data[node_type].x = torch.rand(node_count, 8)
    for sender_type, receiver_type in ("aa", "ab", "bc", "ca"):
        edge_count = int(rng.integers(40))
        senders = torch.randint(node_counts[sender_type], (edge_count,))
        receivers = torch.randint(node_counts[receiver_type], (edge_count,))
        edge_storage = data[sender_type, "to", receiver_type]
        edge_storage.edge_index = torch.stack([senders, receivers])
        edge_storage.edge_attr = torch.rand(edge_count, 2)
    return data


def check_force_gradients(name, store):
    def compute_loss(model, batch):
        graph = batch.graph
        lattice = (
            {"shift": graph.edges["shift"], "cell": graph.globals["cell"]} if graph.edges else {}
        )
        energy, forces = model(batch, graph.nodes["species"], graph.nodes["positions"], **lattice)
        energy_loss = jbatch.nn.masked_mean(
            (energy - graph.globals["energy"]) ** 2, batch.graph_mask
        )
        force_loss = jbatch.nn.masked_mean((forces - graph.nodes["forces"]) ** 2, batch.node_mask)
        return energy_loss * 1e-6 + force_loss

    model = ForceField(width=16, rngs=nnx.Rngs(0))
    loader = jbatch.GraphLoader(store, batch_size=32, shuffle=True)
    failure_count = sum(
        not jbatch.check_padding(compute_loss, model, batch, rtol=1e-5) for batch in loader
    )
    label = f"{name}: batches, of {len(loader)}, where padding changes the gradient by over 1e-5"
    report_target(label, failure_count, maximum=0)


def check_heterogeneous_batches(name, store):
    def convert_to_hetero_data(graph):
        data = HeteroData(
            {
                node_type: {"x": torch.tensor(fields["feat"])}
                for node_type, fields in graph.nodes.items()
            }
        )
        for edge_type, senders in graph.senders.items():
            edge_storage = data[tuple(edge_type.split("__"))]
            edge_index = np.array([senders, graph.receivers[edge_type]], np.int64)
            edge_storage.edge_index = torch.tensor(edge_index)
            if graph.edges[edge_type]:
                edge_storage.edge_attr = torch.tensor(graph.edges[edge_type]["feat"])
        return data

    graphs = list(map(convert_to_hetero_data, store))
    traces = []
    mismatch_count = 0

    @jax.jit
    def count_edges(batch):
        traces.append(None)
        return batch.merge_types().edge_mask.sum()

    for batch in jbatch.GraphLoader(graphs, batch_size=8, shuffle=True):
        count_edges(batch)
        pyg_batch = Batch.from_data_list([graphs[index] for index in batch.ids[batch.graph_mask]])
        graph = batch.graph
        array_pairs = [
            (graph.nodes[node_type]["x"][mask], pyg_batch[node_type].x)
            for node_type, mask in batch.node_mask.items()
        ]
        for edge_type, mask in batch.edge_mask.items():
            edge_storage = pyg_batch[tuple(edge_type.split("__"))]
            edge_index = np.array([graph.senders[edge_type], graph.receivers[edge_type]])
            array_pairs.append((edge_index[:, mask], edge_storage.edge_index))
            for key, array in graph.edges[edge_type].items():
                array_pairs.append((array[mask], edge_storage[key]))
        mismatch_count += sum(
            not np.array_equal(actual, expected.numpy()) for actual, expected in array_pairs
        )
    report_target(f"{name}: arrays that differ from PyG's", mismatch_count, maximum=0)
    report_target(f"{name}: traces", len(traces), maximum=1)


def main():
    args = make_argument_parser(__doc__).parse_args()
    print_versions("torch_geometric")
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    benchmark_against_pyg(
        "5,000 small heterogeneous graphs", [make_heterogeneous_graph(rng) for _ in range(5000)]
    )
    for name, store in load_datasets(args.datasets):
        if "n_node" not in store.sizes:
            check_heterogeneous_batches(name, store)
        elif "positions" in (store[0].nodes or ()):
            check_force_gradients(name, store)
        else:
            benchmark_against_pyg(
                f"{name} with triplets",
                list(map(add_triplets, convert_to_pyg(store))),
                axes={"triplets": "n_triplet"},
                index_fields={"triplets": "n_edge"},
            )


if __name__ == "__main__":
    main()
