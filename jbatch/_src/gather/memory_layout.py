"""The memory layout of a batch: buffers, alignment, array views and padding operations.

A `MemoryLayout` does not write real rows. `Gatherer` copies them from examples, and the neighbour
loader samples them in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jbatch._src.core.validation import get_physical_memory_bytes
from jbatch._src.gather.memory_pool import allocate_block
from jbatch._src.gather.outputs import OutputSpec
from jbatch._src.kernel.gather import pad_outputs
from jbatch._src.kernel.program import ALIGNMENT, AXIS, OPERATION, OutputKind, PaddingMode
from jbatch._src.sampling.sizes import MAX_NODES


class _ArrayView(NamedTuple):
    """The position of one output within a step.

    Attributes:
        shape: The output's shape, including the leading dimensions.
        dtype: The output's dtype.
        buffer_index: The index of the buffer that contains it.
        byte_offset: Its offset within one step of that buffer.
        bin_bytes: The stride between consecutive bins.
        strides: The byte stride of each dimension of `shape`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    buffer_index: int
    byte_offset: int
    bin_bytes: int
    strides: tuple[int, ...]


class MemoryLayout[B]:
    """Assigns each output of a batch an aligned region in one of a few buffers.

    It is immutable, so any number of threads may use it at once.

    Args:
        batch: A batch with an `OutputSpec` in place of each array.
        lengths: The padded length of each axis, and `max_nodes` for dense batches.
        axis_names: The axes in the kernel's order, with the example axis last.
        field_names: The fields in the kernel's order.
        buffer_count: The number of buffers. A reference to an array keeps its whole buffer alive.
        get_buffer_index: Returns the index of an output's buffer.
        leading_shape: The leading dimensions of every array. A step has one bin per entry.
        pad_first: The axes whose padding precedes the real rows.
        squeeze: The axes of length 1 that get no dimension.
        align_bins: Whether each bin starts at an aligned address, which leaves gaps.

    Attributes:
        outputs: The leaves of `batch`.
        structure: The tree structure of `batch`.
        bins_per_step: The product of `leading_shape`.
        step_bytes: The size of one step in all buffers together.
        operations: `OPERATION[O]`, the kernel operations for all outputs, in execution order.
        axes: `AXIS[A]`, in the order of `axis_names`.
        fill_rows: `uint8`, the concatenated fill rows of the outputs.
    """

    def __init__(
        self,
        batch: B,
        lengths: Mapping[str, int],
        *,
        axis_names: Sequence[str],
        field_names: Sequence[str],
        buffer_count: int,
        get_buffer_index: Callable[[OutputSpec], int],
        leading_shape: tuple[int, ...] = (),
        pad_first: Collection[str] = (),
        squeeze: Collection[str] = (),
        align_bins: bool = False,
    ) -> None:
        self.outputs: list[OutputSpec]
        self.structure: Any
        self.outputs, self.structure = jax.tree.flatten(batch)
        self._leading_shape = leading_shape
        self.bins_per_step = math.prod(leading_shape)
        self._buffer_bytes = [0] * buffer_count
        self._views: list[_ArrayView] = []
        for output in self.outputs:
            bin_shape = _compute_bin_shape(output, lengths, axis_names[-1], squeeze)
            bin_bytes = math.prod(bin_shape) * output.dtype.itemsize
            if align_bins:
                bin_bytes = _align_size(bin_bytes)
            shape = leading_shape + bin_shape
            strides = _compute_strides(leading_shape, bin_bytes)
            strides += _compute_strides(bin_shape, output.dtype.itemsize)
            buffer_index = get_buffer_index(output)
            byte_offset = self._buffer_bytes[buffer_index]
            self._buffer_bytes[buffer_index] += _align_size(self.bins_per_step * bin_bytes)
            self._views.append(
                _ArrayView(shape, output.dtype, buffer_index, byte_offset, bin_bytes, strides)
            )
        self.step_bytes = sum(self._buffer_bytes)
        check_memory(self.step_bytes, "A batch of this shape")

        records = []
        fill_rows = b""
        for output, view in zip(self.outputs, self._views, strict=True):
            location = {
                "buffer": view.buffer_index,
                "byte_offset": view.byte_offset,
                "step_bytes": self._buffer_bytes[view.buffer_index],
                "bin_bytes": view.bin_bytes,
                "fill_offset": len(fill_rows),
            }
            for operation in _make_operations(output, axis_names, field_names):
                members = operation | location
                records.append(tuple(map(members.get, OPERATION.names or ())))
            fill_rows += output.fill
        self.operations = np.array(records, OPERATION)
        self.axes = np.array([(lengths[name], name in pad_first) for name in axis_names], AXIS)
        self.fill_rows = np.frombuffer(fill_rows, np.uint8).copy()

    def allocate_buffers(self, step_count: int) -> list[np.ndarray]:
        """Returns uninitialised `uint8` buffers for `step_count` steps, with alignment slack."""
        return [allocate_block(step_count * size + ALIGNMENT) for size in self._buffer_bytes]

    def view_step(self, buffers: Sequence[np.ndarray], offsets: Sequence[int]) -> list[np.ndarray]:
        """Returns an array for each output of the step that starts at `offsets` in `buffers`."""
        return [
            np.ndarray(shape, dtype, buffers[index], offsets[index] + byte_offset, strides)
            for shape, dtype, index, byte_offset, _, strides in self._views
        ]

    def view_block(
        self,
        buffers: Sequence[np.ndarray],
        offsets: Sequence[int],
        step_count: int,
        contiguous: bool = False,
    ) -> list[np.ndarray]:
        """Returns an array for each output, with an additional leading axis of steps.

        Args:
            buffers: The result of `allocate_buffers`.
            offsets: The byte offset of the first step in each buffer.
            step_count: The number of steps.
            contiguous: Whether the steps of each output are adjacent, as written by the
                operations from `make_contiguous_operations`.
        """
        arrays = []
        for shape, dtype, index, byte_offset, bin_bytes, strides in self._views:
            if contiguous:
                start = offsets[index] + byte_offset * step_count
                step_stride = self.bins_per_step * bin_bytes
            else:
                start = offsets[index] + byte_offset
                step_stride = self._buffer_bytes[index]
            block_shape = (step_count, *shape)
            block_strides = (step_stride, *strides)
            arrays.append(np.ndarray(block_shape, dtype, buffers[index], start, block_strides))
        return arrays

    def make_contiguous_operations(self, operations: np.ndarray, step_count: int) -> np.ndarray:
        """Returns a copy of `operations` that writes the steps of each output adjacently."""
        contiguous = operations.copy()
        # Each output gets one region as large as its regions in all the steps together.
        contiguous["byte_offset"] *= step_count
        contiguous["step_bytes"] = self.bins_per_step * contiguous["bin_bytes"]
        return contiguous

    def make_padded_block(self, write_bin: Callable[[int, list[np.ndarray]], Sequence[int]]) -> B:
        """Returns a block of one step whose real rows `write_bin` writes, and pads it.

        The layout must have no `pad_first` axis and no output on node pairs.

        Args:
            write_bin: Takes a bin's index and a contiguous array for each of `outputs`, writes
                the real rows at the start of each, and returns their number on each axis, in the
                order of `axis_names`.
        """
        buffers = self.allocate_buffers(1)
        addresses = np.array([buffer.ctypes.data for buffer in buffers], np.int64)
        offsets = -addresses % ALIGNMENT
        arrays = self.view_block(buffers, offsets.tolist(), 1)
        row_counts = np.empty((self.bins_per_step, len(self.axes)), np.int64)
        for bin_index, position in enumerate(np.ndindex(1, *self._leading_shape)):
            row_counts[bin_index] = write_bin(bin_index, [array[position] for array in arrays])
        assert (row_counts <= self.axes["length"]).all(), "A bin exceeds its budget."
        pad_outputs.call(
            addresses + offsets, self.operations, self.axes, self.fill_rows, row_counts
        )
        return self.structure.unflatten(arrays)


def check_memory(byte_count: int, description: str) -> None:
    """Raises `ValueError`, starting with `description`, if `byte_count` exceeds physical memory."""
    memory_bytes = get_physical_memory_bytes()
    if byte_count > memory_bytes:
        raise ValueError(
            f"{description} would take {byte_count / 1e9:,.0f} GB, but this machine has "
            f"{memory_bytes / 1e9:,.0f} GB of memory. Use a smaller budget, batch_size, length "
            "or stack."
        )


def _align_size(byte_count: int) -> int:
    return byte_count + -byte_count % ALIGNMENT


def _compute_strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    """Returns the C-order byte strides of `shape`."""
    return tuple([math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))])


def _compute_bin_shape(
    output: OutputSpec, lengths: Mapping[str, int], example_axis: str, squeeze: Collection[str]
) -> tuple[int, ...]:
    """Returns the shape of `output` for one bin."""
    if output.kind is not OutputKind.PAIRS:
        return output.shape if output.axis in squeeze else (lengths[output.axis], *output.shape)
    max_nodes = lengths.get(MAX_NODES)
    if not max_nodes:
        raise ValueError(
            f"{output.field} has a value per pair of nodes, so the budget must limit the nodes "
            f"per graph, as in Budget(budget, {MAX_NODES}=64)."
        )
    return (lengths[example_axis], max_nodes, max_nodes, *output.shape)


def _make_operations(
    output: OutputSpec, axis_names: Sequence[str], field_names: Sequence[str]
) -> list[dict[str, int]]:
    """Returns the `OPERATION` members for `output`, except those that locate it in memory.

    An output with one target axis per column needs a copy, then one operation per column.
    """
    row_items = math.prod(output.shape)
    if not row_items:
        return []
    targets = [axis_names.index(name) for name in output.targets or (output.axis,)]
    field_index = -1
    if output.field is not None and output.kind is not OutputKind.SAMPLED:
        field_index = field_names.index(output.field)
    operation = {
        "kind": output.kind,
        "padding_mode": output.padding_mode,
        "field": field_index,
        "axis": axis_names.index(output.axis),
        "target": targets[0],
        "row_items": row_items,
        "item_bytes": output.dtype.itemsize,
        "column": 0,
        "column_count": 1,
    }
    if len(targets) == 1:
        return [operation]
    operations = [operation | {"kind": OutputKind.FIELD, "padding_mode": PaddingMode.ZERO}]
    per_column = operation | {"kind": OutputKind.COLUMN, "field": -1, "column_count": len(targets)}
    for column, target in enumerate(targets):
        operations.append(per_column | {"column": column, "target": target})
    return operations
