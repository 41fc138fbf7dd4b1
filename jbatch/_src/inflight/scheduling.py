"""Chooses the budget of an `InFlightBatcher`, and the structures of each of its batches."""

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.validation import make_epoch_order
from jbatch._src.kernel.compilation import CompiledFunction
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.budget import Budget
from jbatch._src.sampling.sizes import MAX_NODES

_UNASSIGNED = -1
# The number of waiting structures that are considered for the free rows of a batch.
_LOOKAHEAD = 1024
# A structure above this fraction of an axis starts early, while small ones can fill the rest.
_LARGE_FRACTION = 0.1
# A fitted budget holds any one structure with this multiple of its initial edges.
_MAX_EDGE_GROWTH = 2
# If all structures fit in one batch, it holds this multiple of their initial edges.
_TOTAL_EDGE_GROWTH = 1.25
_MIN_EDGE_CAPACITY = 256
# Edges dominate the cost of a step, so other axes are oversized to leave edges as the limit.
_ROW_MARGIN = 1.5
_SLOT_MARGIN = 4


def fit_budget(columns: Columns, batch_size: int) -> Budget:
    """Returns a budget whose edge axes hold `batch_size` structures of the mean size.

    Args:
        columns: At least one structure, with computed edges that include the skin.
        batch_size: The mean number of structures in a batch. It is raised if the largest
            structure could not otherwise double its edges.
    """
    schema = columns.schema
    sizes = columns.sizes
    growth_minimums = [
        _MAX_EDGE_GROWTH * float(sizes[axis].max() / sizes[axis].mean())
        for axis in schema.radii
        if sizes[axis].any()
    ]
    mean_count = max([min(batch_size, _TOTAL_EDGE_GROWTH * len(columns)), *growth_minimums])
    lengths = {"n_graph": min(int(_SLOT_MARGIN * mean_count), len(columns)) + 1}
    for axis in schema.axes[:-1]:
        counts = np.asarray(sizes[axis.name])
        mean_rows = mean_count * counts.mean()
        if axis.name in schema.radii:
            capacity = max(mean_rows, _MIN_EDGE_CAPACITY)
        else:
            capacity = np.clip(_ROW_MARGIN * mean_rows, counts.max(), counts.sum())
        lengths[axis.name] = int(np.ceil(capacity)) + axis.reserved
    if schema.pair_fields:
        lengths[MAX_NODES] = int(sizes["n_node"].max(initial=1))
    return Budget(lengths)


@CompiledFunction
def _assign_bins(sizes: np.ndarray, free_rows: np.ndarray, bin_indices: np.ndarray) -> None:
    """Keeps each structure in its bin if it still fits, and assigns the others by first-fit.

    Args:
        sizes: `int32[K, A]`, the size of each structure on each axis, in order of priority.
        free_rows: `int64[B, A]`, the capacity of each bin. It is reduced in place.
        bin_indices: `int64[K]`, each structure's bin or `_UNASSIGNED`. It is updated in place.
    """
    for is_first_fit in (False, True):
        for index in range(len(sizes)):
            previous_bin = bin_indices[index]
            if (previous_bin == _UNASSIGNED) != is_first_fit:
                continue
            bin_indices[index] = _UNASSIGNED
            for bin_index in range(len(free_rows)):
                fits = is_first_fit or bin_index == previous_bin
                for axis in range(sizes.shape[1]):
                    fits &= sizes[index, axis] <= free_rows[bin_index, axis]
                if fits:
                    for axis in range(sizes.shape[1]):
                        free_rows[bin_index, axis] -= sizes[index, axis]
                    bin_indices[index] = bin_index
                    break


class Scheduler:
    """A queue of unfinished structures, whose first entries are those of the current batch.

    Args:
        sizes: `int32[G, A]`, each structure's size on each axis. The caller updates it in place,
            and keeps every unfinished structure within `capacity`.
        capacity: `int64[A]`, the real rows that one bin holds on each axis.
        bin_count: The number of bins in a batch, one per device.
    """

    def __init__(self, sizes: np.ndarray, capacity: np.ndarray, bin_count: int) -> None:
        self._sizes = sizes
        self._capacities = np.tile(capacity.astype(np.int64), (bin_count, 1))
        self._window_size = _LOOKAHEAD + bin_count * int(capacity[-1])
        self._bin_indices = np.full(len(sizes), _UNASSIGNED, np.int64)
        # A fixed shuffle mixes sparse and dense structures, even if the input is sorted.
        order = make_epoch_order(len(sizes), shuffle=True, seed=0, epoch=0)
        fractions = (sizes[order, :-1] / capacity[:-1].clip(1)).max(axis=1)
        self._queue = order[np.argsort(-fractions.clip(_LARGE_FRACTION), kind="stable")]

    def __len__(self) -> int:
        return len(self._queue)

    def plan_batch(self) -> Plan:
        """Returns the bins of the next batch, each with ascending ids.

        A structure that has outgrown its bin is deferred: it becomes the first that waits.
        """
        window = self._queue[: self._window_size]
        bin_indices = self._bin_indices[window]
        _assign_bins.call(self._sizes[window], self._capacities.copy(), bin_indices)
        self._bin_indices[window] = bin_indices
        is_active = bin_indices != _UNASSIGNED
        ids = window[is_active]
        active_bins = bin_indices[is_active]
        window[:] = np.concatenate([ids, window[~is_active]])
        bin_sizes = np.bincount(active_bins, minlength=len(self._capacities))
        return Plan(ids[np.lexsort((ids, active_bins))], compute_offsets(bin_sizes))

    def remove_structures(self, ids: np.ndarray) -> None:
        """Removes the structures with the `int[K]` `ids`, which are in the current batch."""
        window = self._queue[: self._window_size]
        remaining = window[~np.isin(window, ids)]
        window[len(ids) :] = remaining
        self._queue = self._queue[len(ids) :]
