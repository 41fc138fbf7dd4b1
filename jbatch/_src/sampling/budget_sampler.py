"""Index batches under a budget, one plan per epoch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.validation import (
    Oversize,
    Packing,
    check_integer,
    check_oversize,
    check_packing,
    check_seed,
)
from jbatch._src.packing.binners import CapacityTooSmallError
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.buckets import assign_budgets, check_budgets
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.fitting import round_up
from jbatch._src.sampling.packed_epochs import PackedEpochs
from jbatch._src.sampling.resumable import ResumableSampler
from jbatch._src.sampling.sizes import MAX_NODES, SizeTable


class BudgetSampler(ResumableSampler):
    """Plans epochs of graph ids whose batches fit a budget.

    Iterating yields lists of ids, and each iteration is the next epoch, so it can be a torch
    `batch_sampler`. All epochs have the same `len`. `set_epoch`, `state_dict` and
    `load_state_dict` set and save its position.

    The length comes from trial packings that ignore the seed. An epoch that needs more batches
    is sampled again, and after six attempts it is a reshuffle of the trial's plan.

    Args:
        sizes: `store.sizes`, or a dict of `int[G]` by axis.
        budget: The padded lengths. Of several ascending budgets, a graph takes the first that
            holds it.
        shuffle: Whether each epoch has a new random order, from `seed` and the epoch number.
        seed: A non-negative integer.
        packing: `"tight"` or `"in_order"`. The default is tight when shuffling.
        oversize: What happens to a graph that does not fit: `"error"`, `"skip"`, or
            `"separate"`, which packs such graphs under a second, larger budget.
        exact: Whether every batch but the last holds `batch_size` graphs.
        batch_size: With `exact`, the graphs in a batch, if not `budget.n_graph - 1`.
        weights: `float[G]`. Each graph occurs its expected number of times in an epoch,
            rounded up or down. The weight of skipped graphs goes to the others.
        epoch_size: The number of graphs sampled in an epoch. The default is the number of
            graphs, and the maximum is 100 million or ten times that.

    Attributes:
        budgets: The budget of each shape that `Plan.shapes` refers to.
        skipped: `int64[S]`, the ids that `oversize="skip"` leaves out.
        weights: `float64[G]`, or `None` if none were given.
        epoch_size: The graphs in an epoch, or `None` if neither it nor `weights` was given.

    Examples:
        >>> sizes = {"n_node": [4, 3, 3, 5, 6, 2], "n_edge": [1, 1, 1, 1, 1, 1]}
        >>> sampler = jbatch.BudgetSampler(sizes, jbatch.Budget(n_node=11, n_edge=8, n_graph=4))
        >>> len(sampler), list(sampler)
        (3, [[0, 1, 2], [3], [4, 5]])
    """

    def __init__(
        self,
        sizes: Mapping[str, Any],
        budget: Budget | Sequence[Budget],
        *,
        shuffle: bool = False,
        seed: int = 0,
        packing: Packing | None = None,
        oversize: Oversize = "error",
        exact: bool = False,
        batch_size: int | None = None,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
    ) -> None:
        self.budgets = check_budgets(budget)
        self.budget = self.budgets[-1]
        if exact and len(self.budgets) > 1:
            raise ValueError("exact=True needs one budget: each of several ends in a short batch.")
        self.shuffle = bool(shuffle)
        self.seed = check_seed(seed)
        self.packing = check_packing(packing, shuffle)
        self.oversize = check_oversize(oversize)
        self.exact = bool(exact)
        self.table = SizeTable.from_mapping(sizes)
        capacity = self.table.get_capacity(self.budget)
        max_count = self._check_batch_size(batch_size)

        shape_indices = assign_budgets(self.table, self.budgets)
        oversized_ids = (shape_indices == len(self.budgets)).nonzero()[0]
        if len(oversized_ids) and oversize == "error":
            max_nodes = self.budget.get(MAX_NODES)
            raise ValueError(
                self.table.format_oversize_error(
                    int(oversized_ids[0]), capacity, max_nodes=max_nodes
                )
            )
        self.skipped = oversized_ids if oversize == "skip" else oversized_ids[:0]
        shape_indices[self.skipped] = -1
        if len(oversized_ids) and oversize == "separate":
            self.budgets += (self._make_oversize_budget(oversized_ids),)
        has_shapes = len(self.budgets) > 1 or len(oversized_ids) > 0
        self._shape_indices = shape_indices if has_shapes else None
        max_counts = [budget.n_graph - 1 for budget in self.budgets]
        try:
            self._epochs = PackedEpochs(
                self.table.values,
                np.array([self.table.get_capacity(budget) for budget in self.budgets]),
                [min(count, max_count) for count in max_counts] if exact else max_counts,
                packing=self.packing,
                shuffle=self.shuffle,
                seed=self.seed,
                weights=weights,
                epoch_size=epoch_size,
                exact=self.exact,
                shapes=self._shape_indices,
            )
        except CapacityTooSmallError as error:
            remedy = (
                f"Budget.fit(sizes, batch_size={max_count}, exact=True, packing={self.packing!r})"
            )
            if weights is not None or epoch_size is not None:
                remedy += " with the same weights and epoch_size"
            raise ValueError(f"{self.budget} is {error}. Use {remedy}.") from None
        self.weights = self._epochs.weights
        self.epoch_size = self._epochs.epoch_size
        super().__init__()

    def _check_batch_size(self, batch_size: int | None) -> int:
        """Returns the maximum number of graphs in a batch."""
        max_count = self.budget.n_graph - 1
        if batch_size is None:
            return max_count
        if not self.exact:
            raise ValueError("Give a budget or batch_size. Both go together only with exact.")
        if check_integer("batch_size", batch_size) > max_count:
            raise ValueError(f"batch_size={batch_size} needs n_graph >= {batch_size + 1}.")
        return int(batch_size)

    def _make_oversize_budget(self, oversized_ids: np.ndarray) -> Budget:
        """Returns the smallest enlargement of the budget that holds each of `oversized_ids`."""
        table = self.table._replace(values=self.table.values[:, oversized_ids])
        # Lengths that were rounded for the hardware stay rounded.
        multiple = math.gcd(128, *(self.budget[axis] for axis in table.axes))
        capacity = np.maximum(table.values.max(axis=1), table.get_capacity(self.budget))
        rounded_lengths = round_up(capacity + table.reserved, multiple).tolist()
        lengths = dict(zip(table.axes, rounded_lengths, strict=True))
        if MAX_NODES in self.budget:
            lengths[MAX_NODES] = max(int(table.count_nodes().max()), self.budget[MAX_NODES])
            lengths["n_graph"] = min(len(oversized_ids) + 1, self.budget.n_graph)
        return Budget(self.budget, **lengths)

    def epoch(self, epoch: int) -> Plan:
        """Returns the plan of an epoch, a pure function of the arguments and `epoch`."""
        return self._epochs.epoch(epoch)

    def _iterate_legacy_plans(self, epoch: int) -> Iterator[Plan]:
        return (sampler.epoch(epoch) for sampler in self._epochs.iterate_legacy_samplers())

    def total_steps(self, epochs: int) -> int:
        """Returns the number of batches in `epochs` epochs."""
        return check_integer("epochs", epochs, 0) * len(self)

    def __len__(self) -> int:
        return self._epochs.bin_count
