"""Measures size buckets for dense models: pair fill, equality with PyG, and epoch time."""

from functools import partial
from itertools import islice

import jax
import numpy as np
import optax
import torch
from common import (
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
)
from flax import nnx
from torch_geometric.utils import to_dense_adj, to_dense_batch

import jbatch
from jbatch import models, nn

BATCH_SIZE = 32
BUCKET_COUNT = 6
MIN_PAIR_FILL = {"molhiv": 0.55, "PROTEINS_full": 0.5}


def compute_pyg_pair_fill(n_node):
    """Returns the fraction of real node pairs if each batch is padded to its largest graph."""
    sizes = np.random.default_rng(0).permutation(n_node).astype(np.int64)
    sizes_per_batch = np.split(sizes, range(BATCH_SIZE, len(sizes), BATCH_SIZE))
    padded_pair_count = sum(
        len(node_counts) * node_counts.max() ** 2 for node_counts in sizes_per_batch
    )
    return (sizes**2).sum() / padded_pair_count


def select_batch_per_shape(loader):
    return {batch.max_nodes: batch for batch in loader.epoch(0)}.values()


@jax.jit
def convert_to_dense(batch, nodes, edges):
    return *nn.to_dense(nodes, batch), nn.to_dense_adjacency(batch, edges)


def matches_pyg(batch):
    graph = batch.graph
    rng = np.random.default_rng(0)
    # Integer values make the float sums exact in any order.
    nodes = rng.integers(9, size=(len(batch.node_mask), 2)).astype(np.float32)
    edges = rng.integers(9, size=(len(batch.edge_mask), 2)).astype(np.float32)
    graph_indices = torch.tensor(batch.node_graph[batch.node_mask]).long()
    edge_index = torch.tensor(np.array([graph.senders, graph.receivers])[:, batch.edge_mask]).long()
    shape = {"max_num_nodes": batch.max_nodes, "batch_size": len(batch.ids)}
    expected = (
        *to_dense_batch(torch.tensor(nodes[batch.node_mask]), graph_indices, **shape),
        to_dense_adj(edge_index, graph_indices, torch.tensor(edges[batch.edge_mask]), **shape),
    )
    return all(map(np.array_equal, convert_to_dense(batch, nodes, edges), expected))


def compute_loss(model, batch):
    outputs = model(batch, batch.node_mask[:, None].astype(np.float32))
    return nn.masked_mean(outputs**2, batch.graph_mask)


def make_train_step():
    model = models.GraphTransformer(1, 1, rngs=nnx.Rngs(0))
    return models.TrainStep(model, compute_loss, optax.adam(1e-3))


def run_train_steps(train_step, batches):
    jax.block_until_ready([train_step(batch) for batch in batches])


def measure_epoch_seconds(bucketed_loader, unbucketed_loader):
    """Times a full bucketed epoch, and extrapolates the unbucketed epoch from two steps."""
    train_step = make_train_step()
    sample_batches = list(islice(unbucketed_loader, 2))
    run_train_steps(train_step, [sample_batches[0], *select_batch_per_shape(bucketed_loader)])
    bucketed_seconds, sample_seconds = measure_min_seconds(
        partial(run_train_steps, train_step, bucketed_loader),
        partial(run_train_steps, train_step, sample_batches),
        rounds=1,
    )
    return bucketed_seconds, sample_seconds * len(unbucketed_loader) / len(sample_batches)


def make_unbucketed_loader(store):
    """Returns the most efficient single-shape loader: only one graph slot is padding."""
    budget = jbatch.Budget.fit(store.sizes, batch_size=BATCH_SIZE, exact=True, packing="tight")
    budget = jbatch.Budget(budget, max_nodes=store.sizes["n_node"].max())
    return jbatch.GraphLoader(store, budget, shuffle=True, exact=True)


def main():
    args = make_argument_parser(__doc__).parse_args()
    print_versions("flax", "torch_geometric")
    print_table_header(
        f"Batches of {BATCH_SIZE}, with {BUCKET_COUNT} buckets or one shape",
        *("dataset", "pair fill", "with one shape", "in PyG", "equal to PyG"),
        *("epoch, s", "with one shape, s"),
    )
    results = []
    for name, store in load_datasets(args.datasets):
        if not args.datasets:  # Padding to the largest built-in graph would need gigabytes.
            store = store[store.sizes["n_node"] <= 256]
        bucketed_loader = jbatch.GraphLoader(
            store, batch_size=BATCH_SIZE, n_buckets=BUCKET_COUNT, shuffle=True
        )
        unbucketed_loader = make_unbucketed_loader(store)
        bucketed_fill = bucketed_loader.report().pair_fill
        unbucketed_fill = unbucketed_loader.report().pair_fill
        pyg_fill = compute_pyg_pair_fill(store.sizes["n_node"])
        is_equal = all(map(matches_pyg, select_batch_per_shape(bucketed_loader)))
        bucketed_seconds, unbucketed_seconds = measure_epoch_seconds(
            bucketed_loader, unbucketed_loader
        )
        fill_cells = [f"{fill:.1%}" for fill in (bucketed_fill, unbucketed_fill, pyg_fill)]
        print_table_row(name, *fill_cells, is_equal, bucketed_seconds, unbucketed_seconds)
        results.append((name, bucketed_fill, is_equal, unbucketed_seconds / bucketed_seconds))
    print()
    for name, pair_fill, is_equal, speedup in results:
        if name in MIN_PAIR_FILL:
            report_target(f"{name}: pair fill", pair_fill, minimum=MIN_PAIR_FILL[name])
        report_target(f"{name}: equal to PyG", int(is_equal), minimum=1)
        report_target(f"{name}: epoch speedup over one shape", speedup, minimum=5)


if __name__ == "__main__":
    main()
