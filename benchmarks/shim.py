"""Times `jbatch.torch` against PyG and PyTorch, at batch 32 with no workers."""

from functools import partial

import numpy as np
import torch
from axes import add_triplets, make_heterogeneous_graph
from common import (
    compute_geometric_mean,
    convert_to_pyg,
    exhaust_iterable,
    get_pyg_axes,
    load_datasets,
    make_argument_parser,
    make_in_memory_dataset,
    measure_min_seconds,
    print_versions,
    report_target,
)
from torch.utils.data import default_collate
from torch_geometric import loader as pyg
from torch_geometric.loader.dataloader import Collater

import jbatch
import jbatch.torch as shim


def compare_with_pyg(class_name, input_label, *class_args, min_speedup):
    pyg_seconds, jbatch_seconds = measure_min_seconds(
        partial(exhaust_iterable, getattr(pyg, class_name)(*class_args, shuffle=True)),
        partial(exhaust_iterable, getattr(shim, class_name)(*class_args, shuffle=True)),
        rounds=3,
    )
    label = f"{class_name} on {input_label}, speedup over PyG"
    report_target(label, pyg_seconds / jbatch_seconds, minimum=min_speedup)


def compare_loaders(input_label, dataset, min_speedup):
    compare_with_pyg("DataLoader", input_label, dataset, 32, min_speedup=min_speedup)


def compare_samplers(input_label, dataset, max_nodes, min_speedup):
    compare_with_pyg(
        "DynamicBatchSampler", input_label, dataset, max_nodes, min_speedup=min_speedup
    )


def measure_collater_speedup(store, graphs):
    """Returns the speedup of `StaticCollater`, which also pads, over PyG's `Collater`."""
    budget = jbatch.Budget.fit(store.sizes, batch_size=32)
    sampler = jbatch.BudgetSampler(store.sizes, budget, shuffle=True)
    graph_lists = [[graphs[index] for index in ids] for ids in sampler]
    pyg_collater = Collater(graphs)
    static_collater = jbatch.StaticCollater(graphs, budget, axes=get_pyg_axes(graphs[0].keys()))
    pyg_seconds, jbatch_seconds = measure_min_seconds(
        lambda: exhaust_iterable(map(pyg_collater, graph_lists)),
        lambda: exhaust_iterable(map(static_collater, graph_lists)),
        rounds=3,
    )
    return pyg_seconds / jbatch_seconds


def benchmark_minibatch_sampler():
    item_set = shim.ItemSet((torch.arange(10**6), torch.arange(10**6)))

    def run_default_collate_epoch():
        pairs = iter(item_set)
        for _ in range(10**6 // 32):
            default_collate([next(pairs) for _ in range(32)])

    sampler = shim.MinibatchSampler(item_set, 32, shuffle=True)
    torch_seconds, jbatch_seconds = measure_min_seconds(
        run_default_collate_epoch, partial(exhaust_iterable, sampler), rounds=2
    )
    label = "MinibatchSampler on a million pairs, speedup over default_collate"
    report_target(label, torch_seconds / jbatch_seconds, minimum=20)


def main():
    args = make_argument_parser(__doc__).parse_args()
    print_versions("torch", "torch_geometric")
    collater_speedups = []
    for name, store in load_datasets(args.datasets):
        print(f"\n{name}")
        graphs = convert_to_pyg(store[:10_000])
        max_nodes = int(max(32 * store.sizes["n_node"].mean(), store.sizes["n_node"].max()))
        compare_loaders("an InMemoryDataset", make_in_memory_dataset(graphs), min_speedup=5)
        compare_loaders("a list", graphs, min_speedup=1)
        compare_loaders(
            "a dataset with a transform",
            make_in_memory_dataset(graphs, lambda data: data),
            min_speedup=1,
        )
        compare_samplers(
            "an InMemoryDataset", make_in_memory_dataset(graphs), max_nodes, min_speedup=20
        )
        compare_samplers("a list", graphs, max_nodes, min_speedup=1)
        collater_speedups.append(measure_collater_speedup(store[:10_000], graphs))
        print(f"       StaticCollater, speedup over PyG: {collater_speedups[-1]:.3g}")
    print()
    mean_speedup = compute_geometric_mean(collater_speedups)
    report_target("StaticCollater on PyG graphs, speedup over PyG", mean_speedup, minimum=2)
    rng = np.random.default_rng(0)
    heterogeneous_graphs = [make_heterogeneous_graph(rng) for _ in range(2000)]
    _, built_in_store = next(load_datasets(["built-in"]))
    built_in_graphs = convert_to_pyg(built_in_store[:2000])
    compare_loaders(
        "a heterogeneous InMemoryDataset",
        make_in_memory_dataset(heterogeneous_graphs),
        min_speedup=5,
    )
    compare_loaders("a list of heterogeneous graphs", heterogeneous_graphs, min_speedup=1)
    compare_loaders(
        "graphs with a custom __inc__", list(map(add_triplets, built_in_graphs)), min_speedup=1
    )
    compare_loaders(
        "dicts with graphs",
        [{"graph": graph, "y": 1.0} for graph in built_in_graphs],
        min_speedup=1,
    )
    compare_loaders("tuples of tensors", [(torch.rand(8), 1)] * 20_000, min_speedup=1)
    benchmark_minibatch_sampler()


if __name__ == "__main__":
    main()
