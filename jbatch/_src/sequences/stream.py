"""The stream of sequences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast, get_args

import numpy as np

from jbatch._src.core.validation import (
    Overlong,
    Packing,
    check_choice,
    check_integer,
    check_packing,
)
from jbatch._src.formats.sequences import to_sequence_collection
from jbatch._src.gather.outputs import Fill
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.stream import Stream
from jbatch._src.loader.stream_source import check_not_table
from jbatch._src.sequences.batches import PackedBatch, SequenceBatch
from jbatch._src.sequences.options import (
    LayoutName,
    SideOption,
    check_concatenated_options,
    check_layout_options,
    resolve_ends,
    resolve_padding,
)
from jbatch._src.sequences.planning import Length, LengthOptions, RowSpec, compute_batch_sizes
from jbatch._src.sequences.store import SequenceStore, make_read_options
from jbatch._src.sequences.stream_parts import SequenceStreamParts


class SequenceStream[B = SequenceBatch | PackedBatch](Stream[B]):
    """Yields the batches of a `SequenceLoader` from an iterable, which may be endless.

    It holds one window of sequences at a time. Tight packing and buckets change the order within
    a window. The first window fixes the fields, their dtypes and their padding values.
    `batch.ids` are positions in the stream, modulo 2**31.

    Args:
        sequences: Any iterable of what `SequenceStore.from_sequences` reads, such as a generator,
            a Hugging Face `IterableDataset` or a Grain dataset or iterator.
        length: `T`, the tokens in a row, or a dict of them that names the sides. It is required
            unless `buckets` is given.
        batch_size: `B`, the rows on one device. The last batch is filled with masked rows.
        tokens_per_batch: Instead of `batch_size`, the token slots on one device.
        layout: `"padded"`, `"bucketed"`, `"packed"` or `"concatenated"`. See `SequenceLoader`.
        overlong: The policy for a sequence longer than a row: `"error"`, `"truncate"`, `"skip"`
            or, without sides, `"split"`.
        padding: The end at which a row of one sequence is padded. See `SequenceLoader`.
        truncating: `"post"` keeps the start of a sequence, `"pre"` its end. A dict has a choice
            for each side.
        buckets: The row lengths of `"bucketed"`, which requires them.
        max_segments: `S`, the maximum number of sequences in a row, and the width of `ids` and
            `globals`. The default is the row length. Reduce it if `globals` are large.
        lookahead: The number of sequences in a window, unless one step needs more.
        packing: For packed rows, `"tight"`, the default, or `"in_order"`.
        seed: A non-negative integer that selects among tight packings.
        template: A sequence that has every field. See `GraphStream`.
        fill: Padding values by dotted path. See `SequenceLoader`.
        sharding: The devices to transfer each batch to. See `GraphLoader`.
        per_host: Whether each host passes its own shard. See `GraphStream`. It cannot be combined
            with buckets.
        merge_device_axis: Whether arrays are `[devices * B, ...]`, not `[devices, B, ...]`.
        stack: The number of steps to stack on a leading axis, for `lax.scan`.
        prefetch: If not 0, a thread reads and packs the next window.
        axes: `"n_sequence"` for each key that holds one vector for the whole sequence.
        exclude_keys: The names of the fields to omit.
        optional: The fields that a sequence may be missing.

    Attributes:
        lengths: The row length of each shape: a number, or a dict by side.
        batch_sizes: The number of rows of each shape.
        max_segments: `S` if a row has several sequences, and otherwise `None`.
        skipped: The positions of the sequences skipped so far in the latest iteration.

    Examples:
        >>> texts = ([7] * count for count in [3, 3, 1, 1])
        >>> stream = jbatch.SequenceStream(texts, 4, batch_size=1, layout="packed")
        >>> [int(batch.mask.sum()) for batch in stream]
        [4, 4]
    """

    def __init__(
        self,
        sequences: Iterable[Any],
        length: Length | None = None,
        *,
        batch_size: int | None = None,
        tokens_per_batch: int | None = None,
        layout: LayoutName = "padded",
        overlong: Overlong = "error",
        padding: SideOption | None = None,
        truncating: SideOption = "post",
        buckets: Iterable[Length] | None = None,
        max_segments: int | None = None,
        lookahead: int = 8192,
        packing: Packing | None = None,
        seed: int = 0,
        template: Any = None,
        fill: Fill | None = None,
        sharding: Sharding = None,
        per_host: bool = False,
        merge_device_axis: bool = False,
        stack: int | None = None,
        prefetch: int = 0,
        axes: Mapping[str, str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
    ) -> None:
        check_not_table(sequences, "SequenceLoader", "SequenceStore")
        check_choice("layout", layout, *get_args(LayoutName))
        check_choice("overlong", overlong, *get_args(Overlong))
        check_layout_options(
            layout,
            max_segments=max_segments,
            packing=packing,
            overlong=overlong,
            truncating=truncating,
        )
        row = _read_row_lengths(sequences, length, buckets, layout, per_host)
        if layout == "concatenated":
            check_concatenated_options(row.sides, None)
        resolve_padding(padding, row.sides, layout, "pre")  # Raises before anything is read.
        if max_segments is not None:
            max_segments = check_integer("max_segments", max_segments)
        elif layout in ("packed", "concatenated"):
            max_segments = int(row.lengths.max())
        lengths = row.lengths[None] if row.buckets is None else row.buckets
        self.lengths = tuple(map(row.to_length, lengths))
        self.batch_sizes = compute_batch_sizes(lengths, batch_size, tokens_per_batch)
        self.max_segments = max_segments
        placement = make_placement(sharding, stack, merge_device_axis)
        parts = SequenceStreamParts(
            options=make_read_options(None, row.sides, axes, exclude_keys, optional),
            row=row,
            lengths=lengths,
            bins_per_batch=self.batch_sizes,
            leading_shape=placement.leading_shape,
            layout=layout,
            overlong=overlong,
            packing=check_packing(packing, True),
            padding=padding,
            truncating=resolve_ends("truncating", truncating, row.sides, "post"),
            max_segments=max_segments,
            fill=fill,
        )
        super().__init__(
            to_sequence_collection(sequences),
            cast(Any, parts),
            placement,
            lookahead=lookahead,
            seed=seed,
            template=template,
            sharding=sharding,
            per_host=per_host,
            prefetch=prefetch,
        )

    @property
    def cut_tokens(self) -> int:
        """The number of tokens that `"truncate"` has removed so far in the latest iteration."""
        return self._cut_count


def _read_row_lengths(
    sequences: object,
    length: Length | None,
    buckets: Iterable[Length] | None,
    layout: str,
    per_host: bool,
) -> RowSpec:
    """Returns the row lengths, which a stream cannot derive from its sequences."""
    options = LengthOptions.from_arguments(length, buckets, layout)
    if not options.buckets and (length is None or layout == "bucketed"):
        argument = "buckets=[128, 256, 512]" if layout == "bucketed" else "length=512"
        raise TypeError(
            f"A stream's sequences are not known in advance, so layout={layout!r} needs its row "
            f"lengths, as in {argument}."
        )
    if per_host and layout == "bucketed":
        raise ValueError(
            "With per_host=True, hosts would choose different buckets for one step. Use "
            "layout='packed' or 'padded'."
        )
    sides = options.sides or (sequences.sides if isinstance(sequences, SequenceStore) else ())
    return RowSpec.from_options(np.zeros((max(len(sides), 1), 0), int), sides, options, 0.0)
