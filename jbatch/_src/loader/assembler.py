"""Turns scheduled steps into batches on their devices. Every loader and stream runs this loop."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.loader.prefetch import prefetch_iterator
from jbatch._src.loader.protocols import Delivery, Layout, Placement, ReadRequest
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import Schedule, StepShape


class Steps(NamedTuple):
    """The steps of an epoch or of a stream's window, and the source of their examples.

    Attributes:
        read: The source's `read` method.
        epoch: The epoch number.
        schedule: The bins of each step.
    """

    read: Callable[[ReadRequest], Iterator[Any]]
    epoch: int
    schedule: Schedule


@dataclass(eq=False)
class BatchAssembler[B]:
    """Reads, pads and transfers steps.

    Attributes:
        layout: Pads each bin to fixed-shape arrays.
        placement: Transfers those arrays to the host or to a device mesh.
        step_shapes: The arrangement of bins in a step, for each shape.
        prefetch: The number of blocks that a thread keeps ready, or 0 for no thread.
        is_materialized: Whether the source can read many steps at once.
        steps_per_read: If not, the number of steps that it reads at once.
    """

    layout: Layout[Any, B]
    placement: Placement
    step_shapes: Sequence[StepShape]
    prefetch: int = 0
    is_materialized: bool = True
    steps_per_read: int = 1
    _deliveries: list[Delivery] | None = field(default=None, init=False)

    def _get_deliveries(self, steps: Steps) -> list[Delivery]:
        """Returns each shape's delivery. It is chosen once, since it may compile a function."""
        if self._deliveries is None:
            schedule = steps.schedule
            if any(schedule.start):  # Block sizes should suit whole epochs.
                schedule = Schedule(schedule.plan, self.step_shapes, [0] * len(self.step_shapes))
            step_counts = schedule.count_steps_by_shape(len(schedule))
            deliveries = []
            for shape, step_count in enumerate(step_counts):
                step_bytes = self.layout.get_step_bytes(shape)
                max_steps = step_count if self.is_materialized else self.steps_per_read
                delivery = self.placement.make_delivery(step_bytes, min(step_count, max_steps))
                if len(step_counts) > 1 and step_count:
                    # Compiles now, not when the shape first occurs in the middle of an epoch.
                    delivery.unstack(self.make_padding_block(steps.read, shape))
                deliveries.append(delivery)
            self._deliveries = deliveries
        return self._deliveries

    def _make_blocks(
        self,
        read: Callable[[ReadRequest], Iterator[Any]],
        epoch: int,
        shape: int,
        positions: Plan,
        ids: np.ndarray,
        block_spec: BlockSpec,
    ) -> Iterator[B]:
        """Yields, in blocks, whole steps of one shape whose bins hold `ids[positions]`."""
        step_shape = self.step_shapes[shape]
        local_shards = self.placement.local_shards
        positions = step_shape.select_shards(positions, local_shards)
        local_count = min(len(local_shards), step_shape.devices)
        bins_per_step = step_shape.bin_count // step_shape.devices * local_count
        request = ReadRequest(epoch, shape, positions.relabel(ids), positions.ids, bins_per_step)
        for rows in read(request):
            yield from self.layout.make_blocks(rows, shape, block_spec)

    def _make_step_blocks(
        self, steps: Steps, shape: int, start: int, stop: int, block_spec: BlockSpec
    ) -> Iterator[B]:
        """Returns the blocks of the steps `start` to `stop`, counted within `shape`."""
        bin_count = self.step_shapes[shape].bin_count
        schedule = steps.schedule
        positions = schedule.position_plans[shape]._slice_bins(start * bin_count, stop * bin_count)
        return self._make_blocks(
            steps.read, steps.epoch, shape, positions, schedule.plan.ids, block_spec
        )

    def make_padding_block(self, read: Callable[[ReadRequest], Iterator[Any]], shape: int) -> B:
        """Returns a block of one step that holds only padding."""
        offsets = np.zeros(self.step_shapes[shape].bin_count + 1, np.int64)
        no_ids = offsets[:0]
        return next(self._make_blocks(read, 0, shape, Plan(no_ids, offsets), no_ids, BlockSpec()))

    def make_batch(self, steps: Steps, step: int) -> B:
        """Returns one step. A host may call it without the others."""
        shape = steps.schedule.shapes.item(step)
        index = steps.schedule.count_steps_by_shape(step)[shape]
        blocks = self._make_step_blocks(steps, shape, index, index + 1, BlockSpec())
        return self.placement.place_single_step(next(blocks))

    def iterate_batches(self, steps: Steps, first_step: int = 0) -> Generator[B]:
        """Yields the steps from `first_step` on."""
        schedule = steps.schedule
        shapes = schedule.shapes[first_step:]
        if not len(shapes):
            return
        deliveries = self._get_deliveries(steps)
        starts = schedule.count_steps_by_shape(first_step)
        stops = schedule.count_steps_by_shape(len(schedule))
        blocks_by_shape = {
            shape: self._make_step_blocks(steps, shape, start, stop, deliveries[shape].block_spec)
            for shape, (start, stop) in enumerate(zip(starts, stops, strict=True))
            if start < stop
        }
        has_one_shape = len(blocks_by_shape) == 1
        blocks: Any = blocks_by_shape[shapes[0]]
        if not has_one_shape:
            blocks = _interleave_blocks(blocks_by_shape, shapes)
        if self.prefetch:
            blocks = prefetch_iterator(blocks, self.prefetch)
        try:
            if has_one_shape:
                yield from chain.from_iterable(map(deliveries[shapes[0]].unstack, blocks))
                return
            pending: dict[int, Iterator[B]] = {shape: iter(()) for shape in blocks_by_shape}
            for shape in shapes.tolist():
                batch = next(pending[shape], None)
                if batch is None:
                    pending[shape] = deliveries[shape].unstack(next(blocks))
                    batch = next(pending[shape])
                yield batch
        finally:
            blocks.close()


def _interleave_blocks[B](
    blocks_by_shape: dict[int, Iterator[B]], shapes: np.ndarray
) -> Iterator[B]:
    """Yields the blocks of several shapes in the order in which steps of `shapes` need them."""
    remaining_steps = dict.fromkeys(blocks_by_shape, 0)
    for shape in shapes.tolist():
        if not remaining_steps[shape]:
            block = next(blocks_by_shape[shape])
            remaining_steps[shape] = len(jax.tree.leaves(block)[0])
            yield block
        remaining_steps[shape] -= 1
