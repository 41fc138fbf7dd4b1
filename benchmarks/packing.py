"""Measures the fill, the randomness and the planning time of tight packing."""

import tracemalloc
from itertools import combinations

import numpy as np
from common import (
    BATCH_SIZES,
    compute_mean_budget,
    copy_graphs,
    load_datasets,
    make_argument_parser,
    measure_min_seconds,
    print_table_header,
    print_table_row,
    print_versions,
    report_target,
    run_jraph_epoch,
)

import jbatch
from jbatch import balanced_weights

EPOCH_COUNT = 10


def count_batches(sizes, budget, **options):
    """Returns the number of batches per epoch."""
    return len(jbatch.BudgetSampler(sizes, budget, shuffle=True, **options))


def compute_lower_bound(sizes, budget):
    """Returns a lower bound on the number of batches per epoch."""
    return max(
        sizes["n_node"].sum() / (budget.n_node - 1),
        sizes["n_edge"].sum() / budget.n_edge,
        len(sizes["n_node"]) / (budget.n_graph - 1),
    )


def report_fill(sizes_by_dataset):
    title = "Lower bound / batch count at batch 8 / 32 / 256, and fill of Budget.fit at 32"
    print_table_header(
        title, "dataset", "in order", "tight", "node fill", "edge fill", "mean batch size"
    )
    small_batch_efficiencies = []
    excess_batch_counts = []
    fitted_fills = []
    for name, sizes in sizes_by_dataset.items():
        budgets = [compute_mean_budget(sizes, batch_size) for batch_size in BATCH_SIZES]
        lower_bounds = np.array([compute_lower_bound(sizes, budget) for budget in budgets])
        batch_counts = {
            packing: np.array([count_batches(sizes, budget, packing=packing) for budget in budgets])
            for packing in ("in_order", "tight")
        }
        small_batch_efficiencies.append(lower_bounds[0] / batch_counts["tight"][0])
        excess_batch_counts.append((batch_counts["tight"] - 1.005 * lower_bounds)[1:].max())
        fitted_budget = jbatch.Budget.fit(sizes, batch_size=32)
        fitted_batch_count = count_batches(sizes, fitted_budget)
        axis_fills = [
            sizes[axis].sum() / fitted_budget[axis] / fitted_batch_count for axis in sizes
        ]
        fitted_fills += axis_fills
        cells = [
            " / ".join(f"{efficiency:.1%}" for efficiency in lower_bounds / counts)
            for counts in batch_counts.values()
        ]
        mean_batch_size = len(sizes["n_node"]) / fitted_batch_count
        print_table_row(name, *cells, *(f"{fill:.1%}" for fill in axis_fills), mean_batch_size)
    print()
    report_target(
        "mean lower bound / batch count at batch 8", np.mean(small_batch_efficiencies), minimum=0.98
    )
    report_target(
        "batches above 1.005 x lower bound at batch 32 and 256", max(excess_batch_counts), maximum=1
    )
    report_target("minimum fill of Budget.fit", min(fitted_fills), minimum=0.97)


def report_planning_times(sizes_by_dataset):
    print_table_header(
        "Milliseconds at batch 8 / 32 / 256", "dataset", "to compute the length", "to plan an epoch"
    )
    for name, sizes in sizes_by_dataset.items():
        timings = [
            measure_planning_seconds(sizes, jbatch.Budget.fit(sizes, batch_size=batch_size))
            for batch_size in BATCH_SIZES
        ]
        columns = zip(*timings, strict=True)
        cells = [" / ".join(f"{1e3 * seconds:.2f}" for seconds in column) for column in columns]
        print_table_row(name, *cells)


def measure_planning_seconds(sizes, budget):
    """Returns the seconds to compute a sampler's length, and to plan one epoch."""
    sampler = jbatch.BudgetSampler(sizes, budget, shuffle=True, seed=1)
    length_seconds, planning_seconds = measure_min_seconds(
        lambda: count_batches(sizes, budget),
        lambda: [sampler.epoch(epoch) for epoch in range(EPOCH_COUNT)],
        rounds=2,
    )
    return length_seconds, planning_seconds / EPOCH_COUNT


def report_weighted_fill(stores):
    """Class-balances molhiv, and mixes mlearn with solvent_xtb, if they are in `stores`."""
    cases = {}
    if "molhiv" in stores:
        labels = [graph.globals["label"] for graph in stores["molhiv"]]
        cases["molhiv, class-balanced"] = (stores["molhiv"].sizes, balanced_weights(labels))
    if {"mlearn", "solvent_xtb"} <= stores.keys():
        parts = [stores["mlearn"], stores["solvent_xtb"]]
        sizes = {axis: np.hstack([part.sizes[axis] for part in parts]) for axis in parts[0].sizes}
        labels = np.repeat([0, 1], [len(part) for part in parts])
        cases["mlearn and solvent_xtb at 80:20"] = (sizes, balanced_weights(labels, [0.8, 0.2]))
    for name, (sizes, weights) in cases.items():
        budget = jbatch.Budget.fit(sizes, batch_size=32, weights=weights)
        sampler = jbatch.BudgetSampler(sizes, budget, shuffle=True, weights=weights)
        plans = [sampler.epoch(epoch) for epoch in range(EPOCH_COUNT)]
        fills = [plan.totals(sizes[axis]).mean() / budget[axis] for plan in plans for axis in sizes]
        report_target(f"{name}: minimum fill", min(fills), minimum=0.97)


def benchmark_many_axes():
    rng = np.random.default_rng(0)
    sizes = {
        f"{prefix}.{type_index}": rng.integers(1, 9, 2000) * (rng.random(2000) < 0.05)
        for prefix in ("n_node", "n_edge")
        for type_index in range(200)
    }
    budget = jbatch.Budget.fit(sizes, batch_size=32)
    (fit_seconds,) = measure_min_seconds(lambda: jbatch.Budget.fit(sizes, batch_size=32), rounds=1)
    report_target("seconds to fit 2,000 graphs on 400 axes", fit_seconds, maximum=10)
    mean_batch_size = 2000 / count_batches(sizes, budget)
    _, planning_seconds = measure_planning_seconds(sizes, budget)
    print(f"Mean batch size: {mean_batch_size:.1f}; planning: {planning_seconds:.3f} s per epoch.")


def report_randomness(name, sizes):
    budget = compute_mean_budget(sizes, 32)
    sampler = jbatch.BudgetSampler(sizes, budget, shuffle=True)

    def get_cobatched_pairs(epoch):
        return {
            pair for ids in sampler.epoch(epoch) for pair in combinations(sorted(ids.tolist()), 2)
        }

    first_epoch_pairs = get_cobatched_pairs(0)
    repeated_fraction = len(first_epoch_pairs & get_cobatched_pairs(1)) / len(first_epoch_pairs)
    plan = sampler.epoch(0)
    size_ranks = sizes["n_node"].argsort().argsort()[plan.ids]
    step_indices = np.arange(len(plan)).repeat(plan.counts)
    correlation = np.corrcoef(size_ranks, step_indices)[0, 1]
    in_order_plan = jbatch.BudgetSampler(sizes, budget, shuffle=True, packing="in_order").epoch(0)
    std_ratio = plan.counts.std() / in_order_plan.counts[:-1].std()
    report_target(
        f"{name}: fraction of pairs batched together again", repeated_fraction, maximum=0.01
    )
    report_target(f"{name}: rank correlation of size and step", abs(correlation), maximum=0.05)
    report_target(f"{name}: std of batch size, tight / in order", std_ratio, maximum=1.5)


def benchmark_scaling(name, store):
    graphs = copy_graphs(store)
    budget = compute_mean_budget(store.sizes, 32)
    ids = np.random.default_rng(0).integers(len(store), size=10**7)
    ten_million_sizes = {axis: sizes[ids] for axis, sizes in store.sizes.items()}
    million_sizes = {axis: sizes[: 10**6] for axis, sizes in ten_million_sizes.items()}
    jraph_seconds, million_seconds, ten_million_seconds, fit_seconds = measure_min_seconds(
        lambda: run_jraph_epoch(graphs, budget),
        lambda: jbatch.BudgetSampler(million_sizes, budget, shuffle=True).epoch(0),
        lambda: jbatch.BudgetSampler(ten_million_sizes, budget, shuffle=True).epoch(0),
        lambda: jbatch.Budget.fit(million_sizes, batch_size=32),
        rounds=3,
    )
    tracemalloc.start()
    jbatch.BudgetSampler(ten_million_sizes, budget, shuffle=True).epoch(0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\nSizes sampled from {name}; planning a million graphs takes {million_seconds:.3f} s.")
    # jraph's time is linear in the graph count, so it is extrapolated from one epoch.
    jraph_million_seconds = jraph_seconds / len(graphs) * 10**6
    report_target(
        "a million graphs, jraph time / planning time",
        jraph_million_seconds / million_seconds,
        minimum=20,
    )
    report_target(
        "planning time, ten million / one million",
        ten_million_seconds / million_seconds,
        maximum=12,
    )
    report_target("peak GB for ten million graphs", peak_bytes / 1e9, maximum=1.5)
    report_target("seconds to fit a million graphs", fit_seconds, maximum=2)


def report_molhiv_packing(histogram_path):
    histogram = np.loadtxt(histogram_path, int, delimiter=",", skiprows=1)
    distinct_sizes = np.column_stack([histogram[:, :2], np.ones(len(histogram), int)])
    sizes = distinct_sizes.repeat(histogram[:, 2], axis=0)
    bin_count = max(
        len(jbatch.pack(sizes, [222, 502, 256], seed=seed)) for seed in range(EPOCH_COUNT)
    )
    report_target("bins for the molhiv training histogram", bin_count, maximum=3766)


def main():
    parser = make_argument_parser(__doc__)
    parser.add_argument("--molhiv-histogram", help="CSV file of n_node,n_edge,count")
    args = parser.parse_args()
    print_versions("jraph")
    stores = dict(load_datasets(args.datasets))
    sizes_by_dataset = {name: store.sizes for name, store in stores.items()}
    report_fill(sizes_by_dataset)
    report_planning_times(sizes_by_dataset)
    report_weighted_fill(stores)
    benchmark_many_axes()
    first_name, first_store = next(iter(stores.items()))
    report_randomness(first_name, first_store.sizes)
    if args.molhiv_histogram:
        report_molhiv_packing(args.molhiv_histogram)
    benchmark_scaling(first_name, first_store)


if __name__ == "__main__":
    main()
