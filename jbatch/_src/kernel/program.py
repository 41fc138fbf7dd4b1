"""The enums and struct dtypes that describe a gather, shared by Python and the compiled loops."""

import enum

import numpy as np

ALIGNMENT = 64


class OutputKind(enum.IntEnum):
    """What an output contains in the real rows of an example."""

    FIELD = enum.auto()  # The rows of a field.
    INDEX = enum.auto()  # Those rows as int32, plus the example's row offset on the target axis.
    COLUMN = enum.auto()  # That offset, added to one column of the previous operation's output.
    COUNT = enum.auto()  # The example's size on the target axis.
    ID = enum.auto()  # The example's id.
    SEGMENT = enum.auto()  # The example's 1-based index in its bin.
    POSITION = enum.auto()  # 0, 1, 2, ...
    MASK = enum.auto()  # True.
    PRESENT = enum.auto()  # Whether the example has a field.
    PAIRS = enum.auto()  # A field on node pairs, as a square matrix in the example's slot.
    SAMPLED = enum.auto()  # Values that a subgraph sampler writes. Not valid for `gather`.


class PaddingMode(enum.IntEnum):
    """What an output contains in its padding rows, and in the rows of an absent field."""

    ZERO = enum.auto()
    FILL = enum.auto()  # Copies of a fill row.
    SPREAD = enum.auto()  # Ascending indices, distributed over the target axis's padding rows.
    FIRST = enum.auto()  # The index of the target axis's first padding row.
    PADDING_COUNT = enum.auto()  # The number of padding rows on the target axis, followed by zeros.


class SourceEncoding(enum.IntEnum):
    """How a field's items are stored, relative to the dtype of its output."""

    ABSENT = 0  # Not stored. The value is 0 so that a zero-filled table is safe to read.
    NATIVE = enum.auto()  # With the output's dtype.
    UNSIGNED = enum.auto()  # As non-negative integers, possibly of another width.
    SIGNED = enum.auto()  # As narrower signed integers.
    FLOAT32 = enum.auto()  # As float32, for a float64 output.


def make_struct_dtype(*member_names: str) -> np.dtype:
    """Returns a structured dtype with an int64 member for each of `member_names`."""
    return np.dtype([(name, np.int64) for name in member_names], align=True)


OPERATION = make_struct_dtype(
    "kind",  # An `OutputKind`.
    "padding_mode",  # A `PaddingMode`.
    "field",  # The column of the `SOURCE` table to read, or -1.
    "axis",  # The index of the output's axis.
    "target",  # The index of the axis that it indexes or counts, or of a pair's second node.
    "row_items",  # The number of items in a row.
    "item_bytes",
    "column",  # For `OutputKind.COLUMN`: the column's index and the number of columns.
    "column_count",
    "buffer",  # The index of the buffer that contains the output.
    "byte_offset",  # The output's offset within one step of that buffer.
    "step_bytes",  # The stride between consecutive steps.
    "bin_bytes",  # The stride between consecutive bins of a step.
    "fill_offset",  # The byte offset of the output's fill row in the concatenated fill rows.
)
AXIS = make_struct_dtype(
    "length",  # The padded length.
    "pads_first",  # 1 if the padding precedes the real rows.
)
SOURCE = make_struct_dtype(
    "address",  # The address of a field's first row in one part.
    "encoding",  # A `SourceEncoding`.
    "item_bytes",
    "presence_address",  # The address of one presence byte per example, or 0 if all have the field.
)
