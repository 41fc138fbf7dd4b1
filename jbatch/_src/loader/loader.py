"""The one loader: iteration over epochs, saved state, and prediction."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from jbatch._src.core.validation import check_integer
from jbatch._src.loader.epochs import Epoch, LegacyParts, Pipeline
from jbatch._src.loader.hosts import fetch_to_host
from jbatch._src.loader.migration import restore_position
from jbatch._src.loader.predict import predict
from jbatch._src.loader.protocols import Json, Layout, Placement, RowSource
from jbatch._src.loader.samplers import SamplerPart
from jbatch._src.loader.state import Position, read_position
from jbatch._src.sampling.cursor import EpochCursor

if TYPE_CHECKING:
    import grain


class Loader[B]:
    """The base class of all loaders. Each iteration yields one epoch of batches of type `B`.

    Every iteration is a new epoch, also after a `break`. All epochs have the same length, unless
    a `sampler=` varies it. An iteration after `set_state` or `repeat` is the rest of the current
    epoch, so it is shorter, and so is its `len`.
    `epoch` and `predict` never change the position. Nor does taking a single batch inside
    another iteration, or directly after `set_state`.

    Args:
        source: Reads examples by index.
        sampler: Assigns example indices to bins for each epoch.
        layout: Pads each bin to fixed-shape arrays.
        placement: Transfers those arrays to the host or to a device mesh.
        prefetch: The number of blocks that a thread keeps ready, or 0 for no thread.
        per: The default `per` of `predict` and `mean_rows`.
        legacy_parts: The parts that finish an epoch that an earlier release saved.
    """

    def __init__(
        self,
        source: RowSource[Any],
        sampler: SamplerPart,
        layout: Layout[Any, B],
        placement: Placement,
        prefetch: int = 0,
        per: Hashable = None,
        legacy_parts: LegacyParts = (),
    ) -> None:
        name = type(self).__name__
        self._pipeline = Pipeline(source, sampler, layout, placement, prefetch, name, legacy_parts)
        self._cursor: EpochCursor[Position, B] = EpochCursor(self._pipeline, ignores_peeks=True)
        self._default_per = per
        shapes = range(len(self._pipeline.step_shapes))
        placement.check_shapes(map(self._pipeline.make_padding_block, shapes))
        placement.assert_hosts_match(self._pipeline.get_host_config)

    def epoch(self, epoch: int) -> Epoch[B]:
        """Returns the batches of an epoch, with `len`, indexing and iteration."""
        return self._pipeline.get_remaining_batches(self._pipeline.get_initial_position(epoch))

    def total_steps(self, epochs: int) -> int:
        """Returns the number of steps in the first `epochs` epochs, for a schedule."""
        pipeline = self._pipeline
        epochs = check_integer("epochs", epochs, 0)
        if pipeline.sampler.has_constant_length:
            return epochs * pipeline.count_steps(pipeline.get_initial_position(0))
        return sum(len(self.epoch(epoch)) for epoch in range(epochs))

    def mean_rows(self, per: Hashable = None, *, epoch: int = 0) -> float:
        """Returns the mean number of real rows in a step of `epoch`, on all devices together.

        As the `denominator` of `nn.masked_mean`, it gives all rows of an epoch equal weight. With
        `stack=`, a step is one element of the stack.

        Args:
            per: What to count, as for `predict`. Counting the nodes, edges or tokens of a lazy
                source or a transform reads the epoch.
            epoch: The epoch to count. Pass it if a `sampler=` makes the epochs differ.
        """
        pipeline = self._pipeline
        per = self._default_per if per is None else per
        step_count = self._count_unstacked_steps(epoch)
        row_count = pipeline.source.count_rows(pipeline.get_plan(epoch), per)
        if not pipeline.source.is_materialized and per != self._default_per:
            batches = self.epoch(epoch)
            masks = (pipeline.layout.get_output_mask(batch, per).mask for batch in batches)
            row_count = sum(int(fetch_to_host(mask).sum()) for mask in masks)
        return row_count / step_count

    def _count_unstacked_steps(self, epoch: int) -> int:
        """Returns the steps of `epoch`, counting each element of a stack, and at least 1."""
        pipeline = self._pipeline
        position = pipeline.get_initial_position(check_integer("epoch", epoch, 0))
        return max(pipeline.count_steps(position) * pipeline.placement.stack, 1)

    def __len__(self) -> int:
        open_batches = self._cursor.get_open_batches()
        if open_batches is not None:
            return len(open_batches)
        return self._pipeline.count_steps(self._cursor.get_start_position())

    def __iter__(self) -> Iterator[B]:
        self._assert_hosts_at(self._cursor.get_start_position())
        yield from self._cursor.iterate()

    def repeat(self, steps: int | None = None) -> Iterator[B]:
        """Yields batches from the current position on, across epochs.

        Unlike an iteration over the loader, it continues where the last `repeat` or iteration
        stopped, also after a `break`. A loader restored from `get_state` therefore yields exactly
        what this one does. A thread plans each epoch during the previous one.

        Args:
            steps: The number of batches that this call yields. With `stack=` it counts stacks, as
                `len` does. The default is endless.

        Examples:
            >>> loader = jbatch.ItemLoader(range(4), batch_size=2)
            >>> [batch.ids.tolist() for batch in loader.repeat(steps=3)]
            [[0, 1], [2, 3], [0, 1]]
            >>> next(loader.repeat()).ids.tolist()
            [2, 3]
        """
        return self._repeat(None if steps is None else check_integer("steps", steps, 0, None))

    def _repeat(self, steps: int | None) -> Iterator[B]:
        self._assert_hosts_at(self._cursor.get_position())
        with closing(self._cursor.repeat(self._pipeline.start_planning)) as batches:
            yield from islice(batches, steps)

    def _assert_hosts_at(self, position: Position) -> None:
        pipeline = self._pipeline
        pipeline.placement.assert_hosts_match(
            lambda: {"their position": pipeline.get_state(position)}
        )

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last batch yielded, as a small JSON value."""
        return self._pipeline.get_state(self._cursor.get_position())

    def set_state(self, state: Json, *, restart: bool = False) -> None:
        """Makes the next iteration continue from a saved position, on any number of devices.

        Args:
            state: A result of `get_state`.
            restart: Whether to start the saved epoch from its first step instead. This accepts a
                state that was saved with other data or options.

        Raises:
            ValueError: If the state is corrupt, or this loader plans its epoch differently.
        """
        if restart:
            self._cursor.seek(self._pipeline.get_initial_position(read_position(state).epoch))
        else:
            self._cursor.seek(restore_position(self._pipeline, state))

    def predict(self, fn: Callable[[B], Any], per: Any = None, *, missing: Any = None) -> Any:
        """Calls `fn` on every example once, and returns its outputs in dataset order, unpadded.

        `weights=` and `sampler=` do not apply. A transform does, as in epoch 0.

        Args:
            fn: Takes a batch as iteration yields it, and returns a pytree of arrays with the
                batch's leading axes and one row per slot. It is not jitted for you.
            per: What there is a row for; each loader lists its choices. For outputs of several
                kinds, a pytree of choices that is a prefix of the outputs' pytree.
            missing: The value of the rows of skipped or truncated data. Required if there are any.

        Returns:
            The same pytree of numpy arrays, on every host. Rows per node, edge or token are
            concatenated example by example.
        """
        return predict(self._pipeline, fn, self._default_per if per is None else per, missing)

    def to_grain(self, epochs: int | None = None) -> grain.IterDataset:
        """Returns a `grain.IterDataset` that packs each epoch anew.

        It starts at epoch 0 and checkpoints through Grain, independently of this loader's position.

        Args:
            epochs: The number of epochs. The default is endless.
        """
        from jbatch._src.loader.grain_dataset import LoaderDataset

        return LoaderDataset(self._pipeline, epochs)
