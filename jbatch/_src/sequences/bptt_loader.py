"""The loader of windows for backpropagation through time."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.rounding import check_float_rounding
from jbatch._src.core.axes import SEQUENCES, TOKENS
from jbatch._src.core.ragged import compute_offsets, concatenate_ranges
from jbatch._src.core.validation import check_integer
from jbatch._src.gather.address_table import EMPTY_INDICES, AddressTable, GatherInput
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import make_field_outputs
from jbatch._src.ingest.values import read_array
from jbatch._src.loader.layouts import GatherLayout, ZippedLayout
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import OutputMask, ReadRequest, RowSource
from jbatch._src.loader.report import Report, RowCounts
from jbatch._src.loader.samplers import SamplerPart
from jbatch._src.loader.sources import fingerprint_columns
from jbatch._src.loader.stream_source import is_streaming
from jbatch._src.packing.plan import Plan
from jbatch._src.sequences.batches import TOKEN_MASK, WindowBatch
from jbatch._src.sequences.bptt_windows import TextStreams
from jbatch._src.sequences.store import SequenceStore

# The source builds address tables for this many windows at a time, which keeps them small.
_WINDOWS_PER_READ = 2**13
_MAX_SEQUENCE_LENGTH = 2**30


class BPTTLoader(Loader[WindowBatch]):
    """Yields `(batch_size, length)` inputs, targets and mask, whose rows carry recurrent state.

    The text is divided into contiguous streams, and batch `t` holds window `t` of each. A stream's
    last token is only a target, so no pair spans two streams. All epochs are the same.
    `predict` returns a row per token, and needs `missing=` for those that are never an input.

    Args:
        tokens: `[n, ...]`, which may be memory-mapped; or a `SequenceStore` with one array
            of tokens, whose sequences are read as one text.
        length: The number of tokens in a window.
        batch_size: The number of streams on one device. Each device keeps its streams throughout.
        drop_last: Whether to drop the last few tokens, so that all streams have equal length.
        fill: The padding value of the inputs and targets.
        sharding: The devices to transfer each batch to. See `GraphLoader`.
        merge_device_axis: Whether arrays are `[devices * B, ...]`, not `[devices, B, ...]`.
            `sharding` may then have any spec, which also applies to the axes after the first.
        stack: The number of steps to stack on a leading axis, for `lax.scan`.
        prefetch: The number of blocks of steps that a thread keeps ready, or 0 for no thread.

    Attributes:
        cut_tokens: The number of tokens that `drop_last` drops.

    Examples:
        >>> first, last = jbatch.BPTTLoader(range(7), 2, batch_size=2)
        >>> first.inputs.tolist(), last.targets.tolist(), last.mask.tolist()
        ([[0, 1], [4, 5]], [[3, 0], [0, 0]], [[True, False], [False, False]])
    """

    def __init__(
        self,
        tokens: ArrayLike | SequenceStore,
        length: int,
        *,
        batch_size: int,
        drop_last: bool = False,
        fill: ArrayLike = 0,
        sharding: Sharding = None,
        merge_device_axis: bool = False,
        stack: int | None = None,
        prefetch: int = 0,
    ) -> None:
        placement = make_placement(sharding, stack, merge_device_axis)
        batch_size = check_integer("batch_size", batch_size)
        store = _convert_to_store(tokens)
        length = check_integer("length", length)
        store.columns.check_device_values()
        check_float_rounding(store.columns)

        schema = store.columns.schema
        length_by_axis = {TOKENS.name: length, SEQUENCES.name: length}
        leading_shape = (*placement.leading_shape, batch_size)
        token_output = make_field_outputs(schema)["tokens"].with_fill(fill)
        layouts = [
            GatherLayout([Gatherer(schema, spec, length_by_axis, leading_shape)], _get_output_mask)
            for spec in [(token_output, TOKEN_MASK), token_output]
        ]
        layout = ZippedLayout(layouts, _combine_blocks, _get_output_mask)

        token_count = int(store.sizes[TOKENS.name].sum())
        stream_count = placement.devices * batch_size
        streams = TextStreams(token_count, length, stream_count, bool(drop_last))
        self.cut_tokens = token_count % stream_count if drop_last else 0
        first_streams = np.array(placement.local_shards)[:, None] * batch_size
        source = _TextSource(store, streams, (first_streams + np.arange(batch_size)).ravel())
        budget = {"length": length, "lanes": stream_count, "drop_last": streams.drop_last}
        sampler = SamplerPart(streams, budget, {}, divides_bins=False)
        self._streams = streams
        self._batch_size = batch_size
        super().__init__(source, sampler, layout, placement, prefetch, "token")

    def report(self) -> Report:
        """Returns the padding statistics of an epoch, in which each window is an example.

        Examples:
            >>> jbatch.BPTTLoader(range(7), 2, batch_size=2).report().fill
            {'n_token': 0.625, 'n_window': 0.75}
        """
        streams = self._streams
        bins = self.epoch(0).schedule.get_bins_in_step_order()
        _, lengths = streams.compute_windows(bins, np.arange(streams.stream_count))
        lengths = lengths.reshape(-1, self._batch_size)
        real_rows = np.stack([lengths.sum(axis=1), (lengths > 0).sum(axis=1)])
        budget = {
            TOKENS.name: streams.window_length * self._batch_size,
            "n_window": self._batch_size,
        }
        slots = np.array(list(budget.values()))[:, None].repeat(len(lengths), axis=1)
        return Report._from_counts(
            RowCounts(real_rows, slots, (len(lengths),)),
            sizes={TOKENS.name: lengths[lengths > 0]},
            budgets=[budget],
            skipped=np.zeros(0, np.int64),
            noun="window",
            notes=[f"Cut tokens: {self.cut_tokens:,}."],
        )


def _combine_blocks(blocks: Sequence[Any]) -> WindowBatch:
    (inputs, mask), targets = blocks
    return WindowBatch(inputs, targets, mask)


def _get_output_mask(batch: Any, per: object) -> OutputMask:
    return OutputMask(batch.mask)


def _convert_to_store(tokens: ArrayLike | SequenceStore) -> SequenceStore:
    if isinstance(tokens, SequenceStore):
        if tokens.columns.schema.tree.tokens != "tokens":
            raise ValueError("BPTTLoader needs a store whose tokens are one array.")
        return tokens
    if is_streaming(tokens) or isinstance(tokens, Iterator):
        raise TypeError(
            f"BPTTLoader needs the whole text, but this {type(tokens).__name__} is a stream that "
            "may be endless. Use jbatch.SequenceStream with layout='concatenated'. If it is "
            "finite, concatenate its tokens into one array."
        )
    text = read_array("tokens", tokens)
    if not text.ndim:
        raise ValueError(f"tokens must be a sequence, not {tokens!r}.")
    if text.ndim > 1 and len(text) == 1:
        raise ValueError(f"tokens has shape {text.shape}, which is one token. Pass tokens[0].")
    lengths = np.diff([*range(0, len(text), _MAX_SEQUENCE_LENGTH), len(text)])
    return SequenceStore.from_arrays(lengths=lengths, tokens=text)


class _Runs(NamedTuple):
    """The `R` ranges of a text that are contiguous in memory.

    Attributes:
        address_table: The addresses of the store's parts, with no examples.
        text_offsets: `int64[R + 1]`, the start of each run in the text, and then the text's length.
        part_starts: `int64[R]`, the start of each run in its part.
        part_indices: `int32[R]`, the part of each run.
    """

    address_table: AddressTable
    text_offsets: np.ndarray
    part_starts: np.ndarray
    part_indices: np.ndarray


@dataclass(eq=False)
class _TextSource(RowSource[tuple[GatherInput, GatherInput]]):
    """Reads input and target windows from a store's concatenated sequences, without copying.

    Attributes:
        store: The sequences.
        streams: The division of the text.
        local_streams: `int[L]`, the indices of the streams on this process's devices.
    """

    store: SequenceStore
    streams: TextStreams
    local_streams: np.ndarray
    is_materialized: bool = True

    def __reduce__(self) -> tuple[object, ...]:
        return _TextSource, (self.store, self.streams, self.local_streams)

    @cached_property
    def _runs(self) -> _Runs:
        columns = self.store.columns.take(self.store.sizes[TOKENS.name].nonzero()[0])
        field = columns.schema.field_by_name["tokens"]
        starts = columns.starts[:, columns.get_offset_column(field)]
        counts = columns.get_row_counts(field)
        part_indices = columns.part_indices
        if part_indices is None:
            part_indices = np.zeros(len(starts), np.int32)
        is_boundary = np.ones(len(starts) + 1, bool)
        has_gap = starts[1:] != (starts + counts)[:-1]
        is_boundary[1:-1] = has_gap | (part_indices[1:] != part_indices[:-1])
        table = AddressTable.from_columns(columns.take(slice(0, 0)))
        table = table._replace(offset_columns=np.zeros_like(table.offset_columns))
        text_offsets = compute_offsets(counts)[is_boundary]
        return _Runs(table, text_offsets, starts[is_boundary[:-1]], part_indices[is_boundary[:-1]])

    def _locate_windows(self, starts: np.ndarray, counts: np.ndarray) -> GatherInput:
        """Returns a bin for each window of the text, with one piece for each run it overlaps."""
        table, text_offsets, part_starts, part_indices = self._runs
        if len(part_starts) == 1:  # Usually the text is one array, so each window is one piece.
            bin_offsets = np.arange(len(starts) + 1)
            run_indices = np.zeros(len(starts), np.intp)
            piece_starts = starts + part_starts[0]
            piece_lengths = counts
        else:
            stops = starts + counts
            first_runs = text_offsets.searchsorted(starts, side="right") - 1
            piece_counts = (text_offsets.searchsorted(stops) - first_runs) * (counts > 0)
            bin_offsets = compute_offsets(piece_counts)
            run_indices = concatenate_ranges(first_runs, piece_counts)
            text_starts = np.maximum(text_offsets[run_indices], starts.repeat(piece_counts))
            text_stops = np.minimum(text_offsets[run_indices + 1], stops.repeat(piece_counts))
            piece_starts = part_starts[run_indices] + text_starts - text_offsets[run_indices]
            piece_lengths = text_stops - text_starts
        table_starts = np.zeros((len(run_indices), 2), np.int64)
        table_starts[:, 0] = piece_starts
        table_counts = np.ones((len(run_indices), 2), np.int32)
        table_counts[:, 0] = piece_lengths
        table = table._replace(
            part_indices=part_indices[run_indices], starts=table_starts, counts=table_counts
        )
        return GatherInput(table, Plan(np.arange(len(run_indices)), bin_offsets), EMPTY_INDICES)

    def read(self, request: ReadRequest) -> Iterator[tuple[GatherInput, GatherInput]]:
        windows_per_step = request.bins_per_step * len(self.local_streams)
        bins_per_read = (_WINDOWS_PER_READ // windows_per_step + 1) * request.bins_per_step
        for first_bin in range(0, len(request.bins), bins_per_read):
            bins = request.bins._slice_bins(first_bin, first_bin + bins_per_read)
            starts, counts = map(np.ravel, self.streams.compute_windows(bins, self.local_streams))
            yield self._locate_windows(starts, counts), self._locate_windows(starts + 1, counts)

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        starts, counts = self.streams.compute_windows(bins, np.arange(self.streams.stream_count))
        return concatenate_ranges(starts.ravel(), counts.ravel()), self.streams.token_count

    def count_rows(self, bins: Plan, per: Hashable) -> int:
        return int((self.streams.compute_lengths() - 1).clip(0).sum())

    def describe(self) -> object:
        return f"{self.streams.token_count} tokens"

    def compute_fingerprint(self) -> str:
        return fingerprint_columns(self.store.columns)
