"""`jbatch report`: prints how well a budget fits a dataset."""

import re
from pathlib import PurePath

from jbatch._src.core.locations import parse_location
from jbatch._src.core.validation import Oversize, Packing
from jbatch._src.formats.arrow.parquet import is_parquet_name
from jbatch._src.graphs.report import make_graph_report
from jbatch._src.graphs.store import GraphStore
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.budget_sampler import BudgetSampler
from jbatch._src.sampling.schedule import Schedule, StepShape
from jbatch._src.store.manifest import MANIFEST, has_parts
from jbatch.cli.npz import read_npz
from jbatch.datasets import program_graphs


def _parse_budget(text: str) -> Budget:
    matches = [re.fullmatch(r"\s*(\S+?)\s*=\s*(\d+)\s*", entry) for entry in text.split(",")]
    if not all(matches):
        raise ValueError(f"--budget must look like n_node=1024,n_edge=2048,n_graph=64, not {text}.")
    return Budget({match[1]: int(match[2]) for match in matches if match})


def _read_inputs(paths: list[str], cutoff: float | None) -> GraphStore:
    if not paths:
        if cutoff is not None:
            raise ValueError("--cutoff requires a file of atomic structures.")
        return program_graphs().all
    if cutoff is not None:  # Only sizes are needed, so skip possibly inconsistent labels.
        return GraphStore.from_atoms(paths, cutoff=cutoff, exclude_keys=["nodes", "globals"])
    return GraphStore.concat(map(_read_store, paths))


def _read_store(input_path: str) -> GraphStore:
    """Reads a store, a directory of stores, Parquet data or a `.npz` file."""
    path = parse_location(input_path)
    if (path / MANIFEST).exists():
        return GraphStore.open(input_path)
    if has_parts(path):
        return GraphStore.open(str(path / "*"))
    if path.is_dir() or is_parquet_name(input_path):
        return GraphStore.from_arrow(input_path)
    if {".xyz", ".extxyz", ".traj"}.intersection(PurePath(path.name).suffixes):
        raise ValueError(f"{input_path} contains atoms. Pass a radius, such as --cutoff 5.")
    return read_npz(input_path)


def run_command(
    data: list[str],
    cutoff: float | None,
    batch_size: int,
    budget: str | None,
    packing: Packing,
    oversize: Oversize,
    plot: str | None,
) -> None:
    """Prints the report of one shuffled epoch.

    Args:
        data: The input paths. If empty, the built-in program graphs are used.
        cutoff: The neighbour radius if `data` contains atomic structures, else `None`.
        batch_size: The number of graphs per batch to which a budget is fitted.
        budget: Comma-separated `axis=length` pairs, or `None` to fit a budget.
        packing: How graphs are assigned to batches.
        oversize: The action for a graph that exceeds the budget.
        plot: The path at which to save plots, or `None`.
    """
    requested_budget = None if budget is None else _parse_budget(budget)
    sizes = _read_inputs(data, cutoff).sizes
    resolved_budget = requested_budget or Budget.fit(
        sizes, batch_size=batch_size, packing=packing, oversize=oversize
    )
    sampler = BudgetSampler(
        sizes, resolved_budget, shuffle=True, packing=packing, oversize=oversize
    )
    shape_count = len(sampler.budgets)
    schedule = Schedule(sampler.epoch(0), [StepShape()] * shape_count, [0] * shape_count)
    report = make_graph_report(sampler, schedule, sizes, sampler.budgets)
    print(report)
    if plot is not None:
        report.plot().savefig(plot, dpi=120)
        print(f"Saved plots to {plot}.")
