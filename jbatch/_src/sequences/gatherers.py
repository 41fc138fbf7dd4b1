"""Describes the arrays of a batch of sequences to the gather kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from numpy.typing import ArrayLike

from jbatch._src.core.axes import SEQUENCES, TOKENS
from jbatch._src.core.paths import format_path, matches_path, resolve_path
from jbatch._src.core.schema import Field, Schema
from jbatch._src.core.validation import Side
from jbatch._src.formats.sequence_sides import make_side_axes
from jbatch._src.gather.gatherer import Gatherer
from jbatch._src.gather.outputs import (
    Fill,
    OutputSpec,
    make_field_outputs,
    make_ids_output,
    make_presence_outputs,
)
from jbatch._src.graphs.batch import BatchMetadata
from jbatch._src.kernel.program import OutputKind, PaddingMode
from jbatch._src.sequences.batches import TOKEN_MASK, Fills, PackedBatch, SequenceBatch


def _get_side_fields(schema: Schema, axis: str) -> list[Field]:
    """Returns the fields in one side's batch: those on `axis`, and those per example."""
    return [field for field in schema.fields if field.axis in (axis, SEQUENCES.name)]


def _expand_fill_to_sides(schema: Schema, fill: Fill) -> Fill:
    """Returns `fill` keyed by full paths. A name applies to each side that has such a field."""
    paths_by_side = [
        [field.path for field in _get_side_fields(schema, axis.name)] for axis in schema.axes[:-1]
    ]
    fill_by_path: dict[str, ArrayLike] = {}
    # A longer name may specify the side, so it comes later and takes precedence.
    for name in sorted(fill, key=len):
        full_names = [
            format_path(resolve_path(name, paths, "fill="))
            for paths in paths_by_side
            if any(matches_path(name, path) for path in paths)
        ]
        fill_by_path |= dict.fromkeys(full_names or [name], fill[name])
    return fill_by_path


def _make_batch_spec(
    schema: Schema,
    outputs: dict[str, OutputSpec],
    side: str | None,
    axis: str,
    is_packed: bool,
    mask_fields: Sequence[Field],
) -> SequenceBatch | PackedBatch:
    """Returns the batch of one side, with an `OutputSpec` for each array.

    Args:
        schema: The schema of the examples.
        outputs: The output of each field, by name.
        side: The name of the side, or `None` for examples without sides.
        axis: The name of that side's token axis.
        is_packed: Whether to return a `PackedBatch`.
        mask_fields: The `attention_mask` fields that may have zeros within a row.
    """
    fields = _get_side_fields(schema, axis)
    token_outputs, global_outputs = jax.tree.map(outputs.get, schema.tree)
    prefix_length = 1 if side is None else 2
    fill_rows = sorted(
        (field.path[prefix_length:], field.dtype, outputs[field.name].fill)
        for field in fields
        if field.axis == axis and outputs[field.name].padding_mode is PaddingMode.FILL
    )
    optional_names = {field.name for field in fields if field.optional}
    field_specs = [spec for spec in schema.field_specs if format_path(spec.path) in optional_names]
    presence_outputs = make_presence_outputs(schema) or {}
    presence = {name: spec for name, spec in presence_outputs.items() if name in optional_names}
    mask_paths = (field.path[prefix_length:] for field in mask_fields if field.axis == axis)
    fills = Fills(tuple(fill_rows), next(mask_paths, None))
    common_fields: dict[str, Any] = {
        "tokens": token_outputs if side is None else token_outputs[side],
        "globals": global_outputs,
        "ids": make_ids_output(schema),
        "fills": fills if fills != Fills(()) else None,
        "declared": BatchMetadata.from_field_specs(tuple(field_specs)),
        "presence": presence or None,
    }
    if not is_packed:
        return SequenceBatch(mask=replace(TOKEN_MASK, axis=axis), **common_fields)
    return PackedBatch(
        segment_ids=OutputSpec(OutputKind.SEGMENT, axis),
        positions=OutputSpec(OutputKind.POSITION, axis),
        **common_fields,
    )


def make_sequence_gatherer(
    schema: Schema,
    length: int | Mapping[str, int],
    leading_shape: tuple[int, ...],
    fill: Fill | None,
    padding: Sequence[Side],
    max_segments: int | None,
    mask_fields: Sequence[Field] = (),
) -> Gatherer[Any]:
    """Returns the gatherer of a batch, or of a dict of batches if `length` is a dict by side.

    Args:
        schema: The schema of the examples.
        length: The number of tokens in a row.
        leading_shape: The leading dimensions of each array. The last is the number of rows.
        fill: The padding value of each field, by dotted path.
        padding: For each side, whether a `SequenceBatch` is padded on the left (`"pre"`) or on
            the right (`"post"`).
        max_segments: The sequence slots in a row of a `PackedBatch`, or `None` for a
            `SequenceBatch`.
        mask_fields: The `attention_mask` fields that may have zeros within a row.
    """
    batch_spec: Any
    is_packed = max_segments is not None
    if isinstance(length, Mapping):
        axis_by_side = make_side_axes(length)
        if isinstance(fill, Mapping):
            fill = _expand_fill_to_sides(schema, fill)
        outputs = make_field_outputs(schema, fill)
        batch_spec = {
            side: _make_batch_spec(schema, outputs, side, axis, is_packed, mask_fields)
            for side, axis in axis_by_side.items()
        }
        length_by_axis = {axis: length[side] for side, axis in axis_by_side.items()}
    else:
        outputs = make_field_outputs(schema, fill)
        batch_spec = _make_batch_spec(schema, outputs, None, TOKENS.name, is_packed, mask_fields)
        length_by_axis = {TOKENS.name: length}
    left_padded_axes = [
        axis for axis, end in zip(length_by_axis, padding, strict=True) if end == "pre"
    ]
    return Gatherer(
        schema,
        batch_spec,
        length_by_axis | {SEQUENCES.name: max_segments or 1},
        leading_shape,
        pad_first=[] if is_packed else left_padded_axes,
        squeeze=[] if is_packed else [SEQUENCES.name],
    )
