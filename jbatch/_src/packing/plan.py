"""The result of packing: which examples go into which bin."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from jbatch._src.core.ragged import compute_offsets, concatenate_ranges

Argsort = Callable[[np.ndarray], np.ndarray]
# The order in which numpy's default sort leaves equal keys depends on the CPU.
STABLE_ARGSORT: Argsort = partial(np.argsort, kind="stable")


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Example ids, partitioned into bins. Supports `len`, indexing and iteration over bins.

    Attributes:
        ids: `int64[G]`, the ids of all bins, concatenated.
        offsets: `int64[K + 1]`; bin `k` is `ids[offsets[k]:offsets[k + 1]]`.
        shapes: `int[K]`, the index of each bin's batch shape, or `None` if there is one shape.

    Examples:
        >>> plan = jbatch.pack([2, 2, 2], 4, packing="in_order")
        >>> len(plan), plan[0], plan.counts
        (2, array([0, 1]), array([2, 1]))
    """

    ids: np.ndarray
    offsets: np.ndarray
    shapes: np.ndarray | None = None

    def __post_init__(self) -> None:
        # Plans are shared between `len`, iterators and saved state.
        self.ids.setflags(write=False)
        self.offsets.setflags(write=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.ids, self.offsets, self.shapes)

    @classmethod
    def _from_bin_size(cls, ids: np.ndarray, bin_size: int) -> Plan:
        """Partitions `ids` into bins of `bin_size` examples. The last bin may have fewer."""
        offsets = np.arange(0, len(ids) + bin_size, bin_size)
        return cls(ids, np.minimum(offsets, len(ids)))

    @classmethod
    def concatenate(cls, plans: Sequence[Plan]) -> Plan:
        """Returns one plan with the bins of all `plans`, in order."""
        if len(plans) == 1:
            return plans[0]
        counts = np.concatenate([plan.counts for plan in plans])
        return cls(np.concatenate([plan.ids for plan in plans]), compute_offsets(counts))

    @classmethod
    def interleave(
        cls,
        plans: Sequence[Plan],
        rng: np.random.Generator | None,
        argsort: Argsort = STABLE_ARGSORT,
    ) -> Plan:
        """Merges one plan per batch shape into a plan with `shapes`.

        Args:
            plans: The bins of each shape.
            rng: Shuffles the bins. With `None`, they are sorted by their first id.
            argsort: Sorts the first ids, which repeat under weights.
        """
        merged = cls.concatenate(plans)
        shapes = np.arange(len(plans)).repeat([len(plan) for plan in plans])
        if rng is None:
            order = argsort(merged.ids[merged.offsets[:-1]])
        else:
            order = rng.permutation(len(merged))
        merged = merged.take(order)
        return cls(merged.ids, merged.offsets, shapes[order])

    @property
    def counts(self) -> np.ndarray:
        """`int64[K]`, the number of examples in each bin."""
        return self.offsets[1:] - self.offsets[:-1]

    def totals(self, sizes: np.ndarray) -> np.ndarray:
        """Returns `int64[K]`, each bin's sum of `sizes`, which is `int[G]`."""
        prefix_sums = compute_offsets(np.asarray(sizes)[self.ids])
        return np.diff(prefix_sums[self.offsets])

    def take(self, bins: np.ndarray) -> Plan:
        """Returns a plan of the bins at the indices `bins`, which is `int[B]`."""
        counts = self.counts[bins]
        positions = concatenate_ranges(self.offsets[bins], counts)
        return Plan(self.ids[positions], compute_offsets(counts))

    def _slice_bins(self, start: int, stop: int) -> Plan:
        """Returns a plan of the bins from `start` up to `stop`."""
        offsets = self.offsets[start : stop + 1]
        return Plan(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    def _select_id_range(self, start: int, stop: int) -> Plan:
        """Returns the same bins with only the ids in `range(start, stop)`, minus `start`."""
        in_range = (start <= self.ids) & (self.ids < stop)
        return Plan(self.ids[in_range] - start, compute_offsets(in_range)[self.offsets])

    def relabel(self, new_ids: np.ndarray) -> Plan:
        """Returns the same bins with `new_ids[i]` in place of each id `i`."""
        return Plan(new_ids[self.ids], self.offsets, self.shapes)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Bin {index} is out of range for a plan of {len(self)} bins.")
        index = int(index) % len(self)
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.ids[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"Plan({len(self.ids)} examples in {len(self)} bins)"


def split_bins(
    offsets: np.ndarray, bin_count: int, rng: np.random.Generator | None = None
) -> np.ndarray:
    """Halves the bins with the most examples until there are `bin_count` bins.

    The examples keep their order. Saved states identify plans by digest, so neither way of
    selecting bins may change.

    Args:
        offsets: `int64[K + 1]`, the bin boundaries.
        bin_count: The number of bins to return, from `K` to the number of examples.
        rng: Breaks ties at random; each round then halves as many bins as are missing. With
            `None`, each round halves only the bins of the maximum count, first to last.

    Returns:
        `int64[bin_count + 1]`, the new boundaries.
    """
    while len(offsets) <= bin_count:
        counts = np.diff(offsets)
        if rng is None:
            candidates = np.flatnonzero(counts == counts.max())
        else:
            candidates = np.argsort(rng.random(len(counts)) - counts, kind="stable")
        selected = candidates[: bin_count - len(counts)]
        selected = selected[counts[selected] > 1]
        midpoints = offsets[selected] + counts[selected] // 2
        offsets = np.sort(np.append(offsets, midpoints))
    return offsets
