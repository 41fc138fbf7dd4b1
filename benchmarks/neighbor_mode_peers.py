"""Times one baseline for neighbor_modes.py or neighbor_training.py, in its own environment.

Prints JSON: for each mode, the seconds and the edge count per batch.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np


def make_pyg_loader(arrays, config, x=None, y=None, **options):
    import torch
    from torch_geometric import typing
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    assert typing.WITH_PYG_LIB, "pyg-lib, PyG's fastest sampling backend, is not installed."
    edge_index = torch.from_numpy(np.stack([arrays["senders"], arrays["receivers"]]))
    data = Data(edge_index=edge_index, x=x, y=y, num_nodes=len(arrays["offsets"]) - 1)
    if "time_attr" in options:
        data.time = torch.from_numpy(arrays["times"])
    # With is_sorted=True, PyG does not permute the edge ids of every batch.
    return NeighborLoader(
        data,
        config["fanouts"],
        input_nodes=torch.from_numpy(arrays["seeds"]),
        batch_size=config["batch_size"],
        is_sorted=True,
        **options,
    )


def make_pyg_sampling_epoch(arrays, config, mode):
    import torch

    options = {"disjoint": True}
    if mode != "disjoint":
        options["time_attr"] = "time"
        options["input_time"] = torch.from_numpy(arrays["seed_times"])
        options["temporal_strategy"] = mode
    loader = make_pyg_loader(arrays, config, **options)
    return lambda: [batch.num_edges for batch in loader]


def make_pyg_training_epoch(arrays, config, mode):
    import torch
    from torch_geometric.nn import GraphSAGE

    node_count = len(arrays["offsets"]) - 1
    x = torch.rand(node_count, config["feature_width"])
    y = torch.randint(config["class_count"], (node_count,))
    loader = make_pyg_loader(arrays, config, x, y, shuffle=True)
    layer_count = len(config["fanouts"])
    model = GraphSAGE(x.shape[1], config["width"], layer_count, config["class_count"])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def train_step(batch):
        optimizer.zero_grad()
        # Given the sizes of the hops, the model calls trim_to_layer.
        logits = model(
            batch.x,
            batch.edge_index,
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )
        seeds = slice(batch.batch_size)
        torch.nn.functional.cross_entropy(logits[seeds], batch.y[seeds]).backward()
        optimizer.step()
        return batch.num_edges

    return lambda: [train_step(batch) for batch in loader]


def make_dgf_epoch(arrays, config, mode):
    """Returns an epoch of merged subgraphs, without padding or features."""
    from dgf import data, sampling
    from dgf.src.sampling.config import PlanEdge, PlanNode  # For a fanout per hop.

    is_temporal = mode == "uniform"
    features = {}
    feature_schemas = {}
    if is_temporal:
        features["time"] = arrays["times"]
        feature_schemas["time"] = data.FeatureSchema(
            data.FeatureFormat.INTEGER_64, data.FeatureSemantic.TIMESTAMP, is_creation_time=True
        )
    schema = data.GraphSchema(
        {"node": data.NodeSchema()}, {"edge": data.EdgeSchema("node", "node", feature_schemas)}
    )
    # The sampler follows outgoing edges.
    edges = data.InMemoryEdgeSet(np.stack([arrays["receivers"], arrays["senders"]]), features)
    nodes = data.InMemoryNodeSet(len(arrays["offsets"]) - 1)
    root = PlanNode("node")
    for fanout in reversed(config["fanouts"]):
        root = PlanNode("node", [PlanEdge("edge", False, root, fanout)])
    sampler = sampling.create_sampler(
        data.InMemoryGraph({"node": nodes}, {"edge": edges}),
        sampling.SamplingPlan(root, temporal_sampling=is_temporal, multi_visit=False),
        schema,
        batch_size=config["batch_size"],
        return_features=False,
        return_node_idxs=True,
        num_threads=0,
    )

    def count_edges(start):
        rows = slice(start, start + config["batch_size"])
        seed_times = arrays["seed_times"][rows] if is_temporal else None
        graph, _ = sampler.sample_merged(arrays["seeds"][rows], seed_times)
        return graph.edge_sets["edge"].adjacency.shape[1]

    starts = range(0, len(arrays["seeds"]), config["batch_size"])
    return lambda: [count_edges(start) for start in starts]


def make_jbatch_epoch(arrays, config, mode):
    import jbatch

    store = jbatch.GraphStore.from_arrays(
        n_node=[len(arrays["offsets"]) - 1],
        n_edge=[len(arrays["senders"])],
        senders=arrays["senders"],
        receivers=arrays["receivers"],
    )
    loader = jbatch.NeighborLoader(
        store, config["fanouts"], seeds=arrays["seeds"], batch_size=config["batch_size"]
    )
    return lambda: [batch.graph.n_edge[0] for batch in loader]


# For each baseline, the function that makes an epoch, and its modes.
BASELINES = {
    "PyG": (make_pyg_sampling_epoch, ["disjoint", "uniform", "last"]),
    "PyG training": (make_pyg_training_epoch, ["training"]),
    "dgf": (make_dgf_epoch, ["disjoint", "uniform"]),
    "jbatch": (make_jbatch_epoch, ["shared"]),
}


def main(baseline_name, input_directory):
    if baseline_name.startswith("PyG"):
        import torch

        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    config = json.loads((input_directory / "config.json").read_text())
    arrays = {path.stem: np.load(path).astype(np.int64) for path in input_directory.glob("*.npy")}
    in_degrees = np.diff(arrays["offsets"])
    arrays["receivers"] = np.arange(len(in_degrees)).repeat(in_degrees)
    make_epoch, modes = BASELINES[baseline_name]
    results = {}
    for mode in modes:
        run_epoch = make_epoch(arrays, config, mode)
        min_seconds = np.inf
        for _ in range(config["rounds"]):
            start_time = time.perf_counter()
            edge_counts = run_epoch()
            min_seconds = min(min_seconds, (time.perf_counter() - start_time) / len(edge_counts))
        results[mode] = {"seconds": min_seconds, "edge_count": np.mean(edge_counts)}
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
