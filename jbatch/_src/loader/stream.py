"""Batches an iterable of unknown length, one bounded window of examples at a time.

A window takes the role of an epoch: its steps are planned, and the same layout, placement and
`BatchAssembler` as in any loader turn them into batches.
"""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import jax

from jbatch._src.columns.columns import Columns
from jbatch._src.core.validation import check_integer, check_seed
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.loader.assembler import BatchAssembler, Steps
from jbatch._src.loader.placement import Sharding
from jbatch._src.loader.prefetch import prefetch_iterator
from jbatch._src.loader.protocols import Json, Placement, ReadRequest
from jbatch._src.loader.sources import fingerprint_columns
from jbatch._src.loader.state import digest_arrays
from jbatch._src.loader.stream_shards import get_host_mesh, iterate_in_step, share_schema
from jbatch._src.loader.stream_source import has_state
from jbatch._src.loader.stream_state import read_stream_state, write_stream_state
from jbatch._src.loader.stream_windows import StreamParts, Window, WindowReader
from jbatch._src.sampling.schedule import StepShape


class _Position(NamedTuple):
    """The position after a step.

    Attributes:
        step: The number of steps that were yielded.
        window: The window of this host's last step, or its description in a state, or `None`.
        window_step: The number of that window's steps that were yielded.
    """

    step: int = 0
    window: Window | Mapping[str, Any] | None = None
    window_step: int = 0

    def describe_window(self) -> Mapping[str, Any] | None:
        """Returns the `window` entry of a saved state."""
        return self.window.description if isinstance(self.window, Window) else self.window


class Stream[B]:
    """The base class of streams. `GraphStream` describes the arguments that are not listed.

    Args:
        examples: The iterable.
        parts: Reads, plans and pads the examples.
        placement: Transfers the batches to the host or to a device mesh.
    """

    def __init__(
        self,
        examples: Iterable[Any],
        parts: StreamParts[B],
        placement: Placement,
        *,
        lookahead: int,
        seed: int,
        template: Any,
        sharding: Sharding,
        per_host: bool,
        prefetch: int,
    ) -> None:
        self.skipped: list[int] = []
        self._cut_count = 0
        self._examples = examples
        self._parts = parts
        self._placement = placement
        self._lookahead = check_integer("lookahead", lookahead)
        self._seed = check_seed(seed)
        self._template = template
        self._prefetch = check_integer("prefetch", prefetch, 0)
        self._host_mesh = get_host_mesh(sharding) if per_host else None
        devices = placement.devices if self._host_mesh is None else len(placement.local_shards)
        self._step_shapes = [
            StepShape(placement.stack, devices, bin_count) for bin_count in parts.bins_per_batch
        ]
        self._position = _Position()
        self._restored_position: _Position | None = None
        self._is_consumed = False
        self._active_reader: WindowReader | None = None
        self._iterator_lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        # A window and a reader hold addresses, which do not survive pickling.
        position = self._position._replace(window=self._position.describe_window())
        return vars(self) | {"_position": position, "_active_reader": None, "_iterator_lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _iterator_lock=threading.Lock())

    def _describe_shared_options(self) -> dict[str, object]:
        return {
            **self._parts.describe(),
            "lookahead": self._lookahead,
            "seed": self._seed,
            "stack": self._placement.stack,
            "devices": self._placement.devices,
            "per_host": self._host_mesh is not None,
        }

    def _describe_options(self) -> Json:
        host = None if self._host_mesh is None else jax.process_index()
        return self._describe_shared_options() | {"host": host}

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last batch yielded, as a small JSON value.

        It holds no examples. With `per_host=True`, each host has its own state.
        """
        position = self._position
        return write_stream_state(
            self._describe_options(),
            position.step,
            position.describe_window(),
            position.window_step,
        )

    def set_state(self, state: Json) -> None:
        """Makes the next iteration continue from a saved position.

        That iteration reads the first window again, and then moves to the saved window: by the
        source's own state if it has one, and otherwise by reading forward. It raises `ValueError`
        if that window's examples have changed. Taking a single batch, as to initialise a model,
        does not use up the state.

        Args:
            state: A result of `get_state`, from a stream with the same options and device count.

        Raises:
            ValueError: If the state is corrupt, or was saved with other options.

        Examples:
            >>> stream = jbatch.SequenceStream([[1], [2], [3]], 1, batch_size=1)
            >>> first_batch = next(iter(stream))
            >>> resumed = jbatch.SequenceStream([[1], [2], [3]], 1, batch_size=1)
            >>> resumed.set_state(stream.get_state())
            >>> [batch.tokens.item() for batch in resumed]
            [2, 3]
        """
        state = read_stream_state(state, self._describe_options())
        window: Any = state["window"]
        if has_state(self._examples) and window and window["origin"]:
            self._is_consumed = False
        self._position = _Position(state["step"], window, state["window_step"])
        self._restored_position = self._position

    def __iter__(self) -> Iterator[B]:
        if self._is_consumed:
            raise ValueError(
                "This stream's iterator is exhausted, or an earlier iteration has started it. "
                "Create a new stream for each iteration, or continue the first."
            )
        self._is_consumed = isinstance(self._examples, Iterator)
        self._position = self._restored_position or _Position()
        return self._iterate_batches(self._position)

    def _iterate_batches(self, start: _Position) -> Iterator[B]:
        with closing(self._iterate_steps(start)) as steps:
            window = start.window
            window_step = start.window_step
            for step, (batch, own_window, own_step) in enumerate(steps, start.step + 1):
                if own_window is not None:
                    window = own_window
                    window_step = own_step
                self._position = _Position(step, window, window_step)
                yield batch
                self._release_position(start)
        self._release_position(start)

    def _release_position(self, start: _Position) -> None:
        """Makes the next iteration start at the beginning, unless another state has been set."""
        if self._restored_position is start:
            self._restored_position = None

    def _iterate_steps(self, start: _Position) -> Generator[tuple[B, Window | None, int]]:
        """Yields each batch with its window and its number in it, or with `None` if padding."""
        placement = self._placement
        mesh = self._host_mesh
        config = {"their options": self._describe_shared_options(), "their position": start.step}
        placement.assert_hosts_match(lambda: config)
        assert not isinstance(start.window, Window)
        reader = WindowReader(
            self._examples, self._parts, self._template, self._lookahead, start.window
        )
        if isinstance(self._examples, Iterator):
            with self._iterator_lock:  # Waits for the thread of an earlier iteration.
                self._active_reader = reader
        if mesh is not None:
            share_schema(mesh, reader, placement.local_shards)
        get_assembler = cache(partial(self._make_assembler, reader))

        def iterate_window_steps(windows: Iterator[Window]) -> Iterator[tuple[B, Any, int]]:
            for window in windows:
                if mesh is None:
                    placement.assert_hosts_match(partial(_get_host_config, window))
                if window.step_count:
                    steps = Steps(window.read, 0, window.schedule)
                    batches = get_assembler().iterate_batches(steps, window.first_step)
                    for step, batch in enumerate(batches, window.first_step + 1):
                        yield batch, window, step

        def make_padding_step() -> tuple[B, None, int]:
            block = get_assembler().make_padding_block(partial(_read_padding, reader), 0)
            return placement.place_single_step(block), None, 0

        windows: Any = reader.iterate_windows(self._step_shapes, self._seed, start.window_step)
        if isinstance(self._examples, Iterator):
            windows = self._read_exclusively(reader, windows)
        with closing(prefetch_iterator(windows, 1) if self._prefetch else windows) as windows:
            windows = self._count_omissions(windows)
            if mesh is None:
                yield from iterate_window_steps(windows)
            else:
                yield from iterate_in_step(mesh, windows, iterate_window_steps, make_padding_step)

    def _read_exclusively(
        self, reader: WindowReader, windows: Iterator[Window]
    ) -> Iterator[Window]:
        """Yields `windows`, until `set_state` lets a later iteration move the same iterator."""
        while True:
            with self._iterator_lock:
                if self._active_reader is not reader:
                    raise RuntimeError(
                        "A later iteration has moved this stream's iterator. Continue that one."
                    )
                window = next(windows, None)
            if window is None:
                return
            yield window

    def _count_omissions(self, windows: Iterator[Window]) -> Iterator[Window]:
        """Yields `windows`, and records the examples that they skip and the tokens they cut."""
        self.skipped = []
        self._cut_count = 0
        for window in windows:
            self.skipped += window.positions[window.plan.skipped_rows].tolist()
            self._cut_count += window.plan.cut_count
            yield window

    def _make_assembler(self, reader: WindowReader) -> BatchAssembler[B]:
        assert reader.schema is not None
        # Transferring several steps at once is a collective operation, but the windows of hosts
        # with their own shards end at different steps.
        assembler = BatchAssembler(
            self._parts.make_layout(reader.schema, reader.paddings),
            self._placement,
            self._step_shapes,
            is_materialized=self._host_mesh is None,
        )
        make_padding_block = partial(assembler.make_padding_block, partial(_read_padding, reader))
        self._placement.check_shapes(map(make_padding_block, range(len(self._step_shapes))))
        return assembler


def _read_padding(reader: WindowReader, request: ReadRequest) -> Iterator[GatherInput]:
    """Implements `RowSource.read` for empty bins."""
    assert reader.schema is not None
    yield GatherInput(AddressTable.from_columns(Columns.create_empty(reader.schema)), request.bins)


def _get_host_config(window: Window) -> Json:
    """Returns what hosts that read the same stream compare for each window."""
    is_first = not window.start.position or window.first_step > 0
    fingerprint = is_first and fingerprint_columns(copy_to_columns(window.table))
    sizes_digest = digest_arrays(window.table.counts)
    return {
        "the sizes, order or number of their examples": (window.start.position, sizes_digest),
        "the contents of their examples": fingerprint,
    }
