"""Combines a loader's parts: the batches of any epoch, from any position."""

from __future__ import annotations

import operator
import threading
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax

from jbatch._src.core.validation import check_integer
from jbatch._src.loader.assembler import BatchAssembler, Steps
from jbatch._src.loader.protocols import Json, Layout, Placement, RowSource
from jbatch._src.loader.samplers import SamplerPart
from jbatch._src.loader.state import Position, digest_plan, write_state
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import Schedule

# Each returns the source, sampler and layout that an earlier release made of the same arguments.
LegacyParts = Sequence[Callable[[], Sequence[Any]]]


class Pipeline[B]:
    """All epochs of a loader.

    Args:
        source: Reads examples by index.
        sampler: Assigns example indices to bins for each epoch.
        layout: Pads each bin to fixed-shape arrays.
        placement: Transfers those arrays to the host or to a device mesh.
        prefetch: The number of blocks that a thread keeps ready, or 0 for no thread.
        name: The loader's class name.
        legacy_parts: The parts that finish an epoch that an earlier release saved.
    """

    def __init__(
        self,
        source: RowSource[Any],
        sampler: SamplerPart,
        layout: Layout[Any, B],
        placement: Placement,
        prefetch: int,
        name: str,
        legacy_parts: LegacyParts = (),
    ) -> None:
        self.source = source
        self.sampler = sampler
        self.layout = layout
        self.placement = placement
        self.name = name
        self.legacy_parts = legacy_parts
        self.step_shapes = sampler.get_step_shapes(placement)
        prefetch = check_integer("prefetch", prefetch, 0)
        self.assembler = BatchAssembler(
            layout,
            placement,
            self.step_shapes,
            prefetch,
            source.is_materialized,
            source.steps_per_read,
        )
        # `len`, the iterator and `get_state` all need the plan of the same epoch.
        self._plan_by_epoch: dict[int, Plan] = {}
        self._digest_by_epoch: dict[int, str] = {}
        self._planning_thread: threading.Thread | None = None

    def with_parts(
        self, source: RowSource[Any], sampler: SamplerPart, layout: Layout[Any, B]
    ) -> Pipeline[B]:
        """Returns a pipeline of other parts, with the same placement."""
        return Pipeline(source, sampler, layout, self.placement, self.assembler.prefetch, self.name)

    def get_host_config(self) -> Json:
        """Returns the values that must be equal on all hosts, by their name in an error."""
        return {
            "the sizes or order of their data": self.description["data"],
            "the contents or order of their data": self.source.compute_fingerprint(),
            "their budget": self.description["budget"],
            "their seed, shuffling or weights": self.description["order"],
            "their batch size or stack": self.step_shapes,
            "the fields or fills of their batches": {
                jax.tree_util.keystr(path): rows.ravel()[-1:].tolist()
                for path, rows in jax.tree.leaves_with_path(self.make_padding_block())
            },
        }

    @cached_property
    def description(self) -> Json:
        """The `data`, `budget` and `order` entries of a saved state."""
        return {
            "data": self.source.describe(),
            "budget": dict(self.sampler.budget),
            "order": dict(self.sampler.order),
        }

    def make_padding_block(self, shape: int = 0) -> B:
        """Returns a block of one step of `shape` that holds only padding."""
        return self.assembler.make_padding_block(self.source.read, shape)

    @cached_property
    def _constant_step_count(self) -> int:
        # Any epoch has this length, so use one that is already planned.
        epoch = next(iter(self._plan_by_epoch), 0)
        return len(self.get_remaining_batches(self.get_initial_position(epoch)))

    def count_steps(self, position: Position) -> int:
        """Returns the number of steps from `position` to the end of its epoch."""
        is_initial = position == self.get_initial_position(position.epoch)
        if is_initial and self.sampler.has_constant_length:
            return self._constant_step_count
        return len(self.get_remaining_batches(position))

    def get_initial_position(self, epoch: int) -> Position:
        """Returns the position before the first step of `epoch`."""
        zeros = (0,) * len(self.step_shapes)
        return Position(check_integer("epoch", epoch, 0), zeros, zeros)

    def get_plan(self, epoch: int) -> Plan:
        """Returns the bins of `epoch`."""
        if epoch not in self._plan_by_epoch and self._planning_thread is not None:
            self._planning_thread.join()
        plan = self._plan_by_epoch.get(epoch)
        return self._make_plan(epoch) if plan is None else plan

    def _make_plan(self, epoch: int) -> Plan:
        plan = self.sampler.sampler.epoch(epoch)
        # The dict is replaced, not edited, since another thread may be reading it.
        latest_plans = list(self._plan_by_epoch.items())[-1:]
        self._plan_by_epoch = dict([*latest_plans, (epoch, plan)])
        return plan

    def start_planning(self, epoch: int) -> None:
        """Plans `epoch` on a thread, unless that would call a user's sampler."""
        is_planning = self._planning_thread is not None and self._planning_thread.is_alive()
        if is_planning or epoch in self._plan_by_epoch or not self.sampler.has_constant_length:
            return

        def make_plan() -> None:
            with suppress(Exception):  # `get_plan` tries again, and raises on the caller's thread.
                self._make_plan(epoch)

        self._planning_thread = threading.Thread(target=make_plan, name="jbatch-plan", daemon=True)
        self._planning_thread.start()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planning_thread": None}

    def get_plan_digest(self, epoch: int) -> str:
        """Returns a hash of the bins of `epoch`."""
        digest = self._digest_by_epoch.get(epoch)
        if digest is None:
            digest = digest_plan(self.get_plan(epoch))
            self._digest_by_epoch = {epoch: digest}
        return digest

    def get_remaining_batches(self, position: Position) -> Epoch[B]:
        """Returns the batches from `position` to the end of its epoch."""
        pipeline = position.pipeline or self
        schedule = Schedule(pipeline.get_plan(position.epoch), pipeline.step_shapes, position.start)
        first_step = 0
        if position.consumed != position.start:
            first_step = bisect_left(
                range(len(schedule)),
                sum(position.consumed),
                key=lambda step: sum(schedule.count_consumed(step)),
            )
            if schedule.count_consumed(first_step) != position.consumed:
                # The state was saved with another number of devices or stacked steps.
                schedule = Schedule(schedule.plan, pipeline.step_shapes, position.consumed)
                first_step = 0
        return Epoch(self, position, schedule, first_step)

    def get_state(self, position: Position) -> dict[str, Any]:
        """Returns the saved state for `position`."""
        pipeline = position.pipeline or self
        return write_state(position, pipeline.description, pipeline.get_plan_digest(position.epoch))


class Epoch[B]:
    """The batches of one epoch. It has `len`, indexing and iteration, and is a Grain source.

    Examples:
        >>> epoch = jbatch.ItemLoader(range(5), batch_size=2).epoch(0)
        >>> len(epoch), epoch[-1].ids.tolist()
        (3, [4, -1])
    """

    def __init__(
        self, pipeline: Pipeline[B], position: Position, schedule: Schedule, first_step: int
    ) -> None:
        self.schedule = schedule
        self._pipeline = pipeline
        self._position = position
        self._first_step = first_step
        planning_pipeline: Pipeline[B] = position.pipeline or pipeline
        self._assembler = planning_pipeline.assembler
        self._steps = Steps(planning_pipeline.source.read, position.epoch, schedule)

    def __len__(self) -> int:
        return len(self.schedule) - self._first_step

    def __getitem__(self, step: int) -> B:
        step = operator.index(step)
        if not -len(self) <= step < len(self):
            raise IndexError(f"Step {step} is out of range for an epoch of {len(self)} steps.")
        return self._assembler.make_batch(self._steps, self._first_step + step % len(self))

    def __iter__(self) -> Generator[B]:
        return self._iterate_from(0)

    def _iterate_from(self, step: int) -> Generator[B]:
        return self._assembler.iterate_batches(self._steps, self._first_step + step)

    def _get_position_after(self, step_count: int) -> Position:
        if step_count >= len(self):
            return self._pipeline.get_initial_position(self._position.epoch + 1)
        consumed = self.schedule.count_consumed(self._first_step + step_count)
        return self._position._replace(consumed=consumed, start=self.schedule.start)

    def __repr__(self) -> str:
        # Grain compares this text on restoring, so it must be equal in every process and release.
        return f"Epoch({self._position.epoch} of a {self._pipeline.name}, {len(self)} steps)"
