"""The gather: compiled loops over raw bytes that write every array of many batches.

`gather` checks that each bin fits, and that each index it offsets is within its example. Ids must
be valid, and the rows of each example must be within their arrays, which `Columns` guarantees.
benchmarks/graphs.py measures the optimisations.
"""

import numpy as np

from jbatch._src.kernel.compilation import CompiledFunction, compile_inline
from jbatch._src.kernel.intrinsics import as_pointer, copy_bytes, copy_indices, prefetch, set_bytes
from jbatch._src.kernel.program import ALIGNMENT, OutputKind, PaddingMode, SourceEncoding

# The prefetch distance in examples, and the maximum number of bytes to prefetch per example.
_PREFETCH_DISTANCE = 8
_MAX_PREFETCH_BYTES = 512
# A fill doubles its copy size up to about this limit, so that its source stays in the L1 cache.
_MAX_FILL_CHUNK_BYTES = 2048
# The number of per-example scratch arrays, excluding those for each axis and offset column.
_FIXED_SCRATCH_ARRAYS = 4
# The error codes of `gather`.
BIN_OVERFLOW = -1
INVALID_INDEX = -2


def make_scratch(
    axis_count: int, offset_column_count: int, example_count: int, bin_count: int
) -> np.ndarray:
    """Returns uninitialised `int64` scratch memory for one call of `gather`."""
    array_count = axis_count + max(offset_column_count, axis_count) + _FIXED_SCRATCH_ARRAYS
    array_length = example_count + _PREFETCH_DISTANCE
    return np.empty(array_count * array_length + axis_count * bin_count, np.int64)


@compile_inline
def _repeat_row(destination: int, byte_count: int, fill_address: int, row_bytes: int) -> None:
    """Fills `byte_count` bytes with copies of the row at `fill_address`, or zeros if that is 0."""
    if not fill_address:
        set_bytes(destination, 0, byte_count)
        return
    written = min(row_bytes, byte_count)
    copy_bytes(destination, fill_address, written)
    while written < byte_count:
        max_chunk_bytes = row_bytes * (_MAX_FILL_CHUNK_BYTES // row_bytes + 1)
        chunk_bytes = min(written, byte_count - written, max_chunk_bytes)
        copy_bytes(destination + written, destination, chunk_bytes)
        written += chunk_bytes


@compile_inline
def _spread_indices(
    destination: int, count: int, stride: int, first_row: int, row_count: int
) -> None:
    """Writes `count` int32s, `stride` items apart, that ascend evenly over `row_count` rows."""
    # 32.32 fixed-point arithmetic vectorises, whereas a division per index would not.
    value = first_row << 32
    increment = (row_count << 32) // count + 1
    last_row = np.int32(first_row + row_count - 1)
    output = as_pointer(destination, np.int32)
    for i in range(count):
        output[i * stride] = min(np.int32(value >> 32), last_row)
        value += increment


@compile_inline
def _write_padding(
    destination: int,
    byte_count: int,
    operation: np.record,
    fill_address: int,
    target_used: int,
    target_padding: int,
) -> None:
    """Writes the padding rows of one output for one bin.

    Args:
        destination: The address of the first padding row.
        byte_count: The size of the padding rows. Must be positive.
        operation: The output's `OPERATION`.
        fill_address: The address of the fill row, or 0 for zeros.
        target_used: The number of real rows on the target axis.
        target_padding: The number of padding rows on the target axis.
    """
    mode = operation.padding_mode
    if mode == PaddingMode.SPREAD or mode == PaddingMode.FIRST:
        row_count = target_padding if mode == PaddingMode.SPREAD else 1
        stride = operation.column_count
        column_address = destination + 4 * operation.column
        _spread_indices(column_address, byte_count // 4 // stride, stride, target_used, row_count)
    else:
        row_bytes = operation.row_items * operation.item_bytes
        _repeat_row(destination, byte_count, fill_address, row_bytes)
        if mode == PaddingMode.PADDING_COUNT:
            as_pointer(destination, np.int32)[0] = target_padding


@compile_inline
def _get_fill_address(operation: np.record, fill_rows_address: np.int64) -> int:
    """Returns the address of an operation's fill row, or 0 if it has none."""
    if operation.padding_mode != PaddingMode.FILL:
        return 0
    return fill_rows_address + operation.fill_offset


@compile_inline
def _widen_items(
    destination: int, item_bytes: int, source: int, stored_bytes: int, encoding: int, count: int
) -> None:
    """Converts `count` items from `stored_bytes` to `item_bytes` bytes each.

    Only the shifts of edges are optimised. Other fields need this only if their parts differ in
    dtype width.
    """
    if encoding == SourceEncoding.SIGNED and stored_bytes == 1 and item_bytes == 4:
        for i in range(count):
            as_pointer(destination, np.int32)[i] = as_pointer(source, np.int8)[i]
        return
    for i in range(count):
        if encoding == SourceEncoding.FLOAT32:
            as_pointer(destination, np.float64)[i] = as_pointer(source, np.float32)[i]
            continue
        if stored_bytes == 1:
            value = np.int64(as_pointer(source, np.uint8)[i])
        elif stored_bytes == 2:
            value = np.int64(as_pointer(source, np.uint16)[i])
        else:
            value = np.int64(as_pointer(source, np.uint32)[i])
        if encoding == SourceEncoding.SIGNED:  # Sign extension.
            value = value << (64 - 8 * stored_bytes) >> (64 - 8 * stored_bytes)
        if item_bytes == 8:
            as_pointer(destination, np.int64)[i] = value
        elif item_bytes == 4:
            as_pointer(destination, np.int32)[i] = value
        else:
            as_pointer(destination, np.int16)[i] = value


@CompiledFunction
def gather(
    ragged_buffer: np.ndarray,
    example_buffer: np.ndarray,
    scratch: np.ndarray,
    operations: np.ndarray,
    axes: np.ndarray,
    fill_rows: np.ndarray,
    bins_per_step: int,
    sources: np.ndarray,
    offset_columns: np.ndarray,
    part_indices: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    example_ids: np.ndarray,
    indices: np.ndarray,
    bin_offsets: np.ndarray,
    first_bin: int,
    bin_count: int,
) -> tuple[int, int]:
    """Writes `bin_count` consecutive bins of a plan into two buffers.

    Args:
        ragged_buffer: `uint8`, buffer 0, for the outputs on ragged axes. It has `ALIGNMENT` more
            bytes than the steps need.
        example_buffer: `uint8`, buffer 1, for the outputs on the example axis, with the same slack.
        scratch: The result of `make_scratch`. The caller owns it because numba would free a local
            array after its last use, while addresses into it are still live.
        operations: `OPERATION[O]`, in execution order.
        axes: `AXIS[A]`, with the example axis last.
        fill_rows: `uint8`, the concatenated fill rows.
        bins_per_step: The number of bins in a step.
        sources: `SOURCE[P, F]`, the address of each field in each part.
        offset_columns: `int64[F]`, each field's column in `starts`.
        part_indices: `int32[G]`, each example's part. If empty, there is a single part or one
            part per example.
        starts: `int64[G, C]`, each example's first rows in its part. If empty, all are 0.
        counts: `int32[G, A]`, each example's size on each axis.
        example_ids: `int32[G]`, the id to report for each example. If empty, its index.
        indices: `int64`, the example indices of all bins, concatenated.
        bin_offsets: `int64`, where each bin starts in `indices`, followed by the end.
        first_bin: The index of the first bin, which must start a step.
        bin_count: The number of bins to write.

    Returns:
        The byte offset of the first step in each buffer, `(BIN_OVERFLOW, -1)` if a bin does not
        fit, or `(INVALID_INDEX, j)` if example `indices[j]` has an index that is out of range.
    """
    axis_count = len(axes)
    offset_column_count = max(starts.shape[1], axis_count)
    begin = bin_offsets[first_bin]
    end = bin_offsets[first_bin + bin_count]
    bounds = as_pointer(np.int64(bin_offsets.ctypes.data) + 8 * first_bin, np.int64)
    ragged_offset = -np.int64(ragged_buffer.ctypes.data) & (ALIGNMENT - 1)
    example_offset = -np.int64(example_buffer.ctypes.data) & (ALIGNMENT - 1)

    # Each scratch array has one entry per example, plus slack for prefetching past the last one.
    # Its pointer is moved back by `begin` entries, so that it is indexed like `indices`.
    array_bytes = 8 * (end - begin + _PREFETCH_DISTANCE)
    scratch_address = np.int64(scratch.ctypes.data) - 8 * begin
    parts = as_pointer(scratch_address, np.int64)
    addresses = as_pointer(scratch_address + array_bytes, np.int64)
    encodings = as_pointer(scratch_address + 2 * array_bytes, np.int64)
    stored_widths = as_pointer(scratch_address + 3 * array_bytes, np.int64)
    sizes_address = scratch_address + _FIXED_SCRATCH_ARRAYS * array_bytes
    starts_address = sizes_address + axis_count * array_bytes
    used_rows = as_pointer(starts_address + offset_column_count * array_bytes + 8 * begin, np.int64)

    # Shuffled examples miss the cache in every table. One pass of independent loads lets those
    # misses overlap, and the loops below then read sequentially.
    for j in range(begin, end + _PREFETCH_DISTANCE):
        is_real = j < end
        example = indices[j] if is_real else 0
        if is_real and len(part_indices):
            parts[j] = part_indices[example]
        else:
            parts[j] = example * (len(sources) > 1)
        addresses[j] = 0
        for axis_index in range(axis_count):
            size = counts[example, axis_index] if is_real else 0
            as_pointer(sizes_address + axis_index * array_bytes, np.int64)[j] = size
        for column in range(offset_column_count):
            first_row = starts[example, column] if is_real and len(starts) else 0
            as_pointer(starts_address + column * array_bytes, np.int64)[j] = first_row
    for axis_index in range(axis_count):
        sizes = as_pointer(sizes_address + axis_index * array_bytes, np.int64)
        for bin_index in range(bin_count):
            total = 0
            for j in range(bounds[bin_index], bounds[bin_index + 1]):
                total += sizes[j]
            if total > axes[axis_index].length:
                return BIN_OVERFLOW, -1
            used_rows[axis_index * bin_count + bin_index] = total

    invalid_position = -1
    # One output at a time for all bins, so that each pass reads one field and writes one array.
    for operation in operations:
        kind = operation.kind
        row_items = operation.row_items
        item_bytes = operation.item_bytes
        row_bytes = row_items * item_bytes
        axis = axes[operation.axis]
        target = axes[operation.target]
        sizes = as_pointer(sizes_address + operation.axis * array_bytes, np.int64)
        target_sizes = as_pointer(sizes_address + operation.target * array_bytes, np.int64)
        fill_address = _get_fill_address(operation, np.int64(fill_rows.ctypes.data))
        if operation.field >= 0:
            offset_column = offset_columns[operation.field]
            first_rows = as_pointer(starts_address + offset_column * array_bytes, np.int64)
            example_rows = as_pointer(starts_address + (axis_count - 1) * array_bytes, np.int64)
            for j in range(begin, end):
                source = sources[parts[j], operation.field]
                addresses[j] = source.address + first_rows[j] * row_items * source.item_bytes
                encodings[j] = source.encoding
                stored_widths[j] = source.item_bytes
                presence = as_pointer(source.presence_address, np.uint8)
                if source.presence_address and not presence[example_rows[j]]:
                    encodings[j] = SourceEncoding.ABSENT.value

        step_address = operation.byte_offset
        if operation.buffer:
            step_address += np.int64(example_buffer.ctypes.data) + example_offset
        else:
            step_address += np.int64(ragged_buffer.ctypes.data) + ragged_offset
        index_in_step = 0
        for bin_index in range(bin_count):
            bin_address = step_address + index_in_step * operation.bin_bytes
            index_in_step += 1
            if index_in_step == bins_per_step:
                step_address += operation.step_bytes
                index_in_step = 0
            used = used_rows[operation.axis * bin_count + bin_index]
            target_used = used_rows[operation.target * bin_count + bin_index]
            padding_bytes = (axis.length - used) * row_bytes
            target_padding = target.length - target_used
            destination = bin_address + padding_bytes * axis.pads_first
            target_offset = target_padding * target.pads_first

            if kind == OutputKind.FIELD or kind == OutputKind.INDEX:
                for j in range(bounds[bin_index], bounds[bin_index + 1]):
                    count = sizes[j] * row_items
                    encoding = encodings[j]
                    stored_bytes = stored_widths[j]
                    # The hardware prefetcher cannot predict the address of a later example.
                    line = addresses[j + _PREFETCH_DISTANCE]
                    later_bytes = sizes[j + _PREFETCH_DISTANCE] * row_items * stored_bytes
                    prefetch_end = line + min(later_bytes, _MAX_PREFETCH_BYTES)
                    line &= -64
                    while line < prefetch_end:
                        prefetch(line)
                        line += 64
                    address = addresses[j]
                    if encoding == SourceEncoding.NATIVE:
                        copy_bytes(destination, address, count * item_bytes)
                    elif encoding == SourceEncoding.UNSIGNED and kind == OutputKind.INDEX:
                        required_size = copy_indices(
                            destination, address, count, stored_bytes, target_offset
                        )
                        if required_size > target_sizes[j]:
                            invalid_position = j
                    elif encoding == SourceEncoding.UNSIGNED and item_bytes == 4:
                        copy_indices(destination, address, count, stored_bytes, 0)
                    elif encoding == SourceEncoding.ABSENT:
                        _repeat_row(destination, count * item_bytes, fill_address, row_bytes)
                    else:
                        _widen_items(
                            destination, item_bytes, address, stored_bytes, encoding, count
                        )
                    target_offset += target_sizes[j]
                    destination += count * item_bytes
            elif kind == OutputKind.MASK:
                set_bytes(destination, 1, used)
            else:
                for j in range(bounds[bin_index], bounds[bin_index + 1]):
                    output = as_pointer(destination, np.int32)
                    if kind == OutputKind.COUNT:
                        output[0] = target_sizes[j]
                    elif kind == OutputKind.ID:
                        output[0] = example_ids[indices[j]] if len(example_ids) else indices[j]
                    elif kind == OutputKind.PRESENT:
                        as_pointer(destination, np.uint8)[0] = encodings[j] != SourceEncoding.ABSENT
                    elif kind == OutputKind.COLUMN:
                        item_count = sizes[j] * row_items
                        required_size = 0
                        for i in range(operation.column, item_count, operation.column_count):
                            required_size = max(required_size, np.int64(np.uint32(output[i])) + 1)
                            output[i] += target_offset
                        # `encodings` is still that of the operation that copied the field.
                        is_present = encodings[j] != SourceEncoding.ABSENT
                        if required_size > target_sizes[j] and is_present:
                            invalid_position = j
                        target_offset += target_sizes[j]
                    else:
                        segment_id = j - bounds[bin_index] + 1
                        first_value = np.int32(segment_id if kind == OutputKind.SEGMENT else 0)
                        increment = np.int32(kind == OutputKind.POSITION)
                        for i in range(sizes[j]):
                            output[i] = first_value + increment * np.int32(i)
                    destination += sizes[j] * row_bytes

            if padding_bytes:
                destination = bin_address if axis.pads_first else bin_address + used * row_bytes
                _write_padding(
                    destination, padding_bytes, operation, fill_address, target_used, target_padding
                )
    if invalid_position >= 0:
        return INVALID_INDEX, invalid_position
    return int(ragged_offset), int(example_offset)


@CompiledFunction
def pad_outputs(
    step_addresses: np.ndarray,
    operations: np.ndarray,
    axes: np.ndarray,
    fill_rows: np.ndarray,
    row_counts: np.ndarray,
) -> None:
    """Writes only the padding rows of one step, whose real rows the caller writes.

    Args:
        step_addresses: `int64`, the address of the step in each buffer.
        operations: `OPERATION[O]`, in execution order. None may be of kind `PAIRS`.
        axes: `AXIS[A]`. The padding must follow the real rows on all of them.
        fill_rows: `uint8`, the concatenated fill rows.
        row_counts: `int64[K, A]`, the real rows of each bin on each axis, at most its length.
    """
    for operation in operations:
        row_bytes = operation.row_items * operation.item_bytes
        fill_address = _get_fill_address(operation, np.int64(fill_rows.ctypes.data))
        output_address = step_addresses[operation.buffer] + operation.byte_offset
        for bin_index in range(len(row_counts)):
            used = row_counts[bin_index, operation.axis]
            target_used = row_counts[bin_index, operation.target]
            padding_bytes = (axes[operation.axis].length - used) * row_bytes
            target_padding = axes[operation.target].length - target_used
            if padding_bytes:
                destination = output_address + bin_index * operation.bin_bytes + used * row_bytes
                _write_padding(
                    destination, padding_bytes, operation, fill_address, target_used, target_padding
                )


@CompiledFunction
def gather_pairs(
    buffer_address: int,
    operations: np.ndarray,
    fill_rows: np.ndarray,
    bins_per_step: int,
    slot_count: int,
    max_nodes: int,
    sources: np.ndarray,
    offset_columns: np.ndarray,
    part_indices: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Writes `[slot_count, max_nodes, max_nodes]` rows for each bin and each field on node pairs.

    This is separate from `gather` so that batches without such fields pay nothing for it.

    Args:
        buffer_address: The address of the first step in the ragged buffer.
        operations: `OPERATION[O]`, all of kind `PAIRS`.
        fill_rows: `uint8`, the concatenated fill rows.
        bins_per_step: The number of bins in a step.
        slot_count: The maximum number of examples in a bin. Not checked.
        max_nodes: The maximum number of nodes in an example. Not checked.
        sources: `SOURCE[P, F]`, the address of each field in each part.
        offset_columns: `int64[F]`, each field's column in `starts`.
        part_indices: `int32[G]`, each example's part, or empty as for `gather`.
        starts: `int64[G, C]`, each example's first rows in its part. If empty, all are 0.
        counts: `int32[G, A]`, each example's size on each axis.
        indices: `int64`, the example indices of all bins, concatenated.
        bounds: `int64[K + 1]`, where each bin to write starts in `indices`, followed by the end.
    """
    for operation in operations:
        item_bytes = operation.item_bytes
        row_bytes = operation.row_items * item_bytes
        slot_bytes = max_nodes * max_nodes * row_bytes
        fill_address = _get_fill_address(operation, np.int64(fill_rows.ctypes.data))
        for bin_index in range(len(bounds) - 1):
            bin_address = buffer_address + operation.byte_offset
            bin_address += bin_index // bins_per_step * operation.step_bytes
            bin_address += bin_index % bins_per_step * operation.bin_bytes
            _repeat_row(bin_address, slot_count * slot_bytes, fill_address, row_bytes)
            for slot in range(bounds[bin_index + 1] - bounds[bin_index]):
                example = indices[bounds[bin_index] + slot]
                part = part_indices[example] if len(part_indices) else example * (len(sources) > 1)
                source = sources[part, operation.field]
                first_row = starts[example, offset_columns[operation.field]] if len(starts) else 0
                example_row = starts[example, counts.shape[1] - 1] if len(starts) else 0
                encoding = source.encoding
                stored_bytes = source.item_bytes
                if encoding == SourceEncoding.ABSENT:
                    continue
                presence = as_pointer(source.presence_address, np.uint8)
                if source.presence_address and not presence[example_row]:
                    continue
                address = source.address + first_row * operation.row_items * stored_bytes
                destination = bin_address + slot * slot_bytes
                count = counts[example, operation.target] * operation.row_items
                for _ in range(counts[example, operation.axis]):
                    if encoding == SourceEncoding.NATIVE:
                        copy_bytes(destination, address, count * stored_bytes)
                    elif encoding == SourceEncoding.UNSIGNED and item_bytes == 4:
                        copy_indices(destination, address, count, stored_bytes, 0)
                    else:
                        _widen_items(
                            destination, item_bytes, address, stored_bytes, encoding, count
                        )
                    address += count * stored_bytes
                    destination += max_nodes * row_bytes
