"""Reads a stream one window at a time, from its start or from a saved window."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.combining import cast_to_schema
from jbatch._src.columns.examples import ExampleViews
from jbatch._src.columns.rounding import check_float_rounding
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import INT32_MAX, make_epoch_generator
from jbatch._src.formats.sequences import SequenceReader
from jbatch._src.formats.snapshots import copy_example, is_materialized
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.ingest.reader import Reader, read_single_examples
from jbatch._src.loader.protocols import Json, Layout, ReadRequest
from jbatch._src.loader.state import digest_plan
from jbatch._src.loader.stream_source import SourceCursor
from jbatch._src.loader.stream_state import (
    Checkpoint,
    WindowStart,
    digest_examples,
    get_rng_state,
    set_rng_state,
)
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import Schedule, StepShape

NO_INDICES = np.zeros(0, np.int64)


class WindowRequest(NamedTuple):
    """A window to plan.

    Attributes:
        table: The `G` examples, in stream order. There is at least one.
        positions: `int64[G]`, the position of each example in the stream.
        progress: The `progress` of the previous window's plan.
        step_shapes: The arrangement of bins in a step, for each shape.
        is_last: Whether the stream has ended, so that no example may be carried over.
        rng: The source of all randomness.
    """

    table: AddressTable
    positions: np.ndarray
    progress: np.ndarray
    step_shapes: Sequence[StepShape]
    is_last: bool
    rng: np.random.Generator


class WindowPlan(NamedTuple):
    """The steps of a window, and what remains of it.

    Attributes:
        pieces: The `P` items that bins hold: the examples, or parts of them.
        piece_rows: `int64[P]`, the row in the window of each piece's example.
        plan: Bins of indices into `pieces`. Only in the last window may a step be incomplete.
        carried_rows: `int64[C]`, ascending, the rows to carry into the next window.
        skipped_rows: `int64[S]`, the rows that are skipped.
        progress: `int64[K]`, which parts of the carried examples have been planned.
        cut_count: The number of tokens that were truncated from the planned pieces.
    """

    pieces: AddressTable
    piece_rows: np.ndarray
    plan: Plan
    carried_rows: np.ndarray = NO_INDICES
    skipped_rows: np.ndarray = NO_INDICES
    progress: np.ndarray = NO_INDICES
    cut_count: int = 0


class StreamParts[B](Protocol):
    """The parts of a stream that depend on the type of its examples. They hold no state."""

    @property
    def bins_per_batch(self) -> Sequence[int]:
        """The number of bins in one device's batch, for each shape."""

    def make_reader(self) -> Reader:
        """Returns a new reader for the examples."""

    def plan_window(self, request: WindowRequest) -> WindowPlan:
        """Returns the steps of a window. It must be a pure function of `request`."""

    def detect_padding(self, table: AddressTable) -> Any:
        """Returns, in a form that pickles, what the first window implies about padding."""

    def make_layout(self, schema: Schema, paddings: Sequence[Any]) -> Layout[GatherInput, B]:
        """Returns the layout, given the result of `detect_padding` on each host with examples."""

    def describe(self) -> Json:
        """Returns the options that determine the steps, by name."""


@dataclass(frozen=True)
class Window:
    """The examples that a stream holds at one time, and their steps.

    Attributes:
        start: What the window was read and planned from.
        origin: The `origin` of the source's cursor.
        table: The `G` examples.
        positions: `int64[G]`, the position of each example in the stream.
        plan: The bins of its steps.
        schedule: The steps.
        first_step: The number of steps that were yielded before the state was saved.
    """

    start: WindowStart
    origin: Json | None
    table: AddressTable
    positions: np.ndarray
    plan: WindowPlan
    schedule: Schedule
    first_step: int

    @property
    def step_count(self) -> int:
        """The number of steps from `first_step` on."""
        return len(self.schedule) - self.first_step

    @cached_property
    def description(self) -> Json:
        """The `window` entry of a saved state. Hashing waits until a state is requested."""
        digests = {"data": digest_examples(self.table), "plan": digest_plan(self.plan.plan)}
        return self.start.to_json() | {"origin": self.origin} | digests

    def read(self, request: ReadRequest) -> Iterator[GatherInput]:
        """Implements `RowSource.read`."""
        example_ids = (self.positions[self.plan.piece_rows] & INT32_MAX).astype(np.int32)
        yield GatherInput(self.plan.pieces, request.bins, example_ids)


class WindowReader:
    """Reads and plans the windows of one iteration.

    Args:
        source: The iterable.
        parts: Reads and plans the examples.
        template: An example that is read with the first window but not batched, or `None`.
        lookahead: The number of examples in a window, unless one step needs more.
        saved_window: The `window` entry of the state to resume from, or `None`.

    Attributes:
        schema: The schema of the batches, once the first window is read. `None` if there is
            neither an example nor a template.
        paddings: The argument for `parts.make_layout`.
    """

    def __init__(
        self,
        source: Iterable[Any],
        parts: StreamParts[Any],
        template: Any,
        lookahead: int,
        saved_window: Mapping[str, Any] | None,
    ) -> None:
        self.schema: Schema | None = None
        self.paddings: Sequence[Any] = ()
        self._source = source
        self._parts = parts
        self._template = template
        self._lookahead = lookahead
        self._saved_window = saved_window
        self._first_table: AddressTable | None = None
        self._checkpoints: list[Checkpoint] = []

    def read_first_window(self) -> None:
        """Reads the examples that fix the schema. A resumed stream reads them too."""
        saved_window = self._saved_window
        self._cursor = SourceCursor(self._source, saved_window["origin"] if saved_window else None)
        templates = [] if self._template is None else [self._template]
        self._reader, table = _read_first_examples(
            self._parts,
            chain(templates, self._cursor.examples),
            range(-len(templates), self._lookahead),
            is_materialized(self._source),
        )
        if len(table.counts):
            self.schema = table.schema
            self.paddings = [self._parts.detect_padding(table)]
        self._first_table = (
            _copy_rows(table, np.arange(1, len(table.counts))) if templates else table
        )

    def set_schema(self, schema: Schema, paddings: Sequence[Any]) -> None:
        """Replaces the schema and paddings of the first window by those of all hosts."""
        assert self._first_table is not None
        if schema != self.schema:
            columns = Columns.create_empty(schema)
            if len(self._first_table.counts):
                columns = cast_to_schema(copy_to_columns(self._first_table), schema)
            self._first_table = AddressTable.from_columns(columns)
            self._reader = CachedReader(self._reader.reader, schema)
        self.schema = schema
        self.paddings = paddings

    def iterate_windows(
        self, step_shapes: Sequence[StepShape], seed: int, first_step: int
    ) -> Iterator[Window]:
        """Yields the windows. `first_step` steps of the saved window were already yielded."""
        rng = make_epoch_generator(seed, 0)
        start, table = self._open_window(rng)
        expected_plan = self._saved_window and self._saved_window["plan"]
        while True:
            stop = start.position + len(table.counts) - len(start.carried)
            positions = np.append(start.carried, np.arange(start.position, stop))
            is_last = len(positions) < start.size
            plan = WindowPlan(table, NO_INDICES, Plan._from_bin_size(NO_INDICES, 1))
            if len(positions):
                request = WindowRequest(table, positions, start.progress, step_shapes, is_last, rng)
                plan = self._parts.plan_window(request)
            if expected_plan and expected_plan != digest_plan(plan.plan):
                raise ValueError(
                    "Cannot resume the stream: this version of jbatch or numpy packs the saved "
                    "window differently. Use the versions that saved the state."
                )
            schedule = Schedule(plan.plan, step_shapes, [0] * len(step_shapes))
            yield Window(start, self._cursor.origin, table, positions, plan, schedule, first_step)
            if is_last:
                return
            expected_plan = None
            first_step = 0
            carried = positions[plan.carried_rows]
            size = self._lookahead if len(carried) < self._lookahead else 2 * len(carried)
            checkpoint = self._add_checkpoint(stop, carried)
            start = WindowStart(stop, size, carried, plan.progress, get_rng_state(rng), checkpoint)
            # Copying the few examples that are carried over releases the memory of this window.
            table = self._append_new_examples([_copy_rows(table, plan.carried_rows)], start)

    def _open_window(self, rng: np.random.Generator) -> tuple[WindowStart, AddressTable]:
        """Returns the first window or the saved one, and sets `rng` to its state."""
        if self._first_table is None:
            self.read_first_window()
        first_table = self._first_table
        assert first_table is not None
        self._first_table = None
        if self._saved_window is None:
            start = WindowStart(0, self._lookahead, NO_INDICES, NO_INDICES, get_rng_state(rng))
            return start, first_table
        start = WindowStart.from_json(self._saved_window)
        set_rng_state(rng, start.rng)
        for table in self._replay_window(start, first_table):
            if len(table.counts) and digest_examples(table) == self._saved_window["data"]:
                return start, table
        raise ValueError(
            f"Cannot resume the stream: the source yields other examples than when the state was "
            f"saved, in the window at position {start.position}. Create the source with the same "
            "data, seed and epoch, and pass it unread."
        )

    def _replay_window(
        self, start: WindowStart, first_table: AddressTable
    ) -> Iterator[AddressTable]:
        """Yields the examples of a saved window, once for each way of reading them again."""
        position = len(first_table.counts)
        if not start.position or position < self._lookahead:
            yield first_table
            return
        early_table = _copy_rows(first_table, start.carried[start.carried < position])
        checkpoint = start.checkpoint
        if checkpoint and checkpoint.position > position and self._cursor.seek(checkpoint.state):
            self._checkpoints = [checkpoint]
            yield self._read_forward(checkpoint.position, start, early_table)
            if not self._cursor.is_hugging_face:
                return
            # Its state omits the examples in the buffer of `shuffle`.
            self._cursor.rewind()
            position = 0
        self._checkpoints = []
        yield self._read_forward(position, start, early_table)

    def _read_forward(
        self, position: int, start: WindowStart, early_table: AddressTable
    ) -> AddressTable:
        """Returns the window at `start`, from a source that is at `position`.

        `early_table` has the carried examples that belong to the first window.
        """
        examples = self._cursor.examples
        carried = start.carried[len(early_table.counts) :].tolist()
        *gaps, last_gap = (np.diff([position - 1, *carried, start.position]) - 1).tolist()
        selected = chain.from_iterable(islice(examples, gap, gap + 1) for gap in gaps)
        late_table = self._reader.read_iterable(selected, carried)
        next(islice(examples, last_gap, last_gap), None)
        if start.position > position:
            self._add_checkpoint(start.position, start.carried)
        return self._append_new_examples([early_table, late_table], start)

    def _add_checkpoint(self, position: int, carried: np.ndarray) -> Checkpoint | None:
        """Records the source's state at `position`, and returns the next window's checkpoint."""
        state = self._cursor.get_state()
        if state is not None:
            self._checkpoints.append(Checkpoint(position, state))
        required = np.append(carried[carried >= self._lookahead], position)
        known = [checkpoint.position for checkpoint in self._checkpoints]
        indices = np.unique(np.searchsorted(known, required, side="right") - 1).tolist()
        self._checkpoints = [self._checkpoints[index] for index in indices if index >= 0]
        return self._checkpoints[0] if indices[0] >= 0 else None

    def _append_new_examples(self, tables: list[AddressTable], start: WindowStart) -> AddressTable:
        """Returns `tables` of carried examples, followed by the source's next examples."""
        positions = range(start.position, start.position + start.size - len(start.carried))
        examples = self._cursor.examples
        if is_materialized(self._source):
            examples = list(islice(examples, len(positions)))
        return AddressTable.concatenate([*tables, self._reader.read_iterable(examples, positions)])


def _copy_rows(table: AddressTable, rows: np.ndarray) -> AddressTable:
    return AddressTable.from_columns(copy_to_columns(table, rows))


def _has_only_arrays(example: Any) -> bool:
    values = example.values() if type(example) is dict else [example]
    return all(type(value) is np.ndarray and value.size for value in values)


def _read_first_examples(
    parts: StreamParts[Any], examples: Iterator[Any], example_ids: range, are_materialized: bool
) -> tuple[CachedReader, AddressTable]:
    """Reads up to `len(example_ids)` examples, and returns a reader with their schema."""
    reader = parts.make_reader()
    count = len(example_ids)
    window = [copy_example(example) for example in islice(examples, 1)]
    cached_reader = None
    is_sequence = isinstance(reader, SequenceReader)
    if window and (isinstance(window[0], tuple) or (is_sequence and _has_only_arrays(window[0]))):
        # The schema of these does not depend on the sizes of the others. If they all match the
        # first, they have its schema and need not take the slow path.
        with suppress(ValueError):
            schema = read_single_examples(parts.make_reader(), window, example_ids[:1]).schema
            cached_reader = CachedReader(reader, schema)
            cached_reader.add_template(window[0], schema)
    if cached_reader is None:
        remaining = islice(examples, count - 1)
        window += remaining if are_materialized else map(copy_example, remaining)
    else:
        table, example_by_row = cached_reader.copy_matching(chain(window, examples), count)
        if not example_by_row:
            if any(field.dtype == np.float64 for field in table.schema.fields):
                check_float_rounding(copy_to_columns(table), is_sample=True)
            return cached_reader, table
        matching_rows = [row for row in range(len(table.counts)) if row not in example_by_row]
        copies = ExampleViews(copy_to_columns(table, np.array(matching_rows, np.int64)))
        for index, row in enumerate(matching_rows):
            # The slow path needs all examples in the form of the first.
            is_tuple = isinstance(window[0], tuple)
            example_by_row[row] = copies[index] if is_tuple else copies[index].tokens
        window = [example_by_row[row] for row in range(len(example_by_row))]
    columns = read_single_examples(reader, window, example_ids[: len(window)])
    columns.check_device_values(example_ids)
    check_float_rounding(columns, is_sample=True)
    cached_reader = CachedReader(reader, columns.schema)
    for example in window[:1] + window[-1:]:
        cached_reader.add_template(example, columns.schema)
    return cached_reader, AddressTable.from_columns(columns)
