"""Rows of sequences that are concatenated, and cut wherever a row ends.

Each order of the sequences has other pieces. So a plan holds no indices into a table of pieces,
but *piece ids* that encode their token ranges, and reading a step needs only its ids.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jbatch._src.core.ragged import compute_offsets, concatenate_ranges
from jbatch._src.gather.address_table import AddressTable, GatherInput
from jbatch._src.loader.protocols import ReadRequest, RowSource
from jbatch._src.loader.samplers import EpochSampler
from jbatch._src.loader.sources import fingerprint_columns
from jbatch._src.packing.plan import Plan
from jbatch._src.sequences.lengths import Pieces, compute_max_segments
from jbatch._src.sequences.sources import PieceDataset


def plan_concatenated_rows(
    lengths: np.ndarray, row_length: int, max_segments: int
) -> tuple[Pieces, Plan]:
    """Concatenates sequences in order, and cuts them into rows. An empty sequence has no piece.

    Args:
        lengths: `int[G]`, the number of tokens in each sequence.
        row_length: The number of tokens in a row.
        max_segments: The number of pieces after which a row ends, even if it is not full.

    Returns:
        The pieces in order, and the indices of the pieces in each row.
    """
    (example_ids,) = lengths.nonzero()
    offsets = compute_offsets(lengths[example_ids])
    row_starts = np.arange(0, offsets[-1], row_length)
    pieces, plan = _cut_at_rows(example_ids, offsets, row_starts)
    if plan.counts.max(initial=0) <= max_segments:
        return pieces, plan
    return _cut_at_rows(example_ids, offsets, _find_row_starts(offsets, row_length, max_segments))


def _cut_at_rows(
    example_ids: np.ndarray, offsets: np.ndarray, row_starts: np.ndarray
) -> tuple[Pieces, Plan]:
    """Cuts sequences with `int[G + 1]` token `offsets` at the token indices `row_starts`."""
    row_stops = np.append(row_starts, offsets[-1])[1:]
    first_sequences = offsets.searchsorted(row_starts, side="right") - 1
    piece_counts = offsets.searchsorted(row_stops) - first_sequences
    sequences = concatenate_ranges(first_sequences, piece_counts)
    row_offsets = compute_offsets(piece_counts)
    sequence_starts = offsets[sequences]
    piece_starts = sequence_starts.copy()
    piece_starts[row_offsets[:-1]] = row_starts
    pieces = Pieces(
        example_ids[sequences],
        (piece_starts - sequence_starts)[None],
        np.diff(piece_starts, append=offsets[-1])[None],
        np.ones(len(sequences), bool),
    )
    return pieces, Plan(np.arange(len(sequences)), row_offsets)


def _find_row_starts(offsets: np.ndarray, row_length: int, max_segments: int) -> np.ndarray:
    """Returns the first token of each row, if a row also ends after `max_segments` pieces."""
    row_starts = []
    start = 0
    while start < offsets[-1]:
        row_starts.append(start)
        stop_sequence = int(offsets.searchsorted(start, side="right")) - 1 + max_segments
        start = min(start + row_length, offsets.item(min(stop_sequence, len(offsets) - 1)))
    return np.array(row_starts, np.int64)


def compute_max_pieces(lengths: np.ndarray, row_length: int, max_repeats: np.ndarray) -> int:
    """Returns an upper bound on the pieces in a row, for any order of the sequences.

    Args:
        lengths: `int[G]`, the number of tokens in each sequence.
        row_length: The number of tokens in a row.
        max_repeats: `[G]`, the maximum number of occurrences of each sequence in an epoch.
    """
    if row_length <= 2:
        return row_length
    # Whole sequences lie between two pieces of at least one token each.
    inner_length = row_length - 2
    max_repeats = max_repeats * (lengths > 0)
    sizes = np.minimum(lengths, row_length)[None]
    inner_count = compute_max_segments(sizes, np.array([inner_length]), max_repeats)
    return max(min(inner_count + 2, int(max_repeats.sum())), 1)


@dataclass(frozen=True, eq=False)
class PieceCodec:
    """Converts pieces to `int64` ids and back.

    A piece's id is `start * (row_length + 1) + length`, where `start` is the index of its first
    token in the concatenation of all sequences in dataset order.

    Attributes:
        dataset: One piece for each whole sequence.
        row_length: The maximum length of a piece.
    """

    dataset: PieceDataset
    row_length: int

    @cached_property
    def _offsets(self) -> np.ndarray:
        return compute_offsets(self.dataset.pieces.lengths[0])

    def encode_pieces(self, example_ids: np.ndarray, pieces: Pieces) -> np.ndarray:
        """Returns the ids of `pieces`, which were cut from the sequences `example_ids`."""
        starts = self._offsets[example_ids[pieces.example_ids]] + pieces.starts[0]
        return starts * (self.row_length + 1) + pieces.lengths[0]

    def decode_plan(self, plan: Plan) -> tuple[PieceDataset, Plan]:
        """Returns the pieces whose ids `plan` holds, and the same bins of their indices."""
        starts, lengths = np.divmod(plan.ids, self.row_length + 1)
        example_ids = self._offsets.searchsorted(starts, side="right") - 1
        starts -= self._offsets[example_ids]
        pieces = Pieces(example_ids, starts[None], lengths[None], np.ones(len(starts), bool))
        pieces = pieces.offset_starts(self.dataset.pieces.starts)
        dataset = PieceDataset(self.dataset.store, pieces, (), list(self.dataset.masked_counts))
        return dataset, Plan(np.arange(len(starts)), plan.offsets)


@dataclass(frozen=True)
class ConcatenatedEpochs:
    """An `EpochSampler` with a bin of piece ids for each row.

    Attributes:
        sequence_sampler: Chooses the sequences of each epoch, and their order.
        codec: Assigns the piece ids.
        max_segments: The maximum number of pieces in a row.
    """

    sequence_sampler: EpochSampler
    codec: PieceCodec
    max_segments: int

    def epoch(self, epoch: int) -> Plan:
        return self._plan_rows(self.sequence_sampler.epoch(epoch).ids)

    def get_inference_plan(self) -> Plan:
        return self._plan_rows(self.sequence_sampler.get_inference_plan().ids)

    def _plan_rows(self, example_ids: np.ndarray) -> Plan:
        lengths = self.codec.dataset.pieces.lengths[0, example_ids]
        pieces, plan = plan_concatenated_rows(lengths, self.codec.row_length, self.max_segments)
        return Plan(self.codec.encode_pieces(example_ids, pieces), plan.offsets)


@dataclass(eq=False)
class ConcatenatedSource(RowSource[GatherInput]):
    """Reads pieces by their piece ids.

    Attributes:
        codec: Decodes the ids.
        get_description: Returns the `data` entry of a saved state.
    """

    codec: PieceCodec
    get_description: Callable[[], object]
    is_materialized: bool = True

    def __post_init__(self) -> None:
        self.codec.dataset.columns.check_device_values()

    def read(self, request: ReadRequest) -> Iterator[GatherInput]:
        dataset, bins = self.codec.decode_plan(request.bins)
        example_ids = dataset.pieces.example_ids.astype(np.int32)
        yield GatherInput(AddressTable.from_columns(dataset.columns), bins, example_ids)

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        dataset, bins = self.codec.decode_plan(bins)
        return dataset.get_output_spans(per).get_output_indices(bins.ids)

    def count_rows(self, bins: Plan, per: Hashable) -> int:
        dataset, _ = self.codec.decode_plan(bins)
        return int(dataset.get_output_spans(per).counts.sum())

    def describe(self) -> object:
        return self.get_description()

    def compute_fingerprint(self) -> str:
        return fingerprint_columns(self.codec.dataset.columns)
