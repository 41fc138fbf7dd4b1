"""The layout of rows of tokens. It depends on a schema and on options, but on no dataset."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jbatch._src.core.paths import convert_key_path, format_path, matches_path
from jbatch._src.core.schema import Field, Schema
from jbatch._src.core.validation import Side, check_choice
from jbatch._src.gather.address_table import GatherInput
from jbatch._src.gather.gatherer import BlockSpec, Gatherer
from jbatch._src.gather.outputs import Fill
from jbatch._src.loader.protocols import OutputMask
from jbatch._src.sequences.batches import SequenceBatch, get_attended_tokens
from jbatch._src.sequences.gatherers import make_sequence_gatherer
from jbatch._src.sequences.labels import IGNORE_INDEX, can_hold_labels
from jbatch._src.sequences.planning import Length


def get_side_index(per: object, sides: Sequence[str], unit: str = "token") -> int:
    """Returns the index of the side that `per` names: `unit`, or `"<unit>.<side>"` with sides."""
    choices = [f"{unit}.{side}" for side in sides] or [unit]
    return choices.index(check_choice("per", per, *choices, "sequence"))


@dataclass(frozen=True)
class SequenceLayout:
    """The `Layout` of a `SequenceBatch` or a `PackedBatch`, or of a dict of them by side.

    Attributes:
        gatherers: The gatherer of each shape.
        sides: The sorted names of the sides. Empty for plain sequences.
        has_masked_tokens: Whether the rows may hold tokens whose `attention_mask` is zero.
        has_recorded_sizes: Whether each example has the size that it was planned with.
        unscanned_names: The integer fields that are padded with zero by default, although they
            may hold -100 in an example that was not read in advance.
    """

    gatherers: Sequence[Gatherer[Any]]
    sides: tuple[str, ...]
    has_masked_tokens: bool
    has_recorded_sizes: bool
    unscanned_names: frozenset[str]

    @classmethod
    def from_options(
        cls,
        schema: Schema,
        lengths: Sequence[Length],
        leading_shapes: Sequence[tuple[int, ...]],
        *,
        max_segments: int | None,
        padding: Sequence[Side],
        fill: Fill | None,
        default_fill: Mapping[Field, np.ndarray],
        mask_fields: Sequence[Field] = (),
        is_scanned: bool = True,
    ) -> SequenceLayout:
        """Returns the layout of a loader or a stream.

        Args:
            schema: The schema of the examples.
            lengths: The row length of each shape.
            leading_shapes: The leading dimensions of each shape. The last is the number of rows.
            max_segments: The sequence slots in a packed row, or `None` for one sequence in a row.
            padding: For each side, the end at which a row of one sequence is padded.
            fill: The user's padding values, by dotted path.
            default_fill: The padding values of the fields that `fill` does not name.
            mask_fields: The `attention_mask` fields that may have zeros within a row.
            is_scanned: Whether all examples were read in advance, as they will be batched.
        """
        fill = _merge_fill(fill, default_fill, schema)
        gatherers = [
            make_sequence_gatherer(schema, length, shape, fill, padding, max_segments, mask_fields)
            for length, shape in zip(lengths, leading_shapes, strict=True)
        ]
        unscanned_names = frozenset(
            field.name
            for field in schema.fields
            if not is_scanned and can_hold_labels(field) and not _has_fill(fill, field)
        )
        sides = tuple(sorted(lengths[0])) if isinstance(lengths[0], Mapping) else ()
        return cls(gatherers, sides, bool(mask_fields), is_scanned, unscanned_names)

    def get_step_bytes(self, shape: int) -> int:
        return self.gatherers[shape].step_bytes

    def make_blocks(self, rows: GatherInput, shape: int, block_spec: BlockSpec) -> Iterator[Any]:
        blocks = self.gatherers[shape].gather_blocks(rows, block_spec)
        if self.has_masked_tokens or self.unscanned_names:
            return map(self._finish_block, blocks)
        return blocks

    def _finish_block(self, block: Any) -> Any:
        for side in self.sides or [None]:
            batch = block if side is None else block[side]
            if isinstance(batch, SequenceBatch):
                batch.mask[...] = get_attended_tokens(batch, batch.mask)
            if self.unscanned_names:
                self._check_no_labels(batch.tokens, ("tokens", side) if side else ("tokens",))
        return block

    def _check_no_labels(self, tokens: Any, prefix: tuple[str, ...]) -> None:
        for key_path, values in jax.tree.leaves_with_path(tokens):
            name = format_path(prefix + convert_key_path(key_path))
            if name in self.unscanned_names and values.min(initial=0) == IGNORE_INDEX:
                raise ValueError(
                    f"{name} holds {IGNORE_INDEX}, but is padded with 0 because the first "
                    f"sequences that were read had no {IGNORE_INDEX}. Pass "
                    f"fill={{{name!r}: {IGNORE_INDEX}}}."
                )

    def get_output_mask(self, batch: Any, per: Hashable) -> OutputMask:
        side_index = 0 if per == "sequence" else get_side_index(per, self.sides)
        batch = batch[self.sides[side_index]] if self.sides else batch
        if per == "sequence":
            return OutputMask(batch.sequence_mask)
        mask = batch.mask
        if self.has_recorded_sizes:
            return OutputMask(mask)
        # A transform may change the lengths, so count them in the batch. Padding slots get -1.
        if isinstance(batch, SequenceBatch):
            sizes = mask.sum(axis=-1)
        else:
            segment_ids = np.arange(1, batch.ids.shape[-1] + 1)[:, None]
            sizes = ((batch.segment_ids * mask)[..., None, :] == segment_ids).sum(axis=-1)
        return OutputMask(mask, (sizes + 1) * batch.sequence_mask - 1)


def _has_fill(fill: Fill | None, field: Field) -> bool:
    return any(matches_path(name, field.path) for name in fill or ())


def _merge_fill(
    fill: Fill | None, default_fill: Mapping[Field, np.ndarray], schema: Schema
) -> Fill | None:
    """Returns the user's `fill`, with `default_fill` for the other fields of `schema`."""
    if not isinstance(fill, Mapping | None):
        return fill  # The gatherer raises.
    return dict(fill or {}) | {
        field.name: value
        for field, value in default_fill.items()
        if schema.field_by_name.get(field.name) == field and not _has_fill(fill, field)
    }
