"""The batch types for sequences, with `B` rows of `T` tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jbatch._src.core.axes import SEQUENCES, TOKENS
from jbatch._src.core.dtypes import Array
from jbatch._src.core.export import export_named_tuple, export_pytree_node
from jbatch._src.core.paths import Path, convert_key_path, format_path
from jbatch._src.gather.outputs import OutputSpec
from jbatch._src.graphs.batch import BatchMetadata, get_array_namespace
from jbatch._src.kernel.program import OutputKind
from jbatch._src.sequences.labels import IGNORE_INDEX
from jbatch._src.sequences.token_sharding import call_on_sharded_tokens

TOKEN_MASK = OutputSpec(OutputKind.MASK, TOKENS.name, np.dtype(bool))
# The token fields in which Hugging Face's chat templates and TRL mark unsupervised tokens with 0.
_SUPERVISION_MASKS = ("assistant_masks", "completion_mask")


@export_pytree_node
@jax.tree_util.register_static
@dataclass(frozen=True)
class Fills:
    """The non-zero padding values of a batch, as a static pytree node.

    Attributes:
        rows: For each field with such a value, its path within `tokens`, its dtype and the bytes
            of one padding token.
        mask_path: The path within `tokens` of a tokenizer's `attention_mask` that may have zeros
            within a sequence, or `None`.
    """

    rows: tuple[tuple[Path, np.dtype, bytes], ...]
    mask_path: Path | None = None

    def get_fill_value(self, path: Path, values: Array, leading_ndim: int) -> np.ndarray:
        """Returns the padding value of a field.

        Args:
            path: The field's path within `tokens`.
            values: The field's array, which gives the dtype and shape of the result.
            leading_ndim: The number of its axes up to and including the token axis.
        """
        for field_path, dtype, row_bytes in self.rows:
            if field_path == path:
                row = np.frombuffer(row_bytes, dtype).astype(values.dtype)
                return row.reshape(values.shape[leading_ndim:])
        return np.zeros((), values.dtype)


def _get_presence(batch: "SequenceBatch | PackedBatch", field: str) -> tuple[Array, bool]:
    """Returns which sequences have an optional field, and whether it has a row per token."""
    field_spec = (batch.declared or BatchMetadata(())).find_optional_field(field)
    presence = batch.presence or {}
    return presence[format_path(field_spec.path)], field_spec.axis != SEQUENCES.name


def _get_token_fields(batch: "SequenceBatch | PackedBatch") -> dict[Path, Array]:
    """Returns the arrays of `batch.tokens` by path."""
    leaves = jax.tree.leaves_with_path(batch.tokens)
    return {convert_key_path(key_path): values for key_path, values in leaves}


def get_attended_tokens(batch: "SequenceBatch | PackedBatch", is_occupied: Array) -> Array:
    """Returns `bool[B, T]` `is_occupied`, without the tokens whose `attention_mask` is zero."""
    path = batch.fills and batch.fills.mask_path
    if not path:
        return is_occupied
    return is_occupied & ~_mark_stored_zeros(batch, path)


def _mark_stored_zeros(batch: "SequenceBatch | PackedBatch", path: Path) -> Array:
    """Returns `bool[B, T]`, `True` where the token field at `path` is zero and not missing."""
    is_masked = _get_token_fields(batch)[path] == 0
    for name, is_present in (batch.presence or {}).items():
        if name.startswith("tokens.") and name.endswith(f".{format_path(path)}"):
            is_masked &= _expand_to_tokens(batch, is_present)
    return is_masked


def _expand_to_tokens(batch: "SequenceBatch | PackedBatch", values: Array) -> Array:
    """Returns each token's entry of `values`, which has one for each sequence slot."""
    if isinstance(batch, SequenceBatch):
        return values[..., None]
    return call_on_sharded_tokens(_take_slots, batch.segment_ids, values, batch.segment_ids)


def _take_slots(values: Array, segment_ids: Array) -> Array:
    """Returns `[B, T]`, the entry of `[B, S]` `values` for each of `int32[B, T]` `segment_ids`."""
    slots = segment_ids - (segment_ids > 0)
    return get_array_namespace(values).take_along_axis(values, slots, axis=-1)


def _mark_labels(batch: "SequenceBatch | PackedBatch") -> Array | None:
    """Returns `bool[B, T]`, `True` where a field that is padded with -100 has another value.

    Returns `None` if there is no such field.
    """
    is_labeled = None
    ndim = batch.ids.ndim + isinstance(batch, SequenceBatch)
    fills = batch.fills or Fills(())
    for path, values in _get_token_fields(batch).items():
        fill_value = fills.get_fill_value(path, values, ndim)
        if values.dtype.kind == "i" and (fill_value == IGNORE_INDEX).all():
            has_label = (values != IGNORE_INDEX).any(axis=tuple(range(ndim, values.ndim)))
            is_labeled = has_label if is_labeled is None else is_labeled | has_label
    return is_labeled


def mark_supervised_tokens(batch: "SequenceBatch | PackedBatch") -> Array:
    """Returns `bool[B, T]`, `True` for tokens that no label or supervision mask excludes."""
    is_supervised = _mark_labels_or_real_tokens(batch)
    for path, values in _get_token_fields(batch).items():
        if path and path[-1] in _SUPERVISION_MASKS and values.ndim == is_supervised.ndim:
            is_supervised = is_supervised & ~_mark_stored_zeros(batch, path)
    return is_supervised


def _mark_labels_or_real_tokens(batch: "SequenceBatch | PackedBatch") -> Array:
    """Returns `bool[B, T]`, `True` for tokens that have a label, or without labels are real."""
    is_labeled = _mark_labels(batch)
    if is_labeled is not None:
        return is_labeled
    # `fill=` may have replaced the padding value of a field that holds -100.
    mask = batch.mask
    for values in jax.tree.leaves(batch.tokens):
        if values.dtype.kind == "i":
            mask = mask & (values != IGNORE_INDEX).any(axis=tuple(range(mask.ndim, values.ndim)))
    return mask


def _compute_loss_mask(batch: "SequenceBatch | PackedBatch") -> Array:
    is_supervised = mark_supervised_tokens(batch)
    return batch.target_mask & get_array_namespace(is_supervised).roll(is_supervised, -1, axis=-1)


@partial(jax.jit, static_argnums=1)
def _count_segment_tokens(segment_ids: jax.Array, slot_count: int) -> jax.Array:
    """Returns `int32[..., slot_count + 1]`, how often each id occurs in `int32[..., T]`."""
    if segment_ids.ndim > 1:
        return jax.vmap(lambda row: _count_segment_tokens(row, slot_count))(segment_ids)
    return jax.numpy.zeros(slot_count + 1, np.int32).at[segment_ids].add(1)


def _compute_segment_offsets(batch: "PackedBatch") -> tuple[Array, Array]:
    segment_ids = batch.segment_ids
    slot_count = batch.ids.shape[-1]
    counts: Array
    if isinstance(segment_ids, np.ndarray):
        rows = segment_ids.reshape(-1, segment_ids.shape[-1])
        row_offsets = np.arange(len(rows))[:, None] * (slot_count + 1)
        counts = np.bincount((rows + row_offsets).ravel(), None, len(rows) * (slot_count + 1))
        counts = counts.astype(np.int32).reshape(*segment_ids.shape[:-1], -1)
    else:
        counts = _count_segment_tokens(segment_ids, slot_count)
    # Entry 0 counts the padding.
    return counts[..., 1:], counts.cumsum(axis=-1, dtype=np.int32) - counts[..., :1]


def _compute_attention_mask(batch: "PackedBatch", causal: bool) -> Array:
    segment_ids = batch.segment_ids[..., None, :]
    allowed = segment_ids[..., :, None] == segment_ids[..., None, :]
    xp = np if isinstance(allowed, np.ndarray) else jax.numpy
    indices = xp.arange(segment_ids.shape[-1])
    if batch.fills and batch.fills.mask_path:
        is_masked_key = (batch.segment_ids > 0) & ~batch.mask
        is_diagonal = indices[:, None] == indices
        allowed = allowed & (~is_masked_key[..., None, None, :] | is_diagonal)
    return allowed & (indices[:, None] >= indices) if causal else allowed


def _compute_positions(mask: Array) -> Array:
    return (mask.cumsum(axis=-1, dtype=np.int32) - 1) * mask


def _compute_target_mask(batch: "SequenceBatch | PackedBatch") -> Array:
    positions = batch.positions
    xp = get_array_namespace(positions)
    is_target = positions > 0
    if batch.fills and batch.fills.mask_path:
        # A token that `attention_mask` masks is a target only if it has a label.
        mask = batch.mask
        is_labeled = _mark_labels(batch)
        if isinstance(batch, SequenceBatch):
            is_target = mask.cumsum(axis=-1, dtype=np.int32) > mask
        is_target &= mask if is_labeled is None else mask | is_labeled
    return xp.roll(is_target, -1, axis=-1)


def _compute_targets(batch: "SequenceBatch | PackedBatch") -> Any:
    mask = batch.target_mask
    fills = batch.fills or Fills(())

    def shift_field(key_path: Any, values: Array) -> Array:
        xp = get_array_namespace(values, mask)
        fill_value = fills.get_fill_value(convert_key_path(key_path), values, mask.ndim)
        has_target = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
        return xp.where(has_target, xp.roll(values, -1, axis=mask.ndim - 1), fill_value)

    return jax.tree_util.tree_map_with_path(shift_field, batch.tokens)


@export_named_tuple
class SequenceBatch(NamedTuple):
    """A batch with one sequence in each row.

    Attributes:
        tokens: A pytree of `[B, T, ...]`.
        mask: `bool[B, T]`, `True` for real tokens.
        globals: A pytree of `[B, ...]`.
        ids: `int32[B]`, each row's index in the dataset, and -1 for a padding row.
        fills: The padding values, or `None` if all are zero.
        declared: Static metadata about the optional fields, or `None` if there are none.
        presence: For each optional field, which sequences have it. Read it with `present`.
    """

    tokens: Any
    mask: Array
    globals: Any
    ids: Array
    fills: Fills | None = None
    declared: BatchMetadata | None = None
    presence: dict[str, Array] | None = None

    @property
    def sequence_mask(self) -> Array:
        """`bool[B]`, `True` for real rows."""
        return self.ids >= 0

    @property
    def positions(self) -> Array:
        """`int32[B, T]`, counting from 0 at a row's first real token, and 0 on padding."""
        return call_on_sharded_tokens(_compute_positions, self.mask, self.mask)

    @property
    def target_mask(self) -> Array:
        """`bool[B, T]`, `True` where a real token has a next token."""
        return call_on_sharded_tokens(_compute_target_mask, self.mask, self)

    @property
    def loss_mask(self) -> Array:
        """`bool[B, T]`, `target_mask` without the unsupervised targets.

        These have the label -100, or a zero in `assistant_masks` or `completion_mask`.
        """
        return call_on_sharded_tokens(_compute_loss_mask, self.mask, self)

    @property
    def targets(self) -> Any:
        """`tokens` shifted left by one, with each field's padding value outside `target_mask`."""
        return call_on_sharded_tokens(_compute_targets, self.mask, self)

    def present(self, field: str) -> Array:
        """Returns `bool[B]` or `bool[B, T]`, `True` where an optional field has a value."""
        is_present, is_per_token = _get_presence(self, field)
        return is_present[..., None] & self.mask if is_per_token else is_present


@export_named_tuple
class PackedBatch(NamedTuple):
    """A batch with up to `S` sequences in each row, padded on the right.

    Attributes:
        tokens: A pytree of `[B, T, ...]`.
        segment_ids: `int32[B, T]`, 1 for a row's first sequence and so on, and 0 on padding.
        positions: `int32[B, T]`, counting from 0 in each segment, and 0 on padding.
        globals: A pytree of `[B, S, ...]`. Slot `s` belongs to segment `s + 1`.
        ids: `int32[B, S]`, each sequence's index in the dataset, and -1 on padding.
        fills: The padding values, or `None` if all are zero.
        declared: Static metadata about the optional fields, or `None` if there are none.
        presence: For each optional field, which sequences have it. Read it with `present`.
    """

    tokens: Any
    segment_ids: Array
    positions: Array
    globals: Any
    ids: Array
    fills: Fills | None = None
    declared: BatchMetadata | None = None
    presence: dict[str, Array] | None = None

    @property
    def mask(self) -> Array:
        """`bool[B, T]`, `True` for real tokens."""
        return get_attended_tokens(self, self.segment_ids > 0)

    @property
    def sequence_mask(self) -> Array:
        """`bool[B, S]`, `True` for real sequences."""
        return self.ids >= 0

    @property
    def target_mask(self) -> Array:
        """`bool[B, T]`, `True` where the next token belongs to the same sequence."""
        return call_on_sharded_tokens(_compute_target_mask, self.segment_ids, self)

    @property
    def loss_mask(self) -> Array:
        """`bool[B, T]`, `target_mask` without the unsupervised targets.

        These have the label -100, or a zero in `assistant_masks` or `completion_mask`.
        """
        return call_on_sharded_tokens(_compute_loss_mask, self.segment_ids, self)

    @property
    def targets(self) -> Any:
        """`tokens` shifted left by one, with each field's padding value outside `target_mask`."""
        return call_on_sharded_tokens(_compute_targets, self.segment_ids, self)

    def present(self, field: str) -> Array:
        """Returns `bool[B, S]` or `bool[B, T]`, `True` where an optional field has a value."""
        is_present, is_per_token = _get_presence(self, field)
        if not is_per_token:
            return is_present
        return _expand_to_tokens(self, is_present) & self.mask

    def get_segment_offsets(self) -> tuple[Array, Array]:
        """Returns the token range of each sequence slot, for variable-length attention kernels.

        Returns:
            `int32[B, S]` lengths, which are 0 for padding slots, and `int32[B, S + 1]` offsets,
            their cumulative sums. Slot `s` of a row spans `offsets[s] : offsets[s + 1]`.

        Examples:
            >>> (batch,) = jbatch.SequenceLoader(
            ...     [[5, 6], [7]], 4, batch_size=1, layout="packed", max_segments=3
            ... )
            >>> lengths, offsets = batch.get_segment_offsets()
            >>> lengths.tolist(), offsets.tolist()
            ([[2, 1, 0]], [[0, 2, 3, 3]])
        """
        return call_on_sharded_tokens(
            _compute_segment_offsets, self.segment_ids, self, get_output_spec=lambda spec: spec[:-1]
        )

    def attention_mask(self, *, causal: bool = True) -> Array:
        """Returns `bool[B, 1, T, T]`, `True` where a query may attend to a key, as in Flax and JAX.

        A token attends only to its own sequence, except for the keys at which a tokenizer's
        `attention_mask` is zero. It always attends to itself, and padding attends to padding, so
        no softmax is empty.

        Args:
            causal: Whether to also mask the keys after each query.
        """
        return call_on_sharded_tokens(
            _compute_attention_mask,
            self.segment_ids,
            self,
            # A mesh axis can shard only one array axis, which is that of the queries.
            get_output_spec=lambda spec: (*spec[:-1], None, spec[-1]),
            causal=causal,
        )


@export_named_tuple
class WindowBatch(NamedTuple):
    """One window of each stream of a text. Row `k` continues row `k` of the previous batch.

    Attributes:
        inputs: `[B, T, ...]`, padded on the right.
        targets: `[B, T, ...]`, the token after each input.
        mask: `bool[B, T]`, `True` for real pairs.
    """

    inputs: Array
    targets: Array
    mask: Array
