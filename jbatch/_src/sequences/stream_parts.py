"""The parts that read, plan and pad the windows of a `SequenceStream`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.columns.columns import Columns
from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.schema import Schema
from jbatch._src.core.validation import Overlong, Packing, Side
from jbatch._src.formats.sequences import SequenceReader
from jbatch._src.gather.address_table import AddressTable
from jbatch._src.gather.gatherer import copy_to_columns
from jbatch._src.gather.outputs import Fill
from jbatch._src.ingest.options import ReadOptions
from jbatch._src.loader.protocols import Json
from jbatch._src.loader.stream_windows import WindowPlan, WindowRequest
from jbatch._src.packing.first_fit_decreasing import FirstFitDecreasingPacker
from jbatch._src.packing.packer import Packer
from jbatch._src.packing.plan import Plan
from jbatch._src.sampling.schedule import StepShape
from jbatch._src.sampling.windows import plan_window
from jbatch._src.sequences.concatenation import plan_concatenated_rows
from jbatch._src.sequences.labels import IGNORE_INDEX, find_unlabeled_examples
from jbatch._src.sequences.layout import SequenceLayout
from jbatch._src.sequences.lengths import Pieces, assign_buckets, cut_sequences
from jbatch._src.sequences.options import LayoutName, SideOption, describe_ends, resolve_padding
from jbatch._src.sequences.planning import RowSpec
from jbatch._src.sequences.tokenizer_padding import TokenizerPadding, TokenRanges


class _WindowPadding(NamedTuple):
    """A first window's `TokenizerPadding`, with names in place of fields."""

    fill_values: dict[str, np.ndarray]
    mask_names: list[str]
    label_names: list[str]
    side: Side


@dataclass(frozen=True, kw_only=True)
class SequenceStreamParts:
    """The `StreamParts` of a `SequenceStream`, which describes the attributes that are not listed.

    Attributes:
        options: The options for reading sequences.
        row: The sides, and the length of the longest row.
        lengths: `int[K, D]`, the row length of each shape.
        bins_per_batch: The number of rows of each shape.
        leading_shape: The leading dimensions that the placement adds to a batch.
        truncating: The truncated end of each side.
    """

    options: ReadOptions
    row: RowSpec
    lengths: np.ndarray
    bins_per_batch: tuple[int, ...]
    leading_shape: tuple[int, ...]
    layout: LayoutName
    overlong: Overlong
    packing: Packing
    padding: SideOption | None
    truncating: tuple[Side, ...]
    max_segments: int | None
    fill: Fill | None

    def make_reader(self) -> SequenceReader:
        return SequenceReader(self.options)

    def describe(self) -> Json:
        return {
            "layout": self.layout,
            "lengths": list(map(self.row.to_length, self.lengths)),
            "batch_sizes": self.bins_per_batch,
            "max_segments": self.max_segments,
            "overlong": self.overlong,
            "truncating": describe_ends(self.truncating),
            "packing": self.packing,
        }

    def detect_padding(self, table: AddressTable) -> _WindowPadding:
        padding = TokenizerPadding.from_columns(copy_to_columns(table))
        return _WindowPadding(
            {field.name: value for field, value in padding.fill_values.items()},
            [field.name for field in padding.mask_fields],
            [field.name for field in padding.label_fields],
            padding.side,
        )

    def make_layout(self, schema: Schema, paddings: Sequence[_WindowPadding]) -> SequenceLayout:
        fill_values: dict[str, Any] = {}
        for padding in paddings:
            fill_values = padding.fill_values | fill_values
            fill_values |= dict.fromkeys(padding.label_names, np.array(IGNORE_INDEX))
        mask_names = {name for padding in paddings for name in padding.mask_names}
        side: Side = "post" if any(padding.side == "post" for padding in paddings) else "pre"
        return SequenceLayout.from_options(
            schema,
            list(map(self.row.to_length, self.lengths)),
            [(*self.leading_shape, row_count) for row_count in self.bins_per_batch],
            max_segments=self.max_segments,
            padding=resolve_padding(self.padding, self.row.sides, self.layout, side),
            fill=self.fill,
            default_fill={schema.field_by_name[name]: value for name, value in fill_values.items()},
            mask_fields=[field for field in schema.fields if field.name in mask_names],
            is_scanned=False,
        )

    def plan_window(self, request: WindowRequest) -> WindowPlan:
        columns = copy_to_columns(request.table)
        padding = TokenizerPadding.from_columns(columns)
        if self.layout == "concatenated":
            return self._plan_concatenation(request, columns, padding.ranges)
        return self._plan_pieces(request, columns, padding)

    def _plan_concatenation(
        self, request: WindowRequest, columns: Columns, ranges: TokenRanges
    ) -> WindowPlan:
        """Plans concatenated rows. `progress` is the yielded token count of the first sequence."""
        assert self.max_segments is not None
        offsets = np.zeros_like(ranges.lengths)
        offsets[0, 0] = request.progress.sum()
        (lengths,) = ranges.lengths - offsets
        pieces, plan = plan_concatenated_rows(lengths, self.lengths.item(), self.max_segments)
        pieces = pieces.offset_starts(offsets)
        if not request.is_last:
            plan = plan._slice_bins(0, _count_closed_rows(len(plan), request.step_shapes[0]))
        planned_count = len(plan.ids)
        return WindowPlan(
            AddressTable.from_columns(pieces.offset_starts(ranges.starts).slice_columns(columns)),
            pieces.example_ids,
            plan,
            carried_rows=np.unique(pieces.example_ids[planned_count:]),
            progress=pieces.starts[0, planned_count : planned_count + 1],
        )

    def _plan_pieces(
        self, request: WindowRequest, columns: Columns, padding: TokenizerPadding
    ) -> WindowPlan:
        """Plans whole pieces. `progress` has the indices of the pieces that were yielded."""
        ranges = padding.ranges
        row = self.row
        pieces = cut_sequences(
            ranges.lengths,
            row.lengths,
            self.overlong,
            self.truncating,
            row.sides,
            request.positions,
        ).offset_starts(ranges.starts)
        piece_columns = pieces.slice_columns(columns)
        is_pending = pieces.mask.copy()
        is_pending[request.progress] = False
        plan = self._plan_rows(request, pieces, is_pending.nonzero()[0])
        is_pending[plan.ids] = False
        is_carried = np.zeros(len(columns), bool)
        is_carried[pieces.example_ids[is_pending]] = True
        cut_count = 0
        if self.overlong == "truncate":
            cut_count = int((ranges.lengths - pieces.lengths)[:, plan.ids].sum())
        is_first = request.positions[-1] == len(columns) - 1
        if cut_count and is_first:
            # This raises if truncation leaves no label.
            find_unlabeled_examples(columns, piece_columns, padding.label_fields)
        return WindowPlan(
            AddressTable.from_columns(piece_columns),
            pieces.example_ids,
            plan,
            carried_rows=is_carried.nonzero()[0],
            skipped_rows=pieces.example_ids[~pieces.mask],
            progress=(~is_pending[is_carried[pieces.example_ids]]).nonzero()[0],
            cut_count=cut_count,
        )

    def _plan_rows(self, request: WindowRequest, pieces: Pieces, indices: np.ndarray) -> Plan:
        """Assigns to rows as many of the pieces at `indices` as fill whole steps."""
        sizes = pieces.lengths[:, indices]
        if self.max_segments is not None:
            return plan_window(
                sizes,
                self.row.lengths,
                self.max_segments,
                request.step_shapes[0],
                self.packing,
                request.is_last,
                request.rng,
                FirstFitDecreasingPacker if len(sizes) > 1 else Packer,
            ).relabel(indices)
        shapes = assign_buckets(sizes, self.lengths)
        is_planned = np.ones(len(indices), bool)
        for shape, step_shape in enumerate(() if request.is_last else request.step_shapes):
            (members,) = (shapes == shape).nonzero()
            is_planned[members[_count_closed_rows(len(members), step_shape) :]] = False
        ids = indices[is_planned]
        return Plan(ids, compute_offsets(np.ones_like(ids)), shapes[is_planned])


def _count_closed_rows(row_count: int, step_shape: StepShape) -> int:
    """Returns the rows of whole steps that leave one row for each batch of a last step."""
    closed_count = max(row_count - step_shape.batch_count, 0)
    return closed_count - closed_count % step_shape.bin_count
