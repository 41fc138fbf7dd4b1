"""The four parts of a loader, and the values that pass between them.

```text
sampler -> ReadRequest -> source -> rows -> layout -> blocks -> placement -> batches
```

A *block* is a batch with an additional leading axis of steps. Processing many steps in one call
amortises Python's overhead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.dtypes import Array
from jbatch._src.gather.gatherer import BlockSpec
from jbatch._src.packing.plan import Plan

Json = Mapping[str, object]


@runtime_checkable
class Sampler(Protocol):
    """Chooses the examples of each epoch and their order. Loaders take one as `sampler=`.

    The loader checks each plan against its budget, divides it among devices and hosts, and
    resumes within it. Epochs may differ in length, and may repeat or omit examples.

    With several batch shapes, as with buckets, each id of a flat order goes to the shape that fits
    it. The order is then kept within each shape, but not among shapes.

    Examples:
        >>> class Reversed:
        ...     def epoch(self, epoch):
        ...         return [2, 1, 0]
        >>> loader = jbatch.ItemLoader([10, 11, 12], batch_size=2, sampler=Reversed())
        >>> [batch.items[batch.mask].tolist() for batch in loader]
        [[12, 11], [10]]
    """

    def epoch(self, epoch: int) -> Plan | Iterable[int] | Iterable[ArrayLike]:
        """Returns the example ids of an epoch. It must be a pure function of `epoch`.

        Args:
            epoch: The epoch number, from 0.

        Returns:
            Either a flat sequence of ids, which the loader packs in that order, or bins: a `Plan`
            or a list of lists of ids. A bin is one device's batch of graphs, items or seeds, or
            one row of sequences.
        """


class ReadRequest(NamedTuple):
    """The bins of this process's devices, for whole steps of one shape.

    Attributes:
        epoch: The epoch number.
        shape: The index of the batch shape.
        bins: The example ids of each bin.
        plan_positions: `int64`, the position of each of `bins.ids` in the epoch's plan. It is the
            same on any number of devices, so it seeds the randomness of each example.
        bins_per_step: The number of bins in a step.
    """

    epoch: int
    shape: int
    bins: Plan
    plan_positions: np.ndarray
    bins_per_step: int


class OutputMask(NamedTuple):
    """The real rows of a model output.

    Attributes:
        mask: `True` for real rows. The output's shape starts with its shape.
        sizes: The row count of each example slot, and -1 for a padding slot. It is `None` if
            examples always have their recorded sizes.
    """

    mask: Array
    sizes: Array | None = None


class RowSource[R](Protocol):
    """Reads examples by index, as rows of type `R` for a layout.

    Attributes:
        is_materialized: Whether all examples are in arrays, so that many steps may be gathered
            at once.
        steps_per_read: If not, the number of steps that `read` yields at a time.
    """

    is_materialized: bool
    steps_per_read: int = 1

    def read(self, request: ReadRequest) -> Iterator[R]:
        """Yields the rows of the requested steps, a whole number of steps at a time."""

    def get_output_indices(
        self, bins: Plan, per: Hashable, sizes: np.ndarray | None
    ) -> tuple[np.ndarray, int]:
        """Returns the index in a prediction of each real row of `bins`, and its length.

        Args:
            bins: The example ids, in step order.
            per: What there is a row for.
            sizes: The row count of each of `bins.ids` in the batches, if the layout reports it.
        """

    def count_rows(self, bins: Plan, per: Hashable) -> int:
        """Returns the number of real rows in `bins`."""
        return len(self.get_output_indices(bins, per, None)[0])

    def describe(self) -> object:
        """Returns the `data` entry of a saved state."""

    def compute_fingerprint(self) -> str:
        """Returns a hash of a sample of the values, for hosts to compare."""


class Layout[R, B](Protocol):
    """Pads rows of type `R` to batches of type `B`, whose arrays have fixed shapes."""

    def get_step_bytes(self, shape: int) -> int:
        """Returns the size in bytes of this process's part of a step of `shape`."""

    def make_blocks(self, rows: R, shape: int, block_spec: BlockSpec, /) -> Iterator[B]:
        """Yields the steps of `rows` in blocks of at most `block_spec.steps` steps."""

    def get_output_mask(self, batch: B, per: Hashable) -> OutputMask:
        """Returns the real rows of an output for `batch` that has one row per `per`."""


class Delivery(NamedTuple):
    """How the steps of one shape are gathered and transferred.

    Attributes:
        block_spec: The size and memory order of a block.
        unstack: Takes a block, and returns its steps on their devices. It runs on the caller's
            thread, so that all hosts launch their computations in the same order.
    """

    block_spec: BlockSpec
    unstack: Callable[[Any], Iterator[Any]]


class Placement(Protocol):
    """Transfers blocks to the host or to the devices that run the step.

    Attributes:
        stack: The number of steps in each batch.
        devices: The number of shards in each step, on all hosts together.
        local_shards: The indices of the shards that this process gathers.
        leading_shape: The leading dimensions of the arrays that this process gathers for a step.
        prefers_aligned_shards: Whether transfers are faster if each shard's address is aligned.
    """

    stack: int
    devices: int
    local_shards: Sequence[int]
    leading_shape: tuple[int, ...]
    prefers_aligned_shards: bool

    def make_delivery(self, step_bytes: int, step_count: int) -> Delivery:
        """Returns the fastest delivery of `step_count` consecutive steps of `step_bytes` each."""

    def place_single_step[B](self, block: B) -> B:
        """Returns the only step of `block`. A host may call it without the others."""

    def check_shapes(self, blocks: Iterable[Any]) -> None:
        """Raises unless blocks like `blocks`, which it reads only if needed, can be placed."""

    def assert_hosts_match(self, get_config: Callable[[], Json]) -> None:
        """Raises on every host unless `get_config()` is equal on all of them."""
