"""Row copies that need no operation table, so that a shape used once has no setup cost."""

import numpy as np

from jbatch._src.kernel.compilation import CompiledFunction
from jbatch._src.kernel.intrinsics import as_pointer, copy_bytes, prefetch, set_bytes

# The approximate prefetch distance of `take_rows`, and the most that it prefetches of one row.
_PREFETCH_DISTANCE_BYTES = 4096
_MAX_PREFETCH_ROW_BYTES = 1024


@CompiledFunction
def copy_rows(
    values: np.ndarray,
    mask: np.ndarray,
    concatenated: np.ndarray,
    sources: np.ndarray,
    counts: np.ndarray,
    pads_first: bool,
    truncates_start: bool,
) -> None:
    """Copies each sequence into its own row of `values`, and marks its items in `mask`.

    Args:
        values: `uint8`, the bytes of a `[B, T, ...]` array that already contains the padding.
        mask: `bool[B, T]`, all `False`.
        concatenated: `uint8`, the concatenated sequences. Used only if `sources` is empty.
        sources: `SOURCE[B, 1]`, the address of each sequence, or empty.
        counts: `int32[B, A]`, with the sequence lengths in column 0.
        pads_first: Whether the padding precedes the items.
        truncates_start: Whether a sequence longer than `T` loses its start instead of its end.
    """
    row_length = mask.shape[1]
    item_bytes = len(values) // max(mask.size, 1)
    address = np.int64(concatenated.ctypes.data)
    for row in range(len(mask)):
        length = np.int64(counts[row, 0])
        if len(sources):
            address = sources[row, 0].address
        kept_count = min(length, row_length)
        skipped_count = (length - kept_count) * truncates_start
        first_item = row * row_length + (row_length - kept_count) * pads_first
        destination = np.int64(values.ctypes.data) + first_item * item_bytes
        copy_bytes(destination, address + skipped_count * item_bytes, kept_count * item_bytes)
        set_bytes(np.int64(mask.ctypes.data) + first_item, 1, kept_count)
        address += length * item_bytes


@CompiledFunction
def take_rows(destination: int, source: int, row_bytes: int, indices: np.ndarray) -> None:
    """Copies scattered rows of one array, with prefetching. See benchmarks/neighbors.py.

    Args:
        destination: The address to write `len(indices)` consecutive rows to.
        source: The address of the array's first row.
        row_bytes: The size of a row.
        indices: `int[K]`, the rows to copy. They are not bounds-checked.
    """
    distance = max(_PREFETCH_DISTANCE_BYTES // max(row_bytes, 64), 2)
    last = len(indices) - 1
    for i in range(len(indices)):
        later_row = source + indices[min(i + distance, last)] * row_bytes
        for line in range(later_row & -64, later_row + min(row_bytes, _MAX_PREFETCH_ROW_BYTES), 64):
            prefetch(line)
        if row_bytes == 4:
            as_pointer(destination, np.int32)[i] = as_pointer(source, np.int32)[indices[i]]
        else:
            copy_bytes(destination + i * row_bytes, source + indices[i] * row_bytes, row_bytes)
