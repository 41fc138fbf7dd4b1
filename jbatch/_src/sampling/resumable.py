"""A batch sampler's iteration and state, in the interface of torch's loaders and trainers."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Self

from jbatch._src.core.validation import INT32_MAX, check_integer
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.cursor import EpochCursor

_VERSION = 1


class _Position(NamedTuple):
    """A position within an epoch.

    Attributes:
        epoch: The epoch number.
        batch_count: The number of that epoch's batches that were yielded.
        legacy_plan: The plan of that epoch if an earlier release planned it, or `None`.
    """

    epoch: int
    batch_count: int
    legacy_plan: Plan | None = None


def _compute_checksum(plan: Plan) -> int:
    """Returns the CRC-32 of the ids and the bins of `plan`."""
    checksum = zlib.crc32(plan.ids.astype("<i8").data)
    return zlib.crc32(plan.offsets.astype("<i8").data, checksum)


@dataclass(frozen=True)
class _RemainingBins:
    """The bins of `plan` from `start` on, each as a list of ids."""

    plan: Plan
    start: _Position

    def __len__(self) -> int:
        return len(self.plan) - self.start.batch_count

    def __getitem__(self, step: int) -> list[int]:
        return self.plan[self.start.batch_count + step].tolist()

    def _iterate_from(self, step: int) -> Generator[list[int]]:
        for ids in self.plan._slice_bins(self.start.batch_count + step, len(self.plan)):
            yield ids.tolist()

    def _get_position_after(self, step_count: int) -> _Position:
        return self.start._replace(batch_count=self.start.batch_count + step_count)


class _PlanCache:
    """An `EpochProvider` that keeps the plan and the checksum of the latest epoch."""

    def __init__(self, make_plan: Callable[[int], Plan]) -> None:
        self._make_plan = make_plan
        self._plan: tuple[int, Plan] | None = None
        self._checksum: tuple[Plan, int] | None = None

    def get_plan(self, position: _Position) -> Plan:
        if position.legacy_plan is not None:
            return position.legacy_plan
        epoch = position.epoch
        if self._plan is None or self._plan[0] != epoch:
            self._plan = epoch, self._make_plan(epoch)
        return self._plan[1]

    def get_checksum(self, position: _Position) -> int:
        """Returns the CRC-32 of the epoch's plan, or 0 before its first batch."""
        if not position.batch_count:
            return 0
        # A torch loader with workers saves a state at every batch.
        plan = self.get_plan(position)
        if self._checksum is None or self._checksum[0] is not plan:
            self._checksum = plan, _compute_checksum(plan)
        return self._checksum[1]

    def get_initial_position(self, epoch: int) -> _Position:
        return _Position(epoch, 0)

    def get_remaining_batches(self, position: _Position) -> _RemainingBins:
        return _RemainingBins(self.get_plan(position), position)


class ResumableSampler(ABC):
    """Yields the bins of one epoch on each iteration, from a position that can be restored."""

    def __init__(self) -> None:
        self._plans = _PlanCache(self.epoch)
        self._cursor = EpochCursor(self._plans, ignores_peeks=False)

    @abstractmethod
    def epoch(self, epoch: int) -> Plan:
        """Returns the plan of an epoch."""

    @abstractmethod
    def __len__(self) -> int: ...

    def _iterate_legacy_plans(self, epoch: int) -> Iterator[Plan]:
        """Yields the plans that earlier releases made for `epoch`, if they may differ."""
        return iter(())

    @property
    def sampler(self) -> Self:
        """This sampler. Lightning looks for `set_epoch` on `batch_sampler.sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        # torch creates iterators that it never reads, so an epoch starts only at its first batch.
        self._cursor.abandon_epoch()
        return self._cursor.iterate()

    def __copy__(self) -> Self:
        """Returns a sampler that shares the plans, and whose next iteration is this one's."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        copied._cursor = EpochCursor(self._plans, ignores_peeks=False)
        copied._cursor.seek(self._cursor.get_start_position())
        return copied

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration `epoch`: all of it, or the rest if a state was loaded in it."""
        epoch = check_integer("epoch", epoch, 0)
        start = self._cursor.get_start_position()
        self._cursor.seek(start if start.epoch == epoch else _Position(epoch, 0))

    def state_dict(self) -> dict[str, int]:
        """Returns the position after the last batch that was yielded, as a small JSON value."""
        position = self._cursor.get_position()
        return {
            "version": _VERSION,
            "epoch": position.epoch,
            "batches": position.batch_count,
            "plan": self._plans.get_checksum(position),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration the rest of the epoch in which `state` was saved.

        Raises:
            ValueError: If the state is corrupt, or this sampler plans its epoch differently.
        """
        if not isinstance(state, Mapping):
            raise ValueError(f"This is not a state from state_dict(), which is a dict: {state!r}.")
        bounds = {
            "version": (1, _VERSION),
            "epoch": (0, INT32_MAX),
            "batches": (0, len(self)),
            "plan": (0, 2**32),
        }
        for key, (minimum, maximum) in bounds.items():
            value = state.get(key)
            if type(value) is not int or not minimum <= value <= maximum:
                raise ValueError(
                    f"The state is corrupt, or from another sampler or a later jbatch: it has "
                    f"{key}={value!r}, not an integer from {minimum} to {maximum}."
                )
        epoch = state["epoch"]
        for legacy_plan in chain([None], self._iterate_legacy_plans(epoch)):
            position = _Position(epoch, state["batches"], legacy_plan)
            if state["plan"] == self._plans.get_checksum(position):
                self._cursor.seek(position)
                return
        raise ValueError(
            f"Cannot resume epoch {epoch}: the state was saved with other sizes, options or "
            f"versions. Use set_epoch({epoch}) to restart that epoch."
        )
