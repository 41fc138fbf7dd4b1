"""Output specs: declarative descriptions of the arrays of a batch.

A batch with an `OutputSpec` in place of each array describes all batches of that structure.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.dtypes import (
    INDEX_DTYPE,
    cast_with_rounding,
    get_device_range,
    is_wide_integer,
)
from jbatch._src.core.schema import Field, Schema
from jbatch._src.ingest.values import read_array
from jbatch._src.kernel.program import OutputKind, PaddingMode

Fill = Mapping[str, ArrayLike]


@dataclass(frozen=True)
class OutputSpec:
    """The description of one array of a batch.

    Attributes:
        kind: What the real rows contain.
        axis: The name of the axis that the rows are on.
        dtype: The array's dtype.
        shape: The shape of one row.
        field: The name of the field to read. For `OutputKind.SAMPLED`, the array's key.
        targets: The axis that the values index or count, or one axis per column. For
            `OutputKind.PAIRS`, the axis of the second node.
        padding_mode: What the padding rows contain.
        fill: The bytes of one padding row, for `PaddingMode.FILL`.
    """

    kind: OutputKind
    axis: str
    dtype: np.dtype = INDEX_DTYPE
    shape: tuple[int, ...] = ()
    field: str | None = None
    targets: tuple[str, ...] = ()
    padding_mode: PaddingMode = PaddingMode.ZERO
    fill: bytes = b""

    def with_fill(self, value: ArrayLike, name: str = "fill") -> OutputSpec:
        """Returns a copy that pads with `value`, a scalar or a row. Errors call it `name`."""
        fill = make_padding_row(value, self.dtype, self.shape, name).tobytes()
        padding_mode = PaddingMode.FILL if any(fill) else PaddingMode.ZERO
        return replace(self, padding_mode=padding_mode, fill=fill)


def make_padding_row(
    value: ArrayLike, dtype: np.dtype, shape: tuple[int, ...], name: str
) -> np.ndarray:
    """Returns `value`, a scalar or a row, as a row of `dtype` and `shape`.

    Raises:
        ValueError: If `value` does not fit `dtype` in JAX or does not broadcast to `shape`. The
            message calls it `name`.
    """
    row = cast_with_rounding(read_array(name, value), dtype)
    if row is not None and is_wide_integer(dtype):
        minimum, maximum = get_device_range(dtype)
        row = row if ((minimum <= row) & (row <= maximum)).all() else None
    if row is None:
        raise ValueError(f"{name} is {value!r}, which a field of {dtype} cannot hold in JAX.")
    try:
        return row if row.shape == shape else np.broadcast_to(row, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {row.shape}, but must be a scalar or a row of shape {shape}."
        ) from None


def make_ids_output(schema: Schema) -> OutputSpec:
    """Returns the output that contains each example's id, and -1 in padding rows."""
    return OutputSpec(
        OutputKind.ID, schema.axes[-1].name, padding_mode=PaddingMode.FILL, fill=b"\xff" * 4
    )


def make_presence_outputs(schema: Schema) -> dict[str, OutputSpec] | None:
    """Returns a per-example presence output for each optional field, or `None` without any."""
    example_axis = schema.axes[-1].name
    outputs = {
        field.name: OutputSpec(OutputKind.PRESENT, example_axis, np.dtype(bool), field=field.name)
        for field in schema.fields
        if field.optional
    }
    return outputs or None


def make_field_outputs(schema: Schema, fill: Fill | None = None) -> dict[str, OutputSpec]:
    """Returns the output of every field by name, padded with its value in `fill` or with zeros."""
    outputs = {field.name: _make_field_output(field) for field in schema.fields}
    if not isinstance(fill, Mapping | None):
        raise TypeError(
            f"fill must be a dict keyed by field name, such as {{{list(outputs)[-1]!r}: 0}}, "
            f"not {fill!r}."
        )
    for name, value in (fill or {}).items():
        field = schema.find_field(name, "fill=")
        if field.targets:
            raise ValueError(
                f"{field.name} contains indices, whose padding must point at padding rows. "
                "Remove it from fill=."
            )
        outputs[field.name] = outputs[field.name].with_fill(value, f"fill[{name!r}]")
    return outputs


def _make_field_output(field: Field) -> OutputSpec:
    kind = OutputKind.INDEX if field.targets else OutputKind.FIELD
    padding_mode = PaddingMode.SPREAD if field.targets else PaddingMode.ZERO
    targets = field.targets
    if field.second_axis:
        kind = OutputKind.PAIRS
        targets = (field.second_axis,)
    return OutputSpec(kind, field.axis, field.dtype, field.shape, field.name, targets, padding_mode)
