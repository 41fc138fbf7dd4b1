"""Headroom for examples that grow, and checks on the sizes of examples that are made on access."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Schema
from jbatch._src.packing.plan import Plan


def check_headroom(headroom: object) -> float:
    """Returns `headroom` as a `float`, if it is in `[0, 1)`."""
    if isinstance(headroom, bool) or not isinstance(headroom, Real | np.floating):
        raise TypeError(f"headroom must be a number, such as 0.1, not {headroom!r}.")
    if not 0 <= float(headroom) < 1:
        raise ValueError(f"headroom must be a fraction from 0 up to 1, not {headroom}.")
    return float(headroom)


def subtract_headroom(capacity: np.ndarray | int, headroom: float) -> np.ndarray:
    """Returns the number of rows to plan with, out of `capacity`."""
    row_count = np.floor(capacity * (1 - headroom) + 1e-9)
    return np.maximum(row_count, np.minimum(capacity, 1)).astype(int)


def add_headroom(row_count: np.ndarray | int, headroom: float) -> np.ndarray:
    """Returns the capacity that leaves `row_count` rows to plan with."""
    return np.ceil(row_count / (1 - headroom) - 1e-9).astype(int)


def compute_max_growth(sizes: np.ndarray, recorded_sizes: np.ndarray) -> float:
    """Returns the largest ratio of `sizes` to nonzero `recorded_sizes`, and at least 1."""
    ratios = sizes / np.maximum(recorded_sizes, 1)
    return float(ratios.max(initial=1, where=recorded_sizes > 0))


class SizeValidator(Protocol):
    """Checks the sizes of the examples of a step."""

    def check(self, counts: np.ndarray, bins: Plan, shape: int) -> None:
        """Raises if the examples of `bins`, with `int32[K, A]` rows, are too large for `shape`."""


@dataclass(frozen=True)
class ExampleSizeValidator:
    """A `SizeValidator` that allows each example at most its recorded size.

    Attributes:
        schema: The schema of the examples.
        recorded_sizes: `int32[G, A - 1]`, the sizes that were planned with.
    """

    schema: Schema
    recorded_sizes: np.ndarray

    def check(self, counts: np.ndarray, bins: Plan, shape: int) -> None:
        has_grown = counts[:, :-1] > self.recorded_sizes[bins.ids]
        if has_grown.any():
            row, axis_index = np.argwhere(has_grown)[0]
            example_id = bins.ids[row]
            raise ValueError(
                f"{self.schema.example_type_name} {example_id} now has "
                f"{self.schema.axes[axis_index].name}={counts[row, axis_index]}, but "
                f"{self.recorded_sizes[example_id, axis_index]} was recorded. Pass sizes= with "
                "the maximum size of each example, or reserve capacity with headroom=."
            )


@dataclass(frozen=True)
class BinSizeValidator:
    """A `SizeValidator` that allows examples to grow as long as their bin fits.

    Attributes:
        schema: The schema of the examples.
        recorded_sizes: `int32[G, A - 1]`, the sizes that were planned with.
        capacities: For each shape, `int[A - 1]`, the real rows that a bin holds.
        growth: The largest factor by which an example has been seen to grow.
    """

    schema: Schema
    recorded_sizes: np.ndarray
    capacities: Sequence[np.ndarray]
    growth: float = 1.0

    def check(self, counts: np.ndarray, bins: Plan, shape: int) -> None:
        sizes = counts[:, :-1]
        capacity = self.capacities[shape]
        if (sizes.sum(axis=0) <= capacity).all():
            return
        totals = np.diff([compute_offsets(column)[bins.offsets] for column in sizes.T]).T
        for bin_index, axis_index in np.argwhere(totals > capacity):
            planned_sizes = self.recorded_sizes[bins[bin_index]]
            bin_sizes = sizes[bins.offsets[bin_index] : bins.offsets[bin_index + 1]]
            raise ValueError(
                f"A batch has grown to {totals[bin_index, axis_index]} rows on "
                f"{self.schema.axes[axis_index].name}, from {planned_sizes[:, axis_index].sum()}, "
                f"but holds {capacity[axis_index]}. "
                + self._suggest_remedy(bin_sizes, planned_sizes, capacity, axis_index)
            )

    def _suggest_remedy(
        self, sizes: np.ndarray, planned_sizes: np.ndarray, capacity: np.ndarray, axis_index: int
    ) -> str:
        if not planned_sizes[:, axis_index].any():
            return "Pass sizes= with the rows that each example has after the transform."
        # Any batch fits if each of its examples does, so the largest growth decides.
        bin_growth = sizes[:, axis_index].sum() / planned_sizes[:, axis_index].sum()
        growth = max(self.growth, bin_growth, compute_max_growth(sizes, planned_sizes))
        headroom = math.ceil(100 * (1 - 1 / growth) + 1e-9) / 100
        remedy = f"Use headroom={min(headroom, 0.99)}."
        if (sizes > capacity).any():
            remedy += " One example is too large by itself, so a given budget or length must grow."
        return remedy
