"""The sequences of a store as pieces that fit a row, and the source that reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns
from jbatch._src.columns.examples import ExampleViews
from jbatch._src.core.axes import TOKENS
from jbatch._src.core.ragged import concatenate_ranges
from jbatch._src.core.schema import Field
from jbatch._src.core.validation import check_integer
from jbatch._src.formats.sequence_sides import SideOptions, get_side_axis_name
from jbatch._src.formats.sequences import SequenceReader
from jbatch._src.gather.cached_reader import CachedReader
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.loader.example_source import (
    ExampleFetcher,
    ExampleSource,
    FetchTask,
    select_probe_indices,
)
from jbatch._src.loader.size_validation import BinSizeValidator, compute_max_growth
from jbatch._src.loader.sources import OutputSpans, StoredSource
from jbatch._src.loader.transform import Transform
from jbatch._src.sampling.weights import check_weights
from jbatch._src.sequences.attention_masks import count_masked_tokens, mark_masked_tokens
from jbatch._src.sequences.layout import get_side_index
from jbatch._src.sequences.lengths import Pieces
from jbatch._src.sequences.store import SequenceStore


def get_sequence_lengths(store: SequenceStore) -> np.ndarray:
    """Returns `int32[D, G]`, the number of tokens on each side of each example."""
    return store.columns.counts[:, :-1].T


class PieceDataset:
    """The pieces of a store's sequences, as views of its data. It pickles as the store does.

    Attributes:
        store: The sequences.
        pieces: The token range of each piece.
        sides: The sorted names of the sides. Empty for plain sequences.
        mask_fields: The `attention_mask` of each side that has one.
    """

    def __init__(
        self,
        store: SequenceStore,
        pieces: Pieces,
        sides: tuple[str, ...],
        mask_fields: Sequence[Field] = (),
    ) -> None:
        self.store = store
        self.pieces = pieces
        self.sides = sides
        self.mask_fields = mask_fields

    def __reduce__(self) -> tuple[object, ...]:
        return PieceDataset, (self.store, self.pieces, self.sides, self.mask_fields)

    @property
    def axes(self) -> list[str]:
        """The public name of each side's token axis."""
        return list(map(get_side_axis_name, self.sides)) or [TOKENS.name]

    @cached_property
    def columns(self) -> Columns:
        """The columns with one example for each piece."""
        return self.pieces.slice_columns(self.store.columns)

    @cached_property
    def masked_counts(self) -> dict[Field, np.ndarray]:
        """`int64[P]`, the zeros in each piece, for each of `mask_fields` that has any."""
        counts = {field: count_masked_tokens(self.columns, field) for field in self.mask_fields}
        return {field: zero_counts for field, zero_counts in counts.items() if zero_counts.any()}

    @cached_property
    def _examples(self) -> ExampleViews:
        return ExampleViews(self.columns)

    def __len__(self) -> int:
        return len(self.pieces.example_ids)

    def __getitem__(self, index: int) -> Any:
        return self._examples[index]

    def expand_weights(self, weights: ArrayLike | None, epoch_size: int | None) -> dict[str, Any]:
        """Converts `weights` and `epoch_size` from sequences to pieces, as keyword arguments."""
        count = len(self.store)
        if len(self) > count and (weights is not None or epoch_size is not None):
            sequence_weights = np.ones(count) if weights is None else check_weights(weights, count)
            sample_count = count if epoch_size is None else check_integer("epoch_size", epoch_size)
            piece_weights = sequence_weights[self.pieces.example_ids]
            epoch_size = round(sample_count * piece_weights.sum() / sequence_weights.sum())
            weights = piece_weights
        return {"weights": weights, "epoch_size": epoch_size}

    def get_output_spans(self, per: object) -> OutputSpans:
        """Returns the rows of each piece in a prediction."""
        if per == "sequence":
            return OutputSpans.from_counts(np.ones(len(self), np.int32))
        example_ids, starts, lengths, _ = self.pieces
        side_index = get_side_index(per, self.sides)
        sequence_spans = OutputSpans.from_counts(get_sequence_lengths(self.store)[side_index])
        piece_starts = sequence_spans.starts[example_ids] + starts[side_index]
        for field, masked_counts in self.masked_counts.items():
            if field.axis == self.columns.schema.axes[side_index].name:
                indices = concatenate_ranges(piece_starts, lengths[side_index])
                indices = indices[~mark_masked_tokens(self.columns, field)]
                spans = OutputSpans.from_counts(lengths[side_index] - masked_counts)
                return spans._replace(total=sequence_spans.total, order=indices)
        return OutputSpans(piece_starts, lengths[side_index], sequence_spans.total)

    def make_source(
        self,
        transform: Transform | None,
        row_lengths: np.ndarray,
        workers: int,
        get_description: Callable[[], str],
    ) -> tuple[StoredSource | ExampleSource, Columns]:
        """Returns the source that reads the pieces, and a sample of the examples that it reads.

        Args:
            transform: The function to apply to each piece, if any.
            row_lengths: `int[K, D]`, the row length of each shape.
            workers: The number of workers that run `transform`.
            get_description: Returns the `data` entry of a saved state.
        """
        example_ids = self.pieces.example_ids.astype(np.int32)
        schema = self.store.columns.schema
        get_spans = self.get_output_spans
        if transform is None:
            return StoredSource(self, get_spans, get_description, example_ids), self.columns
        fetcher = ExampleFetcher(self, transform, example_ids)
        recorded_sizes = self.pieces.lengths
        reader = SequenceReader(SideOptions(inherited=schema.field_specs, sides=self.sides))
        probe_indices = select_probe_indices(recorded_sizes * self.pieces.mask)
        schema, size_by_axis = fetcher.scan_examples(reader, probe_indices)
        transformed_sizes = np.array(list(size_by_axis.values()))
        growth = compute_max_growth(transformed_sizes, recorded_sizes[:, probe_indices])
        validator = BinSizeValidator(schema, recorded_sizes.T, list(row_lengths), growth)
        cached_reader = CachedReader(reader, schema)
        source = ExampleSource(
            fetcher, cached_reader, validator, get_spans, get_description, workers
        )
        probe_task = FetchTask(0, list(probe_indices), list(probe_indices))
        probes = cached_reader.read_iterable(fetcher.fetch_examples(probe_task), probe_task.ids)
        return source, copy_to_columns(probes)
