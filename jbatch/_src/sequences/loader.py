"""The loader of sequences."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import jax
import numpy as np
from numpy.typing import ArrayLike

from jbatch._src.core.axes import SEQUENCES
from jbatch._src.core.validation import (
    Overlong,
    Packing,
    check_choice,
    check_integer,
    check_packing,
    check_seed,
)
from jbatch._src.gather.outputs import Fill
from jbatch._src.loader.loader import Loader
from jbatch._src.loader.placement import Sharding, make_placement
from jbatch._src.loader.protocols import Sampler
from jbatch._src.loader.report import Report, count_rows
from jbatch._src.loader.stream_source import check_not_streaming
from jbatch._src.loader.transform import Transform, TransformFunction
from jbatch._src.sampling.schedule import Schedule
from jbatch._src.sequences.batches import PackedBatch, SequenceBatch
from jbatch._src.sequences.counting import (
    SUPERVISED_UNITS,
    count_sequences,
    count_supervised_tokens,
    measure_pieces,
)
from jbatch._src.sequences.labels import find_unlabeled_examples
from jbatch._src.sequences.options import (
    LayoutName,
    SideOption,
    check_concatenated_options,
    check_layout_options,
    describe_ends,
    resolve_ends,
    resolve_padding,
)
from jbatch._src.sequences.parts import PartsFactory
from jbatch._src.sequences.planning import Length, LengthOptions, RowSpec
from jbatch._src.sequences.sources import get_sequence_lengths
from jbatch._src.sequences.store import SequenceStore
from jbatch._src.sequences.tokenizer_padding import TokenizerPadding

_DEFAULT_BUCKET_COUNT = 4


class SequenceLoader[B = SequenceBatch | PackedBatch](Loader[B]):
    """Yields fixed-shape batches of sequences, one epoch in each iteration.

    Examples may have several *sides*, such as source and target, each with its own length.
    A batch is then a dict with a batch for each side. An example has the same row and segment
    id in all of them, and each has the `ids` and the `globals`.

    A token whose `attention_mask` is zero is never real in `batch.mask`. Such tokens are stripped
    from both ends of a sequence, up to the first that has a label. The end that the tokenizer
    padded is then the default of `padding`.

    For `predict`, `per` is `"sequence"`, the default, or `"token"`, or `"token.<side>"`.

    The type parameter is the batch type, as in `SequenceLoader[PackedBatch]`, or
    `SequenceLoader[dict[str, SequenceBatch]]` for examples with sides.

    Args:
        source: A `SequenceStore`, or anything that `SequenceStore.from_sequences` reads. A
            streaming dataset needs a `SequenceStream`.
        length: `T`, the tokens in a row, or a dict of them that names the sides. The default
            is the longest sequence's.
        batch_size: `B`, the rows on one device. The last batch is filled with masked rows.
        tokens_per_batch: Instead of `batch_size`: each shape gets as many rows as fit in this
            many slots, counting all sides, so that buckets cost about the same per step.
        layout: `"padded"` and `"bucketed"` yield a `SequenceBatch`, with one sequence in each
            row; buckets give short sequences shorter rows. `"packed"` yields a `PackedBatch`. So
            does `"concatenated"`, which cuts a sequence wherever a row ends and continues it in the
            next row. It takes neither sides nor a transform.
        overlong: The policy for a sequence longer than a row: `"error"`, `"truncate"`, `"skip"`
            for the whole example, or, without sides, `"split"`.
        padding: `"pre"`, the default, pads on the left, and `"post"` on the right. Packed rows
            are always padded on the right. A dict has a choice for each side.
        truncating: `"post"` keeps the start of a sequence, `"pre"` its end. A dict has a choice
            for each side.
        n_buckets: The maximum number of shapes for `"bucketed"`. The default is 4.
        buckets: Instead of `n_buckets`, the row lengths, such as another loader's `lengths`.
            Each has the form of `length`, which is the last bucket if it is given.
        max_segments: `S`, the maximum number of sequences in a packed row, and the width of `ids`
            and `globals`. The default is the smallest value that never limits packing: the number
            of the shortest sequences that fill a row, counting repeats under weights. A row ends
            early if it has this many.
        shuffle: Whether each epoch has a new order, derived from `seed` and the epoch number.
        seed: The random seed, a non-negative integer.
        packing: For packed rows, `"tight"` or `"in_order"`. The default is tight when shuffling.
        weights: `float[G]`, the relative sampling frequency of each sequence. Each piece of a
            split sequence has the sequence's weight. See `GraphLoader`.
        epoch_size: The number of sequences sampled in an epoch. The default is `G`.
        sampler: A `jbatch.extend.Sampler` that chooses each epoch instead of `shuffle`, `weights`
            and `packing`. It returns example ids, which fill the rows in that order, or a bin of
            ids for each row. If it repeats short sequences, increase `max_segments`. It cannot be
            combined with `overlong="split"`.
        transform: A function applied to each sequence after truncation or splitting, in the form
            of `store[i]`. See `GraphLoader`.
        headroom: The fraction of a row that truncation, splitting and packing leave free.
        workers: The number of workers that run `transform`. See `GraphLoader`.
        fill: Padding values by dotted path, as in `{"tokens": 50257}`. By default, an integer
            field that holds -100 gets -100, and others get the tokenizer's padding or zeros.
            A name such as `"labels"` applies to that field of every side.
        sharding: The devices to transfer each batch to. See `GraphLoader`.
        merge_device_axis: Whether arrays are `[devices * B, ...]`, not `[devices, B, ...]`.
            `sharding` may then have any spec, which also applies to the axes after the first.
        stack: The number of steps to stack on a leading axis, for `lax.scan`.
        prefetch: The number of blocks of steps that a thread keeps ready, or 0 for no thread.
        axes: `"n_sequence"` for each key that holds one vector for the whole sequence.
        exclude_keys: The names of the fields to omit.
        optional: The fields that a sequence may be missing. See `GraphStore.from_graphs`.

    Attributes:
        lengths: The row length of each shape: a number, or a dict by side.
        batch_sizes: The number of rows of each shape.
        max_segments: `S` if rows are packed, and otherwise `None`.
        cut_tokens: The number of tokens that `"truncate"` removes from each epoch.
        skipped: `int64[S]`, the ids of the examples that `"skip"` omits.
        unlabeled: `int64[U]`, the ids of the examples in which `"truncate"` leaves only labels of
            -100. If no example keeps a label, the constructor raises.

    Examples:
        >>> loader = jbatch.SequenceLoader([[5, 6], [7]], 4, batch_size=1, layout="packed")
        >>> (batch,) = loader
        >>> batch.tokens.tolist(), batch.segment_ids.tolist(), batch.targets.tolist()
        ([[5, 6, 7, 0]], [[1, 1, 2, 0]], [[6, 0, 0, 0]])
        >>> pairs = [{"source": [1, 2], "target": [3]}, {"source": [4], "target": [5, 6]}]
        >>> lengths = {"source": 4, "target": 3}
        >>> (batch,) = jbatch.SequenceLoader(pairs, lengths, batch_size=1, layout="packed")
        >>> batch["source"].segment_ids.tolist(), batch["target"].segment_ids.tolist()
        ([[1, 1, 2, 0]], [[1, 2, 2]])
    """

    def __init__(
        self,
        source: Any,
        length: Length | None = None,
        *,
        batch_size: int | None = None,
        tokens_per_batch: int | None = None,
        layout: LayoutName = "padded",
        overlong: Overlong = "error",
        padding: SideOption | None = None,
        truncating: SideOption = "post",
        n_buckets: int | None = None,
        buckets: Iterable[Length] | None = None,
        max_segments: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        packing: Packing | None = None,
        weights: ArrayLike | None = None,
        epoch_size: int | None = None,
        sampler: Sampler | None = None,
        transform: TransformFunction | None = None,
        headroom: float = 0.0,
        workers: int = 0,
        fill: Fill | None = None,
        sharding: Sharding = None,
        merge_device_axis: bool = False,
        stack: int | None = None,
        prefetch: int = 0,
        axes: Mapping[str, str] | None = None,
        exclude_keys: Sequence[str] | None = None,
        optional: Sequence[str] | None = None,
    ) -> None:
        check_not_streaming(
            source, "SequenceLoader", "SequenceStream", "SequenceStore.from_sequences"
        )
        order: dict[str, Any] = {
            "layout": check_choice("layout", layout, *get_args(LayoutName)),
            "overlong": check_choice("overlong", overlong, "error", "truncate", "split", "skip"),
            "packing": check_packing(packing, shuffle),
            "shuffle": bool(shuffle),
            "seed": check_seed(seed),
        }
        check_layout_options(
            layout,
            n_buckets=n_buckets,
            max_segments=max_segments,
            packing=packing,
            overlong=overlong,
            truncating=truncating,
            headroom=headroom or None,
        )
        if n_buckets is not None and buckets is not None:
            raise ValueError("buckets= determines the number of buckets. Remove n_buckets=.")
        if layout == "bucketed" and n_buckets is None:
            n_buckets = _DEFAULT_BUCKET_COUNT
        if sampler is not None and overlong == "split":
            raise ValueError(
                "sampler= assigns whole sequences to rows, so overlong='split' cannot apply. Use "
                "overlong='truncate' or 'skip', or split the sequences before passing them."
            )
        placement = make_placement(sharding, stack, merge_device_axis)
        length_options = LengthOptions.from_arguments(length, buckets, layout)
        sides = length_options.sides or (source.sides if isinstance(source, SequenceStore) else ())
        store = SequenceStore.from_sequences(
            source, sides=sides, axes=axes, exclude_keys=exclude_keys, optional=optional
        )
        sizes = get_sequence_lengths(store)
        row = RowSpec.from_options(sizes, sides or store.sides, length_options, headroom)
        if layout == "concatenated":
            check_concatenated_options(row.sides, transform)
        truncated_ends = resolve_ends("truncating", truncating, row.sides, "post")
        order["truncating"] = describe_ends(truncated_ends)
        tokenizer_padding = TokenizerPadding.from_columns(store.columns)
        factory = PartsFactory(
            store=store,
            tokenizer_padding=tokenizer_padding,
            row=row,
            order=order,
            leading_shape=placement.leading_shape,
            batch_size=batch_size,
            tokens_per_batch=tokens_per_batch,
            n_buckets=n_buckets,
            max_segments=max_segments,
            weights=weights,
            epoch_size=epoch_size,
            sampler=sampler,
            transform=transform and Transform(transform, order["seed"]),
            workers=check_integer("workers", workers, 0),
            fill=fill,
            padding=resolve_padding(padding, row.sides, layout, tokenizer_padding.side),
            truncating=truncated_ends,
        )
        parts = factory.make_parts()
        legacy_parts = factory.list_legacy_parts()
        pieces = parts.dataset.pieces
        self._dataset = parts.dataset
        self._is_concatenated = layout == "concatenated"
        self._row_lengths = parts.plan.lengths
        self._sizes = tokenizer_padding.ranges.lengths
        self.cut_tokens = int(self._sizes.sum() - pieces.lengths.sum())
        self.skipped = pieces.example_ids[~pieces.mask]
        self.unlabeled = np.zeros(0, np.int64)
        if self.cut_tokens:
            self.unlabeled = find_unlabeled_examples(
                store.columns, parts.dataset.columns, tokenizer_padding.label_fields
            )
        self.lengths = tuple(map(row.to_length, parts.plan.lengths))
        self.batch_sizes = parts.sampler.bins_per_batch
        self.max_segments = parts.plan.max_segments
        super().__init__(
            parts.source, parts.sampler, parts.layout, placement, prefetch, "sequence", legacy_parts
        )

    def predict(self, fn: Callable[[B], Any], per: Any = None, *, missing: Any = None) -> Any:
        """Calls `fn` on every example once, and returns its outputs in dataset order, unpadded.

        See `jbatch.extend.Loader.predict`. If packed rows have as many sequence slots as tokens,
        `per` is required.
        """
        is_per_sequence = per is None or "sequence" in jax.tree.leaves(per)
        if is_per_sequence and self._is_concatenated:
            raise ValueError(
                "layout='concatenated' cuts sequences into pieces, which each have an output. Use "
                "per='token', or layout='packed'."
            )
        if is_per_sequence and len(self._dataset) > len(self._dataset.store):
            raise ValueError(
                "A split sequence has an output for each of its pieces. Use per='token', or "
                "overlong='truncate'."
            )
        if per is None and self.max_segments in self._row_lengths:
            raise ValueError(
                f"A row has {self.max_segments} sequence slots and as many tokens, so the shape "
                "of an output does not show which it has a row for. Pass per='sequence', or "
                f"per={self._dataset.axes[0].removeprefix('n_')!r}."
            )
        return super().predict(fn, per, missing=missing)

    def mean_rows(self, per: Hashable = None, *, epoch: int = 0) -> float:
        """Returns the mean number of real rows in a step of `epoch`, on all devices together.

        As the `denominator` of `nn.masked_mean`, it gives all rows of an epoch equal weight. With
        `stack=`, a step is one element of the stack.

        Args:
            per: What to count. `"sequence"`, the default, counts each piece of a split sequence,
                and `"token"` counts `batch.mask`. `"target"` counts `batch.loss_mask`, for a loss
                on the next token, and `"label"` the tokens that are supervised themselves; these
                two read the epoch. With sides, append the side, as in `"target.chosen"`.
            epoch: The epoch to count. Pass it if a `sampler=` makes the epochs differ.

        Examples:
            >>> examples = [{"ids": [5, 6, 7], "labels": [-100, -100, 7]}]
            >>> loader = jbatch.SequenceLoader(examples, batch_size=1)
            >>> loader.mean_rows("token"), loader.mean_rows("target")
            (3.0, 1.0)
        """
        suffixes = [f".{side}" for side in self._dataset.sides] or [""]
        choices = [unit + suffix for unit in ("token", *SUPERVISED_UNITS) for suffix in suffixes]
        if per is not None:
            check_choice("per", per, "sequence", *choices)
        if not isinstance(per, str) or per.partition(".")[0] not in SUPERVISED_UNITS:
            return super().mean_rows(per, epoch=epoch)
        step_count = self._count_unstacked_steps(epoch)
        token_count = count_supervised_tokens(self._pipeline, self._dataset.sides, per, epoch)
        return token_count / step_count

    def report(self) -> Report:
        """Returns the padding statistics of epoch 0. Its budgets are those of one row.

        With a transform, it reads that epoch to count the tokens that are real.

        Examples:
            >>> jbatch.SequenceLoader([[5, 6], [7]], 4, batch_size=2).report().fill
            {'n_token': 0.375, 'n_sequence': 1.0}
        """
        pipeline = self._pipeline
        epoch_plan = pipeline.get_plan(0)
        plan, piece_sizes = measure_pieces(pipeline.source, self._dataset, epoch_plan)
        schedule = Schedule(plan, pipeline.step_shapes, pipeline.get_initial_position(0).start)
        axes = [*self._dataset.axes, SEQUENCES.name]
        budgets = [
            dict(zip(axes, [*lengths, self.max_segments or 1], strict=True))
            for lengths in self._row_lengths.tolist()
        ]
        batch_sizes = ", ".join(map(str, self.batch_sizes))
        notes = [f"Cut tokens: {self.cut_tokens:,}."]
        if len(self.unlabeled):
            notes.append(f"Sequences whose labels are all cut: {len(self.unlabeled):,}.")
        report = Report._from_counts(
            count_rows(schedule, piece_sizes, budgets),
            sizes=dict(zip(self._dataset.axes, self._sizes, strict=True)),
            budgets=budgets,
            skipped=self.skipped,
            noun="sequence",
            notes=[*notes, f"Budgets are for one row. Rows in a batch: {batch_sizes}."],
        )
        return replace(report, drawn=count_sequences(pipeline.source, self._dataset, epoch_plan))
