"""The position in a series of epochs. Loaders, samplers and Grain iterators all resume by it."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol


class EpochPosition(Protocol):
    """An immutable position within an epoch."""

    @property
    def epoch(self) -> int:
        """The epoch number."""


class RemainingBatches[P, B](Protocol):
    """The batches from a position to the end of its epoch."""

    def __len__(self) -> int: ...

    def __getitem__(self, step: int, /) -> B: ...

    def _iterate_from(self, step: int) -> Generator[B]:
        """Yields the batches from index `step` on."""

    def _get_position_after(self, step_count: int) -> P:
        """Returns the position after the first `step_count` batches."""


class EpochProvider[P, B](Protocol):
    """Makes the batches of any epoch from any position, and has no position of its own."""

    def get_initial_position(self, epoch: int) -> P:
        """Returns the position before the first step of `epoch`."""

    def get_remaining_batches(self, position: P) -> RemainingBatches[P, B]:
        """Returns the batches from `position` to the end of its epoch."""


@dataclass(eq=False)
class _IteratorState[P, B]:
    """The progress of one iterator through one epoch.

    Attributes:
        start: The position of the first of `batches`.
        batches: The rest of the epoch from `start`.
        is_resumed: Whether `start` is a position that was restored or continued.
        is_continuous: Whether the next iterator continues from here, not at the next epoch.
        yielded_count: The number of batches yielded. Prefetched ones do not count.
        is_exhausted: Whether the iterator has raised `StopIteration`.
    """

    start: P
    batches: RemainingBatches[P, B]
    is_resumed: bool = False
    is_continuous: bool = False
    yielded_count: int = 0
    is_exhausted: bool = False


class EpochCursor[P: EpochPosition, B]:
    """Tracks the position after the last batch yielded, and where the next iterator starts.

    Args:
        provider: Makes the batches.
        ignores_peeks: Whether an iterator that yields only one batch leaves the position
            unchanged, if it runs inside another iterator or is the first after `seek`.
    """

    def __init__(self, provider: EpochProvider[P, B], *, ignores_peeks: bool) -> None:
        self._provider = provider
        self._ignores_peeks = ignores_peeks
        self._next_start = provider.get_initial_position(0)
        self._active: _IteratorState[P, B] | None = None
        self._open_iterators: list[_IteratorState[P, B]] = []
        self._seek_count = 0

    def seek(self, position: P) -> None:
        """Makes the next iterator start at `position`. Open iterators no longer move the cursor."""
        self._next_start = position
        self._active = None
        self._open_iterators = []
        self._seek_count += 1

    def abandon_epoch(self) -> None:
        """Moves the position to where the next iterator starts."""
        self._active = None

    def get_position(self) -> P:
        """Returns the position after the last batch yielded."""
        active = self._active
        if active is None or active.is_exhausted:
            return self._next_start
        position = active.batches._get_position_after(active.yielded_count)
        if position.epoch == active.start.epoch or active.is_continuous:
            return position
        return self._next_start

    def get_start_position(self) -> P:
        """Returns the position at which the next call of `iterate` starts."""
        active = self._active
        if active is not None and active not in self._open_iterators:
            if active.is_continuous:
                return self.get_position()
            if self._is_peek_after_seek(active):
                return active.start
        # Concurrent iterators, as in zip(loader, loader), each take an epoch of their own.
        last_open_epoch = max((state.start.epoch for state in self._open_iterators), default=-1)
        if last_open_epoch >= self._next_start.epoch:
            return self._provider.get_initial_position(last_open_epoch + 1)
        return self._next_start

    def get_open_batches(self) -> RemainingBatches[P, B] | None:
        """Returns the batches of the iterator that the position follows, if it is still open."""
        active = self._active
        return active.batches if active is not None and active in self._open_iterators else None

    def _is_peek_after_seek(self, state: _IteratorState[P, B]) -> bool:
        # A batch that is taken to initialise a model must not skip the rest of a resumed epoch.
        is_peek = state.yielded_count == 1 < len(state.batches)
        return self._ignores_peeks and state.is_resumed and is_peek

    def _activate(self, state: _IteratorState[P, B]) -> None:
        self._active = state
        next_epoch = max(state.start.epoch + 1, self._next_start.epoch)
        self._next_start = self._provider.get_initial_position(next_epoch)

    def iterate(self) -> Generator[B]:
        """Yields the rest of one epoch, from `get_start_position`."""
        start = self.get_start_position()
        seek_count = self._seek_count
        is_resumed = self._active.is_continuous if self._active else seek_count > 0
        state = _IteratorState(start, self._provider.get_remaining_batches(start), is_resumed)
        if not self._ignores_peeks or self.get_open_batches() is None:
            self._activate(state)
        # Inside another iterator, the position follows this one only from its second batch.
        activation_count = min(2, len(state.batches)) if self._ignores_peeks else 1
        open_iterators = self._open_iterators
        open_iterators.append(state)
        try:
            with closing(state.batches._iterate_from(0)) as batches:
                for batch in batches:
                    state.yielded_count += 1
                    if (
                        self._active is not state
                        and seek_count == self._seek_count
                        and state.yielded_count >= activation_count
                    ):
                        self._activate(state)
                    yield batch
            state.is_exhausted = True
        finally:
            open_iterators.remove(state)

    def _continue_epochs(self, state: _IteratorState[P, B] | None = None) -> _IteratorState[P, B]:
        """Activates and returns a continuous state whose next batch exists.

        Args:
            state: The state to continue. The default continues from the position.

        Raises:
            ValueError: If a whole epoch has no batches.
        """
        state = state or self._active
        if state is None or not state.is_continuous:
            is_peek = state is not None and self._is_peek_after_seek(state)
            start = state.start if state is not None and is_peek else self.get_position()
            batches = self._provider.get_remaining_batches(start)
            state = _IteratorState(start, batches, is_continuous=True)
        while state.yielded_count >= len(state.batches):
            excess_count = state.yielded_count - len(state.batches)
            start = self._provider.get_initial_position(state.start.epoch + 1)
            batches = self._provider.get_remaining_batches(start)
            if not len(batches):
                raise ValueError(f"Cannot repeat the epochs: epoch {start.epoch} has no batches.")
            state = _IteratorState(start, batches, is_continuous=True, yielded_count=excess_count)
        self._activate(state)
        return state

    def skip(self, step_count: int) -> None:
        """Advances the position by `step_count` batches, across epochs, without making them."""
        state = self._continue_epochs()
        state.yielded_count += step_count
        if state.yielded_count > len(state.batches):
            self._continue_epochs()

    def get_next_batch(self) -> B:
        """Returns the batch at the position, by random access and without advancing."""
        state = self._continue_epochs()
        return state.batches[state.yielded_count]

    def repeat(self, prepare_epoch: Callable[[int], None]) -> Generator[B]:
        """Yields batches from the position on, across epochs and without end.

        Args:
            prepare_epoch: Called with the number of the next epoch while the current one starts.
        """
        state = self._continue_epochs()
        while True:
            prepare_epoch(state.start.epoch + 1)
            is_moved = False
            seek_count = self._seek_count
            yielded_count = state.yielded_count
            open_iterators = self._open_iterators
            open_iterators.append(state)
            try:
                with closing(state.batches._iterate_from(yielded_count)) as batches:
                    for batch in batches:
                        yielded_count += 1
                        state.yielded_count = yielded_count
                        self._active = state
                        yield batch
                        is_moved = self._active is not state and self._is_moved(seek_count)
                        if is_moved or state.yielded_count != yielded_count:
                            break
            finally:
                open_iterators.remove(state)
            state = self._continue_epochs(None if is_moved else state)

    def _is_moved(self, seek_count: int) -> bool:
        """Returns whether `seek` or another `repeat` has moved the position."""
        return seek_count != self._seek_count or bool(self._active and self._active.is_continuous)
