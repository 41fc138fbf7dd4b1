"""Windows for backpropagation through time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jbatch._src.core.ragged import compute_offsets
from jbatch._src.core.validation import check_integer
from jbatch._src.packing.plan import Plan

# At least this many final positions of a stream have an id each, so that windows can be split.
_SPLITTABLE_POSITIONS = 4096


class TextStreams(NamedTuple):
    """A text divided into contiguous streams, and each stream into windows.

    It is also the sampler of a `BPTTLoader`. A bin is one window of all streams.

    Attributes:
        token_count: The length of the text.
        window_length: The maximum number of input tokens in a window.
        stream_count: The number of streams.
        drop_last: Whether to drop the last tokens, so that all streams have equal length.
    """

    token_count: int
    window_length: int
    stream_count: int
    drop_last: bool

    def compute_lengths(self) -> np.ndarray:
        """Returns `int64[stream_count]`, the number of tokens in each stream."""
        quotient, remainder = divmod(self.token_count, self.stream_count)
        return quotient + (np.arange(self.stream_count) < (0 if self.drop_last else remainder))

    def _get_splittable_range(self) -> range:
        """Returns the input positions of the longest stream that have an id each."""
        input_count = max(int(self.compute_lengths()[0]) - 1, 0)
        window_count = max(input_count - _SPLITTABLE_POSITIONS, 0) // self.window_length
        return range(window_count * self.window_length, input_count)

    def epoch(self, epoch: int) -> Plan:
        """Returns a bin for each step. An id is the start of a range of positions in a stream."""
        splittable = self._get_splittable_range()
        head = Plan._from_bin_size(np.arange(0, splittable.start, self.window_length), 1)
        tail = Plan._from_bin_size(np.arange(splittable.start, splittable.stop), self.window_length)
        return Plan.concatenate([head, tail])

    def get_inference_plan(self) -> Plan:
        """Returns the plan that all epochs share."""
        return self.epoch(0)

    def compute_windows(self, bins: Plan, streams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts in the text and the lengths of the input windows, both `int64[K, L]`.

        Args:
            bins: `K` bins of the ids of `epoch`.
            streams: `int[L]`, the indices of the streams.
        """
        lengths = self.compute_lengths()
        is_full_window = bins.ids < self._get_splittable_range().start
        id_widths = np.where(is_full_window, self.window_length, 1)
        bin_widths = np.diff(compute_offsets(id_widths)[bins.offsets])
        positions = np.append(bins.ids, 0)[bins.offsets[:-1], None]
        counts = (lengths[streams] - 1 - positions).clip(0, bin_widths[:, None])
        stream_starts = lengths.cumsum() - lengths
        return np.where(counts > 0, stream_starts[streams] + positions, 0), counts


def compute_bptt_windows(
    n_token: int, length: int, stream_count: int, drop_last: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and lengths of all input windows, both `int64[steps, stream_count]`."""
    n_token = check_integer("n_token", n_token, 0, None)
    length = check_integer("length", length)
    stream_count = check_integer("batch_size", stream_count)
    streams = TextStreams(n_token, length, stream_count, drop_last)
    return streams.compute_windows(streams.epoch(0), np.arange(stream_count))


def iterate_window_slices(
    starts: np.ndarray, counts: np.ndarray, shift: int
) -> Iterator[list[slice]]:
    """Yields each step of `compute_bptt_windows` as slices, without the streams that have ended."""
    for step_starts, step_counts in zip(starts + shift, counts, strict=True):
        windows = zip(step_starts.tolist(), step_counts.tolist(), strict=True)
        yield [slice(start, start + count) for start, count in windows if count]


def bptt_slices(
    n_token: int, length: int, batch_size: int = 1, *, drop_last: bool = False, shift: int = 0
) -> list[list[slice]]:
    """Divides a text into `batch_size` contiguous streams, and returns each step's windows.

    Row `k` of each step continues row `k` of the previous step. The last step may have fewer
    and shorter rows.

    Args:
        n_token: The length of the text.
        length: The maximum length of a window.
        batch_size: The number of streams.
        drop_last: Whether to drop the last `n_token % batch_size` tokens, so that all
            streams have equal length.
        shift: 0 for the inputs, 1 for the targets.

    Examples:
        >>> jbatch.bptt_slices(7, 2, 2)
        [[slice(0, 2, None), slice(4, 6, None)], [slice(2, 3, None)]]
    """
    starts, counts = compute_bptt_windows(n_token, length, batch_size, drop_last)
    return list(iterate_window_slices(starts, counts, shift))
