"""Arranges an epoch's bins into steps, across devices and stacked steps."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.packing.plan import Plan


class StepShape(NamedTuple):
    """The layout of the bins of one step.

    Attributes:
        stack: The number of stacked sub-steps.
        devices: The number of batches in a sub-step.
        rows: The number of bins in a batch.
    """

    stack: int = 1
    devices: int = 1
    rows: int = 1

    @property
    def bin_count(self) -> int:
        """The number of bins in a step."""
        return math.prod(self)

    @property
    def batch_count(self) -> int:
        """The number of batches in a step, each of which needs an example."""
        return self.stack * self.devices

    def complete_steps(self, plan: Plan, step_count: int | None = None) -> Plan:
        """Returns `plan` as complete steps, with an example in every batch if there are enough.

        The ids keep their order. The last bins are split, and if they hold too few examples,
        examples move to them from the preceding steps.

        Args:
            plan: The bins to arrange.
            step_count: The number of steps. The default is the minimum that holds `plan`.
        """
        if step_count is None:
            step_count = -(-len(plan) // self.bin_count)
        if len(plan) == step_count * self.bin_count:
            return plan
        example_count = len(plan.ids)
        steps = np.arange(step_count)
        step_starts = plan.offsets[np.minimum(steps * self.bin_count, len(plan))]
        max_starts = np.maximum(
            example_count - (step_count - steps) * self.batch_count, steps * self.batch_count
        )
        # From the first step that has to start earlier, each batch holds one example.
        unmoved_count = int((step_starts <= max_starts).cumprod().sum())
        # The last step that keeps its start gives up examples, and its bins are redistributed.
        first_bin = (unmoved_count - 1) * self.bin_count
        start = step_starts[unmoved_count - 1]
        stop = max_starts[unmoved_count] if unmoved_count < step_count else example_count
        step_offsets = plan.offsets[first_bin:][: self.bin_count + 1].clip(start, stop)
        step_counts = self._distribute_bins(np.diff(np.unique(step_offsets)))
        tail_counts = np.zeros(
            ((step_count - unmoved_count) * self.batch_count, self.rows), np.int64
        )
        tail_counts[: example_count - stop, 0] = 1
        counts = np.concatenate([plan.counts[:first_bin], step_counts, tail_counts.ravel()])
        return Plan(plan.ids, compute_offsets(counts))

    def _distribute_bins(self, counts: np.ndarray) -> np.ndarray:
        """Distributes bins evenly over the batches of one step, splitting bins if too few.

        Args:
            counts: `int[K]`, the number of examples in each of at most `bin_count` bins.

        Returns:
            `int64[bin_count]`, the number of examples in each bin of the step.
        """
        missing_count = min(self.batch_count, counts.sum()) - len(counts)
        if missing_count > 0:
            part_counts = [1] * len(counts)
            # A max-heap of the bins, by examples per part.
            heap = [(-float(count), index) for index, count in enumerate(counts)]
            heapq.heapify(heap)
            for _ in range(missing_count):
                index = heap[0][1]
                part_counts[index] += 1
                heapq.heapreplace(heap, (-counts[index] / part_counts[index], index))
            counts = np.concatenate(list(map(_split_evenly, counts, part_counts)))
        bins_per_batch = _split_evenly(len(counts), self.batch_count)
        step_counts = np.zeros((self.batch_count, self.rows), np.int64)
        step_counts[np.arange(self.rows) < bins_per_batch[:, None]] = counts
        return step_counts.ravel()

    def select_shards(self, plan: Plan, shard_indices: Sequence[int]) -> Plan:
        """Returns the bins of `plan`, in complete steps, at `shard_indices` of the device axis."""
        if len(shard_indices) >= self.devices:
            return plan
        substep_starts = np.arange(0, len(plan), self.devices * self.rows)[:, None, None]
        shard_bins = np.array(shard_indices)[:, None] * self.rows + np.arange(self.rows)
        return plan.take((substep_starts + shard_bins).ravel())


def _split_evenly(total: int, part_count: int) -> np.ndarray:
    """Returns `part_count` non-increasing integers that sum to `total` and differ by at most 1."""
    return (total + np.arange(part_count)[::-1]) // part_count


def _slice_examples(plan: Plan, start: int, stop: int) -> Plan:
    """Returns the bins of `plan.ids[start:stop]`."""
    if (start, stop) == (0, len(plan.ids)):
        return plan
    offsets = np.unique(plan.offsets.clip(start, stop)) - start
    return Plan(plan.ids[start:stop], offsets)


def split_by_shape(plan: Plan, shape_count: int) -> list[Plan]:
    """Returns the bins of each of `shape_count` shapes, holding positions in `plan.ids`."""
    positions = Plan(np.arange(len(plan.ids)), plan.offsets)
    if plan.shapes is None:
        return [positions] + [positions._slice_bins(0, 0)] * (shape_count - 1)
    return [positions.take((plan.shapes == shape).nonzero()[0]) for shape in range(shape_count)]


class _Promotion(NamedTuple):
    """A move of the last `example_count` examples of `source_shape` to a larger `target_shape`."""

    target_shape: int
    source_shape: int
    example_count: int


class Schedule:
    """The steps of an epoch, or of the remainder of one.

    A step consumes the next examples of one shape. So progress through an epoch is a count of
    consumed examples per shape, which is independent of the number of devices.

    Args:
        plan: The epoch's bins.
        step_shapes: The step layout of each batch shape. A later shape must hold any example of
            an earlier one.
        start: The number of examples of each shape that are already consumed.

    Attributes:
        position_plans: For each shape, its bins in complete steps, holding positions in `plan.ids`.
        shapes: `int[S]`, the shape of each step.
        totals: The number of examples of each shape in the whole epoch.
    """

    def __init__(self, plan: Plan, step_shapes: Sequence[StepShape], start: Sequence[int]) -> None:
        self.plan = plan
        self.step_shapes = step_shapes
        self.start = tuple(start)
        shape_plans = split_by_shape(plan, len(step_shapes))
        self.totals = tuple(len(shape_plan.ids) for shape_plan in shape_plans)
        remaining_plans = [
            _slice_examples(shape_plan, consumed, len(shape_plan.ids))
            for shape_plan, consumed in zip(shape_plans, start, strict=True)
        ]
        self._step_counts = [
            -(-len(shape_plan) // step_shape.bin_count)
            for shape_plan, step_shape in zip(remaining_plans, step_shapes, strict=True)
        ]
        self._promotions = self._promote_examples(remaining_plans)
        self.position_plans = list(
            map(StepShape.complete_steps, step_shapes, remaining_plans, self._step_counts)
        )
        self.shapes = np.arange(len(step_shapes)).repeat(self._step_counts)
        if len(step_shapes) > 1:
            self.shapes = self.shapes[self._compute_step_order()]

    def _compute_step_order(self) -> np.ndarray:
        """Returns the order of the steps of all shapes, by their middle examples' positions."""
        sort_keys = []
        for positions, step_shape in zip(self.position_plans, self.step_shapes, strict=True):
            step_offsets = positions.offsets[:: step_shape.bin_count]
            midpoints = (step_offsets[:-1] + step_offsets[1:] - 1) // 2
            sort_keys.append(positions.ids[midpoints])
        for promotion in self._promotions:
            sort_keys[promotion.target_shape][-1] = len(self.plan.ids) + promotion.target_shape
        return np.concatenate(sort_keys).argsort(kind="stable")

    def _promote_examples(self, plans: list[Plan]) -> list[_Promotion]:
        """Moves the last examples of a smaller shape to each shape with too few for its batches.

        The target shape's last step is then scheduled after that of the source shape, so each
        shape's examples are still consumed in order.

        Args:
            plans: The remaining bins of each shape. Entries are replaced in place.
        """
        batch_counts = [
            step_count * step_shape.batch_count
            for step_count, step_shape in zip(self._step_counts, self.step_shapes, strict=True)
        ]
        promotions = []
        for target in reversed(range(len(plans))):
            missing_count = batch_counts[target] - len(plans[target].ids)
            if missing_count <= 0:
                continue
            for source in reversed(range(target)):
                source_plan = plans[source]
                kept_count = len(source_plan.ids) - missing_count
                if kept_count >= batch_counts[source]:
                    promoted = Plan._from_bin_size(source_plan.ids[kept_count:], 1)
                    plans[target] = Plan.concatenate([plans[target], promoted])
                    plans[source] = _slice_examples(source_plan, 0, kept_count)
                    promotions.append(_Promotion(target, source, missing_count))
                    break
        return promotions

    def count_steps_by_shape(self, step_count: int) -> list[int]:
        """Returns how many of the first `step_count` steps have each shape."""
        if len(self.step_shapes) == 1:
            return [min(step_count, len(self))]
        return np.bincount(self.shapes[:step_count], minlength=len(self.step_shapes)).tolist()

    def count_consumed(self, step_count: int) -> tuple[int, ...]:
        """Returns the examples of each shape consumed after `step_count` steps, with `start`."""
        completed_steps = self.count_steps_by_shape(step_count)
        consumed = list(self.start)
        for shape, positions in enumerate(self.position_plans):
            bin_count = completed_steps[shape] * self.step_shapes[shape].bin_count
            consumed[shape] += positions.offsets.item(bin_count)
        for target, source, example_count in self._promotions:
            if completed_steps[target] == self._step_counts[target]:
                consumed[target] -= example_count
                consumed[source] += example_count
        return tuple(consumed)

    def get_bins_in_step_order(self) -> Plan:
        """Returns the bins of all steps in execution order, holding example ids."""
        plan = Plan.concatenate(self.position_plans).relabel(self.plan.ids)
        if len(self.step_shapes) == 1:
            return plan
        step_indices = self.shapes.argsort(kind="stable")
        bin_counts = np.array([step_shape.bin_count for step_shape in self.step_shapes])
        step_index_by_bin = step_indices.repeat(bin_counts.repeat(self._step_counts))
        return plan.take(step_index_by_bin.argsort(kind="stable"))

    def __len__(self) -> int:
        return len(self.shapes)
