"""Times one baseline sampler. benchmarks/neighbors.py runs this in that library's environment.

Prints JSON: the seconds and the edge count per batch, first without features and then with them.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch


def make_pyg_loader(offsets, senders, seeds, features, config):
    """Returns a loader over the CSC graph, and a function that counts a batch's edges."""
    from torch_geometric import typing
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    assert typing.WITH_PYG_LIB, "pyg-lib, PyG's fastest sampling backend, is not installed."
    node_count = len(offsets) - 1
    receivers = torch.arange(node_count).repeat_interleave(offsets.diff())
    edge_index = torch.stack([senders.long(), receivers])
    # With is_sorted=True, PyG does not permute the edge ids of every batch.
    loader = NeighborLoader(
        Data(edge_index=edge_index, x=features, num_nodes=node_count),
        config["fanouts"],
        input_nodes=seeds.long(),
        batch_size=config["batch_size"],
        shuffle=True,
        is_sorted=True,
    )
    return loader, lambda batch: batch.num_edges


def make_graphbolt_loader(offsets, senders, seeds, features, config):
    """Returns a loader over the CSC graph, and a function that counts a batch's edges."""
    from dgl import graphbolt as gb

    def count_edges(batch):
        return sum(len(hop.sampled_csc.indices) for hop in batch.sampled_subgraphs)

    # GraphBolt keeps the input dtype, so int32 indices halve the bytes that it reads.
    graph = gb.fused_csc_sampling_graph(offsets, senders)
    pipeline = gb.ItemSampler(gb.ItemSet(seeds, names="seeds"), config["batch_size"], shuffle=True)
    # GraphBolt lists the outermost hop first.
    pipeline = pipeline.sample_neighbor(graph, config["fanouts"][::-1])
    if features is not None:
        feature_store = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(features)})
        pipeline = pipeline.fetch_feature(feature_store, node_feature_keys=["x"])
    return pipeline, count_edges


def main(baseline_name, input_directory):
    torch.set_num_threads(1)
    config = json.loads((input_directory / "config.json").read_text())
    offsets, senders, seeds = (
        torch.from_numpy(np.load(input_directory / f"{name}.npy"))
        for name in ("offsets", "senders", "seeds")
    )
    make_loader = {"PyG": make_pyg_loader, "GraphBolt": make_graphbolt_loader}[baseline_name]
    results = []
    for features in None, torch.ones(len(offsets) - 1, config["feature_width"]):
        loader, count_edges = make_loader(offsets, senders, seeds, features, config)
        min_seconds = np.inf
        for _ in range(config["rounds"]):
            start_time = time.perf_counter()
            edge_counts = [count_edges(batch) for batch in loader]
            min_seconds = min(min_seconds, (time.perf_counter() - start_time) / len(edge_counts))
        results.append({"seconds": min_seconds, "edge_count": np.mean(edge_counts)})
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
