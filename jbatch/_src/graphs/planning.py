"""Chooses the batch shapes of a `GraphLoader`, and the sampler that fills them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import Oversize, Packing
from jbatch._src.graphs.budgets import (
    Sizes,
    add_budget_headroom,
    subtract_budget_headroom,
    unzip_budget,
    zip_budgets,
    zip_sizes,
)
from jbatch._src.graphs.sources import Graphs, LazyGraphs, get_planned_sizes
from jbatch._src.loader.protocols import Sampler
from jbatch._src.loader.samplers import BinLimits, SamplerPart, describe_weights
from jbatch._src.sampling.buckets import fit_buckets
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.budget_sampler import BudgetSampler
from jbatch._src.sampling.fitting import fit_lengths
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable


@dataclass(frozen=True)
class BatchShapes:
    """The shapes of a loader's batches.

    Attributes:
        budget_sampler: Plans the epochs.
        zipped_budgets: The budget of each shape, with zipped stores as one dataset.
        budgets_by_store: For each shape, the budget of each store.
        regular_count: The number of shapes that were given or fitted. A further shape is that of
            `oversize="separate"`.
    """

    budget_sampler: BudgetSampler
    zipped_budgets: tuple[Budget, ...]
    budgets_by_store: list[tuple[Budget, ...]]
    regular_count: int

    def make_sampler(self, user_sampler: Sampler | None) -> SamplerPart:
        """Returns the sampler part, with the plans of `user_sampler` unless that is `None`."""
        sampler = self.budget_sampler
        budgets = self.zipped_budgets[: self.regular_count]
        option_names = ("shuffle", "seed", "packing", "oversize", "exact")
        order = {name: getattr(sampler, name) for name in option_names}
        order |= describe_weights(sampler.weights, sampler.epoch_size)
        budget = budgets[0] if len(budgets) == 1 else {"buckets": list(map(dict, budgets))}
        part = SamplerPart(sampler._epochs, budget, order, (1,) * len(self.zipped_budgets))
        return part.with_user_sampler(user_sampler, self._get_bin_limits)

    def _get_bin_limits(self) -> BinLimits:
        sampler = self.budget_sampler
        return BinLimits(
            sampler.table.axes,
            sampler.table.values,
            np.array([sampler.table.get_capacity(budget) for budget in sampler.budgets]),
            [budget.n_graph - 1 for budget in sampler.budgets],
            sampler._shape_indices,
        )


@dataclass(frozen=True)
class PlanningOptions:
    """The arguments of `GraphLoader` that determine its shapes and its order.

    Attributes:
        is_legacy: Whether to fit the budgets of earlier releases, to resume their states.
    """

    budget: Any
    batch_size: int | None
    n_buckets: int | None
    headroom: float
    shuffle: bool
    seed: int
    packing: Packing
    oversize: Oversize
    exact: bool
    weights: ArrayLike | None
    epoch_size: int | None
    is_legacy: bool = False

    def __post_init__(self) -> None:
        if self.budget is None and self.batch_size is None:
            raise ValueError("GraphLoader needs a budget or a batch_size.")
        if self.n_buckets is not None and self.budget is not None:
            raise ValueError(
                "n_buckets= fits budgets to a batch_size. To use those of another loader, pass its "
                "budgets as the budget, without n_buckets."
            )
        if self.n_buckets is not None and self.exact:
            raise ValueError(
                "exact=True cannot hold with n_buckets=, since each bucket ends in a short batch."
            )

    def _get_packing_options(self) -> dict[str, Any]:
        names = ("packing", "oversize", "exact", "weights", "epoch_size")
        return {name: getattr(self, name) for name in names}

    def measure_if_dense(self, graphs: Graphs) -> Graphs:
        """Returns `graphs` with their sizes after the transform, if batches have a `max_nodes`.

        A batch's total may absorb some growth, but one more node can exceed `max_nodes`.
        """
        is_dense = (
            self.n_buckets is not None or graphs.schema.pair_fields or _has_max_nodes(self.budget)
        )
        if not (is_dense and isinstance(graphs, LazyGraphs) and (graphs.growth or 1) > 1):
            return graphs
        _, actual_sizes = graphs.fetcher.scan_examples(graphs.reader, range(len(graphs.counts)))
        counts = graphs.counts.copy()
        for axis, index in graphs.schema.axis_index_by_name.items():
            counts[:, index] = np.maximum(counts[:, index], actual_sizes.get(axis, 0))
        return replace(graphs, counts=counts, growth=1.0)

    def choose_shapes(self, datasets: Sequence[Graphs]) -> BatchShapes:
        """Returns the shapes for one dataset, or for several zipped ones."""
        sizes_by_store = list(map(get_planned_sizes, datasets))
        sizes = zip_sizes(sizes_by_store)
        batch_size = self.batch_size
        if self.budget is None:
            has_pairs = any(graphs.schema.pair_fields for graphs in datasets)
            budgets = tuple(
                add_budget_headroom(budget, sizes, self.headroom)
                for budget in self._fit_budgets(sizes, has_pairs)
            )
            batch_size = batch_size if self.exact else None
        else:
            budgets = zip_budgets(self.budget, len(datasets))
        sampler = BudgetSampler(
            *subtract_budget_headroom(budgets, sizes, self.headroom),
            shuffle=self.shuffle,
            seed=self.seed,
            batch_size=batch_size,
            **self._get_packing_options(),
        )
        regular_count = len(budgets)
        for budget in sampler.budgets[regular_count:]:
            budgets += (add_budget_headroom(budget, sizes, self.headroom),)
        budgets_by_store = [unzip_budget(budget, sizes_by_store) for budget in budgets]
        return BatchShapes(sampler, budgets, budgets_by_store, regular_count)

    def choose_legacy_shapes(self, datasets: Sequence[Graphs]) -> BatchShapes:
        """Returns the shapes that earlier releases fitted, without repeating their warnings."""
        with warnings.catch_warnings(action="ignore"):
            return replace(self, is_legacy=True).choose_shapes(datasets)

    def _fit_budgets(self, sizes: Sizes, has_pairs: bool) -> tuple[Budget, ...]:
        assert self.batch_size is not None
        if self.n_buckets is not None:
            return fit_buckets(
                sizes,
                self.batch_size,
                self.n_buckets,
                self.weights,
                self.epoch_size,
                self.is_legacy,
            )
        lengths = fit_lengths(
            [sizes],
            batch_size=self.batch_size,
            fixed_lengths={},
            multiple_of=1,
            is_legacy=self.is_legacy,
            **self._get_packing_options(),
        )
        budget = Budget(lengths)
        if has_pairs:
            table = SizeTable.from_mapping(sizes)
            max_nodes = table.count_nodes().max(initial=1, where=~table.find_oversized(budget))
            budget = Budget(budget, max_nodes=int(max_nodes))
        return (budget,)


def _has_max_nodes(budget: Any) -> bool:
    if isinstance(budget, list | tuple):
        return any(map(_has_max_nodes, budget))
    return isinstance(budget, Mapping) and MAX_NODES in budget
