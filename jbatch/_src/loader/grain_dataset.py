"""A loader as a Grain dataset of many epochs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jbatch._src.core.extras import require_extra
from jbatch._src.core.validation import check_integer
from jbatch._src.loader.epochs import Pipeline
from jbatch._src.loader.migration import restore_position
from jbatch._src.loader.state import Position
from jbatch._src.sampling.cursor import EpochCursor

with require_extra("grain", "to_grain"):
    import grain


class LoaderDataset(grain.IterDataset):
    """The steps of `epoch_count` consecutive epochs of `pipeline`, or of all for `None`."""

    def __init__(self, pipeline: Pipeline[Any], epoch_count: int | None) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._epoch_count = None if epoch_count is None else check_integer("epochs", epoch_count, 0)
        self._first_step = 0
        self._stride = 1

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Restricts this copy to one worker's steps. Grain calls it under `mp_prefetch`."""
        if sequential_slice or sl.stop is not None:
            raise ValueError(
                "Workers take a loader's steps round-robin, so sequential_slice cannot apply."
            )
        self._first_step += (sl.start or 0) * self._stride
        self._stride *= sl.step or 1

    def __iter__(self) -> grain.DatasetIterator:
        return _LoaderIterator(self._pipeline, self._epoch_count, self._first_step, self._stride)

    def __str__(self) -> str:
        return f"LoaderDataset({self._pipeline.name})"


class _LoaderIterator(grain.DatasetIterator):
    """Yields every `stride`-th step from `first_step` on."""

    def __init__(
        self, pipeline: Pipeline[Any], epoch_count: int | None, first_step: int, stride: int
    ) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._initial_position = pipeline.get_initial_position(0)
        self._epoch_count = epoch_count if pipeline.count_steps(self._initial_position) else 0
        self._first_step = first_step
        self._stride = stride
        # Grain may call from any thread, but hosts must launch their computations in one order.
        is_multi_host = len(pipeline.placement.local_shards) < pipeline.placement.devices
        self._uses_random_access = stride > 1 or is_multi_host
        self._cursor: EpochCursor[Position, Any] = EpochCursor(pipeline, ignores_peeks=False)
        self._batches: Iterator[Any] | None = None
        self._is_closed = False
        self._seek(self._initial_position)

    def _seek(self, position: Position) -> None:
        self._batches = None
        self._cursor.seek(position)
        # Until a worker has yielded, Grain saves the initial state of the unsliced dataset for it.
        if position == self._initial_position and self._first_step and self._epoch_count != 0:
            self._cursor.skip(self._first_step)

    def __next__(self) -> Any:
        if self._is_closed:
            raise ValueError("This iterator is closed. Create a new one with iter().")
        epoch_count = self._epoch_count
        if epoch_count is not None and self._cursor.get_position().epoch >= epoch_count:
            raise StopIteration
        if self._uses_random_access:
            batch = self._cursor.get_next_batch()
            self._cursor.skip(self._stride)
            return batch
        batches = self._batches or self._cursor.repeat(self._pipeline.start_planning)
        self._batches = None  # An exception ends the generator, so a retry needs a new one.
        batch = next(batches)
        self._batches = batches
        return batch

    def get_state(self) -> dict[str, Any]:
        return self._pipeline.get_state(self._cursor.get_position())

    def set_state(self, state: dict[str, Any]) -> None:
        self._seek(restore_position(self._pipeline, state))

    def close(self) -> None:
        self._is_closed = True
        self._batches = None
        super().close()
