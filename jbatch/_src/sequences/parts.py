"""Makes the source, sampler and layout of a `SequenceLoader`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.columns.columns import Columns
from jbatch._src.core.validation import Side, check_integer
from jbatch._src.gather.outputs import Fill
from jbatch._src.loader.protocols import RowSource, Sampler
from jbatch._src.loader.samplers import BinLimits, SamplerPart, describe_weights
from jbatch._src.loader.transform import Transform
from jbatch._src.sequences.concatenation import (
    ConcatenatedEpochs,
    ConcatenatedSource,
    PieceCodec,
    compute_max_pieces,
)
from jbatch._src.sequences.layout import SequenceLayout
from jbatch._src.sequences.legacy_padding import find_majority_ranges
from jbatch._src.sequences.lengths import Pieces, cut_sequences
from jbatch._src.sequences.planning import (
    RowPlan,
    RowSpec,
    compute_batch_sizes,
    count_max_repeats,
    plan_packed_rows,
    plan_padded_rows,
)
from jbatch._src.sequences.sources import PieceDataset
from jbatch._src.sequences.store import SequenceStore
from jbatch._src.sequences.tokenizer_padding import TokenizerPadding, TokenRanges


class SequenceParts(NamedTuple):
    """A loader's source, sampler and layout, and the pieces and rows that they were made for."""

    source: RowSource[Any]
    sampler: SamplerPart
    layout: SequenceLayout
    dataset: PieceDataset
    plan: RowPlan


@dataclass(frozen=True, kw_only=True)
class PartsFactory:
    """The validated arguments of a `SequenceLoader`, which describes those that are not listed.

    Attributes:
        store: The sequences.
        tokenizer_padding: The padding that `store` already has.
        row: The row lengths.
        order: The options that a state records.
        leading_shape: The leading dimensions that the placement adds to a batch.
        n_buckets: The maximum number of buckets, or `None` unless the layout is `"bucketed"`.
        padding: The padded end of each side.
        truncating: The truncated end of each side.
    """

    store: SequenceStore
    tokenizer_padding: TokenizerPadding
    row: RowSpec
    order: dict[str, Any]
    leading_shape: tuple[int, ...]
    batch_size: int | None
    tokens_per_batch: int | None
    n_buckets: int | None
    max_segments: int | None
    weights: ArrayLike | None
    epoch_size: int | None
    sampler: Sampler | None
    transform: Transform | None
    workers: int
    fill: Fill | None
    padding: tuple[Side, ...]
    truncating: tuple[Side, ...]

    def make_parts(self, ranges: TokenRanges | None = None) -> SequenceParts:
        """Returns the parts that read `ranges`, by default those of `tokenizer_padding`."""
        ranges = ranges or self.tokenizer_padding.ranges
        if self.order["layout"] == "concatenated":
            return self._make_concatenated_parts(ranges)
        row = self.row
        overlong = self.order["overlong"]
        max_lengths = row.lengths if overlong == "error" else row.capacity
        pieces = cut_sequences(ranges.lengths, max_lengths, overlong, self.truncating, row.sides)
        pieces = pieces.offset_starts(ranges.starts)
        dataset = PieceDataset(self.store, pieces, row.sides, self.tokenizer_padding.mask_fields)
        plan = self._plan_rows(dataset)
        sampler = self._make_sampler_part(plan)
        get_limits = partial(plan.make_bin_limits, row, dataset.axes, len(dataset))
        sampler = sampler.with_user_sampler(self.sampler, get_limits)
        source, sample = dataset.make_source(
            self.transform, plan.lengths, self.workers, ranges.compute_digest
        )
        layout = self._make_layout(dataset, sample, plan, sampler)
        return SequenceParts(source, sampler, layout, dataset, plan)

    def _make_concatenated_parts(self, ranges: TokenRanges) -> SequenceParts:
        count = len(self.store)
        pieces = Pieces(np.arange(count), ranges.starts, ranges.lengths, np.ones(count, bool))
        dataset = PieceDataset(self.store, pieces, (), self.tokenizer_padding.mask_fields)
        codec = PieceCodec(dataset, self.row.lengths.item())
        max_repeats = count_max_repeats(pieces, self._get_sampling_options(dataset))
        max_pieces = compute_max_pieces(ranges.lengths[0], codec.row_length, max_repeats)
        max_segments = max_pieces
        if self.max_segments is not None:
            max_segments = check_integer("max_segments", self.max_segments)
        plan = self._plan_rows(dataset)._replace(max_segments=max_segments)
        sampler = self._make_sampler_part(plan)
        sampler = sampler.with_user_sampler(self.sampler, partial(BinLimits.from_count, count, 1))
        # Otherwise the number of rows depends on the sequences that are sampled, or their order.
        has_constant_length = self.sampler is None and (
            not self.order["shuffle"]
            or (plan.sampler.epoch_size is None and max_segments >= max_pieces)
        )
        sampler = replace(
            sampler,
            sampler=ConcatenatedEpochs(sampler.sampler, codec, max_segments),
            has_constant_length=has_constant_length,
        )
        source = ConcatenatedSource(codec, ranges.compute_digest)
        layout = self._make_layout(dataset, dataset.columns, plan, sampler)
        return SequenceParts(source, sampler, layout, dataset, plan)

    def _make_sampler_part(self, plan: RowPlan) -> SamplerPart:
        lengths = list(map(self.row.to_length, plan.lengths))
        batch_sizes = compute_batch_sizes(plan.lengths, self.batch_size, self.tokens_per_batch)
        budget = {"lengths": lengths, "segments": plan.max_segments or 1}
        order = {**self.order, **describe_weights(plan.sampler.weights, plan.sampler.epoch_size)}
        return SamplerPart(plan.sampler, budget, order, batch_sizes)

    def _make_layout(
        self, dataset: PieceDataset, sample: Columns, plan: RowPlan, sampler: SamplerPart
    ) -> SequenceLayout:
        """Returns the layout for `dataset`. `sample` has some of its pieces, after a transform."""
        default_fill = self.tokenizer_padding.fill_values
        if self.transform is None:
            mask_fields = list(dataset.masked_counts)
        else:
            transformed_padding = TokenizerPadding.from_columns(sample)
            mask_fields = transformed_padding.mask_fields
            default_fill = default_fill | transformed_padding.fill_values
        return SequenceLayout.from_options(
            sample.schema,
            list(map(self.row.to_length, plan.lengths)),
            [(*self.leading_shape, row_count) for row_count in sampler.bins_per_batch],
            max_segments=plan.max_segments,
            padding=self.padding,
            fill=self.fill,
            default_fill=default_fill,
            mask_fields=mask_fields,
            is_scanned=self.transform is None,
        )

    def _get_sampling_options(self, dataset: PieceDataset) -> dict[str, Any]:
        options = {"shuffle": self.order["shuffle"], "seed": self.order["seed"]}
        return options | dataset.expand_weights(self.weights, self.epoch_size)

    def _plan_rows(self, dataset: PieceDataset) -> RowPlan:
        options = self._get_sampling_options(dataset)
        if self.order["layout"] == "packed":
            packing = self.order["packing"]
            return plan_packed_rows(dataset.pieces, self.row, self.max_segments, packing, options)
        return plan_padded_rows(dataset.pieces, self.row, self.n_buckets, options)

    def list_legacy_parts(self) -> list[Callable[[], SequenceParts]]:
        """Returns functions that make the parts of earlier releases, to finish a saved epoch."""
        if self.order["layout"] == "concatenated":
            return []
        factories = [self]
        if self.order["layout"] in ("padded", "bucketed"):
            # These layouts accepted and recorded `packing=`, which had no effect.
            packing = "tight" if self.order["packing"] == "in_order" else "in_order"
            factories.append(replace(self, order=self.order | {"packing": packing}))
        legacy_parts: list[Callable[[], SequenceParts]] = [
            factory.make_parts for factory in factories[1:]
        ]
        if self.tokenizer_padding.mask_fields:
            legacy_parts += [
                partial(factory._make_legacy_parts, find_ranges)
                for factory in factories
                for find_ranges in (find_majority_ranges, TokenRanges.create_untrimmed)
            ]
        return legacy_parts

    def _make_legacy_parts(self, find_ranges: Callable[[Columns], TokenRanges]) -> SequenceParts:
        ranges = find_ranges(self.store.columns)
        is_overlong = ranges.lengths > self.row.lengths[:, None]
        if self.order["overlong"] == "error" and is_overlong.any():
            return self.make_parts()  # That release raised, so it saved no state.
        return self.make_parts(ranges)
