"""Chooses the shapes of a `SequenceLoader`, and the sampler that fills them.

`D` is the number of sides, `K` of shapes, `G` of examples and `P` of pieces.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbatch._src.core.validation import Packing, check_integer
from jbatch._src.loader.samplers import BinLimits
from jbatch._src.loader.size_validation import add_headroom, check_headroom, subtract_headroom
from jbatch._src.packing.first_fit_decreasing import FirstFitDecreasingPacker
from jbatch._src.packing.packer import Packer
from jbatch._src.sampling.packed_epochs import PackedEpochs
from jbatch._src.sampling.regular_epochs import RegularEpochs
from jbatch._src.sampling.systematic import SystematicSampler
from jbatch._src.sequences.lengths import (
    Pieces,
    assign_buckets,
    choose_buckets,
    compute_max_segments,
)

Length = int | Mapping[str, int]


class LengthOptions(NamedTuple):
    """A loader's `length` and `buckets`. The list is empty if `buckets` was `None`."""

    length: Length | None
    buckets: list[Length]

    @classmethod
    def from_arguments(
        cls, length: Length | None, buckets: Iterable[Length] | None, layout: str
    ) -> LengthOptions:
        """Checks that `buckets` is `None`, or a non-empty list for the bucketed layout."""
        if buckets is None:
            return cls(length, [])
        if layout != "bucketed":
            raise ValueError(f"buckets= needs layout='bucketed', not {layout!r}.")
        if isinstance(buckets, Mapping) or not isinstance(buckets, Iterable):
            raise TypeError(f"buckets must be a list of lengths, not {buckets!r}. See n_buckets.")
        buckets = list(buckets)
        if not buckets:
            raise ValueError("buckets is empty. Pass at least one length.")
        return cls(length, buckets)

    @property
    def sides(self) -> tuple[str, ...]:
        """The sorted keys of the lengths, if they are dicts."""
        dicts = [length for length in (self.length, *self.buckets) if isinstance(length, Mapping)]
        return tuple(sorted(dicts[0])) if dicts else ()


class RowSpec(NamedTuple):
    """The validated row lengths.

    Attributes:
        sides: The sorted names of the sides. Empty for plain sequences.
        lengths: `int[D]`, the length of the longest row.
        headroom: The fraction of a row that planning leaves free.
        buckets: `int[K, D]`, the user's bucket lengths, of which the last is `lengths`.
    """

    sides: tuple[str, ...]
    lengths: np.ndarray
    headroom: float
    buckets: np.ndarray | None = None

    @classmethod
    def from_options(
        cls, sizes: np.ndarray, sides: tuple[str, ...], options: LengthOptions, headroom: float
    ) -> RowSpec:
        """Returns the lengths of `options`. The default holds any of the `int[D, G]` `sizes`."""
        headroom = check_headroom(headroom)
        length = None if options.length is None else _read_length("length", options.length, sides)
        if not options.buckets:
            default_length = add_headroom(sizes.max(axis=1, initial=1), headroom)
            return cls(sides, default_length if length is None else np.array(length), headroom)
        lengths = [_read_length("a bucket's length", bucket, sides) for bucket in options.buckets]
        if length is not None:
            lengths.append(length)
        buckets = np.unique(lengths, axis=0)
        if (np.diff(buckets, axis=0) < 0).any() or length not in (None, buckets[-1].tolist()):
            raise ValueError(
                f"Each of buckets={options.buckets} must hold the previous bucket on every side, "
                f"and length={options.length}, if given, must hold them all."
            )
        return cls(sides, buckets[-1], headroom, buckets)

    @property
    def capacity(self) -> np.ndarray:
        """`int[D]`, `lengths` without the headroom."""
        return subtract_headroom(self.lengths, self.headroom)

    def to_length(self, lengths: np.ndarray) -> Length:
        """Converts `int[D]` lengths to a number, or to a dict by side."""
        if not self.sides:
            return lengths.item()
        return dict(zip(self.sides, lengths.tolist(), strict=True))


def _read_length(name: str, length: Length, sides: Sequence[str]) -> list[int]:
    if not isinstance(length, Mapping):
        return [check_integer(name, length)] * max(len(sides), 1)
    if not length or length.keys() != set(sides):
        raise ValueError(f"{name} is {length}, but needs a number for each side of {list(sides)}.")
    return [check_integer(f"{name} of {side}", length[side]) for side in sides]


class RowPlan(NamedTuple):
    """The assignment of pieces to rows.

    Attributes:
        sampler: Plans the epochs, with a bin for each row.
        lengths: `int[K, D]`, the row length of each shape.
        max_segments: The maximum number of sequences in a row, or `None` if rows are not packed.
        shapes: `int[P]`, the shape of each piece, or -1 if it is skipped. `None` means all 0.
        sizes: `int[D, P]`, the tokens that each piece occupies in a packed row. Otherwise `None`.
    """

    sampler: PackedEpochs | RegularEpochs
    lengths: np.ndarray
    max_segments: int | None
    shapes: np.ndarray | None
    sizes: np.ndarray | None = None

    def make_bin_limits(self, row: RowSpec, axes: Sequence[str], piece_count: int) -> BinLimits:
        """Returns what fits in a row, for a user's sampler. `axes` names each side's token axis."""
        if self.sizes is not None and self.max_segments is not None:
            capacities = row.capacity[None]
            return BinLimits(axes, self.sizes, capacities, [self.max_segments], self.shapes)
        shape_count = len(self.lengths)
        sizes = np.zeros((0, piece_count), int)
        return BinLimits((), sizes, np.zeros((shape_count, 0), int), [1] * shape_count, self.shapes)


def _assign_single_shape(pieces: Pieces) -> np.ndarray | None:
    """Returns `int[P]`, 0 for each piece and -1 if it is skipped; or `None` if none is skipped."""
    return None if pieces.mask.all() else np.where(pieces.mask, 0, -1)


def plan_packed_rows(
    pieces: Pieces,
    row: RowSpec,
    max_segments: int | None,
    packing: Packing,
    sampling_options: dict[str, Any],
) -> RowPlan:
    """Returns the plan of packed rows.

    Args:
        pieces: The token ranges to pack.
        row: The row length.
        max_segments: The maximum number of pieces in a row. The default never limits packing.
        packing: `"tight"` or `"in_order"`.
        sampling_options: `shuffle`, `seed`, and `weights` and `epoch_size` in terms of pieces.
    """
    sizes = np.minimum(pieces.lengths, row.capacity[:, None])
    shapes = _assign_single_shape(pieces)
    if max_segments is None:
        max_repeats = count_max_repeats(pieces, sampling_options)
        max_segments = compute_max_segments(sizes, row.capacity, max_repeats)
    max_segments = check_integer("max_segments", max_segments)
    sampler = PackedEpochs(
        sizes,
        row.capacity,
        max_segments,
        packing=packing,
        shapes=shapes,
        packer=FirstFitDecreasingPacker if len(sizes) > 1 else Packer,
        **sampling_options,
    )
    return RowPlan(sampler, row.lengths[None], max_segments, shapes, sizes)


def count_max_repeats(pieces: Pieces, sampling_options: dict[str, Any]) -> np.ndarray:
    """Returns `int[P]`, the maximum occurrences of each piece in an epoch or in `predict`."""
    weights = sampling_options["weights"]
    epoch_size = sampling_options["epoch_size"]
    if weights is None and epoch_size is None:
        return pieces.mask
    count = len(pieces.mask)
    sampler = SystematicSampler(count, weights, epoch_size, groups=_assign_single_shape(pieces))
    (allocation,) = sampler.allocations
    max_repeats = np.bincount(
        np.append(allocation.certain_ids, allocation.candidate_ids), minlength=count
    )
    return np.maximum(max_repeats, pieces.mask)


def plan_padded_rows(
    pieces: Pieces, row: RowSpec, n_buckets: int | None, sampling_options: dict[str, Any]
) -> RowPlan:
    """Returns the plan of rows that hold one piece each.

    Args:
        pieces: The token ranges to pad.
        row: The row lengths.
        n_buckets: The maximum number of buckets unless `row` has them, or `None` for one shape.
        sampling_options: `shuffle`, `seed`, and `weights` and `epoch_size` in terms of pieces.
    """
    lengths = row.lengths[None]
    shapes = _assign_single_shape(pieces)
    if n_buckets is not None:
        sizes = np.minimum(pieces.lengths, row.capacity[:, None])
        required_lengths = np.minimum(add_headroom(sizes, row.headroom), row.lengths[:, None])
        if row.buckets is None:
            n_buckets = check_integer("n_buckets", n_buckets)
            lengths = choose_buckets(required_lengths[:, pieces.mask], row.lengths, n_buckets)
        else:
            lengths = row.buckets
        shapes = np.where(pieces.mask, assign_buckets(required_lengths, lengths), -1)
    sampler = RegularEpochs(len(pieces.mask), 1, shapes=shapes, **sampling_options)
    return RowPlan(sampler, lengths, None, shapes)


def compute_batch_sizes(
    lengths: np.ndarray, batch_size: int | None, tokens_per_batch: int | None
) -> tuple[int, ...]:
    """Returns the number of rows in a batch of each shape, for `int[K, D]` row `lengths`."""
    if (batch_size is None) == (tokens_per_batch is None):
        raise TypeError("Pass either batch_size or tokens_per_batch.")
    if tokens_per_batch is None:
        return (check_integer("batch_size", batch_size),) * len(lengths)
    row_slots = lengths.sum(axis=1)
    tokens_per_batch = check_integer("tokens_per_batch", tokens_per_batch)
    if tokens_per_batch < row_slots.max():
        raise ValueError(
            f"tokens_per_batch={tokens_per_batch} does not hold one row of {row_slots.max()} "
            "tokens. Increase it, or pass a shorter length."
        )
    return tuple((tokens_per_batch // row_slots).tolist())
