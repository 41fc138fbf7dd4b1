"""torchnlp's samplers for backpropagation through time."""

from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from jbatch._src.core.validation import check_choice, check_integer
from jbatch._src.sequences.bptt_windows import compute_bptt_windows, iterate_window_slices


class BPTTBatchSampler(Sampler[Any]):
    """Yields window `t` of each of `batch_size` contiguous streams, as a list of slices.

    Args:
        data: The sequence to split. Only its length is used.
        bptt_length: The maximum window length.
        batch_size: The number of streams.
        drop_last: Whether to drop the last `len(data) % batch_size` elements.
        type_: `"source"`, or `"target"` for the same slices shifted by one.

    Examples:
        >>> from jbatch.torch import BPTTBatchSampler
        >>> list(BPTTBatchSampler(range(7), 2, 2, False, "target"))
        [[slice(1, 3, None), slice(5, 7, None)], [slice(3, 4, None)]]
    """

    def __init__(
        self, data: Sized, bptt_length: int, batch_size: int, drop_last: bool, type_: str = "source"
    ) -> None:
        if not isinstance(data, Sized):
            raise ValueError(f"data must have a length, got {data!r}.")
        self.data = data
        self.drop_last = drop_last
        self.bptt_length = check_integer("bptt_length", bptt_length)
        self.batch_size = check_integer("batch_size", batch_size)
        self.type = check_choice("type_", type_, "source", "target")

    def _compute_windows(self) -> tuple[Any, Any]:
        return compute_bptt_windows(
            len(self.data), self.bptt_length, self.batch_size, self.drop_last
        )

    def __iter__(self) -> Iterator[Any]:
        return iterate_window_slices(*self._compute_windows(), shift=int(self.type == "target"))

    def __len__(self) -> int:
        return len(self._compute_windows()[0])


class BPTTSampler(BPTTBatchSampler):
    """Yields the windows of one stream, each as a slice.

    Args:
        data: The sequence to split. Only its length is used.
        bptt_length: The maximum window length.
        type_: `"source"`, or `"target"` for the same slices shifted by one.

    Examples:
        >>> from jbatch.torch import BPTTSampler
        >>> list(BPTTSampler(range(6), 2))
        [slice(0, 2, None), slice(2, 4, None), slice(4, 5, None)]
    """

    def __init__(self, data: Sized, bptt_length: int, type_: str = "source") -> None:
        super().__init__(data, bptt_length, 1, False, type_)

    def __iter__(self) -> Iterator[Any]:
        return (window for (window,) in super().__iter__())
